// Arithmetic, logic and comparisons, and the folds that are made of them.
#include "kilnrt/cpu/simd/vector.h"

namespace kilnrt::cpu::KILNRT_ISA {
namespace {

// Signed integers wrap around: this folder is compiled with -fwrapv.
constexpr auto subtract = [](auto a, auto b) { return a - b; };
constexpr auto times = [](auto a, auto b) { return a * b; };
constexpr auto divide = [](auto a, auto b) { return a / b; };
constexpr auto negate = [](auto a) { return -a; };

constexpr auto both = [](auto a, auto b) { return a & b; };
constexpr auto either = [](auto a, auto b) { return a | b; };
constexpr auto differing = [](auto a, auto b) { return a ^ b; };
constexpr auto invert = [](auto a) { return ~a; };
constexpr auto deny = [](auto a) { return a ^ 1; };

constexpr auto equal = [](auto a, auto b) { return convert_to<int32_t>(a == b) & 1; };
constexpr auto unequal = [](auto a, auto b) { return convert_to<int32_t>(a != b) & 1; };
constexpr auto less = [](auto a, auto b) { return convert_to<int32_t>(a < b) & 1; };
constexpr auto at_most = [](auto a, auto b) { return convert_to<int32_t>(a <= b) & 1; };
constexpr auto choose = [](auto test, auto a, auto b) {
  return convert_to<ElementOf<decltype(a)>>(test) != 0 ? a : b;
};

constexpr auto magnitude = []<typename V>(V a) {
  if constexpr (std::is_integral_v<ElementOf<V>>) {
    return a < 0 ? -a : a;
  } else {
    using Bits = decltype(a < a);
    return bits_as<V>(bits_as<Bits>(a) & ~bits_as<Bits>(-V{}));
  }
};

constexpr auto quotient = []<typename T>(T a, T b) -> T { return b == 0 ? 0 : b == -1 ? -a : a / b; };
constexpr auto remainder = []<typename T>(T a, T b) -> T { return b == 0 || b == -1 ? 0 : a % b; };

constexpr auto power = []<typename T>(T base, T exponent) -> T {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  T result = 1;
  for (auto bits = static_cast<std::make_unsigned_t<T>>(exponent); bits != 0; bits >>= 1, base *= base) {
    if (bits & 1) result *= base;
  }
  return result;
};

template <typename V>
constexpr int top_bit = sizeof(ElementOf<V>) * 8 - 1;

constexpr auto shift_left = []<typename V>(V a, V count) {
  return (count & ~top_bit<V>) == 0 ? a << (count & top_bit<V>) : V{};
};
constexpr auto shift_right = []<typename V>(V a, V count) {
  return a >> ((count & ~top_bit<V>) == 0 ? count : splat<V>(top_bit<V>));
};

template <typename T>
Primitive integer_map(Fn fn) {
  switch (fn) {
    case Fn::div:
      return map_elements<quotient, 2, T>;
    case Fn::rem:
      return map_elements<remainder, 2, T>;
    case Fn::pow:
      return map_elements<power, 2, T>;
    case Fn::bit_and:
      return map_vectors<both, 2, T>;
    case Fn::bit_or:
      return map_vectors<either, 2, T>;
    case Fn::bit_xor:
      return map_vectors<differing, 2, T>;
    case Fn::bit_not:
      return map_vectors<invert, 1, T>;
    case Fn::shl:
      return map_vectors<shift_left, 2, T>;
    case Fn::shr:
      return map_vectors<shift_right, 2, T>;
    default:
      return nullptr;
  }
}

template <auto F, typename T>
Primitive binary() {
  if constexpr (std::is_same_v<T, float>) {
    return map_quickly<F, 2, T>;
  } else {
    return map_vectors<F, 2, T>;
  }
}

template <typename T>
Primitive typed_map(Fn fn, DType type) {
  using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  switch (fn) {
    case Fn::add:
      return binary<add, T>();
    case Fn::sub:
      return binary<subtract, T>();
    case Fn::mul:
      return binary<times, T>();
    case Fn::min:
      return binary<minimum, T>();
    case Fn::max:
      return binary<maximum, T>();
    case Fn::neg:
      return map_vectors<negate, 1, T>;
    case Fn::abs:
      return map_vectors<magnitude, 1, T>;
    case Fn::eq:
      return map_vectors<equal, 2, int32_t, T>;
    case Fn::ne:
      return map_vectors<unequal, 2, int32_t, T>;
    case Fn::lt:
      return map_vectors<less, 2, int32_t, T>;
    case Fn::le:
      return map_vectors<at_most, 2, int32_t, T>;
    case Fn::select:
      return map_vectors<choose, 3, Bits, int32_t, Bits>;
    default:
      break;
  }
  if constexpr (std::is_integral_v<T>) {
    return integer_map<T>(fn);
  } else {
    return fn == Fn::div ? binary<divide, T>() : find_math(fn, type);
  }
}

// Four running vectors hide the latency of F, and keep the rounding error of a sum small.
template <auto F, typename T>
T fold_row(const T* in, int64_t count) {
  using V = Vector<T>;
  constexpr int64_t width = lanes_of<V>;
  T result = in[0];
  int64_t i = 1;
  if (count >= width) {
    V total = load<V>(in);
    i = width;
    if (count >= 4 * width) {
      V parts[4] = {total, load<V>(in + width), load<V>(in + 2 * width), load<V>(in + 3 * width)};
      for (i = 4 * width; i + 4 * width <= count; i += 4 * width) {
#pragma GCC unroll 4
        for (int part = 0; part < 4; ++part) parts[part] = F(parts[part], load<V>(in + i + part * width));
      }
      total = F(F(parts[0], parts[1]), F(parts[2], parts[3]));
    }
    for (; i + width <= count; i += width) total = F(total, load<V>(in + i));
    result = fold_lanes(total, F);
  }
  for (; i < count; ++i) result = F(result, in[i]);
  return result;
}

template <auto F, typename T>
void fold_rows(const Call& call) {
  for (int64_t row = 0; row < call.rows; ++row) {
    const auto* in = reinterpret_cast<const T*>(call.in[0].data + row * call.in[0].pitch);
    reinterpret_cast<T*>(call.out.data)[row] = fold_row<F>(in, call.columns);
  }
}

template <auto F, typename T>
void fold_columns(const Call& call) {
  using V = Vector<T>;
  for (int64_t column = 0; column < call.columns; column += lanes_of<V>) {
    const int64_t left = call.columns - column;
    const char* in = call.in[0].data + column * sizeof(T);
    V total = load_up_to<V>(in, left);
    for (int64_t row = 1; row < call.rows; ++row) {
      total = F(total, load_up_to<V>(in + row * call.in[0].pitch, left));
    }
    store_up_to(call.out.data + column * sizeof(T), total, left);
  }
}

template <auto F>
Primitive typed_fold(DType type, bool rows) {
  switch (type) {
    case DType::f32:
      return rows ? fold_rows<F, float> : fold_columns<F, float>;
    case DType::f64:
      return rows ? fold_rows<F, double> : fold_columns<F, double>;
    case DType::i64:
      return rows ? fold_rows<F, int64_t> : fold_columns<F, int64_t>;
    default:
      return rows ? fold_rows<F, int32_t> : fold_columns<F, int32_t>;
  }
}

Primitive find_fold(Fn fn, DType type, bool rows) {
  switch (fn) {
    case Fn::add:
      return typed_fold<add>(type, rows);
    case Fn::mul:
      return typed_fold<times>(type, rows);
    case Fn::min:
      return typed_fold<minimum>(type, rows);
    case Fn::max:
      return typed_fold<maximum>(type, rows);
    default:
      return nullptr;
  }
}

}  // namespace

Primitive find_map(Fn fn, DType type) {
  if (type == DType::boolean && fn == Fn::bit_not) return map_vectors<deny, 1, int32_t>;
  switch (arithmetic_type(type)) {
    case DType::f32:
      return typed_map<float>(fn, DType::f32);
    case DType::f64:
      return typed_map<double>(fn, type);
    case DType::i64:
      return typed_map<int64_t>(fn, DType::i64);
    default:
      return typed_map<int32_t>(fn, DType::i32);
  }
}

Primitive find_fold_rows(Fn fn, DType type) { return find_fold(fn, type, true); }
Primitive find_fold_columns(Fn fn, DType type) { return find_fold(fn, type, false); }

}  // namespace kilnrt::cpu::KILNRT_ISA
