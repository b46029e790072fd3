#include "kilnrt/optimize/followers.h"

namespace kilnrt::passes {

std::set<int> elementwise_followers(Value x, const std::vector<Values>& users) {
  constexpr size_t most = 24;
  std::set<int> found;
  for (Values pending = {x}; !pending.empty() && found.size() < most;) {
    const Value next = pending.back();
    pending.pop_back();
    for (const Value user : users[next->id]) {
      if ((user.as<op::Map>() || user.as<op::Reshape>()) && found.insert(user->id).second)
        pending.push_back(user);
    }
  }
  return found;
}

bool meet_elementwise(const Values& products, const std::vector<Values>& users) {
  std::set<int> seen;
  for (const Value product : products) {
    for (const int follower : elementwise_followers(product, users)) {
      if (!seen.insert(follower).second) return true;
    }
  }
  return false;
}

}  // namespace kilnrt::passes
