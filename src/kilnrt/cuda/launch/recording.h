// A segment as CUDA graphs. The caller's inputs and outputs move from call to call and are never copied.
// A generated kernel's node is given the new addresses; a library call that uses them runs between graphs.
// So does a registered function, which may do more than queue work.
#pragma once

#include "kilnrt/cuda/driver/graph.h"
#include "kilnrt/cuda/launch/routine.h"

namespace kilnrt::cuda {

class Recording {
 public:
  Recording(const SizedSegment& segment, Device& device);

  // With the addresses that the segment has now.
  void run(Stream stream);

 private:
  struct Mover {
    size_t step;
    const SizedLaunch* launch;
    bool backwards;
    CUgraphNode node;
    std::vector<void*> addresses;  // that the node has
  };
  // A graph of the steps from `first_step` to the next piece, or that one step on its own.
  struct Piece {
    size_t first_step;
    std::optional<Graph> graph = {};
    std::vector<Mover> movers = {};
  };

  const SizedSegment& segment_;
  Device& device_;
  std::vector<Piece> pieces_;
};

}  // namespace kilnrt::cuda
