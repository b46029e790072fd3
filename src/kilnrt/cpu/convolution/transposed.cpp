// Transposed convolution. Each input pixel is multiplied by each tap, and the products are added where
// they fall. That multiplies no zeros, and a strip of the result at a time keeps the sums in the cache.
#include <cstring>
#include <ranges>

#include "kilnrt/cpu/convolution/convolution.h"
#include "kilnrt/cpu/convolution/lines.h"

namespace kilnrt::cpu {
namespace {

using kernel::Convolution;
using kernel::View;

// How many neighbouring taps make one matrix. Where a tap has too few outputs to fill a panel, all those of
// a line do, since their products lie side by side in the result too.
int64_t joined_taps(const Convolution& step) {
  const bool joins =
      step.attributes.windows.back().dilation == 1 && group_sizes_of(step).outputs < primitives().panel;
  return joins ? step.weight.sizes.back().value() : 1;
}

// Enough that a tap meets about a hundred input pixels in a strip, if their sums fit the second-level cache.
int64_t strip_pixels(const Convolution& step) {
  const int64_t most = (1 << 16) / std::min<int64_t>(group_sizes_of(step).outputs, primitives().panel);
  int64_t pixels = 96;
  for (const op::Window& window : step.attributes.windows)
    pixels = std::min(pixels * std::min(window.stride.value(), most), most);
  return pixels;
}

// A task is a strip of the result, for up to a panel of one group's channels.
class TransposedOperation : public Operation {
 public:
  TransposedOperation(const Convolution& step, View x, Panels filters, const Output& output, int threads)
      : x_(std::move(x)),
        filters_(std::move(filters)),
        output_(output),
        sources_(lines_under_windows(step)),
        group_(group_sizes_of(step)),
        stride_(step.attributes.windows.back().stride.value()),
        dilation_(step.attributes.windows.back().dilation.value()),
        before_(step.attributes.windows.back().before.value()),
        taps_(step.weight.sizes.back().value()),
        filter_lines_(count_of({step.weight.sizes.begin() + 2, step.weight.sizes.end() - 1}).value()),
        joined_(joined_taps(step)),
        in_width_(step.x.sizes.back().value()),
        in_channels_(step.x.sizes[1].value()),
        out_width_(step.out.sizes.back().value()),
        panels_(step.attributes.groups * group_panels_),
        threads_(team_for(static_cast<double>(count_of(step.x.sizes).value() * filter_lines_ * taps_) *
                                  static_cast<double>(group_.outputs) / simd_.lanes +
                              static_cast<double>(count_of(step.out.sizes).value()) / 4,
                          threads)),
        strips_(step, strip_pixels(step), strip_pixels(step), panels_ % threads_ == 0 ? 1 : threads_),
        // Threads share the smaller operand and divide the larger.
        is_panel_major_(count_of(step.weight.sizes).value() > count_of(step.x.sizes).value()) {
    const int64_t lines = strips_.most_lines(), width = strips_.most_width();
    const int64_t rows = lines * std::min(in_width_, (width + joined_) / stride_ + 1);
    reserve(needs.per_thread, output_.scratch_size());
    block_at_ = reserve(needs.per_thread, output_.block_size(finished_at_once));
    filters_at_ = reserve(needs.per_thread, filters_.scratch_size(group_.inputs));
    offsets_at_ = reserve(needs.per_thread, rows * sizeof(int64_t));
    products_at_ = reserve(needs.per_thread, rows * simd_.panel * sizeof(float));
    sums_at_ = reserve(needs.per_thread, lines * (width + 2 * margin_) * pitch_ * sizeof(float));
  }

  void run(const Context& context) override {
    const int64_t strips = strips_.count();
    parallel_for(threads_, strips * panels_, [&](int64_t i, int thread) {
      const int64_t panel = is_panel_major_ ? i / strips : i % panels_;
      const Task task = {context, context.scratch_of(thread),
                         strips_[is_panel_major_ ? i % strips : i / panels_], panel / group_panels_,
                         panel % group_panels_ * simd_.panel};
      std::memset(sums_of(task, task.strip.first_line, task.strip.begin - margin_), 0,
                  (task.strip.last_line - task.strip.first_line) * (task.strip.width() + 2 * margin_) *
                      pitch_ * sizeof(float));
      for (int64_t filter_line = 0; filter_line < filter_lines_; ++filter_line) {
        for (int64_t tap = 0; tap < taps_; tap += joined_) add_products(task, filter_line, tap);
      }
      write(task);
    });
  }

 private:
  static constexpr int64_t finished_at_once = 128;  // pixels

  struct Task {
    const Context& context;
    char* scratch;
    Strip strip;
    int64_t group, column;  // within the group
  };

  // The input pixels of each line whose products with one tap fall in a strip.
  struct Run {
    int64_t filter_line;
    int64_t first, count;
    int64_t target;  // where the first falls
  };

  float* sums_of(const Task& task, int64_t line, int64_t pixel) const {
    const int64_t start = (line - task.strip.first_line) * (task.strip.width() + 2 * margin_) + margin_;
    return reinterpret_cast<float*>(task.scratch + sums_at_) + (start + pixel - task.strip.begin) * pitch_;
  }

  int64_t source_of(int64_t line, int64_t filter_line) const {
    return sources_[line * filter_lines_ + filter_line];
  }

  // The first input pixel for which `pixel * stride` is at least `position`.
  int64_t first_input_from(int64_t position) const {
    return std::min(divide_up(std::max<int64_t>(position, 0), stride_), in_width_);
  }

  void add_products(const Task& task, int64_t filter_line, int64_t tap) const {
    const Strip& strip = task.strip;
    const int64_t shift = tap * dilation_ - before_;
    const int64_t first = first_input_from(strip.begin - shift - margin_),
                  count = first_input_from(strip.end - shift) - first;
    const Run run = {filter_line, first, count, first * stride_ + shift};
    const auto lines = std::views::iota(strip.first_line, strip.last_line);
    if (count == 0 ||
        std::ranges::all_of(lines, [&](int64_t line) { return source_of(line, filter_line) < 0; }))
      return;
    Block block = {
        .a = reinterpret_cast<const float*>(task.context.address_of(x_)) + task.group * group_.inputs,
        .rows = 0,
        .depth = group_.inputs};

    const int64_t matrices = filter_lines_ * taps_ / joined_, matrix = (filter_line * taps_ + tap) / joined_;
    const int64_t end = joined_ > 1 ? filters_.matrix().columns : task.column + 1;
    for (int64_t column = task.column; column < end; column += simd_.panel) {
      check_stop();
      const Panels::Part part = {task.group * matrices + matrix, column, 0, group_.inputs};
      Panels::Part next = part;
      if (column + simd_.panel < end) {
        next.column += simd_.panel;
      } else if (matrix + 1 < matrices) {
        next = {part.batch + 1, task.column, 0, part.depth};
      }
      const std::span<const char> upcoming = filters_.packed_part(task.context, next);
      block.b = filters_.part(task.context, task.scratch + filters_at_, part);
      block.columns = filters_.columns_from(column);
      block.upcoming = upcoming.data();
      block.upcoming_size = std::ssize(upcoming);
      // Joined taps make the products of neighbouring pixels overlap, so those take turns.
      const int64_t turns = divide_up(block.columns, stride_ * pitch_);
      if (count >= 2 * turns * simd_.strip) {
        add_line_by_line(task, run, column - task.column, block, turns);
      } else {
        add_all_lines(task, run, column - task.column, block);
      }
    }
  }

  // Straight from registers.
  void add_line_by_line(const Task& task, const Run& run, int64_t column, Block block, int64_t turns) const {
    const float* x = block.a;
    block.a_pitch = turns * in_channels_;
    for (int64_t line = task.strip.first_line; line < task.strip.last_line; ++line) {
      const int64_t source = source_of(line, run.filter_line);
      for (int64_t turn = 0; source >= 0 && turn < turns; ++turn) {
        block.a = x + (source * in_width_ + run.first + turn) * in_channels_;
        block.rows = divide_up(run.count - turn, turns);
        block.sink = {sums_of(task, line, run.target + turn * stride_) + column, turns * stride_ * pitch_,
                      true};
        simd_.multiply(block);
        block.upcoming = nullptr;
      }
    }
  }

  // Short lines would leave the registers half empty, so they are multiplied together and added afterwards.
  void add_all_lines(const Task& task, const Run& run, int64_t column, Block block) const {
    auto* offsets = reinterpret_cast<int64_t*>(task.scratch + offsets_at_);
    block.row_offsets = offsets;
    block.sink = {reinterpret_cast<float*>(task.scratch + products_at_), simd_.panel};
    for (int64_t line = task.strip.first_line; line < task.strip.last_line; ++line) {
      const int64_t source = source_of(line, run.filter_line);
      for (int64_t i = 0; source >= 0 && i < run.count; ++i)
        offsets[block.rows++] = (source * in_width_ + run.first + i) * in_channels_;
    }
    simd_.multiply(block);
    Grid from = {task.scratch + products_at_, simd_.panel * float_size, float_size};
    for (int64_t line = task.strip.first_line; line < task.strip.last_line; ++line) {
      if (source_of(line, run.filter_line) < 0) continue;
      float* to = sums_of(task, line, run.target) + column;
      add_({reinterpret_cast<char*>(to), stride_ * pitch_ * float_size, float_size}, from, run.count,
           block.columns);
      from.data += run.count * from.pitch;
    }
  }

  void write(const Task& task) const {
    const int64_t column = task.group * group_.outputs + task.column,
                  columns = std::min(pitch_, group_.outputs - task.column);
    for (int64_t line = task.strip.first_line; line < task.strip.last_line; ++line) {
      for (int64_t pixel = task.strip.begin; pixel < task.strip.end; pixel += finished_at_once) {
        const int64_t row = line * out_width_ + pixel,
                      rows = std::min(finished_at_once, task.strip.end - pixel);
        const Sink sink = output_.sink(task.context, task.scratch + block_at_, row, column);
        simd_.drain_rows(sums_of(task, line, pixel), pitch_, rows, columns, sink);
        output_.finish(task.context, task.scratch, sink, {{row, column}, {row + rows, column + columns}});
      }
    }
  }

  static constexpr int64_t float_size = sizeof(float);
  const Primitives& simd_ = primitives();
  const Merge add_ = simd_.merge(Fn::add);
  View x_;
  Panels filters_;
  Output output_;
  Sizes sources_;
  GroupSizes group_;
  int64_t stride_, dilation_, before_, taps_;  // along a line
  int64_t filter_lines_, joined_;
  int64_t in_width_, in_channels_, out_width_;
  int64_t pitch_ = std::min<int64_t>(group_.outputs, simd_.panel);  // from one pixel's sums to the next's
  int64_t margin_ = joined_ - 1;  // pixels on each side of a strip, where joined taps may spill
  int64_t group_panels_ = divide_up(group_.outputs, simd_.panel), panels_;
  int threads_;
  Strips strips_;
  bool is_panel_major_;
  int64_t block_at_, filters_at_, offsets_at_, products_at_, sums_at_;  // in scratch memory
};

}  // namespace

View tap_matrices(const Convolution& step) {
  const auto [inputs, outputs] = group_sizes_of(step);
  const View& weight = step.weight;
  const int64_t taps = count_of({weight.sizes.begin() + 2, weight.sizes.end()}).value(),
                joined = joined_taps(step);
  return {weight.buffer,
          weight.dtype,
          weight.offset,
          {step.attributes.groups, taps / joined, inputs, joined * outputs},
          {inputs * taps * outputs, joined * outputs, taps * outputs, 1}};
}

void add_transposed(Pipeline& pipeline, const Convolution& step, const Output& output) {
  View x = pipeline.widened(channels_last(step.x));
  Panels filters(right_operand(tap_matrices(step), false), pipeline);
  pipeline.add(std::make_unique<TransposedOperation>(step, std::move(x), std::move(filters), output,
                                                     pipeline.threads));
}

}  // namespace kilnrt::cpu
