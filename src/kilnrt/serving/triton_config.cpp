#include "kilnrt/serving/triton_config.h"

#include <algorithm>
#include <iomanip>
#include <set>

#include "kilnrt/base/error.h"
#include "kilnrt/generate/settings.h"
#include "kilnrt/runtime/labels.h"

namespace kilnrt::serving {
namespace {

using Tensor = TritonConfig::Tensor;

// As in NumPy, float32 stands for a result of any other type.
const std::map<DType, std::string> datatypes = {
    {DType::boolean, "BOOL"}, {DType::u8, "UINT8"},  {DType::u16, "UINT16"}, {DType::u32, "UINT32"},
    {DType::i8, "INT8"},      {DType::i16, "INT16"}, {DType::i32, "INT32"},  {DType::i64, "INT64"},
    {DType::f16, "FP16"},     {DType::f32, "FP32"},  {DType::f64, "FP64"}};

constexpr const char* sequence_batching = R"(sequence_batching {
  max_sequence_idle_microseconds: 60000000
  oldest { max_candidate_sequences: 64 }
}
)";

// Nothing in a name can end its string.
std::string quoted(const std::string& name) {
  std::string text = "\"";
  for (const unsigned char c : name) {
    const bool is_plain = c >= ' ' && c <= '~' && c != '"' && c != '\\';
    text += is_plain ? str(c) : str('\\', std::oct, std::setw(3), std::setfill('0'), int{c});
  }
  return text + '"';
}

// Triton has neither scalars nor sizes that are always 0.
Tensor tensor_of(std::string name, const Type& type, bool is_batched) {
  Tensor tensor{std::move(name), datatypes.contains(type.dtype) ? datatypes.at(type.dtype) : "FP32"};
  for (const Expr& size : std::span(type.shape).subspan(is_batched ? 1 : 0))
    tensor.dims.push_back(size.is_constant() && size != 0 ? size.value() : -1);
  if (tensor.dims.empty()) tensor.dims = {1};
  return tensor;
}

void add_method(TritonConfig& config, const Engine& method) {
  const std::shared_ptr<const Model> model = method.held_model();
  const bool is_one_of_several = method.method_names().size() > 1, is_batched = config.batching.max_size > 0;
  const std::string prefix = is_one_of_several ? model->name + "." : "";
  const std::vector<std::string> names = output_names(*model);
  for (size_t i = 0; i < names.size(); ++i)
    config.outputs.push_back(tensor_of(prefix + names[i], model->network->outputs[i].type(), is_batched));

  std::vector<Port> ports = model->signature.inputs;
  std::erase_if(ports, [](const Port& port) { return port.kind == Port::Kind::constant; });
  for (int i = 0; i < ports.size(); ++i) {
    const Value input = model->network->inputs()[i];
    const std::string& name = input.as<op::Input>()->name;
    require<UnsupportedError>(!is_float8(input.dtype()), "input '", name, "' is ", input.dtype(),
                              ", and Triton has no such type: let the model take a wider one");
    const bool is_number = ports[i].kind == Port::Kind::number;
    config.inputs.push_back(
        tensor_of(prefix + name, is_number ? Type{DType::i64} : input.type(), is_batched));
    if (input.dtype() == DType::bf16) config.inputs.back().datatype = "BF16";
    config.inputs.back().is_optional = is_one_of_several;
    const bool is_updated = method.executable()->inputs().is_updated(i);
    config.needs_host_inputs |= is_number || is_updated || input.rank() == (is_batched ? 1 : 0);
    if (is_updated)
      config.outputs.push_back(tensor_of(str(prefix, "updated_", name), input.type(), is_batched));
  }
}

void add_generator(TritonConfig& config, const Engine& engine) {
  const std::vector<int64_t> features = generation::Settings::of(engine).feature_shape;
  config.inputs = {
      features.empty() ? Tensor{"input_ids", "INT64", {-1}} : Tensor{"input_features", "FP32", features},
      {"max_new_tokens", "INT64", {1}, true},
      {"temperature", "FP32", {1}, true},
      {"top_k", "INT64", {1}, true},
      {"top_p", "FP32", {1}, true},
      {"seed", "UINT64", {1}, true},
      {"stop_tokens", "INT64", {-1}, true}};
  config.needs_host_inputs = true;
  config.outputs = {{"token", "INT64", {1}}};
}

Batching batching_of_methods(const Engine& engine, std::optional<int64_t> limit) {
  if (limit == 0) return {0, "max_batch_size is 0"};
  Batching all{INT64_MAX};
  for (const std::string& name : engine.method_names()) {
    Batching one = batching_of(*engine.method(name).held_model(), limit);
    if (engine.method_names().size() > 1 && one.max_size == 0)
      one.obstacle = str("in method '", name, "', ", one.obstacle);
    if (one.max_size < all.max_size) all = one;
  }
  return all;
}

void check_names(const std::vector<Tensor>& tensors) {
  std::set<std::string> names;
  for (const Tensor& tensor : tensors) {
    require<UnsupportedError>(names.insert(tensor.name).second, "two tensors would be named '", tensor.name,
                              "'");
    require<UnsupportedError>(tensor.name.find('\0') == std::string::npos,
                              "Triton cannot name a tensor with a null character");
  }
}

std::string entry(const char* field, const Tensor& tensor, const char* more = "") {
  return str(field, " { name: ", quoted(tensor.name), " data_type: TYPE_", tensor.datatype, " dims: [",
             join(tensor.dims), "]", tensor.is_optional ? " optional: true" : "", more, " }\n");
}

}  // namespace

TritonConfig TritonConfig::of(const Engine& engine, std::optional<int64_t> max_batch_size) {
  require<InputError>(max_batch_size.value_or(0) >= 0, "max_batch_size must be 0 or more");
  TritonConfig config{.is_on_gpu = !engine.options().device.is_cpu()};
  if (generation::is_generator(engine)) {
    config.kind = "generator";
    config.batching.obstacle = "a generator batches its requests itself";
    add_generator(config, engine);
  } else {
    const bool has_state = !engine.states().empty();
    config.kind = has_state ? "sequences" : "stateless";
    config.batching = has_state ? Batching{0, "each sequence has state of its own"}
                                : batching_of_methods(engine, max_batch_size);
    for (const std::string& name : engine.method_names()) add_method(config, engine.method(name));
  }
  require<InputError>(max_batch_size.value_or(0) == 0 || config.batching.max_size > 0,
                      "requests cannot be batched: ", config.batching.obstacle);
  check_names(config.inputs);
  check_names(config.outputs);
  return config;
}

std::string TritonConfig::text() const {
  const bool is_batched = batching.max_size > 0;
  std::string text = str("backend: \"python\"\nmax_batch_size: ", batching.max_size, "\n");
  // Triton would end a batch at the first request of another shape. The model sorts them itself.
  for (const Tensor& input : inputs)
    text += entry("input", input, is_batched ? " allow_ragged_batch: true" : "");
  for (const Tensor& output : outputs) text += entry("output", output);
  if (is_batched) text += "dynamic_batching { }\n";
  if (kind == "sequences") text += sequence_batching;
  if (kind == "generator") text += "model_transaction_policy { decoupled: true }\n";
  text += str("instance_group { kind: ", is_on_gpu ? "KIND_GPU" : "KIND_CPU", " count: 1 }\n");
  if (is_on_gpu && !needs_host_inputs)
    text += "parameters { key: \"FORCE_CPU_ONLY_INPUT_TENSORS\" value { string_value: \"no\" } }\n";
  return text;
}

}  // namespace kilnrt::serving
