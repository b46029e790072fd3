#include "kilnrt/runtime/execution/folding.h"

#include <algorithm>

#include "kilnrt/base/hooks.h"
#include "kilnrt/plan/arena.h"

namespace kilnrt {
namespace {

using kernel::BufferId;
using Role = kernel::Buffer::Role;
using Loaded = std::vector<std::shared_ptr<LoadedConstant>>;

// Which steps the `missing` buffers need.
std::vector<bool> steps_for(const Plan& plan, std::vector<bool> missing) {
  std::vector<bool> needed(plan.folding.size());
  for (size_t now = needed.size(); now-- > 0;) {
    needed[now] = std::ranges::any_of(writes_of(plan.folding[now]), [&](BufferId id) { return missing[id]; });
    if (!needed[now]) continue;
    for (const BufferId id : reads_of(plan.folding[now])) missing[id] = true;
  }
  return needed;
}

// Places what only folding uses in one allocation, since a device is slow to allocate and to free.
void lend_scratch(const Plan& plan, const std::vector<Lifetime>& lifetimes, Backend& backend,
                  std::vector<Memory>& memory) {
  if (lifetimes.empty()) return;
  const ArenaLayout layout = lay_out(plan, lifetimes, {});
  const Memory block = backend.allocate(layout.size);
  for (size_t i = 0; i < lifetimes.size(); ++i)
    memory[lifetimes[i].buffer] = Memory(block, static_cast<char*>(block.get()) + layout.offsets[i]);
}

Memory memory_for(const kernel::Buffer& buffer, Backend& backend) {
  if (buffer.on_host) return backend.allocate_pinned(bytes_of(buffer.type, {}));
  if (buffer.role != Role::fault) return backend.allocate(std::max<size_t>(bytes_of(buffer.type, {}), 1));
  Memory word = backend.allocate_shared(sizeof(int32_t));
  *static_cast<int32_t*>(word.get()) = 0;
  return word;
}

// Gives the `missing` buffers, by BufferId.
std::vector<Memory> run_folding(const Plan& plan, const std::vector<bool>& missing, const Loaded& loaded,
                                Backend& backend) {
  const auto is_constant = [&](BufferId id) { return plan.buffers[id].role == Role::constant; };
  const std::vector<bool> needed = steps_for(plan, missing);
  std::vector<Lifetime> passing = lifetimes_of(
      plan.folding, [&](BufferId id) { return !missing[id] && plan.buffers[id].role != Role::fault; });
  std::vector<std::vector<BufferId>> ending(plan.folding.size());
  for (const Lifetime& lifetime : passing) ending[lifetime.last].push_back(lifetime.buffer);

  std::vector<Memory> memory(plan.buffers.size());
  if (backend.packs_constants() && std::ranges::count(needed, true) > 0) {
    std::erase_if(passing, [&](const Lifetime& each) {
      return is_constant(each.buffer) && loaded[each.buffer]->lend_in_place();
    });
    lend_scratch(plan, passing, backend, memory);
  }
  const auto provide = [&](BufferId id) {
    if (!memory[id]) {
      memory[id] = is_constant(id) ? loaded[id]->lend() : memory_for(plan.buffers[id], backend);
    } else if (is_constant(id)) {
      loaded[id]->copy_to(memory[id].get());
    }
    return memory[id].get();
  };
  std::vector<void*> addresses(plan.buffers.size());
  for (size_t now = 0; now < plan.folding.size(); ++now) {
    if (const kernel::Step& step = plan.folding[now]; needed[now]) {
      check_interrupt();
      for (const auto& used : {reads_of(step), writes_of(step)}) {
        for (const BufferId id : used) {
          if (!addresses[id]) addresses[id] = provide(id);
        }
      }
      backend.fold(plan, step, addresses);
    }
    for (const BufferId id : ending[now]) memory[id].reset();
  }
  backend.wait(nullptr);

  for (size_t id = 0; id < memory.size(); ++id) {
    if (plan.buffers[id].role == Role::fault && memory[id]) {
      const int32_t fault = *static_cast<const int32_t*>(memory[id].get());
      if (fault != 0) fail<InputError>(plan.fault_messages.at(fault - 1), " (among the model's constants)");
    }
    if (missing[id] && !memory[id]) memory[id] = memory_for(plan.buffers[id], backend);
  }
  return memory;
}

}  // namespace

Constants fold_constants(const Plan& plan, const std::vector<bool>& wanted, WeightLoader& loader) {
  const auto load = [&](size_t id, const auto&... what) {
    const Copies copies = plan.buffers[id].on_host ? loader.copies.pinned() : loader.copies;
    return std::make_shared<LoadedConstant>(loader.backend, copies, what...);
  };
  Loaded loaded(plan.buffers.size());
  for (size_t id = 0; id < loaded.size(); ++id) {
    const kernel::Buffer& buffer = plan.buffers[id];
    if (buffer.role == Role::constant) loaded[id] = load(id, buffer.bytes, buffer.type.dtype);
  }
  const std::vector<Digest> digests = folded_digests(plan, [&](BufferId id) { return loaded[id]->digest(); });

  std::vector<bool> missing(loaded.size());
  for (size_t id = 0; id < loaded.size(); ++id) {
    const kernel::Buffer& buffer = plan.buffers[id];
    if (buffer.role != Role::folded || !wanted[id]) continue;
    std::optional<Bytes> known = loader.copies.read_back(digests[id], bytes_of(buffer.type, {}));
    if (!known) known = loader.copies.pinned().read_back(digests[id], bytes_of(buffer.type, {}));
    if (known) {
      loaded[id] =
          load(id, Bytes::from(std::make_shared<HeldTensor>(*known, false, digests[id]), known->size),
               buffer.type.dtype);
    }
    missing[id] = !known;
  }
  // Even if no step is left to run, since a saved engine has to bring their kernels.
  if (!plan.folding.empty()) loader.backend.prepare_folding(plan);
  const std::vector<Memory> folded = run_folding(plan, missing, loaded, loader.backend);

  for (const Rearrangement& view : rearrangements_in(plan)) {
    loader.note(plan.buffers[view.constant].bytes, view, digests[view.folded],
                bytes_of(plan.buffers[view.folded].type, {}));
  }
  Constants constants(loaded.size());
  for (size_t id = 0; id < loaded.size(); ++id) {
    if (wanted[id])
      constants[id] = missing[id] ? load(id, folded[id], plan.buffers[id].type, digests[id]) : loaded[id];
  }
  return constants;
}

}  // namespace kilnrt
