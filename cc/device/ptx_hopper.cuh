// One small wrapper per PTX instruction that came with sm_90: more for mbarriers, TMA and clusters.
#pragma once

#include <cuda.h>

#include "device/ptx.cuh"

namespace jax_nvfp4::ptx {

// True in one lane of the warp, in a way that lets the compiler use its uniform registers there.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Lets TMA and the cluster's other CTAs see the mbarriers that this thread has initialized.
__device__ __forceinline__ void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Lets `wgmma` and TMA see what this thread has stored in shared memory. It also keeps TMA's later writes
// from overtaking the thread's loads, which an arrival on an mbarrier does not wait for.
__device__ __forceinline__ void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void mbarrier_arrive(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Arrives, and makes the phase wait for `bytes` of asynchronous writes as well.
__device__ __forceinline__ void mbarrier_arrive_expect(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// TMA. A load counts its bytes on `barrier`.

__device__ __forceinline__ void tma_load_bytes(uint32_t to, const void* from, uint32_t bytes,
                                               uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void prefetch_l2_bytes(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

__device__ __forceinline__ void tma_load_box(uint32_t to, const CUtensorMap* map, int x, int y,
                                             uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
      "[%4];" ::"r"(to),
      "l"(map), "r"(x), "r"(y), "r"(barrier)
      : "memory");
}

// Returns when the box has been read. What lies outside the tensor is not written.
__device__ __forceinline__ void tma_store_box(const CUtensorMap* map, int x, int y, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
      "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::"l"(map),
      "r"(x), "r"(y), "r"(from)
      : "memory");
}

// Until this thread's boxes are in global memory.
__device__ __forceinline__ void tma_wait_for_stores() {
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

// Clusters, and their distributed shared memory.

__device__ __forceinline__ void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same as `cluster_arrive`, and the other CTAs then see this thread's writes to shared memory.
__device__ __forceinline__ void cluster_release() {
  asm volatile("barrier.cluster.arrive.release;" ::: "memory");
}

// A shared address, in the cluster's CTA `rank`.
__device__ __forceinline__ uint32_t map_to_cta(int rank, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// These take addresses from `map_to_cta`.

__device__ __forceinline__ float4 load_from_cluster(uint32_t from) {
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(from)
               : "memory");
  return v;
}

// The barrier counts the bytes.
__device__ __forceinline__ void store_async(uint32_t to, float4 value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
          to),
      "r"(barrier), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
      : "memory");
}

__device__ __forceinline__ void mbarrier_arrive_cluster_if(uint32_t wanted, uint32_t barrier,
                                                           uint32_t arrivals) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%1], %2; }" ::"r"(
          wanted),
      "r"(barrier), "r"(arrivals)
      : "memory");
}

// `tma_load_box` to the same place in both CTAs of a cluster, each of whose barriers counts it.
__device__ __forceinline__ void tma_multicast_box(uint32_t to, const CUtensorMap* map, int x, int y,
                                                  uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
      "[%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(map), "r"(x), "r"(y), "r"(barrier), "h"(uint16_t{3})
      : "memory");
}

}  // namespace jax_nvfp4::ptx
