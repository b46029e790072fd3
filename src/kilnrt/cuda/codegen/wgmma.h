// Hopper's wgmma. The instruction names each of a thread's sums, so it cannot be a template.
#pragma once

#include "kilnrt/cuda/codegen/source.h"

namespace kilnrt::cuda {

// Defines `function`(float* sums, a, u64 b), which adds a product of 64 rows and `columns` to the sums.
// Both operands are described in shared memory with K innermost, unless `a_in_registers`: then `a` is
// four words, and b has its columns innermost. Unless it `adds`, it overwrites the sums.
void define_wgmma(Source& source, const char* function, DType dtype, int columns, bool a_in_registers = false,
                  bool adds = true);

}  // namespace kilnrt::cuda
