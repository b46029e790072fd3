// The masks and the running softmax of the tensor-core attention kernels.
#pragma once

#include "kilnrt/cuda/codegen/source.h"

namespace kilnrt::cuda {

// Adds softmax.cuh, for warps that take `keys` keys at a time, and the code of a mask that is added.
void define_softmax(Source& source, const kernel::Attention& attention, int keys);

// The most that the mask of that many keys takes.
int mask_registers(const kernel::Attention& attention, int keys);

// What a thread loads of a mask that is added to that many keys: in all, and anew for each block of keys.
struct MaskLoads {
  int registers = 0, repeated = 0;
};

MaskLoads mask_loads(const kernel::Attention& attention, int keys);

}  // namespace kilnrt::cuda
