// Writes a model as ONNX for TensorRT's parser. docs/tensorrt.md describes the file.
#pragma once  // internal

#include "kilnrt/onnx/graph.h"
#include "kilnrt/onnx/profile.h"
#include "kilnrt/runtime/model.h"

#pragma GCC visibility push(default)
namespace kilnrt::onnx {

struct ExportOptions {
  ShapeChoices shapes;
  bool external_data = false;                // even below 2 GB
  std::optional<OpenFiles> open_files = {};  // in place of the path
};

// Gives a JSON object with the files, inputs, outputs and trtexec's flags. Throws one UnsupportedError
// that lists all that has no exact form, and then writes nothing.
std::string export_model(const Model& model, const std::string& path, const ExportOptions& options = {});
// The same for bindings, with the settings of kilnrt_write_onnx.
std::string export_program(const Program& program, const std::string& path, std::string_view settings);

}  // namespace kilnrt::onnx
#pragma GCC visibility pop
