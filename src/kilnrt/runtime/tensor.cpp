#include "kilnrt/runtime/tensor.h"

#include <algorithm>
#include <cstring>

#include "kilnrt/base/bytes.h"
#include "kilnrt/base/error.h"
#include "kilnrt/base/host_memory.h"

namespace kilnrt {

size_t TensorView::bytes() const {
  if (std::ranges::find(shape, 0) != shape.end()) return 0;
  int64_t total = size_of(dtype);
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(total, size, &total)) {
      fail<InputError>("no tensor can have the shape [", join(shape), "]");
    }
  }
  return total;
}

HostTensor HostTensor::empty(DType dtype, std::span<const int64_t> shape) {
  HostTensor tensor{dtype, {shape.begin(), shape.end()}};
  tensor.data = allocate_on_heap(tensor.bytes());
  return tensor;
}

HostTensor HostTensor::copy_of(DType dtype, const std::vector<int64_t>& shape, const void* elements) {
  HostTensor tensor = empty(dtype, shape);
  if (tensor.bytes() > 0) std::memcpy(tensor.data.get(), elements, tensor.bytes());
  return tensor;
}

std::vector<TensorView> views_of(const std::vector<HostTensor>& tensors) {
  std::vector<TensorView> views;
  for (const HostTensor& tensor : tensors) views.push_back(tensor.view());
  return views;
}

}  // namespace kilnrt
