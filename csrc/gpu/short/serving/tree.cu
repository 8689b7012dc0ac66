// Convolution over trees of up to 64 draft tokens, for widths up to 8. core/tree_params.h has the
// formula.
//
// Grid:    a block for each sequence and 32 packs of 4 channels, with a warp for every 4 tokens.
// Block:   puts the history, the tokens and their parents in shared memory. Each warp then gathers
//          the ancestors of its tokens from there, and stores their outputs and windows.
// Memory:  a row of fp32 for each input, and the staged blocks of the slot and the windows.
// Why:     an ancestor is chosen at run time, which registers do not allow.
#include "core/tree.h"
#include "gpu/device/parameters.cuh"
#include "gpu/short/serving/columns.cuh"
#include "gpu/short/serving/indices.cuh"
#include "gpu/short/serving/late_filter.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

constexpr int kChannels = 4, kRowFloats = kWarp * kChannels;
constexpr int kWarpTokens = 4, kMaxTokens = 64;
constexpr int kMaxThreads = kMaxTokens / kWarpTokens * kWarp;

using Values = Floats<kChannels>;

// In shared memory this follows the rows and the staged blocks. A chain has none, which lets more
// of its small blocks share a multiprocessor.
struct alignas(16) SharedTree {
  TreeNode nodes[kMaxTokens];
  int parents[kMaxTokens];
};

// A chain's windows may be views, each one column on from the last, of a single longer state.
bool windows_overlap(const TreeParams& tree) {
  return !tree.parents && !tree.first_child && tree.window_token_stride == tree.windows.time_stride;
}

// A tree is never packed, so the row of its windows takes a boundary's lane.
constexpr auto kWindowRow = SequenceTensors::kFirstBoundary;

struct TreePlan {
  SequenceTensors indices;
  IndexTensor links, next_sibling;  // the first has the parents, or else the first children
  LateFilter filter;
  bool overlapping;
  ColumnLayout x, y, pool, windows;
  int64_t window_token_bytes;
  Divisor groups;
  int warps;
  int pool_staging, window_staging, nodes;  // offsets into shared memory
  int shared_bytes;

  TreePlan(const TreeParams& tree, const DepthwiseParams& p)
      : indices(p),
        links(IndexTensor::of(tree.parents ? tree.parents : tree.first_child)),
        next_sibling(IndexTensor::of(tree.next_sibling)),
        filter(p),
        overlapping(windows_overlap(tree)),
        x(p.x, kChannels, 0),
        y(p.y, kChannels, 0),
        pool(p.states.initial, kChannels, p.states.initial_len),
        windows(tree.windows, kChannels, p.history() + (overlapping ? p.seqlen - 1 : 0)),
        window_token_bytes(tree.window_token_stride * size_of(tree.windows.dtype)),
        groups(ceil_div(p.dim, kRowFloats)),
        warps(ceil_div(p.seqlen, kWarpTokens)),
        pool_staging((p.history() + p.seqlen) * kRowFloats * sizeof(float)) {
    indices.tensors[kWindowRow] = IndexTensor::of(tree.window_rows);
    // Every token's window must be as aligned as the first.
    const int alignment = windows.access == ColumnLayout::kStaged
                              ? ColumnLayout::kUnitBytes
                              : kChannels * size_of(windows.dtype);
    if (!overlapping && window_token_bytes % alignment != 0)
      windows.access = ColumnLayout::kElements;
    window_staging = pool_staging + pool.staging_bytes();
    nodes = window_staging + (overlapping ? 1 : warps) * windows.staging_bytes();
    shared_bytes = nodes + (links.data ? sizeof(SharedTree) : 0);
  }
};

// A lane's channels of each input. Token 0 is input 0, and the history has the negative ones.
class InputRows {
 public:
  CC_DEVICE explicit InputRows(int history)
      : first_(shared_memory<float>() + history * kRowFloats + lane_index() * kChannels) {}

  CC_DEVICE Values load(int t) const {
    return Pack<float, kChannels>::load(first_ + t * kRowFloats).widen();
  }
  CC_DEVICE void store(int t, const Values& values) const {
    Pack<float, kChannels>::narrow(values).store(first_ + t * kRowFloats);
  }

  // Stores the `count` inputs before `end` in the first columns of `state`.
  CC_DEVICE void copy_to(const Columns<kChannels>& state, int end, int count) const {
    constexpr int kBatch = 3;
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
      int columns[kBatch];
      Values values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        columns[i] = first + i < count ? first + i : -1;
        values[i] = load(lesser(end - count + first + i, end - 1));
      }
      state.store(columns, values);
    }
    state.flush();
  }

 private:
  float* first_;
};

template <int kTaps>
__global__ void CC_BOUNDS(kMaxThreads, kTaps == 4 ? 2 : 1)
    tree_kernel(CC_PARAM TreeParams tree, CC_PARAM TreePlan plan) {
  const DepthwiseParams& p = tree.chain;
  const auto [index, group] = plan.groups.divide(blockIdx.x);
  const int first_channel = group * kWarp * kChannels;
  const WarpChannels<kChannels> warp(first_channel, p.dim - first_channel);
  const int warp_index = prefetch_parameters(threadIdx.x / kWarp, tree, plan);
  const int first = warp_index * kWarpTokens;
  // No warp leaves here, but the test keeps the set-up above ahead of the wait below.
  if (first >= p.seqlen) return;
  const int node = threadIdx.x;
  const bool branches = plan.links.data, has_node = branches && node < p.seqlen;
  SharedTree& shared = *reinterpret_cast<SharedTree*>(shared_memory<char>() + plan.nodes);
  const InputRows inputs(p.width - 1);

  // ---- The first round trip: the indices, with the tokens and the filter on their way ----
  const IndexTensor own_tensor = plan.indices.own_tensor();
  await_prior_kernels();
  admit_next_kernel();
  const auto entry = own_tensor.load(index);
  IndexTensor::Entry link{}, sibling{};
  if (has_node) {
    link = plan.links.load(index, node);
    sibling = plan.next_sibling.load(index, node);
  }
  plan.filter.prefetch(warp.own());
  const Columns<kChannels> x(plan.x, warp, index);
  int tokens[kWarpTokens];
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) {
    tokens[i] = first + i < p.seqlen ? first + i : -1;
    x.prefetch(tokens[i]);
  }
  const SequenceTensors::Values indices(p.states, entry);
  Sequence s = sequence_from(p, index, indices.sequence());

  // ---- The second: the history ----
  const Columns<kChannels> slot(plan.pool, warp, s.read_slot, plan.pool_staging);
  if (warp_index == 0 && s.read_slot >= 0) {
    slot.stage();
    slot.prefetch_newest(p.states, s, p.width - 1);
  }
  if (has_node) shared.nodes[node] = node_from(tree, node, link.get(), link.get(), sibling.get());
  Values values[kWarpTokens];
  x.load(tokens, values);
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) {
    if (tokens[i] >= 0) inputs.store(tokens[i], values[i]);
  }
  const Filter<kTaps, kChannels> filter(p, warp.own(), plan.filter.dense);
  int columns[kTaps - 1];
  if (warp_index == 0) {
    Values history[kTaps - 1];
#pragma unroll
    for (int age = 1; age < kTaps; ++age)
      columns[age - 1] = age < p.width ? past_column(p.states, s, age) : -1;
    slot.await_staging();
    slot.load(columns, history);
#pragma unroll
    for (int age = 1; age < kTaps; ++age) {
      if (age < p.width) inputs.store(-age, history[age - 1]);
    }
  }
  __syncthreads();

  // ---- The tree ----
  static_assert(kMaxTokens == 2 * kWarp, "a lane checks two nodes");
  const auto is_bad = [&](int t) { return t < p.seqlen && !shared.nodes[t].valid; };
  const bool bad = branches && in_any_lane(is_bad(lane_index()) || is_bad(kWarp + lane_index()));
  const int row = tree.window_rows ? indices[kWindowRow] : index;
  s = checked_tree(tree, s, !bad, row);
  const Columns<kChannels> y(plan.y, warp, index);
  if (s.kind != Sequence::kLive) {
    const Values value = splat<kChannels>(filler(s.kind));
#pragma unroll 1
    for (int t = first; t < lesser(first + kWarpTokens, p.seqlen); ++t) y.store({t}, &value);
    return;
  }
  if (has_node) {
    shared.parents[node] = parent_of(tree, node, [&](int t) { return shared.nodes[t]; });
    if (tree.parents_out && group == 0) store_parent(tree, index, node, shared.parents[node]);
  }
  if (branches) __syncthreads();

  // ---- The outputs and their windows ----
  const int staging = plan.window_staging;
#pragma unroll
  for (int lag = 0; lag < kTaps - 1; ++lag) columns[lag] = p.width - 2 - lag;
  Values u[kTaps]{};
#pragma unroll 1
  for (int t = first; t < lesser(first + kWarpTokens, p.seqlen); ++t) {
    if (branches || t == first) {
#pragma unroll
      for (int lag = 0, from = t; lag < kTaps; ++lag) {
        if (has_tap<kTaps>(p.width, lag)) u[lag] = inputs.load(from);
        if (lag + 1 < kTaps) from = branches && from >= 0 ? shared.parents[from] : from - 1;
      }
    } else {  // along a chain the window only slides
#pragma unroll
      for (int lag = kTaps - 1; lag > 0; --lag) u[lag] = u[lag - 1];
      u[0] = inputs.load(t);
    }
    Values z = filter.bias;
#pragma unroll
    for (int lag = kTaps - 1; lag >= 0; --lag)
      z = fma_if(has_tap<kTaps>(p.width, lag), filter.taps[lag], u[lag], z);
    z = activate<Math>(p.activation, z);
    y.store({t}, &z);
    if (!tree.windows || plan.overlapping) continue;
    const Columns<kChannels> window(plan.windows, warp, row,
                                    staging + warp_index * plan.windows.staging_bytes(),
                                    t * plan.window_token_bytes);
    window.store(columns, u);
    window.flush();
  }

  // ---- What follows the tokens as a chain: the slot, and windows that overlap ----
  if (warp_index == 0 && s.write_slot >= 0) inputs.copy_to(slot, p.seqlen, s.final_next_column);
  if (warp_index == plan.warps - 1 && tree.windows && plan.overlapping) {
    inputs.copy_to({plan.windows, warp, row, staging}, p.seqlen, p.width - 2 + p.seqlen);
  }
}

}  // namespace

Refusal Tree::refuse(const TreeParams& tree, const DepthwiseGrads&) {
  const DepthwiseParams& p = tree.chain;
  if (const Refusal refusal = refuse_filter(p)) return refusal;
  if (p.seqlen > kMaxTokens) return "a tree of over 64 tokens";
  if (p.dim % kChannels != 0) return "a count of channels that 4 does not divide";
  for (const View* view : {&p.x, &p.y, &p.states.initial, &tree.windows}) {
    if (view->dtype == DType::kDouble) return "fp64";
    if (!ByteView::fits(*view)) return "a stride this large";
  }
  for (const View* view :
       {&tree.parents, &tree.first_child, &tree.next_sibling, &tree.window_rows}) {
    if (!IndexTensor::fits(*view) || !SequenceTensors::fit(p)) return "a stride this large";
  }
  const TreePlan plan(tree, p);
  const bool fits = plan.shared_bytes <= kMaxSharedBytes &&
                    p.batch <= kMaxGridThreads / kMaxThreads / plan.groups.value();
  return fits ? nullptr : "a tensor this large";
}

void Tree::forward(const TreeParams& tree, Context& context) {
  const TreePlan plan(tree, tree.chain);
  const Grid grid{int64_t{tree.chain.batch} * plan.groups.value(), plan.warps * kWarp,
                  plan.shared_bytes};
  dispatch_taps(tree.chain.width, [&](auto taps) {
    launch(context, "tree", tree_kernel<taps.value>, grid, tree, plan);
  });
}

}  // namespace causal_conv::gpu::short_filter
