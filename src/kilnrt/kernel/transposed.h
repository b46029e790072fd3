#pragma once  // internal

#include "kilnrt/network/network.h"

namespace kilnrt::kernel {

// A transposed convolution as a plain one with a set of channels for each position within a stride, and a
// pixel shuffle. Nothing if its windows are no whole number of strides: zero taps would turn infinity to NaN.
Value transposed_as_plain(const op::Convolution& attributes, const Values& inputs, const Shape& result,
                          const std::function<bool(Value)>& can_run);

}  // namespace kilnrt::kernel
