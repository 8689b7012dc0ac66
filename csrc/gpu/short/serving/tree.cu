// Convolution over trees of draft tokens, for widths up to 8. core/tree_params.h has the formula.
//
// Grid:    a block for each sequence and 32 packs of 4 channels, with a warp for every few tokens.
// Block:   puts the history, the tokens and their parents in shared memory. Each warp then gathers
//          the ancestors of its tokens from there, and stores their outputs and windows.
// Memory:  a row of fp32 for each input, and the staged blocks of the slot and the windows. The
//          tokens of a *long* tree, of over 64, do not fit, and are gathered through the caches.
// Why:     an ancestor is chosen at run time, which registers do not allow.
#include "core/tree.h"
#include "gpu/device/parameters.cuh"
#include "gpu/short/serving/indices.cuh"
#include "gpu/short/serving/plans.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

constexpr int kChannels = 4, kRowFloats = kWarp * kChannels;
constexpr int kWarpTokens = 4, kMaxWarps = 16, kMaxThreads = kMaxWarps * kWarp;
constexpr int kBusyElements = 1 << 18;  // A warp takes a token for every so many of the call.

using Values = Floats<kChannels>;

// A tree is never packed, so the row of its windows takes a boundary's lane.
constexpr auto kWindowRow = SequenceTensors::kFirst;

struct TreePlan {
  SequenceTensors indices;
  IndexTensor links, next_sibling;  // the first has the parents, or else the first children
  LateFilter filter;
  bool is_long;
  bool overlapping;  // A chain's windows may be views of one longer state, each a column on.
  ColumnLayout x, y, pool, windows;
  int64_t window_token_bytes;
  Divisor groups;
  int warp_tokens, warps;
  int pool_staging, window_staging, leads;  // offsets into shared memory
  int64_t shared_bytes;

  TreePlan(const TreeParams& tree, const DepthwiseParams& p)
      : indices(p),
        links(IndexTensor::of(tree.parents ? tree.parents : tree.first_child)),
        next_sibling(IndexTensor::of(tree.next_sibling)),
        filter(p),
        is_long(p.seqlen > kMaxWarps * kWarpTokens),
        overlapping(!links.data && !is_long &&
                    tree.window_token_stride == tree.windows.time_stride),
        x(p.x, kChannels, 0),
        y(p.y, kChannels, 0),
        pool(p.states.initial, kChannels, p.states.initial_len),
        windows(tree.windows, kChannels, p.history() + (overlapping ? p.seqlen - 1 : 0)),
        window_token_bytes(tree.window_token_stride * size_of(tree.windows.dtype)),
        groups(ceil_div(p.dim, kRowFloats)),
        warp_tokens(greater<int>(
            lesser<int64_t>(int64_t{p.batch} * p.dim * p.seqlen / kBusyElements, kWarpTokens),
            ceil_div(p.seqlen, kMaxWarps))),
        warps(ceil_div(p.seqlen, warp_tokens)),
        pool_staging((p.history() + (is_long ? 0 : p.seqlen)) * kRowFloats * sizeof(float)) {
    indices.tensors[kWindowRow] = IndexTensor::of(tree.window_rows);
    // Every token's window must be as aligned as the first.
    const int alignment =
        windows.access == kStaged ? ColumnLayout::kUnitBytes : kChannels * size_of(windows.dtype);
    if ((!overlapping && window_token_bytes % alignment != 0) ||
        windows.staging_bytes() * (overlapping ? 1 : warps) > kMaxSharedBytes / 2)
      windows.access = kElements;
    window_staging = pool_staging + pool.staging_bytes();
    leads = window_staging + (overlapping ? 1 : warps) * windows.staging_bytes();
    shared_bytes = leads + (links.data ? p.seqlen * sizeof(int) : 0);
  }

  CC_INLINE void make_usual(Usual<TreePlan>& usual, ColumnAccess states) {
    usual.set(x, kPacks), usual.set(y, kPacks), usual.set(pool, states), usual.set(windows, states);
    usual.set(usual.p.cu_seqlens.data, nullptr);
  }
};

// A lane's channels of each input. Token 0 is input 0, and the history has the negative ones.
template <bool kLong>
class InputRows {
 public:
  CC_DEVICE InputRows(int history, const Columns<kChannels>& x)
      : first_(shared_memory<float>() + history * kRowFloats + lane_index() * kChannels), x_(x) {}

  template <int N>
  CC_DEVICE void load(const int (&tokens)[N], Values* values) const {
    if (kLong) x_.load(tokens, values);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (!kLong || tokens[i] < 0)
        values[i] = Pack<float, kChannels>::load(first_ + tokens[i] * kRowFloats).widen();
    }
  }

  CC_DEVICE void store(int t, const Values& values) const {
    Pack<float, kChannels>::narrow(values).store(first_ + t * kRowFloats);
  }

  // Stores the `count` inputs before `end` in the first columns of `state`.
  CC_DEVICE void copy_to(const Columns<kChannels>& state, int end, int count) const {
    constexpr int kBatch = 3;
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
      int tokens[kBatch], columns[kBatch];
      Values values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        columns[i] = first + i < count ? first + i : -1;
        tokens[i] = lesser(end - count + first + i, end - 1);
      }
      load(tokens, values);
      state.store(columns, values);
    }
    state.flush();
  }

 private:
  float* first_;
  const Columns<kChannels>& x_;
};

// Follows each token's lead (see core/tree.h) through its older siblings to its parent, a block's
// worth of tokens at a time. A walk ends on reaching an earlier round, so the time is linear.
CC_DEVICE void follow_leads(int* leads, int tokens) {
#pragma unroll 1
  for (int done = 0, t = fresh_thread_index(); done < tokens; done += blockDim.x, t += blockDim.x) {
    int lead = t < tokens ? leads[t] : 0;
    while (lead & 1) lead = greater(leads[lead >> 1], 0);
    __syncthreads();
    if (t < tokens) leads[t] = lead;
    __syncthreads();
  }
}

// A short chain has a kernel without the trees' code, which would cost it registers.
template <int kTaps, bool kChain, bool kLong, ColumnAccess kUsual = kElements>
__global__ void CC_BOUNDS(kMaxThreads, kTaps == 4 ? 2 : 1)
    tree_kernel(CC_PARAM TreeParams tree, CC_PARAM TreePlan given) {
  const Usual<TreePlan> usual(tree.chain, given, kUsual);
  const DepthwiseParams& p = kUsual == kElements ? tree.chain : usual.p;
  const TreePlan& plan = kUsual == kElements ? given : usual.plan;
  const auto [index, group] = plan.groups.divide(blockIdx.x);
  const int first_channel = group * kWarp * kChannels;
  const WarpChannels<kChannels> warp(first_channel, p.dim - first_channel);
  const int warp_index = prefetch_parameters(threadIdx.x / kWarp, tree, given);
  const int first = warp_index * plan.warp_tokens, end = lesser(first + plan.warp_tokens, p.seqlen);
  // No warp leaves here, but the test keeps the set-up above ahead of the wait below.
  if (first >= p.seqlen) return;
  const bool branches = !kChain && (!kLong || plan.links.data);
  const bool has_links = !kChain && tree.first_child;
  int* leads = reinterpret_cast<int*>(shared_memory<char>() + plan.leads);
#pragma unroll 1
  for (int t = threadIdx.x; has_links && t < p.seqlen; t += blockDim.x) leads[t] = 0;
  if (has_links) __syncthreads();
  const Columns<kChannels> x(plan.x, warp, index);
  const InputRows<kLong> inputs(p.width - 1, x);

  // ---- The first round trip: the indices, with the tokens and the filter on their way ----
  const IndexTensor own_tensor = given.indices.own_tensor();
  await_prior_kernels();
  admit_next_kernel();
  const auto entry = own_tensor.load(index);
  IndexTensor::Entry link{}, sibling{};
  const auto load_links = [&, index = index](int t) CC_INLINE_LAMBDA {
    if (t < p.seqlen) link = plan.links.load(index, t), sibling = plan.next_sibling.load(index, t);
  };
  if (branches) load_links(threadIdx.x);
  plan.filter.prefetch(warp.own());
  int tokens[kWarpTokens];
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) {
    tokens[i] = first + i < end ? first + i : -1;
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
  bool invalid = false;
#pragma unroll 1
  for (int t = threadIdx.x; branches && t < p.seqlen; load_links(t += blockDim.x)) {
    const TreeNode node = node_from(tree, t, link.get(), link.get(), sibling.get());
    if (tree.parents || t == 0) leads[t] = node.valid ? 2 * node.parent : 0;
    invalid |= !node.valid;
    offer_leads(node, t, [&](int token, int lead) { atomicMax(leads + token, lead); });
  }
  if constexpr (!kLong) {
    Values values[kWarpTokens];
    x.load(tokens, values);
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) {
      if (tokens[i] >= 0) inputs.store(tokens[i], values[i]);
    }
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
  invalid = __syncthreads_or(invalid);
  if (has_links) follow_leads(leads, p.seqlen);

  // ---- The outputs and their windows ----
  const int row = tree.window_rows ? indices[kWindowRow] : index;
  s = checked_tree(tree, s, !invalid, row);
  const Columns<kChannels> y(plan.y, warp, index);
  if (s.kind != Sequence::kLive) {
    const Values value = splat<kChannels>(filler(s.kind));
#pragma unroll 1
    for (int t = first; t < end; ++t) y.store({t}, &value);
    return;
  }
  const int staging = plan.window_staging;
#pragma unroll
  for (int lag = 0; lag < kTaps - 1; ++lag) columns[lag] = p.width - 2 - lag;
  Values u[kTaps];
#pragma unroll 1
  for (int t = first; t < end; ++t) {
    if (kLong) x.prefetch(t + kWarpTokens < end ? t + kWarpTokens : -1);
    if (!kChain || t == first) {
      int path[kTaps]{t};  // A lag without a tap repeats the one before.
#pragma unroll
      for (int lag = 1, at = t; lag < kTaps; path[lag++] = at) {
        if (has_tap<kTaps>(p.width, lag)) at = branches && at >= 0 ? leads[at] >> 1 : at - 1;
      }
      inputs.load(path, u);
    } else {  // along a chain the window only slides
#pragma unroll
      for (int lag = kTaps - 1; lag > 0; --lag) u[lag] = u[lag - 1];
      inputs.load({t}, u);
    }
    Values z = filter.bias;
#pragma unroll
    for (int lag = kTaps - 1; lag >= 0; --lag)
      z = fma_if(has_tap<kTaps>(p.width, lag), filter.taps[lag], u[lag], z);
    z = activate<Math>(p.activation, z);
    y.store({t}, &z);
    if (has_links && group == 0 && lane_index() == 0) store_parent(tree, index, t, leads[t] >> 1);
    if (!tree.windows || plan.overlapping) continue;
    const Columns<kChannels> window(plan.windows, warp, row,
                                    staging + warp_index * plan.windows.staging_bytes(),
                                    t * plan.window_token_bytes);
    window.store(columns, u);
    window.flush();
  }

  // ---- What follows the tokens as a chain: the slot, and windows that overlap ----
  if (warp_index == 0 && s.write_slot >= 0) inputs.copy_to(slot, p.seqlen, s.final_next_column);
  if (warp_index == plan.warps - 1 && tree.windows && plan.overlapping)
    inputs.copy_to({plan.windows, warp, row, staging}, p.seqlen, p.width - 2 + p.seqlen);
}

}  // namespace

Refusal Tree::refuse(const TreeParams& tree, const DepthwiseGrads&) {
  const DepthwiseParams& p = tree.chain;
  if (const Refusal refusal = refuse_filter(p)) return refusal;
  if (p.dim % kChannels != 0) return "a count of channels that 4 does not divide";
  for (const View* view : {&p.x, &p.y, &p.states.initial, &tree.windows}) {
    if (view->dtype == DType::kDouble) return "fp64";
    if (!ByteView::fits(*view)) return "a stride this large";
  }
  if (!SequenceTensors::fit(p) ||
      !IndexTensor::fit(tree.parents, tree.first_child, tree.next_sibling, tree.window_rows))
    return "a stride this large";
  const TreePlan plan(tree, p);
  const bool fits = plan.shared_bytes <= kMaxSharedBytes &&
                    p.batch <= kMaxGridThreads / kMaxThreads / plan.groups.value();
  return fits ? nullptr : "a tensor this large";
}

void Tree::forward(const TreeParams& tree, Context& context) {
  const TreePlan plan(tree, tree.chain);
  const Grid grid{int64_t{tree.chain.batch} * plan.groups.value(), plan.warps * kWarp,
                  static_cast<int>(plan.shared_bytes)};
  const ColumnAccess states = plan.pool.access == kPacks ? kPacks : kStaged;
  const bool usual = !plan.is_long && !is_switched_off<UsualCalls>(context) &&
                     Usual<TreePlan>(tree.chain, plan, states).held;
  dispatch_taps(tree.chain.width, [&](auto taps) {
    dispatch_value<false, true>(!plan.links.data, [&](auto chain) {
      const auto kernel = plan.is_long       ? tree_kernel<taps.value, false, true>
                          : !usual           ? tree_kernel<taps.value, chain.value, false>
                          : states == kPacks ? tree_kernel<4, chain.value, false, kPacks>
                                             : tree_kernel<4, chain.value, false, kStaged>;
      launch(context, usual ? "tree[usual]" : "tree", kernel, grid, tree, plan);
    });
  });
}

}  // namespace causal_conv::gpu::short_filter
