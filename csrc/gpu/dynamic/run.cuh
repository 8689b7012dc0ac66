// A *run* is the tokens of a block that lie in one sequence. This file alone knows what they may
// see: it stages their inputs, states and ids, and finds their taps.
#pragma once

#include "gpu/dynamic/tile.cuh"

namespace causal_conv::gpu::dynamic {

inline constexpr int kWarpTokens = 16, kTokens = kWarpTokens * kThreads / kWarp, kTaps = 32;
inline constexpr int kSteps = (kWarpTokens + kTaps) / 8;  // of 8 columns of a warp's band
inline constexpr int kWindowRows = kTokens + kTaps;

// A tensor of which every run has a region.
struct Operand {
  ByteView view;
  int head_bytes;  // of filters, whose view has the taps for channels
  Access access;
  int before, after;  // the tokens that a run reaches on either side
  int shift;          // the row of a window that the block's first token reads first
  bool is_stored;     // if so, also for the tokens that belong to no sequence
};

// The first three are those of the `Band`.
enum Role { kIn, kOut, kBand, kWeight, kX, kDweight, kRoles };

struct Plan {
  Divisor groups, tiles;  // of heads, and of a row's tokens
  bool is_past;           // The tokens are those of the initial states, and a row is a sequence.
  Operand operands[kRoles], initial, dfinal;
};

// Packs of tokens may start up to 7 rows early.
template <class T>
using Window = Tile<T, kWindowRows + 8>;

template <class T>
struct Shared {
  // The run. A few threads work it out once, and it takes no registers while its heads are done.
  Region regions[kRoles];
  Sequence s;
  Range tokens;
  int origin;  // Row `r` of the block is token `origin + r`.

  Window<T> window;
  Tile<T, kTokens> own;
  int64_t window_ids[kWindowRows], own_ids[kTokens];
  float bias[kChannels];
  Window<T> inputs;  // backward, where the other one holds dy
};

// A thread's place in its block. Each stage asks anew, or else the compiler would compute the
// addresses of all stages ahead of the loops, and spill them.
struct Thread {
  unsigned index = fresh_thread_index();

  CC_DEVICE unsigned lane() const { return index % kWarp; }
  CC_DEVICE unsigned warp_row() const { return index / kWarp * kWarpTokens; }

  // A lane has one row in each half of its warp's band, and two adjacent columns in each step.
  CC_DEVICE int band_row(int half) const { return warp_row() + 8 * half + lane() / 4; }
  CC_DEVICE int pair() const { return index % 4 * 2; }
  CC_DEVICE int first_tap(int half) const { return pair() - lane() / 4 - 8 * half; }
};

template <class T>
struct Run {
  const DynamicParams& p;
  const Plan& plan;
  Shared<T>& shared;
  bool transposed;  // as in the `Band`, but known to the compiler
  bool is_masked;   // whether `seq_idx` has padding or a boundary within reach
  int head;

  CC_DEVICE bool holds(int r) const { return shared.regions[kOut].rows.holds(r); }
  CC_DEVICE bool has_warp() const {
    const Range rows = shared.regions[kOut].rows - Thread{}.warp_row();
    return in_any_lane(rows.begin < kWarpTokens && 0 < rows.end);
  }
  CC_DEVICE bool is_plain() const { return shared.s.kind == Sequence::kLive && !is_masked; }
  CC_DEVICE bool is_live(int r) const {
    return shared.s.kind == Sequence::kLive && (!is_masked || shared.own_ids[r] >= 0);
  }
  // Whether `seq_idx` hides from row `r` of a masked run what lies under its tap `j`.
  CC_DEVICE bool hides(int r, int j) const { return shared.own_ids[r] != shared.window_ids[r + j]; }

  // A hidden input counts as zero, so a tap that is not finite still spoils its own output.
  CC_DEVICE float masked(float tap, int r, int j) const { return hides(r, j) ? tap * 0 : tap; }

  CC_DEVICE int channel(int c) const { return head * p.channels_per_head + c; }
  CC_DEVICE int channels_from(int c) const { return lesser(p.channels_per_head - c, kChannels); }
  CC_DEVICE int taps_from(int tap) const { return lesser(p.width - tap, kTaps); }

  CC_DEVICE int shift(Role role) const { return plan.operands[role].shift; }
  CC_DEVICE int own_row(Role role) const { return shift(role) + plan.operands[role].before; }

  // The head's channels from `c` on, and the rows from `r` on.
  CC_DEVICE Region part(Role role, int r, int c) const {
    return shared.regions[role].from(r, channel(c), channels_from(c));
  }

  // The head's taps from `tap` on.
  CC_DEVICE Region filters(Role role, int tap) const {
    Region region = shared.regions[role].from(0, tap, taps_from(tap));
    region.first = fused_offset_by(region.first, head, plan.operands[role].head_bytes);
    return region;
  }

  // The `columns` of a state, whose first column is to be row `r`.
  CC_DEVICE Region state(const Operand& from, int slot, int c, int r, Range columns) const {
    const ByteView& view = from.view;
    const Region whole{view.at(slot, 0), view.channel_bytes, view.column_bytes, columns, 0,
                       from.access};
    return whole.from(-r, channel(c), channels_from(c));
  }

  // The taps of the transposed band's row `r` that exist, counted from `tap`.
  CC_DEVICE Range readers_of(int r, int tap) const {
    const int count = holds(r) ? taps_from(tap) : 0;
    const Range readers = shared.regions[kIn].rows - (shift(kIn) + tap + r);
    return {greater(readers.begin, 0), lesser(readers.end, count)};
  }

  // ---- The whole block calls these ----

  // Puts the initial state before the window of x that has arrived for the taps from `tap` on.
  CC_DEVICE void prepend_state(Window<T>& window, Role role, int tap, int c) const {
    const Sequence& s = shared.s;
    if (s.read_slot < 0) return;
    const int first = shared.origin - own_row(role) + tap;  // the window's first token
    if (first >= s.begin) return;
    const int column_0 = s.begin - s.next_column - first;  // as a row
    window.overlay(state(plan.initial, s.read_slot, c, column_0, {0, s.next_column}));
    await_tiles();
  }

  CC_DEVICE void load_bias(int c) const {
    const int i = Thread{}.index;
    if (i < channels_from(c)) shared.bias[i] = load_any<Math, float>(p.bias, 0, channel(c + i), 0);
  }

  // A state carries the id of its sequence's first token.
  CC_DEVICE void load_ids(Role role, int tap) const {
    const int i = Thread{}.index, t = shared.origin - plan.operands[role].before + tap + i;
    if (i >= kWindowRows) return;
    shared.window_ids[i] = p.seq_idx.integer(shared.s.row, clamp(t, shared.s.begin, p.seqlen - 1));
  }

  // A block has no room to load ahead, so it has the channels after those from `c` brought to L2.
  CC_DEVICE void prefetch(int c) const {
    Run next = *this;
    c += kChannels;
    if (c >= p.channels_per_head) {
      c = 0, next.head += plan.groups.value();
      if (next.head >= p.heads) return;
      next.filters(kWeight, 0).prefetch();
    }
    next.part(kIn, own_row(kIn), c).prefetch();
    if (transposed) next.part(kX, own_row(kX), c).prefetch();
  }
};

// What the `tokens` of a block reach of an operand. Packs of tokens need ends that 8 divides.
CC_DEVICE Region region_of(const Operand& operand, const Sequence& s, int origin, Range tokens) {
  const ByteView& view = operand.view;
  const int slack = operand.access == Access::kTokenPacks ? 7 : 0;
  if (!operand.is_stored) {
    tokens = {greater((tokens.begin - operand.before) & ~slack, s.begin),
              lesser((tokens.end + operand.after + slack) & ~slack, s.end)};
  }
  const Access access = (tokens.begin | tokens.end) & slack ? Access::kElements : operand.access;
  const Region row{view.at(s.row, 0), view.channel_bytes, view.column_bytes, tokens, 0, access};
  return row.from(origin - operand.before - operand.shift, 0, 0);
}

// Finds the run that starts with the first of `tokens`. Each role has a thread to do this.
template <class T>
CC_DEVICE void find_run(const DynamicParams& p, const Plan& plan, Shared<T>& shared, int role,
                        bool is_past, int row, int origin, Range tokens) {
  // A bare row is spared the rules of sequences.
  Sequence s{Sequence::kLive, row, row, 0, p.seqlen};
  if (is_past) {
    s = sequence_at(p, row);
    origin = round_up(s.begin, 8) - kTokens - origin;
    tokens = {greater(origin, s.begin - p.states.initial_len), lesser(origin + kTokens, s.begin)};
  } else if (has_sequences(p)) {
    s = sequence_of(p, row, tokens.begin);
    tokens.end = end_of_sequence(p, s, tokens.begin, tokens.end);
  }
  Region region = region_of(plan.operands[role], s, origin, tokens);
  if (is_past && role == kOut) {
    const int column = origin - s.begin + p.states.initial_len;
    region.first = fused_offset_by(plan.operands[role].view.at(row, 0), column, region.token_bytes);
  }
  shared.regions[role] = region;
  if (role == 0) shared.s = s, shared.tokens = tokens, shared.origin = origin;
}

// Stages the ids of a block's tokens. Returns whether any token that it reads has another id than
// they, or is padding. Most blocks of a packed row have none, and run as those of a bare row do.
template <class T>
CC_DEVICE bool find_masks(const DynamicParams& p, Shared<T>& shared, bool is_past) {
  const Sequence& s = shared.s;
  if (is_past && s.length() == 0) return false;
  const auto id_of = [&, origin = shared.origin](int r) {
    return p.seq_idx.integer(s.row, clamp(origin + r, is_past ? s.begin : 0, p.seqlen - 1));
  };
  const int64_t first = id_of(0);
  bool is_masked = first < 0;
#pragma unroll 1
  for (int r = fresh_thread_index() - p.history(); r < kTokens + p.history(); r += kThreads) {
    const int64_t id = id_of(r);
    is_masked |= id != first;
    if (0 <= r && r < kTokens) shared.own_ids[r] = id;
  }
  return __syncthreads_or(is_masked);
}

// Calls `body(run)` for each run of this block, and each of its heads.
template <class T, class F>
CC_DEVICE void for_each_run(const DynamicParams& p, const Plan& plan, bool transposed, F body) {
  Shared<T>& shared = *shared_memory<Shared<T>>();
  const bool is_past = transposed && plan.is_past;
  await_prior_kernels();
#pragma unroll 1
  for (int begin = 0;;) {
    const auto [rest, group] = plan.groups.divide(opaque(blockIdx.x));
    const auto [row, tile] = plan.tiles.divide(rest);
    const int origin = tile * kTokens, limit = lesser(origin + kTokens, p.seqlen);
    if (const int role = fresh_thread_index(); role < kRoles)
      find_run(p, plan, shared, role, is_past, row, origin, {greater(begin, origin), limit});
    __syncthreads();
    const bool is_masked = p.seq_idx && find_masks(p, shared, is_past);
    // Blocks that run together take adjacent heads, which keeps their accesses close in memory.
#pragma unroll 1
    for (int head = group; head < p.heads; head += plan.groups.value())
      body(Run<T>{p, plan, shared, transposed, is_masked, head});
    begin = shared.tokens.end;
    if (is_past || begin == limit) return;
    __syncthreads();
  }
}

}  // namespace causal_conv::gpu::dynamic
