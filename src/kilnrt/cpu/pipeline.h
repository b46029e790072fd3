// Collects the operations that one step becomes, and the copies that put its operands in shape.
#pragma once

#include "kilnrt/cpu/copy_maker.h"
#include "kilnrt/cpu/operation.h"

namespace kilnrt::cpu {

using Sizes = std::vector<int64_t>;

// The values of a shape that is constant.
inline Sizes values_of(const Shape& shape) { return evaluate(shape, {}); }
// The offset of every element of a strided array, in row-major order.
Sizes offsets_of(const Sizes& sizes, const Sizes& strides);

inline bool is_static(const kernel::View& view) {
  return view.offset.is_constant() && kilnrt::is_static(view.sizes) && kilnrt::is_static(view.strides);
}

// Axis i of the result is axis order[i] of `view`.
kernel::View permuted(kernel::View view, const Axes& order);
// [N, C, S...] as [N, S..., C].
kernel::View channels_last(const kernel::View& view);
// to[i] = from[i - before], cast; 0 where that does not exist. No `before` means no padding.
kernel::Kernel copy_kernel(const kernel::View& from, const kernel::View& to, const Shape& before = {});

class Pipeline {
 public:
  // Without `maker`, no buffer counts as constant.
  Pipeline(Operations& operations, int threads, CopyMaker* maker = nullptr)
      : threads(threads), operations_(operations), maker_(maker) {}

  // One for the same step, whose operations go elsewhere.
  Pipeline aside(Operations& operations) const {
    Pipeline other(operations, threads, maker_);
    other.reserved_ = reserved_;
    return other;
  }

  void add(std::unique_ptr<Operation> operation);
  void add(const kernel::Kernel& kernel);

  // Row-major working memory that lasts to the end of the step. A vector may be read past its end.
  kernel::View temporary(DType dtype, const Shape& sizes);
  // A row-major copy in working memory.
  kernel::View copy(const kernel::View& view, DType dtype);
  // The view itself if it is float32, or else a copy that is. Broadcast axes stay so.
  kernel::View widened(const kernel::View& view);
  // A buffer that holds what `make` gives for this one, or kernel::none unless this one is constant.
  kernel::BufferId rearranged(kernel::BufferId buffer, CopyMaker::Make make);

  const int threads;

 private:
  Operations& operations_;
  CopyMaker* maker_;
  int64_t reserved_ = 0;
};

// `view` with size 1 on its broadcast axes, and the reverse.
kernel::View without_repeats(kernel::View view);
kernel::View repeated(kernel::View view, const Shape& sizes);

}  // namespace kilnrt::cpu
