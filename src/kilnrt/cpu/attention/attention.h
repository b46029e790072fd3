// Attention steps, whose sizes are constants.
#pragma once

#include "kilnrt/cpu/pipeline.h"
#include "kilnrt/cpu/simd/primitives.h"

namespace kilnrt::cpu {

void add_attention(Pipeline& pipeline, const kernel::Attention& step);

// Its two forms. Any mask is float32 by now, and is added.
void add_blocks_of_queries(Pipeline& pipeline, const kernel::Attention& step, std::optional<Fill> fill);
void add_one_query(Pipeline& pipeline, const kernel::Attention& step, std::optional<Fill> fill);

// A [batch, heads, rows, columns] view.
struct Heads {
  explicit Heads(kernel::View source)
      : view(std::move(source)), sizes(values_of(view.sizes)), strides(values_of(view.strides)) {}

  char* at(const Context& context, int64_t batch, int64_t head, int64_t row) const {
    return context.address_of(view) + (batch * strides[0] + head * strides[1]) * size_of(view.dtype) +
           row * pitch();
  }
  int64_t pitch() const { return strides[2] * size_of(view.dtype); }

  kernel::View view;
  Sizes sizes, strides;
};

}  // namespace kilnrt::cpu
