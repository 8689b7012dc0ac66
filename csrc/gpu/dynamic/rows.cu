// Dynamic convolution of channel-first rows of any length and alignment, forward and backward.
// tiled.cu has the formulas.
//
// Grid:    a warp for 128 tokens of a *chunk*, which is 8 channels of a head. For the filter
//          gradient, a block for 8 taps of 128 tokens, whose warps share out the head's chunks.
// Thread:  takes every 32nd token, so its accesses to taps and results are coalesced. It uses each
//          tap for all 8 channels, while the next one is on its way.
// Memory:  the warp's inputs with their halo, as they lie in memory.
// Why:     rows of an odd length all start elsewhere in their vectors, which only shared memory
//          can read at no cost.
#include "gpu/device/excerpt.cuh"
#include "gpu/device/partial_sums.cuh"
#include "gpu/dynamic/band.cuh"
#include "gpu/dynamic/family.cuh"

namespace causal_conv::gpu::dynamic {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp;
constexpr int kChannels = 8, kSteps = 4, kTokens = kSteps * kWarp;
constexpr int kCopiers = kWarp / kChannels;
constexpr int kGradientTaps = 8;  // of a block
constexpr int kMostTaps = 128, kMostPrefetchedTaps = 32;

// A tensor that is staged, and the bytes that a channel of it takes in shared memory.
struct Source {
  View view;
  const void* end;
  int length, halo, pitch;

  Source(const DynamicParams& p, const View& view, int length, int halo)
      : view(view), length(length), halo(halo) {
    const int size = size_of(view.dtype);
    const int64_t span = (p.batch - 1) * view.batch_stride + (p.dim - 1) * view.channel_stride;
    end = static_cast<const char*>(view.data) + (span + length) * size;
    pitch = excerpt_bytes(kTokens + halo, size);
  }

  CC_INLINE int block_bytes() const { return kWarps * kChannels * pitch; }
};

// Jobs for a (row, head, tile, inner) space.
struct Jobs {
  Divisor inners, tiles, heads;
  int64_t count;

  struct Job {
    int row, head, tile, inner;
  };

  Jobs(const DynamicParams& p, int length, int inner)
      : inners(inner),
        tiles(ceil_div(length, kTokens)),
        heads(p.heads),
        count(int64_t{p.batch} * p.heads * inner * tiles.value()) {}

  CC_DEVICE Job at(int index) const {
    const auto [place, inner] = inners.divide(index);
    const auto [row_head, tile] = tiles.divide(place);
    const auto [row, head] = heads.divide(row_head);
    return {row, head, tile, inner};
  }
};

// A warp's chunk. The places beyond the head's last channel repeat that one.
struct Chunk {
  int first, count;
  int own;  // the channel that this lane helps to stage

  CC_DEVICE Chunk(const DynamicParams& p, int head, int index)
      : first(head * p.channels_per_head + index * kChannels),
        count(lesser(p.channels_per_head - index * kChannels, kChannels)),
        own(first + lesser(lane_index() / kCopiers, count - 1)) {}
};

// A chunk's tokens from `token` on, which this starts to copy. The block has the tensor's bytes
// from `offset` on.
template <class T>
class StagedChunk {
 public:
  CC_DEVICE StagedChunk(const Source& source, int row, const Chunk& chunk, int token, int offset)
      : excerpt_(element<T>(source.view, row, chunk.own), source.length, token,
                 kTokens + source.halo),
        offset_(offset + threadIdx.x / kCopiers * source.pitch) {
    excerpt_.request(at(offset_), source.end);
    commit_copies();
  }

  CC_DEVICE void await() const {
    await_copies();
    sync_warp();
    excerpt_.clip(at(offset_));
    sync_warp();
  }

  // The lane's first token of a channel. The whole warp must call it.
  CC_DEVICE const T* channel(int c) const {
    return at(shuffle<int>(offset_ + excerpt_.skew() * sizeof(T), c * kCopiers)) + lane_index();
  }

 private:
  static CC_DEVICE T* at(int offset) {
    return reinterpret_cast<T*>(shared_memory<char>() + offset);
  }

  Excerpt<T, kCopiers> excerpt_;
  int offset_;
};

template <class T>
CC_DEVICE float load(const T* address) {
  return Pack<T, 1>::load(address).widen()[0];
}

template <class T, class W>
__global__ void CC_BOUNDS(kThreads, 6)
    rows_band_kernel(CC_PARAM DynamicParams p, CC_PARAM Band band, CC_PARAM Source in,
                     CC_PARAM Jobs jobs) {
  // The shuffle shows the compiler that the warp agrees on its job.
  const Jobs::Job job = jobs.at(shuffle<int>((blockIdx.x * kThreads + threadIdx.x) / kWarp, 0));
  if (job.row >= p.batch) return;
  const Chunk chunk(p, job.head, job.inner);
  const int token = job.tile * kTokens + lane_index();

  // Transposed, a tap is that of the filter one token on, and one place back in it.
  const View& filters = band.filters.first_tap;
  const int moves = band.transposed,
            token_bytes = static_cast<int>(filters.time_stride * sizeof(W));
  const int tap_bytes = static_cast<int>(band.filters.tap_stride * sizeof(W));
  const int next_tap_bytes = moves ? token_bytes - tap_bytes : tap_bytes;
  int source = token - moves * band.back;
  const char* tap =
      offset_by(offset_by(element<W>(filters, job.row, job.head), source, token_bytes),
                moves * (p.width - 1), tap_bytes);
  Pack<W, 1> next[kSteps];
  const auto load_tap = [&](int j) {
    const unsigned length = j < p.width ? p.out_len : 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      next[step] = Pack<W, 1>::load_if(static_cast<unsigned>(source + step * kWarp) < length,
                                       offset_by(tap, step * kWarp, token_bytes));
    }
    source += moves, tap += next_tap_bytes;
  };

  // ---- Stage the inputs ----
  await_prior_kernels();
  const StagedChunk<T> staged(in, job.row, chunk, job.tile * kTokens - band.back, 0);
  load_tap(0);
  // One tap ahead hides only a cache's latency. A lane asks for every 16th token of a later tap.
  const int hinted = source - lane_index() + lane_index() % 8 * 16;
#pragma unroll 1
  for (int j = lane_index() / 8; j < lesser(p.width - 1, kMostPrefetchedTaps); j += kWarp / 8) {
    prefetch_if(static_cast<unsigned>(hinted + moves * j) < static_cast<unsigned>(p.out_len),
                offset_by(offset_by(tap, hinted - source, token_bytes), j, next_tap_bytes));
  }
  const float own_bias = band.bias ? load_any<Math, float>(band.bias, 0, chunk.own, 0) : 0;
  const T* inputs[kChannels];
#pragma unroll
  for (int c = 0; c < kChannels; ++c) inputs[c] = staged.channel(c);
  staged.await();

  // ---- Take the taps in turn ----
  Floats<kSteps> sums[kChannels]{};
#pragma unroll 1
  for (int j = 0; j < p.width; ++j) {
    Floats<kSteps> weights;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) weights[step] = next[step].widen()[0];
    load_tap(j + 1);
#pragma unroll
    for (int i = 0; i < kChannels * kSteps; ++i) {
      const int c = i / kSteps, step = i % kSteps;
      sums[c][step] = Math::fma(weights[step], load(inputs[c] + j + step * kWarp), sums[c][step]);
    }
  }

  T* out = element<T>(band.out, job.row, chunk.first) + token;
#pragma unroll
  for (int c = 0; c < kChannels && c < chunk.count; ++c, out += band.out.channel_stride) {
    const float bias = shuffle(own_bias, c * kCopiers);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Pack<T, 1>::narrow({sums[c][step] + bias})
          .store_if(step * kWarp < band.out_length - token, out + step * kWarp);
    }
  }
}

// The blocks of the first taps also add up dy, and leave one part of the bias gradient's sums.
template <class T>
__global__ void CC_BOUNDS(kThreads, 6)
    rows_filter_gradient_kernel(CC_PARAM DynamicParams p, CC_PARAM DynamicGrads g,
                                CC_PARAM Source x, CC_PARAM Source dy, CC_PARAM Jobs jobs,
                                CC_PARAM PartialSums<float> bias_sums) {
  const Jobs::Job job = jobs.at(blockIdx.x);
  const int lane = lane_index(), warp = shuffle<int>(threadIdx.x / kWarp, 0);
  const int first_tap = job.inner * kGradientTaps, first_token = job.tile * kTokens;

  await_prior_kernels();
  Floats<kSteps> sums[kGradientTaps]{};
#pragma unroll 1
  for (int index = warp; index * kChannels < p.channels_per_head; index += kWarps) {
    const Chunk chunk(p, job.head, index);
    const StagedChunk<T> inputs(x, job.row, chunk, first_token - p.pad_left + first_tap, 0);
    const StagedChunk<T> gradients(dy, job.row, chunk, first_token, x.block_bytes());
    inputs.await(), gradients.await();
#pragma unroll 1
    for (int c = 0; c < chunk.count; ++c) {
      const T *window = inputs.channel(c), *first_gradient = gradients.channel(c);
      Floats<kSteps> gradient;
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        gradient[step] = load(first_gradient + step * kWarp);
#pragma unroll
      for (int k = 0; k < kGradientTaps; ++k) {
        if (k == kGradientTaps / 2 && first_tap + k >= p.width) break;
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
          sums[k][step] = Math::fma(gradient[step], load(window + k + step * kWarp), sums[k][step]);
      }
      if (!bias_sums.data || first_tap > 0) continue;
      static_assert(kSteps == 4);
      const float sum = warp_sum(gradient[0] + gradient[1] + gradient[2] + gradient[3]);
      if (lane == 0)
        bias_sums.at(job.row * jobs.tiles.value() + job.tile, 0, chunk.first + c) = sum;
    }
    sync_warp();
  }

  // ---- Add the warps' sums, where the inputs were. A thread takes one token ----
  float* all = shared_memory<float>();
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kGradientTaps * kSteps; ++i)
    all[(warp * kGradientTaps * kSteps + i) * kWarp + lane] = sums[i / kSteps][i % kSteps];
  __syncthreads();
  static_assert(kTokens == kThreads);
  const int token = first_token + threadIdx.x;
#pragma unroll 1
  for (int k = 0; k < lesser(p.width - first_tap, kGradientTaps) && token < p.out_len; ++k) {
    float sum = 0;
#pragma unroll
    for (int other = 0; other < kWarps; ++other)
      sum += all[(other * kGradientTaps + k) * kTokens + threadIdx.x];
    store_any<Math>(g.dweight.tap(first_tap + k), job.row, job.head, token, sum);
  }
}

void launch_band(const char* name, const DynamicParams& p, const Band& band, Context& context) {
  const Source in(p, band.in, band.in_length, p.width - 1);
  const Jobs jobs(p, band.out_length, ceil_div(p.channels_per_head, kChannels));
  const Grid grid{ceil_div(jobs.count, kWarps), kThreads, in.block_bytes()};
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    const auto kernel =
        p.weight.first_tap.dtype == p.x.dtype ? rows_band_kernel<T, T> : rows_band_kernel<T, float>;
    launch(context, name, kernel, grid, p, band, in, jobs);
  });
}

}  // namespace

Refusal Rows::refuse(const DynamicParams& p, const DynamicGrads& g) {
  if (const Refusal refusal = Strided::refuse(p, g)) return refusal;
  for (const View* view : {&p.x, &p.y, &g.dy, &g.dx}) {
    if (*view && view->time_stride != 1) return "this layout";
  }
  if (p.channels_per_head < kChannels / 2) return "heads of under 4 channels";
  if (p.seqlen < kTokens / 4) return "rows of under 32 tokens";
  if (p.width > kMostTaps) return "a width over 128";
  const int inner =
      greater(ceil_div(p.channels_per_head, kChannels), ceil_div(p.width, kGradientTaps));
  const bool fits = Jobs(p, p.seqlen, inner).count <= kMaxGridThreads / kThreads;
  return fits ? nullptr : "more tiles than one grid covers";
}

void Rows::forward(const DynamicParams& p, Context& context) {
  launch_band("rows_dynamic_forward", p, forward_band(p), context);
}

void Rows::backward(const DynamicParams& p, const DynamicGrads& g, Context& context) {
  launch_band("rows_dynamic_dx", p, backward_band(p, g), context);
  const Source x(p, p.x, p.seqlen, kGradientTaps - 1), dy(p, g.dy, p.out_len, 0);
  const Jobs jobs(p, p.out_len, ceil_div(p.width, kGradientTaps));
  const int64_t parts = int64_t{p.batch} * jobs.tiles.value();
  const auto sums =
      g.dbias ? PartialSums<float>::allocate(parts, 0, p.dim, context) : PartialSums<float>{};
  constexpr int kSumBytes = kWarps * kGradientTaps * kTokens * sizeof(float);
  const Grid grid{jobs.count, kThreads, greater(x.block_bytes() + dy.block_bytes(), kSumBytes)};
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    launch(context, "rows_dynamic_dweight", rows_filter_gradient_kernel<T>, grid, p, g, x, dy, jobs,
           sums);
  });
  if (g.dbias) sums.reduce({}, g.dbias, 1, context);
}

}  // namespace causal_conv::gpu::dynamic
