// Dynamic convolution. The filters of a tile's tokens are staged once, a row for each tap, and then
// serve every channel of their head.
#pragma once

#include "core/dynamic_params.h"
#include "cpu/simd/sums.h"
#include "cpu/simd/walk.h"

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
    for_each_stretch(item, [&](int row, int64_t t, int tokens) {
      read(filters_, p_.weight.first_tap, row, head, t, tap_lines(p_.weight, tokens));
      for_each_strip(head, [&](const Strip& strip) {
        if (p_.bias) strip.load(bias_, p_.bias, 0, 0, 1);
        stage(strip, x_, p_.x, row, t - p_.pad_left, tokens, p_.seqlen);
        apply_filters(strip, tokens, p_.bias ? bias_ : nullptr, x_);
        strip.store(p_.y, row, t, tokens, result_);
      });
    });
  }

  void backward_item(const DynamicGrads& g, int64_t item, Real* partial_sums) {
    const int head = static_cast<int>(item % plan_.blocks);
    const int lead = p_.width - 1 - p_.pad_left;
    Real* dbias = partial_sums ? partial_sums + item / plan_.blocks * p_.dim : nullptr;
    if (dbias) clear(dbias + head * p_.channels_per_head, p_.channels_per_head);
    for_each_stretch(item, [&](int row, int64_t t, int tokens) {
      const int outputs = clamp<int64_t>(p_.out_len - t, 0, tokens);
      load_transposed_filters(row, head, t - lead, tokens);
      clear(dfilters_, int64_t{p_.width} * tap_pitch_);
      for_each_strip(head, [&](const Strip& strip) {
        stage(strip, dy_, g.dy, row, t - lead, tokens, p_.out_len);
        apply_filters(strip, tokens, nullptr, dy_);
        strip.store(g.dx, row, t, tokens, result_);
        if (outputs == 0) return;
        const Real* dy = dy_ + strip.size(lead);
        stage(strip, x_, p_.x, row, t - p_.pad_left, outputs, p_.seqlen);
        add_filter_gradients(strip, dy, outputs);
        if (!dbias) return;
        strip.clear(bias_, 1);
        add_totals(strip, bias_, dy, outputs);
        for (int c = 0; c < strip.channels; ++c) dbias[strip.channel + c] += bias_[c];
      });
      if (outputs == 0) return;
      write(g.dweight.first_tap, row, head, t, dfilters_, tap_lines(g.dweight, outputs));
    });
  }

 private:
  // Calls `body(row, t, tokens)` for the item's span, as many tokens at a time as a tile holds.
  template <class F>
  CC_INLINE void for_each_stretch(int64_t item, F body) const {
    for_each_row(plan_, item / plan_.blocks, [&](int row, int begin, int end) {
      for (int64_t t = begin; t < end; t += plan_.tile_tokens) {
        body(row, t, static_cast<int>(lesser<int64_t>(plan_.tile_tokens, end - t)));
      }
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

  // `tokens` windows, the first of them at `t`, of a tensor that has `length` tokens.
  void stage(const Strip& strip, Real* tile, const View& view, int row, int64_t t, int tokens,
             int length) const {
    fill_within(strip, tile, t, tokens + p_.width - 1, 0, length,
                [&](Real* to, int64_t from, int count) { strip.load(to, view, row, from, count); });
  }

  // The filters that make dx from windows of dy, the first at `t`: the output at place j of an
  // input's window read that input with its tap width - 1 - j.
  void load_transposed_filters(int row, int head, int64_t t, int tokens) {
    const Strip strip = Strip::of_one(head);
    for (int j = 0; j < p_.width; ++j) {
      fill_within(strip, filters_ + int64_t{j} * tap_pitch_, t + j, tokens, 0, p_.out_len,
                  [&](Real* to, int64_t from, int count) {
                    strip.load(to, p_.weight.tap(p_.width - 1 - j), row, from, count);
                  });
    }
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

}  // namespace causal_conv::cpu::CC_ISA
