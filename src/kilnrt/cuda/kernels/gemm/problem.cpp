#include "kilnrt/cuda/kernels/gemm/problem.h"

#include <cfloat>

#include "kilnrt/cuda/kernels/generators.h"
#include "kilnrt/kernel/emitter.h"

namespace kilnrt::cuda {
namespace {

using kernel::NodeId;
using kernel::none;
using kernel::View;

// Writes the float32 matrix [lines, depth] as three bfloat16 terms whose sum is exact, padded with zeros.
kernel::Kernel split_kernel(const View& from, int depth_axis, const View& to) {
  const Expr line = Expr::variable(to.sizes[0]);
  const Expr k = Expr::variable(to.sizes[2]);
  kernel::Emitter code;
  const auto apply = [&](Fn fn, std::vector<NodeId> args) {
    return code.map(fn, std::move(args), DType::f32);
  };
  const auto number = [&](double value) { return code.literal(value, DType::f32); };
  const auto is_less = [&](NodeId a, NodeId b) { return code.map(Fn::lt, {a, b}, DType::boolean); };
  const auto rounded = [&](NodeId x) { return code.cast(code.cast(x, DType::bf16), DType::f32); };
  const NodeId x = code.load(from.buffer, DType::f32,
                             from.offset + line * from.strides[1 - depth_axis] + k * from.strides[depth_axis],
                             code.inside(k, from.sizes[depth_axis]));
  // The first term is infinite or zero only if the number is, so that its products have NaN where eager's do.
  const NodeId size = apply(Fn::abs, {x});
  const NodeId kept = apply(Fn::min, {apply(Fn::max, {size, number(0x1p-133)}), number(0x1.fep127)});
  const NodeId is_ordinary =
      code.both(is_less(number(0), size), code.map(Fn::le, {size, number(FLT_MAX)}, DType::boolean));
  NodeId term = code.select(is_ordinary, code.select(is_less(x, number(0)), apply(Fn::neg, {kept}), kept), x);
  NodeId left = x;
  std::vector<kernel::Store> stores;
  for (int i = 0; i < to.sizes[1].value(); ++i) {
    stores.push_back({to.buffer, to.offset + dot({line, i, k}, to.strides), code.cast(term, DType::bf16)});
    term = left = apply(Fn::sub, {left, rounded(term)});
  }
  return code.finish({line, k}, {}, stores);
}

// Six bfloat16 products do the work of one in float32, as accurately and in under half the time.
std::optional<Gemm> describe_in_terms(const kernel::Matmul& m, const Setting& setting) {
  // A shorter sum gains nothing, and in a longer one the small terms' truncation would begin to show.
  const Expr& depth = m.a.sizes[1];
  if (!depth.is_constant() || depth.value() < 128 || depth.value() > 4096) return std::nullopt;
  constexpr int terms = 3;
  const Expr channels = ceildiv(depth, 32) * 32;
  const Expr pitch = terms * channels;
  const auto planes = [&](const Expr& first, const Expr& lines) {
    return View{
        setting.workspace(), DType::bf16, first * pitch, {lines, terms, channels}, {pitch, channels, 1}};
  };
  const Expr& rows = m.a.sizes[0];
  const Expr& columns = m.b.sizes[1];
  Gemm p{planes(columns, rows), planes(0, columns), m.bias, rows, columns, channels, pitch, pitch};
  p.terms = terms;
  p.preparation = {split_kernel(m.b, 0, p.b), split_kernel(m.a, 1, p.a)};
  p.workspace_bytes = (rows + columns) * pitch * size_of(DType::bf16);
  p.conditions = {less(rows + columns, floordiv(int64_t{1} << 29, pitch))};  // 1 GB
  return p;
}

Gemm describe_widened(const kernel::Matmul& m, const Setting& setting) {
  const Expr& depth = m.a.sizes[1];
  const Expr& columns = m.b.sizes[1];
  const View wide{setting.workspace(), m.a.dtype, 0, {depth, columns}, {1, depth}};
  Gemm p{m.a, wide, m.bias, m.a.sizes[0], columns, depth, depth, depth};
  p.narrow = &m;
  p.workspace_bytes = depth * columns * size_of(wide.dtype);
  return p;
}

std::optional<Gemm> describe(const kernel::Matmul& m, const Setting& setting) {
  if (m.has_narrow_weights()) return describe_widened(m, setting);
  if (m.a.sizes.size() != 2 || m.b.strides[0] != 1 || m.a.strides[1] != 1) return std::nullopt;
  if (m.b.dtype != m.a.dtype || (m.out.dtype != m.a.dtype && size_of(m.a.dtype) > 1)) return std::nullopt;
  if (m.a.dtype == DType::f32 && !setting.options.tf32_matmul) return describe_in_terms(m, setting);
  const Expr& depth = m.a.sizes[1];
  Gemm p{m.a,
         m.b,
         m.bias,
         m.a.sizes[0],
         m.b.sizes[1],
         depth,
         m.a.sizes[0] == 1 ? depth : m.a.strides[0],
         m.b.sizes[1] == 1 ? depth : m.b.strides[1]};
  p.fast_accumulation = m.fast_accumulation;
  return p;
}

// TMA has so many bits for the corners of windows.
int64_t reach_of(size_t axes) { return axes == 3 ? 16 : 128; }

bool suits_tma(const op::Window& w, int64_t reach) {
  return is_static({w.size, w.before}) && w.stride.value() <= 8 && std::abs(w.before.value()) < reach &&
         ((w.size - 1) * w.dilation).value() < reach;
}

std::optional<Gemm> describe(const kernel::Convolution& c, const Setting& setting) {
  if (c.attributes.transposed || c.attributes.windows.size() > 3) return std::nullopt;
  if (c.x.dtype == DType::f32 && !setting.options.tf32_convolution) return std::nullopt;
  const Geometry g = geometry_of(c);
  Gemm p{c.x,
         c.weight,
         c.bias,
         g.images * g.out_z * g.out_y * g.out_x,
         c.out.sizes[1],
         c.weight.sizes[1],
         c.x.sizes[1],
         0,
         g};
  p.b_pitch = p.channels * p.taps();
  p.groups = c.attributes.groups;
  const int axes = c.attributes.windows.size() == 3 ? 3 : 2;
  const int64_t reach = reach_of(axes);
  for (const auto& [w, in, out] :
       {std::tie(g.z, g.in_z, g.out_z), std::tie(g.y, g.in_y, g.out_y), std::tie(g.x, g.in_x, g.out_x)}) {
    if (!suits_tma(w, reach)) return std::nullopt;
    const Expr corner = upper_corner(w, in, out);
    p.conditions.push_back(min(less(-reach, corner), less(corner, reach)));
    if (w != op::Window{} || in != out) p.window_axes = axes;
  }
  return p;
}

}  // namespace

Expr upper_corner(const op::Window& window, const Expr& in, const Expr& out) {
  return (out - 1) * window.stride - window.before + 1 - in;
}

bool suits_narrow_convolution(const Layer& layer) {
  const auto* c = std::get_if<op::Convolution>(&layer.op);
  if (!c || c->groups != 1 || c->windows.size() > 3 || layer.inputs[0].dtype() != DType::i8) return false;
  const Shape& weight = layer.inputs[1].shape();
  if (!is_static(weight) || mod(weight[1], 16) != 0) return false;
  // No library stands behind the kernel here, so its conditions must hold at every size.
  for (size_t i = 0; i < c->windows.size(); ++i) {
    const op::Window& w = c->windows[i];
    const int64_t reach = reach_of(c->windows.size());
    const Expr symmetric =
        floordiv(layer.inputs[0].shape()[i + 2] + 2 * w.before - (w.size - 1) * w.dilation - 1, w.stride) + 1;
    if (!suits_tma(w, reach - w.stride.value()) || w.before.value() < 0 ||
        symmetric != layer.type.shape[i + 2])
      return false;
  }
  return true;
}

std::optional<Gemm> as_gemm(const kernel::Step& step, const Setting& setting) {
  const auto* matmul = std::get_if<kernel::Matmul>(&step.work);
  auto p = matmul ? describe(*matmul, setting) : describe(std::get<kernel::Convolution>(step.work), setting);
  if (!p || size_of(p->a.dtype) > 4 || !is_static({p->columns, p->channels})) return std::nullopt;
  p->conditions.push_back(min(less(p->rows, INT32_MAX / 2), less(0, count_of(p->a.sizes))));
  for (const Expr& elements : {p->channels, p->a.offset, p->a_pitch, p->b.offset, p->b_pitch})
    p->conditions.push_back(equal(mod(elements * size_of(p->a.dtype), 16), 0));
  std::erase(p->conditions, 1);
  return all_hold(p->conditions, setting.sizes) ? p : std::nullopt;
}

}  // namespace kilnrt::cuda
