// How a call is cut up. It follows from the arguments alone, never from the number of threads, so
// neither do the results.
//
// An item, the unit that a thread takes, is a block of channels over a span of tokens. The tokens
// of all batch rows are counted as one line, so short rows share a span. A kernel works through
// its item a tile at a time, in a workspace small enough to stay in the nearest caches.
#pragma once

#include "core/common.h"

namespace causal_conv::cpu {

// Two of the widest vectors. Blocks are multiples of it, and every tile has as much to spare.
inline constexpr int kLaneGroup = 32;

struct Plan {
  bool along_time;  // a vector holds tokens of one channel, or else channels of one token
  bool has_spare_lanes;
  int length;       // tokens in a batch row
  int64_t tokens;   // in all rows
  int span, block;  // tokens and channels of an item
  int64_t spans, blocks;
  int tile_tokens;
  int64_t tile_size, filter_size;  // elements of each tile, and of each filter, in the workspace

  static constexpr int kTiles = 4, kFilters = 2;

  CC_INLINE int64_t items() const { return spans * blocks; }
  CC_INLINE int64_t workspace_size() const { return kTiles * tile_size + kFilters * filter_size; }
};

// The items that one thread takes, and its workspace.
struct Share {
  const Plan& plan;
  int64_t begin, end;
  void* workspace;
};

}  // namespace causal_conv::cpu
