// Element types, and single values of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string_view>
#include <variant>

#pragma GCC visibility push(default)
namespace kilnrt {

enum class DType : uint8_t {
  boolean,
  u8,
  i8,
  i16,
  i32,
  i64,
  f16,
  bf16,
  f32,
  f64,
  f8e4m3,
  f8e5m2,
  u16,
  u32,
  u64
};

enum class TypeKind : uint8_t { boolean, integer, floating };

// All that is known of a type. Nothing may be read from the order of DType.
struct DTypeFacts {
  DType type;
  std::string_view name;  // PyTorch's
  int size;
  TypeKind kind;
  DType arithmetic;                 // what it is computed in
  int64_t lowest = 0, highest = 0;  // unless it is floating
  // If it is floating: its largest finite number, and its least positive one that has all its digits.
  double largest = 0, least_normal = 0;
};

inline constexpr DTypeFacts dtype_facts[] = {
    {DType::boolean, "bool", 1, TypeKind::boolean, DType::boolean, 0, 1},
    {DType::u8, "uint8", 1, TypeKind::integer, DType::i32, 0, UINT8_MAX},
    {DType::i8, "int8", 1, TypeKind::integer, DType::i32, INT8_MIN, INT8_MAX},
    {DType::i16, "int16", 2, TypeKind::integer, DType::i32, INT16_MIN, INT16_MAX},
    {DType::i32, "int32", 4, TypeKind::integer, DType::i32, INT32_MIN, INT32_MAX},
    {DType::i64, "int64", 8, TypeKind::integer, DType::i64, INT64_MIN, INT64_MAX},
    {DType::f16, "float16", 2, TypeKind::floating, DType::f32, 0, 0, 65504, 0x1p-14},
    {DType::bf16, "bfloat16", 2, TypeKind::floating, DType::f32, 0, 0, 0x1.fep127, 0x1p-126},
    {DType::f32, "float32", 4, TypeKind::floating, DType::f32, 0, 0, 0x1.fffffep127, 0x1p-126},
    {DType::f64, "float64", 8, TypeKind::floating, DType::f64, 0, 0, 0x1.fffffffffffffp1023, 0x1p-1022},
    {DType::f8e4m3, "float8_e4m3fn", 1, TypeKind::floating, DType::f32, 0, 0, 448, 0x1p-6},
    {DType::f8e5m2, "float8_e5m2", 1, TypeKind::floating, DType::f32, 0, 0, 57344, 0x1p-14},
    {DType::u16, "uint16", 2, TypeKind::integer, DType::i32, 0, UINT16_MAX},
    {DType::u32, "uint32", 4, TypeKind::integer, DType::i64, 0, UINT32_MAX},
    // It is only moved and cast, as the int64 with its bits.
    {DType::u64, "uint64", 8, TypeKind::integer, DType::i64, 0, static_cast<int64_t>(UINT64_MAX)},
};

constexpr const DTypeFacts& facts_of(DType type) { return dtype_facts[static_cast<int>(type)]; }

// PyTorch's name for the type, such as "float32".
std::string_view name_of(DType type);
int size_of(DType type);
std::ostream& operator<<(std::ostream& out, DType type);

// The type that arithmetic on `type` is done in: narrow floats widen to f32, narrow integers to i32 or i64.
constexpr DType arithmetic_type(DType type) { return facts_of(type).arithmetic; }

constexpr bool is_float(DType type) { return facts_of(type).kind == TypeKind::floating; }
constexpr bool is_integer(DType type) { return facts_of(type).kind == TypeKind::integer; }
constexpr bool is_half(DType type) { return is_float(type) && facts_of(type).size == 2; }
constexpr bool is_float8(DType type) { return is_float(type) && facts_of(type).size == 1; }
constexpr bool is_narrow_float(DType type) { return is_half(type) || is_float8(type); }
constexpr bool is_narrow_integer(DType type) { return is_integer(type) && arithmetic_type(type) != type; }

// One number. Booleans are the integers 0 and 1.
class Scalar {
 public:
  Scalar() = default;
  Scalar(int value) : value_(int64_t{value}) {}
  Scalar(int64_t value) : value_(value) {}
  Scalar(double value) : value_(value) {}

  static Scalar lowest(DType type);  // minus infinity for the types that have it
  static Scalar highest(DType type);
  static Scalar read(DType type, const void* address);

  bool is_float() const { return std::holds_alternative<double>(value_); }
  int64_t as_int() const;
  double as_double() const;

  // What a cast to `type` gives: rounded, truncated or wrapped.
  Scalar to(DType type) const;
  void write(DType type, void* address) const;

  // Bit for bit, so NaN equals itself and 0.0 differs from -0.0.
  bool operator==(const Scalar& other) const;

 private:
  std::variant<int64_t, double> value_;
};

std::ostream& operator<<(std::ostream& out, const Scalar& value);

}  // namespace kilnrt
#pragma GCC visibility pop
