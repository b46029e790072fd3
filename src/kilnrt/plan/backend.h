// What a back end provides. The runtime owns memory and control flow; a back end runs segments.
#pragma once

#include <functional>
#include <set>
#include <span>

#include "kilnrt/base/byte_source.h"
#include "kilnrt/plan/plan.h"

#pragma GCC visibility push(default)
namespace kilnrt {

using Memory = std::shared_ptr<void>;      // on the back end's device
using Stream = void*;                      // a CUstream; the CPU ignores it
using Addresses = std::span<void* const>;  // by BufferId

// A segment made ready for one set of sizes. One thread uses it at a time, on one stream.
class Launcher {
 public:
  virtual ~Launcher() = default;
  // Only input, output, state, seed and carried buffers may have moved since Routine::bind. They are aligned
  // to Backend::alignment().
  virtual void run(Addresses addresses, Stream stream) = 0;
  // Says that these sizes will come many times, so that it is worth preparing further for them now.
  virtual void expect_repeats() {}
  // Runs the segment as `run` does, but step by step, and gives the microseconds that each took.
  virtual std::vector<double> profile(Addresses addresses, Stream stream) = 0;
};

// How a segment's memory for one set of sizes differs from what its plan says.
struct MemoryNeeds {
  std::vector<bool> is_unused = {};  // by BufferId, if any is: the temporaries that need no memory
  size_t workspace_bytes = 0;
};

// Gives a segment's buffers their addresses. The workspace's follows them.
using Placer = std::function<Addresses(const MemoryNeeds&)>;

// A compiled segment, for any sizes. Threads share it.
class Routine {
 public:
  virtual ~Routine() = default;
  // Calls `place` at most once, and writes to no buffer. The routine knows where its constant and
  // folded buffers are, and ignores their addresses.
  virtual std::unique_ptr<Launcher> bind(const SymbolValues& sizes, const Placer& place,
                                         Stream stream) const = 0;
  // Makes later launchers for these sizes as fast as it can. A routine serves all sizes without this.
  virtual void tune(const SymbolValues& /*sizes*/) const {}
};

// Marks how far a stream has been given work. It outlasts the stream.
class Fence {
 public:
  virtual ~Fence() = default;
  virtual void record(Stream /*stream*/) {}
  // Makes the host, or else the stream's later work, wait for all before the latest mark.
  virtual void wait() {}
  virtual void hold_back(Stream /*stream*/) {}
};

// A constant or folded buffer, of which a routine takes the form that it reads. Routines that want the
// same value in the same form get one copy, so none may change it.
class ConstantBuffer {
 public:
  using Pack = std::function<Memory(const void* plain)>;
  using Unpack = std::function<void(const void* packed, void* plain)>;

  virtual ~ConstantBuffer() = default;
  virtual size_t size() const = 0;
  // As the plan lays it out. Only Backend::compile may ask.
  virtual Memory keep() = 0;
  // What `pack` makes of it, which `form` and the buffer's dtype must determine. Given `unpack`, which runs
  // on the host, the engine need not keep the original. After Backend::compile, only a kept buffer may be
  // asked.
  virtual Memory packed(const std::vector<int64_t>& form, const Pack& pack, const Unpack& unpack) = 0;
};

using Constants = std::vector<std::shared_ptr<ConstantBuffer>>;  // by BufferId; null for other buffers

inline std::vector<Memory> keep_all(const Constants& constants) {
  std::vector<Memory> kept;
  for (const auto& constant : constants) kept.push_back(constant ? constant->keep() : nullptr);
  return kept;
}

struct BackendOptions {
  // Whether float32 products may round their operands to TF32. The defaults are PyTorch's.
  bool tf32_matmul = false;
  bool tf32_convolution = true;
  bool thorough_tuning = false;  // time many more candidates
  int threads = 0;               // on the CPU; 0 means all that the process may use
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual kernel::Target target() const = 0;
  // What the caller's buffers must be aligned to, in bytes. The runtime copies those that are not.
  virtual size_t alignment() const = 0;

  // Whether the host can read what allocate() gives.
  virtual bool is_on_host() const { return true; }
  // Whether steps could read the memory where it is, if it is aligned.
  virtual bool can_read(const Location& /*location*/) const { return false; }

  // Aligned for any use. When it is freed, only the null stream may still have work that uses it.
  virtual Memory allocate(size_t size) = 0;
  // Memory that steps and the host can both use at the same address.
  virtual Memory allocate_shared(size_t size) = 0;
  // The same for a streamed weight. Freeing it gives it back to the system, and may wait for the device.
  virtual Memory allocate_pinned(size_t size) { return allocate_shared(size); }
  // Read-only; the CPU shares the bytes rather than copying them.
  virtual Memory upload(const Bytes& bytes) {
    Memory memory = allocate(bytes.size);
    copy(memory.get(), bytes.data.get(), bytes.size, nullptr);
    return memory;
  }
  // Whether the buffers that only folding uses should share one allocation.
  virtual bool packs_constants() const { return false; }
  // Between any two places, host or device, in stream order. A host source may be reused at once; a
  // host destination is filled after wait().
  virtual void copy(void* to, const void* from, size_t size, Stream stream) = 0;
  // On the null stream.
  virtual void clear(void* address, size_t size) {
    copy(address, Bytes::zeros(size).data.get(), size, nullptr);
  }
  virtual void wait(Stream stream) = 0;
  virtual std::unique_ptr<Fence> make_fence() { return std::make_unique<Fence>(); }

  // If the caller is capturing the stream's work in a graph, a number that no other capture has; else 0.
  virtual uint64_t capture_of(Stream /*stream*/) { return 0; }
  // Keeps `owner` until that graph is gone and free_orphans() is called, or memory is allocated.
  virtual void keep_for_capture(Stream /*stream*/, std::shared_ptr<const void> /*owner*/) {}
  virtual void free_orphans() {}

  // Compiled kernels and tuning picks, for an engine file. Those of another device are ignored.
  virtual std::string export_cache() { return {}; }
  virtual void import_cache(std::string_view /*blob*/) {}

  // Compiles plan.folding.
  virtual void prepare_folding(const Plan& /*plan*/) {}
  // Runs one of its steps, on the null stream.
  virtual void fold(const Plan& plan, const kernel::Step& step, Addresses addresses) = 0;
  // The routine lets go of each constant as soon as it has packed it. The plan outlives the routine.
  virtual std::unique_ptr<Routine> compile(const Plan& plan, const stage::Segment& segment,
                                           Constants constants) = 0;
};

}  // namespace kilnrt
#pragma GCC visibility pop
