// Finds the grouped products that may start on their matrices early.
#pragma once  // internal

#include "kilnrt/kernel/step.h"

namespace kilnrt::kernel {

// Sets Matmul::repeats_groups in the steps of one segment.
void mark_repeated_groups(std::span<Step> steps);

}  // namespace kilnrt::kernel
