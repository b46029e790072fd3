#pragma once

#include <cstddef>
#include <memory>

namespace kilnrt {

// Immutable host memory with shared ownership: a heap block, or part of a mapped file.
struct Bytes {
  std::shared_ptr<const void> data;
  size_t size = 0;

  static Bytes copy_of(const void* source, size_t size);
  // The same memory, not merely the same contents.
  bool operator==(const Bytes&) const = default;
};

// Uninitialised host memory, aligned to a cache line. Throws Error when there is not enough.
std::shared_ptr<void> allocate_host(size_t size);

}  // namespace kilnrt
