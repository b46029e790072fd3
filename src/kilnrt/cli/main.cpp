#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <cfloat>
#include <charconv>

#include "kilnrt/base/error.h"
#include "kilnrt/cli/commands.h"
#include "kilnrt/runtime/file.h"

namespace kilnrt::cli {
namespace {

enum ExitCode : uint8_t { other_error = 1, usage_error, unsupported_error, input_error, format_error };

// Refuses a value that `parse` throws for, before any model is read.
template <typename Parse>
auto parsed_by(Parse parse) {
  return [parse](const std::string& value) -> std::string {
    try {
      parse(value);
      return {};
    } catch (const Error& error) {
      return error.what();
    }
  };
}

// Unlike CLI::Range, it refuses NaN, and integers that would wrap around or be cut to fit.
template <typename T>
auto from_to(T least, T most) {
  return parsed_by([=](const std::string& text) {
    T value{};
    const auto [stop, error] =
        std::from_chars(text.data() + text.starts_with('+'), text.data() + text.size(), value);
    require(error == std::errc() && stop == text.data() + text.size() && value >= least && value <= most,
            "expected ", std::is_integral_v<T> ? "an integer" : "a number", " from ", least, " to ", most,
            ", got '", text, "'");
  });
}

const auto is_count = from_to<int64_t>(0, INT64_MAX);

CLI::App* add_command(CLI::App& app, Arguments& arguments, const char* name, const char* description,
                      void (*work)(const Arguments&)) {
  CLI::App* command = app.add_subcommand(name, description);
  command->callback([&arguments, work] { work(arguments); });
  command->add_option("MODEL", arguments.model, "A .pt2 file from torch.export.save, or a .kiln file")
      ->required();
  command
      ->add_option("--device", arguments.device,
                   "cpu, cuda or cuda:N. By default that of a .kiln file, else the first GPU, else the CPU")
      ->check(parsed_by(Device::parse));
  command->add_option("--method", arguments.method, "Which of several methods. By default the first");
  command->add_option("--precision", arguments.precision, "float16 or bfloat16, for a float32 model")
      ->check(parsed_by(parse_precision));
  command
      ->add_option("--tf32", arguments.tf32,
                   "Where float32 products may use TF32 on a GPU. By default: convolution")
      ->check(CLI::IsMember({"none", "convolution", "all"}));
  command->add_option("--threads", arguments.threads, "Threads on the CPU. By default all")
      ->check(CLI::Range(1, 4096));
  command->add_flag("--thorough", arguments.thorough, "Time many more candidates for each kernel");
  command->add_flag("--json", arguments.json, "Print one JSON object");
  command->add_flag("-q,--quiet", arguments.quiet, "Show no progress");
  return command;
}

void add_shapes(CLI::App* command, const char* name, std::vector<std::string>& shapes,
                const char* description) {
  command->add_option(name, shapes, description)
      ->type_name("NAME=1x3x224")
      ->allow_extra_args(false)
      ->check(parsed_by(parse_sizes));
}

void add_target_options(CLI::App* command, Arguments& arguments) {
  command
      ->add_option("--target", arguments.target,
                   "A .kiln file (the default), an ONNX file, a TensorRT plan or a folder for Triton")
      ->check(CLI::IsMember({"kilnrt", "onnx", "tensorrt", "triton"}));
  add_shapes(command, "--min-shape", arguments.min_shapes, "For TensorRT's profile. By default as exported");
  add_shapes(command, "--max-shape", arguments.max_shapes, "For TensorRT's profile. By default as exported");
  command->add_flag("--external-data", arguments.external_data,
                    "Put ONNX weights in OUTPUT.data even below 2 GB");
  command->add_option("--python", arguments.python, "The Python that has kilnrt[tensorrt]");
  command
      ->add_option("--max-batch-size", arguments.max_batch_size,
                   "For Triton; 0 turns batching off. By default as exported")
      ->check(is_count);
  command->parse_complete_callback([command, &arguments] {
    const std::pair<const char*, std::string_view> targets_of[] = {
        {"--device", "kilnrt triton"},    {"--threads", "kilnrt triton"},
        {"--thorough", "kilnrt triton"},  {"--tf32", "kilnrt tensorrt triton"},
        {"--min-shape", "onnx tensorrt"}, {"--max-shape", "onnx tensorrt"},
        {"--external-data", "onnx"},      {"--python", "tensorrt"},
        {"--max-batch-size", "triton"}};
    for (const auto& [option, targets] : targets_of) {
      if (command->count(option) == 0 || targets.find(arguments.target) != std::string_view::npos) continue;
      throw CLI::ValidationError(str(option, " does not apply to --target ", arguments.target));
    }
  });
}

void add_commands(CLI::App& app, Arguments& arguments) {
  CLI::App* command = add_command(app, arguments, "build", "Compile a model and save its engine", build);
  command->add_option("-o,--output", arguments.output, "The file to write, or the folder for Triton")
      ->required();
  add_shapes(command, "--shape", arguments.shapes,
             "The shape to tune a dynamic input for. By default as tuned, else the smallest");
  add_target_options(command, arguments);

  command = add_command(app, arguments, "run", "Run a model on .npy files", run);
  command->add_option("INPUT", arguments.inputs,
                      "NAME=FILE.npy for each input, or one .npz file, or .npy files in order");
  command->add_option("-o,--output", arguments.output, "The folder for output_0.npy and the rest")
      ->required();
  command->add_flag("--own-names", arguments.own_names, "Name the files as the model names its results");
  command->add_option("--seed", arguments.seed, "For the model's random operators");
  command->add_option("--save", arguments.save,
                      "Write the engine to this file, with the state that the call leaves");

  command = add_command(app, arguments, "bench", "Time a model, and each of its kernels", bench);
  CLI::Option* files =
      command->add_option("INPUT", arguments.inputs, "As for run. By default they are generated");
  add_shapes(command, "--shape", arguments.shapes,
             "The shape of a generated input. By default as tuned, else the smallest");
  files->excludes("--shape");
  command->add_option("--seconds", arguments.seconds, "How long to time for. By default 1")
      ->check(from_to(0.0, 86400.0));
  command->add_option("--iterations", arguments.iterations, "Time this many calls instead")
      ->check(CLI::Range(1, 100'000'000));
  command
      ->add_option("--sessions", arguments.sessions,
                   "Also time this many sessions side by side, a thread each")
      ->check(CLI::Range(1, 1024));
  command->add_option("--top", arguments.top, "How many of the slowest steps to list. By default 20")
      ->check(CLI::Range(0, 1'000'000));
  command->add_option("--trace", arguments.trace, "Write the steps' times to this file, for ui.perfetto.dev");

  command =
      add_command(app, arguments, "inspect", "Show a model's inputs, memory and fused kernels", inspect);
  command->add_option("--dot", arguments.dot, "Draw the plan into this Graphviz file");
  command->add_option("--show", arguments.show, "Print one stage of the compiler in full")
      ->check(CLI::IsMember({"network", "optimized", "plan"}))
      ->excludes("--json");

  command = add_command(app, arguments, "generate", "Continue prompts with a saved generator", generate);
  command->add_option("PROMPT", arguments.prompts, "Token ids, as 1,2,3, or a .npy file of ids or features")
      ->required();
  command->add_option("-n,--max-new-tokens", arguments.max_new_tokens, "By default 64")->check(is_count);
  command->add_option("--temperature", arguments.temperature, "By default 0, which is greedy")
      ->check(from_to<double>(0, FLT_MAX));
  command->add_option("--top-k", arguments.top_k, "Draw from this many of the likeliest tokens")
      ->check(is_count);
  command->add_option("--top-p", arguments.top_p, "Draw from the likeliest tokens that have this share")
      ->check(from_to(0.0, 1.0));
  command->add_option("--seed", arguments.seed, "Repeats the draws");
  command->add_option("--stop-tokens", arguments.stop_tokens, "As 1,2,3, or none. By default the model's")
      ->check(parsed_by([](const std::string& text) {
        if (text != "none") parse_tokens(text);
      }));
}

int dispatch(int argc, char** argv) {
  Arguments arguments;
  const auto failure = [&](ExitCode code, std::string_view kind, const std::string& cause) {
    report_failure(arguments, kind, cause);
    return code;
  };
  CLI::App app("KilnRT compiles exported PyTorch models and runs them, with no Python.", "kilnrt");
  try {
    app.set_version_flag("--version", "kilnrt " KILNRT_VERSION);
    app.footer("Each command has its own --help.");
    app.require_subcommand(1);
    add_commands(app, arguments);
    app.parse(argc, argv);
    require(std::cout.flush().good(), "cannot write to the standard output");
    return 0;
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    const bool has_command = !app.get_subcommands().empty();
    return failure(
        usage_error, "UsageError",
        str(has_command ? error.what() : "expected build, run, bench, inspect or generate", "; see --help"));
  } catch (const UnsupportedError& error) {
    return failure(unsupported_error, "UnsupportedError", error.what());
  } catch (const InputError& error) {
    return failure(input_error, "InputError", error.what());
  } catch (const FormatError& error) {
    return failure(format_error, "FormatError", error.what());
  } catch (const std::bad_alloc&) {
    return failure(other_error, "Error", "out of memory");
  } catch (const std::exception& error) {
    return failure(other_error, "Error", error.what());
  }
}

}  // namespace
}  // namespace kilnrt::cli

int main(int argc, char** argv) { return kilnrt::cli::dispatch(argc, argv); }
