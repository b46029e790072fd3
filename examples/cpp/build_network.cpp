// Builds a small classifier layer by layer, runs it, and saves its engine.
//
//     build_network OUTPUT.kiln
#include <kilnrt/kilnrt.h>

#include <iostream>

using namespace kilnrt;

std::shared_ptr<Network> classifier() {
  const float weights[] = {1, -1, 0, 2, 0.5, 0.5};
  auto network = std::make_shared<Network>();
  const Expr batch = Expr::symbol("batch", {.min = 1, .max = 64});
  const Value x = input(*network, "x", {DType::f32, {batch, 3}});
  const Value weight =
      constant(*network, Bytes::copy_of(weights, sizeof weights), {DType::f32, {3, 2}}, "weight");
  network->outputs = {softmax(maximum(matmul(x, weight), 0), -1)};
  return network;
}

int main(int argc, char** argv) try {
  require(argc == 2, "usage: build_network OUTPUT.kiln");
  Engine engine(Model::from(classifier()), {.device = Device::best()});
  const float sample[] = {1, 2, 3};
  const std::vector<HostTensor> results = engine.run({HostTensor::copy_of(DType::f32, {1, 3}, sample)});
  std::cout << join(results[0].elements<float>(), "\n") << "\n";
  save(engine, argv[1]);
} catch (const Error& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
