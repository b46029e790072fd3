// Convolution steps as products. The input is padded once; a row of the left operand is then the
// window of one output pixel, read where it lies.
#include "kilnrt/cpu/onednn.h"
#include "kilnrt/cpu/product.h"

namespace kilnrt::cpu {
namespace {

using kernel::Convolution;
using kernel::View;

bool is_depthwise(const Convolution& step) {
  return step.attributes.groups > 1 && step.weight.sizes[0] == step.attributes.groups &&
         step.weight.sizes[1] == 1;
}

// A group with fewer channels than a vector has lanes would leave most of a panel empty.
bool suits_panels(const Convolution& step) {
  const int64_t groups = step.attributes.groups;
  if (step.attributes.transposed) return false;
  return groups == 1 || is_depthwise(step) || step.weight.sizes[0].value() / groups >= primitives().lanes;
}

RightOperand filters_of(const Convolution& step) {
  const View& weight = step.weight;
  const int64_t groups = is_depthwise(step) ? 1 : step.attributes.groups;
  const Expr depth = count_of({weight.sizes.begin() + 1, weight.sizes.end()});
  const Expr columns = weight.sizes[0].value() / groups;
  const View matrices = {
      weight.buffer, weight.dtype, weight.offset, {groups, depth, columns}, {columns * depth, 1, depth}};
  RightOperand filters = right_operand(matrices, weight.sizes[1].value() % 2 == 0);
  if (is_depthwise(step)) filters.method = Method::depthwise;
  return filters;
}

// [N, S..., C], dense, with every window inside it.
View padded_input(Pipeline& pipeline, const Convolution& step, Method method) {
  View x = channels_last(step.x);
  Shape sizes = x.sizes, before(sizes.size());
  // A depthwise product reads whole vectors, even past the last channel.
  bool fits = method != Method::depthwise || sizes.back().value() % primitives().lanes == 0;
  for (size_t i = 0; i < step.attributes.windows.size(); ++i) {
    const op::Window& window = step.attributes.windows[i];
    const Expr reach =
        (step.out.sizes[i + 2] - 1) * window.stride + (step.weight.sizes[i + 2] - 1) * window.dilation + 1;
    fits &= window.before == 0 && reach.value() <= sizes[i + 1].value();
    before[i + 1] = window.before;
    sizes[i + 1] = reach;
  }
  const DType dtype = method == Method::pairs ? DType::bf16 : DType::f32;
  x.strides = dense_strides(x.sizes);
  if (fits && x.dtype == dtype) return x;
  View padded = pipeline.temporary(dtype, sizes);
  pipeline.add(copy_kernel(x, padded, before));
  return padded;
}

}  // namespace

bool pack_convolution(Weights& weights, const Convolution& step) {
  return is_static(step.weight) && suits_panels(step) && filters_of(step).packed(weights);
}

void add_convolution(Pipeline& pipeline, Weights& weights, const Convolution& step,
                     const std::optional<kernel::Kernel>& epilogue) {
  if (!suits_panels(step)) {
    add_onednn_convolution(pipeline, weights, step);
    if (epilogue) pipeline.add(*epilogue);
    return;
  }
  Product product = {
      .b = filters_of(step), .bias = step.bias, .out = channels_last(step.out), .epilogue = epilogue};
  product.a = padded_input(pipeline, step, product.b.method);
  const int64_t unit = product.b.method == Method::pairs ? 2 : 1;
  const Sizes strides = values_of(product.a.strides);

  Sizes pixels = {step.out.sizes[0].value()}, pixel_strides = {strides[0] / unit}, window, window_strides;
  for (size_t i = 0; i < step.attributes.windows.size(); ++i) {
    pixels.push_back(step.out.sizes[i + 2].value());
    pixel_strides.push_back(strides[i + 1] / unit * step.attributes.windows[i].stride.value());
    window.push_back(step.weight.sizes[i + 2].value());
    window_strides.push_back(strides[i + 1] / unit * step.attributes.windows[i].dilation.value());
  }
  // Neighbouring pixels of a window are one run, if all their channels take part.
  if (step.attributes.groups == 1 && !window.empty() && step.attributes.windows.back().dilation == 1)
    window.pop_back();
  product.row_offsets = offsets_of(pixels, pixel_strides);
  product.rows = std::ssize(product.row_offsets);
  product.taps = offsets_of(window, window_strides);
  for (int64_t group = 0; group < std::ssize(product.b.offsets); ++group) {
    product.batches.push_back(
        {group * step.weight.sizes[1].value() / unit, 0, group * product.b.matrix.columns});
  }
  add_product(pipeline, weights, std::move(product));
}

}  // namespace kilnrt::cpu
