#include "kilnrt/convert/call.h"

#include <algorithm>
#include <array>

#include "kilnrt/convert/aliasing.h"
#include "kilnrt/convert/scope.h"

namespace kilnrt {
namespace {

using Kind = Datum::Kind;

// Where and how eager keeps a tensor has no bearing on its values.
constexpr auto placement_arguments = std::to_array<std::string_view>(
    {"device", "layout", "memory_format", "non_blocking", "pin_memory", "requires_grad"});

const Datum none;

Value tensor_in(const Datum& datum, Call::Name name) {
  refuse_unless(datum.kind == Kind::tensor, "argument '", name, "' must be a tensor");
  return datum.value;
}

Expr size_in(const Datum& datum, Call::Name name) {
  refuse_unless(datum.kind == Kind::integer || datum.kind == Kind::boolean, "argument '", name,
                "' must be an integer");
  return datum.integer;
}

Scalar constant_in(const Datum& datum, Call::Name name) {
  const std::optional<Scalar> value = datum.constant();
  if (!value) refuse("argument '", name, "' must be a number that is known when the model is compiled");
  return *value;
}

const aten::Meta* meta_of(const aten::Argument& argument, const aten::Graph& graph) {
  if (argument.kind != aten::Argument::Kind::name) return nullptr;
  const auto found = graph.values.find(argument.text);
  return found == graph.values.end() ? nullptr : &found->second;
}

const aten::Meta* meta_of_result(const aten::Node& node, size_t index, const aten::Graph& graph) {
  const bool is_list = node.results.size() == 1 && node.results[0].kind == aten::Argument::Kind::list;
  const std::vector<aten::Argument>& results = is_list ? node.results[0].items : node.results;
  return index < results.size() ? meta_of(results[index], graph) : nullptr;
}

void change_tensors(std::vector<Datum>& data, const std::function<Value(Value)>& change) {
  for (Datum& datum : data) {
    if (datum.kind == Kind::tensor) datum.value = change(datum.value);
    change_tensors(datum.items, change);
  }
}

}  // namespace

Datum Datum::boolean(Expr holds) {
  Datum result(std::move(holds));
  result.kind = Kind::boolean;
  return result;
}

Datum Datum::real(double number) {
  Datum result;
  result.kind = Kind::real;
  result.number = number;
  return result;
}

Datum Datum::real(Value rank0_f64) {
  Datum result(rank0_f64);
  result.kind = Kind::real;
  return result;
}

std::optional<Scalar> Datum::constant() const {
  if (!is_number() || value) return {};
  if (kind == Kind::real) return number;
  return integer.is_constant() ? std::optional<Scalar>(integer.value()) : std::nullopt;
}

DType Datum::element_type() const {
  if (value) return value.dtype();
  refuse_unless(is_number(), "an operand is neither a tensor nor a number");
  if (kind == Kind::boolean) return DType::boolean;
  return kind == Kind::integer ? DType::i64 : DType::f64;
}

Value value_of(Network& network, const Datum& datum, DType dtype) {
  if (datum.value) return cast(datum.value, dtype);
  refuse_unless(datum.is_number(), "an operand is neither a tensor nor a number");
  if (const auto number = datum.constant()) return full(network, number->to(dtype), dtype);
  return cast(size_value(network, datum.integer), dtype);
}

Call::Call(Network& network, const aten::Node& node, std::vector<Datum> arguments, const aten::Graph& graph,
           Scope* scope)
    : network_(&network),
      node_(&node),
      arguments_(std::move(arguments)),
      graph_(&graph),
      scope_(scope),
      read_(std::make_shared<std::vector<bool>>(arguments_.size())) {}

std::string_view Call::overload() const {
  const std::string_view target = node_->target;
  return std::ranges::count(target, '.') < 2 ? "" : target.substr(target.rfind('.') + 1);
}

const Datum& Call::at(size_t position) const {
  if (position >= arguments_.size()) return none;
  (*read_)[position] = true;
  return arguments_[position];
}

const Datum& Call::operator[](Name name) const {
  size_t position = 0;
  while (position < count() && node_->arguments[position].first != name) ++position;
  return at(position);
}

const Datum& Call::required(Name name) const {
  refuse_unless(has(name), "argument '", name, "' is missing");
  return (*this)[name];
}

bool Call::has(Name name) const { return (*this)[name].kind != Kind::none; }

void Call::ignore(std::initializer_list<Name> names) const {
  for (const Name name : names) has(name);
}

Value Call::self() const { return tensor_in(at(0), "self"); }
Value Call::tensor(Name name) const { return tensor_in(required(name), name); }
Value Call::optional_tensor(Name name) const { return has(name) ? tensor(name) : Value(); }

Value Call::tensor_at(size_t position) const { return tensor_in(at(position), std::to_string(position)); }

Values Call::tensors(Name name) const {
  Values values = optional_tensors(name);
  refuse_unless(std::ranges::count(values, Value()) == 0, "argument '", name, "' holds a None");
  return values;
}

Values Call::optional_tensors(Name name) const {
  Values values;
  for (const Datum& item : (*this)[name].items) {
    values.push_back(item.kind == Kind::none ? Value() : tensor_in(item, name));
  }
  return values;
}

Value Call::operand(Name name, DType dtype, std::optional<Scalar> fallback) const {
  if (fallback && !has(name)) return full(network(), fallback->to(dtype), dtype);
  return value_of(network(), required(name), dtype);
}

Expr Call::size(Name name, std::optional<Expr> fallback) const {
  return fallback && !has(name) ? *fallback : size_in(required(name), name);
}

Shape Call::sizes(Name name, std::optional<Shape> fallback) const {
  if (fallback && !has(name)) return *fallback;
  const Datum& datum = required(name);
  if (datum.kind != Kind::list) return {size_in(datum, name)};
  Shape shape;
  for (const Datum& item : datum.items) shape.push_back(size_in(item, name));
  return shape;
}

int64_t Call::integer(Name name, std::optional<int64_t> fallback) const {
  return fallback && !has(name) ? *fallback : constant_in(required(name), name).as_int();
}

std::vector<int64_t> Call::integers(Name name) const {
  std::vector<int64_t> values;
  for (const Expr& size : sizes(name, Shape())) values.push_back(constant_in(size, name).as_int());
  return values;
}

double Call::real(Name name, std::optional<double> fallback) const {
  return fallback && !has(name) ? *fallback : constant_in(required(name), name).as_double();
}

bool Call::flag(Name name, bool fallback) const { return integer(name, fallback ? 1 : 0) != 0; }

std::string Call::text(Name name, Name fallback) const {
  return has(name) ? (*this)[name].text : std::string(fallback);
}

std::optional<DType> Call::dtype(Name name) const {
  if (!has(name)) return {};
  refuse_unless((*this)[name].kind == Kind::dtype, "argument '", name, "' must be a dtype");
  return (*this)[name].dtype;
}

int Call::axis(Name name, int rank, std::optional<int64_t> fallback) const {
  return wrap_axis(integer(name, fallback), std::max(rank, 1));
}

Axes Call::axes(Name name, int rank) const {
  Axes axes;
  for (const int64_t axis : integers(name)) axes.push_back(wrap_axis(axis, std::max(rank, 1)));
  return axes;
}

const aten::Meta* Call::recorded(size_t position) const {
  return position < count() ? scope_->trusted(meta_of(node_->arguments[position].second, *graph_)) : nullptr;
}

const aten::Meta* Call::recorded_result(size_t index) const {
  return scope_->trusted(meta_of_result(*node_, index, *graph_));
}

DType Call::result_dtype(size_t index) const {
  if (result_dtype_ && index == 0) return *result_dtype_;
  const aten::Meta* meta = meta_of_result(*node_, index, *graph_);
  if (meta == nullptr) refuse("the graph does not record the type of the result");
  return meta->dtype;
}

std::string_view Call::result_device() const {
  const aten::Meta* meta = meta_of_result(*node_, 0, *graph_);
  return meta != nullptr ? std::string_view(meta->device) : std::string_view();
}

Shape Call::settled(Shape sizes) const {
  const aten::Meta* meta = recorded_result();
  if (meta == nullptr || meta->sizes.size() < sizes.size()) return sizes;
  const size_t first = meta->sizes.size() - sizes.size();
  for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = scope_->settle(sizes[i], meta->sizes[first + i]);
  return sizes;
}

void Call::write(Name name, Value value) const {
  Tensor* target = required(name).tensor;
  if (target == nullptr) refuse("argument '", name, "' must be a tensor");
  target->write(value);
}

Call Call::with_self(Value self) const {
  Call copy = *this;
  copy.network_ = &self.network();
  copy.arguments_.at(0).value = self;
  return copy;
}

Call Call::with_tensors(const std::function<Value(Value)>& change) const {
  Call copy = *this;
  change_tensors(copy.arguments_, change);
  return copy;
}

Call Call::with_result(DType dtype) const {
  Call copy = *this;
  copy.result_dtype_ = dtype;
  return copy;
}

std::optional<std::string> Call::unread() const {
  for (size_t i = 0; i < count(); ++i) {
    const std::string& name = node_->arguments[i].first;
    if (!(*read_)[i] && arguments_[i].kind != Kind::none &&
        std::ranges::count(placement_arguments, name) == 0) {
      return name;
    }
  }
  return {};
}

}  // namespace kilnrt
