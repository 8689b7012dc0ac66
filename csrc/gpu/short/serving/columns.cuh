// Moves the columns of a (row, channel, column) tensor, such as a pool of states, between memory
// and fp32 registers. Its dtype and layout are known only at run time.
//
// Where each channel's columns lie together, a lane's accesses would be far from its neighbours'.
// But the warp's channels are then one dense block, so the warp *stages* that block in shared
// memory, works on it there, and writes it back whole.
#pragma once

#include "core/sequence.h"
#include "gpu/device/async_copy.cuh"
#include "gpu/device/pack.cuh"

namespace causal_conv::gpu::short_filter {

inline constexpr int kMostPrefetches = 32;  // of one warp, at a time

enum ColumnAccess : uint8_t { kPacks, kElements, kStaged };

struct ColumnLayout : ByteView {
  // A block is staged in units of this size, and only while four warps' blocks fit 48 KB.
  static constexpr int kUnitBytes = 8, kMostLaneUnits = 47;

  DType dtype;
  ColumnAccess access = kElements;
  Divisor lane_units;  // of one lane's channels, where they are staged

  // A lane takes `channels` channels. With `columns` 0, the tensor is never staged.
  ColumnLayout(const View& view, int channels, int columns) : ByteView(view), dtype(view.dtype) {
    const int64_t bytes = int64_t{channels} * channel_bytes;
    if (packs_channels(view, channels)) {
      access = kPacks;
    } else if (columns > 1 && view.time_stride == 1 && view.channel_stride == columns &&
               (bytes | row_bytes) % kUnitBytes == 0 && is_aligned(data, kUnitBytes) &&
               bytes <= kMostLaneUnits * kUnitBytes) {
      access = kStaged, lane_units = Divisor(bytes / kUnitBytes);
    }
  }

  // An odd count of units from lane to lane spreads the lanes over the banks.
  CC_INLINE int lane_pitch() const { return (lane_units.value() | 1) * kUnitBytes; }
  CC_INLINE int staging_bytes() const { return access == kStaged ? kWarp * lane_pitch() : 0; }
};

// The threads of a block that share some channels of a sequence, and take turns along its time.
struct Team {
  int rank = 0, size = 1;
};

// The channels of a warp: `kChannels` for each of its first `lanes` lanes. A team shares a `lane`.
template <int kChannels>
struct WarpChannels {
  int first, lanes, lane;

  CC_DEVICE WarpChannels(int first_channel, int channels, int lane = lane_index())
      : first(first_channel), lanes(lesser(channels / kChannels, kWarp)), lane(lane) {}

  // The other lanes run along on the last one's channels, and store nothing.
  CC_DEVICE bool active() const { return lane < lanes; }
  CC_DEVICE int own() const { return first + lesser(lane, lanes - 1) * kChannels; }
};

// A lane's channels of one row. The whole warp must call each method.
template <int kChannels>
class Columns {
 public:
  using Values = Floats<kChannels>;

  // The warp has `layout.staging_bytes()` of shared memory from `staging` on. The row starts
  // `offset` bytes further than the layout says. A negative row must not be accessed.
  CC_DEVICE Columns(const ColumnLayout& layout, const WarpChannels<kChannels>& warp, int row,
                    int staging = 0, int64_t offset = 0)
      : layout_(layout),
        warp_(warp),
        own_(layout.at(greater(row, 0), warp.own()) + offset),
        staging_(staging) {}

  CC_DEVICE bool is_staged() const { return kChannels > 1 && layout_.access == kStaged; }

  // Starts to copy the block in. It can be used after `await_staging`.
  CC_DEVICE void stage() const {
    if (!is_staged()) return;
    for_each_unit(
        [](char* shared, char* global) { copy_cached_async<kUnitBytes>(shared, global, true); });
    commit_copies();
  }

  CC_DEVICE void await_staging() const {
    if (is_staged()) await_copies(), sync_warp();
  }

  // Completes the stores.
  CC_DEVICE void flush() const {
    if (!is_staged()) return;
    sync_warp();
    for_each_unit(
        [](char* shared, char* global) { store_vector(global, load_vector<uint2>(shared)); });
    sync_warp();
  }

  CC_DEVICE void prefetch(int column) const {
    prefetch_if(column >= 0, fused_offset_by(own_, column, layout_.column_bytes));
  }

  // For a slot: hints that the `count` inputs before the sequence's first token will be read.
  CC_DEVICE void prefetch_newest(const States& states, const Sequence& s, int count,
                                 Team team = {}) const {
    const int oldest = is_staged() ? 0 : lesser(count, kMostPrefetches * team.size);
#pragma unroll 1
    for (int age = oldest - team.rank; age > 0; age -= team.size)
      prefetch(past_column(states, s, age));
  }

  // A negative column gives zeros. The loads are in flight together.
  template <int N>
  CC_DEVICE void load(const int (&columns)[N], Values* values) const {
    with_type([&]<class S>(Tag<S>) CC_INLINE_LAMBDA {
      Pack<S, kChannels> packs[N];
      if (kChannels == 1 || layout_.access == kPacks) {
#pragma unroll
        for (int i = 0; i < N; ++i)
          packs[i] = packs[i].load_if(columns[i] >= 0,
                                      fused_offset_by(own_, columns[i], layout_.column_bytes));
      } else if constexpr (kChannels > 1) {
        with_elements<S>([&](auto element) CC_INLINE_LAMBDA {
#pragma unroll
          for (int i = 0; i < N; ++i) {
            packs[i] = {};
            if (columns[i] >= 0)
              packs[i] = packs[i].gather([&](int c) { return *element(c, columns[i]); });
          }
        });
      }
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = packs[i].widen();
    });
  }

  // A negative column is not stored.
  template <int N>
  CC_DEVICE void store(const int (&columns)[N], const Values* values) const {
    if (!warp_.active()) return;
    with_type([&]<class S>(Tag<S>) CC_INLINE_LAMBDA {
      Pack<S, kChannels> packs[N];
#pragma unroll
      for (int i = 0; i < N; ++i) packs[i] = packs[i].narrow(values[i]);
      if (kChannels == 1 || layout_.access == kPacks) {
#pragma unroll
        for (int i = 0; i < N; ++i)
          packs[i].store_if(columns[i] >= 0,
                            fused_offset_by(own_, columns[i], layout_.column_bytes));
      } else if constexpr (kChannels > 1) {
        with_elements<S>([&](auto element) CC_INLINE_LAMBDA {
#pragma unroll
          for (int i = 0; i < N; ++i) {
            if (columns[i] < 0) continue;
#pragma unroll
            for (int c = 0; c < kChannels; ++c) *element(c, columns[i]) = packs[i][c];
          }
        });
      }
    });
  }

  // An element of the staged block, whose type is `S`.
  template <class S>
  CC_DEVICE S* staged(int c, int column) const {
    char* first = shared_memory<char>() + staging_ + lane_index() * layout_.lane_pitch();
    return reinterpret_cast<S*>(first + c * layout_.channel_bytes) + column;
  }

 private:
  static constexpr int kUnitBytes = ColumnLayout::kUnitBytes;

  template <class F>
  CC_DEVICE void with_type(F f) const {
    if (layout_.dtype == DType::kBFloat16) return f(Tag<BFloat16>{});
    layout_.dtype == DType::kFloat ? f(Tag<float>{}) : f(Tag<Half>{});
  }

  // Calls `f` with a function from one of the lane's channels and a column to the element's
  // address.
  template <class S, class F>
  CC_DEVICE void with_elements(F f) const {
    if (is_staged()) return f([this](int c, int column) { return staged<S>(c, column); });
    f([this](int c, int column) {
      return reinterpret_cast<S*>(fused_offset_by(
          fused_offset_by(own_, column, layout_.column_bytes), c, layout_.channel_bytes));
    });
  }

  template <class F>
  CC_DEVICE void for_each_unit(F copy) const {
    char* shared = shared_memory<char>() + staging_;
    char* global = fused_offset_by(own_, warp_.first - warp_.own(), layout_.channel_bytes);
    const int padding = layout_.lane_pitch() - layout_.lane_units.value() * kUnitBytes;
#pragma unroll 1
    for (int unit = lane_index(); unit < warp_.lanes * layout_.lane_units.value(); unit += kWarp) {
      const int lane = layout_.lane_units.divide(unit).quotient;
      copy(shared + unit * kUnitBytes + lane * padding, fused_offset_by(global, unit, kUnitBytes));
    }
  }

  const ColumnLayout& layout_;
  WarpChannels<kChannels> warp_;
  char* own_;
  int staging_;
};

}  // namespace causal_conv::gpu::short_filter
