#include "kilnrt/runtime/model.h"

#include "kilnrt/base/error.h"
#include "kilnrt/runtime/methods.h"

namespace kilnrt {
namespace {

// A nested graph numbers its nodes afresh, so a name that two submodules have says nothing.
void find_modules(const aten::Graph& graph, std::map<std::string, std::string>& modules) {
  for (const aten::Node& node : graph.nodes) {
    std::string& module = modules.try_emplace(node.name, node.module).first->second;
    if (module != node.module) module.clear();
    for (const auto& [name, argument] : node.arguments) {
      if (argument.graph) find_modules(*argument.graph, modules);
    }
  }
}

std::vector<Submodule> submodules_of(const Program& program) {
  std::map<std::string, std::string> modules;
  find_modules(program.graph, modules);
  std::map<std::string, std::vector<std::string>> nodes;
  for (const auto& [node, module] : modules) {
    if (!module.empty()) nodes[module].push_back(node);
  }
  std::vector<Submodule> submodules;
  for (const auto& [path, names] : nodes) submodules.push_back({path, names});
  return submodules;
}

}  // namespace

WeightBytes weight_bytes(const Weights& weights) {
  WeightBytes all;
  for (const auto& [name, tensor] : weights)
    all[name] = {{tensor.dtype, {tensor.shape.begin(), tensor.shape.end()}}, {tensor.data, tensor.bytes()}};
  return all;
}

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
  model.submodules = submodules_of(program);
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
  return replace_weights({*this}, weight_bytes(replacements)).front();
}

}  // namespace kilnrt
