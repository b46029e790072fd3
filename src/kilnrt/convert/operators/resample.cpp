// Interpolation: to a new size, and at the points of a grid.
#include "kilnrt/convert/composite.h"
#include "kilnrt/convert/device.h"

namespace kilnrt {
namespace {

enum class Mode : uint8_t {
  linear,
  nearest,
  cubic,
  nearest_exact
};  // the first three as grid_sample numbers them

// One of the elements that a sample is made of, along one axis. The position is whole, but floating.
struct Tap {
  Value position, weight;
};

// Keys' cubic at a distance of up to 2.
Value cubic_weight(Value d, double a) {
  return select(lt(d, 1), ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a);
}

std::vector<Tap> taps_around(Value point, Mode mode) {
  if (mode == Mode::nearest) return {{map(Fn::round, point), scalar_like(point, 1)}};
  const Value base = floor(point), t = point - base;
  if (mode == Mode::linear) return {{base, 1 - t}, {base + 1, t}};
  std::vector<Tap> taps;
  for (int step = -1; step <= 2; ++step) taps.push_back({base + step, cubic_weight(abs(t - step), -0.75)});
  return taps;
}

Value nearest_index(Value position, const Expr& size) {
  const Value index = cast(clamp(position, 0, size_like(position, size - 1)), DType::i64);
  // As a float32, the last position of a long axis may round up.
  return provably_at_most(size, 1 << 24) ? index : minimum(index, size_like(index, size - 1));
}

// --- To a new size, an axis at a time

struct Resize {
  int axis;
  Expr in, out;
  std::optional<double> factor;  // if the model gave one, it decides where samples fall, and the sizes do not
  bool align_corners;
  // Conditions under which eager's kernel ignores the factor: it copies the axis, or repeats each element.
  Expr copies = 0, doubles = 0;
};

Value holds(Network& network, const Expr& condition) { return ne(size_value(network, condition), 0); }

// `if_true` where a condition on sizes holds.
Value when(const Expr& condition, const Operand& if_true, Value if_false) {
  return condition == 0 ? if_false : select(holds(if_false.network(), condition), if_true, if_false);
}

Expr scaled_size(Network& network, const Expr& size, double factor) {
  if (size.is_constant()) return static_cast<int64_t>(static_cast<double>(size.value()) * factor);
  constexpr int64_t denominator = 1024;
  const double numerator = factor * denominator;
  if (factor == std::floor(factor)) return size * static_cast<int64_t>(factor);
  if (numerator == std::floor(numerator))
    return floordiv(size * static_cast<int64_t>(numerator), denominator);
  // PyTorch's size depends on how the product rounds.
  return size_from(cast(cast(size_value(network, size), DType::f64) * factor, DType::i64), {.min = 1});
}

std::vector<Resize> resizes_of(const Call& c) {
  const Value x = c.self();
  const int spatial = x.rank() - 2;
  const Shape sizes = c.sizes("output_size", Shape{});
  std::vector<Resize> resizes;
  for (int i = 0; i < spatial; ++i) {
    Resize resize{2 + i, x.size(2 + i), 0, {}, c.flag("align_corners")};
    const std::string name = spatial == 1 ? "scales" : str("scales_", "dhw"[3 - spatial + i]);
    if (c.has("scale_factors")) {
      const std::optional<Scalar> factor = c["scale_factors"].items.at(i).constant();
      refuse_unless(factor.has_value(), "the scale factors must be constants");
      resize.factor = factor->as_double();
    } else if (c.real(name, 0) > 0) {
      resize.factor = c.real(name);
    }
    resize.out = sizes.empty() ? scaled_size(c.network(), resize.in, resize.factor.value()) : sizes.at(i);
    resizes.push_back(resize);
  }
  return resizes;
}

// Whether tracing saw the first argument dense, with its channels innermost.
bool is_channels_last(const Call& c) {
  const aten::Meta* meta = c.recorded(0);
  if (meta == nullptr || meta->strides.size() != meta->sizes.size()) return false;
  Expr stride = 1;
  const auto is_next = [&](int axis) {
    if (!meta->sizes[axis] || (*meta->sizes[axis] != 1 && meta->strides[axis] != stride)) return false;
    stride = stride * *meta->sizes[axis];
    return true;
  };
  bool dense = is_next(1);
  for (int axis = c.self().rank() - 1; axis >= 2; --axis) dense = dense && is_next(axis);
  return dense && is_next(0);
}

// Whether the CPU takes its kernel for channels-last images, which has shortcuts that the general one lacks.
Expr takes_image_kernel(const Call& c, const std::vector<Resize>& resizes) {
  if (resizes.size() == 1) return 0;
  const Expr is_wide = is_channels_last(c) ? less(3, c.self().size(1)) : 0;
  return resizes.size() == 2 ? max(is_wide, less(resizes[0].out + resizes[1].out, 129)) : is_wide;
}

void find_shortcuts(const Call& c, Mode mode, bool antialias, std::vector<Resize>& resizes) {
  const bool is_nearest = mode == Mode::nearest || mode == Mode::nearest_exact;
  Expr all_kept = 1;
  for (const Resize& r : resizes) all_kept = min(all_kept, equal(r.in, r.out));
  for (Resize& r : resizes) {
    const Expr kept = equal(r.in, r.out);
    if (is_on_gpu(c)) {
      r.copies = !is_nearest ? all_kept : resizes.size() == 2 ? kept : 0;
    } else if (mode == Mode::nearest) {
      r.copies = min(takes_image_kernel(c, resizes), kept);
      r.doubles = min(takes_image_kernel(c, resizes), equal(2 * r.in, r.out));
    } else if (mode == Mode::linear || antialias) {
      r.copies = kept;
    }
  }
}

// The distance between samples, in elements of the input.
Value step_of(const Resize& r, Value like) {
  if (r.align_corners) return size_like(like, r.in - 1) / size_like(like, max(r.out - 1, 1));
  if (!r.factor) return size_like(like, r.in) / size_like(like, r.out);
  return when(r.copies, 1, when(r.doubles, 0.5, scalar_like(like, 1 / *r.factor)));
}

// `in_double` says where the position is worked out in float64. It is rounded to float32 in any case.
Value resize_nearest(Value x, const Resize& r, bool from_centres, const Expr& in_double) {
  // Growing by a power of two repeats each element, which needs no index.
  for (int64_t times = 1; times <= 64; times *= 2) {
    if (r.out != r.in * times || r.factor.value_or(times) != times) continue;
    const Value spread = unsqueeze(x, r.axis + 1);
    return reshape(broadcast(spread, with_size(spread.shape(), r.axis + 1, times)),
                   with_size(x.shape(), r.axis, r.out));
  }
  const auto position = [&](DType dtype) {
    const Value i = cast(iota(x.network(), r.out), dtype);
    return cast((from_centres ? i + 0.5 : i) * step_of(r, i), DType::f32);
  };
  return take(x, r.axis,
              nearest_index(floor(when(in_double, position(DType::f64), position(DType::f32))), r.in));
}

// Where the CPU copies an axis it still adds each element times 0, which makes an infinity NaN.
Value resize_smoothly(Value x, const Resize& r, Mode mode, bool on_gpu) {
  if (r.copies == 1) return on_gpu ? x : x + x * 0;
  const Value i = cast(iota(x.network(), r.out), x.dtype());
  Value point = r.align_corners ? i * step_of(r, i) : (i + 0.5) * step_of(r, i) - 0.5;
  if (mode == Mode::linear) point = maximum(point, 0);
  Value result;
  for (const Tap& tap : taps_around(point, mode)) {
    const Value weight = along_axis(tap.weight, r.axis, x.rank());
    Value term = take(x, r.axis, nearest_index(when(r.copies, i, tap.position), r.in)) * weight;
    if (on_gpu && r.copies != 0) term = select(holds(x.network(), r.copies) & eq(weight, 0), 0, term);
    result = result ? result + term : term;
  }
  return result;
}

// The filter widens with the step, and its weights are scaled to add up to 1 within the input.
Value resize_antialiased(Value x, const Resize& r, Mode mode) {
  const int radius = mode == Mode::linear ? 1 : 2;
  const Expr longest_step = r.factor && !r.align_corners
                                ? static_cast<int64_t>(std::ceil(1 / *r.factor))
                                : ceildiv(r.in, max(r.out - (r.align_corners ? 1 : 0), 1));
  const Values at = all_positions(x.network(), {r.out, 2 * radius * longest_step + 1});
  const Value step = step_of(r, x) * size_like(x, r.align_corners ? less(1, r.out) : 1),
              width = maximum(step, 1);
  const Value centre = (cast(at[0], x.dtype()) + 0.5) * step;
  const Value position = maximum(floor(centre - width * radius + 0.5), 0) + cast(at[1], x.dtype());
  const Value distance = abs(position + 0.5 - centre) / width;
  const Value used = when(r.copies, eq(position, cast(at[0], x.dtype())),
                          lt(position, minimum(floor(centre + width * radius + 0.5), size_like(x, r.in))));
  const Value weight = select(used & lt(distance, radius),
                              mode == Mode::linear ? 1 - distance : cubic_weight(distance, -0.5), 0);

  const Shape aligned = weight.shape() + Shape(x.rank() - r.axis - 1, 1);
  const Value terms =
      take(x, r.axis, nearest_index(position, r.in)) * reshape(weight / sum(weight, {1}), aligned);
  return sum_over(select(reshape(used, aligned), terms, 0), r.axis + 1);
}

Converter upsample(Mode mode, bool antialias = false) {
  return [=](const Call& c) {
    const bool copies = mode == Mode::nearest || mode == Mode::nearest_exact;
    Value x = copies ? c.self() : widen(c.self());
    refuse_unless(copies || is_float(x.dtype()), "integers are interpolated only with the nearest modes");
    std::vector<Resize> resizes = resizes_of(c);
    find_shortcuts(c, mode, antialias, resizes);
    const Expr in_double = x.dtype() == DType::f64 && !is_on_gpu(c) ? 1 - takes_image_kernel(c, resizes) : 0;
    for (auto r = resizes.rbegin(); r != resizes.rend(); ++r) {
      if (copies) {
        x = resize_nearest(x, *r, mode == Mode::nearest_exact, in_double);
      } else if (!antialias) {
        x = resize_smoothly(x, *r, mode, is_on_gpu(c));
      } else if (r->copies != 1) {
        x = resize_antialiased(x, *r, mode);
      }
    }
    return cast(x, c.self().dtype());
  };
}

// --- At the points of a grid

enum class Outside : uint8_t { zeros, border, reflection };

struct Sampler {
  Mode mode;
  Outside outside;
  bool align_corners;

  Value bring_inside(Value point, const Expr& size) const {
    if (outside == Outside::zeros) return point;
    if (outside == Outside::reflection) {
      const double low = align_corners ? 0 : -0.5;
      const Value span = size_like(point, max(align_corners ? size - 1 : size, 1));
      const Value phase = map(Fn::rem, abs(point - low), 2 * span);
      point = minimum(phase, 2 * span - phase) + low;
    }
    return clamp(select(is_nan(point), 0, point), 0, size_like(point, size - 1));
  }

  // `coordinate` runs from -1 to 1 across the axis.
  std::vector<Tap> taps(Value coordinate, const Expr& size) const {
    const Value point = align_corners ? (coordinate + 1) / 2 * size_like(coordinate, size - 1)
                                      : ((coordinate + 1) * size_like(coordinate, size) - 1) / 2;
    if (mode != Mode::cubic) return taps_around(bring_inside(point, size), mode);
    std::vector<Tap> result = taps_around(point, mode);
    for (Tap& tap : result) tap.position = bring_inside(tap.position, size);
    return result;
  }
};

// The weighted sum over the taps of the axes that `indices` does not cover yet. `image` is [N, S..., C].
Value sample(Value image, const std::vector<std::vector<Tap>>& taps, const Values& indices) {
  const int axis = static_cast<int>(indices.size());
  if (axis == image.rank() - 1) return widen(gather(image, indices));
  Value result;
  for (const Tap& tap : taps[axis - 1]) {
    const Value inside = ge(tap.position, 0) & lt(tap.position, size_like(tap.position, image.size(axis)));
    Values longer = indices;
    longer.push_back(cast(select(inside, tap.position, 0), DType::i64));
    const Value term =
        select(unsqueeze(inside, -1), sample(image, taps, longer) * unsqueeze(tap.weight, -1), 0);
    result = result ? result + term : term;
  }
  return result;
}

Datum grid_sample(const Call& c) {
  const Value x = c.self(), grid = widen(c.tensor("grid"));
  const Sampler sampler{static_cast<Mode>(c.integer("interpolation_mode")),
                        static_cast<Outside>(c.integer("padding_mode")), c.flag("align_corners")};
  const int last = x.rank() - 1;
  std::vector<std::vector<Tap>> taps;
  // The grid lists coordinates from the last axis backwards.
  for (int axis = 2; axis <= last; ++axis)
    taps.push_back(sampler.taps(pick(grid, last, last - axis), x.size(axis)));
  const Value batch = positions(c.network(), sub_shape(grid.shape(), 0, -1), 0);
  return cast(move_axis(sample(move_axis(x, 1, last), taps, {batch}), last, 1), x.dtype());
}

Value affine_grid(const Call& c, Value theta) {
  const Shape sizes = sub_shape(c.sizes("size"), 2);
  const int spatial = static_cast<int>(sizes.size());
  const Shape aligned = Shape{theta.size(0)} + Shape(spatial, 1) + Shape{spatial};
  const auto column = [&](int index) { return reshape(pick(theta, 2, index), aligned); };
  Value grid = column(spatial);
  for (int i = 0; i < spatial; ++i) {
    const Value twice = 2 * cast(iota(c.network(), sizes[i]), theta.dtype()) - size_like(theta, sizes[i] - 1);
    const Value coordinate =
        twice / size_like(theta, c.flag("align_corners") ? max(sizes[i] - 1, 1) : sizes[i]);
    grid = grid + along_axis(coordinate, 1 + i, spatial + 2) * column(spatial - 1 - i);
  }
  return grid;
}

// --- torchvision's operators

// The mean of a grid of samples in each bin of each box. The axes are [box, row, column, 2 of samples].
Value roi_align(const Call& c, Value x) {
  // In this form each bin has channels of its own.
  const bool position_sensitive = c.node().target.starts_with("torchvision.ps_");
  const Value boxes = cast(c.tensor("rois"), x.dtype());
  const Shape bins = {c.size("pooled_height"), c.size("pooled_width")};
  const int64_t ratio = c.integer("sampling_ratio");
  const bool aligned = c.flag("aligned", position_sensitive);
  const auto field = [&](int index) { return along_axis(pick(boxes, 1, index), 0, 5); };
  const auto edge = [&](int index) { return field(index) * c.real("spatial_scale") - (aligned ? 0.5 : 0); };

  std::vector<std::vector<Tap>> taps;
  Value count = scalar_like(x, 1);
  for (int i = 0; i < 2; ++i) {
    const Value start = edge(2 - i), extent = edge(4 - i) - start;
    const Value bin = (aligned ? extent : maximum(extent, 1)) / size_like(x, bins[i]);
    // Without a ratio, a larger box has more samples: all get room for the most.
    const Value samples = ratio > 0 ? scalar_like(x, ratio) : map(Fn::ceil, bin);
    const Expr most =
        ratio > 0 ? ratio : size_from(cast(maximum(total(Fn::max, samples), 1), DType::i64), {.min = 1});
    const auto numbers = [&](const Expr& size, int axis) {
      return along_axis(cast(iota(c.network(), size), x.dtype()), axis, 5);
    };
    const Value point = start + numbers(bins[i], 1 + i) * bin + (numbers(most, 3 + i) + 0.5) * bin / samples;
    const Value size = size_like(x, x.size(2 + i));
    const Value counted = lt(numbers(most, 3 + i), samples) & ge(point, -1) & le(point, size);
    taps.push_back(taps_around(select(counted, clamp(point, 0, size - 1), -2), Mode::linear));
    count = count * samples;
  }
  Value images = move_axis(x, 1, 3), image = cast(field(0), DType::i64);
  if (position_sensitive) {
    const Expr each = count_of(bins), channels = floordiv(x.size(1), each);
    images = permute(reshape(x, {x.size(0), channels, each, x.size(2), x.size(3)}), {0, 2, 3, 4, 1});
    images = reshape(images, {x.size(0) * each, x.size(2), x.size(3), channels});
    image = image * size_like(image, each) + reshape(iota(c.network(), each), bins + Shape{1, 1});
  }
  const Value means = sum(sample(images, taps, {image}), {3, 4}) /
                      unsqueeze(position_sensitive ? count : maximum(count, 1), -1);
  return move_axis(reshape(means, Shape{boxes.size(0)} + bins + Shape{images.size(3)}), 3, 1);
}

// Samples the displaced patches, and multiplies them by the weight.
Datum deformable_convolution(const Call& c) {
  const Value x = c.self(), weight = c.tensor("weight"), offset = widen(c.tensor("offset"));
  const Expr batch = x.size(0), fields = c.size("offset_groups"), groups = c.size("groups");
  const Shape kernel = sub_shape(weight.shape(), 2), out = sub_shape(offset.shape(), 2);
  // Each group of channels that shares its offsets is sampled as an image of its own.
  const Shape points = Shape{batch * fields} + kernel + out;
  const Value shifts = reshape(offset, Shape{batch * fields} + kernel + Shape{2} + out);
  const Values at = all_positions(c.network(), points);
  std::vector<std::vector<Tap>> taps;
  for (int i = 0; i < 2; ++i) {
    const auto option = [&](const char* name) { return c.integer(str(name, "_", "hw"[i])); };
    const Value regular = at[3 + i] * option("stride") + at[1 + i] * option("dilation") - option("pad");
    taps.push_back(taps_around(cast(regular, offset.dtype()) + pick(shifts, 3, i), Mode::linear));
  }
  const Value images = reshape(x, {batch * fields, floordiv(x.size(1), fields), x.size(2), x.size(3)});
  Value patches = sample(move_axis(images, 1, 3), taps, {at[0]});
  const Value mask = widen(c.tensor("mask"));
  if (c.flag("use_mask")) patches = patches * reshape(mask, points + Shape{1});

  const Expr depth = count_of(sub_shape(weight.shape(), 1));
  const Value columns =
      reshape(move_axis(cast(patches, x.dtype()), 5, 1), {batch, groups, depth, count_of(out)});
  const Value product = matmul(reshape(weight, {groups, floordiv(weight.size(0), groups), depth}), columns);
  return reshape(product, Shape{batch, weight.size(0)} + out) + per_channel(c.tensor("bias"), 4);
}

}  // namespace

Rows resample_converters() {
  return {
      {"upsample_nearest1d upsample_nearest2d upsample_nearest3d", upsample(Mode::nearest)},
      {"_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
       upsample(Mode::nearest_exact)},
      {"upsample_linear1d upsample_bilinear2d upsample_trilinear3d", upsample(Mode::linear)},
      {"upsample_bicubic2d", upsample(Mode::cubic)},
      {"_upsample_bilinear2d_aa", upsample(Mode::linear, true)},
      {"_upsample_bicubic2d_aa", upsample(Mode::cubic, true)},
      {"grid_sampler grid_sampler_2d grid_sampler_3d", grid_sample},
      {"affine_grid_generator", widening(affine_grid)},
      {"torchvision::roi_align torchvision::ps_roi_align", widening(roi_align)},
      {"torchvision::deform_conv2d", deformable_convolution},
  };
}

}  // namespace kilnrt
