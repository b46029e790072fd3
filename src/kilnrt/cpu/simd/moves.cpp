// Copies, transposes and conversions.
#include "kilnrt/base/float8.h"
#include "kilnrt/cpu/simd/types.h"

namespace kilnrt::cpu::KILNRT_ISA {
namespace {

constexpr auto same = [](auto x) { return x; };
constexpr auto replace = [](auto /*old*/, auto given) { return given; };

template <typename To>
constexpr auto converted = [](auto x) { return convert_to<To>(x); };

template <int digits>
constexpr auto from_float8 = [](Vector<uint8_t, lanes> x) {
  return Float8<digits, Floats, Words>::decode(bits_as<Words>(extended(x)));
};
template <int digits>
constexpr auto to_float8 =
    [](Floats x) { return low_bytes(bits_as<Ints>(Float8<digits, Floats, Words>::encode(x))); };

template <typename To, typename From>
constexpr Primitive conversion = map_vectors<converted<To>, 1, To, From>;

template <typename From>
Primitive convert_held(DType to) {
  switch (to) {
    case DType::i32:
      return conversion<int32_t, From>;
    case DType::i64:
      return conversion<int64_t, From>;
    case DType::f32:
      return conversion<float, From>;
    default:
      return conversion<double, From>;
  }
}

// Squares of elements, turned over in registers. The rows of `from` are adjacent.
template <typename T>
void transpose(Grid to, Grid from, int64_t rows, int64_t columns) {
  constexpr int side = sizeof(T) == 1 ? 16 : lanes;
  using V = Vector<T, side>;
  for (int64_t column = 0; column < columns; column += side) {
    for (int64_t row = 0; row < rows; row += side) {
      const char* source = from.data + column * from.step + row * sizeof(T);
      V square[side];
#pragma GCC unroll 16
      for (int i = 0; i < side; ++i) {
        square[i] = column + i < columns ? load_up_to<V>(source + i * from.step, rows - row) : V{};
      }
#pragma GCC unroll 4
      for (int round = 1; round < side; round *= 2) {
        V mixed[side];
#pragma GCC unroll 8
        for (int64_t i = 0; i < side / 2; ++i) {
          mixed[2 * i] = interleave<0>(square[i], square[i + side / 2], lane_list<side>);
          mixed[2 * i + 1] = interleave<side / 2>(square[i], square[i + side / 2], lane_list<side>);
        }
#pragma GCC unroll 16
        for (int i = 0; i < side; ++i) square[i] = mixed[i];
      }
      char* target = to.data + row * to.pitch + column * sizeof(T);
#pragma GCC unroll 16
      for (int i = 0; i < side; ++i) {
        if (row + i < rows) store_up_to(target + i * to.pitch, square[i], columns - column);
      }
    }
  }
}

// to = F(to, from), in float32, where `from` has a step of one element or two.
template <auto F, int Step>
void merge_vectors(Grid to, Grid from, int64_t rows, int64_t columns) {
  // With a step of two, the last whole vector would read one element too many.
  const int64_t whole = (columns - (Step - 1)) / lanes * lanes, left = columns - whole;
  const auto evens = [](Floats low, Floats high) { return pick<0, Step>(low, high, lane_list<lanes>); };
  for (int64_t row = 0; row < rows; ++row, to.data += to.pitch, from.data += from.pitch) {
    const auto* in = reinterpret_cast<const float*>(from.data);
    auto* out = reinterpret_cast<float*>(to.data);
    for (const float* end = out + whole; out < end; out += lanes, in += int64_t{Step} * lanes) {
      store(out, F(load<Floats>(out), evens(load<Floats>(in), load<Floats>(in + int64_t{Step - 1} * lanes))));
    }
    if (left == 0) continue;
    const int64_t reach = Step * (left - 1) + 1;
    const auto low = load_up_to<Floats>(in, reach);
    const auto high = reach > lanes ? load_first<Floats>(in + lanes, reach - lanes) : low;
    store_up_to(out, F(load_up_to<Floats>(out, left), evens(low, high)), left);
  }
}

template <auto F>
void merge(Grid to, Grid from, int64_t rows, int64_t columns) {
  return from.step == sizeof(float) ? merge_vectors<F, 1>(to, from, rows, columns)
                                    : merge_vectors<F, 2>(to, from, rows, columns);
}

#if KILNRT_VECTOR_BYTES == 64
// Resampling and adaptive pooling pick elements that lie close together. Permuting the four vectors
// that hold them is several times faster than the gather instruction.
template <auto F>
void gather(Grid to, Grid from, const int64_t* offsets, const int32_t* mask, int64_t rows, int64_t columns) {
  for (int64_t column = 0; column < columns; column += lanes) {
    int64_t places[lanes] = {}, low = INT64_MAX, high = INT64_MIN;
    uint32_t active = 0;
    for (int i = 0; i < smaller(lanes, columns - column); ++i) {
      if (mask && !mask[column + i]) continue;
      places[i] = offsets[column + i] + (column + i) * (from.step / 4);
      low = smaller(low, places[i]);
      high = high > places[i] ? high : places[i];
      active |= 1U << i;
    }
    if (active == 0) continue;
    const bool is_near = high - low < 4 * lanes;
    const uint64_t reach = is_near ? _bzhi_u64(~0ULL, high - low + 1) : 0;
    const auto picks = convert_to<int32_t>(load<Vector<int64_t, lanes>>(places) - low);
    for (int64_t row = 0; row < rows; ++row) {
      const auto* in = reinterpret_cast<const float*>(from.data + row * from.pitch);
      float* out = reinterpret_cast<float*>(to.data + row * to.pitch) + column;
      if (!is_near) {
        for (uint32_t left = active; left != 0; left &= left - 1) {
          const int i = __builtin_ctz(left);
          out[i] = F(out[i], in[places[i]]);
        }
        continue;
      }
      const auto part = [&](int i) {
        return _mm512_maskz_loadu_ps(reach >> (i * lanes), in + low + i * lanes);
      };
      const auto pair = [&](int i) -> Floats {
        return _mm512_permutex2var_ps(part(i), bits_as<__m512i>(picks), part(i + 1));
      };
      const Floats picked = picks < 2 * lanes ? pair(0) : pair(2);
      _mm512_mask_storeu_ps(out, active, F(Floats(_mm512_maskz_loadu_ps(active, out)), picked));
    }
  }
}
#endif

template <typename T>
void move_typed(Grid to, Grid from, int64_t rows, int64_t columns) {
  constexpr int64_t size = sizeof(T);
  if (size == 4 && to.step == size && (from.step == size || from.step == 2 * size)) {
    return merge<replace>(to, from, rows, columns);
  }
  if (to.step == size && (from.step == size || from.step == 0)) {
    map_vectors<same, 1, T>({{to.data, to.pitch}, {{from.data, from.pitch, from.step == 0}}, rows, columns});
    return;
  }

  if constexpr (size <= 4) {
    if (rows > 2 && columns > 2 && to.step == size && from.pitch == size) {
      return transpose<T>(to, from, rows, columns);
    }
    if (rows > 2 && columns > 2 && to.pitch == size && from.step == size) {
      return transpose<T>({to.data, to.step, size}, {from.data, size, from.pitch}, columns, rows);
    }
  }
  for (int64_t row = 0; row < rows; ++row, to.data += to.pitch, from.data += from.pitch) {
    for (int64_t i = 0; i < columns; ++i) store(to.data + i * to.step, load<T>(from.data + i * from.step));
  }
}

}  // namespace

Primitive find_convert(DType from, DType to) {
  switch (to) {
    case DType::boolean:
    case DType::u8:
    case DType::i8:
      return map_vectors<low_bytes, 1, uint8_t, int32_t>;
    case DType::i16:
    case DType::u16:
      return conversion<int16_t, int32_t>;
    case DType::u32:
      return conversion<int32_t, int64_t>;
    case DType::f8e4m3:
      return map_vectors<to_float8<3>, 1, uint8_t, float>;
    case DType::f8e5m2:
      return map_vectors<to_float8<2>, 1, uint8_t, float>;
    case DType::f16:
      return map_vectors<to_f16, 1, uint16_t, float>;
    case DType::bf16:
      return map_vectors<to_bf16, 1, uint16_t, float>;
    default:
      break;
  }
  switch (from) {
    case DType::boolean:
    case DType::u8:
      return map_vectors<extended<Vector<uint8_t, lanes>>, 1, int32_t, uint8_t>;
    case DType::i8:
      return map_vectors<extended<Vector<int8_t, lanes>>, 1, int32_t, int8_t>;
    case DType::i16:
      return conversion<int32_t, int16_t>;
    case DType::u16:
      return conversion<int32_t, uint16_t>;
    case DType::u32:
      return conversion<int64_t, uint32_t>;
    case DType::f8e4m3:
      return map_vectors<from_float8<3>, 1, float, uint8_t>;
    case DType::f8e5m2:
      return map_vectors<from_float8<2>, 1, float, uint8_t>;
    case DType::f16:
      return map_vectors<from_f16, 1, float, uint16_t>;
    case DType::bf16:
      return map_vectors<from_bf16, 1, float, uint16_t>;
    case DType::i32:
      return convert_held<int32_t>(to);
    case DType::i64:
      return convert_held<int64_t>(to);
    case DType::f32:
      return convert_held<float>(to);
    default:
      return convert_held<double>(to);
  }
}

Primitive find_round_to(DType half) {
  constexpr auto round_to_f16 = [](Floats x) { return from_f16(to_f16(x)); };
  return half == DType::bf16 ? map_vectors<round_to_bf16, 1, float> : map_vectors<round_to_f16, 1, float>;
}

Merge find_merge(Fn fn) { return fn == Fn::add ? merge<add> : fn == Fn::max ? merge<maximum> : nullptr; }

Gather find_gather([[maybe_unused]] const Fn* fn) {
#if KILNRT_VECTOR_BYTES == 64
  return !fn ? gather<replace> : *fn == Fn::add ? gather<add> : gather<maximum>;
#else
  return nullptr;
#endif
}

Primitive find_copy(int size) {
  switch (size) {
    case 1:
      return map_vectors<same, 1, uint8_t>;
    case 2:
      return map_vectors<same, 1, uint16_t>;
    case 4:
      return map_vectors<same, 1, uint32_t>;
    default:
      return map_vectors<same, 1, uint64_t>;
  }
}

void move(int size, Grid to, Grid from, int64_t rows, int64_t columns) {
  switch (size) {
    case 1:
      return move_typed<uint8_t>(to, from, rows, columns);
    case 2:
      return move_typed<uint16_t>(to, from, rows, columns);
    case 4:
      return move_typed<uint32_t>(to, from, rows, columns);
    default:
      return move_typed<uint64_t>(to, from, rows, columns);
  }
}

}  // namespace kilnrt::cpu::KILNRT_ISA
