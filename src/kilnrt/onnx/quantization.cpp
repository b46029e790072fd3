#include "kilnrt/onnx/quantization.h"

#include <algorithm>
#include <cmath>

#include "kilnrt/network/quantized.h"
#include "kilnrt/optimize/constants.h"

namespace kilnrt::onnx {
namespace {

struct Scales {
  std::vector<float> values;
  int axis;
};

// What a level stands for.
std::optional<Scales> scales_of(const Op& op, Value parameter, const Shape& shape) {
  const Expr count = count_of(parameter.shape());
  const auto axis = static_cast<int>(std::ranges::find(parameter.shape(), count) - parameter.shape().begin());
  if (count != 1 && (axis == parameter.rank() || shape[axis] != count)) return {};
  while (parameter.as<op::Permute>() || parameter.as<op::Reshape>()) {
    if (std::ranges::count(parameter.shape(), count) == 0 && count != 1) return {};
    if (parameter.as<op::Permute>() && std::ranges::count(parameter->inputs[0].shape(), count) == 0)
      return {};
    parameter = parameter->inputs[0];
  }
  std::optional<std::vector<float>> values = elements_of(parameter);
  if (!values) return {};
  const auto* quantize = std::get_if<op::Quantize>(&op);
  for (float& value : *values) {
    if (quantize != nullptr && !quantize->divides) value = 1 / value;
    if (!std::isnormal(value) || value < 0) return {};
  }
  return Scales{std::move(*values), axis};
}

Scales scales_of(Value x) { return scales_of(x->op, x->inputs[1], x.shape()).value(); }

bool are_alike(const Scales& a, const Scales& b) {
  const auto is_near = [](float x, float y) { return std::abs(x - y) <= x * 0x1p-22F; };
  return a.axis == b.axis && std::ranges::equal(a.values, b.values, is_near);
}

Name apply(const char* op, const Name& x, const Scales& scales, DType narrow, Emitter& out) {
  const size_t count = scales.values.size();
  const Shape shape = count == 1 ? Shape{} : Shape{static_cast<int64_t>(count)};
  const Name scale = out.weight(out.origin->node + ".scale", {DType::f32, shape},
                                Bytes::copy_of(scales.values.data(), count * sizeof(float)));
  const Name zero = out.weight(out.origin->node + ".zero", {narrow, shape},
                               Bytes::copy_of(std::vector<char>(count).data(), count));
  return out.add(op, {x, scale, zero}, count == 1 ? Attributes{} : Attributes{{"axis", scales.axis}});
}

// QuantizeLinear stops only at the ends of its type.
Value within_bounds(const op::Quantize& a, const Values& in, DType to) {
  const DTypeFacts& type = facts_of(to);
  const double highest = is_float(to) ? type.largest : static_cast<double>(type.highest);
  const double lowest = is_float(to) ? -highest : static_cast<double>(type.lowest);
  const Value step = a.divides ? widen(in[1]) : 1 / widen(in[1]);
  Value x = widen(in[0]);
  if (a.lowest > lowest) x = maximum(x, step * a.lowest);
  if (a.highest < highest) x = minimum(x, step * a.highest);
  return x;
}

Value plain_quantize(const op::Quantize& a, const Values& in, DType to) {
  const auto parameter = [&](int i) { return spread_blocks(cast(in[i], DType::f32), in[0].shape()); };
  Value x = map(a.divides ? Fn::div : Fn::mul, widen(in[0]), parameter(1));
  if (is_integer(to)) x = map(Fn::round, x);
  return cast(minimum(maximum(in.size() == 3 ? x + parameter(2) : x, a.lowest), a.highest), to);
}

}  // namespace

Value restrict_quantization(const Layer& layer, const Values& in) {
  const Value old(&layer);
  const auto* forwards = old.as<op::Quantize>();
  const DType narrow = forwards ? old.dtype() : in[0].dtype();
  const bool suits = in.size() == 2 && (narrow == DType::i8 || narrow == DType::f8e4m3) &&
                     scales_of(layer.op, in[1], old.shape());
  if (forwards) {
    return suits ? quantize(*forwards, within_bounds(*forwards, in, narrow), in[1], {}, narrow)
                 : plain_quantize(*forwards, in, narrow);
  }
  if (suits && (in[0].as<op::Constant>() || in[0].as<op::Quantize>()))
    return cast(dequantize(in[0], in[1], {}, DType::f32), old.dtype());
  if (suits && old.rank() == 2 && in[0].as<op::Permute>() && in[0]->inputs[0].as<op::Constant>()) {
    const Value weight = dequantize(in[0]->inputs[0], transpose(in[1], 0, 1), {}, DType::f32);
    return cast(transpose(weight, 0, 1), old.dtype());
  }
  return expand_dequantize(*old.as<op::Dequantize>(), in, old.dtype());
}

Name emit_quantization(Value x, const std::function<Name(Value)>& name, Emitter& out) {
  const Value from = x->inputs[0];
  const Scales scales = scales_of(x);
  if (x.as<op::Quantize>()) {
    const Name q = apply("QuantizeLinear", name(from), scales, x.dtype(), out);
    return is_float(x.dtype()) ? q : out.cast(q, stored_type(x.dtype()));
  }
  Name q;
  if (const auto* weight = from.as<op::Constant>()) {
    q = out.weight(weight->name.empty() ? x->origin->node + ".folded" : weight->name, from.type(),
                   weight->bytes);
  } else {
    // TensorRT looks for a pair with one scale, which a reciprocal taken twice may have lost.
    const Scales own = scales_of(from);
    q = apply("QuantizeLinear", name(from->inputs[0]), are_alike(own, scales) ? scales : own, from.dtype(),
              out);
  }
  return apply("DequantizeLinear", q, scales, from.dtype(), out);
}

}  // namespace kilnrt::onnx
