// Whether a server may join requests along their first axis, and split the results again.
#pragma once  // internal

#include "kilnrt/runtime/model.h"

namespace kilnrt::serving {

struct Batching {
  int64_t max_size = 0;  // 0 if requests must run one by one
  std::string obstacle;  // and then why
};

// It allows batches only where it can prove that a row of the results depends on the same row of the inputs
// alone, and not on where that is or how many there are. `limit` is the largest batch that is wanted.
Batching batching_of(const Model& model, std::optional<int64_t> limit);

}  // namespace kilnrt::serving
