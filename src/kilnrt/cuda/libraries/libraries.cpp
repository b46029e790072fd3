#include "kilnrt/cuda/libraries/libraries.h"

#include "kilnrt/cuda/kernels/generators.h"
#include "kilnrt/kernel/emitter.h"

namespace kilnrt::cuda {
namespace {

// The condition that there is anything to multiply.
Expr has_terms(const kernel::Step& step) { return less(0, count_of(views_of(step).front().sizes)); }

std::optional<Tactic> ask(const kernel::Step& step, const Request& request, const Setting& setting) {
  const auto* matmul = std::get_if<kernel::Matmul>(&step.work);
  LibraryAction action = matmul
                             ? cublas_matmul(*matmul, request, setting)
                             : cudnn_convolution(std::get<kernel::Convolution>(step.work), request, setting);
  if (!action) return std::nullopt;
  Tactic tactic{{std::move(action)}, 0, {has_terms(step)}};
  if (request.epilogue.relu) tactic.must_keep_nan = request.epilogue.out;
  return tactic;
}

// The library leaves a dense product for a generated kernel to finish.
std::optional<Tactic> then_kernel(const kernel::Step& step, int choice, const Setting& setting) {
  const kernel::View& out = *result_of(step);
  const kernel::BufferId product = step.epilogue ? out.buffer : setting.workspace();
  kernel::Kernel finish = epilogue_of(step, product);
  const Shape sizes = kernel::extents_of(finish.axes);
  Request request{{.out = {product, out.dtype, 0, sizes, dense_strides(sizes)}}, true, choice};
  if (!step.epilogue)
    request.workspace_start = (floordiv(count_of(sizes) * size_of(out.dtype), 256) + 1) * 256;
  // Eager adds a matmul's bias before rounding, and a convolution's after.
  auto tactic =
      std::holds_alternative<kernel::Matmul>(step.work) ? ask(step, request, setting) : std::nullopt;
  if (!tactic) {
    request.with_bias = false;
    tactic = ask(step, request, setting);
    finish = epilogue_with_bias(step, product);
  }
  if (tactic) tactic->actions.emplace_back(loop_launch(finish, setting));
  return tactic;
}

// A product over nothing is all zeros.
Tactic bias_alone(const kernel::Step& step, const Setting& setting) {
  const kernel::Kernel finish = epilogue_with_bias(step, setting.workspace());
  kernel::Emitter code;
  const auto stores = code.copy(finish, {}, [&](const kernel::Node& load) {
    return load.buffer == setting.workspace() ? code.literal(0, load.dtype) : kernel::none;
  });
  return {{loop_launch(code.finish(finish.axes, {}, stores), setting)}, 0, {1 - has_terms(step)}};
}

}  // namespace

LibraryAction for_any_sizes(const Setting& setting,
                            std::function<std::optional<LibraryCall>(const Setting&)> describe) {
  return [&buffers = setting.buffers, gpu = setting.gpu, options = setting.options,
          describe = std::move(describe)](const SymbolValues& sizes) {
    return describe({buffers, sizes, gpu, options});
  };
}

Candidates library_candidates(const kernel::Step& step, const Setting& setting) {
  const auto* matmul = std::get_if<kernel::Matmul>(&step.work);
  if (setting(has_terms(step)) == 0) return {{"empty GEMM", [&] { return bias_alone(step, setting); }}};

  if (!matmul && size_of(views_of(step).front().dtype) == 1) return {};
  auto simple = as_simple_epilogue(step);
  // With narrow operands, a library neither adds nor clamps as an epilogue does.
  if (matmul && size_of(matmul->a.dtype) == 1) simple.reset();
  // That a library's ReLU keeps NaN is tried for one size and operand, and must hold for no other.
  if (simple && simple->relu &&
      (!size_symbols_of(step).empty() || setting.is_constant(views_of(step).front().buffer)))
    simple.reset();
  const char* name = matmul ? "cuBLASLt " : "cuDNN ";
  const Library library = matmul ? Library::cublas : Library::cudnn;
  Candidates candidates;
  for (int choice = 0; choice < (matmul && setting.options.thorough_tuning ? 8 : 2); ++choice) {
    if (simple) {
      candidates.push_back(
          {str(name, choice),
           [&, request = Request{*simple, true, choice}] { return ask(step, request, setting); }, library});
    }
    candidates.push_back({str(name, choice, " and a kernel"),
                          [&, choice] { return then_kernel(step, choice, setting); }, library,
                          simple && (matmul || !simple->relu)});
  }
  return candidates;
}

}  // namespace kilnrt::cuda
