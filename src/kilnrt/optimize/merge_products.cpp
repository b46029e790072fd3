// Joins the weights of products that share their left operand.
#include <algorithm>
#include <set>

#include "kilnrt/network/quantized.h"
#include "kilnrt/network/rewrite.h"
#include "kilnrt/optimize/passes.h"

namespace kilnrt::passes {
namespace {

bool is_map(Value x, Fn fn) { return x.as<op::Map>() && x.as<op::Map>()->fn == fn; }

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
  return !users[x->id].empty() &&
         std::ranges::all_of(users[x->id], [](Value user) { return user.as<op::Map>() != nullptr; }) &&
         std::ranges::none_of(elementwise_followers(product, users), [&](int id) {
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

// The same layers in another network. It is for constants, which can be made anywhere.
Value replay(Network& into, Value x) {
  Values inputs;
  for (const Value input : x->inputs) inputs.push_back(replay(into, input));
  return into.add(x->op, inputs, x.type());
}

// A weight seen through views and casts, which is cheap to replay.
bool is_weight(Value x) {
  while (x->inputs.size() == 1 &&
         (x.as<op::Permute>() || x.as<op::Reshape>() || x.as<op::Slice>() || is_map(x, Fn::cast))) {
    x = x->inputs[0];
  }
  return x.as<op::Constant>() != nullptr;
}

}  // namespace

std::unique_ptr<Network> merge_products(const Network& network) {
  const std::vector<bool> constant = constant_layers(network);
  const std::vector<Values> users = users_of(network);
  const auto is_projection = [&](Value x) {
    return x.as<op::Matmul>() && x.rank() == 2 && !is_narrow_product(*x) && !constant[x->inputs[0]->id] &&
           std::all_of(x->inputs.begin() + 1, x->inputs.end(),
                       [&](Value w) { return constant[w->id] && is_weight(w) && users[w->id].size() == 1; });
  };
  return rewrite(network, [&](Network& into, const Layer& layer, const Values& in) {
    const Value old(&layer);
    if (layer.network != &network || !is_projection(old)) return Value();
    Values siblings = users[layer.inputs[0]->id];
    std::erase_if(siblings, [&](Value x) { return !is_projection(x); });
    siblings = companions(old, siblings);
    if (meet_elementwise(siblings, users)) return Value();
    std::erase_if(siblings, [&](Value x) { return wants_own_epilogue(x, users); });
    if (siblings.size() < 2 || std::ranges::find(siblings, old) == siblings.end()) return Value();
    const bool has_bias = std::ranges::any_of(siblings, [](Value x) { return x->inputs.size() == 3; });
    Values weights;
    Values biases;
    Expr start = 0;
    for (const Value x : siblings) {
      weights.push_back(replay(into, x->inputs[1]));
      // Minus zero is the one addend that keeps a zero's sign.
      biases.push_back(x->inputs.size() == 3 ? replay(into, x->inputs[2])
                                             : full(into, -0.0, x.dtype(), {x.size(1)}));
      if (x->id < layer.id) start = start + x.size(1);
    }
    // Each sibling builds the same product, and the network keeps one.
    return slice(matmul(in[0], concat(weights, 1), has_bias ? concat(biases, 0) : Value()), 1, start,
                 old.size(1));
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
