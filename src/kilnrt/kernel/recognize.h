#pragma once  // internal

#include "kilnrt/kernel/step.h"

namespace kilnrt::kernel {

// Turns softmax(q @ k * scale + mask) @ v into one Attention layer, where the target has a kernel for it.
// On tensor cores, any elementwise work may stand in place of the scale and the mask.
std::unique_ptr<Network> recognize_attention(const Network& network, const Target& target);

}  // namespace kilnrt::kernel
