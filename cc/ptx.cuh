// One small wrapper per instruction, the tensor cores' aside. Shared memory goes by 32-bit address.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace jax_nvfp4::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ uint8_t* shared_pointer(uint32_t address) {
  return static_cast<uint8_t*>(__cvta_shared_to_generic(address));
}

// A value that is the same in every lane, in a form that lets the compiler know it.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(0xFFFFFFFF, value, 0); }

// Keeps a global address in registers, where the compiler would work it out again in every turn of a loop.
template <class Pointer>
__device__ __forceinline__ void keep(Pointer*& pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
}

// Makes the compiler work a value out here, and not where it is used.
template <class Word>
__device__ __forceinline__ void hold(Word& word) {
  asm volatile("" : "+r"(word));
}

// sm_80 and later.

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

// Writes 16 bytes if `wanted`: the first `bytes` are read, and the rest are zeros.
__device__ __forceinline__ void copy16(bool wanted, uint32_t to, const void* from, int bytes = 16) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p cp.async.cg.shared.global [%1], [%2], 16, %3; }" ::"r"(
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

// 16 bytes, as a part of 128 bytes that are all read.
__device__ __forceinline__ void copy16(uint32_t to, const void* from, uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "l"(policy)
               : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
__device__ __forceinline__ void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&to)[4], uint32_t row) {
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

// Brings a byte's sector into L1, without waiting for it. Give the result to `discard`, or the load is
// dropped. The `prefetch` instruction does not merge its lanes' or its warps' requests, and so swamps one
// slice of L2.
__device__ __forceinline__ uint32_t touch(const void* address) {
  return *static_cast<const uint8_t*>(address);
}

__device__ __forceinline__ void discard(uint32_t byte) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, 0xA5; @p pmevent 0; }" ::"r"(byte));
}

__device__ __forceinline__ float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float inverse_root(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// `__syncthreads` for warps that come from different places in the code.
__device__ __forceinline__ void sync_cta() { asm volatile("barrier.sync 0;" ::: "memory"); }

// The same for only `count` of the CTA's threads, at one of its barriers 1 to 15.
__device__ __forceinline__ void sync_threads(int count, int barrier = 1) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(count) : "memory");
}

// Programmatic dependent launch. Both do nothing in an ordinary launch, or before sm_90.

// Only if the next one is ours: `queue.h` says why.
__device__ __forceinline__ void let_next_kernel_start(bool followed) {
#if __CUDA_ARCH__ >= 900
  if (followed) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// sm_90 and later.

__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

__device__ __forceinline__ void barrier_init(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Lets `wgmma` and the copy engine see what this thread has stored in shared memory.
__device__ __forceinline__ void publish_to_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and makes the phase wait for `bytes` of asynchronous writes as well.
__device__ __forceinline__ void barrier_expect(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void barrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }" ::"r"(
          barrier),
      "r"(parity)
      : "memory");
}

__device__ __forceinline__ void copy_bulk(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier,
                                          uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

__device__ __forceinline__ void copy_box(uint32_t to, const CUtensorMap* map, int x, int y,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
      "[%4];" ::"r"(to),
      "l"(map), "r"(x), "r"(y), "r"(barrier)
      : "memory");
}

// Returns when the box has been read. What lies outside the tensor is not written.
__device__ __forceinline__ void store_box(const CUtensorMap* map, int x, int y, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
      "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::"l"(map),
      "r"(x), "r"(y), "r"(from)
      : "memory");
}

// Until this thread's boxes are in global memory.
__device__ __forceinline__ void wait_for_stored_boxes() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// Sets a whole warpgroup's registers per thread. sm_90a only.
template <int Count>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

__device__ __forceinline__ void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// A shared address, in the cluster's CTA `rank`.
__device__ __forceinline__ uint32_t in_cta(int rank, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// These two take addresses from `in_cta`. The barrier counts the bytes.
__device__ __forceinline__ void send(uint32_t to, float4 value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
          to),
      "r"(barrier), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
      : "memory");
}

__device__ __forceinline__ void barrier_arrive_in_cluster(uint32_t wanted, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%1]; }" ::"r"(wanted),
      "r"(barrier)
      : "memory");
}

// `copy_box` to the same place in both CTAs of a cluster, each of whose barriers counts it.
__device__ __forceinline__ void copy_box_to_both(uint32_t to, const CUtensorMap* map, int x, int y,
                                                 uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
      "[%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(map), "r"(x), "r"(y), "r"(barrier), "h"(uint16_t{3})
      : "memory");
}

}  // namespace jax_nvfp4::ptx
