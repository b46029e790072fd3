// NumPy's .npy files.
#pragma once

#include <string>
#include <string_view>

#include "kilnrt/runtime/tensor.h"

namespace kilnrt::cli {

// Takes either order of axes and of bytes. Throws FormatError, also for pickled objects.
HostTensor parse_npy(std::string_view file);
HostTensor read_npy(const std::string& path);

// NumPy has no bfloat16, so that is written as float32.
void write_npy(const std::string& path, const HostTensor& tensor);

// Each element cast to `dtype`.
HostTensor converted(const HostTensor& tensor, DType dtype);

}  // namespace kilnrt::cli
