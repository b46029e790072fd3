#include "kilnrt/cuda/tuning/problem.h"

#include <algorithm>

#include "kilnrt/base/error.h"
#include "kilnrt/cuda/tuning/selection.h"

namespace kilnrt::cuda {
namespace {

using kernel::BufferId;
using kernel::Kernel;
using kernel::Step;
using Role = kernel::Buffer::Role;

auto work_without_code(Step step) {
  if (Kernel* code = code_of(step)) *code = {};
  return std::move(step.work);
}

// What matters to speed.
std::string describe(const Step& step) {
  std::string text = str(kind_of(step), " ");
  for (const kernel::Link& link : links_of(step)) text += describe(link.step);
  for (const kernel::View& view : views_of(step)) text += str(view.dtype, view.sizes, " ");
  if (const auto* matmul = std::get_if<kernel::Matmul>(&step.work))
    text += str(matmul->a.strides, matmul->b.strides, matmul->fast_accumulation ? " fast " : " ");
  if (const auto* attention = std::get_if<kernel::Attention>(&step.work))
    text += attention->attributes.causal ? "causal " : "";
  if (const Kernel* code = code_of(step)) {
    if (!step.epilogue) text += str(kernel::extents_of(code->axes), kernel::extents_of(code->row), " ");
    for (const kernel::Node& node : code->nodes) {
      if (node.kind == kernel::Node::Kind::load) text += str("load", size_of(node.dtype), " ");
      if (!node.args.empty() && node.fn != Fn::cast) text += str(name_of(node.fn), " ");
    }
  }
  return text;
}

Shape variables_of(const Kernel& code) {
  Shape variables = code.axes;
  variables.insert(variables.end(), code.row.begin(), code.row.end());
  for (const kernel::Node& node : code.nodes) {
    if (node.kind == kernel::Node::Kind::let) variables.push_back(node.index);
    variables.insert(variables.end(), node.axes.begin(), node.axes.end());
  }
  return variables;
}

// Whether they are equal but for the names of their variables.
bool are_alike(const Kernel& a, Kernel b) {
  const Shape ours = variables_of(a);
  const Shape theirs = variables_of(b);
  if (kernel::extents_of(ours) != kernel::extents_of(theirs)) return false;
  ExprMap<Expr> forth, back;
  for (size_t i = 0; i < ours.size(); ++i) {
    if (forth.try_emplace(theirs[i], ours[i]).first->second != ours[i]) return false;
    if (back.try_emplace(ours[i], theirs[i]).first->second != theirs[i]) return false;
  }
  const auto rename = [&](Expr& e) { e = substitute(e, forth); };
  std::ranges::for_each(b.axes, rename);
  std::ranges::for_each(b.row, rename);
  std::ranges::for_each(b.stores, rename, &kernel::Store::index);
  for (kernel::Node& node : b.nodes) {
    rename(node.index);
    std::ranges::for_each(node.axes, rename);
  }
  return a == b;
}

bool are_alike(const Step& a, const Step& b);

bool are_alike(const kernel::Chain& a, const kernel::Chain& b) {
  const auto same = [&](const kernel::Link& x, const kernel::Link& y) {
    if (x.phase != y.phase || !are_alike(x.step, y.step)) return false;
    return a.slices == 1 ||
           x.guard == substitute(y.guard, {{code_of(y.step)->axes[0], code_of(x.step)->axes[0]}});
  };
  return a.slices == b.slices && a.locals == b.locals && std::ranges::equal(a.links, b.links, same);
}

bool are_alike(const Step& a, const Step& b) {
  if (a.work.index() != b.work.index()) return false;
  if (const auto* chain = std::get_if<kernel::Chain>(&a.work))
    return are_alike(*chain, std::get<kernel::Chain>(b.work));
  if (!std::holds_alternative<Kernel>(a.work) && work_without_code(a) != work_without_code(b)) return false;
  const Kernel* ours = code_of(a);
  const Kernel* theirs = code_of(b);
  return ours && theirs ? are_alike(*ours, *theirs) : ours == theirs;
}

bool are_alike(const Problem& a, const Problem& b) {
  const auto same = [](const kernel::Buffer& x, const kernel::Buffer& y) {
    return x.role == y.role && x.type == y.type;
  };
  return std::ranges::equal(a.buffers, b.buffers, same) && are_alike(a.step, b.step);
}

Shape size_symbols_of(const Problem& problem) {
  Shape sizes = size_symbols_of(problem.step);
  for (const kernel::Buffer& buffer : problem.buffers)
    sizes.insert(sizes.end(), buffer.type.shape.begin(), buffer.type.shape.end());
  if (const auto* convolution = std::get_if<kernel::Convolution>(&problem.step.work)) {
    for (const op::Window& w : convolution->attributes.windows)
      sizes.insert(sizes.end(), {w.size, w.stride, w.before, w.dilation});
  }
  std::set<Expr, ExprOrder> symbols;
  for (const Expr& size : sizes) std::ranges::copy(symbols_of(size), std::inserter(symbols, symbols.end()));
  return {symbols.begin(), symbols.end()};
}

}  // namespace

SymbolValues Problem::sizes_from(const std::vector<int64_t>& values) const {
  SymbolValues sizes;
  for (size_t i = 0; i < symbols.size(); ++i) sizes[symbols[i]] = values.at(i);
  return sizes;
}

Problems::Problems(const Plan& plan, std::span<const Step> steps, Addresses constants) {
  std::map<std::string, std::vector<size_t>> by_text;
  for (const Step& step : steps) {
    Problem problem{step};
    Instance instance{all.size()};
    std::vector<void*> own_constants;
    visit_buffers(problem.step, [&](BufferId& id) {
      const auto local = std::ranges::find(instance.buffers, id) - instance.buffers.begin();
      if (local == std::ssize(instance.buffers)) {
        const kernel::Buffer& buffer = plan.buffers[id];
        const bool is_constant = buffer.role == Role::constant || buffer.role == Role::folded;
        problem.buffers.push_back({is_constant ? Role::constant : Role::temporary, buffer.type});
        own_constants.push_back(is_constant ? constants[id] : nullptr);
        instance.buffers.push_back(id);
      }
      id = static_cast<BufferId>(local);
    });
    instance.buffers.push_back(static_cast<BufferId>(plan.buffers.size()));

    problem.text = describe(problem.step);
    std::vector<size_t>& similar = by_text[problem.text];
    const auto known = std::ranges::find_if(similar, [&](size_t i) { return are_alike(all[i], problem); });
    if (known != similar.end()) {
      instance.problem = *known;
    } else {
      problem.symbols = size_symbols_of(problem);
      problem.extents = extents_of(problem.step);
      problem.results = result_count(problem.step);
      for (const Expr& symbol : problem.symbols)
        problem.text += str(symbol.range().min, "<=", symbol, "<=", symbol.range().max, " ");
      similar.push_back(all.size());
      all.push_back(std::move(problem));
    }
    all[instance.problem].constants.push_back(std::move(own_constants));
    instances.push_back(std::move(instance));
  }
}

}  // namespace kilnrt::cuda
