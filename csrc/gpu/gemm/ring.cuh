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

inline constexpr int kLeastWaves = 3;  // of tiles; a smaller call is bound by latency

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

// A first operand that comes in lines, each of which serves several steps: see lines.cuh. Lines go
// round a short ring of their own, and the stages then hold only the second operand.
struct LineWalk {
  static constexpr int kLongest = 96;

  int lines = 0;              // of one tile
  int pixels = 0, slabs = 0;  // of one line
  int instructions = 0;       // that read one line
  int starts[kLongest] = {};  // where each does, in chunks

  CC_INLINE explicit operator bool() const { return lines > 0; }
  CC_INLINE int slab_bytes() const { return round_up(pixels * kSwizzleBytes, kAtomBytes); }
};

// What a launch asks of its rings.
struct RingWork {
  int64_t tiles;
  int width, steps;
  int a_boxes;        // with one, the second warpgroup rests, and the ring has more stages
  int b_rows;         // of the second operand's panel
  int own_bytes = 0;  // the kernel's other shared memory
  int b_period = 0;   // tiles this far apart have the same second operand, if any do
  int line_bytes = 0;
};

// Shared memory holds the barriers, what the kernel keeps for itself, the lines, and the stages.
struct RingLayout {
  static constexpr int kMaxStages = 16, kMaxLines = 4;
  // A block keeps its second operand if that idles no more than one multiprocessor in this many.
  static constexpr int kIdleShare = 16;
  // A third or fourth line must leave this many stages, and those that keep the second operand.
  static constexpr int kStagesBesideLines = 6;

  Grid grid;
  int a_boxes, first_line, line_bytes, lines, first_stage, a_bytes, stage_bytes, stages;
  // Each stage then holds the same step of the same second operand on every lap, and loads it once.
  // Otherwise all blocks would keep asking the same few slices of L2 for a small weight.
  bool keeps_b;

  // With lines too large for shared memory, it has fewer than two stages.
  RingLayout(const RingWork& work, const Context& context)
      : a_boxes(work.a_boxes),
        first_line(kAtomBytes + work.own_bytes),
        line_bytes(work.line_bytes),
        lines(line_bytes ? 2 : 0),
        a_bytes(line_bytes ? 0 : a_boxes * kBoxBytes),
        stage_bytes(a_bytes + work.b_rows * kSwizzleBytes) {
    const auto stages_of = [&](int blocks, int with_lines) {
      const int most = tma::shared_bytes_per_block(context) - (blocks - 1) * kAtomBytes;
      const int fixed = alignment_bytes(context) + first_line + with_lines * line_bytes;
      return lesser((most / blocks - fixed) / stage_bytes, kMaxStages);
    };
    const int count = multiprocessors(context), most = ring_blocks_per_multiprocessor(work.width);
    const int resident = work.tiles > count && stages_of(most, lines) >= 2 + lines ? most : 1;
    const bool may_keep_b = work.steps <= stages_of(resident, lines);
    const int least_stages = greater(kStagesBesideLines, may_keep_b * work.steps);
    while (lines && lines < kMaxLines && stages_of(resident, lines + 1) >= least_stages) ++lines;
    int blocks = static_cast<int>(lesser<int64_t>(work.tiles, resident * count));
    stages = stages_of(resident, lines);
    first_stage = first_line + lines * line_bytes;
    keeps_b = work.b_period > 0 && work.steps <= stages && work.tiles > 2 * blocks &&
              blocks % work.b_period <= blocks / kIdleShare;
    if (keeps_b) blocks -= blocks % work.b_period, stages -= stages % work.steps;
    // A block that asks for no more than it can fill leaves room for the next kernel's.
    stages = static_cast<int>(lesser<int64_t>(stages, ceil_div(work.tiles, blocks) * work.steps));
    grid = {blocks, kRingThreads, alignment_bytes(context) + first_stage + stages * stage_bytes};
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
#pragma unroll 1
      for (int i = 0; i < layout.lines; ++i) full_line(i).init(1), empty_line(i).init(kConsumers);
      tma::publish_barriers();
    }
    __syncthreads();
  }

  CC_DEVICE int warp() const { return warp_; }
  CC_DEVICE bool consumes() const { return warp_ < kConsumers; }
  CC_DEVICE bool produces_lines() const {
    return layout_.lines && warp_ == kConsumers + kProducers - 1;
  }
  CC_DEVICE char* own_memory() const { return base_ + kAtomBytes; }

  // The producers' loop. `start(tile)` returns a function `load(step, a, b, has_b, landed)`,
  // which one lane calls to fill a stage. That may hold its second operand already.
  template <class Steps, class Start>
  CC_DEVICE void produce(int tiles, Steps steps_of, Start start) {
    // With more producers than stages, one could mistake an earlier lap's barrier for its own.
    const int producers = lesser(kProducers - (layout_.lines > 0), layout_.stages);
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

  // The loop of the warp that `produces_lines`. `start(tile)` returns `load(line, a, landed)`.
  template <class Start>
  CC_DEVICE void produce_lines(int tiles, int lines, Start start) {
#pragma unroll 1
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      const auto load = start(tile);
      await_prior_kernels();
#pragma unroll 1
      for (int i = 0; i < lines; ++i, next_line()) {
        empty_line(line_).await(line_parity_ ^ 1);
        if (tma::elect()) load(i, line(line_), full_line(line_));
      }
    }
  }

  // Adds products to the tile: `runs` times, one of this `depth`, which may end within a step.
  // `inspect(b)` may read the second operand while it is multiplied.
  template <class T, bool kTransposedA, bool kTransposedB, class Sums, class Inspect>
  CC_DEVICE void accumulate(Sums& tile, int runs, int depth, Inspect inspect) {
    if (warp_ >= multipliers()) return;
    const auto first = describe<Sums, kTransposedA, kTransposedB>(a(0));
    const int stage_chunks = layout_.stage_bytes / kChunkBytes;
    int previous = -1;
#pragma unroll 1
    do {
      for_each_step<T>(depth, [&](auto whole, int left) CC_INLINE_LAMBDA {
        const auto operands = first.further_by(stage_ * stage_chunks, stage_ * stage_chunks);
        full(stage_).await(parity_);
        tile.template multiply_on_tensor_cores<whole.value>(operands, left);
        inspect(operands.b);
        end_step(tile, previous);
      });
    } while (--runs > 0);
    tile.finish();
    if (tma::elect()) empty(previous).arrive();
  }

  // The same for a first operand in lines.
  template <class T, class Sums>
  CC_DEVICE void accumulate(Sums& tile, const LineWalk& walk) {
    const auto first = describe<Sums, false, false>(line(0));
    const int stage_chunks = layout_.stage_bytes / kChunkBytes;
    const int line_chunks = layout_.line_bytes / kChunkBytes;
    const int depth = walk.instructions * kMmaDepth<T>;
    int previous = -1, previous_line = -1;
#pragma unroll 1
    for (int i = 0; i < walk.lines; ++i, next_line()) {
      const int* starts = walk.starts;
      full_line(line_).await(line_parity_);
      for_each_step<T>(depth, [&](auto whole, int left) CC_INLINE_LAMBDA {
        const auto operands = first.further_by(line_ * line_chunks, stage_ * stage_chunks);
        full(stage_).await(parity_);
        tile.template multiply_on_tensor_cores<whole.value>(operands, left, starts);
        starts += kTileDepth<T> / kMmaDepth<T>;
        end_step(tile, previous);
        if (tma::elect() && previous_line >= 0) empty_line(previous_line).arrive();
        previous_line = -1;
      });
      previous_line = line_;
    }
    tile.finish();
    if (tma::elect()) empty(previous).arrive(), empty_line(previous_line).arrive();
  }

 private:
  static constexpr int kConsumers = kThreads / kWarp;

  // A narrow tile's step lasts as long as its instructions. ptxas would add those that describe
  // the operands, but it cannot repeat a shuffle.
  template <class Sums, bool kTransposedA, bool kTransposedB>
  CC_DEVICE auto describe(char* first_a) const {
    typename Sums::template Operands<kTransposedA, kTransposedB> first(first_a, b(0), warp_);
    first.left = shuffle(first.left, 0), first.right = shuffle(first.right, 0);
    return first;
  }

  // Calls `step(whole, depth)`. The loop over whole steps tests no depth.
  template <class T, class Step>
  static CC_DEVICE void for_each_step(int depth, Step step) {
#pragma unroll 1
    for (; depth > kTileDepth<T> - kMmaDepth<T>; depth -= kTileDepth<T>) {
      step(std::true_type{}, kTileDepth<T>);
    }
    if (depth > 0) step(std::false_type{}, depth);
  }

  // This step's product keeps the tensor cores busy while the `previous` one's stage is given back.
  template <class Sums>
  CC_DEVICE void end_step(Sums& tile, int& previous) {
    const int finished = previous;
    previous = stage_;
    if (++stage_ == layout_.stages) stage_ = 0, parity_ ^= 1;
    tile.template await<1>();
    if (tma::elect() && finished >= 0) empty(finished).arrive();
  }

  CC_DEVICE void next_line() {
    if (++line_ == layout_.lines) line_ = 0, line_parity_ ^= 1;
  }

  CC_DEVICE int multipliers() const { return layout_.a_boxes * (kConsumers / 2); }
  CC_DEVICE tma::Barrier& full(int stage) const {
    return reinterpret_cast<tma::Barrier*>(base_)[stage];
  }
  CC_DEVICE tma::Barrier& empty(int stage) const { return full(RingLayout::kMaxStages + stage); }
  CC_DEVICE tma::Barrier& full_line(int i) const { return empty(RingLayout::kMaxStages + i); }
  CC_DEVICE tma::Barrier& empty_line(int i) const { return full_line(RingLayout::kMaxLines + i); }
  CC_DEVICE char* line(int i) const {
    return base_ + (layout_.first_line + i * layout_.line_bytes);
  }
  CC_DEVICE char* a(int stage) const {
    return base_ + (layout_.first_stage + stage * layout_.stage_bytes);
  }
  CC_DEVICE char* b(int stage) const { return a(stage) + layout_.a_bytes; }

  const RingLayout& layout_;
  char* const base_ = aligned_shared_memory();
  // The shuffle shows the compiler that a warp's lanes take the same branches.
  const int warp_ = shuffle(threadIdx.x / kWarp, 0);
  int stage_ = 0, parity_ = 0, line_ = 0, line_parity_ = 0;
};

inline constexpr int kWidestTile = kMayHaveWgmma ? 256 : 128;

// Calls `f` with the width as a constant. Only wgmma has the registers for the widest.
template <int... kWidths, class F>
void dispatch_ring_width(int width, F&& f) {
  dispatch_value<kWidths...>(width, [&](auto constant) {
    if constexpr (tma::kMayExist && constant.value <= kWidestTile) f(constant);
  });
}

}  // namespace causal_conv::gpu::gemm
