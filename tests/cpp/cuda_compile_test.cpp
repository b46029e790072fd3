// Kernels that need tensor cores cannot run on the host, but NVRTC can compile them anywhere.
#include <gtest/gtest.h>

#include <set>

#include "kilnrt/cuda/codegen/compiler.h"
#include "kilnrt/cuda/tuning/selection.h"
#include "kilnrt/network/quantized.h"

namespace kilnrt::cuda {
namespace {

Value weights(Network& network, DType dtype, const Shape& shape) {
  const std::vector<char> zeros(count_of(shape).value() * size_of(dtype));
  return constant(network, Bytes::copy_of(zeros.data(), zeros.size()), {dtype, shape});
}

// Compiles, for each text, the first candidate that has it in its name.
void expect_compiles(Network& network, Value output, const std::set<std::string>& kinds,
                     const SymbolValues& sizes = {}, const Gpu& gpu = {}, const char* format = "\177ELF") {
  setenv("KILNRT_CUDA_PATH", KILNRT_NVRTC_FOLDER, 0);
  network.outputs = {output};
  const Plan plan = make_plan(network, gpu_target(gpu));
  const Setting setting{plan.buffers, sizes, gpu, {}, true};
  std::map<std::string, Tactic> tactics;
  for (const kernel::Step& step : std::get<stage::Segment>(plan.stages.at(0)).steps) {
    for (const Candidate& candidate : candidates_for(step, setting)) {
      for (const std::string& kind : kinds) {
        if (candidate.name.find(kind) != std::string::npos && !tactics.contains(kind))
          tactics[kind] = candidate.make().value();
      }
    }
  }
  ASSERT_EQ(tactics.size(), kinds.size());
  std::vector<Launch*> launches;
  for (auto& [kind, tactic] : tactics) tactic.collect_launches(launches);
  for (const auto& [key, binary] : compile(launches, gpu, Cache{}))
    EXPECT_NE(binary.substr(0, 400).find(format), std::string::npos);
}

TEST(CudaCompiles, PtxForALimitedOrAnUnknownGpu) {
  for (const auto& [gpu, target] : {std::pair(Gpu{.architecture = 86, .is_limited = true}, ".target sm_86"),
                                    std::pair(Gpu{.architecture = 990}, ".target sm_12")}) {
    Network network;
    const Value x = input(network, "x", {DType::f16, {200, 64}});
    expect_compiles(network, matmul(x, weights(network, DType::f16, {64, 64})), {"mma.sync"}, {}, gpu,
                    target);
  }
}

TEST(CudaCompiles, MatmulWithAnEpilogue) {
  Network network;
  const Expr rows = Expr::symbol("rows", {1, 1 << 20});
  const Value x = input(network, "x", {DType::f16, {rows, 512}});
  const Value y = matmul(x, weights(network, DType::f16, {512, 512}), weights(network, DType::f16, {512}));
  expect_compiles(network, map(Fn::erf, y) * y + x,
                  {"128x128 ping-pong", "128x256 finishers paired", "single split 1"}, {{rows, 8192}});
}

TEST(CudaCompiles, MatmulWithOddColumnsSplitAlongK) {
  Network network;
  const Value x = input(network, "x", {DType::bf16, {40, 1024}});
  const Value y = matmul(x, weights(network, DType::bf16, {1024, 101}), weights(network, DType::bf16, {101}));
  expect_compiles(network, y, {"split 1", "split 4"});
}

TEST(CudaCompiles, Float32MatmulInTerms) {
  Network network;
  const Value x = input(network, "x", {DType::f32, {4096, 200}});
  const Value y = matmul(x, weights(network, DType::f32, {200, 512}), weights(network, DType::f32, {512}));
  expect_compiles(network, map(Fn::erf, y), {"128x128 shared in terms"});
}

TEST(CudaCompiles, NarrowMatmul) {
  for (const DType dtype : {DType::i8, DType::f8e4m3}) {
    Network network;
    const Value y =
        narrow_matmul(input(network, "x", {dtype, {4096, 1024}}), weights(network, dtype, {1024, 768}));
    expect_compiles(network, cast(y, DType::f16), {"128x192 shared paired"});
  }
}

TEST(CudaCompiles, FewRows) {
  for (const DType dtype : {DType::i8, DType::f8e4m3}) {
    Network network;
    const Value y =
        narrow_matmul(input(network, "x", {dtype, {3, 1024}}), weights(network, dtype, {1024, 768}));
    expect_compiles(network, cast(y, DType::f16), {"few rows"}, {}, {.architecture = 89});
  }
}

TEST(CudaCompiles, NarrowWeightsForManyRows) {
  Network network;
  const Value w = dequantize(weights(network, DType::u8, {768, 512}), weights(network, DType::bf16, {768, 8}),
                             {}, DType::bf16, true);
  expect_compiles(network, matmul(input(network, "x", {DType::bf16, {64, 1024}}), transpose(w, 0, 1)),
                  {"64x64"});
}

TEST(CudaCompiles, ConvolutionOfVolumes) {
  Network network;
  const Value x = input(network, "x", {DType::f16, {1, 32, 64, 64, 64}});
  const op::Window window{.before = 1};
  const Value y = convolve({{window, window, window}}, x, weights(network, DType::f16, {32, 32, 3, 3, 3}), {},
                           {64, 64, 64});
  expect_compiles(network, y + x, {"512x32 finishers sliding"});
}

TEST(CudaCompiles, StemConvolutionInTf32) {
  Network network;
  const Value x = input(network, "x", {DType::f32, {2, 3, 32, 32}});
  const op::Window window{.stride = 2, .before = 3};
  const Value y = convolve({{window, window}}, x, weights(network, DType::f32, {32, 3, 7, 7}), {}, {16, 16});
  expect_compiles(network, maximum(y, 0), {"loops", "split 1", "split 2"});
}

TEST(CudaCompiles, GroupedConvolution) {
  Network network;
  const Value x = input(network, "x", {DType::f16, {1, 96, 9, 9}});
  const op::Window window{.size = 3};
  const Value y =
      convolve({{window, window}, 2}, x, weights(network, DType::f16, {64, 48, 3, 3}), {}, {7, 7});
  expect_compiles(network, y, {"64x16", "64x32"});
}

TEST(CudaCompiles, AttentionForAmpereAndHopper) {
  for (const auto& [architecture, mask] : {std::pair(80, DType::boolean), std::pair(90, DType::f16)}) {
    Network network;
    const Value q = input(network, "q", {DType::f16, {2, 4, 50, 36}});
    const Value k = input(network, "k", {DType::f16, {2, 2, 77, 36}});
    const Value y = attention({0.5, true}, q, k, k, input(network, "mask", {mask, {50, 77}}));
    std::set<std::string> kinds = {"1x4 warps", "4x1 warps"};
    if (architecture == 90) kinds.insert("2 warpgroups");
    expect_compiles(network, y, kinds, {}, {.architecture = architecture});
  }
}

TEST(CudaCompiles, AttentionThatSkipsHiddenKeys) {
  Network network;
  const Expr length = Expr::symbol("length", {2, INT64_MAX});
  const Value q = input(network, "q", {DType::bf16, {2, 4, length, 72}});
  const Value mask = input(network, "mask", {DType::boolean, {length, length}});
  expect_compiles(network, attention({0.5, false}, q, q, q, mask), {"pipeline 128x64"}, {{length, 2000}});
}

TEST(CudaCompiles, AttentionThatComputesItsBias) {
  Network network;
  const Value q = input(network, "q", {DType::f16, {1, 2, 196, 64}});
  const Value bias = input(network, "down", {DType::f16, {1, 2, 196, 14, 1}}) +
                     input(network, "across", {DType::f16, {1, 2, 196, 1, 14}});
  expect_compiles(network, attention({0.5, false}, q, q, q, reshape(bias, {1, 2, 196, 196})),
                  {"pipeline 128x112"});
}

TEST(CudaCompiles, DecodingFromAPagedCacheOnAmpere) {
  Network network;
  const Expr length = Expr::symbol("length", {1, 1 << 20});
  const Value slots = input(network, "slots", {DType::i64, {2, length}});
  const Value k = transpose(gather(input(network, "pages", {DType::f16, {4096, 2, 64}}), {slots}), 1, 2);
  const Value y = attention({0.5, false}, input(network, "q", {DType::f16, {2, 8, 1, 64}}), k, k,
                            input(network, "mask", {DType::boolean, {2, 1, 1, length}}));
  expect_compiles(network, y, {"few queries"}, {{length, 3000}},
                  {.architecture = 80, .shared_bytes = 163 * 1024});
}

TEST(CudaCompiles, AttentionThatReplacesMaskedScores) {
  for (const DType mask : {DType::boolean, DType::f16}) {
    Network network;
    const Value q = input(network, "q", {DType::f16, {1, 2, 50, 32}});
    const op::Attention attributes{.scale = 0.5, .causal = false, .spelled_out = true, .fill = -65504};
    expect_compiles(network, attention(attributes, q, q, q, input(network, "mask", {mask, {50, 50}})),
                    {"4x1 warps"});
  }
}

TEST(CudaCompiles, DeepFloatAttentionForTheSmallestAmpere) {
  Network network;
  const Value q = input(network, "q", {DType::f32, {2, 4, 50, 256}});
  expect_compiles(network, attention({0.5, true}, q, q, q), {"float attention"}, {},
                  {.architecture = 86, .shared_bytes = 99 * 1024});
}

}  // namespace
}  // namespace kilnrt::cuda
