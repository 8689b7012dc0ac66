// Wide filters on short sequences with states, as streaming models call them, in one launch. After
// the tiles of a long sequence, the same kernel stores only its final state.
//
//   y[c, t] = epilogue(bias[c] + sum_k weight[c, k] * input[c, t + k * dilation - history])
//   final[slot, c, :] = the last inputs of the initial state followed by the sequence
//
// Grid:    a block for each job and group of channels. A sequence's job takes its first tokens and
//          its state, so no two blocks race on a slot. With `cu_seqlens` each chunk of `x` has a
//          job too, for the tokens beyond those.
// Block:   stages the filters and a chunk's window, stores the state from there, and convolves. The
//          threads of a cell share out the chunk's tokens in *runs*, and then the taps in *slices*.
// Memory:  lines for the window, the taps, the bias and the slices' sums (staging.cuh).
// Why:     such a call is mostly state, which is read once and written once here.
#include <bit>

#include "core/depthwise_formula.h"
#include "gpu/wide/family.cuh"
#include "gpu/wide/staging.cuh"

namespace causal_conv::gpu::wide {
namespace {

// ---- Tuning: change one number, and time the suite `cliffs` ----

[[maybe_unused]] constexpr int kResidentBlocks = 5;  // as many as shared memory holds
// A block takes as many channels as have about this many columns together.
constexpr int kBlockColumns = 4096;
// Beyond this mean length of a sequence, the tiles' tensor cores win back their slow states.
constexpr int kLongestSequence = 64;
constexpr int kShortestChunk = 8, kLongestChunk = 32;

constexpr int kThreads = kStagingThreads, kRun = 4;

struct StepPlan {
  int cell_bits;   // a line has 2 to this power of cells
  int chunk;       // tokens that are convolved together: at most a run for each thread of a cell
  int own_tokens;  // how many of its tokens a sequence's job computes
  int chunk_jobs;  // they come first, so that their searches overlap with the other jobs
  int pitch, taps_line, sums_line, lines;
  Divisor groups;

  StepPlan(const DepthwiseParams& p, bool convolves) {
    const int reach = lesser(greater(convolves ? p.history() : 0, p.states.final_len), kMaxReach);
    const int cells = clamp(kBlockColumns / kCellChannels / greater(reach, 1), 1, kWarp);
    cell_bits = std::bit_width<uint32_t>(cells) - 1;
    const int longest = lesser(kRun * cell_threads(), kLongestChunk);
    chunk = convolves ? round_up(clamp(mean_length(p), kShortestChunk, longest), kRun) : 0;
    own_tokens = !convolves ? 0 : p.cu_seqlens ? round_up(p.history(), chunk) : p.seqlen;
    chunk_jobs = convolves && p.cu_seqlens ? ceil_div(p.seqlen, chunk) : 0;
    pitch = Lines::pitch_for(1 << cell_bits);
    taps_line = reach + chunk, sums_line = taps_line + p.width + 1;
    lines = convolves ? sums_line + cell_threads() * (p.seqlen == 1 ? 1 : kRun) : taps_line;
    groups = Divisor(ceil_div(int64_t{p.dim}, kCellChannels << cell_bits));
  }

  static int mean_length(const DepthwiseParams& p) {
    return p.cu_seqlens ? ceil_div(int64_t{p.seqlen}, p.sequences) : p.seqlen;
  }

  CC_INLINE int cell_threads() const { return kThreads >> cell_bits; }

  Grid grid(const DepthwiseParams& p) const {
    return {(int64_t{chunk_jobs} + p.sequences) * groups.value(), kThreads, lines * pitch * 4};
  }
};

class Block {
 public:
  CC_DEVICE Block(const DepthwiseParams& p, const StepPlan& plan, int group) : p_(p), plan_(plan) {
    const int channels = kCellChannels << plan.cell_bits;
    lines_ = {group * channels, lesser(p.dim - group * channels, channels), plan.pitch};
  }

  CC_DEVICE void stage_filters() const {
#pragma unroll 1  // so that the way to load is compiled once
    for (int is_bias = 0; is_bias < (p_.bias ? 2 : 1); ++is_bias) {
      lines_.move<false>(is_bias ? p_.bias : p_.weight,
                         {0, 0, is_bias ? 1 : p_.width, plan_.taps_line + is_bias * p_.width});
    }
  }

  // Fills the window with the inputs from token `low` to token `high`.
  CC_DEVICE void stage_window(const Sequence& s, int low, int high) const {
    const States& states = p_.states;
    const int first = greater(low, s.begin), past = first - low;
    const int held = lesser(past, p_.seq_idx ? 0 : past_columns(states, s));
    move_newest<false>(states.initial, s.read_slot, s.next_column, states.initial_len, held, past);
    if (!p_.gated() && !p_.seq_idx) {
      lines_.move<false>(p_.x, {s.row, first, high - first, past});
      for (int line = own_rank(); line < past - held; line += plan_.cell_threads())
        lines_.set(line, own_cell(), {});
      return;
    }
    for_each_element(0, high - low, [&](int c, int line) {
      if (line >= past - held && line < past) return;
      const bool kept = survives(p_, s, low + line);
      lines_.at(line, 0)[c] =
          kept ? Formula<Math, float>{p_}.input(s, lines_.first_channel + c, low + line) : 0;
    });
  }

  // The sequence ends at line `end` of the window.
  CC_DEVICE void store_state(const Sequence& s, int end) const {
    move_newest<true>(p_.states.final, s.write_slot, s.final_next_column, p_.states.final_len,
                      columns_to_store(p_.states, s), end);
  }

  // Computes `count` tokens from `first` on. The oldest tap of the first is at line `oldest`.
  CC_DEVICE void convolve(const Sequence& s, int first, int count, int oldest) const {
    // ---- Sum each slice of the taps ----
    const int run_bits = ceil_log2(ceil_div(count, kRun)),
              slices = plan_.cell_threads() >> run_bits;
    const int slice = own_rank() >> run_bits, token = (own_rank() & ((1 << run_bits) - 1)) * kRun;
    const int slice_lines = count == 1 ? 1 : kRun << run_bits;
    const int sums = plan_.sums_line + slice * slice_lines + token;
    if (count == 1) {
      sum_slice<1>(oldest, slice, slices, sums);
    } else if (token < count) {
      sum_slice<kRun>(oldest + token, slice, slices, sums);
    }
    __syncthreads();

    // ---- Add the slices, and leave the outputs where the first one was ----
    const View& side = side_input(p_, fusion_of(p_));
#pragma unroll 1
    for (int t = own_rank(); t < count; t += plan_.cell_threads()) {
      Cell z = p_.bias ? lines_.get(plan_.sums_line - 1, own_cell()) : Cell{}, sides{};
#pragma unroll 4
      for (int i = 0; i < slices; ++i)
        z = z + lines_.get(plan_.sums_line + i * slice_lines + t, own_cell());
#pragma unroll
      for (int i = 0; i < kCellChannels; ++i) {
        const int c = own_cell() * kCellChannels + i;
        if (side && c < lines_.channels)
          sides[i] = load_any<Math, float>(side, s.row, lines_.first_channel + c, first + t);
      }
      lines_.set(plan_.sums_line + t, own_cell(),
                 epilogue<Math>(fusion_of(p_), p_.activation, z, sides));
    }
    __syncthreads();
    lines_.move<true>(p_.y, {s.row, first, count, plan_.sums_line});
  }

  CC_DEVICE void fill_outputs(int row, int begin, int end, float value) const {
    for_each_element(begin, end, [&](int c, int t) {
      store_any<Math>(p_.y, row, lines_.first_channel + c, t, value);
    });
  }

 private:
  CC_DEVICE int own_cell() const { return threadIdx.x & ((1 << plan_.cell_bits) - 1); }
  // Among the threads of that cell.
  CC_DEVICE int own_rank() const { return threadIdx.x >> plan_.cell_bits; }

  // Calls `body(block's channel, i)` for each `i` from `begin` to `end`.
  template <class F>
  CC_DEVICE void for_each_element(int begin, int end, F body) const {
    const int channels = kCellChannels << plan_.cell_bits, c = threadIdx.x & (channels - 1);
    const int first = begin + own_rank() / kCellChannels,
              step = plan_.cell_threads() / kCellChannels;
#pragma unroll 1
    for (int i = first; c < lines_.channels && i < end; i += step) body(c, i);
  }

  // Moves the `count` columns before a slot's column `next`, which end at the window's line `end`.
  // In a ring they may wrap around the slot's `length`.
  template <bool kStore>
  CC_DEVICE void move_newest(const View& pool, int slot, int next, int length, int count,
                             int end) const {
#pragma unroll 1
    for (; count > 0; next = length) {
      const int columns = lesser(count, next);
      count -= columns, end -= columns;
      lines_.move<kStore>(pool, {slot, next - columns, columns, end});
    }
  }

  template <int kTokens>
  CC_DEVICE void sum_slice(int oldest, int slice, int slices, int sums) const {
    Cell z[kTokens]{};
#pragma unroll 4
    for (int k = slice; k < p_.width; k += slices) {
      const Cell tap = lines_.get(plan_.taps_line + k, own_cell());
#pragma unroll
      for (int i = 0; i < kTokens; ++i)
        z[i] = Math::fma(tap, lines_.get(oldest + k * p_.dilation + i, own_cell()), z[i]);
    }
#pragma unroll
    for (int i = 0; i < kTokens; ++i) lines_.set(sums + i, own_cell(), z[i]);
  }

  const DepthwiseParams& p_;
  const StepPlan& plan_;
  Lines lines_;
};

__global__ void CC_BOUNDS(kThreads, kResidentBlocks)
    steps_kernel(CC_PARAM DepthwiseParams p, CC_PARAM StepPlan plan) {
  const auto [job, group] = plan.groups.divide(blockIdx.x);
  Block block(p, plan, group);
  await_prior_kernels();

  // ---- Find the job's tokens ----
  const bool owns_state = job >= plan.chunk_jobs;
  const Sequence s =
      owns_state ? sequence_at(p, job - plan.chunk_jobs) : sequence_of(p, 0, job * plan.chunk);
  int first = s.begin, end = s.begin + lesser(plan.own_tokens, s.length());
  if (!owns_state) {
    // Any later sequence in this chunk is still among its own tokens.
    const int low = job * plan.chunk, high = lesser(low + plan.chunk, p.seqlen);
    first = greater(low, end), end = lesser(high, s.end);
    const auto boundary = [&](int i) {
      return static_cast<int>(clamp<int64_t>(p.cu_seqlens.integer(i), low, high));
    };
    block.fill_outputs(0, low, boundary(0), filler(Sequence::kPadding));
    block.fill_outputs(0, boundary(p.sequences), high, filler(Sequence::kPadding));
  }
  if (s.kind != Sequence::kLive) return block.fill_outputs(s.row, first, end, filler(s.kind));
  if (first < end) block.stage_filters();

  // ---- Take them a chunk at a time. The state goes with the sequence's last, or after it ----
  int stored = owns_state ? columns_to_store(p.states, s) : 0;
#pragma unroll 1
  while (first < end || stored > 0) {
    if (first >= end) first = end = s.end;
    const int high = lesser(first + plan.chunk, end), columns = high == s.end ? stored : 0;
    const int oldest = first < high ? first - p.history() : high,
              low = lesser(oldest, high - columns);
    block.stage_window(s, low, high);
    __syncthreads();
    if (columns > 0) block.store_state(s, high - low);
    stored -= columns;
    if (first < high) block.convolve(s, first, high - first, oldest - low);
    first = high;
  }
}

Refusal refuse_plan(const DepthwiseParams& p, bool convolves) {
  for (const View* view : {&p.x, &p.y, &p.weight, &p.bias, &p.states.initial, &p.states.final}) {
    if (view->dtype == DType::kDouble) return "fp64";
    if (greater(view->channel_stride, view->time_stride) > kMaxStagedStride)
      return "a stride this large";
  }
  const Grid grid = StepPlan(p, convolves).grid(p);
  if (grid.shared_bytes > kMaxSharedBytes) return "a state this long";
  const bool fits = p.seqlen <= kMaxLength && grid.blocks <= kMaxGridThreads / kThreads;
  return fits ? nullptr : "more states than one grid covers";
}

void launch_steps(const char* name, const DepthwiseParams& p, bool convolves, Context& context) {
  const StepPlan plan(p, convolves);
  launch(context, name, steps_kernel, plan.grid(p), p, plan);
}

}  // namespace

Refusal Steps::refuse(const DepthwiseParams& p, const DepthwiseGrads&) {
  if (p.width <= kMaxShortWidth) return "a width of 8 or less";
  if (!p.states.initial && !p.states.final) return "a call without states";
  if (p.seqlen == 0 || p.sequences == 0) return "an empty tensor";
  if (StepPlan::mean_length(p) > kLongestSequence) return "sequences this long";
  return refuse_plan(p, true);
}

void Steps::forward(const DepthwiseParams& p, Context& context) {
  launch_steps("wide_step", p, true, context);
}

Refusal FinalStates::refuse(const DepthwiseParams& p, const DepthwiseGrads&) {
  return refuse_plan(p, false);
}

void FinalStates::forward(const DepthwiseParams& p, Context& context) {
  launch_steps("wide_states", p, false, context);
}

}  // namespace causal_conv::gpu::wide
