#include "kilnrt/convert/composite.h"

#include <algorithm>

namespace kilnrt {

Converter widening(Value (*body)(const Call&, Value)) {
  return [body](const Call& c) {
    const Value x = cast(c.self(), widened(floating_type(c, c.result_dtype())));
    return cast(body(c, x), c.result_dtype());
  };
}

Converter widening(Value (*body)(Value)) {
  return [body](const Call& c) {
    const Value x = to_floating(c, c.self());
    return cast(body(widen(x)), x.dtype());
  };
}

Converter widening(Value (*body)(Value, Value)) {
  return [body](const Call& c) {
    const DType dtype = floating_type(c, result_type(c, std::vector{c.at(0), c.at(1)}));
    const auto operand = [&](int position) { return widen(value_of(c.network(), c.at(position), dtype)); };
    return cast(body(operand(0), operand(1)), dtype);
  };
}

Value size_like(Value like, const Expr& size) {
  if (size.is_constant()) return scalar_like(like, size.value());
  return cast(size_value(like.network(), size), like.dtype());
}

Value at_least_1d(Value x) { return x.rank() == 0 ? reshape(x, {1}) : x; }

Values all_positions(Network& network, const Shape& shape) {
  Values result;
  for (int axis = 0; axis < shape.size(); ++axis) result.push_back(positions(network, shape, axis));
  return result;
}

Value along_axis(Value vector, int axis, int rank) {
  return reshape(vector, with_size(Shape(rank, 1), axis, count_of(vector.shape())));
}

Shape with_size(Shape shape, int axis, const Expr& size) {
  shape.at(wrap_axis(axis, static_cast<int>(shape.size()))) = size;
  return shape;
}

Value shifted(Value x, int axis, const Expr& count, const Operand& fill) {
  const Shape none(x.rank(), 0);
  return pad(x, with_size(none, axis, count), with_size(none, axis, -count), fill);
}

Value sigmoid(Value x) { return 1 / (1 + exp(-x)); }
Value log_sigmoid(Value x) { return minimum(x, 0) - log1p(exp(-abs(x))); }
Value gelu(Value x) { return x * 0.5 * (1 + map(Fn::erf, x * (1 / std::numbers::sqrt2))); }
Value xlogy(Value x, Value y) { return select(eq(x, 0) & ~is_nan(y), 0, x * log(y)); }

Value log_add_exp(Value a, Value b) {
  // Equal infinities have no difference.
  return maximum(a, b) + log1p(exp(select(eq(a, b), 0, -abs(a - b))));
}

Value copy_sign(Value magnitude, Value sign) {
  const Value bits = bitcast(sign, sign.dtype() == DType::f64 ? DType::i64 : DType::i32);
  return select(lt(bits, 0), -abs(magnitude), abs(magnitude));
}

Fn combiner(Fn fn, DType dtype) {
  if (dtype != DType::boolean) return fn;
  return fn == Fn::add || fn == Fn::max ? Fn::max : Fn::min;
}

Reduction::Reduction(Axes axes, bool keep) : axes(std::move(axes)), keep(keep) {
  std::ranges::sort(this->axes);
}

Reduction::Reduction(const Call& call, int rank) : Reduction(call.axes("dim", rank), call.flag("keepdim")) {
  if (axes.empty() || rank == 0) axes = all_axes(rank);
}

Value Reduction::finish(Value reduced) const {
  if (keep) return reduced;
  Shape shape;
  for (int axis = 0; axis < reduced.rank(); ++axis) {
    if (!std::ranges::binary_search(axes, axis)) shape.push_back(reduced.size(axis));
  }
  return reshape(reduced, shape);
}

Value count_true(Value mask, const Axes& axes) { return sum(cast(mask, DType::i64), axes); }

Expr count_along(Value x, const Axes& axes) {
  Expr count = 1;
  for (const int axis : axes) count = count * x.size(axis);
  return count;
}

Value variance(Value x, const Axes& axes, double correction) {
  const Value degrees = maximum(size_like(x, count_along(x, axes)) - correction, 0);
  return sum(square(x - mean(x, axes)), axes) / degrees;
}

Value vector_norm(Value x, const Axes& axes, double order) {
  if (order == 0) return sum(cast(ne(x, 0), x.dtype()), axes);
  if (order == 1) return sum(abs(x), axes);
  if (order == 2) return count_along(x, axes) == 1 ? abs(x) : sqrt(sum(square(x), axes));
  if (order == HUGE_VAL) return maximum(reduce(Fn::max, abs(x), axes), 0);
  if (order == -HUGE_VAL) return reduce(Fn::min, abs(x), axes);
  return map(Fn::pow, sum(map(Fn::pow, abs(x), order), axes), 1 / order);
}

Value position_of_extreme(Fn fn, Value x, int axis) {
  Value found = eq(x, reduce(fn, x, {axis}));
  if (is_float(x.dtype())) found = found | is_nan(x);
  const Value position = positions(x.network(), x.shape(), axis);
  return reduce(Fn::min, select(found, position, size_like(position, x.size(axis) - 1)), {axis});
}

Value sum_over(Value x, int axis) { return squeeze(sum(x, {axis}), axis); }
Value total(Fn fn, Value x) { return reshape(reduce(fn, x, all_axes(x.rank())), {}); }
Value last_axis_norm(Value x, double order) { return squeeze(vector_norm(x, {x.rank() - 1}, order), -1); }

Values repeat_while(const Values& carried, const Values& others,
                    const std::function<Value(const Values&)>& goes_on,
                    const std::function<Values(const Values&)>& step) {
  Network& network = carried.at(0).network();
  Values operands = carried;
  operands.insert(operands.end(), others.begin(), others.end());
  const auto inputs_of = [&](Network& nested) {
    nested.origin = network.origin;
    Values inputs;
    for (const Value x : operands)
      inputs.push_back(x ? input(nested, str("operand_", inputs.size()), x.type()) : x);
    return inputs;
  };
  const auto condition = std::make_shared<Network>(), body = std::make_shared<Network>();
  condition->outputs = {goes_on(inputs_of(*condition))};
  body->outputs = step(inputs_of(*body));

  std::erase(operands, Value());
  const Value loop = network.add(op::While{condition, body}, operands, {});
  Values results;
  for (int i = 0; i < carried.size(); ++i)
    results.push_back(network.add(op::Result{i}, {loop}, carried[i].type()));
  return results;
}

}  // namespace kilnrt
