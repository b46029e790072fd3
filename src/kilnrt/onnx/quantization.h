// Quantised layers as QuantizeLinear and DequantizeLinear, where TensorRT takes those: int8 or e4m3, with no
// zero point, and with fixed scales for a tensor or along one axis. Any others become ordinary arithmetic.
#pragma once  // internal

#include <functional>

#include "kilnrt/onnx/emitter.h"

namespace kilnrt::onnx {

// A rule, for a Quantize or a Dequantize.
Value restrict_quantization(const Layer& layer, const Values& inputs);

// Of one that the rule has kept.
Name emit_quantization(Value x, const std::function<Name(Value)>& name, Emitter& out);

}  // namespace kilnrt::onnx
