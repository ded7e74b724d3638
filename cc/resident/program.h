// What the resident kernel runs: a chain's operations as a list of *stages*. `docs/design.md` has the whole
// picture.
//
// One CTA stays on each SM, and takes the stages in order. Its warps have three roles:
//
//   consumers   do its share of each stage
//   producers   run ahead of them, and fill a ring in shared memory with weights, keys and values
//   the usher   keeps the barrier among the CTAs: it tells the others when its consumers have finished a
//   stage,
//               and its consumers when all have
#pragma once

#include "attention/attention.h"
#include "delta/delta.h"
#include "experts/experts.h"
#include "rowwise/route.h"
#include "rowwise/terms.h"

namespace jax_nvfp4::resident {

constexpr int kConsumers = 16, kProducers = 3;  // warps
constexpr int kWarps = kConsumers + kProducers + 1;
constexpr int kConsumerThreads = 32 * kConsumers;

constexpr int kMostRows = 8;     // of a product, which one MMA takes
constexpr int kMostSlots = 128;  // of a routing that stays in shared memory
constexpr int kRingBarriers = 64;
constexpr int kNoStage = -1;

// A product with a tiled weight, or with a stack of them.
//
// A warp computes a *unit*: one weight tile times some of K. The `parts` units of a *group* end in the same
// results. For a dense weight they are its segments, and with gates they are a token's slots. A CTA has
// adjacent groups, and takes them in *batches* of as many as its consumers have room for.
struct ProductStage {
  MatmulParams p;  // it has a norm only if the stage is to apply that itself
  int policy, tile_bytes;
  float rescale;
  int chunks;     // of K
  Divisor tiles;  // of one weight. For a stack, the groups go through them once for each row of `out`.
  int parts;
  Partition part_chunks;  // in a stack, each has them all
  Partition cta_groups;
  int first_group, groups;  // each CTA sets its own
  int batch_groups;
  int finishers;       // threads: see `finish.cuh`
  int log_wave_units;  // a wave's units share an entry of the ring

  // The activations are in shared memory whole, or come in *slabs* of so many chunks of each part.
  Divisor rows;  // of `x`, where two terms are two rows
  int slab_chunks;
  int row_bytes;    // there, with padding for `ldmatrix`
  int held_pieces;  // of a row, by each warp, if there is a norm
  int source;       // the first of the adjacent stages that have the same activations there

  Routing routing;
  int chooser;    // the stage that puts the ids in shared memory, or `kNoStage`
  bool goes_on;   // each CTA sets this if its next stage is a product that needs no code before it
  bool combines;  // whether there are gates or a residual
  Floats gates;

  constexpr int slab_bytes() const { return rows.value * row_bytes; }
  // In units of 16 bytes, of all the rows.
  constexpr int pieces() const { return rows.value * (row_bytes / 16 - 1); }
};

// A product applies a norm itself only if no warp has more pieces of a row than this. And it polls for
// activations only if no thread has more than so many times 16 bytes of them.
constexpr int kMostHeldPieces = 4, kMostPolledCopies = 4;

struct Float32Stage {
  MatmulParams p;
  Routing routing;
  int rows;
};

struct HeadsStage {
  Heads heads;
  Projected from;
  int rows, angles;
};

struct SpansStage {
  AttentionParams p;
  // Whether the next stage is the `HeadsStage` that makes its queries, and writes to its cache. If so, it
  // works out for itself what it needs of that.
  bool makes_heads;
};

// `kChoose` is the first half of `kRoute`, which every CTA does for itself: it leaves the ids in shared
// memory.
enum class Kind : uint8_t {
  kProduct,
  kFloat32,
  kNorm,
  kTerms,
  kHeads,
  kSpans,
  kMerge,
  kChoose,
  kRoute,
  kCombine,
  kDelta
};
constexpr const char* kKindNames[] = {"product", "float32", "norm",  "terms",   "heads", "spans",
                                      "merge",   "choose",  "route", "combine", "delta"};

struct alignas(16) Stage {
  // Two mbarriers, each used once. This CTA has `finished` the stage, and it is `done` when all have.
  uint64_t finished, done;

  Kind kind;
  bool is_awaited;  // by a later stage. If not, it is never marked as done.
  // A CTA's place in the order in which they take items. The host gives the first CTA's, and each works out
  // its own.
  int16_t rank;
  int items;  // that the CTAs take in turn. A CTA that has none skips the stage.

  // The stages that must be done before the producers fetch; before the consumers read a residual, an addend,
  // ids or gates; and before they do anything else with memory that is not constant.
  int16_t before_fetch, before_epilogue, before_operands;
  // The last stage that writes what this one polls for: see `polling.cuh`.
  int16_t polled;

  // Its results, if a later stage polls for them.
  uint32_t* blank;
  int blank_words;

  int next;  // each CTA sets this to the next stage in which its consumers have work

  union {
    ProductStage product;
    Float32Stage float32;
    RmsNormParams norm;
    SplitTermsParams terms;
    HeadsStage heads;
    SpansStage spans;  // also for a merge
    RouteParams routes;
    experts::CombineParams combine;
    delta::Params delta;
  };
};

constexpr int kMostCtas = 1022;

// Global memory through which the ushers meet. It may hold anything at the start.
struct Signals {
  uint32_t arrivals, answers;
  uint32_t may_start[kMostCtas];
};

// A program is the kernel's argument, and those are limited to 32,764 bytes.
constexpr int kMostStages = 92;

// For benchmarks: the stages of the last launch that were awaited, and when each was done.
struct Trace {
  uint32_t count;
  struct {
    uint32_t nanoseconds, kind;
    uint32_t n, k;  // of a product
  } stages[kMostStages];
};

// CUDA may keep the first KB of shared memory. After it, addresses can be constants, which saves every stage
// some slow reads of a special register.
constexpr int kFirstAddress = 1024;

// From there, a CTA's shared memory is `Control`, the stages, the consumers' workspace and the ring.
struct alignas(16) Header {
  int stages;
  int workspace, ring, ring_bytes;  // the first two are offsets from `kFirstAddress`
  Signals* signals;
  Trace* trace;  // or null
};

// What a consumer warp carries from stage to stage. In registers it would be spilled around every call.
struct Progress {
  int stage;
  int items_left;  // of attention's spans
};

struct alignas(16) Control {
  Header header;
  Progress progress[kConsumers];
  int32_t ids[kMostSlots];
  float piece_sums[kConsumers * kMostHeldPieces];        // of a product's norm
  alignas(16) uint8_t sums[kConsumers][kFragmentBytes];  // of a batch's units

  // The ring's.
  uint64_t full[kRingBarriers];  // mbarriers
  uint32_t addresses[kRingBarriers];
  uint32_t next_entry[kConsumers];  // each warp reads none before this one
  uint32_t urgent_until;            // an entry
};

struct Program {
  Header header;
  Stage stages[kMostStages];
};
static_assert(sizeof(Program) + 16 <= 32764);

constexpr int kTilePairs = kTileN / 2;  // of outputs
constexpr int kSlotFinishers = kConsumers * kTilePairs;
constexpr int kSmallTeam = 128, kSpanTeam = 256;  // threads that share an item
constexpr int kMostChosenExperts = 512;           // for `kChoose`
constexpr int kFloat32Outputs = 2;                // of a warp

// What only the device code knows.

struct SpanSizes {
  int workspace_bytes;
  int entry_bytes;  // the larger of a load's two
};

SpanSizes span_sizes(const AttentionParams& p);
int delta_workspace_bytes();
const void* kernel_address();

}  // namespace jax_nvfp4::resident
