#include <algorithm>

#include "kilnrt/network/builder.h"
#include "kilnrt/network/rewrite.h"
#include "kilnrt/onnx/restrict.h"
#include "kilnrt/runtime/engine.h"

namespace kilnrt::onnx {
namespace {

bool is_view(Value x) { return x.as<op::Reshape>() || x.as<op::Permute>() || x.as<op::Broadcast>(); }

// Copies the network's constant layers into `work`, and makes outputs of those that the rest reads.
void collect(const Network& network, Network& work, std::map<const Layer*, size_t>& ports) {
  const std::vector<bool> constant = constant_layers(network), live = live_layers(network);
  std::vector<bool> is_read(live.size());
  for (const Value output : network.outputs) is_read[output->id] = true;
  for (const Update& update : network.updates) is_read[update.value->id] = true;
  for (auto layer = network.layers().rbegin(); layer != network.layers().rend(); ++layer) {
    const bool stays = constant[layer->id] ? is_read[layer->id] && is_view(Value(&*layer)) : live[layer->id];
    for (const Value input : layer->inputs) is_read[input->id] = is_read[input->id] || stays;
  }

  Values copies(live.size());
  for (const Layer& layer : network.layers()) {
    if (!live[layer.id] || !constant[layer.id]) continue;
    Values inputs;
    for (const Value input : layer.inputs) inputs.push_back(copies[input->id]);
    work.origin = layer.origin;
    copies[layer.id] = work.add(layer.op, inputs, layer.type);
    if (!is_read[layer.id] || inputs.empty() || is_view(Value(&layer))) continue;
    ports[&layer] = work.outputs.size();
    work.outputs.push_back(copies[layer.id]);
  }
}

}  // namespace

std::unique_ptr<Network> fold_weights(const Network& network) {
  const auto work = std::make_shared<Network>();
  std::map<const Layer*, size_t> ports;
  for_each_layer(network, [&](const Layer& layer) {
    if (layer.id == 0) collect(*layer.network, *work, ports);
  });
  const std::vector<HostTensor> results = Engine({work}, {}).run({});
  return rewrite(network, [&](Network& into, const Layer& layer, const Values& /*inputs*/) {
    if (!ports.contains(&layer)) return Value();
    const HostTensor& result = results[ports.at(&layer)];
    if (count_of(layer.type.shape) == 1) {
      return full(into, Scalar::read(result.dtype, result.data.get()), result.dtype, layer.type.shape);
    }
    return constant(into, {result.data, result.bytes()}, layer.type);
  });
}

}  // namespace kilnrt::onnx
