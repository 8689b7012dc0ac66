// Dynamic convolution. The filters of a tile's tokens are staged once, a row for each tap, and then
// serve every channel of their head.
#pragma once

#include "core/dynamic_params.h"
#include "cpu/simd/state.h"

namespace causal_conv::cpu::CC_ISA {

class Dynamic {
 public:
  Dynamic(const DynamicParams& p, const Share& share)
      : p_(p),
        plan_(share.plan),
        tap_pitch_(round_up(plan_.tile_tokens, kLaneGroup)),
        filters_(Workspace{share}.filter(0)),
        dfilters_(Workspace{share}.filter(1)),
        x_(Workspace{share}.tile(0)),
        dy_(Workspace{share}.tile(1)),
        result_(Workspace{share}.tile(2)),
        bias_(Workspace{share}.tile(3)) {}

  void forward_item(int64_t item) {
    const int head = static_cast<int>(item % plan_.blocks);
    for_each_stretch(item, [&](const Run& run, int64_t t, int tokens) {
      if (!run.live) return store_zeros(p_.y, run, head, t, tokens);
      read(filters_, p_.weight.first_tap, run.row, head, t, tap_lines(p_.weight, tokens));
      for_each_strip(head, [&](const Strip& strip) {
        if (p_.bias) strip.load(bias_, p_.bias, 0, 0, 1);
        stage_inputs(run, strip, t, tokens);
        apply_filters(strip, tokens, p_.bias ? bias_ : nullptr, x_);
        strip.store(p_.y, run.row, t, tokens, result_);
      });
    });
  }

  void backward_item(const DynamicGrads& g, int64_t item, Real* partial_sums) {
    const int head = static_cast<int>(item % plan_.blocks);
    Real* dbias = partial_sums ? partial_sums + item / plan_.blocks * p_.dim : nullptr;
    if (dbias) clear(dbias + head * p_.channels_per_head, p_.channels_per_head);
    for_each_stretch(item, [&](const Run& run, int64_t t, int tokens) {
      clear(dfilters_, int64_t{p_.width} * tap_pitch_);
      const auto finish = [&](const Strip& strip) {
        strip.store(g.dx, run.row, t, tokens, result_);
        const Real* dy = dy_ + strip.size(p_.lead());
        stage_inputs(run, strip, t, tokens);
        add_filter_gradients(strip, dy, tokens);
        if (!dbias) return;
        strip.clear(bias_, 1);
        add_totals(strip, bias_, dy, tokens);
        for (int c = 0; c < strip.channels; ++c) dbias[strip.channel + c] += bias_[c];
      };
      run.live ? input_gradients(g, run, head, t, tokens, finish)
               : store_zeros(g.dx, run, head, t, tokens);
      write(g.dweight.first_tap, run.row, head, t, dfilters_, tap_lines(g.dweight, tokens));
    });
  }

  // The columns of an initial state are inputs before the first token, and carry its id.
  void initial_item(const DynamicGrads& g, int64_t item) {
    const int head = static_cast<int>(item % plan_.blocks), columns = p_.states.initial_len;
    const Sequence s = sequence_at(p_, static_cast<int>(item / plan_.blocks));
    const Run run{s, s.row, s.begin, s.begin, true};
    for (int64_t column = 0; column < columns; column += plan_.tile_tokens) {
      const int count = lesser<int64_t>(plan_.tile_tokens, columns - column);
      input_gradients(g, run, head, column - columns + s.begin, count, [&](const Strip& strip) {
        strip.store(g.dinitial, s.index, column, count, result_);
      });
    }
  }

 private:
  // Calls `body(run, t, tokens)` for the item's span, as many tokens at a time as a tile holds.
  template <class F>
  CC_INLINE void for_each_stretch(int64_t item, F body) const {
    for_each_run(p_, plan_, item / plan_.blocks, [&](const Run& run) {
      for (int64_t t = run.begin; t < run.end; t += plan_.tile_tokens)
        body(run, t, static_cast<int>(lesser<int64_t>(plan_.tile_tokens, run.end - t)));
    });
  }

  template <class F>
  CC_INLINE void for_each_strip(int head, F body) const {
    const int end = (head + 1) * p_.channels_per_head;
    for (int c = head * p_.channels_per_head; c < end;) {
      const Strip strip =
          plan_.along_time ? Strip::of_one(c) : Strip::of_many(c, lesser(plan_.block, end - c));
      body(strip);
      c += strip.channels;
    }
  }

  Lines tap_lines(const TokenFilters& filters, int tokens) const {
    return {tokens, filters.first_tap.time_stride, p_.width, filters.tap_stride, tap_pitch_};
  }

  void store_zeros(const View& to, const Run& run, int head, int64_t t, int tokens) {
    for_each_strip(head, [&](const Strip& strip) {
      strip.clear(result_, tokens);
      strip.store(to, run.row, t, tokens, result_);
    });
  }

  // Stages in `x_` all that the run's outputs from `t` on read.
  void stage_inputs(const Run& run, const Strip& strip, int64_t t, int tokens) {
    fill_inputs(p_, run, strip, x_, t - p_.pad_left, tokens + p_.history(),
                [&](Real* to, int64_t from, int n) { strip.load(to, p_.x, run.row, from, n); });
  }

  // What `view` holds for the outputs from `t` on, with zeros for those that cannot read the run.
  void stage_readers(const Run& run, const Strip& strip, Real* tile, const View& view, int64_t t,
                     int tokens) const {
    const Sequence& s = run.sequence;
    fill_within(strip, tile, t, tokens, s.begin, s.end, [&](Real* to, int64_t from, int count) {
      strip.load(to, view, run.row, from, count);
      mask_other_ids(p_, run, strip, to, from, count);
    });
  }

  // Calls `finish(strip)` for each strip, with the gradient of its inputs from `t` on in `result_`.
  template <class F>
  CC_INLINE void input_gradients(const DynamicGrads& g, const Run& run, int head, int64_t t,
                                 int tokens, F finish) {
    // The output at place j of an input's window read that input with its tap width - 1 - j.
    const int64_t first = t - p_.lead();
    for (int j = 0; j < p_.width; ++j) {
      stage_readers(run, Strip::of_one(head), filters_ + int64_t{j} * tap_pitch_,
                    p_.weight.tap(p_.width - 1 - j), first + j, tokens);
    }
    for_each_strip(head, [&](const Strip& strip) {
      stage_readers(run, strip, dy_, g.dy, first, tokens + p_.history());
      apply_filters(strip, tokens, nullptr, dy_);
      add_final_gradient(p_, g.dfinal, run.sequence, strip, result_, t, tokens, x_);
      finish(strip);
    });
  }

  void apply_filters(const Strip& strip, int tokens, const Real* bias, const Real* tile) {
    const Real* filters = filters_;
    const int64_t tap_pitch = tap_pitch_;
    if (strip.along_time()) {
      const Vector start = splat(bias ? *bias : 0);
      const auto tap = [&](int k, int64_t i) { return load(filters + k * tap_pitch + i); };
      return sum_line(result_, tokens, [&](int) { return start; }, tap, p_.width, tile, 1);
    }
    const auto start = [&](int c) { return bias ? load(bias + c) : Vector{}; };
    for (int i = 0; i < tokens; ++i) {
      const auto tap = [&](int k, int64_t) { return splat(filters[k * tap_pitch + i]); };
      sum_line(result_ + strip.size(i), strip.pitch, start, tap, p_.width, tile + strip.size(i),
               strip.pitch);
    }
  }

  void add_filter_gradients(const Strip& strip, const Real* dy, int tokens) {
    if (strip.along_time()) {
      for (int k = 0; k < p_.width; ++k) {
        Real* sums = dfilters_ + int64_t{k} * tap_pitch_;
        const auto add = [](Vector a, Vector b, Vector sum) { return multiply_add(a, b, sum); };
        strip.map(sums, tokens, add, dy, x_ + k, sums);
      }
      return;
    }
    for (int i = 0; i < tokens; ++i) {
      add_dot_products(dfilters_ + i, tap_pitch_, p_.width, dy + strip.size(i), x_ + strip.size(i),
                       strip.pitch, strip.channels);
    }
  }

  static void clear(Real* values, int64_t count) {
    __builtin_memset(values, 0, count * sizeof(Real));
  }

  const DynamicParams& p_;
  const Plan& plan_;
  const int tap_pitch_;
  Real *filters_, *dfilters_;
  Real *x_, *dy_, *result_, *bias_;
};

inline void dynamic_forward(const DynamicParams& p, const Share& share) {
  Dynamic kernel(p, share);
  for (int64_t item = share.begin; item < share.end; ++item) kernel.forward_item(item);
}

inline void dynamic_backward(const DynamicParams& p, const DynamicGrads& g, void* partial_sums,
                             const Share& share) {
  Dynamic kernel(p, share);
  for (int64_t item = share.begin; item < share.end; ++item) {
    kernel.backward_item(g, item, static_cast<Real*>(partial_sums));
  }
}

inline void dynamic_initial_gradients(const DynamicParams& p, const DynamicGrads& g,
                                      const Share& share) {
  Dynamic kernel(p, share);
  for (int64_t item = share.begin; item < share.end; ++item) kernel.initial_item(g, item);
}

}  // namespace causal_conv::cpu::CC_ISA
