// Norms over long rows, such as group and instance norm on images.
#pragma once  // internal

#include "kilnrt/network/network.h"

namespace kilnrt::kernel {

// The norm as three kernels: one pass over x finds the mean and the squared deviations of many short
// pieces, a small kernel pools them, and one more pass applies them. No value if x does not call for that.
Value normalize_in_pieces(const op::Normalization& a, Value x);

}  // namespace kilnrt::kernel
