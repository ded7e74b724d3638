// One token a sequence, in one kernel. Its time is that of reading and writing the states.
//
// A CTA takes one value head of one sequence. Where that would leave most SMs idle, a cluster of `Ctas` does:
// each CTA has some of the columns, and sends their results to the first for the norm.
#pragma once

#include "delta/sequence.cuh"
#include "device/ptx_hopper.cuh"
#include "device/team.cuh"

namespace jax_nvfp4::delta {

constexpr int kDecodeThreads = 256;
constexpr int kDecodeCluster = 2;
constexpr int kDecodeCtasPerSm = 2;

// While the state is on its way, the first warps work out what the recurrence needs.
enum DecodeWarp { kQueryWarp, kKeyWarp, kValueWarp, kGateWarp };

struct DecodeShared {
  alignas(16) float mixed[3][kHeadDim];  // by `DecodeWarp`
  alignas(16) float results[kHeadDim];
  Gates gates;
  uint64_t arrived;  // an mbarrier, for the other CTAs' results
};

// Every thread of a cluster calls this, and later `gather_results`.
__device__ __forceinline__ void prepare_to_gather(DecodeShared& shared, int rank) {
#if __CUDA_ARCH__ >= 900
  if (rank == 0 && threadIdx.x == 0) {
    ptx::mbarrier_init(ptx::shared_address(&shared.arrived), 1);
    ptx::fence_mbarrier_init();
  }
  ptx::cluster_arrive();
#endif
}

// Afterwards the first CTA's gate warp sees every column's result.
template <int Ctas>
__device__ __forceinline__ void gather_results(DecodeShared& shared, int rank) {
#if __CUDA_ARCH__ >= 900
  constexpr int kColumns = kHeadDim / Ctas;
  ptx::cluster_wait();  // the mbarrier is ready
  if (threadIdx.x / 32 != kGateWarp) return;
  const int lane = threadIdx.x % 32;
  const uint32_t arrived = ptx::shared_address(&shared.arrived);
  if (rank == 0) {
    if (lane == 0) ptx::mbarrier_arrive_expect(arrived, sizeof shared.results / Ctas * (Ctas - 1));
    ptx::mbarrier_wait(arrived, 0);
  } else if (lane < kColumns / 4) {
    const uint32_t four = ptx::shared_address(shared.results + rank * kColumns + 4 * lane);
    ptx::store_async(ptx::map_to_cta(0, four), ptx::shared_as<float4>(four), ptx::map_to_cta(0, arrived));
  }
#endif
}

// Starts to bring a run of the pool into L2. That is no read, so it may come before the wait for the last
// kernel.
__device__ __forceinline__ void prefetch_run(const float* first, int count) {
#if __CUDA_ARCH__ >= 900
  ptx::prefetch_l2_bytes(first, count * sizeof(float));
#endif
}

// Memory would idle while a CTA computes. So with several waves of CTAs, each prefetches the state of a later
// one.
__device__ __forceinline__ void prefetch_later_head(const Params& p, int own_index) {
  constexpr int kDistance = 64;  // in heads: 4 MB, which stay in L2 until they are read
  const int index = own_index + kDistance;
  if (p.value_heads.quotient(index) >= p.sequences) return;
  const Sequence later = Sequence::load(p, p.value_heads.quotient(index));
  if (later.is_live(0) && !later.is_fresh()) {
    prefetch_run(column_at(p, later.slot, p.value_heads.remainder(index), 0), kHeadDim * kHeadDim);
  }
}

// When a team first asks for its state.
enum class StateLoad {
  kAfterWait,
  kPrefetched,  // into L2, before the wait for its operands
  kBeforeWait,  // into registers. No earlier step of a call writes a state, which makes this safe.
};

// One value head of one sequence, by `Threads` threads in each of `Ctas` CTAs. `index` counts through the
// heads of all sequences.
template <int Threads, int Ctas, bool LooksAhead, class Team>
__device__ __forceinline__ void decode_head(const Params& p, int index, int rank, StateLoad state_load,
                                            DecodeShared& shared, Team team) {
  constexpr int kColumns = kHeadDim / Ctas;  // of this CTA
  constexpr int kAtOnce = Threads / kParts;  // columns that its threads cover side by side
  constexpr int kOwn = kColumns / kAtOnce;   // columns of a thread
  const int thread = team.thread();
  const int token = p.value_heads.quotient(index), head = p.value_heads.remainder(index);
  const Sequence sequence = Sequence::load(p, token);
  const Save save = Save::load(p, token);
  const int warp = ptx::uniform(thread / 32), lane = thread % 32, part = thread % kParts;
  const int first_column = rank * kColumns + thread / kParts;
  const bool mixes = warp < kGateWarp, finishes = warp == kGateWarp && rank == 0;
  const int channel_head = warp * p.key_heads.value + (warp == kValueWarp ? head : p.key_head(head));
  const int channel = channel_head * kHeadDim + lane;

  if (!sequence.is_live(0)) {  // so it is in the whole cluster
    team.wait_for_operands();
    if (finishes) store_result(p, sequence, save, 0, head, lane, {});
    return;
  }

  const int save_slot = save.slot(p, sequence, 0);
  Taps tap_bits = {};
  if (mixes) tap_bits = Taps::fetch(p, channel);
  if (state_load == StateLoad::kPrefetched && !sequence.is_fresh()) {
    if (mixes && lane < kTaps) prefetch_run(history_at(p, sequence.slot, lane, channel - lane), kHeadDim);
    if (thread == Threads - 1) {
      prefetch_run(column_at(p, sequence.slot, head, rank * kColumns), kColumns * kHeadDim);
    }
  }

  // Start every load before using any, with the small ones first.
  Features window[kTaps] = {};
  Part state[kOwn] = {};
  const auto load_window = [&] {
#pragma unroll
    for (int j = 0; j < kTaps - 1; ++j) load_history(p, sequence, j - (kTaps - 1), channel, window[j]);
  };
  const auto load_state = [&] {
    if (sequence.is_fresh()) return;
    const float* const first = column_at(p, sequence.slot, head, first_column);
#pragma unroll
    for (int c = 0; c < kOwn; ++c) {
      state[c] = Part::load</*Once=*/!LooksAhead>(first + c * kAtOnce * kHeadDim, part);
    }
  };
  const bool loads_early = state_load == StateLoad::kBeforeWait;
  if (loads_early && mixes) load_window();
  if (loads_early) load_state();
  Input input = {};
  GateInputs gate_inputs = {};
  NormInputs norm_inputs = {};
  team.read_operands([&](auto&& reader) {
    if (mixes) {
      if (!loads_early) load_window();
      input = Input::fetch(p, token, channel, reader);
    } else if (warp == kGateWarp) {
      gate_inputs = GateInputs::fetch(p, token, head, reader);
      norm_inputs = NormInputs::fetch(p, token, head, lane, reader);
    }
  });
  if (!loads_early) load_state();
  if (LooksAhead && thread == Threads - 1) prefetch_later_head(p, index);
  if constexpr (Ctas > 1) prepare_to_gather(shared, rank);

  // The convolution and the gates.
  Features gains = {};
  if (mixes) {
    float4 taps[kPerLane];
    Features mixed;
    tap_bits.widen(p, taps);
    input.widen(p, window[kTaps - 1]);
    mix(p, channel_head, taps, window, mixed);
    store_features(shared.mixed[warp] + lane, mixed);
  } else if (warp == kGateWarp) {
    if (lane == 0) shared.gates = gate_inputs.gates(p, save_slot);
    norm_inputs.gated_gains(p, gains);
  }
  team.sync();

  // The recurrence.
  const Gates gates = shared.gates;
  const Part k = Part::load(shared.mixed[kKeyWarp], part);
  float sums[kOwn];
#pragma unroll
  for (int c = 0; c < kOwn; ++c) sums[c] = state[c].dot(k);
  sum_over_parts<1>(sums);
  const Part q = Part::load(shared.mixed[kQueryWarp], part);
#pragma unroll
  for (int c = 0; c < kOwn; ++c) {
    const int column = first_column + c * kAtOnce;
    state[c].scale(gates.decay);
    state[c].add(change(gates.decay, gates.beta, shared.mixed[kValueWarp][column], sums[c]), k);
    if (save_slot >= 0) state[c].store(column_at(p, save_slot, head, column), part);
    sums[c] = state[c].dot(q);
  }
  sum_over_parts<1>(sums);
#pragma unroll
  for (int c = 0; c < kOwn; ++c) {
    if (part == 0) shared.results[first_column + c * kAtOnce] = sums[c];
  }
  team.sync();

  // The gated norm.
  if constexpr (Ctas > 1) gather_results<Ctas>(shared, rank);
  if (finishes) {
    Features y;
    load_features(shared.results + lane, y);
    rms_normalize(y, gains, p.eps);
    store_result(p, sequence, save, 0, head, lane, y);
  }

  // Of the CTAs that read some channels, one saves them. The others may still be reading the older inputs,
  // but only from the slot that already has them.
  if (mixes && save_slot >= 0 && rank == 0 && (warp == kValueWarp || p.is_first_of_its_key(head))) {
    const bool has_older = save_slot == sequence.slot && !sequence.is_fresh();
#pragma unroll
    for (int j = 0; j < kTaps; ++j) {
      if (j < kTaps - 1 && has_older) continue;
      store_features(history_at(p, save_slot, sequence.history_row(j - (kTaps - 1)), channel), window[j]);
    }
  }
}

// Launched with a grid of sequences * value heads * `Ctas`.
template <int Ctas, bool LooksAhead = false>
__global__ void __launch_bounds__(kDecodeThreads, kDecodeCtasPerSm) decode_kernel(Pdl pdl, const Params p) {
  __shared__ DecodeShared shared;
  trigger_next_kernel(pdl);
  const StateLoad state_load = pdl.starts_early ? StateLoad::kPrefetched : StateLoad::kAfterWait;
  decode_head<kDecodeThreads, Ctas, LooksAhead>(p, blockIdx.x / Ctas, blockIdx.x % Ctas, state_load, shared,
                                                WholeCta{});
  flush_writes(pdl);
}

}  // namespace jax_nvfp4::delta
