#include "kilnrt/base/bytes.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "kilnrt/base/error.h"

namespace kilnrt {

std::shared_ptr<void> allocate_host(size_t size) {
  constexpr size_t cache_line = 64;
  constexpr size_t huge_page = size_t{2} << 20;
  void* block = nullptr;
  require(posix_memalign(&block, size >= huge_page ? huge_page : cache_line, size > 0 ? size : 1) == 0,
          "out of host memory: ", size, " bytes were needed");
  // Page faults would otherwise take longer than filling a weight does.
  if (size >= huge_page) madvise(block, size / huge_page * huge_page, MADV_HUGEPAGE);
  return {block, std::free};
}

Bytes Bytes::copy_of(const void* source, size_t size) {
  const std::shared_ptr<void> block = allocate_host(size);
  if (size > 0) std::memcpy(block.get(), source, size);
  return {block, size};
}

}  // namespace kilnrt
