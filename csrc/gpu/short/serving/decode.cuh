// A thread's job in an update of one token a sequence: see decode.cu.
#pragma once

#include "core/sequence.h"
#include "gpu/short/filter.cuh"

namespace causal_conv::gpu::short_filter {

inline constexpr int kDecodeChannels = 4;

// A (rows, channels) tensor. Strides count bytes.
struct Matrix {
  char* data;
  int row_stride;

  explicit Matrix(const View& view)
      : data(static_cast<char*>(view.data)),
        row_stride(static_cast<int>(view.batch_stride * size_of(view.dtype))) {}

  CC_DEVICE char* at(int row, uint32_t bytes) const {
    return offset_by(data, row, row_stride) + bytes;
  }
};

struct DecodeParams {
  Matrix x, y, pool;
  const char *weight, *bias;
  Divisor packs;
  int batch, slots, column_stride;
  Activation activation;
  Fusion fusion;
  bool fp32_filter;  // or else the taps and the bias have x's dtype
  bool has_flags;
  Matrix in_gate;
  Matrix side;  // the output gate if there is an input gate, or else the residual
  int64_t null_slot;
  View slot_indices, has_initial;
};

inline DecodeParams decode_params(const DepthwiseParams& p) {
  const View& pool = p.states.initial;
  return {
      .x = Matrix(p.x),
      .y = Matrix(p.y),
      .pool = Matrix(pool),
      .weight = static_cast<const char*>(p.weight.data),
      .bias = static_cast<const char*>(p.bias.data),
      .packs = Divisor(p.dim / kDecodeChannels),
      .batch = p.batch,
      .slots = p.states.slots,
      .column_stride = static_cast<int>(pool.time_stride * size_of(pool.dtype)),
      .activation = p.activation,
      .fusion = fusion_of(p),
      .fp32_filter = p.weight.dtype == DType::kFloat,
      .has_flags = static_cast<bool>(p.states.has_initial),
      .in_gate = Matrix(p.in_gate),
      .side = Matrix(side_input(p, fusion_of(p))),
      .null_slot = p.states.null_slot,
      .slot_indices = p.states.read_slots,
      .has_initial = p.states.has_initial,
  };
}

// A slot that is aligned left keeps only its history up to date.
inline int columns_in_use(const DepthwiseParams& p) {
  return p.states.aligned_left ? p.history() : p.states.initial_len;
}

// What `decode_token` is built for. The state has dtype `S`, and keeps each channel's columns
// together, or with `kByColumn` each column's channels.
template <class Element, class State, int kFilterWidth, int kStateColumns, bool kStateByColumn>
struct DecodeShape {
  using T = Element;
  using S = State;
  static constexpr int kWidth = kFilterWidth, kColumns = kStateColumns;
  static constexpr bool kByColumn = kStateByColumn;
};

// Calls `f` with the call's DecodeShape, whose width is one of `kWidths`.
template <int... kWidths, class F>
void dispatch_decode(const DepthwiseParams& p, F&& f) {
  const View& pool = p.states.initial;
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_value<kWidths...>(p.width, [&](auto width) {
      dispatch_value<width.value - 1, width.value>(columns_in_use(p), [&](auto columns) {
        dispatch_value<false, true>(pool.channel_stride == 1, [&](auto by_column) {
          if (pool.dtype == DType::kFloat)
            return f(DecodeShape<T, float, width.value, columns.value, by_column.value>{});
          f(DecodeShape<T, T, width.value, columns.value, by_column.value>{});
        });
      });
    });
  });
}

// A token's result, unrounded.
struct Decoded {
  Floats<kDecodeChannels> y;
  Sequence::Kind kind;

  // `values` if the token is live, and else 0 or NaN.
  CC_DEVICE Floats<kDecodeChannels> filled(const Floats<kDecodeChannels>& values) const {
    return kind == Sequence::kLive ? values : splat<kDecodeChannels>(filler(kind));
  }
};

// Computes a thread's channels of one token, and moves their state on.
// Without `kFused`, the call has no gate or residual. A thread that is not `active` stores nothing.
template <class Shape, bool kFused>
CC_DEVICE Decoded decode_token(const DecodeParams& p, int row, uint32_t channel, bool active) {
  using T = typename Shape::T;
  using S = typename Shape::S;
  constexpr int kChannels = kDecodeChannels, kWidth = Shape::kWidth, kColumns = Shape::kColumns;
  using Channels = Pack<T, kChannels>;
  using Column = Pack<S, kChannels>;
  using Whole = Pack<S, kChannels * kColumns>;
  const uint32_t bytes = channel * sizeof(T);

  await_prior_kernels();
  // A grid that leaves most of the GPU idle has room for the next kernel's set-up.
  constexpr int kFewBlocks = 256;
  if (gridDim.x <= kFewBlocks) admit_next_kernel();
  // Branches come first: the loads after them are then all in flight before the first is used.
  int64_t slot = p.slot_indices ? p.slot_indices.integer(row) : row;
  const bool fresh = p.has_flags && p.has_initial.integer(row) == 0;
  Input<T, kChannels, true> input{};
  Channels side{};
  if (kFused && p.side.data) {
    side = Channels::load_if(true, p.side.at(row, bytes));
    input.gate = Channels::load_if(p.in_gate.data, p.in_gate.at(row, bytes));
  }
  if (slot == p.null_slot) slot = -1;
  const bool live = static_cast<uint64_t>(slot) < static_cast<uint64_t>(p.slots);
  const bool reads = live && !fresh;
  char* state =
      p.pool.at(static_cast<int>(slot), channel * sizeof(S) * (Shape::kByColumn ? 1 : kColumns));
  const auto column = [&](int i) { return i ? offset_by(state, i, p.column_stride) : state; };
  Column columns[kColumns];
  Whole whole;
  if constexpr (Shape::kByColumn) {
    // The oldest of `kWidth` columns is only dropped.
#pragma unroll
    for (int i = 0; i < kColumns; ++i)
      columns[i] = Column::load_if(reads && i > kColumns - kWidth, column(i));
  } else {
    whole = Whole::load_if(reads, state);
  }
  input.x = Channels::load_if(true, p.x.at(row, bytes));
  Floats<kChannels * kWidth> taps;
  Floats<kChannels> y;
  const auto load_filter = [&]<class W>(Tag<W>) CC_INLINE_LAMBDA {
    const auto weights =
        Pack<W, kChannels * kWidth>::load_if(true, p.weight + channel * sizeof(W) * kWidth);
    y = Pack<W, kChannels>::load_if(p.bias, p.bias + channel * sizeof(W)).widen();
    taps = weights.widen();
  };
  sizeof(T) == 2 && p.fp32_filter ? load_filter(Tag<float>{}) : load_filter(Tag<T>{});
  if (kFused && p.in_gate.data) input.x = Channels::narrow(input.widen());

  // Column `kColumns` is the new token.
  Column token;
  if constexpr (std::is_same_v<S, T>) {
    token = input.x;
  } else {
    token = Column::narrow(input.x.widen());
  }
  const auto past = [&](int c, int i) {
    return i == kColumns ? token[c] : Shape::kByColumn ? columns[i][c] : whole[c * kColumns + i];
  };
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
#pragma unroll
    for (int tap = 0; tap < kWidth; ++tap)
      y[c] = Math::fma(taps[c * kWidth + tap], Math::widen(past(c, kColumns + 1 - kWidth + tap)),
                       y[c]);
  }
  y = epilogue<Math>(kFused ? p.fusion : Fusion::kNone, p.activation, y, side.widen());

  if constexpr (Shape::kByColumn) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i)
      (i + 1 < kColumns ? columns[i + 1] : token).store_if(live && active, column(i));
  } else {
    Whole::gather([&](int i) {
      return past(i / kColumns, i % kColumns + 1);
    }).store_if(live && active, state);
  }
  return {y, live ? Sequence::kLive : slot < 0 ? Sequence::kPadding : Sequence::kInvalid};
}

}  // namespace causal_conv::gpu::short_filter
