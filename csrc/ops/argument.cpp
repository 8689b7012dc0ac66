#include "ops/argument.h"

#include <algorithm>

namespace causal_conv::ops {
namespace {

struct KnownDType {
  int32_t torch_dtype;
  DType dtype;
  const char* name;
};

const KnownDType* find_dtype(int32_t torch_dtype) {
  static const KnownDType known[] = {
      {aoti_torch_dtype_bfloat16(), DType::kBFloat16, "bfloat16"},
      {aoti_torch_dtype_float32(), DType::kFloat, "float32"},
      {aoti_torch_dtype_float16(), DType::kHalf, "float16"},
      {aoti_torch_dtype_float64(), DType::kDouble, "float64"},
      {aoti_torch_dtype_int32(), DType::kInt32, "int32"},
      {aoti_torch_dtype_int64(), DType::kInt64, "int64"},
      {aoti_torch_dtype_bool(), DType::kBool, "bool"},
      {aoti_torch_dtype_uint8(), DType::kOther, "uint8"},
      {aoti_torch_dtype_int8(), DType::kOther, "int8"},
      {aoti_torch_dtype_int16(), DType::kOther, "int16"},
      {aoti_torch_dtype_complex64(), DType::kOther, "complex64"},
      {aoti_torch_dtype_complex128(), DType::kOther, "complex128"},
      {aoti_torch_dtype_float8_e4m3fn(), DType::kOther, "float8_e4m3fn"},
      {aoti_torch_dtype_float8_e5m2(), DType::kOther, "float8_e5m2"},
  };
  for (const KnownDType& entry : known) {
    if (entry.torch_dtype == torch_dtype) return &entry;
  }
  return nullptr;
}

}  // namespace

std::string describe(Sizes sizes) {
  std::string text = "(";
  for (size_t i = 0; i < sizes.size(); ++i)
    text.append(i ? ", " : "").append(std::to_string(sizes[i]));
  return text + (sizes.size() == 1 ? ",)" : ")");
}

Argument::Argument(const char* name, const Tensor& tensor, Access access) : name(name) {
  // The dispatcher turns None into an undefined tensor.
  if (!tensor.defined()) fail(name, " must be a tensor, got None");
  read(tensor, access);
}

Argument::Argument(const char* name, const OptionalTensor& tensor, Access access) : name(name) {
  if (tensor && tensor->defined()) read(*tensor, access);
}

void Argument::read(const Tensor& tensor, Access access) {
  handle = tensor.get();
  const auto tensor_sizes = tensor.sizes(), tensor_strides = tensor.strides();
  sizes = {tensor_sizes.data(), tensor_sizes.size()};
  strides = {tensor_strides.data(), tensor_strides.size()};
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(handle, &torch_dtype));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(handle, &device_type));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(handle, &device_index));
  if (const KnownDType* known = find_dtype(torch_dtype)) dtype = known->dtype;

  bool empty = false;
  for (const int64_t size : sizes) {
    if (size > INT32_MAX)
      fail("each dimension of ", name, " must be under 2^31, got shape ", shape());
    empty |= size == 0;
  }
  if (empty) return;
  const void* address =
      access == Access::kWrite ? tensor.mutable_data_ptr() : tensor.const_data_ptr();
  if (!address) fail(name, " must have memory behind it, got a tensor whose storage was freed");
  data = static_cast<char*>(const_cast<void*>(address));
}

bool Argument::is_cpu() const { return device_type == aoti_torch_device_type_cpu(); }

std::string Argument::dtype_name() const {
  const KnownDType* known = find_dtype(torch_dtype);
  return known ? known->name : "another dtype";
}

std::string Argument::device_name() const {
  if (is_cpu()) return "cpu";
  const bool cuda = device_type == aoti_torch_device_type_cuda();
  return cuda ? std::string("cuda:").append(std::to_string(device_index)) : "another device";
}

View Argument::view(int batch_axis, int channel_axis, int time_axis) const {
  if (!data) return {.dtype = dtype};
  const auto stride = [&](int axis) {
    return axis < 0 || axis >= rank() || sizes[axis] == 1 ? 0 : strides[axis];
  };
  return {data, stride(batch_axis), stride(channel_axis), stride(time_axis), dtype};
}

void Argument::expect_floating() const {
  if (handle && dtype > DType::kDouble) {
    fail(name, " must be float16, bfloat16, float32 or float64, got ", dtype_name());
  }
}

void Argument::expect_integer() const {
  if (handle && dtype != DType::kInt32 && dtype != DType::kInt64) {
    fail(name, " must be int32 or int64, got ", dtype_name());
  }
}

void Argument::expect_dtype_of(const Argument& other) const {
  if (handle && torch_dtype != other.torch_dtype) {
    fail(name, " must have the dtype of ", other.name, ", ", other.dtype_name(), ", got ",
         dtype_name());
  }
}

void Argument::expect_device_of(const Argument& other) const {
  if (handle &&
      (device_type != other.device_type || (!is_cpu() && device_index != other.device_index))) {
    fail(name, " must be on the device of ", other.name, ", ", other.device_name(), ", got ",
         device_name());
  }
}

void Argument::expect_shape(Sizes expected, const char* meaning) const {
  if (handle && !std::ranges::equal(sizes, expected)) {
    fail(name, " must have shape ", describe(expected), ", ", meaning, ", got ", shape());
  }
}

}  // namespace causal_conv::ops
