// Splits a general convolution into smaller ones.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "core/general_params.h"

namespace causal_conv {

inline void advance(void*& data, int64_t elements, DType dtype) {
  if (data) data = static_cast<char*>(data) + elements * size_of(dtype);
}

// ---- Pieces of the batch ----

inline GeneralParams with_batch(GeneralParams p, int batch) {
  p.batch = batch;
  return p;
}

// Calls `run(p, g)` on consecutive pieces of the batch, which is halved until it is not
// `too_large(p, g)`. The pieces have no weight gradient, since that is a sum over all of them.
template <class TooLarge, class Run>
void for_each_piece(GeneralParams p, const GeneralGrads& whole, TooLarge too_large, Run run) {
  GeneralGrads g{whole.dy, whole.dx, {}, {}};
  int left = p.batch;
  while (p.batch > 1 && too_large(p, g)) p.batch -= p.batch / 2;
  for (; left > 0; left -= p.batch) {
    p.batch = lesser(p.batch, left);
    run(p, g);
    for (Volume* v : {&p.x, &p.y, &g.dy, &g.dx})
      advance(v->data, p.batch * v->batch_stride, p.dtype);
  }
}

// ---- The phases of a stride (polyphase decomposition) ----

// The inputs at `first`, `first + stride` and so on all meet the same taps. Their gradient is a
// convolution of dy at stride 1 with those taps reversed, so no product is spent on a zero.
struct Phase {
  Axis axis;
  int first, last_tap, tap_step;
};

// Leaves out the phases that no tap meets.
inline std::vector<Phase> split_into_phases(const Axis& a) {
  const int common = std::gcd(a.stride, a.dilation), tap_step = a.stride / common;
  std::vector<Phase> phases;
  for (int tap = 0; tap < lesser(a.taps, tap_step); ++tap) {
    const int64_t stride = a.stride;
    const int first = static_cast<int>((a.source(0, tap) % stride + stride) % stride);
    if (first >= a.in) continue;
    const int taps = (a.taps - 1 - tap) / tap_step + 1, last_tap = tap + (taps - 1) * tap_step;
    const Axis axis{.in = a.out,
                    .out = (a.in - 1 - first) / a.stride + 1,
                    .taps = taps,
                    .dilation = taps == 1 ? 1 : a.dilation / common,
                    .pad = static_cast<int>((int64_t{a.source(0, last_tap)} - first) / stride)};
    phases.push_back({axis, first, last_tap, tap_step});
  }
  return phases;
}

// Whether every input belongs to a phase. The gradient of any other input is zero.
inline bool phases_cover(const Axis& a) {
  return std::ssize(split_into_phases(a)) == lesser(a.stride, a.in);
}

// Calls `run` with the forward convolutions that compute `dx` from `dy`, one for each combination
// of the three axes' phases.
template <class Run>
void for_each_phase(const GeneralParams& p, const Volume& dy, const Volume& dx, const Run& run) {
  const auto narrow = [&](GeneralParams q, int axis, const Phase& phase) {
    q.axes[axis] = phase.axis;
    advance(q.y.data, phase.first * q.y.strides[axis], p.dtype);
    q.y.strides[axis] *= phase.axis.out == 1 ? 0 : p.axes[axis].stride;
    advance(q.weight.data, phase.last_tap * q.weight.strides[axis], p.dtype);
    q.weight.strides[axis] *= -phase.tap_step;
    return q;
  };
  GeneralParams transposed = p;
  transposed.x = dy, transposed.y = dx, transposed.bias = {};
  std::swap(transposed.in_channels, transposed.out_channels);
  std::swap(transposed.weight.in_stride, transposed.weight.out_stride);
  for (const Phase& d : split_into_phases(p.axes[0])) {
    for (const Phase& h : split_into_phases(p.axes[1])) {
      for (const Phase& w : split_into_phases(p.axes[2])) {
        run(narrow(narrow(narrow(transposed, 0, d), 1, h), 2, w));
      }
    }
  }
}

}  // namespace causal_conv
