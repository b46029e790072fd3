// Attention steps, whose sizes are constants.
#pragma once

#include <cmath>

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

// What the two forms share: their operands, and the rules of the softmax.
class AttentionOperation : public Operation {
 protected:
  AttentionOperation(const kernel::Attention& step, std::optional<Fill> fill)
      : attributes_(step.attributes),
        q_(step.q),
        k_(step.k),
        v_(step.v),
        out_(step.out),
        mask_(step.mask),
        fill_(fill) {}

  const float* mask_at(const Context& context, int64_t batch, int64_t head, int64_t row) const {
    return mask_ ? reinterpret_cast<float*>(mask_->at(context, batch, head, row)) : nullptr;
  }
  Exponentials exponentiate(float* scores, int64_t count, const float* mask) const {
    return simd_.exponentiate(scores, count, static_cast<float>(attributes_.scale), mask,
                              fill_ ? &*fill_ : nullptr);
  }
  // What makes weights with this sum add up to 1.
  float factor_for(float sum) const {
    return sum != 0 ? 1 / sum : attributes_.spelled_out && k_.sizes[2] > 0 ? NAN : 0;
  }

  const Primitives& simd_ = primitives();
  op::Attention attributes_;
  Heads q_, k_, v_, out_;
  std::optional<Heads> mask_;

 private:
  std::optional<Fill> fill_;
};

}  // namespace kilnrt::cpu
