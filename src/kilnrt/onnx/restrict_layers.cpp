// Layers that TensorRT lacks, or has only in a narrower form.
#include <algorithm>
#include <cmath>

#include "kilnrt/base/error.h"
#include "kilnrt/kernel/expand.h"
#include "kilnrt/network/grouped.h"
#include "kilnrt/network/quantized.h"
#include "kilnrt/network/rewrite.h"
#include "kilnrt/onnx/quantization.h"
#include "kilnrt/onnx/restrict.h"
#include "kilnrt/optimize/passes.h"

namespace kilnrt::onnx {
namespace {

constexpr double infinity = HUGE_VAL;

Value size_like(Value x, const Expr& size) { return size_value(x.network(), size); }
bool is_empty(Value x) { return count_of(x.shape()) == 0; }

Shape with_tail(Shape front, const Shape& shape, size_t from) {
  front.insert(front.end(), shape.begin() + static_cast<ptrdiff_t>(from), shape.end());
  return front;
}

// Product, mask, softmax, product: the form that TensorRT documents a fusion for.
Value restrict_attention(const op::Attention& a, const Values& in) {
  const Value q = in[0];
  const auto every_head = [&](Value x) {
    if (x.size(1) == q.size(1)) return x;
    const Shape repeated{x.size(0), x.size(1), floordiv(q.size(1), x.size(1)), x.size(2), x.size(3)};
    return reshape(broadcast(unsqueeze(x, 2), repeated), {x.size(0), q.size(1), x.size(2), x.size(3)});
  };
  Value scores = matmul(widen(q), widen(transpose(every_head(in[1]), 2, 3))) * a.scale;
  Value visible;
  if (in.size() == 4) {
    const Value mask = unbroadcast(in[3]);
    visible = mask.dtype() == DType::boolean ? mask : ne(mask, -infinity);
    scores = scores +
             (visible == mask ? select(mask, scalar_like(scores, 0), -infinity) : cast(mask, scores.dtype()));
  }
  if (a.causal) {
    const Value earlier =
        le(positions(q.network(), scores.shape(), 3), positions(q.network(), scores.shape(), 2));
    scores = select(earlier, scores, -infinity);
    if (visible) visible = visible & earlier;
  }
  const Value result = matmul(cast(softmax(scores, 3), q.dtype()), every_head(in[2]));
  return visible ? select(reduce(Fn::max, visible, {3}), result, 0) : result;
}

// LayerNormalization takes the last axes, and a scale of their shape.
Value restrict_normalization(const op::Normalization& a, Value x) {
  const bool is_last = !a.axes.empty() && a.axes.front() == x.rank() - std::ssize(a.axes);
  if (!is_last) return kernel::expand_normalization(a, x);
  const auto split = x.shape().begin() + a.axes.front();
  const Shape outer(x.shape().begin(), split), inner(split, x.shape().end());
  if (a.centered && is_static(inner)) return {};
  if (inner.size() == 1) return kernel::expand_normalization(a, x);
  // TensorRT-RTX's builder fails on several dynamic axes after one of size 1.
  const Value rows = reshape(x, {count_of(outer), count_of(inner)});
  return reshape(kernel::expand_normalization({{1}, a.epsilon, a.centered}, rows), x.shape());
}

Value integer_matmul(const Values& in) {
  const Value sums = squeeze(reduce(Fn::add, unsqueeze(in[0], -1) * unsqueeze(in[1], -3), {-2}), -2);
  return in.size() == 3 ? sums + in[2] : sums;
}

// CumSum adds floats. For the rest, each step doubles the span that an element covers.
Value scan_by_doubling(const op::Scan& a, Value x) {
  const int64_t longest = std::min<int64_t>(x.size(a.axis).range().max, INT32_MAX);
  Value running = widen(x);
  for (int64_t span = 1; span < longest; span *= 2) {
    Shape before(x.rank(), 0), after(x.rank(), 0);
    before[a.axis] = span;
    after[a.axis] = -span;
    running = map(a.fn, pad(running, before, after, identity_of(a.fn, running.dtype())), running);
  }
  return cast(running, x.dtype());
}

// TopK gives NaN no order. As infinity it reaches the right end, where a second sort parts the two.
Value sort_with_nan(const op::Sort& a, Value x, const Expr& count) {
  const Value is_nan = ne(x, x);
  const Value key = select(is_nan, infinity, x);
  const Value is_top = cast(eq(key, infinity), DType::i32);
  const Value tops = cast(reduce(Fn::add, is_top, {a.axis}), DType::i64);
  const Value by_value = sort_positions(key, a.axis, a.descending, count);
  const Value by_kind = sort_positions(is_top + cast(is_nan, DType::i32), a.axis, a.descending, count);
  const Value at = positions(x.network(), by_value.shape(), a.axis);
  return select(a.descending ? lt(at, tops) : ge(at + tops, size_like(x, x.size(a.axis))), by_kind, by_value);
}

// Makes one axis of those that `indices` index. Gives the data, and the index into that axis.
std::pair<Value, Value> with_one_index(Value data, const Values& indices) {
  Value index = unbroadcast(indices[0]);
  Expr rows = data.size(0);
  for (int i = 1; i < indices.size(); ++i) {
    index = index * size_like(data, data.size(i)) + unbroadcast(indices[i]);
    rows = rows * data.size(i);
  }
  return {reshape(data, with_tail({rows}, data.shape(), indices.size())),
          broadcast(index, indices[0].shape())};
}

Value restrict_scatter(const op::Scatter& a, const Values& in) {
  if (is_empty(in[1])) return in[0];
  auto [data, index] = with_one_index(in[0], {in.begin() + 3, in.end()});
  const Expr rows = data.size(0), count = count_of(index.shape());
  const Expr width = count_of(with_tail({}, data.shape(), 1));
  data = reshape(data, {rows, width});
  const Value updates = reshape(in[1], {count, width});
  const bool is_masked = literal_of(in[2]) != Scalar(1);
  index = reshape(is_masked ? select(in[2], index, size_like(data, rows)) : index, {count});
  if (!a.combine) {
    // What is masked out lands in a spare row.
    const Value roomy = pad(data, {0, 0}, {is_masked ? 1 : 0, 0}, 0);
    return reshape(slice(scatter(roomy, {index}, updates), 0, 0, rows), in[0].shape());
  }
  // Every update meets every element, which limits.cpp allows only up to a size.
  const Value hits = eq(positions(data.network(), {rows, 1, 1}, 0), unsqueeze(index, 1));
  const Value spread = select(hits, widen(updates), identity_of(*a.combine, widen(data).dtype()));
  const Value merged = map(*a.combine, widen(data), squeeze(reduce(*a.combine, spread, {1}), 1));
  return reshape(cast(merged, data.dtype()), in[0].shape());
}

// ONNX's Pad need not crop, so a slice does.
Value crop_then_pad(const op::Pad& a, const Values& in, const Shape& result) {
  Value x = in[0];
  Shape before(x.rank(), 0), after(x.rank(), 0);
  for (int i = 0; i < x.rank(); ++i) {
    const Expr size = x.size(i);
    before[i] = a.before[i];
    if (!provably_at_most(0, before[i]) || !provably_at_most(before[i] + size, result[i])) {
      const Expr start = min(max(-before[i], 0), size);
      x = slice(x, i, start, max(min(size, result[i] - before[i]) - start, 0));
      before[i] = min(max(before[i], 0), result[i]);
    }
    after[i] = result[i] - before[i] - x.size(i);
  }
  return is_empty(x) ? broadcast(in[1], result) : pad(x, before, after, in[1]);
}

// A slice's bounds depend on its direction, so a step that may be 0 or change sign becomes a gather.
Value restrict_slice(const op::Slice& a, Value x, const Shape& result) {
  const auto is_directed = [](const Expr& step) { return step.range().min > 0 || step.range().max < 0; };
  if (std::ranges::all_of(a.steps, is_directed)) return {};
  for (int i = 0; i < x.rank(); ++i) {
    x = is_directed(a.steps[i])
            ? slice(x, i, a.starts[i], result[i], a.steps[i])
            : take(x, i, iota(x.network(), result[i]) * size_like(x, a.steps[i]) + size_like(x, a.starts[i]));
  }
  return x;
}

}  // namespace

Value restrict_layer(Network& /*into*/, const Layer& layer, const Values& in) {
  const Value old(&layer);
  if (old.as<op::Quantize>() || old.as<op::Dequantize>()) return restrict_quantization(layer, in);
  require<UnsupportedError>(!is_narrow_product(layer), "TensorRT has no ", layer.origin->target,
                            ": it takes quantised activations only with fixed scales");
  if (const auto* a = old.as<op::Attention>()) return restrict_attention(*a, in);
  if (const auto* a = old.as<op::Normalization>()) return restrict_normalization(*a, in[0]);
  if (const auto* a = old.as<op::Pool>()) return restrict_pool(*a, in[0], old.shape());
  if (const auto* a = old.as<op::Convolution>()) return restrict_convolution(*a, in, old.shape());
  if (const auto* a = old.as<op::Scatter>()) return restrict_scatter(*a, in);
  if (const auto* a = old.as<op::Slice>()) return restrict_slice(*a, in[0], old.shape());
  if (const auto* a = old.as<op::Softmax>(); a && old.rank() == 1) {
    return squeeze(softmax(unsqueeze(in[0], 0), 1, a->log), 0);  // TensorRT's needs two axes
  }
  if (old.as<op::Matmul>() && !is_float(old.dtype())) return integer_matmul(in);
  if (const auto* a = old.as<op::Scan>(); a && (a->fn != Fn::add || !is_float(old.dtype()))) {
    return scan_by_doubling(*a, in[0]);
  }
  if (const auto* a = old.as<op::Sort>(); a && is_float(in[0].dtype())) {
    return sort_with_nan(*a, in[0], old.size(a->axis));
  }
  if (old.as<op::Gather>() && in.size() > 2) {
    const auto [data, index] = with_one_index(in[0], {in.begin() + 1, in.end()});
    return gather(data, {index});
  }
  return {};
}

Value restrict_edges(Network& into, const Layer& layer, const Values& in) {
  const Value old(&layer);
  if (in.empty()) return {};
  if (is_empty(old)) return full(into, 0, old.dtype(), old.shape());
  if (const auto* a = old.as<op::Pad>()) return crop_then_pad(*a, in, old.shape());
  if (std::ranges::none_of(in, is_empty)) return {};
  if (const auto* a = old.as<op::Reduce>()) {
    return full(into, identity_of(a->fn, old.dtype()), old.dtype(), old.shape());
  }
  if (const auto* a = old.as<op::Concat>()) {
    Values parts = in;
    std::erase_if(parts, is_empty);
    return concat(parts, a->axis);
  }
  if (!old.as<op::Matmul>() && !old.as<op::Convolution>()) return {};
  if (in.size() < 3) return full(into, 0, old.dtype(), old.shape());
  Shape line(old.rank(), 1);
  line[old.as<op::Matmul>() ? old.rank() - 1 : 1] = in[2].size(0);
  return broadcast(reshape(in[2], line), old.shape());
}

std::unique_ptr<Network> restrict_network(const Network& network) {
  // What stands for a grouped product has to be restricted in turn.
  const auto ungrouped = rewrite(network, [](Network& /*into*/, const Layer& layer, const Values& in) {
    return Value(&layer).as<op::GroupedMatmul>() ? expand_grouped_matmul(in) : Value();
  });
  std::unique_ptr<Network> result = rewrite(*ungrouped, restrict_layer);
  for (const auto rule : {restrict_edges, restrict_types, restrict_functions}) {
    result = passes::simplify(*rewrite(*result, rule));
  }
  return result;
}

}  // namespace kilnrt::onnx
