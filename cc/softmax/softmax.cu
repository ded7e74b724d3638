#include <cfloat>

#include "arrays.cuh"
#include "ptx.cuh"
#include "softmax/softmax.h"

namespace jax_nvfp4 {
namespace {

constexpr int kThreads = 1024, kInFlight = 32;

// A sum of exponentials, as `sum * exp(peak)`.
struct Exponentials {
  float peak = -FLT_MAX, sum = 0;

  __device__ void raise(float to) { sum = __fmul_rn(sum, __expf(peak - to)), peak = to; }

  __device__ void gather_warp() {
    float highest = peak;
    for (int distance = 1; distance < 32; distance *= 2)
      highest = fmaxf(highest, __shfl_xor_sync(0xFFFFFFFF, highest, distance));
    raise(highest);
    sum = sum_over_lanes(sum);
  }
};

// A CTA per row. Rows need not be aligned, so it reads single floats, many at a time.
__global__ void __launch_bounds__(kThreads)
    logsumexp_kernel(bool followed, const float* x, float* out, int length) {
  __shared__ float2 warps[kThreads / 32];
  ptx::let_next_kernel_start(followed);
  ptx::wait_for_previous_kernel();
  x += int64_t{blockIdx.x} * length;
  Exponentials own;
#pragma unroll 1
  for (int first = threadIdx.x; first < length; first += kInFlight * kThreads) {
    float values[kInFlight], highest = own.peak;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      values[i] = first + i * kThreads < length ? x[first + i * kThreads] : -INFINITY;
#pragma unroll
    for (float value : values) highest = fmaxf(highest, value);
    own.raise(fminf(highest, FLT_MAX));  // infinity less itself would be NaN
#pragma unroll
    for (float value : values) own.sum = __fadd_rn(own.sum, __expf(value - own.peak));
  }
  own.gather_warp();
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = {own.peak, own.sum};
  __syncthreads();
  if (threadIdx.x >= 32) return;
  own = {warps[threadIdx.x].x, warps[threadIdx.x].y};
  own.gather_warp();
  if (threadIdx.x == 0) out[blockIdx.x] = own.peak + logf(own.sum);
}

}  // namespace

void logsumexp(Queue& queue, const float* x, float* out, int rows, int length) {
  if (rows > 0) queue.add(logsumexp_kernel, {dim3(rows), dim3(kThreads)}, x, out, length);
}

}  // namespace jax_nvfp4
