#include "kilnrt/network/network.h"

#include <algorithm>

#include "kilnrt/base/error.h"

namespace kilnrt {
namespace {

size_t hash_of(const Layer& layer) {
  size_t hash = layer.op.index() * 16 + static_cast<size_t>(layer.type.dtype);
  const auto mix = [&](size_t value) { hash = hash * 1000003 + value; };
  for (const Value input : layer.inputs) mix(input->id);
  for (const Expr& size : layer.type.shape) mix(size.hash());
  const Value value(&layer);
  if (const auto* constant = value.as<op::Constant>())
    mix(std::hash<const void*>{}(constant->bytes.data.get()));
  if (const auto* literal = value.as<op::Literal>()) mix(std::hash<double>{}(literal->value.as_double()));
  if (const auto* slice = value.as<op::Slice>()) {
    for (const Expr& start : slice->starts) mix(start.hash());
  }
  return hash;
}

// Two of these are different things even when they look alike.
bool has_identity(const Op& op) {
  return std::holds_alternative<op::Input>(op) || std::holds_alternative<op::State>(op) ||
         std::holds_alternative<op::Call>(op);
}

}  // namespace

Value Network::add(Op op, Values inputs, Type type) {
  Layer layer{std::move(op), std::move(inputs), std::move(type), origin, static_cast<int>(layers_.size()),
              this};
  verify(layer);
  const size_t hash = hash_of(layer);
  if (!has_identity(layer.op)) {
    for (auto [it, end] = by_hash_.equal_range(hash); it != end; ++it) {
      const Layer& twin = *it->second;
      if (twin.op == layer.op && twin.inputs == layer.inputs && twin.type == layer.type) return it->second;
    }
  }
  const Value value(&layers_.emplace_back(std::move(layer)));
  by_hash_.emplace(hash, value);
  if (value.as<op::Input>()) inputs_.push_back(value);
  return value;
}

void Network::guard(const Expr& condition, const std::string& message) {
  require(condition != 0, message);
  const bool known = std::ranges::find(guards_, condition, &Guard::condition) != guards_.end();
  if (!condition.is_constant() && !known) guards_.push_back({condition, message});
}

}  // namespace kilnrt
