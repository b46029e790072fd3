// The blocks of rows that a product's tasks work on.
#pragma once

#include "kilnrt/cpu/gemm/gemm.h"

namespace kilnrt::cpu {

struct RowBlock {
  int64_t batch, first, rows;
};

// For a product whose batches are groups of rows, which only a call tells.
class GroupBlocks {
 public:
  GroupBlocks(Pipeline& pipeline, const Gemm& gemm, int64_t most_rows);

  // They cover every row, whatever the data says, and last until the step ends.
  std::span<const RowBlock> cut(const Context& context) const;

 private:
  kernel::View ends_;
  int64_t rows_, most_rows_;
  kernel::View blocks_;
};

}  // namespace kilnrt::cpu
