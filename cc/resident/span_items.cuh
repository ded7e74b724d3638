// How the CTAs share out attention's spans, and how the producers fetch them.
//
// An item is one span of one KV head, for a tile of 16 rows, and only the spans that some
// row sees are items. Each load of it is two entries of the ring: the keys, and the values.
#pragma once

#include "attention/span.cuh"
#include "resident/ring.cuh"

namespace jax_nvfp4::resident {

static_assert(kSpanTeam == 32 * kSpanWarps);
constexpr int kPageRun = 16;  // tokens that lie in one page, however small it is

// All that a team needs to know of an item. The producer writes it after the keys.
struct alignas(16) SpanOrder {
  int sequence_head, first_row, span;
  float logit_scale;
  Range seen[kWarpRows];
  Range wanted;  // by any of the rows
  bool is_one_query;

  // With `makes_heads`: those of `fused_qkv`'s tokens that lie in the span.
  int new_count;
  struct NewToken {
    int16_t row, in_run;
    uint32_t runs;  // a mask, since a table may have a page twice
  } new_tokens[kMostRows];
};

template <class Layout>
constexpr int kKeyEntryBytes = round_up<int>(SharedSpan<Layout>::kLoadBytes + sizeof(SpanOrder), 128);

template <class Layout>
constexpr int kItemEntries = 2 * Layout::kSpan / SharedSpan<Layout>::kLoad;

struct SpanItem {
  int sequence_head, first_row, span;
  Range wanted;
};

// A warp works out the items together: lane i has the call's tile i, for all KV heads.
class SpanItems {
 public:
  __device__ __forceinline__ explicit SpanItems(const AttentionParams& p) : p_(p) {
    const int element_bytes = bytes_of(p.k.dtype), row_tiles = ceil_div(p.queries * p.group.value, kWarpRows);
    log_span_ = __ffs(span_tokens(p.head_dim, element_bytes)) - 1;
    sequence_ = lane() / row_tiles;
    first_row_ = lane() % row_tiles * kWarpRows;
    if (sequence_ < p.sequences) {
      const Rows rows(p, sequence_ * p.kv_heads.value, first_row_, kWarpRows);
#pragma unroll 1
      for (int query = rows.query(0); query <= rows.query(rows.count - 1); ++query) {
        const Range seen = visible(p, p.positions[query]);
        wanted_ = {min(wanted_.first, seen.first), max(wanted_.last, seen.last)};
      }
    }
    spans_so_far_ = wanted_.last < 0 ? 0 : (wanted_.last >> log_span_) - (wanted_.first >> log_span_) + 1;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(ptx::kAllLanes, spans_so_far_, distance);
      if (lane() >= distance) spans_so_far_ += before;
    }
    count = of_tile(spans_so_far_, 31) * p.kv_heads.value;
  }

  // KV heads go fastest, since they are adjacent in memory.
  __device__ __forceinline__ SpanItem at(int index) const {
    const int among_spans = p_.kv_heads.quotient(index);
    const int tile = __popc(__ballot_sync(ptx::kAllLanes, spans_so_far_ <= among_spans));
    const Range wanted = {of_tile(wanted_.first, tile), of_tile(wanted_.last, tile)};
    const int span = (wanted.last >> log_span_) - (of_tile(spans_so_far_, tile) - 1 - among_spans);
    return {.sequence_head = of_tile(sequence_, tile) * p_.kv_heads.value + p_.kv_heads.remainder(index),
            .first_row = of_tile(first_row_, tile),
            .span = span,
            .wanted = wanted};
  }

  int count;

 private:
  static __device__ int of_tile(int own, int tile) { return __shfl_sync(ptx::kAllLanes, own, tile); }

  const AttentionParams& p_;
  int log_span_;
  int sequence_, first_row_;
  Range wanted_ = {.first = INT_MAX, .last = -1};
  int spans_so_far_;  // with this tile's
};

// One entry: a load's keys or values. Lane i has `run_slot` for run i. Tokens that no row sees become zeros,
// and the keys of a page that does not exist become NaN, as in `TokenCopier`.
template <class Layout>
__device__ __forceinline__ void copy_load(const AttentionParams& p, int kv_head, bool are_keys, int run_slot,
                                          int start, Range wanted, uint32_t entry) {
  using Span = SharedSpan<Layout>;
  constexpr int kRuns = Span::kLoad / kPageRun, kRunBytes = kPageRun * Layout::kTokenBytes;
  constexpr int kAtOnce = 32 / Layout::kPieces;  // tokens
  const int piece = lane() % Layout::kPieces, own_token = lane() / Layout::kPieces;
  const uint32_t pitch = p.kv_heads.value * Layout::kParts * Layout::kTokenBytes;
  const uint8_t* const own = static_cast<const uint8_t*>(are_keys ? p.k.data : p.v.data) +
                             (kv_head * Layout::kParts * Layout::kTokenBytes + 16 * piece);
  const uint64_t policy = ptx::cache_policy(/*once=*/true);
  const bool is_missing =
      are_keys && lane() < kRuns && run_slot < 0 && wanted.meets(start + lane() * kPageRun, kPageRun);
  const uint32_t missing = __ballot_sync(ptx::kAllLanes, is_missing);
  entry = __shfl_sync(ptx::kAllLanes, entry, lane());  // for the sake of ptxas: see `TokenCopier`

#pragma unroll(32 / Layout::kPieces)
  for (int i = 0; i < kRuns * Layout::kParts; ++i) {
    const int run = i % kRuns, slot = __shfl_sync(ptx::kAllLanes, run_slot, run);
    const uint8_t* const from =
        own + uint64_t{uint32_t(max(slot, 0) + own_token)} * pitch + i / kRuns * Layout::kTokenBytes;
    const uint32_t into_range = start + run * kPageRun + own_token - wanted.first;
    const uint32_t length = slot < 0 ? 0 : wanted.last + 1 - wanted.first;
#pragma unroll
    for (int token = 0; token < kPageRun; token += kAtOnce) {
      ptx::cp_async(!(missing >> run & 1), entry + i * kRunBytes + Layout::offset(own_token + token, piece),
                    from + uint64_t{pitch} * token, into_range + token < length ? 16 : 0, policy);
    }
  }
#pragma unroll 1
  for (int at = 16 * lane(); missing && at < Span::kLoadBytes; at += 16 * 32) {
    if (missing >> at / kRunBytes % kRuns & 1) ptx::shared_as<uint4>(entry + at) = {kNan, kNan, kNan, kNan};
  }
}

// The operands of an order. Loading them waits for nothing.
class OrderWriter {
 public:
  __device__ __forceinline__ OrderWriter(int index, const Rows& rows)
      : position_(rows.position(lane())), scale_(logit_scale(rows.p)) {
    const HeadsStage& s = stage_at(index + 1).heads;
    if (stage_at(index).spans.makes_heads) tokens_ = s.rows;
    if (lane() >= tokens_) return;
    const uint32_t* const words = s.heads.slots + lane() * s.heads.slot_words;
    if (s.heads.slot_words == 1 || words[1] == 0) slot_ = words[0];
  }

  // Lane i has `run_slot` for run i, or -1, and `run_start` as its first token.
  __device__ __forceinline__ void write(const Rows& rows, const SpanItem& item, int run_slot, int run_start,
                                        SpanOrder& order) const {
    if (lane() < kWarpRows) order.seen[lane()] = visible(rows.p, position_);
    int found = 0;
#pragma unroll 1
    for (int token = 0; token < tokens_; ++token) {
      const int slot = __shfl_sync(ptx::kAllLanes, slot_, token), in_run = slot % kPageRun;
      const uint32_t runs = __ballot_sync(
          ptx::kAllLanes, slot >= 0 && run_slot == slot - in_run && item.wanted.has(run_start + in_run));
      if (runs && lane() == 0) order.new_tokens[found] = {int16_t(token), int16_t(in_run), runs};
      found += runs != 0;
    }
    if (lane() > 0) return;
    order.sequence_head = item.sequence_head;
    order.first_row = item.first_row;
    order.span = item.span;
    order.logit_scale = scale_;
    order.wanted = item.wanted;
    order.is_one_query = rows.are_one_query();
    order.new_count = found;
  }

 private:
  const int position_;  // of row `lane`
  const float scale_;
  int tokens_ = 0, slot_ = -1;  // that of token `lane`
};

template <class Layout>
__device__ __forceinline__ void fetch_span(int index, const SpanItem& item, bool is_urgent,
                                           RingWriter& ring) {
  using Span = SharedSpan<Layout>;
  const AttentionParams& p = stage_at(index).spans.p;
  const Rows rows(p, item.sequence_head, item.first_row, kWarpRows);
  const int32_t* const table = p.table + int64_t{rows.sequence} * p.table_width;

  // A load's keys and values are held at once. In a small ring, the keys must leave the values a place.
  const int room = control().header.ring_bytes < 3 * kKeyEntryBytes<Layout> ? 2 * kKeyEntryBytes<Layout> : 0;
#pragma unroll 1
  for (int half = 0; half < kItemEntries<Layout>; ++half) {
    const bool are_keys = half % 2 == 0;
    if (!ring.place(are_keys ? kKeyEntryBytes<Layout> : Span::kLoadBytes, are_keys ? room : 0)) continue;
    const int start = item.span * Layout::kSpan + half / 2 * Span::kLoad,
              run_start = start + lane() * kPageRun;
    const uint32_t page = table[min(run_start >> p.page_shift, p.table_width - 1)];
    const OrderWriter order(index, rows);
    const uint32_t entry = ring.open(Depth::of(Span::kLoadBytes / 2, is_urgent));
    const bool exists = lane() < Span::kLoad / kPageRun && page < p.pages;
    const int run_slot = exists ? int(page << p.page_shift) | (run_start & ((1 << p.page_shift) - 1)) : -1;
    copy_load<Layout>(p, rows.kv_head, are_keys, run_slot, start, item.wanted, entry);
    if (half == 0)
      order.write(rows, item, run_slot, run_start, ptx::shared_as<SpanOrder>(entry + Span::kLoadBytes));
    ring.close();
  }
}

// The first entry only announces how many items the CTA has.
template <class Layout>
static __device__ __noinline__ RingWriter fetch_spans(int index, RingWriter ring) {
  const Stage& stage = stage_at(index);
  const AttentionParams& p = stage.spans.p;
  if (stage.spans.makes_heads && warp() == kConsumers) {
    const Heads& heads = stage_at(index + 1).heads.heads;
    const int projection = lane() % 4, byte = lane() / 4 * 128;
    if (projection == 3) {
      ptx::prefetch_l2(p.v_scale);
    } else if (heads.gain[projection] && byte < heads.head_dim * bytes_of(heads.gain[projection].dtype)) {
      ptx::prefetch_l2(static_cast<const uint8_t*>(heads.gain[projection].data) + byte);
    }
  }
  const SpanItems items(p);
  ring.announce(ceil_div(max(items.count - stage.rank, 0), gridDim.x));
  const bool is_urgent = stage.before_fetch != kNoStage || items.count > gridDim.x;
#pragma unroll 1
  for (int at = stage.rank; at < items.count; at += gridDim.x) {
    const SpanItem item = items.at(at);
    wait_until_done(stage.before_fetch);
    fetch_span<Layout>(index, item, is_urgent, ring);
  }
  return ring;
}

}  // namespace jax_nvfp4::resident
