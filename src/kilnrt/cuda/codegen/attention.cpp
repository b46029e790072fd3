#include <algorithm>
#include <cmath>
#include <numbers>

#include "kilnrt/cuda/codegen/generators.h"
#include "kilnrt/cuda/codegen/source.h"

namespace kilnrt::cuda {
namespace {

using kernel::Attention;
using kernel::View;

struct Tiling {
  int query_warps, key_warps, warp_keys;
  int stages = 2;
  double cost = 0;

  int stage_keys() const { return key_warps * warp_keys; }
};

bool holds_all_keys(const Attention& a, const Tiling& t) { return provably_at_most(a.k.sizes[2], t.stages * t.stage_keys()); }

int stages_of(const Attention& a, const Tiling& t) {
  return holds_all_keys(a, t) ? static_cast<int>(ceildiv(a.k.sizes[2].range().max, t.stage_keys()).value()) : t.stages;
}

int shared_bytes(const Attention& a, const Tiling& t) {
  const auto padded = [](const View& view) {
    return static_cast<int>(ceildiv(view.sizes[3], 16).value()) * 16;
  };
  const int tiles = 16 * t.query_warps * (padded(a.k) + 8) +
                    stages_of(a, t) * t.stage_keys() * (padded(a.k) + padded(a.v) + 16);
  return std::max(2 * tiles, (t.key_warps - 1) * 32 * t.query_warps * (16 + 2 * padded(a.v)));
}

int64_t block_count(const Attention& a, const Tiling& t, const Setting& setting) {
  return setting(a.q.sizes[0] * a.q.sizes[1] * ceildiv(a.q.sizes[2], 16 * t.query_warps));
}

// In cycles, for heads of 64: a processor's loads and products, and one warp's own latency.
double estimate(const Attention& a, const Tiling& t, const Setting& setting) {
  const double blocks = std::ceil(static_cast<double>(block_count(a, t, setting)) / setting.gpu.processors);
  const auto stages = static_cast<double>(setting(ceildiv(a.k.sizes[2], t.stage_keys())));
  const double warp_work = stages * (14.0 * t.warp_keys + 150) + (t.key_warps > 1 ? 80 * t.key_warps : 0);
  const double loads = 5 * stages * t.stage_keys();
  return blocks * (loads + warp_work * t.query_warps * t.key_warps / 4) + warp_work + 300 * stages;
}

bool is_aligned(const View& view, int elements) {
  const auto fits = [&](int i) { return view.sizes[i] == 1 || provably_multiple(view.strides[i], elements); };
  return provably_multiple(view.offset, elements) && fits(0) && fits(1) && fits(2);
}

// Defines `function`(p, batch, head, row). Several query heads may share one head of the view.
void define_rows(Source& source, const char* function, const View& view, const Expr& heads) {
  const Shape index = {Expr::variable(view.sizes[0]), Expr::variable(heads), Expr::variable(view.sizes[2])};
  source.rename(index[0], "batch");
  source.rename(index[1], "head");
  source.rename(index[2], "row");
  const Expr position =
      dot({index[0], floordiv(index[1], floordiv(heads, view.sizes[1])), index[2]}, view.strides);
  const std::string offset = source.index(position);
  source.line("DEVICE auto ", function, "(const Params& p, I batch, I head, I row) { return ",
              source.address(view), " + ", offset, "; }");
}

// Scores stay unscaled unless something is added to them; UNIT takes a difference of two to a power of 2.
void define_mask(Source& source, const Attention& a) {
  const bool adds = a.mask && a.mask->dtype != DType::boolean;
  const bool scales_first = adds || !(a.attributes.scale > 0);
  const auto number = [](double value) { return literal_text(value, DType::f32); };
  source.define("UNIT", number((scales_first ? 1 : a.attributes.scale) * std::numbers::log2e));
  // A mask may add the lowest number there is, which cannot be scaled before it is subtracted.
  source.define("SCORES_ARE_HUGE", scales_first || a.q.dtype == DType::bf16);
  const std::string score = scales_first ? "score * " + number(a.attributes.scale) : "score";
  source.line("using MaskPair = Pack<", a.mask ? stored_type(a.mask->dtype) : "bool", ", 2>;");
  source.line("DEVICE float masked(float score, MaskPair mask, int i) { return ",
              adds     ? score + " + widen(mask[i])"
              : a.mask ? "mask[i] ? " + score + " : " + number(-HUGE_VAL)
                       : score,
              "; }");
  if (a.mask) define_rows(source, "mask_row", *a.mask, a.q.sizes[1]);
  source.line("DEVICE MaskPair mask_pair(const Params& p, I batch, I head, I row, I key) {");
  if (!a.mask) {
    source.line("return {};");
  } else if (a.mask->strides[3] == 1 && is_aligned(*a.mask, 2) && provably_multiple(a.k.sizes[2], 2)) {
    source.line("return load_pack<2>(mask_row(p, batch, head, row) + key, key < KEYS);");
  } else {
    source.line(stored_type(a.mask->dtype), " pair[2] = {};\n#pragma unroll\nfor (int i = 0; i < 2; ++i)");
    source.line("if (key + i < KEYS) pair[i] = mask_row(p, batch, head, row)[(i64)(key + i) * ",
                source.index(a.mask->strides[3]), "];");
    source.line("return bit_cast<MaskPair>(pair);");
  }
  source.line("}");
}

Launch write(const Attention& a, const Tiling& t, const Setting& setting) {
  Source source(setting);
  source.line("using Element = ", stored_type(a.q.dtype), ";");
  source.define("ELEMENT_NAME", str('"', stored_type(a.q.dtype), '"'));
  const std::pair<const char*, Expr> values[] = {
      {"HEADS", a.q.sizes[1]},
      {"QUERIES", a.q.sizes[2]},
      {"KEYS", a.k.sizes[2]},
      {"DEPTH", a.k.sizes[3]},
      {"VALUE_DEPTH", a.v.sizes[3]},
      {"CAUSAL", a.attributes.causal},
      {"QUERY_WARPS", t.query_warps},
      {"KEY_WARPS", t.key_warps},
      {"WARP_KEYS", t.warp_keys},
      {"STAGES", stages_of(a, t)}, {"AHEAD", stages_of(a, t) - (holds_all_keys(a, t) ? 0 : 1)},
      {"ALIGNED", is_aligned(a.q, 8) && is_aligned(a.k, 8) && is_aligned(a.v, 8)}};
  for (const auto& [macro, value] : values) source.define(macro, value);
  const std::pair<const char*, const View&> operands[] = {
      {"query_row", a.q}, {"key_row", a.k}, {"value_row", a.v}, {"out_row", a.out}};
  for (const auto& [function, view] : operands) define_rows(source, function, view, a.q.sizes[1]);
  define_mask(source, a);
  source.line(device_file("attention"));
  Launch launch =
      source.finish("kilnrt_attention", block_count(a, t, setting), 32 * t.query_warps * t.key_warps);
  launch.shared_bytes = shared_bytes(a, t);
  return launch;
}

}  // namespace

bool suits_attention_kernel(const Layer& layer) {
  const auto fits = [](const Expr& depth) {
    return depth.is_constant() && depth.value() % 8 == 0 && depth.value() <= 256;
  };
  const DType mask = layer.inputs.back().dtype();
  return is_half(layer.type.dtype) && fits(layer.inputs[1].size(3)) && fits(layer.inputs[2].size(3)) &&
         (mask == DType::boolean || arithmetic_type(mask) == DType::f32);
}

Candidates attention_candidates(const Attention& attention, const Setting& setting) {
  std::vector<Tiling> tilings = {{1, 4, 16}, {1, 4, 32}, {1, 8, 16}, {1, 8, 32}, {1, 4, 64}, {2, 4, 32},
                                 {2, 2, 64}, {2, 4, 64}, {4, 2, 32}, {4, 2, 64}, {4, 1, 64, 3}, {4, 1, 32, 4}, {8, 1, 64, 4}, {8, 1, 32, 4}, {7, 1, 64, 4}, {7, 1, 32, 7}, {2, 1, 32}};
  std::erase_if(tilings,
                [&](const Tiling& t) { return shared_bytes(attention, t) > setting.gpu.shared_bytes; });
  for (Tiling& t : tilings) t.cost = estimate(attention, t, setting);
  std::ranges::stable_sort(tilings, {}, &Tiling::cost);
  tilings.resize(std::min(tilings.size(), setting.breadth(6, 24)));
  Candidates candidates;
  for (const Tiling& t : tilings) {
    candidates.push_back({str("attention ", t.query_warps, "x", t.key_warps, " warps of ", t.warp_keys),
                          [&, t] { return Recipe{{write(attention, t, setting)}}; }});
  }
  return candidates;
}

}  // namespace kilnrt::cuda
