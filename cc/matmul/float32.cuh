// A warp's share of a product with a float32 weight.
//
// The order of a sum: each lane takes four adjacent inputs of every chunk, in ascending order, and then
// `sum_over_lanes` adds the lanes. It is the same for every tile size.
#pragma once

#include "experts/slots.cuh"
#include "matmul/store.cuh"

namespace jax_nvfp4 {

// Four weights of a row, with zeros past its end.
__device__ __forceinline__ float4 load_weights(const float* row, int first, int length) {
  if (length % 4 == 0) return first < length ? *reinterpret_cast<const float4*>(row + first) : float4{};
  const auto at = [&](int i) { return first + i < length ? row[first + i] : 0.0f; };
  return {at(0), at(1), at(2), at(3)};
}

// Takes `Rows` of the `m` rows, and `Outputs` outputs at every `stride` from `first_output`. It calls `wait`
// before it reads the activations or the ids.
template <int Rows, int Outputs, class Wait>
__device__ __forceinline__ void multiply_float32_rows(const MatmulParams& p, const Routing& routing, int m,
                                                      int first_row, int first_output, int stride,
                                                      Wait wait) {
  constexpr int kPairs = Outputs / 2;
  static_assert(Rows * kPairs <= 32, "a lane stores one pair of outputs");
  const int lane = threadIdx.x % 32, length = p.w.row_length;
  const auto* const weights = reinterpret_cast<const float*>(p.w.packed);

  // A router's weights are on their way during the wait.
  if (Rows == 1 && !routing.ids && first_row == 0 && first_output + Outputs <= p.n) {
    for (int i = 32 * lane; i < min(Outputs * length, 1 << 14); i += 32 * 32) {
      ptx::prefetch_l2(weights + int64_t{first_output} * length + i);
    }
  }
  wait();

  const int expert = routing.ids ? routing.ids[first_row] : 0;
  const bool is_routed = !routing.ids || experts::is_routed(expert, routing.experts);
  const int weight = is_routed ? expert : 0;
  const int first_input_row = routing.ids ? routing.slots_per_input.quotient(first_row) : first_row;

#pragma unroll 1
  for (; first_output < p.n; first_output += stride) {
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
}

}  // namespace jax_nvfp4
