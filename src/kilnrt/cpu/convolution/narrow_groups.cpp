// Depthwise convolutions, and others whose groups are so narrow that a vector spans several. They read
// the input where it lies, a line at a time.
#include <numeric>

#include "kilnrt/cpu/convolution/convolution.h"
#include "kilnrt/cpu/convolution/lines.h"

namespace kilnrt::cpu {
namespace {

using kernel::Convolution;
using kernel::View;

// The channels of the result as vectors, by panel. Each is as wide as one vector of inputs allows.
std::vector<std::vector<GroupVector>> cut_vectors(const GroupSizes& group, int64_t channels) {
  const int64_t lanes = primitives().lanes, panel = primitives().panel;
  std::vector<std::vector<GroupVector>> panels(divide_up(channels, panel));
  for (int64_t channel = 0; channel < channels; ++channel) {
    std::vector<GroupVector>& vectors = panels[channel / panel];
    const int64_t input = channel / group.outputs * group.inputs;
    if (vectors.empty() || vectors.back().count == lanes ||
        input + group.inputs > vectors.back().first_input + lanes)
      vectors.push_back({.column = channel % panel, .first_input = input});
    GroupVector& vector = vectors.back();
    vector.picks[vector.count++] = static_cast<int32_t>(input - vector.first_input);
    vector.input_count = input + group.inputs - vector.first_input;
  }
  return panels;
}

// The taps that reach one of every `period` pixels along a line, as an ordinary convolution. There is one
// phase unless the step is transposed.
struct Phase {
  int64_t first_tap, tap_step, taps;
  int64_t stride, dilation, before;
};

std::vector<Phase> phases_of(const Convolution& step) {
  const op::Window& window = step.attributes.windows.back();
  const int64_t stride = window.stride.value(), dilation = window.dilation.value(),
                before = window.before.value();
  const int64_t taps = step.weight.sizes.back().value();
  if (!step.attributes.transposed) return {{0, 1, taps, stride, dilation, before}};
  // The last tap meets the first input pixel.
  const int64_t apart = stride / std::gcd(stride, dilation);
  std::vector<Phase> phases(std::min(stride, step.out.sizes.back().value()),
                            {0, -apart, 0, 1, apart * dilation / stride, 0});
  for (int64_t tap = 0; tap < taps; ++tap) {
    const int64_t reach = tap * dilation - before, pixel = (reach % stride + stride) % stride;
    if (pixel >= std::ssize(phases)) continue;
    Phase& phase = phases[pixel];
    phase.first_tap = tap;
    phase.before = (reach - pixel) / stride;
    ++phase.taps;
  }
  return phases;
}

// A task is a strip of the result, for one panel of channels.
class NarrowGroupsOperation : public Operation {
 public:
  NarrowGroupsOperation(const Convolution& step, View x, Panels filters, const Output& output, int threads)
      : x_(std::move(x)),
        filters_(std::move(filters)),
        output_(output),
        sources_(lines_under_windows(step)),
        phases_(phases_of(step)),
        taps_(step.weight.sizes.back().value()),
        pixels_(step.out.sizes.back().value()),
        threads_(team_for(
            static_cast<double>(count_of(step.out.sizes).value() * (filters_.matrix().depth + 8)) / 16,
            threads)),
        strips_(step, 128, 512, threads_) {
    const GroupSizes group = group_sizes_of(step);
    line_ = {.row_count = filters_.matrix().depth / group.inputs / taps_,
             .width = step.x.sizes.back().value(),
             .pixel_pitch = step.x.sizes[1].value()};
    groups_ = {.inputs = group.inputs, .is_padded = !step.attributes.transposed};
    if (step.attributes.transposed || group.inputs > 1 || group.outputs > 1)
      vectors_ = cut_vectors(group, filters_.matrix().columns);

    reserve(needs.per_thread, output_.scratch_size());
    block_at_ = reserve(needs.per_thread, output_.block_size(strips_.most_lines() * strips_.most_width()));
    filters_at_ = reserve(needs.per_thread, filters_.scratch_size(filters_.matrix().depth));
    rows_at_ = reserve(needs.per_thread, line_.row_count * sizeof(float*));
  }

  void run(const Context& context) override {
    const int64_t panels = divide_up(filters_.matrix().columns, simd_.panel);
    parallel_for(threads_, strips_.count() * panels, [&](int64_t i, int thread) {
      run_task(context, context.scratch_of(thread), strips_[i / panels], i % panels * simd_.panel);
    });
  }

 private:
  void run_task(const Context& context, char* scratch, const Strip& strip, int64_t channel) const {
    const int64_t first = strip.first_line * pixels_ + strip.begin, period = std::ssize(phases_);
    const auto* x = reinterpret_cast<const float*>(context.address_of(x_)) + (vectors_.empty() ? channel : 0);
    const auto* weights = static_cast<const float*>(
        filters_.part(context, scratch + filters_at_, {0, channel, 0, filters_.matrix().depth}));
    auto* rows = reinterpret_cast<const float**>(scratch + rows_at_);
    const Sink sink = output_.sink(context, scratch + block_at_, first, channel);
    Sweep sweep = line_;
    sweep.rows = rows;
    sweep.channels = filters_.columns_from(channel);
    sweep.weight_pitch = padded_width(sweep.channels);
    Groups groups = groups_;
    const int64_t tap_pitch = groups.inputs * sweep.weight_pitch;
    groups.row_pitch = taps_ * tap_pitch;

    for (int64_t line = strip.first_line; line < strip.last_line; ++line) {
      for (int64_t i = 0; i < sweep.row_count; ++i) {
        const int64_t source = sources_[line * sweep.row_count + i];
        rows[i] = source < 0 ? nullptr : x + source * sweep.width * sweep.pixel_pitch;
      }
      for (int64_t pixel = strip.begin; pixel < std::min(strip.end, strip.begin + period); ++pixel) {
        const Phase& phase = phases_[pixel % period];
        sweep.taps = phase.taps;
        sweep.stride = phase.stride;
        sweep.dilation = phase.dilation;
        sweep.before = phase.before - pixel / period * phase.stride;
        sweep.pixels = divide_up(strip.end - pixel, period);
        sweep.weights = weights + phase.first_tap * tap_pitch;
        sweep.sink = rows_of(sink, line * pixels_ + pixel - first, period);
        groups.tap_pitch = phase.tap_step * tap_pitch;
        if (vectors_.empty()) {
          simd_.sweep(sweep);
        } else {
          for (const GroupVector& vector : vectors_[channel / simd_.panel])
            simd_.sweep_groups(sweep, groups, vector);
        }
      }
    }
    output_.finish(
        context, scratch, sink,
        {{first, channel}, {(strip.last_line - 1) * pixels_ + strip.end, channel + sweep.channels}});
  }

  // Every `period`th row from `first` on.
  static Sink rows_of(Sink sink, int64_t first, int64_t period) {
    sink.c += first * sink.pitch;
    if (sink.addend) sink.addend += first * sink.addend_pitch;
    sink.pitch *= period;
    sink.addend_pitch *= period;
    return sink;
  }

  const Primitives& simd_ = primitives();
  View x_;
  Panels filters_;
  Output output_;
  Sizes sources_;
  std::vector<Phase> phases_;
  int64_t taps_, pixels_;  // along a line
  int threads_;
  Strips strips_;
  Sweep line_;  // what all lines have in common
  Groups groups_;
  std::vector<std::vector<GroupVector>> vectors_;  // none for a plain depthwise convolution
  int64_t block_at_, filters_at_, rows_at_;        // in scratch memory
};

// The few weights of a transposed step are copied on each call, into the matrix of an ordinary one.
View untransposed_filters(Pipeline& pipeline, const Convolution& step) {
  const auto [inputs, outputs] = group_sizes_of(step);
  const View& weight = step.weight;
  const Expr taps = count_of({weight.sizes.begin() + 2, weight.sizes.end()});
  View matrix = pipeline.copy({weight.buffer,
                               weight.dtype,
                               weight.offset,
                               {taps, inputs, step.attributes.groups, outputs},
                               {outputs, taps * outputs, taps * inputs * outputs, 1}},
                              DType::f32);
  matrix.sizes = {taps * inputs, step.out.sizes[1]};
  matrix.strides = dense_strides(matrix.sizes);
  return matrix;
}

}  // namespace

bool has_narrow_groups(const Convolution& step) {
  const auto [inputs, outputs] = group_sizes_of(step);
  return step.x.dtype != DType::i8 && step.attributes.groups > 1 && outputs < primitives().lanes &&
         inputs > 0 && 2 * inputs <= primitives().lanes;
}

void add_narrow_groups(Pipeline& pipeline, const Convolution& step, const Output& output) {
  View x = pipeline.widened(channels_last(step.x));
  const View matrix =
      step.attributes.transposed ? untransposed_filters(pipeline, step) : filter_matrices(step, 1);
  Panels filters(right_operand(matrix, false), pipeline);
  pipeline.add(std::make_unique<NarrowGroupsOperation>(step, std::move(x), std::move(filters), output,
                                                       pipeline.threads));
}

}  // namespace kilnrt::cpu
