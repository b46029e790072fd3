#include "kilnrt/network/rewrite.h"

#include <algorithm>
#include <set>

#include "kilnrt/base/hooks.h"

namespace kilnrt {
namespace {

bool has_effect(const Layer& layer) {
  return std::holds_alternative<op::Bind>(layer.op) || std::holds_alternative<op::Check>(layer.op) ||
         std::holds_alternative<op::Input>(layer.op) || std::holds_alternative<op::Call>(layer.op);
}

bool has_symbolic_attribute(Value x) {
  if (const auto* slice = x.as<op::Slice>()) return !is_static(slice->starts) || !is_static(slice->steps);
  if (const auto* pad = x.as<op::Pad>()) return !is_static(pad->before);
  const auto* pool = x.as<op::Pool>();
  return pool && std::ranges::any_of(pool->windows, [](const op::Window& w) {
           return !is_static({w.size, w.stride, w.before, w.dilation});
         });
}

Op with_nested_rewritten(Op op, const Rule& rule) {
  if (auto* branch = std::get_if<op::If>(&op)) {
    *branch = {rewrite(*branch->then_branch, rule), rewrite(*branch->else_branch, rule)};
  } else if (auto* loop = std::get_if<op::While>(&op)) {
    *loop = {rewrite(*loop->condition, rule), rewrite(*loop->body, rule)};
  }
  return op;
}

}  // namespace

std::vector<bool> live_layers(const Network& network) {
  std::vector<bool> live(network.layers().size());
  for (const Value output : network.outputs) live[output->id] = true;
  for (const Update& update : network.updates) live[update.target->id] = live[update.value->id] = true;
  for (auto layer = network.layers().rbegin(); layer != network.layers().rend(); ++layer) {
    if (has_effect(*layer)) live[layer->id] = true;
    if (!live[layer->id]) continue;
    for (const Value input : layer->inputs) live[input->id] = true;
  }
  return live;
}

std::vector<Values> users_of(const Network& network) {
  const std::vector<bool> live = live_layers(network);
  std::vector<Values> users(live.size());
  for (const Layer& layer : network.layers()) {
    if (!live[layer.id]) continue;
    for (const Value input : layer.inputs) users[input->id].emplace_back(&layer);
  }
  return users;
}

bool depends_on(Value x, Value source) {
  std::set<int> seen;
  for (Values open = {x}; !open.empty();) {
    const Value at = open.back();
    open.pop_back();
    if (at == source) return true;
    if (at->id > source->id && seen.insert(at->id).second)
      open.insert(open.end(), at->inputs.begin(), at->inputs.end());
  }
  return false;
}

std::vector<bool> constant_layers(const Network& network) {
  std::vector<bool> constant(network.layers().size());
  for (const Layer& layer : network.layers()) {
    const Value x(&layer);
    const bool fixed_source = x.as<op::Constant>() || x.as<op::Literal>() || x.as<op::Iota>();
    const bool needs_host = x.as<op::If>() || x.as<op::While>() || x.as<op::Call>();
    constant[layer.id] = (fixed_source || !layer.inputs.empty()) && !needs_host && !x.as<op::Dequantize>() &&
                         is_static(x.shape()) && !has_symbolic_attribute(x) &&
                         std::ranges::all_of(layer.inputs, [&](Value input) { return constant[input->id]; });
  }
  return constant;
}

std::unique_ptr<Network> rewrite(const Network& network, const Rule& rule) {
  auto result = std::make_unique<Network>();
  for (const Guard& guard : network.guards()) result->guard(guard.condition, guard.message);
  const std::vector<bool> live = live_layers(network);
  Values replacements(live.size());
  for (const Layer& layer : network.layers()) {
    check_interrupt();
    if (!live[layer.id]) continue;
    Values inputs;
    for (const Value input : layer.inputs) inputs.push_back(replacements[input->id]);
    result->origin = layer.origin;
    const Value replacement = has_effect(layer) ? Value() : rule(*result, layer, inputs);
    replacements[layer.id] =
        replacement ? replacement : result->add(with_nested_rewritten(layer.op, rule), inputs, layer.type);
  }
  for (const Value output : network.outputs) result->outputs.push_back(replacements[output->id]);
  for (const Update& update : network.updates) {
    result->updates.push_back({replacements[update.target->id], replacements[update.value->id]});
  }
  return result;
}

}  // namespace kilnrt
