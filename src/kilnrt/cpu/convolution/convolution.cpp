#include "kilnrt/cpu/convolution/convolution.h"

namespace kilnrt::cpu {
namespace {

using kernel::Convolution;
using kernel::View;

RightOperand filters_of(const Convolution& step) {
  if (step.attributes.transposed) return right_operand(tap_matrices(step), false);
  if (has_narrow_groups(step)) return right_operand(filter_matrices(step, 1), false);
  return right_operand(filter_matrices(step, step.attributes.groups), true);
}

// With its last two axes as one, which is then long enough to copy quickly.
View with_whole_rows(View view) {
  const Expr channels = view.sizes.back();
  view.sizes.pop_back();
  view.sizes.back() = view.sizes.back() * channels;
  view.strides = dense_strides(view.sizes);
  return view;
}

// [N, S..., C], dense, with every window inside it.
View padded_input(Pipeline& pipeline, const Convolution& step, DType dtype) {
  View x = channels_last(step.x);
  x.strides = dense_strides(x.sizes);
  Shape sizes = x.sizes, before = {0};
  bool fits = x.dtype == dtype;
  for (size_t i = 0; i < step.attributes.windows.size(); ++i) {
    const op::Window& window = step.attributes.windows[i];
    sizes[i + 1] =
        (step.out.sizes[i + 2] - 1) * window.stride + (step.weight.sizes[i + 2] - 1) * window.dilation + 1;
    fits &= window.before == 0 && sizes[i + 1].value() <= x.sizes[i + 1].value();
    before.push_back(window.before);
  }
  if (fits) return x;
  View padded = pipeline.temporary(dtype, sizes);
  before.back() = before.back() * sizes.back();
  pipeline.add(copy_kernel(with_whole_rows(x), with_whole_rows(padded), before));
  return padded;
}

}  // namespace

GroupSizes group_sizes_of(const Convolution& step) {
  const int64_t outer = step.weight.sizes[0].value() / step.attributes.groups,
                inner = step.weight.sizes[1].value();
  return step.attributes.transposed ? GroupSizes{outer, inner} : GroupSizes{inner, outer};
}

View filter_matrices(const Convolution& step, int64_t groups) {
  const View& weight = step.weight;
  const Expr depth = count_of({weight.sizes.begin() + 1, weight.sizes.end()});
  const Expr columns = weight.sizes[0].value() / groups;
  return {weight.buffer, weight.dtype, weight.offset, {groups, depth, columns}, {columns * depth, 1, depth}};
}

// The input is padded once. A row of the left operand is then one window, read where it lies.
void add_direct(Pipeline& pipeline, const Convolution& step, const Output& output) {
  Gemm gemm = {.b = filters_of(step)};
  gemm.a = padded_input(pipeline, step, gemm.b.has_units() ? step.x.dtype : DType::f32);
  const Sizes strides = values_of(gemm.a.strides);

  Sizes pixels = {step.out.sizes[0].value()}, pixel_strides = {strides[0]}, window, window_strides;
  for (size_t i = 0; i < step.attributes.windows.size(); ++i) {
    pixels.push_back(step.out.sizes[i + 2].value());
    pixel_strides.push_back(strides[i + 1] * step.attributes.windows[i].stride.value());
    window.push_back(step.weight.sizes[i + 2].value());
    window_strides.push_back(strides[i + 1] * step.attributes.windows[i].dilation.value());
  }
  // Neighbouring pixels of a window are one run, if all their channels take part.
  if (step.attributes.groups == 1 && step.attributes.windows.back().dilation == 1) window.pop_back();
  gemm.row_offsets = offsets_of(pixels, pixel_strides);
  gemm.rows = std::ssize(gemm.row_offsets);
  gemm.taps = offsets_of(window, window_strides);
  for (int64_t group = 0; group < step.attributes.groups; ++group) {
    gemm.batches.push_back({group * step.weight.sizes[1].value(), 0, group * gemm.b.matrix.columns});
  }
  add_gemm(pipeline, std::move(gemm), output);
}

bool pack_convolution(Weights& weights, const Convolution& step) {
  if (!is_static(step.weight)) return false;
  return !(step.attributes.transposed && has_narrow_groups(step)) && filters_of(step).packed(weights);
}

bool has_narrow_blocks(const kernel::Step& step) {
  const auto* work = std::get_if<Convolution>(&step.work);
  return work != nullptr && work->attributes.groups > 1 && is_static(work->weight) &&
         !has_narrow_groups(*work) &&
         group_sizes_of(*work).outputs <
             (work->attributes.transposed ? primitives().panel : primitives().lanes);
}

void add_convolution(Pipeline& pipeline, const Convolution& step, Output output) {
  if (step.bias) output.add_bias(pipeline.widened(*step.bias));
  if (has_narrow_groups(step)) return add_narrow_groups(pipeline, step, output);
  if (step.attributes.transposed) return add_transposed(pipeline, step, output);
  if (!add_winograd(pipeline, step, output)) add_direct(pipeline, step, output);
}

}  // namespace kilnrt::cpu
