// Finds the weights that a model widens and scales with ordinary arithmetic. As a Dequantize they stay
// narrow.
#include <algorithm>
#include <span>

#include "kilnrt/network/quantized.h"
#include "kilnrt/network/rewrite.h"
#include "kilnrt/optimize/passes.h"

namespace kilnrt::passes {
namespace {

bool is_single(DType dtype) { return is_half(dtype) || dtype == DType::f32; }

bool is_unscaled(Value x) {
  return x.as<op::Dequantize>() && x->inputs.size() == 2 && literal_of(x->inputs[1]) == Scalar(1.0);
}

// Symmetric schemes bring a tensor of zeros, which would keep a product from being narrow.
bool is_all_zeros(Value x) {
  if (const auto number = literal_of(x)) return number->as_double() == 0;
  if (x.as<op::Reshape>() || x.as<op::Permute>() || x.as<op::Broadcast>() || is_map(x, Fn::cast))
    return is_all_zeros(x->inputs[0]);
  if (!x.as<op::Constant>()) return false;
  const Bytes host = x.as<op::Constant>()->bytes.on_host();
  return std::ranges::all_of(std::span(static_cast<const char*>(host.data.get()), host.size),
                             std::logical_not{});
}

// The inverse of spread_blocks.
Value blocks_of(Value x) {
  if (x.as<op::Broadcast>()) return blocks_of(x->inputs[0]);
  if (!x.as<op::Reshape>() || !x->inputs[0].as<op::Broadcast>() || x->inputs[0].rank() != x.rank() + 1)
    return x;
  const Value repeated = x->inputs[0], once = repeated->inputs[0];
  for (int i = 1; i < repeated.rank(); ++i) {
    Shape joined = repeated.shape();
    joined[i - 1] = joined[i - 1] * joined[i];
    joined.erase(joined.begin() + i);
    if (once.size(i) == 1 && joined == x.shape()) return blocks_of(squeeze(once, i));
  }
  return x;
}

Value with_scale(Value weights, Value scale) {
  if (!is_unscaled(weights) || !is_static(scale.shape()) || blocks_of(scale) == scale) return {};
  return weights.network().add(weights->op, {weights->inputs[0], blocks_of(scale)}, weights.type());
}

}  // namespace

std::unique_ptr<Network> keep_narrow(const Network& network) {
  std::map<const Network*, std::vector<bool>> constant;
  const auto is_narrow_weight = [&](Value x) {
    if (size_of(x.dtype()) != 1 || x.dtype() == DType::boolean || x.rank() < 2 || literal_of(x)) return false;
    const auto [known, is_new] = constant.try_emplace(x->network);
    if (is_new) known->second = constant_layers(x.network());
    return static_cast<bool>(known->second[x->id]);
  };
  return rewrite(network, [&](Network& into, const Layer& layer, const Values& in) {
    const Value old(&layer);
    if (old.as<op::Quantize>() || old.as<op::Dequantize>()) {
      const bool has_no_zero = in.size() == 3 && is_integer(in[2].dtype()) && is_all_zeros(in[2]);
      return has_no_zero ? into.add(layer.op, {in[0], in[1]}, layer.type) : Value();
    }
    if (!is_single(old.dtype())) return Value();
    if (is_map(old, Fn::mul)) return is_unscaled(in[0]) ? with_scale(in[0], in[1]) : with_scale(in[1], in[0]);
    if (!is_map(old, Fn::cast)) return Value();
    if (is_narrow_weight(layer.inputs[0])) return dequantize(in[0], unit_scale(in[0]), {}, old.dtype());
    const bool rounds_once =
        in[0].as<op::Dequantize>() && (in[0].dtype() == DType::f32 || is_unscaled(in[0]));
    return rounds_once ? into.add(in[0]->op, in[0]->inputs, layer.type) : Value();
  });
}

}  // namespace kilnrt::passes
