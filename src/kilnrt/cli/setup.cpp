#include "kilnrt/cli/setup.h"

#include <algorithm>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <random>
#include <thread>

#include "kilnrt/base/error.h"
#include "kilnrt/cli/npy.h"
#include "kilnrt/runtime/file.h"

namespace kilnrt::cli {
namespace {

// Says every few seconds what the build is doing, so a short one prints nothing.
class Ticker {
 public:
  Ticker() : thread_([this](const std::stop_token& stop) { tick(stop); }) {}

  void set(std::string_view part) {
    const std::lock_guard lock(mutex_);
    part_ = part;
  }

 private:
  void tick(const std::stop_token& stop) {
    constexpr int interval = 2;
    std::unique_lock lock(mutex_);
    for (int seconds = interval;; seconds += interval) {
      if (wake_.wait_for(lock, stop, std::chrono::seconds(interval), [&] { return stop.stop_requested(); }))
        return;
      std::fprintf(stderr, "[%d s] %s\n", seconds, part_.c_str());
    }
  }

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::string part_;
  std::jthread thread_;
};

// The ports that stand for the network's inputs.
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

HostTensor number_input(const Port& port, const HostTensor& given) {
  const bool is_whole = is_integer(given.dtype) && given.shape.empty();
  const int64_t value = is_whole ? Scalar::read(given.dtype, given.data.get()).as_int() : -1;
  require<InputError>(value >= 0, "input '", port.name,
                      "': expected a rank-0 array with an integer of 0 or more");
  return HostTensor::empty(DType::u8, std::vector<int64_t>{value, 0});
}

std::vector<int64_t> parse_sizes(std::string_view text, const std::string& option) {
  std::vector<int64_t> sizes;
  while (!text.empty()) {
    const std::string_view part = text.substr(0, text.find_first_of("x,"));
    int64_t size = 0;
    const auto [stop, error] = std::from_chars(part.data(), part.data() + part.size(), size);
    require<InputError>(error == std::errc() && stop == part.data() + part.size() && size >= 0, "--shape ",
                        option, ": expected sizes such as 1x3x224x224");
    sizes.push_back(size);
    text.remove_prefix(std::min(part.size() + 1, text.size()));
  }
  return sizes;
}

std::map<size_t, std::vector<int64_t>> parse_shapes(const std::vector<Port>& ports,
                                                    const std::vector<std::string>& options) {
  std::map<size_t, std::vector<int64_t>> shapes;
  for (const std::string& option : options) {
    const size_t equals = option.rfind('=');
    // With one input, its name may be left out.
    const auto port = equals == std::string::npos && ports.size() == 1
                          ? ports.begin()
                          : std::ranges::find(ports, option.substr(0, equals), &Port::name);
    require<InputError>(port != ports.end() && (equals != std::string::npos || ports.size() == 1), "--shape ",
                        option, ": expected NAME=SIZES, where the names are ", join(names_of(ports)));
    std::vector<int64_t>& shape = shapes[port - ports.begin()];
    shape = parse_sizes(std::string_view(option).substr(equals + 1), option);
    if (port->kind == Port::Kind::number) shape.push_back(0);
  }
  return shapes;
}

}  // namespace

std::unique_ptr<Engine> open_engine(const Arguments& arguments, const std::function<void(Engine&)>& tune) {
  LoadOptions options{.thorough_tuning = arguments.thorough, .threads = arguments.threads};
  if (!arguments.device.empty()) options.device = Device::parse(arguments.device);
  if (!arguments.precision.empty()) options.precision = parse_precision(arguments.precision);
  if (!arguments.tf32.empty()) {
    options.tf32_matmul = arguments.tf32 == "all";
    options.tf32_convolution = arguments.tf32 != "none";
  }
  std::optional<Ticker> ticker;
  if (!arguments.quiet) {
    ticker.emplace();
    options.progress = [&](std::string_view part) { ticker->set(part); };
  }
  std::unique_ptr<Engine> engine = load(arguments.model, options);
  if (!arguments.method.empty()) *engine = engine->method(arguments.method);
  if (tune) tune(*engine);
  return engine;
}

std::vector<HostTensor> read_inputs(const Engine& engine, const std::vector<std::string>& paths) {
  const std::shared_ptr<const Model> model = engine.held_model();
  const std::vector<Port> ports = ports_of(*model);
  require<InputError>(paths.size() == ports.size(), "expected ", ports.size(), " .npy files (",
                      join(names_of(ports)), "), got ", paths.size());
  std::vector<HostTensor> inputs;
  for (size_t i = 0; i < paths.size(); ++i) {
    HostTensor tensor = read_npy(paths[i]);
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

std::vector<HostTensor> choose_shapes(const Engine& engine, const std::vector<std::string>& shapes) {
  const std::shared_ptr<const Model> model = engine.held_model();
  const Values& inputs = model->network->inputs();
  const std::map<size_t, std::vector<int64_t>> given = parse_shapes(ports_of(*model), shapes);

  // A size given for one input carries over to the others that share its symbol. The engine checks them.
  SymbolValues values;
  for (const auto& [port, shape] : given) {
    for (size_t axis = 0; axis < std::min(shape.size(), inputs[port].shape().size()); ++axis) {
      const Expr& size = inputs[port].shape()[axis];
      const std::vector<Expr::Term> terms = size.terms();
      if (terms.size() == 1) values[terms[0].factor] = (shape[axis] - size.offset()) / terms[0].coefficient;
    }
  }
  std::vector<HostTensor> types;
  for (size_t port = 0; port < inputs.size(); ++port) {
    for (const Expr& size : inputs[port].shape()) {
      for (const Expr& symbol : symbols_of(size)) {
        values.try_emplace(symbol, std::clamp<int64_t>(1, symbol.range().min, symbol.range().max));
      }
    }
    types.push_back({inputs[port].dtype(),
                     given.contains(port) ? given.at(port) : evaluate(inputs[port].shape(), values)});
  }
  return types;
}

std::map<std::string, std::vector<int64_t>> named_shapes(const Model& model,
                                                         const std::vector<std::string>& shapes) {
  std::map<std::string, std::vector<int64_t>> named;
  for (const auto& [port, shape] : parse_shapes(ports_of(model), shapes)) {
    named[model.network->inputs()[port].as<op::Input>()->name] = shape;
  }
  return named;
}

std::vector<HostTensor> generate_inputs(const std::vector<HostTensor>& types) {
  std::mt19937 random;
  std::normal_distribution<double> normal;
  std::vector<HostTensor> inputs;
  for (const HostTensor& type : types) {
    inputs.push_back(HostTensor::empty(type.dtype, type.shape));
    const std::span<char> bytes = inputs.back().elements<char>();
    for (size_t at = 0; at < bytes.size(); at += size_of(type.dtype)) {
      const Scalar value =
          is_float(type.dtype) ? Scalar(normal(random)) : Scalar(int{type.dtype == DType::boolean});
      value.to(type.dtype).write(type.dtype, &bytes[at]);
    }
  }
  return inputs;
}

}  // namespace kilnrt::cli
