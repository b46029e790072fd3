// Text generation, as docs/generation.md describes it. Any number of threads may use a generator at once.
#pragma once

#include "kilnrt/runtime/engine.h"

#pragma GCC visibility push(default)
namespace kilnrt {

using Tokens = std::vector<int64_t>;

struct Request {
  Tokens prompt;                            // for an encoder-decoder model, the encoder's input
  std::optional<HostTensor> features = {};  // in its place, for an encoder that takes float32
  int64_t max_new_tokens = 64;
  double temperature = 0;  // 0 is greedy
  int64_t top_k = 0;       // 0 keeps all
  double top_p = 1;
  std::optional<uint64_t> seed = {};       // by default a new one
  std::optional<Tokens> stop_tokens = {};  // by default the model's
};

struct GeneratorStatus {
  int64_t max_length, max_batch, vocabulary, page_size;
  int64_t pages, free_pages;  // those that only hold a prefix for reuse are free
  int64_t running, waiting;   // requests
  int64_t steps, computed_tokens, reused_tokens;
};

class Generation;

// A handle. The generator and its cache last while any handle or Generation does.
class Generator {
 public:
  // Allocates a cache. Throws InputError unless the engine is one that kilnrt.compile_generator built.
  explicit Generator(const Engine& engine);

  // Queues a request, or throws InputError. Steps are run by the threads that wait for tokens.
  Generation start(Request request);
  GeneratorStatus status() const;

 private:
  friend class Generation;
  class Core;

  std::shared_ptr<Core> core_;
};

// The tokens of one request. Destroying it ends the request, and frees its pages.
class Generation {
 public:
  Generation(Generation&&) noexcept;
  Generation& operator=(Generation&&) noexcept;
  ~Generation();

  // Waits for a token. There is none after a stop token, max_new_tokens, or the generator's max_length.
  std::optional<int64_t> next();

 private:
  friend class Generator;
  struct Claim;

  explicit Generation(std::unique_ptr<Claim> claim);

  std::unique_ptr<Claim> claim_;
};

}  // namespace kilnrt
#pragma GCC visibility pop
