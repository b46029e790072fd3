// The loop-level IR that the back ends share: axes, and scalar code over loads and stores.
//
// A kernel runs once for every point of its parallel `axes`, in any order. Each such point owns a
// row, which spans the `row` axes. Nodes that depend on a row axis have a value for each element of
// the row; a `reduce` node folds them into one, which later nodes may combine with the row again.
// That is how a softmax or a norm is one kernel. A kernel never loads what it stores.
#pragma once  // internal

#include <optional>
#include <vector>

#include "kilnrt/base/shape.h"
#include "kilnrt/network/functions.h"

namespace kilnrt::kernel {

using BufferId = int;
using NodeId = int;
constexpr int none = -1;

// Only loads, literals, casts and selects have narrow float or integer types; all other nodes compute
// in bool, i32, i64, f32 or f64. So a back end may hold every value in its arithmetic_type, and
// treat a cast to a narrow type as rounding or wrapping.
struct Node {
  enum class Kind : uint8_t {
    literal,  // `value`
    index,    // `index`, as an i64
    test,     // whether `index` is at least 0
    load,     // element `index` of `buffer`; 0, with no access, where `mask` is false
    map,      // `fn` of the `args`
    reduce,   // args[0] folded with `fn` over the kernel's row
    loop,     // args[0] folded with `fn` over its own `axes`: a pooling window, say. Loops may nest.
    // Gives the variable `index` the i64 args[0], for later index expressions. A value outside the
    // variable's extent becomes 0 and, unless `mask` is false, writes the i32 `value` to `buffer`.
    let,
  };

  Kind kind;
  DType dtype;
  Fn fn = Fn::add;
  std::vector<NodeId> args = {};
  NodeId mask = none;
  BufferId buffer = none;
  Expr index = 0;
  Scalar value = {};
  Shape axes = {};

  // A load from no buffer stands for a value that the step has in registers, such as a score or a sum.
  bool is_given() const { return kind == Kind::load && buffer == none; }
  bool operator==(const Node&) const = default;
};

// Writes `value`, which has the buffer's type. If `index` depends on a row axis it runs for every
// element of the row, otherwise once for the row.
struct Store {
  BufferId buffer;
  Expr index;
  NodeId value;
  NodeId mask = none;
  // Merges the value into what is there. Several points may then share an element.
  std::optional<Fn> combine = {};

  bool operator==(const Store&) const = default;
};

// Axes are variables, outermost first, in the order that suits memory. Their extents depend on size
// symbols alone, and may come to 0 at run time. Indices count elements.
struct Kernel {
  Shape axes;
  Shape row;
  std::vector<Node> nodes;  // each after its args, its mask and the lets that it uses
  std::vector<Store> stores;

  static constexpr std::string_view kind = "kernel";
  bool operator==(const Kernel&) const = default;
};

Shape extents_of(const Shape& axes);
inline Expr points_of(const Shape& axes) { return count_of(extents_of(axes)); }

bool has_kind(const Kernel& kernel, Node::Kind kind);

// The nodes that `id` needs: its args, its mask and the lets in its index.
std::vector<NodeId> operands_of(const Kernel& kernel, NodeId id);
// For each node, the axes (parallel, row and loop) that its value depends on, through lets too.
std::vector<Shape> free_axes(const Kernel& kernel);
// Whether a store runs for every element of the row.
bool is_per_element(const Kernel& kernel, const Store& store);

// Replaces symbols in all indices and extents. Axes that are replaced leave the kernel's lists.
Kernel substitute(const Kernel& kernel, const ExprMap<Expr>& replacements);
// The kernel for known sizes, in which every extent is a constant. Axes keep their places.
Kernel specialize(const Kernel& kernel, const SymbolValues& sizes);
// Joins neighbouring axes that every index treats as one, and drops those of extent 1.
Kernel coalesce(const Kernel& kernel);

void verify(const Kernel& kernel);
std::ostream& operator<<(std::ostream& out, const Kernel& kernel);

}  // namespace kilnrt::kernel
