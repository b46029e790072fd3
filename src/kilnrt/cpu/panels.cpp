#include "kilnrt/cpu/panels.h"

#include <sys/mman.h>

#include <cstring>

#include "kilnrt/cpu/simd/primitives.h"

namespace kilnrt::cpu {

int64_t padded_width(int64_t columns) { return round_up(columns, primitives().lanes); }

int64_t packed_size(const Matrix& matrix) {
  return matrix.depth * padded_width(matrix.columns) * matrix.size;
}

void pack_panel(const Matrix& matrix, const char* from, int64_t column, int64_t depth, char* to) {
  const int64_t columns = std::min<int64_t>(primitives().panel, matrix.columns - column);
  const int64_t pitch = padded_width(columns) * matrix.size, step = matrix.column_stride * matrix.size;
  if (padded_width(columns) != columns) std::memset(to, 0, depth * pitch);
  const Grid source = {const_cast<char*>(from) + column * step, matrix.depth_stride * matrix.size, step};
  primitives().move(matrix.size, {to, pitch, matrix.size}, source, depth, columns);
}

void pack_panels(const Matrix& matrix, const char* from, char* to) {
  for (int64_t column = 0; column < matrix.columns; column += primitives().panel) {
    pack_panel(matrix, from, column, matrix.depth, to + column * matrix.depth * matrix.size);
  }
}

Memory allocate_pages(size_t size) {
  constexpr int64_t huge_page = 2 << 20;
  if (size < huge_page) return allocate_host(size);
  // Pages that are never touched cost nothing, so the slack for alignment is free.
  const Memory block = allocate_host(size + huge_page);
  char* start = static_cast<char*>(block.get());
  start += -reinterpret_cast<uintptr_t>(start) % huge_page;
  madvise(start, size, MADV_HUGEPAGE);  // only a hint
  return {block, start};
}

Memory Weights::share(kernel::BufferId buffer, const Sizes& key, const std::function<Memory()>& make) {
  const std::lock_guard lock(mutex_);
  Memory& copy = copies_[{buffer, key}];
  if (!copy) copy = make();
  return copy;
}

Memory Weights::packed(kernel::BufferId buffer, const Matrix& matrix, const Sizes& offsets) {
  Sizes key = {matrix.size, matrix.depth, matrix.columns, matrix.depth_stride, matrix.column_stride};
  key.insert(key.end(), offsets.begin(), offsets.end());
  return share(buffer, key, [&]() -> Memory {
    const auto* source = static_cast<const char*>(address_of(buffer));
    if (!source) return nullptr;
    const int64_t size = packed_size(matrix), panel = primitives().panel;
    const int64_t panels = divide_up(matrix.columns, panel), count = panels * std::ssize(offsets);
    Memory copy = allocate_pages(size * offsets.size());
    in_parallel(team_for(static_cast<double>(size * offsets.size()), threads), [&](Worker worker) {
      for (int64_t i = worker.first(count); i < worker.last(count); ++i) {
        const int64_t column = i % panels * panel;
        char* to = static_cast<char*>(copy.get()) + i / panels * size + column * matrix.depth * matrix.size;
        pack_panel(matrix, source + offsets[i / panels], column, matrix.depth, to);
      }
    });
    return copy;
  });
}

}  // namespace kilnrt::cpu
