#include "kilnrt/runtime/version.h"

#include <malloc.h>

#include <algorithm>

#include "kilnrt/base/error.h"
#include "kilnrt/optimize/optimize.h"
#include "kilnrt/plan/streaming.h"
#include "kilnrt/runtime/weights/loader.h"

namespace kilnrt {
namespace {

std::vector<StateInfo> states_of(const std::vector<Model>& models) {
  std::vector<StateInfo> states;
  std::set<const void*> seen;
  for (const Model& model : models) {
    for_each_layer(*model.network, [&](const Layer& layer) {
      const auto* state = std::get_if<op::State>(&layer.op);
      if (state && seen.insert(state->initial.data.get()).second)
        states.push_back({state->name, layer.type, state->initial});
    });
  }
  return states;
}

using Joins = std::map<const void*, std::vector<const void*>>;

// For each constant, the ones that it is concatenated with.
Joins joins_in(const Network& network) {
  Joins joins;
  for_each_layer(network, [&](const Layer& layer) {
    if (const auto* constant = std::get_if<op::Constant>(&layer.op)) joins[constant->bytes.data.get()];
    if (!std::holds_alternative<op::Concat>(layer.op)) return;
    std::vector<const void*> parts;
    for (Value part : layer.inputs) {
      while (part->inputs.size() == 1) part = part->inputs[0];
      if (const auto* constant = part.as<op::Constant>()) parts.push_back(constant->bytes.data.get());
    }
    if (parts.size() < 2) return;
    for (const void* part : parts) joins[part] = parts;
  });
  return joins;
}

// If not, a weight would be held in several forms.
bool join_alike(const std::vector<std::unique_ptr<Network>>& networks) {
  Joins all;
  for (const std::unique_ptr<Network>& network : networks) {
    for (const auto& [constant, parts] : joins_in(*network)) {
      if (all.try_emplace(constant, parts).first->second != parts) return false;
    }
  }
  return true;
}

// Otherwise the holes that weights leave stay with the process. It walks the heap, so small ones are let be.
void give_back_heap(size_t weight_bytes) {
  if (weight_bytes >= size_t{4} << 20) malloc_trim(0);
}

}  // namespace

Version::Version(std::vector<Model> held, const std::shared_ptr<Backend>& backend,
                 const EngineOptions& options)
    : models(std::move(held)),
      states(states_of(models)),
      keeps_weights_apart(options.keep_weights_apart),
      weight_budget(options.weight_budget),
      is_on_cpu_(options.device.is_cpu()) {
  const auto announce = [&](std::string_view part) {
    if (options.progress) options.progress(part);
  };
  announce("optimizing");
  const std::vector<std::unique_ptr<Network>> networks = optimize_all(*backend);
  announce("compiling");
  for (const HeldTensor* tensor : held_constants(models)) {
    if (const size_t size = tensor->place().size; !is_on_cpu_ && size >= least_streamed_bytes)
      streamable_bytes += size;
  }
  require<InputError>(!options.share_weights || weight_budget.value_or(SIZE_MAX) >= streamable_bytes,
                      "shared weights stay where the caller has them, so they cannot be streamed");
  // What is folded depends on the precision of products too.
  WeightLoader loader(*backend,
                      str(options.device, options.backend.tf32_matmul ? "+matmul" : "",
                          options.backend.tf32_convolution ? "+convolution" : ""),
                      {weight_budget.value_or(SIZE_MAX), streamable_bytes});
  for (const std::unique_ptr<Network>& network : networks) {
    const auto executable = std::make_shared<Executable>(*network, backend, loader);
    Method& method = methods.emplace_back(executable, !options.device.is_cpu());
    for (const kernel::Buffer* state : executable->states())
      method.states.push_back(std::ranges::find(states, state->bytes, &StateInfo::initial) - states.begin());
  }
  for (const HeldTensor* tensor : held_constants(models)) {
    loader.settle(*tensor);
    weight_bytes_ += tensor->place().size;
  }
  Copies::forget_freed();
  give_back_heap(weight_bytes_);
}

Version::~Version() {
  methods.clear();
  models.clear();
  give_back_heap(weight_bytes_);
}

std::unique_ptr<Network> Version::optimized(size_t method) const {
  // The CPU scales sums in registers, and so holds each filter once.
  return optimize(*models[method].network, {.may_copy_weights = !keeps_weights_apart,
                                            .may_scale_filters = !is_on_cpu_,
                                            .may_slice_weights = !is_on_cpu_});
}

std::vector<std::unique_ptr<Network>> Version::optimize_all(const Backend& backend) {
  const auto all = [&] {
    std::vector<std::unique_ptr<Network>> networks;
    for (size_t method = 0; method < models.size(); ++method) networks.push_back(optimized(method));
    return networks;
  };
  // The CPU packs its matrices anyway, so joining them first costs it no memory.
  keeps_weights_apart |= std::ranges::any_of(held_constants(models), [&](const HeldTensor* tensor) {
    const Location location = tensor->location();
    return tensor->is_shared() && location.address && !location.on_host && backend.can_read(location);
  });
  std::vector<std::unique_ptr<Network>> networks = all();
  if (keeps_weights_apart || networks.size() == 1 || join_alike(networks)) return networks;
  keeps_weights_apart = true;
  return all();
}

}  // namespace kilnrt
