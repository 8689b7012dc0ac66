// Long states: storing them, and decoding one token. Several threads share a channel's columns,
// where plain.cu would walk them one after another.
#include "core/depthwise_formula.h"
#include "gpu/device/math.cuh"
#include "gpu/wide/family.cuh"

namespace causal_conv::gpu::wide {
namespace {

constexpr int kThreads = 256;
constexpr int kThreadColumns = 8;

// A block takes some channels of a sequence, and `slices` threads take each, every `slices`-th
// column and tap. The final state may be the initial one, so all is read before a barrier and
// written after it. With `whole_call` the only token is computed too.
__global__ void CC_BOUNDS(kThreads, 1)
    states_kernel(CC_PARAM DepthwiseParams p, CC_PARAM Divisor groups, int slices,
                  bool along_columns, bool whole_call) {
  const Formula<Math, float> formula{p};
  const int channels = kThreads / slices;
  const int slice = along_columns ? threadIdx.x % slices : threadIdx.x / channels;
  const int own = along_columns ? threadIdx.x / slices : threadIdx.x % channels;
  const auto [index, group] = groups.divide(blockIdx.x);
  const int c = group * channels + own;

  await_prior_kernels();
  const Sequence s = sequence_at(p, index);
  const int columns = c < p.dim ? columns_to_store(p.states, s) : 0;
  float values[kThreadColumns];
#pragma unroll
  for (int i = 0; i < kThreadColumns; ++i) {
    const int age = i * slices + slice + 1;
    const bool kept = age <= columns && survives(p, s, s.end - age);
    values[i] = kept ? formula.input(s, c, s.end - age) : 0;
  }
  const Sequence::Kind kind = whole_call ? token_kind(p, s, 0) : Sequence::kPadding;
  float sum = 0;
  if (kind == Sequence::kLive && c < p.dim) {
#pragma unroll 4
    for (int tap = slice; tap < p.width; tap += slices)
      sum = Math::fma(formula.weight(c, tap), formula.input(s, c, formula.source(0, tap)), sum);
  }
  float* sums = shared_memory<float>();
  sums[slice * channels + own] = sum;
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kThreadColumns; ++i) {
    const int age = i * slices + slice + 1;
    if (age <= columns)
      formula.store(p.states.final, s.write_slot, c, final_column(p.states, s, age), values[i]);
  }
  if (!whole_call || slice != 0 || c >= p.dim) return;
  float y = kind == Sequence::kInvalid ? __builtin_nanf("") : 0.0f;
  if (kind == Sequence::kLive) {
    float z = p.bias ? formula.load(p.bias, 0, c, 0) : 0;
    for (int other = 0; other < slices; ++other) z += sums[other * channels + own];
    y = formula.finish(s, c, 0, z);
  }
  formula.store(p.y, s.row, c, 0, y);
}

// The threads that share a channel's columns.
int count_slices(const DepthwiseParams& p) {
  int slices = 1;
  while (slices <= kThreads && int64_t{slices} * kThreadColumns < p.states.final_len) slices *= 2;
  return slices;
}

}  // namespace

Refusal LongStates::refuse(const DepthwiseParams& p, const DepthwiseGrads&) {
  // Old columns must move unchanged, which a float cannot promise of a double.
  if (p.states.initial.dtype == DType::kDouble) return "fp64";
  const int64_t blocks = p.sequences * ceil_div(int64_t{p.dim} * count_slices(p), kThreads);
  const bool fits = count_slices(p) <= kThreads && blocks <= kMaxGridThreads / kThreads;
  return fits ? nullptr : "a state this large";
}

void LongStates::forward(const DepthwiseParams& p, Context& context) {
  const int slices = count_slices(p);
  const Divisor groups(ceil_div(int64_t{p.dim} * slices, kThreads));
  launch(context, is_single_step(p) ? "wide_step" : "wide_states", states_kernel,
         {int64_t{p.sequences} * groups.value(), kThreads, kThreads * sizeof(float)}, p, groups,
         slices, p.states.final.time_stride == 1, is_single_step(p));
}

}  // namespace causal_conv::gpu::wide
