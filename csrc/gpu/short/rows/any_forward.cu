// Convolution of the channel-first rows that forward.cu does not take, forward: those with gates, a
// dilation or a lookahead, or whose tensors are not aligned alike. The formula is the same.
//
// Grid:    a team of lanes (see row.cuh) for each tile of one row.
// Thread:  takes every `kLanes`-th token, so a tap is one address, and steps are constant offsets.
// Memory:  the tile's inputs with their halo, as they lie in memory. Where the taps are further
//          apart than a tile is long, each has a tile of inputs of its own.
// Why:     in shared memory a tap can lie at any distance, and a row can start anywhere.
#include "gpu/short/rows/row.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

// ---- Tuning ----

constexpr int kThreads = 128;
// Of a warp's tiles together. Longer ones spend less on their set-up and their halo, and leave
// fewer warps resident.
constexpr int kMostTokens = 1024, kMostWarpBytes = 7 << 10;

// ---- The kernel ----

struct ForwardPlan {
  int tokens;  // of a tile
  // The inputs are staged as one excerpt, or as one for each tap, oldest first.
  int excerpts, halo, excerpt_pitch;
  int gates, side, masks, team_bytes;  // offsets into a team's shared memory, and its size
  const void *x_end, *gate_end, *side_end;
  Divisor tiles_per_row, channels;

  ForwardPlan(const DepthwiseParams& p, int lanes) : channels(p.dim) {
    const int size = size_of(p.x.dtype), teams = kWarp / lanes;
    for (tokens = kMostTokens / teams;; tokens /= 2) {
      const bool apart = p.dilation >= tokens;
      excerpts = apart ? p.width : 1;
      halo = apart ? 0 : p.history();
      excerpt_pitch = excerpt_bytes(tokens + halo, size);
      gates = excerpts * excerpt_pitch;
      side = gates * (p.gated() ? 2 : 1);
      masks = side + (fusion_of(p) == Fusion::kNone ? 0 : excerpt_bytes(tokens, size));
      team_bytes = masks + (needs_tap_masks(p, {}) ? tokens : 0);
      if (team_bytes <= kMostWarpBytes / teams || tokens == kGroupSteps * lanes) break;
    }
    const auto end = [&](const View& view, int length) {
      return view ? static_cast<const char*>(view.data) + span_of(p, view, length) * size : nullptr;
    };
    x_end = end(p.x, p.seqlen);
    gate_end = end(p.in_gate, p.seqlen);
    side_end = end(side_input(p, fusion_of(p)), p.out_len);
    tiles_per_row = Divisor(ceil_div(p.out_len, tokens));
  }
};

// A team's tile of one row, in shared memory. The kernel calls its stages in order.
template <class T, int kTaps, int kLanes>
class RowTile {
 public:
  // Beyond the last row, a tile is empty.
  CC_DEVICE RowTile(const DepthwiseParams& p, const ForwardPlan& plan, int team, int row,
                    int channel, int place)
      : p_(p),
        plan_(plan),
        shared_(shared_memory<char>() + team * plan.team_bytes),
        row_(lesser(row, p.batch - 1)),
        channel_(channel),
        first_(place * plan.tokens),
        tokens_(row < p.batch ? lesser(p.out_len - first_, plan.tokens) : 0) {}

  CC_DEVICE void request(const TapMasks& masks) {
#pragma unroll 1
    for (int i = 0; i < plan_.excerpts; ++i) {
      inputs(p_.x, i).request(staged(0, i), plan_.x_end);
      if (p_.gated()) inputs(p_.in_gate, i).request(staged(plan_.gates, i), plan_.gate_end);
    }
    side_ = staged(plan_.side) + lane();
    if (fusion_ != Fusion::kNone) {
      const Excerpt<T, kLanes> excerpt(row_of(side_input(p_, fusion_)), p_.out_len, first_,
                                       tokens_);
      excerpt.request(staged(plan_.side), plan_.side_end);
      side_ += excerpt.skew();
    }
#pragma unroll 1
    for (int i = lane() * 16; masks.data && i < tokens_; i += kLanes * 16)
      copy_async(shared_ + plan_.masks + i, masks.of(row_) + first_ + i);
    commit_copies();
  }

  // Waits for the copies, and turns x into u where it lies.
  CC_DEVICE void make_inputs() const {
    await_copies();
    sync_warp();
#pragma unroll 1
    for (int i = 0; i < plan_.excerpts; ++i) {
      inputs(p_.x, i).clip(staged(0, i));
      if (!p_.gated()) continue;
      inputs(p_.in_gate, i).clip(staged(plan_.gates, i));
      sync_warp();
      T* values = staged(0, i) + inputs(p_.x, i).skew();
      const T* gates = staged(plan_.gates, i) + inputs(p_.in_gate, i).skew();
#pragma unroll 4
      for (int t = lane(); t < tokens_ + plan_.halo; t += kLanes) {
        const Input<T, 1, true> input{Pack<T, 1>::load(values + t), Pack<T, 1>::load(gates + t)};
        Pack<T, 1>::narrow(input.widen()).store(values + t);
      }
    }
    sync_warp();
  }

  // Finds the lane's first input under each tap, and its first output.
  CC_DEVICE void locate() {
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) {
      // A tap that the filter lacks reads the oldest input again, and is then left out.
      const int tap = greater(p_.width - 1 - lag, 0), excerpt = plan_.halo ? 0 : tap;
      const T* oldest = staged(0, excerpt) + inputs(p_.x, excerpt).skew();
      under_tap_[lag] = oldest + (tap - excerpt) * p_.dilation + lane();
    }
    y_ = row_of(p_.y) + first_ + lane();
  }

  template <bool kMasked>
  CC_DEVICE void convolve(const Filter<kTaps, 1>& filter) {
#pragma unroll 1
    for (int done = 0; done < tokens_; done += kGroupTokens, y_ += kGroupTokens) {
      uint32_t masks[kGroupSteps]{};
#pragma unroll
      for (int step = 0; kMasked && step < kGroupSteps; ++step)
        masks[step] = static_cast<uint8_t>(shared_[plan_.masks + done + step * kLanes + lane()]);
      auto z = splat<kGroupSteps>(filter.bias[0]);
#pragma unroll
      for (int lag = kTaps - 1; lag >= 0; --lag) {
        auto u = load_group(under_tap_[lag] + done);
#pragma unroll
        for (int step = 0; kMasked && lag > 0 && step < kGroupSteps; ++step)
          u[step] = counts(masks[step], lag) ? u[step] : 0;
        z = fma_if(has_tap<kTaps>(p_.width, lag), splat<kGroupSteps>(filter.taps[lag][0]), u, z);
      }
      z = fusion_ == Fusion::kNone
              ? activate<Math>(p_.activation, z)
              : epilogue<Math>(fusion_, p_.activation, z, load_group(side_ + done));
#pragma unroll
      for (int step = 0; step < kGroupSteps; ++step) {
        const uint32_t mask = kMasked ? masks[step] : all_taps(1);
        const bool wanted = (step * kLanes < tokens_ - lane() - done) & (mask != kPrefixToken);
        masked_output<T>(mask, Floats<1>{z[step]}).store_if(wanted, y_ + step * kLanes);
      }
    }
  }

 private:
  static constexpr int kGroupTokens = kGroupSteps * kLanes;

  static CC_DEVICE int lane() { return threadIdx.x % kLanes; }

  static CC_DEVICE Floats<kGroupSteps> load_group(const T* first) {
    Floats<kGroupSteps> values;
#pragma unroll
    for (int step = 0; step < kGroupSteps; ++step)
      values[step] = Pack<T, 1>::load(first + step * kLanes).widen()[0];
    return values;
  }

  CC_DEVICE T* row_of(const View& view) const { return element<T>(view, row_, channel_); }

  CC_DEVICE T* staged(int offset, int excerpt = 0) const {
    return reinterpret_cast<T*>(shared_ + offset + excerpt * plan_.excerpt_pitch);
  }

  CC_DEVICE Excerpt<T, kLanes> inputs(const View& view, int excerpt) const {
    const int oldest = first_ - p_.pad_left + excerpt * p_.dilation;
    return {row_of(view), p_.seqlen, oldest, tokens_ + plan_.halo};
  }

  const DepthwiseParams& p_;
  const ForwardPlan& plan_;
  char* shared_;
  int row_, channel_, first_, tokens_;
  Fusion fusion_ = fusion_of(p_);
  const T *side_, *under_tap_[kTaps];
  T* y_;
};

template <class T, int kTaps, int kLanes>
__global__ void CC_BOUNDS(kThreads, 8)
    channel_first_any_forward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM ForwardPlan plan,
                                     CC_PARAM TapMasks masks) {
  const int team = team_index<kLanes>();
  const auto [line, place] = plan.tiles_per_row.divide(blockIdx.x * (kThreads / kLanes) + team);
  const auto [row, channel] = plan.channels.divide(line);
  if (kLanes == kWarp && row >= p.batch) return;
  RowTile<T, kTaps, kLanes> tile(p, plan, team, row, channel, place);

  await_prior_kernels();
  tile.request(masks);
  const Filter<kTaps, 1> filter(p, channel);
  tile.make_inputs();
  tile.locate();
  masks.data ? tile.template convolve<true>(filter) : tile.template convolve<false>(filter);
}

}  // namespace

void ChannelFirstAny::forward(const DepthwiseParams& p, Context& context) {
  const TapMasks masks = build_tap_masks(p, {}, 1, context);
  const int lanes = p.out_len <= kShortRow ? kSmallTeam : kWarp, teams = kThreads / lanes;
  const ForwardPlan plan(p, lanes);
  const Grid grid{ceil_div(int64_t{p.batch} * p.dim * plan.tiles_per_row.value(), teams), kThreads,
                  teams * plan.team_bytes};
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      const auto kernel = lanes == kWarp
                              ? channel_first_any_forward_kernel<T, taps.value, kWarp>
                              : channel_first_any_forward_kernel<T, taps.value, kSmallTeam>;
      launch(context, "channel_first_any_forward", kernel, grid, p, plan, masks);
    });
  });
}

}  // namespace causal_conv::gpu::short_filter
