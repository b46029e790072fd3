// cuBLASLt is column-major, so it is asked for the transposed product: out^T = b^T a^T.
#include <cublasLt.h>

#include <algorithm>
#include <numeric>

#include "kilnrt/cuda/driver/device.h"
#include "kilnrt/cuda/libraries/libraries.h"

namespace kilnrt::cuda {
namespace {

#define KILNRT_CUBLAS(name, ...) check_status(KILNRT_FUNCTION(cublas, name)(__VA_ARGS__), #name)

constexpr size_t most_workspace = size_t{32} << 20;

void check_status(cublasStatus_t status, const char* call) {
  if (status != CUBLAS_STATUS_SUCCESS)
    fail(call, " failed: ", KILNRT_FUNCTION(cublas, cublasLtGetStatusString)(status));
}

// One for each device, for the life of the process.
cublasLtHandle_t current_handle() {
  static std::mutex mutex;
  static std::map<CUdevice, cublasLtHandle_t> handles;
  CUdevice device = 0;
  KILNRT_CU(cuCtxGetDevice, &device);
  const std::scoped_lock lock(mutex);
  if (!handles[device]) KILNRT_CUBLAS(cublasLtCreate, &handles[device]);
  return handles[device];
}

cudaDataType type_of(DType dtype) {
  static const std::map<DType, cudaDataType> types = {
      {DType::f16, CUDA_R_16F},        {DType::bf16, CUDA_R_16BF},     {DType::f32, CUDA_R_32F},
      {DType::f64, CUDA_R_64F},        {DType::i8, CUDA_R_8I},         {DType::i32, CUDA_R_32I},
      {DType::f8e4m3, CUDA_R_8F_E4M3}, {DType::f8e5m2, CUDA_R_8F_E5M2}};
  return types.at(dtype);
}

// The operands are b, a, the addend and the result, in cuBLAS's order.
struct BatchAxis {
  int64_t size;
  std::array<int64_t, 4> strides;
};

// The leading axes, joined where every operand allows, with the longest last.
std::vector<BatchAxis> batch_axes(const kernel::Matmul& m, int64_t addend_pitch, int64_t out_pitch,
                                  const Setting& setting) {
  std::vector<BatchAxis> axes;
  int64_t rows = setting(m.a.sizes[m.a.sizes.size() - 2]);
  for (auto i = std::ssize(m.a.sizes) - 3; i >= 0; --i) {
    const BatchAxis axis{
        setting(m.a.sizes[i]),
        {setting(m.b.strides[i]), setting(m.a.strides[i]), rows * addend_pitch, rows * out_pitch}};
    rows *= axis.size;
    if (axis.size == 1) continue;
    const auto continues = [&](int operand) {
      return axis.strides[operand] == axes.back().strides[operand] * axes.back().size;
    };
    if (!axes.empty() && continues(0) && continues(1)) {
      axes.back().size *= axis.size;
    } else {
      axes.push_back(axis);
    }
  }
  if (axes.empty()) axes.push_back({1, {}});
  std::ranges::stable_sort(axes, {}, &BatchAxis::size);
  return axes;
}

struct Matrix {
  Owned<cublasLtMatrixLayout_t> layout;
  cublasOperation_t operation;
  int64_t alignment;  // of its rows, in bytes
};

Matrix transpose_of(const kernel::View& view, int64_t rows, int64_t batch, int64_t batch_stride,
                    const Setting& setting) {
  const int64_t columns = setting(view.sizes.back());
  const int64_t row_stride = setting(view.strides[view.strides.size() - 2]);
  const int64_t column_stride = setting(view.strides.back());
  const bool row_major = (column_stride == 1 || columns == 1) && (rows == 1 || row_stride >= columns);
  const int64_t pitch = row_major ? (rows == 1 ? columns : row_stride) : column_stride;
  cublasLtMatrixLayout_t layout = nullptr;
  KILNRT_CUBLAS(cublasLtMatrixLayoutCreate, &layout, type_of(view.dtype), row_major ? columns : rows,
                row_major ? rows : columns, pitch);
  const Matrix matrix{{layout, KILNRT_FUNCTION(cublas, cublasLtMatrixLayoutDestroy)},
                      row_major ? CUBLAS_OP_N : CUBLAS_OP_T,
                      std::gcd(int64_t{16}, std::gcd(pitch, batch_stride) * size_of(view.dtype))};
  const auto count = static_cast<int32_t>(batch);
  KILNRT_CUBLAS(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count,
                sizeof count);
  KILNRT_CUBLAS(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                &batch_stride, sizeof batch_stride);
  return matrix;
}

template <typename T>
void set(cublasLtMatmulDesc_t description, cublasLtMatmulDescAttributes_t attribute, const T& value) {
  KILNRT_CUBLAS(cublasLtMatmulDescSetAttribute, description, attribute, static_cast<const void*>(&value),
                sizeof(T));
}

template <typename T>
void prefer(cublasLtMatmulPreference_t preference, int attribute, const T& value) {
  KILNRT_CUBLAS(cublasLtMatmulPreferenceSetAttribute, preference,
                static_cast<cublasLtMatmulPreferenceAttributes_t>(attribute), &value, sizeof(T));
}

struct Call {
  cublasLtHandle_t handle;
  DType dtype, result_dtype;
  Owned<cublasLtMatmulDesc_t> description;
  std::vector<Matrix> matrices;
  std::vector<Place> places;
  std::vector<BatchAxis> loops;  // the leading axes beyond the one that cuBLAS takes
  std::optional<Place> bias;
  bool adds;
  Place workspace;
  cublasLtMatmulHeuristicResult_t algorithm = {};

  cublasLtMatrixLayout_t layout(int operand) const { return matrices[operand].layout.get(); }
  int element_size(int operand) const { return size_of(operand < 2 ? dtype : result_dtype); }
  // Of where each of the operand's matrices starts, in bytes.
  int64_t alignment(int operand) const {
    int64_t bytes = std::gcd(int64_t{16}, places[operand].bytes);
    for (const BatchAxis& loop : loops)
      bytes = std::gcd(bytes, loop.strides[operand] * element_size(operand));
    return bytes;
  }

  void operator()(Addresses addresses, Stream stream) const {
    if (bias)
      set(description.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, static_cast<void*>(bias->in(addresses)));
    std::array<char*, 4> operands{};
    for (int i = 0; i < 4; ++i) operands[i] = places[i].in(addresses);
    run_loop(0, operands, workspace.in(addresses), stream);
  }

  void run_loop(size_t depth, std::array<char*, 4> at, void* scratch, Stream stream) const {
    for (int64_t i = 0; depth < loops.size() && i < loops[depth].size; ++i) {
      run_loop(depth + 1, at, scratch, stream);
      for (int j = 0; j < 4; ++j) at[j] += loops[depth].strides[j] * element_size(j);
    }
    if (depth < loops.size()) return;
    double scales[2] = {};
    Scalar(1).write(arithmetic_type(dtype), &scales[0]);
    Scalar(adds ? 1 : 0).write(arithmetic_type(dtype), &scales[1]);
    KILNRT_CUBLAS(cublasLtMatmul, handle, description.get(), &scales[0], at[0], layout(0), at[1], layout(1),
                  &scales[1], at[2], layout(2), at[3], layout(3), &algorithm.algo, scratch,
                  algorithm.workspaceSize, static_cast<cudaStream_t>(stream));
  }
};

bool choose_algorithm(Call& call, int choice) {
  cublasLtMatmulPreference_t preference = nullptr;
  KILNRT_CUBLAS(cublasLtMatmulPreferenceCreate, &preference);
  const Owned<cublasLtMatmulPreference_t> owner(preference,
                                                KILNRT_FUNCTION(cublas, cublasLtMatmulPreferenceDestroy));
  prefer(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, most_workspace);
  prefer(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (int i = 0; i < 4; ++i)
    prefer(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i,
           static_cast<uint32_t>(call.alignment(i)));
  std::vector<cublasLtMatmulHeuristicResult_t> results(choice + 1);
  int found = 0;
  const cublasStatus_t status = KILNRT_FUNCTION(cublas, cublasLtMatmulAlgoGetHeuristic)(
      call.handle, call.description.get(), call.layout(0), call.layout(1), call.layout(2), call.layout(3),
      preference, choice + 1, results.data(), &found);
  call.algorithm = results.back();
  return status == CUBLAS_STATUS_SUCCESS && found > choice;
}

// Takes the algorithm of a call with other sizes, if it suits. Its kernel is loaded already, and loading
// another would stall the call.
bool reuse_algorithm(Call& call, const Call& other) {
  for (int i = 0; i < 4; ++i) {
    const Matrix &now = call.matrices[i], &before = other.matrices[i];
    if (call.alignment(i) != other.alignment(i) || now.alignment != before.alignment ||
        now.operation != before.operation)
      return false;
  }
  const cublasStatus_t status = KILNRT_FUNCTION(cublas, cublasLtMatmulAlgoCheck)(
      call.handle, call.description.get(), call.layout(0), call.layout(1), call.layout(2), call.layout(3),
      &other.algorithm.algo, &call.algorithm);
  call.algorithm.algo = other.algorithm.algo;
  return status == CUBLAS_STATUS_SUCCESS && call.algorithm.workspaceSize <= most_workspace;
}

// Without an algorithm.
std::optional<Call> describe(const kernel::Matmul& matmul, const Request& request, const Setting& setting) {
  const DType dtype = matmul.a.dtype;
  const kernel::View& out = request.epilogue.out;
  const kernel::View addend = request.epilogue.addend.value_or(out);
  Call call{.handle = current_handle(),
            .dtype = dtype,
            .result_dtype = out.dtype,
            .loops = batch_axes(matmul, setting(addend.strides[0]), setting(out.strides[0]), setting),
            .adds = request.epilogue.addend.has_value(),
            .workspace = Place(request, setting)};
  if (request.with_bias && matmul.bias) call.bias.emplace(*matmul.bias, setting);
  if (call.bias && call.bias->bytes % 16 != 0) return std::nullopt;
  const BatchAxis batch = call.loops.back();
  call.loops.pop_back();
  const kernel::View* views[] = {&matmul.b, &matmul.a, &addend, &out};
  for (int i = 0; i < 4; ++i) {
    const Shape& sizes = i == 0 ? matmul.b.sizes : matmul.a.sizes;
    call.matrices.push_back(
        transpose_of(*views[i], setting(sizes[sizes.size() - 2]), batch.size, batch.strides[i], setting));
    call.places.emplace_back(*views[i], setting);
  }

  const bool tf32 = dtype == DType::f32 && setting.options.tf32_matmul;
  const cublasComputeType_t compute = dtype == DType::f64  ? CUBLAS_COMPUTE_64F
                                      : dtype == DType::i8 ? CUBLAS_COMPUTE_32I
                                      : tf32               ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                           : CUBLAS_COMPUTE_32F;
  cublasLtMatmulDesc_t description = nullptr;
  KILNRT_CUBLAS(cublasLtMatmulDescCreate, &description, compute, type_of(arithmetic_type(dtype)));
  call.description = {description, KILNRT_FUNCTION(cublas, cublasLtMatmulDescDestroy)};
  set(description, CUBLASLT_MATMUL_DESC_TRANSA, call.matrices[0].operation);
  set(description, CUBLASLT_MATMUL_DESC_TRANSB, call.matrices[1].operation);
  if (matmul.fast_accumulation) set(description, CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
  const uint32_t epilogue =
      (call.bias ? CUBLASLT_EPILOGUE_BIAS : 0) | (request.epilogue.relu ? CUBLASLT_EPILOGUE_RELU : 0);
  if (epilogue != 0) set(description, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
  return call;
}

}  // namespace

bool suits_cublas_narrow(const Layer& product, const Gpu& gpu) {
  if (!std::holds_alternative<op::Matmul>(product.op) || product.type.shape.size() != 2) return false;
  const Value a = product.inputs[0], b = product.inputs[1];
  const bool has_type = a.dtype() == DType::i8 ? gpu.architecture >= 75
                                               : gpu.architecture >= 89 && (a.dtype() == DType::f8e4m3 ||
                                                                            b.dtype() == DType::f8e4m3);
  return has_type && is_static(b.shape()) && mod(b.size(0), 16) == 0 && mod(b.size(1), 16) == 0;
}

LibraryAction cublas_matmul(const kernel::Matmul& matmul, const Request& request, const Setting& setting) {
  std::optional<Call> first = describe(matmul, request, setting);
  if (!first || !choose_algorithm(*first, request.choice)) return {};
  const auto for_sizes = [&matmul, request, first,
                          sizes = setting.sizes](const Setting& at) -> std::optional<LibraryCall> {
    // Each launcher has a description of its own, because a run writes the bias's address into it.
    std::optional<Call> call = describe(matmul, request, at);
    if (!call) return std::nullopt;
    if (std::ranges::all_of(sizes, [&](const auto& size) { return at(size.first) == size.second; })) {
      call->algorithm = first->algorithm;
    } else if (!reuse_algorithm(*call, *first) && !choose_algorithm(*call, 0)) {
      return std::nullopt;
    }
    return LibraryCall{*call, call->workspace.bytes + call->algorithm.workspaceSize};
  };
  return for_any_sizes(setting, for_sizes);
}

}  // namespace kilnrt::cuda
