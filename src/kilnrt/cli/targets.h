// `kilnrt build` for TensorRT. Each function gives a JSON object that says what it wrote.
#pragma once

#include "kilnrt/cli/commands.h"

namespace kilnrt::cli {

std::string write_onnx(const Arguments& arguments);
// TensorRT's packages have Python bindings but no C++ headers, so its builder runs in a Python process.
std::string write_plan(const Arguments& arguments);

}  // namespace kilnrt::cli
