#include "kilnrt/cpu/threads/borrowing.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "kilnrt/cpu/threads/clock.h"
#include "kilnrt/cpu/threads/limits.h"
#include "kilnrt/cpu/threads/openmp.h"
#include "kilnrt/cpu/threads/team.h"

namespace kilnrt::cpu {
namespace {

constexpr int64_t millisecond = 1'000'000;

// glibc has no gettid before 2.30.
pid_t own_thread() { return static_cast<pid_t>(syscall(SYS_gettid)); }

// Each thread of the program has its own OpenMP team.
thread_local struct {
  pid_t member = 0;  // a thread of the team, once it is known
  int64_t not_before = 0;
  int64_t owed_until = 0;  // when the recent waits will have shrunk to a tenth of the time
} own;

// The processor time of one of this process's threads, or 0. The clock's number is Linux's.
int64_t time_used_by(pid_t thread) { return read_clock(static_cast<clockid_t>(~thread * 8 + 6)); }

// GCC's runtime hangs in a child whose parent had a team. The kernel marks a process that was forked and
// has run no new program, so this also sees a fork from before KilnRT was loaded.
bool is_forked() {
  std::string line, skipped;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  for (int i = 0; i < 6; ++i) fields >> skipped;
  constexpr unsigned forked_without_exec = 0x40;
  unsigned flags = 0;
  return !(fields >> flags) || (flags & forked_without_exec) != 0;
}

std::vector<pid_t> list_threads() {
  std::vector<pid_t> threads;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/task", error), end; !error && entry != end;
       entry.increment(error))
    threads.push_back(std::stoi(entry->path().filename()));
  return threads;
}

bool is_running(pid_t thread) {
  const int64_t before = time_used_by(thread);
  return time_used_by(thread) != before;
}

bool is_running_for_others(pid_t thread) {
  if (thread == own_thread() || !is_running(thread)) return false;
  std::string name;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread) + "/comm"), name);
  return name != helper_name;
}

// OpenMP cannot be asked whether a team exists. Running it tells, but also starts one if there was none,
// so that is tried only when enough threads are busy, and undone if they were others.
void find_member(const OpenMp& runtime, int size) {
  const int64_t start = read_clock();
  const std::vector<pid_t> threads = list_threads();
  const bool is_likely = std::ranges::count_if(threads, is_running_for_others) >= size / 2 && !is_forked();
  if (!is_likely) {
    own.not_before = start + std::max(20 * millisecond, 500 * (read_clock() - start));
    return;
  }
  const auto introduce = [](void* member) {
    if (OpenMp::get()->thread_number() == 1) *static_cast<pid_t*>(member) = own_thread();
  };
  runtime.start_team(introduce, &own.member, size);
  runtime.join_team();
  if (std::ranges::find(threads, own.member) != threads.end()) return;
  constexpr int soft_pause = 1;
  runtime.end_threads(soft_pause);
  own.member = 0;
  own.not_before = start + 10'000 * millisecond;
}

}  // namespace

bool should_borrow(int threads) {
  const OpenMp* runtime = OpenMp::get();
  if (runtime == nullptr || !runtime->can_lend() || runtime->max_threads() != threads ||
      threads > processor_budget() || runtime->level() != 0 || read_clock() < own.not_before)
    return false;
  // A thread that has ended has no clock, and neither has one of the parent's.
  const int64_t before = own.member != 0 ? time_used_by(own.member) : 0;
  if (before != 0) return time_used_by(own.member) != before;
  own.member = 0;
  find_member(*runtime, threads);
  return own.member != 0;
}

void report_wait(int64_t nanoseconds) {
  // Waking a thread takes less than this, and a time slice more.
  if (nanoseconds < millisecond / 4) return;
  const int64_t now = read_clock();
  own.owed_until = std::max(own.owed_until, now) + 10 * nanoseconds;
  if (own.owed_until - now < 40 * millisecond) return;
  own.owed_until = 0;
  own.not_before = now + 500 * millisecond;
}

}  // namespace kilnrt::cpu
