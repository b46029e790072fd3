// Passes make a new network from an old one, layer by layer.
#pragma once  // internal

#include "kilnrt/network/network.h"

namespace kilnrt {

// For each layer, whether an output, an update or an effect needs it.
std::vector<bool> live_layers(const Network& network);
// For each layer, the live layers that take it as an input, once for each use.
std::vector<Values> users_of(const Network& network);

bool depends_on(Value x, Value source);
inline bool is_map(Value x, Fn fn) { return x.as<op::Map>() && x.as<op::Map>()->fn == fn; }
// What x is a broadcast of, or else x.
inline Value unbroadcast(Value x) { return x.as<op::Broadcast>() ? x->inputs[0] : x; }

// For each layer, whether it depends on weights and literals alone, and on no size symbol.
std::vector<bool> constant_layers(const Network& network);

// Given an old layer and its inputs in the new network, gives a replacement of the same type, or no
// value to keep the layer as it is.
using Rule = std::function<Value(Network& into, const Layer& layer, const Values& inputs)>;

// Applies `rule` to every live layer, in nested networks too. The inputs always stay.
std::unique_ptr<Network> rewrite(const Network& network, const Rule& rule);

}  // namespace kilnrt
