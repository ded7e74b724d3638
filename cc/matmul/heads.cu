// `heads.cuh` as a kernel of its own, for the formats and GPUs that have no fused one.
#include "device/pdl.cuh"
#include "matmul/heads.cuh"
#include "matmul/matmul.h"

namespace jax_nvfp4 {
namespace {

constexpr int kThreads = 128;

// A thread per slice, and a row of the grid per row.
__global__ void heads_kernel(Pdl pdl, const __grid_constant__ Projected from,
                             const __grid_constant__ Heads heads) {
  trigger_next_kernel(pdl);
  const HeadSlice slice(heads, blockIdx.x * blockDim.x + threadIdx.x);
  const HeadSlice::Row rows[] = {slice.fetch(blockIdx.y, true)};
  wait_for_previous_kernel();
  const float* row = from.values[slice.projection()] + int64_t{blockIdx.y} * from.pitch[slice.projection()];
  const auto half = [&](int which) {
    return *reinterpret_cast<const float4*>(row + slice.output_in_projection(which));
  };
  float4 values[][2] = {{half(0), half(1)}};
  slice.finish(rows, values);
  flush_writes(pdl);
}

}  // namespace

void launch_heads(Queue& queue, int rows, const Projected& projected, const Heads& heads) {
  const int slices = heads.first_output[3] / 8;
  queue.add("finish_heads", heads_kernel,
            {.grid = dim3(ceil_div(slices, kThreads), rows), .block = dim3(kThreads)}, projected, heads);
}

}  // namespace jax_nvfp4
