#include "kilnrt/serving/triton.h"

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "kilnrt/base/disk.h"
#include "kilnrt/base/error.h"
#include "kilnrt/runtime/file.h"
#include "kilnrt/serving/triton_config.h"

namespace kilnrt::serving {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr std::string_view mark = "# KilnRT wrote this model, and may replace it while this line is here.";
// The same for every model, so no name of a model's is ever code.
constexpr std::string_view script = "from kilnrt.serving.model import TritonPythonModel  # noqa: F401\n";

// With the shapes that a client sees.
Json describe(const std::vector<TritonConfig::Tensor>& tensors, bool is_batched) {
  Json list = Json::array();
  for (auto [name, datatype, shape, is_optional] : tensors) {
    if (is_batched) shape.insert(shape.begin(), -1);
    list.push_back({{"name", name}, {"datatype", datatype}, {"shape", shape}});
  }
  return list;
}

// None replaces its old self until all are on the disk.
void write_files(const Engine& engine, const std::string& config, const std::vector<std::string>& paths) {
  AtomicFile engine_file(paths[0]), script_file(paths[1]), config_file(paths[2]);
  serialize(engine, [&](const void* data, size_t size) { engine_file.write(data, size); });
  script_file.write(script.data(), script.size());
  config_file.write(config.data(), config.size());
  for (AtomicFile* file : {&engine_file, &script_file, &config_file}) file->sync();
  for (AtomicFile* file : {&config_file, &script_file, &engine_file}) file->publish();
}

}  // namespace

void check_triton_folder(const std::string& folder) {
  require(!folder.empty(), "the folder of a Triton model needs a name");
  std::error_code error;
  if (!fs::exists(folder, error)) return;
  require(fs::is_directory(folder, error), "cannot write a Triton model to ", folder, ": it is not a folder");
  std::string first_line;
  std::getline(std::ifstream(fs::path(folder) / "config.pbtxt"), first_line);
  if (first_line == mark) return;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    require(entry.is_directory(), "cannot write a Triton model to ", folder,
            ": it holds files that are not KilnRT's to replace. Name a folder of the model's own, such as ",
            "repository/name");
  }
}

std::string write_triton_model(const Engine& engine, const std::string& folder,
                               std::optional<int64_t> max_batch_size) {
  check_triton_folder(folder);
  const TritonConfig config = TritonConfig::of(engine, max_batch_size);
  const fs::path root = folder, version = root / "1";
  std::error_code error;
  fs::create_directories(version, error);
  require(!error, "cannot make the folder ", version.string(), ": ", error.message());
  const std::vector<std::string> paths = {version / "model.kiln", version / "model.py",
                                          root / "config.pbtxt"};
  write_files(engine, str(mark, "\n", config.text()), paths);

  const bool is_batched = config.batching.max_size > 0;
  const Json summary = {{"files", paths},
                        {"kind", config.kind},
                        {"inputs", describe(config.inputs, is_batched)},
                        {"outputs", describe(config.outputs, is_batched)},
                        {"max_batch_size", config.batching.max_size},
                        {"unbatched_because", is_batched ? Json() : Json(config.batching.obstacle)}};
  return summary.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace kilnrt::serving
