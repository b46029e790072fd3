// The ways to run a step on the GPU. A tactic is a short list of actions. It takes the sizes as
// arguments, and is right for all that meet its conditions, whichever sizes it was made for.
#pragma once

#include "kilnrt/cuda/driver/libraries.h"
#include "kilnrt/plan/backend.h"

namespace kilnrt::cuda {

struct Gpu {
  int architecture = 90;  // 10 * major + minor
  int sms = 132;
  int shared_bytes = 227 * 1024;  // the most that one block may have
  bool is_limited = false;        // it is really of a later architecture
};

// The GPU with only the features of the architecture that KILNRT_CUDA_ARCHITECTURE names, if that is older.
Gpu as_limited(Gpu gpu);

// All that a step's code may depend on, besides the step.
struct Setting {
  const std::vector<kernel::Buffer>& buffers;
  const SymbolValues& sizes;  // those that it is to be fast for
  Gpu gpu;
  BackendOptions options;
  bool wants_all = false;
  bool is_general = false;  // it is to serve as many sizes as it can, even if slowly

  // How many of its candidates a generator should offer.
  size_t breadth(size_t brief, size_t thorough) const {
    return wants_all ? SIZE_MAX : options.thorough_tuning ? thorough : brief;
  }
  int64_t operator()(const Expr& e) const { return evaluate(e, sizes); }
  // Whether a tactic may take on a condition for the sake of speed.
  bool may_assume(const Expr& condition) const {
    return condition == 1 || (!is_general && (*this)(condition) != 0);
  }
  bool is_constant(kernel::BufferId id) const {
    return buffers[id].role == kernel::Buffer::Role::constant ||
           buffers[id].role == kernel::Buffer::Role::folded;
  }
  // Scratch memory that all steps share. It has an address, as if it were one more buffer.
  kernel::BufferId workspace() const { return static_cast<kernel::BufferId>(buffers.size()); }
};

bool all_hold(const Shape& conditions, const SymbolValues& sizes);

// What Hopper's TMA is told about a tensor. Axes run from the innermost.
struct TensorMap {
  kernel::BufferId buffer;
  DType dtype;
  Expr offset;
  Shape sizes, strides;      // in elements
  std::vector<int64_t> box;  // for windows: channels, and windows a copy
  // For windows over [C, W, H, N]: the first window's corner, the last one's from the far edge, the steps.
  Shape lower = {}, upper = {};
  std::vector<int64_t> steps = {};
};

// A generated kernel. It takes one struct: the maps, the buffers' addresses, the numbers, and whether to
// work from the end of its data to the start.
struct Launch {
  std::string entry;
  std::string source;  // without the prelude
  Expr blocks = 1;     // with none, it is left out
  int threads = 1;
  int shared_bytes = 0;
  std::vector<TensorMap> maps = {};
  std::vector<kernel::BufferId> buffers = {};
  Shape numbers = {};
  Shape conditions = {};
  bool fills_gpu = false;             // at the sizes that it was made for
  std::shared_ptr<void> loaded = {};  // by whatever is to run it
};

struct LibraryCall {
  std::function<void(Addresses, Stream)> run;
  size_t workspace_bytes = 0;
};

// Describes the work to a library for these sizes, unless it declines them.
using LibraryAction = std::function<std::optional<LibraryCall>(const SymbolValues&)>;
using Action = std::variant<Launch, LibraryAction>;

struct Tactic {
  std::vector<Action> actions;
  Expr workspace_bytes = 0;  // of its kernels
  Shape conditions = {};     // besides its kernels' own
  // Its time in any unit, roughly. Without this it goes by the amount of work.
  std::function<double(const SymbolValues&)> estimate = {};
  // Some library epilogues turn NaN into 0. If this is set, the tactic must show that NaN inputs give
  // NaN at the start of this view.
  std::optional<kernel::View> must_keep_nan = {};

  bool has_conditions() const;
  bool uses_library() const;
  // Adds its generated kernels.
  void collect_launches(std::vector<Launch*>& launches);
};

// A tactic's arguments for one set of sizes. They refer to the tactic.
struct SizedMap {
  int64_t offset;
  std::vector<int64_t> sizes, strides, lower, upper;
};

struct SizedLaunch {
  const Launch* launch;
  int64_t blocks;
  std::vector<SizedMap> maps;
  std::vector<int64_t> numbers;
};

using SizedAction = std::variant<SizedLaunch, LibraryCall>;

struct SizedTactic {
  const Tactic* tactic = nullptr;  // none if there is nothing to do
  std::vector<SizedAction> actions = {};
  size_t workspace_bytes = 0;
};

// Nothing if the sizes fail a condition, or a library declines them.
std::optional<SizedTactic> with_sizes(const Tactic& tactic, const SymbolValues& sizes);

struct Candidate {
  std::string name;  // generated kernels of one name for one step are the same, whatever the sizes
  std::function<std::optional<Tactic>()> make;  // empty if a library declines
  std::optional<Library> library = {};
  bool is_last_resort = false;  // not timed unless all the others fail
};

// Each list starts with its best guess. They refer to their arguments, which must outlive them. Their
// tactics refer only to the step and the buffers.
using Candidates = std::vector<Candidate>;

// A library that is missing, too old or failing declines, and `refusal` is then told why.
std::optional<Tactic> make_tactic(const Candidate& candidate, std::string& refusal);

}  // namespace kilnrt::cuda
