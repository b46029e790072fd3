// Describes an attention step to pipelined_attention.cuh.
#include "kilnrt/cuda/kernels/attention/pipeline.h"

#include <algorithm>
#include <cmath>

#include "kilnrt/cuda/codegen/wgmma.h"
#include "kilnrt/cuda/kernels/attention/operands.h"
#include "kilnrt/cuda/kernels/attention/softmax.h"
#include "kilnrt/kernel/attention.h"

namespace kilnrt::cuda {
namespace {

using kernel::Attention;

constexpr int barrier_bytes = 256;
constexpr int64_t cached_bytes = 16 << 20;  // of keys and values, that the L2 cache can be trusted to hold

struct Pipeline {
  int warpgroups, keys;
  MaskLoads mask;
  int stages = 2, query_slots = 2;

  int queries() const { return 64 * warpgroups; }
  // Of each consumer thread, once the producer has given up its own.
  int registers() const { return warpgroups == 2 ? 232 : warpgroups == 3 ? 160 : 112; }
  std::string name() const { return str("attention pipeline ", queries(), "x", keys); }
};

int head_dim(const kernel::View& view) { return static_cast<int>(view.sizes[3].value()); }
int row_bytes(const kernel::View& view) { return (head_dim(view) + 63) / 64 * 128; }

int shared_bytes(const Pipeline& t, const Attention& a) {
  return t.query_slots * t.queries() * row_bytes(a.q) +
         t.stages * t.keys * (row_bytes(a.k) + row_bytes(a.v)) + barrier_bytes;
}

Expr skips(const Attention& a) { return a.summary ? skips_keys(a) : 0; }
bool may_skip(const Attention& a) { return skips(a) != 0; }

// Fills in the stages. False if it cannot run.
bool complete(Pipeline& t, const Attention& a, const Gpu& gpu) {
  constexpr int other_registers = 28;
  if (a.summary && t.keys % kernel::summary_side != 0) return false;
  if (head_dim(a.v) / 2 + t.keys * 3 / 4 + t.mask.registers + other_registers > t.registers()) return false;
  for (const auto& [stages, query_slots] : {std::pair(3, 2), {2, 2}, {2, 1}}) {
    t.stages = stages, t.query_slots = query_slots;
    if (shared_bytes(t, a) <= gpu.shared_bytes) return true;
  }
  return false;
}

// In cycles, from nanoseconds fitted on Hopper. A step waits for the tensor cores, for exp, or for one warp's
// own latency.
double estimate(const Pipeline& t, const Attention& a, const SymbolValues& sizes, const Gpu& gpu) {
  const auto size = [&](const Expr& e) { return static_cast<double>(evaluate(e, sizes)); };
  const double tiles = size(a.q.sizes[0] * a.q.sizes[1] * ceildiv(a.q.sizes[2], t.queries())) / gpu.sms;
  const double all_steps = std::ceil(size(a.k.sizes[2]) / t.keys);
  const double causal_steps = std::min(all_steps, (size(a.q.sizes[2]) + t.queries() + t.keys) / 2 / t.keys);
  const double steps =
      a.attributes.causal ? std::max(all_steps, tiles * causal_steps) : std::ceil(tiles) * all_steps;
  const double columns = head_dim(a.k) + head_dim(a.v);
  const double step =
      std::max(t.warpgroups * (100 + 8 * t.mask.repeated + t.keys * std::max(columns / 48, 2.7)),
               450 + 8 * t.mask.repeated + t.keys * (4.3 + columns / 75));
  return 1.7 * (2500 + steps * step + std::ceil(tiles) * (t.query_slots == 1 ? 2000 : 300));
}

Launch write(const Attention& a, const Pipeline& t, const Setting& setting, bool checks) {
  Source source(setting);
  const std::pair<const char*, int> values[] = {
      {"PADDED_VALUE_DIM", head_dim(a.v)}, {"WARPGROUPS", t.warpgroups},
      {"REGISTERS", t.registers()},        {"STAGES", t.stages},
      {"QUERY_SLOTS", t.query_slots},      {"HAS_SUMMARY", a.summary.has_value()},
      {"MAY_SKIP", may_skip(a)},           {"ALL_HIDDEN", kernel::all_hidden},
      {"ALL_SHOWN", kernel::all_shown}};
  for (const auto& [macro, value] : values) source.define(macro, value);
  source.define("BATCH", a.q.sizes[0]);
  if (a.summary) source.define("SUMMARY_STRIDE", a.summary->strides[3]);
  if (may_skip(a)) {
    source.define("SKIPS", source.parameter(checks ? 0 : skips(a)));
    source.define("CHECKS", source.parameter(checks ? 1 : 0));
    source.define("DOUBTS", source.buffer(setting.workspace(), DType::i32));
  }
  const Expr head_bytes = max(a.k.sizes[2], 1) * (row_bytes(a.k) + row_bytes(a.v));
  const Expr cached_heads = max(floordiv(cached_bytes, head_bytes), 1) * floordiv(a.q.sizes[1], a.k.sizes[1]);
  source.define("SECTION", a.attributes.causal || a.summary ? cached_heads : 1);
  const int threads = 128 * (t.warpgroups + 1);
  define_attention(source, a, t.queries(), threads);
  define_softmax(source, a, t.keys);
  define_wgmma(source, "first_score", a.q.dtype, t.keys, false, false);
  define_wgmma(source, "score", a.q.dtype, t.keys);
  define_wgmma(source, "mix", a.q.dtype, head_dim(a.v), true);
  source.line(device_file("pipelined_attention"));
  const Expr blocks = min(a.q.sizes[0] * a.q.sizes[1] * ceildiv(a.q.sizes[2], t.queries()), setting.gpu.sms);
  Launch launch = source.finish("kilnrt_attention", checks ? blocks * skips(a) : blocks, threads,
                                tensor_maps(a, t.queries(), t.keys), device_file("hopper"));
  launch.shared_bytes = shared_bytes(t, a);
  return launch;
}

Tactic make(const Attention& a, const Pipeline& t, const Setting& setting) {
  Tactic tactic{{write(a, t, setting, false)}, 0, {suits_tma(a)}};
  tactic.estimate = [&a, t, gpu = setting.gpu](const SymbolValues& sizes) {
    return estimate(t, a, sizes, gpu);
  };
  if (may_skip(a)) {
    tactic.actions.emplace_back(write(a, t, setting, true));
    tactic.workspace_bytes = skips(a) * setting.gpu.sms * 16 * t.warpgroups;
  }
  return tactic;
}

}  // namespace

Candidates pipeline_candidates(const Attention& a, const Setting& setting) {
  if (setting.gpu.architecture != 90 || !setting.may_assume(suits_tma(a))) return {};

  const int64_t tiles = setting(a.q.sizes[0] * a.q.sizes[1] * floordiv(a.q.sizes[2] + 63, 128));
  const bool is_large = tiles >= setting.gpu.sms / 2;
  if (!is_large && setting.breadth(0, 1) == 0) return {};
  std::vector<std::pair<double, Pipeline>> ranked;
  for (int keys = 64; keys <= 208; keys += 16) {
    const MaskLoads mask = mask_loads(a, keys);
    for (const int warpgroups : {2, 3, 4}) {
      Pipeline t{warpgroups, keys, mask};
      if (complete(t, a, setting.gpu)) ranked.emplace_back(estimate(t, a, setting.sizes, setting.gpu), t);
    }
  }
  std::ranges::stable_sort(ranked, {}, [](const auto& entry) { return entry.first; });
  Candidates candidates;
  std::vector<int> offered(5);  // the estimate is better at the number of keys than of warpgroups
  for (const auto& [time, t] : ranked) {
    const bool is_promising = is_large && offered[t.warpgroups]++ == 0 && time < 1.3 * ranked[0].first;
    if (is_promising || candidates.size() < setting.breadth(0, 12))
      candidates.push_back({t.name(), [&, t] { return make(a, t, setting); }});
  }
  return candidates;
}

}  // namespace kilnrt::cuda
