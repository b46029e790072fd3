// How many threads the process may use, and where.
#pragma once

#include <pthread.h>
#include <sched.h>

#include <filesystem>
#include <optional>

namespace kilnrt::cpu {

// An affinity mask.
class Processors {
 public:
  // Those of a thread, by the kernel's number for it. 0 is the calling thread.
  static Processors of(pid_t thread);
  static Processors only(int processor);

  void add(int processor) { CPU_SET(processor, &set_); }
  Processors without(int processor) const;
  bool has(int processor) const { return CPU_ISSET(processor, &set_); }
  int count() const { return CPU_COUNT(&set_); }
  bool operator==(const Processors& other) const { return CPU_EQUAL(&set_, &other.set_); }

  // Keeps the thread to these, if the system allows it.
  void confine(pthread_t thread) const { pthread_setaffinity_np(thread, sizeof set_, &set_); }

 private:
  cpu_set_t set_ = {};
};

// Where the calling thread's helpers may run.
Processors allowed_processors();
// The tightest quota of the process's control groups and their ancestors, in processors. `root` is the
// folder that holds proc and sys.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

// An engine's thread count, for the number that was asked for or else 0.
int choose_threads(int wanted);
// The threads that all calls together should run, as it was when the last engine was made.
int processor_budget();

}  // namespace kilnrt::cpu
