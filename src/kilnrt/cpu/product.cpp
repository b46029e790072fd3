#include "kilnrt/cpu/product.h"

#include "kilnrt/cpu/epilogue.h"

namespace kilnrt::cpu {
namespace {

using kernel::View;

// The part of a panel that is in use, and the next part, both stay in the second-level cache.
constexpr int64_t slice_depth = 512;

// The distance between all neighbouring rows of `out`, if there is just one.
std::optional<int64_t> row_pitch(const View& out) {
  std::optional<int64_t> pitch;
  int64_t rows = 1;
  for (int axis = static_cast<int>(out.sizes.size()) - 2; axis >= 0; rows *= out.sizes[axis--].value()) {
    if (out.sizes[axis] == 1) continue;
    if (!pitch) pitch = out.strides[axis].value();
    if (out.strides[axis] != *pitch * rows) return std::nullopt;
  }
  return pitch.value_or(0);
}

// A task is a block of rows times one panel of columns. Each thread takes a run of tasks, so it knows
// which weights it needs next and fetches them while it computes.
class ProductOperation : public Operation {
 public:
  ProductOperation(Product product, Memory packed, int threads)
      : product_(std::move(product)), matrix_(product_.b.matrix), packed_(std::move(packed)) {
    cut_slices();
    cut_tasks(threads);
    const std::optional<int64_t> pitch = row_pitch(product_.out);
    if (pitch && !product_.epilogue && product_.out.dtype == DType::f32) {
      out_pitch_ = *pitch;
    } else {
      epilogue_.emplace(product_.out, product_.epilogue, panel_);
      reserve(needs.per_thread, epilogue_->scratch_size());
      block_at_ = reserve(needs.per_thread, block_rows_ * panel_ * sizeof(float));
    }
    if (is_half(product_.b.dtype)) widen_ = simd_.convert(product_.b.dtype, DType::f32);
    if (!packed_) packed_at_ = reserve(needs.per_thread, slice_depth * panel_ * matrix_.size);
    if (widen_) widened_at_ = reserve(needs.per_thread, slice_depth * panel_ * sizeof(float));
  }

  void run(const Context& context) override {
    const int64_t count = std::ssize(product_.batches) * blocks_ * panels_;
    in_parallel(threads_, [&](Worker worker) {
      for (int64_t i = worker.first(count), last = worker.last(count); i < last; ++i) {
        run_task(context, context.scratch_of(worker.number), task(i), task(std::min(i + 1, last - 1)));
      }
    });
  }

 private:
  // Whole taps, or a part of one.
  struct Slice {
    int64_t tap, tap_count;
    int64_t start, depth;  // within each tap
    int64_t b_row;
  };

  struct Task {
    int64_t batch, row, column;
  };

  void cut_slices() {
    const int64_t taps = std::ssize(product_.taps), depth = matrix_.depth / taps;
    const auto even_step = [](int64_t total, int64_t most) {
      return divide_up(total, divide_up(total, most));
    };
    if (depth == 0) return slices_.push_back({});
    const int64_t tap_step = even_step(taps, std::max<int64_t>(slice_depth / depth, 1));
    const int64_t step = even_step(depth, slice_depth);
    for (int64_t tap = 0; tap < taps; tap += tap_step) {
      for (int64_t start = 0; start < depth; start += step) {
        slices_.push_back(
            {tap, std::min(tap_step, taps - tap), start, std::min(step, depth - start), tap * depth + start});
      }
    }
  }

  void cut_tasks(int threads) {
    const int64_t rows = product_.rows, batches = std::ssize(product_.batches);
    const auto elements = static_cast<double>(batches * matrix_.columns * (matrix_.depth + 8));
    threads_ = team_for(elements * static_cast<double>(rows + 8) / (2.0 * simd_.lanes), threads);
    panels_ = divide_up(matrix_.columns, panel_);
    // Threads share the smaller operand and divide the larger.
    panel_major_ =
        product_.b.method != Method::depthwise && matrix_.columns * std::ssize(product_.taps) > rows;
    const int64_t strips = divide_up(rows, simd_.strip), most = panel_major_ || !packed_ ? 48 : 16;
    const auto is_even = [&](int64_t blocks) {
      const int64_t tasks = batches * blocks * panels_;
      return tasks % threads_ == 0 || tasks > int64_t{32} * threads_;
    };
    blocks_ = divide_up(strips, most);
    while (!is_even(blocks_) && strips >= 4 * (blocks_ + 1)) ++blocks_;
    block_rows_ = divide_up(rows, blocks_);
  }

  // `row` is the number of a block.
  Task task(int64_t number) const {
    const int64_t batch = number / (blocks_ * panels_), within = number % (blocks_ * panels_);
    if (panel_major_) return {batch, within % blocks_, within / blocks_ * panel_};
    return {batch, within / panels_, within % panels_ * panel_};
  }

  int64_t columns_of(const Task& task) const { return std::min(panel_, matrix_.columns - task.column); }

  std::span<const char> packed_part(const Task& task, const Slice& slice) const {
    const int64_t width = padded_width(columns_of(task));
    const int64_t start = task.batch * packed_size(matrix_) +
                          (task.column * matrix_.depth + slice.b_row * width) * matrix_.size;
    return {static_cast<const char*>(packed_.get()) + start,
            static_cast<size_t>(slice.tap_count * slice.depth * width * matrix_.size)};
  }

  const void* weights_for(const Context& context, char* scratch, const Task& task, const Slice& slice) const {
    const int64_t depth = slice.tap_count * slice.depth;
    char* part = scratch + packed_at_;
    if (packed_) {
      part = const_cast<char*>(packed_part(task, slice).data());
    } else {
      const char* matrix = context.address_of(product_.b.buffer) + product_.b.offsets[task.batch];
      pack_panel(matrix_, matrix + slice.b_row * matrix_.depth_stride * matrix_.size, task.column, depth,
                 part);
    }
    if (!widen_) return part;
    widen_({{scratch + widened_at_}, {{part}}, 1, depth * padded_width(columns_of(task))});
    return scratch + widened_at_;
  }

  void run_task(const Context& context, char* scratch, const Task& task, const Task& next) const {
    const Product::Batch& batch = product_.batches[task.batch];
    const int64_t first = product_.rows * task.row / blocks_;
    const int64_t row = batch.row + first, column = batch.column + task.column;
    const auto* a = reinterpret_cast<const float*>(context.address_of(product_.a)) + batch.a_offset;
    if (product_.b.method == Method::depthwise) a += task.column;

    Block block = {.method = product_.b.method, .a_pitch = product_.a_pitch};
    block.rows = product_.rows * (task.row + 1) / blocks_ - first;
    block.columns = columns_of(task);
    if (!product_.row_offsets.empty()) block.row_offsets = &product_.row_offsets[first];
    if (product_.bias)
      block.bias = reinterpret_cast<const float*>(context.address_of(*product_.bias)) + column;
    if (epilogue_) {
      block.c = reinterpret_cast<float*>(scratch + block_at_);
      block.c_pitch = panel_;
    } else {
      block.c = reinterpret_cast<float*>(context.address_of(product_.out)) + row * out_pitch_ + column;
      block.c_pitch = out_pitch_;
    }
    for (size_t i = 0; i < slices_.size(); ++i) {
      const Slice& slice = slices_[i];
      block.a = a + first * product_.a_pitch + slice.start;
      block.taps = &product_.taps[slice.tap];
      block.tap_count = slice.tap_count;
      block.depth = slice.depth;
      block.b = weights_for(context, scratch, task, slice);
      block.accumulate = i > 0;
      if (packed_) {
        const auto upcoming =
            i + 1 < slices_.size() ? packed_part(task, slices_[i + 1]) : packed_part(next, slices_[0]);
        block.upcoming = upcoming.data();
        block.upcoming_size = std::ssize(upcoming);
      }
      simd_.multiply(block);
    }
    if (epilogue_) epilogue_->run(context, scratch, block.c, row, block.rows, column, block.columns);
  }

  const Primitives& simd_ = primitives();
  const int64_t panel_ = simd_.panel;
  Product product_;
  Matrix matrix_;
  Memory packed_;
  Primitive widen_ = nullptr;
  std::optional<Epilogue> epilogue_;
  int64_t out_pitch_ = 0;

  std::vector<Slice> slices_;
  int threads_ = 1;
  int64_t blocks_ = 0, panels_ = 0, block_rows_ = 0;
  bool panel_major_ = false;
  int64_t block_at_ = 0, packed_at_ = 0, widened_at_ = 0;  // in scratch memory
};

}  // namespace

bool is_static(const View& view) {
  return view.offset.is_constant() && kilnrt::is_static(view.sizes) && kilnrt::is_static(view.strides);
}

RightOperand right_operand(const View& b, bool paired) {
  Sizes sizes = values_of(b.sizes), strides = values_of(b.strides);
  const size_t rank = sizes.size();
  const int size = size_of(b.dtype);
  RightOperand operand = {b.buffer,
                          Method::floats,
                          b.dtype,
                          {size, sizes[rank - 2], sizes[rank - 1], strides[rank - 2], strides[rank - 1]}};
  Matrix& matrix = operand.matrix;
  if (paired && b.dtype == DType::bf16 && has_bf16_products() && matrix.depth % 2 == 0 &&
      matrix.depth_stride == 1 && matrix.column_stride % 2 == 0) {
    operand.method = Method::pairs;
    operand.dtype = DType::f32;
    matrix = {4, matrix.depth / 2, matrix.columns, 1, matrix.column_stride / 2};
  }
  sizes.resize(rank - 2);
  operand.offsets = offsets_of(sizes, strides);
  for (int64_t& offset : operand.offsets) offset = (offset + b.offset.value()) * size;
  return operand;
}

void add_product(Pipeline& pipeline, Weights& weights, Product product) {
  std::optional<kernel::Kernel> afterwards;
  if (product.epilogue && is_ordered(*product.epilogue)) std::swap(afterwards, product.epilogue);
  if (product.bias) product.bias = pipeline.widened(*product.bias);
  Memory packed = product.b.packed(weights);
  pipeline.add(std::make_unique<ProductOperation>(std::move(product), std::move(packed), pipeline.threads));
  if (afterwards) pipeline.add(*afterwards);
}

}  // namespace kilnrt::cpu
