// Operators whose results may share the memory of their first argument.
#include <algorithm>

#include "kilnrt/convert/common.h"
#include "kilnrt/convert/scope.h"

namespace kilnrt {
namespace {

// --- Shapes

// The reshape layer guards the count of elements, so the size recorded for a -1 needs no other check.
Value reshape_to(const Call& c, Shape shape) {
  const auto unknown = std::ranges::find(shape, Expr(-1));
  if (unknown != shape.end()) {
    const aten::Meta* meta = c.recorded_result();
    const auto recorded =
        meta != nullptr ? c.scope().known(meta->sizes.at(unknown - shape.begin())) : std::nullopt;
    *unknown = recorded.value_or(floordiv(count_of(c.self().shape()), -count_of(shape)));
  }
  return reshape(c.self(), shape);
}

Datum reshape_op(const Call& c) {
  c.ignore({"stride"});
  return reshape_to(c, c.sizes(c.has("shape") ? "shape" : "size"));
}

bool reshape_is_view(const Call& c) {
  const aten::Meta *from = c.recorded(0), *to = c.recorded_result();
  return from == nullptr || to == nullptr || reshapes_in_place(*from, *to);
}

// Unlike reshape, ravel makes its argument contiguous first.
bool ravel_is_view(const Call& c) { return c.recorded(0) == nullptr || is_row_major(*c.recorded(0)); }

Datum flatten_axes(const Call& c) {
  const Value x = c.self();
  const int first = c.axis("start_dim", x.rank(), 0), end = c.axis("end_dim", x.rank(), -1) + 1;
  const Shape merged = {count_of(sub_shape(x.shape(), first, end))};
  return reshape(x, sub_shape(x.shape(), 0, first) + merged + sub_shape(x.shape(), end));
}

Datum unflatten_axis(const Call& c) {
  const Shape& shape = c.self().shape();
  const int axis = c.axis("dim", c.self().rank());
  return reshape_to(c, sub_shape(shape, 0, axis) + c.sizes("sizes") + sub_shape(shape, axis + 1));
}

Datum squeeze_axes(const Call& c) {
  Value x = c.self();
  const Axes axes = c.has("dim") ? c.axes("dim", x.rank()) : all_axes(x.rank());
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    if (std::ranges::count(axes, axis) == 0) continue;
    if (x.size(axis) == 1) {
      x = squeeze(x, axis);
    } else {
      c.network().guard(1 - equal(x.size(axis), 1),
                        "the model was exported for sizes that squeeze leaves alone");
    }
  }
  return x;
}

// Of one tensor, or of each in a list.
Converter at_least(int rank) {
  return [rank](const Call& c) {
    Values all = c.has("tensors") ? c.tensors("tensors") : Values{c.self()};
    for (Value& x : all) {
      while (x.rank() < rank) x = unsqueeze(x, x.rank() < 2 ? 0 : x.rank());
    }
    return all;
  };
}

Datum broadcast_tensors(const Call& c) {
  Values all = c.tensors("tensors");
  Shape shape;
  for (const Value x : all) shape = broadcast_shapes(shape, x.shape());
  for (Value& x : all) x = broadcast(x, shape);
  return all;
}

Datum expand(const Call& c) {
  const Value x = c.self();
  c.ignore({"implicit"});
  Shape shape = c.sizes("size");
  const auto rank = static_cast<int>(shape.size());
  for (int axis = 0; axis < rank; ++axis) {
    if (shape[axis] == -1) shape[axis] = x.size(axis - rank);
  }
  return broadcast(x, shape);
}

Datum broadcast_in_dim(const Call& c) {
  const Value x = c.self();
  const Shape shape = c.sizes("shape");
  const Axes axes = c.axes("broadcast_dimensions", static_cast<int>(shape.size()));
  Shape placed(shape.size(), 1);
  for (int axis = 0; axis < x.rank(); ++axis) placed.at(axes.at(axis)) = x.size(axis);
  return broadcast(reshape(x, placed), shape);
}

// --- Orders

Converter swap_axes(const char* first, const char* second) {
  return [=](const Call& c) {
    const Value x = c.self();
    const int a = c.axis(first, x.rank()), b = c.axis(second, x.rank());
    return a == b ? x : transpose(x, a, b);
  };
}

Datum reverse_axes(const Call& c) {
  Axes order = all_axes(c.self().rank());
  std::ranges::reverse(order);
  return permute(c.self(), order);
}

Datum move_axes(const Call& c) {
  const Value x = c.self();
  const Axes from = c.axes("source", x.rank()), to = c.axes("destination", x.rank());
  if (x.rank() == 0) return x;
  Axes order(x.rank(), -1);
  for (size_t i = 0; i < from.size(); ++i) order[to.at(i)] = from[i];
  for (const int axis : all_axes(x.rank())) {
    if (std::ranges::count(from, axis) != 0) continue;
    order.at(std::ranges::find(order, -1) - order.begin()) = axis;
  }
  return permute(x, order);
}

// --- Parts

Expr from_front(const Expr& index, const Expr& size) { return index + less(index, 0) * size; }

// Python's reading of one end of a slice.
Expr clamped(const Expr& index, const Expr& size) {
  constexpr int64_t huge = int64_t{1} << 62;
  if (index.is_constant() && index.value() >= huge) return size;
  if (index.is_constant() && index.value() <= -huge) return 0;
  return choose(less(index, 0), max(index + size, 0), min(index, size));
}

Value between(Value x, int axis, const Expr& begin, const Expr& end) {
  const Expr start = clamped(begin, x.size(axis));
  return slice(x, axis, start, max(clamped(end, x.size(axis)) - start, 0));
}

Value sliced(const Call& c, Value x, bool is_result) {
  const int axis = c.axis("dim", x.rank(), 0);
  const Expr size = x.size(axis), step = c.size("step", 1), start = clamped(c.size("start", 0), size);
  Shape tail = sub_shape(x.shape(), axis);
  tail[0] = ceildiv(max(clamped(c.size("end", size), size) - start, 0), step);
  return slice(x, axis, start, is_result ? c.settled(tail)[0] : tail[0], step);
}

Value slice_of(const Call& c, Value x) { return sliced(c, x, false); }

Value narrowed(const Call& c, Value x, int axis, const Expr& index, const Expr& count) {
  const Expr start = from_front(index, x.size(axis));
  c.network().guard(min(less(-1, start), less(start + count, x.size(axis) + 1)),
                    str("index ", index, " is out of range for axis ", axis, ", of size ", x.size(axis)));
  return slice(x, axis, start, count);
}

Value select_of(const Call& c, Value x) {
  const int axis = c.axis("dim", x.rank());
  return squeeze(narrowed(c, x, axis, c.size("index"), 1), axis);
}

Datum narrow(const Call& c) {
  const Value x = c.self();
  const int axis = c.axis("dim", x.rank());
  if (c["start"].kind != Datum::Kind::tensor) return narrowed(c, x, axis, c.size("start"), c.size("length"));
  // A gather spares the host a wait for the start.
  refuse_unless(&x.network() == &c.tensor("start").network(),
                "a write through a view that starts at a tensor");
  return take(x, axis, iota(x.network(), c.size("length")) + wrap_indices(c.tensor("start"), x.size(axis)));
}

Value diagonal_of(const Call& c, Value x) {
  const int first = c.node().target.starts_with("aten.linalg_") ? -2 : 0;
  const int a = c.axis("dim1", x.rank(), first), b = c.axis("dim2", x.rank(), first + 1);
  const Expr offset = c.size("offset", 0), row = max(-offset, 0), column = max(offset, 0);
  Axes order = {a, b};
  for (const int axis : all_axes(x.rank())) {
    if (axis != a && axis != b) order.push_back(axis);
  }
  Network& network = x.network();
  const Value steps = iota(network, max(min(x.size(a) - row, x.size(b) - column), 0));
  const Values indices = {steps + size_value(network, row), steps + size_value(network, column)};
  return move_axis(gather(permute(x, order), indices), 0, -1);
}

// The offsets of the elements of a strided tensor.
Value strided_offsets(Network& network, const Shape& shape, const Shape& strides, const Expr& first) {
  Value offsets = broadcast(size_value(network, first), shape);
  for (const int axis : all_axes(static_cast<int>(shape.size()))) {
    offsets = offsets + positions(network, shape, axis) * size_value(network, strides.at(axis));
  }
  return offsets;
}

Datum unfold(const Call& c) {
  const Value x = c.self();
  const int axis = c.axis("dimension", x.rank());
  const Expr size = c.size("size"), step = c.size("step");
  if (x.rank() == 0) return broadcast(x, {size});
  const Shape windows = {floordiv(x.size(axis) - size, step) + 1, size};
  return move_axis(take(x, axis, strided_offsets(c.network(), windows, {step, 1}, 0)), axis + 1, -1);
}

Expr recorded_offset(const Call& c, const aten::Meta* meta) {
  const std::optional<Expr> offset = meta != nullptr ? c.scope().known(meta->offset) : std::nullopt;
  if (!offset) refuse("the graph does not record where the tensor starts in memory");
  return *offset;
}

Datum as_strided(const Call& c) {
  const Expr offset = c.has("storage_offset") ? c.size("storage_offset") : recorded_offset(c, c.recorded(0));
  const Expr first = offset - recorded_offset(c, c.at(0).tensor->owner().layout().traced);
  const Shape shape = c.sizes("size"), strides = c.sizes("stride");
  refuse_unless(shape.size() == strides.size(), "the sizes and the strides differ in number");
  Shape last;
  for (const Expr& size : shape) last.push_back(size - 1);
  const bool outside =
      provably_less(first, 0) || provably_at_most(c.self().size(0), first + dot(last, strides));
  refuse_unless(!outside || count_of(shape) == 0, "it addresses memory outside the tensor");
  return take(c.self(), 0, strided_offsets(c.network(), shape, strides, first));
}

Datum as_strided_scatter(const Call& c) {
  const Value x = c.self();
  const Layout& layout = c.at(0).tensor->layout();
  c.scope().memory().rely_on(layout, c.node());
  const std::optional<Axes> order = memory_order(layout);
  if (!order || recorded_offset(c, c.recorded(0)) != 0)
    refuse("the tensor must be dense and fill its memory");
  const Shape shape = c.sizes("size"), strides = c.sizes("stride");
  const Expr first = c.size("storage_offset", 0);
  const auto view = [&](Value v) {
    return take(flatten(permute(v, *order)), 0, strided_offsets(v.network(), shape, strides, first));
  };
  return replace_view(x, view, c.tensor("src"));
}

using Part = Value (*)(const Call&, Value);

Converter part_of(Part part) {
  return [part](const Call& c) { return part(c, c.self()); };
}

Converter scatter_into(Part part) {
  return [part](const Call& c) {
    return replace_view(c.self(), [&](Value x) { return part(c, x); }, c.tensor("src"));
  };
}

// --- Lists of parts

// A list has the length that it had in tracing.
int64_t list_length(const Call& c, const Expr& length) {
  const auto recorded = static_cast<int64_t>(c.node().results.at(0).items.size());
  c.network().guard(equal(length, recorded),
                    str("the model was exported for a split into ", recorded, " parts"));
  return recorded;
}

Values split_at(Value x, int axis, const Shape& sizes) {
  Values parts;
  Expr start = 0;
  for (const Expr& size : sizes) {
    parts.push_back(slice(x, axis, start, size));
    start = start + size;
  }
  x.network().guard(equal(start, x.size(axis)), "the sizes of a split must add up to that of its axis");
  return parts;
}

Values split_evenly(const Call& c, int axis, const Expr& size, const Expr& length) {
  const int64_t count = list_length(c, length);
  Shape sizes(std::max<int64_t>(count - 1, 0), size);
  sizes.push_back(c.self().size(axis) - (count - 1) * size);
  return split_at(c.self(), axis, sizes);
}

Datum split(const Call& c) {
  const int axis = c.axis("dim", c.self().rank(), 0);
  const char* name = c.has("split_sizes") ? "split_sizes" : "split_size";
  if (c[name].kind == Datum::Kind::list) return split_at(c.self(), axis, c.sizes(name));
  return split_evenly(c, axis, c.size(name), max(ceildiv(c.self().size(axis), c.size(name)), 1));
}

Datum chunk(const Call& c) {
  const int axis = c.axis("dim", c.self().rank(), 0);
  const Expr total = c.self().size(axis), chunks = c.size("chunks"), size = ceildiv(total, chunks);
  return split_evenly(c, axis, size, total == 0 ? chunks : ceildiv(total, size));
}

Values tensor_split(const Call& c, int axis) {
  const Value x = c.self();
  const Expr total = x.size(axis);
  Values parts;
  if (c.has("sections")) {
    const int64_t count = list_length(c, c.size("sections"));
    Shape sizes;
    for (int64_t i = 0; i < count; ++i) sizes.push_back(floordiv(total + count - 1 - i, count));
    return split_at(x, axis, sizes);
  }
  Shape edges = Shape{0} + c.sizes("indices", Shape());
  if (const Value given = c.optional_tensor("tensor_indices_or_sections")) {
    refuse_unless(given.rank() == 1, "the number of parts depends on data");
    for (int64_t i = 0; i < given.size(0).value(); ++i) edges.push_back(size_from(pick(given, 0, i)));
  }
  edges.push_back(total);
  for (size_t i = 1; i < edges.size(); ++i) parts.push_back(between(x, axis, edges[i - 1], edges[i]));
  return parts;
}

Datum unbind(const Call& c) {
  const int axis = c.axis("dim", c.self().rank(), 0);
  const int64_t count = list_length(c, c.self().size(axis));
  Values parts;
  for (int64_t i = 0; i < count; ++i) parts.push_back(pick(c.self(), axis, i));
  return parts;
}

}  // namespace

Rows views_converters() {
  const auto reshape_as = [](const Call& c) { return reshape(c.self(), c.tensor("other").shape()); };
  return {
      {"view _unsafe_view _reshape_alias", reshape_op, always},
      {"reshape", reshape_op, reshape_is_view},
      {"_reshape_copy", reshape_op},
      {"view_as", reshape_as, always},
      {"reshape_as", reshape_as, reshape_is_view},
      {"flatten", flatten_axes, reshape_is_view},
      {"ravel", [](const Call& c) { return flatten(c.self()); }, ravel_is_view},
      {"unflatten", unflatten_axis, always},
      {"squeeze", squeeze_axes, always},
      {"unsqueeze", [](const Call& c) { return unsqueeze(c.self(), c.axis("dim", c.self().rank() + 1)); },
       always},
      {"atleast_1d", at_least(1), always},
      {"atleast_2d", at_least(2), always},
      {"atleast_3d", at_least(3), always},
      {"expand broadcast_to", expand, always},
      {"expand_as", [](const Call& c) { return broadcast(c.self(), c.tensor("other").shape()); }, always},
      {"broadcast_tensors", broadcast_tensors, always},
      {"prims::broadcast_in_dim", broadcast_in_dim, always},
      {"permute", [](const Call& c) { return permute(c.self(), c.axes("dims", c.self().rank())); }, always},
      {"transpose swapdims", swap_axes("dim0", "dim1"), always},
      {"swapaxes", swap_axes("axis0", "axis1"), always},
      {"t numpy_T matrix_H", reverse_axes, always},
      {"mT mH adjoint",
       [](const Call& c) { return c.self().rank() == 0 ? c.self() : transpose(c.self(), -2, -1); }, always},
      {"movedim moveaxis", move_axes, always},
      {"slice", [](const Call& c) { return sliced(c, c.self(), true); }, always},
      {"select", part_of(select_of), always},
      {"narrow", narrow, always},
      {"diagonal linalg_diagonal", part_of(diagonal_of), always},
      {"unfold", unfold, always},
      {"as_strided", as_strided, always, true},
      {"slice_scatter", scatter_into(slice_of)},
      {"select_scatter", scatter_into(select_of)},
      {"diagonal_scatter", scatter_into(diagonal_of)},
      {"as_strided_scatter", as_strided_scatter},
      {"split split_with_sizes unsafe_split unsafe_split_with_sizes", split, always},
      {"chunk unsafe_chunk", chunk, always},
      {"tensor_split", [](const Call& c) { return tensor_split(c, c.axis("dim", c.self().rank(), 0)); },
       always},
      {"vsplit", [](const Call& c) { return tensor_split(c, 0); }, always},
      {"hsplit", [](const Call& c) { return tensor_split(c, c.self().rank() == 1 ? 0 : 1); }, always},
      {"dsplit", [](const Call& c) { return tensor_split(c, 2); }, always},
      {"unbind", unbind, always},
  };
}

}  // namespace kilnrt
