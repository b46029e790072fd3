#include "kilnrt/onnx/translate.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "kilnrt/base/error.h"
#include "kilnrt/network/builder.h"
#include "kilnrt/network/rewrite.h"
#include "kilnrt/onnx/quantization.h"
#include "kilnrt/onnx/restrict.h"

namespace kilnrt::onnx {
namespace {

constexpr int most_axes = 8;

// What restrict_network leaves of the scalar functions. `ne` is the negation of its operator.
const std::map<Fn, const char*> operators = {
    {Fn::exp, "Exp"},     {Fn::log, "Log"},     {Fn::sqrt, "Sqrt"},      {Fn::sin, "Sin"},
    {Fn::cos, "Cos"},     {Fn::tan, "Tan"},     {Fn::asin, "Asin"},      {Fn::acos, "Acos"},
    {Fn::atan, "Atan"},   {Fn::sinh, "Sinh"},   {Fn::cosh, "Cosh"},      {Fn::tanh, "Tanh"},
    {Fn::asinh, "Asinh"}, {Fn::acosh, "Acosh"}, {Fn::atanh, "Atanh"},    {Fn::erf, "Erf"},
    {Fn::ceil, "Ceil"},   {Fn::floor, "Floor"}, {Fn::round, "Round"},    {Fn::abs, "Abs"},
    {Fn::neg, "Neg"},     {Fn::bit_not, "Not"}, {Fn::add, "Add"},        {Fn::sub, "Sub"},
    {Fn::mul, "Mul"},     {Fn::div, "Div"},     {Fn::pow, "Pow"},        {Fn::min, "Min"},
    {Fn::max, "Max"},     {Fn::bit_and, "And"}, {Fn::bit_or, "Or"},      {Fn::bit_xor, "Xor"},
    {Fn::eq, "Equal"},    {Fn::ne, "Equal"},    {Fn::le, "LessOrEqual"}, {Fn::lt, "Less"},
    {Fn::select, "Where"}};

const std::map<Fn, const char*> reductions = {
    {Fn::add, "ReduceSum"}, {Fn::mul, "ReduceProd"}, {Fn::min, "ReduceMin"}, {Fn::max, "ReduceMax"}};

Bytes in_stored_type(const Bytes& bytes, DType type) {
  if (stored_type(type) == type) return bytes;
  const Bytes host = bytes.on_host();
  const size_t count = bytes.size / size_of(type), size = size_of(stored_type(type));
  std::vector<char> wide(count * size);
  for (size_t i = 0; i < count; ++i) {
    const char* element = static_cast<const char*>(host.data.get()) + i * size_of(type);
    Scalar::read(type, element).write(stored_type(type), &wide[i * size]);
  }
  return Bytes::copy_of(wide.data(), wide.size());
}

Type stored(const Type& type) { return {stored_type(type.dtype), type.shape}; }

Attributes window_attributes(const std::vector<op::Window>& windows) {
  Integers sizes, strides, dilations, pads(2 * windows.size());
  for (size_t i = 0; i < windows.size(); ++i) {
    sizes.push_back(windows[i].size.value());
    strides.push_back(windows[i].stride.value());
    dilations.push_back(windows[i].dilation.value());
    pads[i] = pads[windows.size() + i] = windows[i].before.value();
  }
  return {{"kernel_shape", sizes}, {"strides", strides}, {"dilations", dilations}, {"pads", pads}};
}

// The flags whose number of true ones is x, if x is such a count.
Value counted_flags(Value x) {
  while (x.as<op::Reshape>()) x = x->inputs[0];
  if (!x.as<op::Reduce>() || x.as<op::Reduce>()->fn != Fn::add) return {};
  const auto* map = x->inputs[0].as<op::Map>();
  const bool is_cast = map != nullptr && map->fn == Fn::cast;
  return is_cast && x->inputs[0]->inputs[0].dtype() == DType::boolean ? x->inputs[0]->inputs[0] : Value();
}

class Translator {
 public:
  explicit Translator(Emitter& out) : out_(out) {}

  Names run(const Network& network, const Names& sources) {
    names_.resize(network.layers().size());
    const Values given = sources_of(network);
    for (size_t i = 0; i < given.size(); ++i) names_[given[i]->id] = sources[i];
    const std::vector<bool> live = live_layers(network);
    for (const Layer& layer : network.layers()) {
      if (!live[layer.id]) continue;
      x_ = Value(&layer);
      out_.origin = layer.origin;
      try {
        names_[layer.id] = translate_layer();
      } catch (const UnsupportedError& error) {
        names_[layer.id] = out_.refuse(error.what(), inputs());
        results_[layer.id] = {};
      }
    }
    return names_;
  }

 private:
  Name translate_layer() {
    if (x_.as<op::Input>() || x_.as<op::State>()) return name(x_);
    if (x_.as<op::Quantize>() || x_.as<op::Dequantize>())
      return emit_quantization(x_, [&](Value x) { return name(x); }, out_);
    const auto is_double = [](Value x) { return x.dtype() == DType::f64; };
    require<UnsupportedError>(!is_double(x_) && std::ranges::none_of(x_->inputs, is_double),
                              "TensorRT has no float64");
    require<UnsupportedError>(x_.rank() <= most_axes, "TensorRT's tensors have at most ", most_axes, " axes");
    if (is_static(x_.shape()) && count_of(x_.shape()) == 0)
      return out_.weight("empty", stored(x_.type()), {});
    return std::visit([&](const auto& attributes) { return emit(attributes); }, x_->op);
  }

  const Name& name(Value x) const { return names_[x->id]; }
  const Name& in(size_t i) const { return name(x_->inputs[i]); }
  Names inputs(size_t from = 0) const {
    Names names;
    for (size_t i = from; i < x_->inputs.size(); ++i) names.push_back(in(i));
    return names;
  }
  Name reshaped(const Name& x, const Shape& shape) {
    return out_.add("Reshape", {x, out_.sizes(shape)}, {{"allowzero", 1}});
  }
  // From `shape` to the layer's own.
  Name expanded(const Name& x, const Shape& shape) {
    if (shape == x_.shape()) return x;
    if (x_.dtype() != DType::bf16) return out_.add("Expand", {x, out_.sizes(x_.shape())});
    // ONNX Runtime does not expand bfloat16.
    return out_.cast(out_.add("Expand", {out_.cast(x, DType::f32), out_.sizes(x_.shape())}), DType::bf16);
  }

  // Sources have their names already, and restrict_network leaves no attention.
  Name emit(const auto& /*a*/) { fail("there is no translation of ", name_of(x_->op)); }
  Name emit(const op::Literal& a) { return out_.number(a.value, stored_type(x_.dtype())); }
  Name emit(const op::Size& a) { return reshaped(out_.size(a.value), {}); }
  Name emit(const op::Constant& a) {
    const std::string label = a.name.empty() ? x_->origin->node + ".folded" : a.name;
    return out_.weight(label, stored(x_.type()), in_stored_type(a.bytes, x_.dtype()));
  }
  Name emit(const op::Iota& /*a*/) {
    const Expr& count = x_.size(0);
    const Name end =
        count.is_constant() ? out_.number(count.value(), DType::i64) : reshaped(out_.size(count), {});
    return out_.add("Range", {out_.number(0, DType::i64), end, out_.number(1, DType::i64)});
  }
  Name emit(const op::Seed& /*a*/) {
    fail<UnsupportedError>("random operators have no exact form in TensorRT");
  }

  Name emit(const op::Map& a) {
    const Value last = x_->inputs.back();
    if (a.fn == Fn::cast) {
      require<UnsupportedError>(!is_float8(x_.dtype()), "TensorRT makes float8 only with a fixed scale");
      return stored_type(last.dtype()) == stored_type(x_.dtype()) ? in(0)
                                                                  : out_.cast(in(0), stored_type(x_.dtype()));
    }
    require<UnsupportedError>(operators.contains(a.fn), "TensorRT has no ", name_of(a.fn));
    // An optimizer may take x == x to be true.
    if ((a.fn == Fn::eq || a.fn == Fn::ne) && x_->inputs[0] == last && is_float(last.dtype())) {
      const Name is_nan = out_.add("IsNaN", {in(0)});
      return a.fn == Fn::ne ? is_nan : out_.add("Not", {is_nan});
    }
    // ONNX's operators broadcast by themselves.
    Names operands;
    Shape shape;
    for (Value x : x_->inputs) {
      while (x.as<op::Broadcast>() || (x.as<op::Reshape>() && x->inputs[0].rank() == 0)) x = x->inputs[0];
      operands.push_back(name(x));
      shape = broadcast_shapes(shape, x.shape());
    }
    const Name result = out_.add(operators.at(a.fn), operands);
    return expanded(a.fn == Fn::ne ? out_.add("Not", {result}) : result, shape);
  }

  Name emit(const op::Reshape& /*a*/) { return reshaped(in(0), x_.shape()); }
  Name emit(const op::Broadcast& /*a*/) { return expanded(in(0), x_->inputs[0].shape()); }
  Name emit(const op::Concat& a) { return out_.add("Concat", inputs(), {{"axis", a.axis}}); }

  Name emit(const op::Permute& a) {
    if (const Name taken = take_in_place(a.order); !taken.empty()) return taken;
    return out_.add("Transpose", {in(0)}, {{"perm", Integers(a.order.begin(), a.order.end())}});
  }

  // `take` moves an axis to the front and back again, where ONNX can gather along any.
  Name take_in_place(const Axes& order) {
    const Value picked = x_->inputs[0];
    if (!picked.as<op::Gather>() || !picked->inputs[0].as<op::Permute>()) return {};
    const Axes& moved = picked->inputs[0].as<op::Permute>()->order;
    const Value index = picked->inputs[1];
    Axes back(order.size());
    std::iota(back.begin(), back.end(), 0);
    std::rotate(back.begin(), back.begin() + index.rank(), back.begin() + index.rank() + moved[0]);
    if (!std::is_sorted(moved.begin() + 1, moved.end()) || order != back) return {};
    return out_.add("Gather", {name(picked->inputs[0]->inputs[0]), name(index)}, {{"axis", moved[0]}});
  }

  Name emit(const op::Slice& a) {
    Shape starts, ends, axes, steps;
    for (int i = 0; i < x_.rank(); ++i) {
      const Expr& size = x_->inputs[0].size(i);
      if (a.starts[i] == 0 && a.steps[i] == 1 && x_.size(i) == size) continue;
      // Going backwards, the bounds count from the end, so that one can lie before the first element.
      starts.push_back(a.steps[i].range().max < 0 ? a.starts[i] - size : a.starts[i]);
      ends.push_back(starts.back() + x_.size(i) * a.steps[i]);
      axes.emplace_back(i);
      steps.push_back(a.steps[i]);
    }
    if (axes.empty()) return in(0);
    return out_.add("Slice",
                    {in(0), out_.sizes(starts), out_.sizes(ends), out_.sizes(axes), out_.sizes(steps)});
  }

  Name emit(const op::Pad& a) {
    Shape amounts = a.before;
    for (int i = 0; i < x_.rank(); ++i) amounts.push_back(x_.size(i) - x_->inputs[0].size(i) - a.before[i]);
    return out_.add("Pad", {in(0), out_.sizes(amounts), in(1)});
  }

  Name emit(const op::Gather& /*a*/) { return out_.add("Gather", inputs()); }

  Name emit(const op::Scatter& /*a*/) {
    return out_.add("ScatterND", {in(0), reshaped(in(3), {x_->inputs[3].size(0), 1}), in(1)});
  }

  Name emit(const op::Reduce& a) {
    if (a.axes.empty()) return in(0);
    return out_.add(reductions.at(a.fn), {in(0), out_.integers({a.axes.begin(), a.axes.end()})});
  }

  Name emit(const op::Scan& a) { return out_.add("CumSum", {in(0), out_.number(a.axis, DType::i64)}); }

  Name emit(const op::Sort& a) {
    const Expr& count = x_.size(a.axis);
    const Attributes attributes{{"axis", a.axis}, {"largest", a.descending ? 1 : 0}};
    return out_.add_with_outputs(2, "TopK", {in(0), out_.size(count)}, attributes)[1];
  }

  Name emit(const op::Pool& a) {
    Attributes attributes = window_attributes(a.windows);
    if (a.kind == op::Pool::Kind::max) return out_.add("MaxPool", {in(0)}, attributes);
    attributes.emplace_back("count_include_pad", 1);
    const int64_t count = volume_of(a.windows).value();
    return out_.add("Mul", {out_.add("AveragePool", {in(0)}, attributes), out_.number(count, x_.dtype())});
  }

  Name emit(const op::Softmax& a) {
    return out_.add(a.log ? "LogSoftmax" : "Softmax", {in(0)}, {{"axis", a.axis}});
  }

  Name emit(const op::Normalization& a) {
    const Shape shape(x_.shape().begin() + a.axes.front(), x_.shape().end());
    const auto filled = [&](int value) {
      return out_.add("Expand", {out_.number(value, x_.dtype()), out_.sizes(shape)});
    };
    return out_.add("LayerNormalization", {in(0), filled(1), filled(0)},
                    {{"axis", a.axes.front()}, {"epsilon", static_cast<float>(a.epsilon)}});
  }

  Name emit(const op::Matmul& /*a*/) {
    Names operands;
    Shape batch;
    for (Value x : {x_->inputs[0], x_->inputs[1]}) {
      const Value once = x.as<op::Broadcast>() ? x->inputs[0] : x;
      if (once.size(-2) == x.size(-2) && once.size(-1) == x.size(-1)) x = once;
      operands.push_back(name(x));
      batch = broadcast_shapes(batch, {x.shape().begin(), x.shape().end() - 2});
    }
    batch.insert(batch.end(), {x_.size(-2), x_.size(-1)});
    const Name product = out_.add("MatMul", operands);
    return expanded(x_->inputs.size() == 3 ? out_.add("Add", {product, in(2)}) : product, batch);
  }

  Name emit(const op::Convolution& a) {
    require<UnsupportedError>(is_float(x_.dtype()), "TensorRT has no convolution of ", x_.dtype());
    require<UnsupportedError>(is_static(x_->inputs[1].shape()),
                              "a convolution's weight must have a fixed shape");
    require<UnsupportedError>(volume_of(a.windows).value() <= largest_3d_window,
                              "a convolution's window may have at most ", largest_3d_window, " elements");
    Attributes attributes = window_attributes(a.windows);
    attributes.emplace_back("group", a.groups);
    if (!a.transposed) return out_.add("Conv", inputs(), attributes);
    Integers extra;
    for (int i = 2; i < x_.rank(); ++i) {
      extra.push_back(output_padding(a.windows[i - 2], x_->inputs[0].size(i), x_.size(i)).value());
    }
    attributes.emplace_back("output_padding", extra);
    return out_.add("ConvTranspose", inputs(), attributes);
  }

  // NonZero is the documented way for data to decide a size in TensorRT.
  Name emit(const op::Bind& a) {
    const Value flags = counted_flags(x_->inputs[0]);
    out_.define(a.symbol, flags ? out_.axis_size(out_.add("NonZero", {out_.cast(name(flags), DType::f32)}), 1)
                                : reshaped(in(0), {1}));
    return in(0);
  }

  // ONNX has no assertions. The summary lists them.
  Name emit(const op::Check& /*a*/) { return in(0); }

  static Names call(const Network& network, const Names& operands, Emitter& out) {
    const Names names = translate(network, operands, out);
    Names results;
    for (const Value output : network.outputs) results.push_back(names[output->id]);
    return results;
  }

  static void give(const Names& results, const Values& values, Emitter& out) {
    for (size_t i = 0; i < results.size(); ++i)
      out.give(results[i], {out.fresh("result"), stored(values[i].type())});
  }

  Name emit(const op::If& a) {
    const auto branch = [&](const Network& network) {
      const auto graph = std::make_shared<Graph>();
      Emitter inner = out_.nested(*graph);
      give(call(network, inputs(1), inner), network.outputs, inner);
      return graph;
    };
    const Attributes branches{{"then_branch", branch(*a.then_branch)},
                              {"else_branch", branch(*a.else_branch)}};
    results_[x_->id] = out_.add_with_outputs(a.then_branch->outputs.size(), "If", {in(0)}, branches);
    return {};
  }

  // ONNX's body gives the condition for the next turn, so that is emitted twice.
  Name emit(const op::While& a) {
    const auto graph = std::make_shared<Graph>();
    graph->inputs = {{out_.fresh("turn"), {DType::i64, {}}}, {out_.fresh("goes_on"), {DType::boolean, {}}}};
    Emitter inner = out_.nested(*graph);
    Names operands = inputs();
    Names starts{"", call(*a.condition, operands, out_)[0]};
    for (size_t i = 0; i < a.body->outputs.size(); ++i) {
      graph->inputs.push_back({out_.fresh("carried"), stored(x_->inputs[i].type())});
      starts.push_back(std::exchange(operands[i], graph->inputs.back().name));
    }
    const Names next = call(*a.body, operands, inner);
    std::ranges::copy(next, operands.begin());
    give(call(*a.condition, operands, inner), a.condition->outputs, inner);
    give(next, a.body->outputs, inner);
    out_.origin = x_->origin;
    results_[x_->id] = out_.add_with_outputs(next.size(), "Loop", starts, {{"body", graph}});
    return {};
  }

  static Name emit(const op::Call& a) { fail<UnsupportedError>("ONNX cannot hold a call of ", a.name); }

  Name emit(const op::Result& a) {
    const Names& results = results_.at(x_->inputs[0]->id);
    return results.empty() ? in(0) : results[a.index];
  }

  Emitter& out_;
  Value x_;  // the layer at hand
  Names names_;
  std::map<int, Names> results_;  // of each If and While; none if it was refused
};

}  // namespace

Values sources_of(const Network& network) {
  Values sources = network.inputs();
  for (const Layer& layer : network.layers()) {
    if (std::holds_alternative<op::State>(layer.op)) sources.emplace_back(&layer);
  }
  return sources;
}

Names translate(const Network& network, const Names& sources, Emitter& out) {
  return Translator(out).run(network, sources);
}

}  // namespace kilnrt::onnx
