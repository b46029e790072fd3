// Loads and stores of tiles.
#include "kilnrt/base/error.h"
#include "kilnrt/base/half.h"
#include "kilnrt/cpu/combine.h"
#include "kilnrt/cpu/tile/program.h"

namespace kilnrt::cpu {
namespace {

using kernel::none;

template <typename T>
const T* row_of(const Tile& tile, int64_t row) {
  return reinterpret_cast<const T*>(tile.data + row * tile.pitch);
}

Grid grid_of(const Tile& tile, int size, int64_t row, int64_t column) {
  const int64_t step = tile.repeated ? 0 : size;
  return {tile.data + row * tile.pitch + column * step, tile.pitch, step};
}

// The positions below `count` that lie within all the bounds.
struct Interval {
  Interval(const std::vector<Term>& bounds, const Tile* tiles, int64_t count) : end(count), size(count) {
    for (const auto& [factor, value] : bounds) {
      const int64_t start = index_in(tiles[value]);
      if (start < 0) {
        begin = std::max(begin, factor > 0 ? divide_up(-start, factor) : count);
      } else if (start + factor * (end - 1) < 0 && factor < 0) {
        end = start / -factor + 1;
      }
    }
  }

  bool is_whole() const { return begin == 0 && end == size; }

  int64_t begin = 0, end, size;
};

// An access, for one tile.
class Region {
 public:
  Region(const Access& access, char* origin, const Tile* tiles, int64_t rows, int64_t columns)
      : access_(access),
        tiles_(tiles),
        origin_(origin + index_in(tiles[access.base]) * access.size),
        rows_(access.row_bounds, tiles, rows),
        columns_(access.bounds, tiles, columns) {}

  // Whether it is strided, and nothing is masked off.
  bool is_plain() const {
    if (!access_.is_regular() || access_.mask != none || !rows_.is_whole() || !columns_.is_whole())
      return false;
    for (int64_t row = 0; access_.row_mask != none && row < rows_.end; ++row) {
      if (!has_row(row)) return false;
    }
    return true;
  }

  Grid grid(int64_t row, int64_t column) const {
    int64_t offset = row * access_.row_stride + column * access_.stride;
    if (access_.row_offsets != none) offset += *row_of<int64_t>(tiles_[access_.row_offsets], row);
    return {origin_ + offset * access_.size, access_.row_stride * access_.size,
            access_.stride * access_.size};
  }

  bool is_scattered() const { return access_.offsets != none || access_.mask != none; }

  // Calls visit(memory, row, column, rows, columns) for the strided blocks that the mask leaves.
  template <typename Visit>
  void for_blocks(const Visit& visit) const {
    for (int64_t row = rows_.begin; row < rows_.end && columns_.begin < columns_.end; ++row) {
      if (!has_row(row)) continue;
      const int64_t first = row;
      if (access_.row_offsets == none && access_.row_mask == none) row = rows_.end - 1;
      while (access_.row_offsets == none && row + 1 < rows_.end && has_row(row + 1)) ++row;
      Grid memory = grid(first, columns_.begin);
      // Rows that are neighbours in memory can be transposed together, as the pixels of one image are.
      for (; access_.row_offsets != none && row + 1 < rows_.end && has_row(row + 1) &&
             grid(row + 1, 0).data == grid(row, 0).data + access_.size;
           ++row)
        memory.pitch = access_.size;
      visit(memory, first, columns_.begin, row + 1 - first, columns_.end - columns_.begin);
    }
  }

  // Reads four-byte elements into `out` in one go, if all rows have the same offsets and mask.
  bool gather_rows(const Tile& out) const {
    const auto is_shared = [&](RegisterId id) { return id == none || tiles_[id].pitch == 0; };
    if (access_.size != 4 || rows_.size < 4 || access_.offsets == none || !is_shared(access_.offsets) ||
        !is_shared(access_.mask) || access_.row_offsets != none)
      return false;
    const Gather gather = primitives().gather(access_.combine ? &*access_.combine : nullptr);
    if (!gather) return false;
    for_blocks([&](const Grid& memory, int64_t row, int64_t column, int64_t height, int64_t width) {
      const int32_t* mask =
          access_.mask == none ? nullptr : row_of<int32_t>(tiles_[access_.mask], 0) + column;
      gather(grid_of(out, 4, row, column), memory, row_of<int64_t>(tiles_[access_.offsets], 0) + column, mask,
             height, width);
    });
    return true;
  }

  // Calls visit(element in the buffer, element in `tile`) for all that the mask leaves, in order.
  template <typename T, typename Visit>
  void for_elements(const Tile& tile, const Visit& visit) const {
    const int64_t stride = access_.stride, step = tile.repeated ? 0 : 1;
    for (int64_t row = rows_.begin; row < rows_.end; ++row) {
      if (!has_row(row)) continue;
      T* memory = reinterpret_cast<T*>(grid(row, 0).data);
      T* values = reinterpret_cast<T*>(tile.data + row * tile.pitch);
      const auto* offsets = access_.offsets == none ? nullptr : row_of<int64_t>(tiles_[access_.offsets], row);
      const auto* mask = access_.mask == none ? nullptr : row_of<int32_t>(tiles_[access_.mask], row);
      for (int64_t i = columns_.begin, end = columns_.end; i < end; ++i) {
        if (!mask || mask[i]) visit(memory[i * stride + (offsets ? offsets[i] : 0)], values[i * step]);
      }
    }
  }

  template <typename Visit>
  void for_raw_elements(const Tile& tile, const Visit& visit) const {
    switch (access_.size) {
      case 1:
        return for_elements<uint8_t>(tile, visit);
      case 2:
        return for_elements<uint16_t>(tile, visit);
      case 4:
        return for_elements<uint32_t>(tile, visit);
      default:
        return for_elements<uint64_t>(tile, visit);
    }
  }

 private:
  bool has_row(int64_t row) const {
    return access_.row_mask == none || *row_of<int32_t>(tiles_[access_.row_mask], row) != 0;
  }

  const Access& access_;
  const Tile* tiles_;
  char* origin_;
  Interval rows_, columns_;
};

template <typename T>
void merge(const Region& region, const Tile& value, Fn fn) {
  region.for_elements<T>(value, [fn](T& target, T update) { target = combine(fn, target, update); });
}

template <auto Widen, auto Narrow>
void merge_halves(const Region& region, const Tile& value, Fn fn) {
  region.for_elements<uint16_t>(value, [fn](uint16_t& target, uint16_t update) {
    target = Narrow(combine(fn, Widen(target), Widen(update)));
  });
}

void merge(const Region& region, const Tile& value, Fn fn, DType dtype) {
  switch (dtype) {
    case DType::boolean:
      return merge<uint8_t>(region, value, fn == Fn::add ? Fn::max : fn);
    case DType::u8:
      return merge<uint8_t>(region, value, fn);
    case DType::i8:
      return merge<int8_t>(region, value, fn);
    case DType::i16:
      return merge<int16_t>(region, value, fn);
    case DType::i32:
      return merge<int32_t>(region, value, fn);
    case DType::i64:
      return merge<int64_t>(region, value, fn);
    case DType::f16:
      return merge_halves<f16_to_float, float_to_f16>(region, value, fn);
    case DType::bf16:
      return merge_halves<bf16_to_float, float_to_bf16>(region, value, fn);
    case DType::f32:
      return merge<float>(region, value, fn);
    case DType::f64:
      return merge<double>(region, value, fn);
    default:
      fail("cannot merge into ", dtype);
  }
}

}  // namespace

void load_tile(const Access& access, char* origin, const Tile* tiles, Tile& out, int64_t rows,
               int64_t columns) {
  const Region region(access, origin, tiles, rows, columns);
  const bool plain = region.is_plain();
  if (plain && access.stride == 1) {
    const Grid memory = region.grid(0, 0);
    out.data = memory.data;
    if (rows > 1) out.pitch = memory.pitch;
    return;
  }
  const auto move = primitives().move;
  if (!plain && access.is_masked()) {
    const bool touching = out.pitch == columns * access.size;
    move(access.size, grid_of(out, access.size, 0, 0), {tiles[access.fill].data, 0, 0}, touching ? 1 : rows,
         touching ? rows * columns : columns);
  }
  if (region.gather_rows(out)) return;
  if (region.is_scattered()) {
    return region.for_raw_elements(out, [](auto& memory, auto& value) { value = memory; });
  }
  region.for_blocks([&](const Grid& memory, int64_t row, int64_t column, int64_t height, int64_t width) {
    move(access.size, grid_of(out, access.size, row, column), memory, height, width);
  });
}

void merge_tile(const Access& access, char* origin, const Tile* tiles, const Tile& out, int64_t rows,
                int64_t columns) {
  const Region region(access, origin, tiles, rows, columns);
  if (region.gather_rows(out)) return;
  if (!region.is_scattered() && (access.stride == 1 || access.stride == 2)) {
    const Merge merge_block = primitives().merge(*access.combine);
    region.for_blocks([&](const Grid& memory, int64_t row, int64_t column, int64_t height, int64_t width) {
      merge_block(grid_of(out, access.size, row, column), memory, height, width);
    });
  } else if (access.combine == Fn::add) {
    region.for_elements<float>(out, [](float element, float& total) { total += element; });
  } else {
    region.for_elements<float>(out,
                               [](float element, float& total) { total = combine(Fn::max, total, element); });
  }
}

// An instruction reads a whole tile at once and then leaves memory idle, which the processor's own
// prefetcher does not bridge.
void prefetch_next_tile(const Access& access, const char* origin, const Tile* tiles, int64_t rows,
                        int64_t columns) {
  const char* next = origin + index_in(tiles[access.base]) * access.size + access.lookahead;
  const int64_t size = columns * access.size;
  for (int64_t row = 0; row < rows; ++row, next += access.row_stride * access.size) {
    for (int64_t at = 0; at < size; at += cache_line) __builtin_prefetch(next + at, 0, 2);
  }
}

void store_tile(const Access& access, char* origin, const Tile* tiles, const Tile& value, int64_t rows,
                int64_t columns) {
  const Region region(access, origin, tiles, rows, columns);
  if (access.combine) return merge(region, value, *access.combine, access.dtype);
  if (region.is_scattered()) {
    return region.for_raw_elements(value, [](auto& memory, auto& element) { memory = element; });
  }
  region.for_blocks([&](const Grid& memory, int64_t row, int64_t column, int64_t height, int64_t width) {
    primitives().move(access.size, memory, grid_of(value, access.size, row, column), height, width);
  });
}

}  // namespace kilnrt::cpu
