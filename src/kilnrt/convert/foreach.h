// The _foreach_ operators, which apply an ordinary one to each tensor of a list.
#pragma once  // internal

#include "kilnrt/program/program.h"

namespace kilnrt {

// The calls that the node stands for, in order. Nothing if it is no such operator, or not one that is known.
std::optional<std::vector<aten::Node>> calls_of_foreach(const aten::Node& node);

}  // namespace kilnrt
