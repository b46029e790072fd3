#include "kilnrt/kernel/step.h"

#include <algorithm>
#include <utility>

#include "kilnrt/base/error.h"

namespace kilnrt::kernel {
namespace {

enum class Effect : uint8_t { read, write };

// Calls `visit` on each view that the step declares, with what it does to it. It serves const and
// mutable steps alike.
template <typename AnyStep, typename Visit>
void visit_operands(AnyStep& step, const Visit& visit) {
  const auto each = [&](auto operands, Effect effect) {
    [[maybe_unused]] const auto one = [&]<typename Operand>(Operand& operand) {
      if constexpr (std::is_same_v<std::remove_const_t<Operand>, View>) {
        visit(operand, effect);
      } else if constexpr (std::is_same_v<std::remove_const_t<Operand>, std::vector<View>>) {
        for (auto& view : operand) visit(view, effect);
      } else if (operand) {
        visit(*operand, effect);
      }
    };
    std::apply([&](auto&... all) { (one(all), ...); }, operands);
  };
  std::visit(
      [&]<typename Work>(Work& work) {
        if constexpr (!std::is_same_v<std::remove_const_t<Work>, Kernel>) {
          each(Work::reads(work), Effect::read);
          each(Work::writes(work), Effect::write);
        }
      },
      step.work);
}

template <typename AnyStep, typename Visit>
void visit_views(AnyStep& step, const Visit& visit) {
  visit_operands(step, [&](auto& view, Effect /*effect*/) { visit(view); });
}

// Calls `visit` on each size that the step has outside its code.
template <typename AnyStep, typename Visit>
void visit_sizes(AnyStep& step, const Visit& visit) {
  visit_views(step, [&](auto& view) {
    visit(view.offset);
    std::ranges::for_each(view.sizes, visit);
    std::ranges::for_each(view.strides, visit);
  });
  if (auto* call = std::get_if<Call>(&step.work)) {
    std::ranges::for_each(call->attributes.arguments, visit, &op::Call::Argument::integer);
    if (call->attributes.kernel) std::ranges::for_each(call->attributes.kernel->grid, visit);
  }
}

std::vector<BufferId> declared(const Step& step, Effect wanted) {
  std::vector<BufferId> buffers;
  visit_operands(step, [&](const View& view, Effect effect) {
    if (effect == wanted) buffers.push_back(view.buffer);
  });
  return buffers;
}

template <typename T, typename Order = std::less<>>
std::vector<T> distinct(std::vector<T> items, Order order = {}) {
  std::ranges::sort(items, order);
  items.erase(std::unique(items.begin(), items.end()), items.end());
  return items;
}

// Adds what `touched` gives for each link, but for the chain's own buffers.
void add_of_links(std::vector<BufferId>& buffers, const Step& step,
                  std::vector<BufferId> (*touched)(const Step&)) {
  for (const Link& link : links_of(step)) {
    std::ranges::copy_if(touched(link.step), std::back_inserter(buffers), [&](BufferId id) {
      return std::ranges::count(std::get<Chain>(step.work).locals, id) == 0;
    });
  }
}

}  // namespace

bool Chain::operator==(const Chain&) const = default;

std::span<Link> links_of(Step& step) {
  auto* chain = std::get_if<Chain>(&step.work);
  return chain ? chain->links : std::span<Link>();
}

std::span<const Link> links_of(const Step& step) { return links_of(const_cast<Step&>(step)); }

bool is_lookup(const Kernel& kernel, const Node& load) {
  return std::ranges::any_of(kernel.nodes, [&](const Node& node) {
    return node.kind == Node::Kind::let && depends_on(load.index, node.index);
  });
}

const Kernel* code_of(const Step& step) {
  if (const auto* attention = std::get_if<Attention>(&step.work); attention && attention->mask_code)
    return &*attention->mask_code;
  return step.epilogue ? &*step.epilogue : std::get_if<Kernel>(&step.work);
}

Kernel* code_of(Step& step) { return const_cast<Kernel*>(code_of(std::as_const(step))); }

std::string_view kind_of(const Step& step) {
  return std::visit([]<typename Work>(const Work&) { return Work::kind; }, step.work);
}

std::vector<View> views_of(const Step& step) {
  std::vector<View> views;
  visit_views(step, [&](const View& view) { views.push_back(view); });
  return views;
}

const View* result_of(const Step& step) {
  if (std::holds_alternative<Call>(step.work)) return nullptr;
  const View* last = nullptr;
  visit_views(step, [&](const View& view) { last = &view; });
  return last;
}

std::vector<BufferId> reads_of(const Step& step) {
  std::vector<BufferId> buffers = declared(step, Effect::read);
  add_of_links(buffers, step, reads_of);
  const View* result = result_of(step);
  if (const Kernel* kernel = code_of(step)) {
    for (const Node& node : kernel->nodes) {
      const bool own_product = result != nullptr && node.buffer == result->buffer;
      if (node.kind == Node::Kind::load && !own_product) buffers.push_back(node.buffer);
    }
    std::erase(buffers, none);
  }
  return distinct(std::move(buffers));
}

std::vector<BufferId> writes_of(const Step& step) {
  std::vector<BufferId> buffers = declared(step, Effect::write);
  add_of_links(buffers, step, writes_of);
  if (const Kernel* kernel = code_of(step)) {
    for (const Store& store : kernel->stores) buffers.push_back(store.buffer);
    for (const Node& node : kernel->nodes) {
      if (node.kind == Node::Kind::let) buffers.push_back(node.buffer);
    }
    std::erase(buffers, none);
  }
  return distinct(std::move(buffers));
}

bool overwrites(const Step& step) {
  if (std::holds_alternative<Call>(step.work)) return true;
  if (std::ranges::any_of(links_of(step), overwrites, &Link::step)) return true;
  const Kernel* kernel = code_of(step);
  return kernel && std::ranges::any_of(kernel->stores, [](const Store& store) { return store.mask != none; });
}

void visit_buffers(Step& step, const std::function<void(BufferId&)>& visit) {
  visit_views(step, [&](View& view) { visit(view.buffer); });
  for (Link& link : links_of(step)) visit_buffers(link.step, visit);
  if (auto* chain = std::get_if<Chain>(&step.work)) std::ranges::for_each(chain->locals, visit);
  if (Kernel* kernel = code_of(step)) {
    for (Node& node : kernel->nodes) {
      if (node.buffer != none) visit(node.buffer);
    }
    for (Store& store : kernel->stores) {
      if (store.buffer != none) visit(store.buffer);
    }
  }
}

std::vector<Expr> size_symbols_of(const Step& step) {
  std::vector<Expr> found;
  const std::function<void(const Expr&)> collect = [&](const Expr& e) {
    for (const Expr& symbol : symbols_of(e)) {
      if (symbol.is_variable()) {
        collect(symbol.extent());
      } else {
        found.push_back(symbol);
      }
    }
  };
  visit_sizes(step, collect);
  if (const Kernel* kernel = code_of(step)) {
    std::ranges::for_each(kernel->axes, collect);
    std::ranges::for_each(kernel->row, collect);
    std::ranges::for_each(kernel->stores, collect, &Store::index);
    for (const Node& node : kernel->nodes) {
      collect(node.index);
      std::ranges::for_each(node.axes, collect);
    }
  }
  return distinct(std::move(found), ExprOrder{});
}

Step specialize(const Step& step, const SymbolValues& sizes) {
  Step result = step;
  visit_sizes(result, [&](Expr& e) { e = evaluate(e, sizes); });
  if (Kernel* kernel = code_of(result)) *kernel = specialize(*kernel, sizes);
  return result;
}

std::ostream& operator<<(std::ostream& out, const Step& step) {
  out << "  # " << step.name << "\n  ";
  if (const auto* chain = std::get_if<Chain>(&step.work)) {
    out << "chain of " << chain->slices << " slices, with locals (" << join(chain->locals) << ") {\n";
    for (const Link& link : chain->links)
      out << "  phase " << link.phase << (link.guard == 1 ? "" : str(" if ", link.guard)) << link.step;
    return out << "  }\n";
  }
  if (!std::holds_alternative<Kernel>(step.work)) {
    const auto* matmul = std::get_if<Matmul>(&step.work);
    out << kind_of(step) << (matmul && matmul->repeats_groups ? " with known groups\n" : "\n");
    visit_operands(step, [&](const View& view, Effect effect) {
      out << (effect == Effect::write ? "    to b" : "    from b") << view.buffer << " + " << view.offset
          << ": " << view.dtype << view.sizes << " by " << view.strides << '\n';
    });
    if (step.epilogue) out << "  then ";
  }
  if (const Kernel* kernel = code_of(step)) out << *kernel;
  return out;
}

}  // namespace kilnrt::kernel
