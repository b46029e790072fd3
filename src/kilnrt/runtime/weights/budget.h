// Shares out the device's memory among the weights of all methods. Those that get none are streamed.
#pragma once  // internal

#include "kilnrt/runtime/weights/copies.h"

namespace kilnrt {

class WeightBudget {
 public:
  WeightBudget() = default;  // without a limit
  // `total` is about what the streamable weights take.
  WeightBudget(size_t limit, size_t total) : limit_(limit), total_(total) {}

  // The plan, with its weights placed and with steps that fetch those on the host.
  Plan apply(Plan plan);
  bool keeps_on_host(const Digest& weight) const;

 private:
  bool decide(const Digest& weight, size_t size);

  size_t limit_ = 0, total_ = 0;
  size_t seen_ = 0, resident_ = 0;
  std::map<Digest, bool> on_host_;
};

}  // namespace kilnrt
