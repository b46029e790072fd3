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
      constexpr DType lacking[] = {DType::f64, DType::i8,  DType::i16,    DType::u16,
                                   DType::u32, DType::u64, DType::f8e4m3, DType::f8e5m2};
      if (std::ranges::count(lacking, type.dtype) == 0) continue;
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

struct SizeLimit {
  Expr size;
  int64_t most;
  std::string rule;
};

std::optional<SizeLimit> size_limit_of(Value x) {
  constexpr int64_t most_sorted = 3840, most_pairs = int64_t{1} << 28;
  if (const auto* a = x.as<op::Sort>()) {
    return SizeLimit{x.size(a->axis), most_sorted, str("TensorRT sorts at most ", most_sorted, " elements")};
  }
  if (const auto* a = x.as<op::Scatter>(); a && a->combine) {
    return SizeLimit{count_of(x.shape()) * count_of(x->inputs[3].shape()), most_pairs,
                     str("TensorRT has no scatter that accumulates, and comparing every update with every ",
                         "element is done for at most ", most_pairs, " pairs")};
  }
  return {};
}

struct SizeFindings {
  Lines broken, unbounded;
};

// A limit must hold at the profile's largest shapes. Without any, it must at least hold at the optimal ones.
SizeFindings check_sizes(const Network& network, const Profile& profile) {
  SizeFindings found;
  for_each_layer(network, [&](const Layer& layer) {
    const std::optional<SizeLimit> limit = size_limit_of(Value(&layer));
    if (!limit || profile.ensures(1 - less(limit->most, limit->size))) return;
    const Expr& size = limit->size;
    const auto is_open = [&](const Expr& symbol) { return profile.largest(symbol) == Range::unbounded; };
    const bool is_bounded =
        profile.largest(size) != Range::unbounded || std::ranges::none_of(symbols_of(size), is_open);
    const int64_t usual = has_values(size, profile.opt) ? evaluate(size, profile.opt) : size.range().min;
    const int64_t reached = is_bounded ? profile.largest(size) : usual;
    const std::string rule = str(place_of(*layer.origin), ": ", limit->rule);
    if (reached <= limit->most) {
      found.unbounded.push_back(str(rule, ", and ", size, " has no maximum"));
    } else if (size.is_constant()) {
      found.broken.push_back(str(rule, ", not ", size));
    } else {
      found.broken.push_back(str(rule, ", but ", size, " may be ", reached,
                                 ": lower the maximum in the export, or by --max-shape or kilnrt.Input"));
    }
  });
  return found;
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

void refuse_any(const Signature& signature, const Network& network, const Profile& profile,
                const Graph& graph) {
  Lines lines = check_sizes(network, profile).broken;
  list_ports(signature, graph, lines);
  list_float_guards(network, lines);
  list_nodes(graph, lines);
  std::set<std::string> seen;
  std::erase_if(lines, [&](const std::string& line) { return !seen.insert(line).second; });
  require<UnsupportedError>(lines.empty(), "KilnRT cannot hand these to TensorRT exactly:\n  ",
                            join(lines, "\n  "));
}

std::set<std::string> unchecked_limits(const Network& network, const Profile& profile) {
  const Lines lines = check_sizes(network, profile).unbounded;
  return {lines.begin(), lines.end()};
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
