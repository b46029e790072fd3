#include "kilnrt/cuda/launch/recording.h"

#include <algorithm>

#include "kilnrt/cuda/launch/ordering.h"

namespace kilnrt::cuda {

Recording::Recording(const SizedSegment& segment, Device& device) : segment_(segment), device_(device) {
  const auto predecessors = direct_predecessors(segment);
  const auto moves = [&](kernel::BufferId id) { return std::ranges::binary_search(segment.moving, id); };
  std::vector<Graph::Nodes> ends(segment.steps.size());
  std::vector<bool> backwards(segment.steps.size());
  for (size_t i = 0; i < segment.steps.size(); ++i) {
    const SizedTactic& tactic = segment.tactic_of(i);
    const bool uses_moving = std::ranges::any_of(segment.problems.instances[i].buffers, moves);
    const auto* call = std::get_if<kernel::Call>(&segment.steps[i].work);
    const bool is_function = call != nullptr && !call->attributes.kernel;
    if (is_function || (uses_moving && tactic.tactic && tactic.tactic->uses_library())) {
      pieces_.push_back({i});
      continue;
    }
    if (pieces_.empty() || !pieces_.back().graph) pieces_.push_back({i, Graph(device)});
    Piece& piece = pieces_.back();
    std::set<CUgraphNode> seen;
    for (const int before : predecessors[i]) {
      if (before < piece.first_step) continue;
      std::ranges::copy_if(ends[before], std::back_inserter(ends[i]),
                           [&](CUgraphNode node) { return seen.insert(node).second; });
    }
    backwards[i] = predecessors[i].empty() || backwards[predecessors[i][0]];
    const Addresses addresses = segment.addresses_of(i);
    for (const SizedAction& action : tactic.actions) {
      backwards[i] = runs_backwards(action, backwards[i]);
      ends[i] = piece.graph->add(action, addresses, backwards[i], ends[i]);
      if (uses_moving)
        piece.movers.push_back({i,
                                &std::get<SizedLaunch>(action),
                                backwards[i],
                                ends[i][0],
                                {addresses.begin(), addresses.end()}});
    }
  }
  for (Piece& piece : pieces_) {
    if (piece.graph) piece.graph->instantiate();
  }
}

void Recording::run(Stream stream) {
  for (Piece& piece : pieces_) {
    for (Mover& mover : piece.movers) {
      const Addresses addresses = segment_.addresses_of(mover.step);
      if (std::ranges::equal(addresses, mover.addresses)) continue;
      piece.graph->update(mover.node, *mover.launch, addresses, mover.backwards);
      std::ranges::copy(addresses, mover.addresses.begin());
    }
    if (piece.graph) {
      piece.graph->run(stream);
    } else {
      Sequence(device_, stream)
          .run(segment_.tactic_of(piece.first_step), segment_.addresses_of(piece.first_step));
    }
  }
}

}  // namespace kilnrt::cuda
