// Gives a kernel's points to threads. A point without a row is one thread's, a few lanes at a time; a
// row is shared by several threads, which keep it in registers between reductions if it is short.
#pragma once

#include "kilnrt/cuda/tactic.h"

namespace kilnrt::cuda {

struct Geometry {
  int width = 1;           // lanes a thread
  int parts = 1;           // threads a row
  int threads = 128;       // a block
  bool along_row = false;  // whether lanes and neighbouring threads run along the row, or across rows
};

bool is_large(const kernel::Kernel& kernel, const Setting& setting);

// For a kernel that has the GPU to itself.
Geometry choose_geometry(const kernel::Kernel& kernel, const Setting& setting);
// The first is the best guess. Only for large kernels does the choice matter enough to be timed.
std::vector<Geometry> geometries_for(const kernel::Kernel& kernel, const Setting& setting);
// For one that a single block goes through.
Geometry geometry_in_block(const kernel::Kernel& kernel, int threads, const Setting& setting);
// How many threads it takes to do all the points at once.
int64_t threads_wanted(const kernel::Kernel& kernel, const Geometry& geometry, const Setting& setting);

// How many times a thread comes round to cover a row that stays in registers; 0 for any other row. Where
// the length is symbolic it is a power of two, so that few lengths need new code.
int64_t kept_rounds(const kernel::Kernel& kernel, const Geometry& geometry, const Setting& setting);

}  // namespace kilnrt::cuda
