// The im2col matrix as TMA reads it: in boxes of some pixels by 128 bytes of one tap's channels.
#pragma once

#include <optional>

#include "core/prologue_params.h"
#include "gpu/gemm/im2col.cuh"
#include "gpu/gemm/operands.cuh"
#include "gpu/gemm/ring.cuh"

namespace causal_conv::gpu::gemm {

// A convolution whose input TMA can read. That is channels-last, or else it is `planes`: the filter
// is 1x1, a sample's pixels make one axis, and a box comes out transposed.
struct Boxed {
  GeneralParams p;
  bool planes = false;

  // A box of planes cannot go on into the next sample.
  int padded_width() const { return round_up(p.axes[kLastAxis].out, planes ? kBoxRows : 1); }
  int64_t pixels() const {
    return int64_t{p.batch} * p.axes[0].out * p.axes[1].out * padded_width();
  }

  // The distance between pixels where a channels-last input is the matrix itself, and otherwise 0.
  // TMA's tiled mode reads that a little sooner than its im2col mode.
  int64_t matrix_pitch() const {
    int64_t pitch = p.x.batch_stride;
    for (int i = 0; i < kAxes; ++i) pitch = p.axes[i].out > 1 ? p.x.strides[i] : pitch;
    const bool is_matrix = !planes && std::ranges::all_of(p.axes, &Axis::is_identity) &&
                           has_pixel_pitch(p, p.x, pitch) &&
                           (p.batch == 1 || p.x.batch_stride == pitch * p.out_pixels());
    return is_matrix ? pitch : 0;
  }
};

// The count of axes that a tensor map needs for the pixels.
inline int spatial_rank(const GeneralParams& p) {
  return !p.axes[0].is_trivial() ? 3 : !p.axes[1].is_trivial() ? 2 : 1;
}

// A tensor map has 16 bits for the padding of all axes, 16 for a tap's place, and steps of up to 8.
inline bool fits_a_map(const GeneralParams& p) {
  const int limit = 1 << 16 / spatial_rank(p);
  return std::ranges::all_of(p.axes, [&](const Axis& a) {
    const int before = -a.pad, after = a.source(a.out - 1, 0) - (a.in - 1);
    return a.stride <= 8 && (a.taps - 1) * a.dilation < limit &&
           lesser(before, after) >= -limit / 2 && greater(before, after) < limit / 2;
  });
}

// Views a 1x1 convolution as one of planes, if its tensors allow it and few boxes are ragged.
template <class T>
std::optional<Boxed> as_planes(GeneralParams p) {
  const int64_t pixels = p.out_pixels(), padded = round_up(pixels, kBoxRows);
  if (!has_planes<T>(p) || (p.y && !has_pixel_pitch(p, p.y, 1)) || 4 * pixels < 3 * padded ||
      padded * p.batch > kMaxLength || p.x.channel_stride == 0 ||
      (p.batch > 1 && p.x.batch_stride == 0)) {
    return {};
  }
  p.axes[0] = p.axes[1] = {}, p.axes[kLastAxis] = {.in = int(pixels), .out = int(pixels)};
  return Boxed{p, true};
}

// A few channels under many taps, as in a video's first layer, would be gathered element by element
// for each tap. They are gathered once for each row of taps instead. That changes the order of the
// sum, so it follows from the filter alone.
template <class T>
bool stacks_rows(const Im2col<T>& x, const PhaseGroup& phases) {
  const GeneralParams& p = x.p;
  return p.groups == 1 && phases.count() == 1 && p.in_channels % kMmaDepth<T> != 0 &&
         p.axes[kLastAxis].stride == 1 && p.axes[kLastAxis].taps > 1 &&
         p.taps() > p.axes[kLastAxis].taps && x.chunks > 2 * kSwizzleChunks &&
         stacked_channels(p) <= 128 && p.out_channels >= stacked_channels(p) && fits_a_map(p);
}

// At most this much is copied to give TMA the input.
template <class T>
int64_t copy_bytes(const Im2col<T>& x, bool is_stacked) {
  const GeneralParams& p = x.p;
  const int64_t lines = int64_t{p.batch} * p.axes[0].out * p.axes[1].out;
  if (is_stacked) return lines * p.axes[kLastAxis].in * stacked_channels(p) * sizeof(T);
  if (x.has_chunks() || as_planes<T>(p)) return 0;
  return p.batch * p.in_pixels() * p.groups * round_up(p.in_channels, kChunk<T>) * sizeof(T);
}

// Gives TMA the im2col matrix of `x`, by way of a copy where it must. Returns nothing where a
// block's own threads should load it. For floats the two differ in their rounding, so there the
// answer follows from the filter alone, and a chunk of a sample keeps its bits.
template <class T>
std::optional<Boxed> box_input(const Im2col<T>& x, bool may_be_planes, Context& context) {
  const GeneralParams& p = x.p;
  // An instruction of the tensor cores must not reach into the next tap or group.
  const auto whole_instructions = [&](int64_t taps, int channels) {
    return channels % kMmaDepth<T> == 0 || (taps == 1 && p.groups == 1);
  };
  const bool keeps_taps = !x.folded && fits_a_map(p) &&
                          whole_instructions(p.taps(), p.in_channels) &&
                          p.in_pixels() <= kMaxLength;
  // Where filters barely overlap, the matrix is no larger than a channels-last copy of the input.
  const Axis* a = p.axes;
  const int64_t inputs = sizeof(T) == 2
                             ? p.in_pixels()
                             : p.out_pixels() * lesser(a[0].stride, a[0].taps) *
                                   lesser(a[1].stride, a[1].taps) * lesser(a[2].stride, a[2].taps);
  const bool is_small = whole_instructions(1, x.chunks * kChunk<T>) &&
                        x.chunks * p.out_pixels() / ceil_div(p.in_channels, kChunk<T>) <= inputs;
  if (!keeps_taps && !is_small) return {};

  bool has_stride_0 = p.batch > 1 && p.x.batch_stride == 0;
  for (int i = 0; i < kAxes; ++i) has_stride_0 |= p.axes[i].in > 1 && p.x.strides[i] == 0;
  if (keeps_taps && x.has_chunks() && !has_stride_0) return Boxed{p};
  if (keeps_taps && may_be_planes) {
    if (const auto planes = as_planes<T>(p)) return planes;
  }

  // A product gathers a small matrix for each tile of filters. That beats a copy if it takes one
  // step, or has two tiles at most, and blocks enough to hide how long each step then takes.
  const int64_t blocks = int64_t{ceil_div(x.pixels, kTileHeight)} * p.groups;
  const int steps = ceil_div(x.chunks, kSwizzleChunks);
  const bool is_hidden = steps <= 2 || blocks >= multiprocessors(context);
  const bool gathers = is_small && (steps == 1 || (p.out_channels <= 256 && is_hidden));
  if (sizeof(T) == 2 && (gathers || x.has_chunks())) return {};
  if (is_small) {
    return Boxed{pointwise_on(p, store_im2col(p, context), x.chunks * kChunk<T>, &Axis::out)};
  }
  GeneralParams on_copy = p;
  on_copy.x = store_im2col(pointwise_on(p, p.x, p.in_channels, &Axis::in), context);
  on_copy.in_channels = round_up(p.in_channels, kChunk<T>);
  return Boxed{on_copy};
}

class Boxes {
 public:
  const tma::Map map;
  const bool planes, matrix;
  const int channels;    // of one group
  const Divisor of_tap;  // the boxes of one tap
  const int count;       // the boxes along a row of the matrix

  // A box of planes always has 64 rows.
  Boxes(const Boxed& input, int rows, const Context& context)
      : map(tma::describe(tensor_of(input, rows), context)),
        planes(input.planes),
        matrix(input.matrix_pitch() != 0),
        channels(input.p.in_channels),
        of_tap(ceil_div(channels, kSwizzleBytes / size_of(input.p.dtype))),
        count(static_cast<int>(input.p.taps()) * of_tap.value()),
        grid_(input.p),
        filter_width_(input.p.axes[2].taps),
        filter_height_(input.p.axes[1].taps),
        rank_(2 + spatial_rank(input.p)) {
    grid_.width = Divisor(matrix ? input.pixels() : input.padded_width());
    std::ranges::copy(input.p.axes, axes_);
  }

  template <class T>
  CC_DEVICE Tap tap(int box) const {
    const auto [index, within_tap] = of_tap.divide(box);
    const auto [rest, w] = filter_width_.divide(index);
    const auto [d, h] = filter_height_.divide(rest);
    return {d, h, w, within_tap * kTileDepth<T>};
  }

  // Where the first tap meets the first of a box's pixels.
  CC_DEVICE Pixel locate(int pixel) const {
    const Pixel at = grid_.locate(pixel);
    return {at.sample, axes_[0].source(at.d, 0), axes_[1].source(at.h, 0),
            axes_[2].source(at.w, 0)};
  }

  CC_DEVICE void load(char* to, const Pixel& at, int group, const Tap& tap,
                      tma::Barrier& landed) const {
    const int channel = group * channels + tap.channel;
    if (planes) return tma::load_tiled(to, map, at.w, channel, at.sample, landed);
    if (matrix) return tma::load_tiled(to, map, channel, at.w, 0, landed);
    const tma::Corner corner{
        {channel, at.w, at.h, at.d, at.sample},
        {0, tap.w * axes_[2].dilation, tap.h * axes_[1].dilation, tap.d * axes_[0].dilation}};
    tma::load_im2col(to, map, rank_, corner, landed);
  }

 private:
  static tma::Tensor tensor_of(const Boxed& input, int rows) {
    const GeneralParams& p = input.p;
    const int all_channels = p.groups * p.in_channels, bytes = size_of(p.dtype);
    if (input.planes) {
      return {p.x.data,
              bytes,
              3,
              {p.out_pixels(), all_channels, p.batch},
              {1, p.x.channel_stride, p.x.batch_stride},
              kBoxRows,
              1};
    }
    if (const int64_t pitch = input.matrix_pitch()) {
      return {p.x.data, bytes, 3, {all_channels, input.pixels(), 1}, {1, pitch}, rows, 1};
    }
    const int rank = 2 + spatial_rank(p);
    tma::Tensor tensor{p.x.data, bytes, rank, {all_channels}, {1}, rows};
    for (int i = 1; i < rank - 1; ++i) {
      const Axis& a = p.axes[kAxes - i];
      tensor.sizes[i] = a.in, tensor.strides[i] = p.x.strides[kAxes - i], tensor.step[i] = a.stride;
      tensor.first[i] = a.source(0, 0), tensor.last[i] = a.source(a.out - 1, 0);
    }
    tensor.sizes[rank - 1] = p.batch, tensor.strides[rank - 1] = p.x.batch_stride;
    return tensor;
  }

  PixelGrid grid_;
  Divisor filter_width_, filter_height_;
  Axis axes_[kAxes];
  int rank_;
};

// The products that load by TMA. The forward one returns false if it does not take the call.
bool forward_by_tma(const GeneralParams& p, const PhaseGroup& phases, const Epilogue& epilogue,
                    Context& context);

}  // namespace causal_conv::gpu::gemm
