// One warp's job in a call with states: see update.cu. What becomes of the results is left to an
// *output*, which is made for each tile and has four methods:
//
//   load(step)          issues any load that the token's epilogue needs
//   store(step, z)      finishes and stores the token; the whole warp calls it
//   finish()            stores any tokens that `store` only kept
//   fill(step, value)   stores 0 or NaN instead
#pragma once

#include "gpu/device/parameters.cuh"
#include "gpu/short/channels/walk.cuh"
#include "gpu/short/serving/columns.cuh"
#include "gpu/short/serving/indices.cuh"
#include "gpu/short/serving/late_filter.cuh"

namespace causal_conv::gpu::short_filter {

inline constexpr int kUpdateSteps = 8;  // the tokens of a tile

struct UpdatePlan {
  SequenceTensors indices;
  ByteView x, in_gate;
  ColumnLayout initial, final;
  int staging_bytes;  // of one warp
  LateFilter filter;
  bool slots_like_tokens;  // whether a slot's columns are packs of x's dtype, in the order of time

  int first_tokens;  // those of a sequence that its own job computes
  PhaseTiling tiling;
  Divisor dilation;
  SequenceSearch search;
  bool prefetches;  // whether most tiles have tokens to compute
  int jobs;

  // A lane takes `channels` channels. With `edges_only`, another kernel has computed all tokens but
  // the prefixes.
  UpdatePlan(const DepthwiseParams& p, int channels, bool edges_only)
      : indices(p),
        x(p.x),
        in_gate(p.in_gate),
        initial(p.states.initial, channels, p.states.initial_len),
        final(p.states.final, channels, may_stage_final(p) ? p.states.final_len : 0),
        staging_bytes(greater(initial.staging_bytes(), final.staging_bytes())),
        filter(p),
        slots_like_tokens(p.dilation == 1 && !p.states.ring_counts && is_like_x(p, initial) &&
                          is_like_x(p, final)),
        first_tokens(edges_only ? prefix_length(p) : kUpdateSteps * p.dilation),
        tiling(p, p.seqlen, kUpdateSteps),
        dilation(p.dilation),
        search(p),
        prefetches(int64_t{p.batch} * p.seqlen >= int64_t{p.sequences} * 2 * first_tokens) {
    // Sequences come first, since their warps take the longest.
    const bool has_tiles = !edges_only && (p.cu_seqlens || p.seqlen > first_tokens);
    jobs = p.sequences + (has_tiles ? static_cast<int>(tiling.tiles) : 0);
  }

  // The steps of a tile at token `first` that come before token `end`.
  CC_DEVICE int steps_before(int first, int end) const {
    return lesser(dilation.divide(greater(end - first, 0) + dilation.value() - 1).quotient,
                  kUpdateSteps);
  }

 private:
  static bool is_like_x(const DepthwiseParams& p, const ColumnLayout& states) {
    return !states.data || (states.access == ColumnLayout::kPacks && states.dtype == p.x.dtype);
  }

  static bool may_stage_final(const DepthwiseParams& p) {
    const States& states = p.states;
    // A staged block is written back whole. Unless it was read first, no column may have to stay.
    if (!states.initial) return !states.aligned_left || states.final_len == p.history();
    // The two states share one staged block, so they must be alike if both may be staged.
    return states.initial.channel_stride == 1 ||
           (states.initial.dtype == states.final.dtype && states.initial_len == states.final_len);
  }
};

// A lane's inputs, `dilation` apart from a given token on. With `kFused`, they may be gated.
template <class T, int kChannels, bool kFused>
struct UpdateInputs {
  using Raw = Input<T, kChannels, kFused>;

  PhaseView<T, kChannels> x, gate;
  bool gated;

  CC_DEVICE UpdateInputs(const UpdatePlan& plan, int row, int channel, int token, int dilation)
      : x(plan.x, row, channel, token, dilation),
        gate(plan.in_gate, row, channel, token, dilation),
        gated(kFused && plan.in_gate.data) {}

  CC_DEVICE Raw load(int step, bool wanted) const {
    return {x.load(step, wanted), kFused ? gate.load(step, wanted && gated) : Pack<T, kChannels>{}};
  }

  CC_DEVICE Floats<kChannels> widen(const Raw& raw) const {
    return gated ? raw.widen() : raw.x.widen();
  }

  // What a state of x's dtype holds of the input.
  CC_DEVICE Pack<T, kChannels> rounded(const Raw& raw) const {
    return gated ? Pack<T, kChannels>::narrow(raw.widen()) : raw.x;
  }
};

// Stores a sequence's final state, a few columns at a time: first the old columns that it keeps,
// and then the tokens. The two slots may be one, so no column is overwritten before it is read.
template <class T, int kChannels, bool kFused>
CC_DEVICE void move_state(const States& states, const Sequence& s,
                          const UpdateInputs<T, kChannels, kFused>& tokens,
                          const Columns<kChannels>& initial, const Columns<kChannels>& final) {
  constexpr int kBatch = 4;
  const int count = columns_to_store(states, s), length = s.length();
  Floats<kChannels> values[kBatch];
  int from[kBatch], to[kBatch];

  const int step = columns_move_right(s) ? 1 : -1;
#pragma unroll 1
  for (int left = count - length, age = step > 0 ? 1 : left; left > 0; left -= kBatch) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i, age += step) {
      const int source = past_column(states, s, age),
                target = final_column(states, s, length + age);
      from[i] = i < left ? source : -1, to[i] = i < left ? target : -1;
    }
    initial.load(from, values);
    final.store(to, values);
  }

#pragma unroll 1
  for (int age = lesser(count, length); age > 0; age -= kBatch) {
    Input<T, kChannels, kFused> raw[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int target = final_column(states, s, age - i);
      raw[i] = tokens.load(length - age + i, i < age), to[i] = i < age ? target : -1;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values[i] = tokens.widen(raw[i]);
    final.store(to, values);
  }
  final.flush();
}

// The inputs before a token, and the filter that slides over them.
template <int kTaps, int kChannels>
struct SlidingWindow {
  Floats<kChannels> past[kTaps - 1];  // the newest first

  // Takes the next input, and returns its token's pre-activation.
  CC_DEVICE Floats<kChannels> push(const Filter<kTaps, kChannels>& filter, int width,
                                   const Floats<kChannels>& u) {
    Floats<kChannels> z = filter.bias;
#pragma unroll
    for (int lag = kTaps - 1; lag > 0; --lag) {
      z = fma_if(has_tap<kTaps>(width, lag), filter.taps[lag], past[lag - 1], z);
      past[lag - 1] = lag > 1 ? past[lag - 2] : u;
    }
    return Math::fma(filter.taps[0], u, z);
  }
};

// Reads and advances a slot of any kind, and leaves `window` before the sequence's first token.
// With a dilation, it first computes the other phases' tokens before `end`, one at a time: a loop
// around the tile's unrolled code would cost every call registers and instructions.
template <class T, bool kFused, int kTaps, int kChannels, class MakeOutput>
CC_DEVICE void advance_slot(const DepthwiseParams& p, const UpdatePlan& plan, const Sequence& s,
                            int end, const WarpChannels<kChannels>& warp,
                            SlidingWindow<kTaps, kChannels>& window, MakeOutput make_output) {
  const States& states = p.states;
  // A staged block is written back whole, so columns that must stay are read even where the
  // sequence starts from zeros.
  const int slot = states.aligned_left ? greater(s.read_slot, s.write_slot) : s.read_slot;
  const int staging = threadIdx.x / kWarp * plan.staging_bytes;
  const Columns<kChannels> initial(plan.initial, warp, slot, staging);
  if (slot >= 0) initial.stage();

  // These hints turn the round trips below into one.
  const UpdateInputs<T, kChannels, kFused> tokens(plan, s.row, warp.own(), s.begin, 1);
  const int count = end - s.begin, moved = columns_to_store(states, s) - s.length();
#pragma unroll 1
  for (int i = 0; i < lesser(count, kMostPrefetches); ++i) tokens.x.prefetch_if(true, i);
  if (moved >= p.width || (p.dilation > 1 && count > 1))
    initial.prefetch_newest(states, s, greater(moved, p.history()));
  initial.await_staging();

#pragma unroll 1
  for (int phase = clamp(count, 1, p.dilation) - 1;; --phase) {
    int columns[kTaps - 1];
#pragma unroll
    for (int lag = 1; lag < kTaps; ++lag) {
      const int column = past_column(states, s, lag * p.dilation - phase);
      columns[lag - 1] = has_tap<kTaps>(p.width, lag) ? column : -1;
    }
    initial.load(columns, window.past);
    if (phase == 0) break;
    const Filter<kTaps, kChannels> filter(p, warp.own(), plan.filter.dense);
#pragma unroll 1
    for (int i = phase; i < count; i += p.dilation) {
      auto output = make_output(s.row, s.begin + i);
      const auto token = tokens.load(i, true);
      output.load(0);
      output.store(0, window.push(filter, p.width, tokens.widen(token)));
      output.finish();
    }
  }

  if (s.write_slot < 0) return;
  move_state(states, s, tokens, initial, {plan.final, warp, s.write_slot, staging});
}

// `make_output(row, token)` gives the output of the tile that starts there.
template <class T, int kTaps, int kChannels, bool kFused, class MakeOutput>
CC_DEVICE void run_update(const DepthwiseParams& p, const UpdatePlan& plan, int job,
                          const WarpChannels<kChannels>& warp, MakeOutput make_output) {
  using Inputs = UpdateInputs<T, kChannels, kFused>;

  const States& states = p.states;
  const bool has_state = job < p.sequences;
  const IndexTensor own_tensor = plan.indices.own_tensor();
  await_prior_kernels();
  admit_next_kernel();

  // ---- Find the sequence, while the filter is on its way ----
  int index = job, first = 0;
  if (!has_state) {
    const PhaseTiling::Tile tile = plan.tiling.tile(job - p.sequences, p.dilation);
    first = tile.first_token;
    if (plan.prefetches) {
      const Inputs inputs(plan, tile.row, warp.own(), first, p.dilation);
      const int steps = plan.steps_before(first, p.seqlen);
#pragma unroll
      for (int step = 0; step < kUpdateSteps; ++step) inputs.x.prefetch_if(step < steps, step);
    }
    index = p.cu_seqlens ? plan.search.find(p, first) : tile.row;
  }
  const IndexTensor::Entry entry = own_tensor.load(index);
  plan.filter.prefetch(warp.own());
  const SequenceTensors::Values indices(states, entry);
  const Sequence s = sequence_from(p, index, indices.sequence());

  // ---- Choose the tokens: a sequence's first tile of each phase, or one later tile ----
  int end = s.end;
  if (has_state) {
    first = s.begin, end = s.begin + lesser(plan.first_tokens, s.length());
  } else {
    const int packed_begin = indices[SequenceTensors::kFirstBoundary];
    const int packed_end = p.cu_seqlens ? indices[SequenceTensors::kLastBoundary] : p.seqlen;
    if (first < packed_begin || (packed_end < p.seqlen && first + plan.first_tokens > packed_end)) {
      const auto output = make_output(s.row, first);
#pragma unroll 1
      for (int step = 0, t = first; step < plan.steps_before(first, p.seqlen);
           ++step, t += p.dilation) {
        if (t < packed_begin || t >= packed_end) output.fill(step, 0);
      }
    }
    // The job's tile counts from the row's start. The sequence's own tiles count from its start,
    // and the job takes the one that begins in its tile.
    const int step = first < s.begin ? 0 : plan.dilation.divide(first - s.begin).quotient;
    first += (-step & (kUpdateSteps - 1)) * p.dilation;
    if (step == 0 || first >= end) return;
  }

  if (s.kind != Sequence::kLive) {
    const int stride = has_state ? 1 : p.dilation;
#pragma unroll 1
    for (int t = first; t < lesser(end, first + plan.first_tokens); t += stride)
      make_output(s.row, t).fill(0, filler(s.kind));
    return;
  }

  // ---- Advance the slot, before `y`, which may be `x`, is written ----
  // Most new states are the history and the tile, or else the last few tokens of a long sequence.
  // Those are stored from registers, where most of them are anyway.
  // `column` is the one after those that come from the history, or from the last tokens.
  const bool is_long = end < s.end;
  const int column = s.final_next_column - (is_long ? 0 : s.length());
  const bool from_registers =
      has_state & plan.slots_like_tokens & (column < p.width) & (!is_long | (column <= s.length()));
  SlidingWindow<kTaps, kChannels> window;
  if (has_state && !from_registers)
    advance_slot<T, kFused>(p, plan, s, end, warp, window, make_output);

  // ---- Load the tile, and the inputs before it ----
  const int steps = plan.steps_before(first, end);
  const Inputs inputs(plan, s.row, warp.own(), first, p.dilation);
  auto output = make_output(s.row, first);
  typename Inputs::Raw tokens[kUpdateSteps]{};
#pragma unroll
  for (int step = 0; step < kUpdateSteps; ++step) {
    if (step == steps) break;
    tokens[step] = inputs.load(step, true), output.load(step);
  }
  typename Inputs::Raw halo[kTaps - 1]{}, tail[kTaps - 1]{};
  const PhaseView<T, kChannels> initial(plan.initial, s.read_slot, warp.own(), s.next_column, 1);
  const auto load_halo = [&](auto& to, auto load) CC_INLINE_LAMBDA {
#pragma unroll
    for (int lag = 1; lag < kTaps; ++lag) to[lag - 1] = load(lag, has_tap<kTaps>(p.width, lag));
  };
  if (from_registers) {
    load_halo(halo, [&](int lag, bool wanted) {
      return typename Inputs::Raw{initial.load(-lag, wanted & (s.read_slot >= 0)), {}};
    });
    if (is_long)
      load_halo(tail, [&](int lag, bool wanted) {
        return inputs.load(s.length() - lag, wanted & (lag <= s.final_next_column));
      });
  } else if (!has_state) {
    load_halo(halo, [&](int lag, bool wanted) { return inputs.load(-lag, wanted); });
  }
  const Filter<kTaps, kChannels> filter(p, warp.own(), plan.filter.dense);

  if (from_registers) {
    const PhaseView<T, kChannels> final(plan.final, s.write_slot, warp.own(), column, 1);
    const int least = warp.active() && s.write_slot >= 0 ? -column : kUpdateSteps;
#pragma unroll
    for (int lag = 1; lag < kTaps; ++lag) {
      final.store(-lag, -lag >= least, is_long ? inputs.rounded(tail[lag - 1]) : halo[lag - 1].x);
      window.past[lag - 1] = halo[lag - 1].x.widen();
    }
#pragma unroll
    for (int step = 0; step < kUpdateSteps; ++step) {
      if (is_long || step == steps) break;
      final.store(step, step >= least, inputs.rounded(tokens[step]));
    }
  } else if (!has_state) {
#pragma unroll
    for (int lag = 1; lag < kTaps; ++lag) window.past[lag - 1] = inputs.widen(halo[lag - 1]);
  }

  // ---- Slide the filter down the tile ----
#pragma unroll
  for (int step = 0; step < kUpdateSteps; ++step) {
    if (step == steps) break;
    output.store(step, window.push(filter, p.width, inputs.widen(tokens[step])));
  }
  output.finish();
}

}  // namespace causal_conv::gpu::short_filter
