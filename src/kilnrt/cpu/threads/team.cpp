#include "kilnrt/cpu/threads/team.h"

#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <thread>
#include <utility>

#include "kilnrt/base/hooks.h"
#include "kilnrt/base/locks.h"
#include "kilnrt/cpu/threads/borrowing.h"
#include "kilnrt/cpu/threads/clock.h"
#include "kilnrt/cpu/threads/openmp.h"

namespace kilnrt::cpu {

// A thread's place in a team. All that passes between the caller and a helper lies in one cache line.
struct alignas(128) Seat {
  // The caller offers a loop, and takes the offer back unless the helper has begun to work by then.
  enum State : uint32_t { idle, offered, working, awaited, dismissed };
  struct alignas(8) Range {
    uint32_t begin, end;
  };

  std::atomic<uint32_t> state = idle;
  std::atomic<uint32_t> is_asleep = 0;
  std::atomic<Range> unclaimed = {};  // its owner takes from the front, and others from the back
  std::atomic<int> caller_processor = -1;
  int number = 0;
  pthread_t thread = {};
  alignas(64) std::atomic<int> processor = -1;  // that it has to itself, while it is awake
};

namespace {

// In nanoseconds. An idle helper spins for about the gap between two loops, then offers its processor to
// other threads for about the gap between two calls, and then sleeps.
constexpr int64_t spin_time = 10'000, yield_time = 300'000;
// How long the caller spins for a helper that is running, and how often it looks whether it is.
constexpr int64_t wait_time = 2'000'000, look_period = 20'000;

// Unwinds a helper from a loop whose caller was interrupted.
struct Stopped {};

thread_local const Team* team_served = nullptr;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Says whether `is_done` came true in time.
template <typename Done>
bool spin_until(const Done& is_done, int64_t nanoseconds) {
  for (int64_t end = 0;;) {
    for (int i = 0; i < 32; ++i, relax()) {
      if (is_done()) return true;
    }
    const int64_t now = read_clock();
    if (end == 0) end = now + nanoseconds;
    if (now >= end) return false;
  }
}

void wait_for_offer(Seat& seat, bool may_spin) {
  const auto is_offered = [&] { return seat.state != Seat::idle; };
  if (may_spin && spin_until(is_offered, spin_time)) return;
  for (const int64_t end = read_clock() + yield_time; read_clock() < end; sched_yield()) {
    if (is_offered()) return;
  }
  seat.processor = -1;
  seat.is_asleep = 1;
  if (!is_offered()) sleep_on(seat.is_asleep, 1);
  seat.is_asleep = 0;
}

void wake(Seat& seat) {
  if (seat.is_asleep != 0 && seat.is_asleep.exchange(0) != 0) wake_one(seat.is_asleep);
}

// The application's signals go to its own threads, whose system calls it may count on interrupting.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int kept : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGSYS, SIGPROF}) sigdelset(&blocked, kept);
    pthread_sigmask(SIG_SETMASK, &blocked, &before_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_ = {};
};

}  // namespace

void check_stop() {
  if (team_served == nullptr) return check_interrupt();
  if (team_served->is_stopped()) throw Stopped();
}

std::optional<Tasks> Worker::claim() {
  if (team_ != nullptr) return team_->claim(number);
  if (unclaimed_ == 0) return std::nullopt;
  return Tasks{0, std::exchange(unclaimed_, 0)};
}

Team::Team() { add_seat(); }
Team::~Team() = default;

Seat& Team::add_seat() {
  Seat& seat = *seats_.emplace_back(std::make_unique<Seat>());
  seat.number = static_cast<int>(seats_.size()) - 1;
  return seat;
}

int Team::gather(int threads, const Processors& processors) {
  if (processors != processors_) {
    processors_ = processors;
    for (size_t i = 1; i < seats_.size(); ++i) processors_.confine(seats_[i]->thread);
  }
  threads = std::min(threads, processors_.count());
  while (std::ssize(seats_) < threads && read_clock() >= next_start_) {
    Seat& seat = add_seat();
    try {
      const SignalsBlocked scope;
      std::thread helper([this, &seat] { serve(seat); });
      seat.thread = helper.native_handle();
      helper.detach();
      pthread_setname_np(seat.thread, helper_name);
      processors_.confine(seat.thread);
    } catch (const std::exception&) {
      seats_.pop_back();
      next_start_ = read_clock() + 1'000'000'000;
    }
  }
  return std::min(threads, static_cast<int>(seats_.size()));
}

void Team::borrow(int threads) {
  while (std::ssize(seats_) < threads) add_seat();
  is_borrowed_ = true;
  const auto help = [](void* erased) {
    Team& team = *static_cast<Team*>(erased);
    Seat& seat = *team.seats_[OpenMp::get()->thread_number()];
    seat.thread = pthread_self();
    femode_t own_mode = {};
    fegetmode(&own_mode);
    team.serve(seat);
    fesetmode(&own_mode);
  };
  const int64_t start = read_clock();
  OpenMp::get()->start_team(help, this, threads);
  report_wait(read_clock() - start);
}

void Team::give_back() {
  if (is_borrowed_) {
    const int64_t start = read_clock();
    for (const auto& seat : seats_) seat->state.store(Seat::dismissed, std::memory_order_release);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    for (const auto& seat : seats_) wake(*seat);
    OpenMp::get()->join_team();
    is_borrowed_ = false;
    for (const auto& seat : seats_) seat->state.store(Seat::idle, std::memory_order_relaxed);
    report_wait(read_clock() - start);
  }
  is_taken_.store(false, std::memory_order_release);
}

void Team::run(int threads, const Job& job) {
  job_ = job;
  grain_ = job.count / INT32_MAX + 1;
  const int64_t units = (job.count + grain_ - 1) / grain_;
  threads_ = static_cast<int>(std::min<int64_t>(threads, units));
  fegetmode(&float_mode_);
  is_stopped_.store(false, std::memory_order_relaxed);
  const auto start_of = [&](int thread) { return static_cast<uint32_t>(units * thread / threads_); };
  // All the ranges come first, since a helper that has begun may steal from any.
  for (int i = 0; i < threads_; ++i)
    seats_[i]->unclaimed.store({start_of(i), start_of(i + 1)}, std::memory_order_relaxed);
  const int processor = sched_getcpu();
  for (int i = 1; i < threads_; ++i) {
    seats_[i]->caller_processor.store(processor, std::memory_order_relaxed);
    seats_[i]->state.store(Seat::offered, std::memory_order_release);
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (int i = 1; i < threads_; ++i) wake(*seats_[i]);

  try {
    Worker worker(*this, 0);
    job.run(job.body, worker);
    for (int i = 1; i < threads_; ++i) wait_for(*seats_[i], true);
  } catch (...) {
    is_stopped_ = true;
    for (int i = 1; i < threads_; ++i) wait_for(*seats_[i], false);
    throw;
  }
}

void Team::serve(Seat& seat) {
  team_served = this;
  for (bool may_spin = true;;) {
    wait_for_offer(seat, may_spin);
    uint32_t expected = Seat::offered;
    if (!seat.state.compare_exchange_strong(expected, Seat::working)) {
      if (expected == Seat::dismissed) break;
      continue;
    }
    if (!is_borrowed_) keep_apart(seat);
    fesetmode(&float_mode_);
    try {
      Worker worker(*this, seat.number);
      job_.run(job_.body, worker);
    } catch (const Stopped&) {  // NOLINT(bugprone-empty-catch): the caller reports it
    }
    may_spin = seat.state.exchange(Seat::idle) != Seat::awaited;
    if (!may_spin) wake_one(seat.state);
  }
  team_served = nullptr;
}

// Linux often wakes several threads on one processor, where they would only take turns until it parts them.
void Team::keep_apart(Seat& seat) {
  const int processor = sched_getcpu(), callers = seat.caller_processor.load(std::memory_order_relaxed);
  if (processor == seat.processor && processor != callers) return;
  const Processors allowed = processors_.without(callers);
  Processors unused = allowed;
  seat.processor = processor;
  for (int i = 1; i < threads_; ++i) {
    if (i != seat.number) unused = unused.without(seats_[i]->processor);
  }
  if (unused.has(processor)) return;
  seat.processor = -1;
  if (unused != allowed) unused.confine(pthread_self());
  allowed.confine(pthread_self());
}

// A quarter of what is left: few claims in all, and small ones at the end, where threads even out.
std::optional<Tasks> Team::claim(int thread) {
  std::atomic<Seat::Range>& own = seats_[thread]->unclaimed;
  for (Seat::Range range = own; !is_stopped();) {
    if (range.begin == range.end) {
      if (!steal(thread)) break;
      range = own;
      continue;
    }
    const uint32_t end = range.begin + std::max((range.end - range.begin) / 4, 1U);
    if (own.compare_exchange_weak(range, {end, range.end}))
      return Tasks{range.begin * grain_, std::min(end * grain_, job_.count)};
  }
  return std::nullopt;
}

// Takes half of another's range. Helpers look at a few neighbours, and the caller at all, so none is missed.
bool Team::steal(int thief) {
  const int reach = thief == 0 ? threads_ : std::min(threads_, 8);
  for (int distance = 1; distance < reach; ++distance) {
    std::atomic<Seat::Range>& theirs = seats_[(thief + distance) % threads_]->unclaimed;
    for (Seat::Range range = theirs; range.begin != range.end;) {
      const uint32_t middle = range.begin + (range.end - range.begin) / 2;
      if (!theirs.compare_exchange_weak(range, {range.begin, middle})) continue;
      seats_[thief]->unclaimed = {middle, range.end};
      return true;
    }
  }
  return false;
}

// A helper that lost its processor in the middle of a task would hold up the loop for a whole time slice.
// The caller has nothing to do, so it lends its own. Borrowed threads are not KilnRT's to move.
void Team::wait_for(Seat& seat, bool interruptible) {
  const auto is_idle = [&] { return seat.state == Seat::idle; };
  uint32_t state = seat.state;
  if (state == Seat::offered && seat.state.compare_exchange_strong(state, Seat::idle)) return;
  if (spin_until(is_idle, look_period)) return;

  clockid_t its_clock = CLOCK_MONOTONIC;
  pthread_getcpuclockid(seat.thread, &its_clock);
  bool is_running = true;
  for (int64_t waited = 0, used = read_clock(its_clock); is_running && waited < wait_time;
       waited += look_period) {
    if (spin_until(is_idle, look_period)) return;
    const int64_t before = std::exchange(used, read_clock(its_clock));
    is_running = used != before;
  }
  state = Seat::working;
  seat.state.compare_exchange_strong(state, Seat::awaited);
  const int processor = sched_getcpu();
  const bool moves = !is_running && !is_borrowed_;
  const int64_t start = read_clock();
  if (moves) Processors::only(processor).confine(seat.thread);
  const auto send_back = [&] {
    if (moves) processors_.without(processor).confine(seat.thread);
  };
  try {
    for (; !is_idle(); sleep_on(seat.state, Seat::awaited, 50)) {
      if (interruptible) check_interrupt();
    }
  } catch (...) {
    send_back();
    throw;
  }
  send_back();
  if (!is_running && is_borrowed_) report_wait(read_clock() - start);
}

}  // namespace kilnrt::cpu
