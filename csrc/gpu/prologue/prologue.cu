// The pass of core/prologue_params.h: states, norm, activation and borders, stored channels-last.
//
// Grid:    one block for each tile of a sample's output tokens, by a segment of the channels.
// Block:   notes in a table where each token comes from and goes to, finds the tokens' norms, and
//          then streams them through. A thread keeps one pack of channels, and walks down the tile.
// Memory:  the table, and the segment's coefficients in fp32.
// Why:     torch makes a dozen passes for this, most of them in fp32. The norm reads a tile once
//          more, but from the cache, which lets one kernel take any number of channels.
#include "core/backends.h"
#include "gpu/device/nonlinearity.cuh"
#include "gpu/device/volume.cuh"

namespace causal_conv::gpu {
namespace {

constexpr int kThreads = 256, kBlocksPerMultiprocessor = 3;
constexpr int kInFlight = 4;          // the loads that a thread starts before it uses one
constexpr int kTileBytes = 24 << 10;  // so that the tiles of a multiprocessor stay in its L1

// How the work is divided. Packs count along the channels, and tokens over a sample's output.
struct Tiling {
  int first_token, end_token, tile_tokens;
  Divisor tiles, segments, width, height;
  int packs, segment_packs;
  int norm_lanes;     // that share a token's sum of squares
  int rows, columns;  // the threads, as tokens by packs
  bool along_tokens;  // neighbouring threads take neighbouring tokens, as x is channel-first
  bool vectors;       // a pack is one access in every tensor
};

template <class T>
struct Token {
  const T* source;  // null for zeros
  T *y, *final;     // null where it is not stored
  float factor;     // what the norm multiplies it by
  bool is_input;    // and not a state, which has been through the prologue
};

// The block's shared memory. The four arrays of coefficients come first, since they load in packs.
template <class T>
struct Shared {
  float *scales, *shifts, *frequencies, *amplitudes;
  Token<T>* tokens;

  static CC_INLINE int padded(int channels) { return round_up(channels, 4); }
  static int bytes(int channels, int tokens) {
    return 4 * padded(channels) * sizeof(float) + tokens * sizeof(Token<T>);
  }

  CC_DEVICE explicit Shared(int channels)
      : scales(shared_memory<float>()),
        shifts(scales + padded(channels)),
        frequencies(shifts + padded(channels)),
        amplitudes(frequencies + padded(channels)),
        tokens(reinterpret_cast<Token<T>*>(amplitudes + padded(channels))) {}
};

// The element that position `i` of an axis with borders repeats, or -1 for a zero.
CC_DEVICE int source_of(int i, int size, Border border) {
  if (i >= 0 && i < size) return i;
  if (border == Border::kZeros) return -1;
  if (border == Border::kReplicate) return i < 0 ? 0 : size - 1;
  return i < 0 ? -i : 2 * (size - 1) - i;
}

template <class T>
CC_DEVICE Token<T> find_token(const PrologueParams& p, const Tiling& tiling, int sample,
                              int index) {
  const BorderedAxis &time = p.axes[0], &height = p.axes[1], &width = p.axes[2];
  const auto [line, w] = tiling.width.divide(index);
  const auto [t, h] = tiling.height.divide(line);
  const int64_t slot = p.slots.of(sample);
  const bool has_slot = p.slots.holds(slot);
  const bool is_fresh = p.slots.has_initial && !p.slots.has_initial.integer(sample);
  const int columns = has_slot && !is_fresh ? p.initial_len : 0;

  const int from_t = source_of(t - time.before + columns, columns + time.size, time.border);
  const int from_h = source_of(h - height.before, height.size, height.border);
  const int from_w = source_of(w - width.before, width.size, width.border);
  Token<T> token{nullptr, nullptr, nullptr, p.gain, false};
  if (from_t >= 0 && from_h >= 0 && from_w >= 0) {
    token.is_input = from_t >= columns;
    token.source = token.is_input ? p.x.at<T>(sample, 0, from_t - columns, from_h, from_w)
                                  : p.initial.at<T>(slot, 0, from_t, from_h, from_w);
  }
  if (p.y) token.y = p.y.at<T>(sample, 0, t, h, w);
  const int column = t - (time.before + time.size - p.final_len);
  const bool is_inside = from_h == h - height.before && from_w == w - width.before;
  if (has_slot && column >= 0 && column < p.final_len && is_inside && (from_h | from_w) >= 0) {
    token.final = p.final.at<T>(slot, 0, column, from_h, from_w);
  }
  return token;
}

template <class T>
CC_DEVICE void stage_coefficients(const PrologueParams& p, const Shared<T>& shared, int sample,
                                  int first_channel, int count) {
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += kThreads) {
    const int channel = first_channel + i;
    shared.scales[i] = p.scale ? load_any<Math, float>(p.scale, sample, channel, 0) : 1;
    // Adding -0 changes no value, not even the sign of a zero.
    shared.shifts[i] = p.shift ? load_any<Math, float>(p.shift, sample, channel, 0) : -0.0f;
    if (p.activation.kind == Nonlinearity::kSnake) {
      const Snake snake = snake_of<T>(p.activation, channel);
      shared.frequencies[i] = snake.frequency;
      shared.amplitudes[i] = snake.amplitude;
    }
  }
}

// A pack of a token's channels, or zeros if `token` is null.
template <int N, bool kVector, class T>
CC_DEVICE Pack<T, N> load_pack(const T* token, int channel, int64_t stride) {
  if constexpr (kVector || N == 1) {
    return Pack<T, N>::load_if(token, token + channel * (kVector ? 1 : stride));
  } else {
    return Pack<T, N>::gather(
        [&](int i) { return Pack<T, 1>::load_if(token, token + (channel + i) * stride)[0]; });
  }
}

// A token's sum has the same order wherever the token lies, so chunks keep the bits of one call.
template <int N, bool kVector, class T>
CC_DEVICE void find_norms(const PrologueParams& p, const Tiling& tiling, Token<T>* tokens,
                          int count) {
  const int lanes = tiling.norm_lanes, lane = threadIdx.x % lanes;
#pragma unroll 1
  for (int first = 0; first < count; first += kThreads / lanes) {
    const int row = first + threadIdx.x / lanes;
    const T* source = row < count && tokens[row].is_input ? tokens[row].source : nullptr;
    float sum = 0;
#pragma unroll 1
    for (int pack = lane; pack < tiling.packs; pack += kInFlight * lanes) {
      Pack<T, N> loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int own = pack + i * lanes;
        loaded[i] = load_pack<N, kVector>(own < tiling.packs ? source : nullptr, own * N,
                                          p.x.channel_stride);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        for (const float value : loaded[i].widen().values) sum = Math::fma(value, value, sum);
      }
    }
    for (int other = 1; other < lanes; other *= 2) sum += shuffle_xor(sum, other);
    if (source && lane == 0) {
      tokens[row].factor *= p.norm == Norm::kRms ? Math::rsqrt(sum / p.channels + p.eps)
                                                 : lesser(Math::rsqrt(sum), 1 / p.eps);
    }
  }
}

// Takes the pack at `channel`, which is `within` its segment, through a thread's tokens.
template <int N, bool kVector, class T>
CC_DEVICE void stream_pack(const PrologueParams& p, const Shared<T>& shared, int channel,
                           int within, int first_row, int rows, int count) {
  const Floats<N> scale = Pack<float, N>::load(shared.scales + within).widen();
  const Floats<N> shift = Pack<float, N>::load(shared.shifts + within).widen();
#pragma unroll 1
  for (int row = first_row; row < count; row += kInFlight * rows) {
    Pack<T, N> loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Token<T>& token = shared.tokens[lesser(row + i * rows, count - 1)];
      loaded[i] = load_pack<N, kVector>(row + i * rows < count ? token.source : nullptr, channel,
                                        (token.is_input ? p.x : p.initial).channel_stride);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (row + i * rows >= count) break;
      const Token<T> token = shared.tokens[row + i * rows];
      Pack<T, N> pack = loaded[i];
      if (token.is_input) {
        if (p.to_addend) {
          const char* addend = reinterpret_cast<const char*>(token.source + channel) + p.to_addend;
          pack = pack.narrow(pack.widen() + pack.load_if(true, addend).widen());
        }
        Floats<N> z = Math::fma(pack.widen() * splat<N>(token.factor), scale, shift);
        with_nonlinearity<T, N>(p.activation.kind, shared.frequencies + within,
                                shared.amplitudes + within,
                                [&](const auto& activate) CC_INLINE_LAMBDA { z = activate(z); });
        pack = pack.narrow(z);
      }
      pack.store_if(token.y, token.y + channel);
      if constexpr (kVector) {
        pack.store_if(token.final, token.final + channel);
      } else if (token.final) {
#pragma unroll
        for (int c = 0; c < N; ++c) token.final[(channel + c) * p.final.channel_stride] = pack[c];
      }
    }
  }
}

template <class T, int N, bool kVector>
__global__ void CC_BOUNDS(kThreads, kBlocksPerMultiprocessor + kVector)
    prologue_kernel(CC_PARAM PrologueParams p, CC_PARAM Tiling tiling) {
  const auto [rest, segment] = tiling.segments.divide(blockIdx.x);
  const auto [sample, tile] = tiling.tiles.divide(rest);
  const int first_token = tiling.first_token + tile * tiling.tile_tokens;
  const int count = lesser(tiling.tile_tokens, tiling.end_token - first_token);
  const int first_pack = segment * tiling.segment_packs;
  const int packs = lesser(tiling.segment_packs, tiling.packs - first_pack);
  const int thread = threadIdx.x;
  const Shared<T> shared(tiling.segment_packs * N);

  await_prior_kernels();
  stage_coefficients(p, shared, sample, first_pack * N, packs * N);
  if (thread < count) {
    const Token<T> token = find_token<T>(p, tiling, sample, first_token + thread);
    shared.tokens[thread] = token;
    // The whole tile is then on its way at once, though a thread has only a few loads in flight.
    if (kVector && token.source)
      prefetch_to_l2(token.source + first_pack * N, packs * N * sizeof(T));
  }
  __syncthreads();
  if (p.norm != Norm::kNone) {
    find_norms<N, kVector>(p, tiling, shared.tokens, count);
    __syncthreads();
  }

  if (thread >= tiling.rows * tiling.columns) return;
  const int row = tiling.along_tokens ? thread % tiling.rows : thread / tiling.columns;
  const int column = tiling.along_tokens ? thread / tiling.rows : thread % tiling.columns;
#pragma unroll 1
  for (int pack = column; pack < packs; pack += tiling.columns) {
    stream_pack<N, kVector>(p, shared, (first_pack + pack) * N, pack * N, row, tiling.rows, count);
  }
}

Tiling plan_tiles(const PrologueParams& p, int pack, const Context& context) {
  const BorderedAxis& time = p.axes[0];
  const int frame = p.axes[1].whole() * p.axes[2].whole();
  Tiling t;
  t.first_token = p.y ? 0 : (time.before + time.size - p.final_len) * frame;
  t.end_token = (p.y ? time.whole() : time.before + time.size) * frame;
  t.width = Divisor(p.axes[2].whole());
  t.height = Divisor(p.axes[1].whole());
  t.vectors = pack > 1;
  for (const Volume* volume : {&p.x, &p.initial, &p.final}) {
    t.vectors &= !*volume || packs_along(*volume, volume->channel_stride, pack, p.dtype);
  }

  // Narrow segments have few coefficients to stage, but each would find the norms again.
  t.packs = p.channels / pack;
  t.segments = Divisor(ceil_div(t.packs, p.norm == Norm::kNone ? kWarp : kThreads));
  t.segment_packs = ceil_div(t.packs, t.segments.value());
  t.norm_lanes = 1;
  while (t.norm_lanes < kWarp && t.norm_lanes * kInFlight < t.packs) t.norm_lanes *= 2;
  t.along_tokens = p.x.channel_stride > 1;
  t.columns = t.along_tokens ? lesser(t.segment_packs, kThreads / kWarp) : t.segment_packs;
  t.rows = kThreads / t.columns;

  // A tile is a whole number of turns, and a small call has small ones, to reach more of the GPU.
  const int tokens = t.end_token - t.first_token, turn = kInFlight * t.rows;
  const int64_t all = int64_t{tokens} * p.batch * t.segments.value();
  const int64_t share = all / (2 * kBlocksPerMultiprocessor * multiprocessors(context));
  const int most = kTileBytes / (t.segment_packs * pack * size_of(p.dtype));
  t.tile_tokens = lesser(round_up(int(clamp<int64_t>(share, 1, most)), turn), kThreads);
  t.tiles = Divisor(ceil_div(tokens, t.tile_tokens));
  return t;
}

constexpr int kFillBlocks = 8;  // for each sample; most find that it has a slot, and end

__global__ void fill_unserved_kernel(CC_PARAM PrologueParams p, int64_t elements) {
  admit_next_kernel();
  await_prior_kernels();
  const int sample = blockIdx.x / kFillBlocks;
  const int64_t slot = p.slots.of(sample);
  if (p.slots.holds(slot)) return;
  const View y{p.y.data, p.y.batch_stride, 1, 0, p.dtype};
  const int64_t first = blockIdx.x % kFillBlocks * kThreads + threadIdx.x;
  for (int64_t i = first; i < elements; i += kFillBlocks * kThreads) {
    store_any<Math>(y, sample, i, 0, slot < 0 ? 0 : __builtin_nanf(""));
  }
}

}  // namespace

void prologue(const PrologueParams& p, Context& context) {
  dispatch_element(p.dtype, [&]<class T>(Tag<T>) {
    constexpr int kPack = 16 / sizeof(T);
    const int pack = p.channels % kPack == 0 ? kPack : 1;
    const Tiling t = plan_tiles(p, pack, context);
    const Grid grid{int64_t{p.batch} * t.tiles.value() * t.segments.value(), kThreads,
                    Shared<T>::bytes(t.segment_packs * pack, t.tile_tokens)};
    if (t.vectors) return launch(context, "prologue", prologue_kernel<T, kPack, true>, grid, p, t);
    launch(context, "prologue_strided",
           pack > 1 ? prologue_kernel<T, kPack, false> : prologue_kernel<T, 1, false>, grid, p, t);
  });
}

void fill_unserved(const PrologueParams& p, Context& context) {
  const int64_t elements = int64_t{p.channels} * p.axes[0].size * p.axes[1].size * p.axes[2].size;
  launch(context, "fill_unserved", fill_unserved_kernel, {int64_t{p.batch} * kFillBlocks, kThreads},
         p, elements);
}

}  // namespace causal_conv::gpu
