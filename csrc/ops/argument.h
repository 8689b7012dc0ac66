// A named tensor argument: its metadata, read once through the stable ABI, and the checks on it.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <initializer_list>
#include <optional>
#include <span>
#include <sstream>
#include <string>

#include "core/view.h"

namespace causal_conv::ops {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = std::span<const int64_t>;

inline constexpr int kMaxRank = 5;

// Throws what Python sees as a RuntimeError.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  std::ostringstream message;
  message << "causal_conv: ";
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

std::string describe(Sizes sizes);

enum class Access { kRead, kWrite };

class Argument {
 public:
  const char* name = "";
  AtenTensorHandle handle = nullptr;  // null: the argument is absent
  Sizes sizes, strides;
  char* data = nullptr;  // null where there are no elements
  DType dtype = DType::kOther;
  int32_t torch_dtype = 0, device_type = 0, device_index = 0;

  Argument() = default;  // absent
  Argument(const char* name, const Tensor& tensor, Access access = Access::kRead);
  Argument(const char* name, const OptionalTensor& tensor, Access access = Access::kRead);

  explicit operator bool() const { return handle != nullptr; }
  int rank() const { return static_cast<int>(sizes.size()); }
  int size(int axis) const { return static_cast<int>(sizes[axis]); }
  bool is_cpu() const;
  std::string shape() const { return describe(sizes); }
  std::string dtype_name() const;
  std::string device_name() const;

  // Names the tensor's axes that serve as a view's batch, channel and time; -1 for none.
  View view(int batch_axis, int channel_axis, int time_axis) const;

  // Each of these passes an absent argument.
  void expect_floating() const;
  void expect_integer() const;
  void expect_dtype_of(const Argument& other) const;
  void expect_device_of(const Argument& other) const;
  void expect_shape(Sizes expected, const char* meaning) const;
  void expect_shape(std::initializer_list<int64_t> expected, const char* meaning) const {
    expect_shape(Sizes(expected.begin(), expected.size()), meaning);
  }

 private:
  void read(const Tensor& tensor, Access access);
};

}  // namespace causal_conv::ops
