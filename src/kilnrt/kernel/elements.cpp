#include "kilnrt/kernel/elements.h"

#include <algorithm>

#include "kilnrt/base/error.h"
#include "kilnrt/network/builder.h"

namespace kilnrt::kernel {
namespace {

// Axes are matched in the smallest groups of equal size. One flat position would do, but out-of-range
// indices under a mask, and symbolic sizes, would then entangle axes that the reshape leaves alone.
Shape index_before_reshape(const Shape& index, const Shape& to, const Shape& from) {
  Shape result;
  size_t done = 0;
  const auto part = [](const Shape& shape, size_t begin, size_t end) {
    return Shape(shape.begin() + static_cast<ptrdiff_t>(begin), shape.begin() + static_cast<ptrdiff_t>(end));
  };
  const auto take_group = [&](size_t to_end, size_t from_end) {
    const Expr position = dot(part(index, done, to_end), dense_strides(part(to, done, to_end)));
    for (const Expr& e : unflatten(position, part(from, result.size(), from_end))) result.push_back(e);
    done = to_end;
  };
  for (size_t end = 1; end < to.size(); ++end) {
    const Expr count = count_of(part(to, done, end));
    for (size_t from_end = result.size(); from_end < from.size(); ++from_end) {
      if (count_of(part(from, result.size(), from_end)) != count) continue;
      take_group(end, from_end);
      break;
    }
  }
  take_group(to.size(), from.size());
  return result;
}

// The most elements that an adaptive window spans.
Expr widest_window(const Expr& from, const Expr& to) {
  if (!from.is_constant() || !to.is_constant()) return ceildiv(from, to) + 1;
  int64_t widest = 0;
  for (int64_t i = 0; i < std::min<int64_t>(to.value(), 1 << 16); ++i) {
    widest = std::max(widest, (ceildiv(from * (i + 1), to) - floordiv(from * i, to)).value());
  }
  return to.value() <= 1 << 16 ? Expr(widest) : ceildiv(from, to) + 1;
}

}  // namespace

Shape index_over(const Shape& shape) {
  Shape index;
  for (const Expr& size : shape) index.push_back(size == 1 ? 0 : Expr::variable(size));
  return index;
}

NodeId Elements::at(Value x, const Shape& index, NodeId mask) {
  if (count_of(x.shape()) == 0) return code.literal(0, x.dtype());
  bool in_range = true;
  for (int i = 0; i < x.rank() && mask != none && in_range; ++i) {
    in_range =
        provably_at_most(0, index[i]) && provably_less(index[i], x.size(i)) && x.size(i).range().min > 0;
  }
  if (const auto& view = stored_[x->id]) {
    return code.load(view->buffer, view->dtype, view->offset + dot(index, view->strides),
                     in_range ? none : mask);
  }
  for (auto [it, end] = known_.equal_range(x->id); it != end; ++it) {
    if (it->second.mask == mask && it->second.index == index) return it->second.node;
  }
  const NodeId node = compute(x, index, mask);
  known_.emplace(x->id, Known{index, mask, node});
  const std::string& name = x->origin->node;
  if (!name.empty() && std::ranges::find(names_, name) == names_.end()) names_.push_back(name);
  return node;
}

Shape Elements::indexed(Value data, const Values& indices, const Shape& index, NodeId& mask,
                        const Layer& layer) {
  const auto rest = index.begin() + indices[0].rank();
  const Origin& origin = *layer.origin;
  const NodeId wanted = mask;
  Shape source;
  for (const Value positions : indices) {
    const Expr& limit = data.size(static_cast<int>(source.size()));
    const int fault =
        lowered_.fault_code(str("an index is out of range for an axis of size ", limit, " in ", origin.target,
                                origin.source.empty() ? "" : " at ", origin.source));
    const NodeId position = at(positions, Shape(index.begin(), rest), wanted);
    source.push_back(code.let(position, limit, wanted, lowered_.faults, fault));
    mask = code.both(mask, code.test(limit - 1));
  }
  source.insert(source.end(), rest, index.end());
  return source;
}

NodeId Elements::compute(Value x, const Shape& index, NodeId mask) {
  const Values& in = x->inputs;
  if (const auto* literal = x.as<op::Literal>()) return code.literal(literal->value, x.dtype());
  if (const auto* size = x.as<op::Size>()) return code.index(size->value);
  if (x.as<op::Iota>()) return code.index(index[0]);
  if (x.as<op::Concat>()) return concatenated(x, index, mask);
  if (x.as<op::Reduce>()) return reduced(x, index, mask);
  if (x.as<op::Pool>()) return pooled(x, index, mask);
  if (x.as<op::Convolution>()) return convolved(x, index, mask);
  if (x.as<op::Dequantize>()) return dequantized(x, index, mask);
  if (const auto* map = x.as<op::Map>()) {
    std::vector<NodeId> args;
    for (const Value operand : in) args.push_back(at(operand, index, mask));
    return code.map(map->fn, std::move(args), x.dtype());
  }
  Shape source = index;
  if (x.as<op::Reshape>()) {
    source = index_before_reshape(index, x.shape(), in[0].shape());
  } else if (x.as<op::Gather>()) {
    source = indexed(in[0], Values(in.begin() + 1, in.end()), index, mask, *x);
  } else if (const auto* permute = x.as<op::Permute>()) {
    for (int i = 0; i < x.rank(); ++i) source[permute->order[i]] = index[i];
  } else if (const auto* slice = x.as<op::Slice>()) {
    for (int i = 0; i < x.rank(); ++i) source[i] = slice->starts[i] + index[i] * slice->steps[i];
  } else if (x.as<op::Broadcast>()) {
    for (int i = 0; i < x.rank(); ++i) source[i] = in[0].size(i) == 1 ? 0 : index[i];
  } else if (const auto* pad = x.as<op::Pad>()) {
    NodeId within = none;
    for (int i = 0; i < x.rank(); ++i) {
      source[i] = index[i] - pad->before[i];
      if (!provably_at_most(pad->before[i], 0)) within = code.both(within, code.test(source[i]));
      if (!provably_at_most(x.size(i) - pad->before[i], in[0].size(i))) {
        within = code.both(within, code.test(in[0].size(i) - 1 - source[i]));
      }
    }
    const NodeId inner = at(in[0], source, code.both(mask, within));
    return code.select(within, inner, at(in[1], {}, mask));
  } else {
    require(x.as<op::Bind>() || x.as<op::Check>(), "a ", name_of(x->op), " layer has no scalar code");
  }
  return at(in[0], source, mask);
}

NodeId Elements::dequantized(Value x, const Shape& index, NodeId mask) {
  const Values& in = x->inputs;
  const auto block_of = [&](Value blocks) {
    Shape source = index;
    for (int i = 0; i < x.rank(); ++i) {
      if (blocks.size(i) == x.size(i)) continue;
      source[i] =
          blocks.size(i) == 1 ? 0 : floordiv(index[i], max(floordiv(x.size(i), max(blocks.size(i), 1)), 1));
    }
    return at(blocks, source, mask);
  };
  const auto whole = [&](Fn fn, NodeId a, NodeId b) {
    return code.map(fn, {code.cast(a, DType::i32), code.cast(b, DType::i32)}, DType::i32);
  };
  const auto real = [&](Fn fn, NodeId a, NodeId b) {
    return code.map(fn, {code.cast(a, DType::f32), code.cast(b, DType::f32)}, DType::f32);
  };
  NodeId y = block_of(in[0]);
  if (x.as<op::Dequantize>()->packed) {
    y = whole(Fn::bit_and, whole(Fn::shr, y, code.index(mod(index.back(), 2) * 4)), code.index(15));
    y = whole(Fn::sub, y, code.index(8));
  }
  if (in.size() == 3 && !is_float(in[2].dtype())) y = real(Fn::sub, y, block_of(in[2]));
  if (literal_of(in[1]) != Scalar(1.0)) y = real(Fn::mul, y, block_of(in[1]));
  if (in.size() == 3 && is_float(in[2].dtype())) y = real(Fn::add, y, block_of(in[2]));
  return code.cast(y, x.dtype());
}

NodeId Elements::concatenated(Value x, const Shape& index, NodeId mask) {
  const int axis = x.as<op::Concat>()->axis;
  NodeId result = none;
  Shape source = index;
  for (const Value part : x->inputs) {
    const NodeId reached = result == none ? none : code.test(source[axis]);
    const NodeId unfinished = code.test(part.size(axis) - 1 - source[axis]);
    const NodeId element = at(part, source, code.both(mask, code.both(reached, unfinished)));
    result = code.select(reached, element, result);
    source[axis] = source[axis] - part.size(axis);
  }
  return result;
}

// Over those of `axes` that are variables.
NodeId Elements::fold(Fn fn, NodeId body, Shape axes) {
  std::erase(axes, 0);
  const DType dtype = arithmetic_type(code[body].dtype);
  if (points_of(axes) == 0) return code.literal(identity_of(fn, code[body].dtype), dtype);
  return axes.empty() ? code.cast(body, dtype) : code.fold(fn, body, std::move(axes));
}

NodeId Elements::reduced(Value x, const Shape& index, NodeId mask) {
  const auto& [fn, axes] = *x.as<op::Reduce>();
  Shape source = index;
  Shape loops;
  for (const int axis : axes) loops.push_back(source[axis] = index_over({x->inputs[0].size(axis)})[0]);
  return code.cast(fold(fn, at(x->inputs[0], source, mask), loops), x.dtype());
}

NodeId Elements::pooled(Value x, const Shape& index, NodeId mask) {
  const op::Pool& pool = *x.as<op::Pool>();
  const Value input = x->inputs[0];
  const int first = x.rank() - static_cast<int>(pool.windows.size());
  struct Visit {
    Shape loops;
    Expr position;
    NodeId within = none, element = none;
  };
  const auto visit_window = [&] {
    Visit visit;
    Shape source = index;
    for (int i = first; i < x.rank(); ++i) {
      const op::Window& w = pool.windows[i - first];
      const Expr& size = input.size(i);
      const Expr step = index_over({w.adaptive ? widest_window(size, x.size(i)) : w.size})[0];
      source[i] = w.adaptive ? floordiv(index[i] * size, x.size(i)) + step
                             : index[i] * w.stride - w.before + step * w.dilation;
      const NodeId within = w.adaptive ? code.test(ceildiv((index[i] + 1) * size, x.size(i)) - 1 - source[i])
                                       : code.inside(source[i], size);
      visit.within = code.both(visit.within, within);
      visit.position = visit.position * size + source[i];
      visit.loops.push_back(step);
    }
    visit.element = at(input, source, code.both(mask, visit.within));
    return visit;
  };
  const auto fold_where = [&](Fn fn, NodeId where, NodeId element, const Shape& loops) {
    const DType dtype = code[element].dtype;
    return fold(fn, code.select(where, element, code.literal(identity_of(fn, dtype), dtype)), loops);
  };
  const Visit values = visit_window();
  const Fn fn = pool.kind == op::Pool::Kind::sum ? Fn::add : Fn::max;
  const NodeId folded = code.cast(fold_where(fn, values.within, values.element, values.loops), input.dtype());
  if (pool.kind != op::Pool::Kind::argmax) return folded;

  const auto position_where = [&](Fn pick, Fn compare, bool with_itself) {
    const Visit v = visit_window();
    const NodeId matches = code.map(compare, {v.element, with_itself ? v.element : folded}, DType::boolean);
    return fold_where(pick, code.both(v.within, matches), code.index(v.position), v.loops);
  };
  const NodeId first_maximum = position_where(Fn::min, Fn::eq, false);
  if (!is_float(input.dtype())) return first_maximum;
  const NodeId last_nan = position_where(Fn::max, Fn::ne, true);
  return code.select(code.map(Fn::ne, {folded, folded}, DType::boolean), last_nan, first_maximum);
}

NodeId Elements::convolved(Value x, const Shape& index, NodeId mask) {
  const op::Convolution& conv = *x.as<op::Convolution>();
  const Value input = x->inputs[0];
  const Expr group_inputs = floordiv(input.size(1), conv.groups);
  const Expr group_outputs = floordiv(x.size(1), conv.groups);
  const Expr channel = index_over({group_inputs})[0];
  Shape source = {index[0], floordiv(index[1], group_outputs) * group_inputs + channel};
  Shape tap = conv.transposed ? Shape{source[1], mod(index[1], group_outputs)} : Shape{index[1], channel};
  Shape loops;
  NodeId within = none;
  for (int i = 2; i < x.rank(); ++i) {
    const op::Window& w = conv.windows[i - 2];
    const Expr step = index_over({w.size})[0];
    const Expr shifted = index[i] + w.before - step * w.dilation;
    source.push_back(conv.transposed ? floordiv(shifted, w.stride)
                                     : index[i] * w.stride - w.before + step * w.dilation);
    if (conv.transposed) within = code.both(within, code.test(-mod(shifted, w.stride)));
    within = code.both(within, code.inside(source.back(), input.size(i)));
    tap.push_back(step);
    loops.push_back(step);
  }
  loops.push_back(channel);
  const DType dtype = arithmetic_type(x.dtype());
  const NodeId pixel = code.cast(at(input, source, code.both(mask, within)), dtype);
  const NodeId product = code.map(Fn::mul, {pixel, code.cast(at(x->inputs[1], tap, mask), dtype)}, dtype);
  NodeId sum = fold(Fn::add, code.select(within, product, code.literal(0, dtype)), loops);
  if (x->inputs.size() == 3)
    sum = code.map(Fn::add, {sum, code.cast(at(x->inputs[2], {index[1]}, mask), dtype)}, dtype);
  return code.cast(sum, x.dtype());
}

}  // namespace kilnrt::kernel
