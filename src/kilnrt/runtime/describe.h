// What an engine takes, gives and does, for people and for bindings.
#pragma once

#include "kilnrt/runtime/engine.h"

namespace kilnrt {

// A JSON object, with the fields that docs/cli.md lists.
std::string describe(const Engine& engine);

// The flow of data between the plan's steps, in Graphviz's language.
std::string draw(const Plan& plan);

}  // namespace kilnrt
