// What an engine takes, gives and does, for people and for bindings.
#pragma once

#include "kilnrt/runtime/engine.h"

#pragma GCC visibility push(default)
namespace kilnrt {

// `what` is "network", "optimized", "plan", "dot", or "json" for the object that docs/cli.md describes.
std::string describe(const Engine& engine, std::string_view what);

// The flow of data between the plan's steps, in Graphviz's language.
std::string draw(const Plan& plan);

}  // namespace kilnrt
#pragma GCC visibility pop
