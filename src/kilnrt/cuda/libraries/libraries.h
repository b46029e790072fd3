// cuBLASLt and cuDNN as candidates for a step.
#pragma once

#include "kilnrt/cuda/codegen/epilogue.h"

namespace kilnrt::cuda {

// What a library is asked to do besides the product.
struct Request {
  SimpleEpilogue epilogue;
  bool with_bias = false;
  int choice = 0;            // among the library's own algorithms, best guess first
  Expr workspace_start = 0;  // the bytes before it are taken
};

// Each gives nothing if it declines the setting's sizes. The device must be current, now and whenever the
// action is given sizes.
LibraryAction cublas_matmul(const kernel::Matmul& matmul, const Request& request, const Setting& setting);
LibraryAction cudnn_convolution(const kernel::Convolution& convolution, const Request& request,
                                const Setting& setting);
// Only for fixed sizes, since cuDNN compiles for each.
std::optional<Tactic> cudnn_attention(const kernel::Attention& attention, const Setting& setting);

// The action that asks `describe` anew for each set of sizes.
LibraryAction for_any_sizes(const Setting& setting,
                            std::function<std::optional<LibraryCall>(const Setting&)> describe);

// Whether cuBLASLt takes a narrow product, whatever its number of rows.
bool suits_cublas_narrow(const Layer& product, const Gpu& gpu);
// Whether cuDNN takes the layer: it pads both sides alike.
bool suits_cudnn(const Layer& convolution);

// The library with as much of the epilogue as it can do exactly, and a generated kernel for the rest.
Candidates library_candidates(const kernel::Step& step, const Setting& setting);

// Where a view starts.
struct Place {
  kernel::BufferId buffer;
  int64_t bytes;

  Place(const kernel::View& view, const Setting& setting)
      : buffer(view.buffer), bytes(setting(view.offset) * size_of(view.dtype)) {}
  Place(const Request& request, const Setting& setting)
      : buffer(setting.workspace()), bytes(setting(request.workspace_start)) {}
  char* in(Addresses addresses) const { return static_cast<char*>(addresses[buffer]) + bytes; }
};

}  // namespace kilnrt::cuda
