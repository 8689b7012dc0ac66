// What the direct kernels share. A thread owns a *strip*: 8 outputs of one row, for one channel or
// a few. For each row of the filter it loads the inputs under the strip once, and slides the row's
// taps over them in registers. Other rows' threads read the same inputs again from L1.
#pragma once

#include "gpu/device/volume.cuh"
#include "gpu/direct/family.cuh"

namespace causal_conv::gpu::direct {

inline constexpr int kStrip = 8;
inline constexpr int kDirectThreads = 128;
inline constexpr int kQuad = 4;  // the elements of one access, along a row or across channels

// Which accesses a kernel makes to a tensor.
enum class Packing : uint8_t { kNone, kAlongRows, kAcrossChannels };

inline Packing packing_of(const Volume& v, int length, int channels, DType dtype) {
  if (channels > 1 && packs_along(v, v.channel_stride, channels, dtype)) {
    return Packing::kAcrossChannels;
  }
  const bool rows = length % kQuad == 0 && packs_along(v, v.strides[kLastAxis], kQuad, dtype);
  return rows ? Packing::kAlongRows : Packing::kNone;
}

// What a kernel is compiled for: the filter's width and stride along the last axis, how `x` is
// loaded, and the output channels of a thread. Several of those with one input are its multiples.
//
// A width of 1 stands for any filter at all, each of whose taps then counts as a row. There is
// nothing to slide over, so a strip's outputs are spread out for neighbours to touch neighbours.
template <int kWidth, int kStep, Packing kPacking, int kOutputs>
struct Variant {
  static constexpr bool kAny = kWidth == 1, kAlongRows = kPacking == Packing::kAlongRows;
  static constexpr int kTaps = kWidth, kStride = kStep, kSpan = (kStrip - 1) * kStride + kTaps;
  static constexpr int kIn = kPacking == Packing::kAcrossChannels ? kOutputs : 1, kOut = kOutputs;
  static constexpr int kUsualPad = kTaps / 2;
  static constexpr int kBlocks = kOut == 1 ? 8 : 4;  // of a multiprocessor

  // `y` is the output or its gradient.
  static bool serves(const GeneralParams& p, const Volume& y) {
    const Axis& a = p.axes[kLastAxis];
    if (!kAny && (a.taps != kTaps || a.stride != kStride || a.dilation != 1)) return false;
    if (kIn > 1 ? p.out_channels != 1 || p.groups % kIn : p.out_channels % kOut) return false;
    const Packing input = packing_of(p.x, a.in, kIn, p.dtype);
    const Packing output = packing_of(y, a.out, kOut, p.dtype);
    if (kPacking == Packing::kNone) return kAny || p.out_channels == 1;
    return input == kPacking && (kOut > kIn ? output != Packing::kNone : output == kPacking) &&
           (!kAlongRows || (a.pad - kUsualPad) % kQuad == 0);
  }
};

template <class... Variants, class F>
bool try_variants(const GeneralParams& p, const Volume& y, const F& f) {
  return ((Variants::serves(p, y) && (f(Variants{}), true)) || ...);
}

// Calls `f` with the first variant that serves. All of them add a filter's taps in the same order.
template <int kFan, class F>
void dispatch_variant(const GeneralParams& p, const Volume& y, const F& f) {
  using enum Packing;
  const auto tuned = [&]<Packing kPacking, int kOut>(Variant<1, 1, kPacking, kOut>) {
    return try_variants<Variant<3, 1, kPacking, kOut>, Variant<3, 2, kPacking, kOut>,
                        Variant<5, 1, kPacking, kOut>, Variant<7, 1, kPacking, kOut>>(p, y, f);
  };
  try_variants<Variant<3, 2, kAlongRows, kFan>, Variant<1, 1, kNone, kFan>>(p, y, f) ||
      tuned(Variant<1, 1, kAcrossChannels, kQuad>{}) || tuned(Variant<1, 1, kAlongRows, 1>{}) ||
      try_variants<Variant<1, 1, kAcrossChannels, kQuad>, Variant<5, 1, kNone, 1>,
                   Variant<7, 1, kNone, 1>, Variant<1, 1, kNone, 1>>(p, y, f);
}

// How a tensor's rows are cut into strips, and in which order threads take them.
struct Strips {
  Divisor per_row, height, depth;
  int count;  // of one channel
  bool channels_last;

  struct Site {
    int sample, d, h, strip;
  };

  // `size` is &Axis::in or &Axis::out.
  static int64_t count_of(const GeneralParams& p, int Axis::* size) {
    return int64_t{p.batch} * (p.axes[0].*size) * (p.axes[1].*size) *
           ceil_div(p.axes[2].*size, kStrip);
  }

  Strips(const GeneralParams& p, int Axis::* size, const Volume& volume)
      : per_row(ceil_div(p.axes[2].*size, kStrip)),
        height(p.axes[1].*size),
        depth(p.axes[0].*size),
        count(static_cast<int>(count_of(p, size))),
        channels_last(volume.channel_stride == 1) {}

  // Where channels fill the warp, consecutive strips go down the image, and so share inputs.
  CC_DEVICE Site site(int index) const {
    const auto [line, inner] = (channels_last ? height : per_row).divide(index);
    const auto [plane, outer] = (channels_last ? per_row : height).divide(line);
    const auto [sample, d] = depth.divide(plane);
    return {sample, d, channels_last ? inner : outer, channels_last ? outer : inner};
  }

  // The first of a strip's positions, and the distance between them.
  template <class V>
  CC_DEVICE int first(const Site& site) const {
    return V::kAny ? site.strip : site.strip * kStrip;
  }
  template <class V>
  CC_DEVICE int spacing() const {
    return V::kAny ? per_row.value() : 1;
  }
};

// A thread for each strip of each pack of channels.
struct StripGrid {
  Strips strips;
  Divisor inner;
  int packs;

  struct Item {
    int pack, strip;
  };

  StripGrid(const Strips& strips, int packs)
      : strips(strips), inner(strips.channels_last ? packs : strips.count), packs(packs) {}

  Grid grid() const {
    return {ceil_div(int64_t{strips.count} * packs, kDirectThreads), kDirectThreads};
  }
  CC_DEVICE bool holds(int thread) const { return thread < strips.count * packs; }
  CC_DEVICE Item item(int thread) const {
    const auto [slow, fast] = inner.divide(thread);
    return {strips.channels_last ? fast : slow, strips.channels_last ? slow : fast};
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

  // A pack of channels at each of `kCount` positions.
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

  // The same where the channels of a pack may lie anywhere.
  template <int kChannels, int kCount>
  CC_DEVICE void load_apart(Floats<kChannels> (&values)[kCount], int first, int spacing) const {
    Row row = *this;
#pragma unroll
    for (int c = 0; c < kChannels; ++c, row.data += channel_stride) {
      Floats<1> channel[kCount];
      row.load_across(channel, first, spacing);
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i][c] = channel[i][0];
    }
  }

  // Adjacent positions from `first` on, which lies `kLead` before the start of a pack.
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
  CC_DEVICE void store(const Floats<kChannels> (&values)[kStrip], int first, int spacing,
                       Packing packing) const {
    if (packing == Packing::kAlongRows) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        Floats<kStrip> strip;
#pragma unroll
        for (int i = 0; i < kStrip; ++i) strip[i] = values[i][c];
        store_along(data + c * channel_stride + first, strip, holds(first + kQuad));
      }
      return;
    }
    T* address = data + int64_t{first} * stride;
#pragma unroll
    for (int i = 0; i < kStrip; ++i, address += int64_t{spacing} * stride) {
      if (!holds(first + i * spacing)) break;
      const auto pack = Pack<T, kChannels>::narrow(values[i]);
      if (packing == Packing::kAcrossChannels) {
        pack.store(address);
      } else {
#pragma unroll
        for (int c = 0; c < kChannels; ++c) address[c * channel_stride] = pack[c];
      }
    }
  }

 private:
  // In one access where it can be, so that a warp writes whole sectors.
  static CC_DEVICE void store_along(T* address, const Floats<kStrip>& s, bool whole) {
    if (sizeof(T) == 2 && whole && reinterpret_cast<uintptr_t>(address) % 16 == 0) {
      return Pack<T, kStrip>::narrow(s).store(address);
    }
    Pack<T, kQuad>::narrow({{s[0], s[1], s[2], s[3]}}).store(address);
    if (whole) Pack<T, kQuad>::narrow({{s[4], s[5], s[6], s[7]}}).store(address + kQuad);
  }
};

// Loads the inputs under the strip that starts at output `first`, for one row of the filter. Only
// in a filter of any width can that row's `tap` be other than 0.
template <class V, class T>
CC_DEVICE void load_window(Floats<V::kIn> (&window)[V::kSpan], const Row<T>& x, const Axis& width,
                           int first, int spacing, int tap) {
  if constexpr (V::kAlongRows) {
    x.template load_along<V::kUsualPad>(window, width.source(first, 0));
  } else if constexpr (V::kAny) {
    x.load_across(window, width.source(first, tap), spacing * width.stride);
  } else {
    x.load_across(window, width.source(first, 0), 1);
  }
}

// How a variant moves its outputs, or their gradients, given what their tensor allows.
template <class V>
CC_DEVICE Packing output_packing(Packing allowed) {
  if (V::kIn > 1 || (V::kOut > 1 && allowed == Packing::kAcrossChannels)) {
    return Packing::kAcrossChannels;
  }
  return V::kAlongRows ? Packing::kAlongRows : Packing::kNone;
}

// Each of `kOut` channels' own input, or the one that they share.
template <int kOut, int kIn>
CC_DEVICE Floats<kOut> spread(const Floats<kIn>& input) {
  if constexpr (kIn == kOut) {
    return input;
  } else {
    return splat<kOut>(input[0]);
  }
}

// The weights in fp32, as (filter row, quad, pack of channels, 4). A thread's quads hold its
// (tap, channel) values of a row, so that it loads few and its neighbours load the next ones.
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
