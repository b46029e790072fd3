// What one call at a time needs beside the executable: an arena, and launchers for recent sizes.
#pragma once

#include <optional>

#include "kilnrt/runtime/execution/frame.h"

#pragma GCC visibility push(default)
namespace kilnrt {

struct StepTime {
  std::string_view kind;
  std::string name;
  double microseconds;
  std::vector<Type> inputs = {}, outputs = {};  // at the sizes of this call
};

struct CallOptions {
  Stream stream = nullptr;
  // Equal seeds give a model's random operators equal numbers. Without one, every call draws its own.
  std::optional<uint64_t> seed = {};
  // If set, the steps are timed one by one, and appended here.
  std::vector<StepTime>* profile = nullptr;
};

// A call with sizes that the context has met lately allocates nothing and evaluates no expression.
class Context {
 public:
  // `is_remote` says that the device has memory of its own and runs behind the host. `is_captured`
  // says that its calls go into the caller's graph, which may replay them at any time.
  Context(std::shared_ptr<const Executable> executable, bool is_remote, bool is_captured = false);
  // Waits for its own work, and no other.
  ~Context();

  // `state` has the caller's memory for each of Executable::states().
  void run(std::span<const TensorView> inputs, OutputAllocator& outputs, Addresses state,
           const CallOptions& options);
  // Tunes and binds the launcher that these shapes decide, and runs nothing. The inputs' memory is not used.
  void prepare(std::span<const TensorView> inputs, Addresses state);
  // Throws InputError if a step has reported a fault. `when` ends its message.
  void report_fault(const char* when, Stream stream);

  const Executable& executable() const { return *executable_; }
  // It is marked after each call that does not wait.
  Fence& fence() const { return *fence_; }

 private:
  struct Copy {
    Place to;
    const void* from;
    size_t size;
  };

  void* reserve(Block& block, size_t size);
  void refuse_if_captured(bool is_so, const char* reason) const;
  void place_temporaries(Frame& frame, const Phase& phase, const Sized& sized);
  Launcher& launcher(Frame& frame, const Phase& phase, Sized& sized);
  bool can_use(const Place& place) const;
  void place_inputs(std::span<const TensorView> inputs);
  void place(Frame& frame, const Phase& phase, const Sized& sized);
  // Waits for the call's stream, and reports its faults.
  void wait();

  // In stages.cpp.
  void read(void* to, const void* from, size_t size);
  void run_frame(Frame& frame);
  void run_segment(Frame& frame, const Phase& phase, Sized& sized);
  void run_bind(Frame& frame, const Phase& phase);
  void run_if(Frame& frame, const stage::If& branch, Frame::Kept& kept);
  void run_while(Frame& frame, const stage::While& loop, Frame::Kept& kept, const Sized& sized);

  std::shared_ptr<const Executable> executable_;
  Backend& backend_;
  bool is_remote_, is_captured_;
  std::unique_ptr<Fence> fence_;
  size_t alignment_;
  Block arena_;
  std::vector<Memory> outgrown_;  // blocks that captured calls still use
  Faults faults_;
  Frame root_;
  SlotValues sizes_;
  uint64_t random_;

  // Of the call in progress.
  CallOptions call_;
  OutputAllocator* outputs_ = nullptr;
  std::vector<Copy> copies_back_;
};

}  // namespace kilnrt
#pragma GCC visibility pop
