// The generator has no thread of its own. One of those that wait for a token runs steps for them all.
#include "kilnrt/generate/generator.h"

#include <condition_variable>

#include "kilnrt/base/hooks.h"
#include "kilnrt/generate/runner.h"

namespace kilnrt {

using generation::Sequence;
using generation::Settings;
using generation::Step;

class Generator::Core {
 public:
  Core(const Engine& engine, const Settings& settings) : scheduler_(settings), runner_(engine, settings) {}

  std::shared_ptr<Sequence> add(Request request) {
    const std::lock_guard lock(mutex_);
    return scheduler_.add(std::move(request));
  }

  void cancel(Sequence& sequence) {
    const std::lock_guard lock(mutex_);
    scheduler_.finish(sequence);
  }

  GeneratorStatus status() {
    const std::lock_guard lock(mutex_);
    return scheduler_.status();
  }

  // `taken` counts the new tokens that have been given.
  std::optional<int64_t> next(const Sequence& sequence, int64_t& taken) {
    while (true) {
      check_interrupt();
      Lock lock(mutex_);
      if (const int64_t i = sequence.first_new + taken; i < std::ssize(sequence.tokens)) {
        ++taken;
        return sequence.tokens[i];
      }
      if (sequence.error) std::rethrow_exception(sequence.error);
      if (sequence.is_finished) return std::nullopt;
      if (is_driven_) {
        changed_.wait_for(lock, std::chrono::milliseconds(100));
      } else {
        drive(lock);
      }
    }
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  void drive(Lock& lock) {
    is_driven_ = true;
    std::exception_ptr error;
    try {
      advance(lock);
    } catch (...) {
      error = std::current_exception();
    }
    is_driven_ = false;
    lock.unlock();
    changed_.notify_all();
    if (error) std::rethrow_exception(error);
  }

  // Launches a step, and then waits for the one before it, so that a GPU always has work.
  void advance(Lock& lock) {
    Step step = scheduler_.plan();
    const bool has_launched = !step.empty() && attempt(step, lock, [&] { runner_.launch(step); });
    if (has_launched) {
      scheduler_.commit(step);
      in_flight_.push_back(std::move(step));
    }
    if (in_flight_.size() <= (has_launched && runner_.runs_behind() ? 1 : 0)) return;
    const Step oldest = std::move(in_flight_.front());
    in_flight_.pop_front();
    Tokens chosen;
    if (attempt(oldest, lock, [&] { chosen = runner_.collect(); })) scheduler_.deliver(oldest, chosen);
  }

  // An error goes to the step's requests. An interruption is this thread's alone: the step will run again.
  bool attempt(const Step& step, Lock& lock, const std::function<void()>& work) {
    std::exception_ptr error;
    lock.unlock();
    try {
      work();
    } catch (const Interrupted&) {
      lock.lock();
      throw;
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    lock.lock();
    if (!error) return true;
    for (const generation::Row& row : step) scheduler_.finish(*row.sequence, error);
    return false;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  generation::Scheduler scheduler_;
  bool is_driven_ = false;
  // These belong to the thread that drives.
  generation::Runner runner_;
  std::deque<Step> in_flight_;
};

struct Generation::Claim {
  Claim(std::shared_ptr<Generator::Core> owner, Request request)
      : core(std::move(owner)), sequence(core->add(std::move(request))) {}
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim() { core->cancel(*sequence); }

  std::shared_ptr<Generator::Core> core;
  std::shared_ptr<Sequence> sequence;
  int64_t taken = 0;
};

Generator::Generator(const Engine& engine) : core_(std::make_shared<Core>(engine, Settings::of(engine))) {}

Generation Generator::start(Request request) {
  return Generation(std::make_unique<Generation::Claim>(core_, std::move(request)));
}

GeneratorStatus Generator::status() const { return core_->status(); }

Generation::Generation(std::unique_ptr<Claim> claim) : claim_(std::move(claim)) {}
Generation::Generation(Generation&&) noexcept = default;
Generation& Generation::operator=(Generation&&) noexcept = default;
Generation::~Generation() = default;

std::optional<int64_t> Generation::next() { return claim_->core->next(*claim_->sequence, claim_->taken); }

}  // namespace kilnrt
