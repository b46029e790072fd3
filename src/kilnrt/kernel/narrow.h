#pragma once  // internal

#include "kilnrt/kernel/step.h"

namespace kilnrt::kernel {

// Suits a quantised network to the target. A product of dequantised operands becomes a narrow one where the
// target has such a step, and a narrow one is widened where it has none. A max pool takes the levels as they
// are. No Quantize is left.
std::unique_ptr<Network> narrow_products(const Network& network, const Target& target);

// The Dequantize, of shape [N, K], whose inputs the step of this Matmul layer is to read; or no value.
Value narrow_weights_of(const Layer& matmul, const Target& target);

// Makes those inputs the step's `b` and its parameters. `view_of` gives a value, dense in an order.
void set_narrow_weights(Matmul& step, Value weights, const std::function<View(Value, const Axes&)>& view_of);

}  // namespace kilnrt::kernel
