// Chooses the kernels of a general convolution, from its arguments alone. The size of the batch
// never changes the order of a sum, so a sample has the same bits in any batch.
#include <algorithm>
#include <numeric>
#include <vector>

#include "core/backends.h"
#include "gpu/direct/family.cuh"
#include "gpu/gemm/family.cuh"
#include "gpu/generic/family.cuh"

namespace causal_conv::gpu {
namespace {

bool is_depthwise_1d(const GeneralParams& p) {
  const Axis& time = p.axes[kLastAxis];
  return p.in_channels == 1 && p.out_channels == 1 && p.axes[0].is_trivial() &&
         p.axes[1].is_trivial() && time.stride == 1 && time.taps <= kMaxWidth && p.x;
}

View as_sequence(const Volume& volume, DType dtype) {
  return {volume.data, volume.batch_stride, volume.channel_stride, volume.strides[kLastAxis],
          dtype};
}

DepthwiseParams as_1d(const GeneralParams& p) {
  const Axis& time = p.axes[kLastAxis];
  DepthwiseParams q;
  q.batch = q.sequences = q.states.slots = p.batch, q.dim = p.groups;
  q.seqlen = time.in, q.out_len = time.out;
  q.width = time.taps, q.dilation = time.dilation, q.pad_left = time.pad;
  q.x = as_sequence(p.x, p.dtype), q.y = as_sequence(p.y, p.dtype);
  q.weight = {p.weight.data, 0, p.weight.group_stride, p.weight.strides[kLastAxis], p.dtype};
  q.bias = p.bias;
  return q;
}

void backward_1d(const GeneralParams& p, const GeneralGrads& g, Context& context) {
  const DepthwiseParams q = as_1d(p);
  // Those kernels compute every gradient in one pass, wanted or not.
  const auto spare = [&](int64_t count) { return context.scratch<char>(count * size_of(p.dtype)); };
  DepthwiseGrads grads;
  grads.dy = as_sequence(g.dy, p.dtype);
  grads.dx = as_sequence(g.dx, p.dtype);
  if (!g.dx) {
    const bool by_channel = q.x.channel_stride == 1;
    grads.dx = {spare(int64_t{q.batch} * q.dim * q.seqlen), int64_t{q.dim} * q.seqlen,
                by_channel ? 1 : q.seqlen, by_channel ? q.dim : 1, p.dtype};
  }
  grads.dweight = g.dweight;
  if (!g.dweight) grads.dweight.data = spare(int64_t{q.dim} * q.width);
  grads.dbias = g.dbias;
  depthwise_backward(q, grads, context);
}

// Tuned kernels hold positions in an int, and look a little beyond both ends of an axis.
// They hold the strides along an axis in an int too.
bool is_tunable(const GeneralParams& p, const GeneralGrads& g) {
  for (const Volume* volume : {&p.x, &p.y, &g.dy, &g.dx}) {
    if (std::ranges::max(volume->strides) > INT32_MAX) return false;
  }
  constexpr int64_t kMaxExtent = 1 << 30, kOvershoot = 16;
  return p.x && p.weight.data && std::ranges::all_of(p.axes, [](const Axis& a) {
           const int64_t reach = (a.out + kOvershoot) * a.stride + int64_t{a.taps} * a.dilation;
           return greater<int64_t>(a.in, reach + std::abs(a.pad)) < kMaxExtent;
         });
}

enum class Family { kDirect, kGemm, kGeneric };

Family choose_family(const GeneralParams& p, const GeneralGrads& g, Context& context) {
  if (!is_tunable(p, g)) return Family::kGeneric;
  if (p.in_channels == 1)
    return takes<direct::Direct>(p, g, context) ? Family::kDirect : Family::kGeneric;
  return takes<gemm::Gemm>(p, g, context) ? Family::kGemm : Family::kGeneric;
}

void run_forward(const GeneralParams& p, Context& context) {
  switch (choose_family(p, {}, context)) {
    case Family::kDirect: return direct::Direct::forward(p, context);
    case Family::kGemm: return gemm::Gemm::forward(p, context);
    case Family::kGeneric: return generic::forward(p, context);
  }
}

// The inputs at `first`, `first + stride` and so on all meet the same taps. Their gradient is a
// convolution of dy at stride 1 with those taps reversed, so no product is spent on a zero.
struct Phase {
  Axis axis;
  int first, last_tap, tap_step;
};

// Leaves out the phases that no tap meets.
std::vector<Phase> split_into_phases(const Axis& a) {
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

// Narrows `q`, the transpose of `p`, to each phase of each axis from `index` on, and runs it.
void run_phases(const GeneralParams& p, const GeneralParams& q, int index, Context& context) {
  if (index == kAxes) return run_forward(q, context);
  const auto advance = [&](void*& data, int64_t elements) {
    data = static_cast<char*>(data) + elements * size_of(p.dtype);
  };
  for (const Phase& phase : split_into_phases(p.axes[index])) {
    GeneralParams part = q;
    part.axes[index] = phase.axis;
    advance(part.y.data, phase.first * q.y.strides[index]);
    part.y.strides[index] *= phase.axis.out == 1 ? 0 : p.axes[index].stride;
    advance(part.weight.data, phase.last_tap * q.weight.strides[index]);
    part.weight.strides[index] *= -phase.tap_step;
    run_phases(p, part, index + 1, context);
  }
}

void input_gradient_by_phases(const GeneralParams& p, const Volume& dy, const Volume& dx,
                              Context& context) {
  const bool covers_dx = dy && std::ranges::all_of(p.axes, [](const Axis& a) {
                           return std::ssize(split_into_phases(a)) == lesser(a.stride, a.in);
                         });
  if (!covers_dx) {
    const int64_t count = p.in_pixels() * p.batch * p.groups * p.in_channels;
    generic::fill_zeros(dx.data, count * size_of(p.dtype), context);
  }
  GeneralParams q = p;
  q.x = dy, q.y = dx, q.bias = {};
  std::swap(q.in_channels, q.out_channels);
  std::swap(q.weight.in_stride, q.weight.out_stride);
  if (dy) run_phases(p, q, 0, context);
}

}  // namespace

void general_forward(const GeneralParams& p, Context& context) {
  if (!p.y) return;
  is_depthwise_1d(p) ? depthwise_forward(as_1d(p), context) : run_forward(p, context);
}

void general_backward(const GeneralParams& p, const GeneralGrads& g, Context& context) {
  if (is_depthwise_1d(p)) return backward_1d(p, g, context);
  const Family family = choose_family(p, g, context);
  Volume dy = g.dy;
  if (family == Family::kGemm) {
    const gemm::GradientRows rows = gemm::Gemm::gradient_rows(p, g.dy, context);
    if (g.dweight) gemm::Gemm::weight_gradient(p, g, rows.volume, context);
    if (!rows.padded) dy = rows.volume;
  } else if (family == Family::kDirect) {
    if (g.dweight) direct::Direct::weight_gradient(p, g, context);
  } else if (g.dweight || g.dbias) {
    generic::weight_gradient(p, g, context);
  }
  if (!g.dx) return;
  if (family == Family::kDirect && direct::Direct::has_input_gradient(p)) {
    return direct::Direct::input_gradient(p, g, context);
  }
  input_gradient_by_phases(p, dy, g.dx, context);
}

}  // namespace causal_conv::gpu
