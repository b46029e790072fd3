// The kinds of layer. A layer has one result, whose type it carries; the structs hold the rest of
// its attributes. Nothing here promotes, broadcasts or accepts a negative axis.
//
// Arithmetic on a half type is done in float32 and rounded once a layer, as eager PyTorch does.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "kilnrt/base/bytes.h"
#include "kilnrt/base/shape.h"
#include "kilnrt/network/functions.h"

#pragma GCC visibility push(default)
namespace kilnrt {

class Network;
using Axes = std::vector<int>;

namespace op {

// --- Sources

struct Input {
  std::string name;
  bool operator==(const Input&) const = default;
};

// Dense and row-major. `name` is the weight's key in the state dict, or empty.
struct Constant {
  Bytes bytes;
  std::string name;
  bool operator==(const Constant&) const = default;
};

// A tensor that the engine keeps between calls; see Network::updates.
struct State {
  Bytes initial;
  std::string name;
  bool operator==(const State&) const = default;
};

// Rank 0.
struct Literal {
  Scalar value;
  bool operator==(const Literal&) const = default;
};

// A symbolic integer as a rank-0 i64.
struct Size {
  Expr value;
  bool operator==(const Size&) const = default;
};

// 0, 1, 2, ... as a rank-1 i64.
struct Iota {
  bool operator==(const Iota&) const = default;
};

// A rank-0 i64 that is random on every call. Random operators hash it with a counter.
struct Seed {
  bool operator==(const Seed&) const = default;
};

// --- Elementwise and movement

// The inputs have the result's shape.
struct Map {
  Fn fn;
  bool operator==(const Map&) const = default;
};

struct Reshape {
  bool operator==(const Reshape&) const = default;
};

// Axis i of the result is axis order[i] of the input.
struct Permute {
  Axes order;
  bool operator==(const Permute&) const = default;
};

// result[i] = input[start + i * step] on every axis. Steps may be negative.
struct Slice {
  Shape starts, steps;
  bool operator==(const Slice&) const = default;
};

// Repeats axes of size 1. The rank stays.
struct Broadcast {
  bool operator==(const Broadcast&) const = default;
};

// (x, rank-0 fill): result[i] = x[i - before] where that exists, else fill. `before` may be negative.
struct Pad {
  Shape before;
  bool operator==(const Pad&) const = default;
};

struct Concat {
  int axis;
  bool operator==(const Concat&) const = default;
};

// (data, k i64 indices of one shape): result[i..., r...] = data[index_1[i...], ..., index_k[i...], r...].
// An index outside 0 to size - 1 is reported as an InputError.
struct Gather {
  bool operator==(const Gather&) const = default;
};

// (data, updates, mask, k indices): data, with updates[i..., r...] written where Gather would read
// them, for each i at which the bool mask holds. The mask has the indices' shape. `combine` (add,
// mul, min or max) merges an update with what is there; without it, one of any duplicates wins.
struct Scatter {
  std::optional<Fn> combine;
  bool operator==(const Scatter&) const = default;
};

// --- Reductions

// With add, mul, min or max. The axes, in ascending order, stay with size 1.
struct Reduce {
  Fn fn;
  Axes axes;
  bool operator==(const Reduce&) const = default;
};

// The inclusive running add, mul, min or max.
struct Scan {
  Fn fn;
  int axis;
  bool operator==(const Scan&) const = default;
};

// The i64 positions that sort an axis, stably, with NaN as the largest value. Where the result is
// shorter than the input, it holds the first of them: a top-k.
struct Sort {
  int axis;
  bool descending;
  bool operator==(const Sort&) const = default;
};

// Output position i covers i * stride - before + j * dilation, for j below size.
struct Window {
  Expr size = 1, stride = 1, before = 0, dilation = 1;
  // Pooling only: i covers floor(i * in / out) up to ceil((i + 1) * in / out) instead.
  bool adaptive = false;
  bool operator==(const Window&) const = default;
};

// One window for each of the last axes; positions outside the input are skipped. `argmax` gives the
// i64 row-major position, within the pooled axes, of the last NaN or else the first maximum.
// Averages are a sum and a division.
struct Pool {
  enum class Kind : uint8_t { sum, max, argmax };
  Kind kind;
  std::vector<Window> windows;
  bool operator==(const Pool&) const = default;
};

struct Softmax {
  int axis;
  bool log;
  bool operator==(const Softmax&) const = default;
};

// x / sqrt(mean(x * x) + epsilon) over the axes, after subtracting x's mean if `centered`.
struct Normalization {
  Axes axes;
  double epsilon;
  bool centered;
  bool operator==(const Normalization&) const = default;
};

// --- Quantisation
//
// The parameters have the first input's rank, and share a shape. Each of their sizes divides the result's,
// and an element serves a block of neighbours: a whole tensor, a channel or a group. Arithmetic is in
// float32.

// (x, factor, optional integer zero) to int8, uint8 or float8: x times the factor, or over it; rounded to
// even if the result is an integer; plus the zero; clamped. As an integer, NaN is 0.
struct Quantize {
  double lowest, highest;
  bool divides;
  bool operator==(const Quantize&) const = default;
};

// (q, scale, optional zero) from int8, uint8 or float8: (q - zero) * scale if the zero is an integer, and
// q * scale + zero if it is floating. It is never folded, so weights stay narrow.
struct Dequantize {
  // Whether a uint8 holds two neighbours on the last axis, the first in its low bits. Each is 8 more than its
  // q.
  bool packed = false;
  bool operator==(const Dequantize&) const = default;
};

// --- Products
//
// The operands of a Matmul or a Convolution have the result's type. Or else the product is narrow: it has no
// bias, and sums int8 operands in int32, or float8 ones in float32.

// (a[B..., M, K], b[B..., K, N], optional bias[N]). The bias is added before rounding.
struct Matmul {
  // Whether sums of float8 may stay in the tensor cores, which keep fewer digits than float32.
  bool fast_accumulation = false;
  bool operator==(const Matmul&) const = default;
};

// (x[R, K], matrices[G, K, N], i64 ends[G]), of a floating type. The rows from ends[g - 1] up to ends[g] are
// multiplied by matrix g. The ends ascend to at most R, and any rows after the last get unspecified values.
struct GroupedMatmul {
  bool operator==(const GroupedMatmul&) const = default;
};

// (x[N, C, S...], weight[O, C / groups, K...], optional bias[O]), with zeros outside x. The windows
// are constant. If transposed, the weight is [C, O / groups, K...] and the windows run over the result.
struct Convolution {
  std::vector<Window> windows;
  int64_t groups = 1;
  bool transposed = false;
  bool operator==(const Convolution&) const = default;
};

// (q[B, H, L, D], k[B, G, S, D], v[B, G, S, E], optional mask[B, H, L, S]), where H is a multiple of
// G. The mask is added to the scores, a bool one as 0 where it holds and minus infinity elsewhere. If
// causal, query i sees keys up to i. A query whose scores are all minus infinity gives zeros.
struct Attention {
  double scale;
  bool causal;
  // Set only by lowering, where the model has a plain softmax between two products. As there, such a query
  // gives NaN, and a score is rounded to the type of a mask that is added to it.
  bool spelled_out = false;
  // Set only by lowering: a negative number that replaces the scaled score where the mask is false or NaN.
  std::optional<double> fill = {};
  // Set only by lowering: the mask is boolean, and comes as i16 words of 16 keys each, the first lowest.
  // Set bits fill each row to a multiple of 64 keys. A fifth input may summarise it (kernel/attention.h).
  bool mask_is_packed = false;

  // An elementwise operation. An argument is 0 for the scaled score, n for the nth term, or -n for the nth
  // operand.
  struct Term {
    Fn fn;
    DType dtype;
    std::vector<int> arguments;
    bool operator==(const Term&) const = default;
  };
  // Set only by lowering: the last term replaces each score that the mask, if any, shows. That mask is
  // boolean. The operands are the last inputs, each [B, H, L, S].
  std::vector<Term> formula = {};
  size_t formula_operands = 0;

  bool operator==(const Attention&) const = default;
};

// --- Effects and control

// Gives `symbol` the value of a rank-0 i64, which later layers may use as a size. This makes the host
// wait for the device. Its result is its input.
struct Bind {
  Expr symbol;
  bool operator==(const Bind&) const = default;
};

// Reports an InputError unless every element of a bool tensor holds. Its result is its input.
struct Check {
  std::string message;
  bool operator==(const Check&) const = default;
};

// Nested networks see their parent's size symbols. If, While and Call are read through Result alone.
// (rank-0 bool, operands...)
struct If {
  std::shared_ptr<const Network> then_branch, else_branch;
  bool operator==(const If&) const = default;
};

// (carried..., others...): both networks take all the inputs. The body gives the next carried values.
struct While {
  std::shared_ptr<const Network> condition, body;
  bool operator==(const While&) const = default;
};

// Foreign work on dense, row-major tensors: the function that is registered under `name` (plan/calls.h), or a
// compiled GPU kernel. Nothing is known of what it does, so it always runs, once, and is never folded.
// Its results are new tensors of the types `outputs`, and then the inputs `changed`, as it leaves them.
struct Call {
  struct Argument {
    enum class Kind : uint8_t { none, tensor, boolean, integer, real, text, dtype, list };
    Kind kind = Kind::none;
    // A number's or a dtype's value. A list's length: its items follow it. For a kernel, how many bytes into
    // a tensor its pointer is.
    Expr integer = 0;
    int tensor = 0;  // among the inputs, and then the outputs
    double real = 0;
    std::string text = {};
    bool operator==(const Argument&) const = default;
  };

  // Its entry is `name`. It takes pointers, and the low bytes of integers.
  struct Kernel {
    std::string cubin;
    int architecture;  // 10 * major + minor
    Shape grid;        // three sizes
    int threads, shared_bytes;
    bool operator==(const Kernel&) const = default;
  };

  std::string name;
  std::vector<Argument> arguments;
  std::vector<Type> outputs;
  std::vector<int> changed = {};  // in ascending order
  std::optional<Kernel> kernel = {};
  bool operator==(const Call&) const = default;
};

struct Result {
  int index;
  bool operator==(const Result&) const = default;
};

}  // namespace op

using Op =
    std::variant<op::Input, op::Constant, op::State, op::Literal, op::Size, op::Iota, op::Seed, op::Map,
                 op::Reshape, op::Permute, op::Slice, op::Broadcast, op::Pad, op::Concat, op::Gather,
                 op::Scatter, op::Reduce, op::Scan, op::Sort, op::Pool, op::Softmax, op::Normalization,
                 op::Matmul, op::Convolution, op::Attention, op::Bind, op::Check, op::If, op::While,
                 op::Result, op::Quantize, op::Dequantize, op::Call, op::GroupedMatmul>;

std::string_view name_of(const Op& op);

}  // namespace kilnrt
#pragma GCC visibility pop
