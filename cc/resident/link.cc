#include "resident/link.h"

#include <tuple>

namespace jax_nvfp4::resident {
namespace {

Header lay_out(const std::vector<Draft>& drafts, const Gpu& gpu) {
  int workspace_bytes = 0;
  for (const Draft& draft : drafts) workspace_bytes = std::max(workspace_bytes, draft.workspace_bytes);
  const int workspace = round_up<int>(sizeof(Control) + drafts.size() * sizeof(Stage), 128);
  const int ring = workspace + round_up(workspace_bytes, 128);
  return {.stages = int(drafts.size()),
          .workspace = workspace,
          .ring = ring,
          .ring_bytes = gpu.shared_bytes - kFirstAddress - ring};
}

// The last stage before `index` that writes there.
int writer_of(const std::vector<Draft>& drafts, int index, const void* address) {
  while (--index >= 0) {
    for (const Draft::Write& write : drafts[index].writes) {
      if (address && write.has(address)) return index;
    }
  }
  return kNoStage;
}

int last_of_kind(const std::vector<Draft>& drafts, int index, Kind kind) {
  while (--index >= 0 && drafts[index].stage.kind != kind) continue;
  return index;
}

// Four shortcuts, of which each saves a wait.

// A product whose activations are the result of the `rms_norm` just before it, as a router's are, applies
// that norm itself. Then the two run side by side.
void repeat_norm(std::vector<Draft>& drafts, int index) {
  ProductStage& product = drafts[index].stage.product;
  if (index == 0 || drafts[index - 1].stage.kind != Kind::kNorm) return;
  const RmsNormParams& norm = drafts[index - 1].stage.norm;
  const bool is_like_a_products =
      norm.norm.gain && !norm.residual && !norm.scale && norm.out.dtype == normalized_dtype(norm.x.dtype);
  const bool is_its_input = norm.out.data == product.p.x.data && norm.k == product.p.k;
  if (is_like_a_products && is_its_input && take_norm(product, norm.x, norm.norm)) {
    drafts[index].reads.clear();
    drafts[index].polls = {norm.x.data};
  }
}

// Experts take their ids from the CTA's own routing.
void use_own_ids(std::vector<Draft>& drafts, int index) {
  Draft& draft = drafts[index];
  Routing& routing = draft.stage.product.routing;
  const int chooser = last_of_kind(drafts, index, Kind::kChoose);
  if (chooser == kNoStage || drafts[chooser].stage.routes.ids != routing.ids) return;
  draft.stage.product.chooser = chooser;
  std::erase(draft.fetches, routing.ids);
  std::erase(draft.epilogue_reads, routing.ids);
}

// Products of the same activations load them once.
void share_activations(std::vector<Draft>& drafts, int index) {
  const auto activations = [](const ProductStage& s) {
    const Norm& norm = s.p.norm;
    return std::tuple(s.p.x.data, s.p.k, s.rows.value, norm.gain.data, norm.eps, norm.inverse_features);
  };
  ProductStage& product = drafts[index].stage.product;
  product.source = index;
  if (index == 0 || drafts[index - 1].stage.kind != Kind::kProduct || product.slab_chunks) return;
  const ProductStage& before = drafts[index - 1].stage.product;
  if (activations(before) == activations(product)) product.source = before.source;
}

// Attention right after its `fused_qkv` works out the heads that it needs, and so need not wait for the stage
// that stores them. That stage then comes second, in CTAs that have less to do.
void make_heads_in_attention(Draft& first, Draft& second) {
  if (first.stage.kind != Kind::kHeads || second.stage.kind != Kind::kSpans) return;
  const Heads& heads = first.stage.heads.heads;
  const AttentionParams& p = second.stage.spans.p;
  const bool has_its_arrays = heads.out[kQuery].data == p.q.data && heads.out[kKey].data == p.k.data &&
                              heads.out[kValue].data == p.v.data;
  const bool has_its_shapes = heads.head_dim == p.head_dim &&
                              heads.outputs_of(kKey) == p.kv_heads.value * p.head_dim &&
                              first.stage.heads.rows == p.sequences * p.queries;
  if (!has_its_arrays || !has_its_shapes || p.head_dim > kLongestWholeHead) return;
  second.stage.spans.makes_heads = true;
  second.fetches.clear();
  second.reads.clear();
  second.polls = first.polls;
  std::swap(first, second);
}

// The last stage before `index` that reads what this one overwrites.
int last_reader(const std::vector<Draft>& drafts, int index) {
  const auto is_overwritten = [&](const void* address) {
    return address &&
           std::ranges::any_of(drafts[index].writes, [&](auto write) { return write.has(address); });
  };
  for (int earlier = index - 1; earlier >= 0; --earlier) {
    const Draft& other = drafts[earlier];
    for (const auto* list : {&other.fetches, &other.epilogue_reads, &other.reads, &other.polls}) {
      if (std::ranges::any_of(*list, is_overwritten)) return earlier;
    }
  }
  return kNoStage;
}

// Whether a later stage may poll for a stage's results. They must be written once, and only after some
// barrier, by which the blanks are in place. The blanks of large ones would cost more than they save.
bool can_be_polled(const std::vector<Draft>& drafts, int index) {
  constexpr int kMostBlankBytes = 512 * 1024;
  const Draft& draft = drafts[index];
  if (draft.writes.size() != 1 || draft.stage.before_operands == kNoStage) return false;
  const Draft::Write& write = draft.writes[0];
  const auto writes_there = [&](const Draft& other) {
    return std::ranges::any_of(other.writes, [&](auto own) { return own.has(write.first); });
  };
  return write.bytes <= kMostBlankBytes && write.bytes % 4 == 0 &&
         std::ranges::count_if(drafts, writes_there) == 1;
}

// A stage is done only when all before it are. So in place of the one that is `needed`, any later one will do
// that is awaited anyway.
int await(std::vector<Draft>& drafts, int index, int needed) {
  if (needed == kNoStage) return needed;
  for (int stage = needed; stage < index; ++stage) {
    if (drafts[stage].stage.is_awaited) return stage;
  }
  drafts[needed].stage.is_awaited = true;
  return needed;
}

void add_waits(std::vector<Draft>& drafts, int index) {
  const auto last_writer = [&](const std::vector<const void*>& addresses) {
    int last = kNoStage;
    for (const void* address : addresses) last = std::max(last, writer_of(drafts, index, address));
    return last;
  };
  Draft& draft = drafts[index];
  int needed = std::max(last_writer(draft.reads), last_reader(drafts, index));

  // Polling loads L2, so it starts only when the last barrier before the last writer has been passed.
  const int polled = last_writer(draft.polls);
  for (int stage = 0; stage < polled; ++stage) {
    if (drafts[stage].stage.is_awaited) needed = std::max(needed, stage);
  }
  for (const void* address : draft.polls) {
    const int writer = writer_of(drafts, index, address);
    if (writer > needed && !can_be_polled(drafts, writer)) needed = writer;
  }
  for (const void* address : draft.polls) {
    const int writer = writer_of(drafts, index, address);
    if (writer <= needed) continue;
    const Draft::Write& results = drafts[writer].writes[0];
    drafts[writer].stage.blank = static_cast<uint32_t*>(const_cast<void*>(results.first));
    drafts[writer].stage.blank_words = results.bytes / 4;
  }
  draft.stage.polled = polled > needed ? await(drafts, index, polled) : kNoStage;
  draft.stage.before_operands = await(drafts, index, needed);
  draft.stage.before_epilogue = await(drafts, index, last_writer(draft.epilogue_reads));
  draft.stage.before_fetch = await(drafts, index, last_writer(draft.fetches));
}

// Each stage starts with the CTAs after those that had the most to do in the last.
void deal_out(std::vector<Draft>& drafts, int ctas) {
  int first_cta = 0;
  for (Draft& draft : drafts) {
    draft.stage.rank = (ctas - first_cta) % ctas;
    if (draft.stage.kind != Kind::kChoose) first_cta = (first_cta + draft.stage.items) % ctas;
  }
}

}  // namespace

bool fit_together(const std::vector<Draft>& drafts, const Gpu& gpu) {
  if (drafts.size() > kMostStages || gpu.sms > kMostCtas) return false;
  const int ring_bytes = lay_out(drafts, gpu).ring_bytes;
  return std::ranges::all_of(drafts,
                             [&](const Draft& draft) { return draft.least_ring_bytes <= ring_bytes; });
}

void link(std::vector<Draft> drafts, const Gpu& gpu, Program& program) {
  program.header = lay_out(drafts, gpu);
  for (int index = 0; index < std::ssize(drafts); ++index) {
    if (index + 1 < std::ssize(drafts)) make_heads_in_attention(drafts[index], drafts[index + 1]);
    if (drafts[index].stage.kind == Kind::kProduct) {
      repeat_norm(drafts, index);
      use_own_ids(drafts, index);
      share_activations(drafts, index);
    }
    add_waits(drafts, index);
  }
  deal_out(drafts, gpu.sms);
  std::ranges::transform(drafts, program.stages, &Draft::stage);
}

}  // namespace jax_nvfp4::resident
