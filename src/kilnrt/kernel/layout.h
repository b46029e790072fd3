// The order of a value's axes in memory.
#pragma once  // internal

#include "kilnrt/kernel/step.h"

namespace kilnrt::kernel {

// A dense view whose outermost axis is order[0].
View dense_view(BufferId buffer, const Type& type, const Axes& order);
// The view whose element `index` lies at `position`, if its elements are evenly spaced.
std::optional<View> strided_view(BufferId buffer, DType dtype, const Expr& position, const Shape& index,
                                 const Shape& sizes);
bool is_dense_in(const View& view, const Axes& order);
// Whether a library can take the last two axes as a row-major or a column-major matrix.
bool is_matrix(const View& view);

// Roughly how far `position` moves when `axis` goes up by one: enough to order axes by.
int64_t rough_stride(const Expr& position, const Expr& axis);
// Whether the data lies along the kernel's row, rather than across rows as in a sum of columns.
bool lies_along_row(const Kernel& kernel);
// The axes of `index`, ordered as the largest load among `nodes` has them in memory.
Axes order_of_loads(const std::vector<Node>& nodes, const Shape& index, const std::vector<Buffer>& buffers);
// The variables of `index`, in `order`.
Shape axes_in(const Shape& index, const Axes& order);
Axes order_of(const View& view);

}  // namespace kilnrt::kernel
