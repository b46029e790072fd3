#include "kilnrt/cpu/lookups.h"

#include "kilnrt/cpu/gemm/gemm.h"

namespace kilnrt::cpu {
namespace {

using kernel::BufferId;
using kernel::Kernel;
using kernel::Node;
using kernel::Step;

// A packed row is slower to read, as its elements lie apart. Next to a small product that would show.
constexpr int64_t least_table_bytes = 1 << 20;

struct Readers {
  std::vector<Node*> lookups;
  std::vector<RightOperand> products;  // that pack it once for all sizes
  bool has_others = false;
};

std::map<BufferId, Readers> readers_in(std::vector<Step>& steps) {
  std::map<BufferId, Readers> readers;
  for (Step& step : steps) {
    std::vector<kernel::View> views = views_of(step);
    const auto* matmul = std::get_if<kernel::Matmul>(&step.work);
    if (const auto operand = matmul ? fixed_operand(*matmul) : std::nullopt) {
      readers[operand->buffer].products.push_back(*operand);
      views.erase(std::ranges::find(views, matmul->b));
    }
    for (const kernel::View& view : views) readers[view.buffer].has_others = true;

    Kernel* kernel = code_of(step);
    if (kernel == nullptr) continue;
    for (Node& node : kernel->nodes) {
      if (node.kind != Node::Kind::load) continue;
      if (is_lookup(*kernel, node)) {
        readers[node.buffer].lookups.push_back(&node);
      } else {
        readers[node.buffer].has_others = true;
      }
    }
  }
  return readers;
}

// Whether its columns, one after another, make up a buffer of this size.
bool is_whole_table(const RightOperand& operand, int64_t bytes) {
  const Matrix& matrix = operand.matrix;
  return operand.offsets == Sizes{0} && matrix.depth_stride == 1 && matrix.column_stride == matrix.depth &&
         matrix.depth * matrix.columns * matrix.size == bytes;
}

// Where pack_panels puts element `index` of such a table.
Expr packed_index(const Matrix& matrix, const Expr& index) {
  const int64_t panel = primitives().panel, padded = padded_width(matrix.columns);
  const Expr column = floordiv(index, matrix.depth), first = floordiv(column, panel) * panel,
             k = mod(index, matrix.depth);
  const Expr width = padded % panel == 0 ? panel : min(panel, padded - first);
  const Expr unit = first * matrix.units() + floordiv(k, matrix.together) * width + mod(column, panel);
  return unit * matrix.together + mod(k, matrix.together);
}

}  // namespace

std::vector<Step> with_packed_lookups(std::vector<Step> steps, Weights& weights) {
  for (const auto& [buffer, readers] : readers_in(steps)) {
    const int64_t bytes = weights.size_of(buffer);
    if (readers.has_others || readers.lookups.empty() || bytes < least_table_bytes) continue;
    const auto table = std::ranges::find_if(
        readers.products, [&](const RightOperand& operand) { return is_whole_table(operand, bytes); });
    if (table == readers.products.end() ||
        std::ranges::any_of(readers.lookups, [&](const Node* load) { return load->dtype != table->dtype; }))
      continue;
    const BufferId packed = weights.add_buffer(table->packed(weights));
    for (Node* load : readers.lookups) {
      load->buffer = packed;
      load->index = packed_index(table->matrix, load->index);
    }
  }
  return steps;
}

}  // namespace kilnrt::cpu
