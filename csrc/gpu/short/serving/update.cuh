// One warp's job in a call with states: see update.cu. What becomes of the results is left to an
// *output*, which is made for each tile and has four methods:
//
//   load(step)          issues any load that the token's epilogue needs
//   store(step, z)      finishes and stores the token; the whole warp calls it
//   finish()            stores any tokens that `store` only kept
//   fill(step, value)   stores 0 or NaN instead
#pragma once

#include "gpu/device/parameters.cuh"
#include "gpu/short/serving/update_plan.cuh"

namespace causal_conv::gpu::short_filter {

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
                          const Columns<kChannels>& initial, const Columns<kChannels>& final,
                          Team team) {
  constexpr int kBatch = 4;
  const int count = columns_to_store(states, s), length = s.length();
  Floats<kChannels> values[kBatch];
  int from[kBatch], to[kBatch];

  const int kept = count - length;
#pragma unroll 1
  for (int done = 0; done < kept; done += kBatch * team.size) {
#pragma unroll
    for (int i = 0, n = done + team.rank; i < kBatch; ++i, n += team.size) {
      const int age = columns_move_right(s) ? n + 1 : kept - n;
      const int source = past_column(states, s, age);
      const int target = final_column(states, s, length + age);
      from[i] = n < kept ? source : -1;
      to[i] = n < kept ? target : -1;
    }
    initial.load(from, values);
    if (team.size > 1) __syncthreads();
    final.store(to, values);
  }

#pragma unroll 1
  for (int oldest = lesser(count, length); oldest > 0; oldest -= kBatch * team.size) {
    Input<T, kChannels, kFused> raw[kBatch];
#pragma unroll
    for (int i = 0, age = oldest - team.rank; i < kBatch; ++i, age -= team.size) {
      const int target = final_column(states, s, age);
      raw[i] = tokens.load(length - age, age > 0);
      to[i] = age > 0 ? target : -1;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values[i] = tokens.widen(raw[i]);
    if (team.size > 1) __syncthreads();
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

// One warp's job, which `run` takes through its stages. `make_output(row, token)` gives the output
// of the tile that starts there.
template <class T, int kTaps, int kChannels, bool kFused, class MakeOutput>
struct UpdateJob {
  using Inputs = UpdateInputs<T, kChannels, kFused>;
  using Raw = typename Inputs::Raw;
  using Slot = Columns<kChannels>;
  using Channels = Pack<T, kChannels>;
  using Halo = Raw[kTaps - 1];  // the newest first

  const DepthwiseParams& p;
  const UpdatePlan& plan;
  const SequenceTensors& tensors;  // Lanes index these, so a copy would lie in local memory.
  const WarpChannels<kChannels>& warp;
  MakeOutput make_output;
  int job;
  Team team{};
  int owns_state = job < p.sequences;  // not bool, with which nvcc spills registers
  Sequence s{};
  int first = 0, end = 0;  // The tile starts at token `first`, and stops short of `end`.
  bool state_in_registers = false, outlasts_tile = false;
  int halo_columns = 0;  // how many columns of the new state come from a halo

  CC_DEVICE void run() {
    const SequenceTensors::Values indices = find_sequence();
    if (owns_state) {
      choose_first_tiles();
    } else {
      zero_tokens_outside_sequences(indices);
      if (!choose_later_tile()) return;
    }
    if (s.kind != Sequence::kLive) return fill_outputs();

    // The slot is advanced before any output is stored, because `y` may be `x`.
    SlidingWindow<kTaps, kChannels> window;
    choose_route_of_state();
    if (owns_state && !state_in_registers) advance_slot(window);
    // Staging and a prefill's usual tile each get a copy of the code, with fewer branches.
    const int steps = plan.steps_before(first, end);
    if constexpr (!kFused) {
      if (state_in_registers && plan.staging_bytes != 0) return convolve_tile<true>(window, steps);
      const bool usual = kTaps == 4 && p.width == 4 && p.activation == Activation::kSilu;
      if (usual && !owns_state && steps == kUpdateSteps) return convolve_tile(window, kUpdateSteps);
    }
    convolve_tile(window, steps);
  }

 private:
  // ---- Which tokens the job takes ----

  // Sets `s`, while the filter and the tokens are on their way.
  CC_DEVICE SequenceTensors::Values find_sequence() {
    const IndexTensor own_tensor = tensors.own_tensor();
    if (!p.early_indices) await_prior_kernels(), admit_next_kernel();
    int index = job;
    if (!owns_state) {
      const PhaseTiling::Tile tile = plan.tiling.tile(job - p.sequences, p.dilation);
      first = tile.first_token;
      if (plan.prefetches) prefetch_tile(plan.x, tile.row, first, p.seqlen);
      index = p.cu_seqlens ? plan.search.find(p, first) : tile.row;
    }
    const IndexTensor::Entry entry = own_tensor.load(index);
    plan.filter.prefetch(warp.own());
    const SequenceTensors::Values indices(p.states, entry);
    s = sequence_from(p, index, indices.sequence());
    if (p.early_indices) {  // The slot is only prefetched, so the kernel before may still write it.
      const int columns = owns_state && s.read_slot >= 0 ? s.next_column : 0;
      prefetch_tile(plan.initial, s.read_slot, s.next_column - p.history(), columns);
      await_prior_kernels(), admit_next_kernel();
    }
    end = s.end;
    return indices;
  }

  // One instruction does it, with four lanes for each token.
  CC_DEVICE void prefetch_tile(const ByteView& view, int row, int token, int limit) const {
    const int t = token + lane_index() / 4 * p.dilation;
    const int channel = warp.first + lane_index() % 4 * (warp.lanes / 4) * kChannels;
    prefetch_if(0 <= t && t < limit, offset_by(view.at(row, channel), t, view.column_bytes));
  }

  // A sequence's own job takes the first tile of each phase: all the tokens that read its state.
  CC_DEVICE void choose_first_tiles() {
    first = s.begin + team.rank;
    end = s.begin + lesser(plan.first_tokens, s.length());
  }

  // Any other job has 8 steps of a row, while a sequence's tiles count from its own start. It takes
  // the tile that begins among its steps, and says whether there is one.
  CC_DEVICE bool choose_later_tile() {
    const int step = first < s.begin ? 0 : plan.dilation.divide(first - s.begin).quotient;
    const int skipped = (plan.first_steps - step) & (kUpdateSteps - 1);
    first += skipped * p.dilation;
    return step + skipped != 0 && first < end;
  }

  // Tokens before the first boundary or after the last one are padding.
  CC_DEVICE void zero_tokens_outside_sequences(const SequenceTensors::Values& indices) const {
    const int low = indices[SequenceTensors::kFirst];
    const int high = p.cu_seqlens ? indices[SequenceTensors::kLast] : p.seqlen;
    if (first < low || (high < p.seqlen && first + plan.first_tokens > high)) {
      const auto output = make_output(s.row, first);
#pragma unroll 1
      for (int step = 0, t = first; step < plan.steps_before(first, p.seqlen);
           ++step, t += p.dilation) {
        if (t < low || t >= high) output.fill(step, 0);
      }
    }
  }

  // For a sequence that is padding, or whose indices are out of range.
  CC_DEVICE void fill_outputs() const {
    const int stride = owns_state ? team.size : p.dilation;
#pragma unroll 1
    for (int t = first; t < lesser(end, first + kUpdateSteps * p.dilation); t += stride)
      make_output(s.row, t).fill(0, filler(s.kind));
  }

  // A staged block is stored whole, so columns that must stay are read even by a fresh sequence.
  CC_DEVICE int slot_index() const {
    return p.states.aligned_left ? greater(s.read_slot, s.write_slot) : s.read_slot;
  }
  CC_DEVICE int staging() const { return threadIdx.x / kWarp * plan.staging_bytes; }
  CC_DEVICE Slot slot_to_read() const { return {plan.initial, warp, slot_index(), staging()}; }
  CC_DEVICE Slot slot_to_write() const { return {plan.final, warp, s.write_slot, staging()}; }

  // ---- A state that passes through registers, as most do ----
  //
  // Its older columns are a halo, and the tile follows them. For a short sequence that halo is the
  // history. For one that outlasts its first tile it is the last tokens, and nothing follows.

  CC_DEVICE void choose_route_of_state() {
    outlasts_tile = end < s.end;
    halo_columns = s.final_next_column - (outlasts_tile ? 0 : s.length());
    state_in_registers = owns_state & plan.slots_like_tokens & (halo_columns < p.width) &
                         (!outlasts_tile | (halo_columns <= s.length())) &
                         (!kFused | (plan.staging_bytes == 0));
  }

  template <bool kStages>
  CC_DEVICE void load_state(const Inputs& inputs, Halo& history, Halo& last_tokens) const {
    const PhaseView<T, kChannels> slot(plan.initial, s.read_slot, warp.own(), s.next_column, 1);
    const Slot block = slot_to_read();
    if (kStages && slot_index() >= 0) block.stage(), block.await_staging();
    load_halo(history, [&](int lag, bool wanted) {
      wanted &= s.read_slot >= 0;
      const auto element = [&](int c) { return *block.template staged<T>(c, s.next_column - lag); };
      if constexpr (kStages) return Raw{wanted ? Channels::gather(element) : Channels{}, {}};
      return Raw{slot.load(-lag, wanted), {}};
    });
    if (!outlasts_tile) return;
    load_halo(last_tokens, [&](int lag, bool wanted) {
      return inputs.load(s.length() - lag, wanted & (lag <= s.final_next_column));
    });
  }

  template <bool kStages>
  CC_DEVICE void store_state(const Inputs& inputs, const Halo& history, const Halo& last_tokens,
                             const Raw (&tokens)[kUpdateSteps], int steps) const {
    // Step 0 is the column after the halo. A lane that stores nothing starts beyond the last step.
    const PhaseView<T, kChannels> slot(plan.final, s.write_slot, warp.own(), halo_columns, 1);
    const Slot block = slot_to_write();
    const int first_step = warp.active() && s.write_slot >= 0 ? -halo_columns : kUpdateSteps;
    const auto store = [&](int step, const Channels& column) CC_INLINE_LAMBDA {
      if (!kStages) return slot.store(step, step >= first_step, column);
      if (step < first_step) return;
#pragma unroll
      for (int c = 0; c < kChannels; ++c)
        *block.template staged<T>(c, halo_columns + step) = column[c];
    };
#pragma unroll
    for (int lag = 1; lag < kTaps; ++lag)
      store(-lag, outlasts_tile ? inputs.rounded(last_tokens[lag - 1]) : history[lag - 1].x);
#pragma unroll
    for (int step = 0; step < kUpdateSteps; ++step) {
      if (outlasts_tile || step == steps) break;
      store(step, inputs.rounded(tokens[step]));
    }
    if (kStages && s.write_slot >= 0) block.flush();
  }

  // ---- Any other state: a ring, a longer one, or one of another dtype or layout ----

  // Reads and advances the slot, and leaves `window` before the sequence's first token.
  CC_DEVICE void advance_slot(SlidingWindow<kTaps, kChannels>& window) const {
    const States& states = p.states;
    const Slot initial = slot_to_read();
    if (slot_index() >= 0) initial.stage();

    // These hints turn the round trips below into one.
    const Inputs tokens(plan, s.row, warp.own(), s.begin, 1);
    const int count = end - s.begin, moved = columns_to_store(states, s) - s.length();
#pragma unroll 1
    for (int i = team.rank; i < lesser(count, kMostPrefetches * team.size); i += team.size)
      tokens.x.prefetch_if(true, i);
    if (moved >= p.width || (p.dilation > 1 && count > 1))
      initial.prefetch_newest(states, s, greater(moved, p.history()), team);
    initial.await_staging();

    // The thread's first phase comes last, and is left to `convolve_tile`.
    const int later_phases = greater(lesser(count, p.dilation) - 1 - team.rank, 0);
#pragma unroll 1
    for (int phase = team.rank + (later_phases & -team.size);; phase -= team.size) {
      load_history(initial, phase, window);
      if (phase == team.rank) break;
      convolve_phase(tokens, phase, count, window);
    }
    if (s.write_slot >= 0) move_state(states, s, tokens, initial, slot_to_write(), team);
  }

  CC_DEVICE void load_history(const Slot& initial, int phase,
                              SlidingWindow<kTaps, kChannels>& window) const {
    int columns[kTaps - 1];
#pragma unroll
    for (int lag = 1; lag < kTaps; ++lag) {
      const int column = past_column(p.states, s, lag * p.dilation - phase);
      columns[lag - 1] = has_tap<kTaps>(p.width, lag) ? column : -1;
    }
    initial.load(columns, window.past);
  }

  // Computes one phase of the sequence's first `count` tokens, a token at a time. A loop around the
  // unrolled `convolve_tile` would cost every call registers and instructions.
  CC_DEVICE void convolve_phase(const Inputs& tokens, int phase, int count,
                                SlidingWindow<kTaps, kChannels>& window) const {
    const Filter<kTaps, kChannels> filter(p, warp.own(), plan.filter.dense);
#pragma unroll 1
    for (int i = phase; i < count; i += p.dilation) {
      auto output = make_output(s.row, s.begin + i);
      const Raw token = tokens.load(i, true);
      output.load(0);
      output.store(0, window.push(filter, p.width, tokens.widen(token)));
      output.finish();
    }
  }

  // ---- The tile ----

  // `window` is set here, unless `advance_slot` has done that.
  template <bool kStages = false>
  CC_DEVICE void convolve_tile(SlidingWindow<kTaps, kChannels>& window, int steps) const {
    // Every load is issued before any is used, so that they make one round trip.
    const Inputs inputs(plan, s.row, warp.own(), first, p.dilation);
    auto output = make_output(s.row, first);
    Raw tokens[kUpdateSteps];  // Those from `steps` on are never read.
#pragma unroll
    for (int step = 0; step < kUpdateSteps; ++step) {
      if (step == steps) break;
      tokens[step] = inputs.load(step, true);
      output.load(step);
    }
    Halo halo{}, last_tokens{};
    if (state_in_registers) {
      load_state<kStages>(inputs, halo, last_tokens);
    } else if (!owns_state) {
      load_halo(halo, [&](int lag, bool wanted) { return inputs.load(-lag, wanted); });
    }
    const Filter<kTaps, kChannels> filter(p, warp.own(), plan.filter.dense);

    if (state_in_registers) {
      store_state<kStages>(inputs, halo, last_tokens, tokens, steps);
#pragma unroll
      for (int i = 0; i < kTaps - 1; ++i) window.past[i] = halo[i].x.widen();  // already gated
    } else if (!owns_state) {
#pragma unroll
      for (int i = 0; i < kTaps - 1; ++i) window.past[i] = inputs.widen(halo[i]);
    }

#pragma unroll
    for (int step = 0; step < kUpdateSteps; ++step) {
      if (step == steps) break;
      output.store(step, window.push(filter, p.width, inputs.widen(tokens[step])));
    }
    output.finish();
  }

  // `load(lag, wanted)` gives the input `lag` steps back, which is wanted if a tap reads it.
  template <class Load>
  CC_DEVICE void load_halo(Halo& halo, Load load) const {
#pragma unroll
    for (int lag = 1; lag < kTaps; ++lag) halo[lag - 1] = load(lag, has_tap<kTaps>(p.width, lag));
  }
};

}  // namespace causal_conv::gpu::short_filter
