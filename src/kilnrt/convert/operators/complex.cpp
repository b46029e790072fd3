// Arithmetic on complex tensors, and the operators that treat both parts alike.
#include "kilnrt/convert/complex.h"

#include <bit>
#include <ranges>

namespace kilnrt {
namespace {

bool gives_complex(const Call& c) {
  if (c.node().results.empty()) return false;
  const aten::Argument& result = c.node().results[0];
  return is_complex(result.items.empty() ? result : result.items[0], c.graph());
}

// --- By way of the converters for real tensors

Datum real_part(const Call& c) {
  return convert_part(c, [](bool) { return false; });
}

Datum joined(const Datum& re, const Datum& im) {
  if (re.kind != Datum::Kind::list) return pairs_of({re.value, cast(im.value, re.value.dtype())});
  Values items;
  for (size_t i = 0; i < re.items.size(); ++i) items.push_back(joined(re.items[i], im.items.at(i)).value);
  return items;
}

// For operators that move, choose or add elements. A cast to a real type drops the imaginary part.
Datum by_parts(const Call& c) {
  Datum re = real_part(c);
  const bool is_flag = re.value && re.value.dtype() == DType::boolean;
  if (!gives_complex(c) && !is_flag) return re;
  const Datum im = convert_part(c, [](bool) { return true; });
  return is_flag ? re.value | im.value : joined(re, im);
}

bool parts_are_views(const Call& c) {
  const auto is_view = find_converter(c.node().target).row->is_view;
  return is_view != nullptr && is_complex(c.node().arguments.at(0).second, c.graph()) == gives_complex(c) &&
         is_view(c);
}

Datum real_valued(const Call& c) {
  const Datum re = real_part(c);
  return gives_complex(c) ? pairs_of({re.value}) : re;
}

// For products, which are linear in each operand: the sum over all choices of parts, times a power of i.
Datum by_products(const Call& c) {
  constexpr int most_factors = 3;
  refuse_unless(!c.has("bias"), "a bias is not supported with complex operands");
  Value sums[2];
  for (unsigned choice = 0, count = 0; choice < 1U << count; ++choice) {
    count = 0;
    const Value term =
        convert_part(c, [&](bool is_complex) { return is_complex && (choice >> count++ & 1U) != 0; }).value;
    refuse_unless(count <= most_factors, "a product may have ", most_factors, " complex factors at most");
    const int power = std::popcount(choice);
    Value& sum = sums[power % 2];
    sum = !sum ? term : power % 4 < 2 ? sum + term : sum - term;
  }
  return pairs_of({sums[0], sums[1]});
}

// --- Arithmetic

// As in eager, a real operand becomes complex first. That decides where an infinity gives NaN.
Complex operand(const Call& c, size_t position, DType dtype) {
  const Complex z = complex_at(c, position, dtype);
  return {z.re, z.im ? z.im : scalar_like(z.re, 0)};
}

Complex first(const Call& c) { return operand(c, 0, c.self().dtype()); }

Complex multiply(const Complex& a, const Complex& b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

// Smith's method, whose steps overflow only where the quotient does.
Complex divide(const Complex& a, const Complex& b) {
  const Value is_wide = ge(abs(b.re), abs(b.im)), is_zero = eq(b.re, 0) & eq(b.im, 0);
  const Value large = select(is_wide, b.re, b.im), small = select(is_wide, b.im, b.re);
  const Value ratio = select(is_zero, 0, small / large);
  const Value scale = select(is_zero, HUGE_VAL, 1 / (large + small * ratio));
  const Value re = select(is_wide, a.re + a.im * ratio, a.re * ratio + a.im);
  const Value im = select(is_wide, a.im - a.re * ratio, a.im * ratio - a.re);
  return {re * scale, im * scale};
}

Complex invert(const Complex& z) { return divide({scalar_like(z.re, 1), scalar_like(z.re, 0)}, z); }
Value modulus(const Complex& z) { return hypotenuse(z.re, z.im); }
Value phase(const Complex& z) { return map(Fn::atan2, z.im, z.re); }
Complex polar(Value length, Value angle) {
  return {length * map(Fn::cos, angle), length * map(Fn::sin, angle)};
}
Complex logarithm(const Complex& z) { return {log(modulus(z)), phase(z)}; }

Complex exponential(const Complex& z) {
  const Complex w = polar(exp(z.re), z.im);
  return {w.re, select(eq(z.im, 0), z.im, w.im)};
}

Complex direction(const Complex& z) {
  const Value length = modulus(z);
  return z.each([&](Value part) { return select(eq(length, 0), 0, part / length); });
}

Converter unary(Complex (*function)(const Complex&)) {
  return [function](const Call& c) { return pairs_of(function(first(c))); };
}

Converter binary(Complex (*function)(const Complex&, const Complex&)) {
  return [function](const Call& c) {
    return pairs_of(function(operand(c, 0, c.result_dtype()), operand(c, 1, c.result_dtype())));
  };
}

Datum power(const Call& c) {
  const std::optional<Scalar> exponent = c["exponent"].constant();
  const Complex z = operand(c, 0, c.result_dtype());
  if (exponent && exponent->as_double() == 2) return pairs_of(multiply(z, z));
  if (exponent && exponent->as_double() == 3) return pairs_of(multiply(multiply(z, z), z));
  refuse_unless(exponent && exponent->as_double() == -1,
                "the exponent of a complex tensor must be 2, 3 or -1");
  return pairs_of(invert(z));
}

Datum conjugate(const Call& c) {
  // A write through a view is placed by taking the view of positions.
  refuse_unless(is_float(c.self().dtype()), "a write through a conjugate view is not supported");
  return pairs_of(parts_of(c.self()).conjugate());
}

Converter comparison(bool equal) {
  return [equal](const Call& c) {
    const Value same = convert_part(c, [](bool) { return false; }).value;
    const Value too = convert_part(c, [](bool) { return true; }).value;
    return equal ? same & too : same | too;
  };
}

std::string in_namespace(std::string_view names) {
  std::string spelled;
  for (const auto name : std::views::split(names, ' '))
    spelled += str("complex::", std::string_view(name.begin(), name.end()), " ");
  return spelled;
}

}  // namespace

Rows complex_converters() {
  const auto same = [](const Call& c) { return c.self(); };
  Rows rows = {
      {"alias detach lift_fresh positive resolve_neg contiguous to type_as view.default _unsafe_view reshape "
       "view_as reshape_as flatten unflatten squeeze unsqueeze expand expand_as broadcast_to permute "
       "transpose "
       "swapaxes swapdims t mT numpy_T movedim moveaxis slice select narrow diagonal split split_with_sizes "
       "chunk "
       "unbind",
       by_parts, parts_are_views},
      {"clone _to_copy copy fill full full_like new_full scalar_tensor cat concat stack flip roll repeat "
       "tile "
       "fft_fftshift fft_ifftshift pad constant_pad_nd tril triu diag_embed index index_select gather "
       "index_put "
       "slice_scatter select_scatter where masked_fill add sub rsub neg sum mean cumsum isnan isinf",
       by_parts},
      {"zero zeros zeros_like new_zeros ones ones_like new_ones empty empty_like new_empty eye sym_size "
       "sym_numel _assert_tensor_metadata",
       real_valued},
      {"matmul mm bmm mv dot outer linear einsum tensordot", by_products},
      {"view_as_real view_as_complex", same, always},
      // Eager copies only a conjugate view here, and nothing may write through that.
      {"resolve_conj", same, always},
      {"real", [](const Call& c) { return pick(c.self(), c.self().rank() - 1, 0); }, always},
      {"imag", [](const Call& c) { return pick(c.self(), c.self().rank() - 1, 1); }, always},
      {"conj _conj", conjugate, always},
      {"conj_physical _conj_physical", conjugate},
      {"complex", [](const Call& c) { return pairs_of({c.tensor_at(0), c.tensor_at(1)}); }},
      {"polar", [](const Call& c) { return pairs_of(polar(c.tensor_at(0), c.tensor_at(1))); }},
      {"abs absolute", [](const Call& c) { return modulus(first(c)); }},
      {"angle", [](const Call& c) { return phase(first(c)); }},
      {"mul multiply", binary(multiply)},
      {"div divide true_divide", binary(divide)},
      {"reciprocal", unary(invert)},
      {"square", unary([](const Complex& z) { return multiply(z, z); })},
      {"pow", power},
      {"exp", unary(exponential)},
      {"log", unary(logarithm)},
      {"sgn", unary(direction)},
      {"eq", comparison(true)},
      {"ne", comparison(false)},
  };
  for (Row& row : rows) row.operators = in_namespace(row.operators);
  return rows;
}

}  // namespace kilnrt
