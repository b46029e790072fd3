#pragma once

#include "kilnrt/cuda/candidate.h"

namespace kilnrt::cuda {

// For each step, the earlier ones that it must directly follow, so that all others can run beside it.
// Temporaries conflict where they share the arena's memory.
std::vector<std::vector<int>> direct_predecessors(const std::vector<kernel::Step>& steps,
                                                  const std::vector<Recipe>& recipes, const Setting& setting,
                                                  Addresses addresses);

}  // namespace kilnrt::cuda
