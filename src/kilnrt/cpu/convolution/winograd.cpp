// 3x3 convolution by Winograd's F(2x2, 3x3), which gets a tile of 2x2 pixels from 16 products in place
// of 36. Its transforms only add and halve, and no pixel reaches a result outside its window, so it is
// as accurate as the direct sum. Larger tiles would not be.
//
// Transformed filters are larger than the filters, and cannot give them back exactly, so each call makes them
// anew.
#include <atomic>
#include <ranges>
#include <utility>

#include "kilnrt/cpu/convolution/convolution.h"

namespace kilnrt::cpu {
namespace {

using kernel::Convolution;

constexpr int points = 16;  // of a transformed tile

// The four corners of a transformed filter are taps of the filter itself.
constexpr int made_points = 12, taps = 9;

struct Geometry {
  explicit Geometry(const Convolution& step)
      : in(values_of(step.x.sizes)),
        out(values_of(step.out.sizes)),
        top(step.attributes.windows[0].before.value()),
        left(step.attributes.windows[1].before.value()),
        down(divide_up(out[2], 2)),
        across(divide_up(out[3], 2)),
        tiles(out[0] * down * across) {}

  Sizes in, out;  // [N, C, H, W]
  int64_t top, left;
  int64_t down, across, tiles;
};

// A task is a block of tiles times one panel of output channels.
class WinogradOperation : public Operation {
 public:
  WinogradOperation(Pipeline& pipeline, const Convolution& step, Panels filters, const Output& output)
      : x_(pipeline.widened(channels_last(step.x))),
        shape_(step),
        inputs_(shape_.in[1]),
        filters_(std::move(filters)),
        output_(output),

        zeros_(inputs_),
        threads_(pipeline.threads) {
    // Filters that do not stay in the cache are read once a block, so blocks must then be large.
    const int64_t most = inputs_ * shape_.out[1] <= 8192 ? 24 : std::clamp<int64_t>(16384 / inputs_, 24, 54);
    panels_ = divide_up(shape_.out[1], panel_);
    // The threads go in rounds, and a task's filters cost about as much as a dozen tiles.
    const int64_t fewest = divide_up(shape_.tiles, most);
    blocks_ = std::ranges::min(
        std::views::iota(fewest, std::min(fewest + threads_, shape_.tiles + 1)), {}, [&](int64_t blocks) {
          return divide_up(blocks * panels_, threads_) * (divide_up(shape_.tiles, blocks) + 12);
        });
    const int64_t tiles = divide_up(shape_.tiles, blocks_);
    reserve(needs.per_thread, output_.scratch_size());
    block_at_ = reserve(needs.per_thread, output_.block_size(2 * tiles));
    inputs_at_ = reserve(needs.per_thread, tiles * input_pitch_ * sizeof(float));
    sums_at_ = reserve(needs.per_thread, tiles * sum_pitch_ * sizeof(float));
    if (shares_filters_) {
      shared_filters_ = pipeline.temporary(DType::f32, {panels_ * made_size_});
    } else {
      filters_at_ = reserve(needs.per_thread, made_size_ * sizeof(float));
    }
    Pipeline rarely = pipeline.aside(direct_);
    add_direct(rarely, step, output);
    for (const auto& operation : direct_) needs.include(operation->needs);
  }

  void run(const Context& context) override {
    if (shares_filters_) transform_all_filters(context);
    std::atomic<bool> finite = true;
    in_parallel(threads_, blocks_ * panels_, [&](Worker& worker) {
      char* scratch = context.scratch_of(worker.number);
      int64_t transformed = -1;
      worker.each([&](int64_t i) {
        const int64_t block = i / panels_, column = i % panels_ * panel_;
        const int64_t first = shape_.tiles * block / blocks_, last = shape_.tiles * (block + 1) / blocks_;
        if (std::exchange(transformed, block) != block) transform_inputs(context, scratch, first, last);
        for (int64_t input = 0; input < inputs_; input += slice_)
          multiply(context, scratch, last - first, slice_at(column, input, slice_));
        if (!write(context, scratch, first, last, column)) finite = false;
      });
    });
    // The transforms turn an infinity into NaN, so such a call is done again.
    if (finite) return;
    for (const auto& operation : direct_) operation->run(context);
  }

 private:
  void transform_inputs(const Context& context, char* scratch, int64_t first, int64_t last) const {
    const auto* x = reinterpret_cast<const float*>(context.address_of(x_));
    const int64_t height = shape_.in[2], width = shape_.in[3];
    for (int64_t tile = first; tile < last; ++tile) {
      const int64_t line = tile / shape_.across, image = line / shape_.down;
      const int64_t top = line % shape_.down * 2 - shape_.top, left = tile % shape_.across * 2 - shape_.left;
      const float* pixels[points];
      for (int i = 0; i < points; ++i) {
        const int64_t row = top + i / 4, column = left + i % 4;
        const bool inside = row >= 0 && row < height && column >= 0 && column < width;
        pixels[i] = inside ? x + ((image * height + row) * width + column) * inputs_ : zeros_.data();
      }
      simd_.transform_input(pixels, inputs_,
                            reinterpret_cast<float*>(scratch + inputs_at_) + (tile - first) * input_pitch_);
    }
  }

  // Some inputs, for a panel of outputs.
  struct Slice {
    int64_t column, input, depth;
  };

  Slice slice_at(int64_t column, int64_t input, int64_t most) const {
    return {column, input, std::min(most, inputs_ - input)};
  }
  Panels::Part part_of(const Slice& slice, int tap) const {
    return {0, slice.column, tap * inputs_ + slice.input, slice.depth};
  }

  // Narrow taps are widened, and then follow the points that are `made`.
  const float* tap_of(const Context& context, const Slice& slice, int tap, const float* made) const {
    if (filters_.is_narrow()) return made + (made_points + tap) * made_pitch_;
    return reinterpret_cast<const float*>(filters_.packed_part(context, part_of(slice, tap)).data());
  }

  float* made_filters(const Context& context, char* scratch, int64_t column) const {
    if (!shares_filters_) return reinterpret_cast<float*>(scratch + filters_at_);
    return reinterpret_cast<float*>(context.address_of(shared_filters_)) + column / panel_ * made_size_;
  }

  void transform_filters(const Context& context, const Slice& slice, float* made) const {
    for (int tap = 0; filters_.is_narrow() && tap < taps; ++tap)
      filters_.part(context, reinterpret_cast<char*>(made + (made_points + tap) * made_pitch_),
                    part_of(slice, tap));
    const float* first = tap_of(context, slice, 0, made);
    simd_.transform_filters(first, tap_of(context, slice, 1, made) - first,
                            slice.depth * padded_width(filters_.columns_from(slice.column)), made,
                            made_pitch_);
  }

  void transform_all_filters(const Context& context) const {
    constexpr int64_t depth = 16;
    const int64_t parts = divide_up(inputs_, depth);
    parallel_for(threads_, panels_ * parts, [&](int64_t i, int /*thread*/) {
      const int64_t column = i / parts * panel_, input = i % parts * depth;
      transform_filters(
          context, slice_at(column, input, depth),
          made_filters(context, nullptr, column) + input * padded_width(filters_.columns_from(column)));
    });
  }

  void multiply(const Context& context, char* scratch, int64_t tiles, const Slice& slice) const {
    const int64_t columns = filters_.columns_from(slice.column);
    float* made = made_filters(context, scratch, slice.column);
    if (!shares_filters_) transform_filters(context, slice, made);
    const auto weights_of = [&](int point) -> const float* {
      const int i = point / 4, j = point % 4;
      if (i % 3 == 0 && j % 3 == 0) return tap_of(context, slice, 2 * i + j / 3 * 2, made);
      return made + (point - 1 - (point > 3) - (point > 12)) * made_pitch_;
    };
    const Slice next = slice.input + slice_ < inputs_
                           ? slice_at(slice.column, slice.input + slice_, slice_)
                           : slice_at((slice.column / panel_ + 1) % panels_ * panel_, 0, slice_);
    const auto upcoming_at = [&](int point) -> std::span<const char> {
      if (shares_filters_)
        return {reinterpret_cast<const char*>(weights_of((point + 1) % points)),
                slice.depth * padded_width(columns) * sizeof(float)};
      const std::span<const char> tap = filters_.packed_part(context, part_of(next, point / 2));
      return tap.subspan(point % 2 * tap.size() / 2, tap.size() / 2);
    };
    for (int point = 0; point < points; ++point) {
      const std::span<const char> upcoming = upcoming_at(point);
      simd_.multiply({.a = reinterpret_cast<float*>(scratch + inputs_at_) + point * inputs_ + slice.input,
                      .a_pitch = input_pitch_,
                      .rows = tiles,
                      .depth = slice.depth,
                      .columns = columns,
                      .b = weights_of(point),
                      .sink = {reinterpret_cast<float*>(scratch + sums_at_) + point * panel_, sum_pitch_,
                               slice.input > 0},
                      .upcoming = upcoming.data(),
                      .upcoming_size = std::ssize(upcoming)});
    }
  }

  // Says whether all the sums are finite.
  bool write(const Context& context, char* scratch, int64_t first, int64_t last, int64_t column) const {
    const int64_t height = shape_.out[2], width = shape_.out[3],
                  columns = std::min(panel_, shape_.out[1] - column);
    bool finite = true;
    for (int64_t tile = first, count = 0; tile < last; tile += count) {
      const int64_t line = tile / shape_.across, left = tile % shape_.across * 2,
                    top = line % shape_.down * 2;
      count = std::min(last - tile, shape_.across - left / 2);
      const int64_t pixels = std::min(2 * count, width - left);
      const float* sums = reinterpret_cast<float*>(scratch + sums_at_) + (tile - first) * sum_pitch_;
      for (int half = 0; half < 2 && top + half < height; ++half) {
        const int64_t row = (line / shape_.down * height + top + half) * width + left;
        const Sink sink = output_.sink(context, scratch + block_at_, row, column);
        finite &= simd_.transform_output(sums, sum_pitch_, half, pixels, columns, sink);
        output_.finish(context, scratch, sink, {{row, column}, {row + pixels, column + columns}});
      }
    }
    return finite;
  }

  const Primitives& simd_ = primitives();
  const int64_t panel_ = simd_.panel;
  kernel::View x_;
  Geometry shape_;
  int64_t inputs_;
  // From one tile to the next. The extra line spreads them over the sets of the cache.
  int64_t input_pitch_ = points * inputs_ + 16, sum_pitch_ = points * panel_ + 16;
  Panels filters_;
  // Many tiles share filters that are transformed first. For a few, each task transforms a slice at a time,
  // which stays in its cache.
  bool shares_filters_ = shape_.tiles > 128;
  int64_t slice_ = shares_filters_ ? inputs_ : divide_up(inputs_, divide_up(inputs_, 128));
  int64_t made_pitch_ = slice_ * panel_ + 16,
          made_size_ = (made_points + (filters_.is_narrow() ? taps : 0)) * made_pitch_;
  kernel::View shared_filters_;
  Output output_;
  Operations direct_;
  std::vector<float> zeros_;
  int threads_;
  int64_t blocks_, panels_;
  int64_t block_at_, inputs_at_, sums_at_, filters_at_ = 0;  // in scratch memory
};

bool may_use_winograd(const Convolution& step) {
  constexpr int64_t fewest_channels = 16;
  const Shape& sizes = step.weight.sizes;
  const auto is_plain = [](const op::Window& window) { return window.stride == 1 && window.dilation == 1; };
  return narrow_kernel(step.x.dtype) == nullptr && step.attributes.groups == 1 &&
         !step.attributes.transposed && sizes.size() == 4 && sizes[2] == 3 && sizes[3] == 3 &&
         std::ranges::all_of(step.attributes.windows, is_plain) &&
         provably_at_most(fewest_channels, min(sizes[0], sizes[1]));
}

}  // namespace

bool add_winograd(Pipeline& pipeline, const Convolution& step, const Output& output) {
  // With fewer tiles, reading the larger filters takes longer than the products that they save. Threads that
  // share a panel each read them, so they need more.
  constexpr int64_t fewest_tiles = 16;
  if (!may_use_winograd(step)) return false;
  const Geometry shape(step);
  const int64_t blocks = divide_up(pipeline.threads, divide_up(shape.out[1], primitives().panel));
  if (shape.tiles < fewest_tiles * std::min<int64_t>(blocks, 3)) return false;
  Panels filters(right_operand(filter_matrices(step, 1), false), pipeline);
  if (!filters.is_packed()) return false;
  pipeline.add(std::make_unique<WinogradOperation>(pipeline, step, std::move(filters), output));
  return true;
}

}  // namespace kilnrt::cpu
