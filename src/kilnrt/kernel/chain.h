#pragma once  // internal

#include "kilnrt/kernel/lower.h"

namespace kilnrt::kernel {

// Joins steps that fusion had to leave apart, because one needs many points of another: large ones that come
// apart into slices, and those so small that a launch costs more than their work.
void make_chains(Lowered& lowered);

}  // namespace kilnrt::kernel
