// The gradients next to a sequence's states, which the other backward kernels leave out: those of
// the initial state, of the prefix, and of the tokens that the final state keeps.
//
// Grid:    a thread for each pack of channels and part of the sums. It takes every `parts`-th
//          phase of a sequence, and lanes lie along the channels.
// Thread:  finishes a *run* of `kTaps - 1` tokens of a phase at a time. It loads the run with a
//          halo on both sides, all at once, and computes the dz of every output that reads it.
// Why:     packed chunks may be so short that most of their tokens lie next to a state.
#include "gpu/device/grid_stride.cuh"
#include "gpu/short/channels/walk.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

// Parts times channels. With packs, that is one wave of blocks on a large GPU: a thread's sequences
// follow each other, so a second wave, however small, would double the time.
constexpr int64_t kSumsWanted = 3 << 16;

// As many blocks as fit a multiprocessor before registers spill.
template <int kTaps, int kChannels>
constexpr int kResidentBlocks = kTaps > 4       ? 2
                                : kChannels > 1 ? 3
                                                : 4;

// Loads columns of a state, and zeros for the negative ones. A state usually has x's dtype, and its
// loads are then in flight together. Only a single channel may have another.
template <class T, int kChannels, int N, class Column>
CC_DEVICE void load_columns(Floats<kChannels> (&values)[N], const View& state, int slot,
                            int channel, Column column) {
  if (kChannels > 1 || state.dtype == kDTypeOf<T>) {
    Pack<T, kChannels> raw[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int at = column(i);
      raw[i] = raw[i].load_if(at >= 0, element<T>(state, slot, channel, at));
    }
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = raw[i].widen();
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int at = column(i);
      values[i][0] = at < 0 ? 0 : load_any<Math, float>(state, slot, channel, at);
    }
  }
}

template <class T, int kChannels>
CC_DEVICE void store_column(const View& state, int slot, int channel, int column,
                            const Floats<kChannels>& values) {
  if (kChannels == 1) return store_any<Math>(state, slot, channel, column, values[0]);
  Pack<T, kChannels>::narrow(values).store(element<T>(state, slot, channel, column));
}

// The run starts at token `first`. Arrays count from the start of the halo before it, which for a
// prefix is the initial state.
template <class T, int kTaps, int kChannels>
CC_DEVICE void finish_run(const DepthwiseParams& p, const DepthwiseGrads& g, const Sequence& s,
                          int channel, int first, bool is_prefix,
                          const Filter<kTaps, kChannels>& filter,
                          Floats<kChannels> (&dfilter)[kTaps + 1]) {
  using Channels = Pack<T, kChannels>;
  using Values = Floats<kChannels>;
  constexpr int kRun = kTaps - 1;
  const bool gated = kChannels == 1 && p.gated();  // packs have no registers for gates
  const auto token = [&](int i) { return first + (i - kRun) * p.dilation; };
  const auto along = [&](const View& view) {
    return PhaseView<T, kChannels>(view, s.row, channel, token(0), p.dilation);
  };
  const auto initial_column = [&](int i) {
    return kRun - i < p.width ? token(i) - s.begin + p.states.initial_len : -1;
  };

  // ---- Load ----
  Input<T, kChannels, true> inputs[3 * kRun];
  Channels dy[3 * kRun], out_gate[3 * kRun];
#pragma unroll
  for (int i = 0; i < 3 * kRun; ++i) {
    const bool inside = i < kRun ? token(i) >= s.begin : token(i) < s.end;
    inputs[i] = {along(p.x).load(i, inside),
                 kChannels == 1 ? along(p.in_gate).load(i, gated && inside) : Channels{}};
    if (i < kRun) continue;
    dy[i] = along(g.dy).load(i, inside);
    out_gate[i] = kChannels == 1 ? along(p.out_gate).load(i, gated && inside) : Channels{};
  }
  Values past[kRun]{}, du[2 * kRun]{}, u[3 * kRun];
  if (is_prefix) load_columns<T>(past, p.states.initial, s.index, channel, initial_column);
  if (g.dfinal && token(2 * kRun - 1) >= s.end - p.states.final_len) {
    load_columns<T>(du, g.dfinal, s.index, channel,
                    [&](int i) { return kept_column(p, s, token(i)); });
  }
#pragma unroll
  for (int i = 0; i < 3 * kRun; ++i)
    u[i] = i < kRun && is_prefix ? past[i % kRun] : gated ? inputs[i].widen() : inputs[i].x.widen();

  // ---- Scatter each output's dz to the inputs and the taps ----
  const auto is_ours = [&](int i) {
    return token(i) < s.end && (!is_prefix || i - kRun < p.width - 1);
  };
  uint32_t live = 0;
#pragma unroll
  for (int i = kRun; i < 3 * kRun; ++i) {
    const uint32_t mask = token(i) >= s.end ? 0
                          : p.seq_idx       ? mask_in_row(p, s.row, token(i))
                                            : all_taps(p.width);
    live |= uint32_t{is_live(mask)} << i;
    Values z = filter.bias;
#pragma unroll
    for (int lag = kRun; lag >= 0; --lag)
      z = fma_if(counts(mask, lag), filter.taps[lag], u[i - lag], z);
    const Values dz = epilogue_gradient<Math>(gated ? Fusion::kGate : Fusion::kNone, p.activation,
                                              z, out_gate[i].widen(), dy[i].widen());
#pragma unroll
    for (int lag = greater(i + 1 - 2 * kRun, 0); lag < kTaps; ++lag)
      du[i - lag] = fma_if(counts(mask, lag), dz, filter.taps[lag], du[i - lag]);
    if (i >= 2 * kRun || !is_prefix || !is_ours(i)) continue;
    dfilter[kTaps] = dfilter[kTaps] + keep_if(is_live(mask), dz);
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag)
      dfilter[lag] = fma_if(counts(mask, lag), dz, u[i - lag], dfilter[lag]);
    if constexpr (kChannels == 1)
      along(g.dout_gate)
          .store(i, gated,
                 Channels::narrow(keep_if(is_live(mask), out_gate_gradient(z, dy[i].widen()))));
  }

  // ---- Store ----
#pragma unroll
  for (int i = kRun; i < 2 * kRun; ++i) {
    const auto store = [&](const View& to, const Channels& other) {
      const Values value = gated ? prologue_gradient(du[i], other.widen()) : du[i];
      // Padding may hold NaN, which its du of 0 would not hide.
      along(to).store(i, is_ours(i), Channels::narrow(keep_if(live >> i & 1, value)));
    };
    store(g.dx, inputs[i].gate);
    if (gated) store(g.din_gate, inputs[i].x);
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (is_prefix && initial_column(i) >= 0)
      store_column<T>(g.dinitial, s.index, channel, initial_column(i), du[i]);
  }
}

template <class T, int kTaps, int kChannels>
__global__ void CC_BOUNDS(kItemThreads, (kResidentBlocks<kTaps, kChannels>))
    edges_backward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM DepthwiseGrads g, CC_PARAM Box box,
                          CC_PARAM PartialSums<float> sums) {
  admit_next_kernel();
  box.for_each([&](int part, int pack, int64_t) CC_INLINE_LAMBDA {
    const int channel = pack * kChannels;
    const Filter<kTaps, kChannels> filter(p, channel);
    Floats<kChannels> dfilter[kTaps + 1]{};
#pragma unroll 1
    for (int64_t item = part; item < int64_t{p.sequences} * p.dilation; item += box.rows) {
      const int index = static_cast<int>(p.dilation == 1 ? item : item / p.dilation);
      const int phase = static_cast<int>(item - int64_t{index} * p.dilation);
      const Sequence s = sequence_at(p, index);

      // Columns that no tap reads have a gradient only if the final state keeps them.
#pragma unroll 1
      for (int column = phase; column < p.states.initial_len - p.history(); column += p.dilation) {
        const int t = s.begin - p.states.initial_len + column;
        Floats<kChannels> gradient[1]{};
        if (g.dfinal)
          load_columns<T>(gradient, g.dfinal, index, channel,
                          [&](int) { return kept_column(p, s, t); });
        store_column<T>(g.dinitial, index, channel, column, gradient[0]);
      }

      const int suffix =
          !g.dfinal ? s.end : greater(s.end - p.states.final_len, s.begin + prefix_length(p));
      bool is_prefix = static_cast<bool>(p.states.initial);
#pragma unroll 1
      for (int next = suffix + phase; is_prefix || next < s.end; is_prefix = false) {
        finish_run<T, kTaps, kChannels>(p, g, s, channel, is_prefix ? s.begin + phase : next,
                                        is_prefix, filter, dfilter);
        if (!is_prefix) next += (kTaps - 1) * p.dilation;
      }
    }
#pragma unroll
    for (int i = 0; i < (kTaps + 1) * kChannels; ++i) {
      const int lag = i / kChannels, c = i % kChannels;
      sums.store_by_lag(sums.parts - box.rows + part, lag, kTaps, channel + c, dfilter[lag][c]);
    }
  });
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
  return static_cast<int>(lesser(int64_t{p.sequences} * p.dilation, wanted));
}

void edges_backward(const DepthwiseParams& p, const DepthwiseGrads& g,
                    const PartialSums<float>& sums, Context& context) {
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      // Registers have room for packs of 8 bytes only in the simplest case.
      constexpr int kMost = taps.value == 4 ? 8 / sizeof(T) : 1;
      const bool packs = !p.gated() && packs_everything(p, g, kMost);
      dispatch_value<kMost, 1>(packs ? kMost : 1, [&](auto channels) {
        const Box box{edge_parts(p, g), p.dim / channels.value, 1};
        launch(context, "edges_backward", edges_backward_kernel<T, taps.value, channels.value>,
               grid_for_items(box.count()), p, g, box, sums);
      });
    });
  });
}

}  // namespace causal_conv::gpu::short_filter
