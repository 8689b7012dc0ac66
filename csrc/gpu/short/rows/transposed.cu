// Convolution of channel-first sequences with states, forward and backward, for widths up to 8.
// staged_walk.cuh has the arithmetic.
//
// Grid:    a block for a few tiles of 32 channels. Backward, it leaves one part of the sums.
// Block:   stages a tile with 16-byte accesses along time, four threads to a channel. Each warp
//          then walks the sequences in a quarter of it, with a lane for each channel.
// Memory:  a tile of the results, one of x and, backward, one of dy.
// Why:     with lanes along time, the tokens next to the states take a second pass, which touches a
//          sector of each tensor for every sequence and channel.
#include "gpu/short/rows/row.cuh"
#include "gpu/short/rows/staged_walk.cuh"
#include "gpu/short/serving/indices.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp;
constexpr int kCopiers = kThreads / kWarp;  // of one channel
constexpr int kBatch = 5;                   // a thread's vectors of each tensor in flight
// Of one channel. Longer tiles spend less on their halos, and leave fewer blocks resident.
constexpr int kTileBytes = 256;

// In shared memory a tile's channels lie an odd number of words apart, and each starts in the same
// word, wherever it does in its first vector. That spreads the lanes over the banks.
constexpr int kLeadBytes = 12;

struct TransposedPlan {
  ByteView x, dy, results;
  const void *x_end, *dy_end;
  WalkStates states;
  SequenceSearch search;
  int tokens, pitch;  // of a tile's channel
  Divisor tiles_per_row, parts;
  int64_t tiles;  // of 32 channels

  TransposedPlan(const DepthwiseParams& p, const DepthwiseGrads& g)
      : x(p.x), dy(g.dy), results(result_of(p, g)), states(p, g), search(p) {
    const int size = size_of(p.x.dtype);
    x_end = x.data + span_of(p, p.x, p.seqlen) * size;
    dy_end = g.dy ? dy.data + span_of(p, g.dy, p.seqlen) * size : nullptr;
    // Tiles are about equal, and made of whole sectors.
    tokens = round_up(ceil_div(p.seqlen, ceil_div(p.seqlen, kTileBytes / size)), 16);
    pitch = kLeadBytes + round_up((tokens + 2 * p.history()) * size + 16 - size, 16);
    tiles_per_row = Divisor(ceil_div(p.seqlen, tokens));
    tiles = int64_t{p.batch} * tiles_per_row.value();
    // More tiles a block spend less on its sums, and fewer fill the GPU on a small input.
    constexpr int64_t kBlocksWanted = 4096, kMostTiles = 4;
    parts = Divisor(ceil_div(
        tiles, clamp<int64_t>(tiles * ceil_div(p.dim, kWarp) / kBlocksWanted, 1, kMostTiles)));
  }

  Grid grid(const DepthwiseParams& p, int tensors) const {
    return {int64_t{parts.value()} * ceil_div(p.dim, kWarp), kThreads,
            greater(tensors * kWarp * pitch + kWalkOverreadBytes, kBlockSumsBytes<kWarps>)};
  }
};

// One channel's tokens of one tensor in a tile, on both sides of the copy.
template <class T>
struct Run {
  static constexpr int kVector = kVectorElements<T>;
  using Vector = Pack<T, kVector>;

  T *global, *staged;  // its first element
  int count;

  // `place` counts the channels of the staged tensors together.
  CC_DEVICE Run(const ByteView& view, int row, int channel, int first, int count, int place,
                int pitch)
      : global(reinterpret_cast<T*>(view.at(row, channel)) + first),
        staged(reinterpret_cast<T*>(shared_memory<char>() + place * pitch + kLeadBytes +
                                    skew_of(global) * sizeof(T) % 4)),
        count(count) {}

  static CC_DEVICE int copier() { return threadIdx.x % kCopiers; }

  // These count from the start of the vector that the run starts in.
  CC_DEVICE int end() const { return skew_of(global) + count; }
  CC_DEVICE T* global_at(int i) const { return global - skew_of(global) + i; }
  CC_DEVICE uint32_t* words_at(int i) const {
    return reinterpret_cast<uint32_t*>(staged - skew_of(global) + i);
  }

  // A tensor may end within its last vector. That one is staged here, and cut off the run.
  CC_DEVICE void stage_ragged_end(const void* view_end) {
    if (count <= 0 || global_at(round_up<unsigned>(end(), kVector)) <= view_end) return;
    const int whole = (end() & -kVector) - skew_of(global);
#pragma unroll 1
    for (int i = greater(whole, 0) + copier(); i < count; i += kCopiers) staged[i] = global[i];
    count = whole;
  }

  // Copies whole vectors out, and then the elements before and after those.
  CC_DEVICE void flush() const {
    const int begin = skew_of(global) ? kVector : 0, whole_end = end() & -kVector;
    T* to = global_at(begin + copier() * kVector);
    const uint32_t* from = words_at(begin + copier() * kVector);
#pragma unroll 1
    for (int i = begin + copier() * kVector; i < whole_end; i += kCopiers * kVector) {
      Vector{from[0], from[1], from[2], from[3]}.store_if(true, to);
      to += kCopiers * kVector, from += kCopiers * 4;
    }
    const int head = begin - skew_of(global), whole = greater(whole_end - begin, 0);
#pragma unroll 1
    for (int i = copier(); i < count - whole; i += kCopiers) {
      const int at = i < head ? i : i + whole;
      Pack<T, 1>::load(staged + at).store_if(true, global + at);
    }
  }
};

// The loads of all the runs are in flight together.
template <class T, int N>
CC_DEVICE void stage(const Run<T> (&runs)[N]) {
  constexpr int kVector = Run<T>::kVector, kGap = kCopiers * kVector;
#pragma unroll 1
  for (int first = Run<T>::copier() * kVector; first < greater(runs[0].end(), runs[N - 1].end());
       first += kBatch * kGap) {
    typename Run<T>::Vector vectors[N][kBatch];
    const auto is_wanted = [&](int n, int i) { return i * kGap < runs[n].end() - first; };
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const T* from = runs[n].global_at(first);
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        vectors[n][i] = vectors[n][i].load_if(is_wanted(n, i), from + i * kGap);
    }
#pragma unroll
    for (int n = 0; n < N; ++n) {
      uint32_t* to = runs[n].words_at(first);
#pragma unroll
      for (int i = 0; i < kBatch * 4; ++i) {
        if (is_wanted(n, i / 4)) to[i / 4 * kCopiers * 4 + i % 4] = vectors[n][i / 4].words[i % 4];
      }
    }
  }
}

enum Tensor { kResults, kX, kDy };

template <class T, int kTaps, bool kBackward>
__global__ void CC_BOUNDS(kThreads, (kTaps == 4 ? 6 : 4) + (kBackward ? 0 : 2))
    transposed_kernel(CC_PARAM DepthwiseParams p, CC_PARAM TransposedPlan plan,
                      CC_PARAM PartialSums<float> sums) {
  // Neighbouring blocks take neighbouring memory.
  const auto split = plan.parts.divide(blockIdx.x);
  const int first_channel = split.quotient * kWarp, part = split.remainder;
  // The shuffle shows the compiler that the warp agrees on its sequences.
  const int lane = lane_index(), warp = shuffle<int>(threadIdx.x / kWarp, 0);
  // A warp copies 4 neighbouring channels and those 16 further on, which lie in other banks.
  const int copied = warp * 4 + lane / kCopiers % 4 + lane / 16 * 16;
  const bool copies = first_channel + copied < p.dim;
  const auto boundary = [&](int index) {
    return clamp(narrow_index(plan.search.boundaries.load(index).get()), 0, p.seqlen);
  };

  await_prior_kernels();
  if (kBackward || p.states.final) admit_next_kernel();
  StagedWalk<T, kTaps> walk(p, plan.states, first_channel + lane);
#pragma unroll 1
  for (int index = part; index < plan.tiles; index += plan.parts.value()) {
    const auto place = plan.tiles_per_row.divide(index);
    const int row = place.quotient, first = place.remainder * plan.tokens;
    const int oldest = greater(first - p.width + 1, 0);
    const auto run = [&](Tensor tensor, int channel) {
      const int begin = tensor == kX ? oldest : first;
      const int after = kBackward && tensor != kResults ? p.width - 1 : 0;
      const int end = lesser(first + plan.tokens + after, p.seqlen);
      const ByteView& view = tensor == kX ? plan.x : tensor == kDy ? plan.dy : plan.results;
      return Run<T>(view, row, first_channel + channel, begin, end - begin,
                    tensor * kWarp + channel, plan.pitch);
    };
    int t = first + warp * (plan.tokens / kWarps);
    const int end = lesser(t + plan.tokens / kWarps, p.seqlen);

    // ---- Stage the tile, and find the warp's first sequence ----
    int sequence = p.cu_seqlens ? plan.search.find(p, t) : row;
    walk.prefetch_state(sequence);
    if (copies) {
      const auto input = [&](Tensor tensor, const void* view_end) {
        Run<T> ours = run(tensor, copied);
        ours.stage_ragged_end(view_end);
        return ours;
      };
      if constexpr (kBackward) {
        stage<T, 2>({input(kX, plan.x_end), input(kDy, plan.dy_end)});
      } else {
        stage<T, 1>({input(kX, plan.x_end)});
      }
    }
    const T* x = run(kX, lane).staged;
    [[maybe_unused]] const T* dy = kBackward ? run(kDy, lane).staged : nullptr;
    T* results = run(kResults, lane).staged;
    __syncthreads();

    // ---- Walk. `t` only grows, so each token is written once whatever the boundaries hold ----
#pragma unroll 1
    for (int begin = p.cu_seqlens ? boundary(sequence) : 0; t < end; ++sequence) {
      int next = p.seqlen;
      if (p.cu_seqlens) {
        if (sequence < p.sequences) {
          next = greater(boundary(sequence + 1), begin);
          walk.prefetch_state(sequence + 1);
        } else {
          begin = end;
        }
#pragma unroll 1
        for (; t < lesser(begin, end); ++t) results[t - first] = T{};
      }
      const int tokens = lesser(next, end) - t;
      if (tokens > 0) {
        const typename StagedWalk<T, kTaps>::Stretch s{sequence, begin - t, next - t, tokens};
        if constexpr (kBackward) {
          walk.backward(s, x + (t - oldest), dy + (t - first), results + (t - first));
        } else {
          walk.forward(s, x + (t - oldest), results + (t - first));
        }
        t += tokens;
      }
      begin = next;
    }
    __syncthreads();
    if (copies) run(kResults, copied).flush();
  }

  if constexpr (kBackward) {
    // No walk has met the empty sequences.
#pragma unroll 1
    for (int sequence = part * kWarps + warp; p.cu_seqlens && sequence < p.sequences;
         sequence += plan.parts.value() * kWarps) {
      if (boundary(sequence + 1) <= boundary(sequence)) walk.store_initial({sequence, 0, 0, 0}, {});
    }
    store_block_sums<kWarps>(sums, part, first_channel + lane, walk.dfilter);
  }
}

}  // namespace

Refusal Transposed::refuse(const DepthwiseParams& p, const DepthwiseGrads& g) {
  if (const Refusal refusal = refuse_filter(p)) return refusal;
  if (!all_token_views(p, g, [](const View& view) { return view.time_stride == 1; }))
    return "this layout";
  if (!all_token_views(p, g, ByteView::fits) || !IndexTensor::fits(p.cu_seqlens))
    return "a stride this large";
  if (p.sequences == 0) return "an empty tensor";
  if (p.dim < kWarp / 2) return "so few channels";
  if (TransposedPlan(p, g).tiles > kMaxGridThreads / kThreads / ceil_div(p.dim, kWarp))
    return "a tensor this large";
  return WalkStates::refuse(p, g);
}

void Transposed::forward(const DepthwiseParams& p, Context& context) {
  const TransposedPlan plan(p, {});
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      launch(context, "transposed_forward", transposed_kernel<T, taps.value, false>,
             plan.grid(p, 2), p, plan, PartialSums<float>{});
    });
  });
}

void Transposed::backward(const DepthwiseParams& p, const DepthwiseGrads& g, Context& context) {
  const TransposedPlan plan(p, g);
  const auto sums = PartialSums<float>::allocate(plan.parts.value(), p.width, p.dim, context);
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      launch(context, "transposed_backward", transposed_kernel<T, taps.value, true>,
             plan.grid(p, 3), p, plan, sums);
    });
  });
  sums.reduce(g.dweight, g.dbias, p.channels_per_filter, context);
}

}  // namespace causal_conv::gpu::short_filter
