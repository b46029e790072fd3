// Describes an attention step to attention.cuh or hopper_attention.cuh.
#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "kilnrt/cuda/codegen/attention_tiling.h"
#include "kilnrt/cuda/codegen/generators.h"
#include "kilnrt/cuda/codegen/wgmma.h"

namespace kilnrt::cuda {
namespace {

using kernel::Attention;
using kernel::View;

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
  const bool rounds = adds && a.attributes.spelled_out && is_half(a.mask->dtype);
  const std::string sum =
      str(rounds ? str("rounded<", stored_type(a.mask->dtype), ">") : "", "(", score, " + widen(mask[i]))");
  source.line("using MaskPair = Pack<", a.mask ? stored_type(a.mask->dtype) : "bool", ", 2>;");
  source.line("DEVICE float masked(float score, MaskPair mask, int i) { return ",
              adds     ? sum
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

bool copy_engine_takes(const View& view, const Setting& setting) {
  const auto is_repeated = [&](int i) { return view.sizes[i] != 1 && setting(view.strides[i]) == 0; };
  return is_aligned(view, 8) && setting(count_of(view.sizes)) > 0 && !is_repeated(0) && !is_repeated(1) &&
         !is_repeated(2);
}

TensorMap map_of(const View& view, int rows, const Setting& setting) {
  TensorMap map{view.buffer, view.dtype, setting(view.offset), {}, {}, {64, rows, 1, 1}};
  for (int axis = 3; axis >= 0; --axis) {
    map.sizes.push_back(setting(view.sizes[axis]));
    map.strides.push_back(view.sizes[axis] == 1 ? 8 : setting(view.strides[axis]));
  }
  return map;
}

Launch write(const Attention& a, const AttentionTiling& t, const Setting& setting) {
  Source source(setting);
  source.line("using Element = ", stored_type(a.q.dtype), ";");
  source.define("ELEMENT_NAME", str('"', stored_type(a.q.dtype), '"'));
  const std::pair<const char*, Expr> values[] = {
      {"HEADS", a.q.sizes[1]},
      {"HEADS_A_GROUP", floordiv(a.q.sizes[1], a.k.sizes[1])},
      {"QUERIES", a.q.sizes[2]},
      {"KEYS", a.k.sizes[2]},
      {"DEPTH", a.k.sizes[3]},
      {"VALUE_DEPTH", a.v.sizes[3]},
      {"PADDED_VALUE_DEPTH", t.padded(a.v)},
      {"CAUSAL", a.attributes.causal},
      {"BLIND_IS_NAN", a.attributes.spelled_out},
      {"QUERY_WARPS", t.query_warps},
      {"KEY_WARPS", t.key_warps},
      {"WARP_KEYS", t.warp_keys},
      {"STAGES", t.stages},
      {"AHEAD", t.stages - (t.holds_all_keys ? 0 : 1)},
      {"RESIDENTS", t.residents},
      {"ALIGNED", is_aligned(a.q, 8) && is_aligned(a.k, 8) && is_aligned(a.v, 8)}};
  for (const auto& [macro, value] : values) source.define(macro, value);
  define_rows(source, "out_row", a.out, a.q.sizes[1]);
  define_mask(source, a);
  std::vector<TensorMap> maps;
  if (t.by_warpgroups) {
    maps = {map_of(a.q, 16 * t.query_warps, setting), map_of(a.k, t.warp_keys, setting),
            map_of(a.v, t.warp_keys, setting)};
    define_wgmma(source, "score", a.q.dtype, t.warp_keys);
    define_wgmma(source, "mix", a.q.dtype, 64, true);
  } else {
    const std::pair<const char*, const View&> operands[] = {
        {"query_row", a.q}, {"key_row", a.k}, {"value_row", a.v}};
    for (const auto& [function, view] : operands) define_rows(source, function, view, a.q.sizes[1]);
  }
  source.line(device_file("softmax"), device_file(t.by_warpgroups ? "hopper_attention" : "attention"));
  Launch launch = source.finish("kilnrt_attention", t.blocks, 32 * t.query_warps * t.key_warps,
                                std::move(maps), t.by_warpgroups ? device_file("hopper") : "");
  launch.shared_bytes = t.shared_bytes;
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

Candidates attention_candidates(const Attention& a, const Setting& setting) {
  const bool may_use_warpgroups = setting.gpu.architecture == 90 &&
                                  std::ranges::all_of(std::array{&a.q, &a.k, &a.v}, [&](const View* view) {
                                    return copy_engine_takes(*view, setting);
                                  });
  Candidates candidates;
  for (const AttentionTiling& t : attention_tilings(a, setting, may_use_warpgroups))
    candidates.push_back({t.name(), [&, t] { return Recipe{{write(a, t, setting)}}; }});
  return candidates;
}

}  // namespace kilnrt::cuda
