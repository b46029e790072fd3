#include <set>

#include "kilnrt/base/error.h"
#include "kilnrt/runtime/describe.h"

namespace kilnrt {
namespace {

using kernel::BufferId;

// Names come from the model, so nothing in them may end the label.
std::string escaped(std::string_view text) {
  constexpr size_t longest = 60;
  std::string safe;
  for (const char c : text.substr(0, longest)) {
    if (c == '"' || c == '\\') safe += '\\';
    safe += c >= ' ' && c <= '~' ? c : '?';
  }
  return text.size() > longest ? safe + "..." : safe;
}

class Drawing {
 public:
  explicit Drawing(const Plan& plan) : plan_(plan), writers_(plan.buffers.size()) {}

  void node(std::string_view title, std::string_view detail, const char* shape,
            const std::vector<BufferId>& reads, const std::vector<BufferId>& writes) {
    const int id = count_++;
    out_ << "  n" << id << " [shape=" << shape << ", label=\"" << escaped(title) << "\\n"
         << escaped(detail) << "\"];\n";
    for (const BufferId buffer : reads) {
      for (const int writer : writers_[buffer]) {
        out_ << "  n" << writer << " -> n" << id << " [label=\"" << escaped(str(plan_.buffers[buffer].type))
             << "\"];\n";
      }
    }
    for (const BufferId buffer : writes) writers_[buffer].insert(id);
  }

  std::string text() const { return "digraph plan {\n" + out_.str() + "}\n"; }

 private:
  const Plan& plan_;
  std::vector<std::set<int>> writers_;  // by BufferId
  int count_ = 0;
  std::ostringstream out_;
};

}  // namespace

std::string draw(const Plan& plan) {
  Drawing drawing(plan);
  for (const BufferId id : plan.inputs) drawing.node("input", plan.buffers[id].name, "ellipse", {}, {id});
  for (const Stage& stage : plan.stages) {
    if (const auto* segment = std::get_if<stage::Segment>(&stage)) {
      for (const kernel::Step& step : segment->steps) {
        drawing.node(kind_of(step), step.name, "box", reads_of(step), writes_of(step));
      }
    } else if (const auto* bind = std::get_if<stage::Bind>(&stage)) {
      drawing.node("bind", str(bind->symbol), "diamond", {bind->buffer}, {});
    } else if (const auto* branch = std::get_if<stage::If>(&stage)) {
      std::vector<BufferId> reads = branch->operands;
      reads.push_back(branch->condition);
      drawing.node("if", "", "diamond", reads, branch->results);
    } else {
      const auto& loop = std::get<stage::While>(stage);
      drawing.node("while", "", "diamond", loop.operands, loop.results);
    }
  }
  for (size_t port = 0; port < plan.outputs.size(); ++port) {
    drawing.node("output", str(port), "ellipse", {plan.outputs[port]}, {});
  }
  return drawing.text();
}

}  // namespace kilnrt
