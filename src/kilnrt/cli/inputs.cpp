#include "kilnrt/cli/inputs.h"

#include <algorithm>
#include <filesystem>

#include "kilnrt/base/error.h"
#include "kilnrt/base/hooks.h"
#include "kilnrt/cli/npy.h"

namespace kilnrt::cli {
namespace {

namespace fs = std::filesystem;

HostTensor number_input(const Port& port, const HostTensor& given) {
  const bool is_whole = is_integer(given.dtype) && given.shape.empty();
  const int64_t value = is_whole ? Scalar::read(given.dtype, given.data.get()).as_int() : -1;
  require<InputError>(value >= 0, "input '", port.name,
                      "': expected a rank-0 array with an integer of 0 or more");
  return HostTensor::empty(DType::u8, std::vector<int64_t>{value, 0});
}

// A file's own name may have "=" in it.
bool is_named(const std::string& argument) {
  std::error_code ignored;
  const size_t equals = argument.find('=');
  return equals != std::string::npos && argument.find('/') > equals && !fs::exists(argument, ignored);
}

// By the inputs' names.
std::map<std::string, HostTensor> read_arrays(const std::vector<std::string>& names,
                                              const std::vector<std::string>& arguments) {
  std::map<std::string, HostTensor> arrays;
  const auto add = [&](const std::string& name, const std::string& argument, const auto& read) {
    require<InputError>(std::ranges::count(names, name) > 0, argument, ": the model has no input '", name,
                        "'; the names are ", join(names));
    require<InputError>(arrays.emplace(name, read()).second, argument, ": input '", name, "' is given twice");
  };
  std::vector<std::string> in_order;
  for (const std::string& argument : arguments) {
    if (is_named(argument)) {
      const size_t equals = argument.find('=');
      add(argument.substr(0, equals), argument, [&] { return read_npy(argument.substr(equals + 1)); });
    } else if (argument.ends_with(".npz")) {
      for (const auto& array : read_npz(argument)) add(array.first, argument, [&] { return array.second; });
    } else {
      in_order.push_back(argument);
    }
  }
  const bool has_names = in_order.size() < arguments.size();
  require<InputError>(has_names ? in_order.size() <= names.size() : in_order.size() == names.size(),
                      "expected ", names.size(), " .npy files (", join(names), "), got ", arguments.size());
  for (size_t i = 0; i < in_order.size(); ++i) {
    add(names[i], in_order[i], [&] { return read_npy(in_order[i]); });
    const std::string stem = fs::path(in_order[i]).stem();
    if (stem != names[i] && std::ranges::count(names, stem) > 0) {
      warn(str(in_order[i], " is taken as input '", names[i], "', by its position. Write ", stem, "=",
               in_order[i], " if it is input '", stem, "'"));
    }
  }
  return arrays;
}

}  // namespace

std::vector<Port> ports_of(const Model& model) {
  std::vector<Port> ports = model.signature.inputs;
  std::erase_if(ports, [](const Port& port) { return port.kind == Port::Kind::constant; });
  return ports;
}

std::vector<std::string> names_of(const std::vector<Port>& ports) {
  std::vector<std::string> names;
  for (const Port& port : ports) names.push_back(port.name);
  return names;
}

std::vector<HostTensor> read_inputs(const Engine& engine, const std::vector<std::string>& arguments) {
  const std::shared_ptr<const Model> model = engine.held_model();
  const std::vector<Port> ports = ports_of(*model);
  const std::map<std::string, HostTensor> arrays = read_arrays(names_of(ports), arguments);
  std::vector<HostTensor> inputs;
  for (size_t i = 0; i < ports.size(); ++i) {
    require<InputError>(arrays.contains(ports[i].name), "input '", ports[i].name,
                        "' is missing; the model takes ", join(names_of(ports)));
    HostTensor tensor = arrays.at(ports[i].name);
    if (ports[i].kind == Port::Kind::number) {
      tensor = number_input(ports[i], tensor);
    } else if (const DType wanted = model->network->inputs()[i].dtype();
               (wanted == DType::bf16 || is_float8(wanted)) && tensor.dtype == DType::f32) {
      tensor = converted(tensor, wanted);
    }
    inputs.push_back(std::move(tensor));
  }
  return inputs;
}

}  // namespace kilnrt::cli
