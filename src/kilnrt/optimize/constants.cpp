#include "kilnrt/optimize/constants.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "kilnrt/base/half.h"
#include "kilnrt/network/builder.h"

namespace kilnrt {
namespace {

using Floats = std::vector<float>;

constexpr int most_depth = 12;

Floats read(const Bytes& bytes, DType dtype) {
  const size_t count = bytes.size / size_of(dtype);
  if (dtype == DType::f32) {
    const auto* first = static_cast<const float*>(bytes.data.get());
    return {first, first + count};
  }
  const std::span halves(static_cast<const uint16_t*>(bytes.data.get()), count);
  Floats result(count);
  if (dtype == DType::f16) {
    std::ranges::transform(halves, result.begin(), [](uint16_t bits) { return f16_to_float(bits); });
  } else {
    std::ranges::transform(halves, result.begin(), [](uint16_t bits) { return bf16_to_float(bits); });
  }
  return result;
}

void round_to(DType dtype, Floats& values) {
  if (dtype == DType::f16) {
    for (float& x : values) x = f16_to_float(float_to_f16(x));
  } else if (dtype == DType::bf16) {
    for (float& x : values) x = bf16_to_float(float_to_bf16(x));
  }
}

// The second operand of a function of one is its first.
float (*scalar_function(Fn fn))(float, float) {
  switch (fn) {
    case Fn::neg:
      return [](float a, float /*b*/) { return -a; };
    case Fn::sqrt:
      return [](float a, float /*b*/) { return std::sqrt(a); };
    case Fn::rsqrt:
      return [](float a, float /*b*/) { return 1 / std::sqrt(a); };
    case Fn::add:
      return [](float a, float b) { return a + b; };
    case Fn::sub:
      return [](float a, float b) { return a - b; };
    case Fn::mul:
      return [](float a, float b) { return a * b; };
    case Fn::div:
      return [](float a, float b) { return a / b; };
    default:
      return nullptr;
  }
}

std::optional<Floats> evaluate(Value x, int depth) {
  if (!is_half(x.dtype()) && x.dtype() != DType::f32) return {};
  if (!is_static(x.shape()) || depth > most_depth) return {};
  if (const auto number = literal_of(x))
    return Floats(count_of(x.shape()).value(), static_cast<float>(number->as_double()));
  if (const auto* constant = x.as<op::Constant>()) return read(constant->bytes.on_host(), x.dtype());
  if (x.as<op::Reshape>()) return evaluate(x->inputs[0], depth + 1);

  const auto* map = x.as<op::Map>();
  const auto function = map ? scalar_function(map->fn) : nullptr;
  if (!function && !(map && map->fn == Fn::cast)) return {};
  std::optional<Floats> result = evaluate(x->inputs[0], depth + 1);
  if (result && function) {
    const std::optional<Floats> other = x->inputs.size() == 2 ? evaluate(x->inputs[1], depth + 1) : result;
    if (!other) return {};
    std::ranges::transform(*result, *other, result->begin(), function);
  }
  if (result) round_to(x.dtype(), *result);
  return result;
}

}  // namespace

std::optional<std::vector<float>> elements_of(Value x) { return evaluate(x, 0); }

}  // namespace kilnrt
