// What the direct kernels share. A thread owns a tile: 8 adjacent outputs of one row, for one
// channel or a few. For each row of the filter it loads the inputs under the tile once, and slides
// the row's taps over them in registers. docs/internals/direct.md explains the design.
#pragma once

#include <utility>

#include "gpu/device/volume.cuh"
#include "gpu/direct/family.cuh"

namespace causal_conv::gpu::direct {

// A longer tile reloads less of the halo, but takes more registers. `Row::store` assumes two quads.
inline constexpr int kTile = 8;
inline constexpr int kPiece = 8;  // the taps of a long filter row that a thread holds at once
inline constexpr int kQuad = 4;   // the elements of one vector access
static_assert(kTile == 2 * kQuad);

// The blocks of a multiprocessor, which cap a thread's registers. Retune them with the `general`
// benchmarks: take the most with which the compiler does not spill in the inner loop.
inline constexpr int kThreads = 128;
template <int kChannels>
inline constexpr int kResidentBlocks = kChannels == 1 ? 8 : 4;

// The axis along which a kernel vectorizes its accesses to a tensor, if any.
enum class Access : uint8_t { kScalar, kAlongRows, kAcrossChannels };

// The best access that a tensor allows a thread with `channels` channels.
inline Access access_of(const Volume& v, int length, int channels, DType dtype) {
  if (channels > 1 && packs_along(v, v.channel_stride, channels, dtype)) {
    return Access::kAcrossChannels;
  }
  const bool rows = length % kQuad == 0 && packs_along(v, v.strides[kLastAxis], kQuad, dtype);
  return rows ? Access::kAlongRows : Access::kScalar;
}

// What a kernel is compiled for: the filter's width and stride along the last axis, how `x` is
// loaded, and the output channels of a thread. A thread that loads across channels has an input
// channel for each output channel. Otherwise its output channels share one input channel, as they
// do under a channel multiplier.
//
// A width of 1 stands for a filter of any width, each of whose taps then counts as a filter row.
// With nothing to slide over, the tiles of a row are interleaved, so that accesses coalesce. A
// width of kPiece stands for any filter of over 4 taps, each of whose pieces counts as a filter
// row.
template <int kWidth, int kStep, Access kAccess, int kOutputs>
struct Variant {
  static constexpr bool kAnyWidth = kWidth == 1, kAlongRows = kAccess == Access::kAlongRows;
  static constexpr bool kInPieces = kAnyWidth || kWidth == kPiece;
  static constexpr int kTaps = kWidth, kStride = kStep, kSpan = (kTile - 1) * kStride + kTaps;
  static constexpr int kIn = kAccess == Access::kAcrossChannels ? kOutputs : 1, kOut = kOutputs;
  // Vector loads along a row are aligned for this padding, give or take whole quads.
  static constexpr int kUsualPad = kTaps / 2;

  static bool has_filter(const Axis& a) {
    const bool has_width = kInPieces ? a.taps > kTaps / 2 : a.taps == kTaps;
    return kAnyWidth || (has_width && a.stride == kStride && a.dilation == 1);
  }

  // `y` is the output or its gradient.
  static bool serves(const GeneralParams& p, const Volume& y) {
    const Axis& a = p.axes[kLastAxis];
    if (!has_filter(a)) return false;
    if (kIn > 1 ? p.out_channels != 1 || p.groups % kIn : p.out_channels % kOut) return false;
    const Access input = access_of(p.x, a.in, kIn, p.dtype);
    const Access output = access_of(y, a.out, kOut, p.dtype);
    // Along adjacent elements, three taps save fewer loads than interleaved tiles save sectors.
    const bool pays = kTaps > 3 || p.x.strides[kLastAxis] != 1;
    if (kAccess == Access::kScalar) return kAnyWidth || (p.out_channels == 1 && pays);
    return input == kAccess && (kOut > kIn ? output != Access::kScalar : output == kAccess) &&
           (!kAlongRows || (a.pad - kUsualPad) % kQuad == 0);
  }
};

// Calls `f` with the first variant that serves. All of them add a filter's taps in the same order,
// so the choice changes no output. Under a channel multiplier, a thread takes `kMultiplied`
// channels.
template <int kMultiplied, class F>
void dispatch_variant(const GeneralParams& p, const Volume& y, const F& f) {
  using enum Access;
  const auto try_each = [&](auto... variants) {
    return ((variants.serves(p, y) && (f(variants), true)) || ...);
  };
  try_each(Variant<3, 2, kAlongRows, kMultiplied>{},  //
           Variant<1, 1, kScalar, kMultiplied>{},     //
           Variant<3, 1, kAcrossChannels, kQuad>{},   //
           Variant<3, 2, kAcrossChannels, kQuad>{},   //
           Variant<7, 1, kAcrossChannels, kQuad>{},   //
           Variant<3, 1, kAlongRows, 1>{},            //
           Variant<3, 2, kAlongRows, 1>{},            //
           Variant<7, 1, kAlongRows, 1>{},            //
           Variant<1, 1, kAcrossChannels, kQuad>{},   //
           Variant<3, 1, kScalar, 1>{},               //
           Variant<3, 2, kScalar, 1>{},               //
           Variant<kPiece, 1, kScalar, 1>{},          //
           Variant<1, 1, kScalar, 1>{});
}

// A contiguous row that is not made of quads is loaded element by element, and lanes that are
// a tile apart would each touch another sector. Such an image exchanges its two
// axes: a tile then runs down a column, and lanes along the row. That changes the order of
// the taps, so it follows from sizes, and not from alignment or from the variants that are built.
inline bool runs_down_columns(const GeneralParams& p, const Volume& image) {
  const Axis& a = p.axes[kLastAxis];
  const bool is_usual =
      a.dilation == 1 &&
      (a.taps == 3 ? a.stride <= 2 : a.stride == 1 && (a.taps == 5 || a.taps == 7));
  const bool has_quads = is_usual && (a.in | a.out | (a.pad - a.taps / 2)) % kQuad == 0;
  return !has_quads && p.out_channels == 1 && image.strides[kLastAxis] == 1 &&
         p.axes[1].out > kTile / 2 && p.axes[1].taps > 1;
}

inline void exchange_axes(GeneralParams& p, GeneralGrads& g) {
  std::swap(p.axes[1], p.axes[2]);
  for (int64_t* strides : {p.x.strides, p.y.strides, p.weight.strides, g.dy.strides}) {
    std::swap(strides[1], strides[2]);
  }
}

// How a tensor's rows are cut into tiles, and in which order threads take them.
struct Tiling {
  Divisor per_row, height, depth;
  int count;  // of one channel
  bool channels_last, goes_down;

  // A bound on the count, for tiles along either axis.
  static int64_t most(const GeneralParams& p) {
    const int64_t height = p.axes[1].out, width = p.axes[2].out;
    const int64_t down = height > kTile / 2 ? width * (height / kTile + 1) : 0;
    return int64_t{p.batch} * p.axes[0].out * greater(height * (width / kTile + 1), down);
  }

  // `volume` is the output or its gradient.
  Tiling(const GeneralParams& p, const Volume& volume)
      : per_row(ceil_div(p.axes[2].out, kTile)),
        height(p.axes[1].out),
        depth(p.axes[0].out),
        count(p.batch * depth.value() * height.value() * per_row.value()),
        channels_last(volume.channel_stride == 1),
        goes_down(channels_last ||
                  (0 < volume.strides[1] && volume.strides[1] < volume.strides[2])) {}

  // In the result, `w` counts tiles. In channels-last a warp spans channels, and consecutive tiles
  // go down the image so that they share inputs. With exchanged axes they do so to be adjacent.
  CC_DEVICE Pixel locate(int index) const {
    const auto [rest, inner] = (goes_down ? height : per_row).divide(index);
    const auto [plane, outer] = (goes_down ? per_row : height).divide(rest);
    const auto [sample, d] = depth.divide(plane);
    return {sample, d, goes_down ? inner : outer, goes_down ? outer : inner};
  }

  // A tile's positions are `first`, `first + spacing` and so on.
  template <class V>
  CC_DEVICE int first(const Pixel& at) const {
    return V::kAnyWidth ? at.w : at.w * kTile;
  }
  template <class V>
  CC_DEVICE int spacing() const {
    return V::kAnyWidth ? per_row.value() : 1;
  }
};

// A thread for each tile of each pack of channels, in the order in which they lie in memory.
struct TileGrid {
  Tiling tiling;
  Divisor within_pack, packs;  // the first is the tiles that come before the next pack's

  struct Item {
    int pack, tile;
  };

  TileGrid(const Tiling& tiling, int packs)
      : tiling(tiling),
        within_pack(tiling.channels_last
                        ? 1
                        : tiling.per_row.value() * tiling.height.value() * tiling.depth.value()),
        packs(packs) {}

  CC_INLINE int count() const { return tiling.count * packs.value(); }
  Grid grid() const { return {ceil_div(count(), kThreads), kThreads}; }
  CC_DEVICE Item item(int thread) const {
    const auto [rest, inner] = within_pack.divide(thread);
    const auto [outer, pack] = packs.divide(rest);
    return {pack, outer * within_pack.value() + inner};
  }
};

// One row of a tensor, from some channel on. Beyond its ends it reads zeros, and writes nothing.
template <class T>
struct Row {
  T* data;
  int stride, length;
  int64_t channel_stride;

  CC_DEVICE Row(const Volume& v, int sample, int channel, int d, int h, int length)
      : data(v.at<T>(sample, channel, 0, 0, 0) + int64_t{d} * static_cast<int>(v.strides[0]) +
             int64_t{h} * static_cast<int>(v.strides[1])),
        stride(static_cast<int>(v.strides[kLastAxis])),
        length(length),
        channel_stride(v.channel_stride) {}

  CC_DEVICE bool holds(int position) const {
    return static_cast<unsigned>(position) < static_cast<unsigned>(length);
  }

  // Loads a pack of channels at each of `kCount` positions.
  template <int kChannels, int kCount>
  CC_DEVICE void load_across(Floats<kChannels> (&values)[kCount], int first, int spacing) const {
    using Channels = Pack<T, kChannels>;
    const T* address = data + int64_t{first} * stride;
    Channels packs[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i, address += int64_t{spacing} * stride) {
      packs[i] = Channels::load_branching(holds(first + i * spacing), address);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = packs[i].widen();
  }

  // The same for one channel at consecutive positions. Each address takes one instruction, where
  // the compiler would keep every position's offset in two registers, and spill.
  template <int kCount>
  CC_DEVICE void load_consecutive(Floats<1> (&values)[kCount], int first) const {
    const T* address = data + int64_t{first} * stride;
    Pack<T, 1> packs[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      packs[i] = Pack<T, 1>::load_if(holds(first + i), offset_by(address, stride, i * sizeof(T)));
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = packs[i].widen();
  }

  // Loads the same values one by one, for channels that are not adjacent or not aligned.
  template <int kChannels, int kCount>
  CC_DEVICE void load_scalars(Floats<kChannels> (&values)[kCount], int first, int spacing) const {
    Row row = *this;
#pragma unroll
    for (int c = 0; c < kChannels; ++c, row.data += channel_stride) {
      Floats<1> channel[kCount];
      row.load_across(channel, first, spacing);
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i][c] = channel[i][0];
    }
  }

  // Loads adjacent positions in quads, from `first` on, which lies `kLead` before the start of a
  // pack.
  template <int kLead, int kChannels, int kCount>
  CC_DEVICE void load_along(Floats<kChannels> (&values)[kCount], int first) const {
    constexpr int kSkipped = round_up(kLead, kQuad) - kLead;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
#pragma unroll
      for (int start = -kSkipped; start < kCount; start += kQuad) {
        const T* address = data + c * channel_stride + first + start;
        const auto quad = Pack<T, kQuad>::load_branching(holds(first + start), address).widen();
#pragma unroll
        for (int i = greater(start, 0); i < lesser(start + kQuad, kCount); ++i) {
          values[i][c] = quad[i - start];
        }
      }
    }
  }

  template <int kChannels>
  CC_DEVICE void store(const Floats<kChannels> (&values)[kTile], int first, int spacing,
                       Access access) const {
    if (access == Access::kAlongRows) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        Floats<kTile> tile;
#pragma unroll
        for (int i = 0; i < kTile; ++i) tile[i] = values[i][c];
        store_along(data + c * channel_stride + first, tile, holds(first + kQuad));
      }
      return;
    }
    T* address = data + int64_t{first} * stride;
#pragma unroll
    for (int i = 0; i < kTile; ++i, address += int64_t{spacing} * stride) {
      if (!holds(first + i * spacing)) continue;
      const auto pack = Pack<T, kChannels>::narrow(values[i]);
      if (access == Access::kAcrossChannels) {
        pack.store(address);
      } else {
#pragma unroll
        for (int c = 0; c < kChannels; ++c) address[c * channel_stride] = pack[c];
      }
    }
  }

 private:
  // Stores a tile in one access where possible, so that a warp writes whole sectors.
  static CC_DEVICE void store_along(T* address, const Floats<kTile>& s, bool whole) {
    if (sizeof(T) == 2 && whole && reinterpret_cast<uintptr_t>(address) % 16 == 0) {
      return Pack<T, kTile>::narrow(s).store(address);
    }
    Pack<T, kQuad>::narrow({{s[0], s[1], s[2], s[3]}}).store(address);
    if (whole) Pack<T, kQuad>::narrow({{s[4], s[5], s[6], s[7]}}).store(address + kQuad);
  }
};

// Loads the inputs under the tile that starts at output `first`, for one row of the filter. Only
// in a filter in pieces can that row's first `tap` be other than 0.
template <class V, class T>
CC_DEVICE void load_window(Floats<V::kIn> (&window)[V::kSpan], const Row<T>& x, const Axis& width,
                           int first, int spacing, int tap) {
  if constexpr (V::kAlongRows) {
    x.template load_along<V::kUsualPad>(window, width.source(first, 0));
  } else if constexpr (V::kAnyWidth) {
    x.load_across(window, width.source(first, tap), spacing * width.stride);
  } else if constexpr (V::kIn == 1) {
    x.load_consecutive(window, width.source(first, 0) + tap);
  } else {
    x.load_across(window, width.source(first, 0), 1);
  }
}

// How a variant moves its outputs, or their gradients, given what their tensor allows.
template <class V>
CC_DEVICE Access output_access(Access allowed) {
  if (V::kIn > 1 || (V::kOut > 1 && allowed == Access::kAcrossChannels)) {
    return Access::kAcrossChannels;
  }
  return V::kAlongRows ? Access::kAlongRows : Access::kScalar;
}

// Gives each output channel its input: its own, or the one that they all share.
template <int kOut, int kIn>
CC_DEVICE Floats<kOut> broadcast(const Floats<kIn>& input) {
  if constexpr (kIn == kOut) {
    return input;
  } else {
    return splat<kOut>(input[0]);
  }
}

// The count of a filter's rows, if each has up to `row_taps` taps.
inline int row_count(const GeneralParams& p, int row_taps) {
  return p.axes[0].taps * p.axes[1].taps * ceil_div(p.axes[2].taps, row_taps);
}

// The weights repacked in fp32, as (filter row, quad, pack of channels, 4). Row 0 holds the bias.
// A thread's (tap, channel) values of one filter row fill a few quads, and a warp's loads of each
// quad are contiguous.
struct FilterRows {
  float* data;
  int packs;

  static FilterRows build(const GeneralParams& p, int row_taps, int channels, Context& context);

  template <int kTaps, int kChannels>
  static constexpr int kQuads = ceil_div(kTaps * kChannels, kQuad);

  template <int kTaps, int kChannels>
  CC_DEVICE const float* at(int row, int pack) const {
    return data + int64_t{row * kQuads<kTaps, kChannels> * packs + pack} * kQuad;
  }

  template <int kTaps, int kChannels>
  CC_DEVICE void load(Floats<kChannels> (&taps)[kTaps], const float* address) const {
#pragma unroll
    for (int q = 0; q < kQuads<kTaps, kChannels>; ++q, address += packs * kQuad) {
      const auto quad = Pack<float, kQuad>::load(address);
#pragma unroll
      for (int i = q * kQuad; i < lesser((q + 1) * kQuad, kTaps * kChannels); ++i) {
        taps[i / kChannels][i % kChannels] = quad[i % kQuad];
      }
    }
  }
};

}  // namespace causal_conv::gpu::direct
