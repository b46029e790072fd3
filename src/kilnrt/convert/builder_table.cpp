#include "kilnrt/convert/builder_table.h"

#include <algorithm>
#include <map>
#include <span>

namespace kilnrt {
namespace {

using Kind = Datum::Kind;

// Reads arguments by position, and says which one is wrong.
class Arguments {
 public:
  Arguments(Network& network, std::span<const Datum> items) : network_(&network), items_(items) {}

  Network& network() const { return *network_; }
  size_t count() const { return items_.size(); }
  bool has(size_t i) const { return i < count() && items_[i].kind != Kind::none; }
  bool is_tensor(size_t i) const { return has(i) && items_[i].kind == Kind::tensor; }

  Value tensor(size_t i) const { return at(i, Kind::tensor, "a tensor").value; }
  Value optional_tensor(size_t i) const { return has(i) ? tensor(i) : Value(); }
  Expr size(size_t i) const { return at(i, Kind::integer, "an integer").integer; }
  int axis(size_t i) const { return static_cast<int>(std::clamp<int64_t>(size(i).value(), -1000, 1000)); }
  bool flag(size_t i) const { return has(i) && at(i, Kind::boolean, "a bool").integer.value() != 0; }
  DType dtype(size_t i) const { return at(i, Kind::dtype, "a dtype").dtype; }
  const std::string& text(size_t i) const { return at(i, Kind::string, "a string").text; }

  double real(size_t i) const {
    require(has(i) && items_[i].is_number() && items_[i].constant(), "argument ", i + 1, " must be a number");
    return items_[i].constant()->as_double();
  }

  // A tensor as it is, or a number as a rank-0 tensor of `dtype`.
  Value operand(size_t i, DType dtype) const {
    if (is_tensor(i)) return tensor(i);
    require(has(i) && items_[i].is_number(), "argument ", i + 1, " must be a tensor or a number");
    require(is_float(dtype) || items_[i].kind != Kind::real, "argument ", i + 1,
            " is a float, which would be truncated to ", dtype, ": cast the tensor first");
    return value_of(*network_, items_[i], dtype);
  }

  Values tensors(size_t i) const { return each(i, &Arguments::tensor); }
  Shape shape(size_t i) const { return each(i, &Arguments::size); }
  Axes axes(size_t i) const { return each(i, &Arguments::axis); }

 private:
  const Datum& at(size_t i, Kind kind, const char* wanted) const {
    require(i < count() && items_[i].kind == kind, "argument ", i + 1, " must be ", wanted);
    return items_[i];
  }

  template <typename T>
  std::vector<T> each(size_t i, T (Arguments::*read)(size_t) const) const {
    const Arguments list(*network_, at(i, Kind::list, "a list").items);
    std::vector<T> values;
    for (size_t j = 0; j < list.count(); ++j) values.push_back((list.*read)(j));
    return values;
  }

  Network* network_;
  std::span<const Datum> items_;
};

std::optional<Fn> scalar_function(const std::string& name) {
#define KILNRT_MATCH(fn, operands, domain) \
  if (name == #fn) return Fn::fn;
  KILNRT_FUNCTIONS(KILNRT_MATCH)
#undef KILNRT_MATCH
  return std::nullopt;
}

Fn combiner(const std::string& name) {
  const auto fn = scalar_function(name);
  require(fn == Fn::add || fn == Fn::mul || fn == Fn::min || fn == Fn::max, "'", name,
          "' is not add, mul, min or max");
  return *fn;
}

// Numbers take the type of the tensor beside them.
Value elementwise(Fn fn, const Arguments& a) {
  require(a.count() == operand_count(fn), "it takes ", operand_count(fn), " arguments, not ", a.count());
  Values operands;
  if (fn == Fn::select) operands.push_back(a.tensor(0));
  size_t typed = operands.size();
  while (typed + 1 < a.count() && !a.is_tensor(typed)) ++typed;
  const DType dtype = a.tensor(typed).dtype();
  while (operands.size() < a.count()) operands.push_back(a.operand(operands.size(), dtype));
  return map(fn, operands);
}

// From four lists: the sizes, strides, padding before, and dilations.
std::vector<op::Window> windows(const Arguments& a, size_t first) {
  const Shape sizes = a.shape(first), strides = a.shape(first + 1);
  const Shape before = a.shape(first + 2), dilations = a.shape(first + 3);
  require(strides.size() == sizes.size() && before.size() == sizes.size() && dilations.size() == sizes.size(),
          "the window's sizes, strides, padding and dilations must be equally many");
  std::vector<op::Window> result;
  for (size_t i = 0; i < sizes.size(); ++i) result.push_back({sizes[i], strides[i], before[i], dilations[i]});
  return result;
}

Datum pooled(const Arguments& a) {
  using PoolKind = op::Pool::Kind;
  const std::map<std::string, PoolKind> kinds{
      {"sum", PoolKind::sum}, {"max", PoolKind::max}, {"argmax", PoolKind::argmax}};
  require(kinds.contains(a.text(0)), "'", a.text(0), "' is not sum, max or argmax");
  return pool({kinds.at(a.text(0)), windows(a, 3)}, a.tensor(1), a.shape(2));
}

Datum convolved(const Arguments& a) {
  const op::Convolution attributes{windows(a, 4), a.has(8) ? a.size(8).value() : 1, a.flag(9)};
  return convolve(attributes, a.tensor(0), a.tensor(1), a.optional_tensor(2), a.shape(3));
}

Datum scattered(const Arguments& a) {
  const auto combine = a.has(3) ? std::optional(combiner(a.text(3))) : std::nullopt;
  return scatter(a.tensor(0), a.tensors(1), a.tensor(2), combine, a.optional_tensor(4));
}

struct Entry {
  size_t most_arguments;
  Datum (*build)(const Arguments&);
};

#define KILNRT_BUILD(expression) [](const Arguments& a) -> Datum { return expression; }

const std::map<std::string, Entry> entries = {
    {"full", {3, KILNRT_BUILD(broadcast(a.operand(0, a.dtype(1)), a.has(2) ? a.shape(2) : Shape()))}},
    {"iota", {1, KILNRT_BUILD(iota(a.network(), a.size(0)))}},
    {"positions", {2, KILNRT_BUILD(positions(a.network(), a.shape(0), a.axis(1)))}},
    {"cast", {2, KILNRT_BUILD(cast(a.tensor(0), a.dtype(1)))}},
    {"bitcast", {2, KILNRT_BUILD(bitcast(a.tensor(0), a.dtype(1)))}},
    {"widen", {1, KILNRT_BUILD(widen(a.tensor(0)))}},

    {"reshape", {2, KILNRT_BUILD(reshape(a.tensor(0), a.shape(1)))}},
    {"unsqueeze", {2, KILNRT_BUILD(unsqueeze(a.tensor(0), a.axis(1)))}},
    {"squeeze", {2, KILNRT_BUILD(squeeze(a.tensor(0), a.axis(1)))}},
    {"permute", {2, KILNRT_BUILD(permute(a.tensor(0), a.axes(1)))}},
    {"transpose", {3, KILNRT_BUILD(transpose(a.tensor(0), a.axis(1), a.axis(2)))}},
    {"move_axis", {3, KILNRT_BUILD(move_axis(a.tensor(0), a.axis(1), a.axis(2)))}},
    {"slice",
     {5, KILNRT_BUILD(slice(a.tensor(0), a.axis(1), a.size(2), a.size(3), a.has(4) ? a.size(4) : 1))}},
    {"broadcast", {2, KILNRT_BUILD(broadcast(a.tensor(0), a.shape(1)))}},
    {"pad", {4, KILNRT_BUILD(pad(a.tensor(0), a.shape(1), a.shape(2), a.operand(3, a.tensor(0).dtype())))}},
    {"concat", {2, KILNRT_BUILD(concat(a.tensors(0), a.axis(1)))}},
    {"gather", {2, KILNRT_BUILD(gather(a.tensor(0), a.tensors(1)))}},
    {"scatter", {5, scattered}},
    {"take", {3, KILNRT_BUILD(take(a.tensor(0), a.axis(1), a.tensor(2)))}},
    {"take_along", {3, KILNRT_BUILD(take_along(a.tensor(0), a.axis(1), a.tensor(2)))}},

    {"reduce", {3, KILNRT_BUILD(reduce(combiner(a.text(0)), a.tensor(1), a.axes(2)))}},
    {"mean", {2, KILNRT_BUILD(mean(a.tensor(0), a.axes(1)))}},
    {"scan", {3, KILNRT_BUILD(scan(combiner(a.text(0)), a.tensor(1), a.axis(2)))}},
    {"sort_positions", {4, KILNRT_BUILD(sort_positions(a.tensor(0), a.axis(1), a.flag(2), a.size(3)))}},
    {"pool", {7, pooled}},
    {"softmax", {3, KILNRT_BUILD(softmax(a.tensor(0), a.axis(1), a.flag(2)))}},
    {"normalize", {4, KILNRT_BUILD(normalize(a.tensor(0), a.axes(1), a.real(2), a.flag(3)))}},
    {"matmul", {3, KILNRT_BUILD(matmul(a.tensor(0), a.tensor(1), a.optional_tensor(2)))}},
    {"convolve", {10, convolved}},
    {"attention",
     {6, KILNRT_BUILD(attention({a.real(3), a.flag(4)}, a.tensor(0), a.tensor(1), a.tensor(2),
                                a.optional_tensor(5)))}},
    {"check", {2, KILNRT_BUILD((check(a.tensor(0), a.text(1)), Datum()))}},

    {"size_add", {2, KILNRT_BUILD(a.size(0) + a.size(1))}},
    {"size_sub", {2, KILNRT_BUILD(a.size(0) - a.size(1))}},
    {"size_mul", {2, KILNRT_BUILD(a.size(0) * a.size(1))}},
    {"size_floordiv", {2, KILNRT_BUILD(floordiv(a.size(0), a.size(1)))}},
    {"size_mod", {2, KILNRT_BUILD(mod(a.size(0), a.size(1)))}},
    {"size_min", {2, KILNRT_BUILD(min(a.size(0), a.size(1)))}},
    {"size_max", {2, KILNRT_BUILD(max(a.size(0), a.size(1)))}},
};

#undef KILNRT_BUILD

}  // namespace

Datum call_builder(Network& network, const std::string& function, const std::vector<Datum>& arguments) {
  const Arguments given(network, arguments);
  if (const auto entry = entries.find(function); entry != entries.end()) {
    const auto [most, build] = entry->second;
    require(given.count() <= most, "it takes at most ", most, " arguments, not ", given.count());
    return build(given);
  }
  const auto fn = scalar_function(function);
  require(fn.has_value(), "the layer builder has no such function");
  return elementwise(*fn, given);
}

}  // namespace kilnrt
