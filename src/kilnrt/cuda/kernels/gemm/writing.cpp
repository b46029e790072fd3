#include "kilnrt/cuda/kernels/gemm/writing.h"

#include "kilnrt/cuda/codegen/shortcuts.h"
#include "kilnrt/cuda/kernels/generators.h"
#include "kilnrt/network/quantized.h"

namespace kilnrt::cuda {
namespace {

// Defines bias_pair(p, column), for an even column.
void define_bias(Source& source, const Gemm& p) {
  source.line("DEVICE Pack<Result, 2> bias_pair(const Params& p, int column) {");
  if (!p.bias) {
    source.line("return {};");
  } else if (provably_multiple(p.columns, 2) && provably_multiple(p.bias->offset, 2)) {
    source.line("return load_pack<2>(", source.address(*p.bias),
                " + column, COLUMNS % TILE_N == 0 || column < COLUMNS);");
  } else {
    source.line("Result pair[2] = {};\nfor (int i = 0; i < 2; ++i) if (column + i < COLUMNS) pair[i] = ",
                source.address(*p.bias), "[column + i];\nreturn bit_cast<Pack<Result, 2>>(pair);");
  }
  source.line("}");
}

// How many tiles of one operand are used again and again before the next are: as many as the L2 cache
// keeps beside the other's stream, but enough to make the tiles in flight a square.
int64_t band_of(const Gemm& p, int64_t tile) {
  constexpr int64_t kept_bytes = 14 << 20;
  return std::max<int64_t>(kept_bytes / (p.channels * p.taps() * p.terms).value() / size_of(p.a.dtype),
                           3072) /
         tile;
}

}  // namespace

int64_t halo_of(const Gemm& p, int64_t slide) { return (slide - 1) * p.geometry.x.dilation.value(); }

Expr places_of(const Gemm& p, int64_t slide) {
  const Geometry& g = p.geometry;
  return p.rows + g.images * g.out_z * g.out_y * halo_of(p, slide);
}

void write_tiles(Source& source, const kernel::Step& step, const Gemm& p, const Tiles& t) {
  const DType result = result_of(step)->dtype;
  source.line("using Element = ", stored_type(p.a.dtype), ";\nusing Result = ", stored_type(result),
              ";\nusing Sum = ", held_type(accumulator_of(p.a.dtype).value_or(result)), ";");
  // What follows a narrow product is mostly narrower than its sums.
  int width = size_of(p.a.dtype) == 1 ? 8 : 16 / size_of(result);
  while (p.columns.value() % width != 0) width /= 2;
  if (t.direct > 0) width = t.direct;
  const std::pair<const char*, Expr> values[] = {
      {"PLACES", places_of(p, t.slide)},
      {"COLUMNS", p.columns},
      {"CHANNELS", p.channels},
      {"GROUPS", p.groups},
      {"PROMOTES", p.promotes()},
      {"WINDOW_AXES", p.window_axes},
      {"HAS_BIAS", p.bias.has_value()},
      {"TILE_M", t.tile_m},
      {"TILE_N", t.tile_n},
      {"PAIR", t.pair},
      {"SLIDE", t.slide},
      {"WIDTH", width},
      {"ROWS_FIRST", t.keeps_columns ? 0 : less(p.rows, p.columns)},
      {"BAND_M", band_of(p, int64_t{t.tile_m} * t.pair)},
      {"BAND_N", t.keeps_columns ? p.columns : band_of(p, t.tile_n)}};
  for (const auto& [macro, value] : values) source.define(macro, value);
  define_windows(source, p.geometry);
  define_bias(source, p);
  write_epilogue(source, step, width, t.direct > 0);
  source.line(device_file("gemm_tiles"));
}

Tactic tactic_around(Launch launch, const Gemm& p, const Setting& setting) {
  Tactic tactic{{}, p.workspace_bytes, p.conditions};
  for (const kernel::Kernel& kernel : p.preparation)
    tactic.actions.emplace_back(loop_launch(kernel, setting));
  if (p.narrow) tactic.actions.emplace_back(widening_launch(*p.narrow, setting));
  tactic.actions.emplace_back(std::move(launch));
  return tactic;
}

int epilogue_cost(const kernel::Step& step) {
  const kernel::Kernel epilogue = step.epilogue.value_or(kernel::Kernel{});
  int cost = 0;
  for (const kernel::Node& node : epilogue.nodes) {
    if (node.kind != kernel::Node::Kind::map) {
      cost += node.kind == kernel::Node::Kind::literal ? 0 : 1;
    } else if (as_saturation(epilogue, node)) {
      cost -= node.dtype == DType::i8 ? 6 : 2;  // the clamp and the rounding come with it
    } else if (curve_added_to_one(epilogue, node) != nullptr) {
      cost -= 2;  // it is shorter than the curve alone
    } else if (node.fn == Fn::exp || is_sigmoid_division(epilogue, node)) {
      cost += 5;
    } else {
      cost += node.fn < Fn::ceil || node.fn == Fn::div || node.fn == Fn::pow ? 14 : 1;
    }
  }
  return cost;
}

bool is_large(const Gemm& p, const Setting& setting) {
  // Reading the weights takes as long as multiplying a hundred rows.
  return std::max<int64_t>(setting(p.rows), 128) * p.columns.value() *
             ((p.channels * p.taps()).value() + 256) >=
         int64_t{1} << 30;
}

}  // namespace kilnrt::cuda
