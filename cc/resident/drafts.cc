#include "resident/drafts.h"

#include <bit>

#include "matmul/heads.h"

namespace jax_nvfp4::resident {
namespace {

Draft::Write all_of(Floats array, int64_t count) { return {array.data, count * bytes_of(array.dtype)}; }

template <class Element>
Draft::Write all_of(Element* array, int64_t count) {
  return {array, count * int64_t{sizeof(Element)}};
}

bool are_few(int64_t rows) { return rows >= 1 && rows <= kMostRows; }

// Both operations' stages, if both have them.
Drafts operator+(Drafts first, const Drafts& second) {
  if (!first || !second) return {};
  first->insert(first->end(), second->begin(), second->end());
  return first;
}

Drafts only(const Draft& draft) { return std::vector{draft}; }

Draft draft_terms(int rows, const SplitTermsParams& p) {
  return {.stage = {.kind = Kind::kTerms, .items = rows * ceil_div(p.k, 4 * kSmallTeam), .terms = p},
          .reads = {p.x.data},
          .writes = {all_of({p.out, Dtype::kBf16}, int64_t{2} * rows * p.k)}};
}

Draft draft_float32(int rows, MatmulParams p, const Routing& routing) {
  p.stores_pairs = p.glu == Glu::kNone && p.n % 2 == 0;
  return {.stage = {.kind = Kind::kFloat32,
                    .items = rows * ceil_div(p.n, kSmallTeam / 32 * kFloat32Outputs),
                    .float32 = {.p = p, .routing = routing, .rows = rows}},
          .reads = {p.x.data, p.residual, p.addend.data, routing.ids},
          .writes = {all_of(p.out, int64_t{rows} * results_of(p.n, p.glu))}};
}

// What the activations may take of shared memory. The rest is better spent on the ring.
int activations_budget(const Gpu& gpu) { return gpu.shared_bytes / 3; }

// Shares out `out_rows` times the weight's tiles, as groups of `parts` units. `rows` are those of `p.x`.
ProductStage plan_product(const Gpu& gpu, const Variant& variant, MatmulParams p, int rows, int out_rows,
                          int parts) {
  constexpr int kMostEntryBytes = 20 * 1024;  // since only a few times this is in flight
  p.two_terms = variant.activation_terms == 2;
  p.stores_pairs = p.glu == Glu::kNone && p.n % 2 == 0;
  p.norm = {};
  const int chunks = ceil_div(p.k, kChunkK), tiles = ceil_div(p.n, kTileN);
  const int most_groups = ceil_div(out_rows * tiles, gpu.sms),
            batches = ceil_div(most_groups, kConsumers / parts);
  const int batch_groups = ceil_div(most_groups, batches);
  return {
      .p = p,
      .policy = variant.policy,
      .tile_bytes = variant.traits.tile_bytes,
      .rescale = variant.rescale,
      .chunks = chunks,
      .tiles = Divisor::of(tiles),
      .parts = parts,
      .part_chunks = Partition::into(parts, chunks),
      .cta_groups = Partition::into(gpu.sms, out_rows * tiles),
      .batch_groups = batch_groups,
      .finishers = kTilePairs * batch_groups * ceil_div(rows * variant.activation_terms, 2),
      .log_wave_units =
          int(std::bit_width(unsigned(std::min(kConsumers, kMostEntryBytes / variant.traits.tile_bytes)))) -
          1,
      .rows = Divisor::of(rows * variant.activation_terms),
      .row_bytes = chunks * kChunkRowBytes + 16,
      .chooser = kNoStage};
}

int64_t activation_bytes(const ProductStage& s) {
  return int64_t{s.rows.value} * s.row_bytes * (s.slab_chunks ? 2 : 1);
}

void choose_slabs(const Gpu& gpu, ProductStage& s) {
  const int budget = activations_budget(gpu);
  if (activation_bytes(s) <= budget) return;
  const int that_fit = budget * 3 / 8 / (s.parts * s.rows.value * kChunkRowBytes);
  const int longest = s.part_chunks.size(0);
  s.slab_chunks = ceil_div(longest, ceil_div(longest, std::max(that_fit, 1)));
  s.row_bytes = s.parts * s.slab_chunks * kChunkRowBytes + 16;
}

Draft draft_product(const ProductStage& s, int out_rows) {
  const MatmulParams& p = s.p;
  Draft draft = {.stage = {.kind = Kind::kProduct,
                           .items = (s.routing.ids ? out_rows : 1) * s.tiles.value,
                           .product = s},
                 .rows = s.routing.ids ? 0 : s.rows.value,
                 .workspace_bytes = int(activation_bytes(s)),
                 .least_ring_bytes = round_up(s.tile_bytes << s.log_wave_units, 128),
                 .fetches = {s.routing.ids},
                 .epilogue_reads = {p.residual, p.addend.data, s.routing.ids, s.gates.data},
                 .writes = {all_of(p.out, int64_t{out_rows} * results_of(p.n, p.glu))}};
  const bool is_short = !s.slab_chunks && s.pieces() <= kConsumerThreads * kMostPolledCopies;
  (s.held_pieces || is_short ? draft.polls : draft.reads) = {p.x.data};
  return draft;
}

// Adds the stages that make the activations of `p` into what the tensor cores take, and points `p` at those.
void prepare_activations(Drafts& drafts, const Variant& variant, int rows, MatmulParams& p,
                         const Scratch& scratch) {
  if (p.norm.gain) {
    const Floats normalized = {scratch.normalized, normalized_dtype(p.x.dtype)};
    drafts = drafts + draft_rms_norm(rows, {.x = p.x, .norm = p.norm, .out = normalized, .k = p.k});
    p.x = normalized;
    p.norm = {};
  }
  if (variant.activation_terms == 2) {
    drafts = drafts + only(draft_terms(rows, {.x = p.x, .out = scratch.terms, .k = p.k}));
    p.x = {scratch.terms, Dtype::kBf16};
  }
}

// Dense products that have the same activations. Without `segments`, each has its own.
Drafts draft_products(const Gpu& gpu, const Variant& variant, int64_t rows,
                      const std::vector<MatmulParams>& all, const Scratch& scratch,
                      std::optional<int> segments) {
  if (!are_few(rows * variant.activation_terms)) return {};
  Drafts drafts = std::vector<Draft>{};
  MatmulParams prepared = all[0];
  for (MatmulParams p : all) {
    const bool is_first = drafts->empty();
    if (variant.traits.is_float32()) {
      if (is_first) prepare_activations(drafts, variant, rows, prepared, scratch);
      p.x = prepared.x;
      drafts = drafts + only(draft_float32(rows, p, {}));
      continue;
    }
    ProductStage s = plan_product(gpu, variant, p, rows, 1, segments.value_or(count_segments(variant, p)));
    if (s.part_chunks.size(0) > kLongestRun) return {};
    const bool normalizes =
        p.norm.gain && activation_bytes(s) <= activations_budget(gpu) && take_norm(s, p.x, p.norm);
    if (!normalizes) {
      if (is_first) prepare_activations(drafts, variant, rows, prepared, scratch);
      s.p.x = prepared.x;
      choose_slabs(gpu, s);
    }
    drafts = drafts + only(draft_product(s, rows));
  }
  return drafts;
}

}  // namespace

bool take_norm(ProductStage& s, Floats x, const Norm& norm) {
  if (s.routing.ids || s.p.two_terms || s.slab_chunks || s.p.norm.gain) return false;
  const int held_pieces = ceil_div(ceil_div(s.p.k, kNormPiece), kConsumers / s.rows.value);
  if (held_pieces > kMostHeldPieces) return false;
  s.p.x = x;
  s.p.norm = norm;
  s.held_pieces = held_pieces;
  return true;
}

Drafts draft_matmul(const Gpu& gpu, const Format& format, int64_t rows, const MatmulParams& p,
                    const Scratch& scratch) {
  return draft_products(gpu, format.variant_for(p), rows, {p}, scratch, std::nullopt);
}

// K is split as the separate kernels split it: for the whole of Q, K and V where those could be fused.
Drafts draft_fused_qkv(const Gpu& gpu, const Format& format, int64_t rows, const MatmulParams& p,
                       const Heads& heads, int angles, const Scratch& scratch) {
  if (!are_few(rows)) return {};
  const Variant& variant = format.variant_for(p);
  const auto [products, projected] = split_projections(p, heads, rows, scratch.projected);
  std::optional<int> segments;
  if (are_plain_heads(heads.head_dim, angles)) segments = count_segments(variant, p);
  return draft_products(gpu, variant, rows, products, scratch, segments) +
         draft_heads(rows, projected, heads, angles);
}

Drafts draft_heads(int64_t rows, const Projected& projected, const Heads& heads, int angles) {
  if (!are_few(rows)) return {};
  const auto written = [&](int projection, int64_t tokens) {
    return all_of(heads.out[projection], tokens * heads.outputs_of(projection));
  };
  return only(
      {.stage = {.kind = Kind::kHeads,
                 .items = int(rows) * ceil_div(heads.first_output[3], 8 * kSmallTeam),
                 .heads = {.heads = heads, .from = projected, .rows = int(rows), .angles = angles}},
       .workspace_bytes = kConsumers * sizeof(float),
       .polls = {projected.values[kQuery], projected.values[kKey], projected.values[kValue]},
       .writes = {written(kQuery, rows), written(kKey, heads.capacity), written(kValue, heads.capacity)}});
}

Drafts draft_attention(const AttentionParams& given) {
  const AttentionParams p = completed(given);
  const int64_t tokens = int64_t{p.sequences} * p.queries, heads = tokens * p.kv_heads.value * p.group.value;
  const int64_t row_tiles = p.sequences * ceil_div(int64_t{p.queries} * p.group.value, 16);
  const bool is_one_round = p.partials && p.slots == p.spans;
  if (!are_few(tokens) || !is_one_round || row_tiles > 32) return {};
  if (row_tiles * p.kv_heads.value * p.table_width > INT32_MAX >> p.page_shift)
    return {};  // items are `int`s

  // Several queries may see different spans. The items are the most that there can be.
  const int all_spans = most_spans(p.head_dim, bytes_of(p.k.dtype), p.table_width << p.page_shift, INT32_MAX);
  const SpanSizes sizes = span_sizes(p);
  const Draft spans = {
      .stage = {.kind = Kind::kSpans,
                .items = int(row_tiles) * p.kv_heads.value * (p.queries > 1 ? all_spans : p.spans),
                .spans = {.p = p}},
      .rows = int(tokens),
      .workspace_bytes = sizes.workspace_bytes,
      .least_ring_bytes = 2 * sizes.entry_bytes,
      .fetches = {p.k.data, p.v.data},
      .reads = {p.q.data},
      .writes = {all_of(p.partials, heads * p.slots * partial_floats(p.head_dim))}};
  const Draft merge = {.stage = {.kind = Kind::kMerge, .items = int(heads), .spans = {.p = p}},
                       .reads = {p.gate.data},
                       .polls = {p.partials},
                       .writes = {all_of(p.out, heads * p.head_dim)}};
  return std::vector{spans, merge};
}

Drafts draft_rms_norm(int64_t rows, const RmsNormParams& p) {
  if (rows < 1 || rows > kMostSlots) return {};
  return only({.stage = {.kind = Kind::kNorm, .items = int(rows), .norm = p},
               .workspace_bytes = ceil_div(p.k, kNormPiece) * int{sizeof(float)},
               .polls = {p.x.data, p.residual.data},
               .writes = {all_of(p.out, rows * p.k)}});
}

Drafts draft_route(const RouteParams& p) {
  const int64_t slots = int64_t{p.rows} * (p.top_k + p.shared);
  if (!are_few(p.rows)) return {};
  const Draft route = {.stage = {.kind = Kind::kRoute, .items = p.rows, .routes = p},
                       .reads = {p.logits.data},
                       .writes = {all_of(p.ids, slots), all_of(p.gates, slots)}};
  if (slots > kMostSlots || p.experts < 1 || p.experts > kMostChosenExperts || p.logits.dtype != Dtype::kF32)
    return only(route);
  return std::vector<Draft>{
      {.stage = {.kind = Kind::kChoose, .items = kMostCtas, .routes = p}, .polls = {p.logits.data}}, route};
}

Drafts draft_expert_matmul(const Gpu& gpu, const Format& format, const experts::Call& call) {
  const Routing& routing = call.routing;
  if (!are_few(routing.slots / call.top_k) || routing.slots > kMostSlots) return {};
  MatmulParams p = call.params;
  const Variant& variant = format.variant_for(p);
  const int inputs = routing.slots / routing.slots_per_input.value;
  Drafts drafts = std::vector<Draft>{};
  prepare_activations(drafts, variant, inputs, p, {.terms = call.terms});

  // A product adds up a token's slots itself, if they fit a batch. Otherwise that is a stage of its own.
  experts::CombineParams combine = experts::combination(call);
  const bool combines = combine.out && combine.top_k <= kConsumers && !variant.traits.is_float32();
  if (combine.out && !combines) {
    p.out = {call.products, Dtype::kF32};
    p.residual = nullptr;
  }
  if (variant.traits.is_float32()) {
    drafts = drafts + only(draft_float32(routing.slots, p, routing));
  } else {
    const int parts = combines ? combine.top_k : 1, out_rows = routing.slots / parts;
    if (int64_t{out_rows} * p.n > INT32_MAX) return {};
    ProductStage s = plan_product(gpu, variant, p, inputs, out_rows, parts);
    s.part_chunks = Partition::into(1, s.chunks);
    s.finishers = kSlotFinishers;
    s.routing = routing;
    s.combines = combines;
    if (combines) s.gates = call.gates;
    if (s.chunks > kLongestRun || activation_bytes(s) > gpu.shared_bytes / 2) return {};
    drafts = drafts + only(draft_product(s, out_rows));
    drafts->back().rows = 2 * routing.slots / call.top_k;  // twice, since no two slots share a read
  }
  if (!combine.out || combines) return drafts;

  const int tokens = routing.slots / combine.top_k;
  combine.products = call.products;
  return drafts + only({.stage = {.kind = Kind::kCombine,
                                  .items = tokens * ceil_div(combine.length, kSmallTeam),
                                  .combine = combine},
                        .reads = {combine.products, combine.ids, combine.gates.data, combine.residual.data},
                        .writes = {all_of(combine.out, int64_t{tokens} * combine.length)}});
}

Drafts draft_delta_rule(const delta::Params& p) {
  if (!are_few(p.sequences) || p.tokens != 1) return {};
  const int heads = p.sequences * p.value_heads.value;
  return only({.stage = {.kind = Kind::kDelta, .items = heads, .delta = p},
               .rows = p.sequences,
               .workspace_bytes = delta_workspace_bytes(),
               .polls = {p.qkv.first.data, p.z.first.data, p.a.first.data, p.b.first.data},
               .writes = {all_of(p.out, heads * delta::kHeadDim)}});
}

}  // namespace jax_nvfp4::resident
