#include "kilnrt/cpu/launcher.h"

#include <chrono>
#include <deque>

#include "kilnrt/base/host_memory.h"
#include "kilnrt/cpu/attention/attention.h"
#include "kilnrt/cpu/gemm/gemm.h"
#include "kilnrt/plan/calls.h"

namespace kilnrt::cpu {
namespace {

using kernel::BufferId;
using kernel::Step;

bool is_empty(const kernel::View& view) { return count_of(view.sizes) == 0; }

class CallOperation : public Operation {
 public:
  explicit CallOperation(kernel::Call step) : step_(std::move(step)) {}
  void run(const Context& context) override { invoke({step_, context.addresses}); }

 private:
  kernel::Call step_;
};

// `step` has constant sizes.
void add_step(Pipeline& pipeline, const Step& step, const std::optional<Output>& known) {
  const auto output = [&] { return known ? *known : Output(step); };
  if (step.epilogue && has_narrow_blocks(step)) {
    add_step(pipeline, {step.work}, std::nullopt);
    pipeline.add(*step.epilogue);
  } else if (const auto* work = std::get_if<kernel::Kernel>(&step.work)) {
    pipeline.add(*work);
  } else if (const auto* matmul = std::get_if<kernel::Matmul>(&step.work)) {
    if (!is_empty(matmul->out)) add_matmul(pipeline, *matmul, output());
  } else if (const auto* convolution = std::get_if<kernel::Convolution>(&step.work)) {
    if (!is_empty(convolution->out)) add_convolution(pipeline, *convolution, output());
  } else if (const auto* attention = std::get_if<kernel::Attention>(&step.work)) {
    if (!is_empty(attention->out)) add_attention(pipeline, *attention);
  } else if (const auto* scan = std::get_if<kernel::Scan>(&step.work)) {
    pipeline.add(make_scan(*scan, pipeline.threads));
  } else if (const auto* call = std::get_if<kernel::Call>(&step.work)) {
    pipeline.add(std::make_unique<CallOperation>(*call));
  } else {
    pipeline.add(make_sort(std::get<kernel::Sort>(step.work), pipeline.threads));
  }
}

}  // namespace

class CpuLauncher : public Launcher {
 public:
  CpuLauncher(const LauncherFactory& factory, const SymbolValues& sizes, Weights& weights,
              const Placer& place)
      : threads_(weights.threads) {
    const Patterns& patterns = factory.patterns_;
    std::vector<const Compiled*> latest(patterns.steps.size());
    steps_.reserve(patterns.uses.size());
    for (const auto& [pattern, buffers] : patterns.uses) {
      const Compiled*& compiled = latest[pattern];
      CopyMaker maker(weights, buffers, copies_);
      if (compiled == nullptr || !maker.repeat(compiled->requests)) {
        Compiled& fresh = compiled_.emplace_back();
        Pipeline pipeline(fresh.operations, threads_, &maker);
        factory.add_pattern(pipeline, pattern, sizes);
        fresh.requests = maker.take_requests();
        compiled = &fresh;
      }
      add_addresses(compiled->operations, weights, buffers, maker.made());
    }
    place_workspace(place);
    for (const auto& [buffer, bytes] : factory.result_bytes_) {
      if (const int64_t size = evaluate(bytes, sizes); size >= int64_t{2 * huge_page})
        large_outputs_.emplace_back(buffer, size);
    }
  }

  void run(Addresses addresses, Stream /*stream*/) override {
    take(addresses);
    const Caller caller(threads_);
    for (const BoundStep& step : steps_) run_step(step);
  }

  std::vector<double> profile(Addresses addresses, Stream /*stream*/) override {
    take(addresses);
    const Caller caller(threads_);
    std::vector<double> times;
    for (const BoundStep& step : steps_) {
      const auto start = std::chrono::steady_clock::now();
      run_step(step);
      times.push_back(
          std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
    }
    return times;
  }

 private:
  // A pattern, at these sizes.
  struct Compiled {
    Operations operations;
    std::vector<CopyMaker::Request> requests;
  };

  struct BoundStep {
    const Operations* operations;
    size_t first_address;  // that of its buffer 0, in addresses_
  };

  void add_addresses(const Operations& operations, const Weights& weights, std::span<const BufferId> buffers,
                     std::span<const Memory> copies) {
    addresses_.resize(addresses_.size() - workspace);
    steps_.push_back({&operations, addresses_.size()});
    for (const BufferId buffer : buffers) {
      void* constant = weights.address_of(buffer);
      if (constant == nullptr) given_.emplace_back(addresses_.size(), buffer);
      addresses_.push_back(constant);
    }
    for (const Memory& copy : copies) addresses_.push_back(copy.get());
  }

  void place_workspace(const Placer& place) {
    Needs needs;
    for (const Compiled& compiled : compiled_) {
      for (const auto& operation : compiled.operations) needs.include(operation->needs);
    }
    // A page apart, so that one core's prefetches do not take lines from another.
    constexpr int64_t page = 4096;
    const int64_t shared = round_up(needs.shared, page);
    scratch_pitch_ = round_up(needs.per_thread, page);
    const size_t size = page + shared + scratch_pitch_ * threads_;
    if (!place) own_workspace_ = allocate_host(size);
    auto* start = static_cast<char*>(place ? place({.workspace_bytes = size}).back() : own_workspace_.get());
    start += -reinterpret_cast<uintptr_t>(start) % page;
    for (const BoundStep& step : steps_) addresses_[step.first_address + workspace] = start;
    scratch_ = start + shared;
  }

  void take(Addresses addresses) {
    for (const auto& [place, buffer] : given_) addresses_[place] = addresses[buffer];
    // A large output is usually fresh from the system, and faulting it in small pages is slow.
    for (const auto& [buffer, size] : large_outputs_) prefer_huge_pages(addresses[buffer], size);
  }

  void run_step(const BoundStep& step) const {
    check_stop();
    const Context context = {addresses_.data() + step.first_address, scratch_, scratch_pitch_};
    for (const auto& operation : *step.operations) operation->run(context);
  }

  int threads_;
  std::deque<Compiled> compiled_;
  std::vector<BoundStep> steps_;
  std::vector<Memory> copies_;
  std::vector<void*> addresses_;
  std::vector<std::pair<size_t, BufferId>> given_;  // the addresses that come with each call
  std::vector<std::pair<BufferId, size_t>> large_outputs_;
  Memory own_workspace_;
  char* scratch_ = nullptr;
  int64_t scratch_pitch_ = 0;
};

LauncherFactory::LauncherFactory(const Plan& plan, std::span<const Step> steps)
    : patterns_(find_patterns(steps)) {
  for (Step& step : patterns_.steps) {
    if (const auto* call = std::get_if<kernel::Call>(&step.work); call && call->attributes.kernel)
      refuse_without_gpu(call->attributes);
    Precompiled& parts = precompiled_.emplace_back();
    if (const auto* work = std::get_if<kernel::Kernel>(&step.work)) parts.kernel = SmallKernel::of(*work);
    if (!has_narrow_blocks(step)) parts.output = Output::for_any_size(step);
    if (parts.output) step.epilogue.reset();
  }
  for (const Step& step : steps) {
    for (const BufferId id : writes_of(step)) {
      const auto& buffer = plan.buffers[id];
      if (buffer.role == kernel::Buffer::Role::output)
        result_bytes_.emplace_back(id, count_of(buffer.type.shape) * size_of(buffer.type.dtype));
    }
  }
}

void LauncherFactory::add_pattern(Pipeline& pipeline, size_t pattern, const SymbolValues& sizes) const {
  const Precompiled& parts = precompiled_[pattern];
  if (auto operation = parts.kernel ? parts.kernel->at(sizes, pipeline.threads) : nullptr)
    return pipeline.add(std::move(operation));
  add_step(pipeline, kernel::specialize(patterns_.steps[pattern], sizes),
           parts.output ? std::optional(parts.output->at(sizes)) : std::nullopt);
}

std::unique_ptr<Launcher> LauncherFactory::make(const SymbolValues& sizes, Weights& weights,
                                                const Placer& place) const {
  return std::make_unique<CpuLauncher>(*this, sizes, weights, place);
}

}  // namespace kilnrt::cpu
