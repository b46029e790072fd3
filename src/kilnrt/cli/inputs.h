// From the files on a command line to a model's inputs.
#pragma once

#include "kilnrt/runtime/engine.h"

namespace kilnrt::cli {

// The ports that stand for the network's inputs, and their names.
std::vector<Port> ports_of(const Model& model);
std::vector<std::string> names_of(const std::vector<Port>& ports);

// Each argument is NAME=FILE, an .npz file of named arrays, or a file for the next input in order.
std::vector<HostTensor> read_inputs(const Engine& engine, const std::vector<std::string>& arguments);

}  // namespace kilnrt::cli
