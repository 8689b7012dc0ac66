// The short families: filters of up to 8 taps, which live in registers.
#pragma once

#include "core/features.h"
#include "gpu/device/partial_sums.cuh"

namespace causal_conv::gpu::short_filter {

// One token a sequence, in the layouts that models and servers use.
struct Decode {
  static constexpr const char* kName = "decode";
  static constexpr Features kSupports =
      kFusions | kStates | kReadSlots | kFreshSequences | kEngineSlots;
  static Refusal refuse(const DepthwiseParams& p, const DepthwiseGrads& g);
  static void forward(const DepthwiseParams& p, Context& context);
};

// Every other forward call with states, in one launch.
struct Update {
  static constexpr const char* kName = "update";
  static constexpr Features kSupports = kFusions | kDilation | kSharedFilters | kCuSeqlens |
                                        kStates | kSlotIndices | kEngineSlots | kAccepted;
  static Refusal refuse(const DepthwiseParams& p, const DepthwiseGrads& g);
  static bool would_lose(const DepthwiseParams& p, const DepthwiseGrads& g);
  static void forward(const DepthwiseParams& p, Context& context);
  // Only each sequence's prefix and final state, after one of the kernels for rows along time.
  static void edges(const DepthwiseParams& p, Context& context);
};

// Trees of drafts, and chains with their windows.
struct Tree {
  static constexpr const char* kName = "tree";
  static constexpr Features kSupports =
      kActivation | kStates | kReadSlots | kEngineSlots | kAccepted;
  static Refusal refuse(const TreeParams& p, const DepthwiseGrads& g);
  static void forward(const TreeParams& p, Context& context);
};

// The two above, built again for the calls that engines usually make: see serving/plans.cuh. Their
// launchers choose these kernels.
struct UsualCalls {
  static constexpr const char* kName = "usual";
};

// The kernels below compute every token but each sequence's prefix (see `prefix_length`), and never
// touch a state. Backward leaves the last `spare_parts` parts of its sums for the prefixes' share.

// Contiguous tensors with short rows of an odd length, as one flat array. Forward only.
struct ChannelFirstFlat {
  static constexpr const char* kName = "channel_first_flat";
  static constexpr Features kSupports = kActivation | kStates;
  static Refusal refuse(const DepthwiseParams& p, const DepthwiseGrads& g);
  static bool would_lose(const DepthwiseParams& p, const DepthwiseGrads& g);
  static void forward(const DepthwiseParams& p, Context& context);
};

// Rows along time whose tensors are aligned alike.
struct ChannelFirst {
  static constexpr const char* kName = "channel_first";
  static constexpr Features kSupports = kActivation | kResidual | kSharedFilters | kPacking |
                                        kStates | kSlotIndices | kEngineSlots | kAccepted;
  static Refusal refuse(const DepthwiseParams& p, const DepthwiseGrads& g);
  static bool would_lose(const DepthwiseParams& p, const DepthwiseGrads& g);
  static void forward(const DepthwiseParams& p, Context& context);
  static PartialSums<float> backward(const DepthwiseParams& p, const DepthwiseGrads& g,
                                     int spare_parts, Context& context);
};

// Rows along time with a large dilation. Backward only.
struct ChannelFirstPhases {
  static constexpr const char* kName = "channel_first_phases";
  static constexpr Features kSupports = kFusions | kFilterShapes | kPacking | kStates;
  static Refusal refuse(const DepthwiseParams& p, const DepthwiseGrads& g);
  static bool would_lose(const DepthwiseParams& p, const DepthwiseGrads& g);
  static PartialSums<float> backward(const DepthwiseParams& p, const DepthwiseGrads& g,
                                     int spare_parts, Context& context);
};

// The other rows along time.
struct ChannelFirstAny {
  static constexpr const char* kName = "channel_first_any";
  static constexpr Features kSupports =
      kFusions | kFilterShapes | kPacking | kStates | kSlotIndices | kEngineSlots | kAccepted;
  static Refusal refuse(const DepthwiseParams& p, const DepthwiseGrads& g);
  static bool would_lose(const DepthwiseParams& p, const DepthwiseGrads& g);
  static void forward(const DepthwiseParams& p, Context& context);
  static PartialSums<float> backward(const DepthwiseParams& p, const DepthwiseGrads& g,
                                     int spare_parts, Context& context);
};

// Every other layout, with threads side by side along the channels.
struct ChannelLast {
  static constexpr const char* kName = "channel_last";
  static constexpr Features kSupports =
      kFusions | kFilterShapes | kPacking | kStates | kSlotIndices;
  static Refusal refuse(const DepthwiseParams& p, const DepthwiseGrads& g);
  static void forward(const DepthwiseParams& p, Context& context);
  static PartialSums<float> backward(const DepthwiseParams& p, const DepthwiseGrads& g,
                                     int spare_parts, Context& context);
};

// The update kernel's lanes lie along the channels. On large rows along time, the channel-first
// kernels are worth their extra launches. So is the channel-last one on long rows with 8 taps,
// whose inputs these tiles load nearly twice, unless the call is an update and so promises one
// launch.
inline bool Update::would_lose(const DepthwiseParams& p, const DepthwiseGrads& g) {
  constexpr int64_t kLargeElements = 1 << 18, kLongRow = 1024;
  if (!p.states.initial && !p.states.final) return true;
  const bool is_long = p.seqlen >= kLongRow && int64_t{p.batch} * p.dim >= 4096 && !p.cu_seqlens;
  if (is_long && p.width > 4 && p.dilation == 1 && p.states.initial.data != p.states.final.data)
    return true;
  return p.x.time_stride == 1 && p.seqlen > greater(p.history(), kMaxShortWidth) &&
         int64_t{p.batch} * p.dim >= kLargeElements / p.seqlen && !ChannelFirstAny::refuse(p, g);
}

// On the shortest rows, a thread for each row beats lanes along time, but only forward.
inline bool suits_a_thread_a_row(const DepthwiseParams& p, const DepthwiseGrads& g, int below) {
  return !g.dy && p.seqlen < below && p.dim >= kWarp && !ChannelLast::refuse(p, g);
}

inline bool ChannelFirst::would_lose(const DepthwiseParams& p, const DepthwiseGrads& g) {
  return suits_a_thread_a_row(p, g, 8);
}

inline bool ChannelFirstAny::would_lose(const DepthwiseParams& p, const DepthwiseGrads& g) {
  return suits_a_thread_a_row(p, g, 16);
}

// Runs after any of those backward kernels. It writes the gradients of the initial states,
// overwrites those of the tokens next to a state, and fills the last `edge_parts` parts of the
// sums.
int edge_parts(const DepthwiseParams& p, const DepthwiseGrads& g);
void edges_backward(const DepthwiseParams& p, const DepthwiseGrads& g,
                    const PartialSums<float>& sums, Context& context);

// Split and normalised outputs, of channel-last input with up to 4 taps. Forward stores no final
// state.
struct Split {
  static constexpr const char* kName = "split";
  static constexpr Features kSupports = kActivation | kPacking | kStates;
  static Refusal refuse(const SplitParams& p, const SplitGrads& g);
  static void forward(const SplitParams& p, Context& context);
  // Whether backward can read this `dy` where it lies. It must be given a copy of any other.
  static bool reads(const View& dy);
  static void backward(const SplitParams& p, const SplitGrads& g, Context& context);
};

// The calls of `Decode` and `Update`, with such outputs.
struct SplitDecode {
  static constexpr const char* kName = "split_decode";
  static constexpr Features kSupports = Decode::kSupports;
  static Refusal refuse(const SplitParams& p, const SplitGrads& g);
  static void forward(const SplitParams& p, Context& context);
};

struct SplitUpdate {
  static constexpr const char* kName = "split_update";
  static constexpr Features kSupports = Update::kSupports;
  static Refusal refuse(const SplitParams& p, const SplitGrads& g);
  static void forward(const SplitParams& p, Context& context);
};

}  // namespace causal_conv::gpu::short_filter
