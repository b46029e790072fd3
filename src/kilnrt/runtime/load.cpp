#include <algorithm>
#include <cstring>

#include "kilnrt/base/disk.h"
#include "kilnrt/base/hooks.h"
#include "kilnrt/convert/added.h"
#include "kilnrt/program/read.h"
#include "kilnrt/runtime/file.h"
#include "kilnrt/runtime/format/format.h"
#include "kilnrt/runtime/methods.h"
#include "kilnrt/runtime/weights/held.h"
#include "kilnrt/runtime/weights/narrow.h"

namespace kilnrt {
namespace {

void announce(const LoadOptions& options, std::string_view part) {
  if (options.progress) options.progress(part);
}

std::unique_ptr<Engine> start(std::vector<Model> methods, const Device& device, BackendOptions backend,
                              const LoadOptions& options, std::string_view cache = {},
                              bool keep_weights_apart = false) {
  backend.tf32_matmul = options.tf32_matmul.value_or(backend.tf32_matmul);
  backend.tf32_convolution = options.tf32_convolution.value_or(backend.tf32_convolution);
  backend.thorough_tuning |= options.thorough_tuning;
  backend.threads = options.threads;
  return std::make_unique<Engine>(Engine::with_methods(
      std::move(methods),
      {device, backend, options.progress, options.share_weights, keep_weights_apart, options.weight_budget},
      cache));
}

SavedEngine saved_as(const Engine& engine, std::vector<Model> methods) {
  for (Model& method : methods) method.tuned_for = engine.method(method.name).tuned_for();
  return {methods.front(),
          engine.options().device,
          engine.options().backend,
          engine.backend().export_cache(),
          {methods.begin() + 1, methods.end()},
          engine.options().keep_weights_apart};
}

std::vector<Model> methods_of(SavedEngine& saved) {
  saved.others.insert(saved.others.begin(), std::move(saved.model));
  return std::move(saved.others);
}

Model convert_method(const std::string& name, const Program& program, const LoadOptions& options,
                     bool is_alone) {
  try {
    Model model = Model::from(program, {options.precision});
    model.name = name;
    return model;
  } catch (const UnsupportedError& error) {
    if (is_alone) throw;
    fail<UnsupportedError>("method '", name, "': ", error.what());
  }
}

// A program that was saved by itself is called "model".
std::vector<std::string> method_names_for(const std::vector<std::string>& programs) {
  return programs == std::vector<std::string>{"model"} ? std::vector{Model().name} : programs;
}

// A package with a program called "model" serves for that one, even if the others are of no use.
std::unique_ptr<Engine> build_package(const std::string& path, const LoadOptions& options) {
  const auto build_named = [&](const std::vector<std::string>& names) {
    std::vector<Program> programs;
    if (has_added_converters()) {
      // Unlike KilnRT's own, they may look at a weight's bytes.
      for (const std::string& name : names) programs.push_back(read_pt2(path, name));
    } else {
      programs = open_pt2(path, names);
    }
    std::vector<std::pair<std::string, const Program*>> methods;
    for (size_t i = 0; i < names.size(); ++i) methods.emplace_back(method_names_for(names)[i], &programs[i]);
    return build_methods(methods, options);
  };
  const std::vector<std::string> names = programs_in_pt2(path);
  if (names.size() == 1 || names.front() != "model") return build_named(names);
  try {
    return build_named(names);
  } catch (const Interrupted&) {
    throw;
  } catch (const Error& error) {
    std::unique_ptr<Engine> engine = build_named({names.front()});
    warn(str(path, ": only the program 'model' was built, because ", error.what()));
    return engine;
  }
}

void keep_precision(const LoadOptions& options) {
  require(!options.precision, "an engine file's precision was fixed when it was built");
}

std::optional<SavedEngine> read_if_engine(const std::string& path, const LoadOptions& options) {
  announce(options, "reading");
  const Bytes file = map_file(path);
  const size_t shown = std::min(file.size, format::magic.size());
  if (shown == 0 || std::memcmp(file.data.get(), format::magic.data(), shown) != 0) return {};
  try {
    return read_engine(file);
  } catch (const FormatError& error) {
    fail<FormatError>(path, ": ", error.what());
  }
}

}  // namespace

DType parse_precision(std::string_view name) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    if (name == name_of(dtype)) return dtype;
  }
  fail("unknown precision '", name, "': use float16 or bfloat16");
}

SavedEngine snapshot(const Engine& engine) {
  return saved_as(engine, with_host_weights(engine.held_models(true)));
}

void serialize(const Engine& engine, const Sink& sink) {
  write_engine(saved_as(engine, engine.held_models(true)), sink);
}

void save(const Engine& engine, const std::string& path) {
  AtomicFile file(path);
  serialize(engine, [&](const void* data, size_t size) { file.write(data, size); });
  file.commit();
}

std::unique_ptr<Engine> build(const Program& program, const LoadOptions& options) {
  return build_methods({{Model().name, &program}}, options);
}

std::unique_ptr<Engine> build_methods(const std::vector<std::pair<std::string, const Program*>>& programs,
                                      const LoadOptions& options) {
  announce(options, "converting");
  std::vector<Model> methods;
  for (const auto& [name, program] : programs)
    methods.push_back(convert_method(name, *program, options, programs.size() == 1));
  if (options.precision) methods = narrow_weights(join_methods(std::move(methods)), *options.precision);
  return start(std::move(methods), options.device ? *options.device : Device::best(), {}, options);
}

std::unique_ptr<Engine> load(SavedEngine saved, const LoadOptions& options) {
  keep_precision(options);
  // The emulated device runs the host's compiler, so a file cannot choose it.
  const bool can_stay = saved.device.kind != Device::Kind::cuda_emulated;
  Device device = saved.device;
  if (options.device) {
    device = *options.device;
  } else if (!can_stay || !device.is_present()) {
    device = Device::best();
  }
  return start(methods_of(saved), device, saved.options, options, saved.cache,
               saved.keep_weights_apart && device.kind == saved.device.kind);
}

std::unique_ptr<Engine> load(const std::string& path, const LoadOptions& options) {
  std::optional<SavedEngine> saved = read_if_engine(path, options);
  return saved ? load(std::move(*saved), options) : build_package(path, options);
}

Model load_model(const std::string& path, const LoadOptions& options, const std::string& method) {
  const auto position_in = [&](const std::vector<std::string>& names) {
    const auto found = method.empty() ? names.begin() : std::ranges::find(names, method);
    require<InputError>(found != names.end(), path, " has no method '", method, "'; it has ", join(names));
    return found - names.begin();
  };
  if (std::optional<SavedEngine> saved = read_if_engine(path, options)) {
    keep_precision(options);
    const std::vector<Model> methods = methods_of(*saved);
    std::vector<std::string> names;
    for (const Model& each : methods) names.push_back(each.name);
    return methods[position_in(names)];
  }
  const std::vector<std::string> names = programs_in_pt2(path);
  const std::string& name = names[position_in(method_names_for(names))];
  return Model::from(read_pt2(path, name), {options.precision});
}

}  // namespace kilnrt
