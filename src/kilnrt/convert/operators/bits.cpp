// The bytes of a tensor read as another type. Kernels hold the narrow floats as float32, so their bits are
// worked out from that.
#include "kilnrt/convert/composite.h"

namespace kilnrt {
namespace {

Value shl(Value x, const Operand& count) { return map(Fn::shl, x, count); }
Value shr(Value x, const Operand& count) { return map(Fn::shr, x, count); }

// float32's exponent has 112 more than float16's, and its fraction 13 bits more.
constexpr int rebias = 112 << 10, extra_bits = 13;
// A float8_e5m2 is the high byte of a float16. A float8_e4m3fn has the bits of one that is this much smaller.
constexpr double e4m3_scale = 256;

// As an i64, of which as many low bits count as the type has.
Value bits_of(Value x) {
  if (!is_float(x.dtype())) return cast(x, DType::i64);
  if (x.dtype() == DType::f64) return bitcast(x, DType::i64);
  if (x.dtype() == DType::f8e5m2) return shr(bits_of(cast(x, DType::f16)), 8);
  if (x.dtype() == DType::f8e4m3) {
    const Value half = bits_of(cast(widen(x) * (1 / e4m3_scale), DType::f16));
    return select(is_nan(widen(x)), 0x7f, shr(half, 7) & 0x7f) | (shr(half, 8) & 0x80);
  }
  const Value wide = widen(x), bits = cast(bitcast(wide, DType::i32), DType::i64);
  if (x.dtype() != DType::f16) return x.dtype() == DType::bf16 ? shr(bits, 16) : bits;
  const Value magnitude = shr(bits & 0x7fffffff, extra_bits);
  const Value normal = select(lt(abs(wide), HUGE_VAL), magnitude - rebias, magnitude & 0x7fff);
  const Value subnormal = cast(select(lt(abs(wide), 0x1p-14), abs(wide), 0) * 0x1p24, DType::i64);
  return select(lt(abs(wide), 0x1p-14), subnormal, normal) | (shr(bits, 16) & 0x8000);
}

Value from_bits(Value bits, DType dtype) {
  if (dtype == DType::boolean) return ne(bits & 0xff, 0);
  if (!is_float(dtype)) return cast(bits, dtype);
  if (dtype == DType::f64) return bitcast(bits, dtype);
  if (dtype == DType::f8e5m2) return cast(from_bits(shl(bits, 8), DType::f16), dtype);
  if (dtype == DType::f8e4m3) {
    const Value half = from_bits(shl(bits & 0x7f, 7) | shl(bits & 0x80, 8), DType::f16);
    return cast(select(eq(bits & 0x7f, 0x7f), NAN, widen(half) * e4m3_scale), dtype);
  }
  const auto single = [](Value x) { return bitcast(cast(x, DType::i32), DType::f32); };
  if (dtype != DType::f16) return cast(single(dtype == DType::bf16 ? shl(bits, 16) : bits), dtype);
  const Value magnitude = bits & 0x7fff;
  const Value normal = single(
      shl(magnitude + select(lt(magnitude, 0x7c00), scalar_like(bits, rebias), 2 * rebias), extra_bits));
  const Value size = select(lt(magnitude, 0x400), cast(magnitude, DType::f32) * 0x1p-24, normal);
  return cast(select(eq(bits & 0x8000, 0), size, -size), dtype);
}

Datum reinterpret(const Call& c) {
  const aten::Meta* traced = c.recorded(0);
  // A lower precision hands on its narrowed values.
  const bool is_narrowed = traced != nullptr && traced->dtype == DType::f32 && is_half(c.self().dtype());
  const Value x = is_narrowed ? widen(c.self()) : c.self();
  refuse_unless(traced == nullptr || traced->dtype == x.dtype(),
                "a write through this view of another dtype");
  const DType dtype = c.dtype().value_or(x.dtype());
  const int from = 8 * size_of(x.dtype()), to = 8 * size_of(dtype);
  const auto is_plain = [](DType type) { return type == arithmetic_type(type) && size_of(type) >= 4; };
  if (dtype == x.dtype() || (from == to && is_plain(dtype) && is_plain(x.dtype()))) return bitcast(x, dtype);

  // The lowest bits come first in memory.
  Value bits = bits_of(x);
  if (from > to) {
    bits = shr(unsqueeze(bits, -1), iota(c.network(), from / to) * to);
    bits = reshape(bits, with_size(x.shape(), -1, x.size(-1) * (from / to)));
  } else if (from < to) {
    const int count = to / from;
    const Shape shape = with_size(x.shape(), -1, floordiv(x.size(-1), count));
    const Value pieces = reshape(bits & ((int64_t{1} << from) - 1), shape + Shape{count});
    bits = pick(pieces, x.rank(), 0);
    for (int i = 1; i < count; ++i) bits = bits | shl(pick(pieces, x.rank(), i), i * from);
  }
  return from_bits(bits, dtype);
}

}  // namespace

Rows bits_converters() { return {{"view.dtype", reinterpret, always}}; }

}  // namespace kilnrt
