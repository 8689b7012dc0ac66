// The backward of any_forward.cu. The formulas are those of backward.cu, with the taps `dilation`
// apart.
//
// Grid:    a warp for every few tiles of one channel. It leaves one part of the partial sums.
// Team:    (see row.cuh) computes a tile's dz, and then its du while the next tile is on its way.
//          Lanes take every `kLanes`-th token, so a tap is one address and the steps are constant
//          offsets from it.
// Memory:  the tile's inputs with their halos, as they lie in memory, and its dz.
// Why:     in shared memory a tap can lie at any distance, and a row can start anywhere.
#include "gpu/short/rows/row.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

// ---- Tuning ----

constexpr int kWarps = 4, kThreads = kWarps * kWarp;
constexpr int kMaxHistory = 256, kMaxSmallTeamHistory = 32;
// Of a warp's tiles together. Longer ones spend less on their set-up and their halo, and leave
// fewer warps resident.
constexpr int kTileBytes = 2048;
constexpr int kTestedSteps = 2;  // taken together, in a group that is not plain

// More rounds a warp spend less on its sums, and fewer fill the GPU on a small input.
constexpr int64_t kWarpsWanted = 1 << 13, kMostRounds = 4;

// Shared memory has room for no more blocks than these.
template <bool kGated>
constexpr int kResidentBlocks = kGated ? 4 : 6;

// ---- The kernel ----

enum Tensor { kX, kDy, kInGate, kOutGate };

// Tiles count by the newest input of each window, and must cover every input and every output.
struct BackwardPlan {
  // What is staged of one tensor: the tile, from token `from` of it on, and `halo` more.
  struct Staged {
    View view;
    const void* view_end;
    int length, from, halo, offset;
  };

  int begin, end, history, lanes, tile_tokens;
  Divisor tiles_per_row, parts;
  int64_t rounds;  // of a channel. In each, a warp takes a tile for each of its teams.
  int rounds_per_part;
  Staged tensors[4]{};
  int masks, mask_bytes, dz, products, team_bytes = 0;  // offsets and sizes in shared memory

  BackwardPlan(const DepthwiseParams& p, const DepthwiseGrads& g)
      : begin(lesser(p.lead(), 0)),
        end(greater(p.seqlen, p.out_len + p.lead())),
        history(p.history()),
        lanes(end - begin <= kShortRow && history <= kMaxSmallTeamHistory ? kSmallTeam : kWarp),
        tile_tokens(kTileBytes / (kWarp / lanes) / size_of(p.x.dtype) / (p.gated() ? 2 : 1)),
        tiles_per_row(ceil_div(end - begin, tile_tokens)),
        rounds(ceil_div(int64_t{p.batch} * tiles_per_row.value(), kWarp / lanes)) {
    const int size = size_of(p.x.dtype), reach = round_up(history, kTestedSteps * lanes);
    const auto stage = [&](const View& view, int length, int from, int halo) {
      if (!view) return Staged{};
      const char* view_end = static_cast<const char*>(view.data) + span_of(p, view, length) * size;
      const Staged staged{view, view_end, length, from, halo, team_bytes};
      // The last steps' idle lanes read on up to `reach`.
      team_bytes += excerpt_bytes(tile_tokens + halo - history + reach, size);
      return staged;
    };
    tensors[kX] = stage(p.x, p.seqlen, -history, 2 * history);
    tensors[kInGate] = stage(p.in_gate, p.seqlen, -history, 2 * history);
    tensors[kDy] = stage(g.dy, p.out_len, -p.lead(), history);
    tensors[kOutGate] = stage(p.out_gate, p.seqlen, 0, history);
    // The masks are read while the next tile's arrive, so they have two places.
    masks = team_bytes;
    mask_bytes = needs_tap_masks(p, g) ? round_up(tile_tokens + reach, kGroupSteps * lanes) : 0;
    dz = masks + 2 * mask_bytes;
    products = dz + (tile_tokens + reach) * 4;
    team_bytes = products + (p.gated() ? round_up((history + tile_tokens + reach) * size, 16) : 0);
    rounds_per_part =
        static_cast<int>(clamp<int64_t>(rounds * p.dim / kWarpsWanted, 1, kMostRounds));
    parts = Divisor(ceil_div(rounds, rounds_per_part));
  }

  int shared_bytes() const { return kThreads / lanes * team_bytes; }
};

// A lane's way through a staged tile. Pointers are to its token of the next step, and move on with
// it. A whole group is *plain*: its tokens are inputs and outputs, and all its taps count. Fewer
// steps are tested one by one.
template <class T, int kTaps, bool kGated, int kLanes>
struct Cursor {
  const DepthwiseParams& p;
  const Filter<kTaps, 1>& filter;
  const T *u, *inputs[4];
  const uint8_t* masks;
  bool masked;
  float* dz;
  T *dx, *din_gate, *dout_gate;
  int token, back[kTaps]{};

  CC_DEVICE Cursor(const DepthwiseParams& p, const Filter<kTaps, 1>& filter)
      : p(p), filter(filter) {
    // A tap that the filter lacks reads the newest input again, and is then left out.
#pragma unroll
    for (int lag = 1; lag < kTaps; ++lag)
      back[lag] = opaque(has_tap<kTaps>(p.width, lag) ? lag * p.dilation : 0);
  }

  static CC_DEVICE float load(const T* address) { return Pack<T, 1>::load(address).widen()[0]; }

  CC_DEVICE void move(int tokens) {
#pragma unroll
    for (int i = 0; i < (kGated ? 4 : 2); ++i) inputs[i] += tokens;
    const auto move_each = [&](auto&... places) CC_INLINE_LAMBDA { ((places += tokens), ...); };
    move_each(u, masks, dz, dx, token);
    if constexpr (kGated) move_each(din_gate, dout_gate);
  }

  CC_DEVICE bool is_output(int i) const {
    return static_cast<unsigned>(token + i - p.lead()) < static_cast<unsigned>(p.out_len);
  }

  CC_DEVICE uint32_t live_taps(int i) const {
    const uint32_t mask = masked ? masks[i] : is_output(i) ? all_taps(p.width) : 0;
    return is_live(mask) ? mask : 0;
  }

  // A token that is not `ours` adds nothing to the sums.
  template <int kSteps>
  CC_DEVICE void compute_dz(bool ours, Floats<kTaps + 1>& dfilter) {
    constexpr bool kPlain = kSteps == kGroupSteps;
    uint32_t own_masks[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      own_masks[step] = kPlain ? 1 : live_taps(step * kLanes);
    const auto keep_live = [&](Floats<kSteps> values) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) values[step] = own_masks[step] ? values[step] : 0;
      return values;
    };
    Floats<kSteps> window[kTaps], values, out_gate{};
#pragma unroll
    for (int i = 0; i < kTaps * kSteps; ++i) {
      const int lag = i / kSteps, step = i % kSteps;
      window[lag][step] = load(u - back[lag] + step * kLanes);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      values[step] = load(inputs[kDy] + step * kLanes);
      if constexpr (kGated) out_gate[step] = load(inputs[kOutGate] + step * kLanes);
    }
    if (kGated || p.activation != Activation::kNone) {
      auto z = splat<kSteps>(filter.bias[0]);
#pragma unroll
      for (int i = 0; i < kTaps * kSteps; ++i) {
        const int lag = i / kSteps, step = i % kSteps;
        z[step] = fma_if(kPlain ? has_tap<kTaps>(p.width, lag) : counts(own_masks[step], lag),
                         filter.taps[lag][0], window[lag][step], z[step]);
      }
      if constexpr (kGated) {
        const auto gradients = keep_live(out_gate_gradient(z, values));
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          Pack<T, 1>::narrow({gradients[step]})
              .store_if(kPlain || (ours && is_output(step * kLanes)), dout_gate + step * kLanes);
        }
      }
      values = epilogue_gradient<Math>(kBackwardFusion<kGated>, p.activation, z, out_gate, values);
    }
    values = keep_live(values);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      dz[step * kLanes] = values[step];
      if (!ours) continue;
      dfilter[kTaps] += values[step];
#pragma unroll
      for (int lag = 0; lag < kTaps; ++lag) {
        // The sums of taps that the filter lacks are never stored, so they need no mask.
        dfilter[lag] = fma_if(kPlain || counts(own_masks[step], lag), values[step],
                              window[lag][step], dfilter[lag]);
      }
    }
    move(kSteps * kLanes);
  }

  template <int kSteps>
  CC_DEVICE void store_gradients() {
    constexpr bool kPlain = kSteps == kGroupSteps;
    Floats<kSteps> du{};
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) {
      if (!has_tap<kTaps>(p.width, lag)) continue;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int reader = lag * p.dilation + step * kLanes;
        du[step] = fma_if(kPlain || counts(live_taps(reader), lag), filter.taps[lag][0], dz[reader],
                          du[step]);
      }
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const bool in_row =
          kPlain || static_cast<unsigned>(token + step * kLanes) < static_cast<unsigned>(p.seqlen);
      const auto store = [&](T* to, Tensor other) {
        float value = du[step];
        // Padding may hold NaN, which its du of 0 would not hide.
        if (kGated && (kPlain || live_taps(step * kLanes)))
          value = prologue_gradient(value, load(inputs[other] + step * kLanes));
        Pack<T, 1>::narrow({value}).store_if(in_row, to + step * kLanes);
      };
      store(dx, kInGate);
      if constexpr (kGated) store(din_gate, kX);
    }
    move(kSteps * kLanes);
  }
};

// Covers `tokens` tokens: with `group()` where `plain` has the group's bit, and otherwise with
// `step(first token)`.
template <int kLanes, class Group, class Step>
CC_DEVICE void cover(int tokens, uint32_t plain, Group group, Step step) {
#pragma unroll 1
  for (int done = 0; done < tokens; plain >>= 1) {
#pragma unroll 1
    for (; plain & 1; plain >>= 1, done += kGroupSteps * kLanes) group();
#pragma unroll 1
    for (const int end = lesser(done + kGroupSteps * kLanes, tokens); done < end;
         done += kTestedSteps * kLanes)
      step(done);
  }
}

// A team's tile of one row, in shared memory.
template <class T, bool kGated, int kLanes>
class RowTile {
 public:
  int row, first, tokens;

  // This team's tile in a round of the channel. Beyond the last row, it is empty.
  CC_DEVICE RowTile(const BackwardPlan& plan, int batch, char* shared, int channel, int round)
      : plan_(&plan),
        shared_(shared),
        masks_(reinterpret_cast<uint8_t*>(shared + plan.masks + (round & 1) * plan.mask_bytes)),
        channel_(channel) {
    constexpr int kTeams = kWarp / kLanes;
    const auto [quotient, place] =
        plan.tiles_per_row.divide(round * kTeams + lane_index() / kLanes);
    const bool exists = kTeams == 1 || quotient < batch;
    row = exists ? quotient : 0;
    first = plan.begin + place * plan.tile_tokens;
    tokens = exists ? lesser(plan.end - first, plan.tile_tokens) : 0;
  }

  CC_DEVICE void request(const TapMasks& masks) const {
#pragma unroll
    for (int i = 0; i < kTensors; ++i) excerpt(i).request(staged(i), plan_->tensors[i].view_end);
#pragma unroll 1
    for (int i = own_lane() * 16; i < plan_->mask_bytes; i += kLanes * 16)
      copy_async(masks_ + i, masks.of(row) + first + i, first + i < masks.pitch);
    commit_copies();
  }

  // Waits for the copies, makes u, and puts `cursor` on the lane's first token.
  template <class Cursor>
  CC_DEVICE void open(const DepthwiseGrads& g, Cursor& cursor) const {
    const int lane = own_lane(), history = plan_->history;
    cursor.token = first + lane;
    cursor.masks = masks_ + lane;
    cursor.masked = plan_->mask_bytes > 0;
    cursor.dz = reinterpret_cast<float*>(shared_ + plan_->dz) + lane;
    cursor.dx = element<T>(g.dx, row, channel_) + cursor.token;
    cursor.din_gate = element<T>(g.din_gate, row, channel_) + cursor.token;
    cursor.dout_gate = element<T>(g.dout_gate, row, channel_) + cursor.token;
    await_copies();
    sync_warp();
#pragma unroll
    for (int i = 0; i < kTensors; ++i) {
      const bool is_input = i == kX || i == kInGate;
      if (is_input) excerpt(i).clip(staged(i));
      cursor.inputs[i] = staged(i) + excerpt(i).skew() + (is_input ? history : 0) + lane;
    }
    sync_warp();
    cursor.u = cursor.inputs[kX];
    if constexpr (kGated) {
      T* products = reinterpret_cast<T*>(shared_ + plan_->products) + history + lane;
#pragma unroll 2
      for (int i = -history; i + lane < tokens + history; i += kLanes) {
        const Input<T, 1, true> input{Pack<T, 1>::load(cursor.inputs[kX] + i),
                                      Pack<T, 1>::load(cursor.inputs[kInGate] + i)};
        Pack<T, 1>::narrow(input.widen()).store(products + i);
      }
      cursor.u = products;
      sync_warp();
    }
  }

  // A bit for each group whose tokens are all both inputs and outputs.
  CC_DEVICE uint32_t groups_inside(const DepthwiseParams& p) const {
    const auto groups_before = [&](int token) {
      return (1u << static_cast<unsigned>(clamp(token - first, 0, tokens)) / kGroupTokens) - 1;
    };
    return groups_before(lesser(p.seqlen, p.out_len + p.lead())) &
           ~groups_before(greater(p.lead(), 0) + kGroupTokens - 1);
  }

  // A bit for each group in which some tap does not count.
  CC_DEVICE uint32_t irregular_groups(int width) const {
    uint32_t groups = 0;
#pragma unroll 1
    for (int i = 0; i < plan_->mask_bytes; i += kGroupTokens) {
      const auto four = Pack<uint8_t, 4>::load(masks_ + i + 4 * own_lane());
      groups |= uint32_t{in_any_lane(!all_regular(four, width))} << i / kGroupTokens;
    }
    return groups;
  }

 private:
  static constexpr int kTensors = kGated ? 4 : 2, kGroupTokens = kGroupSteps * kLanes;

  static CC_DEVICE int own_lane() { return threadIdx.x % kLanes; }

  CC_DEVICE Excerpt<T, kLanes> excerpt(int tensor) const {
    const BackwardPlan::Staged& of = plan_->tensors[tensor];
    return {element<T>(of.view, row, channel_), of.length, first + of.from, tokens + of.halo};
  }

  CC_DEVICE T* staged(int tensor) const {
    return reinterpret_cast<T*>(shared_ + plan_->tensors[tensor].offset);
  }

  const BackwardPlan* plan_;
  char* shared_;
  uint8_t* masks_;
  int channel_;
};

template <class T, int kTaps, bool kGated, int kLanes>
__global__ void CC_BOUNDS(kThreads, kResidentBlocks<kGated>)
    channel_first_any_backward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM DepthwiseGrads g,
                                      CC_PARAM BackwardPlan plan, CC_PARAM TapMasks masks,
                                      CC_PARAM PartialSums<float> sums) {
  const int team = team_index<kLanes>();
  const auto [channel, part] = plan.parts.divide(blockIdx.x * kWarps + team / (kWarp / kLanes));
  if (channel >= p.dim) return;
  char* shared = shared_memory<char>() + team * plan.team_bytes;
  const int first_round = part * plan.rounds_per_part;
  const int last_round =
      lesser(first_round + plan.rounds_per_part, static_cast<int>(plan.rounds)) - 1;

  await_prior_kernels();
  admit_next_kernel();
  RowTile<T, kGated, kLanes> next(plan, p.batch, shared, channel, first_round);
  next.request(masks);
  const Filter<kTaps, 1> filter(p, channel);
  Floats<kTaps + 1> dfilter{};
#pragma unroll 1
  for (int round = first_round; round <= last_round; ++round) {
    const RowTile<T, kGated, kLanes> tile = next;
    const auto request_next = [&, c = channel]() CC_INLINE_LAMBDA {
      if (round == last_round) return;
      next = {plan, p.batch, shared, c, round + 1};
      next.request(masks);
    };
    Cursor<T, kTaps, kGated, kLanes> start(p, filter);
    tile.open(g, start);
    const uint32_t inside = tile.groups_inside(p);
    uint32_t irregular = tile.irregular_groups(p.width);

    // ---- The gradient before the epilogue, up to a history beyond the tile ----
    auto cursor = start;
    cover<kLanes>(
        tile.tokens + plan.history, inside & ~irregular,
        [&]() CC_INLINE_LAMBDA { cursor.template compute_dz<kGroupSteps>(true, dfilter); },
        [&](int done) CC_INLINE_LAMBDA {
          cursor.template compute_dz<kTestedSteps>(done < tile.tokens, dfilter);
        });
    sync_warp();

    // ---- The gradients of the inputs. Only a gate's read the staged tensors again ----
    if (!kGated) request_next();
    static_assert(kMaxHistory <= 2 * kGroupSteps * kWarp &&
                  kMaxSmallTeamHistory <= 2 * kGroupSteps * kSmallTeam);
    irregular |= irregular >> 1 | (plan.history > kGroupSteps * kLanes ? irregular >> 2 : 0);
    cover<kLanes>(
        tile.tokens, inside & ~irregular,
        [&]() CC_INLINE_LAMBDA { start.template store_gradients<kGroupSteps>(); },
        [&](int) CC_INLINE_LAMBDA { start.template store_gradients<kTestedSteps>(); });
    sync_warp();
    if (kGated) request_next();
  }

  sums.store_warp_sums(part, channel, dfilter);
}

}  // namespace

Refusal ChannelFirstAny::refuse(const DepthwiseParams& p, const DepthwiseGrads& g) {
  if (const Refusal refusal = refuse_filter(p)) return refusal;
  if (!lies_along_time(p, g)) return "this layout";
  if (is_backward(g) &&
      (p.history() > kMaxHistory || BackwardPlan(p, g).shared_bytes() > kMaxSharedBytes))
    return "this dilation";
  // Neither direction has more than a warp for every group.
  const int length = greater(p.seqlen, p.out_len + p.lead()) - lesser(p.lead(), 0);
  const int64_t warps = int64_t{p.batch} * (length / (kGroupSteps * kWarp) + 1);
  return warps <= kMaxGridThreads / kWarp / p.dim ? nullptr : "a tensor this large";
}

PartialSums<float> ChannelFirstAny::backward(const DepthwiseParams& p, const DepthwiseGrads& g,
                                             int spare_parts, Context& context) {
  const TapMasks masks = build_tap_masks(p, g, 1, context);
  const BackwardPlan plan(p, g);
  const int64_t parts = plan.parts.value();
  const auto sums = PartialSums<float>::allocate(parts + spare_parts, p.width, p.dim, context);
  const Grid grid{ceil_div(parts * p.dim, kWarps), kThreads, plan.shared_bytes()};
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      dispatch_value<false, true>(p.gated(), [&](auto gated) {
        dispatch_value<kWarp, kSmallTeam>(plan.lanes, [&](auto lanes) {
          launch(context, "channel_first_any_backward",
                 channel_first_any_backward_kernel<T, taps.value, gated.value, lanes.value>, grid,
                 p, g, plan, masks, sums);
        });
      });
    });
  });
  return sums;
}

}  // namespace causal_conv::gpu::short_filter
