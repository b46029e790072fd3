#include "kilnrt/kernel/moments.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "kilnrt/kernel/placement.h"
#include "kilnrt/network/builder.h"

namespace kilnrt::kernel {
namespace {

constexpr int64_t longest_kept_row = 1 << 15;  // what one block's registers hold
constexpr int64_t shortest_piece = 64, longest_piece = 1024;

// An image's channels lie innermost, so a block that takes a whole row uses a sliver of each cache line.
// That costs more than two launches unless the tensor is small.
bool calls_for_pieces(const op::Normalization& a, const Expr& length, const Expr& total) {
  if (length.range().max > longest_kept_row) return true;
  return a.axes.size() > 1 && length.range().max >= 2048 && total.range().max >= 1 << 20;
}

// Short enough to give every thread work. One that divides `run` needs no mask.
int64_t piece_length(const Expr& run, const Expr& total) {
  if (!run.is_constant()) return 256;
  const int64_t share = total.is_constant() ? total.value() / 16384 : 256;
  const auto wanted =
      static_cast<int64_t>(std::bit_floor<uint64_t>(std::clamp(share, shortest_piece, longest_piece)));
  if (run.value() < 2 * wanted) return run.value();
  for (int64_t step = 0; step < wanted / 2; ++step) {
    for (const int64_t length : {wanted + step, wanted - step}) {
      if (run.value() % length == 0) return length;
    }
  }
  return wanted;
}

}  // namespace

Value normalize_in_pieces(const op::Normalization& a, Value x) {
  const int first = x.rank() - static_cast<int>(a.axes.size());
  if (!a.centered || a.axes.empty() || a.axes[0] != first || count_of(x.shape()) == 0) return {};
  const auto count_from = [&](int axis) { return count_of({x.shape().begin() + axis, x.shape().end()}); };
  if (!calls_for_pieces(a, count_from(first), count_from(0))) return {};

  // Pieces do not cross the first axis, which for a group norm is the channel.
  const int cut = first + (count_from(first + 1).range().max >= shortest_piece ? 1 : 0);
  const Expr run = count_from(cut);
  const int64_t length = piece_length(run, count_from(0));
  const Expr pieces = ceildiv(run, length);
  Shape shape(x.shape().begin(), x.shape().begin() + cut);
  shape.push_back(run);
  Shape after(cut + 1, 0);
  after[cut] = pieces * length - run;
  const Value padded = pad(reshape(widen(x), shape), Shape(cut + 1, 0), after, 0);
  shape.back() = pieces;
  shape.push_back(length);
  const Value cells = reshape(padded, shape);

  Network& network = x.network();
  const Value left = size_value(network, run) - positions(network, shape, cut) * length;
  const bool is_even = after[cut] == 0;
  const Value counts = is_even ? scalar_like(cells, length) : cast(minimum(left, length), cells.dtype());
  // Deviations from any element of the piece cancel at most ten bits, which a half type does not miss.
  // Wider types read the piece twice, the second time from the cache.
  const DType source = narrowest_type(x);
  const Value pivots = is_half(source) ? slice(cells, -1, 0, 1) : reduce(Fn::add, cells, {-1}) / counts;
  Value offsets = cells - pivots;
  if (!is_even) offsets = select(lt(positions(network, shape, -1), left), offsets, 0);
  // Those ten bits must not overflow either.
  const double unit = source == DType::bf16 ? 32 : 1;
  if (unit != 1) offsets = offsets * (1 / unit);
  const Value shifts = reduce(Fn::add, offsets, {-1}) / counts;
  const Value squares = (reduce(Fn::add, offsets * offsets, {-1}) - shifts * shifts * counts) * (unit * unit);
  const Value means = pivots + shifts * unit;

  Axes across(cut + 1 - first);
  std::iota(across.begin(), across.end(), first);
  const Value count = cast(size_value(network, count_from(first)), cells.dtype());
  const Value center = reduce(Fn::add, means * (counts / count), across);
  const Value apart = means - center;
  const Value variance = reduce(Fn::add, squares + apart * apart * counts, across) / count;

  Shape per_row = x.shape();
  std::fill(per_row.begin() + first, per_row.end(), 1);
  return cast((widen(x) - reshape(center, per_row)) * reshape(map(Fn::rsqrt, variance + a.epsilon), per_row),
              x.dtype());
}

}  // namespace kilnrt::kernel
