// The right operand of a product, rearranged into the panels that the inner loops read.
#pragma once

#include "kilnrt/cpu/pipeline.h"
#include "kilnrt/cpu/simd/primitives.h"
#include "kilnrt/cpu/weights.h"

namespace kilnrt::cpu {

// A [depth, columns] matrix, with strides in elements of `size` bytes.
struct Matrix {
  int size;
  int64_t depth, columns;
  int64_t depth_stride, column_stride;
  // In a panel, so many neighbours along the depth lie together as a unit. Zeros complete the last.
  int together = 1;

  int unit_size() const { return size * together; }
  int64_t units() const { return divide_up(depth, together); }
};

// `columns`, rounded up to whole vectors.
int64_t padded_width(int64_t columns);
// Writes the panel that starts at `column`, or reads it back.
void pack_panel(const Matrix& matrix, const char* from, int64_t column, char* to);
void unpack_panel(const Matrix& matrix, const char* panel, int64_t column, char* to);
// In bytes, where the panel of `column` starts among all.
int64_t panel_start(const Matrix& matrix, int64_t column);
void pack_panels(const Matrix& matrix, const char* from, char* to);
int64_t packed_size(const Matrix& matrix);

// The matrices that start at `offsets`, in bytes.
struct RightOperand {
  kernel::BufferId buffer;
  DType dtype;  // uint8 stands for two int4
  Matrix matrix;
  Sizes offsets;
  std::optional<kernel::View> scale = {}, zero = {}, offset = {};  // as in kernel::Matmul

  // Whether a NarrowKernel reads its panels as they are.
  bool has_units() const { return matrix.together > 1; }
  int64_t depth() const { return matrix.depth * (dtype == DType::u8 ? 2 : 1); }
  // Null unless the buffer is constant.
  Memory packed(Weights& weights) const { return weights.packed(buffer, matrix, offsets); }
};

// `b` is [batch..., K, N]. It has units if there is a NarrowKernel for it, and `may_have_units`.
RightOperand right_operand(const kernel::View& b, bool may_have_units);

// Hands out parts of a right operand's panels. A constant was packed beforehand; any other operand is packed
// part by part.
class Panels {
 public:
  // `depth` elements along K, from `row` on, of the panel that starts at `column`.
  struct Part {
    int64_t batch, column;
    int64_t row, depth;
  };

  Panels(RightOperand operand, Pipeline& pipeline);

  const Matrix& matrix() const { return operand_.matrix; }
  bool is_packed() const { return packed_ != kernel::none; }
  // Whether `part` has to widen it to float32.
  bool is_narrow() const { return matrix().unit_size() < 4; }
  int64_t columns_from(int64_t column) const { return std::min(panel_, matrix().columns - column); }
  int64_t scratch_size(int64_t depth) const {
    return (depth + 3) * panel_ * ((is_narrow() ? 4 : 0) + (is_packed() ? 0 : matrix().size));
  }

  // In elements or units of four bytes.
  const void* part(const Context& context, char* scratch, const Part& part) const;
  // As it is stored, if it is narrow.
  NarrowWeights narrow_part(const Context& context, char* scratch, const Part& part) const;
  // Empty unless it was packed beforehand.
  std::span<const char> packed_part(const Context& context, const Part& part) const;

 private:
  const char* stored_part(const Context& context, char* scratch, const Part& part) const;

  RightOperand operand_;
  kernel::BufferId packed_;
  int64_t per_element_ = operand_.dtype == DType::u8 ? 2 : 1;
  int64_t group_ = 1;
  int64_t panel_ = primitives().panel;
};

}  // namespace kilnrt::cpu
