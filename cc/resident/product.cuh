// The consumers' side of a product. The main loop and the epilogue are those of the portable kernels.
#pragma once

#include "formats/policies.cuh"
#include "matmul/portable/main_loop.cuh"
#include "resident/activations.cuh"
#include "resident/finish.cuh"

namespace jax_nvfp4::resident {

// Where a unit's next chunk is, and how far it is to the one after.
struct Cursor {
  uint32_t entry, waves;
  uint32_t in_entry;  // the offset of its tile
  uint32_t row;       // the shared address at which the lane points `ldmatrix`
};

// Three warps to a scheduler hide little latency. So the inner loop has no branch but its own: it looks for
// the next chunk while it multiplies this one, reads it ahead if there are the registers, and leaves if it
// was not there. `after` is the entry that the warp will need after these chunks.
template <class Format>
__device__ __forceinline__ void multiply_chunks(FragC (&sums)[1][1], Cursor at, int chunks, uint32_t after) {
  constexpr bool kReadsAhead = Format::Tile::kCodeBits <= 6 && Format::kScaleSteps == 0;
  int own_lane = lane();
  ptx::pin(own_lane);  // or every format's offsets would be worked out ahead, and take up registers
  typename Format::Tile packed[2][1];
  uint32_t tile = 0;

  // It returns whether the next chunk is there.
  const auto multiply = [&](auto& own, auto& ahead) {
    const bool is_last = --chunks == 0;
    at.entry = is_last ? after : at.entry + at.waves;
    bool goes_on = false;
    const auto load = [&](int step) {
      if (step == 0 && !kReadsAhead) own[0].load(ptx::shared_pointer(tile), own_lane);
      if (step == 1) {
        goes_on = has_arrived(at.entry) & !is_last;
        const uint32_t next_tile = address_of(at.entry) + at.in_entry;
        tile = goes_on ? next_tile : tile;
      }
      if (step == kSteps / 2) {
        if constexpr (kReadsAhead) ahead[0].load(ptx::shared_pointer(tile), own_lane);
        release_before(at.entry);
      }
    };
    multiply_steps<Format>(sums, own, load, [&](int) { return at.row; }, [](int) {});
    at.row += kChunkRowBytes;
    return goes_on;
  };

#pragma unroll 1
  do {
    tile = wait_for_entry(at.entry) + at.in_entry;
    if constexpr (kReadsAhead) {
      packed[0][0].load(ptx::shared_pointer(tile), own_lane);
#pragma unroll 1
      while (multiply(packed[0], packed[1]) && multiply(packed[1], packed[0])) continue;
    } else {
#pragma unroll 1
      while (multiply(packed[0], packed[0])) continue;
    }
  } while (chunks > 0);
}

// Leaves the sums of this warp's unit in `Control::sums`. Every instruction here is one for each of 16 warps,
// and most lie between one stage's last result and the next one's first, so whatever can wait is in
// `finish.cuh`.
__device__ __forceinline__ void multiply_batch(int index, const Batch& batch, bool has_activations) {
  const ProductStage& s = batch.s;
  const Unit unit = batch.unit(threadIdx.y);
  const int policy = s.policy, most_chunks = batch.most_chunks(), slab_chunks = s.slab_chunks;
  const uint32_t first_entry = next_entry(threadIdx.y), waves = batch.waves(),
                 end = first_entry + most_chunks * waves;
  Cursor at = {.entry = first_entry + batch.wave_of(threadIdx.y),
               .waves = waves,
               .in_entry = uint32_t(batch.in_wave(threadIdx.y) * s.tile_bytes),
               .row = workspace() + lane() / 8 * 16};
  release_before(unit.chunks ? at.entry : end);

  // The fragment's rows that do not exist repeat one that does.
  if (s.routing.ids) {
    const int terms = 1 + s.p.two_terms;
    at.row += (s.routing.slots_per_input.quotient(unit.slot) * terms + (lane() & (terms - 1))) * s.row_bytes;
  } else {
    const int first_chunk = slab_chunks ? unit.part * slab_chunks : s.part_chunks.first(unit.part);
    at.row += min(lane() % 8, s.rows.value - 1) * s.row_bytes + first_chunk * kChunkRowBytes;
  }
  const uint32_t calm_from = batch.is_last ? end - kCalmChunks * waves : end + 1;
  has_activations ? wait_until_done(stage_at(index).before_operands) : load_activations(index);

  FragC sums[1][1] = {};
  int left = unit.chunks;
#pragma unroll 1
  for (int slab = 1;; ++slab) {
    ptx::cp_async_wait<0>();
    sync_consumers();
    urgent_until() = calm_from;
    const bool is_last = slab_chunks == 0 || slab * slab_chunks >= most_chunks;
    if (!is_last) [[unlikely]]
      copy_activations(s, slab);
    const int chunks = is_last ? left : min(left, slab_chunks);
    const uint32_t after = chunks < left ? at.entry + chunks * waves : end;
    if (chunks > 0)
      Policies::with(policy, [&]<class Format>() { multiply_chunks<Format>(sums, at, chunks, after); });
    if (is_last) break;
    left -= chunks;
    at.entry = after;
    at.row += slab % 2 ? s.slab_bytes() : -s.slab_bytes();
  }
  unit_sums(threadIdx.y)[lane()] = sums[0][0];
}

// Runs products for as long as they follow each other, and returns the stage that comes then. A warp that
// finishes none of a batch's results goes straight on, since the sums are not in the workspace.
static __device__ __noinline__ int run_products(int index) {
  int batch_index = 0;
  const ProductStage& first = stage_at(index).product;
  int source =
      has_long_norm(first) ? first.source : kNoStage;  // of the activations that are in the workspace
#pragma unroll 1
  while (true) {
    Stage& stage = stage_at(index);
    const ProductStage& s = stage.product;
    const Batch batch = Batch::of(stage, batch_index);
    const bool finishes = first_finisher() < s.finishers, has_activations = source == s.source;
    const int next = stage.next;
    const bool goes_on = s.goes_on;
    source = s.slab_chunks ? kNoStage : s.source;
    multiply_batch(index, batch, has_activations);
    if (!finishes) {
      sync_consumers();
    } else {
      s.routing.ids ? finish_slots(index, batch_index) : finish_dense(index, batch_index);
    }
    ++batch_index;
    if (!batch.is_last) continue;
    arrive_as_warp(stage.finished);
    if (!goes_on) return next;
    index = next;
    batch_index = 0;
  }
}

}  // namespace jax_nvfp4::resident
