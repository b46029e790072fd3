#include "kilnrt/base/dtype.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <ostream>

#include "kilnrt/base/float8.h"
#include "kilnrt/base/half.h"

namespace kilnrt {
namespace {

static_assert(std::ranges::all_of(dtype_facts,
                                  [](const DTypeFacts& row) { return &facts_of(row.type) == &row; }));

template <typename T>
T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <typename T>
void store(void* address, T value) {
  std::memcpy(address, &value, sizeof(T));
}

constexpr double infinity = std::numeric_limits<double>::infinity();

}  // namespace

std::string_view name_of(DType type) { return facts_of(type).name; }
int size_of(DType type) { return facts_of(type).size; }
std::ostream& operator<<(std::ostream& out, DType type) { return out << name_of(type); }

Scalar Scalar::lowest(DType type) {
  if (type == DType::f8e4m3) return -facts_of(type).largest;
  return kilnrt::is_float(type) ? Scalar(-infinity) : Scalar(facts_of(type).lowest);
}

Scalar Scalar::highest(DType type) {
  if (type == DType::f8e4m3) return facts_of(type).largest;
  return kilnrt::is_float(type) ? Scalar(infinity) : Scalar(facts_of(type).highest);
}

int64_t Scalar::as_int() const {
  if (!is_float()) return std::get<int64_t>(value_);
  const double value = std::get<double>(value_);
  return std::abs(value) < 0x1p63 ? static_cast<int64_t>(value) : INT64_MIN;  // as x86 converts
}

double Scalar::as_double() const {
  return is_float() ? std::get<double>(value_) : static_cast<double>(std::get<int64_t>(value_));
}

Scalar Scalar::read(DType type, const void* address) {
  switch (type) {
    case DType::boolean:
      return static_cast<int>(load<uint8_t>(address) != 0);
    case DType::u8:
      return load<uint8_t>(address);
    case DType::i8:
      return load<int8_t>(address);
    case DType::i16:
      return load<int16_t>(address);
    case DType::i32:
      return load<int32_t>(address);
    case DType::i64:
    case DType::u64:
      return load<int64_t>(address);
    case DType::f16:
      return f16_to_float(load<uint16_t>(address));
    case DType::bf16:
      return bf16_to_float(load<uint16_t>(address));
    case DType::f32:
      return load<float>(address);
    case DType::f8e4m3:
      return E4m3::decode(load<uint8_t>(address));
    case DType::f8e5m2:
      return E5m2::decode(load<uint8_t>(address));
    case DType::u16:
      return load<uint16_t>(address);
    case DType::u32:
      return int64_t{load<uint32_t>(address)};
    default:
      return load<double>(address);
  }
}

void Scalar::write(DType type, void* address) const {
  const float single = is_float() ? static_cast<float>(as_double()) : static_cast<float>(as_int());
  switch (type) {
    case DType::boolean:
      return store(address, as_double() != 0);
    case DType::f16:
      return store(address, float_to_f16(single));
    case DType::bf16:
      return store(address, float_to_bf16(single));
    case DType::f32:
      return store(address, single);
    case DType::f64:
      return store(address, as_double());
    case DType::f8e4m3:
      return store(address, static_cast<uint8_t>(E4m3::encode(single)));
    case DType::f8e5m2:
      return store(address, static_cast<uint8_t>(E5m2::encode(single)));
    default: {
      static_assert(std::endian::native == std::endian::little);
      const int64_t whole = as_int();
      std::memcpy(address, &whole, size_of(type));
    }
  }
}

Scalar Scalar::to(DType type) const {
  int64_t storage = 0;
  write(type, &storage);
  return read(type, &storage);
}

bool Scalar::operator==(const Scalar& other) const {
  if (is_float() != other.is_float()) return false;
  return is_float() ? std::bit_cast<int64_t>(as_double()) == std::bit_cast<int64_t>(other.as_double())
                    : as_int() == other.as_int();
}

std::ostream& operator<<(std::ostream& out, const Scalar& value) {
  return value.is_float() ? out << value.as_double() : out << value.as_int();
}

}  // namespace kilnrt
