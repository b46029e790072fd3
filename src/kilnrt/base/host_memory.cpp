#include "kilnrt/base/host_memory.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>

#include "kilnrt/base/error.h"

namespace kilnrt {
namespace {

// A block's deleter also tells its size, through any pointer into it.
struct Block {
  size_t size;
  void* mapping = nullptr;

  void operator()(void* start) const {
    if (mapping == nullptr) return std::free(start);
    munmap(mapping, size + huge_page);
  }
};

size_t bytes_to_huge_page(const void* address) { return -reinterpret_cast<uintptr_t>(address) % huge_page; }

void require_memory(bool is_given, size_t size) {
  require(is_given, "out of host memory: ", size, " bytes were needed");
}

}  // namespace

std::shared_ptr<void> allocate_on_heap(size_t size) {
  constexpr size_t cache_line = 64;
  void* start = nullptr;
  require_memory(posix_memalign(&start, cache_line, size > 0 ? size : 1) == 0, size);
  return {start, Block{size}};
}

std::shared_ptr<void> allocate_mapped(size_t size) {
  require_memory(size <= SIZE_MAX - huge_page, size);
  void* mapping = mmap(nullptr, size + huge_page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require_memory(mapping != MAP_FAILED, size);
  void* start = static_cast<char*>(mapping) + bytes_to_huge_page(mapping);
  // A system that gives huge pages unasked would round the block up to them.
  madvise(mapping, size + huge_page, MADV_NOHUGEPAGE);
  prefer_huge_pages(start, size);
  return {start, Block{size, mapping}};
}

size_t block_size(const std::shared_ptr<const void>& memory) {
  const auto* block = std::get_deleter<Block>(memory);
  return block ? block->size : 0;
}

void prefer_huge_pages(void* block, size_t size) {
  const size_t skipped = bytes_to_huge_page(block);
  if (size < skipped + huge_page) return;
  madvise(static_cast<char*>(block) + skipped, (size - skipped) / huge_page * huge_page, MADV_HUGEPAGE);
}

}  // namespace kilnrt
