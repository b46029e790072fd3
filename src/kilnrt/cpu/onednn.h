#pragma once

#include "kilnrt/cpu/panels.h"

namespace kilnrt::cpu {

// Any convolution, transposed or not, with its bias but not its epilogue.
void add_onednn_convolution(Pipeline& pipeline, Weights& weights, const kernel::Convolution& step);

}  // namespace kilnrt::cpu
