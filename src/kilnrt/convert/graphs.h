// Pieces for the operators that hold graphs.
#pragma once  // internal

#include "kilnrt/convert/call.h"

namespace kilnrt {

using Data = std::vector<Datum>;

const aten::Graph& graph_in(const Datum& datum);
// The tensors and run-time reals, which a nested network must be given. Sizes it sees as they are.
Values values_among(const Data& operands);
// Converts the graph into the network of its first inputs, `tensors`. After those it takes `others`, with
// `values` in the place of values_among(others).
Values run_graph(const Call& call, const aten::Graph& graph, const Values& tensors, Data others,
                 const Values& values);
// Lets the first inputs of a graph of elementwise operators have other shapes than they were traced with.
void forget_shapes(const Call& call, const aten::Graph& graph, size_t count);
void refuse_if_random(const Network& loop_body);

}  // namespace kilnrt
