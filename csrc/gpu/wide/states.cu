// Stores the final states of wide filters. If a sequence is one token, it computes that token too.
//
//   final[slot, c, :] = the last inputs of the initial state followed by the sequence
//   y[c]              = epilogue(bias[c] + sum_k weight[c, k] * input[c, k])
//
// Grid:    one block for each sequence and group of channels. `slices` threads share a channel.
// Thread:  takes every `slices`-th column and tap. The final state may be the initial one, so it
//          reads everything before a barrier, and writes after it.
// Memory:  a float for each thread, through which the slices' sums are added in order.
// Why:     the generic kernel has one thread move all of a channel's columns, one after another.
#include <bit>

#include "core/depthwise_formula.h"
#include "gpu/device/math.cuh"
#include "gpu/wide/family.cuh"

namespace causal_conv::gpu::wide {
namespace {

constexpr int kThreads = 256;
// More columns take more registers, and fewer take more threads. Retune with a wide decode.
constexpr int kThreadColumns = 8;

__global__ void CC_BOUNDS(kThreads, 1)
    long_states_kernel(CC_PARAM DepthwiseParams p, CC_PARAM Divisor groups, int slices,
                       bool along_columns, bool single_step) {
  const Formula<Math, float> formula{p};
  const int channels = kThreads / slices;
  const int slice = along_columns ? threadIdx.x % slices : threadIdx.x / channels;
  const int own = along_columns ? threadIdx.x / slices : threadIdx.x % channels;
  const auto [index, group] = groups.divide(blockIdx.x);
  const int c = group * channels + own;

  // ---- Read the columns, and sum this slice's taps ----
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
  const Sequence::Kind kind = single_step ? token_kind(p, s, 0) : Sequence::kPadding;
  float sum = 0;
  if (kind == Sequence::kLive && c < p.dim) {
#pragma unroll 4
    for (int tap = slice; tap < p.width; tap += slices)
      sum = Math::fma(formula.weight(c, tap), formula.input(s, c, formula.source(0, tap)), sum);
  }
  float* sums = shared_memory<float>();
  sums[slice * channels + own] = sum;
  __syncthreads();

  // ---- Write the columns, and the output ----
#pragma unroll
  for (int i = 0; i < kThreadColumns; ++i) {
    const int age = i * slices + slice + 1;
    if (age <= columns)
      formula.store(p.states.final, s.write_slot, c, final_column(p.states, s, age), values[i]);
  }
  if (!single_step || slice != 0 || c >= p.dim) return;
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
  return std::bit_ceil<uint32_t>(ceil_div(int64_t{p.states.final_len}, kThreadColumns));
}

}  // namespace

Refusal LongStates::refuse(const DepthwiseParams& p, const DepthwiseGrads&) {
  // Old columns must move unchanged, which a float cannot promise of a double.
  if (p.states.initial.dtype == DType::kDouble) return "an fp64 state";
  if (count_slices(p) > kThreads) return "a state of more than 2048 columns";
  const int64_t blocks = p.sequences * ceil_div(int64_t{p.dim} * count_slices(p), kThreads);
  return blocks <= kMaxGridThreads / kThreads ? nullptr : "more states than one grid covers";
}

void LongStates::forward(const DepthwiseParams& p, Context& context) {
  const int slices = count_slices(p);
  const Divisor groups(ceil_div(int64_t{p.dim} * slices, kThreads));
  launch(context, is_single_step(p) ? "wide_step" : "wide_states", long_states_kernel,
         {int64_t{p.sequences} * groups.value(), kThreads, kThreads * sizeof(float)}, p, groups,
         slices, p.states.final.time_stride == 1, is_single_step(p));
}

}  // namespace causal_conv::gpu::wide
