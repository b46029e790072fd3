#include "kilnrt/cuda/driver/graph.h"

#include <algorithm>

namespace kilnrt::cuda {

Graph::Graph(Device& device) : device_(device) {
  CUgraph graph = nullptr;
  KILNRT_CU(cuGraphCreate, &graph, 0);
  graph_ = device.own<CUgraph>(graph, [](CUgraph dying) { KILNRT_CU(cuGraphDestroy, dying); });
}

Graph::Nodes Graph::add(const SizedAction& action, Addresses addresses, bool backwards, const Nodes& after) {
  if (const auto* call = std::get_if<LibraryCall>(&action))
    return device_.capture(graph_.get(), after, [&](Stream stream) { call->run(addresses, stream); });
  const CUDA_KERNEL_NODE_PARAMS parameters =
      parameters_of(std::get<SizedLaunch>(action), addresses, backwards);
  CUgraphNode node = nullptr;
  KILNRT_CU(cuGraphAddKernelNode, &node, graph_.get(), nullptr, 0, &parameters);
  for (CUgraphNode before : after) {
    CUgraphNodeType type{};
    KILNRT_CU(cuGraphNodeGetType, before, &type);
    CUgraphEdgeData edge{};
    if (type == CU_GRAPH_NODE_TYPE_KERNEL && device_.gpu().architecture >= 90) {
      edge.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
      edge.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
    }
    KILNRT_CU(cuGraphAddDependencies, graph_.get(), &before, &node, &edge, 1);
  }
  return {node};
}

void Graph::instantiate() {
  CUgraphExec executable = nullptr;
  check(with_memory([&] {
          return KILNRT_FUNCTION(driver, cuGraphInstantiateWithFlags)(&executable, graph_.get(), 0);
        }),
        "cuGraphInstantiate");
  executable_ =
      device_.own<CUgraphExec>(executable, [](CUgraphExec dying) { KILNRT_CU(cuGraphExecDestroy, dying); });
}

void Graph::update(CUgraphNode node, const SizedLaunch& launch, Addresses addresses, bool backwards) {
  const CUDA_KERNEL_NODE_PARAMS parameters = parameters_of(launch, addresses, backwards);
  KILNRT_CU(cuGraphExecKernelNodeSetParams, executable_.get(), node, &parameters);
}

void Graph::run(Stream stream) { KILNRT_CU(cuGraphLaunch, executable_.get(), static_cast<CUstream>(stream)); }

void Stopwatch::mark(Stream stream) {
  events_.push_back(device_.make_event(CU_EVENT_DEFAULT));
  KILNRT_CU(cuEventRecord, events_.back().get(), static_cast<CUstream>(stream));
}

std::vector<double> Stopwatch::laps() const {
  KILNRT_CU(cuEventSynchronize, events_.back().get());
  std::vector<double> laps;
  for (size_t i = 1; i < events_.size(); ++i) {
    float milliseconds = 0;
    KILNRT_CU(cuEventElapsedTime, &milliseconds, events_[i - 1].get(), events_[i].get());
    laps.push_back(1000.0 * milliseconds);
  }
  return laps;
}

double time_tactic(const SizedTactic& tactic, const std::vector<Addresses>& sets, Stream stream,
                   Device& device) {
  constexpr int repeats = 8;
  constexpr double long_lap = 1600;  // microseconds, over which one lap is steady enough
  Graph graph(device);
  Graph::Nodes last;
  for (int i = 0; i < repeats; ++i) {
    const Addresses addresses = sets[i % sets.size()];
    for (const SizedAction& action : tactic.actions) last = graph.add(action, addresses, false, last);
  }
  graph.instantiate();
  const auto run = [&](int count) {
    Stopwatch watch(device);
    graph.run(stream);
    watch.mark(stream);
    for (int i = 0; i < count; ++i) {
      graph.run(stream);
      watch.mark(stream);
    }
    return watch.laps();
  };
  std::vector<double> laps = run(1);
  if (laps[0] < long_lap) std::ranges::copy(run(2), std::back_inserter(laps));
  std::ranges::sort(laps);
  return laps[laps.size() / 2] / repeats;
}

}  // namespace kilnrt::cuda
