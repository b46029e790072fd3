// From a command's arguments to an engine and its inputs.
#pragma once

#include "kilnrt/cli/commands.h"
#include "kilnrt/runtime/engine.h"

namespace kilnrt::cli {

// Shows progress on the standard error, if loading and `tune` take long.
std::unique_ptr<Engine> open_engine(const Arguments& arguments,
                                    const std::function<void(Engine&)>& tune = {});

// The inputs' types, with no data. Sizes that `shapes` leave open are those that the engine was tuned
// for, or else the smallest allowed, but not 0.
std::vector<HostTensor> choose_shapes(const Engine& engine, const std::vector<std::string>& shapes);
// Options such as NAME=1x3x224x224, by the names of the network's inputs.
std::map<std::string, std::vector<int64_t>> named_shapes(const Model& model,
                                                         const std::vector<std::string>& shapes);
// Floats are normally distributed and flags are true. Integers are 0, the one index that is always valid.
std::vector<HostTensor> generate_inputs(const std::vector<HostTensor>& types);

}  // namespace kilnrt::cli
