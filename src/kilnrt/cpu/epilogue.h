// Finishes blocks of a product while they are still in the cache.
#pragma once

#include "kilnrt/cpu/tile_program.h"

namespace kilnrt::cpu {

// The result is seen as a matrix: its last axis gives the columns, and all the others the rows.
class Epilogue {
 public:
  // `out` has its axes in memory order. Without a kernel, blocks are only stored there. The rows of
  // blocks are `pitch` floats apart.
  Epilogue(const kernel::View& out, const std::optional<kernel::Kernel>& kernel, int64_t pitch);

  int64_t scratch_size() const { return program_.scratch_size; }
  void run(const Context& context, char* scratch, const float* block, int64_t row, int64_t rows,
           int64_t column, int64_t columns) const;

 private:
  TileProgram program_;
  int64_t pitch_;
};

}  // namespace kilnrt::cpu
