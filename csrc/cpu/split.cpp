// Split and normalised outputs on the CPU. Each part is a depthwise call of its own. One with a
// norm goes through unrounded scratch memory, a few heads at a time so that it stays in the cache.
#include "core/backends.h"
#include "cpu/instruction_set.h"
#include "cpu/launch.h"

namespace causal_conv::cpu {
namespace {

// The elements of scratch that a piece aims for, and the fewest channels that fill its tiles.
constexpr int64_t kPieceElements = 1 << 18, kLeastPieceChannels = 128;

// A call announces itself once, and runs its many steps under this context.
class Unannounced final : public Context {
 public:
  explicit Unannounced(Context& outer) : outer_(outer) {}
  bool announce(const char*) override { return true; }

 private:
  void* allocate(int64_t bytes) override { return outer_.scratch<char>(bytes); }
  void run_ranges(int64_t count, int64_t grain, RangeFunction call, void* closure) override {
    outer_.parallel_for(count, grain,
                        [&](int64_t begin, int64_t end) { call(begin, end, closure); });
  }

  Context& outer_;
};

// Cuts the parts that have a norm into pieces of whole heads, which take turns in one scratch.
class Pieces {
 public:
  Pieces(const SplitParams& p, Context& context)
      : p_(p), kernels_(kernels_for(p.conv.x.dtype)), context_(context) {
    plan_.length = p.conv.seqlen;
    plan_.tokens = int64_t{p.conv.batch} * p.conv.seqlen;
    for (int i = 0; i < p.parts; ++i) {
      const int64_t pitch = round_up(channels_at_once(p.part[i]), kLaneGroup);
      plan_.tile_size = greater(plan_.tile_size, pitch);
    }
    if (plan_.tile_size == 0) return;
    const DType real = kernels_.real_size == sizeof(float) ? DType::kFloat : DType::kDouble;
    void* memory = context.scratch<char>(plan_.tokens * plan_.tile_size * kernels_.real_size);
    scratch_ = {memory, plan_.length * plan_.tile_size, 1, plan_.tile_size, real};
  }

  // Calls `body(narrowed, offset)` for each piece of part `i`. In `narrowed` that part is only the
  // piece, with the scratch as its output. The piece starts `offset` channels into the part.
  template <class F>
  void for_each(int i, F body) const {
    const Part& part = p_.part[i];
    SplitParams narrowed = p_;
    Part& piece = narrowed.part[i];
    piece.y = scratch_;
    for (int offset = 0; offset < part.size; offset += piece.size) {
      piece.first = part.first + offset;
      piece.size = lesser<int64_t>(channels_at_once(part), part.size - offset);
      body(narrowed, offset);
    }
  }

  // Runs one of the norm's kernels over the tokens of `piece`.
  template <class Kernel>
  void run(Kernel Kernels::* kernel, const Part& piece, const View& other) const {
    const Heads heads{piece.y, piece.size, piece.head_size, p_.eps};
    const double work = static_cast<double>(plan_.tokens) * piece.size * kElementWork;
    launch(context_, kernels_, plan_, plan_.tokens, work,
           [&](const Share& share) { (kernels_.*kernel)(heads, other, share); });
  }

 private:
  int64_t channels_at_once(const Part& part) const {
    if (part.head_size == 0) return 0;
    const int64_t wanted =
        greater(kPieceElements / greater<int64_t>(plan_.tokens, 1), kLeastPieceChannels);
    return clamp<int64_t>(wanted - wanted % part.head_size, part.head_size, part.size);
  }

  const SplitParams& p_;
  const Kernels& kernels_;
  Context& context_;
  Plan plan_ = {};  // its items are tokens, and a tile is the channels of one
  View scratch_;
};

bool announce_split(const SplitParams& p, Context& context, const char* kernel) {
  char name[64];
  stpcpy(stpcpy(name, kernels_for(p.conv.x.dtype).name), kernel);
  return context.announce(name);
}

}  // namespace

void split_forward(const SplitParams& p, Context& context) {
  if (!announce_split(p, context, "_split_forward")) return;
  Unannounced steps(context);
  const Pieces pieces(p, steps);
  for (int i = 0; i < p.parts; ++i) {
    if (p.part[i].head_size == 0) {
      depthwise_forward(conv_of_part(p, i), steps);
      continue;
    }
    pieces.for_each(i, [&](const SplitParams& narrowed, int offset) {
      depthwise_forward(conv_of_part(narrowed, i), steps);
      pieces.run(&Kernels::normalise, narrowed.part[i], from_channel(p.part[i].y, offset));
    });
  }
}

void split_backward(const SplitParams& p, const SplitGrads& g, Context& context) {
  if (!announce_split(p, context, "_split_backward")) return;
  Unannounced steps(context);
  const Pieces pieces(p, steps);
  double zero = 0;  // in every dtype
  for (int i = 0; i < p.parts; ++i) {
    if (p.part[i].head_size == 0 || !g.dy[i]) {
      DepthwiseGrads grads = grads_of_part(p, g, i);
      if (!grads.dy) grads.dy = {.data = &zero, .dtype = p.conv.x.dtype};
      depthwise_backward(conv_of_part(p, i), grads, steps);
      continue;
    }
    pieces.for_each(i, [&](const SplitParams& narrowed, int offset) {
      const DepthwiseParams conv = conv_of_part(narrowed, i);
      depthwise_forward(conv, steps);
      pieces.run(&Kernels::norm_gradients, narrowed.part[i], from_channel(g.dy[i], offset));
      DepthwiseGrads grads = grads_of_part(narrowed, g, i);
      grads.dy = conv.y;
      depthwise_backward(conv, grads, steps);
    });
  }
}

}  // namespace causal_conv::cpu
