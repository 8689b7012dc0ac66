// The pass in front of a dense causal convolution, and what may be fused behind the convolution.
//
//   u = activation(norm(x) * gain * scale + shift), for each token over its channels
//   y = the initial states, then u, with borders around all three axes
//
// Time is the first axis, and a 1-D call has a height and a width of 1.
#pragma once

#include "core/general_params.h"

namespace causal_conv {

// Exported programs store the codes of these three, so a new value goes last.
enum class Norm : uint8_t { kNone, kRms, kL2 };
enum class Border : uint8_t { kZeros, kReplicate, kReflect };
enum class Nonlinearity : uint8_t { kNone, kSilu, kElu, kSnake };

struct ChannelActivation {
  Nonlinearity kind = Nonlinearity::kNone;
  View alpha, beta;        // Snake's, as (-, channel, -)
  bool log_scale = false;  // both hold logarithms
};

struct BorderedAxis {
  int size = 1, before = 0, after = 0;
  Border border = Border::kZeros;

  CC_INLINE int whole() const { return before + size + after; }
};

// Which state each sample has. Without `indices`, sample i has state i.
struct StateSlots {
  View indices, has_initial;
  int count = 0;

  CC_INLINE int64_t of(int sample) const { return indices ? indices.integer(sample) : sample; }
  CC_INLINE bool holds(int64_t slot) const { return slot >= 0 && slot < count; }
};

struct PrologueParams {
  DType dtype = DType::kOther;  // of the volumes; the views may have any floating one
  int batch = 0, channels = 0;
  BorderedAxis axes[kAxes];

  // `y` is dense and channels-last. It is absent where only the final states are wanted.
  Volume x, y;
  int64_t to_addend = 0;  // unless 0, the element this many bytes on is first added to each of x
  // The initial states are the last columns of the border before time. The final states are the
  // last columns before the border after time, without the borders in space.
  Volume initial, final;
  int initial_len = 0, final_len = 0;
  StateSlots slots;

  Norm norm = Norm::kNone;
  float eps = 0, gain = 1;
  View scale, shift;  // (sample, channel, -)
  ChannelActivation activation;
};

// y = activation(y + residual). Each step starts from a rounded value, so that a product's epilogue
// and a pass of its own give the same bits.
struct Epilogue {
  int64_t to_residual = 0;  // the bytes from an output to its residual, or 0 if there is none
  ChannelActivation activation;
  int64_t to_activated = 0;  // the same, to where its activation goes if that is not in its place

  CC_INLINE explicit operator bool() const {
    return to_residual != 0 || activation.kind != Nonlinearity::kNone;
  }
};

}  // namespace causal_conv
