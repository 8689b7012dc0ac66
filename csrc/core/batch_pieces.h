// Runs a general convolution on pieces of its batch.
#pragma once

#include "core/general_params.h"

namespace causal_conv {

inline void advance(void*& data, int64_t elements, DType dtype) {
  if (data) data = static_cast<char*>(data) + elements * size_of(dtype);
}

inline GeneralParams with_batch(GeneralParams p, int batch) {
  p.batch = batch;
  return p;
}

// Calls `run(p, g)` on consecutive pieces of the batch, which is halved until it is not
// `too_large(p, g)`. The pieces have no weight gradient, since that is a sum over all of them.
template <class TooLarge, class Run>
void for_each_piece(GeneralParams p, const GeneralGrads& whole, TooLarge too_large, Run run) {
  GeneralGrads g{whole.dy, whole.dx, {}, {}};
  int left = p.batch;
  while (p.batch > 1 && too_large(p, g)) p.batch -= p.batch / 2;
  for (; left > 0; left -= p.batch) {
    p.batch = lesser(p.batch, left);
    run(p, g);
    for (Volume* v : {&p.x, &p.y, &g.dy, &g.dx})
      advance(v->data, p.batch * v->batch_stride, p.dtype);
  }
}

}  // namespace causal_conv
