// The tensors that go into an engine and come out of it. All are dense and row-major.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kilnrt/base/dtype.h"

#pragma GCC visibility push(default)
namespace kilnrt {

// Memory on the engine's device, or on the host: a GPU engine copies that, and waits for host results.
struct Place {
  void* data = nullptr;
  bool on_host = false;
};

struct TensorView {
  Place place;
  DType dtype = DType::f32;
  std::span<const int64_t> shape;

  size_t bytes() const;
};

// Owns its memory, which is on the host.
struct HostTensor {
  DType dtype = DType::f32;
  std::vector<int64_t> shape;
  std::shared_ptr<void> data;

  // Uninitialised.
  static HostTensor empty(DType dtype, std::span<const int64_t> shape);
  static HostTensor copy_of(DType dtype, const std::vector<int64_t>& shape, const void* elements);

  TensorView view() const { return {{data.get(), true}, dtype, shape}; }
  size_t bytes() const { return view().bytes(); }
  template <typename T>
  std::span<T> elements() const {
    return {static_cast<T*>(data.get()), bytes() / sizeof(T)};
  }
};

std::vector<TensorView> views_of(const std::vector<HostTensor>& tensors);

// Gives a call the memory for its results. It is asked once for each, as soon as the size is known.
class OutputAllocator {
 public:
  virtual ~OutputAllocator() = default;
  virtual Place allocate(int port, DType dtype, std::span<const int64_t> shape) = 0;
};

}  // namespace kilnrt
#pragma GCC visibility pop
