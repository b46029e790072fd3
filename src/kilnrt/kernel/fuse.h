#pragma once  // internal

#include "kilnrt/kernel/lower.h"

namespace kilnrt::kernel {

// Removes copies by giving both sides one buffer. That is what updates a cache in place.
void elide_copies(Lowered& lowered);

// Merges kernels with each other and into the epilogues of products, and drops unread stores.
void fuse(Lowered& lowered, const Target& target);

}  // namespace kilnrt::kernel
