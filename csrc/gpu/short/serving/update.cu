// A forward call with states, in one launch, for widths up to 8: decode, drafts, prefill or a mix.
// The formula is that of channels/forward.cu, with a sequence's state before its first token.
//
// Grid:    a warp for each *job* and 32 packs of channels. A job is a sequence, or 8 tokens of `x`.
// Warp:    computes a tile of up to 8 tokens of one sequence. A sequence's job takes the first
//          tile: it reads the slot, and stores the new state. Any other job searches for its
//          sequence, and takes a later tile, which needs no state.
//          Under a large dilation, a sequence's job takes whole blocks, with teams along the time.
// Memory:  a slot that keeps each channel's columns together is staged in shared memory.
// Why:     one block reads and writes a slot's channels, so nothing races, whatever the lengths.
#include "gpu/short/serving/update.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / kWarp;
constexpr int kPackChannels = 4;

// As many blocks as fit a multiprocessor before registers spill.
template <class T, int kTaps, int kChannels, bool kFused>
constexpr int resident_blocks() {
  if (kChannels == 1) return kTaps == 4 ? 8 : 6;
  if (kTaps == 8) return sizeof(T) == 4 ? 2 : 3;
  return sizeof(T) == 2 ? (kFused ? 4 : 6) : (kFused ? 3 : 4);
}

struct OutputViews {
  ByteView y, side;
  Fusion fusion;
};

// Stores `y`, after the epilogue. Only with `kFused` may that have a gate or a residual.
template <class T, int kChannels, bool kFused>
class FusedOutput {
 public:
  CC_DEVICE FusedOutput(const DepthwiseParams& p, const OutputViews& views, Fusion fusion,
                        const WarpChannels<kChannels>& warp, int row, int token)
      : y_(views.y, row, warp.own(), token, p.dilation),
        side_(views.side, row, warp.own(), token, p.dilation),
        fusion_(fusion),
        activation_(p.activation),
        active_(warp.active()) {}

  CC_DEVICE void load(int step) {
    if constexpr (kFused) sides_[step] = side_.load(step, fusion_ != Fusion::kNone);
  }

  CC_DEVICE void store(int step, const Floats<kChannels>& z) const {
    y_.store(step, active_,
             Channels::narrow(epilogue<Math>(fusion_, activation_, z, sides_[step].widen())));
  }

  CC_DEVICE void finish() const {}

  CC_DEVICE void fill(int step, float value) const {
    y_.store(step, active_, Channels::narrow(splat<kChannels>(value)));
  }

 private:
  using Channels = Pack<T, kChannels>;

  PhaseView<T, kChannels> y_, side_;
  Fusion fusion_;
  Activation activation_;
  bool active_;
  Channels sides_[kUpdateSteps]{};
};

// The first `blocks` blocks have the first `jobs` jobs, with `lanes` teams in each.
struct Teams {
  int size = 1, lanes, jobs, blocks;
  bool along_time;  // whether a team's threads are neighbours, as the columns of its state are
  Divisor inner, groups;

  // Teams grow by powers of two, up to the dilation, until the GPU has enough threads. A state
  // along time is better staged, unless the GPU would be nearly idle. If it is too long for that,
  // its accesses need a team in order to coalesce.
  Teams(const DepthwiseParams& p, int channels)
      : along_time(p.states.final.time_stride == 1 && p.states.final.channel_stride > 1) {
    const int columns = p.states.final_len;
    int64_t most = (p.seqlen > kUpdateSteps ? 1 << 17 : 1 << 16) * channels / p.dim / p.sequences;
    if (ColumnLayout(p.states.final, channels, columns).access == kStaged) {
      if (most < 4 * kWarps) most = 1;
    } else if (along_time) {
      most = greater<int64_t>(most, lesser(columns / 4, kWarp));
    }
    most = lesser<int64_t>(most, p.dilation);
    while (most >= kWarps && 2 * size <= lesser<int64_t>(most, kThreads)) size *= 2;
    lanes = kThreads / size;
    inner = Divisor(along_time ? size : lanes);
    groups = Divisor(ceil_div(p.dim, lanes * channels));
    jobs = size > 1 ? p.sequences : 0;
    blocks = jobs * groups.value();
  }
};

template <class T, int kTaps, int kChannels, bool kFused, ColumnAccess kUsual = kElements>
__global__ void CC_BOUNDS(kThreads, (resident_blocks<T, kTaps, kChannels, kFused>()))
    update_kernel(CC_PARAM DepthwiseParams call, CC_PARAM UpdatePlan given,
                  CC_PARAM OutputViews views, CC_PARAM Divisor groups, CC_PARAM Teams teams) {
  const Usual<UpdatePlan> usual(call, given, kUsual, kFused);
  const DepthwiseParams& p = kUsual == kElements ? call : usual.p;
  const UpdatePlan& plan = kUsual == kElements ? given : usual.plan;
  constexpr bool kHasTeams = kFused && kUsual == kElements;
  const bool in_team = kHasTeams && static_cast<int>(blockIdx.x) < teams.blocks;
  const int shift = kHasTeams ? teams.jobs * groups.value() - teams.blocks * kWarps : 0;
  const int place = in_team ? blockIdx.x : blockIdx.x * kWarps + threadIdx.x / kWarp + shift;
  const Divisor& places = in_team ? teams.groups : groups;
  const auto [job, group] = places.divide(prefetch_parameters(place, call, given));
  if (job >= plan.jobs) return;
  const auto [outer, inner] = teams.inner.divide(threadIdx.x);
  const int rank = teams.along_time ? inner : outer, lane = teams.along_time ? outer : inner;
  const int first = group * (in_team ? teams.lanes : kWarp) * kChannels;
  const WarpChannels<kChannels> warp(first, p.dim - first, in_team ? lane : lane_index());
  const Fusion fusion = !kFused ? Fusion::kNone : kHasTeams ? views.fusion : Fusion::kGate;
  const auto make_output = [&](int row, int token) CC_INLINE_LAMBDA {
    return FusedOutput<T, kChannels, kFused>(p, views, fusion, warp, row, token);
  };
  using Job = UpdateJob<T, kTaps, kChannels, kFused, decltype(make_output)>;
  Job{p, plan, given.indices, warp, make_output, job, in_team ? Team{rank, teams.size} : Team{}}
      .run();
}

bool packs_tokens(const DepthwiseParams& p) {
  const int unit = p.channels_per_filter == 1 ? p.dim : p.channels_per_filter;
  return unit % kPackChannels == 0 && all_token_views(p, {}, [](const View& view) {
           return packs_channels(view, kPackChannels);
         });
}

auto usual_kernel(bool gated, ColumnAccess states) {
  if (gated) return update_kernel<BFloat16, 4, kPackChannels, true, kPacks>;
  if (states == kPacks) return update_kernel<BFloat16, 4, kPackChannels, false, kPacks>;
  return update_kernel<BFloat16, 4, kPackChannels, false, kStaged>;
}

void launch_update(const DepthwiseParams& p, bool edges_only, Context& context) {
  const int channels = packs_tokens(p) ? kPackChannels : 1;
  const Teams teams(p, channels);
  const UpdatePlan plan(p, channels, edges_only, teams.jobs > 0);
  const OutputViews views{ByteView(p.y), ByteView(side_input(p, fusion_of(p))), fusion_of(p)};
  const Divisor groups(ceil_div(p.dim, kWarp * channels));
  const int64_t warps = int64_t{plan.jobs - teams.jobs} * groups.value();
  const Grid grid{teams.blocks + ceil_div(warps, kWarps), kThreads, kWarps * plan.staging_bytes};
  const bool fused = views.fusion != Fusion::kNone || teams.jobs > 0;
  const ColumnAccess states = plan.staging_bytes == 0 ? kPacks : kStaged;
  const bool usual =
      p.x.dtype == DType::kBFloat16 && channels > 1 && (p.gated() ? states == kPacks : !fused) &&
      !is_switched_off<UsualCalls>(context) && Usual<UpdatePlan>(p, plan, states, p.gated()).held;
  const char* name = edges_only ? "update[edges]" : usual ? "update[usual]" : "update";
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      // No model has over 4 taps here, so those calls share the kernel that takes everything.
      const auto kernel = usual           ? usual_kernel(fused, states)
                          : channels == 1 ? update_kernel<T, taps.value, 1, true>
                          : fused ? update_kernel<T, taps.value, kPackChannels, true>
                                  : update_kernel<T, taps.value, kPackChannels, (taps.value > 4)>;
      launch(context, name, kernel, grid, p, plan, views, groups, teams);
    });
  });
}

}  // namespace

Refusal Update::refuse(const DepthwiseParams& p, const DepthwiseGrads& g) {
  // A tile reaches as far as the channel-last forward's does.
  if (const Refusal refusal = ChannelLast::refuse(p, g)) return refusal;
  if (p.sequences == 0) return "an empty tensor";
  const States& states = p.states;
  if (states.initial.dtype == DType::kDouble || states.final.dtype == DType::kDouble) return "fp64";
  if (!ByteView::fits(states.initial) || !ByteView::fits(states.final) ||
      !all_token_views(p, g, ByteView::fits) || !SequenceTensors::fit(p))
    return "a stride this large";
  const int64_t jobs = p.sequences + PhaseTiling(p, p.seqlen, kUpdateSteps).tiles;
  return jobs <= kMaxGridThreads / round_up(int64_t{p.dim}, kWarp) ? nullptr
                                                                   : "a tensor this large";
}

void Update::forward(const DepthwiseParams& p, Context& context) {
  launch_update(p, false, context);
}

void Update::edges(const DepthwiseParams& p, Context& context) { launch_update(p, true, context); }

}  // namespace causal_conv::gpu::short_filter
