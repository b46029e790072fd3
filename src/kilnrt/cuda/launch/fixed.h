#pragma once

#include "kilnrt/cuda/driver/device.h"

namespace kilnrt::cuda {

// The one way to run a Call or a Fetch, which must outlive it; nothing for any other step. The emulator has
// no device: it runs the host's functions, and can build but not launch a compiled kernel.
std::optional<Tactic> fixed_tactic(const kernel::Step& step, Device* device);

}  // namespace kilnrt::cuda
