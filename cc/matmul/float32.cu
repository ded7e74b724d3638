// The order of a sum: each lane takes four adjacent inputs of every chunk, in ascending order, and then
// `sum_over_lanes` adds the lanes. It is the same for every tile size.
#include "device/pdl.cuh"
#include "experts/slots.cuh"
#include "matmul/float32.h"
#include "matmul/store.cuh"

namespace jax_nvfp4 {
namespace {

constexpr int kWarps = 4;

// Four weights of a row, with zeros past its end.
__device__ __forceinline__ float4 load_weights(const float* row, int first, int length) {
  if (length % 4 == 0) return first < length ? *reinterpret_cast<const float4*>(row + first) : float4{};
  const auto at = [&](int i) { return first + i < length ? row[first + i] : 0.0f; };
  return {at(0), at(1), at(2), at(3)};
}

// A warp per `Rows` rows and `Outputs` outputs, in a block of (32, warps along N) and a grid of (M, N).
template <int Rows, int Outputs>
__global__ void __launch_bounds__(32 * kWarps)
    kernel(Pdl pdl, const __grid_constant__ MatmulParams p, const __grid_constant__ Routing routing, int m) {
  constexpr int kPairs = Outputs / 2;
  static_assert(Rows * kPairs <= 32, "a lane stores one pair of outputs");
  const int lane = threadIdx.x, first_row = blockIdx.x * Rows, length = p.w.row_length;
  const auto* const weights = reinterpret_cast<const float*>(p.w.packed);
  int first_output = (blockIdx.y * kWarps + threadIdx.y) * Outputs;

  // A router's weights are on their way while the kernel before still runs.
  trigger_next_kernel(pdl);
  if (Rows == 1 && !routing.ids && first_row == 0 && first_output + Outputs <= p.n) {
    for (int i = 32 * lane; i < min(Outputs * length, 1 << 14); i += 32 * 32) {
      ptx::prefetch_l2(weights + int64_t{first_output} * length + i);
    }
  }
  wait_for_previous_kernel();

  const int expert = routing.ids ? routing.ids[first_row] : 0;
  const bool is_routed = !routing.ids || experts::is_routed(expert, routing.experts);
  const int weight = is_routed ? expert : 0;
  const int first_input_row = routing.ids ? routing.slots_per_input.quotient(first_row) : first_row;

#pragma unroll 1
  for (; first_output < p.n; first_output += gridDim.y * kWarps * Outputs) {
    // Rows and outputs past the last repeat it, and are not stored.
    float sums[Rows][Outputs] = {};
#pragma unroll(Rows == 1 ? 8 : 1)
    for (int input = 4 * lane; input < p.k; input += kChunkK) {
      float4 w[Outputs];
#pragma unroll
      for (int o = 0; o < Outputs; ++o) {
        const int64_t row = int64_t{weight} * p.n + min(first_output + o, p.n - 1);
        w[o] = load_weights(weights + row * length, input, length);
      }
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
        const int64_t row = first_input_row + min(r, m - 1 - first_row);
        const float4 x = widen_four(fetch_four(p.x, row * p.k + input), p.x.dtype);
#pragma unroll
        for (int o = 0; o < Outputs; ++o) {
          sums[r][o] = fmaf(x.w, w[o].w, fmaf(x.z, w[o].z, fmaf(x.y, w[o].y, fmaf(x.x, w[o].x, sums[r][o]))));
        }
      }
    }

    // Lane i stores pair i, as the first row of a fragment.
    FragC own[1] = {};
#pragma unroll
    for (int i = 0; i < Rows * kPairs; ++i) {
      const float* const pair = &sums[i / kPairs][i % kPairs * 2];
      const FragC total = {sum_over_lanes(pair[0]), 0, sum_over_lanes(pair[1]), 0};
      if (lane == i) own[0] = total;
    }
    const int row = first_row + lane / kPairs, output = first_output + lane % kPairs * 2;
    if (lane >= Rows * kPairs || row >= m || output >= p.n) continue;
    if (is_routed) {
      Destination<1>(p, output, row, row + 1).store(p, Epilogue::load(p, 1, weight, output), own);
    } else {
      for (int i = output; i < min(output + 2, p.n); ++i) {
        store_one(p.out, int64_t{row} * results_of(p.n, p.glu) + results_of(i, p.glu),
                  experts::unrouted_result(expert));
      }
    }
  }
  flush_writes(pdl);
}

}  // namespace

void multiply_float32(Queue& queue, int rows, MatmulParams p, const Routing& routing) {
  p.stores_pairs = p.glu == Glu::kNone && p.n % 2 == 0;
  // Large tiles load less, but must leave every SM a CTA.
  const bool is_large =
      !routing.ids && rows >= 4 && ceil_div(rows, 8) * int64_t{p.n} >= 8 * kWarps * queue.gpu.sms;
  const int tile_rows = is_large ? 8 : 1, tile_outputs = kWarps * (is_large ? 8 : 2);
  const dim3 grid(ceil_div(rows, tile_rows), std::min(ceil_div(p.n, tile_outputs), 65535));
  queue.add("matmul_float32", is_large ? kernel<8, 8> : kernel<1, 2>,
            {.grid = grid, .block = dim3(32, kWarps)}, p, routing, rows);
}

}  // namespace jax_nvfp4
