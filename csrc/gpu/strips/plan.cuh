// Gives each thread a strip. A block has a chunk of the channels, and one unit of their strips.
//
//   channels-last   lanes run along the channels, and read global memory
//   planes          a unit is a band of one sample's rows, which lanes read in shared memory
#pragma once

#include "core/dispatch.h"
#include "gpu/strips/band.cuh"
#include "gpu/strips/family.cuh"

namespace causal_conv::gpu::strips {

// The cells along one axis.
struct Cells {
  int count;
  int first_input, first_output;  // of cell 0; either may lie before the image

  Cells(const Axis& a, int spread) : first_output(spread == 1 ? 0 : -(a.pad & 1)) {
    count = ceil_div(a.out - first_output, spread);
    first_input = (first_output - a.pad) / spread;
  }
};

inline constexpr int kBankBytes = 128;  // after these, the banks of shared memory repeat
// A row of strips of this width fits a block, in any variant.
inline constexpr int kWidestPlane = 6 * kThreads - 2;

struct Plan {
  Cells down, across;
  int rows = 0;  // of cells, in a strip
  int channels;  // of a chunk
  int units;
  Divisor chunks, packs, tiles, strips, bands;  // `strips` are those of a band
  Room x, y;

  CC_INLINE int bands_bytes() const { return x.bytes + y.bytes; }

  // Takes the height of strips that costs least. Every height sums an output in the same order.
  template <class V>
  Plan(V, const GeneralParams& p, const Context& context)
      : down(p.axes[1], V::kSpread), across(p.axes[2], V::kSpread) {
    constexpr int kTallest = 32, kMostBytes = 48 << 10;
    // A strip's start and its halo cost as much as kExtraRows rows. At a kernel's two ends, a
    // multiprocessor idles for about as long as it takes over kIdleBlocks blocks.
    constexpr int kExtraRows = V::kOpen + 2, kIdleBlocks = 2;
    const int width = ceil_div(across.count, V::kColumns), count = multiprocessors(context);
    Shape best{};
    int64_t least = INT64_MAX;
    for (int height = 1; height <= lesser(down.count, kTallest); ++height) {
      const Shape s = V::kPlanes ? in_planes<V>(p, width, height) : in_pixels<V>(p, width, height);
      const int64_t blocks = int64_t{s.units} * ceil_div(p.groups, s.channels);
      // Strips that all start in the same bank of shared memory take half as long again.
      const int64_t apart = int64_t{height} * V::kStride * p.axes[2].in * size_of(p.dtype);
      const bool conflict = V::kPlanes && s.strips > 2 && apart % kBankBytes == 0;
      const int64_t cost =
          (ceil_div(blocks, count) + kIdleBlocks) * (height + kExtraRows) * (2 + conflict);
      const int filter_bytes = s.channels * V::kSide * V::kSide * sizeof(float);
      const int bytes = Room::needed(s.channels, s.x_bytes) + Room::needed(s.channels, s.y_bytes);
      if (V::kPlanes && height > 1 && bytes + filter_bytes > kMostBytes) continue;
      if (cost < least) {
        least = cost;
        best = s;
        rows = height;
      }
    }
    channels = best.channels;
    units = best.units;
    if (V::kPlanes) {
      x = {Divisor(best.x_bytes), Room::needed(channels, best.x_bytes)};
      y = {Divisor(best.y_bytes), Room::needed(channels, best.y_bytes)};
    }
    chunks = Divisor(ceil_div(p.groups, channels));
    packs = Divisor(channels / V::kChannels);
    tiles = Divisor(width);
    strips = Divisor(best.strips);
    bands = Divisor(best.bands);
  }

 private:
  struct Shape {
    int channels, strips, bands, units;
    int x_bytes, y_bytes;  // of one plane's band
  };

  // A chunk is as wide as a warp, unless that would leave an eighth of the lanes idle.
  template <class V>
  Shape in_pixels(const GeneralParams& p, int width, int height) const {
    int lanes = kWarp;
    while (lanes > 8 && round_up(p.groups, V::kChannels * lanes) > p.groups + p.groups / 8) {
      lanes /= 2;
    }
    const int count = ceil_div(down.count, height);
    const int units = ceil_div(p.batch * count * width, kThreads / lanes);
    return {V::kChannels * lanes, count, 1, units, 0, 0};
  }

  // A block has several whole planes, or a band of one.
  template <class V>
  Shape in_planes(const GeneralParams& p, int width, int height) const {
    const int count = ceil_div(down.count, height), bands = ceil_div(count, kThreads / width);
    const int of_band = ceil_div(count, bands), cells = of_band * height;
    const Axis &h = p.axes[1], &w = p.axes[2];
    const int x_rows = bands == 1 ? h.in : lesser(h.in, (cells - 1) * V::kStride + V::kTaps);
    const int x = x_rows * w.in * size_of(p.dtype);
    const int y = lesser(h.out, cells * V::kSpread) * w.out * size_of(p.dtype);
    const int planes = bands > 1 ? 1 : lesser(kThreads / (count * width), p.groups);
    return {planes, of_band, bands, p.batch * bands, x, y};
  }
};

// A thread's strip in one unit of a chunk.
template <class T, class V>
class Strip {
 public:
  int first_channel, channels;  // of the block
  int channel;                  // counted from there
  int rows;                     // of cells; an idle thread has none

  // `shared` has room for the plan's two bands.
  CC_DEVICE Strip(const GeneralParams& p, const Plan& plan, int chunk, int unit, char* shared)
      : first_channel(chunk * plan.channels),
        channels(lesser(plan.channels, p.groups - first_channel)),
        p_(p),
        plan_(plan),
        shared_(shared) {
    const auto [member, pack] = plan.packs.divide(threadIdx.x);
    const int item =
        V::kPlanes ? threadIdx.x : unit * plan.packs.divide(kThreads).quotient + member;
    const auto [line, tile] = plan.tiles.divide(item);
    const auto [image, strip] = plan.strips.divide(line);
    const auto [sample, band] = plan.bands.divide(unit);
    sample_ = V::kPlanes ? sample : image;
    channel = V::kPlanes ? image : pack * V::kChannels;
    band_ = V::kPlanes ? band * band_rows() : 0;
    row_ = band_ + strip * plan.rows;
    column_ = tile * V::kColumns;
    const bool exists = sample_ < p.batch && channel < channels;
    rows = exists ? clamp(plan.down.count - row_, 0, plan.rows) : 0;
  }

  CC_DEVICE Band<T> input_band() const {
    const int top = input_row(band_), end = input_row(band_ + band_rows() - 1) + V::kTaps;
    return {p_.x, sample_, first_channel, channels, top, end, p_.axes[1].in, plan_.x, shared_};
  }

  CC_DEVICE Band<T> output_band() const {
    const int top = output_row(band_), end = output_row(band_ + band_rows());
    return {p_.y,           sample_, first_channel,          channels, top, end,
            p_.axes[1].out, plan_.y, shared_ + plan_.x.bytes};
  }

  CC_DEVICE Cursor<T, V, V::kSpan> input() const {
    const int end = rows ? lesser(input_row(row_ + rows - 1) + V::kTaps, p_.axes[1].in) : 0;
    return {image(p_.x, input_band()), input_row(row_), end,
            plan_.across.first_input + column_ * V::kStride, p_.axes[2].in};
  }

  CC_DEVICE Cursor<T, V, V::kColumns * V::kSpread> output() const {
    const int end = rows ? lesser(output_row(row_ + rows), p_.axes[1].out) : 0;
    return {image(p_.y, output_band()), output_row(row_), end,
            plan_.across.first_output + column_ * V::kSpread, p_.axes[2].out};
  }

 private:
  CC_DEVICE int band_rows() const { return plan_.strips.value() * plan_.rows; }
  CC_DEVICE int input_row(int cell) const { return plan_.down.first_input + cell * V::kStride; }
  CC_DEVICE int output_row(int cell) const { return plan_.down.first_output + cell * V::kSpread; }

  CC_DEVICE Image<T> image(const Volume& v, const Band<T>& band) const {
    if constexpr (V::kPlanes) return band.image(channel);
    return {v.at<T>(sample_, first_channel + channel, 0, 0, 0), static_cast<int>(v.strides[1]),
            static_cast<int>(v.strides[2])};
  }

  const GeneralParams& p_;
  const Plan& plan_;
  char* shared_;
  int sample_, band_, row_, column_;  // the last three count cells
};

// Calls `f(Tag<T>, V)`. With `kSpread`, the call's stride is how far the input is spread.
template <bool kSpread, class F>
void dispatch_variant(const GeneralParams& p, int stride, const F& f) {
  dispatch_element(p.dtype, [&](auto element) {
    dispatch_value<false, true>(p.x.channel_stride != 1, [&](auto planes) {
      constexpr bool kPlanes = planes.value;
      if (stride == 1) {
        return dispatch_value<3, 5, 7>(
            p.axes[1].taps, [&](auto side) { f(element, Variant<side.value, 1, 1, kPlanes>{}); });
      }
      dispatch_value<3, 5>(p.axes[1].taps, [&](auto side) {
        f(element, Variant<side.value, kSpread ? 1 : 2, kSpread ? 2 : 1, kPlanes>{});
      });
    });
  });
}

}  // namespace causal_conv::gpu::strips
