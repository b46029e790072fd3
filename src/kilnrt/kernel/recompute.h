// Fusions that repeat a little arithmetic to save a pass over memory.
#pragma once  // internal

#include "kilnrt/kernel/emitter.h"

namespace kilnrt::kernel {

// What `load` would read of `store`, if that is another element of the same short row, as in a rotary
// embedding after a norm; else `none`. Both are in the terms of `code`, whose kernel has this `row`.
NodeId neighbour_in_row(Emitter& code, const Shape& row, const Store& store, const Node& load);

// One kernel in place of `first`, which has rows, and of `second`, which moves whole rows of its results
// about or pads them. Each row is worked out where it is needed, and nothing of `first` is stored.
std::optional<Kernel> sink_rows(const Kernel& first, const Kernel& second);

}  // namespace kilnrt::kernel
