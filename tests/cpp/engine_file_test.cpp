#include <random>

#include "forged_files.h"
#include "kilnrt/base/byte_source.h"
#include "kilnrt/base/disk.h"
#include "small_networks.h"

namespace kilnrt {
namespace {

using namespace small;
using forged::field, forged::parse;

std::string file_of(const SavedEngine& saved) {
  std::string file;
  write_engine(saved,
               [&](const void* data, size_t size) { file.append(static_cast<const char*>(data), size); });
  return file;
}

template <typename Kind>
std::vector<Kind> all(const Model& model) {
  std::vector<Kind> found;
  for_each_layer(*model.network, [&](const Layer& layer) {
    if (const auto* kind = std::get_if<Kind>(&layer.op)) found.push_back(*kind);
  });
  return found;
}

// Its input plus each of some weights.
Model adding(const std::vector<Bytes>& weights, const char* name = "forward") {
  Model model = Model::from(network_of([&](Network& n) -> Values {
    const Type type{DType::f32, {static_cast<int64_t>(weights[0].size / sizeof(float))}};
    Value x = input(n, "x", type);
    for (size_t i = 0; i < weights.size(); ++i) x = x + constant(n, weights[i], type, str("w", i));
    return {x};
  }));
  model.name = name;
  return model;
}

std::string refusal_of(const std::string& file) {
  return message_of<FormatError>([&] { parse(file); });
}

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

TEST(EngineFile, StoresOnceWhatMethodsShare) {
  const Bytes shared = float_bytes(Floats(10'000, 1)), own = float_bytes(Floats(10'000, 2));
  Model second = adding({shared, own}, "decode");
  second.signature.input_layouts = "[1]";
  const std::string file = file_of({.model = adding({shared}, "encode"), .others = {second}});
  EXPECT_LT(file.size(), 85'000);
  const SavedEngine saved = parse(file);
  ASSERT_EQ(saved.others.size(), 1);
  EXPECT_EQ(str(saved.model.name, " ", saved.others[0].name), "encode decode");
  EXPECT_EQ(saved.others[0].signature.input_layouts, "[1]");
  EXPECT_EQ(all<op::Constant>(saved.model)[0].bytes, all<op::Constant>(saved.others[0])[0].bytes);
  EXPECT_EQ(file_of(saved), file);
}

TEST(EngineFile, ZeroStateTakesNoSpace) {
  const auto holding = [](const std::vector<Bytes>& initials) {
    return Model::from(network_of([&](Network& n) {
      Values states;
      for (const Bytes& initial : initials) {
        const auto count = static_cast<int64_t>(initial.size / sizeof(float));
        states.push_back(state(n, initial, {DType::f32, {count}}, str("state", states.size())));
        n.updates.push_back({states.back(), states.back() + 1});
      }
      return states;
    }));
  };
  const Bytes vast = Bytes::zeros(size_t{64} << 30);
  const std::string file = file_of({holding({vast, float_bytes(Floats(100'000)), float_bytes({0, -0.0F})})});
  EXPECT_LT(file.size(), 4096);
  const std::vector<op::State> states = all<op::State>(parse(file).model);
  EXPECT_EQ(states[0].initial.size, vast.size);
  EXPECT_TRUE(states[0].initial.is_zero() && states[1].initial.is_zero());
  EXPECT_NE(states[0].initial.data, states[1].initial.data);
  EXPECT_FALSE(states[2].initial.is_zero());
}

TEST(EngineFile, FetchesEachWeightOnceAndHoldsOneAtATime) {
  struct Far : ByteSource {
    Far(float value, std::vector<std::weak_ptr<const void>>& fetched) : value(value), fetched(fetched) {}
    Bytes fetch() const override {
      for (const auto& earlier : fetched) EXPECT_TRUE(earlier.expired());
      Bytes bytes = float_bytes({value});
      fetched.emplace_back(bytes.data);
      return bytes;
    }
    float value;
    std::vector<std::weak_ptr<const void>>& fetched;
  };
  std::vector<std::weak_ptr<const void>> fetched;
  const auto far = [&](float value) {
    return Bytes::from(std::make_shared<Far>(value, fetched), sizeof value);
  };
  const Bytes tied = far(10);
  const std::string file = file_of({adding({tied, far(200), tied})});
  EXPECT_EQ(fetched.size(), 2);
  EXPECT_EQ(values_of(load(parse(file))->run({floats({1})})[0]), Floats{221});
}

// Generated code lists symbols oldest first, and the file's kernels are found by their code.
TEST(EngineFile, SymbolsKeepTheirOrder) {
  const Expr a = Expr::symbol("a", {1, 9}), b = Expr::symbol("b", {1, 9}), c = Expr::symbol("c", {1, 9});
  const Model model = Model::from(network_of(
      [&](Network& n) -> Values { return {reshape(input(n, "x", {DType::f32, {c, a, b}}), {a * b * c})}; }));
  const SavedEngine saved = parse(file_of({model}));
  EXPECT_EQ(join(symbols_of(saved.model.network->outputs[0].size(0)), " "), "a b c");
}

// --- What a later release may write

// A method that gives its float32 input, written out by number. Each argument is added to a record.
std::string engine_section(const std::string& kind = "input", const std::string& in_attributes = {},
                           const std::string& in_engine = {}, const std::string& dtype = "float32") {
  const std::string op = field(1, kind) + field(2, field(1, "x") + in_attributes);
  const std::string type = field(1, dtype) + field(2, field(1, 2));
  const std::string network = field(2, field(1, op) + field(3, type)) + field(3, 0);
  const std::string port = field(1, "tensor") + field(2, "x");
  const std::string method =
      field(1, "forward") + field(2, field(1, port) + field(2, port)) + field(4, network);
  return field(1, "cpu") + field(6, method) + in_engine;
}

std::string required(const std::string& record, int64_t number, const std::string& name) {
  return field(1, field(1, record) + field(2, number) + field(3, name));
}

TEST(EngineFile, SkipsWhatIsOptional) {
  const std::string file = forged::file(
      {{"notes", "later", true}, {"engine", engine_section("input", field(90, "hint"), field(91, 7))}},
      field(92, "more") + required("input", 91, "of another number") + required("map", 90, "or record"));
  EXPECT_EQ(values_of(load(parse(file))->run({floats({1, 2})})[0]), (Floats{1, 2}));
}

TEST(EngineFile, RefusesByNameWhatItNeedsAndDoesNotKnow) {
  const auto with = [](const std::string& engine, const std::string& head = {}) {
    return forged::file({{"engine", engine}}, head);
  };
  const std::pair<std::string, const char*> cases[] = {
      {with(engine_section("wavelet")), "'wavelet' is no known layer"},
      {with(engine_section("input", {}, {}, "float2")), "'float2' is no known dtype"},
      {with(engine_section("input", field(90, 1)), required("input", 90, "sharded")),
       "'sharded' is no known field of 'input'"},
      {with(engine_section(), field(90, 1) + required("contents", 90, "cipher")),
       "'cipher' is no known field of 'contents'"},
      {forged::file({{"engine", engine_section()}, {"scales", "12"}}), "'scales' is no known section"}};
  for (const auto& [file, words] : cases) {
    EXPECT_EQ(refusal_of(file), str("the engine file needs a later KilnRT: ", words));
  }
  EXPECT_NE(refusal_of(forged::file(3, {}, {})).find("format version 3"), std::string::npos);
}

// Past the checksum, a changed file is either refused or another valid network.
TEST(EngineFile, AMalformedFileIsAFormatError) {
  std::vector<std::string> files = {file_of({Model::from(loop_then_branch())})};
  for (const char* name : {"control", "language_float16", "nested", "ordering", "stateful", "vision"}) {
    files.emplace_back(format::text_of(map_file(str(KILNRT_TEST_DATA, "/version1/", name, ".kiln"))));
    files.push_back(file_of(parse(files.back())));
  }
  std::mt19937 random(1);
  for (const std::string& good : files) {
    int refused = 0;
    for (int round = 0; round < 200; ++round) {
      std::string file = good;
      for (int changes = 0; changes <= round % 3; ++changes) {
        char& byte = file[random() % file.size()];
        byte = static_cast<char>(round % 2 == 0 ? random() : byte + 2);  // the next number is often valid
      }
      try {
        parse(forged::sealed(file));
      } catch (const FormatError&) {
        ++refused;
      }
    }
    EXPECT_GT(refused, 10);
  }
}

}  // namespace
}  // namespace kilnrt
