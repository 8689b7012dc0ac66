// An update of one token a sequence, in the layouts that models and servers use:
//
//   y[c] = epilogue(bias[c] + sum_k tap[c, k] * (state[c, :], u[c])[k]), and the state moves on by
//   u
//
// Grid:    one thread for each sequence and pack of 4 channels.
// Thread:  loads its slot's index, then everything else at once, and stores the token and the
// state. Memory:  no shared memory. Why:     a small batch runs one warp on each scheduler, so
// every instruction and every round trip
//          to memory shows in its time. So the state's shape is a template parameter here, and the
//          launcher does what arithmetic it can.
#include "core/sequence.h"
#include "gpu/short/filter.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

constexpr int kThreads = 128;
constexpr int kChannels = 4;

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

// A state keeps each channel's columns together, or with `kByColumn` each column's channels.
template <class T, int kWidth, int kColumns, bool kByColumn>
__global__ void CC_BOUNDS(kThreads, 1) decode_kernel(CC_PARAM DecodeParams p) {
  using Channels = Pack<T, kChannels>;
  using Whole = Pack<T, kChannels * kColumns>;
  const auto [row, pack] = p.packs.divide(blockIdx.x * kThreads + threadIdx.x);
  if (row >= p.batch) return;
  const uint32_t bytes = pack * Channels::kBytes;

  await_prior_kernels();
  // Branches come first: the loads after them are then all in flight before the first is used.
  int64_t slot = p.slot_indices ? p.slot_indices.integer(row) : row;
  Input<T, kChannels, true> input{};
  Channels side{};
  if (p.side.data) {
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
  if (p.in_gate.data) input.x = Channels::narrow(input.widen());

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
  y = epilogue<Math>(p.fusion, p.activation, y, side.widen());
  if (!live) y = splat<kChannels>(filler(slot < 0 ? Sequence::kPadding : Sequence::kInvalid));
  Channels::narrow(y).store_if(true, p.y.at(row, bytes));

  if constexpr (kByColumn) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i)
      (i + 1 < kColumns ? columns[i + 1] : input.x).store_if(live, column(i));
  } else {
    Whole::gather([&](int i) {
      return past(i / kColumns, i % kColumns + 1);
    }).store_if(live, state);
  }
}

// Whether `view` holds rows of `count` elements back to back, from an aligned address.
bool is_dense(const View& view, int count) {
  return view.time_stride == 1 && view.channel_stride == count && is_aligned(view.data, 16) &&
         view.batch_stride * size_of(view.dtype) % 16 == 0;
}

// A slot that is aligned left keeps only its history up to date.
int columns_in_use(const DepthwiseParams& p) {
  return p.states.aligned_left ? p.history() : p.states.initial_len;
}

}  // namespace

Refusal Decode::refuse(const DepthwiseParams& p, const DepthwiseGrads&) {
  const States& states = p.states;
  const View& pool = states.initial;
  const bool in_place =
      pool && pool.data == states.final.data && states.initial_len == states.final_len;
  if (p.seqlen != 1 || !in_place) return "anything but an update of one token";
  if ((p.width != 3 && p.width != 4) || columns_in_use(p) > p.width)
    return "this width or length of state";
  if (p.dim > 1 << 24 || p.batch > kMaxGridThreads / p.dim) return "a tensor this large";
  const auto fits = [&](const View& view) {
    return !view ||
           (view.dtype == p.x.dtype && greater(view.batch_stride, view.time_stride) <= kMaxStride);
  };
  const auto packs = [&](const View& view) {
    return fits(view) && packs_channels(view, kChannels);
  };
  const bool dense = p.dim % kChannels == 0 && all_token_views(p, {}, packs) && packs(p.bias) &&
                     fits(p.weight) && is_dense(p.weight, p.width) && fits(pool) &&
                     (is_dense(pool, columns_in_use(p)) || packs_channels(pool, kChannels));
  return dense ? nullptr : "this layout or mix of dtypes";
}

void Decode::forward(const DepthwiseParams& p, Context& context) {
  const View& pool = p.states.initial;
  const DecodeParams params{
      .x = Matrix(p.x),
      .y = Matrix(p.y),
      .pool = Matrix(pool),
      .weight = static_cast<const char*>(p.weight.data),
      .bias = static_cast<const char*>(p.bias.data),
      .packs = Divisor(p.dim / kChannels),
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
  const Grid grid{ceil_div(int64_t{p.batch} * params.packs.value(), kThreads), kThreads};
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_value<3, 4>(p.width, [&](auto width) {
      dispatch_value<width.value - 1, width.value>(columns_in_use(p), [&](auto columns) {
        dispatch_value<false, true>(pool.channel_stride == 1, [&](auto by_column) {
          launch(context, "decode", decode_kernel<T, width.value, columns.value, by_column.value>,
                 grid, params);
        });
      });
    });
  });
}

}  // namespace causal_conv::gpu::short_filter
