#include "kilnrt/network/grouped.h"

namespace kilnrt {

Value grouped_matmul(Value x, Value matrices, Value ends) {
  x.network().guard(less(0, matrices.size(0)), "a grouped product needs a matrix");
  return x.network().add(op::GroupedMatmul{}, {x, matrices, cast(ends, DType::i64)},
                         {x.dtype(), {x.size(0), matrices.size(2)}});
}

Value is_in_a_group(Value ends, const Expr& rows) {
  return lt(iota(ends.network(), rows), squeeze(slice(cast(ends, DType::i64), 0, ends.size(0) - 1, 1), 0));
}

Value matmul_by_heads(Value a, Value b) {
  const Expr rows = floordiv(a.size(1), b.size(1)) * a.size(2);
  return reshape(matmul(reshape(a, {a.size(0), b.size(1), rows, a.size(3)}), b),
                 {a.size(0), a.size(1), a.size(2), b.size(3)});
}

// The groups' sizes depend on the data, so they are cut into blocks of one size, whose number has a bound
// that does not.
Value expand_grouped_matmul(const Values& inputs) {
  const Value x = inputs[0], matrices = inputs[1], ends = inputs[2];
  Network& network = x.network();
  const Expr rows = x.size(0), groups = matrices.size(0);
  const Value starts = pad(ends, {1}, {-1}, 0), group = segment_numbers(starts, rows);
  // With few rows, each reads its matrix in place.
  if (provably_at_most(rows, groups)) {
    const Value products = unsqueeze(widen(x), 2) * widen(take(matrices, 0, group));
    return cast(squeeze(reduce(Fn::add, products, {1}), 1), x.dtype());
  }

  const Expr height = max(ceildiv(rows, groups), 1), blocks = min(rows, 2 * groups);
  const Value step = size_value(network, height), block_counts = (ends - starts + step - 1) / step;
  const Value first_blocks = scan(Fn::add, block_counts, 0) - block_counts;
  // Where a row lies once each group is padded to whole blocks, less where it lies now.
  const Value gaps = first_blocks * step - starts, owner = segment_numbers(first_blocks, blocks);
  const Value source =
      reshape(iota(network, blocks * height), {blocks, height}) - unsqueeze(take(gaps, 0, owner), 1);
  const Value y =
      matmul(take(x, 0, minimum(source, size_value(network, rows - 1))), take(matrices, 0, owner));
  return take(reshape(y, {blocks * height, y.size(2)}), 0,
              select(is_in_a_group(ends, rows), iota(network, rows) + take(gaps, 0, group), 0));
}

}  // namespace kilnrt
