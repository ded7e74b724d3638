// How the warpgroup kernel's parts add up their segments, and write the result.
//
// Each class is made before the main loop where registers allow, and given the sums after it.
#pragma once

#include "matmul/ring.cuh"

namespace jax_nvfp4 {

// A place in an inbox of this CTA or of another in its cluster.
struct Letterbox {
  uint32_t address, barrier;

  Letterbox() = default;
  __device__ __forceinline__ Letterbox(bool clustered, int rank, uint32_t address_, uint32_t barrier_)
      : address(clustered ? ptx::in_cta(rank, address_) : address_), barrier(ptx::in_cta(rank, barrier_)) {
    ptx::hold(address), ptx::hold(barrier);
  }

  __device__ __forceinline__ void post(bool clustered, float4 sums) const {
    if (clustered) {
      ptx::send(address, sums, barrier);
    } else {
      *reinterpret_cast<float4*>(ptx::shared_pointer(address)) = sums;
    }
  }
};

// For `matmul`. Fragment i belongs to the part that has segment i % segments, whose inbox is
// [i / segments][segment][lane].
template <class Ring, int Fragments>
class FragmentExchange {
 public:
  static __device__ int expected_fragments(const Ring& ring) {
    const Divisor segments = ring.work.segments;
    return segments.quotient(4 * ring.blocks * Fragments - ring.segment + segments.value - 1) *
           segments.value;
  }

  __device__ __forceinline__ FragmentExchange(const Ring& ring, const NoHeads&, int n)
      : ring_(ring),
        n_(n),
        first_((4 * ring.team + ring.warp % 4) * Fragments),
        owned_(ring.work.segments.remainder(ring.segment +
                                            kMaxSegments * Fragments * ring.work.segments.value - first_)),
        inbox_(ring.inbox + (first_ + owned_ - ring.segment) * kFragmentBytes + 16 * ring.lane),
        outputs_(ring.p, n),
        destination_(destination(owned_)) {
    const WarpgroupWork& work = ring.work;
#pragma unroll
    for (int f = 0; f < Fragments; ++f) {
      const int owner = work.segments.remainder(first_ + f);
      const uint32_t to_part = (work.splitters.quotient(owner) - ring.part) * work.part_bytes;
      const uint32_t to =
          ring.inbox + to_part + (first_ + f - owner + ring.segment) * kFragmentBytes + 16 * ring.lane;
      boxes_[f] =
          Letterbox(work.cluster.value > 1, work.splitters.remainder(owner), to, ring.delivered() + to_part);
    }
    ptx::hold(owned_), ptx::hold(inbox_);
  }

  __device__ __forceinline__ void finish(const float4 (&sums)[Fragments], float lift) {
    const int segments = ring_.work.segments.value;
    const bool clustered = ring_.work.cluster.value > 1;
    float4 total[] = {sums[0]};
    if (segments > 1) {
#pragma unroll
      for (int f = 0; f < Fragments; ++f) boxes_[f].post(clustered, sums[f]);
      clustered ? ptx::barrier_wait(ring_.delivered(), 0) : ptx::sync_threads(ring_.consumers());
      if (owned_ >= Fragments) return;
      total[0] = add_segments(inbox_, kFragmentBytes, segments);
    } else if (Fragments > 1) {
      return store_all(ring_.p, outputs_, n_, ring_.columns, sums, lift);
    }
#pragma unroll 1
    while (true) {
      destination_.store(ring_.p, outputs_, total, lift);
      if (Fragments <= 2 || (owned_ += segments) >= Fragments) return;
      destination_ = destination(owned_);
      total[0] = add_segments(inbox_ += segments * kFragmentBytes, kFragmentBytes, segments);
    }
  }

 private:
  __device__ __forceinline__ Destination<1> destination(int fragment) const {
    return {ring_.p, n_, ring_.columns.first + 8 * fragment + int(ring_.lane % 4 * 2), ring_.columns.end};
  }

  const Ring& ring_;
  const int n_, first_;
  int owned_;  // which of the warp's own fragments it finishes next
  uint32_t inbox_;
  const Outputs outputs_;
  Destination<1> destination_;
  Letterbox boxes_[Fragments];
};

// For `fused_qkv`, where a cluster has one head. Pair i of columns belongs to the CTA of rank i % cluster,
// which gets a line for each segment. It lies in the inbox of that segment's part, at [i / cluster][segment %
// splitters]. The first part's barrier counts them all.
template <class Ring, int Fragments>
class HeadExchange {
 public:
  static __device__ int expected_fragments(const Ring& ring) {
    return owned_pairs(ring) * ring.work.head_blocks * ring.work.segments.value;
  }

  __device__ __forceinline__ HeadExchange(const Ring& ring, const Heads& heads, int n)
      : ring_(ring), heads_(heads) {
    const WarpgroupWork& work = ring.work;
    const uint32_t place = ring.inbox + 8 * (n & (heads.head_dim - 1));
#pragma unroll
    for (int f = 0; f < Fragments; ++f) {
      const int pair = 4 * f + ring.lane % 4,
                line = work.cluster.quotient(pair) * work.splitters.value + ring.splitter;
      boxes_[f] = Letterbox(work.cluster.value > 1, work.cluster.remainder(pair),
                            place + line * line_bytes(work.head_blocks),
                            ring.delivered() - ring.part * work.part_bytes);
    }
  }

  __device__ __forceinline__ void finish(const float4 (&sums)[Fragments], float lift) const {
    const WarpgroupWork& work = ring_.work;
    const Columns columns = ring_.columns;
    const bool clustered = work.cluster.value > 1;
#pragma unroll
    for (int f = 0; f < Fragments; ++f) {
      if (columns.first + 8 * f + ring_.lane % 4 * 2 < columns.end) boxes_[f].post(clustered, sums[f]);
    }

    const int slices = 8 * work.head_blocks, shift = __ffs(slices) - 1, count = owned_pairs(ring_);
    const int own = ring_.part * work.part_bytes, first_block = ring_.first_block & -work.head_blocks;
    int i = threadIdx.x >> shift;
    const auto wait = [&] {
      clustered ? ptx::barrier_wait(ring_.delivered() - own, 0) : ptx::sync_threads(ring_.consumers());
    };
    if (ptx::uniform(i) >= count) return wait();
    const StagedSlice slice(ring_.p, heads_, 8 * first_block + (threadIdx.x & (slices - 1)),
                            kBlockN * first_block);
    HeadSlice::Row rows[2];
    const auto fetch = [&] {
      slice.fetch_pair(rows, columns.first + 2 * (i * work.cluster.value + rank(ring_)), columns.end);
    };
    fetch();
    wait();
#pragma unroll 1
    while (true) {
      const int line = line_bytes(work.head_blocks);
      const uint32_t lines = ring_.inbox - own + min(i, count - 1) * work.splitters.value * line;
      float4 values[2][2];
      slice.project(values, work.segments.value, lift, [&](int s) {
        return lines + work.splitters.quotient(s) * work.part_bytes + work.splitters.remainder(s) * line;
      });
      slice.finish(rows, values);
      if (ptx::uniform(i += ring_.consumers() >> shift) >= count) return;
      fetch();
    }
  }

 private:
  static __device__ int rank(const Ring& ring) { return ring.work.cluster.remainder(blockIdx.x); }

  static __device__ int owned_pairs(const Ring& ring) {
    const int pairs = (ring.columns.end - ring.columns.first + 1) / 2;
    return ring.work.cluster.quotient(pairs - rank(ring) + ring.work.cluster.value - 1);
  }

  const Ring& ring_;
  const Heads& heads_;
  Letterbox boxes_[Fragments];
};

}  // namespace jax_nvfp4
