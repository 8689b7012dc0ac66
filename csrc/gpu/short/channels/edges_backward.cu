// The gradients next to a sequence's states, which the other backward kernels leave out: those of
// the initial state, of the prefix, and of the tokens that the final state keeps.
//
// Grid:    a thread for each pack of channels and part of the sums. It takes every `parts`-th
//          phase of a sequence. Lanes lie along the channels, or along adjacent phases.
// Thread:  finishes a *run* of `kTaps - 1` tokens of a phase at a time. It loads the run with a
//          halo on both sides, all at once, and walks over every output that reads it.
// Why:     packed chunks may be so short that most of their tokens lie next to a state.
#include "gpu/device/grid_stride.cuh"
#include "gpu/short/channels/backward_walk.cuh"
#include "gpu/short/channels/walk.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

// ---- Tuning ----

// Parts times channels. With packs, that is one wave of blocks on a large GPU: a thread's sequences
// follow each other, so a second wave, however small, would double the time.
constexpr int64_t kSumsWanted = 3 << 16;

// Along time, this many phases fill enough of a sector for lanes to lie along them.
constexpr int kLeastAdjacentPhases = 8;
constexpr int kThreadColumns = 16;  // that share the search for their sequence

// As many blocks as fit a multiprocessor before registers spill.
template <int kTaps, int kChannels>
constexpr int kResidentBlocks = kTaps > 4       ? 2
                                : kChannels > 1 ? 3
                                                : 4;

// ---- The kernel ----

// A phase without tokens has no gradient that the taps could add to.
CC_INLINE int count_phases(const DepthwiseParams& p) { return lesser(p.dilation, p.seqlen); }

CC_RARE float load_foreign(const View& state, int slot, int channel, int column) {
  return load_any<Math, float>(state, slot, channel, column);
}

CC_RARE void store_foreign(const View& state, int slot, int channel, int column, float value) {
  store_any<Math>(state, slot, channel, column, value);
}

// A thread's channels of one sequence's state. A state usually has x's dtype, and its loads are
// then in flight together. Only a single channel may have a *foreign* one.
template <class T, int kChannels>
struct StateColumns {
  using Values = Floats<kChannels>;

  const View& state;
  int slot, channel;

  // Loads column `first + i * step` where `wanted` has bit `i`, and zeros elsewhere.
  template <int N>
  CC_DEVICE void load(Values (&values)[N], int first, int step, uint32_t wanted) const {
    if (kChannels > 1 || state.dtype == kDTypeOf<T>) {
      Pack<T, kChannels> raw[N];
#pragma unroll
      for (int i = 0; i < N; ++i)
        raw[i] =
            raw[i].load_if(wanted >> i & 1, element<T>(state, slot, channel, first + i * step));
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = raw[i].widen();
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i)
        values[i][0] = wanted >> i & 1 ? load_foreign(state, slot, channel, first + i * step) : 0;
    }
  }

  CC_DEVICE void store(int column, const Values& values) const {
    if (kChannels == 1 && state.dtype != kDTypeOf<T>)
      return store_foreign(state, slot, channel, column, values[0]);
    Pack<T, kChannels>::narrow(values).store(element<T>(state, slot, channel, column));
  }
};

// One run. Its arrays count from the start of the halo before it, which for a prefix is the initial
// state. The run follows, and then the halo after it.
template <class T, int kTaps, int kChannels>
class Run {
 public:
  using Values = Floats<kChannels>;
  using Walk = BackwardWalk<kTaps, kChannels>;
  static constexpr int kLength = kTaps - 1;

  // The run starts at token `first`.
  CC_DEVICE Run(const DepthwiseParams& p, const DepthwiseGrads& g, const Sequence& s, int channel,
                int first, bool is_prefix)
      : p_(p), g_(g), s_(s), channel_(channel), first_(first), is_prefix_(is_prefix) {}

  CC_DEVICE void load_tokens() {
#pragma unroll
    for (int i = 0; i < 3 * kLength; ++i) {
      const bool inside = i < kLength ? token(i) >= s_.begin : token(i) < s_.end;
      inputs_[i] = {along(p_.x).load(i, inside), load_gate(p_.in_gate, i, inside)};
      if (i < kLength) continue;
      dy_[i] = along(g_.dy).load(i, inside);
      out_gate_[i] = load_gate(p_.out_gate, i, inside);
    }
  }

  // Loads the initial state, and the gradients of the inputs that the final state keeps.
  CC_DEVICE void load_states() {
    if (is_prefix_) {
      const uint32_t read = ~0u << (kTaps - p_.width);
      columns_of(p_.states.initial).load(past_, initial_column(0), p_.dilation, read);
    }
    const int final_begin = s_.end - p_.states.final_len;
    if (!g_.dfinal || token(2 * kLength - 1) < final_begin) return;
    uint32_t kept = 0;
#pragma unroll 1
    for (int i = 0; i < 2 * kLength; ++i) kept |= uint32_t{kept_column(p_, s_, token(i)) >= 0} << i;
    columns_of(g_.dfinal).load(dfinal_, token(0) - final_begin, p_.dilation, kept);
  }

  // Only a prefix adds to the filter's gradient: the other kernels have summed all other tokens.
  CC_DEVICE void finish(Walk& walk, const Filter<kTaps, kChannels>& filter) const {
#pragma unroll
    for (int i = 0; i < kLength; ++i) walk.push(is_prefix_ ? past_[i] : input(i), dfinal_[i]);
    uint32_t masks[3 * kLength];
#pragma unroll
    for (int i = kLength; i < 3 * kLength; ++i) {
      masks[i] = token(i) >= s_.end ? 0
                 : p_.seq_idx       ? mask_in_row(p_, s_.row, token(i))
                                    : all_taps(p_.width);
      const bool in_run = i < 2 * kLength, in_prefix = in_run && is_prefix_ && is_ours(i);
      const auto to_dz = [&](Values(&z)[1]) CC_INLINE_LAMBDA {
        const Values dy = dy_[i].widen();
        if (kChannels == 1 && in_run) {
          const Values gradient = keep_if(is_live(masks[i]), out_gate_gradient(z[0], dy));
          along(g_.dout_gate).store(i, gated() && in_prefix, Channels::narrow(gradient));
        }
        z[0] = epilogue_gradient<Math>(gated() ? Fusion::kGate : Fusion::kNone, p_.activation, z[0],
                                       out_gate_[i].widen(), dy);
      };
      const auto store = [&](int, const Values& du) CC_INLINE_LAMBDA {
        const int done = i - kLength;
        in_run ? store_initial(done, du) : store_token(done, is_live(masks[done]), du);
      };
      const Values du = in_run ? dfinal_[i] : Values{};
      walk.take(filter, {{input(i), masks[i], in_prefix ? masks[i] : 0, du}}, to_dz, store);
    }
  }

 private:
  using Channels = Pack<T, kChannels>;

  // Packs have no registers for gates.
  CC_DEVICE bool gated() const { return kChannels == 1 && p_.gated(); }
  CC_DEVICE int token(int i) const { return first_ + (i - kLength) * p_.dilation; }
  CC_DEVICE int initial_column(int i) const { return token(i) - s_.begin + p_.states.initial_len; }
  CC_DEVICE Values input(int i) const {
    return gated() ? inputs_[i].widen() : inputs_[i].x.widen();
  }

  CC_DEVICE bool is_ours(int i) const {
    return token(i) < s_.end && (!is_prefix_ || i - kLength < p_.width - 1);
  }

  CC_DEVICE PhaseView<T, kChannels> along(const View& view) const {
    return PhaseView<T, kChannels>(view, s_.row, channel_, token(0), p_.dilation);
  }

  CC_DEVICE StateColumns<T, kChannels> columns_of(const View& state) const {
    return {state, s_.index, channel_};
  }

  CC_DEVICE Channels load_gate(const View& gate, int i, bool inside) const {
    return kChannels == 1 ? along(gate).load(i, gated() && inside) : Channels{};
  }

  CC_DEVICE void store_initial(int i, const Values& du) const {
    if (is_prefix_ && kLength - i < p_.width) columns_of(g_.dinitial).store(initial_column(i), du);
  }

  CC_DEVICE void store_token(int i, bool live, const Values& du) const {
    const auto store = [&](const View& to, bool wanted, const Channels& other) {
      const Values value = gated() ? prologue_gradient(du, other.widen()) : du;
      // Padding may hold NaN, which its du of 0 would not hide.
      along(to).store(i, wanted, Channels::narrow(keep_if(live, value)));
    };
    store(g_.dx, is_ours(i), inputs_[i].gate);
    if constexpr (kChannels == 1) store(g_.din_gate, gated() && is_ours(i), inputs_[i].x);
  }

  const DepthwiseParams& p_;
  const DepthwiseGrads& g_;
  const Sequence& s_;
  int channel_, first_;
  bool is_prefix_;
  Input<T, kChannels, true> inputs_[3 * kLength];
  Channels dy_[3 * kLength], out_gate_[3 * kLength];
  Values past_[kLength]{}, dfinal_[2 * kLength]{};
};

template <class T, int kTaps, int kChannels>
__global__ void CC_BOUNDS(kItemThreads, (kResidentBlocks<kTaps, kChannels>))
    edges_backward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM DepthwiseGrads g, CC_PARAM Box box,
                          CC_PARAM PartialSums<float> sums) {
  admit_next_kernel();
  box.for_each([&](int, int pack, int64_t part) CC_INLINE_LAMBDA {
    const int channel = pack * kChannels;
    const Filter<kTaps, kChannels> filter(p, channel);
    BackwardWalk<kTaps, kChannels> walk;
    const int phases = count_phases(p);
#pragma unroll 1
    for (int64_t item = part; item < int64_t{p.sequences} * phases; item += box.positions) {
      const int index = static_cast<int>(phases == 1 ? item : item / phases);
      const int phase = static_cast<int>(item - int64_t{index} * phases);
      const Sequence s = sequence_at(p, index);

      // The prefix comes first, and then the tokens that the final state keeps.
      const int suffix =
          !g.dfinal ? s.end : greater(s.end - p.states.final_len, s.begin + prefix_length(p));
      bool is_prefix = static_cast<bool>(p.states.initial);
#pragma unroll 1
      for (int next = suffix + phase; is_prefix || next < s.end; is_prefix = false) {
        Run<T, kTaps, kChannels> run(p, g, s, channel, is_prefix ? s.begin + phase : next,
                                     is_prefix);
        run.load_tokens();
        run.load_states();
        run.finish(walk, filter);
        if (!is_prefix) next += run.kLength * p.dilation;
      }
    }
    if (kChannels == 1 && !box.channels_adjacent) {  // A warp has one channel, and leaves one part.
      Floats<kTaps + 1> shares;
#pragma unroll
      for (int lag = 0; lag <= kTaps; ++lag) shares[lag] = walk.dfilter[lag][0];
      return sums.store_warp_sums(sums.parts - box.positions / kWarp + part / kWarp, channel,
                                  shares);
    }
#pragma unroll
    for (int i = 0; i < (kTaps + 1) * kChannels; ++i) {
      const int lag = i / kChannels, c = i % kChannels;
      sums.store_by_lag(sums.parts - box.positions + part, lag, kTaps, channel + c,
                        walk.dfilter[lag][c]);
    }
  });
}

// A column that no tap reads has a gradient only if the final state keeps it. A thread gives that
// to every `positions`-th column of a channel, and the kernel above overwrites those that are read.
__global__ void unread_columns_kernel(CC_PARAM DepthwiseParams p, CC_PARAM DepthwiseGrads g,
                                      CC_PARAM Box box) {
  box.for_each([&](int index, int channel, int64_t first) {
    const Sequence s = sequence_at(p, index);
    const int columns = p.states.initial_len, step = static_cast<int>(box.positions);
    for (int column = static_cast<int>(first); column < columns; column += step) {
      const int kept = g.dfinal ? kept_column(p, s, s.begin - columns + column) : -1;
      const float gradient = kept < 0 ? 0 : load_any<Math, float>(g.dfinal, index, channel, kept);
      store_any<Math>(g.dinitial, index, channel, column, gradient);
    }
  });
}

bool lies_along_phases(const DepthwiseParams& p) {
  return p.x.time_stride == 1 && count_phases(p) >= kLeastAdjacentPhases;
}

bool packs_everything(const DepthwiseParams& p, const DepthwiseGrads& g, int count) {
  const auto packs = [&](const View& view) {
    return !view || (view.dtype == p.x.dtype && packs_channels(view, count));
  };
  return p.dim % count == 0 && all_token_views(p, g, packs) && packs(p.states.initial) &&
         packs(g.dinitial) && packs(g.dfinal);
}

}  // namespace

int edge_parts(const DepthwiseParams& p, const DepthwiseGrads& g) {
  if (!p.states.initial && !g.dfinal) return 0;
  const int64_t wanted = greater<int64_t>(kSumsWanted / p.dim, 1);
  const int threads = static_cast<int>(lesser(int64_t{p.sequences} * count_phases(p), wanted));
  return lies_along_phases(p) ? ceil_div(threads, kWarp) : threads;
}

void edges_backward(const DepthwiseParams& p, const DepthwiseGrads& g,
                    const PartialSums<float>& sums, Context& context) {
  if (p.states.initial_len > p.history() || p.seqlen < p.dilation) {
    const Box box{p.sequences, p.dim, ceil_div(p.states.initial_len, kThreadColumns),
                  g.dinitial.time_stride != 1};
    launch(context, "unread_columns", unread_columns_kernel, grid_for_items(box.count()), p, g,
           box);
  }
  const bool along_phases = lies_along_phases(p);
  const int threads = edge_parts(p, g) * (along_phases ? kWarp : 1);  // of each channel
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      // Registers have room for packs of 8 bytes only in the simplest case.
      constexpr int kMost = taps.value == 4 ? 8 / sizeof(T) : 1;
      const bool packs = !along_phases && !p.gated() && packs_everything(p, g, kMost);
      dispatch_value<kMost, 1>(packs ? kMost : 1, [&](auto channels) {
        const Box box{1, p.dim / channels.value, threads, !along_phases};
        launch(context, "edges_backward", edges_backward_kernel<T, taps.value, channels.value>,
               grid_for_items(box.count()), p, g, box, sums);
      });
    });
  });
}

}  // namespace causal_conv::gpu::short_filter
