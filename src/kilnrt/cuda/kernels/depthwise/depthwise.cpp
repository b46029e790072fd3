#include <algorithm>
#include <cmath>

#include "kilnrt/cuda/codegen/epilogue.h"
#include "kilnrt/cuda/kernels/generators.h"

namespace kilnrt::cuda {
namespace {

constexpr int threads = 128;

struct Tiling {
  int width, y, x;
  double cost = 0;
};

Expr thread_count(const kernel::Convolution& conv, const Tiling& t) {
  const Geometry g = geometry_of(conv);
  return g.images * ceildiv(g.out_y, t.y) * ceildiv(g.out_x, t.x) * floordiv(conv.x.sizes[1], t.width);
}

// In cycles: the longer of issuing every thread's instructions and of one thread's own latency.
std::optional<double> estimate(const kernel::Step& step, const Tiling& t, const Setting& setting) {
  const auto& conv = std::get<kernel::Convolution>(step.work);
  const Geometry g = geometry_of(conv);
  const auto span = [](const op::Window& w, int tile) {
    return ((tile - 1) * w.stride + (w.size - 1) * w.dilation + 1).value();
  };
  const int64_t taps = (g.y.size * g.x.size).value();
  const int64_t words = std::max(1, t.width * size_of(conv.x.dtype) / 4);
  const int64_t results = int64_t{t.y} * t.x * t.width;
  if (words > 4 || (taps + span(g.x, t.x)) * words + results > 168 || results * taps > 1500)
    return std::nullopt;
  const int64_t loads = span(g.y, t.y) * span(g.x, t.x) + taps;
  const auto nodes = static_cast<int64_t>(step.epilogue ? step.epilogue->nodes.size() : 1);
  const auto work = static_cast<double>(60 + results * (taps + nodes) + loads * (t.width + 2 + 3 * words));
  const double warps =
      std::ceil(static_cast<double>(setting(thread_count(conv, t))) / 32 / 4 / setting.gpu.sms);
  return work * (warps + 1.5);
}

Launch write(const kernel::Step& step, const Tiling& t, const Setting& setting) {
  const auto& conv = std::get<kernel::Convolution>(step.work);
  const Geometry g = geometry_of(conv);
  Source source(setting);
  source.line("using Element = ", stored_type(conv.x.dtype), ";");
  define_windows(source, g);
  const bool constant =
      setting.is_constant(conv.weight.buffer) && (!conv.bias || setting.is_constant(conv.bias->buffer));
  const std::pair<const char*, Expr> values[] = {
      {"IMAGES", g.images},          {"IN_Y", g.in_y},   {"IN_X", g.in_x}, {"CHANNELS", conv.x.sizes[1]},
      {"THREADS", threads},          {"WIDTH", t.width}, {"TILE_Y", t.y},  {"TILE_X", t.x},
      {"CONSTANT_WEIGHTS", constant}};
  for (const auto& [macro, value] : values) source.define(macro, value);
  source.define("INPUT", source.address(conv.x));
  source.define("WEIGHTS", source.address(conv.weight));
  source.define("BIAS(c)", conv.bias ? str("widen(", source.address(*conv.bias), "[c])") : "0");
  source.reaches(2 * count_of(conv.x.sizes));
  write_epilogue(source, step, t.width);
  source.line(device_file("depthwise"));
  return source.finish("kilnrt_depthwise", ceildiv(thread_count(conv, t), threads), threads);
}

}  // namespace

bool is_small_depthwise(const Layer& layer) {
  const auto* conv = std::get_if<op::Convolution>(&layer.op);
  if (!conv || conv->transposed || conv->windows.size() > 2 ||
      arithmetic_type(layer.type.dtype) != DType::f32)
    return false;
  Expr taps = 1;
  for (const op::Window& w : conv->windows) {
    if (!is_static({w.size, w.before}) || ((w.size - 1) * w.dilation).value() > 80) return false;
    taps = taps * w.size;
  }
  return conv->groups > 1 && layer.inputs[0].size(1) == conv->groups && layer.type.shape[1] == conv->groups &&
         taps.value() <= 81;
}

Candidates depthwise_candidates(const kernel::Step& step, const Setting& setting) {
  const auto& conv = std::get<kernel::Convolution>(step.work);
  std::vector<Tiling> tilings;
  for (const int width : {8, 4, 2, 1}) {
    const auto fits = [&](const Expr& e) { return provably_multiple(e, width); };
    if (!fits(conv.x.sizes[1]) || !fits(conv.x.offset) || !fits(conv.weight.offset)) continue;
    for (const int y : {1, 2, 4}) {
      for (const int x : {1, 2, 4, 7, 8}) {
        if (const auto cost = estimate(step, {width, y, x}, setting)) tilings.push_back({width, y, x, *cost});
      }
    }
  }
  std::ranges::stable_sort(tilings, {}, &Tiling::cost);
  tilings.resize(std::min<size_t>(tilings.size(),
                                  setting.breadth(setting(count_of(conv.out.sizes)) < 1 << 19 ? 1 : 3, 16)));
  Candidates candidates;
  for (const Tiling& t : tilings) {
    candidates.push_back({str("depthwise ", t.y, "x", t.x, "x", t.width),
                          [&, t] { return Tactic{{write(step, t, setting)}}; }});
  }
  return candidates;
}

}  // namespace kilnrt::cuda
