#include "kilnrt/kernel/lower.h"

#include <algorithm>

#include "kilnrt/base/error.h"
#include "kilnrt/base/hooks.h"
#include "kilnrt/kernel/attention.h"
#include "kilnrt/kernel/elements.h"
#include "kilnrt/kernel/expand.h"
#include "kilnrt/kernel/formula.h"
#include "kilnrt/kernel/layout.h"
#include "kilnrt/kernel/narrow.h"
#include "kilnrt/kernel/placement.h"
#include "kilnrt/network/quantized.h"
#include "kilnrt/network/rewrite.h"

namespace kilnrt::kernel {
namespace {

using Role = Buffer::Role;

bool last_axis_is_dense(const View& view) { return view.sizes.back() == 1 || view.strides.back() == 1; }

// Whether each part fills whole cache lines of a row-major result, as interleaved parts do not.
bool has_long_parts(Value concat) {
  return std::ranges::all_of(concat->inputs, [&](Value part) {
    const Shape& shape = part.shape();
    return count_of({shape.begin() + concat.as<op::Concat>()->axis, shape.end()}).range().max >= 64;
  });
}

bool is_dequantized(Value x) {
  while (x.as<op::Map>() || x.as<op::Permute>() || x.as<op::Reshape>() || x.as<op::Slice>()) x = x->inputs[0];
  return x.as<op::Dequantize>() != nullptr;
}

// Indices without the cast that made them int64.
Value as_given(Value x) {
  return is_map(x, Fn::cast) && x->inputs[0].dtype() == DType::i32 ? x->inputs[0] : x;
}

class Lowering {
 public:
  Lowering(const Network& network, const Target& target)
      : network_(network),
        target_(target),
        placements_(place(network, target)),
        stored_(placements_.size()) {}

  Lowered run() && {
    result_.blocks.emplace_back();
    result_.faults = result_.add_buffer({Role::fault, {DType::i32, {}}});
    const std::vector<bool> live = live_layers(network_);
    for (const Layer& layer : network_.layers()) {
      check_interrupt();
      if (live[layer.id]) lower_layer(Value(&layer));
    }
    for (const Value x : network_.outputs) {
      const BufferId buffer =
          result_.add_buffer({Role::output, x.type(), static_cast<int>(result_.outputs.size())});
      result_.outputs.push_back(buffer);
      write(x, dense_view(buffer, x.type(), row_major(x.rank())));
    }
    // Every new value is worked out before any old one is lost.
    std::vector<View> values;
    for (const Update& update : network_.updates) values.push_back(fresh_copy(update.value));
    for (size_t i = 0; i < values.size(); ++i) {
      const View& to = stored_[network_.updates[i].target->id].value();
      if (count_of(to.sizes) != 0) append({.work = copy_kernel(values[i], to), .name = "update"}, to.buffer);
    }
    return std::move(result_);
  }

 private:
  void lower_layer(Value x) {
    if (const auto* input = x.as<op::Input>()) {
      result_.inputs.push_back(
          source(x, {Role::input, x.type(), static_cast<int>(result_.inputs.size()), {}, input->name}));
    } else if (const auto* constant = x.as<op::Constant>()) {
      source(x, {Role::constant, x.type(), none, constant->bytes, constant->name});
    } else if (const auto* state = x.as<op::State>()) {
      source(x, {Role::state, x.type(), none, state->initial, state->name});
    } else if (x.as<op::Seed>()) {
      source(x, {Role::seed, x.type()});
    } else if (const auto* check = x.as<op::Check>()) {
      lower_check(x, check->message);
    } else if (x.as<op::Bind>() || x.as<op::If>() || x.as<op::While>()) {
      end_block(x);
    } else if (const auto* call = x.as<op::Call>()) {
      lower_call(x, *call);
    } else if (const auto* result = x.as<op::Result>()) {
      const BufferId buffer = results_.at(x->inputs[0]->id)[result->index];
      stored_[x->id] = dense_view(buffer, x.type(), row_major(x.rank()));
    } else if (placements_[x->id].stored && count_of(x.shape()) != 0) {
      stored_[x->id] = store(x);
    }
  }

  BufferId source(Value x, Buffer buffer) {
    const BufferId id = result_.add_buffer(std::move(buffer));
    stored_[x->id] = dense_view(id, x.type(), row_major(x.rank()));
    return id;
  }

  View store(Value x) {
    if (stays_whole(*x, target_)) return x.as<op::Attention>() ? lower_attention(x) : lower_product(x);
    if (is_row_reduction(*x)) return lower_row_reduction(x);
    if (x.as<op::Scatter>()) return lower_scatter(x);
    if (x.as<op::Scan>() || x.as<op::Sort>()) return lower_row_pass(x);
    const Axes& wanted = placements_[x->id].order;
    const View view = allocate(x, wanted.empty() ? natural_order(x) : wanted);
    write(x, view);
    return view;
  }

  View allocate(Value x, const Axes& order, std::optional<DType> dtype = {}) {
    const Role role = placements_[x->id].constant ? Role::folded : Role::temporary;
    const Type type{dtype.value_or(x.dtype()), x.shape()};
    return dense_view(result_.add_buffer({role, type}), type, order);
  }

  View temporary(const Type& type) {
    return dense_view(result_.add_buffer({Role::temporary, type}), type, row_major(std::ssize(type.shape)));
  }

  View fresh_copy(Value x) {
    const View view = temporary(x.type());
    write(x, view);
    return view;
  }

  // `destination` is a buffer that the step writes, which tells whether it is constant folding.
  void append(Step step, BufferId destination) {
    const bool folds = result_.buffers[destination].role == Role::folded;
    (folds ? result_.folding : result_.blocks.back().steps).push_back(std::move(step));
  }

  void append_kernel(const Elements& elements, Shape axes, Shape row, const Store& store, Value x) {
    std::vector<std::string> names = elements.names();
    if (std::ranges::find(names, x->origin->node) == names.end()) names.push_back(x->origin->node);
    append({.work = elements.code.finish(std::move(axes), std::move(row), {store}), .name = join(names, "+")},
           store.buffer);
  }

  // The order that x's largest operand has.
  Axes natural_order(Value x) {
    if (x.as<op::Convolution>()) return channels_last(x.rank());
    if (x.as<op::Concat>() && !stored_[x->id]) {
      const auto larger = [](Value a, Value b) {
        return provably_less(count_of(a.shape()), count_of(b.shape()));
      };
      x = *std::ranges::max_element(x->inputs, larger);
    }
    Elements elements(result_, stored_);
    const Shape index = index_over(x.shape());
    elements.at(x, index);
    return order_of_loads(elements.code.nodes(), index, result_.buffers);
  }

  // The same, if that keeps the last axis innermost.
  Axes order_of_rows(Value x) {
    const Axes order = natural_order(x);
    return order.back() == x.rank() - 1 ? order : row_major(x.rank());
  }

  // Computes x into `view`. Each part of a concatenation goes straight to its place.
  void write(Value x, View view) {
    if (count_of(x.shape()) == 0) return;
    if (x.as<op::Reshape>() && !stored_[x->id] && is_dense_in(view, row_major(x.rank()))) {
      if (const Value whole = x->inputs[0]; whole.as<op::Concat>() && has_long_parts(whole))
        return write(whole,
                     {view.buffer, view.dtype, view.offset, whole.shape(), dense_strides(whole.shape())});
    }
    if (const auto* concat = x.as<op::Concat>(); concat && !stored_[x->id]) {
      for (const Value part : x->inputs) {
        view.sizes = part.shape();
        write(part, view);
        view.offset = view.offset + part.size(concat->axis) * view.strides[concat->axis];
      }
      return;
    }
    Elements elements(result_, stored_);
    const Shape index = index_over(x.shape());
    const Store store{view.buffer, view.offset + dot(index, view.strides),
                      elements.code.cast(elements.at(x, index), view.dtype)};
    append_kernel(elements, axes_in(index, order_of(view)), {}, store, x);
  }

  // Both views are dense, in one order.
  static Kernel copy_kernel(const View& from, const View& to, const Axes& order = {}) {
    Shape axes;
    Shape index(from.sizes.size());
    for (const int axis : order.empty() ? row_major(static_cast<int>(index.size())) : order) {
      axes.push_back(Expr::variable(from.sizes[axis]));
      index[axis] = from.sizes[axis] == 1 ? 0 : axes.back();
    }
    Emitter code;
    const NodeId element = code.load(from.buffer, from.dtype, dot(index, from.strides), none);
    return code.finish(axes, {}, {{to.buffer, dot(index, to.strides), element}});
  }

  // x as it already lies in memory, if its elements are evenly spaced there.
  std::optional<View> existing_view(Value x, DType dtype) {
    Elements elements(result_, stored_);
    const Shape index = index_over(x.shape());
    const Node& load = elements.code[elements.code.cast(elements.at(x, index), dtype)];
    if (load.kind != Node::Kind::load || load.mask != none) return std::nullopt;
    return strided_view(load.buffer, load.dtype, load.index, index, x.shape());
  }

  // A view of x that `suits` the step; failing that, a copy in `order`. `dtype` must hold x's values.
  View operand(Value x, DType dtype, const Axes& order, const std::function<bool(const View&)>& suits) {
    if (const auto view = existing_view(x, dtype); view && suits(*view)) return *view;
    if (x.as<op::Broadcast>()) {
      const Value small = x->inputs[0];
      const auto stretched = [&](View view) {
        for (int i = 0; i < x.rank(); ++i) view.strides[i] = small.size(i) == 1 ? 0 : view.strides[i];
        view.sizes = x.shape();
        return view;
      };
      if (suits(stretched(dense_view(none, small.type(), order)))) {
        return stretched(
            operand(small, dtype, order, [&](const View& view) { return suits(stretched(view)); }));
      }
    }
    const auto [copy, is_new] = copies_.try_emplace({x->id, dtype, order});
    if (is_new) write(x, copy->second = allocate(x, order, dtype));
    return copy->second;
  }

  View dense_operand(Value x, const Axes& order) {
    return operand(x, x.dtype(), order, [&](const View& view) { return is_dense_in(view, order); });
  }

  // Dense from the start of its buffer, and so aligned.
  View whole_operand(Value x, const Axes& order) {
    return operand(x, x.dtype(), order,
                   [&](const View& view) { return is_dense_in(view, order) && view.offset == 0; });
  }

  View lower_product(Value x) {
    const Values& in = x->inputs;
    const Axes order = x.as<op::Convolution>() ? channels_last(x.rank()) : row_major(x.rank());
    const bool is_grouped = x.as<op::GroupedMatmul>() != nullptr;
    const bool is_whole = is_grouped && target_.aligns_groups;
    std::optional<View> third;
    if (in.size() == 3) third = dense_operand(is_whole ? as_given(in[2]) : in[2], {0});
    const std::optional<View> bias = is_grouped ? std::nullopt : third;
    const View product = allocate(x, order);
    const View result = allocate(x, order);
    Step step{.epilogue = copy_kernel(product, result, order), .name = x->origin->node};
    if (const auto* convolution = x.as<op::Convolution>()) {
      const bool taps_outermost = target_.wants_taps_outermost && target_.wants_taps_outermost(*x);
      Axes weight_order = order;
      if (taps_outermost) std::ranges::rotate(weight_order, weight_order.begin() + 1);
      step.work = Convolution{
          *convolution,  dense_operand(in[0], order), dense_operand(in[1], weight_order), bias, product,
          taps_outermost};
    } else if (const Value weights = narrow_weights_of(*x, target_)) {
      Matmul matmul{.a = whole_operand(in[0], order), .bias = bias, .out = product};
      set_narrow_weights(matmul, weights,
                         [&](Value part, const Axes& in_order) { return whole_operand(part, in_order); });
      step.work = matmul;
    } else if (is_narrow_product(*x)) {
      Axes b_order = order;
      std::swap(b_order[x.rank() - 1], b_order[x.rank() - 2]);
      step.work = Matmul{.a = whole_operand(in[0], order),
                         .b = whole_operand(in[1], b_order),
                         .bias = bias,
                         .out = product,
                         .fast_accumulation = x.as<op::Matmul>()->fast_accumulation};
    } else {
      const bool is_weight = placements_[in[1]->id].constant || is_dequantized(in[1]);
      const bool along_k = (target_.weights_along_k && is_weight) || is_whole;
      const int depth = in[1].rank() - 2;
      Axes b_order = row_major(depth + 2);
      if (along_k) std::swap(b_order[depth], b_order[depth + 1]);
      const auto suits_b = [&](const View& b) {
        return is_matrix(b) && (!along_k || b.sizes[depth] == 1 || b.strides[depth] == 1);
      };
      const bool are_alike = !bias && narrowest_type(in[0]) == narrowest_type(in[1]);
      const DType dtype = are_alike ? narrowest_type(in[0]) : x.dtype();
      step.work =
          Matmul{.a = is_whole ? whole_operand(in[0], order) : operand(in[0], dtype, order, is_matrix),
                 .b = is_whole ? whole_operand(in[1], b_order) : operand(in[1], dtype, b_order, suits_b),
                 .bias = bias,
                 .out = product,
                 .group_ends = is_grouped ? third : std::nullopt};
    }
    append(std::move(step), result.buffer);
    return result;
  }

  std::optional<Kernel> mask_code(Value mask) {
    if (mask.as<op::Broadcast>() || existing_view(mask, mask.dtype())) return std::nullopt;
    Elements elements(result_, stored_);
    Shape axes;
    for (const Expr& size : mask.shape()) axes.push_back(Expr::variable(size));
    const Kernel code = elements.code.finish(axes, {}, {{none, 0, elements.at(mask, axes)}});
    return is_cheap_mask(code) ? std::optional(code) : std::nullopt;
  }

  // The Gather, if x is rows of a paged cache, [N, heads, head_dim], that it picks for each batch and key.
  Value gathered_rows(Value x) const {
    const auto* permute = x.as<op::Permute>();
    if (!permute || permute->order != Axes{0, 2, 1, 3}) return {};
    const Value gather = x->inputs[0];
    const bool fits = gather.as<op::Gather>() && !stored_[gather->id] && gather->inputs.size() == 2 &&
                      gather->inputs[1].rank() == 2 && provably_less(0, gather->inputs[0].size(0));
    return fits ? gather : Value();
  }

  View pages_of(Value gather) {
    View view = operand(gather->inputs[0], gather.dtype(), row_major(3), last_axis_is_dense);
    view.sizes = {gather.size(0), gather.size(2), gather.size(1), gather.size(3)};
    view.strides = {0, view.strides[1], view.strides[0], 1};
    return view;
  }

  // The Gather's indices, with a fault for any that is out of range. Layers that share them check them once.
  View checked_rows(Value gather) {
    const Value pages = gather->inputs[0], rows = gather->inputs[1];
    for (const auto& [other, view] : checked_rows_) {
      if (other->inputs[1] == rows && other->inputs[0].size(0) == pages.size(0)) return view;
    }
    Elements elements(result_, stored_);
    const Shape index = index_over(rows.shape());
    NodeId mask = none;
    const NodeId row = elements.code.index(elements.indexed(pages, {rows}, index, mask, *gather)[0]);
    const View view = temporary(rows.type());
    append_kernel(elements, axes_in(index, row_major(2)), {}, {view.buffer, dot(index, view.strides), row},
                  gather);
    return checked_rows_.emplace_back(gather, view).second;
  }

  View lower_attention(Value x) {
    const Values& in = x->inputs;
    const Axes plain = row_major(4);
    const Axes& wanted = placements_[x->id].order;
    const auto rows = [&](int i) {
      return operand(in[i], x.dtype(), order_of_rows(in[i]), last_axis_is_dense);
    };
    const bool is_on_tensor_cores = target_.packs_masks && is_half(x.dtype());
    Attention step{*x.as<op::Attention>(), rows(0)};
    const Value keys = gathered_rows(in[1]), values = gathered_rows(in[2]);
    const bool gathers = is_on_tensor_cores ? provably_at_most(x.size(2), few_queries)
                                            : target_.gathers_keys && x.size(2) == 1;
    if (gathers && !placements_[x->id].constant && keys && values && keys->inputs[1] == values->inputs[1] &&
        keys->inputs[0].size(0) == values->inputs[0].size(0)) {
      step.k = pages_of(keys), step.v = pages_of(values), step.key_rows = checked_rows(keys);
    } else {
      step.k = rows(1), step.v = rows(2);
    }
    const auto any = [](const View& /*view*/) { return true; };
    // Kernels load the bits of 64 keys at once.
    const auto has_whole_rows = [](const View& view) {
      const auto is_aligned = [](const Expr& e) { return provably_multiple(e, 4); };
      return view.strides[3] == 1 && is_aligned(view.offset) &&
             std::all_of(view.strides.begin(), view.strides.end() - 1, is_aligned);
    };
    const size_t plain_inputs = in.size() - step.attributes.formula_operands;
    if (step.attributes.mask_is_packed) {
      step.mask = operand(in[3], in[3].dtype(), plain, has_whole_rows);
    } else if (plain_inputs == 4) {
      if (is_on_tensor_cores) step.mask_code = mask_code(in[3]);
      if (!step.mask_code) step.mask = operand(in[3], in[3].dtype(), plain, any);
    }
    if (plain_inputs == 5) step.summary = operand(in[4], in[4].dtype(), plain, any);
    if (!step.attributes.formula.empty()) step.mask_code = code_of_formula(x, Elements(result_, stored_));
    step.out = allocate(x, !wanted.empty() && wanted.back() == 3 ? wanted : plain);
    append({.work = step, .name = x->origin->node}, step.out.buffer);
    return step.out;
  }

  View lower_row_pass(Value x) {
    const View rows = dense_operand(x->inputs[0], row_major(2));
    const View out = allocate(x, row_major(2));
    Step step{.name = x->origin->node};
    if (const auto* scan = x.as<op::Scan>()) {
      step.work = Scan{scan->fn, rows, out};
    } else {
      step.work = Sort{x.as<op::Sort>()->descending, rows, out};
    }
    append(std::move(step), out.buffer);
    return out;
  }

  View lower_row_reduction(Value x) {
    const auto& [fn, axes] = *x.as<op::Reduce>();
    Elements elements(result_, stored_);
    Shape kept = index_over(x->inputs[0].shape());
    const NodeId total =
        elements.code.cast(elements.code.fold(fn, elements.at(x->inputs[0], kept)), x.dtype());
    const Axes order = order_of_loads(elements.code.nodes(), kept, result_.buffers);
    Shape row(kept.size(), 0);
    for (const int axis : axes) std::swap(kept[axis], row[axis]);
    const View view = allocate(x, order);
    append_kernel(elements, axes_in(kept, order), axes_in(row, order),
                  {view.buffer, dot(kept, view.strides), total}, x);
    return view;
  }

  View lower_scatter(Value x) {
    const Values& in = x->inputs;
    const View view = allocate(x, natural_order(in[0]));
    write(in[0], view);
    if (count_of(in[1].shape()) == 0) return view;
    Elements elements(result_, stored_);
    const Shape index = index_over(in[1].shape());
    NodeId mask = elements.at(in[2], Shape(index.begin(), index.begin() + in[2].rank()));
    const Shape target = elements.indexed(in[0], Values(in.begin() + 3, in.end()), index, mask, *x);
    const Store store{view.buffer, dot(target, view.strides), elements.at(in[1], index), mask,
                      x.as<op::Scatter>()->combine};
    append_kernel(elements, axes_in(index, row_major(in[1].rank())), {}, store, x);
    return view;
  }

  void lower_check(Value x, const std::string& message) {
    if (count_of(x.shape()) == 0) return;
    Elements elements(result_, stored_);
    const Shape index = index_over(x.shape());
    const NodeId fails = elements.code.map(Fn::bit_not, {elements.at(x, index)}, DType::boolean);
    const NodeId code = elements.code.literal(result_.fault_code(message), DType::i32);
    append_kernel(elements, axes_in(index, row_major(x.rank())), {}, {result_.faults, 0, code, fails}, x);
  }

  // What it changes is a copy, which elide_copies spares if nothing else needs the old value.
  void lower_call(Value x, const op::Call& attributes) {
    Call call{attributes};
    for (const Type& type : attributes.outputs) call.results.push_back(temporary(type));
    for (const Value input : x->inputs) {
      const bool is_changed = std::ranges::count(attributes.changed, std::ssize(call.inputs)) > 0;
      const Axes order = row_major(input.rank());
      const auto suits = [&](const View& view) {
        return is_dense_in(view, order) && provably_multiple(view.offset * size_of(view.dtype), 16);
      };
      call.inputs.push_back(is_changed || count_of(input.shape()) == 0
                                ? fresh_copy(input)
                                : operand(input, input.dtype(), order, suits));
      call.inputs.back().dtype = input.dtype();  // kernels load a uint64 as an int64
      if (is_changed) call.results.push_back(call.inputs.back());
    }
    std::vector<BufferId>& results = results_[x->id];
    for (const View& view : call.results) results.push_back(view.buffer);
    result_.blocks.back().steps.push_back({.work = std::move(call), .name = x->origin->node});
  }

  void end_block(Value x) {
    std::vector<BufferId> operands;
    for (const Value input : x->inputs) operands.push_back(fresh_copy(input).buffer);
    Block& block = result_.blocks.back();
    block.ending = x;
    block.operands = std::move(operands);
    if (!x.as<op::Bind>()) {
      const Network& nested = x.as<op::If>() ? *x.as<op::If>()->then_branch : *x.as<op::While>()->body;
      for (const Value y : nested.outputs)
        block.results.push_back(result_.add_buffer({Role::temporary, y.type()}));
    }
    results_[x->id] = block.results;
    result_.blocks.emplace_back();
  }

  const Network& network_;
  const Target& target_;
  std::vector<Placement> placements_;
  std::vector<std::optional<View>> stored_;
  std::map<std::tuple<int, DType, Axes>, View> copies_;
  std::vector<std::pair<Value, View>> checked_rows_;
  std::map<int, std::vector<BufferId>> results_;  // of the layers that are read through Result
  Lowered result_;
};

}  // namespace

BufferId Lowered::add_buffer(Buffer buffer) {
  buffers.push_back(std::move(buffer));
  return static_cast<BufferId>(buffers.size()) - 1;
}

int Lowered::fault_code(const std::string& message) {
  const auto position = std::ranges::find(fault_messages, message) - fault_messages.begin();
  if (position == std::ssize(fault_messages)) fault_messages.push_back(message);
  return static_cast<int>(position) + 1;
}

Lowered lower(const Network& network, const Target& target) { return Lowering(network, target).run(); }

}  // namespace kilnrt::kernel
