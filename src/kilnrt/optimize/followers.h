// What follows a product closely enough to be its epilogue. `users` is what users_of gives.
#pragma once  // internal

#include <set>

#include "kilnrt/network/network.h"

namespace kilnrt::passes {

// The elementwise layers that soon follow x.
std::set<int> elementwise_followers(Value x, const std::vector<Values>& users);

// Results that meet element by element, as a gate's do, meet for free in the last product's epilogue.
bool meet_elementwise(const Values& products, const std::vector<Values>& users);

}  // namespace kilnrt::passes
