// The pipeline of a block that loads by TMA. Producer warps fill a ring of stages, and two
// warpgroups multiply them. They meet only at each stage's two barriers, so the producers run on
// into the next tile while the last is stored. Nothing here knows of convolution.
#pragma once

#include "gpu/device/tma.cuh"
#include "gpu/gemm/tile.cuh"

namespace causal_conv::gpu::gemm {

// A step is a long chain of dependent instructions for one producer, so several take them in turn.
inline constexpr int kProducers = 4, kRingThreads = kThreads + kProducers * kWarp;
// A box has as many rows as a warpgroup multiplies. One or two are a step's first operand.
inline constexpr int kBoxRows = kTileHeight / 2, kBoxBytes = kBoxRows * kSwizzleBytes;

// Narrow tiles are mostly epilogue, which a second block hides behind its own.
CC_INLINE constexpr int ring_blocks_per_multiprocessor(int width) { return width <= 64 ? 2 : 1; }

// The cycles in which `count` multiprocessors take a step of each tile. The busiest is bound by its
// tensor cores or its intake, and all wait for L2 besides. Only `columns` of the width are loaded.
inline int64_t step_cycles(int64_t tiles, int height, int width, int columns, int count) {
  constexpr int kIntakeBytes = 128, kShareOfL2Bytes = 104;  // a cycle
  const int own = greater(2 * width * ceil_div(height, kBoxRows),
                          (height + width) * kSwizzleBytes / kIntakeBytes);
  const int64_t bytes = tiles * (height + lesser(width, columns)) * kSwizzleBytes;
  return ceil_div(tiles, count) * own + bytes / (count * kShareOfL2Bytes);
}

CC_DEVICE void sync_consumers() { tma::sync_named<1, kThreads>(); }
CC_DEVICE void sync_warpgroup(int which) {
  which == 0 ? tma::sync_named<2, kThreads / 2>() : tma::sync_named<3, kThreads / 2>();
}

// What a launch asks of its rings.
struct RingWork {
  int64_t tiles;
  int width, steps;
  int a_boxes;        // with one, the second warpgroup rests, and the ring has more stages
  int b_rows;         // of the second operand's panel
  int own_bytes = 0;  // the kernel's other shared memory
  int b_period = 0;   // tiles this far apart have the same second operand, if any do
};

// Shared memory holds the barriers, then what the kernel keeps for itself, then the stages.
struct RingLayout {
  static constexpr int kMaxStages = 16;
  // A block keeps its second operand if that idles no more than one multiprocessor in this many.
  static constexpr int kIdleShare = 16;

  Grid grid;
  int a_boxes, first_stage, stage_bytes, stages;
  // Each stage then holds the same step of the same second operand on every lap, and loads it once.
  // Otherwise all blocks would keep asking the same few slices of L2 for a small weight.
  bool keeps_b;

  RingLayout(const RingWork& work, const Context& context)
      : a_boxes(work.a_boxes),
        first_stage(kAtomBytes + work.own_bytes),
        stage_bytes(a_boxes * kBoxBytes + work.b_rows * kSwizzleBytes) {
    const int fixed = first_stage + alignment_bytes(context);
    const auto stages_of = [&](int blocks) {
      const int most = tma::shared_bytes_per_block(context) - (blocks - 1) * kAtomBytes;
      return lesser((most / blocks - fixed) / stage_bytes, kMaxStages);
    };
    const int count = multiprocessors(context), most = ring_blocks_per_multiprocessor(work.width);
    const int resident = work.tiles > count && stages_of(most) >= 2 ? most : 1;
    int blocks = static_cast<int>(lesser<int64_t>(work.tiles, resident * count));
    stages = stages_of(resident);
    keeps_b = work.b_period > 0 && work.steps <= stages && work.tiles > 2 * blocks &&
              blocks % work.b_period <= blocks / kIdleShare;
    if (keeps_b) blocks -= blocks % work.b_period, stages -= stages % work.steps;
    // A block that asks for no more than it can fill leaves room for the next kernel's.
    stages = static_cast<int>(lesser<int64_t>(stages, ceil_div(work.tiles, blocks) * work.steps));
    grid = {blocks, kRingThreads, fixed + stages * stage_bytes};
  }
};

// A warp's place in the ring. All its lanes hold the same, so that it can lie in uniform registers.
class Ring {
 public:
  // The whole block makes the ring.
  CC_DEVICE explicit Ring(const RingLayout& layout) : layout_(layout) {
    // Lanes would only take turns at this, each behind a fence.
    if (threadIdx.x == 0) {
#pragma unroll
      for (int i = 0; i < RingLayout::kMaxStages; ++i)
        full(i).init(1), empty(i).init(multipliers());
      tma::publish_barriers();
    }
    __syncthreads();
  }

  CC_DEVICE bool consumes() const { return warp_ < kConsumers; }
  CC_DEVICE char* own_memory() const { return base_ + kAtomBytes; }

  // The producers' loop. `start(tile)` returns a function `load(step, a, b, has_b, landed)`,
  // which one lane calls to fill a stage. That may hold its second operand already.
  template <class Steps, class Start>
  CC_DEVICE void produce(int tiles, Steps steps_of, Start start) {
    // With more producers than stages, one could mistake an earlier lap's barrier for its own.
    const int producers = lesser(kProducers, layout_.stages);
    int step = stage_ = warp_ - kConsumers;
    if (step >= producers) return;
    bool has_b = false;
#pragma unroll 1
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      const int steps = steps_of(tile);
      if (step < steps) {
        const auto load = start(tile);
        await_prior_kernels();
#pragma unroll 1
        for (; step < steps; step += producers) {
          empty(stage_).await(parity_ ^ 1);
          if (tma::elect()) load(step, a(stage_), b(stage_), has_b, full(stage_));
          if ((stage_ += producers) >= layout_.stages) stage_ -= layout_.stages, parity_ ^= 1;
          has_b |= parity_ && layout_.keeps_b;
        }
      }
      step -= steps;
    }
  }

  // Adds products to the tile: `runs` times, one of this `depth`, which may end within a step.
  // `inspect(b)` may read the second operand while it is multiplied.
  template <class T, bool kTransposedA, bool kTransposedB, class Sums, class Inspect>
  CC_DEVICE void accumulate(Sums& tile, int runs, int depth, Inspect inspect) {
    if (warp_ >= multipliers()) return;
    // A narrow tile's step lasts as long as its instructions. ptxas would add those that describe
    // the operands, but it cannot repeat a shuffle.
    typename Sums::template Operands<kTransposedA, kTransposedB> first(a(0), b(0), warp_);
    first.left = shuffle(first.left, 0), first.right = shuffle(first.right, 0);
    const int stage_chunks = layout_.stage_bytes / kChunkBytes;
    int previous = -1;
    const auto step = [&](auto whole, int left) CC_INLINE_LAMBDA {
      const auto operands = first.further_by(stage_ * stage_chunks);
      full(stage_).await(parity_);
      tile.template multiply_on_tensor_cores<whole.value>(operands, left);
      inspect(operands.b);
      const int finished = previous;
      previous = stage_;
      if (++stage_ == layout_.stages) stage_ = 0, parity_ ^= 1;
      // This step's product keeps the tensor cores busy while the last one's stage is given back.
      tile.template await<1>();
      if (tma::elect() && finished >= 0) empty(finished).arrive();
    };
#pragma unroll 1
    do {
      int left = depth;
#pragma unroll 1
      for (; left > kTileDepth<T> - kMmaDepth<T>; left -= kTileDepth<T>) {
        step(std::true_type{}, kTileDepth<T>);
      }
      if (left > 0) step(std::false_type{}, left);
    } while (--runs > 0);
    tile.finish();
    if (tma::elect()) empty(previous).arrive();
  }

 private:
  static constexpr int kConsumers = kThreads / kWarp;

  CC_DEVICE int multipliers() const { return layout_.a_boxes * (kConsumers / 2); }
  CC_DEVICE tma::Barrier& full(int stage) const {
    return reinterpret_cast<tma::Barrier*>(base_)[stage];
  }
  CC_DEVICE tma::Barrier& empty(int stage) const { return full(RingLayout::kMaxStages + stage); }
  CC_DEVICE char* a(int stage) const {
    return base_ + (layout_.first_stage + stage * layout_.stage_bytes);
  }
  CC_DEVICE char* b(int stage) const { return a(stage) + layout_.a_boxes * kBoxBytes; }

  const RingLayout& layout_;
  char* const base_ = aligned_shared_memory();
  // The shuffle shows the compiler that a warp's lanes take the same branches.
  const int warp_ = shuffle(threadIdx.x / kWarp, 0);
  int stage_ = 0, parity_ = 0;
};

// Calls `f` with the width as a constant. Only wgmma has the registers for the two widest.
template <int... kNarrow, class F>
void dispatch_ring_width(int width, F&& f) {
  if constexpr (kMayHaveWgmma) {
    dispatch_value<kNarrow..., 128, 192, 256>(width, f);
  } else if constexpr (tma::kMayExist) {
    dispatch_value<kNarrow..., 128>(width, f);
  }
}

inline constexpr int kWidestTile = kMayHaveWgmma ? 256 : 128;

}  // namespace causal_conv::gpu::gemm
