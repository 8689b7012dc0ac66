// A forward call with states and with split and normalised outputs, in one launch. The formula is
// that of forward.cu, with a sequence's state before its first token.
//
// Grid:    a block for each job of decode.cuh or update.cuh, and each column of channels.
// Thread:  does that job, but keeps its tokens in registers until their norms are known.
// Why:     a block's warps share one job, so those of a wide head reach the same barriers.
#include "gpu/short/serving/decode.cuh"
#include "gpu/short/serving/update.cuh"
#include "gpu/short/split/heads.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

using Values = HeadWarp::Values;

// As many blocks as fit a multiprocessor before registers spill.
template <class T>
[[maybe_unused]] constexpr int kResidentBlocks = sizeof(T) == 2 ? 5 : 4;

template <class Shape>
__global__ void CC_BOUNDS(kSplitThreads, 1)
    split_decode_kernel(CC_PARAM DecodeParams p, CC_PARAM HeadColumns columns) {
  const auto [row, column] = columns.count.divide(blockIdx.x);
  const HeadWarp warp = columns.warp(column);
  if (warp.may_leave()) return;
  char* out = warp.layout.y.at(row, warp.own_in_part());

  const Decoded token = decode_token<Shape, false>(p, row, warp.own(), warp.active());
  Values y[] = {token.y};
  warp.normalize(y);
  Pack<typename Shape::T, kSplitChannels>::narrow(token.filled(y[0])).store_if(warp.active(), out);
}

// The output of update.cuh that activates and normalises a tile's tokens together.
template <class T>
class SplitOutput {
 public:
  CC_DEVICE SplitOutput(const DepthwiseParams& p, const HeadWarp& warp, int row, int token)
      : p_(p), warp_(warp), row_(row), token_(token) {}

  CC_DEVICE void load(int) const {}

  CC_DEVICE void store(int step, const Values& z) {
    z_[step] = z;
    steps_ = step + 1;
  }

  // Decoding and short drafts do not pay for a whole tile.
  CC_DEVICE void finish() const {
    if (steps_ <= 2) return store_first<2>();
    steps_ <= 4 ? store_first<4>() : store_first<kUpdateSteps>();
  }

  CC_DEVICE void fill(int step, float value) const {
    tokens().store(step, warp_.active(), Channels::narrow(splat<kSplitChannels>(value)));
  }

 private:
  using Channels = Pack<T, kSplitChannels>;
  using Tokens = PhaseView<T, kSplitChannels>;

  template <int N>
  CC_DEVICE void store_first() const {
    Values y[N];
    with_activation(p_.activation, [&](auto activation) CC_INLINE_LAMBDA {
#pragma unroll
      for (int step = 0; step < N; ++step) y[step] = activate<Math>(activation.value, z_[step]);
    });
    warp_.normalize(y);
    Tokens out = tokens();
    const int steps = warp_.active() ? steps_ : 0;
#pragma unroll
    for (int step = 0; step < N; ++step, out.move(1))
      out.store(0, step < steps, Channels::narrow(y[step]));
  }

  CC_DEVICE Tokens tokens() const {
    return Tokens(warp_.layout.y, row_, warp_.own_in_part(), token_, p_.dilation);
  }

  const DepthwiseParams& p_;
  const HeadWarp& warp_;
  int row_, token_;
  Values z_[kUpdateSteps]{};
  int steps_ = 0;
};

template <class T>
__global__ void CC_BOUNDS(kSplitThreads, kResidentBlocks<T>)
    split_update_kernel(CC_PARAM DepthwiseParams p, CC_PARAM UpdatePlan plan,
                        CC_PARAM HeadColumns columns) {
  const auto [job, column] = columns.count.divide(prefetch_parameters(blockIdx.x, p, plan));
  const HeadWarp warp = columns.warp(column, kSplitWarps * plan.staging_bytes);
  if (warp.may_leave()) return;
  const auto output = [&](int row, int t)
                          CC_INLINE_LAMBDA { return SplitOutput<T>(p, warp, row, t); };
  using Job = UpdateJob<T, kSplitTaps, kSplitChannels, false, decltype(output)>;
  Job{p, plan, plan.indices, warp, output, job}.run();
}

}  // namespace

Refusal SplitDecode::refuse(const SplitParams& p, const SplitGrads&) {
  if (const Refusal refusal = Decode::refuse(p.conv, {})) return refusal;
  // Every delta net has this width, and each other would add 20 kernels to the build.
  if (p.conv.width != kSplitTaps) return "a width other than 4";
  return refuse_split(p, p.conv.batch);
}

void SplitDecode::forward(const SplitParams& p, Context& context) {
  const HeadColumns columns(p);
  const Grid grid{int64_t{p.conv.batch} * columns.count.value(), kSplitThreads,
                  HeadWarp::kExchangeBytes};
  dispatch_decode<kSplitTaps>(p.conv, [&]<class Shape>(Shape) {
    launch(context, "split_decode", split_decode_kernel<Shape>, grid, decode_params(p.conv),
           columns);
  });
}

Refusal SplitUpdate::refuse(const SplitParams& p, const SplitGrads&) {
  if (const Refusal refusal = Update::refuse(p.conv, {})) return refusal;
  return refuse_split(p, UpdatePlan(p.conv, kSplitChannels, false).jobs);
}

void SplitUpdate::forward(const SplitParams& p, Context& context) {
  const HeadColumns columns(p);
  const UpdatePlan plan(p.conv, kSplitChannels, false);
  const Grid grid{int64_t{plan.jobs} * columns.count.value(), kSplitThreads,
                  kSplitWarps * plan.staging_bytes + HeadWarp::kExchangeBytes};
  dispatch_element(p.conv.x.dtype, [&]<class T>(Tag<T>) {
    launch(context, "split_update", split_update_kernel<T>, grid, p.conv, plan, columns);
  });
}

}  // namespace causal_conv::gpu::short_filter
