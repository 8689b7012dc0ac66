// The torch ops behind the dense causal functions: the pass alone, and a whole layer in one call.
// Users get their errors from causal_conv/_dense/arguments.py. The checks here guard the memory.
#include "ops/general_call.h"
#include "ops/overlap.h"

namespace causal_conv::ops {
namespace {

#ifdef CC_HAS_GPU

// A tensor of (batch, channels, time, ...), with time as the volume's first axis.
Volume time_first(const Argument& tensor) {
  const auto stride = [&](int axis) {
    return axis < tensor.rank() && tensor.sizes[axis] > 1 ? tensor.strides[axis] : 0;
  };
  return {tensor.data, stride(0), stride(1), {stride(2), stride(3), stride(4)}};
}

template <class Code>
Code code_of(const char* name, int64_t value, Code last) {
  if (value < 0 || value > static_cast<int>(last)) fail(name, " has no code ", value);
  return static_cast<Code>(value);
}

// One value a channel of `x`, and if `per_sample`, possibly a row of them for each sample.
View channel_values(const char* name, const OptionalTensor& tensor, const Argument& x,
                    bool per_sample) {
  const Argument values(name, tensor);
  values.expect_floating();
  values.expect_device_of(x);
  per_sample &= values.rank() == 2;
  values.expect_shape(x.sizes.subspan(!per_sample, 1 + per_sample), "one value a channel");
  return per_sample ? values.view(0, 1, -1) : values.view(-1, 0, -1);
}

ChannelActivation activation_of(const Argument& x, int64_t code, const OptionalTensor& alpha,
                                const OptionalTensor& beta, bool log_scale) {
  ChannelActivation f{code_of("activation", code, Nonlinearity::kSnake),
                      channel_values("alpha", alpha, x, false),
                      channel_values("beta", beta, x, false), log_scale};
  if (f.kind == Nonlinearity::kSnake && !f.alpha) fail("Snake needs alpha");
  if (!f.beta) f.beta = f.alpha;
  return f;
}

// The pass that only copies `x`.
PrologueParams plain_pass(const Argument& x) {
  if (x.rank() < 3 || x.rank() > 2 + kAxes || !x.data || x.dtype > DType::kFloat ||
      !runs_gpu_kernels(x)) {
    fail("the dense ops take GPU tensors of 3 to 5 axes and 16 or 32 bits, got ", x.dtype_name(),
         " ", x.shape(), " on ", x.device_name());
  }
  PrologueParams p;
  p.dtype = x.dtype;
  p.batch = p.slots.count = x.size(0);
  p.channels = x.size(1);
  for (int i = 2; i < x.rank(); ++i) p.axes[i - 2].size = x.size(i);
  p.x = time_first(x);
  return p;
}

class PassCall {
 public:
  const Argument x;
  PrologueParams params = plain_pass(x);
  Integers sizes{x.sizes.begin(), x.sizes.end()};  // of the result

  PassCall(const Tensor& input, const Integers& borders, int64_t time_border, int64_t space_border)
      : x("x", input) {
    const int rank = x.rank() - 2;
    if (std::ssize(borders) != 2 * rank) fail("borders must have two values an axis");
    int64_t tokens = 1;
    for (int i = 0; i < rank; ++i) {
      const auto [least, most] = std::minmax(borders[i], borders[rank + i]);
      sizes[2 + i] += borders[i] + borders[rank + i];
      if (least < 0 || most > kMaxLength || (tokens *= sizes[2 + i]) > kMaxLength) {
        fail("borders must not be negative, and a sample must have at most 2^30 tokens with them");
      }
      params.axes[i] = {x.size(2 + i), int(borders[i]), int(borders[rank + i]),
                        code_of("border", i ? space_border : time_border, Border::kReflect)};
    }
  }

  void set_prologue(int64_t norm, const OptionalTensor& scale, const OptionalTensor& shift,
                    double eps, double gain, const ChannelActivation& activation) {
    params.norm = code_of("norm", norm, Norm::kL2);
    params.scale = channel_values("scale", scale, x, true);
    params.shift = channel_values("shift", shift, x, true);
    params.eps = static_cast<float>(eps);
    params.gain = static_cast<float>(gain);
    params.activation = activation;
  }

  // With `slots`, the states are a pool, whose first axis may have any size.
  void set_states(const Argument& initial, const Argument& final, const Argument& slots,
                  const Argument& has_initial) {
    PrologueParams& p = params;
    for (const Argument* indices : {&slots, &has_initial}) {
      indices->expect_shape({p.batch}, "one value a sample");
      indices->expect_device_of(x);
    }
    slots.expect_integer();
    if (has_initial.dtype != DType::kBool) has_initial.expect_integer();
    p.slots = {slots.view(0, -1, -1), has_initial.view(0, -1, -1),
               slots && final.rank() > 0 ? final.size(0) : p.batch};
    p.initial_len = columns_of(initial, p.axes[0].before);
    p.final_len = columns_of(final, p.axes[0].before + p.axes[0].size);
    p.initial = time_first(initial);
    p.final = time_first(final);
    expect_no_self_overlap(final);
    expect_no_overlap(final, x);

    // A sample that starts afresh has no state to reflect.
    int columns = slots || has_initial ? 0 : p.initial_len;
    for (const BorderedAxis& a : p.axes) {
      if (a.border == Border::kReflect && greater(a.before - columns, a.after) >= a.size + columns)
        fail("x must be longer than the padding that reflects it, got shape ", x.shape());
      columns = 0;
    }
  }

  bool changes_x() const {
    const PrologueParams& p = params;
    return p.norm != Norm::kNone || p.gain != 1 || p.scale || p.shift ||
           p.activation.kind != Nonlinearity::kNone || !std::ranges::equal(sizes, x.sizes);
  }

 private:
  int columns_of(const Argument& states, int most) const {
    if (!states) return 0;
    Integers expected(x.sizes.begin(), x.sizes.end());
    expected[0] = params.slots.count;
    expected[2] = states.rank() > 2 ? lesser(states.size(2), most) : most;
    states.expect_shape(expected, "the last inputs of each sample");
    states.expect_dtype_of(x);
    states.expect_device_of(x);
    return states.size(2);
  }
};

Tensor run_pass(PrologueParams p, const Tensor& y, Context& context) {
  p.y = time_first(Argument("output", y, Access::kWrite));
  gpu::prologue(p, context);
  return y;
}

Tensor prologue_op(Tensor x, OptionalTensor initial_states, Integers borders, int64_t time_border,
                   int64_t space_border, int64_t norm, OptionalTensor scale, OptionalTensor shift,
                   double eps, double gain, int64_t activation, OptionalTensor alpha,
                   OptionalTensor beta, bool log_scale) {
  PassCall pass(x, borders, time_border, space_border);
  pass.set_prologue(norm, scale, shift, eps, gain,
                    activation_of(pass.x, activation, alpha, beta, log_scale));
  pass.set_states({"initial_states", initial_states}, {}, {}, {});
  TorchContext context(pass.x);
  return run_pass(pass.params, empty_channels_last(pass.x, pass.sizes), context);
}

// And aligned, as a new tensor is.
bool is_dense_channels_last(const Argument& tensor) {
  const Volume v = time_first(tensor);
  int64_t stride = tensor.size(1);
  for (int i = tensor.rank() - 1; i >= 2; stride *= tensor.size(i--)) {
    if (tensor.size(i) > 1 && tensor.strides[i] != stride) return false;
  }
  return v.channel_stride <= 1 && (tensor.size(0) == 1 || v.batch_stride == stride) &&
         reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0;
}

// The result of a transposed convolution, which runs as the input's gradient of a plain one. That
// one's `padding` is never negative.
Tensor empty_transposed(const Argument& u, const Argument& weight, const Integers& stride,
                        Integers& padding, int64_t groups) {
  const int rank = u.rank() - 2;
  if (weight.rank() != u.rank() || std::ssize(stride) != rank || std::ssize(padding) != 2 * rank) {
    fail("x ", u.shape(), ", weight ", weight.shape(), " and the options do not agree");
  }
  Integers sizes{u.size(0), weight.size(1) * groups};
  for (int i = 0; i < rank; ++i) {
    if (weight.size(2 + i) < stride[i]) fail("a fused transposed filter must cover its stride");
    sizes.push_back((u.size(2 + i) - 1) * stride[i] + weight.size(2 + i) - padding[i] -
                    padding[rank + i]);
    padding[rank + i] = greater<int64_t>(padding[rank + i], 0);
  }
  return empty_channels_last(u, sizes);
}

// `final_states` may be `initial_states`. That pool is written last, when nothing can fail. With
// `activated`, the next layer's activation goes there, and the result is left without it.
Tensor dense_layer(Tensor x, OptionalTensor initial_states, Integers borders, int64_t time_border,
                   int64_t space_border, int64_t norm, OptionalTensor scale, OptionalTensor shift,
                   double eps, double gain, int64_t activation, OptionalTensor alpha,
                   OptionalTensor beta, bool log_scale, Tensor weight, OptionalTensor bias_,
                   OptionalTensor residual_, Integers stride, Integers padding, Integers dilation,
                   int64_t groups, bool transposed, bool allow_tf32, int64_t next_activation,
                   OptionalTensor next_alpha, OptionalTensor next_beta, bool next_log_scale,
                   OptionalTensor final_states, OptionalTensor slots, OptionalTensor has_initial,
                   OptionalTensor activated_) {
  // ---- The pass ----
  PassCall pass(x, borders, time_border, space_border);
  const Argument initial("initial_states", initial_states);
  const Argument final("final_states", final_states, Access::kWrite);
  pass.set_prologue(norm, scale, shift, eps, gain,
                    activation_of(pass.x, activation, alpha, beta, log_scale));
  pass.set_states(initial, final, {"conv_state_indices", slots},
                  {"has_initial_state", has_initial});
  PrologueParams p = pass.params;
  const bool in_place = final.data && final.data == initial.data;
  // A single image is its own state.
  const bool is_state = final && !in_place && std::ranges::equal(final.sizes, pass.sizes) &&
                        is_dense_channels_last(final);
  if (in_place || is_state) p.final_len = 0;
  TorchContext context(pass.x);
  Tensor u = x;
  if (is_state || pass.changes_x()) {
    u = run_pass(p, is_state ? *final_states : empty_channels_last(pass.x, pass.sizes), context);
  } else if (p.final_len > 0) {
    gpu::prologue(p, context);
  }

  // ---- The convolution ----
  const Argument input("x", u), bias("bias", bias_), residual("residual", residual_);
  const Tensor grown =
      transposed ? empty_transposed(input, {"weight", weight}, stride, padding, groups) : u;
  ConvCall conv(grown, weight, stride, padding, dilation, groups, true, allow_tf32);
  const Tensor y = transposed ? grown : conv.empty(conv.output_sizes());
  const Argument output("output", y, Access::kWrite);
  if (transposed) input.expect_shape(conv.output_sizes(), "that the weight and the padding imply");
  bias.expect_shape({output.size(1)}, "one value an output channel");
  const Argument activated("activated", activated_, Access::kWrite);
  for (auto* like : {&residual, &activated}) like->expect_shape(output.sizes, "that of the output");
  if (activated && !(next_activation && is_dense_channels_last(activated))) {
    fail("activated must be a new channels-last tensor, and needs an activation");
  }
  for (const Argument* added : {&bias, &residual, &activated}) {
    added->expect_dtype_of(input);
    added->expect_device_of(input);
  }
  conv.params.bias = bias.view(-1, 0, -1);
  conv.params.y = conv.volume(transposed ? input : output);

  Epilogue epilogue{0,
                    activation_of(output, next_activation, next_alpha, next_beta, next_log_scale)};
  OptionalTensor addend = residual_;
  if (residual && !is_dense_channels_last(residual)) {
    addend = run_pass(plain_pass(residual), empty_channels_last(output, output.sizes), context);
  }
  if (residual) epilogue.to_residual = Argument("residual", addend).data - output.data;
  if (activated) epilogue.to_activated = activated.data - output.data;
  if (!transposed) conv.arrange_input(u, context);
  if (!epilogue || !gpu::try_fused(conv.params, transposed, epilogue, context)) {
    transposed ? gpu::general_transposed(conv.params, context)
               : gpu::general_forward(conv.params, context);
    PrologueParams finish = plain_pass(output);
    finish.to_addend = epilogue.to_residual;
    if (activated && residual) run_pass(finish, y, context), finish.to_addend = 0;
    finish.activation = epilogue.activation;
    if (epilogue) run_pass(finish, activated ? *activated_ : y, context);
  }

  // ---- The pool ----
  if (slots) {
    PrologueParams result = plain_pass(output);
    result.y = result.x;
    result.slots = p.slots;
    gpu::fill_unserved(result, context);
  }
  if (in_place) {
    PrologueParams last_columns = plain_pass(input);
    last_columns.final = p.final;
    last_columns.final_len = pass.params.final_len;
    last_columns.slots = p.slots;
    gpu::prologue(last_columns, context);
  }
  return y;
}

void implement_dense(Library& m) {
  m.impl("prologue", TORCH_BOX(&prologue_op));
  m.impl("dense_layer", TORCH_BOX(&dense_layer));
}

#endif

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(causal_conv, m) {
  const std::string pass =
      "Tensor x, Tensor? initial_states, int[] borders, int time_border, int space_border, "
      "int norm, Tensor? scale, Tensor? shift, float eps, float gain, "
      "int activation, Tensor? alpha, Tensor? beta, bool log_scale";
  define(m, "prologue", pass);
  define(
      m, "dense_layer",
      pass +
          ", Tensor weight, Tensor? bias, Tensor? residual, int[] stride, int[] padding, "
          "int[] dilation, int groups, bool transposed, bool allow_tf32, int next_activation, "
          "Tensor? next_alpha, Tensor? next_beta, bool next_log_scale, Tensor(a!)? final_states, "
          "Tensor? slots, Tensor? has_initial, Tensor(b!)? activated=None");
}

#ifdef CC_HAS_GPU
CC_IMPLEMENT_OPS(implement_dense)
#endif

}  // namespace causal_conv::ops
