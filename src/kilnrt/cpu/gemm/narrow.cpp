// Products whose operands stay bfloat16 or int8. A thread gathers a block of rows side by side, as tiles want
// them, and multiplies that by panel after panel. Sums stay in registers over the whole depth.
#include <utility>

#include "kilnrt/cpu/gemm/row_blocks.h"

namespace kilnrt::cpu {
namespace {

// A task is a block of rows times one panel of columns.
class NarrowGemmOperation : public Operation {
 public:
  NarrowGemmOperation(Pipeline& pipeline, Gemm gemm, Output output)
      : gemm_(std::move(gemm)), b_(gemm_.b, pipeline), output_(std::move(output)) {
    cut_tasks(pipeline.threads);
    if (gemm_.group_ends) groups_.emplace(pipeline, gemm_, block_rows_);
    reserve(needs.per_thread, output_.scratch_size());
    sums_at_ = reserve(needs.per_thread, kernel_.strip * panel_ * sizeof(float));
    notes_at_ = reserve(needs.per_thread, narrow_notes_size);
    rows_at_ = reserve(needs.per_thread, round_up(block_rows_, kernel_.strip) * pitch_);
    b_at_ = reserve(needs.per_thread, b_.scratch_size(b_.is_narrow() ? widened_depth : depth_));
    pairs_at_ = reserve(needs.per_thread, b_.is_narrow() ? units_ * panel_ * 4 : 0);
  }

  void run(const Context& context) override {
    const auto listed = groups_ ? groups_->cut(context) : std::span<const RowBlock>();
    const int64_t blocks = groups_ ? std::ssize(listed) : std::ssize(gemm_.batches) * blocks_;
    in_parallel(threads_, blocks * panels_, [&](Worker& worker) {
      char* scratch = context.scratch_of(worker.number);
      const NarrowKernelInUse in_use(kernel_);
      int64_t gathered = -1;
      worker.each([&](int64_t i) {
        const int64_t block = i / panels_;
        const Task task = {groups_ ? listed[block] : even_block(block), i % panels_ * panel_};
        if (std::exchange(gathered, block) != block) gather(context, scratch, task);
        multiply(context, scratch, task);
      });
    });
  }

 private:
  static constexpr int64_t widened_depth = 64;

  struct Task : RowBlock {
    int64_t column;
  };

  // Taller blocks read the weights less often, but threads that share a block each gather it.
  void cut_tasks(int threads) {
    const int64_t batches = std::ssize(gemm_.batches), panel_size = units_ * panel_ * 4;
    const auto row_cycles =
        static_cast<double>(units_ * panel_) / kernel_.rate + static_cast<double>(panel_) / 2;
    const double weight_cycles = static_cast<double>(panel_size) / (streams_a_ && !b_.is_narrow() ? 32 : 8);
    threads_ = team_for(static_cast<double>(batches * panels_) *
                            (static_cast<double>(gemm_.typical_rows()) * row_cycles + weight_cycles),
                        threads);
    const int64_t step = kernel_.strip / 2, most = std::clamp<int64_t>((1 << 19) / pitch_, 2 * step, 256);
    double least = 0;
    for (int64_t rows = step; rows <= most && rows - step < gemm_.rows; rows += step) {
      const int64_t tasks = divide_up(batches * divide_up(gemm_.rows, rows) * panels_, threads_);
      const int64_t gathers = divide_up(tasks, panels_) + (panels_ % tasks != 0 && tasks % panels_ != 0);
      const int64_t paid_rows = rows + rows % kernel_.strip / 2;
      const double cycles =
          static_cast<double>(tasks) * (static_cast<double>(paid_rows) * row_cycles + weight_cycles + 200) +
          static_cast<double>(gathers * rows * pitch_) / 8;
      if (rows > step && cycles >= least) continue;
      least = cycles;
      block_rows_ = rows;
    }
    blocks_ = divide_up(gemm_.rows, block_rows_);
  }

  RowBlock even_block(int64_t number) const {
    const int64_t first = number % blocks_ * block_rows_;
    return {number / blocks_, first, std::min(block_rows_, gemm_.rows - first)};
  }
  const char* a_of(const Context& context, const Task& task) const {
    return context.address_of(gemm_.a) + gemm_.batches[task.batch].a_offset * size_;
  }

  void gather(const Context& context, char* scratch, const Task& task) const {
    kernel_.gather({.from = a_of(context, task) + task.first * gemm_.a_pitch * size_,
                    .size = size_,
                    .row_offsets = gemm_.row_offsets.empty() ? nullptr : &gemm_.row_offsets[task.first],
                    .pitch = gemm_.a_pitch,
                    .taps = gemm_.taps.data(),
                    .tap_count = std::ssize(gemm_.taps),
                    .length = depth_ / std::ssize(gemm_.taps),
                    .rows = task.rows,
                    .to = scratch + rows_at_,
                    .to_pitch = pitch_});
  }

  // Weights that are narrower still become bfloat16, a panel at a time.
  const char* panel_of(const Context& context, char* scratch, const Task& task) const {
    if (!b_.is_narrow())
      return static_cast<const char*>(
          b_.part(context, scratch + b_at_, {task.batch, task.column, 0, depth_}));
    const int64_t width = padded_width(b_.columns_from(task.column));
    for (int64_t k = 0; k < depth_; k += widened_depth) {
      const Panels::Part part = {task.batch, task.column, k, std::min(widened_depth, depth_ - k)};
      primitives().pair_rows(static_cast<const float*>(b_.part(context, scratch + b_at_, part)), part.depth,
                             width, scratch + pairs_at_ + k * width * size_);
    }
    return scratch + pairs_at_;
  }

  // The next panel, or else this task's share of the next block's rows.
  std::span<const char> upcoming_after(const Context& context, const Task& task) const {
    if (!streams_a_)
      return b_.packed_part(context, {task.batch, (task.column / panel_ + 1) % panels_ * panel_, 0, depth_});
    const auto start_of = [&](int64_t block) {
      return gemm_.taps.back() + gemm_.offset_of(std::min(task.first + block * block_rows_, gemm_.rows - 1));
    };
    const int64_t share = std::max<int64_t>(start_of(2) - start_of(1), 0) * size_ / panels_;
    return {a_of(context, task) + start_of(1) * size_ + task.column / panel_ * share,
            static_cast<size_t>(share)};
  }

  void multiply(const Context& context, char* scratch, const Task& task) const {
    const int64_t rows = task.rows, strips = divide_up(rows, kernel_.strip);
    const std::span<const char> upcoming = upcoming_after(context, task);
    NarrowBlock block = {.a_pitch = pitch_,
                         .b = panel_of(context, scratch, task),
                         .depth = units_,
                         .columns = b_.columns_from(task.column),
                         .sums = scratch + sums_at_,
                         .sum_pitch = panel_ * 4,
                         .notes = scratch + notes_at_,
                         .upcoming_size = std::ssize(upcoming) / strips};
    const Gemm::Batch& batch = gemm_.batches[task.batch];
    for (int64_t strip = 0; strip < strips; ++strip) {
      const int64_t first = strip * kernel_.strip;
      block.a = scratch + rows_at_ + first * pitch_;
      block.rows = std::min<int64_t>(kernel_.strip, rows - first);
      block.is_new = strip == 0;
      block.upcoming = upcoming.empty() ? block.a : upcoming.data() + strip * block.upcoming_size;
      kernel_.multiply(block);
      const int64_t row = batch.row + task.first + first, column = batch.column + task.column;
      const bool is_last = task.column + panel_ >= b_.matrix().columns;
      output_.drain(context, scratch, scratch + sums_at_,
                    {{row, column}, {row + block.rows, column + block.columns}},
                    is_last ? Output::Ahead{block_rows_, -task.column} : Output::Ahead{0, panel_});
    }
  }

  Gemm gemm_;
  Panels b_;
  Output output_;
  const NarrowKernel& kernel_ = *narrow_kernel(gemm_.a.dtype);
  const int64_t panel_ = primitives().panel, size_ = size_of(gemm_.a.dtype);
  const int64_t depth_ = gemm_.b.depth(), units_ = divide_up(depth_ * size_, 4);
  // Of gathered rows. An odd number of lines spreads them over the sets of the cache.
  const int64_t pitch_ = (divide_up(units_ * 4, cache_line) * kernel_.expansion | 1) * cache_line;
  const int64_t panels_ = divide_up(b_.matrix().columns, panel_);
  const bool streams_a_ =
      !gemm_.group_ends && packed_size(b_.matrix()) <= 1 << 18;  // as the weights stay in the cache
  std::optional<GroupBlocks> groups_;
  int threads_ = 1;
  int64_t block_rows_ = 0, blocks_ = 0;
  int64_t sums_at_, notes_at_, rows_at_, b_at_, pairs_at_;  // in scratch memory
};

}  // namespace

void add_narrow_gemm(Pipeline& pipeline, Gemm gemm, Output output) {
  pipeline.add(std::make_unique<NarrowGemmOperation>(pipeline, std::move(gemm), std::move(output)));
}

}  // namespace kilnrt::cpu
