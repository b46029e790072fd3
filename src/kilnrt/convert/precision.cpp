#include "kilnrt/convert/precision.h"

#include <cmath>
#include <set>

#include "kilnrt/convert/common.h"

namespace kilnrt {
namespace {

using NameSet = std::set<std::string, std::less<>>;

NameSet set_of(const char* words) {
  NameSet names;
  std::istringstream stream(words);
  for (std::string name; stream >> name;) names.insert(name);
  return names;
}

// These always run in the half type.
const NameSet& products() {
  static const NameSet names = set_of(
      "linear matmul mm bmm addmm baddbmm einsum tensordot _grouped_mm grouped_mm_fallback "
      "conv1d conv2d conv3d convolution _convolution conv_transpose1d "
      "conv_transpose2d conv_transpose3d scaled_dot_product_attention _scaled_dot_product_flash_attention "
      "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_efficient_attention "
      "_scaled_dot_product_cudnn_attention");
  return names;
}

// These, and views, take a half result as it is. They stay near their operands' range, and those that
// sum do so in float32. Every other operator runs in float32.
const NameSet& followers() {
  static const NameSet names = set_of(
      "add sub mul neg cat stack clone batch_norm _native_batch_norm_legit_no_training relu relu6 leaky_relu "
      "hardtanh hardswish hardsigmoid gelu silu mish elu sigmoid tanh max_pool1d max_pool2d max_pool3d "
      "max_pool2d_with_indices avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d "
      "adaptive_avg_pool3d _adaptive_avg_pool2d upsample_nearest2d upsample_bilinear2d pixel_shuffle roll");
  return names;
}

// "add" of "aten.add_.Tensor".
std::string_view operator_of(const Call& call) {
  std::string_view name = call.node().target;
  name.remove_prefix(name.find('.') + 1);
  name = name.substr(0, name.find('.'));
  return name.ends_with('_') ? name.substr(0, name.size() - 1) : name;
}

// The value that `x` is the widened form of, or else `x`.
Value seen_through(Value x, DType narrow) {
  const auto* layer = x.as<op::Map>();
  const bool is_widened = layer != nullptr && layer->fn == Fn::cast && x.dtype() == DType::f32;
  return is_widened && x->inputs[0].dtype() == narrow ? x->inputs[0] : x;
}

// A mask of float32's lowest value must stay finite, or a row that is masked whole would change.
Value narrow_mask(Value mask, DType narrow) {
  return cast(select(eq(mask, -HUGE_VAL), mask, maximum(mask, -facts_of(narrow).largest)), narrow);
}

// It gains nothing from a half type, and rotary angles, which are made this way, would lose their positions.
bool is_outer_product(const Call& call) {
  static const NameSet names = set_of("matmul mm bmm");
  return names.contains(operator_of(call)) && call.self().size(-1) == 1;
}

bool gives(const Call& call, DType dtype) {
  const aten::Meta* meta = call.recorded_result();
  return meta != nullptr && meta->kind == aten::Meta::Kind::tensor && meta->dtype == dtype;
}

}  // namespace

// The recorded result shows which type the arguments were cast to, whatever the device's list of operators.
Datum convert_autocast(const Row& row, const Call& call) {
  if (!gives(call, DType::f32) && !gives(call, DType::f16) && !gives(call, DType::bf16))
    return row.convert(call);
  const DType dtype = call.result_dtype();
  const bool in_place = find_converter(call.node().target).in_place;
  if (!products().contains(operator_of(call)) || in_place) {
    try {
      Datum result = row.convert(call);
      const Value first = result.items.empty() ? result.value : result.items[0].value;
      if (in_place || !first || first.dtype() == dtype) return result;
    } catch (const Error&) {
      // Mixed types are what the second try mends.
    }
  }
  const auto change = [dtype](Value x) {
    return is_half(x.dtype()) || x.dtype() == DType::f32 ? cast(x, dtype) : x;
  };
  return row.convert(call.with_tensors(change));
}

Datum convert_narrowed(const Row& row, const Call& call, DType narrow) {
  const bool is_product = products().contains(operator_of(call));
  const bool follows =
      followers().contains(operator_of(call)) || (row.is_view != nullptr && row.is_view(call));
  if (!gives(call, DType::f32) || !(is_product || follows) || is_outer_product(call))
    return row.convert(call);

  const Value mask = call.has("attn_mask") ? call.tensor("attn_mask") : call.optional_tensor("attn_bias");
  std::set<DType> seen;
  const Call changed = call.with_tensors([&](Value x) {
    x = seen_through(x, narrow);
    if (is_product && x.dtype() == DType::f32) x = x == mask ? narrow_mask(x, narrow) : cast(x, narrow);
    seen.insert(x.dtype());
    return x;
  });
  const bool all_narrow = seen.contains(narrow) && !seen.contains(DType::f32);
  Datum result = row.convert(all_narrow ? changed.with_result(narrow) : changed);
  const auto restore = [narrow](Datum& datum) {
    if (datum.value && datum.value.dtype() == narrow) datum.value = widen(datum.value);
  };
  restore(result);
  for (Datum& item : result.items) restore(item);
  return result;
}

}  // namespace kilnrt
