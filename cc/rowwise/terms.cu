#include "device/pdl.cuh"
#include "geometry.h"
#include "rowwise/terms.cuh"

namespace jax_nvfp4 {
namespace {

constexpr int kThreads = 128;

// A thread per four features, and a row of the grid per row.
__global__ void split_terms_kernel(Pdl pdl, const SplitTermsParams p) {
  trigger_next_kernel(pdl);
  wait_for_previous_kernel();
  split_features(p, blockIdx.y, 4 * (blockIdx.x * blockDim.x + threadIdx.x));
  flush_writes(pdl);
}

}  // namespace

void split_terms(Queue& queue, int rows, const SplitTermsParams& p) {
  queue.add("split_terms", split_terms_kernel,
            {.grid = dim3(ceil_div(p.k / 4, kThreads), rows), .block = dim3(kThreads)}, p);
}

}  // namespace jax_nvfp4
