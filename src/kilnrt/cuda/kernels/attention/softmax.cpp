#include "kilnrt/cuda/kernels/attention/softmax.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <set>

#include "kilnrt/cuda/codegen/scalar.h"
#include "kilnrt/cuda/kernels/attention/operands.h"
#include "kilnrt/kernel/attention.h"
#include "kilnrt/kernel/emitter.h"

namespace kilnrt::cuda {
namespace {

using kernel::Attention;
using kernel::Kernel;
using kernel::Node;
using kernel::NodeId;
using kernel::none;
using Kind = Node::Kind;

// A stored mask is the simplest code.
Kernel code_of_mask(const Attention& a) {
  if (a.mask_code) return *a.mask_code;
  Shape axes;
  for (const Expr& size : a.mask->sizes) axes.push_back(Expr::variable(size));
  kernel::Emitter code;
  const NodeId element =
      code.load(a.mask->buffer, a.mask->dtype, a.mask->offset + dot(axes, a.mask->strides), none);
  return code.finish(axes, {}, {{none, 0, element}});
}

// A warp's keys start at a multiple of this. Skipping goes by the squares of the summary.
int step_of(const Attention& a, int keys) { return a.summary ? std::gcd(keys, kernel::summary_side) : keys; }

// A thread's rows are then plainly eight apart, and so have most of their distances to the keys in common.
bool fills_warps(const Attention& a) {
  return has_formula(a) && provably_multiple(a.q.sizes[2], 16) && provably_less(0, a.q.sizes[2]);
}

// The axes of the code of one thread.
enum Axis : uint8_t { batch, head, upper_row, lower_row, block, quad, lane };

// The mask of one thread in its two rows, with a store for each pair of keys: tensor cores deal out 8 keys to
// a quad of threads. Equal loads become one, which is what makes a bias of low rank cheap.
Kernel dealt_to_threads(const Attention& a, int keys) {
  const Kernel mask = code_of_mask(a);
  const Expr &queries = mask.axes[2].extent(), &length = mask.axes[3].extent();
  const int step = step_of(a, keys);
  Shape axes = {mask.axes[0], mask.axes[1]};
  for (const Expr& extent : Shape{queries, queries, max(ceildiv(length, step), 2), 4, 2})
    axes.push_back(Expr::variable(extent));
  if (fills_warps(a)) axes[upper_row] = Expr::variable(queries - 8);
  const Shape rows = {axes[upper_row], fills_warps(a) ? axes[upper_row] + 8 : axes[lower_row]};
  const bool has_lookups = std::ranges::count(mask.nodes, Kind::let, &Node::kind) > 0;
  kernel::Emitter code;
  std::vector<kernel::Store> pairs;
  for (int pair = 0; pair < keys / 4; ++pair) {
    const int first = pair / 2 * 8;
    const bool is_ragged = first >= step || !provably_multiple(length, step);
    Expr key = axes[block] * step + first + 2 * axes[quad] + axes[lane];
    // A key that does not exist would make a lookup report a fault.
    if (is_ragged && has_lookups) key = min(key, length - 1);
    const NodeId exists = is_ragged && !has_lookups ? code.test(length - 1 - key) : none;
    const auto guard = [&](const Node& load) {
      if (load.is_given()) return code.load(none, load.dtype, 2 * pair + axes[lane], none);
      const bool is_for_key = depends_on(load.index, axes[block]) || load.mask != none;
      return code.load(load.buffer, load.dtype, load.index, is_for_key ? code.both(load.mask, exists) : none);
    };
    ExprMap<Expr> replacements = {{mask.axes[2], rows[pair % 2]}, {mask.axes[3], key}};
    for (const Node& node : mask.nodes) {
      if (node.kind == Kind::let) replacements[node.index] = Expr::variable(node.index.extent());
    }
    pairs.push_back(code.copy(mask, replacements, guard)[0]);
  }
  return code.finish(axes, {}, pairs);
}

// The loads that start before the scores are known: those whose place is plain, of the first few buffers.
std::vector<NodeId> early_loads(const Kernel& dealt) {
  constexpr size_t most_buffers = 3;
  std::vector<bool> is_plain;
  std::set<kernel::BufferId> buffers;
  std::vector<NodeId> loads;
  for (const Node& node : dealt.nodes) {
    const auto is_known = [&](const Expr& e) {
      return !e.is_variable() || std::ranges::count(dealt.axes, e) > 0;
    };
    const auto id = static_cast<NodeId>(is_plain.size());
    is_plain.push_back(std::ranges::all_of(symbols_of(node.index), is_known) &&
                       std::ranges::all_of(operands_of(dealt, id), [&](NodeId i) { return is_plain[i]; }));
    if (node.kind != Kind::load) continue;
    if (is_plain[id] && !node.is_given() && (buffers.contains(node.buffer) || buffers.size() < most_buffers))
      buffers.insert(node.buffer), loads.push_back(id);
    is_plain[id] = false;
  }
  return loads;
}

// The two loads, if the node is their sum in their own half type.
std::vector<NodeId> half_addends(const Kernel& kernel, NodeId id) {
  const auto applies = [&](NodeId at, Fn fn) {
    return kernel.nodes[at].kind == Kind::map && kernel.nodes[at].fn == fn;
  };
  const Node& root = kernel.nodes[id];
  if (!is_half(root.dtype) || !applies(id, Fn::cast) || !applies(root.args[0], Fn::add)) return {};
  std::vector<NodeId> loads;
  for (const NodeId arg : kernel.nodes[root.args[0]].args) {
    loads.push_back(applies(arg, Fn::cast) ? kernel.nodes[arg].args[0] : arg);
    if (kernel.nodes[loads.back()].kind != Kind::load || kernel.nodes[loads.back()].dtype != root.dtype)
      return {};
  }
  return loads;
}

// Defines struct MaskLoads, fetch_mask, which starts the loads, and apply_mask, which does the rest.
class MaskWriter {
 public:
  MaskWriter(Source& source, const Kernel& dealt)
      : source_(source),
        code_(source, dealt, dealt.axes[lane]),
        kernel_(code_.kernel()),
        loads_(early_loads(dealt)) {
    const char* names[] = {"batch", "head", "upper", "lower", "block", "(I)(threadIdx.x % 4)"};
    for (int i = 0; i < lane; ++i) source.rename(kernel_.axes[i], names[i]);
    for (NodeId id = 0; id < std::ssize(kernel_.nodes); ++id) {
      if (kernel_.nodes[id].is_given())
        code_.set_value(id, str("(scores[", kernel_.nodes[id].index.offset(), " + l] * SCALE)"));
    }
  }

  void write() {
    source_.line("struct MaskLoads {");
    for (const NodeId id : loads_) {
      const char* type = stored_type(kernel_.nodes[id].dtype);
      const bool is_array = code_.is_wide(id) && !code_.is_packed(id);
      source_.line(code_.is_packed(id) ? str("Pack<", type, ", 2>") : type, " v", id,
                   is_array ? "[2];" : ";");
      code_.set_value(id, str("(", held_type(kernel_.nodes[id].dtype), ")widen(", element(id, "l"), ")"));
    }
    source_.line("};");
    const std::string place = "I batch, I head, I upper, I lower, I block";
    code_.scoped(str("DEVICE void fetch_mask(const Params& p, MaskLoads& m, ", place, ", bool fresh)"), [&] {
      code_.scoped("if (fresh)", [&] { fetch(false); });
      code_.scoped("if (block * KEY_STEP < KEYS)", [&] { fetch(true); });
    });
    code_.scoped(
        str("DEVICE void apply_mask(const Params& p, const MaskLoads& m, ", place, ", float* scores)"),
        [&] { code_.reporting_faults_last([&] { apply(); }); });
  }

 private:
  std::string element(NodeId load, const char* at) const {
    return str("m.v", load, code_.is_wide(load) ? str("[", at, "]") : "");
  }

  void fetch(bool by_block) {
    for (const NodeId id : loads_) {
      const Node& load = kernel_.nodes[id];
      if (code_.depends(id, {kernel_.axes[block]}) != by_block) continue;
      if (load.mask != none) code_.compute(load.mask);
      if (code_.is_packed(id)) {
        source_.line("m.v", id, " = ", code_.packed_load(id), ";");
        continue;
      }
      const std::string base = source_.buffer(load.buffer, load.dtype);
      const std::string wanted = load.mask == none ? "true" : code_.value(load.mask);
      code_.for_lanes(code_.is_wide(id), str(element(id, "l"), " = load_pack<1>(", base, " + ",
                                             source_.index(load.index), ", ", wanted, ")[0]"));
    }
  }

  void apply() {
    for (size_t pair = 0; pair < kernel_.stores.size(); ++pair) {
      const std::string score = str("scores[", 2 * pair, " + l]");
      code_.for_lanes(true, str(score, " = masked(", score, ", ", compute(pair), ")"));
    }
  }

  std::string compute(size_t pair) {
    const NodeId id = kernel_.stores[pair].value;
    const std::vector<NodeId> addends = half_addends(kernel_, id);
    if (addends.empty()) return code_.compute(id), code_.value(id);
    const auto word = [&](NodeId load) {
      if (code_.is_packed(load)) return str("m.v", load, ".words[0]");
      return str("__byte_perm(", element(load, "0"), ".bits, ", element(load, "1"), ".bits, 0x5410)");
    };
    const char* type = stored_type(kernel_.nodes[id].dtype);
    const char* one = kernel_.nodes[id].dtype == DType::f16 ? "0x3c003c00" : "0x3f803f80";
    source_.line("const Pack<", type, ", 2> sum", pair, " = {fma_of_pairs<", type, ">(", word(addends[0]),
                 ", ", one, ", ", word(addends[1]), ")};");
    return str("widen(sum", pair, "[l])");
  }

  Source& source_;
  ScalarWriter code_;
  const Kernel& kernel_;
  std::vector<NodeId> loads_;
};

}  // namespace

void define_softmax(Source& source, const Attention& a, int keys) {
  source.define("WARP_KEYS", keys);
  source.define("MASK_IS_PACKED", a.attributes.mask_is_packed);
  source.define("QUERIES_FILL_WARPS", fills_warps(a));
  source.define("HIDES_NAN", a.attributes.fill.has_value());
  source.define("KEY_STEP", step_of(a, keys));
  source.define("MASK_HAS_CODE", mask_type(a) != DType::boolean);
  if (mask_type(a) != DType::boolean) MaskWriter(source, dealt_to_threads(a, keys)).write();
  source.line(device_file("softmax"));
}

MaskLoads mask_loads(const Attention& a, int keys) {
  MaskLoads loads{a.attributes.mask_is_packed ? keys / 32 : 0};
  if (!a.mask_code) return mask_type(a) == DType::boolean ? loads : MaskLoads{keys / 4, keys / 4};
  const Kernel dealt = dealt_to_threads(a, keys);
  for (const NodeId id : early_loads(dealt)) {
    const Node& node = dealt.nodes[id];
    const auto stride = stride_of(node.index, dealt.axes[lane]);
    if (std::ranges::none_of(dealt.axes | std::views::drop(upper_row),
                             [&](const Expr& axis) { return depends_on(node.index, axis); }))
      continue;  // it is the same for the whole warp
    const int words = stride == 0 || (stride == 1 && size_of(node.dtype) <= 2) ? 1 : 2;
    loads.registers += words;
    loads.repeated += node.mask != none || depends_on(node.index, dealt.axes[block]) ? words : 0;
  }
  return loads;
}

int mask_registers(const Attention& a, int keys) {
  if (has_formula(a)) return mask_loads(a, keys).registers + keys / 4;
  if (a.mask_code)
    return static_cast<int>(std::ranges::count(a.mask_code->nodes, Kind::load, &Node::kind)) * keys / 4;
  return !a.mask ? 0 : a.attributes.mask_is_packed ? keys / 8 : keys / 4;
}

}  // namespace kilnrt::cuda
