// Joins the weights of products that share their left operand.
#include <algorithm>
#include <map>
#include <set>

#include "kilnrt/base/error.h"
#include "kilnrt/network/quantized.h"
#include "kilnrt/network/rewrite.h"
#include "kilnrt/optimize/passes.h"

namespace kilnrt::passes {
namespace {

// The elementwise layers that soon follow x.
std::set<int> elementwise_followers(Value x, const std::vector<Values>& users) {
  constexpr size_t most = 24;
  std::set<int> found;
  for (Values pending = {x}; !pending.empty() && found.size() < most;) {
    const Value next = pending.back();
    pending.pop_back();
    for (const Value user : users[next->id]) {
      if ((user.as<op::Map>() || user.as<op::Reshape>()) && found.insert(user->id).second)
        pending.push_back(user);
    }
  }
  return found;
}

// Results that meet element by element, as a gate's do, meet for free in the last product's epilogue.
bool meet_elementwise(const Values& products, const std::vector<Values>& users) {
  std::set<int> seen;
  for (const Value product : products) {
    for (const int follower : elementwise_followers(product, users)) {
      if (!seen.insert(follower).second) return true;
    }
  }
  return false;
}

// Arithmetic on a slice of a joint product would be a pass of its own, which for a large result costs more
// than joining saves.
bool wants_own_epilogue(Value product, const std::vector<Values>& users) {
  if (count_of(product.shape()).range().max < 1 << 22) return false;
  Value x = product;
  while (users[x->id].size() == 1 && (users[x->id][0].as<op::Reshape>() || is_map(users[x->id][0], Fn::cast)))
    x = users[x->id][0];
  return !users[x->id].empty() && std::ranges::all_of(users[x->id], [](Value user) {
    return user.as<op::Map>() || user.as<op::Quantize>();
  }) && std::ranges::none_of(elementwise_followers(product, users), [&](int id) {
    return std::ranges::any_of(users[id], [](Value user) { return user.as<op::Reduce>() != nullptr; });
  });
}

// Those of the siblings that join `product`. Many may join if they have few rows, as the projections of a
// diffusion model's time step do, since all their results then live at once.
Values companions(Value product, const Values& siblings) {
  if (siblings.size() <= 8) return siblings;
  if (product.size(0).range().max > 512) return {};
  constexpr int64_t most_bytes = 1 << 28;
  Values group;
  int64_t bytes = 0;
  for (const Value x : siblings) {
    const int64_t more = count_of(x->inputs[1].shape()).value() * size_of(x.dtype());
    if (bytes + more > most_bytes || group.size() == 64) {
      if (std::ranges::find(group, product) != group.end()) break;
      group.clear();
      bytes = 0;
    }
    group.push_back(x);
    bytes += more;
  }
  return group;
}

// A weight seen through views and casts.
bool is_weight(Value x) {
  while (x->inputs.size() == 1 &&
         (x.as<op::Permute>() || x.as<op::Reshape>() || x.as<op::Slice>() || is_map(x, Fn::cast))) {
    x = x->inputs[0];
  }
  return x.as<op::Constant>() != nullptr;
}

// The Dequantize behind any views.
Value dequantize_behind(Value x) {
  while (x.as<op::Permute>() || x.as<op::Reshape>()) x = x->inputs[0];
  return x.as<op::Dequantize>() ? x : Value();
}

Values inputs_at(const Values& layers, size_t i) {
  Values inputs;
  for (const Value x : layers) inputs.push_back(x->inputs[i]);
  return inputs;
}

bool are_alike(const Values& layers, const auto& describe) {
  return std::ranges::all_of(layers, [&](Value x) { return describe(x) == describe(layers[0]); });
}

// Products of one matrix, and then the layers that each has alike, one after another.
using Stages = std::vector<Values>;

class Merger {
 public:
  explicit Merger(const Network& network)
      : constant_(constant_layers(network)), users_(users_of(network)), now_(constant_.size()) {}

  Value rewritten(Network& into, Value old, const Values& in) {
    for (size_t i = 0; i < in.size(); ++i) now_[old->inputs[i]->id] = in[i];
    if (is_projection(old)) {
      if (Stages stages = stages_with(old); !stages.empty()) {
        const auto position = std::ranges::find(stages[0], old) - stages[0].begin();
        const int last = stages.back()[position]->id;
        ends_[last] = std::move(stages);
      }
    }
    const auto found = ends_.find(old->id);
    // Each sibling builds the same layers, and the network keeps one of each.
    const Value whole = found == ends_.end() ? Value() : joined(into, found->second);
    if (!whole) return {};
    Expr start = 0;
    for (const Value x : found->second.back()) {
      if (x == old) break;
      start = start + x.size(-1);
    }
    return slice(whole, -1, start, old.size(-1));
  }

 private:
  bool is_constant(Value x) const { return constant_[x->id]; }

  bool is_projection(Value x) const {
    const auto suits = [&](Value w) {
      const Value narrow = dequantize_behind(w);
      const bool is_fixed = narrow
                                ? std::ranges::all_of(narrow->inputs, [&](Value y) { return is_constant(y); })
                                : is_constant(w) && is_weight(w);
      return is_fixed && users_[w->id].size() == 1;
    };
    return x.as<op::Matmul>() && x.rank() == 2 && !is_constant(x->inputs[0]) &&
           std::all_of(x->inputs.begin() + 1, x->inputs.end(), suits);
  }

  bool is_for_columns(Value x) const {
    return is_constant(unbroadcast(x)) && count_of(unbroadcast(x).shape()) == unbroadcast(x).size(-1);
  }

  // Whether the operands of alike layers have one number for each column, or the same one for each row.
  bool can_join(const Values& operands) const {
    return are_alike(operands, [](Value x) { return x.dtype(); }) &&
           (is_shared(operands) || std::ranges::all_of(operands, [&](Value x) { return is_for_columns(x); }));
  }

  static bool is_shared(const Values& operands) {
    return are_alike(operands, unbroadcast) && unbroadcast(operands[0]).size(-1) == 1;
  }

  // The one user of each, if they do the same to each element.
  Values next_stage(const Values& stage) const {
    Values next;
    for (const Value x : stage) {
      if (users_[x->id].size() != 1) return {};
      const Value user = next.emplace_back(users_[x->id][0]);
      if (user.rank() == 0 || user.size(-1) != x.size(-1) || !(user.as<op::Map>() || user.as<op::Reshape>()))
        return {};
    }
    const auto describe = [](Value x) { return std::tuple(x->op, x.dtype(), with_columns(x, 1).shape); };
    if (!are_alike(next, describe)) return {};
    for (size_t i = 0; i < next[0]->inputs.size(); ++i) {
      if (inputs_at(next, i) != stage && !can_join(inputs_at(next, i))) return {};
    }
    return next;
  }

  // As next_stage, where only some add a bias. The others stay as they are.
  Values with_biases(Values stage) const {
    bool has_any = false;
    for (Value& x : stage) {
      const Value user = users_[x->id].size() == 1 ? users_[x->id][0] : x;
      if (user != x && is_float(x.dtype()) && is_map(user, Fn::add) && user->inputs[0] == x &&
          is_for_columns(user->inputs[1]))
        x = user, has_any = true;
    }
    return has_any ? stage : Values();
  }

  // Quantised products take their scales along, which are then still an epilogue.
  Stages stages_of(const Values& products) const {
    Stages stages = {products};
    const bool is_quantized = is_narrow_product(*products[0]) || dequantize_behind(products[0]->inputs[1]);
    while (is_quantized) {
      Values next = next_stage(stages.back());
      if (next.empty()) next = with_biases(stages.back());
      if (next.empty()) break;
      stages.push_back(std::move(next));
    }
    return stages;
  }

  Stages stages_with(Value product) const {
    Values siblings = users_[product->inputs[0]->id];
    const auto kind_of = [](Value x) {
      return std::tuple(x->op, x.dtype(), x->inputs[1].dtype(),
                        static_cast<bool>(dequantize_behind(x->inputs[1])));
    };
    std::erase_if(siblings, [&](Value x) { return !is_projection(x) || kind_of(x) != kind_of(product); });
    siblings = companions(product, siblings);
    if (siblings.empty() || meet_elementwise(siblings, users_)) return {};
    const Values ends = stages_of(siblings).back();
    Values kept;
    for (size_t i = 0; i < siblings.size(); ++i) {
      if (!wants_own_epilogue(ends[i], users_)) kept.push_back(siblings[i]);
    }
    return kept.size() < 2 || std::ranges::count(kept, product) == 0 ? Stages() : stages_of(kept);
  }

  static Type with_columns(Value x, const Expr& columns) {
    Type type = x.type();
    type.shape.back() = columns;
    return type;
  }

  // The same layers in the new network. It is for weights, which can be made anywhere.
  Value replay(Network& into, Value x) {
    if (now_[x->id]) return now_[x->id];
    Values inputs;
    for (const Value input : x->inputs) inputs.push_back(replay(into, input));
    return now_[x->id] = into.add(x->op, inputs, x.type());
  }

  // No value if they are quantised in different ways.
  static Value joined_weights(const Values& weights) {
    if (!dequantize_behind(weights[0])) return concat(weights, 1);
    Values levels, scales, zeros;
    std::vector<std::tuple<Type, std::optional<Type>, std::optional<Type>>> kinds;  // of one row
    bool packed = false;
    for (const Value weight : weights) {
      std::optional<Dequantized> d = dequantized(transpose(weight, 0, 1));
      if (!d) return {};
      const bool is_unscaled = !d->zero && literal_of(d->scale) == Scalar(1.0);
      if (!is_unscaled)
        d->change_parameters([&](Value p) { return spread_blocks(p, {d->q.size(0), p.size(1)}); });
      const auto row = [](Value x) { return x ? std::optional(Type{x.dtype(), {x.size(1)}}) : std::nullopt; };
      kinds.emplace_back(*row(d->q), row(is_unscaled ? Value() : d->scale), row(d->zero));
      if (kinds.back() != kinds.front()) return {};
      levels.push_back(d->q);
      if (!is_unscaled) scales.push_back(d->scale);
      if (d->zero) zeros.push_back(d->zero);
      packed = d->packed;
    }
    const Value q = concat(levels, 0);
    return transpose(dequantize(q, scales.empty() ? unit_scale(q) : concat(scales, 0),
                                zeros.empty() ? Value() : concat(zeros, 0), weights[0].dtype(), packed),
                     0, 1);
  }

  Value by_columns(Network& into, Value x) {
    const Value small = replay(into, unbroadcast(x));
    return broadcast(reshape(small, {small.size(-1)}), {x.size(-1)});
  }

  // Minus zero is the one addend that keeps a zero's sign.
  static Value no_bias(Network& into, Value x) { return full(into, -0.0, x.dtype(), {x.size(-1)}); }

  Value joined_operand(Network& into, const Values& operands) {
    if (is_shared(operands)) return replay(into, unbroadcast(operands[0]));
    Values parts;
    for (const Value x : operands) parts.push_back(by_columns(into, x));
    return concat(parts, 0);
  }

  // The layer that does to `whole` what the stage does to the one before it.
  Value joined_stage(Network& into, Value whole, const Values& before, const Values& stage) {
    const Type type = with_columns(stage[0], whole.size(-1));
    Values inputs;
    if (next_stage(before).empty()) {
      for (size_t i = 0; i < stage.size(); ++i)
        inputs.push_back(stage[i] == before[i] ? no_bias(into, stage[i])
                                               : by_columns(into, stage[i]->inputs[1]));
      return whole + broadcast(concat(inputs, 0), type.shape);
    }
    for (size_t i = 0; i < stage[0]->inputs.size(); ++i) {
      const Values operands = inputs_at(stage, i);
      inputs.push_back(operands == before ? whole : broadcast(joined_operand(into, operands), type.shape));
    }
    return into.add(stage[0]->op, inputs, type);
  }

  Value joined(Network& into, const Stages& stages) {
    const Values& products = stages[0];
    Values weights, biases;
    for (const Value x : products) {
      weights.push_back(replay(into, x->inputs[1]));
      biases.push_back(x->inputs.size() == 3 ? replay(into, x->inputs[2]) : no_bias(into, x));
    }
    Values inputs = {now_[products[0]->inputs[0]->id], joined_weights(weights)};
    if (!inputs[1]) return {};
    if (std::ranges::any_of(products, [](Value x) { return x->inputs.size() == 3; }))
      inputs.push_back(concat(biases, 0));
    Value whole = into.add(products[0]->op, inputs, with_columns(products[0], inputs[1].size(1)));
    for (size_t s = 1; s < stages.size(); ++s) whole = joined_stage(into, whole, stages[s - 1], stages[s]);
    return whole;
  }

  std::vector<bool> constant_;
  std::vector<Values> users_;
  Values now_;                  // the new layer for each old one, as far as that is known
  std::map<int, Stages> ends_;  // by the layers of their last stage
};

}  // namespace

std::unique_ptr<Network> merge_products(const Network& network) {
  Merger merger(network);
  return rewrite(network, [&](Network& into, const Layer& layer, const Values& in) {
    return layer.network == &network ? merger.rewritten(into, Value(&layer), in) : Value();
  });
}

std::unique_ptr<Network> split_gates(const Network& network) {
  const std::vector<Values> users = users_of(network);
  const auto is_half_of_row = [](Value x) {
    return x.as<op::Slice>() && x.as<op::Slice>()->steps.back() == 1 &&
           count_of(x.shape()) * 2 == count_of(x->inputs[0].shape()) &&
           x.size(-1) * 2 == x->inputs[0].size(-1);
  };
  const auto product_of = [](Value x) { return x.as<op::Reshape>() ? x->inputs[0] : x; };
  return rewrite(network, [&](Network& /*into*/, const Layer& layer, const Values& in) {
    const Value old(&layer);
    if (layer.network != &network || !old.as<op::Slice>() || old.rank() == 0 || !is_half_of_row(old))
      return Value();
    const Value whole = layer.inputs[0];
    const Value product = product_of(whole);
    const Values& halves = users[whole->id];
    if (!product.as<op::Matmul>() || product.rank() != 2 || !is_half(product.dtype()) ||
        !is_weight(product->inputs[1]) || product.size(1) != whole.size(-1) ||
        (product != whole && users[product->id].size() != 1))
      return Value();
    if (halves.size() != 2 || !std::ranges::all_of(halves, is_half_of_row) || mod(old.size(-1), 8) != 0 ||
        !meet_elementwise(halves, users) ||
        std::ranges::count(network.outputs, whole) + std::ranges::count(network.outputs, product) > 0)
      return Value();
    const Values& operands = product_of(in[0])->inputs;
    const auto half = [&](Value x) { return slice(x, -1, old.as<op::Slice>()->starts.back(), old.size(-1)); };
    return reshape(matmul(operands[0], half(operands[1]), operands.size() == 3 ? half(operands[2]) : Value()),
                   old.shape());
  });
}

}  // namespace kilnrt::passes
