#include "kilnrt/cuda/kernels/attention/operands.h"

#include <cmath>
#include <numbers>

#include "kilnrt/kernel/attention.h"

namespace kilnrt::cuda {
namespace {

using kernel::Attention;
using kernel::View;

// Defines `function`(p, batch, head, row). Several query heads may share one head of the view. If it is
// paged, `row` is what paged_row gives.
void define_rows(Source& source, const char* function, const View& view, const Expr& heads,
                 bool is_paged = false) {
  const Expr rows = is_paged ? count_of(source.setting().buffers[view.buffer].type.shape) : view.sizes[2];
  const Shape index = {Expr::variable(view.sizes[0]), Expr::variable(heads),
                       Expr::variable(is_paged ? ceildiv(rows, max(view.strides[2], 1)) : rows)};
  source.rename(index[0], "batch");
  source.rename(index[1], "head");
  source.rename(index[2], "row");
  const Expr position =
      dot({index[0], floordiv(index[1], floordiv(heads, view.sizes[1])), index[2]}, view.strides);
  const std::string offset = source.index(position);
  source.line("DEVICE auto ", function, "(const Params& p, I batch, I head, I row) { return ",
              source.address(view), " + ", offset, "; }");
}

void define_paged_row(Source& source, const View& rows) {
  const Shape index = {Expr::variable(rows.sizes[0]), Expr::variable(rows.sizes[1])};
  source.rename(index[0], "batch");
  source.rename(index[1], "row");
  const std::string offset = source.index(dot(index, rows.strides));
  source.line("DEVICE I paged_row(const Params& p, I batch, I row) { return (I)", source.address(rows), "[",
              offset, "]; }");
}

std::string number(double value) { return literal_text(value, DType::f32); }

// What `mask` makes of a score.
std::string masked_score(const Attention& a, const std::string& score) {
  const std::optional<double> fill = a.attributes.fill;
  const DType dtype = mask_type(a);
  if (!a.is_masked()) return score;
  if (has_formula(a)) return "mask";
  if (dtype == DType::boolean)
    return str("mask ? ", score, " : ", fill ? number(*fill) : score + " + " + number(-HUGE_VAL));
  const bool rounds = a.attributes.spelled_out && is_half(dtype);
  const std::string sum = str(rounds ? str("rounded<", stored_type(dtype), ">") : "", "(", score, " + mask)");
  return fill ? str("mask != mask ? ", number(*fill), " : ", sum) : sum;
}

// Scores stay unscaled unless they meet a finite number; UNIT takes a difference of two to a power of 2.
void define_mask(Source& source, const Attention& a) {
  const double scale = a.attributes.scale;
  const bool adds = mask_type(a) != DType::boolean;
  const bool is_modest = scale > 0x1p-100 && scale < 0x1p100;
  const bool scales_first = adds || std::isfinite(a.attributes.fill.value_or(-HUGE_VAL)) || !is_modest;
  source.define("UNIT", number((scales_first ? 1 : scale) * std::numbers::log2e));
  // A mask may add the lowest number there is, which cannot be scaled before it is subtracted.
  source.define("SCORES_ARE_HUGE", scales_first || a.q.dtype == DType::bf16);
  source.define("SCALE", number(scale));
  source.line("DEVICE float masked(float score, ", adds ? "float" : "bool", " mask) { return ",
              masked_score(a, scales_first ? "score * SCALE" : "score"), "; }");
  if (a.mask) define_rows(source, "mask_row", *a.mask, a.q.sizes[1]);
  if (a.summary) define_rows(source, "summary_row", *a.summary, a.q.sizes[1]);
  source.line(
      "DEVICE auto mask_at(const Params& p, I batch, I head, I row, I key) { return ",
      a.mask ? "widen(mask_row(p, batch, head, row)[(i64)key * " + source.index(a.mask->strides[3]) + "])"
             : "true",
      "; }");
}

}  // namespace

bool rows_are_aligned(const View& view, int elements) {
  const auto fits = [&](int i) { return view.sizes[i] == 1 || provably_multiple(view.strides[i], elements); };
  return provably_multiple(view.offset, elements) && fits(0) && fits(1) && fits(2);
}

bool has_formula(const Attention& a) { return !a.attributes.formula.empty(); }

DType mask_type(const Attention& a) {
  if (a.mask_code) return a.mask_code->nodes[a.mask_code->stores[0].value].dtype;
  return a.mask && !a.attributes.mask_is_packed ? a.mask->dtype : DType::boolean;
}

// A finite fill gives weight to hidden keys in a row that shows none.
Expr skips_keys(const Attention& a) {
  const bool hides = a.attributes.mask_is_packed && !std::isfinite(a.attributes.fill.value_or(-HUGE_VAL));
  return hides ? less(kernel::least_keys_to_skip - 1, a.k.sizes[2]) : 0;
}

Expr suits_tma(const Attention& a) {
  Expr suits = 1;
  for (const View* view : {&a.q, &a.k, &a.v}) {
    suits = min(suits, rows_are_aligned(*view, 8) && !a.key_rows ? less(0, count_of(view->sizes)) : 0);
    for (int axis = 0; axis < 3; ++axis) {
      if (view->sizes[axis] != 1) suits = min(suits, less(0, view->strides[axis]));
    }
  }
  return suits;
}

std::vector<TensorMap> tensor_maps(const Attention& a, int queries, int keys) {
  const auto map_of = [](const View& view, int rows) {
    TensorMap map{view.buffer, view.dtype, view.offset, {}, {}, {64, rows, 1, 1}};
    for (int axis = 3; axis >= 0; --axis) {
      map.sizes.push_back(view.sizes[axis]);
      map.strides.push_back(view.sizes[axis] == 1 ? 8 : view.strides[axis]);
    }
    return map;
  };
  return {map_of(a.q, queries), map_of(a.k, keys), map_of(a.v, keys)};
}

void define_attention(Source& source, const Attention& a, int block_queries, int threads) {
  source.line("using Element = ", stored_type(a.q.dtype), ";");
  const auto is_aligned = [](const View& view) { return rows_are_aligned(view, 16 / size_of(view.dtype)); };
  const std::pair<const char*, Expr> values[] = {
      {"HEADS", a.q.sizes[1]},
      {"HEADS_A_GROUP", floordiv(a.q.sizes[1], a.k.sizes[1])},
      {"QUERIES", a.q.sizes[2]},
      {"KEYS", a.k.sizes[2]},
      {"HEAD_DIM", a.k.sizes[3]},
      {"VALUE_DIM", a.v.sizes[3]},
      {"CAUSAL", a.attributes.causal},
      {"BLIND_IS_NAN", a.attributes.spelled_out},
      {"BLOCK_QUERIES", block_queries},
      {"THREADS", threads},
      {"ALIGNED", is_aligned(a.q) && is_aligned(a.k) && is_aligned(a.v)}};
  for (const auto& [macro, value] : values) source.define(macro, value);
  source.define("IS_PAGED", a.key_rows.has_value());
  if (a.key_rows) define_paged_row(source, *a.key_rows);
  define_rows(source, "query_row", a.q, a.q.sizes[1]);
  define_rows(source, "key_row", a.k, a.q.sizes[1], a.key_rows.has_value());
  define_rows(source, "value_row", a.v, a.q.sizes[1], a.key_rows.has_value());
  define_rows(source, "out_row", a.out, a.q.sizes[1]);
  define_mask(source, a);
  source.line(device_file("attention_block"));
}

}  // namespace kilnrt::cuda
