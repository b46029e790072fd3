// Chooses tiles for mma.cuh, and describes a matmul or a convolution to it.
#include <algorithm>

#include "kilnrt/cuda/kernels/gemm/writing.h"
#include "kilnrt/cuda/kernels/generators.h"

namespace kilnrt::cuda {
namespace {

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The fields are the constants of mma.cuh.
struct Tiling {
  int tile_m, tile_n, warps_m, warps_n, slices, row_runs;
  int stages = 0;
  int residents = 0;  // blocks that fit on one SM
  int shared_bytes = 0;

  int warps() const { return warps_m * warps_n * slices; }
  int stage_bytes() const { return (tile_m + tile_n) * row_runs * 16; }
};

// Small tiles, which spread few results over all the SMs, get their warps by slicing the depth.
constexpr Tiling tilings[] = {
    {16, 16, 1, 1, 4, 32}, {16, 32, 1, 1, 4, 32},  {32, 32, 1, 1, 4, 16},  {32, 64, 1, 2, 4, 16},
    {64, 32, 2, 1, 4, 16}, {64, 64, 2, 2, 2, 16},  {64, 16, 4, 1, 1, 8},   {64, 32, 2, 2, 1, 8},
    {32, 64, 2, 2, 1, 8},  {64, 64, 2, 2, 1, 8},   {128, 16, 4, 1, 1, 4},  {128, 32, 4, 1, 1, 4},
    {128, 64, 2, 2, 1, 4}, {128, 64, 4, 2, 1, 8},  {64, 128, 2, 4, 1, 8},  {128, 96, 4, 2, 1, 8},
    {256, 64, 4, 1, 1, 4}, {128, 128, 2, 2, 1, 4}, {128, 128, 2, 4, 1, 8}, {128, 256, 2, 4, 1, 4}};

int64_t runs_of(const Gemm& p) { return (p.channels * p.taps()).value() * size_of(p.a.dtype) / 16; }

// Fills in what follows from the choices, whatever the rows. False if it cannot run, or cannot be the best.
bool complete(Tiling& t, const Gemm& p, DType result, const Gpu& gpu) {
  const int64_t columns = p.columns.value() / p.groups, runs = runs_of(p);
  // A tile has one group's channels.
  if (t.tile_n >= columns + 32 || (p.groups > 1 && columns % t.tile_n != 0)) return false;
  if (t.slices > 1 && runs < t.row_runs) return false;
  if (runs <= 4) t.row_runs = 4;
  const int sums = t.tile_m * t.tile_n / (32 * t.warps_m * t.warps_n) * (p.promotes() ? 2 : 1);
  if (sums > 128) return false;
  const int pooled_bytes = t.slices * t.tile_m * (t.tile_n + 8) * (t.slices > 1 ? 4 : size_of(result));
  const auto steps = static_cast<int>(divide_up(runs, t.row_runs));
  const int most_residents = std::min(t.slices > 1 ? 2 : 4, 2048 / (t.warps() * (std::max(sums, 64) + 64)));
  for (t.residents = most_residents; t.residents > 0; --t.residents) {
    constexpr int reserved = 1024;  // by the system, for each block
    const int room = (gpu.shared_bytes + reserved) / t.residents - reserved;
    const int useful = std::min(steps + 1, t.slices > 1 ? 8 : 5);
    t.stages = std::min(room / t.stage_bytes(), useful);
    t.shared_bytes = std::max(std::min(t.stages, steps) * t.stage_bytes(), pooled_bytes);
    if (t.stages >= std::min(useful, 3) && t.shared_bytes <= room) return true;
  }
  return false;
}

// In cycles of an A100, roughly.
double estimate(const Tiling& t, int64_t rows, int64_t columns, int64_t runs, int epilogue, const Gpu& gpu) {
  const double area = t.tile_m * t.tile_n;
  const double multiplying = area * t.row_runs / 128;
  const double reading = t.row_runs * (t.tile_m * t.warps_n + t.tile_n * t.warps_m) / 8.0;
  const double busy = std::max({multiplying, reading + t.stage_bytes() / 128.0, t.stage_bytes() / 36.0});
  const auto rounds =
      static_cast<double>(divide_up(divide_up(rows, t.tile_m) * divide_up(columns, t.tile_n), gpu.sms));
  const double overlapping = std::min<double>(rounds, t.residents);
  const double step = std::max(busy + 100 / overlapping, 600.0 / (t.stages - 1) / overlapping);
  const double finishing = 1200 / overlapping + area * (epilogue + 2 + 2 * t.slices) / 80;
  return rounds * (static_cast<double>(divide_up(runs, t.row_runs)) * step + finishing);
}

Launch write(const kernel::Step& step, const Gemm& p, const Tiling& t, const Setting& setting) {
  Source source(setting);
  const Geometry& g = p.geometry;
  const std::pair<const char*, Expr> values[] = {{"WARPS_M", t.warps_m},
                                                 {"WARPS_N", t.warps_n},
                                                 {"SLICES", t.slices},
                                                 {"ROW_RUNS", t.row_runs},
                                                 {"STAGES", t.stages},
                                                 {"RESIDENTS", t.residents},
                                                 {"INPUT_PITCH", p.a_pitch},
                                                 {"WEIGHT_PITCH", p.b_pitch},
                                                 {"IN_Z", g.in_z},
                                                 {"IN_Y", g.in_y},
                                                 {"IN_X", g.in_x}};
  for (const auto& [macro, value] : values) source.define(macro, value);
  source.define("INPUT", source.address(p.a));
  source.define("WEIGHTS", source.address(p.b));
  write_tiles(source, step, p, {.tile_m = t.tile_m, .tile_n = t.tile_n});
  source.line("using Pooled = ", t.slices > 1 ? "Sum" : "Result", ";\n", device_file("mma"));
  const Expr blocks = ceildiv(p.rows, t.tile_m) * divide_up(p.columns.value(), t.tile_n);
  Launch launch = source.finish("kilnrt_mma", blocks, 32 * t.warps());
  launch.shared_bytes = t.shared_bytes;
  return launch;
}

bool has_instruction(DType dtype, const Gpu& gpu) {
  return is_half(dtype) || dtype == DType::f32 || dtype == DType::i8 ||
         (dtype == DType::f8e4m3 && gpu.architecture >= 89);
}

}  // namespace

Candidates mma_candidates(const kernel::Step& step, const Setting& setting) {
  const auto p = as_gemm(step, setting);
  // Most of these GPUs multiply halves at only twice the rate of float32, so terms would lose.
  if (!p || p->terms > 1 || !has_instruction(p->a.dtype, setting.gpu)) return {};
  const auto cycles_of = [rows = p->rows, columns = p->columns.value(), runs = runs_of(*p),
                          epilogue = epilogue_cost(step),
                          gpu = setting.gpu](const Tiling& t, const SymbolValues& sizes) {
    return estimate(t, evaluate(rows, sizes), columns, runs, epilogue, gpu);
  };
  std::vector<Tiling> open;
  for (Tiling t : tilings) {
    if (complete(t, *p, result_of(step)->dtype, setting.gpu)) open.push_back(t);
  }
  std::ranges::stable_sort(open, {}, [&](const Tiling& t) { return cycles_of(t, setting.sizes); });
  open.resize(std::min(open.size(), setting.breadth(is_large(*p, setting) ? 4 : 3, 12)));
  Candidates candidates;
  for (const Tiling& t : open) {
    const std::string name =
        str("mma.sync ", t.tile_m, "x", t.tile_n, " by ", t.warps_m, "x", t.warps_n, "x", t.slices);
    candidates.push_back({name, [&step, &setting, p, t, cycles_of] {
                            Tactic tactic = tactic_around(write(step, *p, t, setting), *p, setting);
                            tactic.estimate = std::bind_front(cycles_of, t);
                            return tactic;
                          }});
  }
  return candidates;
}

}  // namespace kilnrt::cuda
