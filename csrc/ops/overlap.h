// Refuses outputs that provably share memory with an input or with themselves. Interleaved slices
// of one buffer span the same addresses and share none, so only a shared element counts as proof.
#pragma once

#include "ops/argument.h"

namespace causal_conv::ops {

// Whether both are the very same elements.
bool same_elements(const Argument& a, const Argument& b);

void expect_no_self_overlap(const Argument& output);
void expect_no_overlap(const Argument& output, const Argument& other);

}  // namespace causal_conv::ops
