// Where host memory comes from: the heap, or mappings with huge pages. allocate_host chooses by size.
#pragma once  // internal

#include <cstddef>
#include <memory>

namespace kilnrt {

constexpr size_t huge_page = size_t{2} << 20;

// Uninitialised, and aligned to a cache line. What is freed serves the next call without page faults.
std::shared_ptr<void> allocate_on_heap(size_t size);

// Zeros in a mapping of their own, in huge pages as far as those fit. They take memory once written to.
std::shared_ptr<void> allocate_mapped(size_t size);

// The size of the block from either function that this points into, or 0.
size_t block_size(const std::shared_ptr<const void>& memory);

// A hint, for the huge pages that lie wholly within the block.
void prefer_huge_pages(void* block, size_t size);

}  // namespace kilnrt
