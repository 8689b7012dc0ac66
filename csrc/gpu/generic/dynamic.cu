// Dynamic convolution by its definition (core/dynamic_formula.h), for any call.
//
// Grid:    a thread for each element of the result, or of a gradient.
// Thread:  sums that element's terms straight from global memory.
#include "core/dynamic_formula.h"
#include "gpu/device/grid_stride.cuh"
#include "gpu/generic/family.cuh"

namespace causal_conv::gpu::generic {
namespace {

template <class Real>
__global__ void outputs_kernel(CC_PARAM DynamicParams p, CC_PARAM Box box) {
  box.for_each([&](int row, int c, int64_t t) {
    const Sequence s = sequence_of(p, row, static_cast<int>(t));
    store_any<Math>(p.y, row, c, t, DynamicFormula<Math, Real>{p}.output(s, c, t));
  });
}

template <class Real>
__global__ void dx_kernel(CC_PARAM DynamicParams p, CC_PARAM DynamicGrads g, CC_PARAM Box box) {
  box.for_each([&](int row, int c, int64_t t) {
    const Sequence s = sequence_of(p, row, static_cast<int>(t));
    store_any<Math>(g.dx, row, c, t, DynamicFormula<Math, Real>{p}.dx(g, s, c, t));
  });
}

template <class Real>
__global__ void dinitial_kernel(CC_PARAM DynamicParams p, CC_PARAM DynamicGrads g,
                                CC_PARAM Box box) {
  box.for_each([&](int index, int c, int64_t column) {
    const Sequence s = sequence_at(p, index);
    const int64_t from = column - p.states.initial_len + s.begin;
    const Real sum = DynamicFormula<Math, Real>{p}.input_gradient(g, s, c, from);
    store_any<Math>(g.dinitial, index, c, column, sum);
  });
}

// The box's positions are the taps of one token after another.
template <class Real>
__global__ void dweight_kernel(CC_PARAM DynamicParams p, CC_PARAM DynamicGrads g,
                               CC_PARAM Box box) {
  box.for_each([&](int row, int head, int64_t position) {
    const int64_t t = position / p.width;
    const int tap = static_cast<int>(position - t * p.width);
    const Sequence s = sequence_of(p, row, static_cast<int>(t));
    const Real sum = DynamicFormula<Math, Real>{p}.dweight(g, s, head, tap, t);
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
    for (int64_t t = part; t < p.seqlen; t += box.positions) {
      const Real gradient = load_any<Math, Real>(dy, row, c, t);
      sum += is_padding(p, row, t) ? 0 : gradient;
    }
    sums.at(row * box.positions + part, 0, c) = sum;
  });
}

template <class Real>
PartialSums<Real> bias_sums(const DynamicParams& p, const View& dy, Context& context) {
  constexpr int kTokensOfPart = 64;
  const Box box{p.batch, p.dim, ceil_div(int64_t{p.seqlen}, kTokensOfPart), dy.time_stride != 1};
  const auto sums = PartialSums<Real>::allocate(box.rows * box.positions, 0, p.dim, context);
  launch(context, "generic_dynamic_dbias", dbias_kernel<Real>, grid_for_items(box.count()), p, dy,
         box, sums);
  return sums;
}

}  // namespace

void forward(const DynamicParams& p, Context& context) {
  dispatch_real(p.x.dtype, [&]<class Real>(Tag<Real>) {
    const Box box{p.batch, p.dim, p.seqlen, p.x.time_stride != 1};
    launch(context, "generic_dynamic_forward", outputs_kernel<Real>, grid_for_items(box.count()), p,
           box);
  });
}

void bias_gradient(const DynamicParams& p, const DynamicGrads& g, Context& context) {
  dispatch_real(p.x.dtype, [&]<class Real>(Tag<Real>) {
    bias_sums<Real>(p, g.dy, context).reduce({}, g.dbias, 1, context);
  });
}

void initial_gradient(const DynamicParams& p, const DynamicGrads& g, Context& context) {
  dispatch_real(p.x.dtype, [&]<class Real>(Tag<Real>) {
    const Box box{p.sequences, p.dim, p.states.initial_len};
    launch(context, "generic_dynamic_dinitial", dinitial_kernel<Real>, grid_for_items(box.count()),
           p, g, box);
  });
}

void backward(const DynamicParams& p, const DynamicGrads& g, Context& context) {
  dispatch_real(p.x.dtype, [&]<class Real>(Tag<Real>) {
    const Box tokens{p.batch, p.dim, p.seqlen, p.x.time_stride != 1};
    launch(context, "generic_dynamic_dx", dx_kernel<Real>, grid_for_items(tokens.count()), p, g,
           tokens);
    const Box taps{p.batch, p.heads, int64_t{p.seqlen} * p.width, false};
    launch(context, "generic_dynamic_dweight", dweight_kernel<Real>, grid_for_items(taps.count()),
           p, g, taps);
  });
}

}  // namespace causal_conv::gpu::generic
