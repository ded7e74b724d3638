// `heads.cuh` as a kernel of its own, for the formats, GPUs and heads that have no fused one.
#include "device/pdl.cuh"
#include "matmul/heads.cuh"

namespace jax_nvfp4 {
namespace {

constexpr int kThreads = 128;

// A head of 512 is two warps', which add up their sums of squares.
__device__ __forceinline__ float add_over_two_warps(float own) {
  __shared__ float sums[kThreads / 32];
  const int warp = threadIdx.x / 32;
  if (threadIdx.x % 32 == 0) sums[warp] = own;
  __syncthreads();
  return __fadd_rn(sums[warp & ~1], sums[warp | 1]);
}

// A thread per slice, and a row of the grid per row.
__global__ void heads_kernel(Pdl pdl, const __grid_constant__ Projected from,
                             const __grid_constant__ Heads heads, int angles) {
  trigger_next_kernel(pdl);
  const HeadSlice slice(heads, blockIdx.x * blockDim.x + threadIdx.x, angles);
  const HeadSlice::Row rows[] = {slice.fetch(blockIdx.y, true)};
  wait_for_previous_kernel();
  const float* row = from.values[slice.projection()] + int64_t{blockIdx.y} * from.pitch[slice.projection()];
  const auto half = [&](int which) {
    return *reinterpret_cast<const float4*>(row + slice.output_in_projection(which));
  };
  float4 values[][2] = {{half(0), half(1)}};
  slice.finish(rows, values, [&](float squares) {
    return heads.head_dim > kLongestFusedHead ? add_over_two_warps(squares) : squares;
  });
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

// If so, as in Gemma's global layers, one product serves both.
bool projects_v_as_k(const MatmulParams& p, const Heads& heads) {
  const Weight &k = heads.w[kKey], &v = heads.w[kValue];
  return k.packed == v.packed && k.scale == v.scale && k.scale_per_output == v.scale_per_output && !p.bias &&
         !p.addend;
}

}  // namespace

void launch_heads(Queue& queue, int rows, const Projected& projected, const Heads& heads) {
  launch(queue, rows, projected, heads, heads.head_dim / 2);
}

void project_any_heads(Queue& queue, const Format& format, int64_t rows, const MatmulParams& p,
                       const Heads& heads, int angles, const Scratch& scratch) {
  const int at_once = heads.joined ? 3 : 1;  // projections
  for (int64_t row = 0; row < rows; row += kProjectedRows) {
    const int count = std::min<int64_t>(rows - row, kProjectedRows);
    Projected projected;
    for (int first = kQuery; first <= kValue; first += at_once) {
      if (first == kValue && projects_v_as_k(p, heads)) {
        projected.values[kValue] = projected.values[kKey];
        projected.pitch[kValue] = projected.pitch[kKey];
        break;
      }
      const int first_output = heads.first_output[first];
      float* const out = scratch.projected + int64_t{count} * first_output;
      MatmulParams part = p;
      part.x = p.x.from(row * p.k);
      part.w = heads.w[first];
      part.n = heads.first_output[first + at_once] - first_output;
      part.bias = p.bias.from(first_output);
      part.addend = p.addend.from(row * p.addend_pitch + first_output);
      part.out = {out, Dtype::kF32};
      matmul(queue, format, count, part, scratch);
      for (int projection = first; projection < first + at_once; ++projection) {
        projected.values[projection] = out + heads.first_output[projection] - first_output;
        projected.pitch[projection] = part.n;
      }
    }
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
