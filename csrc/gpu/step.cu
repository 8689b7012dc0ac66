// Decode, and the heads and final states of longer calls. A thread holds the whole state of its
// channels in registers: it has read its slot before it writes one, so nothing can race.
#include "core/sequence.h"
#include "gpu/conv1d_kernels.cuh"
#include "gpu/filter.cuh"

namespace causal_conv::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kPackChannels = 2;
constexpr int kMaxColumns = 8;

// How a thread moves its channels of a slot.
enum class StateAccess : uint8_t {
  kWhole,     // (slots, dim, kColumns) in x's dtype: one pack
  kByColumn,  // channels adjacent, in x's dtype: a pack a column
  kByElement,
};

// The last `kColumns` inputs of a thread's channels, newest first.
template <class T, int kColumns, int kChannels, StateAccess kAccess>
struct Window {
  using Whole = Pack<T, kColumns * kChannels>;
  using Column = Pack<T, kChannels>;

  Floats<kChannels> past[kColumns]{};

  CC_DEVICE void load(const States& states, const Sequence& s, int channel) {
    const View& pool = states.initial;
    if constexpr (kAccess == StateAccess::kWhole) {
      const auto all =
          Whole::load_if(s.read_slot >= 0, pool.at<T>(s.read_slot, channel, 0)).widen();
#pragma unroll
      for (int i = 0; i < kColumns * kChannels; ++i)
        past[kColumns - 1 - i % kColumns][i / kColumns] = all[i];
    } else {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        const int column = past_column(states, s, i + 1);
        if constexpr (kAccess == StateAccess::kByColumn) {
          past[i] = Column::load_if(column >= 0, pool.at<T>(s.read_slot, channel, column)).widen();
        } else if (column >= 0) {
#pragma unroll
          for (int c = 0; c < kChannels; ++c)
            past[i][c] = load_any<Math, float>(pool, s.read_slot, channel + c, column);
        }
      }
    }
  }

  CC_DEVICE void push(const Floats<kChannels>& u) {
#pragma unroll
    for (int i = kColumns - 1; i > 0; --i) past[i] = past[i - 1];
    past[0] = u;
  }

  CC_DEVICE void store(const States& states, const Sequence& s, int channel) const {
    const View& pool = states.final;
    if constexpr (kAccess == StateAccess::kWhole) {
      Floats<kColumns * kChannels> all;
#pragma unroll
      for (int i = 0; i < kColumns * kChannels; ++i)
        all[i] = past[kColumns - 1 - i % kColumns][i / kColumns];
      Whole::narrow(all).store(pool.at<T>(s.write_slot, channel, 0));
    } else {
      int column = final_column(states, s, 1);
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        if (i >= states.final_len) break;
        if constexpr (kAccess == StateAccess::kByColumn) {
          Column::narrow(past[i]).store(pool.at<T>(s.write_slot, channel, column));
        } else {
#pragma unroll
          for (int c = 0; c < kChannels; ++c)
            store_any<Math>(pool, s.write_slot, channel + c, column, past[i][c]);
        }
        column = (column == 0 ? states.final_len : column) - 1;
      }
    }
  }
};

// One thread a sequence and a pack of channels.
template <class T, int kColumns, int kChannels, StateAccess kAccess>
__global__ void CC_BOUNDS(kThreads, 1)
    step_kernel(CC_PARAM Conv1dParams p, CC_PARAM Divisor packs, int tokens) {
  using Row = Pack<T, kChannels>;
  const auto [index, pack] = packs.divide(blockIdx.x * kThreads + threadIdx.x);
  if (index >= p.sequences) return;
  const int channel = pack * kChannels;

  await_prior_kernels();
  const Sequence s = sequence_at(p, index);
  const View& side = p.gated() ? p.out_gate : p.residual;
  struct Token {
    Input<T, kChannels, true> input;
    Row side;
  };
  const auto load_token = [&](int t) {
    const auto load = [&](const View& view) {
      return Row::load_if(view && t < s.end, view.at<T>(s.row, channel, t));
    };
    return Token{{load(p.x), load(p.in_gate)}, load(side)};
  };
  const auto widen = [&](const Token& token) {
    return p.gated() ? token.input.widen() : token.input.x.widen();
  };

  Token token = load_token(s.begin);
  Window<T, kColumns, kChannels, kAccess> window;
  window.load(p.states, s, channel);
  const Filter<kColumns, kChannels> filter(p, channel);

  const int head_end = s.begin + lesser(tokens, s.length());
#pragma unroll 1
  for (int t = s.begin; t < head_end; ++t) {
    window.push(widen(token));
    Floats<kChannels> y = filter.bias;
#pragma unroll
    for (int lag = kColumns - 1; lag >= 0; --lag) {
      y = multiply_add(filter.taps[lag], keep_if(lag < p.width, window.past[lag]), y);
    }
    y = activate_all(p.activation, y);
    if (side) y = p.gated() ? y * token.side.widen() : y + token.side.widen();
    if (s.kind != Sequence::kLive)
      y = splat<kChannels>(s.kind == Sequence::kPadding ? 0 : __builtin_nanf(""));
    if (t + 1 < head_end) token = load_token(t + 1);
    Row::narrow(y).store(p.y.at<T>(s.row, channel, t));
  }

  if (s.write_slot < 0) return;
#pragma unroll 1
  for (int t = greater(head_end, s.end - kColumns); t < s.end; ++t)
    window.push(widen(load_token(t)));
  window.store(p.states, s, channel);
}

bool packs_tokens(const Conv1dParams& p, int channels) {
  for (const View* view : {&p.x, &p.in_gate, &p.out_gate, &p.residual, &p.y}) {
    if (!packs_channels(*view, channels)) return false;
  }
  return p.dim % channels == 0;
}

StateAccess choose_access(const Conv1dParams& p, int columns, int channels) {
  const States& states = p.states;
  const auto both = [&](auto holds) {
    return (!states.initial || holds(states.initial, states.initial_len)) &&
           (!states.final || holds(states.final, states.final_len));
  };
  const auto whole = [&](const View& pool, int length) {
    return length == columns && pool.time_stride == 1 && pool.channel_stride == columns &&
           pool.batch_stride * size_of(pool.dtype) % 16 == 0 && is_aligned(pool.data, 16);
  };
  if (!packs_tokens(p, channels) ||
      !both([&](const View& pool, int) { return pool.dtype == p.x.dtype; })) {
    return StateAccess::kByElement;
  }
  if (!states.rollback && !states.ring_counts && both(whole)) return StateAccess::kWhole;
  const bool by_column =
      both([&](const View& pool, int) { return packs_channels(pool, channels); });
  return by_column ? StateAccess::kByColumn : StateAccess::kByElement;
}

int columns_needed(const Conv1dParams& p) { return greater(p.width, p.states.final_len); }

}  // namespace

bool step_serves(const Conv1dParams& p) {
  const bool any_double = p.x.dtype == DType::kDouble || p.states.initial.dtype == DType::kDouble;
  return !any_double && p.dilation == 1 && !p.seq_idx && columns_needed(p) <= kMaxColumns &&
         p.sequences <= kMaxGridThreads / p.dim;
}

void step(const Conv1dParams& p, int tokens, Context& context) {
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(columns_needed(p), [&](auto columns) {
      dispatch_value<StateAccess::kWhole, StateAccess::kByColumn, StateAccess::kByElement>(
          choose_access(p, columns.value, kPackChannels), [&](auto access) {
            constexpr int kChannels = access.value == StateAccess::kByElement ? 1 : kPackChannels;
            const Divisor packs(p.dim / kChannels);
            launch(context, "step", step_kernel<T, columns.value, kChannels, access.value>,
                   {ceil_div(int64_t{p.sequences} * packs.value(), kThreads), kThreads}, p, packs,
                   tokens);
          });
    });
  });
}

}  // namespace causal_conv::gpu
