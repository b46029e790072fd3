#include "kilnrt/kernel/attention.h"

#include <algorithm>
#include <cmath>

#include "kilnrt/kernel/expand.h"
#include "kilnrt/kernel/formula.h"
#include "kilnrt/network/grouped.h"
#include "kilnrt/network/rewrite.h"

namespace kilnrt::kernel {
namespace {

constexpr int word_keys = 16;
constexpr int square_words = summary_side / word_keys;

Value mask_of(const Values& inputs) { return inputs.size() > 3 ? inputs[3] : Value(); }

Value pad_to(Value x, int axis, const Expr& size, Scalar fill) {
  Shape after(x.rank(), 0);
  after[axis] = size - x.size(axis);
  return pad(x, Shape(x.rank(), 0), after, fill);
}

// Heads of an awkward depth, lengthened with zeros, which add nothing to a score.
Value deepen_heads(const op::Attention& a, const Values& inputs) {
  const auto deeper = [&](int i) { return pad_to(inputs[i], 3, 8 * ceildiv(inputs[i].size(3), 8), 0); };
  return attention(a, deeper(0), deeper(1), deeper(2), mask_of(inputs));
}

Value spell_out(const op::Attention& a, const Values& inputs, bool rounds_weights) {
  const Value q = widen(inputs[0]);
  const Value k = widen(inputs[1]);
  Value scores = matmul_by_heads(q, transpose(k, 2, 3)) * a.scale;
  if (const Value mask = mask_of(inputs)) {
    scores = scores + (mask.dtype() == DType::boolean ? select(mask, scalar_like(q, 0), -HUGE_VAL)
                                                      : cast(mask, q.dtype()));
  }
  if (a.causal) {
    const auto along = [&](int axis) { return positions(q.network(), scores.shape(), axis); };
    scores = select(le(along(3), along(2)), scores, -HUGE_VAL);
  }
  const Value top = reduce(Fn::max, scores, {3});
  const Value blind = eq(top, -HUGE_VAL);
  const Value weights = map(Fn::exp, scores - select(blind, 0, top));
  const Value share = select(blind, 0, 1 / reduce(Fn::add, weights, {3}));
  const auto mix = [&](Value x) { return matmul_by_heads(x, widen(inputs[2])); };
  const DType dtype = inputs[0].dtype();
  return cast(rounds_weights ? mix(widen(cast(weights, dtype))) * share : mix(weights * share), dtype);
}

Value summary_of(Value words, const Expr& keys) {
  const Value first_key = positions(words.network(), words.shape(), 3) * word_keys;
  const Value count = minimum(maximum(size_value(words.network(), keys) - first_key, 0), word_keys);
  const Value bits = cast(words, DType::i64);
  const Value shows = ne(bits & (map(Fn::shl, 1, count) - 1), 0);
  const Expr side = words.size(2) == 1 ? 1 : summary_side;
  const Expr rows = ceildiv(words.size(2), side);
  const Shape squares = {words.size(0), words.size(1), rows, floordiv(words.size(3), square_words)};
  const auto unless_any = [&](Value flags, int mark) {
    const Value cut = reshape(pad_to(cast(flags, DType::i32), 2, rows * side, 0),
                              {squares[0], squares[1], rows, side, squares[3], square_words});
    return (1 - reshape(reduce(Fn::max, cut, {3, 5}), squares)) * mark;
  };
  return cast(unless_any(shows, all_hidden) + unless_any(ne(bits, -1), all_shown), DType::u8);
}

// Layers that share a mask share its bits too.
Value pack_mask(op::Attention a, const Values& inputs) {
  const Value q = inputs[0];
  const Value mask = unbroadcast(inputs[3]);
  const Expr& keys = inputs[1].size(2);
  const Expr squares = ceildiv(keys, summary_side);
  const Value rows = broadcast(mask, {mask.size(0), mask.size(1), mask.size(2), keys});
  const Shape shape = {mask.size(0), mask.size(1), mask.size(2), squares * square_words, word_keys};
  const Value flags = reshape(pad_to(rows, 3, squares * summary_side, Scalar(true)), shape);
  const Value bits =
      map(Fn::shl, cast(flags, DType::i32), cast(positions(q.network(), shape, 4), DType::i32));
  const Value words = cast(squeeze(reduce(Fn::add, bits, {4}), 4), DType::i16);
  a.mask_is_packed = true;
  Values operands = {q, inputs[1], inputs[2], broadcast(words, {q.size(0), q.size(1), q.size(2), shape[3]})};
  if (!provably_less(keys, least_keys_to_skip) && !provably_at_most(q.size(2), summary_side)) {
    operands.push_back(broadcast(summary_of(words, keys),
                                 {q.size(0), q.size(1), ceildiv(q.size(2), summary_side), squares}));
  }
  operands.insert(operands.end(), inputs.begin() + 4, inputs.end());
  return q.network().add(a, operands, {q.dtype(), {q.size(0), q.size(1), q.size(2), inputs[2].size(3)}});
}

}  // namespace

Value expand_attention(const op::Attention& a, const Values& inputs, const Target& target) {
  const Value deeper = deepen_heads(a, inputs);
  if (stays_whole(*deeper, target)) return slice(deeper, 3, 0, inputs[2].size(3));
  // Tensor cores take the weights in the values' type, as they do in PyTorch's fused kernels.
  return spell_out(a, inputs, target.packs_masks && is_half(inputs[0].dtype()));
}

Value for_tensor_cores(const op::Attention& a, const Values& inputs) {
  if (inputs.size() == 3 + a.formula_operands) return {};
  if (inputs[3].dtype() == DType::boolean) return pack_mask(a, inputs);
  if (inputs[3].dtype() != DType::f32 || a.spelled_out) return {};
  const Value changed = mask_as_formula(a, inputs);
  const Value packed = for_tensor_cores(*changed.as<op::Attention>(), changed->inputs);
  return packed ? packed : changed;
}

bool is_cheap_mask(const Kernel& code) {
  using Kind = Node::Kind;
  constexpr int most_loads = 3, most_maps = 12;
  const auto is_dear = [](const Node& node) {
    const bool is_slow = node.fn < Fn::ceil || (node.fn >= Fn::div && node.fn <= Fn::atan2);
    return node.kind == Kind::loop || node.kind == Kind::let || node.dtype == DType::f64 ||
           (node.kind == Kind::map && is_slow);
  };
  return std::ranges::none_of(code.nodes, is_dear) &&
         std::ranges::count(code.nodes, Kind::load, &Node::kind) <= most_loads &&
         std::ranges::count(code.nodes, Kind::map, &Node::kind) <= most_maps;
}

}  // namespace kilnrt::kernel
