#include "kilnrt/base/bytes.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "kilnrt/base/byte_source.h"
#include "kilnrt/base/error.h"
#include "kilnrt/base/host_memory.h"

namespace kilnrt {
namespace {

// A mapping's deleter also tells what kind it is, through any pointer into it.
struct Mapping {
  size_t size;
  bool is_zero;
  void operator()(void* start) const { munmap(start, size); }
};

}  // namespace

std::shared_ptr<void> allocate_host(size_t size) {
  // Without huge pages, faults take longer than filling a weight does. On the heap the request for them would
  // outlive the block, and the kernel would then fill the heap's holes with memory that nobody uses.
  return size >= huge_page ? allocate_mapped(size) : allocate_on_heap(size);
}

Bytes Bytes::copy_of(const void* source, size_t size) {
  const std::shared_ptr<void> block = allocate_host(size);
  if (size > 0) std::memcpy(block.get(), source, size);
  return {block, size};
}

Bytes Bytes::from(const std::shared_ptr<const ByteSource>& source, size_t size) {
  return {source, size, source.get()};
}

Bytes Bytes::map(int descriptor, size_t size) {
  void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (start == MAP_FAILED) return {};
  return {std::shared_ptr<void>(start, Mapping{size, false}), size};
}

Bytes Bytes::zeros(size_t size) {
  if (size == 0) return {allocate_host(0), 0};
  void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(start != MAP_FAILED, "out of host memory: ", size, " bytes were needed");
  return {std::shared_ptr<void>(start, Mapping{size, true}), size};
}

Bytes Bytes::on_host() const { return source ? source->fetch() : *this; }

bool Bytes::is_zero() const {
  const Bytes host = on_host();
  const auto* mapping = std::get_deleter<Mapping>(host.data);
  if (size == 0 || (mapping && mapping->is_zero)) return true;
  const auto* first = static_cast<const char*>(host.data.get());
  return *first == 0 && std::memcmp(first, first + 1, size - 1) == 0;
}

bool Bytes::pins_more() const { return block_size(data) > size + size / 16 + 64; }

void Bytes::drop_pages() const {
  if (!std::get_deleter<Mapping>(data)) return;
  const size_t before = reinterpret_cast<uintptr_t>(data.get()) % getpagesize();
  madvise(const_cast<char*>(static_cast<const char*>(data.get())) - before, before + size, MADV_DONTNEED);
}

}  // namespace kilnrt
