// Helper threads that serve one calling thread at a time.
#pragma once

#include <atomic>
#include <cfenv>
#include <memory>
#include <vector>

#include "kilnrt/cpu/threads/limits.h"
#include "kilnrt/cpu/threads/parallel.h"

namespace kilnrt::cpu {

struct Seat;

constexpr const char* helper_name = "kilnrt";

class Team {
 public:
  Team();
  // Only for one that has never had helpers.
  ~Team();

  bool try_take() { return !is_taken_.exchange(true, std::memory_order_acquire); }
  void give_back();

  // Starts helpers as needed, and keeps them to `processors`. Gives the number of threads that there
  // are, with the caller: fewer than `threads` if there are fewer processors or the system refuses.
  int gather(int threads, const Processors& processors);
  // In place of `gather`, on a team that has no helpers of its own: the calling thread's OpenMP team
  // helps until `give_back`.
  void borrow(int threads);
  void run(int threads, const Job& job);

  std::optional<Tasks> claim(int thread);
  bool is_stopped() const { return is_stopped_.load(std::memory_order_relaxed); }

 private:
  Seat& add_seat();
  void serve(Seat& seat);
  void keep_apart(Seat& seat);
  bool steal(int thief);
  void wait_for(Seat& seat, bool interruptible);

  // A helper reads these only while it works on a loop, and the caller changes them only between loops.
  std::vector<std::unique_ptr<Seat>> seats_;  // the first is the caller's
  Processors processors_;
  Job job_ = {};
  int threads_ = 0;
  int64_t grain_ = 1;  // the tasks in each unit of a seat's range
  femode_t float_mode_ = {};
  std::atomic<bool> is_stopped_ = false;

  std::atomic<bool> is_taken_ = false;
  bool is_borrowed_ = false;
  int64_t next_start_ = 0;  // when to try again to start a thread, after the system refused
};

}  // namespace kilnrt::cpu
