// Gives a kernel's points to threads. A point without a row is one thread's, a few lanes at a time; a
// row is shared by several threads, which keep it in registers between reductions if it is short.
#include <algorithm>
#include <bit>
#include <set>

#include "kilnrt/cuda/codegen/scalar.h"
#include "kilnrt/cuda/kernels/generators.h"
#include "kilnrt/cuda/kernels/loops/transposition.h"
#include "kilnrt/kernel/layout.h"

namespace kilnrt::cuda {
namespace {

using kernel::Kernel;
using kernel::Node;
using kernel::NodeId;
using Kind = Node::Kind;

struct Geometry {
  int width = 1;           // lanes a thread
  int parts = 1;           // threads a row
  int threads = 128;       // a block
  bool along_row = false;  // whether lanes and neighbouring threads run along the row, or across rows
};

int64_t points(const Shape& axes, const Setting& setting) {
  return setting(count_of(kernel::extents_of(axes)));
}
bool is_large(const Kernel& kernel, const Setting& setting) {
  return setting.wants_all || points(kernel.axes, setting) * points(kernel.row, setting) >= 1 << 20;
}
int power_of_two(int64_t at_least, int most) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(at_least, 1, most)));
}
bool has(const Kernel& kernel, Kind kind) {
  return std::ranges::find(kernel.nodes, kind, &Node::kind) != kernel.nodes.end();
}

// Enough lanes to move 16 bytes of the narrowest type that is contiguous along `axis`, up to eight.
int widest_run(const Kernel& kernel, const Expr& axis) {
  int bytes = 16;
  for (const Node& node : kernel.nodes) {
    if (node.kind == Kind::load && stride_of(node.index, axis) == 1)
      bytes = std::min(bytes, size_of(node.dtype));
  }
  for (const kernel::Store& store : kernel.stores) {
    if (stride_of(store.index, axis) == 1) bytes = std::min(bytes, size_of(kernel.nodes[store.value].dtype));
  }
  int width = std::min(16 / bytes, 8);
  while (!provably_multiple(axis.extent(), width)) width /= 2;
  return width;
}

// Whether the data lies along the row, rather than across rows as in a sum of columns.
bool lies_along_row(const Kernel& kernel) {
  if (kernel.row.empty() || kernel.axes.empty()) return !kernel.row.empty();
  const std::vector<Shape> free = free_axes(kernel);
  int votes = 0;
  for (size_t id = 0; id < kernel.nodes.size(); ++id) {
    const Node& node = kernel.nodes[id];
    if (node.kind != Kind::load) continue;
    const int64_t along = kernel::rough_stride(node.index, kernel.row.back());
    const int64_t across = kernel::rough_stride(node.index, kernel.axes.back());
    if (along > 0 && across > 0) votes += along <= across ? 1 : -1;
    // A bag's row picks whole rows of a table.
    if (along == 0 && across == 1 && std::ranges::count(free[id], kernel.row.back()) > 0) votes -= 2;
  }
  return votes >= 0;
}

// Eight neighbouring threads read one cache line, unless that makes the block too large.
int threads_across_rows(int parts) { return std::max(4 * parts, std::clamp(8 * parts, 128, 512)); }

Geometry choose_geometry(const Kernel& kernel, const Setting& setting) {
  Geometry g{.along_row = lies_along_row(kernel)};
  const Shape& laned = g.along_row ? kernel.row : kernel.axes;
  g.width = laned.empty() ? 1 : widest_run(kernel, laned.back());
  const int64_t rows = points(kernel.axes, setting);
  const int64_t length = points(kernel.row, setting);
  const int64_t busy = 256 * int64_t{setting.gpu.sms};  // threads that it takes to hide latency
  if (g.along_row) {
    const int64_t runs = length / g.width;
    const int64_t runs_each = std::clamp<int64_t>(rows * runs / busy, 1, 4);
    g.parts = power_of_two((runs + runs_each - 1) / runs_each, 1024);
    g.threads = std::max(g.parts, rows * g.parts > busy ? 128 : 64);
    return g;
  }
  const bool is_long = has(kernel, Kind::loop) || kernel.nodes.size() > 24;
  while (g.width > 2 && (is_long || length > 1) && rows * std::min<int64_t>(length, 32) / g.width < busy)
    g.width /= 2;
  if (length > 1) {
    const int most = rows <= 128 && length >= 1024 ? 256 : 128;
    g.parts = power_of_two(std::min(length / 2, 4 * busy * g.width / std::max<int64_t>(rows, 1)), most);
    g.threads = threads_across_rows(g.parts);
  }
  return g;
}

// How many times a thread comes round to cover a row that stays in registers; 0 for any other row. Where
// the length is symbolic it is a power of two, so that few lengths need new code.
int64_t kept_rounds(const Kernel& kernel, const Geometry& g, const Setting& setting) {
  const int64_t each_round = int64_t{g.parts} * (g.along_row ? g.width : 1);
  int64_t rounds = (points(kernel.row, setting) + each_round - 1) / each_round;
  if (!is_static(kernel::extents_of(kernel.row))) rounds = power_of_two(rounds, 1 << 20);
  return rounds * g.width <= 32 ? rounds : 0;
}

// Gives `axes` the index of the point at flat `position`.
void unflatten_into(Source& source, const std::string& position, const Shape& axes) {
  const Expr flat = Expr::variable(count_of(kernel::extents_of(axes)));
  source.rename(flat, position);
  const Shape index = unflatten(flat, kernel::extents_of(axes));
  for (size_t i = 0; i < axes.size(); ++i) {
    const std::string value = source.index(index[i]);
    source.line("const I ", source.name(axes[i]), " = ", value, ";");
  }
}

class LoopWriter {
 public:
  LoopWriter(const Kernel& kernel, const Geometry& geometry, const Setting& setting)
      : g_(geometry),
        source_(setting),
        lane_(Expr::variable(g_.width)),
        code_(source_, laned(kernel), lane_) {
    axes_ = code_.kernel().axes;
    row_ = code_.kernel().row;
    std::erase(axes_, lane_);
    std::erase(row_, lane_);
    rounds_ = kept_rounds(kernel, g_, setting);
    keeps_row_ =
        rounds_ > 0 && source_.assume(less(count_of(kernel::extents_of(row_)), rounds_ * g_.parts + 1));
  }

  Launch write() {
    const bool reduces = has(code_.kernel(), Kind::reduce) || !row_.empty();
    const char* entry = reduces ? "kilnrt_rows" : "kilnrt_points";
    const int groups = g_.threads / g_.parts;
    const std::string count = source_.index(count_of(kernel::extents_of(axes_)));
    source_.line("KERNEL(", entry, ", ", g_.threads, ") {\nlet_next_kernel_start();\nwait_for_inputs();");
    source_.line("const int part = threadIdx.x ", g_.along_row ? str("% ", g_.parts) : str("/ ", groups),
                 ";");
    source_.line("const I wanted = (I)BLOCK *  ", groups, " + threadIdx.x ",
                 g_.along_row ? str("/ ", g_.parts) : str("% ", groups), ";");
    // Threads past the end repeat the last point where they have barriers to keep.
    source_.line("const bool exists = wanted < ", count, ";", g_.parts == 1 ? "\nif (!exists) return;" : "");
    source_.line("const I point = exists ? wanted : ", count, " - 1;");
    unflatten_into(source_, "point", axes_);
    code_.reporting_faults_last([&] { write_passes(); });
    source_.line("}");
    return source_.finish(entry, ceildiv(count_of(kernel::extents_of(axes_)), groups), g_.threads);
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
    const Expr length = count_of(kernel::extents_of(row_));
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
  Source source_;
  Expr lane_;
  ScalarWriter code_;
  Shape axes_, row_;  // without the lane
  int64_t rounds_ = 1;
  bool keeps_row_ = false;
  std::set<NodeId> kept_, filled_;
};

// The first is the best guess. Only for large kernels does the choice matter enough to be timed.
std::vector<Geometry> geometries_for(const Kernel& kernel, const Setting& setting) {
  const Geometry guess = choose_geometry(kernel, setting);
  std::vector<Geometry> geometries = {guess};
  if (!is_large(kernel, setting) || kernel.stores[0].mask != kernel::none) return geometries;
  const auto is_strided = [&](const Node& node) {
    return node.kind == Kind::load && !kernel.axes.empty() && depends_on(node.index, kernel.axes.back()) &&
           stride_of(node.index, kernel.axes.back()) != 1;
  };
  const bool width_is_open =
      kernel.row.empty() && (has(kernel, Kind::loop) || std::ranges::any_of(kernel.nodes, is_strided));
  for (int width = guess.width / 2; width >= (has(kernel, Kind::loop) ? 1 : 4) && width_is_open; width /= 2)
    geometries.push_back({width, 1, guess.threads});
  // With all of a short axis in one thread, divisions of its index are done by the compiler.
  for (const int width : {16, 32}) {
    if (width_is_open && kernel.axes.back().extent() == width)
      geometries.push_back({width, 1, guess.threads});
  }
  for (const int parts : {guess.parts / 2, guess.parts / 4, guess.parts * 2}) {
    if (guess.along_row || kernel.row.empty() || parts < 1 || parts > 128) continue;
    geometries.push_back({guess.width, parts, threads_across_rows(parts)});
  }
  return geometries;
}

std::optional<Kernel> tiled_if_large(const Kernel& kernel, const Setting& setting) {
  return is_large(kernel, setting) ? in_tiles(kernel) : std::nullopt;
}

}  // namespace

Launch loop_launch(const Kernel& kernel, const Setting& setting) {
  const Kernel joined = coalesce(kernel);
  const Kernel ordered = tiled_if_large(joined, setting).value_or(joined);
  return LoopWriter(ordered, choose_geometry(ordered, setting), setting).write();
}

Candidates loop_candidates(const Kernel& kernel, const Setting& setting) {
  Candidates candidates;
  const auto offer = [&](const char* prefix, const Kernel& ordered, const Geometry& g) {
    candidates.push_back(
        {str(prefix, "loops ", g.width, " wide, ", g.parts, " a row, ", g.threads, " threads, ",
             kept_rounds(ordered, g, setting), " rounds"),
         [ordered, g, &setting] { return Tactic{{LoopWriter(ordered, g, setting).write()}}; }});
  };
  const Kernel joined = coalesce(kernel);
  if (const auto tiled = tiled_if_large(joined, setting))
    offer("tiled ", *tiled, choose_geometry(*tiled, setting));
  for (const Geometry& g : geometries_for(joined, setting)) offer("", joined, g);
  return candidates;
}

}  // namespace kilnrt::cuda
