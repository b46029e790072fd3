#include "kilnrt/cpu/gemm/row_blocks.h"

namespace kilnrt::cpu {

GroupBlocks::GroupBlocks(Pipeline& pipeline, const Gemm& gemm, int64_t most_rows)
    : ends_(gemm.group_ends.value()),
      rows_(gemm.rows),
      most_rows_(most_rows),
      blocks_(
          pipeline.temporary(DType::u8, {ends_.sizes[0] + rows_ / most_rows, int64_t{sizeof(RowBlock)}})) {}

std::span<const RowBlock> GroupBlocks::cut(const Context& context) const {
  const auto* ends = reinterpret_cast<const int64_t*>(context.address_of(ends_));
  auto* const blocks = reinterpret_cast<RowBlock*>(context.address_of(blocks_));
  RowBlock* next = blocks;
  for (int64_t group = 0, groups = ends_.sizes[0].value(), first = 0; group < groups; ++group) {
    const int64_t end = group + 1 == groups ? rows_ : std::clamp(ends[group], first, rows_);
    for (int64_t left = divide_up(end - first, most_rows_); left > 0; --left, first += next++->rows)
      *next = {group, first, divide_up(end - first, left)};
  }
  return {blocks, next};
}

}  // namespace kilnrt::cpu
