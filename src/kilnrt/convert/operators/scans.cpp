// Operators that take a graph along the first axis of their operands: scan, map and associative_scan.
#include "kilnrt/convert/composite.h"
#include "kilnrt/convert/graphs.h"
#include "kilnrt/convert/scope.h"

namespace kilnrt {
namespace {

Values operator+(Values a, const Values& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

Values part(const Values& values, size_t begin, size_t count) {
  refuse_unless(begin + count <= values.size(), "its graph gives too few results");
  const auto first = values.begin() + static_cast<ptrdiff_t>(begin);
  return {first, first + static_cast<ptrdiff_t>(count)};
}

// The host drives a loop, and waits for the device on each turn. So a short one is unrolled.
bool unrolls(const Expr& turns, const aten::Graph& body) {
  constexpr int64_t most_turns = 64, most_nodes = 2048;
  return turns.is_constant() && turns.value() > 0 && turns.value() <= most_turns &&
         turns.value() * std::ssize(body.nodes) <= most_nodes;
}

// `step` gets the number of the turn, the carried values and the others, and gives the next carried values.
Values repeat(const Expr& turns, const Values& carried, const Values& others,
              const std::function<Values(Value, const Values&, const Values&)>& step) {
  const auto goes_on = [&](const Values& in) { return lt(in[0], size_like(in[0], turns)); };
  const auto body = [&](const Values& in) {
    const Values next = step(in[0], part(in, 1, carried.size()), part(in, 1 + carried.size(), others.size()));
    refuse_if_random(in[0].network());
    return Values{in[0] + 1} + next;
  };
  const Value zero = full(carried.at(0).network(), 0, DType::i64);
  return part(repeat_while(Values{zero} + carried, others, goes_on, body), 1, carried.size());
}

// The recorded type of a result, as zeros.
Value blank_result(const Call& c, size_t index) {
  const aten::Meta* meta = c.recorded_result(index);
  if (meta == nullptr) refuse("the graph does not record the type of a result");
  Shape shape;
  for (const aten::Meta::Size& recorded : meta->sizes) {
    const std::optional<Expr> size = c.scope().known(recorded);
    if (!size) refuse("the size of a result depends on data within the loop");
    shape.push_back(*size);
  }
  return full(c.network(), 0, meta->dtype, shape);
}

// The graph takes the carried values, a row of each sequence, and the others. It gives the next carried
// values, and rows of results.
Values scan_rows(const Call& c, Values carried, const Values& sequences, const Data& others) {
  const aten::Graph& graph = graph_in(c.at(0));
  refuse_unless(!sequences.empty() && graph.outputs.size() >= carried.size(),
                "its operands do not fit its graph");
  const Expr turns = sequences[0].size(0);
  const size_t count = carried.size(), collected = graph.outputs.size() - count;
  const Values captured = values_among(others);
  if (unrolls(turns, graph)) {
    std::vector<Values> rows(collected);
    for (int64_t turn = 0; turn < turns.value(); ++turn) {
      for (const Value x : sequences) carried.push_back(pick(x, 0, turn));
      const Values results = run_graph(c, graph, carried, others, captured);
      carried = part(results, 0, count);
      for (size_t i = 0; i < collected; ++i) rows[i].push_back(unsqueeze(results[count + i], 0));
    }
    for (const Values& each : rows) carried.push_back(concat(each, 0));
    return carried;
  }

  for (size_t i = 0; i < collected; ++i) carried.push_back(blank_result(c, count + i));
  return repeat(
      turns, carried, sequences + captured, [&](Value turn, const Values& last, const Values& fixed) {
        Values operands = part(last, 0, count);
        for (const Value x : part(fixed, 0, sequences.size())) operands.push_back(take(x, 0, turn));
        Values next = run_graph(c, graph, operands, others, part(fixed, sequences.size(), captured.size()));
        for (size_t i = count; i < next.size(); ++i) next[i] = scatter(last[i], {turn}, next[i]);
        return next;
      });
}

Datum scan_op(const Call& c) {
  return scan_rows(c, values_among(c.at(1).items), values_among(c.at(2).items), c.at(3).items);
}

Datum map_op(const Call& c) { return scan_rows(c, {}, values_among(c.at(1).items), c.at(2).items); }

// Hillis and Steele's method: on turn t, each row takes in the one 2 ** t before it. PyTorch leaves this
// operator in a graph only if the function is elementwise.
Datum associative_scan(const Call& c) {
  const aten::Graph& graph = graph_in(c.at(0));
  const Data& others = c.at(2).items;
  Values rows = values_among(c.at(1).items);
  forget_shapes(c, graph, 2 * rows.size());
  const Expr length = rows.at(0).size(0);
  const auto step = [&](Value turn, const Values& last, const Values& captured) {
    const Value source = iota(turn.network(), length) - map(Fn::shl, 1, turn);
    Values earlier;
    for (const Value x : last) earlier.push_back(take(x, 0, maximum(source, 0)));
    Values next = part(run_graph(c, graph, earlier + last, others, captured), 0, last.size());
    for (size_t i = 0; i < next.size(); ++i)
      next[i] = select(along_axis(ge(source, 0), 0, last[i].rank()), next[i], last[i]);
    return next;
  };
  const Value zero = full(c.network(), 0, DType::i64);
  if (length.is_constant()) {
    for (int turn = 0; int64_t{1} << turn < length.value(); ++turn)
      rows = step(scalar_like(zero, turn), rows, values_among(others));
    return rows;
  }
  constexpr int most_turns = 62;
  Expr turns = 0;
  for (int turn = 0; turn < most_turns && int64_t{1} << turn < length.range().max; ++turn)
    turns = turns + less(int64_t{1} << turn, length);
  return repeat(turns, rows, values_among(others), step);
}

}  // namespace

Rows scans_converters() {
  return {
      {"higher_order::scan", scan_op},
      {"higher_order::map_impl", map_op},
      {"higher_order::associative_scan", associative_scan},
  };
}

}  // namespace kilnrt
