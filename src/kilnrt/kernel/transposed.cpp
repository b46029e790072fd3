#include "kilnrt/kernel/transposed.h"

#include <algorithm>

#include "kilnrt/network/builder.h"

namespace kilnrt::kernel {

Value transposed_as_plain(const op::Convolution& attributes, const Values& inputs, const Shape& result,
                          const std::function<bool(Value)>& can_run) {
  const auto suits = [](const op::Window& w) {
    return is_static({w.size, w.before}) && w.dilation == 1 && w.size.value() % w.stride.value() == 0 &&
           w.before.value() >= 0 && w.before.value() < w.size.value();
  };
  if (attributes.groups != 1 || !std::ranges::all_of(attributes.windows, suits)) return {};
  const int axes = static_cast<int>(attributes.windows.size());
  const Expr& channels = inputs[0].size(1);
  const Expr& outputs = result[1];

  // Result q * stride + r sums x[q - m] * weight[m * stride + r] over m.
  op::Convolution plain;
  Shape split = {channels, outputs}, strides, taps, counts, whole = {result[0], outputs};
  Axes weight_order = {1, 0}, pixel_order = {0, axes + 1};
  for (int i = 0; i < axes; ++i) {
    const op::Window& w = attributes.windows[i];
    strides.push_back(w.stride);
    taps.push_back(floordiv(w.size, w.stride));
    counts.push_back(ceildiv(mod(w.before, w.stride) + result[i + 2], w.stride));
    plain.windows.push_back({.size = taps[i], .before = taps[i] - 1 - floordiv(w.before, w.stride)});
    split.insert(split.end(), {taps[i], w.stride});
    whole.push_back(counts[i] * w.stride);
    weight_order.insert(weight_order.begin() + i, 2 * i + 3);
    weight_order.push_back(2 * i + 2);
    pixel_order.insert(pixel_order.end(), {axes + 2 + i, i + 1});
  }
  const auto joined = [](Shape first, const Shape& second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
  };
  Value weight = reshape(inputs[1], split);
  for (int i = 0; i < axes; ++i) {
    if (taps[i] != 1) weight = take(weight, 2 * i + 2, taps[i].value() - 1 - iota(weight.network(), taps[i]));
  }
  const Expr columns = count_of(strides) * outputs;
  weight = reshape(permute(weight, weight_order), joined({columns, channels}, taps));
  const Value bias =
      inputs.size() == 3 ? reshape(broadcast(inputs[2], {count_of(strides), outputs}), {columns}) : Value();
  Value y = convolve(plain, inputs[0], weight, bias, counts);
  if (!can_run(y)) return {};
  y = reshape(
      permute(reshape(y, joined(joined({result[0]}, strides), joined({outputs}, counts))), pixel_order),
      whole);
  for (int i = 0; i < axes; ++i)
    y = slice(y, i + 2, mod(attributes.windows[i].before, strides[i]), result[i + 2]);
  return y;
}

}  // namespace kilnrt::kernel
