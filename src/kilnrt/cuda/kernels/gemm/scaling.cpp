#include "kilnrt/cuda/kernels/gemm/scaling.h"

#include <algorithm>

#include "kilnrt/cuda/codegen/epilogue.h"
#include "kilnrt/cuda/codegen/scalar.h"
#include "kilnrt/kernel/emitter.h"

namespace kilnrt::cuda {
namespace {

using kernel::Kernel;
using kernel::Node;
using kernel::NodeId;
using kernel::none;
using Kind = Node::Kind;

// Without the nodes that the stores no longer need.
Kernel pruned(const Kernel& kernel) {
  kernel::Emitter code;
  auto stores = code.copy(kernel, {});
  return code.finish(kernel.axes, {}, std::move(stores));
}

// Each takes registers all through the products.
bool is_scaling(const Kernel& code) {
  constexpr int most_column_bytes = 8, most_row_loads = 2;
  const Expr &row = code.axes[0], &column = code.axes[1];
  int column_bytes = 0, row_loads = 0;
  for (const Node& node : code.nodes) {
    if (node.kind == Kind::literal || node.is_given()) continue;
    if (node.kind == Kind::map && node.fn >= Fn::cast && node.fn <= Fn::mul) continue;
    if (node.kind != Kind::load || node.mask != none) return false;
    if (!depends_on(node.index, column)) {
      ++row_loads;
    } else if (depends_on(node.index, row) || stride_of(node.index, column) != 1 ||
               !provably_multiple(node.index - column, 2) || size_of(node.dtype) < 2) {
      return false;
    } else {
      column_bytes += size_of(node.dtype);
    }
  }
  return column_bytes <= most_column_bytes && row_loads <= most_row_loads;
}

}  // namespace

std::optional<Scaling> scaling_of(const kernel::Step& step) {
  const auto* matmul = std::get_if<kernel::Matmul>(&step.work);
  if (!matmul || !step.epilogue || size_of(matmul->a.dtype) != 1 ||
      !provably_multiple(matmul->out.sizes[1], 2))
    return std::nullopt;
  const Kernel whole = epilogue_of(step, none);
  std::optional<Scaling> longest;
  for (NodeId id = 0; id < std::ssize(whole.nodes); ++id) {
    const Node& node = whole.nodes[id];
    if (node.kind != Kind::map || node.fn != Fn::cast || !is_half(node.dtype)) continue;
    Scaling scaling{pruned({whole.axes, {}, whole.nodes, {{none, 0, node.args[0]}}}), step};
    if (std::ranges::none_of(scaling.code.nodes, &Node::is_given)) continue;

    kernel::View& out = std::get<kernel::Matmul>(scaling.rest.work).out;
    out.dtype = node.dtype;
    Kernel rest = whole;
    rest.nodes[id] = {
        .kind = Kind::load, .dtype = node.dtype, .buffer = out.buffer, .index = dot(whole.axes, out.strides)};
    scaling.rest.epilogue = rest = pruned(rest);
    if (!is_scaling(scaling.code) || std::ranges::any_of(rest.nodes, &Node::is_given)) break;
    longest = std::move(scaling);
  }
  return longest;
}

void define_scaling(Source& source, const Kernel& scaling) {
  const Expr lane = Expr::variable(2);
  ScalarWriter code(source, split_lanes(scaling, scaling.axes[1], lane), lane);
  const Kernel& kernel = code.kernel();
  source.rename(kernel.axes[0], "row");
  source.rename(kernel.axes[1], "(I)((U)column / 2)");
  std::string types[2], loads[2];  // for rows, and for columns
  for (NodeId id = 0; id < std::ssize(kernel.nodes); ++id) {
    const Node& node = kernel.nodes[id];
    if (node.is_given()) code.set_value(id, "sums[l]");
    if (node.is_given() || node.kind != Kind::load) continue;
    const bool is_wide = code.is_wide(id);
    types[is_wide] += str("Pack<", stored_type(node.dtype), is_wide ? ", 2> v" : ", 1> v", id, ";\n");
    loads[is_wide] += is_wide ? code.packed_load(id) + ", "
                              : str("load_pack<1>(", source.buffer(node.buffer, node.dtype), " + ",
                                    source.index(node.index), "), ");
    code.set_value(id, str("(", held_type(node.dtype), ")widen(", is_wide ? "columns.v" : "rows.v", id,
                           is_wide ? "[l])" : "[0])"));
  }
  source.line("struct RowScales {\n", types[0], "};\nstruct ColumnScales {\n", types[1], "};");
  source.line("DEVICE RowScales row_scales(const Params& p, I row) { return {", loads[0], "}; }");
  source.line("DEVICE ColumnScales column_scales(const Params& p, I column) { return {", loads[1], "}; }");
  source.line(
      "DEVICE Pack<Result, 2> scale_pair(const Sum* sums, const RowScales& rows, const ColumnScales& "
      "columns) {");
  code.compute(kernel.stores[0].value);
  source.line("float pair[2];");
  code.for_lanes(true, "pair[l] = " + code.value(kernel.stores[0].value));
  source.line("return make_pack<Result, 2>(pair);\n}");
}

}  // namespace kilnrt::cuda
