// Kernels that read along one axis and write along another.
#pragma once

#include "kilnrt/kernel/kernel.h"

namespace kilnrt::cuda {

// The kernel with its axes reordered so that a warp covers a tile of those two, and uses whole sectors of
// both. Nothing if it is no such kernel.
std::optional<kernel::Kernel> in_tiles(const kernel::Kernel& kernel);

}  // namespace kilnrt::cuda
