// `heads.cuh` as a kernel of its own, for the formats, GPUs and heads that have no fused one.
#include "device/team.cuh"
#include "matmul/heads.cuh"

namespace jax_nvfp4 {
namespace {

constexpr int kThreads = 128;

// A thread per slice, and a row of the grid per row.
__global__ void heads_kernel(Pdl pdl, const __grid_constant__ Projected from,
                             const __grid_constant__ Heads heads, int angles) {
  __shared__ float warp_sums[kThreads / 32];
  trigger_next_kernel(pdl);
  finish_projected_slice(from, heads, angles, blockIdx.y, blockIdx.x * kThreads + threadIdx.x, warp_sums,
                         WholeCta{});
  flush_writes(pdl);
}

void launch(Queue& queue, int rows, const Projected& projected, const Heads& heads, int angles) {
  const int slices = heads.first_output[3] / 8;
  queue.add("finish_heads", heads_kernel,
            {.grid = dim3(ceil_div(slices, kThreads), rows), .block = dim3(kThreads)}, projected, heads,
            angles);
}

Heads from_row(Heads heads, int angles, int64_t row) {
  heads.out[kQuery] = heads.out[kQuery].from(row * heads.outputs_of(kQuery));
  if (heads.cos) {
    heads.cos += row * angles;
    heads.sin += row * angles;
  }
  heads.slots += row * heads.slot_words;
  return heads;
}

}  // namespace

void launch_heads(Queue& queue, int rows, const Projected& projected, const Heads& heads) {
  launch(queue, rows, projected, heads, heads.head_dim / 2);
}

void project_any_heads(Queue& queue, const Format& format, int64_t rows, const MatmulParams& p,
                       const Heads& heads, int angles, const Scratch& scratch) {
  for (int64_t row = 0; row < rows; row += kProjectedRows) {
    const int count = std::min<int64_t>(rows - row, kProjectedRows);
    MatmulParams own = p;
    own.x = p.x.from(row * p.k);
    own.addend = p.addend.from(row * p.addend_pitch);
    const auto [products, projected] = split_projections(own, heads, count, scratch.projected);
    for (const MatmulParams& product : products) matmul(queue, format, count, product, scratch);
    launch(queue, count, projected, from_row(heads, angles, row), angles);
  }
}

void finish_any_heads(Queue& queue, int64_t rows, Projected projected, const Heads& heads, int angles) {
  for (int64_t row = 0; row < rows; row += kSlabRows) {
    launch(queue, std::min(rows - row, kSlabRows), projected, from_row(heads, angles, row), angles);
    for (int projection : {kQuery, kKey, kValue}) {
      projected.values[projection] += kSlabRows * projected.pitch[projection];
    }
  }
}

}  // namespace jax_nvfp4
