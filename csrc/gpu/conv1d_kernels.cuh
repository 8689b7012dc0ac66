// The kernel families of the 1-D operation. conv1d.cu chooses among them.
#pragma once

#include "core/conv1d_params.h"
#include "gpu/partial_sums.cuh"

namespace causal_conv::gpu {

// A tuned family computes every token but the heads (see head_length), and never touches a state.
// Its backward leaves `spare_parts` parts unwritten at the end of the sums, for the heads' share.

// Widths up to 8, threads side by side along the channels.
bool channel_last_serves(const Conv1dParams& p, const Conv1dGrads& g);
void channel_last_forward(const Conv1dParams& p, Context& context);
PartialSums<float> channel_last_backward(const Conv1dParams& p, const Conv1dGrads& g,
                                         int spare_parts, Context& context);

// Widths up to 8, a thread to each aligned pack of a row. Little dilation, and nothing fused or
// masked unless x and dy are aligned like the result.
bool channel_first_serves(const Conv1dParams& p, const Conv1dGrads& g);
void channel_first_forward(const Conv1dParams& p, Context& context);
PartialSums<float> channel_first_backward(const Conv1dParams& p, const Conv1dGrads& g,
                                          int spare_parts, Context& context);

// Of the calls that channel_first_forward is given, those on contiguous tensors with odd rows.
bool flat_serves(const Conv1dParams& p);
void flat_forward(const Conv1dParams& p, Context& context);

// Widths up to 8 on the other channel-first rows.
bool unaligned_serves(const Conv1dParams& p, const Conv1dGrads& g);
void unaligned_forward(const Conv1dParams& p, Context& context);
PartialSums<float> unaligned_backward(const Conv1dParams& p, const Conv1dGrads& g, int spare_parts,
                                      Context& context);

// One token a sequence, as models and servers lay it out.
bool decode_serves(const Conv1dParams& p);
void decode(const Conv1dParams& p, Context& context);

// Computes the first `tokens` of each sequence from its state, and stores the final state.
bool step_serves(const Conv1dParams& p);
void step(const Conv1dParams& p, int tokens, Context& context);

// Widths from 9 to 256. These take the whole call, its states too: see wide_timeline.cuh.
bool wide_serves(const Conv1dParams& p);
void wide_forward(const Conv1dParams& p, Context& context);
void wide_backward(const Conv1dParams& p, const Conv1dGrads& g, Context& context);
// Stores the final states. With `whole_call` it computes each sequence's only token too.
void wide_states(const Conv1dParams& p, bool whole_call, Context& context);

// Any call at all.
void plain_forward(const Conv1dParams& p, Context& context);
void plain_backward(const Conv1dParams& p, const Conv1dGrads& g, Context& context);

// What a tuned family leaves out, for any states. Backward runs after the family's kernel, and
// overwrites the gradients of the tokens that a state touches.
void plain_edges_forward(const Conv1dParams& p, Context& context);
void plain_states(const Conv1dParams& p, bool whole_call, Context& context);
int plain_edge_parts(const Conv1dParams& p);
void plain_edges_backward(const Conv1dParams& p, const Conv1dGrads& g,
                          const PartialSums<float>& sums, Context& context);

}  // namespace causal_conv::gpu
