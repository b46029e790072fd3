#include "kilnrt/cuda/codegen/epilogue.h"

#include <algorithm>

#include "kilnrt/cuda/codegen/scalar.h"
#include "kilnrt/kernel/emitter.h"
#include "kilnrt/kernel/placement.h"

namespace kilnrt::cuda {
namespace {

using kernel::Kernel;
using kernel::Node;
using kernel::NodeId;
using kernel::none;
using kernel::View;
using Kind = Node::Kind;

constexpr kernel::BufferId in_registers = INT32_MAX;

NodeId through_casts(const Kernel& kernel, NodeId id, DType dtype) {
  const auto is_plain_cast = [&](const Node& node) {
    return node.kind == Kind::map && node.fn == Fn::cast &&
           (node.dtype == dtype || node.dtype == arithmetic_type(dtype));
  };
  while (is_plain_cast(kernel.nodes[id])) id = kernel.nodes[id].args[0];
  return id;
}

// The rows that `index` walks, if they are contiguous and evenly spaced.
std::optional<View> as_rows(const Kernel& kernel, kernel::BufferId buffer, DType dtype, const Expr& index) {
  const Expr& row = kernel.axes[0];
  const Expr& column = kernel.axes[1];
  const auto pitch = row.extent() == 1 ? column.extent() : stride_of(index, row);
  if (!pitch || stride_of(index, column) != 1 || !provably_at_most(column.extent(), *pitch))
    return std::nullopt;
  const Expr offset = substitute(index, {{row, 0}, {column, 0}});
  if (std::ranges::any_of(symbols_of(offset + *pitch), &Expr::is_variable)) return std::nullopt;
  return View{buffer, dtype, offset, kernel::extents_of(kernel.axes), {*pitch, 1}};
}

}  // namespace

Kernel epilogue_of(const kernel::Step& step, kernel::BufferId product) {
  const View& out = *result_of(step);
  const int rank = static_cast<int>(out.sizes.size());
  const Axes order = std::holds_alternative<kernel::Matmul>(step.work) ? kernel::row_major(rank)
                                                                       : kernel::channels_last(rank);
  Shape leading;
  for (int i = 0; i + 1 < rank; ++i) leading.push_back(out.sizes[order[i]]);
  const Expr row = Expr::variable(count_of(leading));
  const Expr column = Expr::variable(out.sizes[order.back()]);
  Shape index = unflatten(row, leading);
  index.push_back(column);

  kernel::Emitter code;
  const NodeId element = code.load(product, out.dtype, row * column.extent() + column, none);
  if (!step.epilogue) {
    Shape strides;
    for (const int axis : order) strides.push_back(out.sizes[axis] == 1 ? 0 : out.strides[axis]);
    return code.finish({row, column}, {}, {{out.buffer, out.offset + dot(index, strides), element}});
  }
  ExprMap<Expr> replacements;
  for (int i = 0; i < rank; ++i) replacements[step.epilogue->axes[i]] = index[i];
  const auto stores = code.copy(*step.epilogue, replacements,
                                [&](const Node& load) { return load.buffer == out.buffer ? element : none; });
  return code.finish({row, column}, {}, stores);
}

Kernel epilogue_with_bias(const kernel::Step& step, kernel::BufferId product) {
  Kernel plain = epilogue_of(step, product);
  const auto* matmul = std::get_if<kernel::Matmul>(&step.work);
  const std::optional<View>& bias = matmul ? matmul->bias : std::get<kernel::Convolution>(step.work).bias;
  if (!bias) return plain;
  kernel::Emitter code;
  const auto stores = code.copy(plain, {}, [&](const Node& load) {
    if (load.buffer != product) return none;
    const NodeId sum = code.load(product, load.dtype, load.index, none);
    return code.map(Fn::add, {sum, code.load(bias->buffer, load.dtype, bias->offset + plain.axes[1], none)},
                    load.dtype);
  });
  return code.finish(plain.axes, {}, stores);
}

void write_epilogue(Source& source, const kernel::Step& step, int width, bool holds_columns) {
  const Kernel matrix = epilogue_of(step, in_registers);
  const Expr lane = Expr::variable(width);
  ScalarWriter code(source, split_lanes(matrix, matrix.axes[1], lane), lane);
  const Kernel& kernel = code.kernel();
  source.rename(kernel.axes[0], "row");
  source.rename(kernel.axes[1], str("(I)((U)column / ", width, ")"));

  std::vector<NodeId> fetched, columns;
  for (NodeId id = 0; id < std::ssize(kernel.nodes); ++id) {
    const Node& node = kernel.nodes[id];
    if (node.buffer == in_registers) {
      width == 1 ? code.set_value(id, "widen(product[0])") : code.set_pack(id, "product");
    } else if (code.is_packed(id) && operands_of(kernel, id).empty()) {
      (holds_columns && !code.depends(id, {kernel.axes[0]}) ? columns : fetched).push_back(id);
    }
  }
  // There are registers for two. What all rows share, such as a scale, is in the cache anyway.
  std::ranges::stable_partition(fetched, [&](NodeId id) { return code.depends(id, {kernel.axes[0]}); });
  fetched.resize(std::min<size_t>(fetched.size(), 2));
  columns.resize(std::min<size_t>(columns.size(), 2));
  const auto hold = [&](const char* type, const char* name, const char* place,
                        const std::vector<NodeId>& loads) {
    source.line("struct ", type, " {");
    for (const NodeId id : loads) {
      source.line("Pack<", stored_type(kernel.nodes[id].dtype), ", ", width, "> v", id, ";");
      code.set_pack(id, str(name, ".v", id));
    }
    source.line("};\nDEVICE void fetch_", name, "(const Params& p, ", place, ", ", type, "& ", name, ") {");
    for (const NodeId id : loads) source.line(name, ".v", id, " = ", code.packed_load(id), ";");
    source.line("}");
  };
  hold("Operands", "operands", "I row, I column", fetched);
  if (holds_columns) hold("Columns", "columns", "I column", columns);
  source.line("DEVICE void run_epilogue(const Params& p, I row, I column, Pack<",
              stored_type(result_of(step)->dtype), ", ", width, "> product, const Operands& operands",
              holds_columns ? ", const Columns& columns) {" : ") {");
  for (const kernel::Store& store : kernel.stores) code.compute(store.value);
  for (const kernel::Store& store : kernel.stores) code.store(store);
  source.line("}");
}

std::optional<SimpleEpilogue> as_simple_epilogue(const kernel::Step& step) {
  const Kernel kernel = epilogue_of(step, in_registers);
  const DType dtype = result_of(step)->dtype;
  if (kernel.stores.size() != 1 || kernel.nodes[kernel.stores[0].value].dtype != dtype) return std::nullopt;
  const auto out = as_rows(kernel, kernel.stores[0].buffer, dtype, kernel.stores[0].index);
  if (!out) return std::nullopt;
  SimpleEpilogue simple{.out = *out};
  const auto node_at = [&](NodeId id) -> const Node& {
    return kernel.nodes[through_casts(kernel, id, dtype)];
  };
  const auto applies = [](const Node& node, Fn fn) { return node.kind == Kind::map && node.fn == fn; };
  const Node* node = &node_at(kernel.stores[0].value);
  if (applies(*node, Fn::max) && node_at(node->args[1]).kind == Kind::literal &&
      node_at(node->args[1]).value == 0.0) {
    simple.relu = true;
    node = &node_at(node->args[0]);
  }
  if (applies(*node, Fn::add)) {
    const bool product_first = node_at(node->args[0]).buffer == in_registers;
    const Node& other = node_at(node->args[product_first ? 1 : 0]);
    if (other.kind != Kind::load || other.mask != none || other.dtype != dtype ||
        other.buffer == in_registers)
      return std::nullopt;
    simple.addend = as_rows(kernel, other.buffer, dtype, other.index);
    if (!simple.addend) return std::nullopt;
    node = &node_at(node->args[product_first ? 0 : 1]);
  }
  return node->buffer == in_registers ? std::optional(simple) : std::nullopt;
}

Geometry geometry_of(const kernel::Convolution& convolution) {
  std::vector<op::Window> windows = convolution.attributes.windows;
  Shape in = convolution.x.sizes;
  Shape out = convolution.out.sizes;
  while (windows.size() < 3) {
    windows.emplace(windows.begin());
    for (Shape* sizes : {&in, &out}) sizes->insert(sizes->begin() + 2, 1);
  }
  return {windows[0], windows[1], windows[2], in[0], in[2], in[3], in[4], out[2], out[3], out[4]};
}

void define_windows(Source& source, const Geometry& g) {
  for (const auto& [axis, window, out] :
       {std::tie("_Z", g.z, g.out_z), std::tie("_Y", g.y, g.out_y), std::tie("_X", g.x, g.out_x)}) {
    const std::pair<const char*, Expr> values[] = {{"TAPS", window.size},
                                                   {"STRIDE", window.stride},
                                                   {"DILATION", window.dilation},
                                                   {"BEFORE", window.before},
                                                   {"OUT", out}};
    for (const auto& [macro, value] : values) source.define(str(macro, axis).c_str(), value);
  }
}

}  // namespace kilnrt::cuda
