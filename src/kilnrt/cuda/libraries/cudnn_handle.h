#pragma once

#include <cudnn.h>

#include "kilnrt/cuda/driver/device.h"

namespace kilnrt::cuda {

#define KILNRT_CUDNN(name, ...) check_cudnn(KILNRT_FUNCTION(cudnn, name)(__VA_ARGS__), #name)

void check_cudnn(cudnnStatus_t status, const char* call);
cudnnDataType_t cudnn_type(DType dtype);

// Lends the current device's handle, set to `stream`, to one thread at a time.
void with_cudnn(Stream stream, const std::function<void(cudnnHandle_t)>& use);

}  // namespace kilnrt::cuda
