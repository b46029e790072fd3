// Describes an attention step to attention.cuh or hopper_attention.cuh.
#include "kilnrt/kernel/attention.h"

#include <bit>

#include "kilnrt/cuda/codegen/wgmma.h"
#include "kilnrt/cuda/kernels/attention/operands.h"
#include "kilnrt/cuda/kernels/attention/pipeline.h"
#include "kilnrt/cuda/kernels/attention/softmax.h"
#include "kilnrt/cuda/kernels/attention/tiling.h"
#include "kilnrt/cuda/kernels/generators.h"
#include "kilnrt/kernel/emitter.h"

namespace kilnrt::cuda {
namespace {

using kernel::Attention;
using kernel::few_queries;

// A single query of each head becomes a row of the heads that share its keys, which are then read once.
Attention with_heads_as_rows(Attention a) {
  const Expr groups = a.k.sizes[1], rows = floordiv(a.q.sizes[1], groups);
  if (a.q.sizes[2] != 1 || a.attributes.causal || !provably_at_most(rows, few_queries)) return a;
  for (kernel::View* view : {&a.q, &a.out, a.mask ? &*a.mask : nullptr}) {
    if (view == nullptr) continue;
    view->sizes[1] = groups, view->sizes[2] = rows;
    view->strides[2] = view->strides[1], view->strides[1] = view->strides[1] * rows;
  }
  if (a.mask_code) {
    const Shape old = a.mask_code->axes;
    const Shape axes = {old[0], Expr::variable(groups), Expr::variable(rows), old[3]};
    kernel::Emitter code;
    const auto stores = code.copy(*a.mask_code, {{old[1], axes[1] * rows + axes[2]}, {old[2], 0}});
    a.mask_code = code.finish(axes, {}, stores);
  }
  return a;
}

// Enough blocks for two on each SM, unless the keys are so few that joining would take longer than reading.
Expr splits_of(const Attention& a, const Gpu& gpu) {
  constexpr int64_t least_elements = 1 << 15;
  const Expr most = ceildiv(a.k.sizes[2] * (a.k.sizes[3] + a.v.sizes[3]), least_elements);
  const Expr wanted = floordiv(2 * gpu.sms, max(a.q.sizes[0] * a.q.sizes[1], 1));
  return max(min(wanted, most * less(2, most)), 1);
}

Expr split_floats(const Attention& a) { return a.v.sizes[3] + 4; }

void define_splits(Source& source, const Attention& a, const Expr& splits) {
  source.define("MAY_SPLIT", splits != 1);
  source.define("SPLITS", splits.is_constant() ? str(splits) : "(int)" + source.parameter(splits));
  if (splits == 1) return;
  source.line("DEVICE float* split_at(const Params& p, int query, int split) { return ",
              source.buffer(source.setting().workspace(), DType::f32), " + (query * SPLITS + split) * ",
              split_floats(a), "; }");
}

Launch join_splits(const Attention& a, const Expr& splits, const Setting& setting) {
  constexpr int threads = 256;
  Source source(setting);
  source.define("ACROSS", std::bit_ceil(static_cast<unsigned>(a.v.sizes[3].value() / 4)));
  define_splits(source, a, splits);
  define_attention(source, a, 1, threads);
  source.line(device_file("join_splits"));
  return source.finish("kilnrt_join_splits", query_blocks(a, 1) * less(1, splits), threads);
}

Launch write(const Attention& a, const AttentionTiling& t, const Setting& setting, const Expr& splits = 1,
             const Expr& skips = 0) {
  Source source(setting);
  define_splits(source, a, splits);
  source.define("READS_ONCE", provably_at_most(a.q.sizes[2], few_queries) && a.q.sizes[1] == a.k.sizes[1]);
  source.define("MAY_SKIP", skips != 0);
  if (skips != 0) {
    source.define("SKIPS", skips);
    source.define("MASK_ROWS", a.mask.value().strides[2] == 0 ? 1 : a.q.sizes[2]);
  }
  const std::pair<const char*, Expr> values[] = {{"PADDED_VALUE_DIM", t.padded(a.v)},
                                                 {"QUERY_WARPS", t.query_warps},
                                                 {"KEY_WARPS", t.key_warps},
                                                 {"STAGES", t.stages},
                                                 {"AHEAD", t.stages - (t.holds_all_keys ? 0 : 1)},
                                                 {"RESIDENTS", t.residents}};
  for (const auto& [macro, value] : values) source.define(macro, value);
  const int threads = 32 * t.query_warps * t.key_warps;
  define_attention(source, a, 16 * t.query_warps, threads);
  define_softmax(source, a, t.warp_keys);
  std::vector<TensorMap> maps;
  if (t.by_warpgroups) {
    maps = tensor_maps(a, 16 * t.query_warps, t.warp_keys);
    define_wgmma(source, "score", a.q.dtype, t.warp_keys);
    define_wgmma(source, "mix", a.q.dtype, 64, true);
  }
  source.line(device_file(t.by_warpgroups ? "hopper_attention" : "attention"));
  Launch launch = source.finish("kilnrt_attention", query_blocks(a, 16 * t.query_warps) * splits, threads,
                                std::move(maps), t.by_warpgroups ? device_file("hopper") : "");
  launch.shared_bytes = t.shared_bytes;
  return launch;
}

Tactic for_few_queries(const Attention& step, const AttentionTiling& t, const Setting& setting) {
  const Attention a = with_heads_as_rows(step);
  const Expr splits = splits_of(a, setting.gpu);
  Tactic tactic{{write(a, t, setting, splits, skips_keys(a))}};
  if (splits == 1) return tactic;
  tactic.actions.emplace_back(join_splits(a, splits, setting));
  tactic.workspace_bytes = less(1, splits) * splits * query_blocks(a, 1) * split_floats(a) * 4;
  return tactic;
}

}  // namespace

bool suits_attention_kernel(const Layer& layer) {
  const auto fits = [](const Expr& head_dim) {
    return head_dim.is_constant() && head_dim.value() % 8 == 0 && head_dim.value() <= 256;
  };
  const auto& a = std::get<op::Attention>(layer.op);
  const DType mask = layer.inputs.back().dtype();
  // The float32 kernel gives each block all the keys, which is slow for a few queries over many.
  const bool is_lopsided =
      provably_at_most(layer.inputs[0].size(2), 4) && !provably_at_most(layer.inputs[1].size(2), 256);
  return (is_half(layer.type.dtype) || (layer.type.dtype == DType::f32 && !is_lopsided)) &&
         fits(layer.inputs[1].size(3)) && fits(layer.inputs[2].size(3)) &&
         (mask == DType::boolean || arithmetic_type(mask) == DType::f32 || a.mask_is_packed ||
          !a.formula.empty());
}

Candidates attention_candidates(const Attention& a, const Setting& setting) {
  const Expr tma = suits_tma(a);
  Candidates candidates = pipeline_candidates(a, setting);
  // Over many keys the pipeline always wins. Nor can the tuner tell what skipping is worth, as its masks are
  // not the caller's.
  bool stands_alone =
      !candidates.empty() && setting(a.k.sizes[2]) >= (a.summary ? kernel::least_keys_to_skip : 1024);
  if (const auto t = few_query_tiling(a, setting)) {
    candidates.push_back({"attention for few queries", [&, t] { return for_few_queries(a, *t, setting); }});
    stands_alone = !provably_less(a.k.sizes[2], kernel::least_keys_to_skip);
  }
  if (stands_alone && !setting.wants_all) return candidates;
  for (const AttentionTiling& t :
       attention_tilings(a, setting, setting.gpu.architecture == 90 && setting.may_assume(tma))) {
    const auto cycles = [&a, t, gpu = setting.gpu](const SymbolValues& sizes) {
      return t.estimate(a, sizes, gpu);
    };
    candidates.push_back({t.name(), [&, t, tma, cycles] {
                            return Tactic{{write(a, t, setting)}, 0, {t.by_warpgroups ? tma : 1}, cycles};
                          }});
  }
  return candidates;
}

}  // namespace kilnrt::cuda
