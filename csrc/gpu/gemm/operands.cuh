// A product's operands in the forms that its kernels read fastest. They are copied where they do
// not lie so already, at every call: nothing is cached.
#pragma once

#include "core/context.h"
#include "core/polyphase.h"

namespace causal_conv::gpu::gemm {

// The second operand: a row for each column of the output, whose chunks match im2col's.
struct FilterMatrix {
  const char* data;
  int64_t row_bytes;
};

// `given` is the call as it came, and `p` is the call with its groups merged.
FilterMatrix filter_matrix(const GeneralParams& given, const GeneralParams& p,
                           const PhaseGroup& phases, Context& context);

// Stores the im2col matrix of `p`, and returns it as a channels-last tensor shaped like the output.
// Each group's channels are its chunks.
Volume store_im2col(const GeneralParams& p, Context& context);

// The same call with one row of taps, on copies whose channels are what all the rows meet.
GeneralParams stack_rows(const GeneralParams& p, Context& context);

// Its channels, which fill whole instructions of the tensor cores.
inline int64_t stacked_channels(const GeneralParams& p) {
  return round_up(int64_t{p.axes[0].taps} * p.axes[1].taps * p.in_channels, 32 / size_of(p.dtype));
}

}  // namespace causal_conv::gpu::gemm
