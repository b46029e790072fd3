// The operators of quantised models: ATen's narrow products, torchao's, PT2E's and ModelOpt's. Each follows
// its eager definition step by step, because a number that is rounded another way may land on another level.
#include "kilnrt/convert/common.h"
#include "kilnrt/network/quantized.h"

namespace kilnrt {
namespace {

Value as_f32(Value x) { return cast(x, DType::f32); }

Datum scaled_product(const Call& c) {
  c.ignore({"out_dtype", "use_fast_accum"});
  refuse_unless(!c.has("scale_result"), "a scale for the result is not supported");
  const Value a = c.tensor_at(0), b = c.tensor_at(1);
  refuse_unless(is_float8(a.dtype()) && is_float8(b.dtype()), "only float8 operands are supported");
  refuse_unless(!is_float8(c.result_dtype()), "a float8 result is not supported");
  const auto scale = [&](Call::Name name, const Shape& line) {
    const Value given = c.tensor(name);
    refuse_unless(count_of(given.shape()) == 1 || given.shape() == line,
                  "only scales for a tensor or for rows are supported");
    return as_f32(given);
  };
  const Value y =
      as_f32(narrow_matmul(a, b)) * scale("scale_b", {1, b.size(1)}) * scale("scale_a", {a.size(0), 1});
  return cast(c.has("bias") ? y + as_f32(c.tensor("bias")) : y, c.result_dtype());
}

}  // namespace

Rows quantization_converters() {
  return {
      {"_int_mm",
       [](const Call& c) {
         refuse_unless(c.tensor_at(0).dtype() == DType::i8 && c.tensor_at(1).dtype() == DType::i8,
                       "only int8 operands are supported");
         return narrow_matmul(c.tensor_at(0), c.tensor_at(1));
       }},
      {"_scaled_mm", scaled_product},
  };
}

}  // namespace kilnrt
