// How a CTA goes through a product, and how its producers fetch the weights.
//
// Consumer warp i computes a batch's unit i. The units are in *waves* of `wave_units`, and an entry of the
// ring has one chunk of each unit of a wave. The entries go wave by wave, and then chunk by chunk.
#pragma once

#include "experts/slots.cuh"
#include "resident/ring.cuh"

namespace jax_nvfp4::resident {

// For numbers up to 2^16, in a few instructions.
__device__ __forceinline__ int small_quotient(int a, int b) { return (a + 0.5f) * ptx::reciprocal(b); }

struct Unit {
  int part, tile;
  int row, slot;  // of `out`, and of the routing, for a stack
  int chunks;     // none, if the batch has no such unit
};

struct Batch {
  const ProductStage& s;
  int first_group, groups;
  bool is_last;

  // The CTA's `index`th.
  static __device__ __forceinline__ Batch of(const Stage& stage, int index) {
    const ProductStage& s = stage.product;
    const int before = index * s.batch_groups, left = s.groups - before;
    return {s, s.first_group + before, min(left, s.batch_groups), left <= s.batch_groups};
  }

  __device__ int units() const { return groups * s.parts; }
  __device__ int wave_of(int unit) const { return unit >> s.log_wave_units; }
  __device__ int in_wave(int unit) const { return unit & ((1 << s.log_wave_units) - 1); }
  __device__ int waves() const { return wave_of(units() - 1) + 1; }
  __device__ int most_chunks() const { return s.part_chunks.size(0); }

  // Groups go fastest, since their tiles are adjacent in memory.
  __device__ __forceinline__ Unit unit(int index) const {
    const int part = small_quotient(index, groups), group = first_group + index - part * groups;
    const int row = s.tiles.quotient(group);
    return {.part = part,
            .tile = group - row * s.tiles.value,
            .row = row,
            .slot = row * s.parts + part,
            .chunks = part < s.parts ? s.part_chunks.size(part) : 0};
  }

  // Of a stack's unit. One that is not routed multiplies by the first weight, and drops the result.
  __device__ __forceinline__ int id_of(const Unit& unit) const {
    if (unit.chunks == 0) return -1;
    return s.chooser != kNoStage ? control().ids[unit.slot] : s.routing.ids[unit.slot];
  }
  __device__ int weight_of(int id) const { return experts::is_routed(id, s.routing.experts) ? id : 0; }
};

// Lane i looks after unit i. The tiles of a block are adjacent, so one copy takes a *run* of up to four
// units.
__device__ __forceinline__ void fetch_batch(const Stage& stage, const Batch& batch, RingWriter& ring) {
  const ProductStage& s = stage.product;
  const Unit unit = batch.unit(lane());
  const int tile_bytes = s.tile_bytes, block_bytes = kTilesPerBlock * tile_bytes,
            wave_units = 1 << s.log_wave_units;
  const int in_wave = batch.in_wave(lane()), own_wave = batch.wave_of(lane());
  const bool follows = __shfl_up_sync(ptx::kAllLanes, unit.slot, 1) == unit.slot;  // the unit before it
  const bool starts_run = !follows || in_wave == 0 || unit.tile % kTilesPerBlock == 0 || unit.chunks == 0;
  const int run_bytes = __ffs(__ballot_sync(ptx::kAllLanes, starts_run) >> lane() >> 1) * tile_bytes;
  const uint64_t policy = ptx::cache_policy(/*once=*/true);
  const int chunks = batch.most_chunks(), waves = batch.waves();
  const uint32_t blocks = ceil_div(s.p.n, kBlockN) * s.chunks;  // of a weight
  const bool has_large_experts = s.routing.ids && blocks * block_bytes > kLargeExpertBytes;
  const Depth depth = Depth::of(min(wave_units, batch.units()) * tile_bytes, /*always_urgent=*/s.routing.ids,
                                has_large_experts ? kUrgentBytesOfLargeExperts : kUrgentBytes);

  const int first_chunk = s.routing.ids ? 0 : s.part_chunks.first(unit.part);
  const uint8_t* from = s.p.w.packed + unit.tile % kTilesPerBlock * tile_bytes +
                        uint64_t{uint32_t(unit.tile / kTilesPerBlock * s.chunks + first_chunk)} * block_bytes;
  if (lane() == 0) prefetch_share(s.p.norm.gain, s.p.k);
  if (s.routing.ids) {
    if (s.chooser != kNoStage) wait_for(stage_at(s.chooser).finished);
    wait_until_done(stage.before_fetch);
    from += uint64_t{batch.weight_of(batch.id_of(unit)) * blocks} * block_bytes;
  }

#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk, from += block_bytes) {
#pragma unroll 1
    for (int wave = 0; wave < waves; ++wave) {
      const bool is_read = own_wave == wave && chunk < unit.chunks;
      const int tiles = __popc(__ballot_sync(ptx::kAllLanes, is_read));  // of the wave's first units
      if (!ring.place(tiles * tile_bytes)) continue;
      const uint32_t entry = ring.open(depth);
      if constexpr (kHasBulkCopies) {
        if (is_read && starts_run)
          ptx::tma_load_bytes(entry + in_wave * tile_bytes, from, run_bytes, ring.full(), policy);
        if (lane() == 0) ptx::mbarrier_arrive_expect(ring.full(), tiles * tile_bytes);
      } else {
#pragma unroll 1
        for (int i = 0; i < tiles; ++i) {
          const auto* const tile = reinterpret_cast<const uint8_t*>(
              __shfl_sync(ptx::kAllLanes, uintptr_t(from), wave * wave_units + i));
          for (int at = 16 * lane(); at < tile_bytes; at += 16 * 32) {
            ptx::cp_async(true, entry + i * tile_bytes + at, tile + at);
          }
        }
        ring.close();
      }
    }
  }
}

__device__ __forceinline__ void fetch_weights(const Stage& stage, RingWriter& ring) {
#pragma unroll 1
  for (int index = 0;; ++index) {
    const Batch batch = Batch::of(stage, index);
    fetch_batch(stage, batch, ring);
    if (batch.is_last) return;
  }
}

}  // namespace jax_nvfp4::resident
