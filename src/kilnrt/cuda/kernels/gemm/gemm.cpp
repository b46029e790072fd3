// Describes a matmul or a convolution to gemm.cuh.
#include <algorithm>

#include "kilnrt/cuda/codegen/epilogue.h"
#include "kilnrt/cuda/codegen/scalar.h"
#include "kilnrt/cuda/codegen/wgmma.h"
#include "kilnrt/cuda/kernels/gemm/problem.h"
#include "kilnrt/cuda/kernels/gemm/tiling.h"
#include "kilnrt/cuda/kernels/generators.h"

namespace kilnrt::cuda {
namespace {

// The places at the end of each line that are no rows of the result.
int64_t halo_of(const Gemm& p, int64_t slide) { return (slide - 1) * p.geometry.x.dilation.value(); }

Expr places_of(const Gemm& p, int64_t slide) {
  const Geometry& g = p.geometry;
  return p.rows + g.images * g.out_z * g.out_y * halo_of(p, slide);
}

// What TMA, and the kernel's 32-bit places, ask of a convolution whose stages serve all the taps along x.
Expr may_slide(const Gemm& p) {
  const Geometry& g = p.geometry;
  if (g.x.stride != 1 || g.x.size == 1 || g.x.size.value() > 7) return 0;
  const Expr corner = upper_corner(g.x, g.in_x, g.out_x + halo_of(p, g.x.size.value()));
  return min(less(corner, p.window_axes == 3 ? 16 : 128),
             less(places_of(p, g.x.size.value()), INT32_MAX / 2));
}

std::vector<TensorMap> tensor_maps(const Gemm& p, const GemmTiling& t) {
  const Geometry& g = p.geometry;
  const Expr pixel = p.channels * p.groups * p.terms;
  TensorMap a{p.a.buffer, p.a.dtype, p.a.offset, {pixel, p.rows}, {1, p.a_pitch}, {t.tile_k, t.loaded_rows}};
  if (p.window_axes > 0) {
    a.sizes = {pixel};
    const std::tuple<op::Window, Expr, Expr> axes[] = {
        {g.x, g.in_x, g.out_x + halo_of(p, t.slide)}, {g.y, g.in_y, g.out_y}, {g.z, g.in_z, g.out_z}};
    for (const auto& [window, in, out] : std::span(axes, p.window_axes)) {
      a.sizes.push_back(in);
      a.lower.push_back(-window.before);
      a.upper.push_back(upper_corner(window, in, out));
      a.steps.push_back(window.stride.value());
    }
    a.strides = {1};
    for (const Expr& size : a.sizes) a.strides.push_back(a.strides.back() * size);
    a.sizes.push_back(g.images);
  }
  return {a,
          {p.b.buffer,
           p.b.dtype,
           p.b.offset,
           {p.channels, p.taps() * p.terms, p.columns},
           {1, p.channels, p.b_pitch},
           {t.tile_k, 1, t.tile_n / t.pair}}};
}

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

Launch write(const kernel::Step& step, const Gemm& p, const GemmTiling& t, const Setting& setting) {
  Source source(setting);
  const DType result = result_of(step)->dtype;
  source.line("using Element = ", stored_type(p.a.dtype), ";\nusing Result = ", stored_type(result),
              ";\nusing Sum = ", held_type(result), ";");
  // What follows a narrow product is mostly narrower than its sums.
  int width = size_of(p.a.dtype) == 1 ? 8 : 16 / size_of(result);
  while (p.columns.value() % width != 0) width /= 2;
  const bool constant = p.b.buffer != setting.workspace() && setting.is_constant(p.b.buffer) &&
                        (!p.bias || setting.is_constant(p.bias->buffer));
  const Expr places = places_of(p, t.slide);
  // One instruction must fit in the registers that a thread starts with.
  const int product_n = t.threads == 512 && t.tile_n > 192 ? t.tile_n / 2 : t.tile_n;
  const std::pair<const char*, Expr> values[] = {
      {"PLACES", places},
      {"COLUMNS", p.columns},
      {"CHANNELS", p.channels},
      {"GROUPS", p.groups},
      {"TERMS", p.terms},
      {"PROMOTES", p.promotes()},
      {"WINDOW_AXES", p.window_axes},
      {"HAS_BIAS", p.bias.has_value()},
      {"TILE_M", t.tile_m},
      {"TILE_N", t.tile_n},
      {"TILE_K", t.tile_k},
      {"STAGES", t.stages},
      {"WARPGROUPS", t.warpgroups},
      {"SPLIT", t.split},
      {"PAIR", t.pair},
      {"SLIDE", t.slide},
      {"PING_PONG", t.schedule == Schedule::ping_pong},
      {"FINISHERS", t.schedule == Schedule::finishers ? t.threads - 288 : 0},
      {"PRODUCT_N", product_n},
      {"RESIDENTS", t.residents},
      {"CHUNK", t.chunk},
      {"WIDTH", width},
      {"EXCHANGE_BYTES", t.exchange_bytes},
      {"BLOCK_THREADS", t.threads},
      {"CONSTANT_WEIGHTS", constant},
      {"ROWS_FIRST", less(p.rows, p.columns)},
      {"BAND_M", band_of(p, int64_t{t.tile_m} * t.pair)},
      {"BAND_N", band_of(p, t.tile_n)}};
  for (const auto& [macro, value] : values) source.define(macro, value);
  define_windows(source, p.geometry);
  define_wgmma(source, "multiply", p.a.dtype, product_n);
  define_bias(source, p);
  write_epilogue(source, step, width);
  for (const char* part : {"gemm_tiles", "gemm_feed", "gemm_multiply", "gemm_finish", "gemm"})
    source.line(device_file(part));
  Launch launch = source.finish("kilnrt_gemm", t.blocks(places, p.columns.value(), setting.gpu), t.threads,
                                tensor_maps(p, t), device_file("hopper"));
  launch.shared_bytes = t.shared_bytes;
  return launch;
}

// Roughly, in instructions for each result.
int epilogue_cost(const kernel::Step& step) {
  const kernel::Kernel epilogue = step.epilogue.value_or(kernel::Kernel{});
  int cost = 0;
  for (const kernel::Node& node : epilogue.nodes) {
    if (node.kind != kernel::Node::Kind::map) {
      cost += node.kind == kernel::Node::Kind::literal ? 0 : 1;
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

}  // namespace

Candidates gemm_candidates(const kernel::Step& step, const Setting& setting) {
  const auto p = setting.gpu.architecture == 90 ? as_gemm(step, setting) : std::nullopt;
  if (!p) return {};
  const int64_t slide = setting.may_assume(may_slide(*p)) ? p->geometry.x.size.value() : 1;
  const GemmSize size{.rows = setting(p->rows),
                      .columns = p->columns.value(),
                      .channels = p->channels.value(),
                      .taps = p->taps().value(),
                      .groups = p->groups,
                      .element_bytes = size_of(p->a.dtype),
                      .result_bytes = size_of(result_of(step)->dtype),
                      .terms = p->terms,
                      .promotes = p->promotes(),
                      .epilogue_cost = epilogue_cost(step),
                      .rows_vary = !p->rows.is_constant(),
                      .has_windows = p->window_axes > 0,
                      .slide = static_cast<int>(slide),
                      .halo = static_cast<int>(halo_of(*p, slide)),
                      .places = setting(places_of(*p, slide))};
  const int64_t work = size.rows * size.columns * (size.channels * size.taps + 256);
  // Each candidate costs a compilation, and only in a large GEMM do they differ by much.
  const bool is_large = work >= int64_t{1} << 30;
  // Splitting a weight into terms costs as much as some hundred rows.
  if (p->terms > 1 && !setting.wants_all &&
      (size.rows * size.columns * size.channels < 1 << 30 || std::min(size.rows, size.columns) < 192))
    return {};
  Candidates candidates;
  for (const GemmTiling& t :
       gemm_tilings(size, setting.gpu, setting.breadth(is_large && p->terms == 1 ? 4 : 2, 24))) {
    const auto cycles = [t, size, rows = p->rows, places = places_of(*p, t.slide),
                         gpu = setting.gpu](const SymbolValues& sizes) {
      GemmSize actual = size;
      actual.rows = evaluate(rows, sizes);
      actual.places = t.slide > 1 ? evaluate(places, sizes) : actual.rows;
      return t.estimate(actual, gpu);
    };
    candidates.push_back({t.name(size), [&step, &setting, p, t, cycles] {
                            Tactic tactic{{}, p->workspace_bytes, p->conditions, cycles};
                            if (t.slide > 1) tactic.conditions.push_back(may_slide(*p));
                            for (const kernel::Kernel& kernel : p->preparation)
                              tactic.actions.emplace_back(loop_launch(kernel, setting));
                            if (p->narrow) tactic.actions.emplace_back(widening_launch(*p->narrow, setting));
                            tactic.actions.emplace_back(write(step, *p, t, setting));
                            return tactic;
                          }});
  }
  return candidates;
}

}  // namespace kilnrt::cuda
