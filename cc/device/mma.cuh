// The tensor cores' fragments, and `mma.sync`: C (16 x 8) += A (16 x 16) * B (16 x 8), over one warp.
//
// A lane is in *quad* lane / 4, which has rows `quad` and `quad + 8` of A and C, and column `quad` of B.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace jax_nvfp4 {

// A lane's share of A, as pairs of 16-bit floats. Registers 0 and 2 are in its first row, and 1 and 3 in its
// second.
using FragA = uint32_t[4];

// A lane's share of C, in columns 2 * (lane % 4) and the next: (x, y) in its first row, (z, w) in its second.
using FragC = float4;

// For an A that is kept in shared memory as it is in registers.
__device__ __forceinline__ void assign(FragA& a, uint4 words) {
  a[0] = words.x;
  a[1] = words.y;
  a[2] = words.z;
  a[3] = words.w;
}

namespace ptx {

// `b0` and `b1` are the lane's share of B.
template <class Type>
__device__ __forceinline__ void mma(FragC& c, const FragA& a, uint32_t b0, uint32_t b1) {
#define MMA(types)                                                          \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." types               \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)                 \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Type, __half>) {
    MMA("f16.f16");
  } else {
    MMA("bf16.bf16");
  }
#undef MMA
}

}  // namespace ptx
}  // namespace jax_nvfp4
