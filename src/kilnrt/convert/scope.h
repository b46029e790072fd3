// Walks a graph, and converts its nodes into one network.
#pragma once  // internal

#include <set>

#include "kilnrt/convert/convert.h"
#include "kilnrt/convert/memory.h"

namespace kilnrt {

// What the scopes of one program share.
struct Conversion {
  ConvertOptions options;
  std::pair<int, int> torch_version;  // major and minor, of the PyTorch whose answers are wanted
  std::vector<UnsupportedNode> refused;
  std::set<const aten::Meta*> mistraced = {};
  Memory memory = {};
  std::deque<std::vector<aten::Node>> expanded = {};  // from _foreach_ operators; `memory` points to nodes
  int position = -1;                                  // of the outermost node being converted
};

class Scope {
 public:
  Scope(Conversion& conversion, Network& network) : conversion_(conversion), network_(network) {}
  // For a nested network, which sees the sizes of `parent`.
  Scope(const Scope& parent, Network& network);

  // The graph's outputs. A node that cannot be converted is noted, and new inputs stand in for its results.
  std::vector<Datum> run(const aten::Graph& graph, std::vector<Datum> inputs, bool outermost = false);

  // A tensor that owns its memory.
  Datum own(Value value, Layout layout);
  std::pair<int, int> torch_version() const { return conversion_.torch_version; }
  Memory& memory() const { return conversion_.memory; }
  // Something of the recorded type, to go on with where there is no real value.
  Datum stand_in(const aten::Meta& meta, const std::optional<Layout>& layout = {});

  // A recorded size in the network's symbols, if they are all known by now.
  std::optional<Expr> known(const aten::Meta::Size& recorded) const;
  // Says that `ours` is the size recorded, and returns the simpler of the two. It learns what a recorded
  // symbol stands for, and guards against any difference that tracing assumed away.
  Expr settle(const Expr& ours, const aten::Meta::Size& recorded);

  // Tracing can record a shape that the operator does not give. Such a record then counts only for its
  // dtype, and so do those of all that is computed from the value.
  void distrust(const aten::Meta* meta) { conversion_.mistraced.insert(meta); }
  const aten::Meta* trusted(const aten::Meta* meta) const {
    return conversion_.mistraced.contains(meta) ? nullptr : meta;
  }

  bool autocast = false;
  bool stays_float32 = false;  // as in aten::Node

 private:
  using Names = std::unordered_map<std::string, Datum>;

  void visit(const aten::Node& node, const aten::Graph& graph, Names& names);
  void convert(const aten::Node& node, const Match& match, const aten::Graph& graph, Names& names);
  bool is_mistraced(const aten::Argument& argument, const aten::Graph& graph) const;
  Datum apply(const Row& row, const Call& call) const;
  Datum result(const Match& match, const std::shared_ptr<const Call>& call, size_t index, Datum datum,
               Tensor* subject);
  Datum conform(Datum datum, const aten::Meta* meta);
  void observe(const Datum& datum);
  void skip(const aten::Node& node, const Match& match, const aten::Graph& graph, Names& names);

  Conversion& conversion_;
  Network& network_;
  ExprMap<Expr> sizes_;
};

// What a constant argument stands for.
Datum datum_of(const aten::Argument& argument);

}  // namespace kilnrt
