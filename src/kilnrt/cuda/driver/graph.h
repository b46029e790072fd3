// A CUDA graph, made node by node.
#pragma once

#include "kilnrt/cuda/driver/kernels.h"

namespace kilnrt::cuda {

class Graph {
 public:
  using Nodes = std::vector<CUgraphNode>;

  explicit Graph(Device& device);

  // Adds the action after `after`, and gives its last nodes. On Hopper and later, a generated kernel
  // starts while the kernels before it still run, and waits for their results itself.
  Nodes add(const SizedAction& action, Addresses addresses, bool backwards, const Nodes& after);
  void instantiate();
  // Gives a kernel's node other addresses. Earlier runs keep theirs.
  void update(CUgraphNode node, const SizedLaunch& launch, Addresses addresses, bool backwards);
  void run(Stream stream);

 private:
  Device& device_;
  Owned<CUgraph> graph_;
  Owned<CUgraphExec> executable_;
};

// The microseconds from one point of a stream to the next, for each neighbouring pair of marks.
class Stopwatch {
 public:
  explicit Stopwatch(Device& device) : device_(device) {}
  void mark(Stream stream);
  std::vector<double> laps() const;

 private:
  Device& device_;
  std::vector<Owned<CUevent>> events_;
};

// The median microseconds of a tactic, run many times back to back as it would be in a model. The runs take
// the sets of addresses in turn.
double time_tactic(const SizedTactic& tactic, const std::vector<Addresses>& sets, Stream stream,
                   Device& device);

}  // namespace kilnrt::cuda
