#include "kilnrt/plan/streaming.h"

#include <algorithm>
#include <map>

#include "kilnrt/plan/arena.h"

namespace kilnrt {
namespace {

using kernel::BufferId;
using kernel::Node;
using kernel::Step;
using Role = kernel::Buffer::Role;

// A few rows of a table, such as an embedding, are best read where they lie.
bool only_looks_up(const Step& step, BufferId table) {
  if (std::holds_alternative<kernel::Chain>(step.work)) {
    return std::ranges::all_of(links_of(step), [&](const kernel::Link& link) {
      return std::ranges::count(reads_of(link.step), table) == 0 || only_looks_up(link.step, table);
    });
  }
  const auto* code = std::get_if<kernel::Kernel>(&step.work);
  return code != nullptr && std::ranges::all_of(code->nodes, [&](const Node& node) {
           return node.kind != Node::Kind::load || node.buffer != table || is_lookup(*code, node);
         });
}

struct Transfer {
  Step fetch;
  size_t bytes;
  size_t first_use, last_use;
};

// In the order of their use. Steps that follow one another share a transfer.
std::vector<Transfer> redirect_reads(std::vector<kernel::Buffer>& buffers, std::vector<Step>& steps) {
  std::vector<Transfer> transfers;
  std::map<BufferId, size_t> latest;
  for (size_t now = 0; now < steps.size(); ++now) {
    for (const BufferId weight : reads_of(steps[now])) {
      if (!buffers[weight].on_host || only_looks_up(steps[now], weight)) continue;
      if (!latest.contains(weight) || transfers[latest[weight]].last_use + 1 < now) {
        const Type type = buffers[weight].type;
        const auto whole = [&](BufferId id) {
          return kernel::View{id, type.dtype, 0, {count_of(type.shape)}, {1}};
        };
        const kernel::Fetch fetch{whole(weight), whole(static_cast<BufferId>(buffers.size()))};
        latest[weight] = transfers.size();
        transfers.push_back({{.work = fetch, .name = buffers[weight].name}, bytes_of(type, {}), now, now});
        buffers.push_back({Role::temporary, type});
      }
      Transfer& transfer = transfers[latest[weight]];
      transfer.last_use = now;
      visit_buffers(steps[now],
                    [&](BufferId& id) { id = id == weight ? result_of(transfer.fetch)->buffer : id; });
    }
  }
  return transfers;
}

// Room for one weight in use, one on its way and one that waits its turn keeps the link busy.
size_t window_for(const std::vector<Transfer>& transfers) {
  std::vector<size_t> sizes;
  for (const Transfer& transfer : transfers) sizes.push_back(transfer.bytes);
  std::ranges::sort(sizes);
  return sizes.back() + 2 * sizes[sizes.size() / 2];
}

// Each fetch goes as early as the window lets it.
std::vector<Step> interleaved(std::vector<Step> steps, std::vector<Transfer> transfers) {
  const size_t window = window_for(transfers);
  std::vector<Step> all;
  std::vector<size_t> freed(steps.size());  // by step
  size_t held = 0;
  auto next = transfers.begin();
  for (size_t now = 0; now < steps.size(); ++now) {
    for (; next != transfers.end() && (next->first_use == now || held + next->bytes <= window); ++next) {
      held += next->bytes;
      freed[next->last_use] += next->bytes;
      all.push_back(std::move(next->fetch));
    }
    all.push_back(std::move(steps[now]));
    held -= freed[now];
  }
  return all;
}

}  // namespace

std::vector<BufferId> streamable_weights(const Plan& plan) {
  std::vector<BufferId> weights;
  std::vector<bool> is_listed(plan.buffers.size());
  for (const Stage& stage : plan.stages) {
    const auto* segment = std::get_if<stage::Segment>(&stage);
    if (segment == nullptr) continue;
    for (const Step& step : segment->steps) {
      for (const BufferId id : reads_of(step)) {
        const kernel::Buffer& buffer = plan.buffers[id];
        const bool is_weight = buffer.role == Role::constant || buffer.role == Role::folded;
        if (!is_weight || is_listed[id] || bytes_of(buffer.type, {}) < least_streamed_bytes) continue;
        is_listed[id] = true;
        weights.push_back(id);
      }
    }
  }
  return weights;
}

void add_fetches(Plan& plan) {
  for (Stage& stage : plan.stages) {
    auto* segment = std::get_if<stage::Segment>(&stage);
    if (segment == nullptr) continue;
    std::vector<Transfer> transfers = redirect_reads(plan.buffers, segment->steps);
    if (!transfers.empty()) segment->steps = interleaved(std::move(segment->steps), std::move(transfers));
  }
}

}  // namespace kilnrt
