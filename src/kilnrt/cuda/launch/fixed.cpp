#include "kilnrt/cuda/launch/fixed.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "kilnrt/base/error.h"
#include "kilnrt/cuda/driver/kernels.h"
#include "kilnrt/plan/calls.h"

namespace kilnrt::cuda {
namespace {

void launch(CUfunction function, const Invocation& invocation) {
  const op::Call& call = invocation.step.attributes;
  const op::Call::Kernel& kernel = call.kernel.value();
  const std::vector<int64_t> grid = evaluate(kernel.grid, {});
  if (std::ranges::min(grid) <= 0) return;
  require<InputError>(grid[0] <= INT32_MAX && std::max(grid[1], grid[2]) <= UINT16_MAX, "the grid of ",
                      call.name, " is too large at these sizes: ", join(grid));
  // The driver takes as many bytes of each word as the kernel's parameter has.
  std::vector<int64_t> words;
  std::vector<void*> parameters;
  words.reserve(call.arguments.size());
  parameters.reserve(call.arguments.size());
  for (const op::Call::Argument& argument : call.arguments) {
    const bool is_pointer = argument.kind == op::Call::Argument::Kind::tensor;
    void* start = is_pointer ? invocation.address_of(invocation.step.tensor(argument.tensor)) : nullptr;
    parameters.push_back(&words.emplace_back(std::bit_cast<int64_t>(start) + argument.integer.value()));
  }
  KILNRT_CU(cuLaunchKernel, function, grid[0], grid[1], grid[2], kernel.threads, 1, 1, kernel.shared_bytes,
            static_cast<CUstream>(invocation.stream), parameters.data(), nullptr);
}

Function runner_of(const op::Call& call, Device* device) {
  if (!call.kernel) return invoke;
  if (device == nullptr) return [&call](const Invocation& /*invocation*/) { refuse_without_gpu(call); };
  const Device::Scope scope(*device);
  return [function = load_kernel(call.name, *call.kernel, *device)](const Invocation& invocation) {
    launch(function.get(), invocation);
  };
}

Tactic call_tactic(const kernel::Call& call, Device* device) {
  const int gpu = device != nullptr ? device->ordinal() : -1;
  // It is copied for each new size, so it goes without its machine code.
  kernel::Call light = call;
  if (light.attributes.kernel) light.attributes.kernel->cubin.clear();
  const LibraryAction action = [gpu, run = runner_of(call.attributes, device),
                                step = kernel::Step{std::move(light)}](const SymbolValues& sizes) {
    return LibraryCall{[gpu, run, sized = specialize(step, sizes)](Addresses addresses, Stream stream) {
      run({std::get<kernel::Call>(sized.work), addresses.data(), stream, gpu});
    }};
  };
  return {{action}};
}

Tactic fetch_tactic(const kernel::Fetch& fetch, bool is_emulated) {
  const size_t size = fetch.out.sizes[0].value() * size_of(fetch.out.dtype);
  const auto copy = [=, from = fetch.weight.buffer, to = fetch.out.buffer](Addresses addresses,
                                                                           Stream stream) {
    if (is_emulated) return void(std::memcpy(addresses[to], addresses[from], size));
    KILNRT_CU(cuMemcpyHtoDAsync, std::bit_cast<CUdeviceptr>(addresses[to]), addresses[from], size,
              static_cast<CUstream>(stream));
  };
  return {{LibraryAction([copy](const SymbolValues& /*sizes*/) { return LibraryCall{copy}; })}};
}

}  // namespace

std::optional<Tactic> fixed_tactic(const kernel::Step& step, Device* device) {
  if (const auto* call = std::get_if<kernel::Call>(&step.work)) return call_tactic(*call, device);
  if (const auto* fetch = std::get_if<kernel::Fetch>(&step.work))
    return fetch_tactic(*fetch, device == nullptr);
  return std::nullopt;
}

}  // namespace kilnrt::cuda
