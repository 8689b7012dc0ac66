// What the wide forward and backward kernels share. A team walks along a stretch of the timeline,
// a tile at a time, and each of its warps convolves whole rows. The input gradient is the same
// convolution, of the outputs' gradients with the filter reversed.
#pragma once

#include "gpu/wide/register_core.cuh"
#include "gpu/wide/tensor_core.cuh"
#include "gpu/wide/tile.cuh"

namespace causal_conv::gpu::wide {

template <class Team>
using Core =
    std::conditional_t<sizeof(typename Team::E) == 4, RegisterCore<Team>, TensorCore<Team>>;

// Where tensor cores are never chosen, their kernels are left empty: they would double the build.
template <class Team>
inline constexpr bool kIsBuilt = sizeof(typename Team::E) == 4 || CC_MMA;

// Whether a warp should read along time, rather than a block across channels.
inline bool is_along_time(const DepthwiseParams& p) {
  return is_channel_first(p) || (p.x.channel_stride != 1 && p.dim < 8);
}

// An fp32 tap is the exact sum of three bf16 *pieces*, so its filter is the sum of three filters.
template <class E>
inline constexpr int kMostPieces = std::is_same_v<E, BFloat16> ? 3 : 1;

inline bool splits_taps(const DepthwiseParams& p) {
  return p.x.dtype == DType::kBFloat16 && p.weight.dtype == DType::kFloat;
}

// Tensor cores multiply 16-bit values, so no factor may need rounding to x's dtype.
inline bool suits_tensor_cores(const DepthwiseParams& p, const Context& context) {
  return size_of(p.x.dtype) == 2 && (p.weight.dtype == p.x.dtype || splits_taps(p)) &&
         p.weight.time_stride <= INT32_MAX / 4 &&
         (!p.states.initial || p.states.initial.dtype == p.x.dtype) && has_tensor_cores(context);
}

// How far a window starts before its own position, in steps of the dilation.
inline int look_back(const DepthwiseParams& p, Direction direction) {
  return (direction == Direction::kForward ? p.pad_left : p.lead()) / p.dilation;
}

// The filter's width, with the zero taps before it.
inline int padded_taps(const DepthwiseParams& p, Direction direction) {
  return p.width + round_up(look_back(p, direction), 8) - look_back(p, direction);
}

struct WidePlan {
  Timeline timeline;
  int back;               // a tile's window starts this far before it: a multiple of 8
  int shift, taps;        // zero taps before the filter, and all taps
  int pieces;             // of each tap
  int window;             // positions
  int tiles, walk;        // of the timeline, and of one team
  Divisor parts, groups;  // walks along the timeline, and teams across the channels
  Divisor sharers;        // channels a filter
  // In bytes. A row is the window, then backward the inputs, then the bias and a table for each
  // piece of the filter. Results overwrite its start.
  int inputs_offset, table_offset, pitch;
  int rows;  // of the batch, in one launch
  Grid grid;
};

// `teams` is about how many to make: enough to fill a GPU several times over.
template <class Team>
WidePlan plan_wide(const DepthwiseParams& p, Direction direction, int teams, Context& context) {
  using E = typename Team::E;
  WidePlan plan;
  plan.rows = lesser(p.batch, max_rows(p));
  plan.timeline = build_timeline(p, plan.rows, direction, sizeof(E) == 2, context);
  plan.back = round_up(look_back(p, direction), 8);
  plan.taps = padded_taps(p, direction), plan.shift = plan.taps - p.width;
  plan.pieces = splits_taps(p) ? kMostPieces<E> : 1;
  plan.sharers = Divisor(p.channels_per_filter);
  plan.window = Team::kTokens + Core<Team>::reach(plan.taps);

  // The bias gradient adds up windows, not tiles, so backward those must cover the timeline too.
  const bool backward = direction == Direction::kBackward;
  const bool shifted = plan.timeline.skew || plan.timeline.channel_skew;
  const int beyond = (backward ? plan.back : 0) + (shifted ? Span::kLength : 0);
  plan.tiles = ceil_div(plan.timeline.positions + beyond, Team::kTokens);
  plan.groups = Divisor(ceil_div(int64_t{p.dim}, Team::kChannels));
  plan.walk = greater(ceil_div(plan.tiles, ceil_div(teams, plan.groups.value())), 2);
  plan.parts = Divisor(ceil_div(plan.tiles, plan.walk));

  const auto bytes = [](int positions) {
    return Team::template slot<E>(positions) * static_cast<int>(sizeof(E));
  };
  // The cores load up to 32 positions beyond a window, and make no use of them.
  plan.inputs_offset = bytes(plan.window + 32);
  plan.table_offset = greater(plan.inputs_offset + (backward ? bytes(Team::kTokens) : 0),
                              Team::template slot<float>(Team::kTokens) * 4) +
                      16;
  plan.pitch = plan.table_offset + plan.pieces * Core<Team>::table_words(plan.taps) * 4;
  plan.grid = {int64_t{plan.parts.value()} * plan.groups.value(), Team::kThreads,
               Team::row_offset(Team::kChannels, plan.pitch)};
  return plan;
}

// Calls `launch_rows` with the plan of each launch that the batch takes, and moves `views` on to
// the next rows in between. All but huge batches take one.
template <class F>
void for_each_launch(const DepthwiseParams& p, WidePlan plan, std::initializer_list<View*> views,
                     F launch_rows) {
  const int row_positions = plan.timeline.positions / plan.rows;
  for (int left = p.batch; left > 0; left -= plan.rows) {
    plan.timeline.positions = lesser(left, plan.rows) * row_positions;
    launch_rows(plan);
    for (View* view : views) {
      if (*view) view->data = view->at<char>(int64_t{plan.rows} * size_of(view->dtype), 0, 0);
    }
  }
}

CC_DEVICE bool is_finite(float value) { return __builtin_fabsf(value) < __builtin_inff(); }

template <class Team>
class Walk {
  using E = typename Team::E;
  static constexpr int kLaneOutputs = Team::kTokens / kWarp;
  static constexpr bool kMaySplit = kMostPieces<E> > 1;

 public:
  int part, first_channel;
  Tile<Team> tile;

  CC_DEVICE Walk(const DepthwiseParams& p, const WidePlan& plan) : Walk(p, plan, place(plan)) {}

  // The team's channel that is this warp's `i`-th.
  static CC_DEVICE int own(int i) {
    return Team::kAlongTime ? 0 : threadIdx.x / kWarp * Team::kWarpChannels + i;
  }

  // Each step is given a tile's first position. A tile is prefetched while the last is processed,
  // and the first while the filters are loaded.
  template <class Prefetch, class Stage, class Process>
  CC_DEVICE void run(Direction direction, Prefetch prefetch, Stage stage, Process process) const {
    const int begin = part * plan_.walk * Team::kTokens;
    const int end = lesser((part + 1) * plan_.walk, plan_.tiles) * Team::kTokens;
    prefetch(begin);
    using Unsplit = std::conditional_t<kMaySplit, float, E>;
    pieces(plan_) > 1 ? load_filters<Unsplit>(direction) : load_filters<E>(direction);
#pragma unroll 1
    for (int first = begin; first < end; first += Team::kTokens) {
      stage(first);
      if (first + Team::kTokens < end) prefetch(first + Team::kTokens);
      Team::sync();
      process(first);
      Team::sync();
    }
  }

  // Whether seq_idx hides anything from a position of the tile at `first`.
  CC_DEVICE bool is_masked(int first) const {
    if (!plan_.timeline.hidden_taps) return false;
    uint32_t masked = 0;
#pragma unroll
    for (int span = 0; span < Team::kTokens / Span::kLength; span += kWarp)
      masked |= plan_.timeline.look_up(first + (span + lane_index()) * Span::kLength).masked;
    return in_any_lane(masked != 0);
  }

  // Replaces the window of the team's channel `c` with the results of the tile at `first`.
  CC_DEVICE void convolve(int c, int first, bool masked) const {
    E* window = tile.template row<E>(c, 0);
    const uint32_t* table = tile.template row<uint32_t>(c, plan_.table_offset);
    const float bias = tile.template row<float>(c, plan_.table_offset)[-1];
    const auto z = run_core(plan_, window, table, bias);
    const bool spoiled = in_any_lane(!is_finite(Core<Team>::witness(z)));
    if (spoiled || masked)
      return convolve_with_care(plan_, Team::row_offset(c, plan_.pitch), first, bias, spoiled);
    sync_warp();
    Core<Team>::store(z, tile.template row<float>(c, 0));
  }

 private:
  struct Place {
    int part, group;
  };

  // Teams that start together are neighbours in memory.
  static CC_DEVICE Place place(const WidePlan& plan) {
    const auto [slow, fast] = (Team::kAlongTime ? plan.parts : plan.groups).divide(blockIdx.x);
    return Team::kAlongTime ? Place{fast, slow} : Place{slow, fast};
  }

  CC_DEVICE Walk(const DepthwiseParams& p, const WidePlan& plan, Place at)
      : part(at.part),
        first_channel(at.group * Team::kChannels),
        tile(p, plan.timeline, first_channel, plan.pitch),
        p_(p),
        plan_(plan) {}

  static CC_DEVICE int pieces(const WidePlan& plan) { return kMaySplit ? plan.pieces : 1; }

  static CC_DEVICE auto run_core(const WidePlan& plan, const E* window, const uint32_t* table,
                                 float bias) {
    auto z = Core<Team>::start(bias);
    int piece = 0;
#pragma unroll 1
    do {
      Core<Team>::add(z, window, table + piece * Core<Team>::table_words(plan.taps), plan.taps);
    } while (++piece < pieces(plan));
    return z;
  }

  // Many loads are in flight at once: on a short walk their latency would show.
  template <class W>
  CC_DEVICE void load_filters(Direction direction) const {
    constexpr int kChannels = Team::kWarpChannels, kBatch = sizeof(E) == 4 ? 1 : 4 / kChannels;
    const int words = Core<Team>::table_words(plan_.taps);
    const int own_index = own(lane_index() % kChannels), channel = first_channel + own_index;
    const bool biased = direction == Direction::kForward && p_.bias && channel < p_.dim;
    const bool like_taps = p_.bias.dtype == kDTypeOf<W>;
    const auto bias = Pack<W, 1>::load_if(biased && like_taps, element<W>(p_.bias, 0, channel));
    int filters[kChannels];
    const W* starts[kChannels];
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      filters[i] = plan_.sharers.divide(lesser(first_channel + own(i), p_.dim - 1)).quotient;
      starts[i] = element<W>(p_.weight, 0, filters[i]);
    }
#pragma unroll 1
    for (int first = lane_index(); first < words; first += kBatch * kWarp) {
      W taps[kBatch][kChannels]{};
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int k = first + b * kWarp - Core<Team>::kTableLead - plan_.shift;
        const int tap = direction == Direction::kForward ? k : p_.width - 1 - k;
#pragma unroll
        for (int i = 0; i < kChannels; ++i) {
          const bool wanted = static_cast<unsigned>(k) < static_cast<unsigned>(p_.width);
          if constexpr (sizeof(E) == 4) {
            if (wanted) taps[b][i] = load_as<E>(p_.weight, 0, filters[i], tap);
          } else {
            const int tap_bytes = static_cast<int>(p_.weight.time_stride * sizeof(W));
            taps[b][i] = Pack<W, 1>::load_if(wanted, offset_by(starts[i], tap, tap_bytes))[0];
          }
        }
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int index = first + b * kWarp;
#pragma unroll
        for (int i = 0; i < kChannels && index < words; ++i)
          set_tap(tile.template row<uint32_t>(own(i), plan_.table_offset), words, index,
                  taps[b][i]);
      }
    }
    if (lane_index() >= kChannels) return;
    tile.template row<float>(own_index, plan_.table_offset)[-1] =
        biased && !like_taps ? load_any<Math, float>(p_.bias, 0, channel, 0) : bias.widen()[0];
  }

  // Each piece is the top 8 bits of what those before it leave, and has a table of `words`.
  template <class W>
  static CC_DEVICE void set_tap(uint32_t* table, int words, int index, W tap) {
    if constexpr (std::is_same_v<W, E>) {
      Core<Team>::set(table, index, tap);
    } else {
#pragma unroll
      for (int piece = 0; piece < kMostPieces<E>; ++piece) {
        const BFloat16 top{static_cast<uint16_t>(bit_cast<uint32_t>(tap) >> 16)};
        Core<Team>::set(table + piece * words, index, top);
        tap = tap == Math::widen(top) ? 0 : tap - Math::widen(top);  // Inf - Inf would be NaN
      }
    }
  }

  // A core multiplies each input by zero taps too, which spreads a NaN or an Inf beyond its
  // windows, and it knows nothing of seq_idx. Outputs that either touches are summed one by one,
  // and the core runs again without the bad inputs, so that the others keep their bits.
  CC_RARE void convolve_with_care(const WidePlan& plan, int row, int first, float bias,
                                  bool spoiled) {
    E* window = reinterpret_cast<E*>(shared_memory<char>() + row);
    const auto* table =
        reinterpret_cast<uint32_t*>(shared_memory<char>() + row + plan.table_offset);
    float exact[kLaneOutputs];
    uint32_t redone = 0;
#pragma unroll 1
    for (int i = 0; i < kLaneOutputs; ++i) {
      const int at = i * kWarp + lane_index();
      const bool masked = plan.timeline.is_masked(first + at);
      if (!masked && !spoiled) continue;
      const int position = masked ? first + at : -1;
      exact[i] = pieces(plan) > 1
                     ? exact_sum<kMostPieces<E>>(plan, window, table, bias, at, position)
                     : exact_sum<1>(plan, window, table, bias, at, position);
      if (masked || !is_finite(exact[i])) redone |= 1u << i;
    }
    sync_warp();
#pragma unroll 1
    for (int at = lane_index(); spoiled && at < plan.window; at += kWarp) {
      E& value = window[Team::template slot<E>(at)];
      if (!is_finite(Math::widen(value))) value = {};
    }
    sync_warp();
    const auto z = run_core(plan, window, table, bias);
    float* results = reinterpret_cast<float*>(window);
    sync_warp();
    Core<Team>::store(z, results);
    sync_warp();
#pragma unroll 1
    for (int i = 0; redone >> i; ++i) {
      if (redone >> i & 1) results[Team::template slot<float>(i * kWarp + lane_index())] = exact[i];
    }
  }

  // The output `at` positions into the tile, less the taps hidden from `masked_position` if any.
  template <int kPieces>
  static CC_DEVICE float exact_sum(const WidePlan& plan, const E* window, const uint32_t* table,
                                   float sum, int at, int masked_position) {
#pragma unroll 1
    for (int first = plan.shift, word = 0; first < plan.taps; first += 32, ++word) {
      const uint32_t hidden = masked_position < 0 ? 0 : plan.timeline.hidden(masked_position, word);
      const int count = hidden == ~0u ? 0 : lesser(plan.taps - first, 32);
#pragma unroll 2
      for (int k = 0; k < count; ++k) {
        const float input = Math::widen(window[Team::template slot<E>(at + first + k)]);
        float tap = Core<Team>::tap(table, first + k);
#pragma unroll
        for (int piece = 1; piece < kPieces; ++piece)
          tap += Core<Team>::tap(table + piece * Core<Team>::table_words(plan.taps), first + k);
        sum = fma_if(!(hidden >> k & 1), tap, input, sum);
      }
    }
    return sum;
  }

  const DepthwiseParams& p_;
  const WidePlan& plan_;
};

inline Source inputs_of(const DepthwiseParams& p) { return {{p.x}, p.in_gate, p.x.dtype}; }

// Convolves the call's inputs into `out`. Backward uses it to recompute pre-activations.
void wide_convolve(const DepthwiseParams& p, const View& out, Sink::Finish finish, const View& side,
                   Context& context);

}  // namespace causal_conv::gpu::wide
