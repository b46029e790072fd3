// Matmul steps as products.
#include "kilnrt/cpu/gemm/gemm.h"

namespace kilnrt::cpu {
namespace {

using kernel::View;

// The one matrix that all batches multiply by, if there is just one.
std::optional<View> shared_matrix(View b) {
  const auto batch_rank = std::ssize(b.sizes) - 2;
  for (int axis = 0; axis < batch_rank; ++axis) {
    if (b.sizes[axis] != 1 && b.strides[axis] != 0) return std::nullopt;
  }
  b.sizes.erase(b.sizes.begin(), b.sizes.begin() + batch_rank);
  b.strides.erase(b.strides.begin(), b.strides.begin() + batch_rank);
  return b;
}

RightOperand operand_of(const kernel::Matmul& step, const View& b) {
  RightOperand operand = right_operand(b, !step.has_narrow_weights());
  operand.scale = step.scale;
  operand.zero = step.zero;
  operand.offset = step.offset;
  return operand;
}

// The type that the left operand is multiplied in.
DType left_type(const kernel::Matmul& step, const RightOperand& b) {
  const bool stays_narrow = step.has_narrow_weights() && step.a.sizes[0].value() > few_rows &&
                            narrow_kernel(step.a.dtype) != nullptr;
  return b.has_units() || stays_narrow ? step.a.dtype : DType::f32;
}

}  // namespace

std::optional<RightOperand> fixed_operand(const kernel::Matmul& step) {
  const std::optional<View> b = step.group_ends ? step.b : shared_matrix(step.b);
  return b && is_static(*b) ? std::optional(operand_of(step, *b)) : std::nullopt;
}

bool pack_matmul(Weights& weights, const kernel::Matmul& step) {
  const std::optional<RightOperand> b = fixed_operand(step);
  return b && b->packed(weights);
}

void add_matmul(Pipeline& pipeline, const kernel::Matmul& step, Output output) {
  const std::optional<View> shared = step.group_ends ? std::nullopt : shared_matrix(step.b);
  Gemm gemm = {.b = operand_of(step, shared.value_or(step.b)), .group_ends = step.group_ends};
  const DType dtype = left_type(step, gemm.b);
  const bool fits = step.a.dtype == dtype && (step.a.strides.back() == 1 || step.a.sizes.back() == 1);
  gemm.a = fits ? step.a : pipeline.copy(step.a, dtype);

  Sizes sizes = values_of(gemm.a.sizes), strides = values_of(gemm.a.strides);
  sizes.pop_back();
  gemm.rows = sizes.back();
  gemm.a_pitch = strides[sizes.size() - 1];
  if (shared && sizes.size() > 1) {
    gemm.row_offsets = offsets_of(sizes, strides);
    gemm.rows = std::ssize(gemm.row_offsets);
    gemm.a_pitch = 0;
  }
  sizes.resize(shared ? 0 : sizes.size() - 1);
  for (const int64_t offset : offsets_of(sizes, strides)) {
    gemm.batches.push_back({offset, std::ssize(gemm.batches) * gemm.rows, 0});
  }
  if (step.group_ends) gemm.batches.resize(gemm.b.offsets.size());
  if (step.bias) output.add_bias(pipeline.widened(*step.bias));
  add_gemm(pipeline, std::move(gemm), std::move(output));
}

}  // namespace kilnrt::cpu
