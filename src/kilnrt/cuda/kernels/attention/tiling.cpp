#include "kilnrt/cuda/kernels/attention/tiling.h"

#include <algorithm>
#include <cmath>

#include "kilnrt/base/error.h"
#include "kilnrt/cuda/kernels/attention/softmax.h"
#include "kilnrt/kernel/attention.h"

namespace kilnrt::cuda {
namespace {

using kernel::Attention;

constexpr AttentionTiling by_warps[] = {
    {1, 4, 16},    {1, 4, 32},    {1, 8, 16},    {1, 8, 32},    {1, 4, 64},    {2, 4, 32},
    {2, 2, 64},    {2, 4, 64},    {4, 2, 32},    {4, 2, 64},    {4, 1, 64, 3}, {4, 1, 32, 4},
    {8, 1, 64, 4}, {8, 1, 32, 4}, {7, 1, 64, 4}, {7, 1, 32, 7}, {2, 1, 32}};

// Fills in what follows from the warps and the stages. False if it cannot run.
bool complete(AttentionTiling& t, const Attention& a, const Setting& setting) {
  const int stage_keys = t.key_warps * t.warp_keys;
  const Expr& keys = a.k.sizes[2];
  t.holds_all_keys = provably_at_most(keys, int64_t{t.stages} * stage_keys);
  if (t.holds_all_keys) t.stages = static_cast<int>(ceildiv(keys.range().max, stage_keys).value());
  const int key_row = t.padded(a.k) + (t.by_warpgroups ? 0 : 8);
  const int value_row = t.padded(a.v) + (t.by_warpgroups ? 0 : 8);
  const int tiles = 16 * t.query_warps * key_row + t.stages * stage_keys * (key_row + value_row);
  const int pooling = (t.key_warps - 1) * 32 * t.query_warps * (16 + 2 * t.padded(a.v));
  t.shared_bytes = std::max(2 * tiles, pooling) + (t.by_warpgroups ? 8 * t.stages : 0);
  if (!t.by_warpgroups) return t.shared_bytes <= setting.gpu.shared_bytes;
  constexpr int reserved = 1024;  // by the system, for each block
  const int registers = t.padded(a.v) / 2 + t.warp_keys * 5 / 8 + mask_registers(a, t.warp_keys) + 40;
  t.residents = std::min((setting.gpu.shared_bytes + reserved) / (t.shared_bytes + reserved),
                         2048 / t.query_warps / registers);
  return t.residents > 0 && registers <= 255;
}

std::vector<AttentionTiling> best_of(const std::vector<AttentionTiling>& all, size_t most, const Attention& a,
                                     const Setting& setting) {
  std::vector<AttentionTiling> tilings;
  for (AttentionTiling t : all) {
    if (!complete(t, a, setting)) continue;
    t.cycles = t.estimate(a, setting.sizes, setting.gpu);
    if (std::ranges::find(tilings, t.name(), &AttentionTiling::name) == tilings.end()) tilings.push_back(t);
  }
  std::ranges::stable_sort(tilings, {}, &AttentionTiling::cycles);
  tilings.resize(std::min(tilings.size(), most));
  return tilings;
}

}  // namespace

int AttentionTiling::padded(const kernel::View& view) const {
  const int multiple = by_warpgroups ? 64 : 16;
  return static_cast<int>(ceildiv(view.sizes[3], multiple).value()) * multiple;
}

// For heads of 64: an SM's loads and products, and one warp's own latency.
double AttentionTiling::estimate(const Attention& a, const SymbolValues& sizes, const Gpu& gpu) const {
  const auto size = [&](const Expr& e) { return static_cast<double>(evaluate(e, sizes)); };
  const double query_blocks = std::ceil(size(a.q.sizes[2]) / (16 * query_warps));
  const double blocks = std::ceil(size(a.q.sizes[0]) * size(a.q.sizes[1]) * query_blocks / gpu.sms);
  const int stage_keys = key_warps * warp_keys;
  const double steps = std::ceil(size(a.k.sizes[2]) / stage_keys);
  const double loads = 5 * steps * stage_keys;
  if (by_warpgroups) {
    const double warpgroup_work = steps * (6.0 * warp_keys + 80);
    const double latency = 1500 + steps * (11.0 * warp_keys + 300);
    const double busy = blocks * std::max(loads, warpgroup_work * query_warps / 4);
    return busy + std::ceil(blocks / residents) * latency / 2;
  }
  const double warp_work = steps * (14.0 * warp_keys + 150) + (key_warps > 1 ? 80 * key_warps : 0);
  return blocks * (loads + warp_work * query_warps * key_warps / 4) + warp_work + 300 * steps;
}

std::string AttentionTiling::name() const {
  return by_warpgroups
             ? str("attention ", query_warps / 4, " warpgroups of ", warp_keys, ", ", stages, " stages")
             : str("attention ", query_warps, "x", key_warps, " warps of ", warp_keys);
}

Expr query_blocks(const Attention& a, int block_queries) {
  return a.q.sizes[0] * a.q.sizes[1] * ceildiv(a.q.sizes[2], block_queries);
}

std::optional<AttentionTiling> few_query_tiling(const Attention& a, const Setting& setting) {
  if (!provably_at_most(a.q.sizes[2], kernel::few_queries)) return std::nullopt;
  for (const int stages : {3, 2}) {
    AttentionTiling t{1, 4, (a.k.sizes[3] + a.v.sizes[3]).value() <= 128 ? 32 : 16, stages};
    if (complete(t, a, setting)) return t;
  }
  return std::nullopt;
}

std::vector<AttentionTiling> attention_tilings(const Attention& a, const Setting& setting,
                                               bool may_use_warpgroups) {
  std::vector<AttentionTiling> by_warpgroups;
  for (const int query_warps : {4, 8}) {
    for (const int keys : {48, 64, 80, 112, 128}) {
      for (const int stages : {2, 3}) {
        if (may_use_warpgroups) by_warpgroups.push_back({query_warps, 1, keys, stages, true});
      }
    }
  }
  // Warpgroups need many queries to fill the device; with few, warps split the keys too.
  const int64_t warpgroups = setting(a.q.sizes[0] * a.q.sizes[1] * floordiv(a.q.sizes[2] + 32, 64));
  const bool is_large = warpgroups >= setting.gpu.sms / 2;
  auto tilings = best_of(by_warpgroups,
                         setting.breadth(is_large         ? 3
                                         : warpgroups > 0 ? 1
                                                          : 0,
                                         20),
                         a, setting);
  const auto others = best_of({std::begin(by_warps), std::end(by_warps)},
                              setting.breadth(is_large && !tilings.empty() ? 1 : 3, 20), a, setting);
  tilings.insert(is_large ? tilings.end() : tilings.begin(), others.begin(), others.end());
  return tilings;
}

}  // namespace kilnrt::cuda
