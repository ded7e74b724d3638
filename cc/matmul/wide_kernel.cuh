// The `wgmma` kernel for many rows, on sm_90a. It computes the segments of K one after another, and keeps a
// running total, which gives the bits that adding them at the end does.
//
// A CTA stays on its SM and takes tile after tile of up to 128 outputs by `Width` columns. Its producer runs
// ahead into the next tile while the two warpgroups store the last. Shared memory is
//
//   activations [stages][2 halves] | weights [stages][teams] | lines, for `fused_qkv` | barriers
//
// and each half of a stage has its own barriers, since only two or three whole stages fit. Two CTAs with
// adjacent outputs may be a cluster, in which each copies half of the activations to both.
#pragma once

#include "matmul/heads.cuh"
#include "matmul/main_loop.cuh"

namespace jax_nvfp4 {

struct WideWork {
  Runs segment_chunks;
  int segments, chunks, stages, teams, sharers;
  int groups, column_blocks, tiles;
  int staging_bytes;
};

template <int TileBytes, int Width>
struct WideRing {
  static constexpr int kBlockBytes = kTilesPerBlock * TileBytes, kBoxBytes = Width * kChunkRowBytes / 2;
  static_assert(kBoxBytes % kSwizzleBytes == 0);

  const WideWork& work;
  const uint32_t boxes;
  const uint32_t weights = boxes + work.stages * 2 * kBoxBytes;
  const uint32_t lines = weights + work.stages * work.teams * kBlockBytes;
  const uint32_t barriers = lines + work.staging_bytes;
  int stage = 0, parity = 0;

  __device__ uint32_t filled(int box) const { return barriers + 8 * box; }
  __device__ uint32_t drained(int box) const { return barriers + 8 * (kMaxStages + box); }

  // A consumer's cursor, for `consume`.
  __device__ void wait(int half) const { ptx::barrier_wait(filled(2 * stage + half), parity); }
  __device__ uint32_t tile() const {
    return weights + stage * work.teams * kBlockBytes + threadIdx.x / 32 * TileBytes;
  }
  __device__ uint32_t activations(int half) const {
    return (boxes & 0x3FFFF) / 16 + (2 * stage + half) * (kBoxBytes / 16);
  }
  __device__ void release(int half) const {
    const int box = half ? 2 * stage : 2 * (stage ? stage : work.stages) - 1;
    __syncwarp();  // so that one lane may speak for the others' reads
    if (threadIdx.x % 32 > 0) return;
    ptx::barrier_arrive(drained(box));
    if (work.sharers > 1) ptx::barrier_arrive_in_cluster(ptx::in_cta(1 - blockIdx.x % 2, drained(box)));
  }
  __device__ void advance() {
    if (++stage == work.stages) stage = 0, parity ^= 1;
  }
};

// Tiles go through bands of a few column blocks, so that those in flight share their operands in L2.
struct WideTile {
  int first_block, column_block;

  // The sharers of a tile have adjacent indices.
  __device__ __forceinline__ WideTile(const WideWork& work, int index) {
    constexpr int kBand = 12;
    const int tile = index >> (work.sharers - 1), band = tile / (kBand * work.groups),
              within = tile - band * kBand * work.groups;
    const int across = min(kBand, work.column_blocks - band * kBand);
    first_block = (within / across * work.sharers + (index & (work.sharers - 1))) * work.teams;
    column_block = band * kBand + within % across;
  }
};

template <int TileBytes, int Width, class MaybeHeads>
__device__ __forceinline__ void produce_tiles(WideRing<TileBytes, Width> ring, const Params& p,
                                              const MaybeHeads& heads, const CUtensorMap* x) {
  const WideWork& work = ring.work;
  const uint64_t policy = ptx::cache_policy(work.column_blocks == 1);
#pragma unroll 1
  for (int index = blockIdx.x; index < work.tiles; index += gridDim.x) {
    const WideTile tile(work, index);
    const int own = blockIdx.x % 2 * p.span / 2;  // of the columns that a sharer copies
    const uint8_t* from[kWideTeams];              // a block past the last repeats it, and is not stored
#pragma unroll
    for (int team = 0; team < kWideTeams; ++team) {
      from[team] = block_address(p, heads, min(tile.first_block + team, (p.n - 1) / kBlockN), work.chunks,
                                 ring.kBlockBytes);
    }
#pragma unroll 1
    for (int c = 0; c < work.chunks; ++c, ring.advance()) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int box = 2 * ring.stage + half;
        ptx::barrier_wait(ring.drained(box), ring.parity ^ 1);
        ptx::barrier_expect(ring.filled(box),
                            p.span * kChunkRowBytes / 2 + (half ? 0 : work.teams * ring.kBlockBytes));
#pragma unroll
        for (int team = 0; team < kWideTeams && half == 0; ++team) {
          if (team < work.teams) {
            ptx::copy_bulk(ring.weights + (ring.stage * work.teams + team) * ring.kBlockBytes, from[team],
                           ring.kBlockBytes, ring.filled(box), policy);
          }
          from[team] += ring.kBlockBytes;
        }
        const int k = c * kChunkK + half * kChunkK / 2, column = tile.column_block * p.span;
        if (work.sharers == 1) {
          ptx::copy_box(ring.boxes + box * ring.kBoxBytes, x, k, column, ring.filled(box));
        } else {
          ptx::copy_box_to_both(ring.boxes + box * ring.kBoxBytes + own * kChunkRowBytes / 2, x, k,
                                column + own, ring.filled(box));
        }
      }
    }
  }
  // A CTA must outlive the other's arrivals at its barriers.
#pragma unroll 1
  for (int i = 0; i < work.stages && work.sharers > 1; ++i, ring.advance()) {
    for (int half = 0; half < 2; ++half)
      ptx::barrier_wait(ring.drained(2 * ring.stage + half), ring.parity ^ 1);
  }
}

// A tile's heads go through shared memory, `kStagedColumns` at a time.
template <int Fragments>
__device__ __forceinline__ void finish_heads(const Params& p, const Heads& heads, const WideTile& tile,
                                             int teams, uint32_t lines, const float4 (&sums)[Fragments],
                                             float lift) {
  static_assert(kStagedColumns == 2 * 16, "a thread takes one pair");
  constexpr int kStaged = kStagedColumns / 8;
  const int line = line_bytes(teams), pair = threadIdx.x / 8 >> (teams - 1);
  const StagedSlice slice(p, heads, 8 * tile.first_block + (threadIdx.x & (8 * teams - 1)),
                          kBlockN * tile.first_block);
  const Columns columns(p, tile.column_block);
  const uint32_t own = lines + threadIdx.x % 4 * line + threadIdx.x / 4 * 16;
#pragma unroll 1
  for (int first = 0; columns.first + 8 * first < columns.end; first += kStaged) {
    HeadSlice::Row rows[2];
    slice.fetch_pair(rows, columns.first + 8 * first + 2 * pair, columns.end);
    ptx::sync_threads(128 * teams);
#pragma unroll
    for (int f = 0; f < Fragments; ++f) {
      ptx::store_shared_if(first == f / kStaged * kStaged, own + f % kStaged * 4 * line, sums[f]);
    }
    ptx::sync_threads(128 * teams);
    float4 values[2][2];
    slice.project(values, 1, lift, [&](int) { return lines + pair * line; });
    slice.finish(rows, values);
  }
}

// Launched with a CTA per SM. The widest has no registers for a total, and takes one segment only.
template <class Format, int Width, bool Fused>
__global__ void __launch_bounds__(128 * (kWideTeams + 1), 1)
    wide_kernel(const __grid_constant__ Params p, const __grid_constant__ WideWork work,
                const __grid_constant__ CUtensorMap x, const __grid_constant__ HeadsIf<Fused> heads) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kFragments = Width / 8;
  constexpr bool kTotal = Width <= kWidestTotal;
  extern __shared__ __align__(kSwizzleBytes) uint8_t shared[];
  WideRing<Format::Tile::kBytes, Width> ring{work, uint32_t(ptx::uniform(ptx::shared_address(shared)))};
  const int team = ptx::uniform(threadIdx.x / 128);
  ptx::let_next_kernel_start();
  if (threadIdx.x < 2 * work.stages) {
    ptx::prefetch_map(&x);
    ptx::barrier_init(ring.filled(threadIdx.x), 1);
    ptx::barrier_init(ring.drained(threadIdx.x), 4 * work.teams * work.sharers);
    ptx::publish_barriers();
  }
  __syncthreads();
  if (work.sharers > 1) ptx::cluster_arrive(), ptx::cluster_wait();
  ptx::wait_for_previous_kernel();

  if (team == kWideTeams) {
    ptx::give_up_registers<24>();
    if (ptx::uniform(threadIdx.x / 32) % 4 == 0 && ptx::elect_one()) produce_tiles(ring, p, heads, &x);
  } else {
    ptx::take_registers<240>();
    if (team >= work.teams) return;
#pragma unroll 1
    for (int index = blockIdx.x; index < work.tiles; index += gridDim.x) {
      float4 total[kFragments];
#pragma unroll
      for (float4& fragment : total) fragment = {kNothing, kNothing, kNothing, kNothing};
#pragma unroll 1
      for (int segment = 0; segment < (kTotal ? work.segments : 1); ++segment) {
        float4 sums[kFragments] = {};
        consume<Format, Width == kWidestTotal, false>(ring, work.segment_chunks.size(segment), sums);
        ring.release(0);
#pragma unroll
        for (int f = 0; f < kFragments; ++f) total[f] = kTotal ? add(total[f], sums[f]) : sums[f];
      }

      const WideTile tile(work, index);
      if constexpr (Fused) {
        finish_heads(p, heads, tile, work.teams, ring.lines, total, Format::kLift);
      } else {
        const int n = tile.first_block * kBlockN + threadIdx.x / 4 * 2;
        store_all(p, Outputs(p, n), n, Columns(p, tile.column_block), total, Format::kLift);
      }
    }
  }
#else
  __trap();  // the plan picks this kernel only where the sm_90a code is loaded
#endif
}

}  // namespace jax_nvfp4
