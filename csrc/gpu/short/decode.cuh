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
  Matrix in_gate;
  Matrix side;  // the output gate if there is an input gate, or else the residual
  View slot_indices;
  int64_t null_slot;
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
      .in_gate = Matrix(p.in_gate),
      .side = Matrix(side_input(p, fusion_of(p))),
      .slot_indices = p.states.read_slots,
      .null_slot = p.states.null_slot,
  };
}

// A slot that is aligned left keeps only its history up to date.
inline int columns_in_use(const DepthwiseParams& p) {
  return p.states.aligned_left ? p.history() : p.states.initial_len;
}

// Calls `f` with the element type, and with the other template arguments of `decode_token`.
template <class F>
void dispatch_decode(const DepthwiseParams& p, F&& f) {
  dispatch_element(p.x.dtype, [&](auto type) {
    dispatch_value<3, 4>(p.width, [&](auto width) {
      dispatch_value<width.value - 1, width.value>(columns_in_use(p), [&](auto columns) {
        dispatch_value<false, true>(p.states.initial.channel_stride == 1,
                                    [&](auto by_column) { f(type, width, columns, by_column); });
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
// A state keeps each channel's columns together, or with `kByColumn` each column's channels.
// Without `kFused`, the call has no gate or residual. A thread that is not `active` stores nothing.
template <class T, int kWidth, int kColumns, bool kByColumn, bool kFused>
CC_DEVICE Decoded decode_token(const DecodeParams& p, int row, uint32_t channel, bool active) {
  constexpr int kChannels = kDecodeChannels;
  using Channels = Pack<T, kChannels>;
  using Whole = Pack<T, kChannels * kColumns>;
  const uint32_t bytes = channel * sizeof(T);

  await_prior_kernels();
  // Branches come first: the loads after them are then all in flight before the first is used.
  int64_t slot = p.slot_indices ? p.slot_indices.integer(row) : row;
  Input<T, kChannels, true> input{};
  Channels side{};
  if (kFused && p.side.data) {
    side = Channels::load_if(true, p.side.at(row, bytes));
    input.gate = Channels::load_if(p.in_gate.data, p.in_gate.at(row, bytes));
  }
  if (slot == p.null_slot) slot = -1;
  const bool live = static_cast<uint64_t>(slot) < static_cast<uint64_t>(p.slots);
  char* state = p.pool.at(static_cast<int>(slot), kByColumn ? bytes : bytes * kColumns);
  const auto column = [&](int i) { return i ? offset_by(state, i, p.column_stride) : state; };
  Channels columns[kColumns];
  Whole whole;
  if constexpr (kByColumn) {
    // The oldest of `kWidth` columns is only dropped.
#pragma unroll
    for (int i = 0; i < kColumns; ++i)
      columns[i] = Channels::load_if(live && i > kColumns - kWidth, column(i));
  } else {
    whole = Whole::load_if(live, state);
  }
  input.x = Channels::load_if(true, p.x.at(row, bytes));
  const auto weights = Pack<T, kChannels * kWidth>::load_if(true, p.weight + bytes * kWidth);
  const auto bias = Channels::load_if(p.bias, p.bias + bytes);
  if (kFused && p.in_gate.data) input.x = Channels::narrow(input.widen());

  // Column `kColumns` is the new token.
  const auto past = [&](int c, int i) {
    return i == kColumns ? input.x[c] : kByColumn ? columns[i][c] : whole[c * kColumns + i];
  };
  Floats<kChannels> y = bias.widen();
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
#pragma unroll
    for (int tap = 0; tap < kWidth; ++tap) {
      y[c] = Math::fma(Math::widen(weights[c * kWidth + tap]),
                       Math::widen(past(c, kColumns + 1 - kWidth + tap)), y[c]);
    }
  }
  y = epilogue<Math>(kFused ? p.fusion : Fusion::kNone, p.activation, y, side.widen());

  if constexpr (kByColumn) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i)
      (i + 1 < kColumns ? columns[i + 1] : input.x).store_if(live && active, column(i));
  } else {
    Whole::gather([&](int i) {
      return past(i / kColumns, i % kColumns + 1);
    }).store_if(live && active, state);
  }
  return {y, live ? Sequence::kLive : slot < 0 ? Sequence::kPadding : Sequence::kInvalid};
}

}  // namespace causal_conv::gpu::short_filter
