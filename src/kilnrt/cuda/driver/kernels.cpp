#include "kilnrt/cuda/driver/kernels.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "kilnrt/base/error.h"
#include "kilnrt/cuda/codegen/compiler.h"

namespace kilnrt::cuda {
namespace {

struct Loaded {
  std::string key, binary;
  Owned<CUmodule> module = {};
  CUfunction function = nullptr;
};

const Loaded& loaded_of(const Launch& launch) { return *static_cast<const Loaded*>(launch.loaded.get()); }

std::mutex kernels_mutex;
// By device and key. It outlives engines that are freed at exit.
auto& all_kernels = *new std::map<std::pair<int, std::string>, std::shared_ptr<Loaded>>;

std::shared_ptr<Loaded> load(const Launch& launch, Loaded kernel, Device& device) {
  CUmodule module = nullptr;
  check(with_memory([&] { return KILNRT_FUNCTION(driver, cuModuleLoadData)(&module, kernel.binary.data()); }),
        "cuModuleLoadData");
  kernel.module = device.own<CUmodule>(module, [](CUmodule dying) { KILNRT_CU(cuModuleUnload, dying); });
  KILNRT_CU(cuModuleGetFunction, &kernel.function, module, launch.entry.c_str());
  if (launch.shared_bytes > 0)
    KILNRT_CU(cuFuncSetAttribute, kernel.function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
              launch.shared_bytes);
  // Kernels can share an SM, and so overlap, only if they split its L1 and shared memory alike.
  if (launch.shared_bytes > 0 || !launch.fills_gpu)
    KILNRT_CU(cuFuncSetAttribute, kernel.function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100);
  return std::make_shared<Loaded>(std::move(kernel));
}

template <typename T>
std::array<T, 5> as_array(const std::vector<int64_t>& values) {
  std::array<T, 5> array{};
  std::ranges::copy(values, array.begin());
  return array;
}

void encode(CUtensorMap& encoded, const TensorMap& map, const SizedMap& sized, void* buffer) {
  const int bytes = size_of(map.dtype);
  const CUtensorMapDataType type = bytes == 4   ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                   : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  const auto rank = static_cast<cuuint32_t>(sized.sizes.size());
  void* address = static_cast<char*>(buffer) + sized.offset * bytes;
  const auto sizes = as_array<cuuint64_t>(sized.sizes);
  const auto box = as_array<cuuint32_t>(map.box);
  auto strides = as_array<cuuint64_t>(sized.strides);
  for (cuuint64_t& stride : strides) stride *= bytes;
  std::array<cuuint32_t, 5> steps = {1, 1, 1, 1, 1};
  std::ranges::copy(map.steps, steps.begin() + 1);
  const int64_t row_bytes = map.box[0] * bytes;
  const CUtensorMapSwizzle swizzle = row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                       : CU_TENSOR_MAP_SWIZZLE_32B;
  if (map.steps.empty()) {
    KILNRT_CU(cuTensorMapEncodeTiled, &encoded, type, rank, address, sizes.data(), &strides[1], box.data(),
              steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  } else {
    KILNRT_CU(cuTensorMapEncodeIm2col, &encoded, type, rank, address, sizes.data(), &strides[1],
              as_array<int>(sized.lower).data(), as_array<int>(sized.upper).data(), box[0], box[1],
              steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  }
}

}  // namespace

void load_kernels(const std::vector<Launch*>& launches, Device& device, const Cache& cache) {
  const auto find = [&](Launch* launch) {
    if (launch->loaded) return true;
    const auto found = all_kernels.find({device.ordinal(), binary_key(*launch, device.gpu())});
    if (found != all_kernels.end()) launch->loaded = found->second;
    return launch->loaded != nullptr;
  };
  std::vector<Launch*> missing = launches;
  std::unique_lock lock(kernels_mutex);
  std::erase_if(missing, find);
  lock.unlock();
  auto binaries = compile(missing, device.gpu(), cache);
  for (Launch* launch : missing) {
    lock.lock();
    const bool is_found = find(launch);
    lock.unlock();
    if (is_found) continue;
    const std::string key = binary_key(*launch, device.gpu());
    const std::shared_ptr<Loaded> kernel = load(*launch, {key, binaries.at(key)}, device);
    lock.lock();
    launch->loaded = all_kernels.try_emplace({device.ordinal(), key}, kernel).first->second;
    lock.unlock();
  }
}

Owned<CUfunction> load_kernel(const std::string& entry, const op::Call::Kernel& kernel, Device& device) {
  // From Hopper on, a kernel may use instructions that only its own architecture has.
  const int own = device.own_architecture(), wanted = kernel.architecture;
  require<UnsupportedError>(own == wanted || (own / 10 == wanted / 10 && wanted < own && own < 90),
                            "the kernel ", entry, " was compiled for sm_", wanted, ", but this GPU is sm_",
                            own, ": build the engine on such a GPU");
  const std::pair key(device.ordinal(), hash_of(entry + kernel.cubin));
  std::unique_lock lock(kernels_mutex);
  auto found = all_kernels.find(key);
  if (found == all_kernels.end()) {
    lock.unlock();
    const auto fresh = load({.entry = entry, .shared_bytes = kernel.shared_bytes, .fills_gpu = true},
                            {key.second, kernel.cubin}, device);
    lock.lock();
    found = all_kernels.try_emplace(key, fresh).first;
  }
  return {found->second, found->second->function};
}

void keep_kernel(const Launch& launch, Cache& cache) {
  cache.keep(loaded_of(launch).key, loaded_of(launch).binary);
}

void unload_unused_kernels(Device& device) {
  const std::scoped_lock lock(kernels_mutex);
  std::erase_if(all_kernels, [&](const auto& entry) {
    return entry.first.first == device.ordinal() && entry.second.use_count() == 1;
  });
}

CUDA_KERNEL_NODE_PARAMS parameters_of(const SizedLaunch& sized, Addresses addresses, bool backwards) {
  thread_local std::vector<CUtensorMap> block;  // the kernel's Params, in units that have its alignment
  thread_local void* argument = nullptr;
  const Launch& launch = *sized.launch;
  const size_t maps = launch.maps.size();
  const size_t words = launch.buffers.size() + sized.numbers.size() + 1;
  block.resize(std::max(block.size(), maps + 8 * words / sizeof(CUtensorMap) + 1));
  for (size_t i = 0; i < maps; ++i)
    encode(block[i], launch.maps[i], sized.maps[i], addresses[launch.maps[i].buffer]);
  char* next = reinterpret_cast<char*>(&block[maps]);
  const auto append = [&](auto word) {
    std::memcpy(std::exchange(next, next + 8), static_cast<const void*>(&word), 8);
  };
  for (const kernel::BufferId id : launch.buffers) append(addresses[id]);
  for (const int64_t number : sized.numbers) append(number);
  append(int64_t{backwards});
  argument = block.data();
  return {loaded_of(launch).function,
          static_cast<unsigned>(sized.blocks),
          1,
          1,
          static_cast<unsigned>(launch.threads),
          1,
          1,
          static_cast<unsigned>(launch.shared_bytes),
          &argument};
}

void Sequence::run(const SizedTactic& tactic, Addresses addresses) {
  for (const SizedAction& action : tactic.actions) {
    const bool overlaps = !std::exchange(is_first_, false) && can_overlap_;
    backwards_ = runs_backwards(action, backwards_);
    if (const auto* call = std::get_if<LibraryCall>(&action)) {
      call->run(addresses, stream_);
      continue;
    }
    const CUDA_KERNEL_NODE_PARAMS p = parameters_of(std::get<SizedLaunch>(action), addresses, backwards_);
    CUlaunchAttribute overlap{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
    overlap.value.programmaticStreamSerializationAllowed = 1;
    const CUlaunchConfig config{p.gridDimX,
                                1,
                                1,
                                p.blockDimX,
                                1,
                                1,
                                p.sharedMemBytes,
                                static_cast<CUstream>(stream_),
                                &overlap,
                                overlaps ? 1U : 0U};
    KILNRT_CU(cuLaunchKernelEx, &config, p.func, p.kernelParams, nullptr);
  }
}

}  // namespace kilnrt::cuda
