// A network, with all else that an engine needs to be called, saved and refitted, on any device.
#pragma once

#include "kilnrt/convert/convert.h"
#include "kilnrt/runtime/tensor.h"

#pragma GCC visibility push(default)
namespace kilnrt {

// By their keys in the state dict.
using Weights = std::map<std::string, HostTensor>;

// The same, with bytes that may be elsewhere.
using WeightBytes = std::map<std::string, aten::Weight>;
// It shares the tensors' memory.
WeightBytes weight_bytes(const Weights& weights);

struct WeightInfo {
  Type type;
  std::string group;  // the first name of all those that are tied to this one
};

// The graph's nodes that lie directly in one of the model's submodules.
struct Submodule {
  std::string path;
  std::vector<std::string> nodes;
};

struct Model {
  std::shared_ptr<const Network> network;
  Signature signature;
  // Also those that the network does not use, so that a whole state dict can be refitted.
  std::map<std::string, WeightInfo> weights;
  std::string name = "forward";  // as a method of an engine
  std::vector<Submodule> submodules = {};
  // The inputs that an engine had last been prepared for when it was saved, if their sizes can vary.
  std::vector<Type> tuned_for = {};

  static Model from(const Program& program, const ConvertOptions& options = {});
  // For a network that was built by hand: it takes its inputs in order, and gives a tuple.
  static Model from(std::shared_ptr<const Network> network);

  // The model with some constants and initial states replaced. It shares the tensors' memory. Throws
  // InputError for an unknown name, another type, or different values for tied weights.
  Model with(const Weights& replacements) const;
};

// Visits the layers of a network and of those nested in it.
void for_each_layer(const Network& network, const std::function<void(const Layer&)>& visit);

}  // namespace kilnrt
#pragma GCC visibility pop
