#include "kilnrt/onnx/limits.h"

#include <algorithm>

#include "kilnrt/base/error.h"
#include "kilnrt/runtime/model.h"

namespace kilnrt::onnx {
namespace {

using Lines = std::vector<std::string>;

std::string place_of(const Origin& origin) {
  const std::string place = origin.source.empty() ? str("node '", origin.node, "'") : origin.source;
  return origin.target.empty() ? place : str(origin.target, " at ", place);
}

void list_ports(const Signature& signature, const Graph& graph, Lines& lines) {
  for (const Port& port : signature.inputs) {
    if (port.kind != Port::Kind::number) continue;
    lines.push_back(str("input '", port.name, "': a dynamic integer must be a tensor, or the size of one"));
  }
  for (const auto& [kind, tensors] : {std::pair("input", &graph.inputs), {"output", &graph.outputs}}) {
    for (const auto& [name, type, bytes] : *tensors) {
      // To TensorRT, int8 means quantized.
      if (type.dtype != DType::f64 && type.dtype != DType::i8 && type.dtype != DType::i16) continue;
      lines.push_back(str(kind, " '", name, "': TensorRT has no ", type.dtype, " ", kind, "s"));
    }
  }
}

// A guard that Python worked out in floats from the inputs' sizes is no assertion: where it fails, eager
// PyTorch takes another branch. It reaches the network as a Bind that reads no data.
void list_float_guards(const Network& network, Lines& lines) {
  std::vector<bool> reads_data(network.layers().size());
  for (const Layer& layer : network.layers()) {
    const Value x(&layer);
    reads_data[layer.id] = x.as<op::Input>() || x.as<op::State>() ||
                           std::ranges::any_of(layer.inputs, [&](Value in) { return reads_data[in->id]; });
    if (!x.as<op::Bind>() || reads_data[layer.id]) continue;
    for (const Guard& guard : network.guards()) {
      if (!depends_on(guard.condition, x.as<op::Bind>()->symbol)) continue;
      lines.push_back(str(guard.message, ": TensorRT has no float64 to check that with"));
    }
  }
}

void list_nodes(const Graph& graph, Lines& lines) {
  for (const Node& node : graph.nodes) {
    for (const auto& [name, value] : node.attributes) {
      if (const auto* nested = std::get_if<std::shared_ptr<Graph>>(&value)) list_nodes(**nested, lines);
    }
    if (!node.refusal.empty()) lines.push_back(str(place_of(*node.origin), ": ", node.refusal));
  }
}

}  // namespace

void refuse_any(const Signature& signature, const Network& network, const Graph& graph) {
  Lines lines;
  list_ports(signature, graph, lines);
  list_float_guards(network, lines);
  list_nodes(graph, lines);
  std::set<std::string> seen;
  std::erase_if(lines, [&](const std::string& line) { return !seen.insert(line).second; });
  require<UnsupportedError>(lines.empty(), "KilnRT cannot hand these to TensorRT exactly:\n  ",
                            join(lines, "\n  "));
}

std::set<std::string> unchecked_assertions(const Network& network, const Profile& profile) {
  std::set<std::string> messages;
  for_each_layer(network, [&](const Layer& layer) {
    if (const auto* check = Value(&layer).as<op::Check>()) messages.insert(check->message);
    if (layer.id != 0) return;
    for (const Guard& guard : layer.network->guards()) {
      const bool is_enforced = layer.network == &network && has_values(guard.condition, profile.min);
      if (!is_enforced) messages.insert(guard.message);
    }
  });
  return messages;
}

std::set<std::string> sizes_from_data(const Network& network) {
  std::set<std::string> places;
  for_each_layer(network, [&](const Layer& layer) {
    if (Value(&layer).as<op::Bind>()) places.insert(place_of(*layer.origin));
  });
  return places;
}

}  // namespace kilnrt::onnx
