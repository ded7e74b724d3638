// `expert_matmul` for a single token, where time goes to latency and no two rows share a weight.
//
// Nothing is grouped: a warp multiplies one slot's row by one weight tile's outputs, through a ring of its
// own. With gates, a CTA's warps are one token's slots, so it adds them up itself and saves a launch.
#pragma once

#include "device/pdl.cuh"
#include "experts/slots.cuh"
#include "matmul/portable/main_loop.cuh"
#include "matmul/weights.cuh"

namespace jax_nvfp4::experts {

// A warp's sums over all of K, whose first row is the slot's. The caller may not yet have waited for the
// kernel before. `ring` is the warp's shared memory, where a stage is a weight tile and then a chunk of each
// term.
template <class Format, class Waited>
__device__ __forceinline__ FragC multiply_slot(const MatmulParams& p, const Routing& routing, int slot,
                                               int expert, int tile, uint32_t ring, Waited waited) {
  constexpr int kTileBytes = Format::Tile::kBytes, kBlockBytes = kTilesPerBlock * kTileBytes;
  constexpr int kStages = slot_stages(kTraitsOf<Format>);
  const int lane = threadIdx.x, chunks = ceil_div(p.k, kChunkK), terms = 1 + p.two_terms;
  const uint32_t stage_bytes = slot_stage_bytes(kTraitsOf<Format>, terms),
                 ring_end = ring + kStages * stage_bytes;

  // Each call of these two copies the next chunk, if it is `wanted`. Half a warp copies a term.
  const uint8_t* weights = block_address<kBlockBytes>(p, NoHeads{}, expert, tile / kTilesPerBlock, chunks) +
                           tile % kTilesPerBlock * kTileBytes + 16 * lane;
  const auto copy_weights = [&](bool wanted, uint32_t stage) {
#pragma unroll
    for (int at = 0; at < kTileBytes; at += 512) {
      const bool inside = at + 512 <= kTileBytes || at + 16 * lane < kTileBytes;
      ptx::cp_async(wanted && inside, stage + at + 16 * lane, weights + at);
    }
    weights += kBlockBytes;
  };
  const int64_t row = routing.slots_per_input.quotient(slot) * terms + lane / 16;
  const uint16_t* x = static_cast<const uint16_t*>(p.x.data) + row * p.k + lane % 16 * 8;
  int inputs_left = p.k - lane % 16 * 8;
  const auto copy_row = [&](bool wanted, uint32_t stage) {
    const int bytes = inputs_left > 0 ? 16 : 0;  // the tail must be zeros: NaN times a weight of zero is NaN
    ptx::cp_async_cached(wanted && lane / 16 < terms,
                         stage + kTileBytes + lane / 16 * kPaddedRowBytes + lane % 16 * 16, x, bytes);
    x += kChunkK;
    inputs_left -= kChunkK;
    ptx::cp_async_commit();
  };

  // Fill the ring. Weights need not wait for the kernel that writes the activations.
#pragma unroll
  for (int i = 0; i < kStages && routing.ids_are_ready; ++i) copy_weights(i < chunks, ring + i * stage_bytes);
  if (routing.ids_are_ready) waited();
#pragma unroll
  for (int i = 0; i < kStages; ++i) {
    if (!routing.ids_are_ready) copy_weights(i < chunks, ring + i * stage_bytes);
    copy_row(i < chunks, ring + i * stage_bytes);
  }

  // The fragment's other rows repeat the slot's.
  const uint32_t own_row = kTileBytes + (lane & (terms - 1)) * kPaddedRowBytes + lane / 8 * 16;
  uint32_t stage = ring;
  FragC total = no_addends();
#pragma unroll 1
  for (int first = 0; first < chunks; first += kLongestRun) {
    FragC sums[1][1] = {};
    const int end = min(first + kLongestRun, chunks);
#pragma unroll 1
    for (int chunk = first; chunk < end; ++chunk) {
      ptx::cp_async_wait<kStages - 1>();
      __syncwarp();
      multiply_chunk<Format>(sums, stage, [&](int) { return stage + own_row; }, [](int) {});
      __syncwarp();
      copy_weights(chunk + kStages < chunks, stage);
      copy_row(chunk + kStages < chunks, stage);
      stage += stage_bytes;
      if (stage == ring_end) stage = ring;
    }
    total = add(total, sums[0][0]);
  }
  return total;
}

// Launched with a block of (32, warps). With `combine.out`, the grid is (rows of `out`, weight tiles), and
// the warps are the slots that add up to a row. Otherwise it is (slots, weight tiles / warps).
template <class Format>
__global__ void __launch_bounds__(32 * kMostSlotWarps)
    slot_kernel(Pdl pdl, const __grid_constant__ MatmulParams p, const __grid_constant__ Routing routing,
                const __grid_constant__ CombineParams combine) {
  extern __shared__ __align__(16) uint8_t rings[];
  const bool combines = bool(combine.out);
  const int warp = ptx::uniform(threadIdx.y), lane = threadIdx.x;
  const int slot = combines ? blockIdx.x * blockDim.y + warp : blockIdx.x;
  const int tile = combines ? blockIdx.y : blockIdx.y * blockDim.y + warp;
  const int ring_bytes =
      slot_stages(kTraitsOf<Format>) * slot_stage_bytes(kTraitsOf<Format>, 1 + p.two_terms);
  const int results = results_of(p.n, p.glu), output = tile * kTileN + lane_output();

  // The lanes that store a token's results have one each.
  const int own_result = results_of(tile * kTileN, p.glu) + lane;
  const bool stores = warp == 0 && lane < results_of(kTileN, p.glu) && own_result < results;
  const int64_t at = int64_t{blockIdx.x} * results + own_result;
  uint32_t gate = 0, residual = 0;
  const auto waited = [&] {
    // In this order, so that the next kernel may read at once whatever this one had to wait for.
    wait_for_previous_kernel();
    trigger_next_kernel(pdl);
    if (combine.gates) gate = fetch_one(combine.gates, slot);
    if (combine.residual && stores) residual = fetch_one(combine.residual.from(at), 0);
  };

  // The slot's products.
  if (!routing.ids_are_ready) waited();
  const int id = ptx::uniform(__ldcg(routing.ids + slot));
  float2 products = {unrouted_result(id), unrouted_result(id)};
  if (is_routed(id, routing.experts) && tile * kTileN < p.n) {
    const Epilogue epilogue = Epilogue::load(p, Format::kRescale, id, output);
    const FragC sums = multiply_slot<Format>(p, routing, slot, id, tile,
                                             ptx::shared_address(rings) + warp * ring_bytes, waited);
    products = epilogue.apply(sums_of_row(sums, /*second=*/false, p.two_terms), p.glu, nullptr);
  } else if (routing.ids_are_ready) {
    waited();
  }

  // A quad's lanes all have its two products now. The first keeps one, and the second any other.
  const int which = lane % 4;
  const bool has_product = which < results_of(2, p.glu) && output + which < p.n;
  const float product = which ? products.y : products.x;
  if (!combines) {
    if (has_product) store_one(p.out, int64_t{slot} * results + results_of(output, p.glu) + which, product);
  } else {
    // The warps meet through their rings, and add up as `combine_slots` would.
    const auto terms_of = [&](int w) { return reinterpret_cast<float*>(rings + w * ring_bytes); };
    if (has_product) {
      terms_of(warp)[results_of(lane_output(), p.glu) + which] = gated_term(combine, id, gate, product);
    }
    __syncthreads();
    if (stores) {
      float total = 0;
#pragma unroll 8
      for (int w = 0; w < blockDim.y; ++w) total = __fadd_rn(total, terms_of(w)[lane]);
      if (combine.residual) total = __fadd_rn(total, widen_one(residual, combine.residual.dtype));
      store_one(combine.out, at, total);
    }
  }
  flush_writes(pdl);
}

}  // namespace jax_nvfp4::experts
