#include "kilnrt/kernel/narrow.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kilnrt/kernel/expand.h"
#include "kilnrt/kernel/layout.h"
#include "kilnrt/network/quantized.h"
#include "kilnrt/network/rewrite.h"

namespace kilnrt::kernel {
namespace {

constexpr int64_t longest_int32_sum = 1 << 16;    // of products of an int8 and a difference of two
constexpr int64_t longest_float32_sum = 1 << 10;  // of products of int8, that is sure to be exact

// The same numbers, without uint8, and with any integer zero as int32.
Dequantized made_signed(Dequantized d) {
  if (d.zero && is_float(d.zero.dtype())) return d;
  if (d.zero) d.zero = cast(d.zero, DType::i32);
  if (d.q.dtype() != DType::u8) return d;
  d.zero = (d.zero ? d.zero : full(d.q.network(), 0, DType::i32, d.scale.shape())) - 128;
  d.q = cast(cast(d.q, DType::i32) - 128, DType::i8);
  return d;
}

bool are_multipliable(const Dequantized& x, const Dequantized& w, const Expr& depth) {
  if (x.packed || w.packed || w.zero || !accumulator_of(w.q.dtype())) return false;
  if (is_float8(w.q.dtype())) return is_float8(x.q.dtype()) && !x.zero;
  return is_integer(x.q.dtype()) && !(x.zero && is_float(x.zero.dtype())) &&
         provably_at_most(depth, longest_int32_sum);
}

// The parameters and the bias are shaped to broadcast against the sums.
Value rescale(Value sums, const Dequantized& x, Value weight_totals, Value weight_scale, Value bias,
              DType to) {
  if (x.zero) sums = sums - x.zero * weight_totals;
  const Value y = cast(sums, DType::f32), a = widen(x.scale), b = widen(weight_scale);
  const Value scaled = count_of(a.shape()) == 1 ? y * (a * b) : y * a * b;
  return cast(bias ? scaled + widen(bias) : scaled, to);
}

Value multiply_narrow(const Layer& layer, const Values& in, const Target& target) {
  const auto given = dequantized(in[0]), w = dequantized(in[1]);
  if (!given || !w || !are_multipliable(*given, *w, in[0].size(-1))) return {};
  if (given->scale.size(-1) != 1 || w->scale.size(-2) != 1) return {};
  Dequantized x = made_signed(*given);
  const Value sums = narrow_matmul(x.q, w->q);
  if (!stays_whole(*sums, target)) return {};
  const auto per_line = [](Value p, Shape shape, int axis) {
    shape[wrap_axis(axis, p.rank())] = 1;
    return count_of(p.shape()) == 1 ? p : spread_blocks(p, shape);
  };
  x.change_parameters([&](Value p) { return per_line(p, x.q.shape(), -1); });
  return rescale(sums, x, x.zero ? reduce(Fn::add, cast(w->q, DType::i32), {-2}) : Value(),
                 per_line(w->scale, w->q.shape(), -2), in.size() == 3 ? in[2] : Value(), layer.type.dtype);
}

Value convolve_narrow(op::Convolution a, const Type& type, const Values& in, const Target& target) {
  const auto given = dequantized(in[0]), w = dequantized(in[1]);
  if (!given || !w || a.transposed || count_of(given->scale.shape()) != 1 || !w->varies_only_along(0))
    return {};
  const Shape& taps = in[1].shape();
  if (!are_multipliable(*given, *w, count_of({taps.begin() + 1, taps.end()}))) return {};
  Dequantized x = made_signed(*given);
  const int rank = x.q.rank();
  if (x.zero) {
    // A step pads with 0, which is not what stands for zero here.
    Shape before(rank, 0), after(rank, 0);
    for (int i = 2; i < rank; ++i) {
      op::Window& window = a.windows[i - 2];
      const Expr reach = (type.shape[i] - 1) * window.stride + (window.size - 1) * window.dilation + 1;
      before[i] = std::exchange(window.before, 0);
      after[i] = max(reach - before[i] - x.q.size(i), 0);
    }
    x.q = pad(x.q, before, after, cast(reshape(x.zero, {}), DType::i8));
  }
  const Value sums = x.q.network().add(a, {x.q, w->q}, {arithmetic_type(w->q.dtype()), type.shape});
  if (!stays_whole(*sums, target)) return {};
  const auto per_channel = [&](Value p) {
    Shape shape(rank, 1);
    shape[1] = count_of(p.shape());
    return reshape(p, shape);
  };
  const Value rows = reshape(w->q, {taps[0], count_of({taps.begin() + 1, taps.end()})});
  return rescale(sums, x, x.zero ? per_channel(reduce(Fn::add, cast(rows, DType::i32), {1})) : Value(),
                 per_channel(w->scale), in.size() == 3 ? per_channel(in[2]) : Value(), type.dtype);
}

// A positive scale keeps the order of the levels, so only the largest of a window need be dequantised.
Value pool_narrow(const op::Pool& a, const Type& type, Value x) {
  const auto* d = x.as<op::Dequantize>();
  if (a.kind != op::Pool::Kind::max || !d || d->packed || !is_integer(x->inputs[0].dtype())) return {};
  const Values& in = x->inputs;
  const auto scale = literal_of(in[1]);
  if (!scale || !std::isnormal(scale->as_double()) || scale->as_double() < 0) return {};
  if (count_of(in[1].shape()) != 1 || (in.size() == 3 && is_float(in[2].dtype()))) return {};
  // An empty window gives minus infinity, which is no level.
  for (int i = 1; i <= std::ssize(a.windows); ++i) {
    const op::Window& w = a.windows.end()[-i];
    if (w.adaptive || w.dilation != 1 || !provably_at_most(w.before + 1, w.size) ||
        !provably_at_most((type.shape.end()[-i] - 1) * w.stride - w.before + 1, x.size(-i)))
      return {};
  }
  const Value largest = x.network().add(a, {in[0]}, {in[0].dtype(), type.shape});
  return dequantize(largest, in[1], in.size() == 3 ? in[2] : Value(), type.dtype);
}

// Puts a Matmul's dequantised weights in the form that narrow_weights_of looks for.
Value orient_weights(const Values& in) {
  if (in[1].rank() != 2) return {};
  std::optional<Dequantized> w = dequantized(transpose(in[1], 0, 1));
  if (!w) return {};
  if (w->zero || literal_of(w->scale) != Scalar(1.0))
    w->change_parameters([&](Value p) { return spread_blocks(p, {w->q.size(0), p.size(1)}); });
  const Value weights = dequantize(w->q, w->scale, w->zero, in[1].dtype(), w->packed);
  return matmul(in[0], transpose(weights, 0, 1), in.size() == 3 ? in[2] : Value());
}

// Float16 holds every value of a narrow type, and the target sums its products in float32.
Value multiply_widened(Value a, Value b) {
  const auto wide = [](Value x) { return widen(dequantize(x, unit_scale(x), {}, DType::f16)); };
  if (is_float8(a.dtype())) return matmul(wide(a), wide(b));
  if (!a.size(-1).is_constant() || a.size(-1) == 0) return matmul(cast(a, DType::i32), cast(b, DType::i32));
  const int64_t depth = a.size(-1).value();
  Value sums;
  for (int64_t start = 0; start < depth; start += longest_float32_sum) {
    const int64_t count = std::min(longest_float32_sum, depth - start);
    const Value part =
        cast(matmul(wide(slice(a, -1, start, count)), wide(slice(b, -2, start, count))), DType::i32);
    sums = sums ? sums + part : part;
  }
  return sums;
}

}  // namespace

std::unique_ptr<Network> narrow_products(const Network& network, const Target& target) {
  return rewrite(network, [&](Network& /*into*/, const Layer& layer, const Values& in) {
    const Value old(&layer);
    if (const auto* a = old.as<op::Quantize>()) return expand_quantize(*a, in, old.dtype());
    if (is_float8(old.dtype()) && (old.as<op::Matmul>() || old.as<op::Convolution>())) {
      Values wide = in;
      std::ranges::transform(in, wide.begin(), widen);
      return cast(wide[0].network().add(layer.op, wide, {DType::f32, old.shape()}), old.dtype());
    }
    if (const auto* a = old.as<op::Convolution>()) return convolve_narrow(*a, layer.type, in, target);
    if (const auto* a = old.as<op::Pool>()) return pool_narrow(*a, layer.type, in[0]);
    if (!old.as<op::Matmul>()) return Value();
    if (is_narrow_product(layer))
      return stays_whole(layer, target) ? Value() : multiply_widened(in[0], in[1]);
    const Value narrow = multiply_narrow(layer, in, target);
    return narrow ? narrow : orient_weights(in);
  });
}

Value narrow_weights_of(const Layer& matmul, const Target& target) {
  const Value a = matmul.inputs[0], b = matmul.inputs[1];
  if (!target.reads_narrow_weights || b.rank() != 2 || !b.as<op::Permute>()) return {};
  const Value weights = b->inputs[0];
  if (!weights.as<op::Dequantize>() || !is_static(b.shape())) return {};
  const Values& in = weights->inputs;
  if (in[0].dtype() == DType::u8 && !weights.as<op::Dequantize>()->packed) return {};
  if (in.size() == 3 && in[2].dtype() != DType::i8 && in[2].dtype() != in[1].dtype()) return {};

  const auto unplaced = [](Value x, const Axes& order) { return dense_view(none, x.type(), order); };
  Matmul step{.a = unplaced(a, {0, 1}), .out = unplaced(Value(&matmul), {0, 1})};
  if (matmul.inputs.size() == 3) step.bias = unplaced(matmul.inputs[2], {0});
  set_narrow_weights(step, weights, unplaced);
  return target.reads_narrow_weights(step) ? weights : Value();
}

void set_narrow_weights(Matmul& step, Value weights, const std::function<View(Value, const Axes&)>& view_of) {
  const auto transposed = [&](Value x, const Axes& order) {
    View view = view_of(x, order);
    std::ranges::reverse(view.sizes);
    std::ranges::reverse(view.strides);
    return view;
  };
  const Values& in = weights->inputs;
  step.b = transposed(in[0], {0, 1});
  step.packed = weights.as<op::Dequantize>()->packed;
  if (in.size() == 3 || literal_of(in[1]) != Scalar(1.0)) step.scale = transposed(in[1], {1, 0});
  if (in.size() == 3) (is_float(in[2].dtype()) ? step.offset : step.zero) = transposed(in[2], {1, 0});
}

}  // namespace kilnrt::kernel
