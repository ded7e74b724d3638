// What a slot gives, for every kind of id.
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

}  // namespace jax_nvfp4::experts
