#include "kilnrt/kernel/placement.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "kilnrt/kernel/expand.h"
#include "kilnrt/network/quantized.h"
#include "kilnrt/network/rewrite.h"

namespace kilnrt::kernel {
namespace {

constexpr int most_inlined_layers = 96;  // bounds kernels, and the recursion that builds them
constexpr int most_repeated_layers = 48;
constexpr int most_selected_parts = 4;  // a longer concatenation is written part by part

template <typename... Kinds>
bool is(Value x) {
  return (x.as<Kinds>() || ...);
}

// A view, or a cast that is better repeated than stored at its greater width.
bool is_transparent(Value x) {
  const auto* map = x.as<op::Map>();
  if (map && map->fn == Fn::cast) return size_of(x.dtype()) > size_of(x->inputs[0].dtype());
  return is<op::Reshape, op::Permute, op::Slice, op::Broadcast, op::Pad, op::Bind, op::Check, op::Dequantize>(
      x);
}

bool is_simple(Value x) {
  const auto* map = x.as<op::Map>();
  if (!map) return is<op::Literal, op::Size, op::Iota>(x) || is_transparent(x);
  return map->fn >= Fn::ceil && map->fn != Fn::pow && map->fn != Fn::atan2;
}

// Whether `user` evaluates elements of its input number `i` more than once.
bool rereads(Value user, size_t i, const Target& target) {
  if (is<op::Broadcast>(user)) return count_of(user.shape()) != count_of(user->inputs[0].shape());
  if (is<op::Convolution>(user)) return !stays_whole(*user, target);
  if (is<op::Pad, op::Dequantize>(user)) return i >= 1;
  if (is<op::Gather>(user))
    return !provably_at_most(count_of(user.shape()), count_of(user->inputs[i].shape()));
  const auto* pool = user.as<op::Pool>();
  if (!pool) return false;
  return pool->kind == op::Pool::Kind::argmax || std::ranges::any_of(pool->windows, [](const op::Window& w) {
           return w.adaptive || !provably_at_most(w.size, w.stride);
         });
}

// The order in which a step of its own wants its input number `i`.
Axes order_for(Value user, size_t i) {
  const int rank = user->inputs[i].rank();
  if (is<op::Convolution>(user) && i < 2) return channels_last(rank);
  if ((is<op::Matmul, op::GroupedMatmul>(user) && i == 0) || is<op::Scan, op::Sort, op::Call>(user))
    return row_major(rank);
  return {};
}

// A reshape regroups runs of axes. An order carries over if it keeps each run together.
Axes order_before_reshape(Value view, Axes order) {
  const Shape& from = view->inputs[0].shape();
  std::erase_if(order, [&](int axis) { return view.size(axis) == 1; });
  if (order.empty() || std::ranges::is_sorted(order))
    return order.empty() ? order : row_major(std::ssize(from));
  const auto position_of = [&](int axis) {
    const Expr outside = count_of({view.shape().begin(), view.shape().begin() + axis});
    int position = 0;
    while (position <= std::ssize(from) && count_of({from.begin(), from.begin() + position}) != outside)
      ++position;
    return position;
  };
  Axes result;
  for (auto next = order.begin(); next != order.end();) {
    const int begin = position_of(*next);
    int end = *next;
    while (end < view.rank() && (view.size(end) == 1 || (next != order.end() && *next == end)))
      next += view.size(end++) == 1 ? 0 : 1;
    const int stop = end == view.rank() ? static_cast<int>(from.size()) : position_of(end);
    if (std::max(begin, stop) > std::ssize(from)) return {};
    for (int axis = begin; axis < stop; ++axis) result.push_back(axis);
  }
  return result.size() == from.size() ? result : Axes{};
}

// The order of a view's input that gives the view `order`.
Axes order_behind(Value view, Axes order) {
  if (const auto* permute = view.as<op::Permute>()) {
    for (int& axis : order) axis = permute->order[axis];
  }
  return is<op::Reshape>(view) ? order_before_reshape(view, std::move(order)) : order;
}

// A gather that gives one axis a new length.
bool is_resampling(Value x) { return is<op::Gather>(x) && x->inputs.size() == 2 && x->inputs[1].rank() == 1; }

// A table that is broadcast, such as rotary angles, is read far more often than written, so it follows its
// readers rather than its source. Only an image's readers may walk it in another order than row-major.
bool is_broadcast_table(Value user) {
  if (!is<op::Broadcast>(user)) return false;
  const Value table = user->inputs[0];
  return table.rank() >= 2 && table.size(-1) != 1 && (table.rank() < 4 || table.size(1) == 1);
}

// For each layer, the order in which the kernel that it ends up in will walk it, where that is known.
std::vector<Axes> walks_of(const Network& network, const std::vector<Placement>& placements) {
  std::vector<Axes> walks(placements.size());
  for (const Value x : network.outputs) walks[x->id] = row_major(x.rank());
  for (const Layer& layer : network.layers() | std::views::reverse) {
    const Value user(&layer);
    if (!placements[layer.id].order.empty()) walks[layer.id] = placements[layer.id].order;
    const bool keeps_axes = is<op::Map, op::Concat>(user) || is_transparent(user) || is_resampling(user);
    if (walks[layer.id].empty() || !keeps_axes) continue;
    const Axes walk = order_behind(user, walks[layer.id]);
    for (const Value input : layer.inputs) {
      if (input.rank() == std::ssize(walk)) walks[input->id] = walk;
    }
  }
  return walks;
}

// Whether `user` takes its input number `i` into attention's formula, or is on the way there itself.
bool feeds_formula(Value user, size_t i, bool is_on_the_way) {
  const Value x = user->inputs[i];
  // What is the same for all queries or all keys is small, and better stored.
  const bool is_small = is<op::Broadcast>(user) && (x.rank() < 2 || x.size(-1) == 1 || x.size(-2) == 1);
  const auto* attention = user.as<op::Attention>();
  if (attention) return i + attention->formula_operands >= user->inputs.size();
  return is_on_the_way && !is_small &&
         (is<op::Gather>(user) ? i > 0 : is<op::Map>(user) || is_transparent(user));
}

struct Use {
  int count = 0;
  bool reread = false;
  bool at_run_time = false;
  bool as_levels = false;  // of a Dequantize. Nothing on the way to them is cheaper to store.
  bool outside_formulas = false;
};

}  // namespace

Axes row_major(int rank) {
  Axes order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Axes channels_last(int rank) {
  Axes order = row_major(rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

DType narrowest_type(Value x) {
  while (x.as<op::Reshape>() || x.as<op::Permute>() || x.as<op::Slice>() || x.as<op::Broadcast>())
    x = x->inputs[0];
  const bool is_cast = x.as<op::Map>() && x.as<op::Map>()->fn == Fn::cast;
  return is_cast && x.dtype() == DType::f32 && is_half(x->inputs[0].dtype()) ? x->inputs[0].dtype()
                                                                             : x.dtype();
}

bool is_row_reduction(const Layer& layer) {
  const auto* reduce = std::get_if<op::Reduce>(&layer.op);
  if (!reduce) return false;
  Expr length = 1;
  for (const int axis : reduce->axes) length = length * layer.inputs[0].size(axis);
  return length.range().max > 8;
}

std::vector<Placement> place(const Network& network, const Target& target) {
  const auto& layers = network.layers();
  const std::vector<bool> live = live_layers(network);
  std::vector<Placement> result(layers.size());
  const std::vector<bool> constant = constant_layers(network);
  for (size_t id = 0; id < layers.size(); ++id) result[id].constant = constant[id];

  // Uses and preferences pass backwards through views, to the layer that does the work.
  std::vector<Use> uses(layers.size());
  const auto use_outside = [&](Value x) { uses[x->id] = {uses[x->id].count + 1, false, true, false, true}; };
  std::ranges::for_each(network.outputs, use_outside);
  std::ranges::for_each(network.updates, use_outside, &Update::value);
  for (auto layer = layers.rbegin(); layer != layers.rend(); ++layer) {
    const Value user(&*layer);
    if (!live[user->id]) continue;
    if (is<op::Bind, op::Check>(user)) use_outside(user);
    const Use own = is_transparent(user) ? uses[user->id] : Use{1, false, false};
    for (size_t i = 0; i < user->inputs.size(); ++i) {
      const int id = user->inputs[i]->id;
      if (is<op::Map>(user) && i > 0 && user->inputs[i - 1]->id == id) continue;
      uses[id].count = std::min(uses[id].count + own.count, 2);
      uses[id].reread |= own.reread || rereads(user, i, target);
      uses[id].as_levels |= is<op::Dequantize>(user) && i == 0 && is<op::Map>(user->inputs[0]);
      uses[id].outside_formulas |= !feeds_formula(user, i, !uses[user->id].outside_formulas);
      uses[id].at_run_time |= own.at_run_time || !result[user->id].constant;
      const Axes order = is_transparent(user) || is<op::Concat>(user)
                             ? order_behind(user, result[user->id].order)
                             : order_for(user, i);
      if (!order.empty() && user->inputs[i].rank() > 0) result[id].order = order;
      if (result[id].order.empty() && is_broadcast_table(user)) result[id].order = row_major(user.rank());
    }
  }

  const std::vector<Axes> walks = walks_of(network, result);
  std::vector<bool> resamples(layers.size());
  std::vector<bool> reads_sums(layers.size());  // of a narrow product, which are wider than what they become
  std::vector<int> inlined(layers.size());      // how many layers evaluating one element takes
  std::vector<bool> trivial(layers.size());     // a little arithmetic on positions, with no loads
  for (const Layer& layer : layers) {
    const Value x(&layer);
    const int id = layer.id;
    inlined[id] = 1;
    trivial[id] = is_simple(x);
    resamples[id] = is_resampling(x);
    for (const Value input : layer.inputs) {
      inlined[id] += result[input->id].stored ? 0 : inlined[input->id];
      trivial[id] = trivial[id] && trivial[input->id];
      reads_sums[id] =
          reads_sums[id] || is_narrow_product(*input) || (reads_sums[input->id] && !result[input->id].stored);
      resamples[id] = resamples[id] || (resamples[input->id] && !result[input->id].stored);
    }
    trivial[id] = trivial[id] && inlined[id] <= most_repeated_layers;
    const bool is_step =
        is<op::Input, op::Constant, op::State, op::Seed, op::Scatter, op::Scan, op::Sort, op::Result>(x) ||
        stays_whole(layer, target) || is_row_reduction(layer) ||
        (is<op::Concat>(x) && std::ssize(layer.inputs) > most_selected_parts);
    const bool worth_storing = uses[id].count > 1 || uses[id].reread || uses[id].as_levels ||
                               is<op::Convolution>(x) || (result[id].constant && uses[id].at_run_time);
    // A number for each query and key costs more to load than to work out again.
    const bool is_formula = live[id] && !uses[id].outside_formulas && is<op::Map, op::Gather>(x);
    result[id].stored = is_step || inlined[id] > most_inlined_layers ||
                        (worth_storing && !trivial[id] && !is_transparent(x) && !is_formula);
    // A reduction cannot be the product's epilogue, but the work before it can.
    if (target.is_memory_bound && is_row_reduction(layer) && reads_sums[id]) {
      Value operand = layer.inputs[0];
      while (is_transparent(operand)) operand = operand->inputs[0];
      if (is_half(operand.dtype())) result[operand->id].stored = true;
    }
    // An image that is enlarged an axis at a time should be transposed, if at all, while it is small.
    if (resamples[id] && uses[id].reread) result[id].order = walks[id];
  }
  return result;
}

}  // namespace kilnrt::kernel
