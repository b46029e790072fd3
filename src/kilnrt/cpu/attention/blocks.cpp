// Attention, a block of queries at a time, so that the scores never leave the cache.
#include <cmath>
#include <cstring>

#include "kilnrt/cpu/attention/attention.h"
#include "kilnrt/cpu/gemm/panels.h"

namespace kilnrt::cpu {
namespace {

using kernel::View;

// Its operands are float32, or else bfloat16 for a NarrowKernel.
class BlocksOperation : public AttentionOperation {
 public:
  BlocksOperation(const kernel::Attention& step, std::optional<Fill> fill, int threads)
      : AttentionOperation(step, fill),
        length_(k_.sizes[2]),
        narrow_(narrow_kernel(step.q.dtype)),
        keys_{narrow_ ? 2 : 4, k_.sizes[3], length_, 1, k_.strides[2], narrow_ ? 2 : 1},
        values_{keys_.size, length_, v_.sizes[3], v_.strides[2], 1, keys_.together},
        pitch_(padded_width(length_) + simd_.lanes) {
    constexpr int64_t cached_scores = 1 << 16;
    const int64_t queries = q_.sizes[2], heads = q_.sizes[0] * q_.sizes[1];
    const int64_t most_strips =
        std::clamp<int64_t>(cached_scores / pitch_ / simd_.strip, 2, attributes_.causal || mask_ ? 4 : 8);
    blocks_ = divide_up(queries, narrow_ ? narrow_->strip : most_strips * simd_.strip);
    const int64_t rows = narrow_ ? narrow_->strip : divide_up(queries, blocks_);
    const auto scores = static_cast<double>(heads * (queries + 8) * length_);
    threads_ = team_for(scores * static_cast<double>(keys_.depth + values_.columns) / simd_.lanes, threads);
    keys_at_ = reserve(needs.per_thread, packed_size(keys_));
    values_at_ = reserve(needs.per_thread, packed_size(values_));
    scores_at_ = reserve(needs.per_thread, rows * pitch_ * sizeof(float));
    factors_at_ = reserve(needs.per_thread, rows * sizeof(float));
    if (!narrow_) return;
    left_pitch_ = (divide_up(std::max(keys_.depth, length_) * 2, cache_line) | 1) * cache_line;
    left_at_ = reserve(needs.per_thread, rows * left_pitch_);
    sums_at_ = reserve(needs.per_thread, rows * simd_.panel * sizeof(float));
    notes_at_ = reserve(needs.per_thread, narrow_notes_size);
  }

  void run(const Context& context) override {
    const int64_t heads = q_.sizes[1], group = heads / k_.sizes[1], count = q_.sizes[0] * heads * blocks_;
    in_parallel(threads_, count, [&](Worker& worker) {
      char* scratch = context.scratch_of(worker.number);
      std::optional<NarrowKernelInUse> in_use;
      if (narrow_) in_use.emplace(*narrow_);
      Finite finite = Finite::unknown;
      int64_t packed = -1;  // the keys and values that are in scratch memory
      worker.each([&](int64_t i) {
        const int64_t batch = i / blocks_ / heads, head = i / blocks_ % heads;
        if (packed != i / (blocks_ * group)) {
          packed = i / (blocks_ * group);
          pack_panels(keys_, k_.at(context, batch, head / group, 0), scratch + keys_at_);
          pack_values(v_.at(context, batch, head / group, 0), scratch + values_at_);
          finite = Finite::unknown;
        }
        // Early and late blocks alternate, because the late ones of causal attention take longer.
        const int64_t turn = i % blocks_;
        attend(context, scratch, batch, head, turn % 2 == 0 ? turn / 2 : blocks_ - 1 - turn / 2, finite);
      });
    });
  }

 private:
  enum class Finite : uint8_t { unknown, yes, no };  // of the packed keys and values

  void pack_values(char* from, char* to) const {
    if (!narrow_) return pack_panels(values_, from, to);
    constexpr int64_t most_rows = 16, widest = 64;
    for (int64_t column = 0; column < values_.columns; column += simd_.panel) {
      const int64_t columns = columns_from(values_, column), width = padded_width(columns);
      alignas(cache_line) float widened[most_rows * widest] = {};
      for (int64_t row = 0; row < length_; row += most_rows) {
        const int64_t rows = std::min(most_rows, length_ - row);
        widen_({{reinterpret_cast<char*>(widened), width * 4},
                {{from + row * v_.pitch() + column * 2, v_.pitch()}},
                rows,
                columns});
        simd_.pair_rows(widened, rows, width, to + panel_start(values_, column) + row * width * 2);
      }
    }
  }

  int64_t columns_from(const Matrix& matrix, int64_t column) const {
    return std::min<int64_t>(simd_.panel, matrix.columns - column);
  }

  // c[rows, columns] = a[rows, depth] times the corner of a packed matrix.
  void multiply(Block block, const Matrix& matrix, const char* packed, int64_t columns) const {
    float* c = block.sink.c;
    for (int64_t column = 0; column < columns; column += simd_.panel) {
      block.b = packed + panel_start(matrix, column);
      block.sink.c = c + column;
      block.columns = columns_from(matrix, column);
      simd_.multiply(block);
    }
  }

  // The rows at `left_at_`, times one panel.
  void multiply_narrow(char* scratch, int64_t rows, int64_t depth, const Matrix& matrix, const char* packed,
                       int64_t column, float* sums, int64_t pitch) const {
    narrow_->multiply({.a = scratch + left_at_,
                       .a_pitch = left_pitch_,
                       .rows = rows,
                       .b = packed + panel_start(matrix, column),
                       .depth = divide_up(depth, 2),
                       .columns = columns_from(matrix, column),
                       .sums = sums,
                       .sum_pitch = pitch * 4,
                       .notes = scratch + notes_at_,
                       .is_new = true,
                       .upcoming = packed});
  }

  bool has_finite_sum(char* packed, const Matrix& matrix) const {
    constexpr int64_t most = 2048;
    float total = 0, widened[most];
    for (int64_t left = packed_size(matrix) / matrix.size; left > 0 && std::isfinite(total);
         left -= most, packed += most * matrix.size) {
      const Tile values = {narrow_ ? reinterpret_cast<char*>(widened) : packed};
      if (narrow_) widen_({values, {{packed}}, 1, std::min(left, most)});
      sum_({{reinterpret_cast<char*>(&total)}, {values}, 1, std::min(left, most)});
    }
    return std::isfinite(total);
  }

  // How many keys there are up to the last that the mask shows to any of these queries.
  int64_t visible_keys(const float* mask, int64_t rows, int64_t most) const {
    int64_t reach = 0;
    for (int64_t row = mask_->strides[2] == 0 ? 0 : rows - 1; row >= 0; --row) {
      const float* hidden = mask + row * mask_->strides[2];
      // Nearly always the whole tail is hidden, and one vector pass shows it.
      float peak = -INFINITY;
      if (reach > 0 && reach < most)
        max_({{reinterpret_cast<char*>(&peak)},
              {{reinterpret_cast<char*>(const_cast<float*>(hidden + reach))}},
              1,
              most - reach});
      if (reach > 0 && peak == -INFINITY) continue;
      int64_t end = most;
      while (end > reach && hidden[end - 1] == -INFINITY) --end;
      reach = end;
    }
    return std::min(round_up(reach, simd_.lanes), most);
  }

  void score(char* scratch, const char* queries, int64_t rows, int64_t reach) const {
    auto* scores = reinterpret_cast<float*>(scratch + scores_at_);
    if (!narrow_) {
      return multiply({.a = reinterpret_cast<const float*>(queries),
                       .a_pitch = q_.strides[2],
                       .rows = rows,
                       .depth = keys_.depth,
                       .sink = {scores, pitch_}},
                      keys_, scratch + keys_at_, reach);
    }
    const int64_t tap = 0;
    narrow_->gather(
        {queries, 2, nullptr, q_.strides[2], &tap, 1, keys_.depth, rows, scratch + left_at_, left_pitch_});
    for (int64_t column = 0; column < reach; column += simd_.panel)
      multiply_narrow(scratch, rows, keys_.depth, keys_, scratch + keys_at_, column, scores + column, pitch_);
  }

  void weigh_values(char* scratch, char* out, int64_t rows, int64_t reach) const {
    auto* scores = reinterpret_cast<float*>(scratch + scores_at_);
    const Tile factors = {scratch + factors_at_, sizeof(float), true};
    if (!narrow_) {
      multiply({.a = scores,
                .a_pitch = pitch_,
                .rows = rows,
                .depth = reach,
                .sink = {reinterpret_cast<float*>(out), out_.strides[2]}},
               values_, scratch + values_at_, values_.columns);
      return times_({{out, out_.pitch()}, {{out, out_.pitch()}, factors}, rows, values_.columns});
    }
    // As in eager, the weights are rounded to bfloat16.
    for (int64_t row = 0; row < rows && reach * 2 % cache_line != 0; ++row)
      std::memset(scratch + left_at_ + row * left_pitch_ + reach * 2 / cache_line * cache_line, 0,
                  cache_line);
    round_({{scratch + left_at_, left_pitch_}, {{scratch + scores_at_, pitch_ * 4}}, rows, reach});
    const Tile sums = {scratch + sums_at_, int64_t{simd_.panel} * 4};
    for (int64_t column = 0; column < values_.columns; column += simd_.panel) {
      multiply_narrow(scratch, rows, reach, values_, scratch + values_at_, column,
                      reinterpret_cast<float*>(sums.data), simd_.panel);
      times_({sums, {sums, factors}, rows, columns_from(values_, column)});
      round_({{out + column * 2, out_.pitch()}, {sums}, rows, columns_from(values_, column)});
    }
  }

  void attend(const Context& context, char* scratch, int64_t batch, int64_t head, int64_t block,
              Finite& finite) const {
    const int64_t first = q_.sizes[2] * block / blocks_, rows = q_.sizes[2] * (block + 1) / blocks_ - first;
    int64_t reach = attributes_.causal ? std::min(length_, first + rows) : length_;
    if (const int64_t visible =
            mask_ ? visible_keys(mask_at(context, batch, head, first), rows, reach) : reach;
        visible < reach) {
      // A key or value that is not finite spoils the result even where the mask hides it.
      if (finite == Finite::unknown)
        finite = has_finite_sum(scratch + keys_at_, keys_) && has_finite_sum(scratch + values_at_, values_)
                     ? Finite::yes
                     : Finite::no;
      if (finite == Finite::yes) reach = visible;
    }
    score(scratch, q_.at(context, batch, head, first), rows, reach);
    auto* factors = reinterpret_cast<float*>(scratch + factors_at_);
    for (int64_t row = 0; row < rows; ++row) {
      float* weights = reinterpret_cast<float*>(scratch + scores_at_) + row * pitch_;
      const int64_t seen = attributes_.causal ? std::min(reach, first + row + 1) : reach;
      const float sum = exponentiate(weights, seen, mask_at(context, batch, head, first + row)).sum;
      std::fill(weights + seen, weights + reach, 0.0F);
      factors[row] = factor_for(sum);
    }
    weigh_values(scratch, out_.at(context, batch, head, first), rows, reach);
  }

  const Primitive times_ = simd_.map(Fn::mul, DType::f32);
  const Primitive sum_ = simd_.fold_rows(Fn::add, DType::f32), max_ = simd_.fold_rows(Fn::max, DType::f32);
  const Primitive widen_ = simd_.convert(DType::bf16, DType::f32),
                  round_ = simd_.convert(DType::f32, DType::bf16);
  int64_t length_;
  const NarrowKernel* narrow_;
  Matrix keys_, values_;
  int64_t pitch_;  // of the scores
  int64_t blocks_;
  int threads_;
  int64_t keys_at_, values_at_, scores_at_, factors_at_;               // in scratch memory
  int64_t left_at_ = 0, left_pitch_ = 0, sums_at_ = 0, notes_at_ = 0;  // likewise, for a NarrowKernel
};

}  // namespace

void add_blocks_of_queries(Pipeline& pipeline, const kernel::Attention& step, std::optional<Fill> fill) {
  kernel::Attention floats = step;
  const bool widens = step.q.dtype != DType::f32 && narrow_kernel(step.q.dtype) == nullptr;
  if (widens) {
    for (View* operand : {&floats.q, &floats.k, &floats.v}) *operand = pipeline.widened(*operand);
    floats.out = pipeline.temporary(DType::f32, step.out.sizes);
  }
  pipeline.add(std::make_unique<BlocksOperation>(floats, fill, pipeline.threads));
  if (widens) pipeline.add(copy_kernel(floats.out, step.out));
}

}  // namespace kilnrt::cpu
