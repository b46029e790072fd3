// The contexts of one executable, which calls borrow one each.
#pragma once  // internal

#include "kilnrt/base/locks.h"
#include "kilnrt/runtime/execution/context.h"

namespace kilnrt {

// Tells apart the device's queues of work: every thread has its own behind CUDA's per-thread stream.
using Queue = const void*;
Queue queue_of(Stream stream);

// Work that a context has queued may still be using its arena. So it is lent again only for the same
// queue, or once that has been waited for. A caller's graph gets contexts of its own, which last as it does.
class ContextPool {
 public:
  // With this many idle, a call on yet another stream takes one over, and waits for its work.
  static constexpr size_t most_idle = 16;

  class Loan {
   public:
    // If the call is being captured, the graph also keeps `state` alive.
    Loan(ContextPool& pool, Stream stream, std::shared_ptr<const void> state = {});
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan();

    Context* operator->() const { return context_.get(); }
    bool is_captured() const { return is_captured_; }
    // Says that it has been given no work, so that any stream may have it next.
    void finished() { has_work_ = false; }

   private:
    ContextPool& pool_;
    Stream stream_;
    bool is_captured_ = false;
    bool has_work_;
    std::optional<Queue> earlier_queue_;
    std::shared_ptr<Context> context_;
  };

  ContextPool(std::shared_ptr<const Executable> executable, bool is_remote)
      : executable_(std::move(executable)), is_remote_(is_remote) {}
  ~ContextPool();

  // Waits for the stream, and throws InputError if one of its finished calls met a fault.
  void synchronize(Stream stream);
  // Frees the working memory on the host that no call is using.
  void shrink();
  const std::shared_ptr<const Executable>& executable() const { return executable_; }

 private:
  struct Idle {
    std::shared_ptr<Context> context;
    std::optional<Queue> queue;  // none if it has no work outstanding
  };

  struct Captured {
    std::weak_ptr<Context> context;
    uint64_t capture;
    Queue queue;
  };

  Idle take(Stream stream);
  std::shared_ptr<Context> take_for_capture(uint64_t capture, Stream stream);
  void put(Idle idle);

  std::shared_ptr<const Executable> executable_;
  bool is_remote_;
  BriefMutex mutex_;
  std::vector<Idle> idle_;
  std::vector<Captured> captured_;
};

}  // namespace kilnrt
