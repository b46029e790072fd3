// Describes a matmul to few_rows.cuh, and its narrow weights to widen_weights.cuh.
#include <algorithm>
#include <bit>

#include "kilnrt/cuda/codegen/epilogue.h"
#include "kilnrt/cuda/kernels/generators.h"

namespace kilnrt::cuda {
namespace {

using kernel::Matmul;

// With more rows, a tile reads more of them than it does of weights.
constexpr int64_t most_rows = 16, most_rows_if_narrow = 32;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

int weight_bits(const Matmul& m) { return m.packed ? 4 : 8 * size_of(m.b.dtype); }
int64_t depth_of(const Matmul& m) { return m.a.sizes[1].value(); }
int64_t columns_of(const Matmul& m) { return m.b.sizes[1].value(); }
int64_t runs_of(const Matmul& m) { return depth_of(m) * weight_bits(m) / 128; }
int64_t groups_of(const Matmul& m) { return m.scale ? m.scale->sizes[0].value() : 1; }
Expr pitch_of(const kernel::View& view, int axis) { return view.sizes[axis] == 1 ? 0 : view.strides[axis]; }

// Whether each column is whole runs, each of which has one scale.
bool has_whole_runs(const Matmul& m) {
  return is_static({m.a.sizes[1], m.b.sizes[1]}) && depth_of(m) < 1 << 26 && columns_of(m) < 1 << 30 &&
         depth_of(m) * weight_bits(m) % (128 * groups_of(m)) == 0;
}

bool suits(const Matmul& m) {
  if (m.a.sizes.size() != 2 || m.a.strides[1] != 1 || m.b.strides[0] != 1 || !has_whole_runs(m)) return false;
  if (!is_half(m.a.dtype) && m.a.dtype != DType::i8 && m.a.dtype != DType::f8e4m3) return false;
  const auto is_aligned = [](const kernel::View& view, int axis) {
    const int elements = 16 / size_of(view.dtype);
    return provably_multiple(view.offset, elements) && provably_multiple(pitch_of(view, axis), elements);
  };
  return (m.has_narrow_weights() || m.a.dtype == m.b.dtype) && is_aligned(m.a, 0) && is_aligned(m.b, 1);
}

void define_weights(Source& source, const Matmul& m) {
  const std::optional<kernel::View>& shift = m.zero ? m.zero : m.offset;
  for (const auto& [type, address, view] : {std::tuple("Weight", "WEIGHTS", std::optional(m.b)),
                                            {"Scale", "SCALES", m.scale},
                                            {"Shift", "SHIFTS", shift}}) {
    source.line("using ", type, " = ", stored_type(view ? view->dtype : DType::f32), ";");
    source.define(address, view ? source.address(*view) : "((float*)0)");
  }
  source.line("using Element = ", stored_type(m.a.dtype), ";");
  const std::pair<const char*, Expr> values[] = {
      {"DEPTH", depth_of(m)},
      {"COLUMNS", columns_of(m)},
      {"GROUPS", groups_of(m)},
      {"COLUMN_PITCH", floordiv(pitch_of(m.b, 1) * size_of(m.b.dtype), 16)},
      {"WEIGHT_BITS", weight_bits(m)},
      {"IS_INTEGER", is_integer(m.b.dtype)},
      {"HAS_SCALE", m.scale.has_value()},
      {"HAS_ZERO", m.zero.has_value()},
      {"HAS_OFFSET", m.offset.has_value()},
      {"IN_PAIRS", m.packed && m.scale && m.scale->dtype == m.a.dtype},
      {"UNITS_FROM", m.a.dtype == DType::f16 ? 1024 : 128}};
  for (const auto& [macro, value] : values) source.define(macro, value);
  source.line(device_file("weight_runs"));
}

struct Tiling {
  int tile_m, tile_n, warps;

  int residents() const { return std::max(8 / warps, 1); }
  int stage_bytes() const { return warps * tile_n * 128; }
  // It keeps to half an SM, so that the next product can start beside it.
  int most_stages(const Gpu& gpu) const {
    const int pooled_bytes = warps * tile_m * (tile_n + 4) * 4;
    return ((gpu.shared_bytes / 2 - 2048) / residents() - 1024 - pooled_bytes) / stage_bytes();
  }
};

Launch write(const kernel::Step& step, const Tiling& t, const Setting& setting) {
  const Matmul& m = std::get<Matmul>(step.work);
  const int64_t steps = divide_up(runs_of(m), int64_t{8} * t.warps);
  const int64_t tiles = divide_up(columns_of(m), t.tile_n);
  const int64_t blocks = std::min(tiles, int64_t{setting.gpu.sms} * t.residents());
  const int64_t stages = std::min<int64_t>(t.most_stages(setting.gpu), divide_up(tiles, blocks) * steps);
  const int width = columns_of(m) % 2 == 0 ? 2 : 1;
  const auto is_constant = [&](const auto& view) { return !view || setting.is_constant(view->buffer); };

  Source source(setting);
  source.line("using Result = ", stored_type(m.out.dtype), ";\nusing Sum = ", held_type(m.out.dtype), ";");
  define_weights(source, m);
  const std::pair<const char*, Expr> values[] = {
      {"ROWS", m.a.sizes[0]},
      {"INPUT_PITCH", pitch_of(m.a, 0)},
      {"TILE_M", t.tile_m},
      {"TILE_N", t.tile_n},
      {"WARPS", t.warps},
      {"STEPS", steps},
      {"STAGES", stages},
      {"WIDTH", width},
      {"RESIDENTS", t.residents()},
      {"CONSTANT_WEIGHTS",
       std::ranges::all_of(std::array{std::optional(m.b), m.scale, m.zero, m.offset}, is_constant)}};
  for (const auto& [macro, value] : values) source.define(macro, value);
  source.define("INPUT", source.address(m.a));
  source.define("BIAS(c)", m.bias ? str("widen(", source.address(*m.bias), "[c])") : "0");
  write_epilogue(source, step, width);
  source.line(device_file("few_rows"));
  Launch launch = source.finish("kilnrt_few_rows", blocks, 32 * t.warps);
  launch.shared_bytes = static_cast<int>(stages) * t.stage_bytes();
  return launch;
}

}  // namespace

bool suits_narrow_weights(const Matmul& m) { return is_half(m.a.dtype) && has_whole_runs(m); }

Launch widening_launch(const Matmul& m, const Setting& setting) {
  constexpr int threads = 256;
  Source source(setting);
  define_weights(source, m);
  source.define("THREADS", threads);
  source.define("WIDE", source.buffer(setting.workspace(), m.a.dtype));
  source.line(device_file("widen_weights"));
  return source.finish("kilnrt_widen", divide_up(columns_of(m) * runs_of(m), threads), threads);
}

Candidates few_rows_candidates(const kernel::Step& step, const Setting& setting) {
  const auto* m = std::get_if<Matmul>(&step.work);
  if (!m || !suits(*m) || (is_float8(m->a.dtype) && setting.gpu.architecture < 89)) return {};
  const Expr& rows = m->a.sizes[0];
  const int64_t count = setting.is_general ? rows.range().max : setting(rows);
  if (count > (m->has_narrow_weights() ? most_rows_if_narrow : most_rows)) return {};
  // Where the sizes vary a step may try only so many kernels, and small weights gain little from these.
  const bool is_small = runs_of(*m) * columns_of(*m) * 16 < 8 << 20;
  if (is_small && !rows.is_constant() && !m->has_narrow_weights() && !setting.wants_all &&
      rows.range().max > 4 * most_rows)
    return {};

  const int tile_m = std::max(8, static_cast<int>(std::bit_ceil<uint64_t>(count)));
  std::vector<Tiling> tilings;
  for (const auto& [tile_n, warps] : {std::pair(16, 8), {32, 8}, {16, 16}, {16, 4}, {32, 4}}) {
    const Tiling t{tile_m, tile_n, warps};
    // Sixteen warps have too few registers for more than eight rows.
    if (t.most_stages(setting.gpu) >= (warps == 4 ? 1 : 2) && (warps < 16 || tile_m == 8))
      tilings.push_back(t);
  }
  // By the runs that the fullest SM goes through. Wide tiles read the rows less often.
  std::ranges::stable_sort(tilings, {}, [&](const Tiling& t) {
    const int64_t rounds =
        divide_up(divide_up(columns_of(*m), t.tile_n), int64_t{setting.gpu.sms} * t.residents());
    return rounds * t.residents() * divide_up(runs_of(*m), int64_t{8} * t.warps) * t.warps *
           (t.tile_n + tile_m - 8);
  });
  tilings.resize(std::min(tilings.size(), setting.breadth(is_small ? 1 : 3, 5)));
  Candidates candidates;
  for (const Tiling& t : tilings) {
    candidates.push_back({str("few rows ", t.tile_m, "x", t.tile_n, " ", t.warps, " warps"), [&, t] {
                            Tactic tactic{{write(step, t, setting)}};
                            if (!provably_at_most(rows, t.tile_m))
                              tactic.conditions = {less(rows, t.tile_m + 1)};
                            return tactic;
                          }});
  }
  return candidates;
}

}  // namespace kilnrt::cuda
