// to[row, c, t] = from[row, c, t], fast where `from` is adjacent in time and `to` across channels.
//
// Grid:    a grid-stride loop over tiles of 64 channels by 64 tokens.
// Thread:  moves single elements, so any alignment will do, and has all its loads in flight.
// Memory:  the tile, whose lines are an odd number of words apart.
#include "gpu/device/pack.cuh"
#include "gpu/device/transpose.cuh"

namespace causal_conv::gpu {
namespace {

constexpr int kSide = 64, kLines = 4, kThreads = kSide * kLines;
template <class T>
constexpr int kPitch = kSide + 4 / sizeof(T);

template <class T>
__global__ void CC_BOUNDS(kThreads, 4) transpose_kernel(CC_PARAM View from, CC_PARAM View to,
                                                        int channels, int length, int64_t tiles) {
  constexpr int kCount = kSide / kLines;
  const int column = threadIdx.x % kSide, line = threadIdx.x / kSide;
  const int across = ceil_div(int64_t{channels}, kSide), along = ceil_div(int64_t{length}, kSide);
  T* tile = shared_memory<T>();
  await_prior_kernels();
  for (int64_t index = blockIdx.x; index < tiles; index += gridDim.x) {
    const int64_t strip = index / across, row = strip / along;
    const int c = static_cast<int>(index - strip * across) * kSide;
    const int t = static_cast<int>(strip - row * along) * kSide;

    Pack<T, 1> values[kCount];
    const T* source = from.at<T>(row, c + line, t + column);
    const int lines_in = column < length - t ? channels - c - line : 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i, source += kLines * from.channel_stride)
      values[i] = Pack<T, 1>::load_if(i * kLines < lines_in, source);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values[i].store(tile + (line + i * kLines) * kPitch<T> + column);
    __syncthreads();

#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values[i] = Pack<T, 1>::load(tile + column * kPitch<T> + line + i * kLines);
    T* target = to.at<T>(row, c + column, t + line);
    const int lines_out = column < channels - c ? length - t - line : 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i, target += kLines * to.time_stride)
      values[i].store_if(i * kLines < lines_out, target);
    __syncthreads();
  }
}

View swap_axes(const View& view) {
  return {view.data, view.batch_stride, view.time_stride, view.channel_stride, view.dtype};
}

}  // namespace

void Transposer::run(const Copy& copy) const {
  const int64_t tiles =
      rows_ * ceil_div(int64_t{copy.channels}, kSide) * ceil_div(int64_t{copy.length}, kSide);
  const bool is_float = copy.from.dtype == DType::kFloat;  // Otherwise Half stands for bf16 too.
  const int bytes = kSide * (is_float ? kPitch<float> * 4 : kPitch<Half> * 2);
  launch(context_, "transpose", is_float ? transpose_kernel<float> : transpose_kernel<Half>,
         {lesser<int64_t>(tiles, 1 << 20), kThreads, bytes}, copy.from, copy.to, copy.channels,
         copy.length, tiles);
}

void Transposer::replace(View& view, int channels, int length, bool is_output) {
  // The kernel knows one direction, and takes the other with the axes swapped.
  const bool along = wanted_ == Inner::kTime;
  const View given = along ? swap_axes(view) : view;
  if (!view || view.dtype == DType::kDouble || given.channel_stride <= 1) return;
  const int inner = along ? length : channels, outer = along ? channels : length;
  const int64_t row = int64_t{inner} * outer;
  const View copy{context_.scratch<char>(rows_ * row * size_of(view.dtype)), row, 1, inner,
                  view.dtype};
  if (is_output) pending_[outputs_++] = {swap_axes(copy), swap_axes(given), outer, inner};
  if (!is_output) run({given, copy, inner, outer});
  view = along ? swap_axes(copy) : copy;
}

}  // namespace causal_conv::gpu
