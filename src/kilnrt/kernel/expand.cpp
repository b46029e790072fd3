#include "kilnrt/kernel/expand.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "kilnrt/kernel/attention.h"
#include "kilnrt/kernel/moments.h"
#include "kilnrt/kernel/transposed.h"
#include "kilnrt/network/grouped.h"
#include "kilnrt/network/quantized.h"
#include "kilnrt/network/rewrite.h"

namespace kilnrt::kernel {
namespace {

Value arithmetic(Value x) { return cast(x, arithmetic_type(x.dtype())); }
Value at_least_a_word(Value x) { return x.dtype() == DType::boolean ? cast(x, DType::i32) : arithmetic(x); }
Value optional_input(const Values& inputs, size_t i) { return i < inputs.size() ? inputs[i] : Value(); }

Value expand_softmax(const op::Softmax& a, Value x) {
  const Value shifted = widen(x) - reduce(Fn::max, widen(x), {a.axis});
  const Value weights = map(Fn::exp, shifted);
  const Value total = reduce(Fn::add, weights, {a.axis});
  return cast(a.log ? shifted - map(Fn::log, total) : weights * (1 / total), x.dtype());
}

struct Cut {
  int axis;
  int64_t pieces;
};

// How to cut a reduction's longest axis, if whole rows would leave most of the device idle.
std::optional<Cut> cut_for(Value x, const Axes& axes, int64_t least_rows) {
  constexpr int64_t least_piece = 8192;
  if (!is_static(x.shape()) || count_of(x.shape()) == 0 || axes.empty()) return {};
  int64_t length = 1;
  for (const int i : axes) length *= x.size(i).value();
  const int64_t rows = count_of(x.shape()).value() / length;
  const int axis = *std::ranges::max_element(axes, {}, [&](int i) { return x.size(i).value(); });
  const int64_t most = std::min({4 * least_rows / rows, length / least_piece, x.size(axis).value()});
  if (rows >= least_rows || most < 4) return {};
  // Pieces that come out even need no mask.
  for (int64_t pieces = most; pieces >= std::max<int64_t>(4, most / 2); --pieces) {
    if (x.size(axis).value() % pieces == 0) return Cut{axis, pieces};
  }
  return Cut{axis, most};
}

Value expand_matmul(const Values& inputs) {
  const Value products = unsqueeze(arithmetic(inputs[0]), -1) * unsqueeze(arithmetic(inputs[1]), -3);
  const Value sums = squeeze(reduce(Fn::add, products, {-2}), -2);
  return cast(inputs.size() == 3 ? sums + arithmetic(inputs[2]) : sums, inputs[0].dtype());
}

// Applies `along_rows` to x seen as a matrix whose rows run along `axis`.
Value on_rows(Value x, int axis, const std::function<Value(Value)>& along_rows) {
  x = move_axis(at_least_a_word(x), axis, -1);
  Shape shape(x.shape().begin(), x.shape().end() - 1);
  const Value rows = along_rows(reshape(x, {count_of(shape), x.size(-1)}));
  shape.push_back(rows.size(1));
  return move_axis(reshape(rows, shape), -1, axis);
}

Value pad_axis_to(Value x, int axis, int64_t multiple, Scalar fill) {
  Shape after(x.rank(), 0);
  after[axis] = mod(-x.size(axis), multiple);
  return pad(x, Shape(x.rank(), 0), after, fill);
}

// Pads x for the windows on `axis`, so that they need no padding of their own.
Value pad_for(const op::Window& w, Value x, int axis, const Expr& count) {
  Shape before(x.rank(), 0);
  Shape after(x.rank(), 0);
  before[axis] = w.before;
  after[axis] = (count - 1) * w.stride + (w.size - 1) * w.dilation + 1 - w.before - x.size(axis);
  return pad(x, before, after, 0);
}

Value convolve_like(const op::Convolution& a, Value x, Value weight, const Values& inputs,
                    const Shape& result) {
  return convolve(a, x, weight, optional_input(inputs, 2), Shape(result.begin() + 2, result.end()));
}

// Libraries pad both sides alike, which "same" padding of an even window does not.
Value pad_beforehand(op::Convolution a, const Values& inputs, const Shape& result) {
  Value x = inputs[0];
  for (int axis = 2; axis < x.rank(); ++axis) {
    x = pad_for(a.windows[axis - 2], x, axis, result[axis]);
    a.windows[axis - 2].before = 0;
  }
  return convolve_like(a, x, inputs[1], inputs, result);
}

// A stem's three channels are too few to load efficiently, so the window's last axes join them until
// they are enough, and so does any axis on which the windows do not overlap.
Value widen_pixels(op::Convolution a, const Values& inputs, const Shape& result, int64_t multiple) {
  Value x = inputs[0];
  Value weight = inputs[1];
  for (int axis = x.rank() - 1; axis >= 2 && inputs[0].size(1).value() < multiple; --axis) {
    const bool overlap = !provably_at_most(a.windows[axis - 2].size, a.windows[axis - 2].stride);
    if (overlap && x.size(1).value() >= multiple) break;
    const op::Window w = std::exchange(a.windows[axis - 2], {});
    const auto steps = [&](int i, const Expr& step) {
      return positions(x.network(), {result[axis], w.size}, i) * step.value();
    };
    const auto join_channels = [&](Value windows) {
      Shape shape = windows.shape();
      shape[1] = shape[1] * shape[axis + 1];
      shape.erase(shape.begin() + axis + 1);
      return reshape(move_axis(windows, axis + 1, 1), shape);
    };
    x = join_channels(
        take(pad_for(w, x, axis, result[axis]), axis, steps(0, w.stride) + steps(1, w.dilation)));
    weight = join_channels(unsqueeze(weight, axis));
  }
  // Short pixels load fastest at a power of two.
  if (x.size(1).value() < 4 * multiple)
    multiple = std::max(multiple, static_cast<int64_t>(std::bit_ceil<uint64_t>(x.size(1).value())));
  return convolve_like(a, pad_axis_to(x, 1, multiple, 0), pad_axis_to(weight, 1, multiple, 0), inputs,
                       result);
}

// Rows of an odd length cannot be loaded 16 bytes at a time. Zeros in both operands add nothing.
Value align_depth(const Values& inputs, int64_t multiple) {
  const Expr& depth = inputs[0].size(-1);
  if (!depth.is_constant() || depth.value() % multiple == 0) return {};
  return matmul(pad_axis_to(inputs[0], 1, multiple, 0), pad_axis_to(inputs[1], 0, multiple, 0),
                optional_input(inputs, 2));
}

// Reduces each piece, and then their results.
Value split_reduction(const op::Reduce& a, Value x, const Shape& result, int64_t least_rows) {
  const auto cut = cut_for(x, a.axes, least_rows);
  if (!cut) return {};
  const auto [axis, pieces] = *cut;
  const Value padded =
      pad_axis_to(arithmetic(x), axis, pieces, identity_of(a.fn, arithmetic_type(x.dtype())));
  Shape shape = padded.shape();
  shape[axis] = floordiv(shape[axis], pieces);
  shape.insert(shape.begin() + axis, pieces);
  Axes within = a.axes;
  for (int& i : within) i += i >= axis ? 1 : 0;
  return cast(reshape(reduce(a.fn, reduce(a.fn, reshape(padded, shape), within), {axis}), result), x.dtype());
}

}  // namespace

Value expand_normalization(const op::Normalization& a, Value x) {
  const Value centered = a.centered ? widen(x) - mean(widen(x), a.axes) : widen(x);
  return cast(centered * map(Fn::rsqrt, mean(centered * centered, a.axes) + a.epsilon), x.dtype());
}

bool stays_whole(const Layer& layer, const Target& target) {
  const Value value(&layer);
  const bool is_product = value.as<op::Matmul>() || value.as<op::Convolution>() ||
                          value.as<op::Attention>() ||
                          (value.as<op::GroupedMatmul>() && target.multiplies_groups);
  const auto is_empty = [](Value x) { return count_of(x.shape()) == 0; };
  if (!is_product || std::ranges::any_of(layer.inputs, is_empty)) return false;
  return is_narrow_product(layer) ? target.multiplies_narrow && target.multiplies_narrow(layer)
                                  : target.keeps_whole(layer);
}

std::unique_ptr<Network> expand(const Network& network, const Target& target) {
  // Attention and grouped products go first, because they leave products for the second pass to judge.
  const auto first = rewrite(network, [&](Network& /*into*/, const Layer& layer, const Values& inputs) {
    const Value old(&layer);
    if (const auto* a = old.as<op::Attention>(); a && !stays_whole(layer, target))
      return expand_attention(*a, inputs, target);
    if (const auto* a = old.as<op::Convolution>();
        a && !a->transposed && !is_narrow_product(layer) && !target.keeps_whole(layer)) {
      const Value padded = pad_beforehand(*a, inputs, old.shape());
      if (stays_whole(*padded, target)) return padded;
    }
    if (const auto* a = old.as<op::Convolution>();
        a && a->transposed && target.is_memory_bound && stays_whole(layer, target)) {
      const Value plain =
          transposed_as_plain(*a, inputs, old.shape(), [&](Value y) { return stays_whole(*y, target); });
      if (plain) return plain;
    }
    if (old.as<op::GroupedMatmul>() && !stays_whole(layer, target)) return expand_grouped_matmul(inputs);
    if (const auto* a = old.as<op::Softmax>()) return expand_softmax(*a, inputs[0]);
    if (const auto* a = old.as<op::Normalization>()) {
      const Value pooled = target.is_memory_bound ? normalize_in_pieces(*a, inputs[0]) : Value();
      return pooled ? pooled : expand_normalization(*a, inputs[0]);
    }
    return Value();
  });
  const std::vector<bool> is_constant = constant_layers(*first);
  return rewrite(*first, [&](Network& /*into*/, const Layer& layer, const Values& inputs) {
    const Value old(&layer);
    if (old.as<op::Matmul>() && !stays_whole(layer, target)) return expand_matmul(inputs);
    if (old.as<op::Matmul>() && old.rank() == 2 && is_half(old.dtype()) && layer.network == first.get() &&
        is_constant[layer.inputs[1]->id] && !is_constant[layer.id])
      return align_depth(inputs, std::max(target.pixel_bytes / size_of(old.dtype()), 1));
    if (const auto* a = old.as<op::Attention>(); a && target.packs_masks && is_half(old.dtype()))
      return for_tensor_cores(*a, inputs);
    if (const auto* a = old.as<op::Reduce>()) {
      return split_reduction(*a, inputs[0], old.shape(), target.least_parallel_rows);
    }
    if (const auto* a = old.as<op::Scan>()) {
      return cast(on_rows(inputs[0], a->axis, [&](Value rows) { return scan(a->fn, rows, 1); }), old.dtype());
    }
    // Half types must accumulate in float32, and a GPU's atomics need whole words.
    if (const auto* a = old.as<op::Scatter>();
        a && a->combine && (size_of(old.dtype()) < 4 || is_narrow_integer(old.dtype()))) {
      const Values indices(inputs.begin() + 3, inputs.end());
      return cast(
          scatter(at_least_a_word(inputs[0]), indices, at_least_a_word(inputs[1]), a->combine, inputs[2]),
          old.dtype());
    }
    if (const auto* a = old.as<op::Sort>()) {
      return on_rows(inputs[0], a->axis,
                     [&](Value rows) { return sort_positions(rows, 1, a->descending, old.size(a->axis)); });
    }
    if (const auto* a = old.as<op::Convolution>(); a && a->groups == 1 && !a->transposed) {
      const int64_t multiple = std::max(target.pixel_bytes / size_of(inputs[0].dtype()), 1);
      const Expr& channels = inputs[0].size(1);
      if (channels.is_constant() && channels.value() % multiple != 0 && stays_whole(layer, target)) {
        const Value wider = widen_pixels(*a, inputs, old.shape(), multiple);
        return wider.network().add(wider->op, wider->inputs, layer.type);
      }
    }
    return Value();
  });
}

}  // namespace kilnrt::kernel
