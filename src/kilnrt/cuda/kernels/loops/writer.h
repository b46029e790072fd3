// Writes the passes of a kernel over its row, for the threads of a geometry.
#pragma once

#include "kilnrt/cuda/codegen/source.h"
#include "kilnrt/cuda/kernels/loops/geometry.h"

namespace kilnrt::cuda {

// Each block does its share of the points. Gives the number of blocks.
Expr write_for_grid(Source& source, const kernel::Kernel& kernel, const Geometry& geometry);
// The block does all the points. `thread` is C for a numbering of its threads that keeps warps whole, and
// that must be their own if a row has more than a warp.
void write_for_block(Source& source, const kernel::Kernel& kernel, const Geometry& geometry,
                     const std::string& thread);

}  // namespace kilnrt::cuda
