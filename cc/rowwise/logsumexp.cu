#include <cfloat>

#include "device/arrays.cuh"
#include "device/pdl.cuh"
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

// A CTA per row. Rows need not be aligned, so it reads single floats, many at a time.
__global__ void __launch_bounds__(kThreads) logsumexp_kernel(Pdl pdl, const LogSumExpParams p) {
  __shared__ float2 of_warps[kThreads / 32];
  trigger_next_kernel(pdl);
  wait_for_previous_kernel();

  // Each thread takes every 1,024th element.
  const float* x = p.x + int64_t{blockIdx.x} * p.length;
  Exponentials own;
#pragma unroll 1
  for (int first = threadIdx.x; first < p.length; first += kLoadsInFlight * kThreads) {
    float values[kLoadsInFlight], highest = own.max;
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      values[i] = first + i * kThreads < p.length ? x[first + i * kThreads] : -INFINITY;
    }
#pragma unroll
    for (float value : values) highest = fmaxf(highest, value);
    own.raise_max(fminf(highest, FLT_MAX));  // infinity less itself would be NaN
#pragma unroll
    for (float value : values) own.sum = __fadd_rn(own.sum, __expf(value - own.max));
  }

  // Reduce over each warp, and then the first warp reduces over the warps.
  own.reduce_over_warp();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = {own.max, own.sum};
  __syncthreads();
  if (threadIdx.x >= 32) return;
  own = {.max = of_warps[threadIdx.x].x, .sum = of_warps[threadIdx.x].y};
  own.reduce_over_warp();
  if (threadIdx.x == 0) p.out[blockIdx.x] = own.max + logf(own.sum);
  flush_writes(pdl);
}

}  // namespace

void logsumexp(Queue& queue, int rows, const LogSumExpParams& p) {
  if (rows > 0) queue.add("logsumexp", logsumexp_kernel, {.grid = dim3(rows), .block = dim3(kThreads)}, p);
}

}  // namespace jax_nvfp4
