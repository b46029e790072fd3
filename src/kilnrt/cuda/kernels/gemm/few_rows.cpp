// Describes a matmul to few_rows.cuh, and its narrow weights to widen_weights.cuh.
#include <algorithm>
#include <bit>

#include "kilnrt/cuda/codegen/epilogue.h"
#include "kilnrt/cuda/kernels/generators.h"

namespace kilnrt::cuda {
namespace {

using kernel::Matmul;

// With more rows, a tile reads more of them than it does of weights.
constexpr int64_t most_rows = 32;
// A larger group reads its matrix again for each tile of rows, which up to here costs less than a copy of it.
constexpr int64_t most_rows_a_group = 128;
constexpr int64_t most_bands = 1024;  // each takes 4 bytes of shared memory

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

int weight_bits(const Matmul& m) { return m.packed ? 4 : 8 * size_of(m.b.dtype); }
int64_t depth_of(const Matmul& m) { return m.a.sizes[1].value(); }
int64_t columns_of(const Matmul& m) { return m.b.sizes.back().value(); }
int64_t runs_of(const Matmul& m) { return depth_of(m) * weight_bits(m) / 128; }
int64_t groups_of(const Matmul& m) { return m.scale ? m.scale->sizes[0].value() : 1; }
int64_t matrices_of(const Matmul& m) { return m.group_ends ? m.b.sizes[0].value() : 1; }

// `axis` counts from the end.
Expr pitch_of(const kernel::View& view, int axis) {
  return std::ssize(view.sizes) < -axis || view.sizes.end()[axis] == 1 ? 0 : view.strides.end()[axis];
}

// A band is up to a tile of rows of one group. The rows after the last end are a group too.
int64_t bands_for(int64_t rows, int64_t matrices, int tile_m) {
  return std::min(rows, matrices + 1 + rows / tile_m);
}

// How many groups of weights one cache line can touch.
int64_t line_groups(const Matmul& m) {
  const int64_t runs = runs_of(m) / groups_of(m);
  return groups_of(m) == 1 || runs % 8 == 0 ? 1 : 8 % runs == 0 ? 8 / runs : 7 / runs + 2;
}

// Whether each column is whole runs, each of which has one scale.
bool has_whole_runs(const Matmul& m) {
  return is_static({m.a.sizes[1], m.b.sizes.back()}) && depth_of(m) < 1 << 26 && columns_of(m) < 1 << 30 &&
         depth_of(m) * weight_bits(m) % (128 * groups_of(m)) == 0;
}

bool suits(const Matmul& m) {
  if (m.a.sizes.size() != 2 || m.a.strides[1] != 1 || m.b.strides.end()[-2] != 1 || !has_whole_runs(m))
    return false;
  if (!is_half(m.a.dtype) && m.a.dtype != DType::i8 && m.a.dtype != DType::f8e4m3) return false;
  const auto is_aligned = [](const kernel::View& view, int axis) {
    const int elements = 16 / size_of(view.dtype);
    return provably_multiple(view.offset, elements) && provably_multiple(pitch_of(view, axis), elements);
  };
  return (m.has_narrow_weights() || m.a.dtype == m.b.dtype) && is_aligned(m.a, -2) && is_aligned(m.b, -1) &&
         is_aligned(m.b, -3);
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
      {"COLUMN_PITCH", floordiv(pitch_of(m.b, -1) * size_of(m.b.dtype), 16)},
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
  int64_t steps(const Matmul& m) const { return divide_up(runs_of(m), int64_t{8} * warps); }
  int64_t bands(const Matmul& m, int64_t rows) const {
    return m.group_ends ? std::max<int64_t>(bands_for(rows, matrices_of(m), tile_m), 1) : 1;
  }
  int64_t tiles(const Matmul& m, int64_t rows) const {
    return bands(m, rows) * divide_up(columns_of(m), tile_n);
  }

  int stage_bytes(const Matmul& m) const {
    int64_t column_bytes = 128;
    for (const auto& view : {m.scale, m.zero, m.offset})
      column_bytes += view ? line_groups(m) * size_of(view->dtype) : 0;
    return warps * tile_n * static_cast<int>(column_bytes);
  }
  int other_bytes(const Matmul& m) const {
    return warps * tile_m * (tile_n + 4) * 4 + 4 * static_cast<int>(bands(m, m.a.sizes[0].range().max));
  }
  // It keeps to half an SM, so that attention can run beside it while its ring fills.
  int most_stages(const Matmul& m, const Gpu& gpu) const {
    return ((gpu.shared_bytes / 2 - 1024) / residents() - 1024 - other_bytes(m)) / stage_bytes(m);
  }
};

Launch write(const kernel::Step& step, const Tiling& t, const Setting& setting) {
  const Matmul& m = std::get<Matmul>(step.work);
  const int64_t most_rows_given = m.a.sizes[0].range().max, tiles = t.tiles(m, most_rows_given);
  const int64_t blocks = std::min(tiles, int64_t{setting.gpu.sms} * t.residents());
  const int64_t stages =
      std::min<int64_t>(t.most_stages(m, setting.gpu), divide_up(tiles, blocks) * t.steps(m));
  const int width = columns_of(m) % 2 == 0 ? 2 : 1;
  const auto is_constant = [&](const auto& view) { return !view || setting.is_constant(view->buffer); };

  Source source(setting);
  source.line("using Result = ", stored_type(m.out.dtype), ";\nusing Sum = ", held_type(m.out.dtype), ";");
  define_weights(source, m);
  const std::pair<const char*, Expr> values[] = {
      {"ROWS", m.a.sizes[0]},
      {"INPUT_PITCH", pitch_of(m.a, -2)},
      {"TILE_M", t.tile_m},
      {"TILE_N", t.tile_n},
      {"WARPS", t.warps},
      {"STEPS", t.steps(m)},
      {"LINE_GROUPS", line_groups(m)},
      {"IS_GROUPED", m.group_ends.has_value()},
      {"MATRICES", matrices_of(m)},
      {"MATRIX_PITCH", floordiv(pitch_of(m.b, -3) * size_of(m.b.dtype), 16)},
      {"MOST_BANDS", t.bands(m, most_rows_given)},
      {"BLOCKS", blocks},
      {"SCALES_SUMS", m.packed && m.scale && t.tile_m == 8 && runs_of(m) / groups_of(m) % 4 == 0},
      {"STAGES", stages},
      {"WIDTH", width},
      {"RESIDENTS", t.residents()},
      {"READS_AHEAD",
       (!m.group_ends || m.repeats_groups) &&
           std::ranges::all_of(std::array{std::optional(m.b), m.scale, m.zero, m.offset}, is_constant)}};
  for (const auto& [macro, value] : values) source.define(macro, value);
  source.define("INPUT", source.address(m.a));
  if (m.group_ends) source.define("ENDS", source.address(*m.group_ends));
  source.define("BIAS(c)", m.bias ? str("widen(", source.address(*m.bias), "[c])") : "0");
  write_epilogue(source, step, width);
  source.line(device_file("few_rows_tiles"), device_file("few_rows"));
  Launch launch = source.finish("kilnrt_few_rows", blocks, 32 * t.warps);
  launch.shared_bytes = static_cast<int>(stages) * t.stage_bytes(m);
  // Blocks go wherever there is room, and an SM that got twice its share would finish long after the others.
  // So the blocks of a large product claim more than would fit twice.
  if (matrices_of(m) * depth_of(m) * columns_of(m) >= 1 << 21)
    launch.shared_bytes = std::max(launch.shared_bytes,
                                   setting.gpu.shared_bytes / (t.residents() + 1) + 1024 - t.other_bytes(m));
  return launch;
}

}  // namespace

bool suits_narrow_weights(const Matmul& m) { return is_half(m.a.dtype) && has_whole_runs(m); }

bool suits_grouped_kernel(const Layer& layer) {
  const Value x = layer.inputs[0], matrices = layer.inputs[1];
  if (!is_half(x.dtype()) || !is_static(matrices.shape()) || matrices.size(1).value() % 8 != 0) return false;
  const int64_t count = matrices.size(0).value(), rows = x.size(0).range().max;
  return rows <= most_rows_a_group * count && count < most_bands &&
         bands_for(rows, count, most_rows) <= most_bands &&
         count_of(matrices.shape()).value() / count < 1 << 26;
}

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
  int64_t count = setting.is_general ? rows.range().max : setting(rows);
  // Most groups have under twice their share of the rows.
  if (m->group_ends) count = std::min(divide_up(2 * count, matrices_of(*m)), most_rows);
  if (count > most_rows) return {};
  // Where the sizes vary a step may try only so many kernels, and small weights gain little from these.
  const bool is_small = !m->group_ends && runs_of(*m) * columns_of(*m) * 16 < 8 << 20;
  if (is_small && !rows.is_constant() && !m->has_narrow_weights() && !setting.wants_all &&
      rows.range().max > 2 * most_rows)
    return {};

  int tile_m = std::max(8, static_cast<int>(std::bit_ceil<uint64_t>(count)));
  while (Tiling{tile_m}.bands(*m, rows.range().max) > most_bands) tile_m *= 2;
  std::vector<Tiling> tilings;
  for (const auto& [tile_n, warps] : {std::pair(16, 8), {32, 8}, {16, 16}, {16, 4}, {32, 4}}) {
    const Tiling t{tile_m, tile_n, warps};
    // Sixteen warps have too few registers for more than eight rows.
    if (t.most_stages(*m, setting.gpu) >= (warps == 4 ? 1 : 2) && (warps < 16 || tile_m == 8))
      tilings.push_back(t);
  }
  // By the runs that the fullest SM goes through. Wide tiles read the rows less often.
  std::ranges::stable_sort(tilings, {}, [&](const Tiling& t) {
    const int64_t rounds = divide_up(t.tiles(*m, setting(rows)), int64_t{setting.gpu.sms} * t.residents());
    return rounds * t.residents() * t.steps(*m) * t.warps * (t.tile_n + tile_m - 8);
  });
  // The tuner has no groups to time a grouped product with.
  const size_t offered = m->group_ends ? setting.breadth(1, 1) : setting.breadth(is_small ? 1 : 3, 5);
  tilings.resize(std::min(tilings.size(), offered));
  Candidates candidates;
  for (const Tiling& t : tilings) {
    candidates.push_back({str("few rows ", t.tile_m, "x", t.tile_n, " ", t.warps, " warps"), [&, m, t] {
                            Tactic tactic{{write(step, t, setting)}};
                            if (!m->group_ends && !provably_at_most(rows, t.tile_m))
                              tactic.conditions = {less(rows, t.tile_m + 1)};
                            return tactic;
                          }});
  }
  return candidates;
}

}  // namespace kilnrt::cuda
