#include "kilnrt/convert/aliasing.h"

#include <algorithm>

#include "kilnrt/convert/common.h"

namespace kilnrt {
namespace {

// The layers that a view is made of, first to last, unless one of them has several inputs.
std::optional<Values> chain_of(Value view) {
  Values chain;
  for (; view->inputs.size() == 1; view = view->inputs[0]) chain.push_back(view);
  std::ranges::reverse(chain);
  return view.as<op::Input>() != nullptr ? std::optional(chain) : std::nullopt;
}

// Whether `x` is the memory of an input or a state, which a Scatter changes in place.
bool is_kept(Value x) {
  while (x.as<op::Scatter>() != nullptr) x = x->inputs[0];
  return x.as<op::Input>() != nullptr || x.as<op::State>() != nullptr;
}

// Choosing between the old and the new elements fuses with what surrounds it, but visits them all.
bool is_large_block(const Layer& layer, const op::Slice& slice) {
  constexpr int64_t share = 8;
  const auto is_one = [](const Expr& step) { return step == 1; };
  return std::ranges::all_of(slice.steps, is_one) &&
         provably_at_most(count_of(layer.inputs[0].shape()), share * count_of(layer.type.shape));
}

bool is_cheap_to_undo(Value layer, bool kept) {
  if (const auto* slice = layer.as<op::Slice>()) return !kept && is_large_block(*layer, *slice);
  return layer.as<op::Reshape>() != nullptr || layer.as<op::Permute>() != nullptr ||
         layer.as<op::Map>() != nullptr;
}

// The input of `layer` that gives `result`, and is otherwise like `old`.
Value undo(Value layer, Value old, Value result) {
  if (layer.as<op::Map>() != nullptr) return bitcast(result, old.dtype());
  if (const auto* permutation = layer.as<op::Permute>()) {
    Axes inverse(old.rank());
    for (int i = 0; i < old.rank(); ++i) inverse[permutation->order[i]] = i;
    return permute(result, inverse);
  }
  const auto* slice = layer.as<op::Slice>();
  if (slice == nullptr) return reshape(result, old.shape());
  Shape after;
  for (int i = 0; i < old.rank(); ++i) after.push_back(old.size(i) - slice->starts[i] - result.size(i));
  const Value inside = full(old.network(), 1, DType::boolean, result.shape());
  return select(pad(inside, slice->starts, after, 0), pad(result, slice->starts, after, 0), old);
}

// The view of each axis's positions tells where the part's elements belong.
Value scatter_view(Value x, const Tensor::View& view, Value part) {
  refuse_unless(x.dtype() == part.dtype(), "a write through this view of another dtype");
  if (x.rank() == 0) {
    return squeeze(scatter_view(unsqueeze(x, 0), [&](Value v) { return view(squeeze(v, 0)); }, part), 0);
  }
  Values indices;
  for (int axis = 0; axis < x.rank(); ++axis) {
    indices.push_back(view(broadcast(positions(x.network(), x.shape(), axis), x.shape())));
  }
  return scatter(x, indices, part);
}

bool is_one(const aten::Meta::Size& size) { return size && *size == 1; }

// Runs of axes that follow each other in memory, as their count of elements and their innermost stride.
std::optional<std::vector<std::pair<Expr, Expr>>> runs_of(const aten::Meta& meta) {
  std::vector<std::pair<Expr, Expr>> runs;
  for (size_t i = meta.sizes.size(); i-- > 0;) {
    const aten::Meta::Size &size = meta.sizes[i], &stride = meta.strides[i];
    if (is_one(size)) continue;
    if (!size || !stride) return {};
    if (!runs.empty() && runs.back().first * runs.back().second == *stride) {
      runs.back().first = runs.back().first * *size;
    } else {
      runs.emplace_back(*size, *stride);
    }
  }
  return runs;
}

}  // namespace

Value replace_view(Value x, const Tensor::View& view, Value part) {
  Network scratch;
  const Value traced = view(input(scratch, "", x.type()));
  part = broadcast(cast(part, traced.dtype()), traced.shape());
  if (count_of(part.shape()) == 0) return x;

  const std::optional<Values> chain = chain_of(traced);
  const bool kept = is_kept(x);
  if (!chain || !std::ranges::all_of(*chain, [&](Value layer) { return is_cheap_to_undo(layer, kept); })) {
    return scatter_view(x, view, part);
  }
  Values inputs = {x};
  for (const Value layer : *chain)
    inputs.push_back(x.network().add(layer->op, {inputs.back()}, layer.type()));
  for (size_t i = chain->size(); i-- > 0;) part = undo((*chain)[i], inputs[i], part);
  return part;
}

Value replace_slice(Value x, int axis, const Expr& start, Value part, const Expr& step) {
  return replace_view(x, [&](Value v) { return slice(v, axis, start, part.size(axis), step); }, part);
}

Tensor::Tensor(Tensor& parent, View view, Value value)
    : value_(value),
      owner_(parent.owner_),
      parent_(&parent),
      view_(std::move(view)),
      version_(owner_->version_) {}

Value Tensor::read() {
  std::vector<Tensor*> stale;
  for (Tensor* t = this; t->version_ != owner_->version_; t = t->parent_) stale.push_back(t);
  for (size_t i = stale.size(); i-- > 0;) {
    stale[i]->value_ = stale[i]->view_(stale[i]->parent_->value_);
    stale[i]->version_ = owner_->version_;
  }
  return value_;
}

void Tensor::write(Value value) {
  value = broadcast(cast(value, value_.dtype()), value_.shape());
  std::vector<const View*> views;
  for (const Tensor* t = this; t != owner_; t = t->parent_) views.push_back(&t->view_);
  const auto whole_view = [&](Value x) {
    for (size_t i = views.size(); i-- > 0;) x = (*views[i])(x);
    return x;
  };
  if (this != owner_) owner_->value_ = replace_view(owner_->value_, whole_view, value);
  version_ = ++owner_->version_;
  value_ = value;
}

std::optional<Axes> memory_order(const aten::Meta& meta) {
  Axes left = all_axes(static_cast<int>(meta.sizes.size())), order;
  for (Expr run = 1; !left.empty();) {
    const auto next = std::find_if(left.rbegin(), left.rend(), [&](int axis) {
      return run == 0 || is_one(meta.sizes[axis]) || meta.strides[axis] == run;
    });
    if (next == left.rend()) return {};
    const aten::Meta::Size& size = meta.sizes[*next];
    if (!size) return {};
    run = run * *size;
    order.insert(order.begin(), *next);
    std::erase(left, order.front());
  }
  return order;
}

// A reshape that copies gives a row-major result, and only from an input that is not row-major.
bool reshapes_in_place(const aten::Meta& from, const aten::Meta& to) {
  const auto before = runs_of(from), after = runs_of(to);
  if (!before || !after) return true;
  const auto same_stride = [](const auto& a, const auto& b) { return a.second == b.second; };
  return std::ranges::equal(*before, *after, same_stride);
}

bool same_layout(const aten::Meta& a, const aten::Meta& b) {
  if (a.sizes.size() != b.sizes.size()) return false;
  for (size_t i = 0; i < a.sizes.size(); ++i) {
    if (!is_one(a.sizes[i]) && a.strides[i] != b.strides[i]) return false;
  }
  return true;
}

}  // namespace kilnrt
