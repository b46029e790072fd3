// PyTorch's type promotion.
#pragma once

#include "kilnrt/convert/call.h"

#pragma GCC visibility push(default)
namespace kilnrt {

// torch.promote_types.
DType promote_types(DType a, DType b);
// torch.result_type: rank-0 tensors and then Python numbers count only if they are of a higher kind.
// Nones are skipped.
DType result_type(const Call& call, const std::vector<Datum>& operands);
DType result_type(const Call& call, std::initializer_list<Call::Name> names);

// `dtype` if it is floating, else the default floating type that the model was traced with.
DType floating_type(const Call& call, DType dtype);
inline Value to_floating(const Call& call, Value x) { return cast(x, floating_type(call, x.dtype())); }

// f32 for a half type; any other as it is.
constexpr DType widened(DType dtype) { return is_narrow_float(dtype) ? DType::f32 : dtype; }

// An operand of arithmetic whose result is `dtype`, as widened(dtype). A tensor is rounded to `dtype`
// on the way and a Python number is not, as in eager.
Value wide_operand(const Call& call, Call::Name name, DType dtype, std::optional<Scalar> fallback = {});

}  // namespace kilnrt
#pragma GCC visibility pop
