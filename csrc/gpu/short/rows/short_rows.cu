// Convolution of contiguous channel-first rows of a few tokens, forward and backward, for widths up
// to 8. staged_walk.cuh has the arithmetic.
//
// Grid:    a warp for 32 channels of a few samples. A sample's rows of those are one dense *slab*.
// Thread:  walks its channel's row of each slab, with the filter and its sums in registers.
// Memory:  a ring of slabs for each warp, and one slab of results.
// Why:     such rows share their sectors, so only a slab can move in whole vectors.
#include "gpu/device/unaligned_pack.cuh"
#include "gpu/short/rows/staged_walk.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp;
constexpr int kStages = 2;
constexpr int kLongRowBytes = 96;  // from which on a block's slabs outgrow shared memory

struct SlabPlan {
  Divisor groups;  // of 32 channels
  int samples;     // of a warp
  int parts;       // of the batch, a block each
  int row_pitch, slab_bytes, warp_bytes;
  // Rows of 2 or 4 whole vectors would meet in a few banks, so an idle vector follows each.
  int padding_shift = 31;

  SlabPlan(const DepthwiseParams& p, int tensors)
      : groups(ceil_div(p.dim, kWarp)), row_pitch(p.seqlen * size_of(p.x.dtype)) {
    // More samples a warp spend less on its filter and sums, and fewer fill the GPU.
    constexpr int64_t kWarpsWanted = 1 << 12, kMostSamples = 16;
    samples = static_cast<int>(
        clamp<int64_t>(int64_t{p.batch} * groups.value() / kWarpsWanted, 1, kMostSamples));
    parts = ceil_div(p.batch, kWarps * samples);
    if (row_pitch % 32 == 0) padding_shift = row_pitch / 32, row_pitch += 16;
    slab_bytes = kWarp * row_pitch + kWalkOverreadBytes;
    warp_bytes = (kStages * tensors + 1) * slab_bytes;
  }

  Grid grid() const {
    return {int64_t{parts} * groups.value(), kThreads,
            greater(kWarps * warp_bytes, kBlockSumsBytes<kWarps>)};
  }
};

// A warp's samples, which pass through its ring in turn.
template <class T, int kTensors>
class SlabRing {
 public:
  int part, channel;

  CC_DEVICE SlabRing(const DepthwiseParams& p, const SlabPlan& plan) : plan_(plan) {
    // The shuffle shows the compiler that the warp agrees on its samples.
    const int warp = shuffle<int>(threadIdx.x / kWarp, 0);
    const auto [quotient, group] = plan.groups.divide(blockIdx.x);
    part = quotient, channel = group * kWarp + lane_index();
    begin_ = (part * kWarps + warp) * plan.samples, end_ = lesser(begin_ + plan.samples, p.batch);
    vectors_ = lesser(p.dim - group * kWarp, kWarp) * p.seqlen / kVector;
    first_element_ = int64_t{group} * kWarp * p.seqlen + lane_index() * kVector;
    ring_ = shared_memory<char>() + warp * plan.warp_bytes;
  }

  // Starts on the first samples.
  CC_DEVICE void start(const View& x, const View& dy) {
    const View* views[] = {&x, &dy};
#pragma unroll
    for (int i = 0; i < kTensors; ++i)
      from_[i] = own_vector(*views[i]), strides_[i] = views[i]->batch_stride;
#pragma unroll
    for (int ahead = 0; ahead < kStages - 1; ++ahead) request(begin_ + ahead, ahead);
  }

  // Calls `f` with each sample, and with the lane's rows of x, of dy and of the results.
  template <class F>
  CC_DEVICE void for_each(const View& results, F f) {
    T* to = own_vector(results);
    const int own_row = lane_index() * plan_.row_pitch;
    const auto row = [&](int stage, int tensor) {
      return reinterpret_cast<T*>(slab(stage, tensor) + own_row);
    };
#pragma unroll 1
    for (int sample = begin_, stage = 0, spare = kStages - 1; sample < end_; ++sample) {
      request(sample + kStages - 1, spare);
      await_copies<kStages - 1>();
      sync_warp();
      f(sample, row(stage, 0), row(stage, kTensors - 1), row(kStages, 0));
      sync_warp();
      for_each_vector([&](int staged, int global) {
        Pack<T, kVector>::load(reinterpret_cast<T*>(slab(kStages, 0) + staged))
            .store_if(true, to + global);
      });
      to += results.batch_stride;
      spare = stage, stage = stage + 1 == kStages ? 0 : stage + 1;
    }
  }

 private:
  static constexpr int kVector = kVectorElements<T>;

  CC_DEVICE T* own_vector(const View& view) const {
    return element<T>(view, begin_, 0) + first_element_;
  }

  CC_DEVICE char* slab(int stage, int tensor) const {
    return ring_ + (stage * kTensors + tensor) * plan_.slab_bytes;
  }

  // Calls `f` with the place of each of the lane's vectors: in a staged slab, and from its first.
  template <class F>
  CC_DEVICE void for_each_vector(F f) const {
#pragma unroll 1
    for (int vector = lane_index(), global = 0; vector < vectors_;
         vector += kWarp, global += kWarp * kVector)
      f((vector + (vector >> plan_.padding_shift)) * 16, global);
  }

  CC_DEVICE void request(int sample, int stage) {
    if (sample < end_) {
      for_each_vector([&](int staged, int global) {
#pragma unroll
        for (int i = 0; i < kTensors; ++i) copy_async(slab(stage, i) + staged, from_[i] + global);
      });
    }
    commit_copies();
#pragma unroll
    for (int i = 0; i < kTensors; ++i) from_[i] += strides_[i];
  }

  const SlabPlan& plan_;
  int begin_, end_, vectors_;
  int64_t first_element_, strides_[kTensors];
  const T* from_[kTensors];
  char* ring_;
};

template <class T, int kTaps>
__global__ void CC_BOUNDS(kThreads, 8)
    short_rows_forward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM SlabPlan plan,
                              CC_PARAM WalkStates states) {
  SlabRing<T, 1> ring(p, plan);
  await_prior_kernels();
  ring.start(p.x, p.x);
  const StagedWalk<T, kTaps> walk(p, states, ring.channel);
  ring.for_each(p.y, [&](int sample, const T* x, const T*, T* y) CC_INLINE_LAMBDA {
    walk.prefetch_state(sample + 1);
    walk.forward({sample, 0, p.seqlen, p.seqlen}, x, y);
  });
}

template <class T, int kTaps>
__global__ void CC_BOUNDS(kThreads, kTaps == 4 ? 5 : 4)
    short_rows_backward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM DepthwiseGrads g,
                               CC_PARAM SlabPlan plan, CC_PARAM WalkStates states,
                               CC_PARAM PartialSums<float> sums) {
  SlabRing<T, 2> ring(p, plan);
  await_prior_kernels();
  admit_next_kernel();
  ring.start(p.x, g.dy);
  StagedWalk<T, kTaps> walk(p, states, ring.channel);
  ring.for_each(g.dx, [&](int sample, const T* x, const T* dy, T* dx) CC_INLINE_LAMBDA {
    walk.prefetch_state(sample + 1);
    walk.backward({sample, 0, p.seqlen, p.seqlen}, x, dy, dx);
  });
  store_block_sums<kWarps>(sums, ring.part, ring.channel, walk.dfilter);
}

}  // namespace

Refusal ShortRows::refuse(const DepthwiseParams& p, const DepthwiseGrads& g) {
  if (const Refusal refusal = refuse_filter(p)) return refusal;
  const int size = size_of(p.x.dtype), vector = 16 / size;
  const auto is_dense = [&](const View& view) {
    return view.time_stride == 1 && view.channel_stride == p.seqlen;
  };
  if (!all_token_views(p, g, is_dense)) return "this layout";
  // Without states, the kernels with lanes along time win on longer rows, and on whole sectors.
  const int long_row = is_backward(g) ? 64 / size : 16;
  const bool wins = p.states.initial || g.dfinal ? p.seqlen < kLongRowBytes / size
                                                 : p.seqlen < long_row && p.seqlen * size != 32;
  if (!wins) return "this length";
  if (p.dim < kWarp / 2) return "so few channels";
  const auto has_whole_vectors = [&](const View& view) {
    return is_aligned(view.data, 16) &&
           (view.batch_stride | int64_t{p.dim} * p.seqlen) % vector == 0;
  };
  if (!all_token_views(p, g, has_whole_vectors)) return "this alignment";
  if (p.batch > kMaxGridThreads / kThreads / ceil_div(p.dim, kWarp)) return "a tensor this large";
  return WalkStates::refuse(p, g);
}

void ShortRows::forward(const DepthwiseParams& p, Context& context) {
  const SlabPlan plan(p, 1);
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      launch(context, "short_rows_forward", short_rows_forward_kernel<T, taps.value>, plan.grid(),
             p, plan, WalkStates(p, {}));
    });
  });
}

void ShortRows::backward(const DepthwiseParams& p, const DepthwiseGrads& g, Context& context) {
  const SlabPlan plan(p, 2);
  const auto sums = PartialSums<float>::allocate(plan.parts, p.width, p.dim, context);
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      launch(context, "short_rows_backward", short_rows_backward_kernel<T, taps.value>, plan.grid(),
             p, g, plan, WalkStates(p, g), sums);
    });
  });
  sums.reduce(g.dweight, g.dbias, p.channels_per_filter, context);
}

}  // namespace causal_conv::gpu::short_filter
