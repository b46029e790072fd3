#include "kilnrt/runtime/execution/context.h"

#include <algorithm>
#include <random>
#include <utility>

#include "kilnrt/base/error.h"

namespace kilnrt {

using kernel::BufferId;
using Role = kernel::Buffer::Role;

Context::Context(std::shared_ptr<const Executable> executable, bool is_remote, bool is_captured)
    : executable_(std::move(executable)),
      backend_(executable_->backend()),
      is_remote_(is_remote),
      is_captured_(is_captured),
      fence_(backend_.make_fence()),
      alignment_(backend_.alignment()),
      faults_(backend_),
      root_(executable_->schedule(), backend_, faults_),
      sizes_{&executable_->symbols(), std::vector<int64_t>(executable_->symbols().size())} {
  std::random_device entropy;
  random_ = uint64_t{entropy()} << 32 | entropy();
}

Context::~Context() { fence_->wait(); }

void Context::refuse_if_captured(bool is_so, const char* reason) const {
  if (is_captured_ && is_so) fail<InputError>("the call cannot be captured in a CUDA graph: ", reason);
}

// --- Memory

// What the block held is lost. One that grows gets room to spare, so that rising sizes seldom move it.
void* Context::reserve(Block& block, size_t size) {
  if (block.memory && size <= block.size) return block.memory.get();
  const size_t capacity = std::max({size, block.size + block.size / 2, size_t{1}});
  if (is_captured_) {
    outgrown_.push_back(block.memory);
  } else if (block.memory) {
    backend_.wait(call_.stream);
  }
  block = {};
  block = {backend_.allocate(capacity), capacity};
  return block.memory.get();
}

void Context::place_temporaries(Frame& frame, const Phase& phase, const Sized& sized) {
  if (sized.layout.size > arena_.size) {
    // The arena is about to move, and launchers have its address built in.
    root_.drop_launchers();
    reserve(arena_, sized.layout.size);
  }
  for (size_t i = 0; i < phase.temporaries.size(); ++i)
    frame.addresses[phase.temporaries[i].buffer] =
        static_cast<char*>(arena_.memory.get()) + sized.layout.offsets[i];
}

Launcher& Context::launcher(Frame& frame, const Phase& phase, Sized& sized) {
  if (sized.launcher) {
    place_temporaries(frame, phase, sized);
    return *sized.launcher;
  }
  bool is_placed = false;
  const Placer place = [&](const MemoryNeeds& needs) {
    is_placed = true;
    sized.layout = lay_out(phase.temporaries, sized.temporary_bytes, needs.is_unused);
    const size_t workspace = std::exchange(sized.layout.size, sized.layout.size + needs.workspace_bytes);
    place_temporaries(frame, phase, sized);
    frame.addresses.back() = static_cast<char*>(arena_.memory.get()) + workspace;
    return Addresses(frame.addresses);
  };
  std::unique_ptr<Launcher> fresh = phase.routine->bind(sizes_.by_symbol(), place, call_.stream);
  if (!is_placed) place({});
  return *(sized.launcher = std::move(fresh));
}

bool Context::can_use(const Place& place) const {
  return !(place.on_host && is_remote_) && reinterpret_cast<uintptr_t>(place.data) % alignment_ == 0;
}

void Context::place_inputs(std::span<const TensorView> inputs) {
  for (int port = 0; port < inputs.size(); ++port) {
    const BufferId id = root_.plan().inputs[port];
    const Place& place = inputs[port].place;
    void*& address = root_.addresses[id];
    if (place.data != nullptr && can_use(place)) {
      address = place.data;
    } else if (const size_t size = inputs[port].bytes(); size == 0) {
      address = executable_->placeholder();
    } else {
      refuse_if_captured(place.on_host, "an input is on the host");
      address = reserve(root_.blocks[id], size);
      backend_.copy(address, place.data, size, call_.stream);
      if (executable_->inputs().is_updated(port)) copies_back_.push_back({place, address, size});
    }
  }
}

void Context::place(Frame& frame, const Phase& phase, const Sized& sized) {
  for (size_t i = 0; i < phase.placed.size(); ++i) {
    const BufferId id = phase.placed[i];
    const kernel::Buffer& buffer = frame.plan().buffers[id];
    const auto& [shape, size] = sized.placed[i];
    void*& address = frame.addresses[id];
    if (buffer.role == Role::carried) {
      address = reserve(frame.blocks[id], size);
      continue;
    }
    const Place place = outputs_->allocate(buffer.port, buffer.type.dtype, shape);
    if (size == 0) {
      address = executable_->placeholder();
    } else if (place.data == nullptr) {
      fail("out of memory: no room for output ", buffer.port, ", of ", size, " bytes");
    } else if (can_use(place)) {
      address = place.data;
    } else {
      refuse_if_captured(place.on_host, "a result is wanted on the host");
      address = reserve(frame.blocks[id], size);
      copies_back_.push_back({place, address, size});
    }
  }
}

// --- Calls

void Context::run(std::span<const TensorView> inputs, OutputAllocator& outputs, Addresses state,
                  const CallOptions& options) {
  executable_->inputs().bind(inputs, sizes_.values);
  executable_->inputs().check_memory(inputs);
  if (is_remote_) faults_.report(" (in an earlier call; this call has not run)", options.stream);
  if (is_captured_) {
    const auto is_segment = [](const Stage& stage) { return std::holds_alternative<stage::Segment>(stage); };
    refuse_if_captured(!std::ranges::all_of(root_.plan().stages, is_segment),
                       "its sizes or branches depend on data");
    refuse_if_captured(executable_->is_random(), "every replay would draw the same random numbers");
    refuse_if_captured(options.profile != nullptr, "it is being profiled");
  }
  if (options.seed) random_ = *options.seed;
  call_ = options;
  outputs_ = &outputs;
  copies_back_.clear();

  root_.place_state(state);
  place_inputs(inputs);
  run_frame(root_);
  bool must_wait = !is_remote_ || options.profile != nullptr;
  for (const Copy& copy : copies_back_) {
    backend_.copy(copy.to.data, copy.from, copy.size, call_.stream);
    must_wait |= copy.to.on_host;
  }
  if (must_wait) wait();
}

void Context::report_fault(const char* when, Stream stream) { faults_.report(when, stream); }

void Context::prepare(std::span<const TensorView> inputs, Addresses state) {
  executable_->inputs().bind(inputs, sizes_.values);
  const std::vector<Phase>& phases = root_.schedule->phases;
  if (phases.empty()) return;
  // Later phases wait for a call: their operands, and often their sizes, come from data.
  const Phase& phase = phases.front();
  Sized& sizes = root_.phases.front().sizes.find(root_.plan(), phase, sizes_);
  if (!phase.routine) return;

  call_ = {};
  root_.place_state(state);
  // Nothing runs, so any address will do for the buffers that come with a call.
  for (const auto* ids : {&root_.plan().inputs, &phase.placed}) {
    for (const BufferId id : *ids) root_.addresses[id] = executable_->placeholder();
  }
  phase.routine->tune(sizes_.by_symbol());
  sizes.launcher.reset();
  launcher(root_, phase, sizes).expect_repeats();
}

void Context::wait() {
  backend_.wait(call_.stream);
  faults_.report(is_remote_ ? " (in this call, or an earlier one on its stream)" : "", call_.stream);
}

}  // namespace kilnrt
