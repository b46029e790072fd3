// Casts, copies and new tensors.
#include <cmath>

#include "kilnrt/convert/composite.h"
#include "kilnrt/convert/layout.h"
#include "kilnrt/convert/scope.h"

namespace kilnrt {
namespace {

Datum same(const Call& c) { return c.self(); }

// Past the largest e4m3, PyTorch 2.13 and later stop at that number. Earlier ones give NaN, as Fn::cast does.
bool saturates(const Call& c, DType dtype) {
  return dtype == DType::f8e4m3 && c.scope().torch_version() >= std::pair(2, 13);
}

Value saturated(Value x, DType dtype) {
  const double largest = facts_of(dtype).largest;
  return x.dtype() == dtype ? x : cast(minimum(maximum(cast(x, DType::f32), -largest), largest), dtype);
}

Datum to(const Call& c) {
  c.ignore({"copy"});
  const Value x = c.self();
  const DType dtype = c.has("other") ? c.tensor("other").dtype() : c.dtype().value_or(x.dtype());
  return saturates(c, dtype) ? saturated(x, dtype) : cast(x, dtype);
}

// Eager returns the argument itself when it has the type, device and layout asked for.
bool changes_nothing(const Call& c) {
  const aten::Meta *from = c.recorded(0), *to = c.recorded_result();
  if (from == nullptr || to == nullptr || c.flag("copy")) return false;
  return from->dtype == to->dtype && from->device == to->device && same_layout(*from, *to);
}

// A tensor that is written out in the graph, since a branch or a loop's body has no weights.
Datum literal_tensor(const Call& c) {
  const DType dtype = c.result_dtype();
  const std::vector<Datum>& numbers = c["values"].items;
  const Shape shape = c.sizes("size");
  refuse_unless(count_of(shape) == std::ssize(numbers), "the values do not fit the shape");
  std::vector<char> data(numbers.size() * size_of(dtype));
  for (size_t i = 0; i < numbers.size(); ++i) {
    const std::optional<Scalar> number = numbers[i].constant();
    if (!number) refuse("the values must be numbers");
    number->to(dtype).write(dtype, &data[i * size_of(dtype)]);
  }
  return constant(c.network(), Bytes::copy_of(data.data(), data.size()), {dtype, shape});
}

Datum copy(const Call& c) {
  const Value x = c.self();
  Value source = saturates(c, x.dtype()) ? saturated(c.operand("src", DType::f32), x.dtype())
                                         : c.operand("src", x.dtype());
  while (source.rank() > x.rank()) source = squeeze(source, 0);
  return broadcast(source, x.shape());
}

// The shape is given, or else is the first argument's. Memory that eager leaves uninitialised is zero.
Converter filled(Call::Name name, std::optional<Scalar> fallback = {}) {
  return [=](const Call& c) {
    c.ignore({"self", "dtype", "stride", "physical_layout"});
    const Shape shape = c.has("size") ? c.sizes("size") : c.self().shape();
    return broadcast(c.operand(name, c.result_dtype(), fallback), shape);
  };
}

Datum scalar_tensor(const Call& c) {
  c.ignore({"dtype"});
  return value_of(c.network(), c.at(0), c.result_dtype());
}

Expr count_of_steps(const Call& c, bool integral) {
  if (integral) {
    const Expr step = c.size("step", 1), span = c.size("end") - c.size("start", 0);
    return max(provably_less(step, 0) ? ceildiv(-span, -step) : ceildiv(span, step), 0);
  }
  const auto fixed = [&](Call::Name name) { return !c.has(name) || c[name].constant(); };
  if (fixed("start") && fixed("end") && fixed("step")) {
    return Scalar(std::ceil((c.real("end") - c.real("start", 0)) / c.real("step", 1)))
        .to(DType::i64)
        .as_int();
  }
  const auto whole = [&](Call::Name name, double fallback) -> std::optional<Expr> {
    if (!fixed(name)) return c[name].kind == Datum::Kind::real ? std::nullopt : std::optional(c.size(name));
    const double number = c.real(name, fallback);
    return number == std::floor(number) ? std::optional<Expr>(Scalar(number).to(DType::i64).as_int())
                                        : std::nullopt;
  };
  const std::optional<Expr> start = whole("start", 0), end = whole("end", 0), step = whole("step", 1);
  if (start && end && step) return max(ceildiv(*end - *start, *step), 0);
  const Value span = c.operand("end", DType::f64) - c.operand("start", DType::f64, 0);
  return size_from(map(Fn::ceil, span / c.operand("step", DType::f64, 1)), {.min = 0});
}

Datum arange(const Call& c) {
  c.ignore({"dtype"});
  const DType dtype = c.result_dtype();
  const auto is_real = [&](Call::Name name) { return c[name].kind == Datum::Kind::real; };
  const bool integral = !is_real("start") && !is_real("end") && !is_real("step");
  const DType exact = integral || !is_float(dtype) ? DType::i64 : DType::f64;
  Value x = cast(iota(c.network(), c.settled({count_of_steps(c, integral)})[0]), exact);
  if (c.has("step")) x = x * c.operand("step", exact);
  if (c.has("start")) x = x + c.operand("start", exact);
  return cast(x, dtype);
}

bool keeps_everything(const Call& c) { return !c.flag("train", true) || c.real("p") == 0; }

// The result and the mask of what was kept. `per_channel` keeps or drops whole planes.
Converter dropout(bool per_channel) {
  return [per_channel](const Call& c) {
    const Value x = c.self();
    const double chance = c.real("p");
    if (keeps_everything(c)) return Values{x, full(c.network(), 1, DType::boolean, x.shape())};
    Shape shape = x.shape();
    for (int axis = 2; per_channel && axis < x.rank(); ++axis) shape[axis] = 1;
    const Value kept = ge(uniform(c, shape, DType::f32), chance);
    const Value scale = cast(kept, widened(x.dtype())) * (chance == 1 ? 0 : 1 / (1 - chance));
    return Values{cast(widen(x) * scale, x.dtype()), kept};
  };
}

Datum alpha_dropout(const Call& c) {
  c.ignore({"p"});
  refuse_unless(keeps_everything(c), "it is in training mode; call model.eval() first");
  return c.self();
}

}  // namespace

Rows creation_converters() {
  return {
      {"alias detach lift_fresh positive conj _conj conj_physical resolve_conj resolve_neg real", same,
       always},
      {"clone", same},
      {"contiguous", same, changes_nothing},
      {"to type_as", to, changes_nothing},
      {"_to_copy prims::convert_element_type", to},
      {"kilnrt::tensor", literal_tensor},
      {"copy", copy},
      {"fill", filled("value")},
      {"full full_like new_full", filled("fill_value")},
      {"zero zeros zeros_like new_zeros", filled("fill_value", 0)},
      {"ones ones_like new_ones", filled("fill_value", 1)},
      {"empty empty_like new_empty empty_strided new_empty_strided empty_permuted", filled("fill_value", 0)},
      {"scalar_tensor", scalar_tensor},
      {"arange", arange},
      {"dropout", dropout(false), keeps_everything},
      {"feature_dropout", dropout(true), keeps_everything},
      {"alpha_dropout feature_alpha_dropout", alpha_dropout, always},
      {"native_dropout", dropout(false)},
  };
}

}  // namespace kilnrt
