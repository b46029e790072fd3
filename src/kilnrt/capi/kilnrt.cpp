#include "kilnrt/capi/kilnrt.h"

#include <algorithm>
#include <cstring>

#include "kilnrt/base/disk.h"
#include "kilnrt/capi/common.h"
#include "kilnrt/onnx/export.h"
#include "kilnrt/program/read.h"
#include "kilnrt/runtime/describe.h"
#include "kilnrt/runtime/file.h"

using namespace kilnrt;
using namespace kilnrt::capi;

static_assert(static_cast<int>(DType::boolean) == KILNRT_BOOL &&
              static_cast<int>(DType::i64) == KILNRT_INT64 &&
              static_cast<int>(DType::bf16) == KILNRT_BFLOAT16 &&
              static_cast<int>(DType::f64) == KILNRT_FLOAT64 &&
              static_cast<int>(DType::f8e4m3) == KILNRT_FLOAT8_E4M3FN &&
              static_cast<int>(DType::u64) == KILNRT_UINT64);

struct kilnrt_program {
  Program program;
};

struct kilnrt_engine {
  explicit kilnrt_engine(std::unique_ptr<Engine> built)
      : engine(std::move(built)),
        inputs(types_of(engine->held_model()->network->inputs())),
        outputs(types_of(engine->held_model()->network->outputs)) {}

  static std::vector<HostTensor> types_of(const Values& values) {
    std::vector<HostTensor> types;
    for (const Value value : values) {
      types.push_back({value.dtype()});
      for (const Expr& size : value.shape())
        types.back().shape.push_back(size.is_constant() ? size.value() : -1);
    }
    return types;
  }

  std::unique_ptr<Engine> engine;
  std::vector<HostTensor> inputs, outputs;  // with no data
};

namespace {
thread_local std::string last_error;
}  // namespace

namespace kilnrt::capi {

kilnrt_status failure(kilnrt_status status, const char* message) {
  last_error = message;
  return status;
}

Engine& engine_of(const kilnrt_engine* engine) { return *given(engine, "engine")->engine; }

Place place_of(const kilnrt_tensor& tensor) { return {tensor.data, tensor.location == KILNRT_ON_HOST}; }

TensorView view_of(const kilnrt_tensor& tensor) {
  require<InputError>(tensor.dtype >= 0 && tensor.dtype < std::ssize(dtype_facts), "no dtype has the number ",
                      tensor.dtype);
  require<InputError>(tensor.rank >= 0, "no tensor has rank ", tensor.rank);
  return {place_of(tensor), static_cast<DType>(tensor.dtype), given(tensor.shape, tensor.rank, "shape")};
}

}  // namespace kilnrt::capi

namespace {

kilnrt_tensor type_of(DType dtype, std::span<const int64_t> shape) {
  return {nullptr, shape.data(), static_cast<int32_t>(shape.size()), static_cast<int16_t>(dtype),
          KILNRT_ON_HOST};
}

void fill_type(const std::vector<HostTensor>& types, size_t index, kilnrt_tensor* type) {
  require<InputError>(index < types.size(), "there are ", types.size(), " tensors, so none has the index ",
                      index);
  *given(type, "type") = type_of(types[index].dtype, types[index].shape);
}

// On the stack for all but the longest lists, because a call is to allocate nothing.
class Views {
 public:
  Views(const kilnrt_tensor* tensors, size_t count) : many_(count > std::size(few_) ? count : 0) {
    all = {many_.empty() ? few_ : many_.data(), count};
    std::ranges::transform(given(tensors, count, "inputs"), all.begin(), view_of);
  }
  std::span<TensorView> all;

 private:
  TensorView few_[32];
  std::vector<TensorView> many_;
};

class CallOutputs : public OutputAllocator {
 public:
  explicit CallOutputs(const kilnrt_call& call) : call_(call) {}

  Place allocate(int port, DType dtype, std::span<const int64_t> shape) override {
    if (call_.allocate != nullptr) {
      kilnrt_tensor tensor = type_of(dtype, shape);
      call_.allocate(call_.user, port, &tensor);
      return place_of(tensor);
    }
    const TensorView view = view_of(call_.outputs[port]);
    if (view.dtype != dtype || !std::ranges::equal(view.shape, shape)) {
      fail<InputError>("output ", port, ": expected ", dtype, "[", join(shape), "], got ", view.dtype, "[",
                       join(view.shape), "]");
    }
    require<InputError>(view.place.data != nullptr || view.bytes() == 0, "output ", port, " has no memory");
    return view.place;
  }

 private:
  const kilnrt_call& call_;
};

std::optional<bool> choice_of(int32_t choice) {
  return choice == KILNRT_DEFAULT ? std::nullopt : std::optional(choice == KILNRT_YES);
}

LoadOptions options_of(const kilnrt_options* caller) {
  kilnrt_options options = {};
  if (caller != nullptr) {
    require<InputError>(caller->size >= sizeof caller->size, "kilnrt_options.size must be set to its sizeof");
    std::memcpy(&options, caller, std::min(caller->size, sizeof options));
  }
  LoadOptions result{.tf32_matmul = choice_of(options.tf32_matmul),
                     .tf32_convolution = choice_of(options.tf32_convolution),
                     .thorough_tuning = options.thorough_tuning == KILNRT_YES,
                     .threads = std::max(options.threads, 0),
                     .share_weights = options.share_weights == KILNRT_YES};
  if (options.weight_budget != nullptr) result.weight_budget = *options.weight_budget;
  if (options.device != nullptr) result.device = Device::parse(options.device);
  if (options.precision != nullptr) result.precision = parse_precision(options.precision);
  return result;
}

template <typename Make>
kilnrt_status make_engine(kilnrt_engine** engine, const Make& make) {
  return guarded([&] {
    *given(engine, "engine") = nullptr;
    *engine = new kilnrt_engine(make());
  });
}

HostWeight host_weight(const kilnrt_weight& weight) {
  const TensorView view = view_of(weight.tensor);
  HostWeight result{
      given(weight.name, "name"), view.place.data, view.dtype, {view.shape.begin(), view.shape.end()}};
  require<InputError>(result.data != nullptr || view.bytes() == 0, "weight '", result.name,
                      "' has no memory");
  if (!view.place.on_host) result.download = download;
  if (weight.strides != nullptr) {
    result.strides.assign(weight.strides, weight.strides + view.shape.size());
  } else {
    result.strides = evaluate(dense_strides({view.shape.begin(), view.shape.end()}), {});
  }
  return result;
}

std::vector<HostWeight> host_weights(const kilnrt_weight* weights, size_t count) {
  std::vector<HostWeight> all;
  for (const kilnrt_weight& weight : given(weights, count, "weights")) all.push_back(host_weight(weight));
  return all;
}

}  // namespace

const char* kilnrt_last_error() { return last_error.c_str(); }

const char* kilnrt_version() { return KILNRT_VERSION; }

size_t kilnrt_tensor_bytes(const kilnrt_tensor* tensor) {
  size_t bytes = 0;
  guarded([&] { bytes = view_of(*given(tensor, "tensor")).bytes(); });
  return bytes;
}

// --- Engines

kilnrt_status kilnrt_load(const char* path, const kilnrt_options* options, kilnrt_engine** engine) {
  return make_engine(engine, [&] { return load(given(path, "path"), options_of(options)); });
}

kilnrt_status kilnrt_save(const kilnrt_engine* engine, const char* path) {
  return guarded([&] { save(engine_of(engine), given(path, "path")); });
}

void kilnrt_engine_free(kilnrt_engine* engine) { delete engine; }

kilnrt_status kilnrt_deserialize(const void* data, size_t size, const kilnrt_options* options,
                                 kilnrt_engine** engine) {
  return make_engine(engine, [&] {
    return load(read_engine(Bytes::copy_of(given(data, "data"), size)), options_of(options));
  });
}

kilnrt_status kilnrt_serialize(const kilnrt_engine* engine, int (*write)(void*, const void*, size_t),
                               void* user) {
  return guarded([&] {
    serialize(engine_of(engine), [&](const void* data, size_t size) {
      require(given(write, "write")(user, data, size) == 0, "the engine could not be written");
    });
  });
}

size_t kilnrt_input_count(const kilnrt_engine* engine) {
  return engine != nullptr ? engine->inputs.size() : 0;
}

size_t kilnrt_output_count(const kilnrt_engine* engine) {
  return engine != nullptr ? engine->outputs.size() : 0;
}

kilnrt_status kilnrt_input_type(const kilnrt_engine* engine, size_t index, kilnrt_tensor* type) {
  return guarded([&] { fill_type(given(engine, "engine")->inputs, index, type); });
}

kilnrt_status kilnrt_output_type(const kilnrt_engine* engine, size_t index, kilnrt_tensor* type) {
  return guarded([&] { fill_type(given(engine, "engine")->outputs, index, type); });
}

kilnrt_status kilnrt_describe(const kilnrt_engine* engine, const char* what, const char** text) {
  return guarded([&] {
    thread_local std::string kept;
    kept = describe(engine_of(engine), given(what, "what"));
    *given(text, "text") = kept.c_str();
  });
}

// --- Methods and sessions

size_t kilnrt_method_count(const kilnrt_engine* engine) {
  return engine != nullptr ? engine->engine->method_names().size() : 0;
}

const char* kilnrt_method_name(const kilnrt_engine* engine, size_t index) {
  return index < kilnrt_method_count(engine) ? engine->engine->method_names()[index].c_str() : nullptr;
}

kilnrt_status kilnrt_method(const kilnrt_engine* engine, const char* name, kilnrt_engine** method) {
  return make_engine(method,
                     [&] { return std::make_unique<Engine>(engine_of(engine).method(given(name, "name"))); });
}

kilnrt_status kilnrt_session(const kilnrt_engine* engine, kilnrt_engine** session) {
  return make_engine(session, [&] { return std::make_unique<Engine>(engine_of(engine).session()); });
}

// --- Calls

kilnrt_status kilnrt_run(kilnrt_engine* engine, const kilnrt_call* call) {
  return guarded([&] {
    Engine& target = engine_of(engine);
    if (given(call, "call")->allocate == nullptr) {
      require<InputError>(
          given(call->outputs, call->output_count, "outputs").size() == engine->outputs.size(),
          "expected an allocator or ", engine->outputs.size(), " outputs, got ", call->output_count);
    }
    const Views inputs(call->inputs, call->input_count);
    CallOutputs outputs(*call);
    CallOptions options{call->stream};
    if (call->seed != 0) options.seed = call->seed;
    target.run(inputs.all, outputs, options);
  });
}

kilnrt_status kilnrt_synchronize(kilnrt_engine* engine, void* stream) {
  return guarded([&] { engine_of(engine).synchronize(stream); });
}

kilnrt_status kilnrt_prepare(kilnrt_engine* engine, const kilnrt_tensor* inputs, size_t count) {
  return guarded([&] { engine_of(engine).prepare(Views(inputs, count).all); });
}

// --- Weights and state

kilnrt_status kilnrt_refit(kilnrt_engine* engine, const kilnrt_weight* weights, size_t count) {
  return guarded([&] { engine_of(engine).refit_from(borrow_weights(host_weights(weights, count))); });
}

kilnrt_status kilnrt_set_weight_budget(kilnrt_engine* engine, const size_t* bytes) {
  return guarded([&] { engine_of(engine).set_weight_budget(bytes ? std::optional(*bytes) : std::nullopt); });
}

kilnrt_status kilnrt_read_state(const kilnrt_engine* engine, kilnrt_allocator allocate, void* user) {
  return guarded([&] {
    const Weights values = engine_of(engine).state();
    const std::vector<StateInfo> states = engine_of(engine).states();
    for (size_t index = 0; index < states.size(); ++index) {
      const auto value = values.find(states[index].name);
      if (value == values.end()) continue;
      kilnrt_tensor tensor = type_of(value->second.dtype, value->second.shape);
      given(allocate, "allocate")(user, index, &tensor);
      require(tensor.data != nullptr && tensor.location == KILNRT_ON_HOST,
              "the allocator gave no host memory");
      std::memcpy(tensor.data, value->second.data.get(), value->second.bytes());
    }
  });
}

kilnrt_status kilnrt_reset_state(kilnrt_engine* engine) {
  return guarded([&] { engine_of(engine).reset_state(); });
}

// --- Programs

kilnrt_status kilnrt_program_read(const char* json, size_t size, const kilnrt_weight* weights, size_t count,
                                  kilnrt_program** program) {
  return guarded([&] {
    *given(program, "program") = nullptr;
    *program = new kilnrt_program{read_program({given(json, "json"), size}, host_weights(weights, count))};
  });
}

kilnrt_status kilnrt_program_borrow(const char* json, size_t size, const kilnrt_weight* weights, size_t count,
                                    kilnrt_program** program) {
  return guarded([&] {
    *given(program, "program") = nullptr;
    Program read = read_program({given(json, "json"), size}, {});
    read.weights = borrow_weights(host_weights(weights, count));
    *program = new kilnrt_program{std::move(read)};
  });
}

void kilnrt_program_free(kilnrt_program* program) { delete program; }

kilnrt_status kilnrt_build(const kilnrt_program* program, const kilnrt_options* options,
                           kilnrt_engine** engine) {
  return make_engine(engine, [&] { return build(given(program, "program")->program, options_of(options)); });
}

kilnrt_status kilnrt_build_methods(const char* const* names, const kilnrt_program* const* programs,
                                   size_t count, const kilnrt_options* options, kilnrt_engine** engine) {
  return make_engine(engine, [&] {
    std::vector<std::pair<std::string, const Program*>> methods;
    for (size_t i = 0; i < count; ++i) {
      methods.emplace_back(given(given(names, "names")[i], "names[i]"),
                           &given(given(programs, "programs")[i], "programs[i]")->program);
    }
    return build_methods(methods, options_of(options));
  });
}

kilnrt_status kilnrt_write_onnx(const kilnrt_program* program, const char* path, const char* settings,
                                const char** summary) {
  return guarded([&] {
    thread_local std::string kept;
    kept = onnx::export_program(given(program, "program")->program, given(path, "path"),
                                given(settings, "settings"));
    *given(summary, "summary") = kept.c_str();
  });
}

// For python/kilnrt/tensorrt.py. It is no part of the public C interface.
extern "C" [[gnu::visibility("default")]] kilnrt_status kilnrt_write_file(const char* path, const char* data,
                                                                          size_t size) {
  return guarded([&] { write_file(given(path, "path"), {data, size}); });
}

kilnrt_status kilnrt_unsupported_nodes(const kilnrt_program* program,
                                       void (*report)(void*, const kilnrt_unsupported_node*), void* user) {
  return guarded([&] {
    for (const auto& [origin, reason, position, has_converter] :
         unsupported_nodes(given(program, "program")->program)) {
      const kilnrt_unsupported_node node{
          origin.node.c_str(), origin.target.c_str(), origin.source.c_str(), reason.c_str(), position,
          has_converter};
      given(report, "report")(user, &node);
    }
  });
}

kilnrt_status kilnrt_input_layouts(const kilnrt_program* program, const char** text) {
  return guarded([&] {
    thread_local std::string kept;
    kept = input_layouts(given(program, "program")->program);
    *given(text, "text") = kept.c_str();
  });
}

kilnrt_status kilnrt_supported_operators(const char** text) {
  return guarded([&] {
    thread_local std::string kept;
    kept = join(supported_operators(), "\n");
    *given(text, "text") = kept.c_str();
  });
}
