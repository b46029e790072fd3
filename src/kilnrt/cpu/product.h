// Matrix products, and the convolutions that come down to them.
#pragma once

#include "kilnrt/cpu/panels.h"
#include "kilnrt/cpu/simd/primitives.h"

namespace kilnrt::cpu {

// The right operand: the matrices that start at `offsets`, in bytes.
struct RightOperand {
  kernel::BufferId buffer;
  Method method;
  DType dtype;  // float32 for Method::pairs, where an element is two bfloat16
  Matrix matrix;
  Sizes offsets;

  // Null unless the buffer is constant.
  Memory packed(Weights& weights) const { return weights.packed(buffer, matrix, offsets); }
};

// The left operand is read as Block describes, in elements of four bytes.
struct Product {
  // One of the independent products, and where its result starts in the matrix that Epilogue sees.
  struct Batch {
    int64_t a_offset;
    int64_t row, column;
  };

  kernel::View a;  // for its address alone
  int64_t rows;    // of each batch
  int64_t a_pitch = 0;
  Sizes row_offsets = {};
  Sizes taps = {0};
  RightOperand b;
  std::vector<Batch> batches = {};  // one for each of b.offsets
  std::optional<kernel::View> bias = {};
  kernel::View out;  // with its axes in memory order
  std::optional<kernel::Kernel> epilogue;
};

// `b` is [batch..., K, N]. It is read in pairs of bfloat16 if the processor can, and `paired` allows.
RightOperand right_operand(const kernel::View& b, bool paired);
void add_product(Pipeline& pipeline, Weights& weights, Product product);

// These take steps whose sizes are constants. The `pack` functions take any step, and say whether the
// packed weights will do for all sizes, so that the original is not needed.
void add_matmul(Pipeline& pipeline, Weights& weights, const kernel::Matmul& step,
                const std::optional<kernel::Kernel>& epilogue);
bool pack_matmul(Weights& weights, const kernel::Matmul& step);
void add_convolution(Pipeline& pipeline, Weights& weights, const kernel::Convolution& step,
                     const std::optional<kernel::Kernel>& epilogue);
bool pack_convolution(Weights& weights, const kernel::Convolution& step);
void add_attention(Pipeline& pipeline, const kernel::Attention& step);

bool is_static(const kernel::View& view);

}  // namespace kilnrt::cpu
