// Hopper's pipelined attention kernel, for many queries.
#pragma once

#include "kilnrt/cuda/tactic.h"

namespace kilnrt::cuda {

// The most promising first. There are none for a step that does not suit the kernel.
Candidates pipeline_candidates(const kernel::Attention& attention, const Setting& setting);

}  // namespace kilnrt::cuda
