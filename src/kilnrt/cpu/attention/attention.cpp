#include "kilnrt/cpu/attention/attention.h"

#include <cmath>

namespace kilnrt::cpu {
namespace {

using kernel::Node;
using kernel::View;

// Rows of float32 to add to the scores. A bool mask gives 0 and `hidden`.
View additive_mask(Pipeline& pipeline, const View& mask, double hidden) {
  if (mask.dtype == DType::f32 && mask.strides.back() == 1) return mask;
  View distinct = without_repeats(mask);
  distinct.sizes.back() = mask.sizes.back();
  const View result = pipeline.temporary(DType::f32, distinct.sizes);
  kernel::Kernel fill = copy_kernel(distinct, result);
  if (mask.dtype == DType::boolean) {
    const kernel::NodeId seen = fill.stores[0].value - 1;
    fill.nodes.back() = {.kind = Node::Kind::literal, .dtype = DType::f32, .value = 0.0};
    fill.nodes.push_back({.kind = Node::Kind::literal, .dtype = DType::f32, .value = hidden});
    fill.nodes.push_back({Node::Kind::map, DType::f32, Fn::select, {seen, seen + 1, seen + 2}});
    fill.stores[0].value = seen + 3;
  }
  pipeline.add(fill);
  return repeated(result, mask.sizes);
}

}  // namespace

void add_attention(Pipeline& pipeline, const kernel::Attention& step) {
  kernel::Attention added = step;
  if (step.mask) added.mask = additive_mask(pipeline, *step.mask, step.attributes.fill.value_or(-HUGE_VAL));
  std::optional<Fill> fill;
  if (step.mask && step.attributes.fill) {
    const auto value = static_cast<float>(*step.attributes.fill);
    fill = {value, step.mask->dtype == DType::boolean ? value : NAN};
  }
  (step.q.sizes[2] == 1 ? add_one_query : add_blocks_of_queries)(pipeline, added, fill);
}

}  // namespace kilnrt::cpu
