// Matrix products, and the steps that come down to them.
#pragma once

#include "kilnrt/cpu/gemm/output.h"
#include "kilnrt/cpu/gemm/panels.h"

namespace kilnrt::cpu {

// The left operand is read as Block describes.
struct Gemm {
  // One of the independent products, and where its result starts in the matrix that Output sees.
  struct Batch {
    int64_t a_offset;
    int64_t row, column;
  };

  kernel::View a;  // for its address and its type: float32, or one that has a NarrowKernel
  int64_t rows;    // of each batch
  int64_t a_pitch = 0;
  Sizes row_offsets = {};
  Sizes taps = {0};
  RightOperand b;
  std::vector<Batch> batches = {};  // one for each of b.offsets
  // As in kernel::Matmul. The batches then share out the rows, rather than each having them all.
  std::optional<kernel::View> group_ends = {};

  int64_t typical_rows() const { return group_ends ? divide_up(rows, std::ssize(batches)) : rows; }
  int64_t offset_of(int64_t row) const { return row_offsets.empty() ? row * a_pitch : row_offsets[row]; }
};

void add_gemm(Pipeline& pipeline, Gemm gemm, Output output);
// The part of that for a left operand that is not float32.
void add_narrow_gemm(Pipeline& pipeline, Gemm gemm, Output output);

// The right operand, if it is the same for all sizes.
std::optional<RightOperand> fixed_operand(const kernel::Matmul& step);

// These take steps whose sizes are constants. The `pack` functions take any step, and say whether the
// packed weights will do for all sizes, so that the original is not needed.
void add_matmul(Pipeline& pipeline, const kernel::Matmul& step, Output output);
bool pack_matmul(Weights& weights, const kernel::Matmul& step);
void add_convolution(Pipeline& pipeline, const kernel::Convolution& step, Output output);
bool pack_convolution(Weights& weights, const kernel::Convolution& step);
// Whether the step's result comes in blocks so narrow that its epilogue is quicker as a kernel of its own.
bool has_narrow_blocks(const kernel::Step& step);

}  // namespace kilnrt::cpu
