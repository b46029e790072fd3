#include "kilnrt/runtime/execution/pool.h"

#include <algorithm>
#include <exception>

namespace kilnrt {

Queue queue_of(Stream stream) {
  constexpr uintptr_t per_thread_stream = 2;
  thread_local const char this_thread = 0;
  return reinterpret_cast<uintptr_t>(stream) == per_thread_stream ? &this_thread : stream;
}

ContextPool::Loan::Loan(ContextPool& pool, Stream stream, std::shared_ptr<const void> state)
    : pool_(pool), stream_(stream), has_work_(pool.is_remote_) {
  Backend& backend = pool.executable_->backend();
  if (const uint64_t capture = backend.capture_of(stream)) {
    is_captured_ = true;
    context_ = pool.take_for_capture(capture, stream);
    if (state) backend.keep_for_capture(stream, std::move(state));
    return;
  }
  Idle idle = pool.take(stream);
  context_ = std::move(idle.context);
  earlier_queue_ = idle.queue;
  if (idle.queue && idle.queue != queue_of(stream)) context_->fence().hold_back(stream);
}

ContextPool::Loan::~Loan() {
  if (is_captured_) return;
  if (has_work_) context_->fence().record(stream_);
  pool_.put({std::move(context_), has_work_ ? queue_of(stream_) : earlier_queue_});
}

ContextPool::~ContextPool() {
  if (!captured_.empty()) executable_->backend().free_orphans();
}

ContextPool::Idle ContextPool::take(Stream stream) {
  std::unique_lock lock(mutex_);
  // From the back: the context that ran last is the likeliest to be ready for these sizes.
  const auto latest = [&](std::optional<Queue> queue) {
    return std::ranges::find(idle_.rbegin(), idle_.rend(), queue, &Idle::queue);
  };
  auto found = latest(queue_of(stream));
  if (found == idle_.rend()) found = latest(std::nullopt);
  if (found == idle_.rend() && idle_.size() >= most_idle) --found;
  if (found == idle_.rend()) {
    lock.unlock();
    return {std::make_shared<Context>(executable_, is_remote_)};
  }
  Idle idle = std::move(*found);
  idle_.erase(std::next(found).base());
  return idle;
}

// Calls that one capture takes from one stream run in order, and so can share.
std::shared_ptr<Context> ContextPool::take_for_capture(uint64_t capture, Stream stream) {
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(captured_, [](const Captured& each) { return each.context.expired(); });
    for (const Captured& each : captured_) {
      if (each.capture == capture && each.queue == queue_of(stream)) return each.context.lock();
    }
  }
  const auto context = std::make_shared<Context>(executable_, is_remote_, true);
  executable_->backend().keep_for_capture(stream, context);
  const std::lock_guard lock(mutex_);
  captured_.push_back({context, capture, queue_of(stream)});
  return context;
}

void ContextPool::put(Idle idle) {
  const std::lock_guard lock(mutex_);
  idle_.push_back(std::move(idle));
}

void ContextPool::shrink() {
  if (is_remote_) return;  // a GPU's idle contexts may have faults to report
  std::vector<Idle> dropped;
  const std::lock_guard lock(mutex_);
  dropped.swap(idle_);
}

void ContextPool::synchronize(Stream stream) {
  if (!is_remote_) return;
  // They are out of the pool meanwhile, so that no other thread gives them work after the wait.
  std::vector<Idle> ours;
  std::vector<std::shared_ptr<Context>> checked;
  {
    const std::lock_guard lock(mutex_);
    for (Idle& idle : idle_) {
      if (!idle.queue || idle.queue == queue_of(stream)) ours.push_back(std::move(idle));
    }
    std::erase_if(idle_, [](const Idle& idle) { return idle.context == nullptr; });
    for (const Captured& each : captured_) checked.push_back(each.context.lock());
  }
  executable_->backend().wait(stream);
  for (const Idle& idle : ours) checked.push_back(idle.context);
  std::exception_ptr fault;
  for (const std::shared_ptr<Context>& context : checked) {
    try {
      if (context) context->report_fault(" (in an earlier call)", stream);
    } catch (...) {
      fault = std::current_exception();
    }
  }
  for (Idle& idle : ours) put({std::move(idle.context), std::nullopt});
  if (fault) std::rethrow_exception(fault);
}

}  // namespace kilnrt
