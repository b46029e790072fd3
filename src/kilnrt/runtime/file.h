// Engine files, as docs/engine-files.md lays them out.
#pragma once

#include "kilnrt/runtime/engine.h"

#pragma GCC visibility push(default)
namespace kilnrt {

// What a .kiln file holds.
struct SavedEngine {
  Model model;
  Device device;
  BackendOptions options;
  std::string cache;  // of the back end
  // The methods after the first. A weight that several use is the same Bytes in each.
  std::vector<Model> others = {};
  bool keep_weights_apart = false;  // as in EngineOptions: the cache is for the plan that it gives
};

using Sink = std::function<void(const void* data, size_t size)>;

void write_engine(const SavedEngine& saved, const Sink& sink);
// The weights share the file's memory, which must be aligned to a cache line. Throws FormatError.
SavedEngine read_engine(const Bytes& file);

// The engine as it is now, with all its methods: this session's state's present values become the initial
// ones.
SavedEngine snapshot(const Engine& engine);
// Writes the same, but brings only one weight at a time to the host.
void serialize(const Engine& engine, const Sink& sink);
// The path holds the old file or all of the new one, whatever happens.
void save(const Engine& engine, const std::string& path);

// What is left out is as the .kiln file has it, or else the default.
struct LoadOptions {
  // The default is the device that a .kiln file was built for, if it is here, or else Device::best().
  std::optional<Device> device = {};
  std::optional<DType> precision = {};  // not for a .kiln file
  std::optional<bool> tf32_matmul = {}, tf32_convolution = {};
  bool thorough_tuning = false;
  int threads = 0;
  Progress progress = {};
  bool share_weights = false;                // as in EngineOptions
  std::optional<size_t> weight_budget = {};  // likewise
};

// "float16" or "bfloat16". Throws Error for anything else.
DType parse_precision(std::string_view name);

// Loads a .kiln file, or builds from a .pt2 file. Their contents tell which, not their names.
std::unique_ptr<Engine> load(const std::string& path, const LoadOptions& options = {});
std::unique_ptr<Engine> load(SavedEngine saved, const LoadOptions& options = {});
std::unique_ptr<Engine> build(const Program& program, const LoadOptions& options = {});
// An engine with a method for each program, by these names.
std::unique_ptr<Engine> build_methods(const std::vector<std::pair<std::string, const Program*>>& programs,
                                      const LoadOptions& options = {});
// The model in either kind of file, with no engine built for it. By default it is the first method's.
Model load_model(const std::string& path, const LoadOptions& options = {}, const std::string& method = {});

}  // namespace kilnrt
#pragma GCC visibility pop
