// What a network is lowered to: buffers, and the steps that read and write them.
#pragma once  // internal

#include <span>
#include <string>
#include <tuple>
#include <variant>

#include "kilnrt/kernel/kernel.h"
#include "kilnrt/network/network.h"

namespace kilnrt::kernel {

struct Buffer {
  enum class Role : uint8_t {
    input,      // the caller's input number `port`
    output,     // the caller's output number `port`
    constant,   // `bytes`
    folded,     // computed from constants, once
    state,      // starts as `bytes`, and lasts from call to call
    seed,       // one i64, random on every call
    fault,      // one i32 that the host can read: 0, or 1 + the number of a fault message
    temporary,  // lives within one segment, in the arena
    carried,    // lives from one stage of the plan to a later one
  };

  Role role;
  Type type;  // only inputs and outputs are sure to be row-major
  int port = none;
  Bytes bytes = {};
  std::string name = {};
  bool on_host = false;  // a weight that is streamed from page-locked memory (plan/streaming.h)
};

// A strided window on a buffer, in elements. A stride is 0 on an axis that is broadcast.
struct View {
  BufferId buffer = none;
  DType dtype = DType::f32;
  Expr offset;
  Shape sizes, strides;

  bool operator==(const View&) const = default;
};

// The operands are as the layers of the same names describe them. What is promised about strides
// leaves out axes of size 1, whose strides mean nothing.
//
// Each kind of work declares its name and the views that it reads and writes. Lifetimes, ordering,
// fusion, sizes and printing all follow from that. A Kernel's are its loads and stores.

// One of the last two axes of `a`, and of `b`, has stride 1, and the other is not broadcast. So have
// the bias and the last axis of `out`. K is at least 1 unless it is symbolic. Without a bias, `out` may be
// float32 where `a` and `b` have a half type.
//
// In a narrow product (Target::multiplies_narrow), K is innermost in both operands.
struct Matmul {
  View a, b;
  std::optional<View> bias;
  View out;

  // Narrow weights (Target::reads_narrow_weights): the rank is 2, and `b` is int8 or float8, dense with K
  // innermost. It stands for (b - zero) * scale + offset, in a's type. These three are dense as [groups, N],
  // for equal runs of K. `zero` is int8, and `offset` has the scale's type. Either needs a scale, and
  // excludes the other.
  std::optional<View> scale = {}, zero = {}, offset = {};
  bool packed = false;  // `b` is uint8 [K / 2, N] instead, as op::Dequantize describes

  // A GroupedMatmul (Target::multiplies_groups): its dense ends. `b` then has rank 3, and the others rank 2.
  std::optional<View> group_ends = {};
  // It depends on an earlier product that has read the same ends, so they are final before its other inputs.
  bool repeats_groups = false;

  bool fast_accumulation = false;  // as in op::Matmul

  bool has_narrow_weights() const { return size_of(b.dtype) < size_of(a.dtype); }

  static constexpr std::string_view kind = "matmul";
  static auto reads(auto& self) {
    return std::tie(self.a, self.b, self.bias, self.scale, self.zero, self.offset, self.group_ends);
  }
  static auto writes(auto& self) { return std::tie(self.out); }
  bool operator==(const Matmul&) const = default;
};

// `x` and `weight` are dense with axis 1 innermost (channels-last). So is `out`, except that its
// pixels may lie further apart, as part of a concatenation.
struct Convolution {
  op::Convolution attributes;
  View x, weight;
  std::optional<View> bias;
  View out;
  bool taps_outermost = false;  // the weight is dense as [K..., C / groups, O] instead

  static constexpr std::string_view kind = "convolution";
  static auto reads(auto& self) { return std::tie(self.x, self.weight, self.bias); }
  static auto writes(auto& self) { return std::tie(self.out); }
  bool operator==(const Convolution&) const = default;
};

// The last axes of `q`, `k`, `v` and `out` have stride 1.
struct Attention {
  op::Attention attributes;
  View q, k, v;
  std::optional<View> mask;
  View out;
  std::optional<View> summary = {};  // of a packed mask, as kernel/attention.h describes it
  // i64 [B, S]. With it, key s of batch b lies key_rows[b, s] strides along axis 2 of `k` and of `v`.
  std::optional<View> key_rows = {};
  // Scalar code over [B, H, L, S], whose one store has no buffer. It is the attributes' formula, in which a
  // load from no buffer is the score. Without a formula it is a mask that is added, in place of `mask`.
  std::optional<Kernel> mask_code = {};

  bool is_masked() const { return mask || mask_code; }

  static constexpr std::string_view kind = "attention";
  static auto reads(auto& self) {
    return std::tie(self.q, self.k, self.v, self.mask, self.summary, self.key_rows);
  }
  static auto writes(auto& self) { return std::tie(self.out); }
  bool operator==(const Attention&) const = default;
};

// Along the last axis of dense [rows, length] views, in i32, i64, f32 or f64.
struct Scan {
  Fn fn;
  View x, out;

  static constexpr std::string_view kind = "scan";
  static auto reads(auto& self) { return std::tie(self.x); }
  static auto writes(auto& self) { return std::tie(self.out); }
  bool operator==(const Scan&) const = default;
};

// As Scan; `out` is i64 [rows, count].
struct Sort {
  bool descending;
  View x, out;

  static constexpr std::string_view kind = "sort";
  static auto reads(auto& self) { return std::tie(self.x); }
  static auto writes(auto& self) { return std::tie(self.out); }
  bool operator==(const Sort&) const = default;
};

// Every view is dense and row-major, and starts a multiple of 16 bytes into its buffer.
struct Call {
  op::Call attributes;
  std::vector<View> inputs;
  std::vector<View> results;  // the outputs, and then again those inputs that it changes

  // What an argument's `tensor` stands for.
  const View& tensor(size_t index) const {
    return index < inputs.size() ? inputs[index] : results[index - inputs.size()];
  }

  static constexpr std::string_view kind = "call";
  static auto reads(auto& self) { return std::tie(self.inputs); }
  static auto writes(auto& self) { return std::tie(self.results); }
  bool operator==(const Call&) const = default;
};

// Copies a whole weight from the host. Other steps may run meanwhile.
struct Fetch {
  View weight, out;

  static constexpr std::string_view kind = "fetch";
  static auto reads(auto& self) { return std::tie(self.weight); }
  static auto writes(auto& self) { return std::tie(self.out); }
  bool operator==(const Fetch&) const = default;
};

struct Link;

// Kernels, scans and sorts of fixed sizes that one group of threads runs in turn (Target::chains). With
// several `slices`, each has a group of its own, and all links are kernels whose first axis is the slice.
struct Chain {
  int64_t slices = 1;
  std::vector<Link> links;
  // Each group has its own copy of these, and no other step sees them.
  std::vector<BufferId> locals = {};

  static constexpr std::string_view kind = Kernel::kind;  // it runs as one
  static auto reads(auto& /*self*/) { return std::tie(); }
  static auto writes(auto& /*self*/) { return std::tie(); }
  bool operator==(const Chain&) const;
};

struct Step {
  std::variant<Kernel, Matmul, Convolution, Attention, Scan, Sort, Call, Fetch, Chain> work;
  // Elementwise work after a Matmul or Convolution, and then the only reader of its `out`. Run as an
  // ordinary kernel it is right; a back end does better to apply it before the product is stored.
  // It has one axis for each of the product's, in memory order ([B..., M, N] or [N, S..., O]), no
  // row and no loop. Every load of `out` is of the point's own element, with no mask.
  std::optional<Kernel> epilogue = {};
  std::string name = {};  // of the model's nodes: text for people, never for generated code

  bool operator==(const Step&) const = default;
};

struct Link {
  Step step;
  Expr guard = 1;  // whether it has work in a slice
  int phase = 0;   // it needs only links of earlier phases, which are listed before it

  bool operator==(const Link&) const = default;
};

// Empty for any step but a chain.
std::span<const Link> links_of(const Step& step);
std::span<Link> links_of(Step& step);

// Whether data decides where the load reads.
bool is_lookup(const Kernel& kernel, const Node& load);
// The step's own kernel, or its epilogue, or its mask's code, or null.
Kernel* code_of(Step& step);
const Kernel* code_of(const Step& step);
// "kernel", or the `kind` that its work declares.
std::string_view kind_of(const Step& step);
// The views of any step but a kernel or a chain: those that it reads, then those that it writes.
std::vector<View> views_of(const Step& step);
// Each buffer once. A step that changes part of a buffer only writes it.
std::vector<BufferId> reads_of(const Step& step);
std::vector<BufferId> writes_of(const Step& step);
// Whether it may overwrite what an earlier step wrote, as a scatter or a Call does. A kernel's stores then
// have a mask; all other writes to one buffer touch different elements, and may run in any order.
bool overwrites(const Step& step);
// Calls `visit` on every mention of a buffer, which it may change.
void visit_buffers(Step& step, const std::function<void(BufferId&)>& visit);
// The `out` of any step but a kernel, a chain or a Call.
const View* result_of(const Step& step);
// The size symbols that the step uses.
std::vector<Expr> size_symbols_of(const Step& step);
// The step for known sizes: its views and extents are constants.
Step specialize(const Step& step, const SymbolValues& sizes);

std::ostream& operator<<(std::ostream& out, const Step& step);

// What a back end asks of lowering.
struct Target {
  // Whether a Matmul, Convolution or Attention layer becomes a step of that kind. One that does not
  // is spelled out, with kernels and smaller layers.
  std::function<bool(const Layer&)> keeps_whole;
  // Whether a constant right operand of a Matmul is to be stored with K innermost.
  bool weights_along_k = false;
  // Convolutions over few or odd channels are rearranged to read a multiple of this many bytes a pixel.
  int pixel_bytes = 1;
  // Long reductions into fewer results than this are done in two rounds, to keep the device busy.
  int64_t least_parallel_rows = 1;
  // If set, whether a convolution's step is to have `taps_outermost`.
  std::function<bool(const Layer&)> wants_taps_outermost = {};
  // Whether attention in a half type runs on tensor cores, which take a mask as bits or as code.
  bool packs_masks = false;
  // Whether memory is so much dearer than arithmetic that kernels repeat work to save a pass over it.
  bool is_memory_bound = false;
  // As `keeps_whole`, which is not asked, for a narrow product. Where there is no such step, it is widened.
  std::function<bool(const Layer&)> multiplies_narrow = {};
  // Whether it takes this step, whose views have no buffers yet. If not, the weights are widened on each
  // call.
  std::function<bool(const Matmul&)> reads_narrow_weights = {};
  // Whether `keeps_whole` is asked about a GroupedMatmul too. Spelled out, that copies its matrices.
  bool multiplies_groups = false;
  // Whether both operands of that must be dense from the start of their buffers, with K innermost. Its ends
  // may then be int32.
  bool aligns_groups = false;
  // Whether attention with one query may have `key_rows`. On tensor cores, any with few queries may.
  bool gathers_keys = false;
  // Whether it runs a Chain.
  bool chains = false;
};

}  // namespace kilnrt::kernel
