// Short updates, and the prefixes and final states of longer calls. The formula is decode.cu's, for
// each token in turn.
//
// Grid:    one thread for each sequence and pack of 4 channels.
// Thread:  holds the whole state of its channels in registers, and slides it over the tokens.
// Memory:  no shared memory.
// Why:     a thread has read its slot before it writes one, so nothing can race.
#include "core/sequence.h"
#include "gpu/device/async_copy.cuh"
#include "gpu/short/filter.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

constexpr int kThreads = 128;
constexpr int kPackChannels = 4;
constexpr int kMaxColumns = 8;

// How a thread moves its channels of a slot.
enum class StateAccess : uint8_t {
  kWhole,     // (slots, dim, kColumns) in x's dtype: one pack
  kByColumn,  // channels adjacent, in x's dtype: a pack a column
  kByElement,
};

// The last `kColumns` inputs of a thread's channels. Loading and unpacking are apart, so that all
// of a thread's loads are in flight together: at batch 1, their latency is the kernel's time.
template <class T, int kColumns, int kChannels, StateAccess kAccess>
class Window {
 public:
  Floats<kChannels> past[kColumns];  // newest first

  CC_DEVICE Window(const States& states, const Sequence& s, int channel) {
    const View& pool = states.initial;
    const T* first = element<T>(pool, s.read_slot, channel);
    if constexpr (kAccess == StateAccess::kWhole) {
      whole_ = Whole::load_if(s.read_slot >= 0, first);
    } else {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        const int column = past_column(states, s, i + 1);
        if constexpr (kAccess == StateAccess::kByColumn) {
          columns_[i] = Column::load_if(column >= 0, offset_by(first, column, column_bytes(pool)));
        } else {
          past[i][0] = column >= 0 ? load_any<Math, float>(pool, s.read_slot, channel, column) : 0;
        }
      }
    }
  }

  CC_DEVICE void unpack() {
    if constexpr (kAccess == StateAccess::kWhole) {
      const auto all = whole_.widen();
#pragma unroll
      for (int i = 0; i < kElements; ++i) past[kColumns - 1 - i % kColumns][i / kColumns] = all[i];
    } else if constexpr (kAccess == StateAccess::kByColumn) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) past[i] = columns_[i].widen();
    }
  }

  CC_DEVICE void push(const Floats<kChannels>& u) {
#pragma unroll
    for (int i = kColumns - 1; i > 0; --i) past[i] = past[i - 1];
    past[0] = u;
  }

  CC_DEVICE void store(const States& states, const Sequence& s, int channel) const {
    const View& pool = states.final;
    T* first = element<T>(pool, s.write_slot, channel);
    if constexpr (kAccess == StateAccess::kWhole) {
      Floats<kElements> all;
#pragma unroll
      for (int i = 0; i < kElements; ++i) all[i] = past[kColumns - 1 - i % kColumns][i / kColumns];
      Whole::narrow(all).store_if(true, first);
    } else {
      int column = final_column(states, s, 1);
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        if constexpr (kAccess == StateAccess::kByColumn) {
          Column::narrow(past[i]).store_if(i < states.final_len,
                                           offset_by(first, column, column_bytes(pool)));
        } else if (i < states.final_len) {
          store_any<Math>(pool, s.write_slot, channel, column, past[i][0]);
        }
        column = (column == 0 ? states.final_len : column) - 1;
      }
    }
  }

 private:
  static constexpr int kElements = kColumns * kChannels;
  using Whole = Pack<T, kElements>;
  using Column = Pack<T, kChannels>;

  static CC_DEVICE int column_bytes(const View& pool) {
    return static_cast<int>(pool.time_stride * sizeof(T));
  }

  Whole whole_;
  Column columns_[kColumns];
};

// One thread a sequence and a pack of channels. A wave of blocks waits for its indices and then for
// its states, so the fewer waves the better.
template <class T, int kColumns, int kChannels, StateAccess kAccess>
__global__ void CC_BOUNDS(kThreads, kColumns == 4 && sizeof(T) == 2 ? 8 : 1)
    step_kernel(CC_PARAM DepthwiseParams p, CC_PARAM Divisor packs, int tokens) {
  using Channels = Pack<T, kChannels>;
  const auto [index, pack] = packs.divide(blockIdx.x * kThreads + threadIdx.x);
  if (index >= p.sequences) return;
  const int channel = pack * kChannels;

  await_prior_kernels();
  const Sequence s = sequence_at(p, index);
  const auto address = [&, channel](const View& view, int t) {
    return kChannels > 1 ? element<T>(view, s.row, 0, t) + channel
                         : element<T>(view, s.row, channel, t);
  };
  const View& side = side_input(p, fusion_of(p));
  struct Token {
    Input<T, kChannels, true> input;
    Channels side;
  };
  const auto load_token = [&](int t) {
    Token token{{Channels::load_if(t < s.end, address(p.x, t)), {}}, {}};
    if (side) {
      token.input.gate = Channels::load_if(p.gated() && t < s.end, address(p.in_gate, t));
      token.side = Channels::load_if(t < s.end, address(side, t));
    }
    return token;
  };
  const auto widen = [&](const Token& token) {
    return p.gated() ? token.input.widen() : token.input.x.widen();
  };

  Token token = load_token(s.begin);
  Window<T, kColumns, kChannels, kAccess> window(p.states, s, channel);
  // The loops below take a token at a time, and would wait for DRAM on each.
#pragma unroll 1
  for (int i = 1; i < lesser(s.length(), kColumns + 1); ++i) {
    if (i < tokens) prefetch_line(address(p.x, s.begin + i));
    prefetch_line(address(p.x, s.end - i));
  }
  const Filter<kColumns, kChannels> filter(p, channel);
  window.unpack();

  const int prefix_end = s.begin + lesser(tokens, s.length());
#pragma unroll 1
  for (int t = s.begin; t < prefix_end; ++t) {
    window.push(widen(token));
    Floats<kChannels> y = filter.bias;
#pragma unroll
    for (int lag = kColumns - 1; lag >= 0; --lag) {
      y = fma_if(lag == 0 || lag < p.width, filter.taps[lag], window.past[lag], y);
    }
    y = epilogue<Math>(fusion_of(p), p.activation, y, token.side.widen());
    if (s.kind != Sequence::kLive)
      y = splat<kChannels>(s.kind == Sequence::kPadding ? 0 : __builtin_nanf(""));
    if (t + 1 < prefix_end) token = load_token(t + 1);
    Channels::narrow(y).store_if(true, address(p.y, t));
  }

  if (s.write_slot < 0) return;
#pragma unroll 1
  for (int t = greater(prefix_end, s.end - kColumns); t < s.end; ++t)
    window.push(widen(load_token(t)));
  window.store(p.states, s, channel);
}

bool packs_tokens(const DepthwiseParams& p, int channels) {
  return p.dim % channels == 0 &&
         all_token_views(p, {}, [&](const View& view) { return packs_channels(view, channels); });
}

StateAccess choose_access(const DepthwiseParams& p, int columns, int channels) {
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
  const bool by_column = both([&](const View& pool, int) {
    return packs_channels(pool, channels) && pool.time_stride <= kMaxStride;
  });
  return by_column ? StateAccess::kByColumn : StateAccess::kByElement;
}

int columns_needed(const DepthwiseParams& p) { return greater(p.width, p.states.final_len); }

}  // namespace

Refusal Step::refuse(const DepthwiseParams& p, const DepthwiseGrads&) {
  if (const Refusal refusal = refuse_filter(p)) return refusal;
  if (p.states.initial.dtype == DType::kDouble) return "fp64";
  if (columns_needed(p) > kMaxColumns) return "a state of over 8 columns";
  return p.sequences <= kMaxGridThreads / p.dim ? nullptr : "a tensor this large";
}

void Step::forward(const DepthwiseParams& p, int tokens, Context& context) {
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

}  // namespace causal_conv::gpu::short_filter
