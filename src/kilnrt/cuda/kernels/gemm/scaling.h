// The scales of a product of eight-bit operands, applied while its sums are still in registers. Only a half
// type then passes through shared memory to the rest of the epilogue.
#pragma once

#include "kilnrt/cuda/codegen/source.h"

namespace kilnrt::cuda {

struct Scaling {
  kernel::Kernel code;  // over rows and columns; a load from no buffer is the sum
  kernel::Step rest;    // the step as if its product were what the code stores
};

// If the epilogue starts with a little arithmetic on numbers for each row or column, and then rounds.
std::optional<Scaling> scaling_of(const kernel::Step& step);

// Defines RowScales, ColumnScales, the functions that load them, and scale_pair, for gemm_scale.cuh.
void define_scaling(Source& source, const kernel::Kernel& code);

}  // namespace kilnrt::cuda
