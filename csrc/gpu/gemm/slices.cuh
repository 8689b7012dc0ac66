// Bounds the workspace of a call. One whose copies would be too large runs in slices of its output,
// which take turns with the same memory.
#pragma once

#include <algorithm>

#include "core/batch_pieces.h"
#include "core/context.h"
#include "core/polyphase.h"

namespace causal_conv::gpu::gemm {

#ifdef CC_EMULATOR
inline constexpr int64_t kMaxCopyBytes = 1 << 20;  // so that small tests reach it
#else
inline constexpr int64_t kMaxCopyBytes = 512 << 20;
#endif

// A call in which `p.y` is the output, or its gradient.
struct Slice {
  GeneralParams p;
  PhaseGroup phases;

  // `count` samples from `first` on.
  Slice samples(int first, int count) const {
    Slice s = *this;
    s.p.batch = count;
    for (Volume* v : {&s.p.x, &s.p.y}) advance(v->data, first * v->batch_stride, p.dtype);
    return s;
  }

  // `count` outputs along an axis from `first` on, and the inputs that they read.
  Slice outputs(int axis, int first, int count) const {
    Slice s = *this;
    const Axis& a = p.axes[axis];
    const int begin = clamp(a.source(first, 0), 0, a.in - 1);
    const int end = clamp(a.source(first + count - 1, a.taps - 1) + 1, begin + 1, a.in);
    s.p.axes[axis] = {end - begin, count, a.taps, a.stride, a.dilation, begin - a.source(first, 0)};
    advance(s.p.x.data, begin * p.x.strides[axis], p.dtype);
    advance(s.p.y.data, first * p.y.strides[axis], p.dtype);
    Siblings& siblings = s.phases.axes[axis];
    if (first > 0) siblings.begin = 0;
    if (first + count < a.out) siblings.end = siblings.count;
    return s;
  }
};

// Halves the batch, and then the outermost axis that is long beside its filter, until the
// `copy_bytes` of a slice are few enough.
template <class CopyBytes, class Run>
void for_each_slice(const Slice& whole, Context& context, const CopyBytes& copy_bytes,
                    const Run& run) {
  constexpr int kFiltersInAxis = 8;  // then the halves share an eighth of their inputs at most
  const GeneralParams& p = whole.p;
  const Axis* axis = std::ranges::find_if(p.axes, [](const Axis& a) {
    return int64_t{a.out} * a.stride >= int64_t{kFiltersInAxis} * a.taps * a.dilation && a.out > 1;
  });
  if (axis == std::end(p.axes)) axis = std::ranges::max_element(p.axes, {}, &Axis::out);
  const int size = p.batch > 1 ? p.batch : axis->out;
  if (size == 1 || copy_bytes(p) <= kMaxCopyBytes) return run(whole);
  for (const auto& [first, count] : {std::pair{0, size / 2}, {size / 2, size - size / 2}}) {
    const Slice half = p.batch > 1 ? whole.samples(first, count)
                                   : whole.outputs(static_cast<int>(axis - p.axes), first, count);
    context.with_own_scratch([&] { for_each_slice(half, context, copy_bytes, run); });
  }
}

}  // namespace causal_conv::gpu::gemm
