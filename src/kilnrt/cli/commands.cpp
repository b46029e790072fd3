// Each command works out one JSON object, and prints either that or its own wording of it.
#include "kilnrt/cli/commands.h"

#include <chrono>
#include <filesystem>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>

#include "kilnrt/base/disk.h"
#include "kilnrt/base/error.h"
#include "kilnrt/cli/inputs.h"
#include "kilnrt/cli/npy.h"
#include "kilnrt/cli/setup.h"
#include "kilnrt/cli/targets.h"
#include "kilnrt/cli/timing.h"
#include "kilnrt/runtime/describe.h"
#include "kilnrt/runtime/file.h"
#include "kilnrt/runtime/labels.h"
#include "kilnrt/serving/triton.h"

namespace kilnrt::cli {
namespace {

using Json = nlohmann::json;

std::string dump(const Json& json) { return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n"; }

// Names come from the model, and must not steer the terminal.
std::string printable(std::string text) {
  for (char& c : text) {
    if (c != '\n' && (static_cast<unsigned char>(c) < ' ' || c == '\x7f')) c = '?';
  }
  return text;
}

void print(const Arguments& arguments, const Json& json, const std::string& text) {
  std::cout << (arguments.json ? dump(json) : printable(text));
}

std::string text_of(const Json& value) { return value.is_string() ? value.get<std::string>() : value.dump(); }

std::string list_of(const Json& sizes) {
  std::vector<std::string> parts;
  for (const Json& size : sizes) parts.push_back(size.is_null() ? "any" : text_of(size));
  return str("[", join(parts), "]");
}

std::string type_of(const Json& tensor) { return text_of(tensor["dtype"]) + list_of(tensor["shape"]); }

Json json_of(const HostTensor& tensor) { return {{"dtype", name_of(tensor.dtype)}, {"shape", tensor.shape}}; }

std::string fixed(double value, int width = 0) {
  return str(std::fixed, std::setprecision(1), std::setw(width), value);
}

std::string in_units(const Json& bytes) {
  if (bytes.is_null()) return "grows with the sizes";
  const auto size = bytes.get<double>();
  return size < 1e6 ? fixed(size / 1e3) + " kB" : fixed(size / 1e6) + " MB";
}

std::string tensor_lines(const char* title, const Json& tensors) {
  std::string text = tensors.empty() ? "" : str(title, ":\n");
  for (const Json& tensor : tensors) {
    text += str("  ", text_of(tensor["name"]));
    if (const Json own = tensor.value("own_name", tensor["name"]); own != tensor["name"])
      text += str(" (", text_of(own), ")");
    text += str(": ", type_of(tensor));
    if (tensor["min_shape"] != tensor["max_shape"]) {
      text += str(", from ", list_of(tensor["min_shape"]), " to ", list_of(tensor["max_shape"]));
    }
    text += tensor.value("updated", false) ? ", changed by the model\n" : "\n";
  }
  return text;
}

Json json_of(const std::vector<Type>& types) {
  Json list = Json::array();
  for (const Type& type : types) list.push_back(json_of(HostTensor{type.dtype, evaluate(type.shape, {})}));
  return list;
}

// Such as "linear+relu in head.fc, head.act: [8, 64] [64, 10] -> [8, 10]".
std::string step_line(const Json& step) {
  std::string text = text_of(step["name"]);
  if (!step["modules"].empty()) text += " in " + join(step["modules"].get<std::vector<std::string>>());
  if (step["outputs"].empty()) return text;
  text += ":";
  for (const Json& input : step["inputs"]) text += " " + list_of(input["shape"]);
  text += " ->";
  for (const Json& output : step["outputs"]) text += " " + list_of(output["shape"]);
  return text;
}

// In the Trace Event format. The steps were timed one by one, and are laid end to end.
Json trace_of(const Json& steps) {
  Json events = Json::array();
  double now = 0;
  for (const Json& step : steps) {
    events.push_back({{"name", str(text_of(step["kind"]), " ", text_of(step["name"]))},
                      {"cat", step["kind"]},
                      {"ph", "X"},
                      {"ts", now},
                      {"dur", step["us"]},
                      {"pid", 1},
                      {"tid", 1},
                      {"args", {{"step", step_line(step)}}}});
    now += step["us"].get<double>();
  }
  return {{"traceEvents", events}};
}

std::string slowest_steps(std::vector<Json> steps, size_t count) {
  const auto time_of = [](const Json& step) { return step["us"].get<double>(); };
  double total = 0;
  for (const Json& step : steps) total += time_of(step);
  std::string text = str(steps.size(), " steps, ", fixed(total), " us in all when timed one by one\n");
  std::ranges::stable_sort(steps, std::greater(), time_of);
  steps.resize(std::min(steps.size(), count));
  for (const Json& step : steps) {
    text += str(fixed(time_of(step), 10), " us ", fixed(total > 0 ? 100 * time_of(step) / total : 0, 5),
                "%  ", std::left, std::setw(12), text_of(step["kind"]), step_line(step), "\n");
  }
  return text;
}

// A name from the model must stay in its folder, and apart from every other name.
std::string file_name(const std::string& name) {
  std::string safe;
  for (const unsigned char c : name) {
    const bool is_plain = c >= ' ' && c != '/' && c != '%' && (c != '.' || !safe.empty());
    safe += is_plain ? str(c) : str('%', std::hex, std::uppercase, std::setw(2), std::setfill('0'), int{c});
  }
  return safe + ".npy";
}

bool is_same_file(const std::string& a, const std::string& b) {
  std::error_code ignored;
  return std::filesystem::equivalent(a, b, ignored);
}

std::string files_written(const Json& summary) {
  std::string text;
  for (const Json& file : summary["files"]) {
    text += str("wrote ", text_of(file), " (", in_units(std::filesystem::file_size(text_of(file))), ")\n");
  }
  return text;
}

void build_for_tensorrt(const Arguments& arguments) {
  const bool is_onnx = arguments.target == "onnx";
  const Json json = Json::parse(is_onnx ? write_onnx(arguments) : write_plan(arguments));
  std::string text = files_written(json);
  for (const Json& message : json["unchecked"])
    text += str("TensorRT will not check: ", text_of(message), "\n");
  if (const Json& flags = json["trtexec_shapes"]; is_onnx && flags.is_null()) {
    text += "a dynamic size has no maximum: give --max-shape to get trtexec's shape flags\n";
  } else if (is_onnx && !flags.empty()) {
    text += str("shape flags for trtexec: ", join(flags.get<std::vector<std::string>>(), " "), "\n");
  }
  print(arguments, json, text);
}

std::unique_ptr<Engine> tuned_engine(const Arguments& arguments) {
  return open_engine(arguments, [&](Engine& built) {
    for (const std::string& name : built.method_names()) {
      Engine method = built.method(name);
      const auto shapes = name == built.held_model()->name ? arguments.shapes : std::vector<std::string>();
      try {
        method.prepare(views_of(choose_shapes(method, shapes)));
      } catch (const InputError&) {
        // The default sizes were only a guess.
        if (!shapes.empty()) throw;
      }
    }
  });
}

void build_for_triton(const Arguments& arguments) {
  serving::check_triton_folder(arguments.output);
  const Json json = Json::parse(
      serving::write_triton_model(*tuned_engine(arguments), arguments.output, arguments.max_batch_size));
  std::string text = files_written(json);
  for (const char* side : {"inputs", "outputs"}) {
    text += str(side, ":\n");
    for (const Json& tensor : json[side])
      text += str("  ", text_of(tensor["name"]), ": ", text_of(tensor["datatype"]), list_of(tensor["shape"]),
                  "\n");
  }
  const Json& obstacle = json["unbatched_because"];
  text += obstacle.is_null()
              ? str("Triton joins requests into batches of up to ", json["max_batch_size"], "\n")
              : str("Triton does not join requests: ", text_of(obstacle), "\n");
  print(arguments, json, text);
}

}  // namespace

void build(const Arguments& arguments) {
  require(!is_same_file(arguments.model, arguments.output), "the output would replace the model, ",
          arguments.model);
  if (arguments.target == "triton") return build_for_triton(arguments);
  // A path that cannot be written is better found before the build than after it.
  static_cast<void>(AtomicFile(arguments.output));
  if (arguments.target != "kilnrt") return build_for_tensorrt(arguments);

  const auto start = std::chrono::steady_clock::now();
  const std::unique_ptr<Engine> engine = tuned_engine(arguments);
  save(*engine, arguments.output);
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  const Json json = {{"file", arguments.output},
                     {"bytes", std::filesystem::file_size(arguments.output)},
                     {"device", str(engine->options().device)},
                     {"seconds", seconds}};
  print(arguments, json,
        str("wrote ", arguments.output, " (", in_units(json["bytes"]), ") for ", engine->options().device,
            " in ", fixed(seconds), " s\n"));
}

void run(const Arguments& arguments) {
  require(!is_same_file(arguments.model, arguments.save), "--save would replace the model, ",
          arguments.model);
  const std::unique_ptr<Engine> engine = open_engine(arguments);
  const std::vector<HostTensor> inputs = read_inputs(*engine, arguments.inputs);
  const std::vector<HostTensor> outputs = engine->run(inputs, {.seed = arguments.seed});
  engine->synchronize();

  struct Result {
    const char* list;
    std::string name, path;
    HostTensor tensor;
  };
  std::vector<Result> results;
  const auto add = [&](const char* list, const std::string& name, const std::string& numbered,
                       const HostTensor& tensor) {
    const std::string path =
        std::filesystem::path(arguments.output) / file_name(arguments.own_names ? name : numbered);
    require(std::ranges::count(results, path, &Result::path) == 0, "two results would be written to ", path,
            ": leave out --own-names");
    for (const std::string& input : arguments.inputs) {
      const bool is_input =
          is_same_file(path, input) || is_same_file(path, input.substr(input.find('=') + 1));
      require(!arguments.own_names || !is_input, "a result would replace the input ", path);
    }
    results.push_back({list, name, path, tensor});
  };
  const std::vector<std::string> names = output_names(*engine->held_model());
  for (size_t i = 0; i < outputs.size(); ++i) add("outputs", names[i], str("output_", i), outputs[i]);
  const std::vector<Port> ports = ports_of(*engine->held_model());
  for (int i = 0; i < inputs.size(); ++i) {
    if (engine->executable()->inputs().is_updated(i))
      add("updated_inputs", "updated_" + ports[i].name, str("updated_input_", i), inputs[i]);
  }

  std::error_code error;
  std::filesystem::create_directories(arguments.output, error);
  require(!error, "cannot make the folder ", arguments.output, ": ", error.message());
  Json json = {{"outputs", Json::array()}, {"updated_inputs", Json::array()}};
  std::string text;
  for (const auto& [list, name, path, tensor] : results) {
    write_npy(path, tensor);
    json[list].push_back(json_of(tensor));
    json[list].back().update({{"file", path}, {"own_name", name}});
    text += str(path, ": ", type_of(json[list].back()), "\n");
  }
  if (!arguments.save.empty()) save(*engine, arguments.save);
  print(arguments, json, text);
}

void bench(const Arguments& arguments) {
  const std::unique_ptr<Engine> engine = open_engine(arguments);
  std::vector<HostTensor> inputs;
  if (arguments.inputs.empty()) {
    inputs = choose_shapes(*engine, arguments.shapes);
    engine->prepare(views_of(inputs));  // refuses a shape before any memory is filled for it
    inputs = generate_inputs(inputs);
  } else {
    inputs = read_inputs(*engine, arguments.inputs);
  }
  const Timing timing = measure(*engine, inputs, arguments);

  Json json = {{"device", str(engine->options().device)},
               {"calls", timing.latencies.size()},
               {"back_to_back_us", timing.back_to_back},
               {"inputs", Json::array()},
               {"steps", Json::array()}};
  std::vector<std::string> types, latencies;
  for (const HostTensor& input : inputs) {
    json["inputs"].push_back(json_of(input));
    types.push_back(type_of(json["inputs"].back()));
  }
  const std::pair<const char*, double> percentiles[] = {
      {"min", 0}, {"p50", 50}, {"p90", 90}, {"p99", 99}, {"max", 100}};
  for (const auto& [name, percent] : percentiles) {
    json["latency_us"][name] = timing.percentile(percent);
    latencies.push_back(str(name, " ", fixed(timing.percentile(percent))));
  }
  std::string sessions;
  if (arguments.sessions > 0) {
    json["sessions"] = {{"count", arguments.sessions}, {"us", timing.side_by_side}};
    sessions =
        str(arguments.sessions, " sessions side by side: ", fixed(timing.side_by_side), " us a call\n");
  }
  const ModulePaths modules(*engine->held_model());
  for (const StepTime& step : timing.steps) {
    json["steps"].push_back({{"kind", step.kind},
                             {"name", step.name},
                             {"us", step.microseconds},
                             {"modules", modules.of_step(step.name)},
                             {"inputs", json_of(step.inputs)},
                             {"outputs", json_of(step.outputs)}});
  }
  if (!arguments.trace.empty()) write_file(arguments.trace, dump(trace_of(json["steps"])));
  print(arguments, json,
        str(timing.latencies.size(), " calls on ", engine->options().device, " with (", join(types), ")\n",
            "latency in us: ", join(latencies), "\n", "back to back: ", fixed(timing.back_to_back),
            " us a call\n", sessions, slowest_steps(json["steps"], arguments.top)));
}

void inspect(const Arguments& arguments) {
  const std::unique_ptr<Engine> engine = open_engine(arguments);
  if (!arguments.dot.empty()) write_file(arguments.dot, describe(*engine, "dot"));
  if (!arguments.show.empty()) {
    std::cout << printable(describe(*engine, arguments.show));
    return;
  }
  const Json json = Json::parse(describe(*engine, "json"));
  const Json& memory = json["memory"];
  const std::string methods =
      engine->method_names().size() == 1
          ? ""
          : str("methods: ", join(engine->method_names()), "; this is ", engine->held_model()->name, "\n");
  std::string tuned;
  for (const Json& input : json["tuned_for"]) tuned += " " + list_of(input["shape"]);
  std::string text =
      str("device: ", engine->options().device, "\n", methods, tensor_lines("inputs", json["inputs"]),
          tuned.empty() ? "" : str("tuned for:", tuned, "\n"), tensor_lines("outputs", json["outputs"]),
          tensor_lines("state", json["state"]), "memory:\n  weights: ", in_units(memory["weights"]),
          "\n  state: ", in_units(memory["state"]),
          "\n  arena, for each call in progress: ", in_units(memory["arena"]), "\n", json["steps"].size(),
          " steps:\n");
  for (const Json& step : json["steps"]) {
    text +=
        str(std::string(2 + 2 * step["depth"].get<size_t>(), ' '), std::left, std::setw(22),
            text_of(step["kind"]) + (step["epilogue"].get<bool>() ? "+epilogue" : ""), step_line(step), "\n");
  }
  print(arguments, json, text);
}

void report_failure(const Arguments& arguments, std::string_view kind, const std::string& cause) {
  std::string line;
  std::istringstream lines(cause);
  for (std::string part; std::getline(lines >> std::ws, part);) {
    line += str(line.empty() ? "" : line.ends_with(':') ? " " : "; ", part);
  }
  std::cerr << "kilnrt: " << printable(line) << "\n";
  if (arguments.json) std::cout << dump({{"error", {{"kind", kind}, {"message", cause}}}});
}

}  // namespace kilnrt::cli
