// The gradients of a depthwise filter on images, and of its bias:
//
//   dweight[c, k] = sum_{n, p} dy[n, c, p] * x[n, c, p * stride + k - pad]
//
// Grid:    one block for each chunk of channels and part of the units.
// Thread:  walks a strip of each of those units, with the sums of its whole filter in registers.
// Memory:  in planes, a band of x and one of dy. At the end the threads' sums meet there, and a
//          second kernel adds the parts in order.
// Why:     as for forward.cu. Atomics would add in another order on every run.
#include "gpu/device/partial_sums.cuh"
#include "gpu/strips/plan.cuh"

namespace causal_conv::gpu::strips {
namespace {

// The threads' sums lie in shared memory as (tap, channel of the thread, thread).
constexpr int kPitch = kThreads + 1;

template <class V>
struct FilterSums {
  static constexpr int kBias = V::kSide * V::kSide;
  static constexpr int kBytes = (kBias + 1) * V::kChannels * kPitch * sizeof(float);

  typename V::Values taps[kBias + 1]{};

  // Adds up the block's threads that share a channel.
  CC_DEVICE void store(const PartialSums<float>& partial, const Plan& plan, int part,
                       int first_channel) const {
    float* shared = shared_memory<float>();
#pragma unroll
    for (int i = 0; i < (kBias + 1) * V::kChannels; ++i) {
      shared[i * kPitch + threadIdx.x] = taps[i / V::kChannels][i % V::kChannels];
    }
    __syncthreads();
    const int packs = plan.packs.value();
    const int members = V::kPlanes ? plan.strips.value() * plan.tiles.value() : kThreads / packs;
    for (int i = threadIdx.x; i < (kBias + 1) * V::kChannels * packs; i += kThreads) {
      const auto [line, pack] = plan.packs.divide(i);
      const int channel = first_channel + pack * V::kChannels + line % V::kChannels;
      const float* first = shared + line * kPitch + pack * (V::kPlanes ? members : 1);
      float sum = 0;
#pragma unroll 4
      for (int member = 0; member < members; ++member) {
        sum += first[member * (V::kPlanes ? 1 : packs)];
      }
      if (channel < partial.dim) partial.at(part, line / V::kChannels, channel) = sum;
    }
  }
};

template <class T, class V>
CC_DEVICE void add_strip(FilterSums<V>& sums, const Strip<T, V>& strip) {
  using Values = typename V::Values;
  Reader<T, V, V::kSpan, V::kAhead * V::kStride> x(strip.input());
  Reader<T, V, V::kColumns, V::kAhead> dy(strip.output());
  x.start();
  dy.start();
  Values open[V::kOpen][V::kColumns]{};  // rows of dy, the newest first
  // Unrolled, the open rows move down for nothing. But 7 steps of a 7 x 7 filter are too much code.
  constexpr int kUnrolled = V::kSide < 7 ? V::kOpen : 1;
  walk<kUnrolled>(strip.rows + V::kOpen - 1, [&](int step, auto turn) CC_INLINE_LAMBDA {
#pragma unroll
    for (int i = V::kOpen * V::kColumns - 1; i >= V::kColumns; --i)
      open[i / V::kColumns][i % V::kColumns] = open[i / V::kColumns - 1][i % V::kColumns];
    if (dy.next(turn.value, open[0])) {
      Values& bias = sums.taps[sums.kBias];
#pragma unroll
      for (const Values& gradient : open[0]) bias = bias + gradient;
    }
#pragma unroll
    for (int j = 0; j < V::kStride; ++j) {
      Values window[V::kSpan];
      if (!x.next(turn.value * V::kStride + j, window)) continue;
      // What lies beyond dy is skipped, since 0 * NaN would spoil a sum.
#pragma unroll
      for (int kh = j; kh < V::kSide; kh += V::kStride) {
        const int age = kh / V::kStride;
        if (unsigned(step - age) >= unsigned(strip.rows)) continue;
#pragma unroll
        for (int k = 0; k < V::kColumns * V::kSide; ++k) {
          const int i = k / V::kSide, kw = k % V::kSide;
          Values& sum = sums.taps[kh * V::kSide + kw];
          sum = fma_if(dy.cursor.holds_column(i), open[age][i], window[i * V::kStride + kw], sum);
        }
      }
    }
  });
}

// `p.y` is dy.
template <class T, class V>
__global__ void CC_BOUNDS(kThreads, V::template resident_blocks<T>(true))
    strips_weight_gradient_kernel(CC_PARAM GeneralParams p, CC_PARAM Plan plan,
                                  CC_PARAM PartialSums<float> partial) {
  const auto [part, chunk] = plan.chunks.divide(blockIdx.x);
  await_prior_kernels();
  admit_next_kernel();
  FilterSums<V> sums;
#pragma unroll 1
  for (int unit = part; unit < plan.units; unit += static_cast<int>(partial.parts)) {
    const Strip<T, V> strip(p, plan, chunk, unit, shared_memory<char>());
    if (V::kPlanes) {
      strip.input_band().load();
      strip.output_band().load();
      commit_copies();
      await_copies();
      __syncthreads();
    }
    if (strip.rows > 0) add_strip(sums, strip);
    if (V::kPlanes) __syncthreads();
  }
  sums.store(partial, plan, part, chunk * plan.channels);
}

}  // namespace

void Strips::weight_gradient(const GeneralParams& given, const GeneralGrads& g, Context& context) {
  GeneralParams p = given;
  p.y = g.dy;
  dispatch_variant<false>(p, p.axes[1].stride, [&]<class T, class V>(Tag<T>, V variant) {
    const Plan plan(variant, p, context);
    const int chunks = plan.chunks.value();
    // More blocks leave more sums to add. They even out the waits of those that load bands.
    constexpr int kWaves = V::kPlanes ? 3 : 1;
    const int slots = multiprocessors(context) * V::template resident_blocks<T>(true);
    const int wanted = greater(kWaves * slots / chunks, 1);
    const int parts = ceil_div(plan.units, ceil_div(plan.units, wanted));
    const auto partial =
        PartialSums<float>::allocate(parts, V::kSide * V::kSide, p.groups, context);
    const Grid grid{int64_t{parts} * chunks, kThreads,
                    greater(plan.bands_bytes(), FilterSums<V>::kBytes)};
    launch(context, "strips_weight_gradient", strips_weight_gradient_kernel<T, V>, grid, p, plan,
           partial);
    partial.reduce(g.dweight, g.dbias, 1, context);
  });
}

}  // namespace causal_conv::gpu::strips
