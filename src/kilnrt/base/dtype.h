// Element types, and single values of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string_view>
#include <variant>

namespace kilnrt {

enum class DType : uint8_t { boolean, u8, i8, i16, i32, i64, f16, bf16, f32, f64 };

// PyTorch's name for the type, such as "float32".
std::string_view name_of(DType type);
int size_of(DType type);
std::ostream& operator<<(std::ostream& out, DType type);

constexpr bool is_float(DType type) { return type >= DType::f16; }
constexpr bool is_half(DType type) { return type == DType::f16 || type == DType::bf16; }
constexpr bool is_integer(DType type) { return type != DType::boolean && !is_float(type); }

// The type that arithmetic on `type` is done in: half types widen to f32, narrow integers to i32.
constexpr DType arithmetic_type(DType type) {
  if (is_half(type)) return DType::f32;
  return is_integer(type) && type < DType::i32 ? DType::i32 : type;
}

// One number. Booleans are the integers 0 and 1.
class Scalar {
 public:
  Scalar() = default;
  Scalar(int value) : value_(int64_t{value}) {}
  Scalar(int64_t value) : value_(value) {}
  Scalar(double value) : value_(value) {}

  static Scalar lowest(DType type);  // minus infinity for floating types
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
