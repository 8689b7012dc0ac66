// What a call asks for beyond a bare convolution, and how a kernel family says what it can do.
//
// A family lists the features that it supports, and is offered only calls that stay within them.
// So a new option runs on the generic kernels until a tuned one has been taught it, and no kernel
// can ignore it.
#pragma once

#include <cstring>

#include "core/context.h"
#include "core/depthwise_params.h"
#include "core/dynamic_params.h"
#include "core/general_params.h"
#include "core/split_params.h"
#include "core/tree_params.h"

namespace causal_conv {

// A set of the bits below.
using Features = uint32_t;

enum Feature : Features {
  kFp64 = 1 << 0,
  kActivation = 1 << 1,
  kDilation = 1 << 2,
  kLookahead = 1 << 3,
  kSharedFilters = 1 << 4,
  kGates = 1 << 5,
  kResidual = 1 << 6,
  kSeqIdx = 1 << 7,
  kCuSeqlens = 1 << 8,
  kStates = 1 << 9,
  kReadSlots = 1 << 10,
  kWriteSlots = 1 << 11,
  kFreshSequences = 1 << 12,
  kRollback = 1 << 13,
  kRing = 1 << 14,
  kEngineSlots = 1 << 15,
  kAccepted = 1 << 16,
};

// The words that complete "this family does not take ...". Null means that it takes the call.
using Refusal = const char*;

inline Refusal first_of(Features features) {
  switch (static_cast<Feature>(features & -features)) {
    case kFp64: return "fp64";
    case kActivation: return "an activation";
    case kDilation: return "a dilation";
    case kLookahead: return "a filter that is not causal";
    case kSharedFilters: return "filters that channels share";
    case kGates: return "gates";
    case kResidual: return "a residual";
    case kSeqIdx: return "seq_idx";
    case kCuSeqlens: return "cu_seqlens";
    case kStates: return "states";
    case kReadSlots: return "conv_state_indices";
    case kWriteSlots: return "write_indices";
    case kFreshSequences: return "has_initial_state";
    case kRollback: return "rollback";
    case kRing: return "cache_seqlens";
    case kEngineSlots: return "an engine's slots";
    case kAccepted: return "counts of accepted tokens";
  }
  return nullptr;
}

// Sets that families often support as a whole. A new feature joins none of them.
inline constexpr Features kFusions = kActivation | kGates | kResidual;
inline constexpr Features kFilterShapes = kDilation | kLookahead | kSharedFilters;
inline constexpr Features kPacking = kSeqIdx | kCuSeqlens;
inline constexpr Features kSlotIndices =
    kReadSlots | kWriteSlots | kFreshSequences | kRollback | kRing;

inline Features when(const auto& given, Feature feature) { return given ? feature : Features{}; }

// These functions bind every field of their struct, in its order. So a new field does not compile
// until someone has decided here whether it is a feature.
inline Features features_of(const Sequences& p) {
  const auto& [batch, dim, seqlen, out_len, width, dilation, pad_left, sequences, seq_idx,
               cu_seqlens, states] = p;
  const auto& [initial, final, initial_len, final_len, slots, read_slots, write_slots, has_initial,
               rollback, ring_counts, accepted, aligned_left, null_slot, padding] = states;
  return when(dilation != 1, kDilation) | when(p.lead() != 0 || out_len != seqlen, kLookahead) |
         when(seq_idx, kSeqIdx) | when(cu_seqlens, kCuSeqlens) |
         when(initial || final_len > 0, kStates) | when(read_slots, kReadSlots) |
         when(write_slots, kWriteSlots) | when(has_initial, kFreshSequences) |
         when(rollback, kRollback) | when(ring_counts, kRing) |
         when(aligned_left || null_slot >= 0, kEngineSlots) | when(accepted, kAccepted);
}

inline Features features_of(const DepthwiseParams& p) {
  const auto& [channels_per_filter, activation, batch_invariant, early_indices, x, y, weight, bias,
               residual, in_gate, out_gate] = static_cast<const DepthwiseOperands&>(p);
  const Features features = features_of(static_cast<const Sequences&>(p)) |
                            when(x.dtype == DType::kDouble, kFp64) |
                            when(activation != Activation::kNone, kActivation) |
                            when(channels_per_filter != 1, kSharedFilters) |
                            when(in_gate || out_gate, kGates) | when(residual, kResidual);
  // No kernel knows these mixes: see DepthwiseParams.
  const bool needs_causal = features & (kGates | kPacking | kStates);
  if ((needs_causal && features & kLookahead) ||
      (features & kGates && features & (kActivation | kResidual)) || !in_gate != !out_gate) {
    throw UnbuiltVariant();
  }
  return features;
}

inline Features features_of(const SplitParams& p) {
  const auto& [conv, parts, part, eps] = p;
  const Features features = features_of(conv);
  if (features & (kLookahead | kSharedFilters | kGates | kResidual)) throw UnbuiltVariant();
  return features;
}

inline Features features_of(const TreeParams& p) {
  const auto& [chain, parents, first_child, next_sibling, parents_out, windows, window_token_stride,
               window_rows, window_count] = p;
  return features_of(chain);
}

inline Features features_of(const DynamicParams& p) {
  const auto& [heads, channels_per_head, x, y, weight, bias] =
      static_cast<const DynamicOperands&>(p);
  return features_of(static_cast<const Sequences&>(p)) | when(x.dtype == DType::kDouble, kFp64);
}

inline Features features_of(const GeneralParams& p) {
  const auto& [dtype, allow_tf32, batch, groups, in_channels, out_channels, axes, x, y, weight,
               bias] = p;
  return when(dtype == DType::kDouble, kFp64);
}

template <class Family>
bool is_switched_off(const Context& context) {
  return context.switched_off && std::strcmp(context.switched_off, Family::kName) == 0;
}

// Why `Family` does not take the call, if it does not. Forward, `g` is empty. A family is a struct:
//
//   kName       what `explain` and the benchmarks call it
//   kSupports   the features that it knows
//   refuse      the sizes and layouts that it cannot run
//   would_lose  optional: those that it can run, but that a later family runs faster
template <class Family, class Params, class Grads>
Refusal refusal_of(const Params& p, const Grads& g, const Context& context) {
  if (const Features unsupported = features_of(p) & ~Family::kSupports)
    return first_of(unsupported);
  if (const Refusal refusal = Family::refuse(p, g)) return refusal;
  if constexpr (requires { Family::would_lose; }) {
    if (Family::would_lose(p, g)) return "a call that another family runs faster";
  }
  return is_switched_off<Family>(context) ? "calls while it is switched off" : nullptr;
}

// Whether `Family` takes the call. If not, `explain` learns why.
template <class Family, class Params, class Grads>
bool takes(const Params& p, const Grads& g, Context& context) {
  const Refusal refusal = refusal_of<Family>(p, g, context);
  if (refusal) context.decline(Family::kName, refusal);
  return !refusal;
}

}  // namespace causal_conv
