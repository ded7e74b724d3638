// One small wrapper per PTX instruction that sm_80 and later have, the tensor cores' aside. Shared memory
// goes by 32-bit address.
#pragma once

#include <cstdint>

namespace jax_nvfp4::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ uint8_t* shared_pointer(uint32_t address) {
  return static_cast<uint8_t*>(__cvta_shared_to_generic(address));
}

template <class Type>
__device__ __forceinline__ Type& shared_as(uint32_t address) {
  return *reinterpret_cast<Type*>(shared_pointer(address));
}

constexpr uint32_t kAllLanes = 0xFFFFFFFF;

// A value that is the same in every lane, in a form that lets the compiler know it.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Keeps a global address in registers, where the compiler would work it out again in every turn of a loop.
template <class Pointer>
__device__ __forceinline__ void pin_pointer(Pointer*& pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
}

// Makes the compiler work a value out here, and not where it is used.
template <class Word>
__device__ __forceinline__ void pin(Word& word) {
  asm volatile("" : "+r"(word));
}

// Gives registers a value that nothing will use, at no cost.
__device__ __forceinline__ void leave_undefined(float4& v) {
  asm volatile("" : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w));
}

// Loads and stores of global memory without a branch.

__device__ __forceinline__ void load_if(bool wanted, uint32_t& value, const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.b32 %0, [%2]; }"
               : "+r"(value)
               : "r"(int{wanted}), "l"(from));
}

__device__ __forceinline__ void load_if(bool wanted, float4& v, const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.v4.f32 {%0, %1, %2, %3}, [%5]; }"
               : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w)
               : "r"(int{wanted}), "l"(from));
}

__device__ __forceinline__ void store_if(bool wanted, void* to, uint16_t value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(int{wanted}),
               "l"(to), "h"(value));
}

__device__ __forceinline__ void store_if(bool wanted, void* to, uint32_t value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(int{wanted}),
               "l"(to), "r"(value));
}

__device__ __forceinline__ void store_if(bool wanted, void* to, float2 value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }" ::"r"(int{wanted}),
      "l"(to), "f"(value.x), "f"(value.y));
}

__device__ __forceinline__ void store_shared_if(bool wanted, uint32_t to, float4 v) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.shared.v4.f32 [%1], {%2, %3, %4, %5}; }" ::"r"(
                   int{wanted}),
               "r"(to), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
               : "memory");
}

// `cp.async` of 16 bytes, if `wanted`: the first `bytes` are read, and the rest are zeros.
__device__ __forceinline__ void cp_async(bool wanted, uint32_t to, const void* from, int bytes = 16) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p cp.async.cg.shared.global [%1], [%2], 16, %3; }" ::"r"(
          int{wanted}),
      "r"(to), "l"(from), "r"(bytes)
      : "memory");
}

// The same through L1, for bytes that several warps of an SM copy. Otherwise they all queue at one slice of
// L2.
__device__ __forceinline__ void cp_async_cached(bool wanted, uint32_t to, const void* from, int bytes) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p cp.async.ca.shared.global [%1], [%2], 16, %3; }" ::"r"(
          int{wanted}),
      "r"(to), "l"(from), "r"(bytes)
      : "memory");
}

// The L2 policy for data that is read `once`, or by several CTAs.
__device__ __forceinline__ uint64_t cache_policy(bool once) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return once ? first : normal;
}

// `cp.async` of 16 bytes, out of 128 adjacent ones that are all read.
__device__ __forceinline__ void cp_async(uint32_t to, const void* from, uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "l"(policy)
               : "memory");
}

// The same, if `wanted`: the first `bytes` are read, and the rest are zeros.
__device__ __forceinline__ void cp_async(bool wanted, uint32_t to, const void* from, int bytes,
                                         uint64_t policy) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0;"
      "@p cp.async.cg.shared.global.L2::cache_hint.L2::128B [%1], [%2], 16, %3, %4; }" ::"r"(int{wanted}),
      "r"(to), "l"(from), "r"(bytes), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// mbarriers. A phase completes when all of its arrivals, and all bytes that they announced, have come.

__device__ __forceinline__ void mbarrier_init(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives once all of this thread's `cp.async` so far have landed.
__device__ __forceinline__ void cp_async_arrive(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// The same, but the phase then needs that arrival on top of its usual ones.
__device__ __forceinline__ void cp_async_hold(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Until the phase with this parity has completed. On a new mbarrier, parity 1 returns at once.
__device__ __forceinline__ void mbarrier_wait(uint32_t barrier, uint32_t parity) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }" ::"r"(
          barrier),
      "r"(parity)
      : "memory");
#else  // there is no instruction that waits, so it sleeps between tries and leaves the scheduler to others
  asm volatile(
      "{ .reg .pred p; AGAIN: mbarrier.test_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;"
      "nanosleep.u32 32; bra AGAIN; DONE: }" ::"r"(barrier),
      "r"(parity)
      : "memory");
#endif
}

// Whether that phase has completed, without waiting.
__device__ __forceinline__ bool mbarrier_test(uint32_t barrier, uint32_t parity) {
  uint32_t completed;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
      : "=r"(completed)
      : "r"(barrier), "r"(parity)
      : "memory");
  return completed;
}

// `mbarrier_wait`, but it stops the kernel after so many tries.
template <uint32_t MostTries>
__device__ __forceinline__ void mbarrier_wait_or_trap(uint32_t barrier, uint32_t parity) {
#if __CUDA_ARCH__ >= 900
#define TRY "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;"
#else
#define TRY "mbarrier.test_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE; nanosleep.u32 32;"
#endif
  asm volatile("{ .reg .pred p; .reg .u32 left;" TRY "mov.u32 left, %2; AGAIN: .pragma \"nounroll\";" TRY
               "sub.u32 left, left, 1; setp.ne.u32 p, left, 0; @p bra AGAIN; trap; DONE: }" ::"r"(barrier),
               "r"(parity), "n"(MostTries)
               : "memory");
#undef TRY
}

__device__ __forceinline__ void ldmatrix(uint32_t (&to)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

__device__ __forceinline__ void ldmatrix_transposed(uint32_t (&to)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

// 16 bytes that nothing on this SM will read again.
__device__ __forceinline__ uint4 load_once(const void* from) {
  uint4 words;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(from));
  return words;
}

// Brings a byte's sector into L1, without waiting for it. Give the result to `keep_alive` later, or the load
// is dropped. The `prefetch` instruction does not merge its lanes' or its warps' requests, and so swamps one
// slice of L2.
__device__ __forceinline__ uint32_t prefetch_l1(const void* address) {
  return *static_cast<const uint8_t*>(address);
}

__device__ __forceinline__ void keep_alive(uint32_t byte) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, 0xA5; @p pmevent 0; }" ::"r"(byte));
}

__device__ __forceinline__ void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Unlike `fminf`, it keeps a NaN.
__device__ __forceinline__ float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ __forceinline__ float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// `__syncthreads` for warps that come from different places in the code.
__device__ __forceinline__ void sync_cta() { asm volatile("barrier.sync 0;" ::: "memory"); }

// The same for only `count` of the CTA's threads, at one of its named barriers, 1 to 15.
__device__ __forceinline__ void sync_named(int count, int barrier = 1) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(count) : "memory");
}

// The same, and whether `own` is true in any of them.
__device__ __forceinline__ bool any_at_named(int count, int barrier, bool own) {
  uint32_t any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; barrier.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(barrier), "r"(count), "r"(int{own})
      : "memory");
  return any;
}

// Words in global memory through which CTAs signal each other.

__device__ __forceinline__ uint32_t load_acquire(const uint32_t* from) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

// From L2, however recently this SM has read there.
template <class Word>
__device__ __forceinline__ Word load_relaxed(const void* from) {
  Word w;
  if constexpr (sizeof w == 16) {
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
                 : "l"(from));
  } else if constexpr (sizeof w == 8) {
    asm volatile("ld.relaxed.gpu.global.v2.u32 {%0, %1}, [%2];" : "=r"(w.x), "=r"(w.y) : "l"(from));
  } else if constexpr (sizeof w == 4) {
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(w) : "l"(from));
  } else {
    asm volatile("ld.relaxed.gpu.global.u16 %0, [%1];" : "=h"(w) : "l"(from));
  }
  return w;
}

__device__ __forceinline__ void store_relaxed(uint32_t* to, uint32_t value) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

__device__ __forceinline__ void increment_release(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ __forceinline__ void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

__device__ __forceinline__ uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

}  // namespace jax_nvfp4::ptx
