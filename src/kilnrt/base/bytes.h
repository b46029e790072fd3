#pragma once

#include <cstddef>
#include <memory>

#pragma GCC visibility push(default)
namespace kilnrt {

class ByteSource;

// Immutable bytes with shared ownership: a heap block, part of a mapped file, or those of a source.
struct Bytes {
  std::shared_ptr<const void> data;
  size_t size = 0;
  // If set, the bytes are elsewhere, on a GPU say. `data` then only tells them from others: use on_host().
  const ByteSource* source = nullptr;

  static Bytes copy_of(const void* source, size_t size);
  static Bytes from(const std::shared_ptr<const ByteSource>& source, size_t size);
  // The start of an open file. It has no data if the system refuses, and errno says why.
  static Bytes map(int descriptor, size_t size);
  // They take no memory.
  static Bytes zeros(size_t size);

  // The same bytes with no source. They may be a copy, so hold one weight at a time.
  Bytes on_host() const;
  bool is_zero() const;
  // Whether they keep alive a heap block that is much larger than they are.
  bool pins_more() const;
  // Gives back to the system the memory that reading a mapped file has taken. They stay readable.
  void drop_pages() const;

  // The same memory, not merely the same contents.
  bool operator==(const Bytes&) const = default;
};

// Uninitialised host memory, aligned to a cache line. Throws Error when there is not enough.
std::shared_ptr<void> allocate_host(size_t size);

}  // namespace kilnrt
#pragma GCC visibility pop
