#include "kilnrt/cuda/libraries/cudnn_handle.h"

#include "kilnrt/base/error.h"

namespace kilnrt::cuda {

void check_cudnn(cudnnStatus_t status, const char* call) {
  if (status != CUDNN_STATUS_SUCCESS)
    fail(call, " failed: ", KILNRT_FUNCTION(cudnn, cudnnGetErrorString)(status));
}

cudnnDataType_t cudnn_type(DType dtype) {
  return dtype == DType::f16    ? CUDNN_DATA_HALF
         : dtype == DType::bf16 ? CUDNN_DATA_BFLOAT16
                                : CUDNN_DATA_FLOAT;
}

void with_cudnn(Stream stream, const std::function<void(cudnnHandle_t)>& use) {
  static std::mutex mutex;
  static std::map<CUdevice, cudnnHandle_t> handles;
  CUdevice device = 0;
  KILNRT_CU(cuCtxGetDevice, &device);
  const std::scoped_lock lock(mutex);
  if (!handles[device]) KILNRT_CUDNN(cudnnCreate, &handles[device]);
  KILNRT_CUDNN(cudnnSetStream, handles[device], static_cast<cudaStream_t>(stream));
  use(handles[device]);
}

}  // namespace kilnrt::cuda
