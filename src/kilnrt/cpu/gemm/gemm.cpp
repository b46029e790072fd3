#include "kilnrt/cpu/gemm/gemm.h"

#include "kilnrt/cpu/gemm/row_blocks.h"

namespace kilnrt::cpu {
namespace {

// The part of a panel that is in use, and the next part, both stay in the second-level cache.
constexpr int64_t slice_depth = 512;

// A task is a block of rows times one panel of columns. A thread's tasks mostly follow one another, so it
// fetches the weights of the next while it computes.
class GemmOperation : public Operation {
 public:
  GemmOperation(Pipeline& pipeline, Gemm gemm, Output output)
      : gemm_(std::move(gemm)), b_(gemm_.b, pipeline), output_(std::move(output)) {
    cut_slices();
    cut_tasks(pipeline.threads);
    const int64_t most_rows = divide_up(gemm_.rows, blocks_);
    if (gemm_.group_ends) groups_.emplace(pipeline, gemm_, most_rows);
    reserve(needs.per_thread, output_.scratch_size());
    block_at_ = reserve(needs.per_thread, output_.block_size(most_rows));
    b_at_ = reserve(needs.per_thread, b_.scratch_size(slices_[0].tap_count * slices_[0].depth));
  }

  void run(const Context& context) override {
    const auto listed = groups_ ? groups_->cut(context) : std::span<const RowBlock>();
    const int64_t count = (groups_ ? std::ssize(listed) : std::ssize(gemm_.batches) * blocks_) * panels_;
    const auto task_at = [&](int64_t i) {
      return groups_ ? Task{listed[i / panels_], i % panels_ * simd_.panel} : task(i);
    };
    parallel_for(threads_, count, [&](int64_t i, int thread) {
      run_task(context, context.scratch_of(thread), task_at(i),
               task_at(count > threads_ ? std::min(i + 1, count - 1) : i));
    });
  }

 private:
  // Whole taps, or a part of one.
  struct Slice {
    int64_t tap, tap_count;
    int64_t start, depth;  // within each tap
    int64_t b_row;
  };

  struct Task : RowBlock {
    int64_t column;
  };

  bool are_few(int64_t rows) const {
    return b_.is_narrow() && rows <= few_rows && gemm_.taps.size() == 1 && gemm_.taps[0] == 0;
  }

  void cut_slices() {
    const int64_t taps = std::ssize(gemm_.taps), depth = gemm_.b.depth() / taps;
    // Weights that are widened for a short block had better stay in the first-level cache.
    const int64_t rows = gemm_.typical_rows();
    const int64_t deepest = b_.is_narrow() && !are_few(rows) && rows <= 48 ? 4096 / simd_.panel : slice_depth;
    const auto even_step = [](int64_t total, int64_t most) {
      return divide_up(total, divide_up(total, most));
    };
    if (depth == 0) return slices_.push_back({});
    const int64_t tap_step = even_step(taps, std::max<int64_t>(deepest / depth, 1));
    const int64_t step = round_up(even_step(depth, deepest), 2);  // for int4
    for (int64_t tap = 0; tap < taps; tap += tap_step) {
      for (int64_t start = 0; start < depth; start += step) {
        slices_.push_back(
            {tap, std::min(tap_step, taps - tap), start, std::min(step, depth - start), tap * depth + start});
      }
    }
  }

  void cut_tasks(int threads) {
    const Matrix& matrix = b_.matrix();
    const int64_t rows = gemm_.rows, batches = std::ssize(gemm_.batches);
    const auto elements = static_cast<double>(batches * matrix.columns * (matrix.depth + 8));
    threads_ =
        team_for(elements * static_cast<double>(gemm_.typical_rows() + 8) / (2.0 * simd_.lanes), threads);
    panels_ = divide_up(matrix.columns, simd_.panel);
    // Threads share the smaller operand and divide the larger.
    panel_major_ = gemm_.group_ends || matrix.columns * std::ssize(gemm_.taps) > rows;
    batches_share_rows_ =
        !panel_major_ && batches > 1 && gemm_.batches[1].row == 0 && batches * packed_size(matrix) <= 1 << 19;
    streams_a_ = !panel_major_ && packed_size(matrix) <= 1 << 19;
    const int64_t strips = divide_up(rows, simd_.strip), most = panel_major_ || !b_.is_packed() ? 48 : 16;
    const auto is_even = [&](int64_t blocks) {
      const int64_t tasks = batches * blocks * panels_;
      return tasks % threads_ == 0 || tasks > int64_t{32} * threads_;
    };
    blocks_ = divide_up(strips, most);
    while (!is_even(blocks_) && strips >= 4 * (blocks_ + 1)) ++blocks_;
    is_brief_ = threads_ > 1 && strips > 2 && batches * blocks_ * panels_ <= int64_t{2} * threads_;
  }

  Task task(int64_t number) const {
    const auto make = [&](int64_t batch, int64_t block, int64_t panel) {
      const int64_t first = gemm_.rows * block / blocks_;
      return Task{{batch, first, gemm_.rows * (block + 1) / blocks_ - first}, panel * simd_.panel};
    };
    if (batches_share_rows_) {
      const int64_t batches = std::ssize(gemm_.batches);
      return make(number / panels_ % batches, number / panels_ / batches, number % panels_);
    }
    const int64_t batch = number / (blocks_ * panels_), within = number % (blocks_ * panels_);
    if (panel_major_) return make(batch, within % blocks_, within / blocks_);
    return make(batch, within / panels_, within % panels_);
  }

  static Panels::Part part_of(const Task& task, const Slice& slice) {
    return {task.batch, task.column, slice.b_row, slice.tap_count * slice.depth};
  }

  // The share of the next block's rows that is fetched during this slice of this task.
  std::span<const char> next_rows(const float* a, const Task& task, int64_t slice) const {
    if (task.first + task.rows == gemm_.rows) return {};
    const auto start_of = [&](int64_t blocks_on) {
      const int64_t row = std::min(task.first + blocks_on * task.rows, gemm_.rows - 1);
      return gemm_.taps.back() + gemm_.offset_of(row);
    };
    const int64_t start = start_of(1), slices = std::ssize(slices_);
    const int64_t share = std::max<int64_t>(start_of(2) - start, 0) / (panels_ * slices);
    const float* from = a + start + (task.column / simd_.panel * slices + slice) * share;
    return {reinterpret_cast<const char*>(from), share * sizeof(float)};
  }

  void run_task(const Context& context, char* scratch, const Task& task, const Task& next) const {
    const Gemm::Batch& batch = gemm_.batches[task.batch];
    const int64_t first = task.first;
    const int64_t row = batch.row + first, column = batch.column + task.column;
    const auto* a = reinterpret_cast<const float*>(context.address_of(gemm_.a)) + batch.a_offset;
    const Sink sink = output_.sink(context, scratch + block_at_, row, column);

    Block block = {.a_pitch = gemm_.a_pitch};
    block.rows = task.rows;
    block.rows_are_cold = is_brief_;
    block.columns = b_.columns_from(task.column);
    if (!gemm_.row_offsets.empty()) block.row_offsets = &gemm_.row_offsets[first];
    for (size_t i = 0; i < slices_.size(); ++i) {
      if (i % 64 == 63) check_stop();
      const Slice& slice = slices_[i];
      const bool is_last = i + 1 == slices_.size();
      block.a = a + first * gemm_.a_pitch + slice.start;
      block.taps = &gemm_.taps[slice.tap];
      block.tap_count = slice.tap_count;
      block.depth = slice.depth;
      block.sink = is_last ? sink : Sink{sink.c, sink.pitch};
      block.sink.accumulates = i > 0;
      if (are_few(task.rows) && block.columns == simd_.panel) {
        simd_.multiply_few(block, b_.narrow_part(context, scratch + b_at_, part_of(task, slice)));
        continue;
      }
      block.b = b_.part(context, scratch + b_at_, part_of(task, slice));
      const auto upcoming = streams_a_ ? next_rows(a, task, i)
                                       : b_.packed_part(context, is_last ? part_of(next, slices_[0])
                                                                         : part_of(task, slices_[i + 1]));
      block.upcoming = upcoming.data();
      block.upcoming_size = std::ssize(upcoming);
      simd_.multiply(block);
    }
    output_.finish(context, scratch, sink, {{row, column}, {row + block.rows, column + block.columns}});
  }

  const Primitives& simd_ = primitives();
  Gemm gemm_;
  Panels b_;
  Output output_;

  std::optional<GroupBlocks> groups_;
  std::vector<Slice> slices_;
  int threads_ = 1;
  int64_t blocks_ = 0, panels_ = 0;
  bool panel_major_ = false;
  // As a convolution's groups do, with few weights in all. A thread then takes every batch of its rows.
  bool batches_share_rows_ = false;
  bool is_brief_ = false;   // a thread has only a task or two, whose operands are all new to its cache
  bool streams_a_ = false;  // the weights stay in the cache, so it is the rows that are fetched ahead
  int64_t block_at_ = 0, b_at_ = 0;  // in scratch memory
};

}  // namespace

void add_gemm(Pipeline& pipeline, Gemm gemm, Output output) {
  if (gemm.a.dtype != DType::f32) return add_narrow_gemm(pipeline, std::move(gemm), std::move(output));
  pipeline.add(std::make_unique<GemmOperation>(pipeline, std::move(gemm), std::move(output)));
}

}  // namespace kilnrt::cpu
