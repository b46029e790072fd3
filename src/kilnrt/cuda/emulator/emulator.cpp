// The test back end. It needs a C++ compiler on the PATH as `c++`.
#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "kilnrt/base/half.h"
#include "kilnrt/cuda/backend.h"
#include "kilnrt/cuda/codegen/compiler.h"
#include "kilnrt/cuda/codegen/source.h"
#include "kilnrt/cuda/kernels/generators.h"
#include "kilnrt/cuda/launch/fixed.h"
#include "kilnrt/cuda/launch/routine.h"
#include "kilnrt/cuda/tuning/selection.h"
#include "kilnrt/kernel/narrow.h"

namespace kilnrt::cuda {
namespace {

using HostKernel = void (*)(const void* params, unsigned blocks, unsigned threads);

std::shared_ptr<void> compile_for_host(const std::string& source) {
  std::string folder = std::filesystem::temp_directory_path() / "kilnrt-XXXXXX";
  require(mkdtemp(folder.data()) != nullptr, "cannot make a folder at ", folder);
  const std::shared_ptr<void> remover(nullptr, [&](void* /*none*/) { std::filesystem::remove_all(folder); });
  std::ofstream(folder + "/kernels.cpp") << source;
  std::vector<std::string> words = {"c++",
                                    "-std=c++17",
                                    "-w",
                                    "-shared",
                                    "-fPIC",
                                    "-fno-gnu-unique",
                                    "-fno-strict-aliasing",
                                    folder + "/kernels.cpp",
                                    "-o",
                                    folder + "/kernels.so"};
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  pid_t child = 0;
  int status = 1;
  if (posix_spawnp(&child, "c++", nullptr, nullptr, arguments.data(), environ) == 0)
    waitpid(child, &status, 0);
  require(status == 0, "c++ could not compile the emulated kernels");
  void* library = dlopen((folder + "/kernels.so").c_str(), RTLD_NOW);
  require(library != nullptr, "cannot load the emulated kernels");
  const auto provide = [&]<typename Function>(const char* name, Function* function) {
    *static_cast<Function**>(dlsym(library, name)) = function;
  };
  provide("f16_to_float", f16_to_float);
  provide("float_to_f16", float_to_f16);
  provide("float_to_bf16", float_to_bf16);
  return {library, dlclose};
}

// One back end's kernels on the host. They use global variables, so they run one at a time.
class HostKernels {
 public:
  const Gpu gpu = as_limited({});

  void load(const std::vector<SizedTactic>& tactics) {
    const std::scoped_lock lock(mutex_);
    std::deque<Launch> copies;
    std::vector<Launch*> launches;
    for (const SizedTactic& tactic : tactics) {
      for (const SizedAction& action : tactic.actions) {
        if (const auto* sized = std::get_if<SizedLaunch>(&action))
          launches.push_back(&copies.emplace_back(*sized->launch));
      }
    }
    compile(launches, {.architecture = gpu.architecture}, Cache{});
    std::map<std::string, std::string> fresh;
    std::string text;
    for (const Launch* launch : launches) {
      const std::string name = "kernel_" + hash_of(launch->source);
      if (!kernels_.contains(launch->source) && fresh.emplace(launch->source, name).second)
        text += wrap(*launch, name);
    }
    if (fresh.empty()) return;
    void* library = libraries_.emplace_back(compile_for_host(prelude_for("emulation") + text)).get();
    for (const auto& [source, name] : fresh)
      kernels_[source] = reinterpret_cast<HostKernel>(dlsym(library, name.c_str()));
  }

  void run(const SizedTactic& tactic, Addresses addresses) {
    for (const SizedAction& action : tactic.actions) {
      if (const auto* call = std::get_if<LibraryCall>(&action)) {
        call->run(addresses, nullptr);
        continue;
      }
      const std::scoped_lock lock(mutex_);
      const auto& [launch, blocks, maps, numbers] = std::get<SizedLaunch>(action);
      std::vector<int64_t> params;
      for (const kernel::BufferId id : launch->buffers)
        params.push_back(reinterpret_cast<int64_t>(addresses[id]));
      params.insert(params.end(), numbers.begin(), numbers.end());
      params.push_back(0);  // forwards
      kernels_.at(launch->source)(params.data(), blocks, launch->threads);
    }
  }

 private:
  // Many kernels share one file, each in a namespace, with its macros undone after it.
  static std::string wrap(const Launch& launch, const std::string& name) {
    const bool cooperates = launch.entry != "kilnrt_points" && launch.entry != "kilnrt_depthwise";
    std::string text =
        str("namespace in_", name, " {\n", launch.source, "\nextern \"C\" void ", name,
            "(const void* params, unsigned blocks, unsigned threads) {\n"
            "run_grid([](const void* p) { kernel(*(const Params*)p); }, params, blocks, threads, ",
            cooperates, ");\n}\n}\n");
    std::istringstream words(launch.source);
    for (std::string word; words >> word;) {
      if (word == "#define" && words >> word) text += str("#undef ", word.substr(0, word.find('(')), "\n");
    }
    return text;
  }

  std::mutex mutex_;
  std::vector<std::shared_ptr<void>> libraries_;
  std::map<std::string, HostKernel> kernels_;
};

// Nothing is timed, so each sample takes its first guess. A kernel is compiled only if it comes to run.
class NoBench final : public Bench {
 public:
  void load(const std::vector<Launch*>& /*launches*/) override {}
  void keep(const Launch& /*launch*/) override {}
  bool set_up(const Problem& /*problem*/, const SymbolValues& /*sizes*/) override { return false; }
  bool accepts(const SizedTactic& /*tactic*/, std::string& /*refusal*/) override { return true; }
  double time(const SizedTactic& /*tactic*/) override { return 1; }
};

class HostLauncher final : public Launcher {
 public:
  HostLauncher(SizedSegment segment, std::shared_ptr<HostKernels> kernels)
      : segment_(std::move(segment)), kernels_(std::move(kernels)) {
    kernels_->load(segment_.tactics);
  }

  void run(Addresses addresses, Stream stream) override { profile(addresses, stream); }

  std::vector<double> profile(Addresses addresses, Stream /*stream*/) override {
    segment_.take(addresses);
    std::vector<double> times;
    for (size_t i = 0; i < segment_.steps.size(); ++i) {
      const auto start = std::chrono::steady_clock::now();
      kernels_->run(segment_.tactic_of(i), segment_.addresses_of(i));
      times.push_back(
          std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
    }
    return times;
  }

 private:
  SizedSegment segment_;
  std::shared_ptr<HostKernels> kernels_;
};

class HostRoutine final : public SegmentRoutine {
 public:
  HostRoutine(const Plan& plan, const stage::Segment& segment, std::span<const Memory> constants,
              std::shared_ptr<Tuner> tuner, std::shared_ptr<HostKernels> kernels)
      : SegmentRoutine(plan, segment, constants, std::move(tuner)), kernels_(std::move(kernels)) {}

  std::unique_ptr<Launcher> bind(const SymbolValues& sizes, const Placer& place,
                                 Stream /*stream*/) const override {
    return std::make_unique<HostLauncher>(with_sizes(sizes, place), kernels_);
  }

 private:
  std::shared_ptr<HostKernels> kernels_;
};

class EmulatedBackend final : public Backend {
 public:
  explicit EmulatedBackend(const BackendOptions& options)
      : tuner_(new Tuner{"emulated",
                         kernels_->gpu,
                         options,
                         {},
                         [](Cache&) { return std::make_unique<NoBench>(); },
                         [](const kernel::Step& step) { return fixed_tactic(step, nullptr); }}) {}

  // Hopper's products are spelled out as loops, except those that the kernel for few rows takes at every
  // size.
  kernel::Target target() const override {
    kernel::Target target = gpu_target(kernels_->gpu);
    const bool has_mma = kernels_->gpu.is_limited;
    if (!has_mma) target.multiplies_narrow = kernel::Target{}.multiplies_narrow;
    target.reads_narrow_weights = [has_mma](const kernel::Matmul& matmul) {
      return suits_narrow_weights(matmul) && (has_mma || provably_at_most(matmul.a.sizes[0], 32));
    };
    target.keeps_whole = [target, has_mma](const Layer& layer) {
      if (has_mma || Value(&layer).as<op::GroupedMatmul>()) return target.keeps_whole(layer);
      if (Value(&layer).as<op::Attention>())
        return layer.type.dtype == DType::f32 && suits_attention_kernel(layer);
      return Value(&layer).as<op::Matmul>() ? static_cast<bool>(kernel::narrow_weights_of(layer, target))
                                            : is_small_depthwise(layer);
    };
    return target;
  }

  size_t alignment() const override { return 16; }
  Memory allocate(size_t size) override { return allocate_host(size + 16); }
  Memory allocate_shared(size_t size) override { return allocate(size); }
  bool packs_constants() const override { return true; }
  void wait(Stream /*stream*/) override {}

  void copy(void* to, const void* from, size_t size, Stream /*stream*/) override {
    if (size > 0) std::memcpy(to, from, size);
  }

  void prepare_folding(const Plan& plan) override {
    folding_ = folding_tactics(plan, *tuner_);
    sized_folding_.clear();
    for (const Tactic& tactic : folding_) sized_folding_.push_back(with_sizes(tactic, {}).value());
    kernels_->load(sized_folding_);
  }

  void fold(const Plan& plan, const kernel::Step& step, Addresses addresses) override {
    const SizedTactic& tactic = sized_folding_.at(&step - plan.folding.data());
    const Memory workspace = allocate(tactic.workspace_bytes);
    std::vector<void*> all(addresses.begin(), addresses.end());
    all.push_back(workspace.get());
    kernels_->run(tactic, all);
  }

  std::unique_ptr<Routine> compile(const Plan& plan, const stage::Segment& segment,
                                   Constants constants) override {
    return std::make_unique<HostRoutine>(plan, segment, keep_all(constants), tuner_, kernels_);
  }

 private:
  std::shared_ptr<HostKernels> kernels_ = std::make_shared<HostKernels>();
  std::shared_ptr<Tuner> tuner_;
  std::vector<Tactic> folding_;
  std::vector<SizedTactic> sized_folding_;
};

}  // namespace

std::shared_ptr<Backend> make_emulated_backend(const BackendOptions& options) {
  return std::make_shared<EmulatedBackend>(options);
}

}  // namespace kilnrt::cuda
