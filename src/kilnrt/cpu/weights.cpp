#include "kilnrt/cpu/weights.h"

#include "kilnrt/cpu/gemm/panels.h"

namespace kilnrt::cpu {
namespace {

Memory pack(const Matrix& matrix, const Sizes& offsets, const char* source, int threads) {
  const int64_t size = packed_size(matrix), panel = primitives().panel;
  const int64_t panels = divide_up(matrix.columns, panel), count = panels * std::ssize(offsets);
  Memory copy = allocate_host(size * offsets.size());
  parallel_for(team_for(static_cast<double>(size * offsets.size()), threads), count,
               [&](int64_t i, int /*thread*/) {
                 const int64_t column = i % panels * panel;
                 char* to = static_cast<char*>(copy.get()) + i / panels * size + panel_start(matrix, column);
                 pack_panel(matrix, source + offsets[i / panels], column, to);
               });
  return copy;
}

void unpack(const Matrix& matrix, const Sizes& offsets, const char* packed, char* plain) {
  for (const int64_t offset : offsets) {
    for (int64_t column = 0; column < matrix.columns; column += primitives().panel)
      unpack_panel(matrix, packed + panel_start(matrix, column), column, plain + offset);
    packed += packed_size(matrix);
  }
}

// Whether the matrices make up all of a buffer of this size.
bool cover(const Matrix& matrix, const Sizes& offsets, size_t size) {
  const auto is_dense = [](int64_t inner, int64_t inner_stride, int64_t outer, int64_t outer_stride) {
    return (inner == 1 || inner_stride == 1) && (outer == 1 || outer_stride == inner);
  };
  int64_t end = 0;
  for (const int64_t offset : offsets) {
    if (offset != end) return false;
    end += matrix.depth * matrix.columns * matrix.size;
  }
  return end == size && (is_dense(matrix.depth, matrix.depth_stride, matrix.columns, matrix.column_stride) ||
                         is_dense(matrix.columns, matrix.column_stride, matrix.depth, matrix.depth_stride));
}

}  // namespace

kernel::BufferId Weights::add_buffer(Memory copy) {
  constants_.emplace_back();
  plain_.push_back(std::move(copy));
  return static_cast<kernel::BufferId>(count() - 1);
}

void Weights::keep_copies() {
  for (size_t i = 0; i < count(); ++i) {
    if (constants_[i]) plain_[i] = constants_[i]->keep();
  }
  for (const auto& [key, copy] : copies_) kept_.push_back(copy);
  is_compiled_ = true;
}

Memory Weights::remember(kernel::BufferId buffer, const Sizes& key, const std::function<Memory()>& make) {
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = copies_.find({buffer, key}); found != copies_.end()) return found->second;
  }
  const Memory fresh = make();
  if (!fresh) return nullptr;
  const std::lock_guard lock(mutex_);
  Memory copy = copies_.try_emplace({buffer, key}, fresh).first->second;
  if (is_compiled_) std::erase_if(copies_, [](const auto& entry) { return entry.second.use_count() <= 1; });
  return copy;
}

Memory Weights::packed(kernel::BufferId buffer, const Matrix& matrix, const Sizes& offsets) {
  Sizes key = {matrix.size,         matrix.depth,         matrix.columns,
               matrix.depth_stride, matrix.column_stride, matrix.together};
  key.insert(key.end(), offsets.begin(), offsets.end());
  return remember(buffer, key, [&]() -> Memory {
    if (!constant(buffer)) return nullptr;
    ConstantBuffer::Unpack undo;
    if (cover(matrix, offsets, constant(buffer)->size())) {
      undo = [matrix, offsets](const void* packed, void* plain) {
        unpack(matrix, offsets, static_cast<const char*>(packed), static_cast<char*>(plain));
      };
    }
    return constant(buffer)->packed(
        key,
        [&](const void* plain) { return pack(matrix, offsets, static_cast<const char*>(plain), threads); },
        undo);
  });
}

}  // namespace kilnrt::cpu
