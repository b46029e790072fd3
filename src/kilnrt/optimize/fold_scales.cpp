// Moves a scale and shift of each channel into the convolution before it. Where that would change a result,
// they stay, and become the convolution's epilogue.
#include <algorithm>
#include <cmath>
#include <span>

#include "kilnrt/network/builder.h"
#include "kilnrt/network/rewrite.h"
#include "kilnrt/optimize/constants.h"
#include "kilnrt/optimize/passes.h"

namespace kilnrt::passes {
namespace {

bool is_per_channel(Value x) {
  if (!x.as<op::Broadcast>() || x.rank() < 3) return false;
  const Value small = x->inputs[0];
  return small.size(1) == x.size(1) && count_of(small.shape()) == x.size(1);
}

// convolution * scale + shift. The last two have one element for each channel.
struct Scaled {
  Scaled(Value product, Value shift)
      : convolution(is_map(product->inputs[0], Fn::cast) ? product->inputs[0]->inputs[0]
                                                         : product->inputs[0]),
        scale(product->inputs[1]->inputs[0]),
        shift(shift->inputs[0]) {}

  Value weight() const { return convolution->inputs[1]; }
  Value bias() const { return convolution->inputs.size() == 3 ? convolution->inputs[2] : Value(); }
  int channel_axis() const { return convolution.as<op::Convolution>()->transposed ? 1 : 0; }

  Value convolution, scale, shift;
};

// The pattern that ends in `sum`, if nothing else looks at the values in between.
std::optional<Scaled> match(Value sum, const std::vector<Values>& users, const std::vector<bool>& exposed) {
  const auto is_private = [&](Value x) { return users[x->id].size() == 1 && !exposed[x->id]; };
  if (!is_map(sum, Fn::add) || sum.dtype() != DType::f32 || !is_per_channel(sum->inputs[1])) return {};
  const Value product = sum->inputs[0];
  if (!is_map(product, Fn::mul) || !is_per_channel(product->inputs[1])) return {};
  const Scaled scaled(product, sum->inputs[1]);
  const Value x = scaled.convolution, widened = product->inputs[0];
  const auto* convolution = x.as<op::Convolution>();
  if (!convolution || (convolution->transposed && convolution->groups != 1)) return {};
  if (!is_private(product) || !is_private(widened) || !is_private(x)) return {};
  if (x == widened) return scaled;
  // Only an operator's own widening, which it rounds back, may go. The model's casts ask for float32.
  const auto is_own_cast = [&](Value y) {
    return is_map(y, Fn::cast) && y->origin->node == sum->origin->node;
  };
  const bool is_internal = is_half(x.dtype()) && is_own_cast(widened) && is_private(sum) &&
                           is_own_cast(users[sum->id][0]) && users[sum->id][0].dtype() == x.dtype();
  return is_internal ? std::optional(scaled) : std::nullopt;
}

// Whether the scaled weights and the new bias are finite in their type, and keep their digits.
bool stays_in_range(const Scaled& s) {
  const auto scales = elements_of(s.scale), shifts = elements_of(s.shift);
  if (!scales || !shifts) return false;
  const auto biases = s.bias() ? elements_of(s.bias()) : std::vector<float>(scales->size());
  const auto weights = elements_of(s.weight());
  if (!biases || !weights || weights->empty()) return false;

  const DTypeFacts& type = facts_of(s.weight().dtype());
  // With room to spare, because a device's scale may differ from the host's in the last place.
  const auto largest = static_cast<float>(type.largest / 2), least = static_cast<float>(type.least_normal);
  // A large bias cancels against the sum, and what its rounding to a half type lost would be all that is
  // left.
  const float largest_bias = is_half(type.type) ? 16 : largest;
  const size_t channels = scales->size();
  const size_t runs = s.channel_axis() == 0 ? 1 : s.weight().size(0).value();
  const size_t length = weights->size() / channels / runs;
  for (size_t channel = 0; channel < channels; ++channel) {
    const float scale = (*scales)[channel];
    if (!(std::abs((*biases)[channel] * scale + (*shifts)[channel]) <= largest_bias)) return false;
    int64_t used = 0, fitting = 0, subnormal = 0;
    for (size_t run = 0; run < runs; ++run) {
      for (const float weight : std::span(*weights).subspan((run * channels + channel) * length, length)) {
        const float size = std::abs(weight * scale);
        used += weight != 0;
        fitting += size <= largest;
        subnormal += (weight != 0) & (size < least);
      }
    }
    // Among many float16 weights a few are always subnormal, and too small to count.
    const int64_t allowed = type.type == DType::f16 ? used / 4 : 0;
    if (fitting != static_cast<int64_t>(runs * length) || (scale != 0 && subnormal > allowed)) return false;
  }
  return true;
}

// A weight that rounded to zero would turn an infinite input into NaN.
Value round_weights(Value weight, DType dtype) {
  if (dtype != DType::f16) return cast(weight, dtype);
  constexpr double least = 0x1p-24;
  return cast(
      select(gt(weight, 0), maximum(weight, least), select(lt(weight, 0), minimum(weight, -least), weight)),
      dtype);
}

Value fold(const Scaled& s) {
  const Value old = s.convolution;
  const Value scale = reshape(s.scale, {old.size(1)}), shift = reshape(s.shift, {old.size(1)});
  Shape along_channels(old.rank(), 1);
  along_channels[s.channel_axis()] = old.size(1);
  const Value weight = round_weights(widen(s.weight()) * reshape(scale, along_channels), old.dtype());
  const Value bias = cast(s.bias() ? widen(s.bias()) * scale + shift : shift, old.dtype());
  const Shape sizes(old.shape().begin() + 2, old.shape().end());
  return convolve(*old.as<op::Convolution>(), old->inputs[0], weight, bias, sizes);
}

}  // namespace

std::unique_ptr<Network> fold_scales(const Network& network) {
  const std::vector<Values> users = users_of(network);
  std::vector<bool> exposed(users.size());
  for (const Value output : network.outputs) exposed[output->id] = true;
  for (const Update& update : network.updates) exposed[update.value->id] = true;
  return rewrite(network, [&](Network& /*into*/, const Layer& layer, const Values& in) {
    if (layer.network != &network) return Value();
    const std::optional<Scaled> scaled = match(Value(&layer), users, exposed);
    return scaled && stays_in_range(*scaled) ? widen(fold({in[0], in[1]})) : Value();
  });
}

}  // namespace kilnrt::passes
