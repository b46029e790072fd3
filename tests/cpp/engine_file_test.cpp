#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cstring>
#include <random>

#include "kilnrt/runtime/file.h"
#include "small_networks.h"

namespace kilnrt {
namespace {

using namespace small;

std::string file_of(const SavedEngine& saved) {
  std::string file;
  write_engine(saved,
               [&](const void* data, size_t size) { file.append(static_cast<const char*>(data), size); });
  return file;
}

SavedEngine parse(const std::string& file) { return read_engine(Bytes::copy_of(file.data(), file.size())); }

TEST(EngineFile, KeepsNestedNetworksAndTheirSymbols) {
  const std::string file = file_of({Model::from(loop_then_branch()), {}, {.tf32_matmul = true}, "kernels"});
  const SavedEngine saved = parse(file);
  EXPECT_EQ(file_of(saved), file);
  EXPECT_TRUE(saved.options.tf32_matmul);
  EXPECT_EQ(saved.cache, "kernels");
  EXPECT_EQ(values_of(load(saved)->run({floats({5, 1})})[0]), (Floats{-160, -32}));
}

TEST(EngineFile, HoldsThePresentState) {
  Engine engine = engine_of(accumulator());
  engine.run({floats({1})});
  EXPECT_EQ(values_of(load(parse(file_of(snapshot(engine))))->run({floats({1})})[0]), Floats{12});
}

TEST(EngineFile, OfAMissingGpuLoadsElsewhere) {
  const std::string file =
      file_of({Model::from(two_products()), {Device::Kind::cuda, 999}, {}, "its kernels"});
  const std::unique_ptr<Engine> engine = load(parse(file));
  EXPECT_EQ(engine->options().device, Device::best());
  EXPECT_EQ(values_of(engine->run({floats({1, 2}, {1, 2})})[0]), (Floats{3, 6}));
}

TEST(EngineFile, EveryCutAndEveryFlippedBitIsNoticed) {
  std::string file = file_of({Model::from(two_products())});
  for (size_t at = 0; at < file.size(); ++at) {
    EXPECT_THROW(parse(file.substr(0, at)), FormatError);
    file[at] ^= static_cast<char>(1 << at % 8);
    EXPECT_THROW(parse(file), FormatError);
    file[at] ^= static_cast<char>(1 << at % 8);
  }
}

// Past the checksum, a changed description is either refused or another valid network.
TEST(EngineFile, AMalformedDescriptionIsAFormatError) {
  const std::string good = file_of({Model::from(loop_then_branch())});
  std::mt19937 random(1);
  int refused = 0;
  for (int round = 0; round < 2000; ++round) {
    std::string file = good;
    file[random() % file.size()] = static_cast<char>(random());
    const XXH64_hash_t checksum = XXH3_64bits(file.data(), file.size() - sizeof checksum);
    std::memcpy(&file[file.size() - sizeof checksum], &checksum, sizeof checksum);
    try {
      parse(file);
    } catch (const FormatError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 500);
}

}  // namespace
}  // namespace kilnrt
