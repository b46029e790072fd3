// Networks and tensors that the runtime's tests share.
#pragma once

#include <gtest/gtest.h>

#include "kilnrt/base/error.h"
#include "kilnrt/network/builder.h"
#include "kilnrt/runtime/engine.h"

namespace kilnrt::small {

using Floats = std::vector<float>;

inline HostTensor floats(const Floats& values, std::vector<int64_t> shape = {}) {
  if (shape.empty()) shape = {static_cast<int64_t>(values.size())};
  return HostTensor::copy_of(DType::f32, shape, values.data());
}

inline HostTensor integers(const std::vector<int64_t>& values) {
  return HostTensor::copy_of(DType::i64, {static_cast<int64_t>(values.size())}, values.data());
}

inline Floats values_of(const HostTensor& tensor) {
  const std::span<float> all = tensor.elements<float>();
  return {all.begin(), all.end()};
}

inline Bytes float_bytes(const Floats& values) {
  return Bytes::copy_of(values.data(), values.size() * sizeof(float));
}

inline Value weight(Network& network, const Floats& values, const Shape& shape, const char* name) {
  return constant(network, float_bytes(values), {DType::f32, shape}, name);
}

template <typename Fill>
std::shared_ptr<Network> network_of(const Fill& fill) {
  auto network = std::make_shared<Network>();
  network->outputs = fill(*network);
  return network;
}

inline Engine engine_of(std::shared_ptr<const Network> network) {
  return {Model::from(std::move(network)), {.backend = {.threads = 1}}};
}

// x[n, 2] times a swap of its columns, twice, with a scale that is folded. It needs an arena.
inline std::shared_ptr<Network> two_products() {
  return network_of([](Network& n) -> Values {
    const Value x = input(n, "x", {DType::f32, {Expr::symbol("n", {1, 1000}), 2}});
    const Value swap = weight(n, {0, 1, 1, 0}, {2, 2}, "swap");
    return {matmul(matmul(x, swap * weight(n, {3}, {1}, "scale")), swap)};
  });
}

// Adds its input to a total, and gives the total.
inline std::shared_ptr<Network> accumulator() {
  return network_of([](Network& n) -> Values {
    const Value total = state(n, float_bytes({10}), {DType::f32, {1}}, "total");
    const Value next = total + input(n, "x", {DType::f32, {1}}) * weight(n, {1}, {1}, "gain");
    n.updates.push_back({total, next});
    return {next};
  });
}

// Doubles x while its first element is below 100, then negates it if that element is above 150.
inline std::shared_ptr<Network> loop_then_branch() {
  const Type type{DType::f32, {Expr::symbol("n", {1, 8})}};
  const auto unary = [&](auto function) {
    return network_of([&](Network& n) -> Values { return {function(input(n, "x", type))}; });
  };
  const auto first = [](Value x) { return reshape(slice(x, 0, 0, 1), {}); };
  return network_of([&](Network& n) -> Values {
    const op::While loop{unary([&](Value x) { return lt(first(x), 100); }),
                         unary([](Value x) { return x * 2; })};
    const Value grown = n.add(op::Result{0}, {n.add(loop, {input(n, "x", type)}, {})}, type);
    const op::If branch{unary([](Value x) { return -x; }), unary([](Value x) { return x; })};
    return {n.add(op::Result{0}, {n.add(branch, {gt(first(grown), 150), grown}, {})}, type)};
  });
}

// The message of the error, of type E, that `work` must throw.
template <typename E, typename Work>
std::string message_of(const Work& work) {
  try {
    work();
  } catch (const E& error) {
    return error.what();
  }
  ADD_FAILURE() << "nothing was thrown";
  return {};
}

}  // namespace kilnrt::small
