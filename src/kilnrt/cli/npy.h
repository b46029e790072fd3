// NumPy's .npy files.
#pragma once

#include <string>
#include <string_view>

#include "kilnrt/runtime/tensor.h"

namespace kilnrt::cli {

// Takes either order of axes and of bytes. Throws FormatError, also for pickled objects.
Tensor parse_npy(std::string_view file);
Tensor read_npy(const std::string& path);

// NumPy has no bfloat16, so that is written as float32.
void write_npy(const std::string& path, const Tensor& tensor);

// Each element cast to `dtype`.
Tensor converted(const Tensor& tensor, DType dtype);

}  // namespace kilnrt::cli
