// The resident kernel. It is launched cooperatively, so that all of its CTAs are on the GPU at once.
//
// Each kind of stage is a function that is not inlined, and finds its stage in shared memory. So the compiler
// gives out the registers for one at a time.
#include "resident/product.cuh"
#include "resident/small_stages.cuh"
#include "resident/spans.cuh"
#include "resident/usher.cuh"

namespace jax_nvfp4::resident {
namespace {

// The first stage from `index` on in which this CTA's consumers have work.
__device__ __forceinline__ int next_for_consumers(int index) {
  const int stages = control().header.stages;
#pragma unroll 1
  while (index < stages && (!has_work(stage_at(index)) || stage_at(index).kind == Kind::kRoute)) ++index;
  return index;
}

// Copies the program to shared memory, and initializes the mbarriers.
__device__ __forceinline__ void set_up(const Program& program) {
  extern __shared__ uint8_t dynamic_memory[];
  if (ptx::shared_address(dynamic_memory) > kFirstAddress) __trap();
  const int thread = 32 * threadIdx.y + lane(), stages = program.header.stages;
  // Through a generic pointer, since the constant cache would serve the lanes one after another.
  const auto* words = reinterpret_cast<const uint4*>(program.stages);
  asm volatile("" : "+l"(words));
  constexpr int kStageWords = sizeof(Stage) / sizeof(uint4);
  static_assert(offsetof(Stage, kind) == sizeof(uint4), "the first word is the mbarriers");
#pragma unroll 4
  for (int i = thread; i < stages * kStageWords; i += 32 * kWarps) {
    if (i % kStageWords) reinterpret_cast<uint4*>(&stage_at(0))[i] = words[i];
  }

  const auto init = [](uint64_t& barrier, int arrivals) {
    ptx::mbarrier_init(ptx::shared_address(&barrier), arrivals);
  };
  if (thread == 0) {
    control().header = program.header;
    control().urgent_until = 1;  // nothing can start before the first entry
  }
  if (thread < kConsumers) control().next_entry[thread] = 0;
  if (thread < stages) {
    init(stage_at(thread).finished, kConsumers);
    init(stage_at(thread).done, 1);
  }
  if (thread < kRingBarriers) init(control().full[thread], 1);
  if constexpr (kHasBulkCopies) ptx::fence_mbarrier_init();
  __syncthreads();

  // A thread makes each stage this CTA's.
  Stage& own = stage_at(min(thread, stages - 1));
  if (thread < stages) own.rank = (own.rank + blockIdx.x) % gridDim.x;
  if (thread < stages && own.kind == Kind::kProduct) {
    own.product.first_group = own.product.cta_groups.first(own.rank);
    own.product.groups = own.product.cta_groups.size(own.rank);
  }
  __syncthreads();
  if (thread < stages) own.next = next_for_consumers(thread + 1);
  if (thread < stages && own.kind == Kind::kProduct && own.next < stages) {
    const Stage& next = stage_at(own.next);
    own.product.goes_on = next.kind == Kind::kProduct &&
                          (!has_long_norm(next.product) || next.product.source == own.product.source);
  }
  __syncthreads();
}

__device__ __noinline__ void run_producer() {
  RingWriter ring;
#pragma unroll 1
  for (int index = 0; index < control().header.stages; ++index) {
    const Stage& stage = stage_at(index);
    if (!has_work(stage)) continue;
    if (stage.kind == Kind::kProduct) fetch_weights(stage, ring);
    if (stage.kind == Kind::kSpans) {
      with_layout(stage.spans.p, [&]<class Layout>() -> void { ring = fetch_spans<Layout>(index, ring); });
    }
  }
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
}

__device__ __forceinline__ void run_stage(int index) {
  const Stage& stage = stage_at(index);
  switch (stage.kind) {
    case Kind::kSpans:
      return with_layout(stage.spans.p, [&]<class Layout>() -> void { run_spans<Layout>(); });
    case Kind::kFloat32:
      return run_float32(index);
    case Kind::kNorm:
      return run_norm(index);
    case Kind::kTerms:
      return run_terms(index);
    case Kind::kHeads:
      return run_heads(index);
    case Kind::kMerge:
      return run_merge(index);
    case Kind::kChoose:
      return run_choose(index);
    case Kind::kCombine:
      return run_combine(index);
    default:
      return run_delta(index);
  }
}

__device__ __forceinline__ void run_consumer() {
#pragma unroll 1
  for (int index = next_for_consumers(0); index < control().header.stages;) {
    set_progress(&Progress::stage, index);
    if (stage_at(index).kind == Kind::kProduct) {
      if (has_long_norm(stage_at(index).product)) run_long_norm(index);
      index = run_products(own_progress().stage);
      continue;
    }
    run_stage(index);
    Stage& stage = stage_at(own_progress().stage);
    index = stage.next;
    arrive_as_warp(stage.finished);
    sync_consumers();  // the workspace is free
  }
}

__global__ void __launch_bounds__(32 * kWarps, 1)
    resident_kernel(Pdl pdl, const __grid_constant__ Program program) {
  set_up(program);
  if (warp() >= kConsumers && warp() < kConsumers + kProducers) return run_producer();
  if (warp() < kConsumers) fill_blanks();
  ptx::sync_named(kConsumerThreads + 32, kBlanksBarrier);  // so the usher's first arrival covers the blanks
  if (warp() >= kConsumers) {
    run_usher();
  } else {
    run_consumer();
  }
  flush_writes(pdl);
}

}  // namespace

SpanSizes span_sizes(const AttentionParams& p) {
  SpanSizes sizes;
  with_layout(p, [&]<class Layout>() {
    sizes = {.workspace_bytes = kConsumerThreads / kSpanTeam * int{sizeof(SpanWorkspace<Layout>)},
             .entry_bytes = kKeyEntryBytes<Layout>};
  });
  return sizes;
}

int delta_workspace_bytes() { return sizeof(delta::DecodeShared); }

const void* kernel_address() { return reinterpret_cast<const void*>(resident_kernel); }

}  // namespace jax_nvfp4::resident
