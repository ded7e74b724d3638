#include <cfloat>

#include "device/arrays.cuh"
#include "device/pdl.cuh"
#include "device/ptx_hopper.cuh"
#include "rowwise/logsumexp.h"

namespace jax_nvfp4 {
namespace {

constexpr int kThreads = 1024;
constexpr int kLoadsInFlight = 32;  // per thread

// The online softmax's state: a sum of exponentials, as `sum * exp(max)`.
struct Exponentials {
  float max = -FLT_MAX, sum = 0;

  __device__ void raise_max(float to) {
    sum = __fmul_rn(sum, __expf(max - to));
    max = to;
  }

  __device__ void reduce_over_warp() {
    float highest = max;
    for (int distance = 1; distance < 32; distance *= 2) {
      highest = fmaxf(highest, __shfl_xor_sync(ptx::kAllLanes, highest, distance));
    }
    raise_max(highest);
    sum = sum_over_lanes(sum);
  }
};

// Brings each warp's result to the first CTA of a cluster. All have called `cluster_arrive`.
__device__ __forceinline__ void gather_in_cluster(float2* of_warps, int thread, float2 own) {
#if __CUDA_ARCH__ >= 900
  ptx::cluster_wait();  // the first CTA has started
  if (thread % 32 == 0) static_cast<float2*>(__cluster_map_shared_rank(of_warps, 0))[thread / 32] = own;
  ptx::cluster_release();
  ptx::cluster_wait();
#endif
}

// A row has `kThreads` threads, in one CTA or in a cluster of several. Rows need not be aligned, so they read
// single floats, many at a time.
template <int Ctas>
__global__ void __launch_bounds__(kThreads / Ctas) logsumexp_kernel(Pdl pdl, const LogSumExpParams p) {
  __shared__ float2 of_warps[kThreads / 32];
  const int row = blockIdx.x / Ctas, thread = blockIdx.x % Ctas * (kThreads / Ctas) + threadIdx.x;
#if __CUDA_ARCH__ >= 900
  if constexpr (Ctas > 1) ptx::cluster_arrive();
#endif
  trigger_next_kernel(pdl);
  wait_for_previous_kernel();

  // Each thread takes every 1,024th element. Small CTAs have the registers to load a batch ahead.
  constexpr int kBatch = kLoadsInFlight * kThreads;
  constexpr bool kLoadsAhead = Ctas > 1;
  const float* x = p.x + int64_t{row} * p.length;
  float loaded[kLoadsInFlight];
  const auto load = [&](uint32_t first) {
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      loaded[i] = first + i * kThreads < p.length ? x[first + i * kThreads] : -INFINITY;
    }
  };
  if constexpr (kLoadsAhead) load(thread);
  Exponentials own;
#pragma unroll 1
  for (uint32_t first = thread; first < p.length; first += kBatch) {
    if constexpr (!kLoadsAhead) load(first);
    float values[kLoadsInFlight], highest = own.max;
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) values[i] = loaded[i];
    if constexpr (kLoadsAhead) load(first + kBatch);
#pragma unroll
    for (float value : values) highest = fmaxf(highest, value);
    own.raise_max(fminf(highest, FLT_MAX));  // infinity less itself would be NaN
#pragma unroll
    for (float value : values) own.sum = __fadd_rn(own.sum, __expf(value - own.max));
  }

  // Reduce over each warp, and then the first warp reduces over the warps.
  own.reduce_over_warp();
  if constexpr (Ctas > 1) {
    gather_in_cluster(of_warps, thread, {own.max, own.sum});
  } else {
    if (thread % 32 == 0) of_warps[thread / 32] = {own.max, own.sum};
    __syncthreads();
  }
  if (thread >= 32) return;
  own = {.max = of_warps[thread].x, .sum = of_warps[thread].y};
  own.reduce_over_warp();
  if (thread == 0) p.out[row] = own.max + logf(own.sum);
  flush_writes(pdl);
}

}  // namespace

void logsumexp(Queue& queue, int rows, const LogSumExpParams& p) {
  if (rows == 0) return;
  // One SM takes over 10 us for a vocabulary, so few long rows are spread over the others.
  const bool spreads = queue.gpu.max_cluster == kMaxCluster && 2 * rows <= queue.gpu.sms &&
                       p.length > kLoadsInFlight * kThreads;
  const int ctas = spreads ? kMaxCluster : 1;
  queue.add("logsumexp", spreads ? logsumexp_kernel<kMaxCluster> : logsumexp_kernel<1>,
            {.grid = dim3(rows * ctas), .block = dim3(kThreads / ctas), .cluster = ctas}, p);
}

}  // namespace jax_nvfp4
