#include "kilnrt/cuda/tuning/selection.h"

#include <algorithm>

#include "kilnrt/cuda/kernels/generators.h"
#include "kilnrt/cuda/libraries/libraries.h"

namespace kilnrt::cuda {
namespace {

bool keeps_whole(const Layer& layer) {
  if (std::holds_alternative<op::Attention>(layer.op)) return suits_attention_kernel(layer);
  if (std::holds_alternative<op::GroupedMatmul>(layer.op)) return suits_grouped_kernel(layer);
  // An outer product has nothing to sum, and fuses like any other multiplication.
  if (std::holds_alternative<op::Matmul>(layer.op))
    return is_float(layer.type.dtype) && layer.inputs[0].size(-1) != 1;
  return is_small_depthwise(layer) || suits_cudnn(layer);
}

// A library takes up to a second to load, and can win only where arithmetic outweighs the launch.
bool library_may_win(const kernel::Step& step, const Setting& setting) {
  const int64_t results = setting(count_of(result_of(step)->sizes));
  if (const auto* matmul = std::get_if<kernel::Matmul>(&step.work))
    return results * setting(matmul->a.sizes.back()) >= 1 << 30;
  const bool is_grouped = std::get<kernel::Convolution>(step.work).attributes.groups > 1;
  return results >= 1 << 20 && (is_grouped || setting.gpu.architecture != 90);
}

Candidates gemm_candidates(const kernel::Step& step, const Setting& setting) {
  if (setting.gpu.architecture != 90) return mma_candidates(step, setting);
  Candidates candidates = wgmma_candidates(step, setting);
  // Hopper runs the older kernel only when it is asked for by name.
  if (setting.wants_all) std::ranges::move(mma_candidates(step, setting), std::back_inserter(candidates));
  return candidates;
}

Candidates gemm_rivals(const kernel::Step& step, const Setting& setting) {
  Candidates few = few_rows_candidates(step, setting);
  const auto* matmul = std::get_if<kernel::Matmul>(&step.work);
  if (matmul && matmul->group_ends) return few;
  // No library reads narrow weights, and widening them first cannot win.
  if (matmul && matmul->has_narrow_weights()) return few.empty() ? gemm_candidates(step, setting) : few;
  Candidates candidates = gemm_candidates(step, setting);
  if (candidates.empty() || library_may_win(step, setting) || setting.breadth(0, 1) > 0) {
    const bool alone = candidates.empty();
    for (Candidate& candidate : library_candidates(step, setting)) {
      if (alone || !candidate.is_last_resort) candidates.push_back(std::move(candidate));
    }
  }
  candidates.insert(candidates.begin(), few.begin(), few.end());
  return candidates;
}

Candidates attention_rivals(const kernel::Attention& attention, const Setting& setting) {
  if (attention.q.dtype == DType::f32) return float_attention_candidates(attention, setting);
  Candidates candidates = attention_candidates(attention, setting);
  // cuDNN compiles for each shape, which takes a second, and on Hopper it is slower than the pipeline.
  const int64_t length = std::min(setting(attention.q.sizes[2]), setting(attention.k.sizes[2]));
  const bool may_win = setting.gpu.architecture != 90 && length >= 1024;
  const bool is_worth_it = setting.sizes.empty() && (may_win || setting.breadth(0, 1) > 0);
  if (is_worth_it && !attention.is_masked() && !attention.attributes.causal &&
      !attention.attributes.spelled_out) {
    candidates.push_back(
        {"cuDNN attention", [&] { return cudnn_attention(attention, setting); }, Library::cudnn});
  }
  return candidates;
}

}  // namespace

kernel::Target gpu_target(const Gpu& gpu) {
  kernel::Target target{.keeps_whole = keeps_whole,
                        .weights_along_k = true,
                        .pixel_bytes = 16,
                        .least_parallel_rows = 128,
                        .wants_taps_outermost = is_small_depthwise,
                        .packs_masks = true,
                        .is_memory_bound = true,
                        .multiplies_groups = true,
                        .aligns_groups = true,
                        .chains = true};
  target.multiplies_narrow = [gpu](const Layer& layer) {
    return suits_cublas_narrow(layer, gpu) || suits_narrow_convolution(layer);
  };
  target.reads_narrow_weights = suits_narrow_weights;
  return target;
}

Expr result_count(const kernel::Step& step) {
  if (std::holds_alternative<kernel::Call>(step.work)) return 1;  // it runs even if its tensors are empty
  if (const auto* chain = std::get_if<kernel::Chain>(&step.work)) return chain->slices;
  const auto* loops = std::get_if<kernel::Kernel>(&step.work);
  return count_of(loops ? kernel::extents_of(loops->axes) : result_of(step)->sizes);
}

Shape extents_of(const kernel::Step& step) {
  if (const auto* loops = std::get_if<kernel::Kernel>(&step.work))
    return {result_count(step), kernel::points_of(loops->row)};
  if (const auto* matmul = std::get_if<kernel::Matmul>(&step.work)) {
    const Shape& a = matmul->a.sizes;
    return {count_of({a.begin(), a.end() - 2}), a[a.size() - 2], matmul->b.sizes.back(), a.back()};
  }
  if (const auto* convolution = std::get_if<kernel::Convolution>(&step.work)) {
    const Shape& weight = convolution->weight.sizes;
    return {result_count(step), count_of({weight.begin() + 1, weight.end()})};
  }
  if (const auto* attention = std::get_if<kernel::Attention>(&step.work)) {
    const Shape& q = attention->q.sizes;
    return {q[0] * q[1], q[2], attention->k.sizes[2], 2 * q[3]};
  }
  return result_of(step) == nullptr ? Shape{result_count(step)} : views_of(step).front().sizes;
}

Candidates candidates_for(const kernel::Step& step, const Setting& setting) {
  if (setting(result_count(step)) == 0) return {};
  if (const auto* loops = std::get_if<kernel::Kernel>(&step.work)) return loop_candidates(*loops, setting);
  if (const auto* chain = std::get_if<kernel::Chain>(&step.work)) return chain_candidates(*chain, setting);
  if (const auto* scan = std::get_if<kernel::Scan>(&step.work)) return scan_candidates(*scan, setting);
  if (const auto* sort = std::get_if<kernel::Sort>(&step.work)) return sort_candidates(*sort, setting);
  if (const auto* attention = std::get_if<kernel::Attention>(&step.work))
    return attention_rivals(*attention, setting);
  const auto* convolution = std::get_if<kernel::Convolution>(&step.work);
  return convolution && convolution->taps_outermost ? depthwise_candidates(step, setting)
                                                    : gemm_rivals(step, setting);
}

Tactic first_tactic(const kernel::Step& step, const Setting& setting) {
  const Candidates candidates = candidates_for(step, setting);
  std::string refusal = "no library takes it";
  for (const Candidate& candidate : candidates) {
    if (auto tactic = make_tactic(candidate, refusal); tactic && !tactic->must_keep_nan)
      return std::move(*tactic);
  }
  require<UnsupportedError>(candidates.empty(), "cannot run ", step.name, " on this GPU: ", refusal);
  return {};
}

}  // namespace kilnrt::cuda
