// Depthwise convolution of images, forward and for the input's gradient:
//
//   y[n, c, p] = bias[c] + sum_k weight[c, k] * x[n, c, p * stride + k - pad]
//
// Grid:    one block for each chunk of channels and unit of strips.
// Thread:  holds its whole filter, and adds each input row to all the rows of outputs that it
//          reaches.
// Memory:  the chunk's filters, and in planes a band of the input and one of the output.
// Why:     a kernel that loads and widens an input for each row of the filter is bound by
//          instructions.
#include "core/batch_pieces.h"
#include "gpu/strips/plan.cuh"

namespace causal_conv::gpu::strips {
namespace {

// A chunk's filters in shared memory, as (tap, channel). A thread's own loads of its filter would
// each touch another cache line in every lane.
template <class T, class V>
struct ChunkFilters {
  static constexpr int kTaps = V::kSide * V::kSide;

  float* data;
  int pitch;

  static CC_INLINE int pitch_for(const Plan& plan) { return plan.channels + V::kChannels; }
  static int bytes(const Plan& plan) { return kTaps * pitch_for(plan) * sizeof(float); }

  CC_DEVICE void fill(const Filters& w, int first_channel, int channels) const {
    constexpr int kAtOnce = kThreads / kTaps, kBatch = lesser(ceil_div(2 * kWarp, kAtOnce), 16);
    const int own = threadIdx.x / kTaps, tap = threadIdx.x % kTaps;
    if (own >= kAtOnce) return;
    const T* source = static_cast<const T*>(w.data) +
                      w.offset(first_channel + own, 0, 0, 0, tap / V::kSide, tap % V::kSide);
#pragma unroll 1
    for (int c = own; c < channels; c += kBatch * kAtOnce) {
      Pack<T, 1> values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i, source += kAtOnce * w.group_stride) {
        values[i] = Pack<T, 1>::load_if(c + i * kAtOnce < channels, source);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (c + i * kAtOnce < channels) data[tap * pitch + c + i * kAtOnce] = values[i].widen()[0];
      }
    }
  }

  CC_DEVICE void load(typename V::Values (&filter)[V::kSide][V::kSide], int channel) const {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      filter[tap / V::kSide][tap % V::kSide] =
          Pack<float, V::kChannels>::load(data + tap * pitch + channel).widen();
    }
  }
};

// The sums of one row of a strip's cells.
template <class V>
struct CellRow {
  using Values = typename V::Values;
  Values sums[V::kSpread][V::kColumns * V::kSpread];

  CC_DEVICE void fill(const Values& value) {
#pragma unroll
    for (auto& line : sums) {
#pragma unroll
      for (auto& sum : line) sum = value;
    }
  }

  // Adds the input row that is the cells' `down`th. In a spread input, a cell's second output meets
  // each element with the tap before the first's.
  CC_DEVICE void add(const Values (&filter)[V::kSide][V::kSide], int down,
                     const Values (&window)[V::kSpan]) {
#pragma unroll
    for (int k = 0; k < V::kTaps * V::kSpread; ++k) {
      const int across = k / V::kSpread, line = k % V::kSpread, kh = down * V::kSpread - line;
#pragma unroll
      for (int i = 0; i < V::kColumns * V::kSpread; ++i) {
        const int kw = across * V::kSpread - i % V::kSpread;
        if (kh < 0 || kw < 0) continue;
        const Values& x = window[i / V::kSpread * V::kStride + across];
        sums[line][i] = Math::fma(filter[kh][kw], x, sums[line][i]);
      }
    }
  }
};

template <class T, class V>
__global__ void CC_BOUNDS(kThreads, V::template resident_blocks<T>(false))
    strips_kernel(CC_PARAM GeneralParams p, CC_PARAM Plan plan, bool is_small) {
  using Values = typename V::Values;
  char* shared = shared_memory<char>();
  const auto [unit, chunk] = plan.chunks.divide(blockIdx.x);
  const Strip<T, V> strip(p, plan, chunk, unit, shared);
  const ChunkFilters<T, V> filters{reinterpret_cast<float*>(shared + plan.bands_bytes()),
                                   ChunkFilters<T, V>::pitch_for(plan)};
  Reader<T, V, V::kSpan, V::kAhead * V::kStride> x(strip.input());
  auto y = strip.output();
  const int steps_with_input = ceil_div(x.cursor.rows_left(), V::kStride);

  // ---- Start every load before waiting for any ----
  await_prior_kernels();
  if (is_small) admit_next_kernel();
  V::kPlanes ? strip.input_band().load() : x.start();
  Pack<T, 1> biases[V::kChannels];
#pragma unroll
  for (int c = 0; c < V::kChannels; ++c) {
    const T* address = element<T>(p.bias, 0, strip.first_channel + strip.channel + c);
    biases[c] = Pack<T, 1>::load_if(p.bias && strip.rows > 0, address);
  }
  filters.fill(p.weight, strip.first_channel, strip.channels);
  if (V::kPlanes) {
    commit_copies();
    await_copies();
  }
  __syncthreads();

  // ---- Walk ----
  if (strip.rows > 0) {
    if (V::kPlanes) x.start();
    Values filter[V::kSide][V::kSide], bias;
    filters.load(filter, strip.channel);
#pragma unroll
    for (int c = 0; c < V::kChannels; ++c) bias[c] = biases[c].widen()[0];
    // The open rows, youngest first. A step's first products also move each to its next place.
    // Above the image no row needs moving, since each still holds the bias.
    CellRow<V> open[V::kOpen];
#pragma unroll
    for (auto& row : open) row.fill(bias);
    const auto store = [&](const CellRow<V>& row) CC_INLINE_LAMBDA {
#pragma unroll
      for (const auto& line : row.sums) y.write(line);
    };
    walk<V::kAhead>(steps_with_input, [&](int step, auto turn) CC_INLINE_LAMBDA {
#pragma unroll
      for (int j = 0; j < V::kStride; ++j) {
        Values window[V::kSpan];
        const bool exists = x.next(turn.value * V::kStride + j, window);
#pragma unroll
        for (int age = (V::kTaps - 1 - j) / V::kStride; age >= 0; --age) {
          // Rows beyond the strip are never stored. A small filter is cheaper than their test.
          if (!exists || (V::kSide > 3 && unsigned(step - age) >= unsigned(strip.rows))) continue;
          if (j == 0) age > 0 ? void(open[age] = open[age - 1]) : open[0].fill(bias);
          open[age].add(filter, age * V::kStride + j, window);
        }
      }
      if (step >= V::kOpen - 1) store(open[V::kOpen - 1]);
    });
    // What lies below the image would add nothing to the rows that are still open.
#pragma unroll
    for (int age = V::kOpen - 2; age >= 0; --age) {
      if (unsigned(steps_with_input - 1 - age) < unsigned(strip.rows)) store(open[age]);
    }
  }
  if (V::kPlanes) {
    __syncthreads();
    strip.output_band().store();
  }
}

template <bool kSpread>
void convolve(const GeneralParams& p, int stride, const char* name, Context& context) {
  dispatch_variant<kSpread>(p, stride, [&]<class T, class V>(Tag<T>, V variant) {
    const Plan plan(variant, p, context);
    const Grid grid{int64_t{plan.units} * plan.chunks.value(), kThreads,
                    plan.bands_bytes() + ChunkFilters<T, V>::bytes(plan)};
    // A kernel that was admitted beside a larger one would crowd onto the few free multiprocessors.
    const bool is_small = grid.blocks <= 2 * multiprocessors(context);
    launch(context, name, strips_kernel<T, V>, grid, p, plan, is_small);
  });
}

// What follows from one sample's sizes alone.
Refusal refuse_sizes(const GeneralParams& p, bool channels_last) {
  const Axis &h = p.axes[1], &w = p.axes[2];
  if (p.in_channels != 1 || p.out_channels != 1) return "several channels a group";
  if (!p.axes[0].is_trivial() || h.taps != w.taps || h.stride != w.stride ||
      greater(h.dilation, w.dilation) > 1 || h.stride > 2 ||
      !(h.taps == 3 || h.taps == 5 || (h.taps == 7 && h.stride == 1))) {
    return "a filter other than 3 x 3 or 5 x 5 at stride 1 or 2, or 7 x 7 at stride 1";
  }
  for (const Axis& a : {h, w}) {
    if (lesser(a.in, a.out) < 2) return "an image of one row or column";
    if (a.pad >= a.taps || a.source(a.out - 1, 0) >= a.in) return "more padding than taps";
  }
  if (channels_last) return p.groups % 2 ? "an odd count of adjacent channels" : nullptr;
  return greater(w.in, w.out * w.stride) > kWidestPlane ? "planes this wide" : nullptr;
}

bool suits(const GeneralParams& p, const Volume& v, int Axis::* size, bool channels_last) {
  if (channels_last) return packs_along(v, v.channel_stride, 2, p.dtype);
  const int64_t height = p.axes[1].*size, width = p.axes[2].*size;
  return v.strides[2] == 1 && v.strides[1] == width &&
         (p.groups == 1 || v.channel_stride == height * width);
}

}  // namespace

bool Strips::needs_copy(const GeneralParams& p, const Volume& volume, int Axis::* size,
                        bool channels_last) {
  channels_last &= p.groups > 1;
  return !(features_of(p) & ~kSupports) && !refuse_sizes(p, channels_last) &&
         !suits(p, volume, size, channels_last);
}

Refusal Strips::refuse(const GeneralParams& p, const GeneralGrads& g) {
  const bool channels_last = p.x.channel_stride == 1;
  if (const Refusal refusal = refuse_sizes(p, channels_last)) return refusal;
  if (const Refusal refusal = refuse_extents(p, g)) return refusal;
  for (const auto& [volume, size] :
       {std::pair{&p.x, &Axis::in}, {&g.dx, &Axis::in}, {&p.y, &Axis::out}, {&g.dy, &Axis::out}}) {
    if (*volume && !suits(p, *volume, size, channels_last)) return "tensors with these strides";
  }
  // This bounds the blocks, whatever the plan.
  const Axis &h = p.axes[1], &w = p.axes[2];
  const int64_t lines = int64_t{p.groups} * greater(h.in, h.out);
  const int64_t most = kMaxGridThreads / kThreads / lines / (greater(w.in, w.out) / kThreads + 1);
  return p.batch <= most ? nullptr : "an output this large";
}

void Strips::forward(const GeneralParams& p, Context& context) {
  convolve<false>(p, p.axes[1].stride, "strips", context);
}

// This is a convolution of the spread dy with the filters reversed.
void Strips::input_gradient(const GeneralParams& p, const GeneralGrads& g, Context& context) {
  GeneralParams q = p;
  q.x = g.dy;
  q.y = g.dx;
  q.bias = {};
  for (const int i : {1, 2}) {
    const Axis& a = p.axes[i];
    q.axes[i] = {.in = a.out, .out = a.in, .taps = a.taps, .pad = a.taps - 1 - a.pad};
    advance(q.weight.data, (a.taps - 1) * p.weight.strides[i], p.dtype);
    q.weight.strides[i] *= -1;
  }
  convolve<true>(q, p.axes[1].stride, "strips_input_gradient", context);
}

}  // namespace causal_conv::gpu::strips
