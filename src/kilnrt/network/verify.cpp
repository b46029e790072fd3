#include <algorithm>
#include <numeric>

#include "kilnrt/base/error.h"
#include "kilnrt/network/quantized.h"

namespace kilnrt {
namespace {

class Verifier {
 public:
  explicit Verifier(const Layer& layer)
      : layer_(layer), in_(layer.inputs), dtype_(layer.type.dtype), shape_(layer.type.shape) {}

  void run() const {
    expect(std::ranges::all_of(in_, [&](Value x) { return x && x->network == layer_.network; }),
           "an input is missing or belongs to another network");
    for (const Expr& size : shape_) holds(1 - less(size, 0), "a size is negative");
    std::visit([&](const auto& attributes) { check(attributes); }, layer_.op);
    const auto is_unsigned = [](Value x) { return x.dtype() == DType::u64; };
    if (dtype_ == DType::u64 || std::ranges::any_of(in_, is_unsigned))
      require<UnsupportedError>(ignores_sign(), "uint64 is only moved and cast: ", describe("it computes"));
  }

 private:
  // Kernels hold a uint64 as the int64 with its bits.
  bool ignores_sign() const {
    const Value x(&layer_);
    if (const auto* map = x.as<op::Map>()) {
      if (map->fn == Fn::cast) return !is_float(dtype_) && !is_float(in_[0].dtype());
      return map->fn == Fn::select || map->fn == Fn::eq || map->fn == Fn::ne;
    }
    if (const auto* scatter = x.as<op::Scatter>()) return !scatter->combine;
    return !x.as<op::Reduce>() && !x.as<op::Scan>() && !x.as<op::Sort>() && !x.as<op::Pool>() &&
           !x.as<op::Matmul>() && !x.as<op::Convolution>();
  }

  std::string describe(const char* problem) const {
    std::vector<Type> types;
    for (const Value x : in_) types.push_back(x ? x.type() : Type{});
    return str(name_of(layer_.op), " of (", join(types), ") to ", layer_.type, ": ", problem);
  }

  void expect(bool condition, const char* problem) const {
    if (!condition) fail(describe(problem));
  }
  void holds(const Expr& condition, const char* problem) const {
    if (condition != 1) layer_.network->guard(condition, describe(problem));
  }
  void same(const Shape& a, const Shape& b) const {
    expect(a.size() == b.size(), "the ranks differ");
    for (size_t i = 0; i < a.size(); ++i) holds(equal(a[i], b[i]), "the sizes differ");
  }
  void inputs(size_t least, size_t most) const {
    expect(in_.size() >= least && in_.size() <= most, "the number of inputs is wrong");
  }
  void own_type(size_t first, size_t end) const {
    for (size_t i = first; i < end; ++i) expect(in_[i].dtype() == dtype_, "the dtypes differ");
  }
  void one_input_of_same_rank() const {
    inputs(1, 1);
    expect(in_[0].rank() == rank(), "the ranks differ");
  }
  void like_input() const {
    inputs(1, 1);
    own_type(0, 1);
    same(in_[0].shape(), shape_);
  }
  void source(DType dtype, int wanted_rank) const {
    inputs(0, 0);
    expect(dtype_ == dtype && rank() == wanted_rank, "the type is wrong");
  }
  void stored(const Bytes& bytes) const {
    inputs(0, 0);
    expect(count_of(shape_) * size_of(dtype_) == static_cast<int64_t>(bytes.size),
           "the data's size is wrong");
  }
  void valid_axes(const Axes& axes) const {
    expect(std::ranges::adjacent_find(axes, std::greater_equal{}) == axes.end() &&
               (axes.empty() || (axes.front() >= 0 && axes.back() < rank())),
           "an axis is out of range or out of order");
  }
  void folds(Fn fn) const {
    expect((fn == Fn::add || fn == Fn::mul || fn == Fn::min || fn == Fn::max) && accepts(fn, dtype_),
           "the function cannot fold this dtype");
  }
  void bias(const Expr& size) const {
    if (in_.size() == 3) same(in_[2].shape(), {size});
  }
  void product_types() const {
    inputs(2, 3);
    folds(Fn::add);
    if (!is_narrow_product(layer_)) return own_type(0, in_.size());
    expect(in_.size() == 2 && accumulator_of(in_[1].dtype()) == dtype_, "the dtypes differ");
  }
  void quantization(DType wide, DType narrow) const {
    inputs(2, 3);
    const auto is_single = [](DType dtype) { return arithmetic_type(dtype) == DType::f32; };
    expect(is_single(wide) && is_single(in_[1].dtype()) && size_of(narrow) == 1 && narrow != DType::boolean,
           "a dtype is wrong");
    expect(in_[1].rank() == rank(), "the ranks differ");
    for (int i = 0; i < rank(); ++i) {
      const Expr& blocks = in_[1].size(i);
      if (blocks == shape_[i]) continue;
      holds(less(0, blocks), "there are no blocks");
      holds(equal(mod(shape_[i], max(blocks, 1)), 0), "the blocks do not divide the sizes");
    }
    if (in_.size() == 3) same(in_[2].shape(), in_[1].shape());
  }
  // The shape that the indices from input `first` on pick out of input 0.
  Shape indexed(size_t first) const {
    const auto count = std::ssize(in_) - static_cast<int>(first);
    expect(count >= 1 && count <= in_[0].rank(), "the number of indices is wrong");
    Shape shape = in_[first].shape();
    for (size_t i = first; i < in_.size(); ++i) {
      expect(in_[i].dtype() == DType::i64, "an index is not int64");
      same(in_[i].shape(), shape);
    }
    shape.insert(shape.end(), in_[0].shape().begin() + count, in_[0].shape().end());
    return shape;
  }
  void same_types(const Values& a, const Values& b) const {
    expect(a.size() == b.size(), "a nested network has the wrong number of values");
    for (size_t i = 0; i < a.size(); ++i) {
      expect(a[i].dtype() == b[i].dtype(), "a nested network has the wrong dtype");
      same(a[i].shape(), b[i].shape());
    }
  }
  int rank() const { return static_cast<int>(shape_.size()); }

  void check(const op::Input& /*a*/) const { inputs(0, 0); }
  void check(const op::Constant& a) const { stored(a.bytes); }
  void check(const op::State& a) const { stored(a.initial); }
  void check(const op::Literal& /*a*/) const { source(dtype_, 0); }
  void check(const op::Size& /*a*/) const { source(DType::i64, 0); }
  void check(const op::Iota& /*a*/) const { source(DType::i64, 1); }
  void check(const op::Seed& /*a*/) const { source(DType::i64, 0); }

  void check(const op::Map& a) const {
    expect(a.fn <= Fn::select, "the function is unknown");
    inputs(operand_count(a.fn), operand_count(a.fn));
    const DType operand = in_.back().dtype();
    if (!accepts(a.fn, operand)) fail<UnsupportedError>(name_of(a.fn), " is not defined for ", operand);
    for (size_t i = 0; i < in_.size(); ++i) {
      expect(in_[i].dtype() == (a.fn == Fn::select && i == 0 ? DType::boolean : operand),
             "the dtypes differ");
      same(in_[i].shape(), shape_);
    }
    if (a.fn == Fn::bitcast) {
      expect(size_of(dtype_) == size_of(operand) && arithmetic_type(operand) == operand &&
                 arithmetic_type(dtype_) == dtype_ && size_of(operand) >= 4,
             "the widths must be 32 or 64 bits");
    } else if (a.fn != Fn::cast) {
      expect(dtype_ == (is_comparison(a.fn) ? DType::boolean : operand), "the result's dtype is wrong");
    }
  }

  void check(const op::Reshape& /*a*/) const {
    inputs(1, 1);
    own_type(0, 1);
    same({count_of(in_[0].shape())}, {count_of(shape_)});
  }

  void check(const op::Permute& a) const {
    one_input_of_same_rank();
    own_type(0, 1);
    Axes all(rank());
    std::iota(all.begin(), all.end(), 0);
    expect(std::ranges::is_permutation(a.order, all), "the order is not a permutation");
    for (int i = 0; i < rank(); ++i) same({in_[0].size(a.order[i])}, {shape_[i]});
  }

  void check(const op::Slice& a) const {
    one_input_of_same_rank();
    own_type(0, 1);
    expect(a.starts.size() == shape_.size() && a.steps.size() == shape_.size(), "the ranks differ");
    for (int i = 0; i < rank(); ++i) {
      for (const Expr& end : {a.starts[i], a.starts[i] + (shape_[i] - 1) * a.steps[i]}) {
        const Expr inside = min(less(-1, end), less(end, in_[0].size(i)));
        holds(max(inside, less(shape_[i], 1)), "it reaches outside its input");
      }
    }
  }

  void check(const op::Broadcast& /*a*/) const {
    one_input_of_same_rank();
    own_type(0, 1);
    for (int i = 0; i < rank(); ++i) {
      if (in_[0].size(i) != 1) same({in_[0].size(i)}, {shape_[i]});
    }
  }

  void check(const op::Pad& a) const {
    inputs(2, 2);
    own_type(0, 2);
    expect(in_[0].rank() == rank() && a.before.size() == shape_.size() && in_[1].rank() == 0,
           "a rank is wrong");
  }

  void check(const op::Concat& a) const {
    inputs(1, SIZE_MAX);
    own_type(0, in_.size());
    valid_axes({a.axis});
    Expr total = 0;
    for (const Value part : in_) {
      expect(part.rank() == rank(), "the ranks differ");
      Shape shape = shape_;
      shape[a.axis] = part.size(a.axis);
      same(part.shape(), shape);
      total = total + shape[a.axis];
    }
    same({total}, {shape_[a.axis]});
  }

  void check(const op::Gather& /*a*/) const {
    inputs(2, SIZE_MAX);
    own_type(0, 1);
    same(indexed(1), shape_);
  }

  void check(const op::Scatter& a) const {
    inputs(4, SIZE_MAX);
    own_type(0, 2);
    if (a.combine) folds(*a.combine);
    same(in_[0].shape(), shape_);
    same(in_[1].shape(), indexed(3));
    expect(in_[2].dtype() == DType::boolean, "the mask is not bool");
    same(in_[2].shape(), in_[3].shape());
  }

  void check(const op::Reduce& a) const {
    one_input_of_same_rank();
    own_type(0, 1);
    folds(a.fn);
    valid_axes(a.axes);
    Shape kept = in_[0].shape();
    for (const int axis : a.axes) kept[axis] = 1;
    same(kept, shape_);
  }

  void check(const op::Scan& a) const {
    like_input();
    folds(a.fn);
    valid_axes({a.axis});
  }

  void check(const op::Sort& a) const {
    one_input_of_same_rank();
    valid_axes({a.axis});
    expect(dtype_ == DType::i64, "the result is not int64");
    Shape shape = in_[0].shape();
    holds(1 - less(shape[a.axis], shape_[a.axis]), "more elements are wanted than there are");
    shape[a.axis] = shape_[a.axis];
    same(shape, shape_);
  }

  void check(const op::Pool& a) const {
    one_input_of_same_rank();
    expect(a.windows.size() <= shape_.size(), "there are more windows than axes");
    expect(dtype_ == (a.kind == op::Pool::Kind::argmax ? DType::i64 : in_[0].dtype()), "the dtype is wrong");
    if (a.kind == op::Pool::Kind::sum) folds(Fn::add);
    for (size_t i = 0; i < shape_.size() - a.windows.size(); ++i) same({in_[0].shape()[i]}, {shape_[i]});
  }

  void check(const op::Softmax& a) const {
    like_input();
    valid_axes({a.axis});
    expect(is_float(dtype_), "the dtype is not floating");
  }

  void check(const op::Normalization& a) const {
    like_input();
    valid_axes(a.axes);
    expect(is_float(dtype_), "the dtype is not floating");
  }

  void check(const op::Quantize& a) const {
    inputs(2, 3);
    quantization(in_[0].dtype(), dtype_);
    same(in_[0].shape(), shape_);
    expect(in_.size() == 2 || (is_integer(in_[2].dtype()) && is_integer(dtype_)),
           "the zero is not an integer");
    const auto fits = [&](double bound) { return Scalar(bound).to(dtype_).as_double() == bound; };
    expect(a.lowest <= a.highest && fits(a.lowest) && fits(a.highest), "the bounds do not suit the dtype");
  }

  void check(const op::Dequantize& a) const {
    inputs(2, 3);
    quantization(dtype_, in_[0].dtype());
    Shape shape = in_[0].shape();
    expect(!a.packed || (in_[0].dtype() == DType::u8 && !shape.empty()),
           "only an axis of uint8 can be packed");
    if (a.packed) shape.back() = shape.back() * 2;
    same(shape, shape_);
  }

  void check(const op::Matmul& /*a*/) const {
    product_types();
    expect(rank() >= 2 && in_[0].rank() == rank(), "a rank is wrong");
    Shape left = shape_;
    Shape right = shape_;
    left.back() = right[rank() - 2] = in_[0].size(-1);
    same(in_[0].shape(), left);
    same(in_[1].shape(), right);
    bias(shape_.back());
  }

  void check(const op::GroupedMatmul& /*a*/) const {
    inputs(3, 3);
    own_type(0, 2);
    expect(is_float(dtype_) && size_of(dtype_) > 1 && in_[2].dtype() == DType::i64, "a dtype is wrong");
    expect(rank() == 2 && in_[1].rank() == 3, "a rank is wrong");
    same(in_[0].shape(), {shape_[0], in_[1].size(1)});
    same(in_[2].shape(), {in_[1].size(0)});
    same({in_[1].size(2)}, {shape_[1]});
    expect(in_[1].size(0) != 0, "there is no group");
  }

  void check(const op::Convolution& a) const {
    product_types();
    const Value x = in_[0];
    const Value weight = in_[1];
    expect(rank() == std::ssize(a.windows) + 2 && x.rank() == rank() && weight.rank() == rank(),
           "a rank is wrong");
    expect(a.groups >= 1, "there are no groups");
    const Shape channels = a.transposed ? Shape{x.size(1), shape_[1]} : Shape{shape_[1], x.size(1)};
    same({x.size(0), weight.size(0), weight.size(1) * a.groups}, {shape_[0], channels[0], channels[1]});
    same({mod(weight.size(0), a.groups)}, {0});
    for (int i = 2; i < rank(); ++i) {
      const op::Window& w = a.windows[i - 2];
      expect(w.stride.range().min >= 1 && w.dilation.range().min >= 1,
             "a stride or dilation is not positive");
      expect(is_static({w.stride, w.before, w.dilation}), "a stride, padding or dilation is not constant");
      same({w.size}, {weight.size(i)});
    }
    bias(shape_[1]);
  }

  void check(const op::Attention& a) const {
    inputs(3 + a.formula_operands, (a.mask_is_packed ? 5 : 4) + a.formula_operands);
    own_type(0, 3);
    expect(is_float(dtype_), "the dtype is not floating");
    expect(rank() == 4 && in_[0].rank() == 4 && in_[1].rank() == 4, "a rank is not 4");
    const Shape& k = in_[1].shape();
    same(in_[0].shape(), {shape_[0], shape_[1], shape_[2], k[3]});
    same(in_[2].shape(), {shape_[0], k[1], k[2], shape_[3]});
    same({k[0], mod(shape_[1], k[1])}, {shape_[0], 0});
    const Expr row = a.mask_is_packed ? 4 * ceildiv(k[2], 64) : k[2];
    if (in_.size() >= 4 + a.formula_operands) same(in_[3].shape(), {shape_[0], shape_[1], shape_[2], row});
  }

  void check(const op::Bind& a) const {
    like_input();
    expect(a.symbol.is_symbol() && dtype_ == DType::i64 && rank() == 0, "it needs a symbol and one int64");
  }

  void check(const op::Check& /*a*/) const {
    like_input();
    expect(dtype_ == DType::boolean, "the condition is not bool");
  }

  void check(const op::If& a) const {
    inputs(1, SIZE_MAX);
    expect(in_[0].type() == Type{DType::boolean, {}}, "the condition is not one bool");
    const Values operands(in_.begin() + 1, in_.end());
    same_types(a.then_branch->inputs(), operands);
    same_types(a.else_branch->inputs(), operands);
    same_types(a.then_branch->outputs, a.else_branch->outputs);
  }

  void check(const op::While& a) const {
    inputs(a.body->outputs.size(), SIZE_MAX);
    same_types(a.condition->inputs(), in_);
    same_types(a.body->inputs(), in_);
    same_types(a.body->outputs, Values(in_.begin(), in_.begin() + std::ssize(a.body->outputs)));
    const Values& verdict = a.condition->outputs;
    expect(verdict.size() == 1 && verdict[0].dtype() == DType::boolean && count_of(verdict[0].shape()) == 1,
           "the condition is not one bool");
  }

  void check(const op::Call& a) const {
    using Kind = op::Call::Argument::Kind;
    int64_t items_due = 0;
    for (const op::Call::Argument& argument : a.arguments) {
      const Expr& number = argument.integer;
      const auto is_below = [&](size_t end) {
        return number.is_constant() && number.value() >= 0 && number.value() < end;
      };
      items_due = std::max<int64_t>(items_due - 1, 0);
      if (argument.kind == Kind::tensor)
        expect(argument.tensor >= 0 && argument.tensor < in_.size() + a.outputs.size(),
               "there is no such tensor");
      if (argument.kind == Kind::dtype) expect(is_below(std::size(dtype_facts)), "the dtype is unknown");
      if (argument.kind == Kind::list) {
        expect(is_below(a.arguments.size()), "a list lacks items");
        items_due += number.value();
      }
      expect(!a.kernel || argument.kind == Kind::tensor || argument.kind == Kind::integer,
             "a kernel takes only tensors and integers");
    }
    expect(items_due == 0, "a list lacks items");
    int least = 0;
    for (const int input : a.changed) {
      expect(input >= least && input < in_.size(), "the changed inputs are not inputs, in order");
      least = input + 1;
    }
    for (const Type& type : a.outputs) {
      for (const Expr& size : type.shape) holds(1 - less(size, 0), "a size is negative");
    }
    expect(!a.kernel || a.kernel->grid.size() == 3, "the grid does not have three sizes");
  }

  void check(const op::Result& a) const {
    inputs(1, 1);
    if (const auto* call = in_[0].as<op::Call>()) {
      std::vector<Type> types = call->outputs;
      for (const int input : call->changed) types.push_back(in_[0]->inputs[input].type());
      expect(a.index >= 0 && a.index < std::ssize(types), "there is no such result");
      expect(types[a.index].dtype == dtype_, "the dtypes differ");
      return same(types[a.index].shape, shape_);
    }
    const auto* branch = in_[0].as<op::If>();
    const auto* loop = in_[0].as<op::While>();
    expect(branch != nullptr || loop != nullptr, "its input is not an if, a while or a call");
    const Values& results = branch ? branch->then_branch->outputs : loop->body->outputs;
    expect(a.index >= 0 && a.index < std::ssize(results), "there is no such result");
    same_types({results[a.index]}, {Value(&layer_)});
  }

  const Layer& layer_;
  const Values& in_;
  DType dtype_;
  const Shape& shape_;
};

}  // namespace

void verify(const Layer& layer) { Verifier(layer).run(); }

}  // namespace kilnrt
