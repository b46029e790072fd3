#include <iomanip>
#include <ostream>

#include "kilnrt/base/error.h"
#include "kilnrt/program/program.h"

namespace kilnrt {
namespace {

using aten::Argument;

void print(std::ostream& out, const aten::Graph& graph, const std::string& indent);

void print(std::ostream& out, const Argument& argument, const std::string& indent) {
  switch (argument.kind) {
    case Argument::Kind::none:
      out << "None";
      return;
    case Argument::Kind::name:
      out << argument.text;
      return;
    case Argument::Kind::boolean:
      out << (argument.number.as_int() != 0 ? "True" : "False");
      return;
    case Argument::Kind::integer:
    case Argument::Kind::real:
      out << argument.number;
      return;
    case Argument::Kind::string:
      out << std::quoted(argument.text);
      return;
    case Argument::Kind::dtype:
      out << argument.dtype;
      return;
    case Argument::Kind::unsupported:
      out << "<" << argument.text << ">";
      return;
    case Argument::Kind::graph:
      out << "{\n";
      print(out, *argument.graph, indent + "  ");
      out << indent << "}";
      return;
    case Argument::Kind::list:
      out << "[";
      for (const Argument& item : argument.items) {
        if (&item != argument.items.data()) out << ", ";
        print(out, item, indent);
      }
      out << "]";
  }
}

// Names with the types of those that are tensors.
std::string declared(const std::vector<Argument>& arguments, const aten::Graph& graph) {
  std::vector<std::string> parts;
  for (const Argument& argument : arguments) {
    std::ostringstream out;
    print(out, argument, "");
    const auto found = graph.values.find(argument.text);
    if (found != graph.values.end() && found->second.kind == aten::Meta::Kind::tensor) {
      const aten::Meta& meta = found->second;
      std::vector<std::string> sizes;
      sizes.reserve(meta.sizes.size());
      for (const aten::Meta::Size& size : meta.sizes) sizes.push_back(size ? str(*size) : "?");
      out << ": " << (meta.unsupported.empty() ? str(meta.dtype) : meta.unsupported) << "[" << join(sizes)
          << "]";
    }
    parts.push_back(out.str());
  }
  return join(parts);
}

void print(std::ostream& out, const aten::Graph& graph, const std::string& indent) {
  for (const Argument& input : graph.inputs) out << indent << "input " << declared({input}, graph) << "\n";
  for (const aten::Node& node : graph.nodes) {
    out << indent << declared(node.results, graph) << (node.results.empty() ? "" : " = ") << node.target
        << "(";
    const char* before = "";
    for (const auto& [name, argument] : node.arguments) {
      out << before << name << (name.empty() ? "" : "=");
      print(out, argument, indent);
      before = ", ";
    }
    out << ")\n";
  }
  out << indent << "return " << declared(graph.outputs, graph) << "\n";
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Program& program) {
  print(out, program.graph, "");
  return out;
}

}  // namespace kilnrt
