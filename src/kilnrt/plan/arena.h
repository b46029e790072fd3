// Where a segment's temporaries lie in one block of memory.
#pragma once

#include <functional>
#include <set>
#include <span>

#include "kilnrt/plan/plan.h"

namespace kilnrt {

constexpr size_t arena_alignment = 256;

// The first and the last step that use a temporary. A step and its epilogue are one instant, so nothing
// that a step reads shares memory with what it writes.
struct Lifetime {
  kernel::BufferId buffer;
  int first, last;
};

struct ArenaLayout {
  std::vector<size_t> offsets;  // one for each lifetime
  size_t size = 0;
};

// Of the buffers that are `chosen`, in order of first use.
std::vector<Lifetime> lifetimes_of(const std::vector<kernel::Step>& steps,
                                   const std::function<bool(kernel::BufferId)>& chosen);
// Of the segment's temporaries.
std::vector<Lifetime> lifetimes_of(const Plan& plan, const stage::Segment& segment);

// Throws Error if the size overflows.
size_t bytes_of(const Type& type, const SymbolValues& sizes);

ArenaLayout lay_out(const Plan& plan, std::span<const Lifetime> lifetimes, const SymbolValues& sizes,
                    const std::set<kernel::BufferId>& unused = {});

}  // namespace kilnrt
