#include "kilnrt/cuda/codegen/scalar.h"

#include <algorithm>

#include "kilnrt/cuda/codegen/shortcuts.h"
#include "kilnrt/kernel/emitter.h"

namespace kilnrt::cuda {

using kernel::Kernel;
using kernel::Node;
using kernel::NodeId;
using kernel::none;
using Kind = Node::Kind;

std::string fold_text(Fn fn, const std::string& a, const std::string& b) {
  return str("fn_", name_of(fn), "(", a, ", ", b, ")");
}

Kernel split_lanes(const Kernel& kernel, const Expr& axis, const Expr& lane) {
  const Expr coarse = Expr::variable(floordiv(axis.extent(), lane.extent()));
  kernel::Emitter code;
  std::vector<kernel::Store> stores =
      code.copy(kernel, {{axis, lane.extent() == 1 ? coarse : coarse * lane.extent() + lane}});
  Shape axes = kernel.axes;
  Shape row = kernel.row;
  Shape& list = !row.empty() && row.back() == axis ? row : axes;
  list.back() = coarse;
  list.push_back(lane);
  return code.finish(axes, row, std::move(stores));
}

ScalarWriter::ScalarWriter(Source& source, Kernel kernel, const Expr& lane)
    : source_(source),
      kernel_(std::move(kernel)),
      lane_(lane),
      width_(static_cast<int>(lane.extent().value())) {
  // A bound that falls between two packs is the same for all lanes.
  for (Node& node : kernel_.nodes) {
    const Expr coarse =
        node.kind == Kind::test && depends_on(node.index, lane_) ? floordiv(node.index, width_) : lane_;
    if (!depends_on(coarse, lane_)) node.index = coarse;
  }
  free_ = free_axes(kernel_);
  values_.resize(kernel_.nodes.size());
  packs_.resize(kernel_.nodes.size());
  source_.rename(lane_, "l");
  for (NodeId id = 0; id < std::ssize(kernel_.nodes); ++id) {
    if (kernel_.nodes[id].kind == Kind::let && is_wide(id)) wide_lets_.push_back(kernel_.nodes[id].index);
  }
}

bool ScalarWriter::depends(NodeId id, const Shape& axes) const {
  return std::ranges::find_first_of(free_[id], axes) != free_[id].end();
}

void ScalarWriter::set_pack(NodeId id, const std::string& name) {
  values_[id] = str("(", held_type(kernel_.nodes[id].dtype), ")widen(", name, "[l])");
  packs_[id] = name;
}

void ScalarWriter::for_lanes(bool wide, const std::string& statement) {
  if (wide) source_.line("#pragma unroll\nfor (int l = 0; l < ", width_, "; ++l)");
  source_.line(statement, ";");
}

void ScalarWriter::scoped(const std::string& opening, const std::function<void()>& body) {
  const std::pair outer(values_, packs_);
  source_.line(opening, " {");
  body();
  source_.line("}");
  std::tie(values_, packs_) = outer;
}

void ScalarWriter::reporting_faults_last(const std::function<void()>& body) {
  const auto let = std::ranges::find(kernel_.nodes, Kind::let, &Node::kind);
  if (let == kernel_.nodes.end()) return body();
  holds_faults_ = true;
  source_.line("int fault = 0;");
  body();
  source_.line("if (fault != 0) *", source_.buffer(let->buffer, DType::i32), " = fault;");
  holds_faults_ = false;
}

bool ScalarWriter::is_aligned(const Expr& index) const {
  const auto varies = [&](const Expr& let) { return depends_on(index, let); };
  return width_ > 1 && stride_of(index, lane_) == 1 && provably_multiple(index - lane_, width_) &&
         std::ranges::none_of(wide_lets_, varies);
}

bool ScalarWriter::is_packed(NodeId load) const {
  const Node& node = kernel_.nodes[load];
  return node.kind == Kind::load && is_aligned(node.index) && (node.mask == none || !is_wide(node.mask));
}

std::string ScalarWriter::packed_load(NodeId load) {
  const Node& node = kernel_.nodes[load];
  const std::string base = source_.buffer(node.buffer, node.dtype);
  return str("load_pack<", width_, ">(", base, " + ", source_.index(node.index - lane_),
             node.mask == none ? "" : ", " + values_[node.mask], ")");
}

std::string ScalarWriter::map_formula(const Node& node) {
  const std::string& a = values_[node.args.front()];
  const std::string& b = values_[node.args.back()];
  const DType from = kernel_.nodes[node.args.back()].dtype;
  static const std::map<Fn, const char*> infix = {{Fn::eq, "=="},    {Fn::ne, "!="},     {Fn::lt, "<"},
                                                  {Fn::le, "<="},    {Fn::bit_and, "&"}, {Fn::bit_or, "|"},
                                                  {Fn::bit_xor, "^"}};
  if (const auto found = infix.find(node.fn); found != infix.end()) return str(a, " ", found->second, " ", b);
  if (node.fn == Fn::select) return str(a, " ? ", values_[node.args[1]], " : ", b);
  if (node.fn == Fn::bitcast) return str("bit_cast<", held_type(node.dtype), ">(", a, ")");
  if (node.fn == Fn::cast) {
    if (is_narrow_float(node.dtype)) return str("rounded<", stored_type(node.dtype), ">((float)", a, ")");
    return str("(", stored_type(node.dtype), ")", is_float(from) && is_integer(node.dtype) ? "(i64)" : "", a);
  }
  if (const Node* curve = curve_added_to_one(kernel_, node); curve && is_known(curve->args[0]))
    return str("one_plus_", name_of(curve->fn), "(", values_[curve->args[0]], ")");
  if (is_sigmoid_division(kernel_, node)) return str("quotient_of(", a, ", ", b, ")");
  const bool is_in_libm = (node.fn <= Fn::trunc && node.fn != Fn::erf) || node.fn == Fn::atan2;
  return str(is_in_libm ? "" : "fn_", name_of(node.fn), is_in_libm && from == DType::f32 ? "f(" : "(", a,
             node.args.size() == 2 ? ", " + b : "", ")");
}

// Once lanes and short loops are unrolled, the first half lets the compiler drop the tests of those
// taps of a window that are always inside.
std::string ScalarWriter::test_formula(const Expr& index) {
  std::string test = source_.index(index) + " >= 0";
  Expr unrolled = 0;
  for (const auto& [times, factor] : index.terms()) {
    if (factor == lane_ || std::ranges::count(unrolled_, factor) > 0) unrolled = unrolled + factor * times;
  }
  const int64_t least = (index - unrolled).range().min;
  if (least < -unrolled.range().max || least > INT16_MAX) return test;
  return str(source_.index(unrolled + least), " >= 0 || ", test);
}

std::string ScalarWriter::formula(NodeId id) {
  const Node& node = kernel_.nodes[id];
  if (needs_few_digits(kernel_, id)) return str("short_", name_of(node.fn), "(", values_[node.args[0]], ")");
  if (node.kind == Kind::map) return map_formula(node);
  if (node.kind == Kind::test) return test_formula(node.index);
  std::string index = source_.index(node.index);
  if (node.kind == Kind::index) return index;
  const std::string element = str("widen(", source_.buffer(node.buffer, node.dtype), "[", index, "])");
  return node.mask == none ? element : str(values_[node.mask], " ? ", element, " : 0");
}

// The C for all of the node's lanes in their own type, where that is cheaper than a lane at a time.
std::string ScalarWriter::pack_formula(NodeId id) {
  const Node& node = kernel_.nodes[id];
  if (is_packed(id)) return packed_load(id);
  if (!is_wide(id) || width_ < 2 || node.kind != Kind::map || node.fn != Fn::cast) return "";
  const auto floats_of = [&](NodeId from) {
    source_.line("float floats", id, "[", width_, "];");
    for_lanes(true, str("floats", id, "[l] = ", values_[from]));
    return str("<", stored_type(node.dtype), ", ", width_, ">(floats", id, ")");
  };
  if (const auto halves = as_half_arithmetic(kernel_, node);
      halves && !packs_[halves->a].empty() && !packs_[halves->b].empty())
    return str(name_of(halves->fn), "_packs(", packs_[halves->a], ", ", packs_[halves->b], ")");
  if (is_half(node.dtype)) return "make_pack" + floats_of(node.args[0]);
  const auto found = as_saturation(kernel_, node);
  if (!found || width_ < 4 || !is_known(found->quotient)) return "";
  const bool shares_divisor = found->divisor != none && !is_wide(found->divisor) &&
                              is_known(found->divisor) && is_known(found->value);
  const std::string floats = floats_of(shares_divisor ? found->value : found->quotient);
  if (shares_divisor)
    source_.line("divide_all<", width_, ">(floats", id, ", ", values_[found->divisor], ");");
  return "saturated_pack" + floats;
}

std::string ScalarWriter::declare(NodeId id) {
  source_.line(held_type(kernel_.nodes[id].dtype), " v", id, is_wide(id) ? str("[", width_, "]") : "", ";");
  return str("v", id, is_wide(id) ? "[l]" : "");
}

void ScalarWriter::hoist(NodeId id, const Shape& axes) {
  std::vector<bool> seen(values_.size());
  const std::function<void(NodeId, const Shape&)> visit = [&](NodeId next, const Shape& open) {
    if (is_known(next) || seen[next]) return;
    seen[next] = true;
    if (!depends(next, open)) return compute(next);
    Shape inner = open;
    inner.insert(inner.end(), kernel_.nodes[next].axes.begin(), kernel_.nodes[next].axes.end());
    for (const NodeId operand : kernel::operands_of(kernel_, next)) visit(operand, inner);
  };
  visit(id, axes);
}

void ScalarWriter::write_loop(NodeId id) {
  const Node& node = kernel_.nodes[id];
  const std::string total = declare(id);
  for_lanes(is_wide(id), total + " = " + literal_text(identity_of(node.fn, node.dtype), node.dtype));
  const std::function<void(size_t)> nest = [&](size_t depth) {
    const Shape left(node.axes.begin() + static_cast<ptrdiff_t>(depth), node.axes.end());
    hoist(node.args[0], left);
    if (left.empty())
      return for_lanes(is_wide(id), total + " = " + fold_text(node.fn, total, values_[node.args[0]]));
    const bool is_short = provably_at_most(kernel::points_of(left), 36);
    if (is_short && is_static(kernel::extents_of(left))) unrolled_.push_back(left[0]);
    const std::string limit = source_.index(left[0].extent());
    const std::string& x = source_.name(left[0]);
    scoped(str("#pragma unroll",
               is_short           ? ""
               : left.size() == 1 ? " 4"
                                  : " 1",
               "\nfor (I ", x, " = 0; ", x, " < ", limit, "; ++", x, ")"),
           [&] { nest(depth + 1); });
  };
  nest(0);
  values_[id] = total;
}

void ScalarWriter::write_let(NodeId id) {
  const Node& node = kernel_.nodes[id];
  values_[id] = declare(id);
  source_.rename(node.index, "(I)" + values_[id]);
  const std::string limit = source_.index(node.index.extent());
  for_lanes(is_wide(id),
            str(values_[id], " = checked_index(", values_[node.args[0]], ", ", limit, ", ",
                node.mask == none ? "true" : values_[node.mask], ", ",
                holds_faults_ ? "&fault" : source_.buffer(node.buffer, DType::i32), ", ", node.value, ")"));
}

// Lanes that read close together, as overlapping windows do, share the aligned packs that cover them.
// The packs do not depend on an unrolled loop's position in them, so the compiler loads each once.
bool ScalarWriter::write_span(NodeId id) {
  const Node& node = kernel_.nodes[id];
  if (node.kind != Kind::load || node.buffer == source_.setting().workspace() || width_ < 4 ||
      size_of(node.dtype) > 4)
    return false;
  if (!depends_on(node.index, lane_) ||
      std::ranges::any_of(wide_lets_, [&](const Expr& let) { return depends_on(node.index, let); }))
    return false;
  const int pack = std::min(width_, 16 / size_of(node.dtype));
  const Expr count = count_of(source_.setting().buffers[node.buffer].type.shape);
  Expr near = node.index.offset();
  for (const auto& [times, factor] : node.index.terms()) {
    if (times % pack == 0 && !depends_on(factor, lane_)) continue;
    if (symbols_of(factor) != Shape{lane_} && std::ranges::find(unrolled_, factor) == unrolled_.end())
      return false;
    near = near + factor * times;
  }
  // Lanes that lie further apart would use little of what they load.
  if (const auto stride = stride_of(node.index, lane_); stride && *stride != 1 && *stride != 2) return false;
  const Expr first = floordiv(near.range().min, pack) * pack;
  const Expr packs = ceildiv(near.range().max + 1 - first, pack);
  if (packs.value() > 5 || !provably_multiple(count, pack) || !provably_at_most(pack, count)) return false;
  const std::string base = source_.buffer(node.buffer, node.dtype);
  const std::string start = source_.index(node.index - near + first);
  source_.line("const Span<", stored_type(node.dtype), ", ", pack, ", ", packs, "> span", id, "(", base,
               ", (I)", start, ", (I)", source_.index(count), ");");
  values_[id] = declare(id);
  for_lanes(true, str(values_[id], " = widen(span", id, "[", source_.index(near - first), "])"));
  if (node.mask != none) for_lanes(true, str("if (!", values_[node.mask], ") ", values_[id], " = 0"));
  return true;
}

void ScalarWriter::compute(NodeId id) {
  if (is_known(id)) return;
  const Node& node = kernel_.nodes[id];
  require(node.kind != Kind::reduce, "a row reduction is used before its pass");
  if (node.kind == Kind::loop) return write_loop(id);
  for (const NodeId operand : kernel::operands_of(kernel_, id)) compute(operand);
  if (node.kind == Kind::literal) {
    values_[id] = literal_text(node.value, node.dtype);
  } else if (node.kind == Kind::let) {
    write_let(id);
  } else if (const std::string pack = pack_formula(id); !pack.empty()) {
    source_.line("const auto v", id, " = ", pack, ";");
    set_pack(id, str("v", id));
  } else if (!write_span(id)) {
    const std::string text = formula(id);
    values_[id] = declare(id);
    for_lanes(is_wide(id), values_[id] + " = " + text);
  }
}

std::vector<NodeId> ScalarWriter::operands_of(const kernel::Store& store) const {
  std::vector<NodeId> operands = {store.value};
  if (store.mask != none) operands.push_back(store.mask);
  for (NodeId id = 0; id < std::ssize(kernel_.nodes); ++id) {
    if (kernel_.nodes[id].kind == Kind::let && depends_on(store.index, kernel_.nodes[id].index))
      operands.push_back(id);
  }
  return operands;
}

void ScalarWriter::store(const kernel::Store& store) {
  const std::vector<NodeId> operands = operands_of(store);
  for (const NodeId operand : operands) compute(operand);
  const Node& node = kernel_.nodes[store.value];
  // Storing rounds, so a rounding just before it need not be done twice.
  const bool rounds = node.kind == Kind::map && node.fn == Fn::cast && is_narrow_float(node.dtype) &&
                      !store.combine && kernel_.nodes[node.args[0]].dtype == DType::f32 &&
                      is_known(node.args[0]);
  const std::string& element = values_[rounds ? node.args[0] : store.value];
  const std::string base = source_.buffer(store.buffer, node.dtype);
  if (store.mask == none && is_aligned(store.index)) {
    if (const std::string& pack = packs_[store.value]; !pack.empty()) {
      return source_.line("*(Pack<", stored_type(node.dtype), ", ", width_, ">*)(", base, " + ",
                          source_.index(store.index - lane_), ") = ", pack, ";");
    }
    source_.line("{ ", held_type(node.dtype), " run[", width_, "];");
    for_lanes(true, "run[l] = " + element);
    return source_.line("store_pack<", width_, ">(", base, " + ", source_.index(store.index - lane_),
                        ", run); }");
  }
  if (store.combine == Fn::add && node.dtype == DType::f32 && width_ >= 4 && is_aligned(store.index) &&
      !source_.is_shared(store.buffer) && (store.mask == none || !is_wide(store.mask))) {
    source_.line(store.mask == none ? "" : str("if (", values_[store.mask], ") "), "{ float run[", width_,
                 "];");
    for_lanes(true, "run[l] = " + element);
    for (int l = 0; l < width_; l += 4)
      source_.line("atomic_add_four(", base, " + ", source_.index(store.index - lane_ + l), ", run + ", l,
                   ");");
    return source_.line("}");
  }
  const std::string place = str(base, "[", source_.index(store.index), "]");
  std::string statement = str("narrow(", place, ", ", element, ")");
  if (store.combine == Fn::add) {
    const char* type = node.dtype == DType::i64 ? "u64" : stored_type(node.dtype);
    statement = str("atomicAdd((", type, "*)&", place, ", (", type, ")", element, ")");
  } else if (store.combine) {
    statement = str("fold_into(&", place, ", ", element, ", [](auto a, auto b) { return ",
                    fold_text(*store.combine, "a", "b"), "; })");
  }
  const bool wide = store.combine.has_value()
                        ? width_ > 1 && std::ranges::find(kernel_.axes, lane_) != kernel_.axes.end()
                        : depends_on(store.index, lane_) ||
                              std::ranges::any_of(operands, [&](NodeId id) { return is_wide(id); });
  for_lanes(wide, store.mask == none ? statement : str("if (", values_[store.mask], ") ", statement));
}

}  // namespace kilnrt::cuda
