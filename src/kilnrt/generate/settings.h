// What a generator's engine says of itself. python/kilnrt/pytorch/generation/methods.py writes it.
#pragma once  // internal

#include "kilnrt/generate/generator.h"

namespace kilnrt::generation {

bool is_generator(const Engine& engine);

struct Settings {
  // Throws InputError if the engine is no generator's.
  static Settings of(const Engine& engine);

  // Throws InputError if the request cannot be served.
  void check(const Request& request) const;
  int64_t pages_for(int64_t tokens) const { return (tokens + page_size - 1) / page_size; }
  bool has_encoder() const { return max_source_length > 0; }

  int64_t page_size = 0, pages = 0;  // page 0, which takes the writes of padding, is one more
  int64_t max_length = 0, max_batch = 0, chunk_size = 0, vocabulary = 0;
  int64_t small_top_k = 0;  // the largest that sample_top_k takes
  int64_t max_source_length = 0, source_vocabulary = 0;
  // A decoder starts from `start_tokens`, and may choose more of its own prompt, such as a language.
  int64_t chosen_start_tokens = 0;
  Tokens start_tokens, stop_tokens;
  std::vector<int64_t> feature_shape;  // empty for an encoder that takes tokens
};

}  // namespace kilnrt::generation
