#pragma once  // internal

#include "kilnrt/kernel/step.h"

namespace kilnrt::kernel {

// Whether the layer becomes a Matmul, Convolution or Attention step on this target.
bool stays_whole(const Layer& layer, const Target& target);

// Spells out the layers that are neither a step nor scalar code: softmax, normalization, and the
// products that the target does not keep whole. Scans and sorts come to run along the rows of a matrix.
std::unique_ptr<Network> expand(const Network& network, const Target& target);

// One such layer, as reductions and arithmetic.
Value expand_normalization(const op::Normalization& a, Value x);

}  // namespace kilnrt::kernel
