// The forward pass: stage a tile's inputs, filter, activate, gate or add, and store.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/lookahead.h"
#include "cpu/simd/math.h"
#include "cpu/simd/state.h"

namespace causal_conv::cpu::CC_BUILD {

class Forward {
 public:
  Forward(const Conv1dParams& p, const Share& share)
      : p_(p),
        plan_(share.plan),
        filters_(p, Workspace{share}.filter(0)),
        lookahead_(share.plan, p.x, p.y, p.in_gate, p.out_gate, p.residual),
        inputs_(Workspace{share}.tile(0)),
        y_(Workspace{share}.tile(1)),
        spare_(Workspace{share}.tile(2)) {}

  void run_item(int64_t item) {
    const Strip block = block_of(plan_, p_.dim, item);
    filters_.load(block);
    for_each_run(p_, plan_, item / plan_.blocks, [&](const Run& run) {
      for_each_tile(plan_, block, run.begin, run.end,
                    [&](const Strip& strip, int64_t t, int tokens) {
                      run.live ? compute(run, strip, t, tokens) : strip.clear(y_, tokens);
                      if (is_step(p_)) store_state(p_, run.sequence, strip, inputs_, spare_);
                      strip.store(p_.y, run.row, t, tokens, y_);
                    });
    });
  }

 private:
  void compute(const Run& run, const Strip& strip, int64_t t, int tokens) {
    filters_.apply(strip, y_, tokens, stage_inputs(p_, run, strip, inputs_, t, tokens, spare_));
    lookahead_.aim_after(strip, run.row, t, tokens, run.begin, run.end);
    if (const Activation activation = p_.activation; activation != Activation::kNone) {
      lookahead_.map(
          strip, y_, tokens, [=](Vector z) { return activate<Math>(activation, z); }, y_);
    }
    lookahead_.fetch_all();
    if (p_.gated()) {
      strip.load(spare_, p_.out_gate, run.row, t, tokens);
      strip.multiply(y_, spare_, tokens);
    } else if (p_.residual) {
      strip.load(spare_, p_.residual, run.row, t, tokens);
      strip.add(y_, spare_, tokens);
    }
  }

  const Conv1dParams& p_;
  const Plan& plan_;
  Filters filters_;
  Lookahead lookahead_;
  Real *inputs_, *y_, *spare_;
};

inline void forward(const Conv1dParams& p, const Share& share) {
  Forward kernel(p, share);
  for (int64_t item = share.begin; item < share.end; ++item) kernel.run_item(item);
}

}  // namespace causal_conv::cpu::CC_BUILD
