// Holds the CPU kernels to the per-element formulas of core/, in fp64, on every instruction set
// that the processor runs. Prints the sets, and exits with 1 at the first wrong element.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <random>
#include <vector>

#include "core/backends.h"
#include "core/depthwise_gradient.h"
#include "core/dynamic_formula.h"
#include "cpu/instruction_set.h"
#include "cpu/scalar.h"

namespace causal_conv {
namespace {

struct Exact : cpu::Scalar {
  static double fma(double a, double b, double c) { return a * b + c; }
  static double sigmoid(double z) { return 1 / (1 + std::exp(-z)); }
};

struct Tensor : View {
  int rows, channels, length;

  template <class F>
  void for_each(F body) const {
    for (int row = 0; row < rows; ++row) {
      for (int c = 0; c < channels; ++c) {
        for (int t = 0; t < length; ++t) body(row, c, t);
      }
    }
  }
};

// One call's memory. Each tensor is an allocation of its exact size, for a sanitizer to guard.
class Case final : public Context {
 public:
  Case(DType dtype, bool channel_last, int dim, int seqlen, int width)
      : dtype_(dtype), channel_last_(channel_last), dim_(dim), seqlen_(seqlen), width_(width) {}

  void check_conv1d(bool gated) {
    DepthwiseParams p;
    p.batch = p.sequences = p.states.slots = kBatch;
    p.dim = dim_, p.seqlen = p.out_len = seqlen_, p.width = width_, p.pad_left = p.history();
    p.x = tokens(), p.weight = random(1, dim_, width_, false), p.bias = random(1, dim_, 1, false);
    if (gated) {
      p.in_gate = tokens(), p.out_gate = tokens();
    } else {
      p.activation = Activation::kSilu, p.residual = tokens();
    }
    const Tensor y = tokens(), final = random(kBatch, dim_, width_, channel_last_);
    p.y = y, p.states.final = final, p.states.initial = random(kBatch, dim_, width_, channel_last_);
    p.states.initial_len = p.states.final_len = width_;
    cpu::depthwise_forward(p, *this);
    const Formula<Exact, double> forward{p};
    expect("y", y,
           [&](int row, int c, int t) { return forward.output(sequence_at(p, row), c, t); });
    expect("final", final, [&](int row, int c, int column) {
      return forward.input(sequence_at(p, row), c, seqlen_ - width_ + column);
    });

    DepthwiseGrads g;
    const Tensor dx = tokens(), dweight = random(1, dim_, width_, false);
    g.dy = tokens(), g.dx = dx, g.dweight = dweight;
    if (gated) g.din_gate = tokens(), g.dout_gate = tokens();
    cpu::depthwise_backward(p, g, *this);
    const GradientFormula<Exact, double> backward{p, g};
    expect("dx", dx, [&](int row, int c, int t) {
      const double gate = gated ? forward.load(p.in_gate, row, c, t) : 1;
      return backward.du(sequence_at(p, row), c, t) * gate;
    });
    expect("dweight", dweight, [&](int, int c, int tap) {
      double sum = 0;
      for (int i = 0; i < kBatch * seqlen_; ++i) {
        sum = backward.add_filter_share(sum, sequence_at(p, i / seqlen_), c, i % seqlen_, tap);
      }
      return sum;
    });

    if (!gated) return;
    // The kernels index the output gate's gradient as an input, so they must refuse to look ahead.
    p.states = {}, p.pad_left = 0;
    try {
      cpu::depthwise_backward(p, g, *this);
    } catch (const UnbuiltVariant&) {
      return;
    }
    std::fputs("gates were taken with a filter that is not causal\n", stderr);
    std::exit(1);
  }

  // One head with a norm, which is all the channels.
  void check_norm() {
    SplitParams p;
    DepthwiseParams& conv = p.conv;
    conv.batch = conv.sequences = conv.states.slots = kBatch;
    conv.dim = dim_, conv.seqlen = conv.out_len = seqlen_, conv.width = 1;
    const Tensor y = tokens(), dx = tokens(), dy = tokens(), ones = random(1, dim_, 1, false);
    ones.for_each([&](int, int c, int) { store_any<Exact>(ones, 0, c, 0, 1.0); });
    conv.x = tokens(), conv.weight = ones;
    p.parts = 1, p.part[0] = {0, dim_, dim_, y}, p.eps = 0.5;
    SplitGrads g;
    g.dy[0] = dy, g.conv.dx = dx, g.conv.dweight = random(1, dim_, 1, false);
    cpu::split_forward(p, *this);
    cpu::split_backward(p, g, *this);

    const auto at = load_any<Exact, double>;
    const auto dot_x = [&](const View& other, int row, int t) {
      double sum = 0;
      for (int c = 0; c < dim_; ++c) sum += at(conv.x, row, c, t) * at(other, row, c, t);
      return sum;
    };
    const auto squares = [&](int row, int t) { return dot_x(conv.x, row, t) + p.eps; };
    expect("normalised y", y, [&](int row, int c, int t) {
      return at(conv.x, row, c, t) / std::sqrt(squares(row, t));
    });
    expect("normalised dx", dx, [&](int row, int c, int t) {
      const double along = at(conv.x, row, c, t) * dot_x(dy, row, t) / squares(row, t);
      return (at(dy, row, c, t) - along) / std::sqrt(squares(row, t));
    });
  }

  // With one head, whose filters are a tensor (row, tap, token).
  void check_dynamic() {
    const auto filters = [](const Tensor& taps) { return TokenFilters{taps, taps.channel_stride}; };
    DynamicParams p;
    p.batch = kBatch, p.dim = p.channels_per_head = dim_, p.seqlen = p.out_len = seqlen_;
    p.sequences = p.states.slots = kBatch, p.heads = 1, p.width = width_, p.pad_left = width_ / 2;
    const Tensor y = tokens(), dx = tokens(), dweight = random(kBatch, width_, seqlen_, true);
    p.x = tokens(), p.y = y, p.weight = filters(random(kBatch, width_, seqlen_, channel_last_));
    const DynamicGrads g{tokens(), {}, dx, {}, {}, filters(dweight)};
    cpu::dynamic_forward(p, *this);
    cpu::dynamic_backward(p, g, *this);
    const DynamicFormula<Exact, double> formula{p};
    const auto s = [&](int row) { return sequence_at(p, row); };
    expect("dynamic y", y, [&](int row, int c, int t) { return formula.output(s(row), c, t); });
    expect("dynamic dx", dx, [&](int row, int c, int t) { return formula.dx(g, s(row), c, t); });
    expect("dynamic dweight", dweight,
           [&](int row, int tap, int t) { return formula.dweight(g, s(row), 0, tap, t); });
  }

 private:
  static constexpr int kBatch = 2;

  bool announce(const char*) override { return true; }
  void* allocate(int64_t bytes) override { return memory_.emplace_back(bytes).data(); }
  void run_ranges(int64_t count, int64_t, RangeFunction call, void* closure) override {
    call(count / 2, count, closure);
    call(0, count / 2, closure);
  }

  Tensor tokens() { return random(kBatch, dim_, seqlen_, channel_last_); }

  Tensor random(int rows, int channels, int length, bool channel_last) {
    const View view{allocate(rows * channels * length * size_of(dtype_)), channels * length,
                    channel_last ? 1 : length, channel_last ? channels : 1, dtype_};
    const Tensor tensor{view, rows, channels, length};
    tensor.for_each([&](int row, int c, int t) {
      store_any<Exact>(view, row, c, t, static_cast<int>(bits_() % 4001) * 1e-3 - 2);
    });
    return tensor;
  }

  template <class F>
  void expect(const char* name, const Tensor& tensor, F formula) const {
    const double unit = dtype_ == DType::kBFloat16 ? 0x1p-8 : dtype_ == DType::kHalf ? 0x1p-11 : 0;
    const double roundings = dtype_ == DType::kDouble ? 1e-12 : 1e-4;
    tensor.for_each([&](int row, int c, int t) {
      const double got = load_any<Exact, double>(tensor, row, c, t), exact = formula(row, c, t);
      if (std::abs(got - exact) <= unit * std::abs(exact) + roundings) return;
      std::fprintf(stderr, "%s[%d, %d, %d] is %g for %g: %s, dtype %d, channel-%s, ", name, row, c,
                   t, got, exact, cpu::instruction_set().c_str(), static_cast<int>(dtype_),
                   channel_last_ ? "last" : "first");
      std::fprintf(stderr, "dim %d, seqlen %d, width %d\n", dim_, seqlen_, width_);
      std::exit(1);
    });
  }

  DType dtype_;
  bool channel_last_;
  int dim_, seqlen_, width_;
  std::list<std::vector<char>> memory_;
  std::minstd_rand bits_;
};

void check_all() {
  const int shapes[][3] = {{48, 1, 4}, {35, 1, 3}, {32, 3, 2}, {19, 37, 4}, {3, 150, 7}};
  for (DType dtype : {DType::kHalf, DType::kBFloat16, DType::kFloat, DType::kDouble}) {
    for (bool channel_last : {false, true}) {
      for (const auto [dim, seqlen, width] : shapes) {
        Case call(dtype, channel_last, dim, seqlen, width);
        call.check_conv1d(/*gated=*/false);
        call.check_conv1d(/*gated=*/true);
        call.check_norm();
        call.check_dynamic();
      }
    }
  }
}

}  // namespace
}  // namespace causal_conv

int main() {
  for (const std::string& name : causal_conv::cpu::instruction_sets()) {
    causal_conv::cpu::use_instruction_set(name);
    causal_conv::check_all();
    std::puts(name.c_str());
  }
}
