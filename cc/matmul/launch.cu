// Turns a plan into launches.
#include <cudaTypedefs.h>

#include "cost.h"
#include "matmul/matmul.h"
#include "matmul/warp_kernel.cuh"
#include "matmul/warpgroup_kernel.cuh"
#include "matmul/wide_kernel.cuh"

namespace jax_nvfp4 {
namespace {

// Row r of `x` becomes rows 2r and 2r + 1 of `terms`.
__global__ void split_kernel(bool followed, Floats x, uint2* terms, int fours) {
  ptx::let_next_kernel_start(followed);
  ptx::wait_for_previous_kernel();
  const int four = blockIdx.x * blockDim.x + threadIdx.x;
  if (four >= fours) return;
  const int64_t row = int64_t{blockIdx.y} * fours;
  split_four(widen_four(fetch_four(x, 4 * (row + four)), x.dtype), terms + 2 * row + four,
             terms + 2 * row + fours + four);
}

// A CTA per row.
__global__ void norm_kernel(bool followed, Floats x, Norm norm, uint4* out, int k) {
  extern __shared__ float sums[];
  ptx::let_next_kernel_start(followed);
  out += int64_t{blockIdx.x} * k / 8;
  const auto place = [&](int at) { return at < k ? out + at / 8 : nullptr; };
  normalize_row<2>(x.from(int64_t{blockIdx.x} * k), norm, k, sums, threadIdx.x / 32, blockDim.x / 32, place,
                   [] { __syncthreads(); });
}

// A thread per slice, with a grid of (slices / block, rows).
__global__ void heads_kernel(bool followed, const __grid_constant__ Projections from,
                             const __grid_constant__ Heads heads) {
  ptx::let_next_kernel_start(followed);
  const HeadSlice slice(heads, blockIdx.x * blockDim.x + threadIdx.x);
  const HeadSlice::Row rows[] = {slice.fetch(blockIdx.y, true)};
  ptx::wait_for_previous_kernel();
  const float* values = from.values[slice.kind()] + int64_t{blockIdx.y} * from.pitch[slice.kind()];
  const auto half = [&](int which) {
    return *reinterpret_cast<const float4*>(values + slice.output_in_kind(which));
  };
  float4 halves[][2] = {{half(0), half(1)}};
  slice.finish(rows, halves);
}

// A 16-bit matrix, to be copied in boxes of 64 or 32 elements by `box_rows`.
CUtensorMap describe(const void* data, int rows, int length, int box_rows, int box_length = kChunkK / 2) {
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  if (!encode) throw CudaError(cudaErrorCallRequiresNewerDriver);
  CUtensorMap map;
  const cuuint64_t shape[] = {cuuint64_t(length), cuuint64_t(rows)}, pitch[] = {2 * cuuint64_t(length)};
  const cuuint32_t box[] = {cuuint32_t(box_length), cuuint32_t(box_rows)}, strides[] = {1, 1};
  const auto swizzle = box_length == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  const CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(data), shape,
                                 pitch, box, strides, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) throw CudaError(cudaErrorInvalidValue);
  return map;
}

// Launches what the matmul kernel does not do by itself, and returns what it is then to read.
Floats prepare_activations(Queue& queue, const Params& p, int rows, const Scratch& scratch) {
  Floats x = p.x;
  if (p.norm.gain && p.source != Source::kNormalized) {
    const int pieces = ceil_div(p.k, kNormPiece);
    queue.add(norm_kernel, {dim3(rows), dim3(32 * std::min(ceil_div(pieces, 2), 16)), 4 * pieces}, x, p.norm,
              static_cast<uint4*>(scratch.normalized), p.k);
    x = {scratch.normalized, normalized_dtype(x.dtype)};
  }
  if (p.paired && p.source != Source::kSplit) {
    queue.add(split_kernel, {dim3(ceil_div(p.k / 4, 128), rows), 128}, x, static_cast<uint2*>(scratch.terms),
              p.k / 4);
    x = {scratch.terms, Dtype::kBf16};
  }
  return x;
}

}  // namespace

void launch_plan(Queue& queue, const Variant& variant, const Plan& plan, int rows, Params p,
                 const Heads* heads, const Scratch& scratch) {
  const Problem problem = problem_of(queue, variant, rows, p, heads);
  const void* kernel = variant.kernel(plan, heads);
  if (!kernel) throw CudaError(cudaErrorInvalidDeviceFunction);
  p.columns = problem.columns;
  p.paired = problem.paired;
  p.source = source_of(problem, plan);
  p.x = prepare_activations(queue, p, rows, scratch);
  p.early = queue.overlaps();
  p.singly = p.swiglu || p.n % 2;
  p.span = span_of(problem, plan);

  const int chunks = ceil_div(p.k, kChunkK), column_blocks = ceil_div(p.columns, plan.width);
  const Runs segment_chunks = Runs::of(chunks, plan.segments);
  Launch shape = {dim3(plan.groups * plan.cluster(), column_blocks), dim3(threads(problem, plan)),
                  shared_bytes(problem, plan), unsigned(plan.cluster())};
  if (plan.kernel == Kernel::kWarp) {
    const WarpWork work = {segment_chunks, chunks, plan.stages, warp_stage_bytes(problem, plan)};
    shape.block = dim3(32, plan.segments, plan.teams);
    return queue.add(kernel, shape, p, work);
  }

  const auto add = [&](const auto& work, const auto& maps) {
    heads ? queue.add(kernel, shape, p, work, maps, *heads)
          : queue.add(kernel, shape, p, work, maps, NoHeads{});
  };
  if (plan.kernel == Kernel::kWide) {
    const int tiles = count_tiles(problem, plan), halved = halved_tiles(problem, plan, queue.gpu);
    const WideWork work = {segment_chunks,
                           plan.segments,
                           chunks,
                           plan.stages,
                           plan.sharers,
                           plan.splitters(),
                           plan.cluster(),
                           plan.groups,
                           column_blocks,
                           (tiles - halved) * plan.cluster(),
                           (tiles + halved) * plan.cluster(),
                           inbox_bytes(problem, plan),
                           problem.staged};
    WideMaps maps = {describe(p.x.data, p.columns, p.k, p.span / plan.sharers)};
    if (work.staged) maps.out = describe(p.out.data, rows, p.n >> p.swiglu, p.span, kBlockN >> p.swiglu);
    if (work.staged && p.residual) maps.residual = describe(p.residual, rows, p.n, p.span);
    shape.grid = std::min(work.tiles, queue.gpu.sms / plan.cluster() * plan.cluster());
    return add(work, maps);
  }

  const CUtensorMap x =
      p.source == Source::kCopied ? describe(p.x.data, p.columns, p.k, p.span) : CUtensorMap{};
  const WarpgroupWork work = {segment_chunks,
                              Runs::of(ceil_div(p.n, kBlockN), plan.groups * plan.sharers),
                              Divisor::of(plan.segments),
                              Divisor::of(plan.parts),
                              Divisor::of(plan.splitters()),
                              Divisor::of(plan.cluster()),
                              problem.head_dim / kBlockN,
                              chunks,
                              plan.stages,
                              slots(problem, plan),
                              4 * plan.teams * plan.parts,
                              producers(problem, plan),
                              weight_stage_bytes(problem, plan),
                              inbox_bytes(problem, plan),
                              part_bytes(problem, plan)};
  if (p.early) {  // or the CTAs would crowd onto the SMs that fall idle first
    const int share = queue.gpu.shared_bytes / (ctas_per_sm(problem, plan, queue.gpu) + 1);
    shape.shared_bytes = std::max(shape.shared_bytes, share);
  }
  add(work, x);
}

void launch_heads(Queue& queue, int rows, const Projections& projections, const Heads& heads) {
  queue.add(heads_kernel, {dim3(ceil_div(heads.first[3] / 8, 128), rows), 128}, projections, heads);
}

}  // namespace jax_nvfp4
