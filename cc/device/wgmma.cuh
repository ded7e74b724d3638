// Hopper's warpgroup MMA, for sm_90a only. B comes from shared memory, and A usually from registers.
#pragma once

#include "device/mma.cuh"

namespace jax_nvfp4::ptx {

// An instruction names each of its accumulators, so these macros spell out the lists for every width.
#define SUMS(i) "+f"(d[i].x), "+f"(d[i].y), "+f"(d[i].z), "+f"(d[i].w)
#define WEIGHTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
#define FOR_TYPE(before, after, ...)                       \
  if constexpr (std::is_same_v<Type, __half>) {            \
    asm volatile(before ".f16.f16" after : __VA_ARGS__);   \
  } else {                                                 \
    asm volatile(before ".bf16.bf16" after : __VA_ARGS__); \
  }

// clang-format off
#define NAMES_1 "%0,%1,%2,%3"
#define NAMES_2 NAMES_1 ",%4,%5,%6,%7"
#define NAMES_4 NAMES_2 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_6 NAMES_4 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NAMES_8 NAMES_6 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_10 NAMES_8 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NAMES_12 NAMES_10 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_14 NAMES_12 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define NAMES_16 NAMES_14 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_18 NAMES_16 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define NAMES_20 NAMES_18 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define NAMES_24 NAMES_20 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define NAMES_32 NAMES_24 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
                          ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define SUMS_1 SUMS(0)
#define SUMS_2 SUMS_1, SUMS(1)
#define SUMS_4 SUMS_2, SUMS(2), SUMS(3)
#define SUMS_6 SUMS_4, SUMS(4), SUMS(5)
#define FOUR(i) SUMS(i), SUMS(i + 1), SUMS(i + 2), SUMS(i + 3)
#define SUMS_8 SUMS_4, FOUR(4)
#define SUMS_10 SUMS_8, SUMS(8), SUMS(9)
#define SUMS_12 SUMS_8, FOUR(8)
#define SUMS_14 SUMS_12, SUMS(12), SUMS(13)
#define SUMS_16 SUMS_12, FOUR(12)
#define SUMS_18 SUMS_16, SUMS(16), SUMS(17)
#define SUMS_20 SUMS_16, FOUR(16)
#define SUMS_24 SUMS_20, FOUR(20)
#define SUMS_32 SUMS_24, FOUR(24), FOUR(28)
#define WGMMA(count, n, weights, rows, adds)                                                          \
  if constexpr (Count == count) {                                                                     \
    FOR_TYPE("{ .reg .pred p; setp.ne.b32 p, " adds ", 0; wgmma.mma_async.sync.aligned.m64n" n "k16.f32", \
             " {" NAMES_##count "}, {" weights "}, " rows ", p, 1, 1, 0; }",                          \
             SUMS_##count : WEIGHTS, "l"(b), "r"(int{add}))                                           \
  } else

// Four warps multiply 64 rows of A by the 8 * Count columns of B that the descriptor `b` names, and `add` the
// product to `d` or replace it.
template <class Type, int Count>
__device__ __forceinline__ void wgmma(FragC (&d)[Count], const FragA& a, uint64_t b, bool add = true) {
  WGMMA(1, "8", "%4,%5,%6,%7", "%8", "%9")
  WGMMA(2, "16", "%8,%9,%10,%11", "%12", "%13")
  WGMMA(4, "32", "%16,%17,%18,%19", "%20", "%21")
  WGMMA(6, "48", "%24,%25,%26,%27", "%28", "%29")
  WGMMA(8, "64", "%32,%33,%34,%35", "%36", "%37")
  WGMMA(10, "80", "%40,%41,%42,%43", "%44", "%45")
  WGMMA(12, "96", "%48,%49,%50,%51", "%52", "%53")
  WGMMA(14, "112", "%56,%57,%58,%59", "%60", "%61")
  WGMMA(16, "128", "%64,%65,%66,%67", "%68", "%69")
  WGMMA(18, "144", "%72,%73,%74,%75", "%76", "%77")
  WGMMA(20, "160", "%80,%81,%82,%83", "%84", "%85")
  WGMMA(24, "192", "%96,%97,%98,%99", "%100", "%101")
  WGMMA(32, "256", "%128,%129,%130,%131", "%132", "%133")
  static_assert(Count < 0, "this width has no line above");
}

#define WGMMA_WITH(count, n, operands, adds, transposes, ...)                                         \
  if constexpr (Count == count) {                                                                     \
    FOR_TYPE("{ .reg .pred p; setp.ne.b32 p, " adds ", 0; wgmma.mma_async.sync.aligned.m64n" n "k16.f32", \
             " {" NAMES_##count "}, " operands ", p, 1, 1, " transposes "; }",                        \
             SUMS_##count : __VA_ARGS__, "l"(b), "r"(int{add}))                                       \
  } else

// The same with A in shared memory too, where the descriptor `a` names it.
template <class Type, int Count>
__device__ __forceinline__ void wgmma_from_shared(FragC (&d)[Count], uint64_t a, uint64_t b, bool add) {
  WGMMA_WITH(4, "32", "%16, %17", "%18", "0, 0", "l"(a))
  WGMMA_WITH(8, "64", "%32, %33", "%34", "0, 0", "l"(a))
  static_assert(Count < 0, "this width has no line above");
}

// `wgmma` for a B whose rows in shared memory run along N, and not along K. `b` is from `swizzled_columns`.
template <class Type, int Count>
__device__ __forceinline__ void wgmma_transposed(FragC (&d)[Count], const FragA& a, uint64_t b, bool add) {
  WGMMA_WITH(8, "64", "{%32,%33,%34,%35}, %36", "%37", "1", WEIGHTS)
  WGMMA_WITH(16, "128", "{%64,%65,%66,%67}, %68", "%69", "1", WEIGHTS)
  static_assert(Count < 0, "this width has no line above");
}
// clang-format on

// `wgmma` runs on after it is issued, which the compiler does not know. These keep it from moving a use of
// the registers across the instruction before or after them.
template <int Count>
__device__ __forceinline__ void pin(FragC (&d)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : SUMS(i)::"memory");
}

__device__ __forceinline__ void pin(FragA& a) {
  asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]));
}

#undef WGMMA_WITH
#undef WGMMA
#undef FOUR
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

// What a descriptor holds of a shared address: its offset within the CTA, in units of 16 bytes.
__device__ __forceinline__ uint32_t descriptor_address(uint32_t shared) { return (shared & 0x3FFFF) / 16; }

// The descriptor of rows of 128 bytes with the 128-byte swizzle, from a `descriptor_address`.
__device__ __forceinline__ uint64_t swizzled_rows(uint32_t address16) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kEightRows = uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kEightRows | address16;
}

// The same rows for `wgmma_transposed`. Each has 64 of B's columns, and the next 64 are `block_bytes`
// further.
__device__ __forceinline__ uint64_t swizzled_columns(uint32_t address16, uint32_t block_bytes) {
  return swizzled_rows(address16 + (block_bytes / 16 << 16));
}

}  // namespace jax_nvfp4::ptx
