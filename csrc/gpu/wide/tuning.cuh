// The tuned numbers of the wide tiles. Change one, and time the suites `wide` and `wide_options`.
#pragma once

#include "gpu/wide/timeline.cuh"

namespace causal_conv::gpu::wide {

// The shape of one kernel.
struct Tuning {
  int channels, warps;  // of a block
  int resident;         // blocks that share a multiprocessor, which caps their registers
  int blocks;           // about how many to launch: enough to fill a GPU several times over
  int taps = kMaxTaps;  // the most that it takes
};

// ---- Forward ----

inline constexpr Tuning kTensorAlong{.channels = 1, .warps = 1, .resident = 28, .blocks = 1 << 15};
inline constexpr Tuning kTensorAcross{.channels = 32, .warps = 8, .resident = 3, .blocks = 1 << 12};
inline constexpr Tuning kTensorAcrossWide{
    .channels = 16, .warps = 8, .resident = 3, .blocks = 1 << 12};
inline constexpr Tuning kRegisterAlongForward{
    .channels = 1, .warps = 1, .resident = 20, .blocks = 1 << 15};
inline constexpr Tuning kRegisterAcrossForward{
    .channels = 16, .warps = 4, .resident = 4, .blocks = 1 << 12};
inline constexpr Tuning kLongForward{
    .channels = 1, .warps = 4, .resident = 6, .blocks = 2048, .taps = kMaxLongTaps};
// Beyond these taps, whole or in pieces, shared memory has no room for kTensorAcross's channels.
inline constexpr int kMaxAcrossTaps = 145, kMaxAcrossSplitTaps = 33;
// The positions of a halo that are prefetched. More would take more registers. Of a long filter's
// halo, a whole tile is.
inline constexpr int kPrefetchedHalo = 128;

// ---- Backward ----

// The filter gradient takes four more registers for each 16 taps, so tensor cores have classes of
// width. A class ends at 16 * n - 7 taps, which fill n fragments.
inline constexpr Tuning kAlongSmall{
    .channels = 1, .warps = 1, .resident = 20, .blocks = 4096, .taps = 41};
inline constexpr Tuning kAlongMid{
    .channels = 1, .warps = 1, .resident = 16, .blocks = 4096, .taps = 137};
inline constexpr Tuning kAlongLarge{.channels = 1, .warps = 1, .resident = 12, .blocks = 4096};
inline constexpr Tuning kAcrossSmall{
    .channels = 16, .warps = 8, .resident = 2, .blocks = 256, .taps = 73};
inline constexpr Tuning kAcrossMid{
    .channels = 16, .warps = 16, .resident = 1, .blocks = 256, .taps = 137};
inline constexpr Tuning kAcrossLarge{.channels = 16, .warps = 16, .resident = 1, .blocks = 256};
inline constexpr Tuning kRegisterAlongBackward{
    .channels = 1, .warps = 1, .resident = 16, .blocks = 4096};
inline constexpr Tuning kRegisterAcrossBackward{
    .channels = 8, .warps = 4, .resident = 3, .blocks = 768};
inline constexpr Tuning kLongBackward{
    .channels = 1, .warps = 4, .resident = 4, .blocks = 1024, .taps = kMaxLongTaps};
// With more warps, the widest filter would not fit the shared memory that every GPU has.
inline constexpr Tuning kRegisterLong{
    .channels = 1, .warps = 2, .resident = 6, .blocks = 2048, .taps = kMaxLongTaps};
// A walk ends by adding up and storing its taps. Along time, filters narrower than this can afford
// that many times more blocks, with shorter walks.
inline constexpr int kShortWalkWidth = 48, kShortWalkFactor = 4;
// The positions of a halo that are prefetched: the fewer where they cover a class's taps.
inline constexpr int kShortHalo = 64, kLongHalo = 128;

// ---- Both directions ----

// A block of one warp walks this many tiles at least, if that leaves this many blocks.
inline constexpr int kLongWalk = 8, kFewestWarps = 1 << 12;
// Gaps between documents may make the timeline this many times longer: masks are slower still.
inline constexpr int kMaxGrowth = 16;
// From this length on, a row can afford a gap that keeps its tiles aligned to cache lines.
inline constexpr int kLongRow = 2048;

}  // namespace causal_conv::gpu::wide
