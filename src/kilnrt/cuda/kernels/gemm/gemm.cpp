// Describes a matmul or a convolution to gemm.cuh.
#include <algorithm>

#include "kilnrt/cuda/codegen/wgmma.h"
#include "kilnrt/cuda/kernels/gemm/scaling.h"
#include "kilnrt/cuda/kernels/gemm/tiling.h"
#include "kilnrt/cuda/kernels/gemm/writing.h"
#include "kilnrt/cuda/kernels/generators.h"

namespace kilnrt::cuda {
namespace {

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
  if (t.direct > 0) {
    // After the depth: the two columns of a pair, the lanes of a quad, the pairs of a run, and the spans.
    const int span = 4 * t.direct;
    return {a,
            {p.b.buffer,
             p.b.dtype,
             p.b.offset,
             {p.channels * p.taps(), 2, 4, t.direct / 2, floordiv(p.columns, span)},
             {1, p.b_pitch, p.b_pitch * t.direct, p.b_pitch * 2, p.b_pitch * span},
             {t.tile_k, 2, 4, t.direct / 2, t.tile_n / t.pair / span}}};
  }
  return {a,
          {p.b.buffer,
           p.b.dtype,
           p.b.offset,
           {p.channels, p.taps() * p.terms, p.columns},
           {1, p.channels, p.b_pitch},
           {t.tile_k, 1, t.tile_n / t.pair}}};
}

// A thread's run is 16 bytes of the widest result, and a quad's runs must divide the columns.
int direct_width(const kernel::Step& step, const Gemm& p) {
  const kernel::Kernel epilogue = epilogue_of(step, kernel::none);
  // A quad reads half a cache line of a residual, which costs a wide type more than its staging does.
  const bool has_residual = std::ranges::any_of(epilogue.nodes, [&](const kernel::Node& node) {
    return node.kind == kernel::Node::Kind::load && !node.is_given() &&
           depends_on(node.index, epilogue.axes[0]);
  });
  if (size_of(p.a.dtype) > 2 || p.terms > 1 || (size_of(p.a.dtype) == 2 && has_residual)) return 0;
  const bool are_bytes = std::ranges::all_of(epilogue.stores, [&](const kernel::Store& store) {
    return size_of(epilogue.nodes[store.value].dtype) == 1;
  });
  return are_bytes && provably_multiple(p.columns, 64) ? 16 : provably_multiple(p.columns, 32) ? 8 : 0;
}

Launch write(const kernel::Step& step, const Gemm& p, const GemmTiling& t,
             const std::optional<Scaling>& scaling, const Setting& setting) {
  Source source(setting);
  const bool constant = p.b.buffer != setting.workspace() && setting.is_constant(p.b.buffer) &&
                        (!p.bias || setting.is_constant(p.bias->buffer));
  const Expr places = places_of(p, t.slide);
  // One instruction must fit in the registers that a thread starts with.
  const int product_n = t.threads == 512 && t.tile_n > 192 ? t.tile_n / 2 : t.tile_n;
  const std::pair<const char*, Expr> values[] = {
      {"TERMS", p.terms},
      {"TILE_K", t.tile_k},
      {"STAGES", t.stages},
      {"WARPGROUPS", t.warpgroups},
      {"SPLIT", t.split},
      {"PING_PONG", t.schedule == Schedule::ping_pong},
      {"FINISHERS", t.schedule == Schedule::finishers ? t.threads - 288 : 0},
      {"DIRECT", t.direct > 0},
      {"KEEPS_WEIGHTS", t.keeps_weights},
      {"PRODUCT_N", product_n},
      {"RESIDENTS", t.residents},
      {"CHUNK", t.chunk},
      {"EXCHANGE_BYTES", t.exchange_bytes},
      {"BLOCK_THREADS", t.threads},
      {"CONSTANT_WEIGHTS", constant}};
  for (const auto& [macro, value] : values) source.define(macro, value);
  define_wgmma(source, "multiply", p.a.dtype, product_n);
  write_tiles(source, scaling ? scaling->rest : step, p,
              {t.tile_m, t.tile_n, t.pair, t.slide, t.direct, t.keeps_weights});
  source.define("SCALES_SUMS", scaling.has_value());
  if (scaling) define_scaling(source, scaling->code);
  for (const char* part :
       {"gemm_stages", "gemm_feed", "gemm_multiply", "gemm_scale", "gemm_finish", "gemm_direct", "gemm"})
    source.line(device_file(part));
  Launch launch = source.finish("kilnrt_gemm", t.blocks(places, p.columns.value(), setting.gpu), t.threads,
                                tensor_maps(p, t), device_file("hopper"));
  launch.shared_bytes = t.shared_bytes;
  return launch;
}

}  // namespace

Candidates wgmma_candidates(const kernel::Step& step, const Setting& setting) {
  const auto p = as_gemm(step, setting);
  if (!p) return {};
  const int64_t slide = setting.may_assume(may_slide(*p)) ? p->geometry.x.size.value() : 1;
  const std::optional<Scaling> scaling = scaling_of(step);
  const GemmSize size{.rows = setting(p->rows),
                      .columns = p->columns.value(),
                      .channels = p->channels.value(),
                      .taps = p->taps().value(),
                      .groups = p->groups,
                      .element_bytes = size_of(p->a.dtype),
                      .result_bytes = scaling ? 2 : size_of(result_of(step)->dtype),
                      .terms = p->terms,
                      .sums_floats = is_float(p->a.dtype),
                      .promotes = p->promotes(),
                      .epilogue_cost = epilogue_cost(scaling ? scaling->rest : step),
                      .rows_vary = !p->rows.is_constant(),
                      .has_windows = p->window_axes > 0,
                      .slide = static_cast<int>(slide),
                      .halo = static_cast<int>(halo_of(*p, slide)),
                      .places = setting(places_of(*p, slide)),
                      .direct_width = direct_width(step, *p)};
  // Splitting a weight into terms costs as much as some hundred rows.
  if (p->terms > 1 && !setting.wants_all &&
      (size.rows * size.columns * size.channels < 1 << 30 || std::min(size.rows, size.columns) < 192))
    return {};
  Candidates candidates;
  for (const GemmTiling& t :
       gemm_tilings(size, setting.gpu, setting.breadth(is_large(*p, setting) && p->terms == 1 ? 4 : 2, 24))) {
    const auto cycles = [t, size, rows = p->rows, places = places_of(*p, t.slide),
                         gpu = setting.gpu](const SymbolValues& sizes) {
      GemmSize actual = size;
      actual.rows = evaluate(rows, sizes);
      actual.places = t.slide > 1 ? evaluate(places, sizes) : actual.rows;
      return t.estimate(actual, gpu);
    };
    // A cluster has to add up its sums first, and a direct epilogue is all in registers.
    const std::optional<Scaling> own = t.split == 1 && t.direct == 0 ? scaling : std::nullopt;
    candidates.push_back({t.name(size), [&step, &setting, p, t, own, cycles] {
                            Tactic tactic = tactic_around(write(step, *p, t, own, setting), *p, setting);
                            tactic.estimate = cycles;
                            if (t.slide > 1) tactic.conditions.push_back(may_slide(*p));
                            return tactic;
                          }});
  }
  return candidates;
}

}  // namespace kilnrt::cuda
