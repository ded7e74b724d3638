// The tensor-core instructions. A is 16 outputs by 16 inputs per warp, in registers; B is the activations.
// A float4 is a lane's share of the sums of 16 outputs and 8 rows.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace jax_nvfp4::ptx {

#define SUMS(i) "+f"(d[i].x), "+f"(d[i].y), "+f"(d[i].z), "+f"(d[i].w)
#define WEIGHTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
#define FOR_TYPE(before, after, ...)                       \
  if constexpr (std::is_same_v<Type, __half>) {            \
    asm volatile(before ".f16.f16" after : __VA_ARGS__);   \
  } else {                                                 \
    asm volatile(before ".bf16.bf16" after : __VA_ARGS__); \
  }

template <class Type>
__device__ __forceinline__ void mma(float4& sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  float4* d = &sums;
  FOR_TYPE("mma.sync.aligned.m16n8k16.row.col.f32",
           ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};", SUMS(0) : WEIGHTS, "r"(b0), "r"(b1))
}

// sm_90a only. Four warps multiply 64 outputs by 8 * Count rows, which `b` describes, and
// `add` the product to `d` or replace it.
template <class Type, int Count>
__device__ __forceinline__ void wgmma(float4 (&d)[Count], const uint32_t (&a)[4], uint64_t b,
                                      bool add = true) {
  static_assert(Count == 1 || Count == 2 || Count == 4 || Count == 8);
  // clang-format off
  if constexpr (Count == 1) {
    FOR_TYPE("{ .reg .pred p; setp.ne.b32 p, %9, 0; wgmma.mma_async.sync.aligned.m64n8k16.f32",
             " {%0,%1,%2,%3}, {%4,%5,%6,%7}, %8, p, 1, 1, 0; }",
             SUMS(0) : WEIGHTS, "l"(b), "r"(int{add}))
  } else if constexpr (Count == 2) {
    FOR_TYPE("{ .reg .pred p; setp.ne.b32 p, %13, 0; wgmma.mma_async.sync.aligned.m64n16k16.f32",
             " {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12, p, 1, 1, 0; }",
             SUMS(0), SUMS(1) : WEIGHTS, "l"(b), "r"(int{add}))
  } else if constexpr (Count == 4) {
    FOR_TYPE("{ .reg .pred p; setp.ne.b32 p, %21, 0; wgmma.mma_async.sync.aligned.m64n32k16.f32",
             " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20, p, 1, 1, 0; }",
             SUMS(0), SUMS(1), SUMS(2), SUMS(3) : WEIGHTS, "l"(b), "r"(int{add}))
  } else {
    FOR_TYPE("{ .reg .pred p; setp.ne.b32 p, %37, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32",
             " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"
             "%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, p, 1, 1, 0; }",
             SUMS(0), SUMS(1), SUMS(2), SUMS(3), SUMS(4), SUMS(5), SUMS(6), SUMS(7) : WEIGHTS, "l"(b), "r"(int{add}))
  }
  // clang-format on
}

// Keeps the compiler from moving a use of sums across the instruction before or after this.
template <int Count>
__device__ __forceinline__ void pin(float4 (&d)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : SUMS(i)::"memory");
}

__device__ __forceinline__ void pin(uint32_t (&a)[4]) {
  asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]));
}

#undef SUMS
#undef WEIGHTS
#undef FOR_TYPE

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Pending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Describes rows of 128 bytes with the 128-byte swizzle. `address16` is a shared address divided by 16.
__device__ __forceinline__ uint64_t swizzled_rows(uint32_t address16) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kEightRows = uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kEightRows | address16;
}

}  // namespace jax_nvfp4::ptx
