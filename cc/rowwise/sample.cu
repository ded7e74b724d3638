// A CTA per row, and a thread per *group*: every 1,024th token.
//
// A token's *weight* is exp((logit - largest) / temperature) in fixed point, so sums are of integers and have
// no order. Each filter is a *cutoff*, the lowest logit that it keeps, which a radix select finds. The draw
// is two exponential races: one among the groups, by their weights, and one among the winner's tokens. That
// is as exact as a race among all tokens, and needs one random counter a thread.
//
// Every function here with a barrier is called by the whole CTA, with the same cutoffs and settings.
#include "device/pdl.cuh"
#include "device/ptx.cuh"
#include "rowwise/keys.cuh"
#include "rowwise/sample.h"
#include "rowwise/threefry.cuh"

namespace jax_nvfp4 {
namespace {

constexpr int kThreads = kSampleGroups;
constexpr int kWarps = kThreads / 32;
constexpr int kDigitBits = 10;
constexpr int kLoadsInFlight = 16;  // per thread
constexpr int kNoToken = -1;
constexpr float kLargestWeight = 0x1p40f;  // so that a row's sum is at most 2^60
constexpr float kLogOfNoWeight = -29;      // exp(-29) * kLargestWeight rounds to 0
static_assert(kWarps == 32, "one warp's lanes take the results of all warps");
static_assert(1 << kDigitBits == kThreads, "a thread has one bin of the histogram");

// Sums and maxima over the CTA.

struct Sums {
  uint64_t through;  // of this thread and those before it
  uint64_t total;
};

__device__ __forceinline__ uint64_t running_sum_over_warp(uint64_t value) {
#pragma unroll
  for (unsigned distance = 1; distance < 32; distance *= 2) {
    const uint64_t before = __shfl_up_sync(ptx::kAllLanes, value, distance);
    if (threadIdx.x % 32 >= distance) value += before;
  }
  return value;
}

__device__ __forceinline__ Sums sum_over_cta(uint64_t value) {
  __shared__ uint64_t of_warps[kWarps];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const uint64_t in_warp = running_sum_over_warp(value);
  if (lane == 31) of_warps[warp] = in_warp;
  __syncthreads();
  const uint64_t one_warp = of_warps[lane], through_warp = running_sum_over_warp(one_warp);
  __syncthreads();  // before the next call overwrites `of_warps`
  return {.through = __shfl_sync(ptx::kAllLanes, through_warp - one_warp, warp) + in_warp,
          .total = __shfl_sync(ptx::kAllLanes, through_warp, 31)};
}

struct Best {
  uint32_t key, index;
};

__device__ __forceinline__ Best best_of_warp(Best own) {
  const uint32_t key = __reduce_max_sync(ptx::kAllLanes, own.key);
  return {.key = key, .index = __reduce_min_sync(ptx::kAllLanes, own.key == key ? own.index : UINT32_MAX)};
}

// The highest key, with the lowest index that has it.
__device__ __forceinline__ Best best_of_cta(Best own) {
  __shared__ Best of_warps[kWarps];
  const Best in_warp = best_of_warp(own);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = in_warp;
  __syncthreads();
  const Best one_warp = of_warps[threadIdx.x % 32];
  __syncthreads();  // before the next call overwrites `of_warps`
  return best_of_warp(one_warp);
}

// A row, as one thread sees it.

template <class Element>
struct Row {
  const Element* logits;
  int length;
  float temperature, inverse_temperature;
  float largest, largest_of_group;  // from `find_largest`

  __device__ __forceinline__ Element fetch(int token) const {
    return token < length ? logits[token] : Element(-INFINITY);
  }

  // Visits this thread's group in order, and maybe some logits of -inf past its end. Rows need not be
  // aligned, so it reads single elements, many at a time.
  template <class Visit>
  __device__ __forceinline__ void for_group(Visit visit) const {
#pragma unroll 1
    for (int first = threadIdx.x; first < length; first += kLoadsInFlight * kThreads) {
      Element values[kLoadsInFlight];  // to widen one here would be to wait for it
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) values[i] = fetch(first + i * kThreads);
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) visit(values[i], first + i * kThreads);
    }
  }

  // Visits the group's logits from a finite `cutoff` up. Under a filter, most groups have none to read.
  template <class Visit>
  __device__ __forceinline__ void for_group_from(float cutoff, Visit visit) const {
    if (largest_of_group < cutoff) return;
    for_group([&](float value, int) {
      if (value >= cutoff) visit(value);
    });
  }

  // Gives the first token with the largest logit. A NaN counts as +inf.
  __device__ __forceinline__ int find_largest() {
    uint32_t first = 0;
    largest_of_group = -INFINITY;
    for_group([&](float value, int token) {
      if (isnan(value)) value = INFINITY;
      if (value > largest_of_group) first = token;
      largest_of_group = fmaxf(largest_of_group, value);
    });
    const Best best = best_of_cta({.key = key_of(largest_of_group), .index = first});
    largest = logit_of(best.key);
    return best.index;
  }

  __device__ __forceinline__ uint64_t weight(float value) const {
    return __float2ull_rn(__expf((value - largest) * inverse_temperature) * kLargestWeight);
  }

  __device__ __forceinline__ uint64_t weight_of_group(float cutoff) const {
    uint64_t sum = 0;
    for_group_from(cutoff, [&](float value) { sum += weight(value); });
    return sum;
  }

  // The lowest logit whose probability is at least exp(log_ratio) times the largest. Rounding up makes it
  // that even where the temperature is less than the logits' spacing, and keeps it finite unless `log_ratio`
  // is -inf.
  __device__ __forceinline__ float cutoff_at(float log_ratio) const {
    return __fmaf_ru(temperature, log_ratio, largest);
  }
};

// The filters.

// A sum in shared memory, where only atomics of 32 bits are native.
struct Bin {
  uint32_t low, high;

  __device__ __forceinline__ void add(uint64_t amount) {
    const uint32_t amount_low = amount, sum_low = atomicAdd(&low, amount_low) + amount_low;
    const uint32_t amount_high = (amount >> 32) + (sum_low < amount_low);  // with the carry
    if (amount_high) atomicAdd(&high, amount_high);
  }

  __device__ __forceinline__ uint64_t sum() const { return uint64_t{high} << 32 | low; }
};

// The cutoff that keeps the fewest tokens whose `measure` adds up to `target`, and their ties; or `floor` if
// that is higher. `target` is at least 1, and `measure` never falls as the logit rises.
//
// Each round cuts the keys from `high` down to `low` into bins, and goes on in the bin where the running sum
// reaches the target. So there are at most four.
template <class Element, class Measure>
__device__ __forceinline__ float radix_select(const Row<Element>& row, float floor, uint64_t target,
                                              Measure measure) {
  __shared__ Bin bins[kThreads];
  __shared__ uint64_t before_chosen, through_chosen;
  uint32_t low = key_of(floor), high = key_of(row.largest);
#pragma unroll 1
  while (low < high) {
    const int shift = max(0, 32 - __clz(high - low) - kDigitBits);
    bins[threadIdx.x] = {};
    __syncthreads();
    row.for_group_from(logit_of(low), [&](float value) {
      const uint32_t key = key_of(value);
      if (key <= high) bins[(high - key) >> shift].add(measure(value));
    });
    __syncthreads();

    const uint64_t own = bins[threadIdx.x].sum(), through = sum_over_cta(own).through;
    const uint32_t chosen = __syncthreads_count(through < target);
    if (chosen == kThreads) break;  // all that is above the floor falls short
    if (threadIdx.x == chosen) {
      before_chosen = through - own;
      through_chosen = through;
    }
    __syncthreads();

    high -= chosen << shift;
    low = high - min(high - low, (1u << shift) - 1);
    if (through_chosen - target < measure(logit_of(low))) break;  // every token of the bin is needed
    target -= before_chosen;
  }
  return logit_of(low);
}

template <class Element>
__device__ __forceinline__ float top_k_cutoff(const Row<Element>& row, float floor, int k) {
  // If k groups reach a key, so do k tokens. The highest such key leaves few more than k to select from.
  const uint32_t own = key_of(row.largest_of_group);
  uint32_t reached = 0;
#pragma unroll 1
  for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
    if (__syncthreads_count(own >= (reached | bit)) >= k) reached |= bit;
  }
  return radix_select(row, logit_of(max(reached, key_of(floor))), k, [](float) { return uint64_t{1}; });
}

template <class Element>
__device__ __forceinline__ float top_p_cutoff(const Row<Element>& row, float floor, float p, uint64_t total) {
  const uint64_t share = __float2ull_ru(p * __ull2float_rn(total));
  const uint64_t target = min(max(share, uint64_t{1}), total);
  // Tokens this light cannot be needed, even if the whole row is of them. The half allows for rounding.
  const float negligible = __ull2float_rn(total - target) / row.length / 2;
  floor = fmaxf(floor, row.cutoff_at(logf(negligible / kLargestWeight)));
  return radix_select(row, floor, target, [&](float value) { return row.weight(value); });
}

// The draw.

// A thread, with a chance in proportion to its weight: the first to arrive, after exponential waits. A wait
// is positive and finite, so a weight of 0 never wins.
__device__ __forceinline__ int race(uint64_t weight, uint32_t random_bits) {
  const float uniform = fminf((__uint2float_rn(random_bits) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
  const float speed = __ull2float_rn(weight) / -log1pf(-uniform);
  return best_of_cta({.key = key_of(speed), .index = threadIdx.x}).index;
}

template <class Element>
__device__ __forceinline__ int draw(const Row<Element>& row, float cutoff, uint2 seed, uint32_t position) {
  const uint2 random_bits = threefry(seed, {position, threadIdx.x});
  const int group = race(row.weight_of_group(cutoff), random_bits.x);
  const float value = row.fetch(threadIdx.x * kThreads + group);
  return race(value >= cutoff ? row.weight(value) : 0, random_bits.y) * kThreads + group;
}

template <class Element>
__device__ __forceinline__ int sample_row(const SampleParams& p, int64_t index) {
  const float temperature = p.temperature[index];
  const int top_k = p.top_k ? p.top_k[index] : 0;
  const float top_p = p.top_p ? p.top_p[index] : 1, min_p = p.min_p ? p.min_p[index] : 0;
  const uint2 seed = {p.seeds[2 * index], p.seeds[2 * index + 1]};
  const uint32_t position = p.positions[index];

  Row<Element> row = {.logits = static_cast<const Element*>(p.logits.data) + index * p.length,
                      .length = p.length,
                      .temperature = temperature,
                      .inverse_temperature = 1 / temperature};
  const int greedy = row.find_largest();
  const bool in_range = (temperature == 0 || (temperature >= 1e-30f && temperature <= 1e30f)) && top_k >= 0 &&
                        top_p >= 0 && top_p <= 1 && min_p >= 0 && min_p <= 1;
  if (!in_range || isinf(row.largest)) return kNoToken;
  if (temperature == 0) return greedy;

  float after_top_k = row.cutoff_at(kLogOfNoWeight);
  if (top_k > 0 && top_k < p.length) after_top_k = top_k_cutoff(row, after_top_k, top_k);
  // Min-p's cutoff does not depend on top-p's, so it can shorten that search. It must not change the total.
  float cutoff = fmaxf(after_top_k, row.cutoff_at(logf(min_p)));
  if (top_p < 1)
    cutoff = top_p_cutoff(row, cutoff, top_p, sum_over_cta(row.weight_of_group(after_top_k)).total);
  return draw(row, cutoff, seed, position);
}

template <class Element>
__global__ void __launch_bounds__(kThreads) sample_kernel(Pdl pdl, const SampleParams p) {
  trigger_next_kernel(pdl);
  wait_for_previous_kernel();
  const int token = sample_row<Element>(p, blockIdx.x);
  if (threadIdx.x > 0) return;
  p.tokens[blockIdx.x] = token;
  flush_writes(pdl);
}

}  // namespace

void sample(Queue& queue, int rows, const SampleParams& p) {
  if (rows == 0) return;
  const auto kernel = p.logits.dtype == Dtype::kF32   ? sample_kernel<float>
                      : p.logits.dtype == Dtype::kF16 ? sample_kernel<f16>
                                                      : sample_kernel<bf16>;
  queue.add("sample", kernel, {.grid = dim3(rows), .block = dim3(kThreads)}, p);
}

}  // namespace jax_nvfp4
