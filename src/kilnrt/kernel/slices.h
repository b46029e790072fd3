// Cuts a kernel and those that feed it into slices that need nothing of each other, such as the planes of an
// image. What passes between them is then never stored whole.
#pragma once  // internal

#include "kilnrt/kernel/step.h"

namespace kilnrt::kernel {

// `reader`, with its first `count` axes made one, which is `slice`.
Kernel slice_axes(const Kernel& reader, size_t count, const Expr& slice);

// The kernel, whose first axis is the slice, with its loads of `buffer` counted from the start of the slice's
// own `plane` elements. Nothing unless they are sure to stay among those.
std::optional<Kernel> read_from_plane(const Kernel& reader, BufferId buffer, int64_t plane);

// The link that does what one of the writer's stores does to the slice's plane, counted from its start.
// Nothing unless the writer's outer axes pick the plane and the others the place in it.
std::optional<Link> write_to_plane(const Kernel& writer, size_t store, const Expr& slice, int64_t plane);

}  // namespace kilnrt::kernel
