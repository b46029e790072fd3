// Reads and writes at positions that a tensor gives along one axis.
#include "kilnrt/convert/composite.h"

namespace kilnrt {
namespace {

// --- Reads

Datum gather_elements(const Call& c) {
  c.ignore({"sparse_grad"});
  const Value x = at_least_1d(c.self()), index = c.tensor("index");
  const int axis = c.axis("dim", x.rank());
  if (count_of(index.shape()) == 0) return full(c.network(), 0, x.dtype(), index.shape());
  return reshape(take_along(x, axis, at_least_1d(index)), index.shape());
}

Datum index_select(const Call& c) {
  const Value x = c.self();
  const Value taken = take(at_least_1d(x), c.axis("dim", x.rank()), flatten(c.tensor("index")));
  return x.rank() == 0 ? reshape(taken, {}) : taken;
}

Value take_flat(Value x, Value index) {
  return take(flatten(x), 0, wrap_indices(index, count_of(x.shape())));
}

Datum take_along_dim(const Call& c) {
  const Value x = c.self(), index = c.tensor("indices");
  if (!c.has("dim")) return take(flatten(x), 0, flatten(index));
  const int axis = c.axis("dim", x.rank());
  const Shape others = broadcast_shapes(with_size(x.shape(), axis, 1), with_size(index.shape(), axis, 1));
  return take_along(broadcast(x, with_size(others, axis, x.size(axis))), axis,
                    broadcast(wrap_indices(index, x.size(axis)), with_size(others, axis, index.size(axis))));
}

// --- Writes

// Writes updates into a tensor shaped like the call's first argument, at the call's positions.
using Writer = std::function<Value(Value x, Value updates, std::optional<Fn> combine)>;

// The index has the tensor's rank, and one entry for each element written.
Writer element_writer(const Call& c) {
  const int axis = c.axis("dim", c.self().rank());
  const Value index = at_least_1d(c.tensor("index"));
  return [=](Value x, Value updates, std::optional<Fn> combine) {
    if (count_of(index.shape()) == 0) return x;
    for (int i = 0; i < updates.rank(); ++i) updates = slice(updates, i, 0, index.size(i));
    Values indices = all_positions(x.network(), index.shape());
    indices[axis] = index;
    return reshape(scatter(at_least_1d(x), indices, updates, combine), x.shape());
  };
}

// The index is a vector, with one entry for each slice written.
Writer slice_writer(const Call& c, Value index) {
  const int axis = c.axis("dim", c.self().rank());
  return [=](Value x, Value updates, std::optional<Fn> combine) {
    if (updates.rank() > 0) updates = move_axis(updates, axis, 0);
    const Value written = scatter(move_axis(at_least_1d(x), axis, 0), {flatten(index)}, updates, combine);
    return reshape(move_axis(written, 0, axis), x.shape());
  };
}

Fn reducer_named(const std::string& name) {
  if (name == "sum" || name == "add" || name == "mean") return Fn::add;
  if (name == "prod" || name == "multiply") return Fn::mul;
  if (name == "amax" || name == "max") return Fn::max;
  refuse_unless(name == "amin" || name == "min", "unknown reduction ", name);
  return Fn::min;
}

// Half types accumulate in f32.
Value merge(const Writer& write, Fn fn, Value x, Value updates) {
  return cast(write(widen(x), widen(updates), combiner(fn, x.dtype())), x.dtype());
}

Value write_reduced(const Call& c, const Writer& write, Value updates) {
  const std::string name = c.text("reduce");
  const bool include_self = c.flag("include_self", true);
  Value x = widen(c.self());
  const Fn fn = combiner(reducer_named(name), x.dtype());
  if (!include_self) x = write(x, scalar_like(x, identity_of(fn, x.dtype())), {});
  x = write(x, widen(updates), fn);
  if (name == "mean") {
    const Value one = scalar_like(x, 1);
    const Value count = maximum(write(full_like(x, include_self ? 1 : 0), one, Fn::add), 1);
    // Integers round down.
    x = is_float(x.dtype()) ? x / count : x / count - cast(lt(map(Fn::rem, x, count), 0), x.dtype());
  }
  return cast(x, c.self().dtype());
}

Datum scatter_elements(const Call& c) {
  const Value updates = c.operand(c.has("src") ? "src" : "value", c.self().dtype());
  return c.has("reduce") ? write_reduced(c, element_writer(c), updates)
                         : element_writer(c)(c.self(), updates, {});
}

Datum scatter_add(const Call& c) { return merge(element_writer(c), Fn::add, c.self(), c.tensor("src")); }

Datum index_add(const Call& c) {
  Value source = widen(c.tensor("source"));
  if (c.has("alpha"))
    source = map(combiner(Fn::mul, source.dtype()), source, c.operand("alpha", source.dtype()));
  return merge(slice_writer(c, c.tensor("index")), Fn::add, c.self(), source);
}

Datum index_reduce(const Call& c) {
  return write_reduced(c, slice_writer(c, c.tensor("index")), c.tensor("source"));
}

Datum index_fill(const Call& c) {
  const Value x = c.self();
  const Value index = wrap_indices(c.tensor("index"), at_least_1d(x).size(c.axis("dim", x.rank())));
  return slice_writer(c, index)(x, c.operand("value", x.dtype()), {});
}

Datum put(const Call& c) {
  const Value x = flatten(c.self()), source = flatten(c.tensor("source"));
  const Value index = wrap_indices(flatten(c.tensor("index")), x.size(0));
  const auto combine = c.flag("accumulate") ? std::optional(combiner(Fn::add, x.dtype())) : std::nullopt;
  return reshape(scatter(x, {index}, source, combine), c.self().shape());
}

// The running count of the mask says which element each place takes, so no size depends on the data.
Datum masked_scatter(const Call& c) {
  const Shape shape = broadcast_shapes(c.self().shape(), c.tensor("mask").shape());
  const Value mask = flatten(broadcast(c.tensor("mask"), shape));
  const Value count = scan(Fn::add, cast(mask, DType::i64), 0);
  // Places that the mask leaves alone read an element put in front, which exists even if the source is empty.
  const Value source = pad(flatten(c.tensor("source")), {1}, {0}, 0);
  return select(reshape(mask, shape), reshape(take(source, 0, count), shape), c.self());
}

Converter max_unpool(int spatial) {
  return [spatial](const Call& c) {
    c.ignore({"stride", "padding"});
    const Value x = c.self();
    const Shape outer = sub_shape(x.shape(), 0, -spatial), sizes = c.sizes("output_size");
    const Shape rows = {count_of(outer), count_of(sub_shape(x.shape(), -spatial))};
    const Value zeros = full(c.network(), 0, x.dtype(), {rows[0], count_of(sizes)});
    const Values indices = {positions(c.network(), rows, 0), reshape(c.tensor("indices"), rows)};
    return reshape(scatter(zeros, indices, reshape(x, rows)), outer + sizes);
  };
}

// --- Bags of embeddings

// The integer that fills x, if it is a number or a size.
std::optional<Expr> integer_of(Value x) {
  while (x.as<op::Broadcast>() || x.as<op::Reshape>()) x = x->inputs[0];
  if (const auto* size = x.as<op::Size>()) return size->value;
  const auto* literal = x.as<op::Literal>();
  return literal && is_integer(x.dtype()) ? std::optional<Expr>(literal->value.as_int()) : std::nullopt;
}

// The step of offsets that are an arange from 0, as PyTorch makes them for a matrix of indices.
std::optional<Expr> spacing_of(Value offsets) {
  if (offsets.as<op::Iota>()) return 1;
  const auto* map = offsets.as<op::Map>();
  if (!map || (offsets.dtype() != DType::i64 && offsets.dtype() != DType::i32)) return {};
  auto inner = spacing_of(offsets->inputs[0]), number = integer_of(offsets->inputs.back());
  if (map->fn == Fn::cast || (map->fn == Fn::add && number == Expr(0))) return inner;
  return map->fn == Fn::mul && inner && number ? std::optional(*inner * *number) : std::nullopt;
}

// The results after the first serve the backward pass.
Datum embedding_bag(const Call& c) {
  enum Mode : uint8_t { summed, averaged, greatest };
  c.ignore({"scale_grad_by_freq", "sparse"});
  const Value weight = c.tensor("weight"), index = c.tensor("indices"), offsets = c.tensor("offsets");
  refuse_unless(index.rank() == 1, "the indices must be a vector");
  const int64_t mode = c.integer("mode", summed);
  const Expr bags = offsets.size(0) - (c.flag("include_last_offset") ? 1 : 0);
  // Bags of one length are a reduction, which sums in registers. Any others are a scatter.
  const auto length = spacing_of(offsets);
  const bool are_even = length && bags * *length == index.size(0) && bags != 0;
  const Value bag = are_even ? Value() : segment_numbers(offsets, index.size(0));

  Value counted = are_even ? Value() : ge(bag, 0) & lt(bag, size_like(bag, bags));
  if (c.has("padding_idx")) {
    Expr padding = c.integer("padding_idx");
    // In the private forms, -1 stands for no padding.
    if (padding.value() < 0 && c.overload() == "padding_idx") padding = padding + weight.size(0);
    const Value is_real = ne(index, size_like(index, padding));
    if (!provably_less(padding, 0)) counted = counted ? counted & is_real : is_real;
  }
  Value rows = widen(take(weight, 0, index));
  if (c.has("per_sample_weights")) rows = rows * unsqueeze(widen(c.tensor("per_sample_weights")), 1);

  const auto fold = [&](Fn fn, Value values) {
    const Scalar nothing = identity_of(fn, rows.dtype());
    if (!are_even)
      return scatter(full(c.network(), nothing, rows.dtype(), {bags, values.size(1)}), {bag}, values, fn,
                     counted);
    if (counted) values = select(unsqueeze(counted, 1), values, nothing);
    return squeeze(reduce(fn, reshape(values, {bags, *length, values.size(1)}), {1}), 1);
  };
  Value result = fold(mode == greatest ? Fn::max : Fn::add, rows);
  if (mode != summed) {
    const Value count = counted ? fold(Fn::add, full(c.network(), 1, rows.dtype(), {index.size(0), 1}))
                                : size_like(rows, length.value());
    result = select(eq(count, 0), 0, mode == averaged ? result / count : result);
  }
  return Values{cast(result, weight.dtype()), Value(), Value(), Value()};
}

Datum embedding_renorm(const Call& c) {
  const Value weight = c.self(), index = wrap_indices(flatten(c.tensor("indices")), weight.size(0));
  const Value rows = widen(take(weight, 0, index));
  const Value norm = vector_norm(rows, {1}, c.real("norm_type"));
  const double limit = c.real("max_norm");
  const Value limited = select(gt(norm, limit), rows * (limit / (norm + 1e-7)), rows);
  return scatter(weight, {index}, cast(limited, weight.dtype()));
}

}  // namespace

Rows scatter_converters() {
  return {
      {"gather", gather_elements},
      {"index_select", index_select},
      {"take", [](const Call& c) { return take_flat(c.self(), c.tensor("index")); }},
      {"take_along_dim", take_along_dim},
      {"scatter scatter_reduce", scatter_elements},
      {"scatter_add", scatter_add},
      {"index_add", index_add},
      {"index_reduce", index_reduce},
      {"index_fill", index_fill},
      {"put", put},
      {"masked_scatter", masked_scatter},
      {"max_unpool2d", max_unpool(2)},
      {"max_unpool3d", max_unpool(3)},
      {"embedding_bag _embedding_bag _embedding_bag_forward_only", embedding_bag},
      {"embedding_renorm", embedding_renorm},
  };
}

}  // namespace kilnrt
