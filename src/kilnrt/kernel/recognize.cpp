#include "kilnrt/kernel/recognize.h"

#include <cmath>

#include "kilnrt/kernel/expand.h"
#include "kilnrt/network/builder.h"
#include "kilnrt/network/rewrite.h"

namespace kilnrt::kernel {
namespace {

bool is_map(Value x, Fn fn) { return x.as<op::Map>() && x.as<op::Map>()->fn == fn; }
Value small(Value x) { return x.as<op::Broadcast>() ? x->inputs[0] : x; }

// Whether x has its input's numbers in the same matrices.
bool only_relabels(Value x) {
  if (x->inputs.size() != 1 || x.rank() < 2 || x->inputs[0].rank() < 2) return false;
  const Value from = x->inputs[0];
  return (is_map(x, Fn::cast) && is_float(from.dtype())) ||
         (x.as<op::Reshape>() && from.size(-1) == x.size(-1) && from.size(-2) == x.size(-2));
}

// [..., heads, rows, columns] as rank 4, with the leading axes of `like`.
Value by_head(Value x, const Shape& like) {
  const Shape batch(like.begin(), like.end() - 2);
  const Shape outer(batch.begin(), batch.end() - (batch.empty() ? 0 : 1));
  return reshape(x, {count_of(outer), batch.empty() ? 1 : batch.back(), x.size(-2), x.size(-1)});
}

// Follows the scores backwards. Each step has a layer of the old network, whose users are known, and the
// one that stands for it in the new.
class Tracker {
 public:
  Tracker(const std::vector<int>& uses, Value old, Value now) : uses_(uses), old_(old), now_(now) {}

  Value operator*() const { return now_; }
  // Whether nothing else needs the layer, so that it would not be computed anyway.
  bool is_private() const { return uses_[old_->id] == 1 && name_of(old_->op) == name_of(now_->op); }
  Tracker input(size_t i) const { return {uses_, old_->inputs[i], now_->inputs[i]}; }

  // A cast may only widen what was computed in `least`, or round back to it.
  Tracker unlabelled(DType least) const {
    const bool is_harmless = now_.dtype() == least || now_.dtype() == arithmetic_type(least);
    return is_private() && only_relabels(now_) && is_harmless ? input(0).unlabelled(least) : *this;
  }

 private:
  const std::vector<int>& uses_;
  Value old_, now_;
};

struct Scores {
  Value product;
  double scale = 1;
  Values addends = {};
  Values hidden = {};  // bool
};

// Takes in what the layer x does to its input number `i`, the scores. False if attention cannot do that.
bool absorb(Scores& scores, Value x, size_t i) {
  const Values& in = x->inputs;
  const bool is_unmasked = scores.addends.empty() && scores.hidden.empty();
  if (is_map(x, Fn::select)) {
    const auto fill = i > 0 ? literal_of(in[3 - i]) : std::nullopt;
    // A finite fill can be added instead, if it leaves nothing of an ordinary score.
    if (!fill || !(fill->as_double() < -1e30) || (std::isfinite(fill->as_double()) && !is_unmasked))
      return false;
    const Value hidden = i == 2 ? small(in[0]) : ~small(in[0]);
    if (std::isinf(fill->as_double())) {
      scores.hidden.push_back(broadcast(hidden, x.shape()));
    } else {
      scores.addends.push_back(broadcast(select(hidden, scalar_like(x, *fill), 0), x.shape()));
    }
    return true;
  }
  if (is_map(x, Fn::add)) {
    scores.addends.push_back(in[1 - i]);
    return scores.hidden.empty();
  }
  const auto factor = literal_of(in[1 - i]);
  if (!factor || !is_unmasked || (is_map(x, Fn::div) && i == 1)) return false;
  scores.scale *= is_map(x, Fn::div) ? 1 / factor->as_double() : factor->as_double();
  return true;
}

std::optional<Scores> parse_scores(const Tracker& start, DType dtype, int depth = 0) {
  const Tracker at = start.unlabelled(dtype);
  const Value x = *at;
  if (!at.is_private() || depth > 6 || (x.dtype() != dtype && x.dtype() != arithmetic_type(dtype))) return {};
  if (x.as<op::Matmul>() && x->inputs.size() == 2 && x.dtype() == dtype) return Scores{x};
  if (!is_map(x, Fn::add) && !is_map(x, Fn::mul) && !is_map(x, Fn::div) && !is_map(x, Fn::select)) return {};
  for (size_t i = 0; i < x->inputs.size(); ++i) {
    if (auto scores = parse_scores(at.input(i), dtype, depth + 1); scores && absorb(*scores, x, i))
      return scores;
  }
  return {};
}

// Works on the operands before they are broadcast, so that the mask stays as small as they are.
Value combine(Fn fn, Value a, Value b) {
  if (!a) return b;
  return broadcast(map(fn, small(a), small(b)), a.shape());
}

Value mask_of(const Scores& scores, const Shape& shape, DType dtype) {
  Value sum;
  Value hidden;
  for (Value x : scores.addends) {
    // Eager widens half operands only to add them, and then rounds.
    if (is_map(small(x), Fn::cast) && small(x)->inputs[0].dtype() == dtype)
      x = broadcast(small(x)->inputs[0], x.shape());
    if (sum && sum.dtype() != x.dtype()) sum = widen(sum), x = widen(x);
    sum = combine(Fn::add, sum, by_head(x, shape));
  }
  for (const Value x : scores.hidden) hidden = combine(Fn::bit_or, hidden, by_head(x, shape));
  if (!hidden) return sum;
  return sum ? select(small(hidden), Scalar::lowest(sum.dtype()), small(sum)) : ~small(hidden);
}

Value as_attention(const Tracker& weights, Value v, const Shape& result) {
  const Tracker at = weights.unlabelled(v.dtype());
  const auto* softmax = (*at).as<op::Softmax>();
  if (!softmax || !at.is_private() || softmax->log || softmax->axis != (*at).rank() - 1) return {};
  const auto scores = parse_scores(at.input(0), v.dtype());
  if (!scores || !std::isnormal(static_cast<float>(scores->scale))) return {};
  const Shape& shape = (*at).shape();
  const Value q = by_head(scores->product->inputs[0], shape);
  const Value k = by_head(transpose(scores->product->inputs[1], -1, -2), shape);
  const op::Attention attributes{.scale = scores->scale, .causal = false, .spelled_out = true};
  return reshape(attention(attributes, q, k, by_head(v, shape), mask_of(*scores, shape, v.dtype())), result);
}

}  // namespace

std::unique_ptr<Network> recognize_attention(const Network& network, const Target& target) {
  std::vector<int> uses;
  for (const Values& users : users_of(network)) uses.push_back(static_cast<int>(users.size()));
  for (const Value output : network.outputs) ++uses[output->id];
  for (const Update& update : network.updates) ++uses[update.value->id];
  return rewrite(network, [&](Network& /*into*/, const Layer& layer, const Values& in) {
    if (layer.network != &network || !Value(&layer).as<op::Matmul>() || in.size() != 2) return Value();
    const Value result = as_attention({uses, layer.inputs[0], in[0]}, in[1], layer.type.shape);
    return result && stays_whole(*(result.as<op::Attention>() ? result : result->inputs[0]), target)
               ? result
               : Value();
  });
}

}  // namespace kilnrt::kernel
