// Quantiles, covariances, and reductions over segments.
#include "kilnrt/convert/composite.h"
#include "kilnrt/convert/layout.h"

namespace kilnrt {
namespace {

Datum quantile(const Call& c) {
  const int rank = c.self().rank(), axis = c.axis("dim", rank, 0);
  const Reduction over(c.has("dim") && rank > 0 ? Axes{axis} : all_axes(rank), c.flag("keepdim"));
  Shape shape = c.self().shape();
  for (const int reduced : over.axes) shape[reduced] = 1;

  Value x = c.has("dim") ? move_axis(at_least_1d(c.self()), axis, -1) : flatten(c.self());
  const int last = x.rank() - 1;
  x = take_along(x, last, sort_positions(x, last, false, x.size(last)));
  const Value q = c.operand("q", x.dtype());
  check(ge(q, 0) & le(q, 1), "a quantile must be from 0 to 1");
  // NaNs sort last.
  const Value numbers = cast(count_true(eq(x, x), {last}), x.dtype()), end = size_like(x, x.size(last) - 1);
  Value place = plain_name(c.node()) == "nanquantile" ? maximum(flatten(q) * (numbers - 1), 0)
                                                      : select(le(numbers, end), end, flatten(q) * end);
  place = clamp(select(is_nan(place), 0, place), 0, end);

  const std::string method = c.text("interpolation", "linear");
  const auto at = [&](Fn rounding) { return take_along(x, last, cast(map(rounding, place), DType::i64)); };
  Value result = at(method == "higher" ? Fn::ceil : method == "nearest" ? Fn::round : Fn::floor);
  if (method == "linear" || method == "midpoint") {
    const Value weight = method == "linear" ? place - floor(place) : scalar_like(x, 0.5);
    const Value above = at(Fn::ceil), gap = above - result;
    result = select(lt(weight, 0.5), result + weight * gap, above - gap * (1 - weight));
  }
  return reshape(move_axis(result, last, 0), q.shape() + over.finish(broadcast(end, shape)).shape());
}

// Of the rows of the first argument, as a matrix even if there is one row.
Value covariance(const Call& c) {
  Value x = widen(c.operand("self", c.result_dtype()));
  if (x.rank() < 2) x = reshape(x, {1, count_of(x.shape())});
  const auto weights_of = [&](Call::Name name) {
    const Value weights = broadcast(c.operand(name, x.dtype(), 1), {x.size(1)});
    if (c.has(name)) check(ge(weights, 0), str(name, " must not be negative"));
    return weights;
  };
  const Value reliability = weights_of("aweights"), weights = weights_of("fweights") * reliability;
  const Value whole = total(Fn::add, weights), correction = c.operand("correction", x.dtype(), 1);
  if (c.has("aweights") || c.has("fweights")) check(ne(whole, 0), "the weights of a covariance sum to zero");
  const Value degrees =
      whole - (c.has("aweights") ? correction * total(Fn::add, weights * reliability) / whole : correction);
  x = x - sum(x * weights, {1}) / whole;
  return matmul(x, transpose(x * weights, 0, 1)) / maximum(degrees, 0);
}

Value finish_matrix(const Call& c, Value matrix) {
  const bool is_single = matrix.size(0) == 1;
  if (!is_single)
    c.network().guard(1 - equal(matrix.size(0), 1), "the model was exported for several variables");
  return cast(is_single ? reshape(matrix, {}) : matrix, c.result_dtype());
}

Datum correlation(const Call& c) {
  const Value matrix = covariance(c), places = iota(c.network(), matrix.size(0));
  if (matrix.size(0) == 1) return finish_matrix(c, matrix / matrix);
  const Value deviations = sqrt(gather(matrix, {places, places}));
  return finish_matrix(c, clamp(matrix / unsqueeze(deviations, 1) / deviations, -1, 1));
}

// The last axis of `lengths` or `offsets` cuts the same axis of the data. Those before it are a batch.
Datum segment_reduce(const Call& c) {
  static const std::map<std::string, Fn> combiners = {{"sum", Fn::add}, {"mean", Fn::add}, {"prod", Fn::mul},
                                                      {"max", Fn::max}, {"amax", Fn::max}, {"min", Fn::min},
                                                      {"amin", Fn::min}};
  const auto combine = combiners.find(c.text("reduce"));
  refuse_unless(combine != combiners.end(), "there is no reduction '", c.text("reduce"), "'");
  const Shape& shape = c.self().shape();
  const int axis = c.axis("axis", c.self().rank(), 0);
  const Expr batch = count_of(sub_shape(shape, 0, axis)), size = shape.at(axis);
  const Value x = reshape(widen(c.self()), {batch, size, count_of(sub_shape(shape, axis + 1))});

  const bool has_offsets = c.has("offsets");
  Value offsets = c.operand(has_offsets ? "offsets" : "lengths", DType::i64);
  c.ignore({"lengths", "unsafe"});
  offsets = reshape(offsets, {batch, offsets.size(-1)});
  if (!has_offsets) offsets = pad(scan(Fn::add, offsets, 1), {0, 1}, {0, 0}, 0);
  const Expr count = offsets.size(1) - 1;
  const Value lengths = slice(offsets, 1, 1, count) - slice(offsets, 1, 0, count);
  check(ge(lengths, 0), "the length of a segment is negative");
  if (!has_offsets && !c.flag("unsafe")) {
    check(eq(pick(offsets, 1, count), size_like(offsets, size)),
          "the lengths must add up to the size of the axis");
  }

  const Value items = positions(c.network(), {batch, 1}, 0);
  const Value marks = scatter(full(c.network(), 0, DType::i64, {batch, size + 1}), {items, offsets},
                              scalar_like(items, 1), Fn::add);
  const Value segment = slice(scan(Fn::add, marks, 1), 1, 0, size) - 1;
  const Value start = c.operand("initial", x.dtype(), identity_of(combine->second, x.dtype()));
  Value result = scatter(broadcast(start, {batch, count, x.size(2)}), {items, segment}, x, combine->second,
                         ge(segment, 0) & lt(segment, size_like(segment, count)));
  if (combine->first == "mean")
    result = result / cast(unsqueeze(c.has("initial") ? maximum(lengths, 1) : lengths, 2), x.dtype());
  return cast(reshape(result, with_size(shape, axis, count)), c.self().dtype());
}

}  // namespace

Rows statistics_converters() {
  return {
      {"quantile nanquantile", quantile},
      {"cov", [](const Call& c) { return finish_matrix(c, covariance(c)); }},
      {"corrcoef", correlation},
      {"segment_reduce", segment_reduce},
  };
}

}  // namespace kilnrt
