// How K is split, which decides the order of every sum, and so every result's last bits.
//
// K's chunks are cut into *segments*, by `Partition`. A segment's sum starts from zero and takes its inputs
// in ascending order, and the segments' sums are added from left to right. Every kernel keeps to that.
#pragma once

namespace jax_nvfp4 {

constexpr int kMaxSegments = 16;

// The tensor cores truncate their sums, so the error of a run of MMAs grows with its length. This many chunks
// stay well inside the accuracy that we promise. A longer segment is summed in several runs.
constexpr int kLongestRun = 64;

// The number of segments. It depends on the weight alone: never on the rows, the GPU or the tuning of plans.
int count_segments(int n, int k, int tile_bytes);

}  // namespace jax_nvfp4
