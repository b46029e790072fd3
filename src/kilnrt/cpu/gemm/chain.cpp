#include "kilnrt/cpu/gemm/chain.h"

#include <bit>
#include <cmath>

#include "kilnrt/cpu/operation.h"
#include "kilnrt/cpu/simd/primitives.h"

namespace kilnrt::cpu {
namespace {

using kernel::Kernel;
using kernel::Node;
using kernel::NodeId;
using kernel::none;
using Action = LinkKind::Action;

// There is one value at hand. Any other that is needed again waits in a slot.
class ChainCompiler {
 public:
  explicit ChainCompiler(const Kernel& kernel) : kernel_(kernel), uses_(kernel.nodes.size()) {
    for (const kernel::Store& store : kernel.stores) count_use(stored_by(store));
  }

  std::optional<Chain> compile() {
    is_possible_ = std::ranges::count(kernel_.nodes, Node::Kind::let, &Node::kind) == 0;
    for (const kernel::Store& store : kernel_.stores) {
      const DType dtype = kernel_.nodes[store.value].dtype;
      const Operand target = locate(store.buffer, dtype, store.index, store.mask);
      is_possible_ &= !store.combine && (target.source == Source::elements ||
                                         (target.source == Source::columns && kernel_.axes[0].extent() == 1));
      take(stored_by(store));
      emit({Action::store, dtype}, target.link);
    }
    emit({Action::end});
    if (!is_possible_) return std::nullopt;
    primitives().join_links(chain_.whole.data(), std::ssize(chain_.whole));
    return std::move(chain_);
  }

 private:
  struct Operand {
    Source source = Source::literal;
    Link link = {};
  };

  bool is_map(NodeId id, Fn fn) const {
    return kernel_.nodes[id].kind == Node::Kind::map && kernel_.nodes[id].fn == fn;
  }
  bool is_literal(NodeId id) const { return kernel_.nodes[id].kind == Node::Kind::literal; }

  // Whether narrowing the node's value to `dtype` would not change it.
  bool fits(NodeId id, DType dtype) const {
    const Node& node = kernel_.nodes[id];
    if (node.dtype == dtype) return true;
    if (is_literal(id)) return node.value.to(dtype) == node.value;
    const bool picks = is_map(id, Fn::min) || is_map(id, Fn::max) ||
                       (is_map(id, Fn::cast) && node.dtype == arithmetic_type(dtype));
    return picks && std::ranges::all_of(node.args, [&](NodeId arg) { return fits(arg, dtype); });
  }

  // The first node whose value, as links hold it, has the same bits.
  NodeId origin_of(NodeId id) const {
    const Node& node = kernel_.nodes[id];
    if (is_map(id, Fn::bitcast) && size_of(node.dtype) == 4) return origin_of(node.args[0]);
    if (!is_map(id, Fn::cast)) return id;
    const DType held = arithmetic_type(kernel_.nodes[node.args[0]].dtype);
    const bool is_same =
        node.dtype == held || (arithmetic_type(node.dtype) == held && fits(node.args[0], node.dtype));
    return is_same ? origin_of(node.args[0]) : id;
  }

  // A store takes the low bits of an integer anyway.
  NodeId stored_by(const kernel::Store& store) const {
    const Node& node = kernel_.nodes[store.value];
    const bool wraps = is_map(store.value, Fn::cast) && is_integer(node.dtype) &&
                       kernel_.nodes[node.args[0]].dtype == DType::i32;
    return origin_of(wraps ? node.args[0] : store.value);
  }

  // select(x == x, x, 0), as a quantisation has.
  bool zeroes_nan(NodeId id) const {
    const std::vector<NodeId>& args = kernel_.nodes[id].args;
    return is_map(id, Fn::select) && kernel_.nodes[id].dtype == DType::f32 && is_map(args[0], Fn::eq) &&
           kernel_.nodes[args[0]].args == std::vector{args[1], args[1]} && is_literal(args[2]) &&
           bits_of(kernel_.nodes[args[2]]) == 0;
  }

  std::vector<NodeId> operands_of(NodeId id) const {
    std::vector<NodeId> args = kernel_.nodes[id].args;
    if (zeroes_nan(id)) args = {args[1]};
    for (NodeId& arg : args) arg = origin_of(arg);
    return args;
  }

  void count_use(NodeId id) {
    if (uses_[id]++ > 0) return;
    for (const NodeId operand : operands_of(id)) count_use(operand);
  }

  static int32_t bits_of(const Node& literal) {
    const Scalar value = literal.value.to(literal.dtype);
    return is_float(literal.dtype) ? std::bit_cast<int32_t>(static_cast<float>(value.as_double()))
                                   : static_cast<int32_t>(value.as_int());
  }

  Operand locate(kernel::BufferId buffer, DType dtype, const Expr& index, NodeId mask) {
    if (buffer == gemm_block) return {Source::sums};
    const Expr &row = kernel_.axes[0], &column = kernel_.axes[1];
    const Expr pitch = stride_of(index, row).value_or(row), step = stride_of(index, column).value_or(column);
    const Expr offset = index - pitch * row - step * column;
    is_possible_ &= mask == none && pitch.is_constant() && offset.is_constant() && (step == 0 || step == 1);
    if (!is_possible_) return {};
    const Source source = step == 0 ? Source::rows : pitch == 0 ? Source::columns : Source::elements;
    return {source, {nullptr, buffer, offset.value() * size_of(dtype), pitch.value() * size_of(dtype)}};
  }

  // Whether a link can read the value where it lies, and go on to compute with it.
  bool is_ready(NodeId id) const {
    const Node& node = kernel_.nodes[id];
    return is_literal(id) || (node.kind == Node::Kind::load && size_of(node.dtype) == 4) ||
           slot_of(id) < link_slots;
  }

  int slot_of(NodeId id) const { return static_cast<int>(std::ranges::find(slots_, id) - slots_.begin()); }

  Operand read(NodeId id) {
    const Node& node = kernel_.nodes[id];
    if (const int slot = slot_of(id); slot < link_slots) return {Source::slot, {.number = slot}};
    if (!is_literal(id)) return locate(node.buffer, node.dtype, node.index, node.mask);
    is_possible_ &= !std::isnan(node.value.as_double());
    return {Source::literal, {.number = bits_of(node)}};
  }

  void release(NodeId id) {
    if (--uses_[id] == 0) std::ranges::replace(slots_, id, none);
  }

  void save(NodeId id) {
    const int slot = slot_of(none);
    is_possible_ &= slot < link_slots;
    if (!is_possible_) return;
    slots_[slot] = id;
    emit({Action::save}, {.number = slot});
  }

  // Brings the value to hand.
  void fetch(NodeId id) {
    const Node& node = kernel_.nodes[id];
    const DType held = arithmetic_type(node.dtype);
    is_possible_ &= held == DType::f32 || held == DType::i32;
    if (!is_possible_ || at_hand_ == id) return;
    if (is_ready(id) || node.kind == Node::Kind::load) {
      const Operand operand = read(id);
      emit({Action::load, node.dtype, Fn::cast, operand.source}, operand.link);
    } else {
      is_possible_ &= node.kind == Node::Kind::map;
      if (is_possible_) compute(id);
    }
    at_hand_ = id;
    if (uses_[id] > 1 && !is_ready(id)) save(id);
  }

  void take(NodeId id) {
    fetch(id);
    release(id);
  }

  void compute(NodeId id) {
    const Node& node = kernel_.nodes[id];
    const std::vector<NodeId> args = operands_of(id);
    is_possible_ &= args.size() <= 2;
    if (args.size() == 2) return combine(node, args[0], args[1]);
    take(args[0]);
    if (node.fn != Fn::cast)
      return emit({node.fn == Fn::select ? Action::zero_nan : Action::unary, node.dtype, node.fn});
    const DType from = kernel_.nodes[node.args[0]].dtype;
    is_possible_ &= size_of(from) <= 4 && (is_float(node.dtype) || is_integer(from));
    if (is_integer(from) && is_float(node.dtype)) emit({Action::to_float});
    if (size_of(node.dtype) < 4) emit({Action::narrow, node.dtype});
  }

  void combine(const Node& node, NodeId first, NodeId second) {
    if (!is_ready(first) && !is_ready(second)) {
      fetch(first);
      if (!is_ready(first)) save(first);
    }
    const bool is_reversed = is_ready(first) && (!is_ready(second) || at_hand_ == second);
    if (is_reversed) std::swap(first, second);
    take(first);
    if (!is_possible_) return;
    const Operand operand = read(second);
    emit({is_reversed ? Action::reversed : Action::binary, node.dtype, node.fn, operand.source},
         operand.link);
    release(second);
  }

  void emit(const LinkKind& kind, Link link = {}) {
    for (std::vector<Link>* links : {&chain_.whole, &chain_.edge}) {
      link.code = primitives().link(kind, links == &chain_.whole);
      is_possible_ &= link.code != nullptr;
      links->push_back(link);
    }
  }

  const Kernel& kernel_;
  std::vector<int> uses_;  // that are still to come
  std::vector<NodeId> slots_ = std::vector<NodeId>(link_slots, none);
  NodeId at_hand_ = none;
  Chain chain_;
  bool is_possible_ = true;
};

}  // namespace

std::optional<Chain> Chain::of(const Kernel& kernel) { return ChainCompiler(kernel).compile(); }

}  // namespace kilnrt::cpu
