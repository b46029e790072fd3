#include <iomanip>

#include "kilnrt/base/error.h"
#include "kilnrt/network/network.h"

namespace kilnrt {
namespace {

std::string windows_text(const std::vector<op::Window>& windows) {
  std::string text;
  for (const op::Window& w : windows) {
    text += w.adaptive ? " (adaptive)"
                       : str(" (size ", w.size, " stride ", w.stride, " before ", w.before, " dilation ",
                             w.dilation, ")");
  }
  return text;
}

struct Attributes {
  std::string operator()(const auto& /*plain*/) const { return ""; }
  std::string operator()(const op::Input& a) const { return str(" ", std::quoted(a.name)); }
  std::string operator()(const op::Constant& a) const { return str(" ", std::quoted(a.name)); }
  std::string operator()(const op::State& a) const { return str(" ", std::quoted(a.name)); }
  std::string operator()(const op::Literal& a) const { return str(" ", a.value); }
  std::string operator()(const op::Size& a) const { return str(" ", a.value); }
  std::string operator()(const op::Map& a) const { return str(" ", name_of(a.fn)); }
  std::string operator()(const op::Permute& a) const { return str(" [", join(a.order), "]"); }
  std::string operator()(const op::Slice& a) const { return str(" from ", a.starts, " by ", a.steps); }
  std::string operator()(const op::Pad& a) const { return str(" before ", a.before); }
  std::string operator()(const op::Concat& a) const { return str(" axis ", a.axis); }
  std::string operator()(const op::Scatter& a) const {
    return a.combine ? str(" ", name_of(*a.combine)) : "";
  }
  std::string operator()(const op::Reduce& a) const {
    return str(" ", name_of(a.fn), " [", join(a.axes), "]");
  }
  std::string operator()(const op::Scan& a) const { return str(" ", name_of(a.fn), " axis ", a.axis); }
  std::string operator()(const op::Sort& a) const {
    return str(" axis ", a.axis, a.descending ? " down" : "");
  }
  std::string operator()(const op::Softmax& a) const { return str(" axis ", a.axis, a.log ? " log" : ""); }
  std::string operator()(const op::Attention& a) const {
    return str(" ", a.scale, a.causal ? " causal" : "");
  }
  std::string operator()(const op::Quantize& a) const {
    return str(a.divides ? " over" : " times", " within ", a.lowest, " and ", a.highest);
  }
  std::string operator()(const op::Dequantize& a) const { return a.packed ? " packed" : ""; }
  std::string operator()(const op::Bind& a) const { return str(" ", a.symbol); }
  std::string operator()(const op::Check& a) const { return str(" ", std::quoted(a.message)); }
  std::string operator()(const op::Call& a) const {
    return str(" ", std::quoted(a.name), a.kernel ? str(" over ", a.kernel->grid) : "");
  }
  std::string operator()(const op::Result& a) const { return str(" ", a.index); }
  std::string operator()(const op::Pool& a) const {
    constexpr const char* kinds[] = {" sum", " max", " argmax"};
    return kinds[static_cast<int>(a.kind)] + windows_text(a.windows);
  }
  std::string operator()(const op::Normalization& a) const {
    return str(" [", join(a.axes), "] ", a.epsilon, a.centered ? " centered" : "");
  }
  std::string operator()(const op::Convolution& a) const {
    return str(a.transposed ? " transposed" : "", " groups ", a.groups, windows_text(a.windows));
  }
  std::string operator()(const op::If& a) const {
    return str(" {\n", *a.then_branch, "} else {\n", *a.else_branch, "}");
  }
  std::string operator()(const op::While& a) const {
    return str(" {\n", *a.condition, "} do {\n", *a.body, "}");
  }
};

std::string names_of(const Values& values) {
  std::string text;
  for (const Value value : values) text += str(" %", value->id);
  return text;
}

}  // namespace

std::string_view name_of(const Op& op) {
  constexpr std::string_view names[] = {
      "input",         "constant", "state",       "literal",    "size",      "iota",          "seed",
      "map",           "reshape",  "permute",     "slice",      "broadcast", "pad",           "concat",
      "gather",        "scatter",  "reduce",      "scan",       "sort",      "pool",          "softmax",
      "normalization", "matmul",   "convolution", "attention",  "bind",      "check",         "if",
      "while",         "result",   "quantize",    "dequantize", "call",      "grouped_matmul"};
  static_assert(std::size(names) == std::variant_size_v<Op>);
  return names[op.index()];
}

std::ostream& operator<<(std::ostream& out, const Network& network) {
  for (const Layer& layer : network.layers()) {
    out << '%' << layer.id << " = " << name_of(layer.op) << std::visit(Attributes{}, layer.op)
        << names_of(layer.inputs) << " : " << layer.type;
    if (!layer.origin->node.empty()) out << "  # " << layer.origin->node;
    out << '\n';
  }
  for (const Guard& guard : network.guards()) out << "guard " << guard.condition << '\n';
  for (const Update& update : network.updates)
    out << "update" << names_of({update.target, update.value}) << '\n';
  return out << "return" << names_of(network.outputs) << '\n';
}

}  // namespace kilnrt
