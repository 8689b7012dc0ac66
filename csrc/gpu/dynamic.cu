// Chooses the kernels of dynamic convolution. Those here take any call, a thread an element.
#include "core/backends.h"
#include "core/dynamic_formula.h"
#include "gpu/dynamic_tiled.cuh"
#include "gpu/grid_stride.cuh"
#include "gpu/math.cuh"
#include "gpu/partial_sums.cuh"

namespace causal_conv::gpu {
namespace {

template <class Real>
__global__ void outputs_kernel(CC_PARAM DynamicParams p, CC_PARAM Box box) {
  box.for_each([&](int row, int c, int64_t t) {
    store_any<Math>(p.y, row, c, t, DynamicFormula<Math, Real>{p}.output(row, c, t));
  });
}

template <class Real>
__global__ void dx_kernel(CC_PARAM DynamicParams p, CC_PARAM DynamicGrads g, CC_PARAM Box box) {
  box.for_each([&](int row, int c, int64_t t) {
    store_any<Math>(g.dx, row, c, t, DynamicFormula<Math, Real>{p}.dx(g.dy, row, c, t));
  });
}

// The box's positions are the taps of one token after another.
template <class Real>
__global__ void dweight_kernel(CC_PARAM DynamicParams p, CC_PARAM DynamicGrads g,
                               CC_PARAM Box box) {
  box.for_each([&](int row, int head, int64_t position) {
    const int64_t t = position / p.width;
    const int tap = static_cast<int>(position - t * p.width);
    const Real sum = DynamicFormula<Math, Real>{p}.dweight(g.dy, row, head, tap, t);
    store_any<Math>(g.dweight.tap(tap), row, head, t, sum);
  });
}

// The box's positions are the parts. Each takes every `parts`-th token.
template <class Real>
__global__ void dbias_kernel(CC_PARAM DynamicParams p, CC_PARAM View dy, CC_PARAM Box box,
                             CC_PARAM PartialSums<Real> sums) {
  box.for_each([&](int row, int c, int64_t part) {
    Real sum = 0;
#pragma unroll 4
    for (int64_t t = part; t < p.out_len; t += box.positions)
      sum += load_any<Math, Real>(dy, row, c, t);
    sums.at(row * box.positions + part, 0, c) = sum;
  });
}

template <class Real>
PartialSums<Real> plain_dbias(const DynamicParams& p, const View& dy, Context& context) {
  constexpr int kTokensOfPart = 64;
  const Box box{p.batch, p.dim, ceil_div(int64_t{p.out_len}, kTokensOfPart), dy.time_stride != 1};
  const auto sums = PartialSums<Real>::allocate(box.rows * box.positions, 0, p.dim, context);
  launch(context, "plain_dynamic_dbias", dbias_kernel<Real>, grid_for_items(box.count()), p, dy,
         box, sums);
  return sums;
}

}  // namespace

void dynamic_forward(const DynamicParams& p, Context& context) {
  if (tiled_dynamic_serves(p, {})) return tiled_dynamic_forward(p, context);
  dispatch_real(p.x.dtype, [&]<class Real>(Tag<Real>) {
    const Box box{p.batch, p.dim, p.out_len, p.x.time_stride != 1};
    launch(context, "plain_dynamic_forward", outputs_kernel<Real>, grid_for_items(box.count()), p,
           box);
  });
}

void dynamic_backward(const DynamicParams& p, const DynamicGrads& g, Context& context) {
  if (tiled_dynamic_serves(p, g)) {
    if (g.dbias) tiled_dynamic_dbias(p, g.dy, context).reduce({}, g.dbias, 1, context);
    return tiled_dynamic_backward(p, g, context);
  }
  dispatch_real(p.x.dtype, [&]<class Real>(Tag<Real>) {
    if (g.dbias) plain_dbias<Real>(p, g.dy, context).reduce({}, g.dbias, 1, context);
    const Box tokens{p.batch, p.dim, p.seqlen, p.x.time_stride != 1};
    launch(context, "plain_dynamic_dx", dx_kernel<Real>, grid_for_items(tokens.count()), p, g,
           tokens);
    const Box taps{p.batch, p.heads, int64_t{p.out_len} * p.width, false};
    launch(context, "plain_dynamic_dweight", dweight_kernel<Real>, grid_for_items(taps.count()), p,
           g, taps);
  });
}

}  // namespace causal_conv::gpu
