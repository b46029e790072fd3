// Weights that stay on the host, and come to the device shortly before each use.
#pragma once  // internal

#include "kilnrt/plan/plan.h"

namespace kilnrt {

// Smaller weights always stay on the device, and count against no budget.
constexpr size_t least_streamed_bytes = 32 << 10;

// The plan's own constant and folded buffers that are large enough, in the order of their first use.
std::vector<kernel::BufferId> streamable_weights(const Plan& plan);

// Gives each step that reads a buffer which is `on_host` a temporary in its place, and an earlier Fetch.
void add_fetches(Plan& plan);

}  // namespace kilnrt
