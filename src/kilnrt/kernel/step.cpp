#include "kilnrt/kernel/step.h"

#include <algorithm>

#include "kilnrt/base/error.h"

namespace kilnrt::kernel {
namespace {

// Calls `visit` on each view of the step, the result last. It serves const and mutable steps alike.
template <typename AnyStep, typename Visit>
void visit_views(AnyStep& step, const Visit& visit) {
  const auto maybe = [&](auto& view) {
    if (view) visit(*view);
  };
  std::visit(
      [&](auto& work) {
        if constexpr (requires { work.a; }) visit(work.a), visit(work.b);
        if constexpr (requires { work.x; }) visit(work.x);
        if constexpr (requires { work.weight; }) visit(work.weight);
        if constexpr (requires { work.bias; }) maybe(work.bias);
        if constexpr (requires { work.q; }) visit(work.q), visit(work.k), visit(work.v), maybe(work.mask);
        if constexpr (requires { work.out; }) visit(work.out);
      },
      step.work);
}

// The step's own kernel, or its epilogue, or null.
template <typename AnyStep>
auto* kernel_of(AnyStep& step) {
  return step.epilogue ? &*step.epilogue : std::get_if<Kernel>(&step.work);
}

template <typename T, typename Order = std::less<>>
std::vector<T> distinct(std::vector<T> items, Order order = {}) {
  std::ranges::sort(items, order);
  items.erase(std::unique(items.begin(), items.end()), items.end());
  return items;
}

}  // namespace

const View* result_of(const Step& step) {
  const View* last = nullptr;
  visit_views(step, [&](const View& view) { last = &view; });
  return last;
}

std::vector<BufferId> reads_of(const Step& step) {
  std::vector<BufferId> buffers;
  const View* result = result_of(step);
  visit_views(step, [&](const View& view) {
    if (&view != result) buffers.push_back(view.buffer);
  });
  if (const Kernel* kernel = kernel_of(step)) {
    for (const Node& node : kernel->nodes) {
      const bool own_product = result != nullptr && node.buffer == result->buffer;
      if (node.kind == Node::Kind::load && !own_product) buffers.push_back(node.buffer);
    }
  }
  return distinct(std::move(buffers));
}

std::vector<BufferId> writes_of(const Step& step) {
  std::vector<BufferId> buffers;
  if (const View* result = result_of(step)) buffers.push_back(result->buffer);
  if (const Kernel* kernel = kernel_of(step)) {
    for (const Store& store : kernel->stores) buffers.push_back(store.buffer);
    for (const Node& node : kernel->nodes) {
      if (node.kind == Node::Kind::let) buffers.push_back(node.buffer);
    }
  }
  return distinct(std::move(buffers));
}

bool overwrites(const Step& step) {
  const Kernel* kernel = kernel_of(step);
  return kernel && std::ranges::any_of(kernel->stores, [](const Store& store) { return store.mask != none; });
}

void visit_buffers(Step& step, const std::function<void(BufferId&)>& visit) {
  visit_views(step, [&](View& view) { visit(view.buffer); });
  if (Kernel* kernel = kernel_of(step)) {
    for (Node& node : kernel->nodes) {
      if (node.buffer != none) visit(node.buffer);
    }
    for (Store& store : kernel->stores) visit(store.buffer);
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
  visit_views(step, [&](const View& view) {
    collect(view.offset);
    std::ranges::for_each(view.sizes, collect);
    std::ranges::for_each(view.strides, collect);
  });
  if (const Kernel* kernel = kernel_of(step)) {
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
  const auto settle = [&](Expr& e) { e = evaluate(e, sizes); };
  visit_views(result, [&](View& view) {
    settle(view.offset);
    std::ranges::for_each(view.sizes, settle);
    std::ranges::for_each(view.strides, settle);
  });
  if (Kernel* kernel = kernel_of(result)) *kernel = specialize(*kernel, sizes);
  return result;
}

std::ostream& operator<<(std::ostream& out, const Step& step) {
  constexpr const char* kinds[] = {"kernel", "matmul", "convolution", "attention", "scan", "sort"};
  out << "  # " << step.name << "\n  ";
  if (const View* result = result_of(step)) {
    out << kinds[step.work.index()] << '\n';
    visit_views(step, [&](const View& view) {
      out << (&view == result ? "    to b" : "    from b") << view.buffer << " + " << view.offset << ": "
          << view.dtype << view.sizes << " by " << view.strides << '\n';
    });
    if (step.epilogue) out << "  then ";
  }
  if (const Kernel* kernel = kernel_of(step)) out << *kernel;
  return out;
}

}  // namespace kilnrt::kernel
