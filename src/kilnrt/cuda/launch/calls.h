#pragma once

#include "kilnrt/cuda/driver/device.h"

namespace kilnrt::cuda {

// The one way to run a Call step, which must outlive it. The emulator has no device: it runs the host's
// function, and can build but not launch a compiled kernel.
Tactic call_tactic(const kernel::Call& call, Device* device);

}  // namespace kilnrt::cuda
