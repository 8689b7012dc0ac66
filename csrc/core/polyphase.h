// Polyphase decomposition: the input gradient of a strided convolution, as one forward convolution
// for each phase of the stride.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "core/batch_pieces.h"

namespace causal_conv {

// Neighbouring phases with as many taps read the same elements of dy. They can run as one
// convolution, whose output channels are those of each phase.
struct Siblings {
  int count = 1;
  // The first output exists only from phase `begin` on, and the last only before phase `end`.
  int begin = 0, end = 1;
  bool staggered = false;  // each has `count - 1` taps of zeros, and phase i has i of them in front
  int64_t y_stride = 0, weight_stride = 0;  // from one phase to the next
};

struct PhaseGroup {
  Siblings axes[kAxes];

  CC_INLINE int count() const { return axes[0].count * axes[1].count * axes[2].count; }
};

// The inputs at `first`, `first + stride` and so on all meet the same taps. Their gradient is a
// convolution of dy at stride 1 with those taps reversed, so no product is spent on a zero.
struct Phase {
  Axis axis;
  int first, last_tap, tap_step;
  Siblings siblings;
};

// Leaves out the phases that no tap meets. `together`, an axis without dilation has at most two.
inline std::vector<Phase> phases_of(const Axis& a, bool together) {
  const int common = std::gcd(a.stride, a.dilation), tap_step = a.stride / common;
  std::vector<Phase> phases;
  for (int tap = 0, count = 1; tap < lesser(a.taps, tap_step); tap += count) {
    const int taps = (a.taps - 1 - tap) / tap_step + 1, last_tap = tap + (taps - 1) * tap_step;
    if (together && a.dilation == 1) count = lesser(a.taps - last_tap, tap_step - tap);
    const int64_t stride = a.stride, of_last_sibling = a.source(0, tap + count - 1);
    const int first = static_cast<int>((of_last_sibling % stride + stride) % stride) - (count - 1);
    if (first >= a.in) continue;
    const int64_t span = int64_t{a.in} - 1 - first;
    const Axis axis{.in = a.out,
                    .out = static_cast<int>(span / stride + 1),
                    .taps = taps,
                    .dilation = taps == 1 ? 1 : a.dilation / common,
                    .pad = static_cast<int>((int64_t{a.source(0, last_tap)} - first) / stride)};
    const Siblings siblings{count, -first, static_cast<int>(span % stride + 1)};
    phases.push_back({axis, first, last_tap, tap_step, siblings});
  }
  return phases;
}

// Whether every input belongs to a phase. The gradient of any other input is zero.
inline bool phases_cover(const Axis& a) {
  return std::ssize(phases_of(a, false)) == lesser(a.stride, a.in);
}

struct PhaseConvolution {
  GeneralParams params;
  PhaseGroup phases;
};

// The forward convolutions that compute `dx` from `dy`, one for each combination of the three axes'
// phases. Only a call of one group can have its siblings run `together`.
inline std::vector<PhaseConvolution> phase_convolutions(const GeneralParams& p, const Volume& dy,
                                                        const Volume& dx, bool together) {
  const auto narrow = [&](PhaseConvolution convolution, int axis, const Phase& phase) {
    GeneralParams& q = convolution.params;
    Siblings& siblings = convolution.phases.axes[axis] = phase.siblings;
    siblings.y_stride = q.y.strides[axis], siblings.weight_stride = q.weight.strides[axis];
    q.axes[axis] = phase.axis, q.out_channels *= siblings.count;
    advance(q.y.data, phase.first * q.y.strides[axis], p.dtype);
    q.y.strides[axis] *= phase.axis.out == 1 ? 0 : p.axes[axis].stride;
    advance(q.weight.data, phase.last_tap * q.weight.strides[axis], p.dtype);
    q.weight.strides[axis] *= -phase.tap_step;
    return convolution;
  };
  GeneralParams whole = p;
  whole.x = dy, whole.y = dx, whole.bias = {};
  std::swap(whole.in_channels, whole.out_channels);
  std::swap(whole.weight.in_stride, whole.weight.out_stride);
  std::vector<PhaseConvolution> convolutions;
  for (const Phase& d : phases_of(p.axes[0], together)) {
    for (const Phase& h : phases_of(p.axes[1], together)) {
      for (const Phase& w : phases_of(p.axes[2], together)) {
        convolutions.push_back(narrow(narrow(narrow({whole, {}}, 0, d), 1, h), 2, w));
      }
    }
  }
  return convolutions;
}

}  // namespace causal_conv
