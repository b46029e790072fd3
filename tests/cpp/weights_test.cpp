// How much memory weights take, as the system counts it.
#include <dlfcn.h>
#include <malloc.h>

#include <filesystem>
#include <fstream>

#include "kilnrt/program/read.h"
#include "kilnrt/runtime/file.h"
#include "small_networks.h"

namespace kilnrt {
namespace {

using namespace small;

constexpr int64_t width = 768, blocks = 8, matrices = 3 * blocks;
constexpr double weight_bytes = matrices * width * width * sizeof(float);

// The bytes of the process that have asked for huge pages.
size_t advised_bytes() {
  std::ifstream maps("/proc/self/smaps");
  size_t total = 0, kilobytes = 0;
  for (std::string word; maps >> word;) {
    if (word == "Size:") maps >> kilobytes;
    if (word == "hg") total += kilobytes * 1024;
  }
  return total;
}

// In units of the model's weights.
double status_field(const std::string& name) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != name) continue;
  double kilobytes = 0;
  status >> kilobytes;
  return kilobytes * 1024 / weight_bytes;
}

class WeightMemory : public testing::Test {
 protected:
  void SetUp() override {
    if (dlsym(RTLD_DEFAULT, "__asan_init") != nullptr) GTEST_SKIP() << "the sanitizer keeps freed memory";
    for (int i = 0; i < matrices; ++i) tensors_.emplace_back(width * width);
    fill(1);
    engine_of(two_products()).run({floats({1, 2}, {1, 2})});  // pages the library in
    malloc_trim(0);
    start_ = status_field("VmRSS:");
    std::ofstream("/proc/self/clear_refs") << "5";  // forgets the peak
  }

  double kept() const { return status_field("VmRSS:") - start_; }
  double peak() const { return status_field("VmHWM:") - start_; }

  // Each block then multiplies by this. Its matrices all differ, by elements that meet only zeros.
  void fill(float gain) {
    for (int i = 0; i < matrices; ++i) {
      tensors_[i][0] = i % 3 == 2 ? gain : 1;
      tensors_[i].back() = static_cast<float>(i);
    }
  }

  WeightBytes borrowed() const {
    std::vector<HostWeight> weights;
    for (int i = 0; i < matrices; ++i)
      weights.push_back({str("w", i), tensors_[i].data(), DType::f32, {width, width}, {width, 1}});
    return borrow_weights(weights);
  }

  // In each block two projections share an input, so they are joined and then packed.
  Model model(const Expr& rows, const char* name = "forward") const {
    const WeightBytes weights = borrowed();
    Model model = Model::from(network_of([&](Network& n) -> Values {
      Value x = input(n, "x", {DType::f32, {rows, width}});
      const auto linear = [&](Value y, int i) {
        const auto& [key, matrix] = *weights.find(str("w", i));
        return matmul(y, permute(constant(n, matrix.bytes, matrix.type, key), {1, 0}));
      };
      for (int i = 0; i < matrices; i += 3)
        x = slice(linear(concat({linear(x, i), linear(x, i + 1)}, 0), i + 2), 0, 0, rows);
      return {x};
    }));
    model.name = name;
    return model;
  }

  static float gain_of(Engine& engine) {
    Floats x(width);
    x[0] = 1;
    return values_of(engine.run({floats(x, {1, width})})[0])[0];
  }

  void refit_and_check(Engine& engine) {
    EXPECT_EQ(gain_of(engine), 1);
    EXPECT_LT(kept(), 1.15);
    EXPECT_LT(peak(), 1.4);
    fill(2);
    engine.refit_from(borrowed());
    fill(3);
    EXPECT_EQ(gain_of(engine), 1 << blocks);
    EXPECT_LT(kept(), 1.15);
    EXPECT_LT(peak(), 2.25);
  }

  const EngineOptions own_ = {.backend = {.threads = 1}};
  const EngineOptions sharing_ = {.backend = {.threads = 1}, .share_weights = true};

 private:
  std::vector<Floats> tensors_;
  double start_ = 0;
};

TEST_F(WeightMemory, AnEngineHoldsThemOnce) {
  Engine engine(model(1), own_);
  refit_and_check(engine);
}

TEST_F(WeightMemory, SoDoesOneFromAFile) {
  const std::string path = testing::TempDir() + str("weights", getpid(), ".kiln");
  save(Engine(model(1), own_), path);
  const std::unique_ptr<Engine> engine = load(path, {.threads = 1});
  std::filesystem::remove(path);
  refit_and_check(*engine);
}

TEST_F(WeightMemory, SoDoSeveralMethodsAndSessions) {
  Engine engine = Engine::with_methods({model(1, "one"), model(Expr::symbol("n", {1, 4}), "any")}, own_);
  Engine other = engine.method("any").session();
  refit_and_check(other);
}

// Left on the heap, such a request makes an idle process grow.
TEST_F(WeightMemory, NoRequestForHugePagesOutlivesThem) {
  const size_t before = advised_bytes();
  // Twice, because malloc moves a size to the heap once it is freed.
  for (int round = 0; round < 2; ++round) Engine(model(1), own_).refit_from(borrowed());
  EXPECT_EQ(advised_bytes(), before);
}

TEST_F(WeightMemory, ARefitOfOneCopiesNoOther) {
  Engine engine(model(1), own_);
  fill(5);
  engine.refit_from({*borrowed().find("w2")});
  EXPECT_EQ(gain_of(engine), 5);
  EXPECT_LT(peak(), 1.4);
}

TEST_F(WeightMemory, EnginesThatShareThemShareCopiesOfEqualValuesOnly) {
  std::optional<Engine> first(std::in_place, model(1), sharing_);
  Engine second(model(Expr::symbol("n", {1, 4})), sharing_);
  EXPECT_LT(kept(), 1.15);
  first.reset();
  EXPECT_EQ(gain_of(second), 1);
  fill(2);
  Engine third(model(1), sharing_);
  EXPECT_EQ(gain_of(third), 1 << blocks);
  EXPECT_LT(kept(), 1.5);
}

}  // namespace
}  // namespace kilnrt
