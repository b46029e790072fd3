// torchvision's pooling of whole pixels within boxes.
#include <cfloat>

#include "kilnrt/convert/composite.h"

namespace kilnrt {
namespace {

// The axes of the pixels in the bins are [box, row, column, 2 within a bin, channel].
Value pool_boxes(const Call& c, Value x, bool position_sensitive) {
  const Value boxes = cast(c.tensor("rois"), x.dtype());
  const Shape bins = {c.size("pooled_height"), c.size("pooled_width")};
  const auto field = [&](int index) { return along_axis(pick(boxes, 1, index), 0, 5); };
  const auto numbers = [&](const Expr& size, int axis) {
    return along_axis(iota(c.network(), size), axis, 5);
  };
  const auto edge = [&](int index) {
    // Halves round away from zero.
    const Value place = field(index) * c.real("spatial_scale"), whole = map(Fn::trunc, place);
    return cast(whole + map(Fn::trunc, 2 * (place - whole)), DType::i64);
  };

  Values indices = {cast(field(0), DType::i64)};
  Value inside = full(c.network(), 1, DType::boolean);
  for (int i = 0; i < 2; ++i) {
    const Value start = edge(2 - i), extent = maximum(edge(4 - i) - start + (position_sensitive ? 0 : 1), 1);
    const Value bin = cast(extent, x.dtype()) / size_like(x, bins[i]);
    const auto bound = [&](Fn rounding, Value number) {
      return clamp(cast(map(rounding, cast(number, x.dtype()) * bin), DType::i64) + start, 0,
                   size_like(start, x.size(2 + i) - (position_sensitive ? 1 : 0)));
    };
    const Value first = bound(Fn::floor, numbers(bins[i], 1 + i)),
                end = bound(Fn::ceil, numbers(bins[i], 1 + i) + 1);
    // All bins get room for the largest.
    const Value pixel =
        first + numbers(size_from(maximum(total(Fn::max, end - first), 1), {.min = 1}), 3 + i);
    indices.push_back(select(lt(pixel, end), pixel, 0));
    inside = inside & lt(pixel, end);
  }

  Value image = move_axis(x, 1, 3);
  if (position_sensitive) {
    // Each bin has channels of its own.
    const Expr channels = floordiv(x.size(1), count_of(bins));
    image = move_axis(reshape(image, sub_shape(image.shape(), 0, 3) + Shape{channels} + bins), 3, 5);
    indices.insert(indices.end(), {numbers(bins[0], 1), numbers(bins[1], 2)});
  }
  const Value pixels = gather(image, indices);
  inside = unsqueeze(inside, -1);
  const Value count = cast(count_true(inside, {3, 4}), x.dtype());
  const Value pooled = position_sensitive
                           ? sum(select(inside, pixels, 0), {3, 4}) / count
                           : reduce(Fn::max, select(inside & gt(pixels, -FLT_MAX), pixels, -FLT_MAX), {3, 4});
  return move_axis(
      reshape(select(eq(count, 0), 0, pooled), Shape{boxes.size(0)} + bins + Shape{pixels.size(-1)}), 3, 1);
}

}  // namespace

Rows region_pooling_converters() {
  return {
      {"torchvision::roi_pool", widening([](const Call& c, Value x) { return pool_boxes(c, x, false); })},
      {"torchvision::ps_roi_pool", widening([](const Call& c, Value x) { return pool_boxes(c, x, true); })},
  };
}

}  // namespace kilnrt
