// Runs steps on an engine's methods. It owns the cache.
#pragma once  // internal

#include "kilnrt/generate/scheduler.h"

namespace kilnrt::generation {

// One thread uses it at a time. At most two steps may be launched and not yet collected.
class Runner {
 public:
  Runner(const Engine& engine, Settings settings);
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner();

  // Whether the device works while the host goes on.
  bool runs_behind() const { return runs_behind_; }
  void launch(const Step& step);
  // Waits for the oldest step, and gives a token for each of its rows.
  Tokens collect();

 private:
  // An engine may have a quicker form of a method for one row.
  struct Method {
    Method(const Engine& engine, const std::string& name);
    Engine& operator[](int64_t rows) { return rows == 1 ? one : any; }

    Engine any, one;
  };

  // A step's tokens, in the host's memory. The sampler writes them there, as a copy between steps would hold
  // a GPU up for longer than a greedy choice takes.
  struct Flight {
    Memory chosen;
    std::unique_ptr<Fence> fence;
    size_t rows = 0;
  };

  Flight& flight_of(size_t step) { return flights_[step % flights_.size()]; }
  void encode(const Row& row);
  Method& sampler_for(const Step& step);
  // `inputs` are followed by the cache.
  void run_on_cache(Engine& method, std::vector<TensorView> inputs);

  Settings settings_;
  Backend& backend_;
  bool runs_behind_;
  Engine step_, encode_;
  Method decode_, greedy_, sample_, sample_top_k_, sample_top_p_, sample_any_;
  std::vector<HostTensor> cache_;  // on the device
  DType logits_dtype_;
  size_t input_bytes_, logits_bytes_;
  Memory inputs_, logits_;
  Memory chosen_;  // the latest tokens again, on the device, where the next step reads them sooner
  std::array<Flight, 2> flights_;
  size_t launched_ = 0, collected_ = 0;
};

}  // namespace kilnrt::generation
