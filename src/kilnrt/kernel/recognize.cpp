#include "kilnrt/kernel/recognize.h"

#include <algorithm>
#include <cmath>

#include "kilnrt/kernel/expand.h"
#include "kilnrt/kernel/formula.h"
#include "kilnrt/network/builder.h"
#include "kilnrt/network/rewrite.h"
#include "kilnrt/network/switches.h"

namespace kilnrt::kernel {
namespace {

// The value of type `dtype` that x is the widened form of, if there is one.
Value before_widening(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (x.as<op::Reshape>() || x.as<op::Permute>()) {
    const Value source = before_widening(x->inputs[0], dtype);
    if (!source) return {};
    return x.as<op::Permute>() ? permute(source, x.as<op::Permute>()->order) : reshape(source, x.shape());
  }
  const Value source = is_map(unbroadcast(x), Fn::cast) ? unbroadcast(x)->inputs[0] : Value();
  return source && source.dtype() == dtype ? broadcast(source, x.shape()) : Value();
}

// Whether x has its input's numbers in the same matrices, but for a cast between `dtype` and its
// arithmetic type.
bool only_relabels(Value x, DType dtype) {
  if (x->inputs.size() != 1 || x.rank() < 2 || x->inputs[0].rank() < 2) return false;
  const Value from = x->inputs[0];
  const auto is_near = [&](Value y) { return y.dtype() == dtype || y.dtype() == arithmetic_type(dtype); };
  if (!is_near(x) || !is_near(from)) return false;
  return is_map(x, Fn::cast) ||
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
  Tracker(const std::vector<int>& uses, Value old, Value now) : uses_(&uses), old_(old), now_(now) {}

  Value operator*() const { return now_; }
  // Whether nothing else needs the layer, so that it would not be computed anyway.
  bool is_private() const { return (*uses_)[old_->id] == 1 && name_of(old_->op) == name_of(now_->op); }
  Tracker input(size_t i) const { return {*uses_, old_->inputs[i], now_->inputs[i]}; }

  Tracker unlabelled(DType dtype) const {
    return is_private() && only_relabels(now_, dtype) ? input(0).unlabelled(dtype) : *this;
  }

 private:
  const std::vector<int>* uses_;
  Value old_, now_;
};

// q @ keys * scale, plus the addends, with `fill` in the places that any of `hidden` marks.
struct Scores {
  Value q, keys;
  double scale = 1;
  Values addends = {};  // each in the type that its sum is rounded to
  Values hidden = {};   // bool
  std::optional<double> fill = {};
};

bool absorb_fill(Scores& scores, Value x, size_t i) {
  constexpr double least_hiding = -1000;  // a fill above this is some other computation
  const Values& in = x->inputs;
  const auto fill = i > 0 ? literal_of(in[3 - i]) : std::nullopt;
  if (!fill || !(fill->as_double() <= least_hiding) || (scores.fill && scores.fill != fill->as_double()))
    return false;
  scores.fill = fill->as_double();
  scores.hidden.push_back(broadcast(i == 2 ? unbroadcast(in[0]) : ~unbroadcast(in[0]), x.shape()));
  return true;
}

// A kernel rounds a score only to the type of its mask, so the addends must fit that type.
bool absorb_rounding(Scores& scores, DType dtype) {
  if (scores.fill) scores.fill = Scalar(*scores.fill).to(dtype).as_double();
  for (Value& x : scores.addends) x = before_widening(x, dtype);
  return std::ranges::count(scores.addends, Value()) == 0;
}

// Takes in what the layer x does to its input number `i`, the scores. False if attention cannot do that.
bool absorb(Scores& scores, Value x, size_t i) {
  const Values& in = x->inputs;
  if (is_map(x, Fn::select)) return absorb_fill(scores, x, i);
  if (scores.fill) return false;
  if (is_map(x, Fn::add)) {
    scores.addends.push_back(in[1 - i]);
    return true;
  }
  const auto factor = literal_of(in[1 - i]);
  if (!factor || !scores.addends.empty() || (is_map(x, Fn::div) && i == 1)) return false;
  scores.scale *= is_map(x, Fn::div) ? 1 / factor->as_double() : factor->as_double();
  return true;
}

std::optional<Scores> parse_scores(const Tracker& at, DType dtype, int depth = 0) {
  const Value x = *at;
  if (!at.is_private() || depth > 6 || (x.dtype() != dtype && x.dtype() != arithmetic_type(dtype))) return {};
  if (only_relabels(x, dtype)) {
    auto scores = parse_scores(at.input(0), dtype, depth);
    const bool rounds = x.dtype() == dtype && x->inputs[0].dtype() != dtype;
    // A cast that is a node of its own is the model's, and keeps its rounding.
    if (rounds && x->origin->node != x->inputs[0]->origin->node) return {};
    return scores && (!rounds || absorb_rounding(*scores, dtype)) ? scores : std::nullopt;
  }
  if (x.as<op::Matmul>() && x->inputs.size() == 2) {
    const Value q = before_widening(x->inputs[0], dtype), keys = before_widening(x->inputs[1], dtype);
    return q && keys ? std::optional(Scores{q, keys}) : std::nullopt;
  }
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
  return broadcast(map(fn, unbroadcast(a), unbroadcast(b)), a.shape());
}

Value mask_of(const Scores& scores, const Shape& shape) {
  Value sum;
  Value hidden;
  for (const Value x : scores.addends) sum = combine(Fn::add, sum, by_head(x, shape));
  for (const Value x : scores.hidden) hidden = combine(Fn::bit_or, hidden, by_head(x, shape));
  if (!hidden) return sum;
  if (!sum) return ~unbroadcast(hidden);
  // NaN marks a place to fill. Adding infinity makes a query's result NaN, just as adding NaN does.
  return select(unbroadcast(hidden), NAN,
                select(ne(unbroadcast(sum), unbroadcast(sum)), HUGE_VAL, unbroadcast(sum)));
}

bool is_softmax_of_rows(const Tracker& at) {
  const auto* softmax = (*at).as<op::Softmax>();
  return softmax && at.is_private() && !softmax->log && softmax->axis == (*at).rank() - 1;
}

Value as_attention(const Tracker& weights, Value v, const Shape& result) {
  const Tracker at = weights.unlabelled(v.dtype());
  if (!is_softmax_of_rows(at)) return {};
  const auto scores = parse_scores(at.input(0), v.dtype());
  if (!scores || !std::isnormal(static_cast<float>(scores->scale))) return {};
  // A kernel has one mask, of one type.
  if (std::ranges::adjacent_find(scores->addends, std::not_equal_to(), &Value::dtype) !=
      scores->addends.end())
    return {};
  const Shape& shape = (*at).shape();
  const Value q = by_head(scores->q, shape), k = by_head(transpose(scores->keys, -1, -2), shape);
  const op::Attention attributes{
      .scale = scores->scale, .causal = false, .spelled_out = true, .fill = scores->fill};
  return reshape(attention(attributes, q, k, by_head(v, shape), mask_of(*scores, shape)), result);
}

// Whether x is `softmax`, but with zeros in the rows whose scores are all minus infinity.
bool zeroes_blind_rows(Value x) {
  if (!is_map(x, Fn::select) || literal_of(x->inputs[1]) != Scalar(0.0) || !x->inputs[2].as<op::Softmax>())
    return false;
  const Value blind = unbroadcast(x->inputs[0]);
  const auto* all = blind.as<op::Reduce>();
  if (!all || *all != op::Reduce{Fn::min, {x.rank() - 1}} || !is_map(blind->inputs[0], Fn::eq)) return false;
  const Values& compared = blind->inputs[0]->inputs;
  return compared[0] == x->inputs[2]->inputs[0] && literal_of(compared[1]) == Scalar(-HUGE_VAL);
}

// For scores that go through any elementwise work. Heads that share keys may be rows of one product.
Value as_attention_with_formula(const Tracker& weights, Value v, const Shape& result) {
  const DType dtype = v.dtype();
  Tracker at = weights.unlabelled(dtype);
  if (at.is_private() && (*at).as<op::Reshape>()) at = at.input(0).unlabelled(dtype);
  const bool is_safe = at.is_private() && zeroes_blind_rows(*at);
  if (is_safe) at = at.input(2);
  if (!is_softmax_of_rows(at) || (*at).rank() < 2 || (*at).size(-1) != v.size(-2)) return {};

  const Shape shape = by_head(*at, (*at).shape()).shape();
  const auto matrices = [](Value x) { return count_of({x.shape().begin(), x.shape().end() - 2}); };
  const Expr groups = floordiv(matrices(v), max(shape[0], 1));
  if (groups * shape[0] != matrices(v) || groups == 0 || mod(shape[1], max(groups, 1)) != 0) return {};
  const Value product = product_behind((*at)->inputs[0], [&](Value x) {
    return x->inputs.size() == 2 && matrices(x) == matrices(v) && x.size(-1) == shape[3] &&
           before_widening(x->inputs[0], dtype) && before_widening(x->inputs[1], dtype);
  });
  if (!product) return {};
  const Value q = before_widening(product->inputs[0], dtype);
  const auto by_group = [&](Value x) { return reshape(x, {shape[0], groups, x.size(-2), x.size(-1)}); };
  const Values qkv = {reshape(q, {shape[0], shape[1], shape[2], q.size(-1)}),
                      by_group(transpose(before_widening(product->inputs[1], dtype), -1, -2)), by_group(v)};
  const Value mixed = attention_with_formula({.scale = 1, .causal = false, .spelled_out = !is_safe}, qkv,
                                             product, (*at)->inputs[0]);
  return mixed ? reshape(mixed, result) : mixed;
}

}  // namespace

std::unique_ptr<Network> recognize_attention(const Network& network, const Target& target) {
  std::vector<int> uses;
  for (const Values& users : users_of(network)) uses.push_back(static_cast<int>(users.size()));
  for (const Value output : network.outputs) ++uses[output->id];
  for (const Update& update : network.updates) ++uses[update.value->id];
  const bool enabled = is_enabled("recognize_attention");
  return rewrite(network, [&](Network& /*into*/, const Layer& layer, const Values& in) {
    if (!enabled || layer.network != &network || !Value(&layer).as<op::Matmul>() || in.size() != 2)
      return Value();
    const Tracker weights(uses, layer.inputs[0], in[0]);
    Value result = as_attention(weights, in[1], layer.type.shape);
    if (!result && target.packs_masks && is_half(layer.type.dtype))
      result = as_attention_with_formula(weights, in[1], layer.type.shape);
    return result && stays_whole(*(result.as<op::Attention>() ? result : result->inputs[0]), target)
               ? result
               : Value();
  });
}

}  // namespace kilnrt::kernel
