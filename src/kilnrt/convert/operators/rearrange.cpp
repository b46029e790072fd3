// Operators that copy elements to new places: rolls, triangles, diagonals, shuffles and patches.
#include <algorithm>

#include "kilnrt/convert/composite.h"

namespace kilnrt {
namespace {

Value roll_axis(Value x, int axis, const Expr& shift) {
  const Expr tail = mod(shift, x.size(axis)), head = x.size(axis) - tail;
  if (tail == 0) return x;
  // Whole rows move by index arithmetic, which fuses as a view does.
  if (axis < x.rank() - 1 && head.is_constant() && tail.is_constant())
    return take(x, axis, map(Fn::rem, iota(x.network(), x.size(axis)) + head.value(), x.size(axis).value()));
  return concat({slice(x, axis, head, tail), slice(x, axis, 0, head)}, axis);
}

Datum roll(const Call& c) {
  Value x = c.self();
  const Shape shifts = c.sizes("shifts");
  const Axes axes = c.axes("dims", x.rank());
  if (axes.empty() || x.rank() == 0) return reshape(roll_axis(flatten(x), 0, shifts.at(0)), x.shape());
  for (size_t i = 0; i < axes.size(); ++i) x = roll_axis(x, axes[i], shifts.at(i));
  return x;
}

Converter half_roll(int direction) {
  return [direction](const Call& c) {
    Value x = c.self();
    for (const int axis : c.has("dim") ? c.axes("dim", x.rank()) : all_axes(x.rank())) {
      x = roll_axis(x, axis, floordiv(x.size(axis), 2) * direction);
    }
    return x;
  };
}

Datum quarter_turns(const Call& c) {
  Value x = c.self();
  const Axes axes = c.has("dims") ? c.axes("dims", x.rank()) : Axes{0, 1};
  for (int64_t turns = c.integer("k", 1) & 3; turns > 0; --turns) {
    const Expr size = x.size(axes[1]);
    x = transpose(slice(x, axes[1], max(size - 1, 0), size, -1), axes[0], axes[1]);
  }
  return x;
}

// --- Triangles and diagonals

// A tall matrix that wraps starts its diagonal again after each gap of one row.
Datum fill_diagonal(const Call& c) {
  const Value x = c.self();
  Values at = all_positions(c.network(), x.shape());
  if (c.flag("wrap") && x.rank() == 2) at[0] = map(Fn::rem, at[0], size_like(at[0], x.size(1) + 1));
  Value on_diagonal = eq(at.at(0), at.at(1));
  for (int axis = 2; axis < x.rank(); ++axis) on_diagonal = on_diagonal & eq(at[0], at[axis]);
  return select(on_diagonal, c.operand("fill_value", x.dtype()), x);
}

// For each element of a matrix, the number of its diagonal.
Value diagonal_numbers(Network& network, const Shape& matrix) {
  return positions(network, matrix, 1) - positions(network, matrix, 0);
}

Converter triangle(bool upper) {
  return [upper](const Call& c) {
    const Value numbers = diagonal_numbers(c.network(), sub_shape(c.self().shape(), -2));
    const Value limit = size_like(numbers, c.size("diagonal", 0));
    return select(upper ? ge(numbers, limit) : le(numbers, limit), c.self(), 0);
  };
}

// Makes the last axis a diagonal of a square matrix.
Value embed_diagonal(Value x, int64_t offset) {
  const Expr side = x.size(-1) + std::abs(offset);
  const Shape none(x.rank(), 0);
  const Value row = pad(x, with_size(none, -1, std::max<int64_t>(offset, 0)),
                        with_size(none, -1, std::max<int64_t>(-offset, 0)), 0);
  return select(eq(diagonal_numbers(x.network(), {side, side}), offset), unsqueeze(row, x.rank() - 1), 0);
}

Datum diag_embed(const Call& c) {
  const Value x = embed_diagonal(c.self(), c.integer("offset", 0));
  const int rows = c.axis("dim1", x.rank(), -2), columns = c.axis("dim2", x.rank(), -1);
  Axes order;
  for (int axis = 0, next = 0; axis < x.rank(); ++axis) {
    order.push_back(axis == rows ? x.rank() - 2 : axis == columns ? x.rank() - 1 : next++);
  }
  return permute(x, order);
}

Value matrix_diagonal(Value x, int64_t offset) {
  const int64_t row = std::max<int64_t>(-offset, 0), column = std::max<int64_t>(offset, 0);
  const Value position = iota(x.network(), max(min(x.size(0) - row, x.size(1) - column), 0));
  return gather(x, {position + row, position + column});
}

Datum diag(const Call& c) {
  return (c.self().rank() == 1 ? embed_diagonal : matrix_diagonal)(c.self(), c.integer("diagonal", 0));
}

Datum block_diagonal(const Call& c) {
  Values blocks = c.tensors("tensors");
  Expr width = 0, left = 0;
  for (Value& block : blocks) {
    block = reshape(cast(block, c.result_dtype()), Shape(2 - block.rank(), 1) + block.shape());
    width = width + block.size(1);
  }
  for (Value& block : blocks) {
    const Expr right = left + block.size(1);
    block = pad(block, {0, left}, {0, width - right}, 0);
    left = right;
  }
  return concat(blocks, 0);
}

// --- Shuffles

// Splits the last three axes into `parts`, reorders those, and joins them as `joined`.
Value regroup(Value x, const Shape& parts, const Axes& order, const Shape& joined) {
  const Shape outer = sub_shape(x.shape(), 0, -3);
  Axes axes = all_axes(x.rank() - 3);
  for (const int part : order) axes.push_back(x.rank() - 3 + part);
  return reshape(permute(reshape(x, outer + parts), axes), outer + joined);
}

Datum pixel_shuffle(const Call& c) {
  const Value x = c.self();
  const Expr r = c.size("upscale_factor"), channels = floordiv(x.size(-3), r * r);
  const Expr &height = x.size(-2), &width = x.size(-1);
  return regroup(x, {channels, r, r, height, width}, {0, 3, 1, 4, 2}, {channels, height * r, width * r});
}

Datum pixel_unshuffle(const Call& c) {
  const Value x = c.self();
  const Expr r = c.size("downscale_factor"), height = floordiv(x.size(-2), r),
             width = floordiv(x.size(-1), r);
  return regroup(x, {x.size(-3), height, r, width, r}, {0, 2, 4, 1, 3}, {x.size(-3) * r * r, height, width});
}

Datum channel_shuffle(const Call& c) {
  const Value x = c.self();
  const Expr groups = c.size("groups");
  const Shape split = Shape{x.size(0), groups, floordiv(x.size(1), groups)} + sub_shape(x.shape(), 2);
  return reshape(transpose(reshape(x, split), 1, 2), x.shape());
}

// --- Patches

struct Patches {
  Shape margins;   // of the image's two axes
  Values indices;  // into the padded image, with the axes [kernel row, kernel column, row, column]
  Shape shape;     // of those axes
};

Patches patches_of(const Call& c, const Shape& image) {
  const auto pair = [&](Call::Name name) { return per_axis(c, name, 2, {}); };
  const Shape kernel = pair("kernel_size"), dilation = pair("dilation"), stride = pair("stride");
  Patches patches{pair("padding"), {}, kernel};
  for (int i = 0; i < 2; ++i) {
    const Expr room = image[i] + 2 * patches.margins[i] - dilation[i] * (kernel[i] - 1) - 1;
    patches.shape.push_back(floordiv(room, stride[i]) + 1);
  }
  const Values at = all_positions(c.network(), patches.shape);
  for (int i = 0; i < 2; ++i)
    patches.indices.push_back(at[i] * dilation[i].value() + at[2 + i] * stride[i].value());
  return patches;
}

// [N, C, H, W] as [H, W, N * C], whose leading axes Gather and Scatter index.
Value planes_last(Value x, int leading) {
  const Shape inner = sub_shape(x.shape(), leading);
  return move_axis(reshape(x, Shape{count_of(sub_shape(x.shape(), 0, leading))} + inner), 0, -1);
}

Datum image_to_columns(const Call& c) {
  const Value x = c.self();
  const auto [margins, indices, shape] = patches_of(c, sub_shape(x.shape(), -2));
  const Value image = pad(planes_last(x, x.rank() - 2), margins + Shape{0}, margins + Shape{0}, 0);
  const Shape columns = {x.size(-3) * shape[0] * shape[1], shape[2] * shape[3]};
  return reshape(move_axis(gather(image, indices), -1, 0), sub_shape(x.shape(), 0, -3) + columns);
}

Datum columns_to_image(const Call& c) {
  const Value x = widen(c.self());
  const Shape size = c.sizes("output_size");
  const auto [margins, indices, shape] = patches_of(c, size);
  const Shape outer = sub_shape(x.shape(), 0, -2) + Shape{floordiv(x.size(-2), shape[0] * shape[1])};
  const Value zeros =
      full(c.network(), 0, x.dtype(), {size[0] + 2 * margins[0], size[1] + 2 * margins[1], count_of(outer)});
  const Value columns = planes_last(reshape(x, outer + shape), x.rank() - 1);
  Value image = scatter(zeros, indices, columns, combiner(Fn::add, x.dtype()));
  for (int i = 0; i < 2; ++i) image = slice(image, i, margins[i], size[i]);
  return cast(reshape(move_axis(image, -1, 0), outer + size), c.self().dtype());
}

// --- Repeats and grids

// The position that each element of the result repeats. Its length is read back unless the call states it.
Value repeated_positions(const Call& c, Value repeats) {
  repeats = cast(repeats, DType::i64);
  check(ge(repeats, 0), "repeats cannot be negative");
  const Value length = total(Fn::add, repeats);
  const Expr size = c.has("output_size") ? c.size("output_size") : size_from(length, {.min = 0});
  if (c.has("output_size"))
    check(eq(length, size_like(length, size)), "the repeats must add up to output_size");
  return segment_numbers(scan(Fn::add, repeats, 0) - repeats, size);
}

Datum repeat_interleave(const Call& c) {
  const Value x = c.has("dim") ? c.self() : flatten(c.self());
  const int axis = c.axis("dim", x.rank(), 0);
  if (c["repeats"].kind == Datum::Kind::tensor) {
    return take(x, axis, repeated_positions(c, broadcast(flatten(c.tensor("repeats")), {x.size(axis)})));
  }
  c.ignore({"output_size"});
  const Value spread = unsqueeze(x, axis + 1);
  return reshape(broadcast(spread, with_size(spread.shape(), axis + 1, c.size("repeats"))),
                 with_size(x.shape(), axis, x.size(axis) * c.size("repeats")));
}

Values grid_of(Values vectors, bool swap_first_two) {
  const int rank = static_cast<int>(vectors.size());
  Shape shape;
  for (int i = 0; i < rank; ++i) {
    vectors[i] = along_axis(vectors[i], swap_first_two && rank > 1 && i < 2 ? 1 - i : i, rank);
    shape = broadcast_shapes(shape, vectors[i].shape());
  }
  for (Value& vector : vectors) vector = broadcast(vector, shape);
  return vectors;
}

Datum cartesian_product(const Call& c) {
  Values columns = grid_of(c.tensors("tensors"), false);
  if (columns.size() == 1) return columns[0];
  for (Value& column : columns) column = unsqueeze(flatten(column), 1);
  return concat(columns, 1);
}

Datum one_hot(const Call& c) {
  const Value x = c.self();
  Expr classes = c.size("num_classes", -1);
  if (classes == -1) classes = size_from(total(Fn::max, x) + 1, {.min = 1});
  check(ge(x, 0) & lt(x, size_like(x, classes)), "a class is negative, or not below num_classes");
  return cast(eq(unsqueeze(x, x.rank()), iota(c.network(), classes)), DType::i64);
}

}  // namespace

Rows rearrange_converters() {
  return {
      {"roll", roll},
      {"fft_fftshift", half_roll(1)},
      {"fft_ifftshift", half_roll(-1)},
      {"rot90", quarter_turns},
      {"triu", triangle(true)},
      {"tril", triangle(false)},
      {"diag", diag},
      {"fill_diagonal", fill_diagonal},
      {"diag_embed", diag_embed},
      {"diagflat", [](const Call& c) { return embed_diagonal(flatten(c.self()), c.integer("offset", 0)); }},
      {"trace",
       [](const Call& c) { return total(Fn::add, cast(matrix_diagonal(c.self(), 0), c.result_dtype())); }},
      {"block_diag", block_diagonal},
      {"pixel_shuffle", pixel_shuffle},
      {"pixel_unshuffle", pixel_unshuffle},
      {"channel_shuffle native_channel_shuffle", channel_shuffle},
      {"im2col", image_to_columns},
      {"col2im", columns_to_image},
      {"repeat_interleave", repeat_interleave},
      {"repeat_interleave.Tensor",
       [](const Call& c) { return cast(repeated_positions(c, c.self()), c.self().dtype()); }},
      {"meshgrid",
       [](const Call& c) { return grid_of(c.tensors("tensors"), c.text("indexing", "ij") == "xy"); }, always},
      {"cartesian_prod", cartesian_product},
      {"one_hot", one_hot},
  };
}

}  // namespace kilnrt
