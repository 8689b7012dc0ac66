// The formulas of core/ on torch's threads.
#include <cmath>

#include "core/backends.h"
#include "core/gradient_formula.h"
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
  template <class Real>
  static Real sigmoid(Real z) {
    return 1 / (1 + std::exp(-z));
  }
};

// A thread takes whole channels, so no result depends on the number of threads.
template <class F>
void for_each_channel(const Conv1dParams& p, const char* kernel, Context& context, F body) {
  if (!context.announce(kernel)) return;
  const int64_t work = greater<int64_t>(int64_t{p.batch} * p.seqlen * p.width, 1);
  context.parallel_for(p.dim, ceil_div(int64_t{1} << 15, work), [&](int64_t begin, int64_t end) {
    for (int64_t c = begin; c < end; ++c) body(static_cast<int>(c));
  });
}

template <class F>
void for_each_token(const Conv1dParams& p, int length, F body) {
  for (int row = 0; row < p.batch; ++row) {
    for (int t = 0; t < length; ++t) body(sequence_of(p, row, t), row, t);
  }
}

}  // namespace

void conv1d_forward(const Conv1dParams& p, Context& context) {
  dispatch_real(p.x.dtype, [&]<class Real>(Tag<Real>) {
    const Formula<Math, Real> formula{p};
    for_each_channel(p, "cpu_forward", context, [&](int c) {
      if (p.seqlen == 1 && !p.cu_seqlens) {
        for (int index = 0; index < p.sequences; ++index) formula.step(sequence_at(p, index), c);
        return;
      }
      for_each_token(p, p.out_len, [&](const Sequence& s, int row, int t) {
        formula.store(p.y, row, c, t, formula.output(s, c, t));
      });
      for (int index = 0; index < p.sequences; ++index)
        formula.store_state(sequence_at(p, index), c);
    });
  });
}

void conv1d_backward(const Conv1dParams& p, const Conv1dGrads& g, Context& context) {
  dispatch_real(p.x.dtype, [&]<class Real>(Tag<Real>) {
    const GradientFormula<Math, Real> formula{p, g};
    for_each_channel(p, "cpu_backward", context, [&](int c) {
      for_each_token(p, p.seqlen,
                     [&](const Sequence& s, int row, int t) { formula.store_token(s, row, c, t); });
      for (int index = 0; index < p.sequences; ++index) {
        for (int column = 0; column < p.states.initial_len; ++column) {
          formula.store_initial(sequence_at(p, index), c, column);
        }
      }
      for (int tap = 0; tap < p.width + bool(g.dbias); ++tap) {
        // A shared filter is summed by its first channel.
        const int sharers = tap == p.width ? 1 : p.channels_per_filter;
        if (c % sharers != 0) continue;
        double sum = 0;
        for (int channel = c; channel < c + sharers; ++channel) {
          for_each_token(p, p.out_len, [&](const Sequence& s, int, int t) {
            sum += formula.add_filter_share(0, s, channel, t, tap);
          });
        }
        store_any<Math>(tap == p.width ? g.dbias : g.dweight, 0, c / sharers, tap % p.width, sum);
      }
    });
  });
}

}  // namespace causal_conv::cpu
