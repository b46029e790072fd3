#include <algorithm>

#include "kilnrt/capi/kilnrt.h"
#include "kilnrt/runtime/file.h"
#include "small_networks.h"

namespace kilnrt {
namespace {

using namespace small;

class CApi : public testing::Test {
 protected:
  void SetUp() override {
    std::string file;
    write_engine({Model::from(two_products())},
                 [&](const void* data, size_t size) { file.append(static_cast<const char*>(data), size); });
    ASSERT_EQ(kilnrt_deserialize(file.data(), file.size(), nullptr, &engine), KILNRT_OK);
  }
  void TearDown() override { kilnrt_engine_free(engine); }

  kilnrt_engine* engine = nullptr;
  Floats x = {1, 2}, y = {0, 0};
  int64_t shape[2] = {1, 2};
  kilnrt_tensor input = {x.data(), shape, 2, KILNRT_FLOAT32, KILNRT_ON_HOST};
  kilnrt_tensor output = {y.data(), shape, 2, KILNRT_FLOAT32, KILNRT_ON_HOST};
  kilnrt_call call = {&input, 1, &output, 1};
};

TEST_F(CApi, RunsIntoTheCallersMemory) {
  kilnrt_tensor type;
  ASSERT_EQ(kilnrt_output_type(engine, 0, &type), KILNRT_OK);
  EXPECT_EQ(std::vector(type.shape, type.shape + type.rank), (std::vector<int64_t>{-1, 2}));
  ASSERT_EQ(kilnrt_run(engine, &call), KILNRT_OK);
  EXPECT_EQ(y, (Floats{3, 6}));
}

TEST_F(CApi, RefusesBadArgumentsAndStaysUsable) {
  const auto refuses = [&](auto& field, auto wrong, std::string_view cause) {
    const auto right = std::exchange(field, wrong);
    EXPECT_EQ(kilnrt_run(engine, &call), KILNRT_INPUT_ERROR) << cause;
    EXPECT_NE(std::string_view(kilnrt_last_error()).find(cause), std::string_view::npos)
        << kilnrt_last_error();
    field = right;
  };
  refuses(engine, nullptr, "'engine' is NULL");
  refuses(call.inputs, nullptr, "'inputs' is NULL");
  refuses(call.input_count, 0, "expected 1 inputs");
  refuses(call.output_count, 0, "an allocator or 1 outputs");
  refuses(input.data, nullptr, "null pointer");
  refuses(input.shape, nullptr, "'shape' is NULL");
  refuses(input.rank, -1, "rank -1");
  refuses(input.dtype, 99, "no dtype");
  refuses(shape[0], -1, "from 1 to 1000");
  refuses(output.rank, 1, "output 0: expected float32[1, 2], got float32[1]");
  refuses(output.data, nullptr, "no memory");
  EXPECT_EQ(kilnrt_input_type(engine, 1, &input), KILNRT_INPUT_ERROR);
  EXPECT_EQ(kilnrt_run(engine, &call), KILNRT_OK);
}

TEST_F(CApi, RefusesAWeightThatIsNotWhereItIsSaidToBe) {
  const kilnrt_weight scale = {"scale", {x.data(), shape, 1, KILNRT_FLOAT32, KILNRT_ON_DEVICE}};
  EXPECT_EQ(kilnrt_refit(engine, &scale, 1), KILNRT_INPUT_ERROR);
  EXPECT_TRUE(std::string_view(kilnrt_last_error()).ends_with("no GPU has its address"));
  ASSERT_EQ(kilnrt_run(engine, &call), KILNRT_OK);
  EXPECT_EQ(y, (Floats{3, 6}));
}

TEST_F(CApi, RefitsFromAStridedWeight) {
  Floats columns = {1, 0, 0, 0, 1, 0, 2, 0};
  const int64_t sizes[] = {2, 2}, strides[] = {2, 4};
  const kilnrt_weight swap = {"swap", {columns.data(), sizes, 2, KILNRT_FLOAT32, KILNRT_ON_HOST}, strides};
  ASSERT_EQ(kilnrt_refit(engine, &swap, 1), KILNRT_OK);
  std::ranges::fill(columns, 0);
  ASSERT_EQ(kilnrt_run(engine, &call), KILNRT_OK);
  EXPECT_EQ(y, (Floats{3, 33}));
}

TEST_F(CApi, HandlesOutliveTheOneThatTheyCameFrom) {
  ASSERT_EQ(kilnrt_method_count(engine), 1);
  EXPECT_STREQ(kilnrt_method_name(engine, 0), "forward");
  EXPECT_EQ(kilnrt_method_name(engine, 1), nullptr);
  kilnrt_engine *session = nullptr, *method = nullptr;
  ASSERT_EQ(kilnrt_session(engine, &session), KILNRT_OK);
  kilnrt_engine_free(std::exchange(engine, session));
  EXPECT_EQ(kilnrt_method(engine, "backward", &method), KILNRT_INPUT_ERROR);
  ASSERT_EQ(kilnrt_method(engine, "forward", &method), KILNRT_OK);
  kilnrt_engine_free(std::exchange(engine, method));
  ASSERT_EQ(kilnrt_run(engine, &call), KILNRT_OK);
  EXPECT_EQ(y, (Floats{3, 6}));
}

TEST_F(CApi, AnAllocatorMayFail) {
  call.allocate = [](void*, size_t, kilnrt_tensor*) {};
  EXPECT_EQ(kilnrt_run(engine, &call), KILNRT_ERROR);
  EXPECT_TRUE(std::string_view(kilnrt_last_error()).starts_with("out of memory"));
}

}  // namespace
}  // namespace kilnrt
