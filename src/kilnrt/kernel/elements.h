// Scalar code for one element of a value. Views, padding, concatenation, gathers and windows all turn
// into index arithmetic here, which is why they fuse and copy nothing.
#pragma once  // internal

#include "kilnrt/kernel/emitter.h"
#include "kilnrt/kernel/lower.h"

namespace kilnrt::kernel {

class Elements {
 public:
  // `stored` gives the memory of each layer that has some so far.
  Elements(Lowered& lowered, const std::vector<std::optional<View>>& stored)
      : lowered_(lowered), stored_(stored) {}

  // Where `mask` is false the index may be out of range, and the result is of no use.
  NodeId at(Value x, const Shape& index, NodeId mask = none);
  // The element of `data` that a Gather's or Scatter's index tensors pick for `index`. Clears `mask`
  // where there is no such element.
  Shape indexed(Value data, const Values& indices, const Shape& index, NodeId& mask, const Layer& layer);

  // The names of the model's nodes that the code so far comes from.
  const std::vector<std::string>& names() const { return names_; }

  Emitter code;

 private:
  NodeId compute(Value x, const Shape& index, NodeId mask);
  NodeId dequantized(Value x, const Shape& index, NodeId mask);
  NodeId concatenated(Value x, const Shape& index, NodeId mask);
  NodeId reduced(Value x, const Shape& index, NodeId mask);
  NodeId pooled(Value x, const Shape& index, NodeId mask);
  NodeId convolved(Value x, const Shape& index, NodeId mask);
  NodeId fold(Fn fn, NodeId body, Shape axes);

  struct Known {
    Shape index;
    NodeId mask, node;
  };

  Lowered& lowered_;
  const std::vector<std::optional<View>>& stored_;
  std::unordered_multimap<int, Known> known_;
  std::vector<std::string> names_;
};

// A variable for each axis, or 0 where the size is 1.
Shape index_over(const Shape& shape);

}  // namespace kilnrt::kernel
