// What the generators of the wgmma and the mma.sync kernels share.
#pragma once

#include "kilnrt/cuda/kernels/gemm/problem.h"

namespace kilnrt::cuda {

// The fields are the constants of gemm_tiles.cuh.
struct Tiles {
  int tile_m, tile_n;
  int pair = 1;
  int slide = 1;
  int direct = 0;  // the width of the epilogue, if it is gemm_direct.cuh's
  // Whether tiles must share their columns if they are a whole number of rows of tiles apart.
  bool keeps_columns = false;
};

// The places at the end of each line that are no rows of the result.
int64_t halo_of(const Gemm& p, int64_t slide);
Expr places_of(const Gemm& p, int64_t slide);

// Defines the types, the problem's constants, the bias and the epilogue, and adds gemm_tiles.cuh.
void write_tiles(Source& source, const kernel::Step& step, const Gemm& p, const Tiles& tiles);
// The kernel, after those that prepare its operands.
Tactic tactic_around(Launch launch, const Gemm& p, const Setting& setting);

// Roughly, in instructions for each result.
int epilogue_cost(const kernel::Step& step);
// Each candidate costs a compilation, and only in a large GEMM do they differ by much.
bool is_large(const Gemm& p, const Setting& setting);

}  // namespace kilnrt::cuda
