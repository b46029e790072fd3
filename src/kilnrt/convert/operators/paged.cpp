// Attention over a paged cache. python/kilnrt/pytorch/generation/attention.py defines the operator.
#include "kilnrt/convert/composite.h"
#include "kilnrt/network/grouped.h"

namespace kilnrt {
namespace {

// Attention as a product, a softmax and a product, for what its layer cannot do between them.
Value spelled_out(const Call& c, Value q, Value k, Value v, Value visible, Value bias) {
  Value scores = matmul_by_heads(widen(q), transpose(widen(k), 2, 3)) * c.real("scale");
  if (c.has("softcap")) scores = tanh(scores * (1 / c.real("softcap"))) * c.real("softcap");
  scores = select(visible, bias ? scores + widen(bias) : scores, -HUGE_VAL);
  if (!c.has("sinks")) return matmul_by_heads(cast(softmax(scores, 3), v.dtype()), v);

  const Value sinks = along_axis(cast(c.tensor("sinks"), scores.dtype()), 1, 4);
  const Value top = maximum(reduce(Fn::max, scores, {3}), sinks);
  const Value weights = exp(scores - top);
  return matmul_by_heads(cast(weights / (sum(weights, {3}) + exp(sinks - top)), v.dtype()), v);
}

// Each sequence becomes a row of a batch, padded to the most queries and keys that any of them has.
Datum paged_attention(const Call& c) {
  Network& network = c.network();
  const Value keys = c.tensor("keys"), values = c.tensor("values"), table = c.tensor("table");
  const Value query = cast(c.self(), keys.dtype());
  const Value lengths = unsqueeze(c.tensor("lengths"), 1), ends = c.tensor("ends");
  const Expr count = query.size(0), rows = table.size(0), longest = c.size("longest");
  const int64_t page_size = c.integer("page_size"), window = c.integer("window", 0);
  const bool is_causal = c.flag("causal");

  // Keys start where the window does. Those past the end repeat the last: another sequence may have left a
  // NaN there, which no mask would hide.
  Expr width = table.size(1) * page_size;
  if (window > 0) width = min(width, ceildiv(longest + (window - 1), page_size) * page_size);
  Value key_at = broadcast(iota(network, width), {rows, width});
  if (window > 0) key_at = key_at + maximum(lengths - size_like(lengths, width), 0);
  const Value read_at = minimum(key_at, lengths - 1);
  const Value slots =
      take_along(table, 1, read_at / page_size) * page_size + map(Fn::rem, read_at, page_size);
  const auto heads_first = [](Value x) { return transpose(x, 1, 2); };
  const Value k = heads_first(take(keys, 0, slots)), v = heads_first(take(values, 0, slots));

  // Queries end where their row does.
  const bool is_one_each = longest == 1 && count == rows;
  const Value back = iota(network, longest) - size_like(lengths, longest);
  const Value q =
      heads_first(is_one_each ? unsqueeze(query, 1) : take(query, 0, maximum(unsqueeze(ends, 1) + back, 0)));
  const Value query_at = is_causal ? lengths + back : lengths - 1;
  const Value distance = unsqueeze(query_at, 2) - unsqueeze(key_at, 1);
  const Value visible = unsqueeze(window > 0 ? ge(distance, 0) & lt(distance, window) : ge(distance, 0), 1);

  Value bias = c.optional_tensor("bias");
  if (bias) bias = transpose(take(bias, 1, clamp(distance, 0, size_like(distance, bias.size(1) - 1))), 0, 1);
  Value mixed;
  if (c.has("softcap") || c.has("sinks")) {
    mixed = spelled_out(c, q, k, v, visible, bias);
  } else {
    mixed = attention({c.real("scale"), false}, q, k, v,
                      bias ? select(visible, cast(bias, q.dtype()), -HUGE_VAL) : visible);
  }
  mixed = cast(heads_first(mixed), c.result_dtype());
  if (is_one_each) return squeeze(mixed, 1);
  const Value token = iota(network, count);
  const Value row = squeeze(count_true(le(ends, unsqueeze(token, 1)), {1}), 1);
  return gather(mixed, {row, token - take(ends, 0, row) + size_like(token, longest)});
}

}  // namespace

Rows paged_converters() { return {{"kilnrt::paged_attention", paged_attention}}; }

}  // namespace kilnrt
