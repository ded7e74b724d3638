// What a slot gives, for every kind of id, and how a token's slots add up.
#pragma once

#include "device/arrays.cuh"
#include "experts/experts.h"

namespace jax_nvfp4::experts {

__device__ __forceinline__ bool is_routed(int id, int experts) { return uint32_t(id) < uint32_t(experts); }

__device__ __forceinline__ float unrouted_result(int id) { return id < 0 ? 0.0f : NAN; }

// What a slot adds to its token's total. `gate` is as `fetch_one` gave it.
__device__ __forceinline__ float gated_term(const CombineParams& p, int id, uint32_t gate, float product) {
  const float term = __fmul_rn(product, p.gates ? widen_one(gate, p.gates.dtype) : 1);
  return is_routed(id, p.experts) ? term : unrouted_result(id);
}

// Adds up a token's slots, for `Width` results from `column`.
template <int Width>
__device__ __forceinline__ void combine_columns(const CombineParams& p, int64_t token, int column) {
  constexpr int kLoadsInFlight = 8;
  using Vector = std::conditional_t<Width == 4, float4, float>;
  const int64_t at = token * p.length + column;
  float4 residual = {};
  if (p.residual && Width == 4) residual = widen_four(fetch_four(p.residual, at), p.residual.dtype);
  if (p.residual && Width == 1) residual.x = load_one(p.residual.from(at), 0);

  float4 total = {};
#pragma unroll 1
  for (int first = 0; first < p.top_k; first += kLoadsInFlight) {
    // No load waits for an id, so a slot that is not routed reads stale scratch, and drops it.
    int ids[kLoadsInFlight];
    uint32_t gates[kLoadsInFlight];
    float4 products[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t slot = token * p.top_k + first + i;
      ids[i] = -1;
      gates[i] = 0;
      if (first + i >= p.top_k) continue;
      ids[i] = p.ids[slot];
      if (p.gates) gates[i] = fetch_one(p.gates, slot);
      reinterpret_cast<Vector&>(products[i]) =
          __ldcs(reinterpret_cast<const Vector*>(p.products + slot * p.length + column));
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const auto term = [&](float product) { return gated_term(p, ids[i], gates[i], product); };
      total =
          add(total, {term(products[i].x), term(products[i].y), term(products[i].z), term(products[i].w)});
    }
  }

  if (p.residual) total = add(total, residual);
  if (Width == 4) store_four(p.out, at, total);
  if (Width == 1) store_one(p.out, at, total.x);
}

}  // namespace jax_nvfp4::experts
