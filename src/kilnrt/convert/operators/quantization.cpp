// The operators of quantised models: ATen's narrow products, torchao's, PT2E's and ModelOpt's. Each follows
// its eager definition step by step, because a number that is rounded another way may land on another level.
#include <cfloat>

#include "kilnrt/convert/composite.h"
#include "kilnrt/convert/device.h"
#include "kilnrt/network/quantized.h"

namespace kilnrt {
namespace {

// --- What the dialects share. A parameter has one element for each block, as in op::Quantize.

struct Bounds {
  double lowest, highest;
};

Value as_f32(Value x) { return cast(x, DType::f32); }
bool is_byte(DType dtype) { return dtype == DType::i8 || dtype == DType::u8; }
Value in_blocks(Value parameter, const Shape& blocks) {
  return parameter ? reshape(parameter, blocks) : Value();
}

Bounds bounds_of(const Call& c, DType dtype) {
  const DTypeFacts& type = facts_of(dtype);
  const Bounds whole = is_float(dtype)
                           ? Bounds{-type.largest, type.largest}
                           : Bounds{static_cast<double>(type.lowest), static_cast<double>(type.highest)};
  return {c.real("quant_min", whole.lowest), c.real("quant_max", whole.highest)};
}

// A GPU multiplies by the reciprocal.
Value over_number(const Call& c, Value x, double number) {
  return cast(is_on_gpu(c) ? widen(x) * (1 / number) : widen(x) / number, x.dtype());
}

Value promoted(Fn fn, Value x, Value parameter) {
  const DType dtype = promote_types(x.dtype(), parameter.dtype());
  return map(fn, cast(x, dtype), spread_blocks(cast(parameter, dtype), x.shape()));
}

// clamp(round(x * factor) + zero)
Value to_levels(Value x, Value factor, Value zero, Bounds bounds, DType to) {
  const DType dtype = promote_types(x.dtype(), factor.dtype());
  if (is_byte(to) && dtype != DType::f64 && !(zero && is_float(zero.dtype()))) {
    const op::Quantize attributes{bounds.lowest, bounds.highest, false};
    if (dtype == DType::f32) return quantize(attributes, x, factor, zero, to);
    return quantize(attributes, promoted(Fn::mul, x, factor), full_like(factor, 1), zero, to);
  }
  const Value level = map(Fn::round, promoted(Fn::mul, x, factor));
  return cast(clamp(zero ? promoted(Fn::add, level, zero) : level, bounds.lowest, bounds.highest), to);
}

// (q - zero) * scale. A weight of four bits or fewer is packed.
Value from_levels(Value q, Value scale, Value zero, Bounds bounds, DType to) {
  if (size_of(q.dtype()) > 1 || to == DType::f64 || (zero && is_float(zero.dtype()))) {
    const Value wide = cast(q, to);
    return cast(promoted(Fn::mul, zero ? wide - spread_blocks(cast(zero, to), q.shape()) : wide, scale), to);
  }
  if (scale.dtype() == DType::f64) scale = as_f32(scale);
  const bool packs = q.dtype() == DType::i8 && q.as<op::Constant>() && q.rank() == 2 &&
                     mod(q.size(1), 2) == 0 && bounds.lowest >= -8 && bounds.highest <= 7;
  if (!packs) return dequantize(q, scale, zero, to);
  // The look-up reports a number that breaks its bounds, and so would not fit.
  const Value checked = gather(iota(q.network(), 16) - 8, {cast(q, DType::i64) + 8});
  return dequantize(pack_nibbles(checked), scale, zero, to, true);
}

// `fn` of each block of x.
Value over_blocks(Fn fn, Value x, const Shape& blocks) {
  Shape split;
  Axes within;
  for (int i = 0; i < x.rank(); ++i) {
    if (blocks[i] != 1) split.push_back(blocks[i]);
    if (blocks[i] == x.size(i)) continue;
    within.push_back(static_cast<int>(split.size()));
    split.push_back(floordiv(x.size(i), blocks[i]));
  }
  return reshape(reduce(fn, reshape(x, split), within), blocks);
}

struct Parameters {
  Value scale, zero;  // the zero is still floating
};

Parameters symmetric(const Call& c, Value x, const Shape& blocks, Bounds bounds, double epsilon,
                     double zero) {
  const Value scale =
      over_number(c, over_blocks(Fn::max, abs(x), blocks), (bounds.highest - bounds.lowest) / 2);
  return {maximum(scale, epsilon), full_like(scale, zero)};
}

Parameters asymmetric(const Call& c, Value x, const Shape& blocks, Bounds bounds, double epsilon) {
  const Value low = minimum(over_blocks(Fn::min, x, blocks), 0),
              high = maximum(over_blocks(Fn::max, x, blocks), 0);
  const Value scale = maximum(over_number(c, high - low, bounds.highest - bounds.lowest), epsilon);
  return {scale, clamp(bounds.lowest - map(Fn::round, low / scale), bounds.lowest, bounds.highest)};
}

Datum as_results(const Call& c, const Parameters& p, const Shape& shape) {
  return Values{reshape(cast(p.scale, c.result_dtype(0)), shape),
                reshape(cast(p.zero, c.result_dtype(1)), shape)};
}

// --- Products

Value integer_product(Value a, Value b) {
  refuse_unless(is_byte(a.dtype()) && b.dtype() == DType::i8, "only int8 operands are supported");
  if (a.dtype() == DType::i8) return narrow_matmul(a, b);
  return narrow_matmul(cast(cast(a, DType::i32) - 128, DType::i8), b) +
         reduce(Fn::add, cast(b, DType::i32), {0}) * 128;
}

// (operator, dtype, a, b). For the CPU, torchao makes floats of the operands first.
Datum product_in_dtype(const Call& c) {
  refuse_unless(c.count() == 4 && c.at(0).text.ends_with("aten.mm.default") && c.at(1).dtype == DType::i32,
                "only aten.mm to int32 is supported");
  const auto narrow = [](Value x) {
    const bool is_widened = x.as<op::Map>() && x.as<op::Map>()->fn == Fn::cast && x.dtype() == DType::f32;
    return is_widened ? x->inputs[0] : x;
  };
  return integer_product(narrow(c.tensor_at(2)), narrow(c.tensor_at(3)));
}

Datum scaled_product(const Call& c) {
  c.ignore({"out_dtype"});
  refuse_unless(!c.has("scale_result"), "a scale for the result is not supported");
  const Value a = c.tensor_at(0), b = c.tensor_at(1);
  refuse_unless(is_float8(a.dtype()) && is_float8(b.dtype()), "only float8 operands are supported");
  refuse_unless(!is_float8(c.result_dtype()), "a float8 result is not supported");
  const auto scale = [&](Call::Name name, const Shape& line) {
    const Value given = c.tensor(name);
    refuse_unless(given.dtype() == DType::f32 && (count_of(given.shape()) == 1 || given.shape() == line),
                  "only float32 scales for a tensor or for rows are supported");
    return given;
  };
  const Value sums = narrow_matmul(a, b, {c.flag("use_fast_accum")});
  const Value y = sums * scale("scale_b", {1, b.size(1)}) * scale("scale_a", {a.size(0), 1});
  return cast(c.has("bias") ? y + as_f32(c.tensor("bias")) : y, c.result_dtype());
}

// Scales for each run of a row of `a`, and for each square of `b`.
Datum blockwise_product(const Call& c) {
  const Value a = c.tensor("a"), b = c.tensor("b");
  const int64_t side = c.integer("block_size", 128);
  refuse_unless(mod(b.size(0), side) == 0 && mod(b.size(1), side) == 0, "the blocks must divide the weight");
  const Expr runs = floordiv(b.size(1), side);
  const Value a_scale = reshape(c.tensor("a_s"), with_size(a.shape(), a.rank() - 1, runs));
  const Value b_scale = reshape(c.tensor("b_s"), {floordiv(b.size(0), side), runs});
  return cast(linear(dequantize(a, a_scale, {}, DType::f32), dequantize(b, b_scale, {}, DType::f32)),
              c.result_dtype());
}

// The weight is in the order that a warp multiplies it in: [N / 8, K / (32 P), 32 threads, P words]. Four
// threads share a row. Nibbles j and j + 4 of a word are neighbours, and lie 8 j further along that row.
Datum tiled_int4_product(const Call& c) {
  const Value x = c.tensor_at(0), tiles = c.tensor_at(1), parameters = c.tensor("qScaleAndZeros");
  c.ignore({"qGroupSize"});
  refuse_unless(tiles.dtype() == DType::i32 && tiles.rank() == 4 && tiles.size(2) == 32,
                "only the packing for NVIDIA's GPUs is supported");
  const Value words =
      permute(reshape(tiles, {tiles.size(0), tiles.size(1), 8, 4, tiles.size(3), 1}), {0, 2, 1, 4, 5, 3});
  const Value shifts = cast(positions(c.network(), {4, 1}, 0), DType::i32) * 4;
  const Value bytes = (map(Fn::shr, words, shifts) & 0x0f) | (map(Fn::shr, words, shifts + 12) & 0xf0);
  const Value q = reshape(cast(bytes, DType::u8), {tiles.size(0) * 8, floordiv(x.size(1), 2)});
  const auto parameter = [&](int i) { return transpose(pick(parameters, 2, i), 0, 1); };
  return linear(x, dequantize(q, parameter(0), parameter(1), x.dtype(), true));
}

// --- torchao

Shape given_blocks(const Call& c) {
  const Shape& shape = c.self().shape();
  Shape blocks = c.sizes("block_size");
  refuse_unless(blocks.size() == shape.size(), "block_size must have an entry for each axis");
  for (size_t i = 0; i < shape.size(); ++i)
    blocks[i] = blocks[i] == shape[i] ? 1 : floordiv(shape[i], blocks[i]);
  return blocks;
}

Datum quantize_affine(const Call& c) {
  c.ignore({"output_dtype"});
  const Shape blocks = given_blocks(c);
  return to_levels(c.self(), in_blocks(1 / c.tensor("scale"), blocks),
                   in_blocks(c.optional_tensor("zero_point"), blocks), bounds_of(c, c.result_dtype()),
                   c.result_dtype());
}

Datum dequantize_affine(const Call& c) {
  c.ignore({"input_dtype", "output_dtype"});
  const Shape blocks = given_blocks(c);
  return from_levels(c.self(), in_blocks(c.tensor("scale"), blocks),
                     in_blocks(c.optional_tensor("zero_point"), blocks), bounds_of(c, c.self().dtype()),
                     c.result_dtype());
}

Datum choose_affine(const Call& c) {
  c.ignore({"scale_dtype", "zero_point_dtype"});
  const Value x = c.self();
  const Shape blocks = given_blocks(c), sizes = c.sizes("block_size");
  Shape shape;
  for (int i = 0; i < x.rank(); ++i) {
    if (c.flag("keepdim") || sizes[i] == 1 || sizes[i] != x.size(i)) shape.push_back(blocks[i]);
  }
  const Bounds bounds = bounds_of(c, c.dtype("target_dtype").value_or(DType::i8));
  const double epsilon = c.real("eps", facts_of(x.dtype()).least_normal);
  const std::string mapping = c.text("mapping_type");
  if (mapping == "ASYMMETRIC") return as_results(c, asymmetric(c, x, blocks, bounds, epsilon), shape);
  refuse_unless(mapping == "SYMMETRIC", "the mapping ", mapping, " is not supported");
  const double middle = std::trunc((bounds.highest + bounds.lowest + 1) / 2);
  return as_results(c, symmetric(c, x, blocks, bounds, epsilon, middle), shape);
}

Datum choose_float8_scale(const Call& c) {
  refuse_unless(c.dtype("scale_dtype").value_or(DType::f32) == DType::f32,
                "only float32 scales are supported");
  Value largest = over_blocks(Fn::max, abs(c.self()), given_blocks(c));
  if (c.has("hp_value_lb")) largest = maximum(largest, c.real("hp_value_lb"));
  if (c.has("hp_value_ub")) largest = minimum(largest, c.real("hp_value_ub"));
  return as_f32(over_number(c, largest, facts_of(c.dtype("float8_dtype").value_or(DType::f8e4m3)).largest));
}

Datum quantize_float8(const Call& c) {
  c.ignore({"float8_dtype"});
  const double largest = facts_of(c.result_dtype()).largest;
  return quantize({-largest, largest, true}, c.self(), as_f32(c.tensor("scale")), {}, c.result_dtype());
}

Datum dequantize_float8(const Call& c) {
  c.ignore({"output_dtype"});
  return dequantize(c.self(), c.tensor("scale"), {}, c.result_dtype());
}

// --- PT2E

// A number, or a tensor of one.
Value per_tensor(const Call& c, Call::Name name, DType dtype) {
  return reshape(c.operand(name, dtype), Shape(c.self().rank(), 1));
}

Value per_axis_parameter(const Call& c, Call::Name name) {
  const int rank = c.self().rank();
  return c.has(name) ? along_axis(flatten(c.tensor(name)), c.axis("axis", rank), rank) : Value();
}

Datum quantize_per_tensor(const Call& c) {
  c.ignore({"dtype"});
  // Python takes the reciprocal, in float64.
  const std::optional<Scalar> number = c["scale"].constant();
  const Value factor = number
                           ? full(c.network(), 1 / number->as_double(), DType::f32, Shape(c.self().rank(), 1))
                           : as_f32(1 / per_tensor(c, "scale", DType::f64));
  return to_levels(c.self(), factor, per_tensor(c, "zero_point", DType::i32), bounds_of(c, c.result_dtype()),
                   c.result_dtype());
}

Datum dequantize_per_tensor(const Call& c) {
  c.ignore({"dtype", "out_dtype"});
  return from_levels(c.self(), per_tensor(c, "scale", widened(c.result_dtype())),
                     per_tensor(c, "zero_point", DType::i32), bounds_of(c, c.self().dtype()),
                     c.result_dtype());
}

Datum quantize_per_channel(const Call& c) {
  c.ignore({"dtype"});
  return to_levels(widen(c.self()), 1 / per_axis_parameter(c, "scales"), per_axis_parameter(c, "zero_points"),
                   bounds_of(c, c.result_dtype()), c.result_dtype());
}

Datum dequantize_per_channel(const Call& c) {
  c.ignore({"dtype", "out_dtype"});
  return from_levels(c.self(), per_axis_parameter(c, "scales"), per_axis_parameter(c, "zero_points"),
                     bounds_of(c, c.self().dtype()), c.result_dtype());
}

// For each token, or each group along its last axis.
Value per_run(const Call& c, Call::Name name) {
  const Value x = c.self();
  const Expr runs =
      ceildiv(x.size(-1),
              c.size("group_size", c.node().target.find("token") == std::string::npos ? 128 : x.size(-1)));
  return in_blocks(c.optional_tensor(name), with_size(x.shape(), x.rank() - 1, runs));
}

// These add the zero before they round.
Datum quantize_runs(const Call& c) {
  c.ignore({"dtype"});
  const Bounds bounds = bounds_of(c, c.result_dtype());
  const Value level =
      promoted(Fn::add, promoted(Fn::mul, c.self(), 1 / per_run(c, "scales")), per_run(c, "zero_points"));
  return cast(clamp(map(Fn::round, level), bounds.lowest, bounds.highest), c.result_dtype());
}

Datum dequantize_runs(const Call& c) {
  c.ignore({"dtype", "output_dtype"});
  const Value scale = per_run(c, "scales"), zero = per_run(c, "zero_points");
  // With a half scale, eager rounds the product to that type first.
  const DType first =
      zero && is_float(zero.dtype()) ? promote_types(scale.dtype(), zero.dtype()) : scale.dtype();
  return cast(
      from_levels(c.self(), scale, zero, bounds_of(c, c.self().dtype()), is_half(first) ? first : DType::f32),
      c.result_dtype());
}

Converter choose_per_tensor(bool is_symmetric) {
  return [is_symmetric](const Call& c) {
    const Value x = c.self();
    refuse_unless(x.dtype() == DType::f32, "only float32 inputs are supported");
    const DType dtype = c.dtype().value_or(DType::i8);
    const Shape blocks(x.rank(), 1);
    return as_results(c,
                      is_symmetric ? symmetric(c, x, blocks, bounds_of(c, dtype), c.real("eps"),
                                               dtype == DType::u8 ? 128 : 0)
                                   : asymmetric(c, x, blocks, bounds_of(c, dtype), c.real("eps")),
                      {1});
  };
}

Datum choose_per_token(const Call& c) {
  c.ignore({"dtype"});
  const Value x = c.self();
  const Value low = minimum(reduce(Fn::min, x, {-1}), 0), high = maximum(reduce(Fn::max, x, {-1}), 0);
  const Value scale = maximum(over_number(c, high - low, 255), FLT_EPSILON);
  const Value below = low / scale, above = high / scale;
  const Value zero = select(gt((below - 128) + (above + 127), 0), -128 - below, 127 - above);
  return as_results(c, {scale, map(Fn::round, clamp(zero, -128, 127))}, scale.shape());
}

// --- ModelOpt

// Quantises and dequantises at once. `amax`, the largest magnitude, broadcasts against the input.
Datum simulate_quantization(const Call& c) {
  c.ignore({"trt_high_precision_dtype", "block_size", "axis"});
  const Value x = c.self(), amax = as_f32(c.tensor("amax"));
  const int64_t bits = c.integer("num_bits"), exponent_bits = c.integer("exponent_bits");
  const bool is_unsigned = c.flag("unsigned"), is_balanced = c.flag("narrow_range");
  const bool is_e4m3 = bits == 8 && exponent_bits == 4;
  refuse_unless(is_e4m3 || (exponent_bits == 0 && bits >= 2 && bits <= 8), "a number of ", bits, " bits, ",
                exponent_bits, " of them its exponent, is not supported");
  const double highest = is_e4m3 ? 448 : (1 << (is_unsigned ? bits : bits - 1)) - 1;
  const double lowest = is_e4m3 ? -highest : is_unsigned ? 0 : -highest - (is_balanced ? 0 : 1);
  const Value is_idle = le(amax, is_e4m3 ? highest / FLT_MAX : 0x1p-24);
  const Value safe = select(is_idle, 1, amax);
  // A Python number over a tensor is that number times a reciprocal.
  const Value factor = is_e4m3 ? 1 / safe * highest : highest / safe;
  const DType narrow = is_e4m3 ? DType::f8e4m3 : is_unsigned ? DType::u8 : DType::i8;
  const Value q =
      quantize({lowest, highest, false}, x, is_e4m3 ? factor : select(is_idle, 0, factor), {}, narrow);
  return dequantize(q, 1 / factor, {}, x.dtype());
}

}  // namespace

Rows quantization_converters() {
  return {
      {"_int_mm", [](const Call& c) { return integer_product(c.tensor_at(0), c.tensor_at(1)); }},
      {"higher_order::out_dtype", product_in_dtype},
      {"_scaled_mm", scaled_product},
      {"_weight_int4pack_mm", tiled_int4_product},
      {"ao::blockwise_fp8_gemm", blockwise_product},
      {"torchao::quantize_affine", quantize_affine},
      {"torchao::dequantize_affine", dequantize_affine},
      {"torchao::choose_qparams_affine", choose_affine},
      {"torchao::choose_scale_float8", choose_float8_scale},
      {"torchao::quantize_affine_float8_non_decomposed", quantize_float8},
      {"torchao::dequantize_affine_float8_non_decomposed", dequantize_float8},
      {"kilnrt::dequantize",
       [](const Call& c) {
         return dequantize(c.self(), c.tensor("scale"), c.optional_tensor("zero"),
                           c.dtype().value_or(DType::f32), c.flag("packed"));
       }},
      {"quantized_decomposed::quantize_per_tensor", quantize_per_tensor},
      {"quantized_decomposed::dequantize_per_tensor", dequantize_per_tensor},
      {"quantized_decomposed::quantize_per_channel", quantize_per_channel},
      {"quantized_decomposed::dequantize_per_channel", dequantize_per_channel},
      {"quantized_decomposed::quantize_per_token quantized_decomposed::quantize_per_channel_group",
       quantize_runs},
      {"quantized_decomposed::dequantize_per_token quantized_decomposed::dequantize_per_channel_group",
       dequantize_runs},
      {"quantized_decomposed::choose_qparams", choose_per_tensor(false)},
      {"quantized_decomposed::choose_qparams_symmetric", choose_per_tensor(true)},
      {"quantized_decomposed::choose_qparams_per_token_asymmetric", choose_per_token},
      {"tensorrt::quantize_op", simulate_quantization},
  };
}

}  // namespace kilnrt
