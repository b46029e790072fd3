#include "kilnrt/cuda/codegen/compiler.h"

#include <nvrtc.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <future>
#include <utility>

#include "kilnrt/base/hooks.h"
#include "kilnrt/cuda/codegen/source.h"
#include "kilnrt/cuda/driver/libraries.h"

namespace kilnrt::cuda {
namespace {

#define KILNRT_NVRTC(name, ...) \
  require(KILNRT_FUNCTION(nvrtc, name)(__VA_ARGS__) == NVRTC_SUCCESS, "NVRTC's " #name " failed")

std::string prelude() { return prelude_for("intrinsics"); }

std::vector<std::string> options_for(const Gpu& gpu) {
  // Hopper's own instructions need the "a" variant. "compute" gives PTX, which the driver compiles further.
  return {str("--gpu-architecture=", gpu.is_limited ? "compute_" : "sm_", gpu.architecture,
              gpu.architecture == 90 ? "a" : ""),
          "--std=c++17",
          "--minimal",
          "--no-cache",
          "--device-as-default-execution-space",
          "--disable-warnings"};
}

// A GPU that NVRTC does not know is treated as the latest before it.
Gpu as_known(Gpu gpu) {
  int count = 0;
  KILNRT_NVRTC(nvrtcGetNumSupportedArchs, &count);
  std::vector<int> known(count);
  KILNRT_NVRTC(nvrtcGetSupportedArchs, known.data());
  std::erase_if(known, [&](int architecture) { return architecture > gpu.architecture; });
  require(!known.empty(), "this NVRTC no longer compiles for sm_", gpu.architecture);
  const int latest = std::ranges::max(known);
  gpu.is_limited |= std::exchange(gpu.architecture, latest) != latest;
  return gpu;
}

std::string run_nvrtc(const Launch& launch, const Gpu& gpu) {
  if (const char* folder = std::getenv("KILNRT_SOURCE_DIR")) {
    std::ofstream(str(folder, "/", launch.entry, "_", binary_key(launch, gpu), ".cu"))
        << prelude() << launch.source;
  }
  nvrtcProgram program = nullptr;
  KILNRT_NVRTC(nvrtcCreateProgram, &program, (prelude() + launch.source).c_str(), "kernel.cu", 0, nullptr,
               nullptr);
  const std::shared_ptr<nvrtcProgram> owner(&program, KILNRT_FUNCTION(nvrtc, nvrtcDestroyProgram));
  const Gpu target = as_known(gpu);
  const std::vector<std::string> options = options_for(target);
  std::vector<const char*> arguments(options.size());
  std::ranges::transform(options, arguments.begin(), &std::string::c_str);
  size_t size = 0;
  if (KILNRT_FUNCTION(nvrtc, nvrtcCompileProgram)(program, static_cast<int>(arguments.size()),
                                                  arguments.data()) != NVRTC_SUCCESS) {
    KILNRT_NVRTC(nvrtcGetProgramLogSize, program, &size);
    std::string log(size, ' ');
    KILNRT_NVRTC(nvrtcGetProgramLog, program, log.data());
    fail("NVRTC could not compile a generated kernel:\n", log.c_str(), "\n", launch.source.substr(0, 4000));
  }
  std::string binary;
  if (target.is_limited) {
    KILNRT_NVRTC(nvrtcGetPTXSize, program, &size);
    binary.resize(size);
    KILNRT_NVRTC(nvrtcGetPTX, program, binary.data());
  } else {
    KILNRT_NVRTC(nvrtcGetCUBINSize, program, &size);
    binary.resize(size);
    KILNRT_NVRTC(nvrtcGetCUBIN, program, binary.data());
  }
  return binary;
}

std::string disk_key(const std::string& key) { return hash_of(str(key, version_of(Library::nvrtc))); }

size_t usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

}  // namespace

std::string binary_key(const Launch& launch, const Gpu& gpu) {
  static const std::string common = hash_of(prelude());
  return hash_of(common + join(options_for(gpu)) + launch.source);
}

std::map<std::string, std::string> compile(const std::vector<Launch*>& launches, const Gpu& gpu,
                                           const Cache& cache) {
  std::map<std::string, std::string> binaries;
  std::vector<std::pair<const Launch*, std::string>> missing;
  for (const Launch* launch : launches) {
    const auto [entry, is_new] = binaries.try_emplace(binary_key(*launch, gpu));
    if (!is_new) continue;
    entry->second = cache.find_kept(entry->first).value_or("");
    if (entry->second.empty()) entry->second = Cache::read(disk_key(entry->first)).value_or("");
    if (entry->second.empty()) missing.emplace_back(launch, entry->first);
  }
  // The longest go first, so that the threads finish together.
  std::ranges::stable_sort(missing, std::greater{}, [](const auto& job) { return job.first->source.size(); });
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < missing.size(); i = next++) {
      const auto& [launch, key] = missing[i];
      Cache::save(disk_key(key), binaries.at(key) = run_nvrtc(*launch, gpu));
    }
  };
  std::vector<std::future<void>> workers;
  while (workers.size() < std::min(missing.size(), usable_cores()))
    workers.push_back(std::async(std::launch::async, work));
  try {
    for (auto& worker : workers) {
      while (worker.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) check_interrupt();
      worker.get();
    }
  } catch (...) {
    next = missing.size();  // the other workers stop after the kernel in hand
    throw;
  }
  return binaries;
}

}  // namespace kilnrt::cuda
