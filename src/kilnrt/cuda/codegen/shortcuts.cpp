#include "kilnrt/cuda/codegen/shortcuts.h"

#include <algorithm>

#include "kilnrt/network/quantized.h"

namespace kilnrt::cuda {
namespace {

using kernel::Kernel;
using kernel::Node;
using kernel::NodeId;
using kernel::none;

bool applies(const Node& node, Fn fn) { return node.kind == Node::Kind::map && node.fn == fn; }
bool is_literal(const Node& node, double value) {
  return node.kind == Node::Kind::literal && node.value.as_double() == value;
}

// The x of a node that is fn(x, literal) in float32.
NodeId beside(const Kernel& kernel, NodeId id, Fn fn, double literal) {
  if (id == none) return none;
  const Node& node = kernel.nodes[id];
  return applies(node, fn) && node.dtype == DType::f32 && is_literal(kernel.nodes[node.args.back()], literal)
             ? node.args.end()[-2]
             : none;
}

// The float that the node rounds to an integer by way of `integer_ruler`, with 0 for NaN.
NodeId rounded_by_ruler(const Kernel& kernel, const Node& node) {
  if (!applies(node, Fn::bitcast)) return none;
  const NodeId number = beside(kernel, node.args[0], Fn::add, integer_ruler);
  const NodeId x = beside(kernel, number, Fn::select, 0);
  if (x == none) return none;
  const Node& test = kernel.nodes[kernel.nodes[number].args[0]];
  return applies(test, Fn::eq) && test.args == std::vector{x, x} ? x : none;
}

}  // namespace

bool is_sigmoid_division(const Kernel& kernel, const Node& node) {
  if (!applies(node, Fn::div) || node.dtype != DType::f32) return false;
  const Node& divisor = kernel.nodes[node.args[1]];
  const auto is_exp = [&](NodeId id) { return applies(kernel.nodes[id], Fn::exp); };
  const auto is_one = [&](NodeId id) { return is_literal(kernel.nodes[id], 1); };
  return applies(divisor, Fn::add) && std::ranges::any_of(divisor.args, is_exp) &&
         std::ranges::any_of(divisor.args, is_one);
}

const Node* curve_added_to_one(const Kernel& kernel, const Node& node) {
  if (!applies(node, Fn::add) || node.dtype != DType::f32) return nullptr;
  for (const int side : {0, 1}) {
    const Node& curve = kernel.nodes[node.args[side]];
    if ((applies(curve, Fn::erf) || applies(curve, Fn::tanh)) &&
        is_literal(kernel.nodes[node.args[1 - side]], 1))
      return &curve;
  }
  return nullptr;
}

bool needs_few_digits(const Kernel& kernel, NodeId id) {
  const Node& node = kernel.nodes[id];
  const auto keeps_digits = [&](const Node& user) {
    return std::ranges::count(user.args, id) > 0 && !(applies(user, Fn::cast) && is_half(user.dtype));
  };
  return (applies(node, Fn::log1p) || applies(node, Fn::expm1)) && node.dtype == DType::f32 &&
         std::ranges::none_of(kernel.nodes, keeps_digits) &&
         std::ranges::count(kernel.stores, id, &kernel::Store::value) == 0;
}

std::optional<Saturation> as_saturation(const Kernel& kernel, const Node& node) {
  if (!applies(node, Fn::cast) || (node.dtype != DType::i8 && node.dtype != DType::f8e4m3))
    return std::nullopt;
  const bool is_int8 = node.dtype == DType::i8;
  const NodeId clamped = is_int8 ? rounded_by_ruler(kernel, kernel.nodes[node.args[0]]) : node.args[0];
  const NodeId x =
      beside(kernel, beside(kernel, clamped, Fn::min, is_int8 ? 127 : 448), Fn::max, is_int8 ? -128 : -448);
  if (x == none) return std::nullopt;
  const Node& inner = kernel.nodes[x];
  return applies(inner, Fn::div) ? Saturation{inner.args[0], inner.args[1], x} : Saturation{x, none, x};
}

std::optional<HalfArithmetic> as_half_arithmetic(const Kernel& kernel, const Node& node) {
  if (!applies(node, Fn::cast) || !is_half(node.dtype)) return std::nullopt;
  const Node& wide = kernel.nodes[node.args[0]];
  if (!applies(wide, Fn::add) && !applies(wide, Fn::sub) && !applies(wide, Fn::mul)) return std::nullopt;
  const auto half_in = [&](NodeId id) {
    const Node& cast = kernel.nodes[id];
    return applies(cast, Fn::cast) && kernel.nodes[cast.args[0]].dtype == node.dtype ? cast.args[0] : none;
  };
  const HalfArithmetic found{wide.fn, half_in(wide.args[0]), half_in(wide.args[1])};
  return found.a != none && found.b != none ? std::optional(found) : std::nullopt;
}

}  // namespace kilnrt::cuda
