#include "kilnrt/network/quantized.h"

#include "kilnrt/base/error.h"

namespace kilnrt {
namespace {

Values with_parameters(Value x, Value scale, Value zero) {
  Values inputs = {x};
  for (Value parameter : {scale, zero}) {
    if (!parameter) continue;
    while (parameter.rank() < x.rank()) parameter = unsqueeze(parameter, 0);
    inputs.push_back(parameter);
  }
  return inputs;
}

Value as_f32(Value x) { return cast(x, DType::f32); }

// The shape that parameters for blocks of `from` take when that is reshaped, if their order stays.
std::optional<Shape> reshaped_blocks(const Shape& blocks, const Shape& from, const Shape& to) {
  if (count_of(blocks) == 1) return Shape(to.size(), 1);
  // A block must be a run of neighbours in memory, within a row.
  if (to.empty() || !std::equal(blocks.begin(), blocks.end() - 1, from.begin())) return {};
  const Expr run = floordiv(from.back(), blocks.back());
  if (run == 0 || mod(to.back(), run) != 0) return {};
  Shape result = to;
  result.back() = floordiv(to.back(), run);
  return result;
}

}  // namespace

Value quantize(op::Quantize attributes, Value x, Value factor, Value zero, DType to) {
  return x.network().add(attributes, with_parameters(x, factor, zero), {to, x.shape()});
}

Value dequantize(Value q, Value scale, Value zero, DType to, bool packed) {
  Shape shape = q.shape();
  if (packed) shape.at(q.rank() - 1) = q.size(-1) * 2;
  return q.network().add(op::Dequantize{packed}, with_parameters(q, scale, zero), {to, shape});
}

std::optional<Dequantized> dequantized(Value x) {
  if (const auto* a = x.as<op::Dequantize>()) {
    const Values& in = x->inputs;
    return Dequantized{in[0], in[1], in.size() == 3 ? in[2] : Value(), a->packed};
  }
  const auto* permutation = x.as<op::Permute>();
  if (!permutation && !x.as<op::Reshape>()) return {};
  std::optional<Dequantized> d = dequantized(x->inputs[0]);
  if (!d || d->packed) return {};
  if (permutation) {
    d->q = permute(d->q, permutation->order);
    d->change_parameters([&](Value p) { return permute(p, permutation->order); });
  } else {
    const std::optional<Shape> blocks = reshaped_blocks(d->scale.shape(), d->q.shape(), x.shape());
    if (!blocks) return {};
    d->q = reshape(d->q, x.shape());
    d->change_parameters([&](Value p) { return reshape(p, *blocks); });
  }
  return d;
}

Value unit_scale(Value q) { return full(q.network(), 1, DType::f32, Shape(q.rank(), 1)); }

Value spread_blocks(Value parameter, const Shape& shape) {
  for (int i = 0; i < parameter.rank(); ++i) {
    if (parameter.size(i) == 1 || parameter.size(i) == shape.at(i)) continue;
    Shape whole = parameter.shape(), blocks = whole;
    whole[i] = shape[i];
    blocks.insert(blocks.begin() + i + 1, floordiv(shape[i], blocks[i]));
    parameter = reshape(broadcast(unsqueeze(parameter, i + 1), blocks), whole);
  }
  return broadcast(parameter, shape);
}

Value pack_nibbles(Value q) {
  const auto half = [&](int first) {
    return cast(slice(q, -1, first, floordiv(q.size(-1), 2), 2), DType::i32) + 8;
  };
  return cast(half(0) | map(Fn::shl, half(1), 4), DType::u8);
}

Value expand_quantize(const op::Quantize& attributes, const Values& inputs, DType to) {
  const auto parameter = [&](int i) { return spread_blocks(as_f32(inputs[i]), inputs[0].shape()); };
  Value x = map(attributes.divides ? Fn::div : Fn::mul, as_f32(inputs[0]), parameter(1));
  if (inputs.size() == 3) x = map(Fn::round, x) + parameter(2);
  x = minimum(maximum(x, attributes.lowest), attributes.highest);
  return cast(is_float(to) ? x : bitcast(select(eq(x, x), x, 0) + integer_ruler, DType::i32), to);
}

Value expand_dequantize(const op::Dequantize& attributes, const Values& inputs, DType to) {
  Value q = inputs[0];
  if (attributes.packed) {
    Shape shape = q.shape();
    shape.back() = shape.back() * 2;
    const Value shifts = cast(iota(q.network(), 2), DType::i32) * 4;
    q = reshape((map(Fn::shr, unsqueeze(cast(q, DType::i32), -1), shifts) & 15) - 8, shape);
  }
  const auto parameter = [&](int i) { return as_f32(spread_blocks(inputs[i], q.shape())); };
  if (inputs.size() == 2) return cast(as_f32(q) * parameter(1), to);
  return cast(is_float(inputs[2].dtype()) ? as_f32(q) * parameter(1) + parameter(2)
                                          : (as_f32(q) - parameter(2)) * parameter(1),
              to);
}

std::optional<DType> accumulator_of(DType narrow) {
  return narrow == DType::i8 || is_float8(narrow) ? std::optional(arithmetic_type(narrow)) : std::nullopt;
}

bool is_narrow_product(const Layer& layer) {
  const Value x(&layer);
  return (x.as<op::Matmul>() || x.as<op::Convolution>()) && !layer.inputs.empty() &&
         accumulator_of(layer.inputs[0].dtype()) == x.dtype();
}

Value narrow_matmul(Value a, Value b, op::Matmul attributes) {
  const std::optional<DType> sums = accumulator_of(a.dtype());
  require(sums && a.rank() >= 2 && a.rank() == b.rank(), "cannot multiply ", a.type(), " by ", b.type());
  Shape shape = a.shape();
  shape.back() = b.size(-1);
  return a.network().add(attributes, {a, b}, {*sums, shape});
}

}  // namespace kilnrt
