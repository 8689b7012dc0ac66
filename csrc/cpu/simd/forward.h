// The forward pass: stage a tile's inputs, filter, activate, gate or add, and store.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/lookahead.h"
#include "cpu/simd/math.h"
#include "cpu/simd/state.h"

namespace causal_conv::cpu::CC_ISA {

class Forward {
 public:
  Forward(const DepthwiseParams& p, const Share& share)
      : p_(p),
        plan_(share.plan),
        filters_(p, Workspace{share}.filter(0)),
        lookahead_(share.plan, p.x, p.y, p.in_gate, p.out_gate, p.residual),
        inputs_(Workspace{share}.tile(0)),
        z_(Workspace{share}.tile(1)),
        spare_(Workspace{share}.tile(2)) {}

  void run_item(int64_t item) {
    const Strip block = block_of(plan_, p_.dim, item);
    filters_.load(block);
    for_each_run(p_, plan_, item / plan_.blocks, [&](const Run& run) {
      const auto tile = [&](const Strip& strip, int64_t t, int tokens) {
        run_tile(run, strip, t, tokens);
      };
      for_each_tile(plan_, block, run.begin, run.end, tile);
    });
  }

 private:
  void run_tile(const Run& run, const Strip& strip, int64_t t, int tokens) {
    if (run.live) {
      filters_.apply(strip, z_, tokens, stage_inputs(p_, run, strip, inputs_, t, tokens, spare_));
    } else {
      strip.clear(z_, tokens);
    }
    if (is_single_step(p_)) store_state(p_, run.sequence, strip, inputs_, spare_);
    if (!run.live) return strip.store(p_.y, run.row, t, tokens, z_);

    lookahead_.aim_after(strip, run.row, t, tokens, run.begin, run.end);
    if (p_.activation != Activation::kNone) {
      // Straight into `y`, the stores hide behind the arithmetic. With rounding that is no gain.
      const Lines lines = strip.lines(p_.y, tokens);
      if (!p_.residual && p_.y.dtype == kDTypeOf<Real> && lines.has_whole_vectors()) {
        return activate_into(p_.y.at<Real>(run.row, strip.channel, t), lines);
      }
      activate_into(z_, strip.flat(tokens));
    }
    lookahead_.fetch_all();
    if (const Fusion fusion = fusion_of(p_); fusion != Fusion::kNone) {
      strip.load(spare_, side_input(p_, fusion), run.row, t, tokens);
      // The activation has had a pass of its own.
      const auto finish = [fusion](Vector y, Vector side) {
        return epilogue<Math, Group<1>>(fusion, Activation::kNone, {y}, {side})[0];
      };
      strip.map(z_, tokens, finish, z_, spare_);
    }
    strip.store(p_.y, run.row, t, tokens, z_);
  }

  CC_FLATTEN void activate_into(Real* y, const Lines lines) {
    const Real* z = z_;
    with_activation(p_.activation, [&](auto activation) {
      lookahead_.sweep(lines.count, lines.length, [&]<class G>(Tag<G>, int64_t line, int i) {
        activate<Math>(activation, G::load(z + line * lines.pitch + i))
            .store(y + line * lines.line_stride + i);
      });
    });
  }

  const DepthwiseParams& p_;
  const Plan& plan_;
  Filters filters_;
  Lookahead lookahead_;
  Real *inputs_, *z_, *spare_;
};

inline void forward(const DepthwiseParams& p, const Share& share) {
  Forward kernel(p, share);
  for (int64_t item = share.begin; item < share.end; ++item) kernel.run_item(item);
}

}  // namespace causal_conv::cpu::CC_ISA
