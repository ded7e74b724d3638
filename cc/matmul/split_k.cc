// FROZEN: a change to any number or formula here changes the bits of results. `tests/test_split_k.py` pins
// it.
//
// The rule takes the split that an H200 runs fastest at 8 rows, with a little weight on 64 rows, by an
// estimate in nanoseconds. The estimate resembles those in `hopper/`, but shares nothing with them or with
// `plan.h` on purpose: those follow the kernels and may be fitted again at any time, and this may not.
#include "matmul/split_k.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <tuple>

#include "geometry.h"
#include "matmul/memo.h"

namespace jax_nvfp4 {
namespace {

constexpr int kSms = 132;
constexpr int kSharedBytes = 232448;
constexpr int kUnquantizedTileBytes = 4096;

struct Split {
  int blocks, chunks, tile_bytes;  // of the weight
  int segments, rows;

  int segment_chunks() const { return ceil_div(chunks, segments); }
  double block_kilobytes() const { return 4 * tile_bytes / 1e3; }
};

// A way to compute the segments side by side. The names are those of `Plan`.
struct Tiling {
  int tile_m, consumers_n, consumers_k, clusters_n, stages;
};

// The 8-norm: close to the largest.
double soft_max(std::initializer_list<double> times) {
  double sum = 0;
  for (double time : times) sum += (time * time) * (time * time) * (time * time) * (time * time);
  return std::sqrt(std::sqrt(std::sqrt(sum)));
}

double hypotenuse(double a, double b) { return std::sqrt(a * a + b * b); }  // `std::hypot` differs by host

// The CTAs that the busiest SM gets, where `fit` are resident at once.
int64_t ctas_on_busiest_sm(int64_t clusters, int cluster, int fit) {
  const auto clusters_in_wave = [&](int resident) {
    if (cluster <= 2) return kSms / cluster * resident;
    int count = 0;
    for (int gpc_sms : {18, 18, 16, 16, 16, 16, 16, 8}) count += gpc_sms * resident / cluster;
    return count;
  };
  const int64_t full_waves = (clusters - 1) / clusters_in_wave(fit);
  int last = 1;
  while (clusters_in_wave(last) < clusters - full_waves * clusters_in_wave(fit)) ++last;
  return full_waves * fit + last;
}

double time_side_by_side(const Split& s, const Tiling& t) {
  // What fits on an SM.
  const int fragments = s.segments == 1 ? 0 : round_up(t.consumers_n * t.tile_m / 2, s.segments);
  const int stage_bytes = 256 * t.tile_m + 4 * t.consumers_n * s.tile_bytes;
  const int shared_bytes = t.consumers_k * round_up(t.stages * stage_bytes + 512 * fragments + 400, 1024);
  if (shared_bytes > kSharedBytes) return INFINITY;
  const int threads = t.consumers_k * (128 * t.consumers_n + 32);
  const int registers = t.tile_m <= 16 ? 64 + t.tile_m : 96;
  const int fit = std::max(1, std::min(kSharedBytes / shared_bytes, 65536 / registers / threads));

  // The busiest SM's work.
  const int cluster = s.segments / t.consumers_k, row_tiles = ceil_div(s.rows, t.tile_m);
  const int64_t clusters = int64_t{t.clusters_n} * row_tiles;
  const int64_t ctas = ctas_on_busiest_sm(clusters, cluster, fit), resident = std::min<int64_t>(fit, ctas);
  const double waves = ceil_div(ctas, resident), chunks = s.segment_chunks();
  const double rows = ceil_div(s.rows, row_tiles), mean_blocks = double(s.blocks) / t.clusters_n;
  const double blocks =
      mean_blocks + (t.consumers_n - mean_blocks) * std::min(1.0, (1 + (resident - 1) * 0.333) / ctas);

  const double step = hypotenuse(s.tile_bytes == kUnquantizedTileBytes ? 139 : 117, t.tile_m * 2.13);
  const double main_loop = soft_max({
      ctas * chunks * t.consumers_k * blocks * (step + 52.5 / (resident * t.consumers_k * blocks)),  // the SM
      waves * chunks * (step + 91.1),  // one warpgroup
      double(clusters) * s.chunks * (blocks * s.block_kilobytes() + rows * 256 / 1e3) * 0.0853,  // L2
      s.block_kilobytes() * s.blocks * s.chunks * 0.229,  // device memory
  });
  const double stages_in_flight = t.stages - (s.tile_bytes == kUnquantizedTileBytes ? 0 : 1.38);
  const double late_chunks = chunks * waves * 186 / stages_in_flight;

  const double first_kilobytes = resident * t.stages * t.consumers_k * blocks * s.block_kilobytes();
  const double reduction = s.segments == 1 ? 7.24 : t.consumers_k * (6.62 + (cluster > 1) * 8.33);
  const double start_and_end = 570 + t.consumers_k * blocks * 11.8 + first_kilobytes * 7.02 +
                               (cluster > 1) * (174 + cluster * 33.7) + rows * blocks * reduction;
  const double exposed = resident == 1 ? ctas : 1 + (ctas - 1) * 0.751 / resident;
  return 875 + late_chunks + main_loop + start_and_end * exposed;
}

// The least over the depths of the pipeline, and over two ways to cut N: into the fewest clusters, or into as
// many as fill the last wave.
double least_time_side_by_side(const Split& s, int tile_m, int consumers_n, int consumers_k) {
  const int fewest = ceil_div(s.blocks, consumers_n);
  const int spread = round_up(fewest, kSms / (s.segments / consumers_k));
  const bool spreads = s.rows <= tile_m && ceil_div(s.blocks, spread) >= consumers_n;
  double least = INFINITY;
  for (int clusters_n : {fewest, spreads ? std::min(s.blocks, spread) : fewest}) {
    for (int stages : {2, 3, 4, 6}) {
      const Tiling tiling = {.tile_m = tile_m,
                             .consumers_n = consumers_n,
                             .consumers_k = consumers_k,
                             .clusters_n = clusters_n,
                             .stages = std::clamp(s.segment_chunks(), 2, stages)};
      least = std::min(least, time_side_by_side(s, tiling));
    }
  }
  return least;
}

// Persistent CTAs with tiles of 64 rows by two blocks, which compute the segments one after another.
double time_in_turn(const Split& s, int cluster_n, int cluster_k) {
  const int other_bytes = 400 + (cluster_k > 1) * 16384, stage_bytes = 16384 + 8 * s.tile_bytes;
  const int stages = std::clamp((kSharedBytes - other_bytes) / stage_bytes, 2, 8);
  const int cluster = cluster_n * cluster_k, wave = kSms / cluster;
  const int count = ceil_div(ceil_div(s.blocks, 2), cluster_n);
  const double tiles = count, halved = cluster_k == 1 && 2 * (count % wave) <= wave ? count % wave : 0;
  const double whole_waves = std::ceil((tiles - halved) / wave), half_waves = halved > 0;

  const double row_kilobytes = 64 * 256 / 1e3, step = hypotenuse(205, 64 * 2.1);
  const auto chunk = [&](int blocks) {
    return soft_max({blocks * step, step + 47, (blocks * s.block_kilobytes() + row_kilobytes) * 7.3}) +
           54.0 / (stages - 1);
  };
  const double main_loop = soft_max({
      ceil_div(s.chunks, cluster_k) * (whole_waves * chunk(2) + half_waves * chunk(1)),  // the SM
      s.chunks * (tiles * cluster_n * 2 * s.block_kilobytes() + (tiles + halved) * row_kilobytes) *
          0.081,                                          // L2
      s.block_kilobytes() * s.blocks * s.chunks * 0.245,  // device memory
  });
  const double reduction = cluster_k > 1 ? s.segments / 2 * 64 * 5.0 : 0;
  const double stored_blocks = whole_waves * 2 / cluster_k + half_waves;
  return 2920 + (cluster > 1) * 315.0 + main_loop + (whole_waves + half_waves) * (440 + reduction) +
         stored_blocks * 64 * 10.3;
}

double least_time(const Split& s) {
  double least = INFINITY;
  for (int tile_m : {8, 16, 32, 48, 64}) {
    if (tile_m > s.rows || 4 * tile_m < s.rows) continue;
    if (tile_m == 48 && s.tile_bytes >= kUnquantizedTileBytes) continue;
    for (int consumers_k = 1; consumers_k <= 4; ++consumers_k) {
      if (s.segments % consumers_k || s.segments / consumers_k > 8) continue;
      for (int consumers_n = 1; consumers_n <= std::min(4 / consumers_k, s.blocks); ++consumers_n) {
        least = std::min(least, least_time_side_by_side(s, tile_m, consumers_n, consumers_k));
      }
    }
  }
  if (s.rows < 64) return least;
  least = std::min(least, time_in_turn(s, 1, 1));
  if (s.blocks > 2) least = std::min(least, time_in_turn(s, 2, 1));
  if (s.segments % 2 == 0) least = std::min(least, time_in_turn(s, 1, 2));
  return least;
}

// A split serves every row count. Few rows matter most, but many rows would rather have few segments, and
// only a single one allows the widest tile.
int search(int blocks, int chunks, int tile_bytes) {
  constexpr double kWeightOf64Rows = 0.04, kMostLossAt64Rows = 1.2, kHandicapOfSplitting = 1.02;
  int best = std::min(chunks, kMaxSegments);  // stands if every split has segments longer than a run
  double least = INFINITY, least_at_64 = INFINITY;
  for (int segments : {1, 2, 3, 4, 6, 8, 12, 16}) {
    if (segments > chunks || ceil_div(chunks, segments) > kLongestRun) continue;
    const auto time_at = [&](int rows) {
      return least_time(
          {.blocks = blocks, .chunks = chunks, .tile_bytes = tile_bytes, .segments = segments, .rows = rows});
    };
    const double at_64 = time_at(64);
    const double time = (time_at(8) + kWeightOf64Rows * at_64) * (segments > 1 ? kHandicapOfSplitting : 1);
    least_at_64 = std::min(least_at_64, at_64);
    if (time < least && at_64 <= kMostLossAt64Rows * least_at_64) {
      best = segments;
      least = time;
    }
  }
  return best;
}

}  // namespace

int count_segments(int n, int k, int tile_bytes) {
  const int blocks = ceil_div(n, kBlockN), chunks = ceil_div(k, kChunkK);
  return memoized(std::tuple(blocks, chunks, tile_bytes), [&] { return search(blocks, chunks, tile_bytes); });
}

}  // namespace jax_nvfp4
