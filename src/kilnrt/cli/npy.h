// NumPy's .npy and .npz files.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "kilnrt/runtime/tensor.h"

namespace kilnrt::cli {

// Takes either order of axes and of bytes. Throws FormatError, also for pickled objects.
HostTensor parse_npy(std::string_view file);
HostTensor read_npy(const std::string& path);
// The arrays by name, whether compressed or not.
std::map<std::string, HostTensor> read_npz(const std::string& path);

// NumPy has no bfloat16, so that is written as float32.
void write_npy(const std::string& path, const HostTensor& tensor);

// Each element cast to `dtype`.
HostTensor converted(const HostTensor& tensor, DType dtype);

}  // namespace kilnrt::cli
