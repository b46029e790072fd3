// Writes a kernel's nodes as C. A thread works on several neighbouring points at once, told apart by
// the variable `lane`: nodes that depend on it are arrays, and their loads and stores are single wide
// accesses where the addresses allow.
#pragma once

#include "kilnrt/cuda/codegen/source.h"

namespace kilnrt::cuda {

class ScalarWriter {
 public:
  // `lane` is the innermost of the kernel's axes or of its row; its extent is a power of two.
  ScalarWriter(Source& source, kernel::Kernel kernel, const Expr& lane);

  const kernel::Kernel& kernel() const { return kernel_; }
  bool depends(kernel::NodeId id, const Shape& axes) const;
  bool is_wide(kernel::NodeId id) const { return depends(id, {lane_}); }
  bool is_known(kernel::NodeId id) const { return !values_[id].empty(); }

  // Writes the node, and what it needs, unless that has been done in this scope.
  void compute(kernel::NodeId id);
  // Writes those operands of the node, however deep, that do not depend on `axes`.
  void hoist(kernel::NodeId id, const Shape& axes);
  // The nodes that a store needs.
  std::vector<kernel::NodeId> operands_of(const kernel::Store& store) const;
  void store(const kernel::Store& store);

  // A C expression, in which `l` is the lane.
  const std::string& value(kernel::NodeId id) const { return values_[id]; }
  void set_value(kernel::NodeId id, std::string text) { values_[id] = std::move(text), packs_[id].clear(); }
  // `name` is a Pack of the node's type, with all its lanes.
  void set_pack(kernel::NodeId id, const std::string& name);
  // Writes a statement once, or for each lane.
  void for_lanes(bool wide, const std::string& statement);

  // Whether the load reads all its lanes with one access, and the C for that access.
  bool is_packed(kernel::NodeId load) const;
  std::string packed_load(kernel::NodeId load);

  // A store among the loads would hold the later ones back, so the faults that `body` finds are written
  // after it.
  void reporting_faults_last(const std::function<void()>& body);
  // What `body` computes is forgotten after it.
  void scoped(const std::string& opening, const std::function<void()>& body);

 private:
  bool is_aligned(const Expr& index) const;
  std::string formula(kernel::NodeId id);
  std::string map_formula(const kernel::Node& node);
  std::string test_formula(const Expr& index);
  void write_loop(kernel::NodeId id);
  void write_let(kernel::NodeId id);
  std::string pack_formula(kernel::NodeId id);
  bool write_span(kernel::NodeId id);
  std::string declare(kernel::NodeId id);

  Source& source_;
  kernel::Kernel kernel_;
  Expr lane_;
  int width_;
  std::vector<Shape> free_;
  std::vector<std::string> values_, packs_;
  Shape wide_lets_, unrolled_;
  bool holds_faults_ = false;
};

// "fn_add(a, b)" and the like.
std::string fold_text(Fn fn, const std::string& a, const std::string& b);

// The kernel with `axis` split into a coarser axis, which takes its place, and a new `lane` after it.
kernel::Kernel split_lanes(const kernel::Kernel& kernel, const Expr& axis, const Expr& lane);

}  // namespace kilnrt::cuda
