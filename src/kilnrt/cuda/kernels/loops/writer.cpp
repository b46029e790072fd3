#include "kilnrt/cuda/kernels/loops/writer.h"

#include <algorithm>
#include <set>

#include "kilnrt/cuda/codegen/scalar.h"

namespace kilnrt::cuda {
namespace {

using kernel::Kernel;
using kernel::Node;
using kernel::NodeId;
using Kind = Node::Kind;

// Gives `axes` the index of the point at flat `position`.
void unflatten_into(Source& source, const std::string& position, const Shape& axes) {
  const Expr flat = Expr::variable(kernel::points_of(axes));
  source.rename(flat, position);
  const Shape index = unflatten(flat, kernel::extents_of(axes));
  for (size_t i = 0; i < axes.size(); ++i) {
    const std::string value = source.index(index[i]);
    source.line("const I ", source.name(axes[i]), " = ", value, ";");
  }
}

class LoopWriter {
 public:
  LoopWriter(Source& source, const Kernel& kernel, const Geometry& geometry)
      : g_(geometry), source_(source), lane_(Expr::variable(g_.width)), code_(source_, laned(kernel), lane_) {
    axes_ = code_.kernel().axes;
    row_ = code_.kernel().row;
    std::erase(axes_, lane_);
    std::erase(row_, lane_);
    rounds_ = kept_rounds(kernel, g_, source.setting());
    keeps_row_ = rounds_ > 0 && source_.assume(less(kernel::points_of(row_), rounds_ * g_.parts + 1));
  }

  Expr count() const { return kernel::points_of(axes_); }

  void write(const std::string& first, const std::string& thread, const char* leave) {
    const int groups = g_.threads / g_.parts;
    const std::string limit = source_.index(count());
    source_.line("const int part = ", thread, g_.along_row ? str(" % ", g_.parts) : str(" / ", groups), ";");
    source_.line("const I wanted = ", first, " + ", thread,
                 g_.along_row ? str(" / ", g_.parts) : str(" % ", groups), ";");
    // Threads past the end repeat the last point where they have barriers to keep.
    source_.line("const bool exists = wanted < ", limit, ";",
                 g_.parts == 1 ? str("\nif (!exists) ", leave, ";") : "");
    source_.line("const I point = exists ? wanted : ", limit, " - 1;");
    unflatten_into(source_, "point", axes_);
    code_.reporting_faults_last([&] { write_passes(); });
  }

 private:
  Kernel laned(const Kernel& kernel) const {
    const Shape& list = g_.along_row ? kernel.row : kernel.axes;
    return list.empty() ? kernel : split_lanes(kernel, list.back(), lane_);
  }

  bool in_row(NodeId id) const { return code_.depends(id, code_.kernel().row); }

  // The nodes along the row that `roots` need, stopping at those in `made`.
  void collect(NodeId id, const std::set<NodeId>& made, std::set<NodeId>& fresh,
               std::set<NodeId>& reused) const {
    if (!in_row(id) || fresh.contains(id)) return;
    if (made.contains(id)) return void(reused.insert(id));
    fresh.insert(id);
    for (const NodeId operand : operands_of(code_.kernel(), id)) collect(operand, made, fresh, reused);
  }

  // Whether a later pass can have the node from a register.
  bool can_keep(NodeId id) const {
    const Node& node = code_.kernel().nodes[id];
    const auto in_loop = [&](const Node& other) { return code_.depends(id, other.axes); };
    return keeps_row_ && node.kind != Kind::let && std::ranges::none_of(code_.kernel().nodes, in_loop);
  }

  // Reductions that do not need each other share a pass over the row.
  std::vector<std::vector<NodeId>> reductions_by_pass() const {
    const Kernel& kernel = code_.kernel();
    std::vector<std::vector<NodeId>> passes;
    std::vector<size_t> ready(kernel.nodes.size());  // after how many passes
    for (NodeId id = 0; id < std::ssize(kernel.nodes); ++id) {
      for (const NodeId operand : operands_of(kernel, id)) ready[id] = std::max(ready[id], ready[operand]);
      if (kernel.nodes[id].kind != Kind::reduce) continue;
      passes.resize(std::max(passes.size(), ++ready[id]));
      passes[ready[id] - 1].push_back(id);
    }
    return passes;
  }

  void write_passes() {
    const Kernel& kernel = code_.kernel();
    const std::vector<std::vector<NodeId>> reductions = reductions_by_pass();
    std::vector<std::vector<NodeId>> roots(reductions.size() + 1);
    for (size_t i = 0; i < reductions.size(); ++i) {
      for (const NodeId id : reductions[i]) roots[i].push_back(kernel.nodes[id].args[0]);
    }
    for (const kernel::Store& store : kernel.stores) {
      if (is_per_element(kernel, store))
        std::ranges::copy(code_.operands_of(store), std::back_inserter(roots.back()));
    }
    // With registers to spare, every load starts in the first pass, and their latencies overlap.
    for (NodeId id = 0; id < std::ssize(kernel.nodes) && rounds_ == 1 && !reductions.empty(); ++id) {
      if (kernel.nodes[id].kind == Kind::load && in_row(id) && can_keep(id) &&
          operands_of(kernel, id).empty()) {
        roots[0].insert(roots[0].begin(), id);
      }
    }
    std::set<NodeId> made;
    for (const std::vector<NodeId>& pass : roots) {
      std::set<NodeId> fresh;
      for (const NodeId root : pass) collect(root, made, fresh, kept_);
      std::ranges::copy_if(fresh, std::inserter(made, made.end()), [&](NodeId id) { return can_keep(id); });
    }
    for (const NodeId id : kept_) {
      source_.line(held_type(kernel.nodes[id].dtype), " kept", id, "[", rounds_, "][", g_.width, "];");
    }

    for (size_t i = 0; i < reductions.size(); ++i)
      write_reductions(reductions[i], roots[i], !roots[i + 1].empty());
    const auto write_stores = [&](bool per_element) {
      for (const kernel::Store& store : kernel.stores) {
        if (is_per_element(kernel, store) != per_element) continue;
        for (const NodeId operand : code_.operands_of(store)) code_.compute(operand);
      }
      for (const kernel::Store& store : kernel.stores) {
        if (is_per_element(kernel, store) == per_element) code_.store(store);
      }
    };
    code_.scoped("if (exists)", [&] {
      if (!roots.back().empty()) write_pass(roots.back(), [&] { write_stores(true); });
      code_.scoped("if (part == 0)", [&] { write_stores(false); });
    });
  }

  void write_pass(const std::vector<NodeId>& roots, const std::function<void()>& use) {
    for (const NodeId root : roots) code_.hoist(root, code_.kernel().row);
    const Expr length = kernel::points_of(row_);
    const std::string limit = source_.index(length);
    std::string loop = str("#pragma unroll 4\nfor (I at = part; at < ", limit, "; at += ", g_.parts, ")");
    // With a known count and no test, the loads of several rounds start together.
    const bool is_even = length.is_constant() && length.value() % g_.parts == 0 && length.value() < INT32_MAX;
    if (keeps_row_ || is_even) {
      const int64_t rounds = keeps_row_ ? rounds_ : length.value() / g_.parts;
      loop = str("#pragma unroll",
                 keeps_row_        ? ""
                 : rounds % 8 == 0 ? " 8"
                 : rounds % 5 == 0 ? " 5"
                                   : " 4",
                 "\nfor (int round = 0; round < ", rounds, "; ++round) if (const I at = round * ", g_.parts,
                 " + part; ", is_even ? "true" : "at < " + limit, ")");
    }
    code_.scoped(loop, [&] {
      unflatten_into(source_, "at", row_);
      const auto cell = [&](NodeId id) {
        return str("kept", id, "[round][", code_.is_wide(id) ? "l" : "0", "]");
      };
      for (const NodeId id : filled_) code_.set_value(id, cell(id));
      for (const NodeId root : roots) code_.compute(root);
      for (const NodeId id : kept_) {
        if (code_.is_known(id) && filled_.insert(id).second)
          code_.for_lanes(code_.is_wide(id), cell(id) + " = " + code_.value(id));
      }
      use();
    });
  }

  // Unless another pass follows, only a row's first thread needs the results.
  void write_reductions(const std::vector<NodeId>& ids, const std::vector<NodeId>& roots, bool pass_follows) {
    const std::vector<Node>& nodes = code_.kernel().nodes;
    const auto lanes = [&](NodeId id) { return code_.is_wide(id) ? g_.width : 1; };
    const auto total = [&](NodeId id) { return str("v", id, code_.is_wide(id) ? "[l]" : "[0]"); };
    for (const NodeId id : ids) {
      const Node& node = nodes[id];
      source_.line(held_type(node.dtype), " v", id, "[", lanes(id), "];");
      code_.for_lanes(code_.is_wide(id),
                      total(id) + " = " + literal_text(identity_of(node.fn, node.dtype), node.dtype));
    }
    write_pass(roots, [&] {
      for (const NodeId id : ids) {
        code_.for_lanes(
            code_.is_wide(id) || g_.along_row,
            total(id) + " = " + fold_text(nodes[id].fn, total(id), code_.value(nodes[id].args[0])));
      }
    });
    for (const NodeId id : ids) {
      source_.line("fold_across<", g_.parts, ", ", g_.along_row ? 1 : g_.threads / g_.parts, ", ", g_.threads,
                   ", ", lanes(id), ">(v", id, ", [](auto a, auto b) { return ",
                   fold_text(nodes[id].fn, "a", "b"), "; }, ", pass_follows ? "true" : "part == 0", ");");
      code_.set_value(id, total(id));
    }
  }

  Geometry g_;
  Source& source_;
  Expr lane_;
  ScalarWriter code_;
  Shape axes_, row_;  // without the lane
  int64_t rounds_ = 1;
  bool keeps_row_ = false;
  std::set<NodeId> kept_, filled_;
};

}  // namespace

Expr write_for_grid(Source& source, const Kernel& kernel, const Geometry& g) {
  const int groups = g.threads / g.parts;
  LoopWriter writer(source, kernel, g);
  writer.write(str("(I)BLOCK * ", groups), "threadIdx.x", "return");
  return ceildiv(writer.count(), groups);
}

void write_for_block(Source& source, const Kernel& kernel, const Geometry& g, const std::string& thread) {
  LoopWriter writer(source, kernel, g);
  const bool has_barriers = g.parts > 32;
  source.line("#pragma unroll 1\nfor (I first = 0; first",
              has_barriers ? "" : str(" + ", thread, " / 32 * ", 32 / g.parts), " < ",
              source.index(writer.count()), "; first += ", g.threads / g.parts, ") {");
  // A fold's shared memory is used again.
  if (has_barriers) source.line("if (first > 0) __syncthreads();");
  writer.write("first", thread, "break");
  source.line("}");
}

}  // namespace kilnrt::cuda
