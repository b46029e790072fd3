// Writes a model for Triton Inference Server, as docs/serving.md describes it.
#pragma once  // internal

#include "kilnrt/runtime/engine.h"

#pragma GCC visibility push(default)
namespace kilnrt::serving {

// Throws Error unless the folder is new, is empty, or holds a model that KilnRT wrote.
void check_triton_folder(const std::string& folder);

// Gives the JSON object that `kilnrt build --target triton --json` prints. A `max_batch_size` of 0 turns
// batching off. Any other is an InputError if the model's requests cannot be joined.
std::string write_triton_model(const Engine& engine, const std::string& folder,
                               std::optional<int64_t> max_batch_size = {});

}  // namespace kilnrt::serving
#pragma GCC visibility pop
