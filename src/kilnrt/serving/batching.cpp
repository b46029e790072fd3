#include "kilnrt/serving/batching.h"

#include <algorithm>

#include "kilnrt/base/error.h"
#include "kilnrt/network/rewrite.h"

namespace kilnrt::serving {
namespace {

constexpr int no_axis = -1;
// For a batch with no maximum, and the most for one with a maximum.
constexpr int64_t usual_limit = 256, highest_limit = 65536;

// Thrown where rows meet, or where it cannot be shown that they do not.
struct Mixes {};

void expect(bool holds) {
  if (!holds) throw Mixes();
}

Expr exact_quotient(const Expr& a, const Expr& b) {
  Expr quotient = floordiv(a, b);
  expect(quotient * b == a);
  return quotient;
}

// The inputs' first axes. Tracing may have given each a symbol of its own, but in a batch they are equal.
struct Batch {
  Expr size;
  ExprMap<Expr> aliases;

  Expr unified(const Expr& e) const { return substitute(e, aliases); }
};

// How a value depends on the rows of the batch. With no axis, all rows share it.
struct Rows {
  // Position i of this axis belongs to row i / run % batch. With no run, the axis only repeats one value.
  int axis = no_axis;
  std::optional<Expr> run = {};
  // What every element equals, if that is known. Only this may depend on the row's number or on the batch.
  std::optional<Expr> formula = {};
};

// Follows the rows through the layers.
class Tracker {
 public:
  explicit Tracker(const Batch& batch) : axes_(batch), batch_(batch.size), row_(Expr::variable(batch_)) {}

  void follow(const Layer& layer) {
    layer_ = &layer;
    out_ = {axis_in(shape_of(Value(&layer)))};
    std::visit([this](const auto& kind) { take(kind); }, layer.op);
    rows_[layer.id] = out_;
  }

  bool is_result(Value x) const {
    const Rows& rows = rows_.at(x->id);
    return rows.axis == 0 && shape_of(x)[0] == batch_ && !counts_rows(rows);
  }

 private:
  Shape shape_of(Value x) const {
    Shape shape;
    for (const Expr& size : x.shape()) shape.push_back(axes_.unified(size));
    return shape;
  }
  int axis_in(const Shape& shape) const {
    int found = no_axis;
    for (int axis = 0; axis < shape.size(); ++axis) {
      if (!depends_on(shape[axis], batch_)) continue;
      expect(found == no_axis && !depends_on(exact_quotient(shape[axis], batch_), batch_));
      found = axis;
    }
    return found;
  }

  Value input(size_t i) const { return layer_->inputs[i]; }
  const Rows& in(size_t i) const { return rows_.at(input(i)->id); }
  int rank() const { return static_cast<int>(layer_->type.shape.size()); }
  // Of the axis with the rows.
  Expr size() const { return axes_.unified(layer_->type.shape[out_.axis]); }
  Expr size_in(size_t i) const { return axes_.unified(input(i).size(in(i).axis)); }

  bool counts_rows(const Rows& rows) const {
    return rows.formula && (depends_on(*rows.formula, row_) || depends_on(*rows.formula, batch_));
  }
  void expect_fixed(const Shape& numbers) const {
    for (const Expr& number : numbers) expect(!depends_on(axes_.unified(number), batch_));
  }
  void expect_other_axis(int axis) const { expect(axis != out_.axis); }

  // The input's rows become the result's.
  void align(size_t i) {
    if (in(i).axis == no_axis) return;
    expect(out_.axis != no_axis && size_in(i) == size());
    expect(!out_.run || !in(i).run || out_.run == in(i).run);
    if (in(i).run) out_.run = in(i).run;
  }
  // For a layer that computes on its inputs' values, a row at a time. Those inputs that have the result's
  // shape must have its rows too.
  void combine(size_t alike = 1) {
    for (size_t i = 0; i < layer_->inputs.size(); ++i) {
      expect(!counts_rows(in(i)) && (i >= alike || in(i).axis == out_.axis));
      align(i);
    }
  }
  // For a layer whose elements are all elements of its one input.
  void pass_on() {
    align(0);
    out_.formula = in(0).formula;
  }

  // Branches, loops, random numbers, sizes from data, and whatever is added later.
  static void take(const auto& /*other*/) { throw Mixes(); }

  void take(const op::Input& /*input*/) { out_.run = 1; }
  void take(const op::Constant& /*constant*/) {}
  void take(const op::Size& number) { out_.formula = axes_.unified(number.value); }
  void take(const op::Literal& literal) {
    if (layer_->type.dtype == DType::i64 && std::abs(literal.value.as_double()) <= INT32_MAX)
      out_.formula = literal.value.as_int();
  }
  void take(const op::Iota& /*iota*/) {
    if (out_.axis == no_axis) return;
    expect(size() == batch_);
    out_ = {0, 1, row_};
  }
  void take(const op::Check& /*check*/) { combine(); }

  // Indexing by row numbers first wraps the negative ones.
  void take(const op::Map& map) {
    const auto counts = [&](Value x) { return counts_rows(rows_.at(x->id)); };
    if (std::ranges::none_of(layer_->inputs, counts)) return combine(layer_->inputs.size());
    Shape x;
    for (size_t i = 0; i < layer_->inputs.size(); ++i) {
      expect(in(i).formula.has_value());
      align(i);
      x.push_back(in(i).formula.value_or(0));
    }
    if (map.fn == Fn::add) out_.formula = x[0] + x[1];
    if (map.fn == Fn::mul) out_.formula = x[0] * x[1];
    if (map.fn == Fn::lt) out_.formula = less(x[0], x[1]);
    if (map.fn == Fn::select && x[0].is_constant()) out_.formula = x[x[0] == 0 ? 2 : 1];
    expect(out_.formula.has_value());
  }

  void take(const op::Reshape& /*reshape*/) {
    out_.formula = in(0).formula;
    expect((in(0).axis == no_axis) == (out_.axis == no_axis));
    if (out_.axis == no_axis) return;
    const auto after = [](const Shape& shape, int axis) {
      return count_of({shape.begin() + axis + 1, shape.end()});
    };
    const Expr run = in(0).run.value_or(exact_quotient(size_in(0), batch_));
    out_.run = exact_quotient(run * after(shape_of(input(0)), in(0).axis),
                              after(shape_of(Value(layer_)), out_.axis));
    exact_quotient(size(), batch_ * *out_.run);
  }
  void take(const op::Permute& /*permute*/) { pass_on(); }
  void take(const op::Broadcast& /*broadcast*/) { pass_on(); }
  void take(const op::Slice& slice) {
    expect_fixed(slice.starts);
    expect_fixed(slice.steps);
    expect(in(0).axis == out_.axis);
    expect(out_.axis == no_axis || (slice.starts[out_.axis] == 0 && slice.steps[out_.axis] == 1));
    pass_on();
  }
  void take(const op::Pad& pad) {
    expect_fixed(pad.before);
    expect(out_.axis == no_axis || pad.before[out_.axis] == 0);
    combine();
  }
  void take(const op::Concat& concat) {
    expect_other_axis(concat.axis);
    combine(layer_->inputs.size());
  }

  // The indices are the inputs from `first` on. One that runs over the data's rows must be the row's number.
  void index_from(size_t first) {
    const size_t count = layer_->inputs.size() - first;
    const bool picks_rows = in(0).axis != no_axis && in(0).axis < count;
    for (size_t i = 0; i < layer_->inputs.size(); ++i) {
      const bool is_row = picks_rows && i == first + in(0).axis;
      expect(is_row ? in(i).formula == row_ && size_in(0) == batch_ : !counts_rows(in(i)));
      if (i > 0 || !picks_rows) align(i);
    }
  }
  void take(const op::Gather& /*gather*/) { index_from(1); }
  void take(const op::Scatter& /*scatter*/) { index_from(3); }

  void take(const op::Reduce& /*reduce*/) { combine(); }
  void take(const op::Scan& scan) { along({scan.axis}); }
  void take(const op::Sort& sort) { along({sort.axis}); }
  void take(const op::Softmax& softmax) { along({softmax.axis}); }
  void take(const op::Normalization& norm) { along(norm.axes); }
  void along(const Axes& axes) {
    for (const int axis : axes) expect_other_axis(axis);
    combine();
  }
  void take(const op::Pool& pool) {
    for (const op::Window& w : pool.windows) expect_fixed({w.size, w.stride, w.before, w.dilation});
    expect(out_.axis < rank() - std::ssize(pool.windows));
    combine();
  }
  void take(const op::Quantize& /*quantize*/) { combine(); }
  void take(const op::Dequantize& /*dequantize*/) { combine(); }

  void take(const op::Matmul& /*matmul*/) {
    expect_fixed({input(0).size(-1), input(1).size(-2)});
    const bool is_stacked = out_.axis < rank() - 2;
    combine(is_stacked ? 2 : 0);
  }
  void take(const op::Convolution& /*convolution*/) {
    expect(out_.axis <= 0);
    for (size_t i = 1; i < layer_->inputs.size(); ++i) expect(in(i).axis == no_axis);
    combine();
  }
  void take(const op::Attention& /*attention*/) {
    expect(out_.axis <= 0);
    combine(layer_->inputs.size());
  }

  Batch axes_;
  Expr batch_, row_;
  std::map<int, Rows> rows_;  // by layer
  const Layer* layer_ = nullptr;
  Rows out_;
};

// Otherwise requests that the model would refuse could pass together.
bool holds_for_smaller(const Expr& condition, const Expr& batch, int64_t max_size) {
  const auto at = [&](int64_t size) { return substitute(condition, {{batch, size}}); };
  for (int64_t size = 1; size < max_size && depends_on(condition, batch); ++size) {
    if (at(size) != at(size + 1) && !provably_at_most(at(size + 1), at(size))) return false;
  }
  return true;
}

std::string obstacle_in(const Network& network, const Batch& batch, int64_t max_size) {
  Tracker tracker(batch);
  const std::vector<bool> live = live_layers(network);
  for (const Layer& layer : network.layers()) {
    try {
      if (live[layer.id]) tracker.follow(layer);
    } catch (const Mixes&) {
      const Origin& origin = *layer.origin;
      return str(origin.target.empty() ? name_of(layer.op) : origin.target,
                 origin.source.empty() ? "" : " at ", origin.source,
                 " may make a row's result depend on the rest of the batch");
    }
  }
  for (size_t port = 0; port < network.outputs.size(); ++port) {
    const Value output = network.outputs[port];
    if (!tracker.is_result(output) || output.size(0) != network.outputs[0].size(0))
      return str("output ", port, " does not have a row for each row of the inputs");
  }
  for (const Guard& guard : network.guards()) {
    if (!holds_for_smaller(batch.unified(guard.condition), batch.size, max_size))
      return str("the model does not take every size of batch: ", guard.message);
  }
  return {};
}

}  // namespace

Batching batching_of(const Model& model, std::optional<int64_t> limit) {
  const Network& network = *model.network;
  if (!network.updates.empty()) return {0, "the model changes its state or its inputs"};
  const Values& inputs = network.inputs();
  const auto has_batch = [&](Value input) { return input.rank() > 0 && input.size(0).is_symbol(); };
  if (inputs.empty() || !std::ranges::all_of(inputs, has_batch) ||
      std::ranges::count(model.signature.inputs, Port::Kind::number, &Port::kind) > 0) {
    return {0, "the inputs do not all start with a dynamic axis"};
  }
  Batch batch{inputs[0].size(0)};
  Range range;
  for (const Value input : inputs) {
    const Expr& size = input.size(0);
    batch.aliases[size] = batch.size;
    range = {std::max(range.min, size.range().min), std::min(range.max, size.range().max)};
  }
  if (range.min > 1) return {0, str("the model takes no batch smaller than ", range.min)};
  const int64_t wanted = limit.value_or(range.max == Range::unbounded ? usual_limit : range.max);
  const int64_t max_size = std::min({wanted, range.max, highest_limit});
  std::string obstacle = obstacle_in(network, batch, max_size);
  return {obstacle.empty() ? max_size : 0, std::move(obstacle)};
}

}  // namespace kilnrt::serving
