// A warpgroup that walks the context for 64 rows and one panel of their outputs.
//
// Its arithmetic is that of `SpanSums::add`, cut into stages so that the tensor cores multiply the last
// step's values while the warps work out this step's softmax.
#pragma once

#include "attention/hopper/results.cuh"
#include "attention/hopper/tiling.cuh"
#include "device/wgmma.cuh"

namespace jax_nvfp4::hopper_prefill {

template <class T>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Rows& rows, const Steps<T>& steps, Tile<T>& tile,
                                      Memory<T>& memory, int index)
      : rows_(rows), steps_(steps), tile_(tile), memory_(memory), index_(index) {}

  __device__ __forceinline__ void run() {
    if (steps_.any()) walk_context();
    store();
  }

 private:
  using Layout = typename T::Layout;
  using Type = typename Layout::Type;
  using Panel = Swizzled<T::kStep>;
  static constexpr int kStep = T::kStep, kSlices = T::kPanelSlices;
  using Logits = FragC[kStep / 8];
  static constexpr int kPartPanels = T::kKeyPanels / Layout::kParts;
  static constexpr bool kSharesRows = T::kValuePanels > 1;

  __device__ __forceinline__ void walk_context() {
    const uint32_t count = steps_.count();
    Logits logits;
    compute_logits(logits, 0);
    exponentiate(logits, 0);
    round_probabilities(logits);
    wait_for_values(0);

#pragma unroll 1
    for (uint32_t step = 1; step < count; ++step) {
      const float2 old_max = row_max_;
      if constexpr (Layout::kParts == 1) {
        // Both products start, and the softmax needs only the first.
        wait_for_keys(step, 0);
        start_scores(logits, step, 0);
        start_outputs(step - 1);
        ptx::wgmma_wait<1>();
        finish_scores(logits, step, 0);
        exponentiate(logits, step);
        ptx::pin(logits);
        wait_for_values(step);  // its loop also keeps ptxas from moving the next wait above the softmax
        ptx::wgmma_wait<0>();
        finish_outputs(step - 1);
      } else {
        // The parts' scores need the registers that the probabilities have.
        fence_panels();
        start_outputs(step - 1);
        ptx::wgmma_wait<0>();
        finish_outputs(step - 1);
        compute_logits(logits, step);
        exponentiate(logits, step);
        wait_for_values(step);
      }

      // The sums either end their span or follow the new maxima.
      if (starts_span(step)) {
        merge_span(old_max);
      } else {
        rescale(rescaling(old_max, row_max_));
      }
      round_probabilities(logits);
    }

    fence_panels();
    start_outputs(count - 1);
    ptx::wgmma_wait<0>();
    finish_outputs(count - 1);
    merge_span(row_max_);
  }

  // S = Q K^T, for one part of the head.

  __device__ __forceinline__ void wait_for_keys(uint32_t step, int part) const {
#pragma unroll
    for (int i = 0; i < kPartPanels; ++i) memory_.key_ring.wait_until_full(key_panel(step, part) + i);
    fence_panels();
  }

  __device__ __forceinline__ void start_scores(Logits& scores, uint32_t step, int part) const {
    using Queries = Swizzled<T::kRows>;
    uint32_t queries = address16(memory_.queries) + Queries::offset(first_row(), 0) / 16 +
                       Queries::slice_address(part * Layout::kSlices);
    ptx::pin(queries);  // or every slice's descriptor would be kept in registers from step to step
    const uint32_t keys =
        address16(memory_.keys) + key_panel(step, part) % T::kKeyStages * (T::kPanelBytes / 16);
    static_assert(T::kKeyStages % kPartPanels == 0, "a part's panels are adjacent");
#pragma unroll
    for (int tile = 0; tile < kStep / 8; ++tile) ptx::leave_undefined(scores[tile]);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < T::kQueryTerms * Layout::kSlices; ++i) {
      const int term = i / Layout::kSlices, slice = i % Layout::kSlices;
      const uint32_t a = queries + term * Memory<T>::kQueryTermBytes / 16 + Queries::slice_address(slice);
      ptx::wgmma_from_shared<Type>(scores, ptx::swizzled_rows(a),
                                   ptx::swizzled_rows(keys + Panel::slice_address(slice)), /*add=*/i > 0);
    }
    ptx::wgmma_commit();
  }

  // Once those MMAs have finished. It makes the scores into logits.
  __device__ __forceinline__ void finish_scores(Logits& scores, uint32_t step, int part) const {
    ptx::pin(scores);
#pragma unroll
    for (int i = 0; i < kPartPanels; ++i) memory_.key_ring.release(key_panel(step, part) + i);
    to_logits(scores, Layout::kParts == 1 ? factors_ : factors(part));
  }

  // All of that for each part, and their sum from left to right.
  __device__ __forceinline__ void compute_logits(Logits& logits, uint32_t step) {
    const auto compute = [&](Logits& scores, int part) {
      wait_for_keys(step, part);
      start_scores(scores, step, part);
      ptx::wgmma_wait<0>();
      finish_scores(scores, step, part);
    };
    compute(logits, 0);
#pragma unroll 1
    for (int part = 1; part < Layout::kParts; ++part) {
      Logits of_part;
      compute(of_part, part);
#pragma unroll
      for (int tile = 0; tile < kStep / 8; ++tile) logits[tile] = add(logits[tile], of_part[tile]);
    }
  }

  // The softmax.

  // Raises the span's maxima, and makes the logits into probabilities, in float32.
  __device__ __forceinline__ void exponentiate(Logits& logits, uint32_t step) {
    const Range seen[] = {tile_.seen(rows_.p, own_row()), tile_.seen(rows_.p, own_row() + 8)};
    const float2 step_max = cap_and_mask(rows_.p, logits, seen, start(step), steps_.all_see(start(step)));
    row_max_ = starts_span(step) ? step_max : larger(row_max_, step_max);
#pragma unroll
    for (int tile = 0; tile < kStep / 8; ++tile) {
      FragC& s = logits[tile];
      s = {rescaling(s.x, row_max_.x), rescaling(s.y, row_max_.x), rescaling(s.z, row_max_.y),
           rescaling(s.w, row_max_.y)};
    }
  }

  __device__ __forceinline__ void round_probabilities(const Logits& logits) {
#pragma unroll
    for (int tile = 0; tile < kStep / 8; ++tile) {
      probabilities_[tile / 2][tile % 2 * 2] = round_to<Type>(logits[tile].x, logits[tile].y);
      probabilities_[tile / 2][tile % 2 * 2 + 1] = round_to<Type>(logits[tile].z, logits[tile].w);
    }
  }

  __device__ __forceinline__ void rescale(float4 factors) {
    row_sums_[0] = times(row_sums_[0], factors);
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) sums_[i] = times(sums_[i], factors);
  }

  __device__ __forceinline__ void merge_span(float2 span_max) {
    results_.add_span(sums_, row_sums_[0], span_max);
  }

  // O = P V, and the row sums as P times ones. A span's first MMAs replace the sums.

  __device__ __forceinline__ void wait_for_values(uint32_t step) const {
    memory_.value_ring.wait_until_full(value_panel(step));
  }

  __device__ __forceinline__ void start_outputs(uint32_t step) {
    const uint32_t values =
        address16(memory_.values) + value_panel(step) % T::kValueStages * (T::kPanelBytes / 16);
    const bool continues = !starts_span(step);
    ptx::pin(sums_);
    ptx::pin(row_sums_);
#pragma unroll
    for (int i = 0; i < kStep / 16; ++i) ptx::pin(probabilities_[i]);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kStep / 16; ++i) {
      const uint64_t b = ptx::swizzled_columns(values + Panel::offset(16 * i, 0) / 16, Panel::kBlockBytes);
      ptx::wgmma_transposed<Type>(sums_, probabilities_[i], b, /*add=*/i > 0 || continues);
      ptx::wgmma<Type>(row_sums_, probabilities_[i], ptx::swizzled_rows(address16(memory_.ones)),
                       /*add=*/i > 0 || continues);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void finish_outputs(uint32_t step) {
    ptx::pin(sums_);
    ptx::pin(row_sums_);
    memory_.value_ring.release(value_panel(step));
  }

  // The results.

  __device__ __forceinline__ void store() {
    const AttentionParams& p = rows_.p;
    const int first_feature = kSharesRows ? (blockIdx.y * T::kValuePanels + index_) * T::kPanelFeatures : 0;
    int64_t starts[2];
    float sinks[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = own_row() + 8 * r;
      const int64_t head = rows_.head(min(row, rows_.count - 1));
      starts[r] = head * T::kHeadDim + first_feature;
      sinks[r] = sink_logit(p, head);
      if (p.gate && tile_.positions[row] >= 0) results_.apply_gate(r, p.gate.from(starts[r]));
    }

    // A row that is spoiled in one consumer's features is so in the other's. Past the barrier, no MMA reads
    // the queries either, and the next tile's may replace them.
    const bool spoiled[] = {results_.is_spoiled(0), results_.is_spoiled(1)};
    if (spoiled[0]) tile_.spoiled[own_row()] = true;
    if (spoiled[1]) tile_.spoiled[own_row() + 8] = true;
    Crew<T>(index_).sync();

    float factors[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = own_row() + 8 * r;
      factors[r] = output_factor(p, tile_.v_scale, tile_.positions[row], results_.denominator(r, sinks[r]),
                                 tile_.spoiled[row]);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r)
      results_.store(r, own_row() + 8 * r < rows_.count, p.out.from(starts[r]), factors[r]);
  }

  __device__ __forceinline__ void fence_panels() const {
    if constexpr (T::kConsumerFences) ptx::fence_proxy_async();
  }

  static __device__ uint32_t address16(const void* shared) {
    return ptx::descriptor_address(ptx::shared_address(shared));
  }

  __device__ int start(uint32_t step) const { return steps_.begin() + step * kStep; }
  __device__ bool starts_span(uint32_t step) const {
    return step == 0 || (start(step) & (Layout::kSpan - 1)) == 0;
  }
  __device__ uint32_t key_panel(uint32_t step, int part) const {
    return (steps_.before + step) * T::kKeyPanels + part * kPartPanels;
  }
  __device__ uint32_t value_panel(uint32_t step) const {
    return (steps_.before + step) * T::kValuePanels + index_ % T::kValuePanels;
  }

  // The warpgroup's first row, and the first of the lane's two.
  __device__ int first_row() const { return Crew<T>(index_).first_row(); }
  __device__ int own_row() const {
    return first_row() + threadIdx.x / 32 % 4 * kWarpRows + threadIdx.x % 32 / 4;
  }

  __device__ float2 factors(int part) const {
    return {memory_.factors[part][own_row()], memory_.factors[part][own_row() + 8]};
  }

  const Rows& rows_;
  const Steps<T>& steps_;
  Tile<T>& tile_;
  Memory<T>& memory_;
  const uint32_t index_;
  const float2 factors_ = factors(0);

  StepProbabilities<Layout> probabilities_;
  FragC sums_[2 * kSlices] = {}, row_sums_[1] = {};  // of the span so far
  float2 row_max_ = {kNoMax, kNoMax};
  Results<2 * kSlices> results_;
};

}  // namespace jax_nvfp4::hopper_prefill
