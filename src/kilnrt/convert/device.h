// Eager's CPU and CUDA kernels disagree in places. A program follows the device that it was traced on.
#pragma once

#include "kilnrt/convert/call.h"

#pragma GCC visibility push(default)
namespace kilnrt {

inline bool is_on_gpu(const aten::Meta* tensor) { return tensor != nullptr && tensor->device == "cuda"; }
inline bool is_on_gpu(const Call& call) { return call.result_device() == "cuda"; }

}  // namespace kilnrt
#pragma GCC visibility pop
