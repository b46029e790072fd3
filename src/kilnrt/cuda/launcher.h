#pragma once

#include "kilnrt/cuda/tuner.h"

namespace kilnrt::cuda {

// Tunes and loads a segment for one set of sizes, and records it as a CUDA graph. `addresses` has an
// entry for every buffer, constants too.
std::unique_ptr<Launcher> make_launcher(const Plan& plan, const stage::Segment& segment,
                                        const SymbolValues& sizes, std::vector<void*> addresses,
                                        Stream stream, std::shared_ptr<Workshop> workshop);

}  // namespace kilnrt::cuda
