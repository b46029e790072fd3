#pragma once  // internal

#include "kilnrt/kernel/kernel.h"

namespace kilnrt::kernel {

// One kernel that does the work of `first` and then of `second`, if they share a buffer through
// which their points pair off one to one, and `second` reads only what its own point of `first`
// stores. With `keep_axes` the result has the axes of `first`, and stays fit to be an epilogue.
// If the target `is_memory_bound`, `second` may also read the rest of a short row, or shuffle a product.
std::optional<Kernel> merge(const Kernel& first, const Kernel& second, bool keep_axes, bool is_memory_bound);

// As merge, where `first` has rows and writes one part of `whole`, and `second` has a point for each element
// of that. The result does only the points of `second` that lie in this part.
std::optional<Kernel> merge_into_part(const Kernel& first, const Kernel& second, BufferId whole);

// As merge, where neither has rows and `second` is a scatter, whose axes the result keeps.
std::optional<Kernel> merge_into_scatter(const Kernel& first, const Kernel& second);

// The kernel with its axes split wherever its load of `buffer` divides them, which turns a pixel shuffle or
// a merging of windows into a plain transposition. Nothing unless that moves runs of eight elements.
std::optional<Kernel> without_divisions(Kernel kernel, BufferId buffer);

// The axes that `index` numbers densely from 0, outermost first, if that is all it does.
std::optional<Shape> dense_axes(const Expr& index, const Kernel& kernel);

}  // namespace kilnrt::kernel
