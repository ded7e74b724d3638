// The wide kernel's tiles, its shared memory, and the producer that fills it:
//
//   activations [stages][2 halves] | weights [stages][2 teams] | inbox | barriers
//
// Each half of a stage has its own barriers, since only two or three whole stages fit. After a tile's last
// chunk, one stage may go round without a chunk, and carry the tile's outputs.
#pragma once

#include "matmul/heads.cuh"

namespace jax_nvfp4 {

struct WideWork {
  Runs segment_chunks;
  int segments, chunks, stages;
  int sharers, splitters, cluster;
  int groups, column_blocks;
  int first_halved, tiles;  // counting each CTA's share of a tile as one
  int inbox_bytes;
  bool staged;

  __device__ int teams_of(int index) const { return index < first_halved ? kWideTeams : 1; }
  __device__ int rank() const { return blockIdx.x & (cluster - 1); }
  __device__ int first_segment() const { return blockIdx.x & (splitters - 1); }
};

// Their boxes are 64 inputs, or a team's outputs, by a CTA's columns.
struct WideMaps {
  CUtensorMap x, out, residual;
};

// Tiles go through bands of a few column blocks, so that those in flight share their operands in L2. The CTAs
// of a cluster have adjacent indices.
struct WideTile {
  int first_block, column_block, teams;

  __device__ __forceinline__ WideTile(const WideWork& work, int index) {
    constexpr int kBand = 12;
    const int shift = work.cluster - 1, half = max(index - work.first_halved, 0) >> shift;
    const int tile = (min(index, work.first_halved) >> shift) + half / 2;
    const int band = tile / (kBand * work.groups), within = tile - band * kBand * work.groups;
    const int across = min(kBand, work.column_blocks - band * kBand);
    teams = work.teams_of(index);
    first_block =
        (within / across * kWideTeams + half % 2) * work.sharers + (index & (work.sharers - 1)) * teams;
    column_block = band * kBand + within % across;
  }

  // Whether this CTA ends up with a team's sums.
  __device__ bool finishes(const WideWork& work, int team) const {
    return work.splitters > 1 ? team == work.rank() : team < teams;
  }
};

template <int TileBytes, int Width>
struct WideRing {
  static constexpr int kBlockBytes = kTilesPerBlock * TileBytes, kBoxBytes = Width * kChunkRowBytes / 2;
  static_assert(kBoxBytes % kSwizzleBytes == 0);

  const WideWork& work;
  const uint32_t boxes;
  const uint32_t weights = boxes + work.stages * 2 * kBoxBytes;
  const uint32_t inbox = weights + work.stages * kWideTeams * kBlockBytes;
  const uint32_t barriers = inbox + work.inbox_bytes;
  int stage = 0, parity = 0;
  uint32_t voice = 0, speaks = 0;  // where a lane arrives when its warp releases a box, and whether it does

  __device__ uint32_t filled(int box) const { return barriers + 8 * box; }
  __device__ uint32_t drained(int box) const { return barriers + 8 * (kMaxStages + box); }
  __device__ uint32_t inbox_filled() const { return barriers + 8 * 2 * kMaxStages; }
  __device__ uint32_t outbox_drained() const { return inbox_filled() + 8; }
  __device__ uint32_t box(int half) const { return boxes + (2 * stage + half) * kBoxBytes; }

  // From now on, this warp's releases count for so many warps.
  __device__ void speak_for(int warps) {
    voice = ptx::in_cta(work.rank() ^ (threadIdx.x & (work.sharers - 1)), drained(0));
    speaks = threadIdx.x % 32 < warps * work.sharers;
    ptx::hold(voice), ptx::hold(speaks);
  }
  __device__ void drain(int box) const {
    __syncwarp();  // so that a few lanes may speak for the others' reads
    ptx::barrier_arrive_in_cluster(speaks, voice + 8 * box);
  }
  __device__ void drain_stage() const { drain(2 * stage), drain(2 * stage + 1); }

  // A consumer's cursor, for `consume`.
  __device__ void wait(int half) const { ptx::barrier_wait(filled(2 * stage + half), parity); }
  __device__ uint32_t tile() const {
    return weights + stage * kWideTeams * kBlockBytes + threadIdx.x / 32 * TileBytes;
  }
  __device__ uint32_t activations(int half) const {
    return (boxes & 0x3FFFF) / 16 + (2 * stage + half) * (kBoxBytes / 16);
  }
  __device__ void release(int half) const { drain(half ? 2 * stage : 2 * (stage ? stage : work.stages) - 1); }
  __device__ void advance() {
    if (++stage == work.stages) stage = 0, parity ^= 1;
  }

  // The rest is one producing thread's.
  template <class MaybeHeads>
  __device__ __forceinline__ void produce(const Params& p, const MaybeHeads& heads, const WideMaps& maps) {
#pragma unroll 1
    for (int index = blockIdx.x; index < work.tiles; index += gridDim.x) {
      const WideTile tile(work, index);
#pragma unroll 1
      for (int segment = work.first_segment(); segment < work.segments; segment += work.splitters)
        copy_segment(p, heads, &maps.x, tile, segment);
      if (work.staged) lend_stage(p, &maps.residual, tile);
    }
    // A CTA must outlive the other's arrivals at its barriers.
#pragma unroll 1
    for (int i = 0; i < work.stages && work.sharers > 1; ++i, advance()) claim(0), claim(1);
  }

  // Waits until a half of the stage is free, and returns the barrier that tells of its filling.
  __device__ __forceinline__ uint32_t claim(int half) const {
    ptx::barrier_wait(drained(2 * stage + half), parity ^ 1);
    return filled(2 * stage + half);
  }

  template <class MaybeHeads>
  __device__ __forceinline__ void copy_segment(const Params& p, const MaybeHeads& heads, const CUtensorMap* x,
                                               const WideTile& tile, int segment) {
    const uint64_t policy = ptx::cache_policy(work.column_blocks == 1);
    const int first = work.segment_chunks.first(segment), end = first + work.segment_chunks.size(segment);
    const int own = work.rank() * p.span / 2;  // of the columns that a sharer copies
    const uint8_t* from[kWideTeams];           // a block past the last repeats it, and is not stored
#pragma unroll
    for (int team = 0; team < kWideTeams; ++team) {
      const int block = min(tile.first_block + team, (p.n - 1) / kBlockN);
      from[team] = block_address(p, heads, block, work.chunks, kBlockBytes) + int64_t{first} * kBlockBytes;
    }
#pragma unroll 1
    for (int c = first; c < end; ++c, advance()) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t barrier = claim(half);
        ptx::barrier_expect(barrier, p.span * kChunkRowBytes / 2 + (half ? 0 : tile.teams * kBlockBytes));
#pragma unroll
        for (int team = 0; team < kWideTeams && half == 0; ++team) {
          const uint32_t to = weights + (stage * kWideTeams + team) * kBlockBytes;
          if (team < tile.teams) ptx::copy_bulk(to, from[team], kBlockBytes, barrier, policy);
          from[team] += kBlockBytes;
        }
        const int k = c * kChunkK + half * kChunkK / 2, column = tile.column_block * p.span;
        if (work.sharers == 1) {
          ptx::copy_box(box(half), x, k, column, barrier);
        } else {
          ptx::copy_box_to_both(box(half) + own * kChunkRowBytes / 2, x, k, column + own, barrier);
        }
      }
    }
  }

  // Each team gets a half for its outputs, which holds their residual if there is one.
  __device__ __forceinline__ void lend_stage(const Params& p, const CUtensorMap* residual,
                                             const WideTile& tile) {
#pragma unroll 1
    for (int team = 0; team < kWideTeams; ++team) {
      const uint32_t barrier = claim(team);
      const bool copies = p.residual && tile.finishes(work, team);
      ptx::barrier_expect(barrier, copies * p.span * kChunkRowBytes / 2);
      if (copies) {
        ptx::copy_box(box(team), residual, (tile.first_block + team) * kBlockN, tile.column_block * p.span,
                      barrier);
      }
    }
    advance();
  }
};

}  // namespace jax_nvfp4
