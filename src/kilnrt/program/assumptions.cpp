// PyTorch keeps some conditions on sizes beside the graph, as Python source. They become ordinary nodes.

#include "kilnrt/base/error.h"
#include "kilnrt/program/formula.h"
#include "kilnrt/program/input_paths.h"

namespace kilnrt::aten {
namespace {

using Kind = Argument::Kind;

// Engines take inputs of any layout, so conditions on it do not apply to them.
bool concerns_layout(const std::string& guard) {
  return guard.find(".stride()") != std::string::npos || guard.find(".storage_offset()") != std::string::npos;
}

// PyTorch checks that a sum of sizes fits 64 bits as `a <= 9223372036854775807 - b`. The engine's own
// arithmetic checks that, and would overflow on the way here.
bool only_rules_out_overflow(const std::string& guard) {
  return guard.find(str(" <= ", INT64_MAX, " + (-1)*")) != std::string::npos &&
         guard.find(" and ") == guard.npos;
}

// Tracing takes no size to be 1, and says so of each size that is computed from others: `n // 2 != 1`,
// `n - 1 >= 2`. As with the inputs' own sizes, the graph holds at 1 too, and the converters guard the
// few places where it does not.
bool only_rules_out_one(const Formula& formula, const std::string& guard) {
  const bool differs = formula.text == "_operator.ne";
  if (formula.operands.size() != 2 || (!differs && formula.text != "_operator.ge")) return false;
  const Formula &size = formula.operands[0], &bound = formula.operands[1];
  return size.kind == Formula::Kind::call && bound.kind == Formula::Kind::number &&
         bound.number == Scalar(differs ? 1 : 2) && guard.find(".size()") != std::string::npos &&
         guard.find('%') == std::string::npos;
}

class Writer {
 public:
  explicit Writer(const Program& program) : program_(program) { graph.inputs = program.graph.inputs; }

  void assert_guard(const std::string& guard) {
    guard_ = guard;
    std::optional<Formula> formula = parse_formula(guard);
    if (formula && only_rules_out_one(*formula, guard)) {
      if (formula->text == "_operator.ne") return;
      formula->operands[1].number = 1;
    }
    const Argument holds = formula ? value_of(*formula) : unreadable();
    const Argument message{.kind = Kind::string, .text = "the model was exported for inputs where " + guard};
    add("aten._assert_scalar.default", {{"self", holds}, {"assert_msg", message}});
    graph.nodes.back().results.clear();
  }

  Graph graph;

 private:
  Argument unreadable() const { return {.kind = Kind::unsupported, .text = "the size condition " + guard_}; }

  Argument add(std::string target, std::vector<std::pair<std::string, Argument>> arguments) {
    Argument result{.kind = Kind::name, .text = str("guard.", graph.nodes.size())};
    graph.nodes.push_back({result.text, std::move(target), "", std::move(arguments), {result}});
    return result;
  }

  Argument input(const std::vector<std::string>& path) const {
    const std::optional<size_t> index = input_at(std::span(path).subspan(1), program_);
    return index ? graph.inputs[*index] : unreadable();
  }

  Argument lookup(std::vector<std::string> path) {
    if (path[0] == "True" || path[0] == "False") return {.kind = Kind::boolean, .number = path[0] == "True"};
    if (path[0] != "L") return unreadable();
    if (path.size() < 4 || path[path.size() - 2] != "size()") return input(path);
    const std::optional<Formula> axis = parse_formula(path.back());
    if (!axis || axis->kind != Formula::Kind::number) return unreadable();
    path.resize(path.size() - 2);
    return add("aten.sym_size.int", {{"self", input(path)}, {"dim", value_of(*axis)}});
  }

  Argument value_of(const Formula& formula) {
    if (formula.kind == Formula::Kind::number) {
      return {.kind = formula.number.is_float() ? Kind::real : Kind::integer, .number = formula.number};
    }
    if (formula.kind == Formula::Kind::path) return lookup(formula.path);
    if (formula.kind != Formula::Kind::call) return unreadable();

    const bool builtin = formula.text.find('.') == std::string::npos;
    if (formula.text.starts_with("aten.") || formula.text.starts_with("higher_order.")) return unreadable();
    std::vector<std::pair<std::string, Argument>> arguments;
    arguments.reserve(formula.operands.size());
    for (const Formula& operand : formula.operands) arguments.emplace_back("", value_of(operand));
    return add(builtin ? "builtins." + formula.text : formula.text, std::move(arguments));
  }

  const Program& program_;
  std::string guard_;
};

}  // namespace

Graph assumptions_of(const std::vector<std::string>& guards, const Program& program) {
  Writer writer(program);
  for (const std::string& guard : guards) {
    if (!concerns_layout(guard) && !only_rules_out_overflow(guard)) writer.assert_guard(guard);
  }
  return std::move(writer.graph);
}

}  // namespace kilnrt::aten
