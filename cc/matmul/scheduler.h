// The tile scheduler: which rows and outputs a CTA computes, and with which weight. All matmul kernels ask
// it, and the tests run it on the host.
//
// M is cut into *row tiles*. N is cut into *strips*: the outputs of one consumer, which is a warpgroup or a
// warp. An *output tile* is one row tile by some adjacent strips.
//
// A dense product's row tiles follow from M. They may instead be *listed* in device memory, each with its own
// weight of a stack, so that a kernel before can decide them: that is a grouped GEMM.
#pragma once

#include <algorithm>

namespace jax_nvfp4 {

// Cuts a count into runs whose lengths differ by at most one, the longer ones first.
struct Partition {
  int length, longer_runs;

  static constexpr Partition into(int runs, int count) {
    return {.length = count / runs, .longer_runs = count % runs};
  }
  constexpr int first(int run) const { return run * length + (run < longer_runs ? run : longer_runs); }
  constexpr int size(int run) const { return length + (run < longer_runs); }
};

// A listed one has at most `rows_per_tile` rows, and starts at an even row if rows are two terms. The host
// need only know a bound on the list's length, since the kernels skip empty entries.
struct alignas(16) RowTile {
  int first, end;
  int weight;          // its index in the stack
  bool shares_weight;  // with another listed tile

  constexpr bool empty() const { return first >= end; }
};

struct OutputTile {
  int row_tile;  // an index, for `TileScheduler::rows`
  int first_strip, strips;
};

struct TileScheduler {
  const RowTile* listed;  // [row_tiles], or null. It is read only after `wait_for_previous_kernel`.
  int m, rows_per_tile, row_tiles;
  Partition strips;  // among the CTAs along N

  // For a persistent kernel, whose CTAs take *work items* in turn. An item is one CTA's share of its
  // cluster's tile, and a cluster's items are adjacent. Clusters have one or two CTAs.
  int cluster, cluster_n;  // CTAs; and how many of them have different outputs
  int clusters_n;          // along N
  int first_halved_item;   // from here on, a tile of two strips is done as two tiles of one
  int items;

  constexpr RowTile rows(int row_tile) const { return listed ? listed[row_tile] : dense_rows(row_tile); }

  constexpr RowTile dense_rows(int row_tile) const {
    const int first = row_tile * rows_per_tile;
    return {.first = first, .end = std::min(first + rows_per_tile, m), .weight = 0};
  }

  constexpr bool skips(const OutputTile& tile) const { return listed && listed[tile.row_tile].empty(); }

  // For a kernel with a CTA per tile.
  constexpr OutputTile tile_at(int index_n, int row_tile) const {
    return {.row_tile = row_tile, .first_strip = strips.first(index_n), .strips = strips.size(index_n)};
  }

  constexpr int strips_of_item(int item) const { return item < first_halved_item ? 2 : 1; }

  // For a kernel with a CTA per tile, in a grid of one dimension.
  constexpr OutputTile tile_in_order(int tile) const {
    if (row_tiles == 1) return tile_at(tile, 0);  // a small call cannot spare the divisions
    const Place place = place_in_order(tile);
    return tile_at(place.index_n, place.row_tile);
  }

  constexpr OutputTile tile_of_item(int item) const {
    // The cluster's tile, and which half of it this is.
    const int log_cluster = cluster - 1;
    const int halves = std::max(item - first_halved_item, 0) >> log_cluster;
    const Place place = place_in_order((std::min(item, first_halved_item) >> log_cluster) + halves / 2);
    // The CTA's strips among the cluster's.
    const int count = strips_of_item(item), rank_n = item & (cluster_n - 1);
    return {.row_tile = place.row_tile,
            .first_strip = (place.index_n * 2 + halves % 2) * cluster_n + rank_n * count,
            .strips = count};
  }

  // For a persistent kernel without clusters, over listed row tiles. Those have their own weights, so outputs
  // go fastest, and the tiles in flight share their activations.
  constexpr OutputTile tile_of_listed_item(int item) const {
    const int row_tile = uint32_t(item) / clusters_n;
    return tile_at(item - row_tile * clusters_n, row_tile);
  }

  struct Place {
    int index_n, row_tile;
  };

  // Tiles go through *bands* of a few row tiles, row tiles fastest, so that those in flight share both their
  // weights and their activations in L2. The last band may be narrower.
  constexpr Place place_in_order(int tile) const {
    constexpr int kBand = 12;
    const int band = tile / (kBand * clusters_n);
    const int in_band = tile - band * kBand * clusters_n;
    const int band_rows = std::min(kBand, row_tiles - band * kBand);
    return {.index_n = in_band / band_rows, .row_tile = band * kBand + in_band % band_rows};
  }
};

}  // namespace jax_nvfp4
