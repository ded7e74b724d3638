#include "delta/decode.cuh"
#include "delta/prefill.cuh"
#include "delta/scan.cuh"

namespace jax_nvfp4::delta {

void gated_delta_rule(Queue& queue, const Params& p) {
  if (p.sequences == 0 || p.tokens == 0) return;
  const int heads = p.sequences * p.value_heads.value;

  if (p.tokens == 1) {
    const bool is_split = queue.gpu.max_cluster >= kDecodeCluster && kDecodeCluster * heads <= queue.gpu.sms;
    const int cluster = is_split ? kDecodeCluster : 1;
    const auto for_whole_heads =
        heads > kDecodeCtasPerSm * queue.gpu.sms ? decode_kernel<1, true> : decode_kernel<1>;
    queue.add("delta_decode", is_split ? decode_kernel<kDecodeCluster> : for_whole_heads,
              {.grid = dim3(heads * cluster), .block = dim3(kDecodeThreads), .cluster = cluster}, p);
    return;
  }

  const auto warp_each = [](int items) {
    return LaunchShape{.grid = dim3(ceil_div(items, kPrefillWarps)), .block = dim3(32 * kPrefillWarps)};
  };
  queue.add("delta_mix", mix_kernel, warp_each(p.sequences * ceil_div(p.tokens, kRun) * p.channel_heads()),
            p);
  queue.add(
      "delta_scan", scan_kernel,
      {.grid = dim3(heads * kScanCtas), .block = dim3(kScanThreads), .shared_bytes = sizeof(ScanShared)}, p);
  queue.add("delta_finish", finish_kernel, warp_each(heads * p.tokens), p);
}

}  // namespace jax_nvfp4::delta
