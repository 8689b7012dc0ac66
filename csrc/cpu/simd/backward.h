// The backward pass. A tile stages dz, the gradient before the activation, for every output that
// reads its tokens. The reversed filter turns that into du. The dz of its own tokens, against the
// inputs that they read, is its share of the filter gradient.
#pragma once

#include "cpu/simd/lookahead.h"
#include "cpu/simd/math.h"
#include "cpu/simd/state.h"

namespace causal_conv::cpu::CC_ISA {

class Backward {
 public:
  Backward(const DepthwiseParams& p, const DepthwiseGrads& g, const Share& share)
      : p_(p),
        g_(g),
        plan_(share.plan),
        filters_(p, Workspace{share}.filter(0)),
        lookahead_(share.plan, p.x, g.dy, g.dx, p.in_gate, p.out_gate, g.din_gate, g.dout_gate),
        sums_(Workspace{share}.filter(1)),
        inputs_(Workspace{share}.tile(0)),
        dz_(Workspace{share}.tile(1)),
        result_(Workspace{share}.tile(2)),
        spare_(Workspace{share}.tile(3)) {}

  void run_item(int64_t item, Real* partial_sums) {
    const Strip block = block_of(plan_, p_.dim, item);
    const int64_t span = item / plan_.blocks;
    filters_.load(block);
    block.clear(sums_, p_.width + 1);
    for_each_run(p_, plan_, span, [&](const Run& run) {
      for_each_tile(plan_, block, run.begin, run.end,
                    [&](const Strip& strip, int64_t t, int tokens) {
                      run.live ? live_tile(run, block, strip, t, tokens)
                               : padding_tile(run, strip, t, tokens);
                    });
    });
    const View partial{partial_sums, int64_t{p_.width + 1} * p_.dim, 1, p_.dim, kDTypeOf<Real>};
    block.store(partial, span, 0, p_.width + 1, sums_);
  }

  // The columns of an initial state are inputs before the first token, and carry its id.
  void run_initial_item(int64_t item) {
    const Strip block = block_of(plan_, p_.dim, item);
    const Sequence s = sequence_at(p_, static_cast<int>(item / plan_.blocks));
    const Run run{s, s.row, s.begin, s.begin, true};
    const int columns = p_.states.initial_len;
    filters_.load(block);
    for_each_tile(plan_, block, 0, columns, [&](const Strip& strip, int64_t column, int count) {
      compute_du(run, strip, column - columns + s.begin, count);
      strip.store(g_.dinitial, s.index, column, count, result_);
    });
  }

 private:
  void padding_tile(const Run& run, const Strip& strip, int64_t t, int tokens) {
    strip.clear(result_, tokens);
    strip.store(g_.dx, run.row, t, tokens, result_);
    if (!p_.gated()) return;
    strip.store(g_.din_gate, run.row, t, tokens, result_);
    strip.store(g_.dout_gate, run.row, t, tokens, result_);
  }

  void live_tile(const Run& run, const Strip& block, const Strip& strip, int64_t t, int tokens) {
    // Where the two lengths differ, the last tiles have only inputs or only outputs.
    const int inputs = clamp<int64_t>(p_.seqlen - t, 0, tokens);
    const int outputs = clamp<int64_t>(p_.out_len - t, 0, tokens);
    staged_ = {};
    lookahead_.aim_after(strip, run.row, t, tokens, run.begin, run.end);
    if (inputs > 0) {
      compute_du(run, strip, t, inputs);
      if (p_.gated()) {
        store_gradient<prologue_gradient>(g_.dx, p_.in_gate, run, strip, t, inputs);
        store_gradient<prologue_gradient>(g_.din_gate, p_.x, run, strip, t, inputs);
      } else {
        strip.store(g_.dx, run.row, t, inputs, result_);
      }
    }
    lookahead_.fetch_all();
    if (outputs == 0) return;

    // As a rule, du has just needed these very outputs.
    if (t < staged_.t || t + outputs > staged_.t + staged_.tokens) {
      stage_dz(run, strip, dz_, t, outputs);
    }
    const int64_t offset = strip.size(t - staged_.t);
    const Real* dz = staged_.dz + offset;
    const Window window = staged_.inputs.tile
                              ? Window{staged_.inputs.tile + offset, staged_.inputs.step}
                              : stage_inputs(p_, run, strip, inputs_, t, outputs, spare_);
    Real* sums = sums_ + (strip.channel - block.channel);
    add_tap_gradients(strip, sums, block.pitch, p_.width, dz, outputs, window, spare_);
    if (g_.dbias) add_totals(strip, sums + block.size(p_.width), dz, outputs);
    if (p_.gated()) {
      filters_.apply(strip, result_, outputs, window);
      store_gradient<out_gate_gradient>(g_.dout_gate, g_.dy, run, strip, t, outputs);
    }
  }

  // Stores `kGradient(result_, factor)` in `to`.
  template <Vector kGradient(const Vector&, const Vector&)>
  void store_gradient(const View& to, const View& factor, const Run& run, const Strip& strip,
                      int64_t t, int tokens) {
    strip.load(spare_, factor, run.row, t, tokens);
    strip.map(spare_, tokens, [](Vector a, Vector b) { return kGradient(a, b); }, result_, spare_);
    strip.store(to, run.row, t, tokens, spare_);
  }

  // Leaves in `result_` the gradient of the inputs from `t` on.
  void compute_du(const Run& run, const Strip& strip, int64_t t, int tokens) {
    const Window window = stage_window(
        strip, dz_, t - p_.lead(), tokens, p_.width, p_.dilation,
        [&](Real* tile, int64_t from, int count) { stage_dz(run, strip, tile, from, count); });
    apply_filter(strip, result_, tokens, nullptr, filters_.taps(strip).reversed(), window);
    add_final_gradient(p_, g_.dfinal, run.sequence, strip, result_, t, tokens, spare_);
  }

  // dz of the outputs from `t` on, with zeros for those that cannot read the run.
  void stage_dz(const Run& run, const Strip& strip, Real* tile, int64_t t, int tokens) {
    const Sequence& s = run.sequence;
    const int end = p_.cu_seqlens ? s.end : p_.out_len;
    fill_within(strip, tile, t, tokens, s.begin, end, [&](Real* dz, int64_t first, int count) {
      staged_ = {first, count, dz, {}};
      if (p_.activation != Activation::kNone) {
        staged_.inputs = stage_inputs(p_, run, strip, inputs_, first, count, spare_);
        filters_.apply(strip, result_, count, staged_.inputs);
        // Straight from `dy` where that can be, so that the loads hide behind the arithmetic.
        const Lines lines = strip.lines(g_.dy, count);
        const auto direct = [&]<class T>(Tag<T>) {
          differentiate(dz, g_.dy.at<T>(run.row, strip.channel, first), lines);
        };
        if (!lines.has_whole_vectors() || !dispatch_packed(g_.dy.dtype, direct)) {
          strip.load(dz, g_.dy, run.row, first, count);
          differentiate(dz, dz, strip.flat(count));
        }
      } else {
        strip.load(dz, g_.dy, run.row, first, count);
        if (p_.gated()) {
          strip.load(spare_, p_.out_gate, run.row, first, count);
          const auto through_gate = [](Vector gate, Vector dy) {
            return epilogue_gradient<Math, Group<1>>(Fusion::kGate, Activation::kNone, {}, {gate},
                                                     {dy})[0];
          };
          strip.map(dz, count, through_gate, spare_, dz);
        }
      }
      mask_other_ids(p_, run, strip, dz, first, count);
    });
  }

  // Takes `dy` back through the activation of the z in `result_`.
  template <class T>
  CC_FLATTEN void differentiate(Real* dz, const T* dy, const Lines lines) {
    const Real* z = result_;
    with_activation(p_.activation, [&](auto activation) {
      lookahead_.sweep(lines.count, lines.length, [&]<class G>(Tag<G>, int64_t line, int i) {
        const int64_t at = line * lines.pitch + i;
        activation_gradient<Math>(activation, G::load(z + at),
                                  G::load(dy + line * lines.line_stride + i))
            .store(dz + at);
      });
    });
  }

  const DepthwiseParams& p_;
  const DepthwiseGrads& g_;
  const Plan& plan_;
  Filters filters_;
  Lookahead lookahead_;
  Real* sums_;  // the item's filter gradient, laid out like `filters_`
  Real *inputs_, *dz_, *result_, *spare_;

  // The outputs that `stage_dz` did last, and their inputs if an activation needed them.
  struct {
    int64_t t;
    int tokens;
    const Real* dz;
    Window inputs;
  } staged_ = {};
};

inline void backward(const DepthwiseParams& p, const DepthwiseGrads& g, void* partial_sums,
                     const Share& share) {
  Backward kernel(p, g, share);
  for (int64_t item = share.begin; item < share.end; ++item) {
    kernel.run_item(item, static_cast<Real*>(partial_sums));
  }
}

inline void initial_gradients(const DepthwiseParams& p, const DepthwiseGrads& g,
                              const Share& share) {
  Backward kernel(p, g, share);
  for (int64_t item = share.begin; item < share.end; ++item) kernel.run_initial_item(item);
}

}  // namespace causal_conv::cpu::CC_ISA
