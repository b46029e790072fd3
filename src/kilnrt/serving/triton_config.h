// A model's config.pbtxt. python/kilnrt/serving keeps the other side of what it promises.
#pragma once  // internal

#include "kilnrt/runtime/engine.h"
#include "kilnrt/serving/batching.h"

namespace kilnrt::serving {

struct TritonConfig {
  struct Tensor {
    std::string name;
    std::string datatype;       // as clients spell it, such as FP32
    std::vector<int64_t> dims;  // without the batch; -1 varies
    bool is_optional = false;
  };

  static TritonConfig of(const Engine& engine, std::optional<int64_t> max_batch_size);
  std::string text() const;

  std::string_view kind;  // "stateless", "sequences" or "generator"
  std::vector<Tensor> inputs, outputs;
  Batching batching;
  bool is_on_gpu;
  bool needs_host_inputs = false;  // to read, reshape or copy them before a call
};

}  // namespace kilnrt::serving
