// How a tensor-core GEMM is cut into tiles, and which cuts are worth timing.
#pragma once

#include "kilnrt/cuda/tactic.h"

namespace kilnrt::cuda {

// A matmul is a convolution with one tap.
struct GemmSize {
  int64_t rows, columns, channels, taps, groups;  // `channels` are those of one group
  int element_bytes, result_bytes;
  int terms;  // of each operand
  bool sums_floats;
  bool promotes;      // which takes a second set of sums
  int epilogue_cost;  // instructions a result, roughly
  bool rows_vary;     // from call to call, with the same code
  bool has_windows;
  // If one stage may serve several taps: how many, what that adds to each line, and the rows with that.
  int slide, halo;
  int64_t places;
  int direct_width;  // the columns in a thread's run, if the epilogue may be direct
};

// Who runs a tile's epilogue: the warpgroups that share it, the one whose turn it was, or other warps.
enum class Schedule : uint8_t { shared, ping_pong, finishers };

// The fields are the constants of gemm.cuh.
struct GemmTiling {
  int tile_m, tile_n;
  int warpgroups = 1;
  Schedule schedule = Schedule::shared;

  int split = 1;
  int residents = 1;  // blocks that fit on one SM
  int pair = 1;
  int slide = 1;
  int most_row_bytes = 128;
  int direct = 0;  // the width of a direct epilogue, as in gemm_direct.cuh
  bool keeps_weights = false;
  int tile_k = 0;
  int loaded_rows = 0;
  int stages = 0;
  int chunk = 0;
  int exchange_bytes = 0;
  int shared_bytes = 0;
  int threads = 0;
  double cycles = 0;  // an estimate, for the size that it was chosen for

  std::string name(const GemmSize& size) const;
  // A tiling is right for any number of rows.
  Expr blocks(const Expr& places, int64_t columns, const Gpu& gpu) const;
  double estimate(const GemmSize& size, const Gpu& gpu) const;
};

// The most promising first.
std::vector<GemmTiling> gemm_tilings(const GemmSize& size, const Gpu& gpu, size_t most);

}  // namespace kilnrt::cuda
