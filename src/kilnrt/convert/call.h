// What a converter sees of its node: the arguments, by their names in the operator's schema.
#pragma once

#include <initializer_list>
#include <string_view>

#include "kilnrt/base/error.h"
#include "kilnrt/network/builder.h"
#include "kilnrt/program/program.h"

#pragma GCC visibility push(default)
namespace kilnrt {

class Scope;
class Tensor;

// What a name in the graph stands for: None, a tensor, a Python number, a list or an attribute.
struct Datum {
  enum class Kind : uint8_t { none, tensor, boolean, integer, real, string, dtype, list, graph };

  Datum() = default;
  Datum(Value value) : kind(value ? Kind::tensor : Kind::none), value(value) {}
  Datum(const Values& tensors) : kind(Kind::list), items(tensors.begin(), tensors.end()) {}
  Datum(Expr integer) : kind(Kind::integer), integer(std::move(integer)) {}
  static Datum boolean(Expr holds);
  static Datum real(double number);
  static Datum real(Value rank0_f64);

  bool is_number() const { return kind == Kind::boolean || kind == Kind::integer || kind == Kind::real; }
  // A number's value, unless it is known only at run time.
  std::optional<Scalar> constant() const;
  // A number is a bool, an i64 or an f64.
  DType element_type() const;

  Kind kind = Kind::none;
  Value value;   // a tensor, or a real that is known only at run time
  Expr integer;  // an integer or a boolean
  double number = 0;
  // A run-time real that is exactly `integer` over `denominator`, so that rounding it gives a size.
  std::optional<Expr> denominator;
  std::string text;
  DType dtype = DType::f32;
  std::vector<Datum> items;
  const aten::Graph* graph = nullptr;
  Tensor* tensor = nullptr;  // where a tensor argument lives, for operators that write to it
};

// A missing argument and None are alike: both give the fallback, or an error where there is none.
// An argument that the converter never asks for makes the node unsupported, so none is silently dropped.
class Call {
 public:
  using Name = std::string_view;

  Call(Network& network, const aten::Node& node, std::vector<Datum> arguments, const aten::Graph& graph,
       Scope* scope);

  Network& network() const { return *network_; }
  const aten::Node& node() const { return *node_; }
  const aten::Graph& graph() const { return *graph_; }
  // "dim" of "aten.max.dim".
  std::string_view overload() const;

  bool has(Name name) const;
  void ignore(std::initializer_list<Name> names) const;
  const Datum& operator[](Name name) const;
  // By position, for operators without a schema and for a first argument whose name varies.
  const Datum& at(size_t position) const;
  size_t count() const { return arguments_.size(); }

  Value self() const;  // the first argument, whatever its name
  Value tensor(Name name) const;
  Value tensor_at(size_t position) const;
  Value optional_tensor(Name name) const;
  Values tensors(Name name) const;
  Values optional_tensors(Name name) const;  // a None among them is no value
  // A tensor or a number, cast to `dtype`. A number is rank 0.
  Value operand(Name name, DType dtype, std::optional<Scalar> fallback = {}) const;

  Expr size(Name name, std::optional<Expr> fallback = {}) const;
  Shape sizes(Name name, std::optional<Shape> fallback = {}) const;  // one integer is a list of one
  // These must be constants.
  int64_t integer(Name name, std::optional<int64_t> fallback = {}) const;
  std::vector<int64_t> integers(Name name) const;  // empty if missing
  double real(Name name, std::optional<double> fallback = {}) const;
  bool flag(Name name, bool fallback = false) const;
  std::string text(Name name, Name fallback = {}) const;
  std::optional<DType> dtype(Name name = "dtype") const;
  // Counted from the front. A rank of 0 counts as 1, as in PyTorch.
  int axis(Name name, int rank, std::optional<int64_t> fallback = {}) const;
  Axes axes(Name name, int rank) const;  // in the order given; empty if missing

  // What tracing recorded of an argument (null unless it is a named value) and of the results.
  const aten::Meta* recorded(size_t position) const;
  const aten::Meta* recorded_result(size_t index = 0) const;
  DType result_dtype(size_t index = 0) const;
  // Where it was traced, or nothing if the graph does not say.
  std::string_view result_device() const;
  // The sizes of the first result's last axes, in the often simpler form that tracing recorded.
  Shape settled(Shape sizes) const;

  // For operators that change an argument other than by the in-place naming rule.
  void write(Name name, Value value) const;
  Scope& scope() const { return *scope_; }

  // The same call with another first argument, which may belong to another network.
  Call with_self(Value self) const;
  // The same call with `change` applied to each tensor argument, or with another result_dtype().
  Call with_tensors(const std::function<Value(Value)>& change) const;
  Call with_result(DType dtype) const;
  // The name of an argument that was never asked for, if there is one.
  std::optional<std::string> unread() const;

 private:
  const Datum& required(Name name) const;

  Network* network_;
  const aten::Node* node_;
  std::vector<Datum> arguments_;
  const aten::Graph* graph_;
  Scope* scope_;
  std::optional<DType> result_dtype_;
  std::shared_ptr<std::vector<bool>> read_;  // shared with the copies
};

// A tensor or a number as a value of `dtype`.
Value value_of(Network& network, const Datum& datum, DType dtype);

template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail<UnsupportedError>(parts...);
}

template <typename... Parts>
void refuse_unless(bool holds, const Parts&... parts) {
  require<UnsupportedError>(holds, parts...);
}

}  // namespace kilnrt
#pragma GCC visibility pop
