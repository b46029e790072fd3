#include "kilnrt/runtime/model.h"

#include <cstring>

#include "kilnrt/base/error.h"
#include "kilnrt/network/rewrite.h"

namespace kilnrt {
namespace {

using Named = Weights::value_type;

// The replacement for each group of tied weights.
std::map<std::string, const Named*> by_group(const Model& model, const Weights& replacements) {
  std::map<std::string, const Named*> groups;
  for (const Named& named : replacements) {
    const auto& [name, tensor] = named;
    const auto known = model.weights.find(name);
    require<InputError>(known != model.weights.end(), "the model has no weight named '", name, "'");
    const Type type{tensor.dtype, {tensor.shape.begin(), tensor.shape.end()}};
    require<InputError>(type == known->second.type, "weight '", name, "': expected ", known->second.type,
                        ", got ", type);
    const auto& [first_name, first] = *groups.try_emplace(known->second.group, &named).first->second;
    const bool agree =
        first.data == tensor.data || std::memcmp(first.data.get(), tensor.data.get(), tensor.bytes()) == 0;
    require<InputError>(agree, "weights '", first_name, "' and '", name,
                        "' are tied, but their new values differ");
  }
  return groups;
}

}  // namespace

void for_each_layer(const Network& network, const std::function<void(const Layer&)>& visit) {
  for (const Layer& layer : network.layers()) {
    visit(layer);
    if (const auto* branch = std::get_if<op::If>(&layer.op)) {
      for_each_layer(*branch->then_branch, visit);
      for_each_layer(*branch->else_branch, visit);
    } else if (const auto* loop = std::get_if<op::While>(&layer.op)) {
      for_each_layer(*loop->condition, visit);
      for_each_layer(*loop->body, visit);
    }
  }
}

Model Model::from(const Program& program, const ConvertOptions& options) {
  Converted converted = convert(program, options);
  Model model{std::move(converted.network), std::move(converted.signature)};
  std::map<std::pair<const void*, std::string>, std::string> groups;
  for (const auto& [name, weight] : program.weights) {
    const auto group = groups.try_emplace({weight.bytes.data.get(), str(weight.type)}, name).first;
    model.weights[name] = {weight.type, group->second};
  }
  return model;
}

Model Model::from(std::shared_ptr<const Network> network) {
  Model model{std::move(network)};
  for (const Value input : model.network->inputs()) {
    model.signature.inputs.push_back({Port::Kind::tensor, input.as<op::Input>()->name});
  }
  for (size_t port = 0; port < model.network->outputs.size(); ++port) {
    model.signature.outputs.push_back({Port::Kind::tensor, str("output_", port)});
  }
  for_each_layer(*model.network, [&](const Layer& layer) {
    std::string name;
    if (const auto* constant = std::get_if<op::Constant>(&layer.op)) name = constant->name;
    if (const auto* state = std::get_if<op::State>(&layer.op)) name = state->name;
    if (!name.empty()) model.weights[name] = {layer.type, name};
  });
  return model;
}

Model Model::with(const Weights& replacements) const {
  const std::map<std::string, const Named*> groups = by_group(*this, replacements);
  const auto replace = [&](const std::string& name, Bytes& bytes) {
    const auto known = weights.find(name);
    const auto group = known == weights.end() ? groups.end() : groups.find(known->second.group);
    if (group == groups.end()) return false;
    const HostTensor& tensor = group->second->second;
    bytes = {tensor.data, tensor.bytes()};
    return true;
  };
  Model changed = *this;
  changed.network = rewrite(*network, [&](Network& into, const Layer& layer, const Values&) {
    Op op = layer.op;
    bool is_new = false;
    if (auto* constant = std::get_if<op::Constant>(&op)) is_new = replace(constant->name, constant->bytes);
    if (auto* state = std::get_if<op::State>(&op)) is_new = replace(state->name, state->initial);
    return is_new ? into.add(std::move(op), {}, layer.type) : Value();
  });
  return changed;
}

}  // namespace kilnrt
