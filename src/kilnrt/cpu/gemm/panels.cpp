#include "kilnrt/cpu/gemm/panels.h"

#include <cstring>

namespace kilnrt::cpu {
namespace {

// Calls visit(size, panel, plain, rows, columns) with grids that cover the panel at `column`.
template <typename Visit>
void match_up(const Matrix& matrix, const char* panel, const char* plain, int64_t column,
              const Visit& visit) {
  const int64_t columns = std::min<int64_t>(primitives().panel, matrix.columns - column);
  const int64_t unit = matrix.unit_size(), pitch = padded_width(columns) * unit;
  const int64_t step = matrix.column_stride * matrix.size, down = matrix.depth_stride * matrix.size;
  char *packed = const_cast<char*>(panel), *first = const_cast<char*>(plain) + column * step;
  const int64_t whole = matrix.depth / matrix.together;
  visit(unit, Grid{packed, pitch, unit}, Grid{first, down * matrix.together, step}, whole, columns);
  visit(matrix.size, Grid{packed + whole * pitch, matrix.size, unit},
        Grid{first + whole * matrix.together * down, down, step}, matrix.depth % matrix.together, columns);
}

}  // namespace

int64_t padded_width(int64_t columns) { return round_up(columns, primitives().lanes); }

int64_t panel_start(const Matrix& matrix, int64_t column) {
  return column * matrix.units() * matrix.unit_size();
}

int64_t packed_size(const Matrix& matrix) { return panel_start(matrix, padded_width(matrix.columns)); }

void pack_panel(const Matrix& matrix, const char* from, int64_t column, char* to) {
  const int64_t columns = std::min<int64_t>(primitives().panel, matrix.columns - column);
  if (padded_width(columns) != columns || matrix.depth % matrix.together != 0)
    std::memset(to, 0, panel_start(matrix, padded_width(columns)));
  match_up(matrix, to, from, column, primitives().move);
}

void unpack_panel(const Matrix& matrix, const char* panel, int64_t column, char* to) {
  match_up(matrix, panel, to, column, [](int size, Grid packed, Grid plain, int64_t rows, int64_t columns) {
    primitives().move(size, plain, packed, rows, columns);
  });
}

void pack_panels(const Matrix& matrix, const char* from, char* to) {
  for (int64_t column = 0; column < matrix.columns; column += primitives().panel)
    pack_panel(matrix, from, column, to + panel_start(matrix, column));
}

RightOperand right_operand(const kernel::View& b, bool may_have_units) {
  Sizes sizes = values_of(b.sizes), strides = values_of(b.strides);
  const size_t rank = sizes.size();
  const int size = size_of(b.dtype);
  Matrix matrix = {size, sizes[rank - 2], sizes[rank - 1], strides[rank - 2], strides[rank - 1]};
  if (may_have_units && (matrix.depth_stride == 1 || matrix.depth <= 1) && narrow_kernel(b.dtype) != nullptr)
    matrix.together = 4 / size;
  sizes.resize(rank - 2);
  Sizes offsets = offsets_of(sizes, strides);
  for (int64_t& offset : offsets) offset = (offset + b.offset.value()) * size;
  return {b.buffer, b.dtype, matrix, std::move(offsets)};
}

Panels::Panels(RightOperand operand, Pipeline& pipeline) : operand_(std::move(operand)) {
  packed_ = pipeline.rearranged(operand_.buffer, [matrix = matrix(), offsets = operand_.offsets](
                                                     Weights& weights, kernel::BufferId buffer) {
    return weights.packed(buffer, matrix, offsets);
  });
  group_ = std::max<int64_t>(operand_.depth() / (operand_.scale ? operand_.scale->sizes[0].value() : 1), 1);
}

std::span<const char> Panels::packed_part(const Context& context, const Part& part) const {
  if (!is_packed()) return {};
  const int64_t pitch = padded_width(columns_from(part.column)) * matrix().size / per_element_;
  const int64_t panel = part.batch * packed_size(matrix()) + panel_start(matrix(), part.column);
  return {context.address_of(packed_) + panel + part.row * pitch, static_cast<size_t>(part.depth * pitch)};
}

const char* Panels::stored_part(const Context& context, char* scratch, const Part& part) const {
  if (is_packed()) return packed_part(context, part).data();
  const char* from = context.address_of(operand_.buffer) + operand_.offsets[part.batch];
  Matrix some = matrix();
  some.depth = part.depth / per_element_;
  pack_panel(some, from + part.row / per_element_ * some.depth_stride * some.size, part.column, scratch);
  return scratch;
}

NarrowWeights Panels::narrow_part(const Context& context, char* scratch, const Part& part) const {
  const auto start_of = [&](const std::optional<kernel::View>& view) -> const char* {
    return view ? context.address_of(*view) + part.column * size_of(view->dtype) : nullptr;
  };
  return {.dtype = operand_.dtype,
          .data = stored_part(context, scratch + part.depth * panel_ * sizeof(float), part),
          .first = part.row,
          .depth = part.depth,
          .columns = columns_from(part.column),
          .scale = start_of(operand_.scale),
          .zero = start_of(operand_.zero),
          .offset = start_of(operand_.offset),
          .scale_type = operand_.scale ? operand_.scale->dtype : DType::f32,
          .group = group_,
          .pitch = matrix().columns};
}

const void* Panels::part(const Context& context, char* scratch, const Part& part) const {
  if (!is_narrow()) return stored_part(context, scratch, part);
  primitives().widen_weights(narrow_part(context, scratch, part), reinterpret_cast<float*>(scratch));
  return scratch;
}

}  // namespace kilnrt::cpu
