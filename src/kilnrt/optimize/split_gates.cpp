// Splits a product whose two halves meet element by element.
#include <algorithm>

#include "kilnrt/network/builder.h"
#include "kilnrt/network/rewrite.h"
#include "kilnrt/optimize/followers.h"
#include "kilnrt/optimize/passes.h"

namespace kilnrt::passes {
namespace {

bool is_half_of_row(Value x) {
  return x.as<op::Slice>() && x.rank() > 0 && x.as<op::Slice>()->steps.back() == 1 &&
         count_of(x.shape()) * 2 == count_of(x->inputs[0].shape()) && x.size(-1) * 2 == x->inputs[0].size(-1);
}

// The operand that x takes its columns from, if x is a reshape or an elementwise layer, such as a mask.
Value source_of(Value x) {
  if (!x.as<op::Reshape>() && !x.as<op::Map>()) return {};
  Values sources = x->inputs;
  if (x.as<op::Map>())
    std::erase_if(sources, [](Value input) { return input.as<op::Broadcast>() != nullptr; });
  return sources.size() == 1 && sources[0].rank() > 0 && sources[0].size(-1) == x.size(-1) ? sources[0]
                                                                                           : Value();
}

bool is_product_of_weights(Value x) {
  return (x.as<op::Matmul>() || x.as<op::GroupedMatmul>()) && x.rank() == 2 && is_half(x.dtype()) &&
         is_weight(x->inputs[1]);
}

// Those columns of x, from a product of their own.
Value columns_of(Value x, const Expr& start, const Expr& count) {
  const auto cut = [&](Value whole) { return slice(whole, -1, start, count); };
  Type type = x.type();
  type.shape.back() = count;
  Values inputs = x->inputs;
  if (const Value source = source_of(x)) {
    for (Value& input : inputs) input = input == source ? columns_of(input, start, count) : cut(input);
    return x.as<op::Reshape>() ? reshape(inputs[0], type.shape) : x.network().add(x->op, inputs, type);
  }
  inputs[1] = cut(inputs[1]);
  if (x.as<op::Matmul>() && inputs.size() == 3) inputs[2] = cut(inputs[2]);
  return x.network().add(x->op, inputs, type);
}

}  // namespace

std::unique_ptr<Network> split_gates(const Network& network) {
  const std::vector<Values> users = users_of(network);
  const auto is_output = [&](Value x) { return std::ranges::count(network.outputs, x) > 0; };
  return rewrite(network, [&](Network& /*into*/, const Layer& layer, const Values& in) {
    const Value old(&layer);
    if (layer.network != &network || !is_half_of_row(old) || mod(old.size(-1), 8) != 0) return Value();
    Value x = layer.inputs[0];
    const Values& halves = users[x->id];
    if (halves.size() != 2 || !std::ranges::all_of(halves, is_half_of_row) || is_output(x) ||
        !meet_elementwise(halves, users))
      return Value();
    while (const Value source = source_of(x)) {
      if (users[source->id].size() != 1 || is_output(source)) return Value();
      x = source;
    }
    return is_product_of_weights(x) ? columns_of(in[0], old.as<op::Slice>()->starts.back(), old.size(-1))
                                    : Value();
  });
}

}  // namespace kilnrt::passes
