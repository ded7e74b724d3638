// Turns a plan into launches.
#include <cudaTypedefs.h>

#include <algorithm>

#include "matmul/matmul.h"
#include "matmul/warp_kernel.cuh"
#include "matmul/warpgroup_kernel.cuh"

#define RETURN_IF_ERROR(call) \
  if (const cudaError_t error = (call); error != cudaSuccess) return error

namespace jax_nvfp4 {
namespace {

// Never launched. Its bounds tell the host whether the driver loaded the sm_90a code, which the device
// cannot.
constexpr int kSm90aMark = 96;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ void __launch_bounds__(kSm90aMark) marker_kernel() {}
#else
__global__ void __launch_bounds__(32) marker_kernel() {}
#endif

// Row r of `x` becomes rows 2r and 2r + 1 of `terms`.
__global__ void split_kernel(const void* x, Source source, uint2* terms, int fours) {
  ptx::let_next_kernel_start();
  const int four = blockIdx.x * blockDim.x + threadIdx.x;
  if (four >= fours) return;
  const int64_t row = int64_t{blockIdx.y} * fours;
  split_four(load_four(x, source, 4 * (row + four)), source, terms + 2 * row + four,
             terms + 2 * row + fours + four);
}

cudaError_t describe_activations(const Params& p, int width, CUtensorMap* map) {
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  if (!encode) return cudaErrorCallRequiresNewerDriver;
  const cuuint64_t shape[] = {cuuint64_t(p.k), cuuint64_t(p.columns)}, pitch[] = {2 * cuuint64_t(p.k)};
  const cuuint32_t box[] = {kChunkK / 2, cuuint32_t(width)}, strides[] = {1, 1};
  const CUresult result = encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(p.x), shape, pitch,
                                 box, strides, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace

const Format* find_format(std::string_view name) {
  static const std::vector<Format> families[] = {fp4_formats(), float_formats(), k_quant_formats(),
                                                 small_block_formats(), nonlinear_formats()};
  for (const auto& family : families) {
    for (const Format& format : family) {
      if (format.name == name) return &format;
    }
  }
  return nullptr;
}

cudaError_t current_gpu(Gpu* gpu) {
  int device;
  cudaFuncAttributes marker;
  RETURN_IF_ERROR(cudaGetDevice(&device));
  RETURN_IF_ERROR(cudaDeviceGetAttribute(&gpu->sms, cudaDevAttrMultiProcessorCount, device));
  RETURN_IF_ERROR(
      cudaDeviceGetAttribute(&gpu->shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  RETURN_IF_ERROR(cudaFuncGetAttributes(&marker, marker_kernel));
  gpu->wgmma = marker.maxThreadsPerBlock == kSm90aMark;
  gpu->dependent_launch = marker.ptxVersion >= 90;  // older code has no instruction with which to wait
  return cudaSuccess;
}

cudaError_t matmul(const Variant& variant, const Plan& plan, const Gpu& gpu, Dtype x_dtype, int rows,
                   Params p, void* scratch, cudaStream_t stream) {
  const Problem problem = problem_of(variant, rows, p.n, p.k);
  const void* kernel = variant.kernel(plan);
  if (!kernel) return cudaErrorInvalidDeviceFunction;
  RETURN_IF_ERROR(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, gpu.shared_bytes));

  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {};
  config.dynamicSmemBytes = shared_bytes(problem, plan);
  config.stream = stream;
  config.attrs = attributes;

  p.columns = problem.columns;
  p.source = !problem.paired ? Source::kReady : x_dtype == Dtype::kF16 ? Source::kF16 : Source::kF32;
  if (problem.paired && !splits_activations(problem, plan)) {
    int fours = p.k / 4;
    void* arguments[] = {&p.x, &p.source, &scratch, &fours};
    RETURN_IF_ERROR(
        cudaLaunchKernel(split_kernel, dim3(ceil_div(fours, 128), rows), 128, arguments, 0, stream));
    p.x = scratch;
    p.source = Source::kPreviousKernel;
    if (gpu.dependent_launch) {
      attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
  }

  const int chunks = ceil_div(p.k, kChunkK), column_blocks = ceil_div(p.columns, plan.width);
  const Runs segment_chunks = Runs::of(chunks, plan.segments);
  if (plan.kernel == Kernel::kWarp) {
    WarpWork work = {segment_chunks, chunks, plan.stages, stage_bytes(problem, plan)};
    config.gridDim = dim3(plan.groups, column_blocks);
    config.blockDim = dim3(32, plan.segments, plan.teams);
    void* arguments[] = {&p, &work};
    return cudaLaunchKernelExC(&config, kernel, arguments);
  }

  const int cluster = plan.segments / plan.parts;
  WarpgroupWork work = {segment_chunks,
                        Runs::of(ceil_div(p.n, kBlockN), plan.groups),
                        Divisor::of(plan.segments),
                        Divisor::of(plan.parts),
                        Divisor::of(cluster),
                        chunks,
                        plan.stages,
                        4 * plan.teams * plan.parts,
                        producers(problem, plan),
                        stage_bytes(problem, plan) - plan.width * kChunkRowBytes,
                        inbox_bytes(plan),
                        part_bytes(problem, plan)};
  CUtensorMap x = {};
  if (!splits_activations(problem, plan)) RETURN_IF_ERROR(describe_activations(p, plan.width, &x));
  config.gridDim = dim3(plan.groups * cluster, column_blocks);
  config.blockDim = threads(problem, plan);
  if (cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {unsigned(cluster), 1, 1};
  }
  void* arguments[] = {&p, &work, &x};
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

cudaError_t matmul(const Format& format, Dtype x_dtype, int64_t rows, Params p, void* scratch,
                   cudaStream_t stream) {
  constexpr int64_t kSlab = 32768;  // rows per launch: a grid's y stops at 65,535
  const Variant& variant = format[x_dtype];
  Gpu gpu;
  RETURN_IF_ERROR(current_gpu(&gpu));
  for (; rows > 0; rows -= kSlab) {
    const int slab = std::min(rows, kSlab);
    const Plan plan = choose_plan(problem_of(variant, slab, p.n, p.k), gpu);
    RETURN_IF_ERROR(matmul(variant, plan, gpu, x_dtype, slab, p, scratch, stream));
    p.x = static_cast<const uint8_t*>(p.x) + kSlab * p.k * bytes_of(x_dtype);
    p.out = static_cast<uint8_t*>(p.out) + kSlab * p.n * bytes_of(p.out_dtype);
  }
  return cudaSuccess;
}

}  // namespace jax_nvfp4
