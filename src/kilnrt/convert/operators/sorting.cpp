// Sorting, order statistics, searching and counting.
#include <bit>

#include "kilnrt/convert/composite.h"

namespace kilnrt {
namespace {

// The first `count` values in order, and their positions. Equal values keep their order.
Values first_in_order(Value x, int axis, bool descending, const Expr& count) {
  if (x.rank() == 0) return {x, full(x.network(), 0, DType::i64)};
  const Value order = sort_positions(x, axis, descending, count);
  return {take_along(x, axis, order), order};
}

Values sorted(const Call& c, int default_axis) {
  c.ignore({"stable"});
  const Value x = c.self();
  const int axis = c.axis("dim", x.rank(), default_axis);
  return first_in_order(x, axis, c.flag("descending"), at_least_1d(x).size(axis));
}

Datum top_k(const Call& c) {
  c.ignore({"sorted"});
  const Value x = c.self();
  const int axis = c.axis("dim", x.rank(), -1);
  const Expr count = c.size("k");
  c.network().guard(less(count, at_least_1d(x).size(axis) + 1), "topk asks for more elements than there are");
  return first_in_order(x, axis, c.flag("largest", true), count);
}

// --- Order statistics

// Given the sorted values, says which of them is wanted, keeping the axis.
using Choice = Value (*)(const Call&, Value values, int axis);

Value kth(const Call& c, Value values, int axis) {
  return broadcast(size_value(c.network(), c.size("k") - 1), with_size(values.shape(), axis, 1));
}

// NaNs sort last, and the first of them is the median.
Value middle(const Call&, Value values, int axis) {
  const Value numbers = count_true(eq(values, values), {axis});
  return select(lt(numbers, size_like(numbers, values.size(axis))), numbers, (numbers - 1) / 2);
}

Value middle_number(const Call&, Value values, int axis) {
  return (count_true(eq(values, values), {axis}) - 1) / 2;
}

// The end of the first of the longest runs.
Value commonest(const Call& c, Value values, int axis) {
  const Value position = positions(c.network(), values.shape(), axis);
  const Value run_start = scan(Fn::max, select(ne(values, shifted(values, axis, 1, 0)), position, 0), axis);
  return position_of_extreme(Fn::max, position - run_start, axis);
}

Values order_statistic(const Call& c, Choice choice, Value x, int axis) {
  const Values all = first_in_order(x, axis, false, x.size(axis));
  const Value chosen = choice(c, all[0], axis);
  return {take_along(all[0], axis, chosen), take_along(all[1], axis, chosen)};
}

Converter along_dim(Choice choice) {
  return [choice](const Call& c) {
    const int axis = c.axis("dim", c.self().rank(), -1);
    const Reduction over({axis}, c.flag("keepdim") && c.self().rank() > 0);
    const Values found = order_statistic(c, choice, at_least_1d(c.self()), axis);
    return Values{over.finish(found[0]), over.finish(found[1])};
  };
}

Converter of_all(Choice choice) {
  return [choice](const Call& c) {
    const Value x = flatten(c.self());
    return x.size(0) == 0 ? scalar_like(x, NAN) : reshape(order_statistic(c, choice, x, 0)[0], {});
  };
}

// --- Searching

// A binary search along the last axis of `sequence`, unrolled for the longest that it can be.
Value search(const Call& c, Value sequence, Value values) {
  const bool right = c.flag("right") | (c.text("side", "left") == "right");
  const int last = sequence.rank() - 1;
  const Expr length = sequence.size(last);
  // A finished search may look one place past the end.
  sequence = pad(sequence, Shape(last + 1, 0), with_size(Shape(last + 1, 0), last, 1), 0);
  Value low = full(c.network(), 0, DType::i64, values.shape());
  Value high = low + size_like(low, length);
  const int steps = std::min<int>(std::bit_width(static_cast<uint64_t>(length.range().max)), 40);
  for (int step = 0; step < steps; ++step) {
    const Value centre = map(Fn::shr, low + high, 1);
    const Value probe = last == 0 ? take(sequence, 0, centre) : take_along(sequence, last, centre);
    const Value past = (right ? gt(probe, values) : ge(probe, values)) | eq(low, high);
    low = select(past, low, centre + 1);
    high = select(past, centre, high);
  }
  return cast(low, c.flag("out_int32") ? DType::i32 : DType::i64);
}

Converter searching(const char* sequence_name) {
  return [sequence_name](const Call& c) {
    const DType dtype = result_type(c, {sequence_name, "self"});
    Value sequence = c.operand(sequence_name, dtype);
    if (c.has("sorter")) sequence = take_along(sequence, sequence.rank() - 1, c.tensor("sorter"));
    return search(c, sequence, c.operand("self", dtype));
  };
}

Datum is_in(const Call& c) {
  c.ignore({"assume_unique"});
  const DType dtype = result_type(c, std::vector{c.at(0), c.at(1)});
  const Value x = value_of(c.network(), c.at(0), dtype), set = flatten(value_of(c.network(), c.at(1), dtype));
  const Value found = sum_over(eq(unsqueeze(x, x.rank()), set), x.rank());
  return c.flag("invert") ? ~found : found;
}

// --- Distinct elements

// The order that sorts rows as words, from stable sorts by each column, the last one first.
Value row_order(Value rows) {
  constexpr int64_t widest = 256;
  const int64_t width = rows.size(1).value();
  refuse_unless(width <= widest, "slices of more than ", widest, " elements are not supported");
  Value order = iota(rows.network(), rows.size(0));
  for (int64_t column = width - 1; column >= 0; --column) {
    order = take(order, 0, sort_positions(take(pick(rows, 1, column), 0, order), 0, false, rows.size(0)));
  }
  return order;
}

// The values, each element's number among them, and their counts.
Values distinct(const Call& c, bool consecutive) {
  c.ignore({"sorted"});
  Network& network = c.network();
  const int axis = c.axis("dim", c.self().rank(), 0);
  const Value slices = c.has("dim") ? move_axis(c.self(), axis, 0) : flatten(c.self());
  const Expr length = slices.size(0);
  const Shape slice_shape = sub_shape(slices.shape(), 1);
  Value rows = reshape(slices, {length, count_of(slice_shape)});
  const Value order = consecutive ? iota(network, length) : row_order(rows);
  rows = take(rows, 0, order);

  const Value first = sum_over(ne(rows, shifted(rows, 0, 1, 0)), 1) | eq(iota(network, length), 0);
  const Value group = scan(Fn::add, cast(first, DType::i64), 0) - 1;
  const Expr count = size_from(count_true(first, {0}), {0, length.range().max});
  const auto zeros = [&](const Expr& size) { return full(network, 0, DType::i64, {size}); };
  const Value values =
      scatter(full(network, 0, rows.dtype(), {count, rows.size(1)}), {group}, rows, {}, first);
  const Value inverse = scatter(zeros(length), {order}, group);
  const Value counts = scatter(zeros(count), {group}, scalar_like(group, 1), Fn::add);
  return {move_axis(reshape(values, Shape{count} + slice_shape), 0, axis),
          c.flag("return_inverse") ? (c.has("dim") ? inverse : reshape(inverse, c.self().shape())) : Value(),
          c.flag("return_counts") ? counts : Value()};
}

// A box stays unless a better one that stays overlaps it. Applying that rule to all boxes at once settles
// at least one more of them each time, and most within a few turns.
Datum non_maximum_suppression(const Call& c) {
  const Expr count = c.self().size(0);
  const Value order = sort_positions(c.tensor("scores"), 0, true, count),
              boxes = widen(take(c.self(), 0, order));
  const Value low = slice(boxes, 1, 0, 2), high = slice(boxes, 1, 2, 2);
  const auto area = [](Value sides) {
    return pick(sides, sides.rank() - 1, 0) * pick(sides, sides.rank() - 1, 1);
  };
  const Value shared = area(maximum(minimum(unsqueeze(high, 1), high) - maximum(unsqueeze(low, 1), low), 0));
  const Value overlap = shared / (unsqueeze(area(high - low), 1) + area(high - low) - shared);
  const Values at = all_positions(c.network(), {count, count});
  Value beats = lt(at[0], at[1]) & gt(cast(overlap, DType::f64), c.real("iou_threshold"));
  if (c.has("groups")) {
    const Value groups = take(c.tensor("groups"), 0, order);
    beats = beats & eq(unsqueeze(groups, 1), groups);
  }

  const auto step = [](const Values& in) {
    const Value stays = ~sum_over(unsqueeze(in[1], 1) & in[2], 0);
    return Values{total(Fn::max, stays ^ in[1]), stays};
  };
  const Value yes = full(c.network(), 1, DType::boolean);
  const Values last =
      repeat_while({yes, broadcast(yes, {count})}, {beats}, [](const Values& in) { return in[0]; }, step);
  return advanced_index(order, {last[1]});
}

// --- Counting

Datum bin_count(const Call& c) {
  const Value x = cast(c.self(), DType::i64);
  const Expr bins =
      size_from(maximum(total(Fn::max, x), size_like(x, c.size("minlength", 0) - 1)) + 1, {.min = 0});
  DType dtype = DType::i64;
  if (c.has("weights")) dtype = c.tensor("weights").dtype() == DType::f32 ? DType::f32 : DType::f64;
  return scatter(full(c.network(), 0, dtype, {bins}), {x}, c.operand("weights", dtype, 1), Fn::add);
}

Datum histogram_counts(const Call& c) {
  const Value x = flatten(widen(to_floating(c, c.self())));
  const int64_t bins = c.integer("bins", 100);
  Value low = c.operand("min", x.dtype(), 0), high = c.operand("max", x.dtype(), 0);
  if (c.real("min", 0) == c.real("max", 0)) {
    const Value margin = cast(eq(total(Fn::min, x), total(Fn::max, x)), x.dtype());
    low = total(Fn::min, x) - margin;
    high = total(Fn::max, x) + margin;
    check(eq(x, x) & ~is_infinite(x), "the range of a histogram must be finite");
  }
  const Value inside = ge(x, low) & le(x, high);
  const Value bin = clamp(cast((x - low) * bins / (high - low), DType::i64), 0, bins - 1);
  return cast(scatter(full(c.network(), 0, DType::i64, {bins}), {bin}, scalar_like(bin, 1), Fn::add, inside),
              c.result_dtype());
}

Datum nonzero_static(const Call& c) {
  const Value x = c.self(), mask = ne(flatten(x), 0);
  const Expr size = c.size("size");
  const Value slot = scan(Fn::add, cast(mask, DType::i64), 0) - 1;
  const Value filler = full(c.network(), c.integer("fill_value", -1), DType::i64, {size, x.rank()});
  if (x.rank() == 0) return filler;
  Values columns;
  for (const Value position : all_positions(c.network(), x.shape())) {
    columns.push_back(unsqueeze(flatten(broadcast(position, x.shape())), 1));
  }
  return scatter(filler, {slot}, concat(columns, 1), {}, mask & lt(slot, size_like(slot, size)));
}

}  // namespace

Rows sorting_converters() {
  return {
      {"sort", [](const Call& c) { return sorted(c, -1); }},
      {"argsort", [](const Call& c) { return sorted(c, -1)[1]; }},
      {"msort", [](const Call& c) { return sorted(c, 0)[0]; }},
      {"topk", top_k},
      {"kthvalue", along_dim(kth)},
      {"median", along_dim(middle)},
      {"median.default", of_all(middle)},
      {"nanmedian", along_dim(middle_number)},
      {"nanmedian.default", of_all(middle_number)},
      {"mode", along_dim(commonest)},
      {"searchsorted", searching("sorted_sequence")},
      {"bucketize", searching("boundaries")},
      {"isin", is_in},
      {"_unique2 unique_dim", [](const Call& c) { return distinct(c, false); }},
      {"unique_consecutive unique_dim_consecutive", [](const Call& c) { return distinct(c, true); }},
      {"torchvision::nms kilnrt::grouped_nms", non_maximum_suppression},
      {"bincount", bin_count},
      {"histc", histogram_counts},
      {"nonzero_static", nonzero_static},
  };
}

}  // namespace kilnrt
