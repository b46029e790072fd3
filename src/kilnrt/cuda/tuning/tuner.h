// Gets the picks for problems: from an engine file, from the disk cache, or by holding contests.
#pragma once

#include "kilnrt/cuda/codegen/cache.h"
#include "kilnrt/cuda/tuning/bench.h"
#include "kilnrt/cuda/tuning/picks.h"

namespace kilnrt::cuda {

// All that one back end's routines share.
struct Tuner {
  struct Job {
    const Problem* problem;
    std::optional<Sizes> only = {};  // to tune for these sizes, rather than for the whole range
    int sibling = 0;                 // among the segment's problems that have its text
  };

  std::string gpu_name;
  Gpu gpu;
  BackendOptions options;
  Cache cache;
  std::function<std::unique_ptr<Bench>(Cache&)> open_bench;
  // For the steps that have only one way to run. Foreign work must not be tried out on made-up data.
  std::function<std::optional<Tactic>(const kernel::Step&)> fixed_tactic;

  // The picks' kernels are loaded, and they are in the cache's memory.
  std::vector<Picks> tune(const std::vector<Job>& jobs, const std::vector<Guard>& guards);
  // Names what the cache holds about a problem on this kind of GPU.
  std::string key_of(const Problem& problem, const std::string& topic) const;
};

// Folding runs once, so each of its steps takes its first candidate that works. Their kernels are loaded.
std::vector<Tactic> folding_tactics(const Plan& plan, Tuner& tuner);

// Sizes with the same text share their picks.
std::string bucket_text(const Problem& problem, const Sizes& sizes);

}  // namespace kilnrt::cuda
