#include "kilnrt/network/builder.h"

#include <algorithm>
#include <numeric>

#include "kilnrt/base/error.h"

namespace kilnrt {
namespace {

Value add_like(Op op, Values inputs, Shape shape) {
  const Value first = inputs.at(0);
  return first.network().add(std::move(op), std::move(inputs), {first.dtype(), std::move(shape)});
}

Value resolve(const Operand& operand, Value beside) {
  require(operand.value || beside, "one of two operands must be a value");
  return operand.value ? operand.value : scalar_like(beside, operand.number);
}

Shape broadcast_together(Values& values) {
  Shape shape;
  for (const Value value : values) shape = broadcast_shapes(shape, value.shape());
  for (Value& value : values) value = broadcast(value, shape);
  return shape;
}

Shape followed_by(Shape front, const Shape& back, size_t from = 0) {
  require(from <= back.size(), "too many indices for a tensor of rank ", back.size());
  front.insert(front.end(), back.begin() + static_cast<ptrdiff_t>(from), back.end());
  return front;
}

Axes all_axes(int rank) {
  Axes axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Axes wrap_axes(Axes axes, int rank) {
  for (int& axis : axes) axis = wrap_axis(axis, rank);
  std::ranges::sort(axes);
  return axes;
}

Values present(Values values) {
  std::erase(values, Value());
  return values;
}

// A number beyond int64 is halved first. Its lowest bit stays, so that it rounds as the whole would.
Value float_of_unsigned(Value x, DType to) {
  const Value bits = cast(x, DType::i64);
  const Value half = (map(Fn::shr, bits, 1) & int64_t{INT64_MAX}) | (bits & 1);
  return select(lt(bits, 0), cast(half, to) * 2, cast(bits, to));
}

Value unsigned_of_float(Value x) {
  const Value is_low = lt(x, 0x1p63);
  const Value bits = cast(select(is_low, x, x - 0x1p63), DType::i64);
  return cast(select(is_low, bits, bits | int64_t{INT64_MIN}), DType::u64);
}

}  // namespace

Value input(Network& network, std::string name, Type type) {
  return network.add(op::Input{std::move(name)}, {}, std::move(type));
}

Value constant(Network& network, Bytes bytes, Type type, std::string name) {
  return network.add(op::Constant{std::move(bytes), std::move(name)}, {}, std::move(type));
}

Value state(Network& network, Bytes initial, Type type, std::string name) {
  return network.add(op::State{std::move(initial), std::move(name)}, {}, std::move(type));
}

Value full(Network& network, Scalar value, DType dtype, const Shape& shape) {
  return broadcast(network.add(op::Literal{value.to(dtype)}, {}, {dtype, {}}), shape);
}

Value scalar_like(Value like, Scalar value) { return full(like.network(), value, like.dtype()); }

Value size_value(Network& network, const Expr& value) {
  if (value.is_constant()) return full(network, value.value(), DType::i64);
  return network.add(op::Size{value}, {}, {DType::i64, {}});
}

Value iota(Network& network, const Expr& count) { return network.add(op::Iota{}, {}, {DType::i64, {count}}); }

Value positions(Network& network, const Shape& shape, int axis) {
  axis = wrap_axis(axis, static_cast<int>(shape.size()));
  Shape line(shape.size(), 1);
  line[axis] = shape[axis];
  return reshape(iota(network, shape[axis]), line);
}

Value seed(Network& network) { return network.add(op::Seed{}, {}, {DType::i64, {}}); }

std::optional<Scalar> literal_of(Value x) {
  while (x.as<op::Broadcast>() || x.as<op::Reshape>() || x.as<op::Permute>() || x.as<op::Slice>()) {
    x = x->inputs[0];
  }
  const auto* literal = x.as<op::Literal>();
  return literal ? std::optional(literal->value) : std::nullopt;
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (size_t i = 0; i < shorter.size(); ++i) {
    Expr& size = result[result.size() - shorter.size() + i];
    if (size == 1 || (shorter[i].is_constant() && shorter[i] != 1 && !size.is_constant())) size = shorter[i];
  }
  return result;
}

Value map(Fn fn, Values operands) {
  Shape shape = broadcast_together(operands);
  const Value last = operands.back();
  const DType dtype = is_comparison(fn) ? DType::boolean : last.dtype();
  return last.network().add(op::Map{fn}, std::move(operands), {dtype, std::move(shape)});
}

Value map(Fn fn, const Operand& a, const Operand& b) {
  return map(fn, Values{resolve(a, b.value), resolve(b, a.value)});
}

Value select(Value condition, const Operand& if_true, const Operand& if_false) {
  return map(Fn::select,
             Values{condition, resolve(if_true, if_false.value), resolve(if_false, if_true.value)});
}

Value cast(Value x, DType to) {
  if (x.dtype() == to) return x;
  if (x.dtype() == DType::u64 && is_float(to)) return cast(float_of_unsigned(x, arithmetic_type(to)), to);
  if (to == DType::u64 && is_float(x.dtype())) return unsigned_of_float(widen(x));
  if (const auto number = literal_of(x)) return full(x.network(), *number, to, x.shape());
  return x.network().add(op::Map{Fn::cast}, {x}, {to, x.shape()});
}

Value bitcast(Value x, DType to) {
  return x.dtype() == to ? x : x.network().add(op::Map{Fn::bitcast}, {x}, {to, x.shape()});
}

Value widen(Value x) { return is_narrow_float(x.dtype()) ? cast(x, DType::f32) : x; }

int wrap_axis(int64_t axis, int rank) {
  require(axis >= -rank && axis < rank, "axis ", axis, " is out of range for rank ", rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Value reshape(Value x, Shape shape) {
  if (x.as<op::Reshape>()) x = x->inputs[0];
  return x.shape() == shape ? x : add_like(op::Reshape{}, {x}, std::move(shape));
}

Value unsqueeze(Value x, int axis) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + wrap_axis(axis, x.rank() + 1), 1);
  return reshape(x, shape);
}

Value squeeze(Value x, int axis) {
  Shape shape = x.shape();
  shape.erase(shape.begin() + wrap_axis(axis, x.rank()));
  return reshape(x, shape);
}

Value permute(Value x, Axes order) {
  Shape shape;
  for (int& axis : order) {
    axis = wrap_axis(axis, x.rank());
    shape.push_back(x.size(axis));
  }
  if (const auto* inner = x.as<op::Permute>()) {
    for (int& axis : order) axis = inner->order[axis];
    x = x->inputs[0];
  }
  return order == all_axes(x.rank()) ? x : add_like(op::Permute{std::move(order)}, {x}, shape);
}

Value transpose(Value x, int a, int b) {
  Axes order = all_axes(x.rank());
  std::swap(order[wrap_axis(a, x.rank())], order[wrap_axis(b, x.rank())]);
  return permute(x, order);
}

Value move_axis(Value x, int from, int to) {
  Axes order = all_axes(x.rank());
  from = wrap_axis(from, x.rank());
  order.erase(order.begin() + from);
  order.insert(order.begin() + wrap_axis(to, x.rank()), from);
  return permute(x, order);
}

Value slice(Value x, int axis, const Expr& start, const Expr& count, const Expr& step) {
  axis = wrap_axis(axis, x.rank());
  if (start == 0 && step == 1 && count == x.size(axis)) return x;
  op::Slice attributes{Shape(x.rank(), 0), Shape(x.rank(), 1)};
  attributes.starts[axis] = start;
  attributes.steps[axis] = step;
  Shape shape = x.shape();
  shape[axis] = count;
  return add_like(std::move(attributes), {x}, shape);
}

Value broadcast(Value x, const Shape& shape) {
  if (x.shape() == shape) return x;
  require(x.shape().size() <= shape.size(), "cannot broadcast ", x.shape(), " to ", shape);
  if (x.as<op::Broadcast>()) {
    // Checks the sizes that the inner broadcast gave, which are about to be forgotten.
    for (int i = 1; i <= x.rank(); ++i) {
      if (x.size(-i) == 1 || x.size(-i) == shape[shape.size() - i]) continue;
      x.network().guard(equal(x.size(-i), shape[shape.size() - i]),
                        str("cannot broadcast ", x.shape(), " to ", shape));
    }
    x = x->inputs[0];
  }
  x = reshape(x, followed_by(Shape(shape.size() - x.rank(), 1), x.shape()));
  return x.shape() == shape ? x : add_like(op::Broadcast{}, {x}, shape);
}

Value pad(Value x, const Shape& before, const Shape& after, const Operand& fill) {
  Shape shape = x.shape();
  for (size_t i = 0; i < shape.size(); ++i) shape[i] = shape[i] + before.at(i) + after.at(i);
  if (shape == x.shape() && before == Shape(shape.size(), 0)) return x;
  return add_like(op::Pad{before}, {x, resolve(fill, x)}, shape);
}

Value concat(const Values& parts, int axis) {
  require(!parts.empty(), "there is nothing to concatenate");
  if (parts.size() == 1) return parts[0];
  axis = wrap_axis(axis, parts[0].rank());
  Shape shape = parts[0].shape();
  shape[axis] = 0;
  for (const Value part : parts) shape[axis] = shape[axis] + part.size(axis);
  return add_like(op::Concat{axis}, parts, shape);
}

Value gather(Value data, Values indices) {
  for (Value& index : indices) index = cast(index, DType::i64);
  Shape shape = followed_by(broadcast_together(indices), data.shape(), indices.size());
  indices.insert(indices.begin(), data);
  return add_like(op::Gather{}, std::move(indices), std::move(shape));
}

Value scatter(Value data, Values indices, Value updates, std::optional<Fn> combine, Value mask) {
  const size_t count = indices.size();
  for (Value& index : indices) index = cast(index, DType::i64);
  indices.insert(indices.begin(), mask ? mask : full(data.network(), 1, DType::boolean));
  updates = broadcast(updates, followed_by(broadcast_together(indices), data.shape(), count));
  indices.insert(indices.begin(), {data, updates});
  return add_like(op::Scatter{combine}, std::move(indices), data.shape());
}

Value take(Value x, int axis, Value index) {
  axis = wrap_axis(axis, x.rank());
  const Value picked = gather(move_axis(x, axis, 0), {index});
  Axes order = all_axes(picked.rank());
  std::rotate(order.begin(), order.begin() + index.rank(), order.begin() + index.rank() + axis);
  return permute(picked, order);
}

Value take_along(Value x, int axis, Value index) {
  axis = wrap_axis(axis, x.rank());
  Values indices;
  for (int i = 0; i < x.rank(); ++i)
    indices.push_back(i == axis ? index : positions(x.network(), index.shape(), i));
  return gather(x, indices);
}

Value reduce(Fn fn, Value x, Axes axes) {
  if (axes.empty()) return x;
  axes = wrap_axes(std::move(axes), x.rank());
  std::erase_if(axes, [&](int axis) { return x.size(axis) == 1; });
  if (axes.empty()) return x;
  Shape shape = x.shape();
  for (const int axis : axes) shape[axis] = 1;
  return add_like(op::Reduce{fn, std::move(axes)}, {x}, shape);
}

Value mean(Value x, const Axes& axes) {
  Expr count = 1;
  for (const int axis : axes) count = count * x.size(axis);
  const Value total = reduce(Fn::add, widen(x), axes);
  return cast(total / cast(size_value(x.network(), count), total.dtype()), x.dtype());
}

Value scan(Fn fn, Value x, int axis) {
  return add_like(op::Scan{fn, wrap_axis(axis, x.rank())}, {x}, x.shape());
}

Value segment_numbers(Value starts, const Expr& count) {
  starts = cast(starts, DType::i64);
  const Value marks =
      scatter(full(starts.network(), 0, DType::i64, {count + 1}), {starts}, scalar_like(starts, 1), Fn::add);
  return slice(scan(Fn::add, marks, 0), 0, 0, count) - 1;
}

Value sort_positions(Value x, int axis, bool descending, const Expr& count) {
  axis = wrap_axis(axis, x.rank());
  Shape shape = x.shape();
  shape[axis] = count;
  return x.network().add(op::Sort{axis, descending}, {x}, {DType::i64, shape});
}

Value pool(op::Pool attributes, Value x, const Shape& sizes) {
  require(sizes.size() == attributes.windows.size() && sizes.size() <= x.shape().size(), "cannot pool ",
          x.shape(), " to ", sizes);
  const Shape shape = followed_by(Shape(x.shape().begin(), x.shape().end() - std::ssize(sizes)), sizes);
  const DType dtype = attributes.kind == op::Pool::Kind::argmax ? DType::i64 : x.dtype();
  return x.network().add(std::move(attributes), {x}, {dtype, shape});
}

Value softmax(Value x, int axis, bool log) {
  return add_like(op::Softmax{wrap_axis(axis, x.rank()), log}, {x}, x.shape());
}

Value normalize(Value x, Axes axes, double epsilon, bool centered) {
  return add_like(op::Normalization{wrap_axes(std::move(axes), x.rank()), epsilon, centered}, {x}, x.shape());
}

Value matmul(Value a, Value b, Value bias) {
  require(a.rank() >= 2 && b.rank() >= 2, "cannot multiply ", a.shape(), " by ", b.shape());
  const auto batch_of = [](Value x) { return Shape(x.shape().begin(), x.shape().end() - 2); };
  const Shape batch = broadcast_shapes(batch_of(a), batch_of(b));
  const auto spread = [&](Value x) { return broadcast(x, followed_by(batch, x.shape(), x.rank() - 2)); };
  return add_like(op::Matmul{}, present({spread(a), spread(b), bias}),
                  followed_by(batch, {a.size(-2), b.size(-1)}));
}

Value convolve(op::Convolution attributes, Value x, Value weight, Value bias, const Shape& sizes) {
  require(weight.shape().size() == attributes.windows.size() + 2, "the weight ", weight.shape(),
          " does not suit ", attributes.windows.size(), " spatial axes");
  for (int i = 2; i < weight.rank(); ++i) attributes.windows[i - 2].size = weight.size(i);
  const Expr channels = attributes.transposed ? weight.size(1) * attributes.groups : weight.size(0);
  return add_like(std::move(attributes), present({x, weight, bias}),
                  followed_by({x.size(0), channels}, sizes));
}

Value attention(op::Attention attributes, Value q, Value k, Value v, Value mask) {
  require(q.rank() == 4 && k.rank() == 4 && v.rank() == 4, "attention needs operands of rank 4");
  if (mask) mask = broadcast(mask, {q.size(0), q.size(1), q.size(2), k.size(2)});
  return add_like(attributes, present({q, k, v, mask}), {q.size(0), q.size(1), q.size(2), v.size(3)});
}

void bind_size(const Expr& symbol, Value x) {
  add_like(op::Bind{symbol}, {cast(reshape(x, {}), DType::i64)}, {});
}

void check(Value condition, std::string message) {
  add_like(op::Check{std::move(message)}, {condition}, condition.shape());
}

Value nonzero(Value mask, const Expr& count) {
  Network& network = mask.network();
  const Value flat = reshape(mask, {count_of(mask.shape())});
  const Value ones = cast(flat, DType::i64);
  const Value slots = scan(Fn::add, ones, 0) - 1;
  bind_size(count, reduce(Fn::add, ones, {0}));
  const Value found =
      scatter(full(network, 0, DType::i64, {count}), {slots}, iota(network, flat.size(0)), {}, flat);
  if (mask.rank() == 0) return full(network, 0, DType::i64, {count, 0});
  Values columns;
  const Shape strides = dense_strides(mask.shape());
  for (int i = 0; i < mask.rank(); ++i) {
    const Value quotient = unsqueeze(found, 1) / size_value(network, strides[i]);
    columns.push_back(i == 0 ? quotient : map(Fn::rem, quotient, size_value(network, mask.size(i))));
  }
  return concat(columns, 1);
}

}  // namespace kilnrt
