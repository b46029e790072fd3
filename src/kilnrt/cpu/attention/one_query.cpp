// Attention with one query for each head, as in decoding, is bound by reading its keys. So they are read
// once, in place, for all the heads that share them. Each run of keys gives a softmax of its own, and those
// are joined.
#include <cmath>

#include "kilnrt/cpu/attention/attention.h"

namespace kilnrt::cpu {
namespace {

using kernel::View;

class OneQueryOperation : public AttentionOperation {
 public:
  // The queries and the result are float32.
  OneQueryOperation(Pipeline& pipeline, const kernel::Attention& step, std::optional<Fill> fill)
      : AttentionOperation(step, fill),
        key_rows_(step.key_rows),
        parts_(pipeline.temporary(DType::f32, {step.q.sizes[0], runs_, step.q.sizes[1], part_size_})),
        threads_(team_for(
            static_cast<double>(heads_ * q_.sizes[0] * length_ * (k_.sizes[3] + columns_)) / simd_.lanes,
            pipeline.threads)) {
    reserve(needs.per_thread, group_ * keys_at_once * sizeof(float));
  }

  void run(const Context& context) override {
    const int64_t key_heads = k_.sizes[1], results = q_.sizes[0] * heads_;
    parallel_for(threads_, q_.sizes[0] * runs_ * key_heads, [&](int64_t i, int thread) {
      attend(context, reinterpret_cast<float*>(context.scratch_of(thread)), i / key_heads / runs_,
             i / key_heads % runs_, i % key_heads);
    });
    parallel_for(team_for(static_cast<double>(results * runs_ * (columns_ + 20)) / 2, threads_), results,
                 [&](int64_t i, int /*thread*/) { join(context, i / heads_, i % heads_); });
  }

 private:
  // A run's weighted values for one head. Then come the sum of its weights, and its largest score.
  float* part_of(const Context& context, int64_t batch, int64_t run, int64_t head) const {
    return reinterpret_cast<float*>(context.address_of(parts_)) +
           ((batch * runs_ + run) * heads_ + head) * part_size_;
  }

  void attend(const Context& context, float* scores, int64_t batch, int64_t run, int64_t key_head) const {
    const int64_t first = run * keys_at_once, head = key_head * group_;
    const auto mask_of = [&](int64_t i) {
      return mask_ ? mask_at(context, batch, head + i, 0) + first : nullptr;
    };
    const int64_t* places = key_rows_ ? reinterpret_cast<const int64_t*>(context.address_of(*key_rows_)) +
                                            batch * k_.sizes[2] + first
                                      : nullptr;
    // A short sequence is padded with its last key. One hidden copy has all the effect that many would.
    const auto is_spare = [&](int64_t key) {
      bool is_hidden = places[key] == places[key - 1];
      for (int64_t i = 0; is_hidden && i < group_; ++i)
        is_hidden = mask_of(i)[key] == -INFINITY && mask_of(i)[key - 1] == -INFINITY;
      return is_hidden;
    };
    int64_t count = std::min(keys_at_once, length_ - first);
    while (places && mask_ && count > 1 && is_spare(count - 1)) --count;

    // The values follow the keys, so they are fetched during the last of those.
    const char* rows[2 * keys_at_once + keys_ahead];
    const int64_t padded = round_up(count, simd_.lanes);
    const auto list = [&](const Heads& heads, const char** to, int64_t size) {
      const char* start = heads.at(context, batch, key_head, 0);
      const int64_t pitch = heads.pitch();
      for (int64_t i = 0; i < count; ++i) to[i] = start + (places ? places[i] : first + i) * pitch;
      std::fill(to + count, to + size, to[count - 1]);
    };
    list(k_, rows, padded);
    list(v_, rows + padded, padded + keys_ahead);

    kernel_.score({rows, count, k_.sizes[3]}, reinterpret_cast<const float*>(q_.at(context, batch, head, 0)),
                  q_.strides[1], group_, scores);
    float* parts = part_of(context, batch, run, head);
    for (int64_t i = 0; i < group_; ++i) {
      const Exponentials row = exponentiate(scores + i * keys_at_once, count, mask_of(i));
      parts[i * part_size_ + columns_] = row.sum;
      parts[i * part_size_ + columns_ + 1] = row.peak;
    }
    kernel_.weigh({rows + padded, count, columns_}, scores, group_, parts, part_size_);
  }

  void join(const Context& context, int64_t batch, int64_t head) const {
    float peak = -INFINITY, sum = 0;
    for (int64_t run = 0; run < runs_; ++run)
      peak = std::max(peak, part_of(context, batch, run, head)[columns_ + 1]);
    auto* out = reinterpret_cast<float*>(out_.at(context, batch, head, 0));
    std::fill_n(out, columns_, 0.0F);
    for (int64_t run = 0; run < runs_; ++run) {
      const float* part = part_of(context, batch, run, head);
      const float share = peak == -INFINITY ? 1 : std::exp(part[columns_ + 1] - peak);
      sum += share * part[columns_];
      for (int64_t i = 0; i < columns_; ++i) out[i] += share * part[i];
    }
    const float factor = factor_for(sum);
    for (int64_t i = 0; i < columns_; ++i) out[i] *= factor;
  }

  std::optional<View> key_rows_;
  const KeyKernel kernel_ = simd_.key_kernel(k_.view.dtype);
  const int64_t heads_ = q_.sizes[1], group_ = heads_ / k_.sizes[1];
  const int64_t length_ = attributes_.causal ? std::min<int64_t>(k_.sizes[2], 1) : k_.sizes[2];
  const int64_t runs_ = divide_up(length_, keys_at_once);
  const int64_t columns_ = v_.sizes[3], part_size_ = columns_ + 2;
  View parts_;
  int threads_;
};

}  // namespace

void add_one_query(Pipeline& pipeline, const kernel::Attention& step, std::optional<Fill> fill) {
  kernel::Attention floats = step;
  const bool widens = step.q.dtype != DType::f32;
  floats.q = pipeline.widened(step.q);
  if (widens) floats.out = pipeline.temporary(DType::f32, step.out.sizes);
  pipeline.add(std::make_unique<OneQueryOperation>(pipeline, floats, fill));
  if (widens) pipeline.add(copy_kernel(floats.out, step.out));
}

}  // namespace kilnrt::cpu
