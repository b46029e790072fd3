#include "kilnrt/cuda/launch/ordering.h"

#include <algorithm>
#include <bitset>

#include "kilnrt/plan/arena.h"

namespace kilnrt::cuda {
namespace {

// A step always follows those more than this far back, which keeps the work linear.
constexpr int reach = 64;

struct Access {
  kernel::BufferId buffer;
  bool writes;
  const char* begin = nullptr;  // of a temporary
  const char* end = nullptr;
};

struct Footprint {
  std::vector<Access> accesses;
  bool overwrites, uses_workspace, fetches;
};

Footprint footprint_of(const SizedSegment& segment, size_t i) {
  using Role = kernel::Buffer::Role;
  const kernel::Step& step = segment.steps[i];
  Footprint footprint{{},
                      overwrites(step),
                      segment.tactic_of(i).workspace_bytes > 0,
                      std::holds_alternative<kernel::Fetch>(step.work)};
  for (const bool writes : {false, true}) {
    for (const kernel::BufferId id : writes ? writes_of(step) : reads_of(step)) {
      const kernel::Buffer& buffer = segment.plan.buffers[id];
      if (buffer.role == Role::constant || buffer.role == Role::folded || id == segment.skipped_by(i))
        continue;
      Access& access = footprint.accesses.emplace_back(id, writes);
      if (buffer.role != Role::temporary) continue;
      access.begin = static_cast<const char*>(segment.addresses[id]);
      access.end = access.begin + bytes_of(buffer.type, segment.sizes);
    }
  }
  return footprint;
}

bool conflict(const Footprint& first, const Footprint& second) {
  if (first.uses_workspace && second.uses_workspace) return true;
  // Side by side they would share the link, and delay the weight that is needed first.
  if (first.fetches && second.fetches) return true;
  for (const Access& a : first.accesses) {
    for (const Access& b : second.accesses) {
      if (!a.writes && !b.writes) continue;
      const bool fills_other_part = a.writes && b.writes && !first.overwrites && !second.overwrites;
      if (a.buffer == b.buffer ? !fills_other_part : a.begin < b.end && b.begin < a.end) return true;
    }
  }
  return false;
}

}  // namespace

std::vector<std::vector<int>> direct_predecessors(const SizedSegment& segment) {
  const std::span<const kernel::Step> steps = segment.steps;
  std::vector<Footprint> footprints;
  std::vector<std::vector<int>> result(steps.size());
  // Bit d says that the step comes, directly or not, after the one d places before it.
  std::vector<std::bitset<2 * reach + 1>> follows(steps.size());
  for (int i = 0; i < std::ssize(steps); ++i) {
    footprints.push_back(footprint_of(segment, i));
    for (int back = 1; back <= std::min(i, 2 * reach); ++back) {
      if (follows[i][back] || (back < reach && !conflict(footprints[i - back], footprints[i]))) continue;
      result[i].push_back(i - back);
      follows[i] |= follows[i - back] << back;
      follows[i][back] = true;
    }
  }
  return result;
}

}  // namespace kilnrt::cuda
