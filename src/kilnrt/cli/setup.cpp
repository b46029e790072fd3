#include "kilnrt/cli/setup.h"

#include <algorithm>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <random>
#include <thread>

#include "kilnrt/base/error.h"
#include "kilnrt/cli/inputs.h"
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
    shape = parse_sizes(option);
    if (port->kind == Port::Kind::number) shape.push_back(0);
  }
  return shapes;
}

// Gives the symbols of `sizes` the values that `shape` has for them, unless they have some. The engine checks
// them.
void solve(const Shape& sizes, const std::vector<int64_t>& shape, SymbolValues& values) {
  for (size_t axis = 0; axis < std::min(shape.size(), sizes.size()); ++axis) {
    const std::vector<Expr::Term> terms = sizes[axis].terms();
    if (terms.size() == 1)
      values.try_emplace(terms[0].factor, (shape[axis] - sizes[axis].offset()) / terms[0].coefficient);
  }
}

}  // namespace

std::vector<int64_t> parse_sizes(const std::string& option) {
  std::vector<int64_t> sizes;
  for (std::string_view text = std::string_view(option).substr(option.rfind('=') + 1); !text.empty();) {
    const std::string_view part = text.substr(0, text.find_first_of("x,"));
    int64_t size = 0;
    const auto [stop, error] = std::from_chars(part.data(), part.data() + part.size(), size);
    require<InputError>(error == std::errc() && stop == part.data() + part.size() && size >= 0,
                        "expected sizes such as 1x3x224x224, got '", option, "'");
    sizes.push_back(size);
    text.remove_prefix(std::min(part.size() + 1, text.size()));
  }
  return sizes;
}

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

std::vector<HostTensor> choose_shapes(const Engine& engine, const std::vector<std::string>& shapes) {
  const std::shared_ptr<const Model> model = engine.held_model();
  const Values& inputs = model->network->inputs();
  const std::map<size_t, std::vector<int64_t>> given = parse_shapes(ports_of(*model), shapes);

  // A size given for one input carries over to the others that share its symbol.
  SymbolValues values;
  for (const auto& [port, shape] : given) solve(inputs[port].shape(), shape, values);
  const std::vector<Type> tuned = engine.tuned_for();
  for (size_t port = 0; port < std::min(tuned.size(), inputs.size()); ++port)
    solve(inputs[port].shape(), evaluate(tuned[port].shape, {}), values);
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
