#include "kilnrt/base/bytes.h"

#include <cstdlib>
#include <cstring>

#include "kilnrt/base/error.h"

namespace kilnrt {

std::shared_ptr<void> allocate_host(size_t size) {
  constexpr size_t cache_line = 64;
  void* block = nullptr;
  require(posix_memalign(&block, cache_line, size > 0 ? size : 1) == 0, "out of host memory: ", size,
          " bytes were needed");
  return {block, std::free};
}

Bytes Bytes::copy_of(const void* source, size_t size) {
  const std::shared_ptr<void> block = allocate_host(size);
  if (size > 0) std::memcpy(block.get(), source, size);
  return {block, size};
}

}  // namespace kilnrt
