// Wide filters on short sequences with states, as streaming models call them, in one launch. After
// the tiles of a long sequence, the same kernel stores only its final state.
//
//   y[c, t] = epilogue(bias[c] + sum_k weight[c, k] * input[c, t + k * dilation - history])
//   final[slot, c, :] = the last inputs of the initial state followed by the sequence
//
// Grid:    a block for each group of channels and a few jobs, and a warp for each of those. A
//          sequence's job takes its first tokens and its state, so no two warps race on a slot.
//          With `cu_seqlens` each chunk of `x` has a job too, for the tokens beyond those.
// Warp:    copies a chunk's window, stores the state from there, and convolves. The lanes of a cell
//          share out the chunk's tokens in *runs*, and then the taps in *slices*.
// Memory:  staging.cuh's lines for the block's taps and bias, and each warp's window and outputs.
// Why:     such a call is mostly state, which is read once and written once here. All of a window
//          is in flight at once, and filters, as large as a state, are staged once for several.
#include "core/fusion.h"
#include "core/sequence.h"
#include "gpu/device/parameters.cuh"
#include "gpu/wide/family.cuh"
#include "gpu/wide/staging.cuh"

namespace causal_conv::gpu::wide {
namespace {

// ---- Tuning: change one number, and time the suite `cliffs` ----

[[maybe_unused]] constexpr int kResidentBlocks = 4;
// A warp takes as many channels as fit in about this much memory. Elements cost more instructions
// than packs, and are shared among more warps.
constexpr int kPackedWarpBytes = 6 << 10, kScatteredWarpBytes = 3 << 10;
// It takes a sector of channels at least, and two of a packed state if this many jobs then fit.
constexpr int kFewestJobs = 4;
// A small call has fewer jobs in a block, so that it has this many blocks.
constexpr int kFewestBlocks = 256;
// The shared memory that lets `kResidentBlocks` share a multiprocessor.
constexpr int kBlockBytes = 55 << 10;
// Beyond this mean length of a sequence, the tiles' tensor cores win back their launches. They
// need one fewer without final states.
constexpr int kLongestSequence = 64, kLongestWithoutFinal = 16;
constexpr int kShortestPackedChunk = 8, kLongestChunk = 64;

constexpr int kThreads = kStagingThreads, kRun = 4;

int mean_length(const DepthwiseParams& p) {
  return p.cu_seqlens ? ceil_div(int64_t{p.seqlen}, greater(p.sequences, 1)) : p.seqlen;
}

// Windows keep 16-bit values as they are, unless the tensors differ in their dtypes.
DType window_dtype(const DepthwiseParams& p) {
  for (const View* state : {&p.states.initial, &p.states.final}) {
    if (*state && state->dtype != p.x.dtype) return DType::kFloat;
  }
  return p.x.dtype;
}

// A run's tokens lie a dilation apart, so that they share their inputs. Few tokens fill no runs.
CC_INLINE bool makes_runs(int tokens, int dilation) { return (tokens + 1) / 2 > dilation; }

// Where channels share filters, a block has one of them.
bool keeps_heads_apart(const DepthwiseParams& p, int channels) {
  return p.channels_per_filter == 1 || p.channels_per_filter % channels == 0;
}

// A shared filter is a row of this view, the same for each channel.
View filter_rows(const DepthwiseParams& p) {
  View weight = p.weight;
  if (p.channels_per_filter != 1) std::swap(weight.batch_stride, weight.channel_stride);
  return weight;
}

struct StepPlan {
  bool convolves;
  int cell_bits;   // a line has 2 to this power of cells
  int chunk;       // tokens that are convolved together
  int own_tokens;  // how many of its tokens a sequence's job computes
  int chunk_jobs;  // they come first, so that their searches overlap with the other jobs
  int block_jobs;
  int outputs_line;  // a warp's first line after its window
  int filter_bytes, warp_bytes;
  Divisor groups, dilation, per_filter;

  StepPlan(const DepthwiseParams& p, bool with_outputs) : convolves(with_outputs) {
    // Packed sequences may well be twice as long as their mean.
    const int mean = lesser(mean_length(p), kLongestChunk);
    chunk = clamp(p.cu_seqlens ? greater(2 * mean, kShortestPackedChunk) : mean, 1, kLongestChunk);
    if (makes_runs(chunk, p.dilation)) chunk = round_up(chunk, kRun * p.dilation);
    own_tokens = !convolves ? 0 : p.cu_seqlens ? round_up(p.history(), chunk) : p.seqlen;
    chunk_jobs = convolves && p.cu_seqlens ? ceil_div(p.seqlen, chunk) : 0;
    const int reach = lesser(greater(convolves ? p.history() : 0, p.states.final_len), kMaxReach);
    outputs_line = reach + (convolves ? chunk : 0);

    // The batch has no say in the cells, which decide the order of a sum.
    const int lines = outputs_line + (convolves || p.gated() ? chunk : 0);
    const int cell_bytes = size_of(window_dtype(p)) * kCellChannels;
    const View& state = p.states.final ? p.states.final : p.states.initial;
    const bool is_packed = Staged(state, p.dim, window_dtype(p)).packed;
    for (cell_bits = 5;; --cell_bits) {
      const int line_bytes = cell_bytes << cell_bits;
      filter_bytes = convolves ? (p.width + 1) * Lines<float>::pitch_for(cell_bits) : 0;
      warp_bytes = greater(lines, 1) * (1 << cell_bits | 1) * cell_bytes;
      const bool has_room = warp_bytes <= (kBlockBytes - filter_bytes) / kFewestJobs;
      const bool is_small =
          line_bytes <= (is_packed && has_room ? 2 : 1) * kSectorBytes ||
          lines * line_bytes <= (is_packed ? kPackedWarpBytes : kScatteredWarpBytes);
      const bool is_filled = p.dim > (kCellChannels << cell_bits) / 2;
      const bool fits = filter_bytes + warp_bytes <= kBlockBytes;
      const bool suits = !convolves || keeps_heads_apart(p, kCellChannels << cell_bits);
      if (cell_bits == 0 || (is_small && is_filled && fits && suits)) break;
    }
    groups = Divisor(ceil_div(int64_t{p.dim}, kCellChannels << cell_bits));
    const int64_t warps = (int64_t{chunk_jobs} + p.sequences) * groups.value();
    const int wanted = static_cast<int>(clamp<int64_t>(warps / kFewestBlocks, 1, kThreads / kWarp));
    block_jobs = clamp((kBlockBytes - filter_bytes) / warp_bytes, 1, wanted);
    dilation = Divisor(p.dilation), per_filter = Divisor(p.channels_per_filter);
  }

  Grid grid(const DepthwiseParams& p) const {
    return {ceil_div(int64_t{chunk_jobs} + p.sequences, block_jobs) * groups.value(), kThreads,
            filter_bytes + block_jobs * warp_bytes};
  }
};

struct Tensors {
  Staged x, in_gate, side, y, initial, final, weight, bias;
};

// The tokens from `first` to `end`, and the columns of state that are stored with them. Their
// window starts at token `low`.
struct Chunk {
  int low, first, end, columns;

  CC_DEVICE explicit operator bool() const { return first < end || columns > 0; }
};

// One warp's work.
template <class E>
class Job {
 public:
  CC_DEVICE Job(const DepthwiseParams& p, const StepPlan& plan, const Tensors& tensors, int group,
                int warp)
      : p_(p), plan_(plan), tensors_(tensors) {
    const int most = kCellChannels << plan.cell_bits, channels = lesser(p.dim - group * most, most);
    filters_ = {group * most, channels, plan.cell_bits, 0};
    lines_ = {group * most, channels, plan.cell_bits, plan.filter_bytes + warp * plan.warp_bytes};
  }

  // The whole block calls these two.
  CC_DEVICE void announce_filters() const {
    filters_.announce<kThreads>(tensors_.weight, filter_row(), p_.width);
    if (tensors_.bias) filters_.announce<kThreads>(tensors_.bias, 0, 1);
  }

  CC_DEVICE void stage_filters() const {
    filters_.scatter<false, kThreads>(tensors_.weight, {filter_row(), 0, p_.width, 0});
    if (tensors_.bias && threadIdx.x >= kThreads - kWarp)  // the warp most likely to have no job
      filters_.scatter<false, kWarp>(tensors_.bias, {0, 0, 1, p_.width});
    __syncthreads();
  }

  // Finds the job's tokens, and fills the outputs of those that are not live.
  CC_DEVICE Chunk start(int job) {
    const bool owns_state = job >= plan_.chunk_jobs;
    s_ = owns_state ? sequence_at(p_, job - plan_.chunk_jobs)
                    : sequence_of(p_, 0, job * plan_.chunk);
    int first = s_.begin;
    end_ = s_.begin + lesser(plan_.own_tokens, s_.length());
    if (!owns_state) {
      // Any later sequence in this chunk is still among its own tokens.
      const int low = job * plan_.chunk, high = lesser(low + plan_.chunk, p_.seqlen);
      first = greater(low, end_), end_ = lesser(high, s_.end);
      const auto boundary = [&](int i) {
        return static_cast<int>(clamp<int64_t>(p_.cu_seqlens.integer(i), low, high));
      };
      const int begin = boundary(0), end = boundary(p_.sequences);
      fill_outputs(p_.y, lines_, 0, low, begin, filler(Sequence::kPadding));
      fill_outputs(p_.y, lines_, 0, end, high, filler(Sequence::kPadding));
    }
    if (s_.kind == Sequence::kLive)
      return chunk_from(first, owns_state ? columns_to_store(p_.states, s_) : 0);
    fill_outputs(p_.y, lines_, s_.row, first, end_, filler(s_.kind));
    return {};
  }

  // The state goes with the sequence's last chunk, or after the job's.
  CC_DEVICE Chunk chunk_from(int first, int unstored) {
    const int end = first < end_ ? lesser(first + plan_.chunk, end_) : s_.end;
    if (first >= end_) first = end;
    const int columns = end == s_.end ? unstored : 0;
    unstored_ = unstored - columns;
    return {lesser(first < end ? first - p_.history() : end, end - columns), first, end, columns};
  }
  CC_DEVICE Chunk after(const Chunk& chunk) { return chunk_from(chunk.end, unstored_); }

  // Starts to fill the window, and the outputs' lines with their side.
  CC_DEVICE void stage(const Chunk& chunk) const {
    const int first = greater(chunk.low, s_.begin), past = first - chunk.low;
    const int held = lesser(past, past_columns(p_.states, s_));
    if (held > 0) lines_.template announce<kWarp>(tensors_.initial, s_.read_slot, held);
    lines_.template move<false>(tensors_.x, {s_.row, first, chunk.end - first, past});
    move_newest<false>(tensors_.initial, s_.read_slot, s_.next_column, p_.states.initial_len, held,
                       past);
#pragma unroll 1
    for (int line = lines_.own_rank(); line < past - held; line += lines_.ranks())
      lines_.at(line).set({});
    if (p_.gated()) apply_gate(first, chunk.end, past);
    if (tensors_.side) lines_.template move<false>(tensors_.side, outputs_of(chunk));
  }

  CC_DEVICE void finish(const Chunk& chunk) const {
    lines_.await_loads();
    if (p_.seq_idx) drop_other_documents(chunk);
    move_newest<true>(tensors_.final, s_.write_slot, s_.final_next_column, p_.states.final_len,
                      chunk.columns, chunk.end - chunk.low);
    const int count = chunk.end - chunk.first, oldest = chunk.first - p_.history() - chunk.low;
    if (count == 0) return;
    makes_runs(count, p_.dilation) ? convolve<kRun>(oldest, count) : convolve<1>(oldest, count);
    sync_warp();
    lines_.template move<true>(tensors_.y, outputs_of(chunk));
    sync_warp();
  }

 private:
  CC_DEVICE int filter_row() const {
    return plan_.per_filter.divide(filters_.first_channel).quotient;
  }

  CC_DEVICE Slab outputs_of(const Chunk& chunk) const {
    return {s_.row, chunk.first, chunk.end - chunk.first, plan_.outputs_line};
  }

  CC_RARE void fill_outputs(const View& y, Lines<E> lines, int row, int begin, int end,
                            float value) {
#pragma unroll 1
    for (int t = begin; t < end; ++t) {
#pragma unroll 1
      for (int c = lane_index(); c < lines.channels; c += kWarp)
        store_any<Math>(y, row, lines.first_channel + c, t, value);
    }
  }

  // Moves the `count` columns before a slot's column `next`, which end at the window's line `end`.
  // In a ring they may wrap around the slot's `length`.
  template <bool kStore>
  CC_DEVICE void move_newest(const Staged& pool, int slot, int next, int length, int count,
                             int end) const {
#pragma unroll 1
    for (; count > 0; next = length) {
      const int columns = lesser(count, next);
      count -= columns, end -= columns;
      lines_.template move<kStore>(pool, {slot, next - columns, columns, end});
    }
  }

  // Gates the tokens from `first` to `end`, which start at `line`. The gate passes through the
  // outputs' lines.
  CC_DEVICE void apply_gate(int first, int end, int line) const {
    const auto round = [&](const Cell& u) {
      if (sizeof(E) == 2 || p_.x.dtype == DType::kFloat) return u;
      return p_.x.dtype == DType::kHalf ? Pack<Half, kCellChannels>::narrow(u).widen()
                                        : Pack<BFloat16, kCellChannels>::narrow(u).widen();
    };
#pragma unroll 1
    for (; first < end; first += plan_.chunk, line += plan_.chunk) {
      const int count = lesser(plan_.chunk, end - first);
      lines_.template move<false>(tensors_.in_gate, {s_.row, first, count, plan_.outputs_line});
      lines_.await_loads();
#pragma unroll 1
      for (int t = lines_.own_rank(); t < count; t += lines_.ranks()) {
        const auto x = lines_.at(line + t);
        x.set(prologue(x.get(), lines_.at(plan_.outputs_line + t).get(), round));
      }
      sync_warp();
    }
  }

  CC_DEVICE void drop_other_documents(const Chunk& chunk) const {
#pragma unroll 1
    for (int t = chunk.low + lines_.own_rank(); t < chunk.end; t += lines_.ranks()) {
      if (!survives(p_, s_, t)) lines_.at(t - chunk.low).set({});
    }
    sync_warp();
  }

  // Computes `count` outputs in runs of `kTokens`. The oldest tap of the first is at line `oldest`.
  template <int kTokens>
  CC_DEVICE void convolve(int oldest, int count) const {
    const int dilation = p_.dilation, rank = lines_.own_rank();
    const int runs =
        kTokens == 1 ? count : (plan_.dilation.divide(count - 1).quotient / kTokens + 1) * dilation;
    const int run_bits = ceil_log2(lesser(runs, lines_.ranks()));
    const int slice = rank >> run_bits, slice_bits = 5 - plan_.cell_bits - run_bits;
    const int slice_taps = ((p_.width - 1) >> slice_bits) + 1, first_tap = slice * slice_taps;
#pragma unroll 1
    for (int first_run = 0; first_run < runs; first_run += 1 << run_bits) {
      const int run = first_run + (rank & ((1 << run_bits) - 1));
      const auto [step, phase] = plan_.dilation.divide(run);
      const int token = step * kTokens * dilation + phase;
      const int taps = token < count ? lesser(slice_taps, p_.width - first_tap) : 0;
      Cell z[kTokens]{};
      if (taps > 0) add_taps(z, oldest + token + first_tap * dilation, first_tap, taps);
#pragma unroll 1
      for (int lanes = kWarp >> slice_bits; lanes < kWarp; lanes *= 2) {
#pragma unroll
        for (Cell& sum : z)
          sum = sum + Math::map([&](float own) { return shuffle_xor(own, lanes); }, sum);
      }
      const Cell bias = tensors_.bias ? filters_.at(p_.width).get() : Cell{};
      auto output = lines_.at(plan_.outputs_line + token, dilation);
#pragma unroll
      for (int i = 0; i < kTokens; ++i, output.advance()) {
        if (slice > 0 || token + i * dilation >= count) break;
        const Cell side = tensors_.side ? output.get() : Cell{};
        output.set(epilogue<Math>(fusion_of(p_), p_.activation, z[i] + bias, side));
      }
    }
  }

  // Slides the inputs from `line` on past a run's sums, so that each is loaded once. They pass
  // through a ring of registers, which is back where it started after `kRun` taps.
  template <int kTokens>
  CC_DEVICE void add_taps(Cell (&z)[kTokens], int line, int first_tap, int taps) const {
    auto input = lines_.at(line, p_.dilation);
    auto filter = filters_.at(first_tap);
    Cell ring[kTokens];
#pragma unroll
    for (int i = 0; i < kTokens - 1; ++i, input.advance()) ring[i] = input.get();
    const auto add_tap = [&](int turn) CC_INLINE_LAMBDA {
      ring[(turn + kTokens - 1) % kTokens] = input.get();
      const Cell tap = filter.get();
#pragma unroll
      for (int i = 0; i < kTokens; ++i) z[i] = Math::fma(tap, ring[(turn + i) % kTokens], z[i]);
      input.advance(), filter.advance();
    };
#pragma unroll 1
    for (; taps >= kRun; taps -= kRun) {
#pragma unroll
      for (int turn = 0; turn < kRun; ++turn) add_tap(turn);
    }
#pragma unroll
    for (int turn = 0; turn < kRun - 1; ++turn) {
      if (turn >= taps) break;
      add_tap(turn);
    }
  }

  const DepthwiseParams& p_;
  const StepPlan& plan_;
  const Tensors& tensors_;
  Lines<float> filters_;
  Lines<E> lines_;
  Sequence s_;
  int end_ = 0, unstored_ = 0;  // of the job's tokens, and the state's columns that are left
};

template <class E>
__global__ void CC_BOUNDS(kThreads, kResidentBlocks)
    steps_kernel(CC_PARAM DepthwiseParams p, CC_PARAM StepPlan plan, CC_PARAM Tensors tensors) {
  const auto [block, group] = plan.groups.divide(blockIdx.x);
  const int warp = prefetch_parameters(threadIdx.x / kWarp, p, plan, tensors);
  const int index = block * plan.block_jobs + warp;
  Job<E> job(p, plan, tensors, group, warp);
  await_prior_kernels();

  // The first window is on its way while the filters are staged.
  if (plan.convolves) job.announce_filters();
  const bool has_job = warp < plan.block_jobs && index - plan.chunk_jobs < p.sequences;
  Chunk chunk = has_job ? job.start(index) : Chunk{};
#pragma unroll 1
  for (bool lacks_filters = plan.convolves;; lacks_filters = false) {
    if (chunk) job.stage(chunk);
    if (lacks_filters) job.stage_filters();
    if (!chunk) return;
    job.finish(chunk);
    chunk = job.after(chunk);
  }
}

Refusal refuse_plan(const DepthwiseParams& p, bool convolves) {
  for (const View* view : {&p.x, &p.in_gate, &side_input(p, fusion_of(p)), &p.y, &p.weight, &p.bias,
                           &p.states.initial, &p.states.final}) {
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
  const DType dtype = window_dtype(p);
  const auto staged = [&](const View& view) { return Staged(view, p.dim, dtype); };
  const Tensors tensors{staged(p.x),
                        staged(p.in_gate),
                        staged(side_input(p, fusion_of(p))),
                        staged(p.y),
                        staged(p.states.initial),
                        staged(p.states.final),
                        staged(filter_rows(p)),
                        staged(p.bias)};
  dispatch_element(dtype, [&]<class E>(Tag<E>) {
    launch(context, name, steps_kernel<E>, plan.grid(p), p, plan, tensors);
  });
}

}  // namespace

Refusal Steps::refuse(const DepthwiseParams& p, const DepthwiseGrads&) {
  if (p.width <= kMaxShortWidth) return "a width of 8 or less";
  if (!p.states.initial && !p.states.final) return "a call without states";
  if (p.seqlen == 0 || p.sequences == 0) return "an empty tensor";
  if (!keeps_heads_apart(p, kCellChannels)) return "heads whose channels are not a multiple of 4";
  return refuse_plan(p, true);
}

bool Steps::would_lose(const DepthwiseParams& p, const DepthwiseGrads&) {
  return mean_length(p) > (p.states.final ? kLongestSequence : kLongestWithoutFinal);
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
