// The formulas of dynamic convolution on torch's threads.
#include "core/backends.h"
#include "core/dynamic_formula.h"
#include "core/portable_half.h"

namespace causal_conv::cpu {
namespace {

struct Math {
  static float widen(Half value) { return portable::widen(value); }
  static float widen(BFloat16 value) { return portable::widen(value); }
  static Half to_half(float value) { return portable::to_half(value); }
  static BFloat16 to_bfloat16(float value) { return portable::to_bfloat16(value); }

  template <class Real>
  static Real fma(Real a, Real b, Real c) {
    return a * b + c;
  }
};

// Calls `body(line, row, t)`. A thread takes whole lines, so no result depends on their number.
template <class F>
void for_each_token(const DynamicParams& p, int lines, int length, Context& context, F body) {
  const int64_t work = greater<int64_t>(int64_t{p.batch} * length * p.width, 1);
  context.parallel_for(lines, ceil_div(int64_t{1} << 15, work), [&](int64_t begin, int64_t end) {
    for (int line = static_cast<int>(begin); line < end; ++line) {
      for (int row = 0; row < p.batch; ++row) {
        for (int t = 0; t < length; ++t) body(line, row, t);
      }
    }
  });
}

}  // namespace

void dynamic_forward(const DynamicParams& p, Context& context) {
  if (!context.announce("cpu_dynamic_forward")) return;
  dispatch_real(p.x.dtype, [&]<class Real>(Tag<Real>) {
    const DynamicFormula<Math, Real> formula{p};
    for_each_token(p, p.dim, p.out_len, context, [&](int c, int row, int t) {
      store_any<Math>(p.y, row, c, t, formula.output(row, c, t));
    });
  });
}

void dynamic_backward(const DynamicParams& p, const DynamicGrads& g, Context& context) {
  if (!context.announce("cpu_dynamic_backward")) return;
  dispatch_real(p.x.dtype, [&]<class Real>(Tag<Real>) {
    const DynamicFormula<Math, Real> formula{p};
    for_each_token(p, p.dim, p.seqlen, context, [&](int c, int row, int t) {
      store_any<Math>(g.dx, row, c, t, formula.dx(g.dy, row, c, t));
    });
    for_each_token(p, p.heads, p.out_len, context, [&](int head, int row, int t) {
      for (int tap = 0; tap < p.width; ++tap) {
        store_any<Math>(g.dweight.tap(tap), row, head, t, formula.dweight(g.dy, row, head, tap, t));
      }
    });
    for (int c = 0; g.dbias && c < p.dim; ++c) {
      double sum = 0;
      for (int row = 0; row < p.batch; ++row) {
        for (int t = 0; t < p.out_len; ++t) sum += formula.load(g.dy, row, c, t);
      }
      store_any<Math>(g.dbias, 0, c, 0, sum);
    }
  });
}

}  // namespace causal_conv::cpu
