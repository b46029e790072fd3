#include "kilnrt/cpu/gemm/output.h"

#include <cmath>

#include "kilnrt/kernel/emitter.h"

namespace kilnrt::cpu {
namespace {

using kernel::Kernel;
using kernel::Node;
using kernel::NodeId;
using kernel::none;

// The epilogue over rows and columns. It reads float32 or int32 sums from `gemm_block` and rounds them, in
// place of reading `out`.
Kernel as_matrix(const kernel::Step& step) {
  const bool is_matmul = std::holds_alternative<kernel::Matmul>(step.work);
  const kernel::View out = is_matmul ? *result_of(step) : channels_last(*result_of(step));
  const Kernel kernel = step.epilogue ? *step.epilogue : copy_kernel(out, out);
  const int64_t pitch = primitives().panel;
  const Shape leading(kernel.axes.begin(), kernel.axes.end() - 1);
  const Shape extents = kernel::extents_of(leading);
  const Expr row = Expr::variable(count_of(extents)), column = kernel.axes.back();
  const Shape index = unflatten(row, extents);
  ExprMap<Expr> replacements;
  for (size_t i = 0; i < leading.size(); ++i) replacements.emplace(leading[i], index[i]);
  kernel::Emitter code;
  const NodeId sums =
      code.cast(code.load(gemm_block, arithmetic_type(out.dtype), row * pitch + column, none), out.dtype);
  const auto intercept = [&](const Node& load) { return load.buffer == out.buffer ? sums : none; };
  return code.finish({row, column}, {}, code.copy(kernel, replacements, intercept));
}

// The one node that reads `id`, unless anything else does too.
NodeId sole_user(const Kernel& kernel, NodeId id) {
  if (std::ranges::find(kernel.stores, id, &kernel::Store::value) != kernel.stores.end()) return none;
  std::vector<NodeId> users;
  for (NodeId other = id + 1; other < kernel.nodes.size(); ++other) {
    users.insert(users.end(), std::ranges::count(kernel.nodes[other].args, id), other);
  }
  return users.size() == 1 ? users[0] : none;
}

// Their conversions make an epilogue long, and a narrow product is so quick that it shows.
bool has_narrow_types(const Kernel& kernel) {
  return std::ranges::any_of(kernel.nodes, [](const Node& node) {
    return node.dtype != DType::f32 && node.dtype != DType::boolean;
  });
}

}  // namespace

Output::Output(const kernel::Step& step) : Output(as_matrix(step)) {}

std::optional<Output> Output::for_any_size(const kernel::Step& step) {
  if (!std::holds_alternative<kernel::Matmul>(step.work) &&
      !std::holds_alternative<kernel::Convolution>(step.work))
    return std::nullopt;
  Kernel kernel = as_matrix(step);
  const Expr row = kernel.axes[0], column = kernel.axes[1];
  if (row.extent() == 0 || column.extent() == 0) return std::nullopt;
  if (!row.extent().is_constant()) {
    constexpr int64_t most_rows = int64_t{1} << 48;  // more than an address space holds
    const Expr any_row = Expr::variable(std::min(row.range().max, most_rows) + 1);
    kernel = substitute(kernel, {{row, any_row}});
    kernel.axes.insert(kernel.axes.begin(), any_row);
  }
  // A size may stay in a term that makes rows irregular at every size. With several, one is often 1.
  const auto is_free = [&](const Expr& term) {
    return symbols_of(row.extent()).size() == 1 && !depends_on(term, column) &&
           !stride_of(term, kernel.axes[0]);
  };
  if (!column.extent().is_constant() || has_own_extents(kernel) ||
      !std::ranges::all_of(terms_with_sizes(kernel), is_free))
    return std::nullopt;
  return Output(std::move(kernel));
}

Output Output::at(const SymbolValues& sizes) const {
  if (!program_ || program_->arguments.empty()) return *this;
  const auto program = std::make_shared<TileProgram>(*program_);
  program->set_arguments(sizes);
  Output result = *this;
  result.program_ = program;
  return result;
}

Output::Output(Kernel kernel) {
  const kernel::Store& store = kernel.stores[0];
  if (kernel.stores.size() == 1 && store.mask == none && kernel.nodes[store.value].dtype == DType::f32) {
    target_ = rows_of(kernel, store.buffer, store.index);
  }
  if (kernel.nodes[0].buffer == gemm_block && kernel.nodes[0].dtype == DType::f32) {
    const NodeId last = absorb(kernel, 0);
    if (target_ && last == store.value) return;
    kernel.nodes[last] = kernel.nodes[0];
  }
  if (std::optional<Chain> chain = has_narrow_types(kernel) ? Chain::of(kernel) : std::nullopt) {
    chain_ = std::make_shared<Chain>(std::move(*chain));
    return;
  }
  const int64_t width = std::min(panel_, kernel.axes[1].extent().value());
  const Tiling tiling = {.x = 1, .y = 0, .width = width, .height = 1024 / width};
  program_ =
      std::make_shared<TileProgram>(compile_tiles(kernel, Dependence(kernel), tiling, Schedule::boxes));
}

std::optional<Output::Rows> Output::rows_of(const Kernel& kernel, kernel::BufferId buffer,
                                            const Expr& index) {
  const Expr &row = kernel.axes[0], &column = kernel.axes[1];
  const Expr pitch = stride_of(index, row).value_or(row), offset = index - pitch * row - column;
  if (!pitch.is_constant() || !offset.is_constant()) return std::nullopt;
  return Rows{buffer, offset.value(), pitch.value()};
}

NodeId Output::absorb(const Kernel& kernel, NodeId id) {
  // The other operand, if all that reads node `id` is this function of two.
  const auto operand_of = [&](Fn fn) -> const Node* {
    const NodeId user = sole_user(kernel, id);
    if (user == none || kernel.nodes[user].kind != Node::Kind::map || kernel.nodes[user].fn != fn)
      return nullptr;
    const std::vector<NodeId>& args = kernel.nodes[user].args;
    return &kernel.nodes[args[args[0] == id ? 1 : 0]];
  };
  const auto take_rows = [&](Fn fn, std::optional<Rows>& rows, bool may_differ) {
    const Node* other = operand_of(fn);
    if (other == nullptr || other->kind != Node::Kind::load || other->mask != none) return;
    const std::optional<Rows> found = rows_of(kernel, other->buffer, other->index);
    if (!found || (found->pitch != 0 && !may_differ)) return;
    rows = found;
    id = sole_user(kernel, id);
  };
  const auto take_limit = [&](Fn fn, std::optional<float>& limit) {
    const Node* other = operand_of(fn);
    if (other == nullptr || other->kind != Node::Kind::literal || std::isnan(other->value.as_double()))
      return;
    limit = static_cast<float>(other->value.as_double());
    id = sole_user(kernel, id);
  };
  take_rows(Fn::mul, scale_, false);
  take_rows(Fn::add, shift_, false);
  take_rows(Fn::add, addend_, true);
  take_limit(Fn::max, low_);
  take_limit(Fn::min, high_);
  return id;
}

Sink Output::sink(const Context& context, char* block, int64_t row, int64_t column) const {
  Sink sink = {reinterpret_cast<float*>(block), panel_};
  if (!has_rest()) sink = {target_->at(context, row, column), target_->pitch};
  if (target_) {
    sink.destination = target_->at(context, row, column);
    sink.destination_pitch = target_->pitch;
  }
  if (bias_) sink.bias = bias_->at(context, row, column);
  if (scale_) sink.scale = scale_->at(context, row, column);
  if (shift_) sink.shift = shift_->at(context, row, column);
  if (addend_) {
    sink.addend = addend_->at(context, row, column);
    sink.addend_pitch = addend_->pitch;
  }
  sink.clamps = low_ || high_;
  sink.low = low_.value_or(-INFINITY);
  sink.high = high_.value_or(INFINITY);
  return sink;
}

void Output::finish(const Context& context, char* scratch, const Sink& sink, const Box& box,
                    Ahead ahead) const {
  if (chain_) {
    primitives().run_chain({chain_->whole.data(), chain_->edge.data(), context.addresses, sink.c,
                            box.begin[0], box.begin[1], box.end[0] - box.begin[0], box.end[1] - box.begin[1],
                            ahead.rows, ahead.columns});
  }
  if (program_) run_box(*program_, context, scratch, box, sink.c - box.begin[0] * panel_ - box.begin[1]);
}

void Output::drain(const Context& context, char* scratch, char* block, const Box& box, Ahead ahead) const {
  const Sink to = sink(context, block, box.begin[0], box.begin[1]);
  if (!has_rest() || to.bias || to.scale || to.shift || to.addend || to.clamps) {
    primitives().drain_rows(reinterpret_cast<float*>(block), panel_, box.end[0] - box.begin[0],
                            box.end[1] - box.begin[1], to);
  }
  finish(context, scratch, to, box, ahead);
}

}  // namespace kilnrt::cpu
