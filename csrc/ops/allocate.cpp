#include "ops/allocate.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>

namespace causal_conv::ops {
namespace {

using Axes = std::array<int, kMaxRank>;

// Axes from the innermost outwards. A stride of 0 says nothing of an axis's place, so this is no
// strict order: an insertion sort that looks past such axes settles it as torch does.
Axes memory_order(Sizes sizes, Sizes strides) {
  const int rank = static_cast<int>(sizes.size());
  Axes order{};
  for (int placed = 0; placed < rank; ++placed) {
    order[placed] = rank - 1 - placed;
    for (int moving = placed, other = placed - 1; other >= 0; --other) {
      const int inner = order[other], outer = order[moving];
      if (strides[inner] == 0 || strides[outer] == 0) continue;
      if (strides[inner] < strides[outer]) break;
      if (strides[inner] == strides[outer] && sizes[inner] <= sizes[outer]) continue;
      std::swap(order[other], order[moving]);
      moving = other;
    }
  }
  return order;
}

// Whether the elements fill a block of memory, each in a place of its own.
bool is_dense(Sizes sizes, Sizes strides, const Axes& order) {
  if (std::ranges::count(sizes, 0)) return true;
  int64_t expected = 1;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[order[i]] > 1 && strides[order[i]] != expected) return false;
    expected *= sizes[order[i]];
  }
  return true;
}

Tensor empty_in_order(const Argument& like, Sizes sizes, const Axes& order) {
  std::array<int64_t, kMaxRank> strides{};
  int64_t stride = 1;
  for (size_t i = 0; i < sizes.size(); ++i) {
    strides[order[i]] = stride;
    stride *= std::max<int64_t>(sizes[order[i]], 1);
  }
  return empty_strided(like, sizes, {strides.data(), sizes.size()}, like.torch_dtype);
}

// What torch said when an allocation on this thread last failed.
std::string cause_of_failure(const Argument& on) {
  if (void* what = dlsym(RTLD_DEFAULT, "torch_exception_get_what_without_backtrace")) {
    return reinterpret_cast<const char* (*)()>(what)();
  }
  // Before 2.13 torch only logs it. Programs that shrink their batch look for these words.
  return std::string("torch has logged the cause, which most often is: ") +
         (on.is_cpu() ? "DefaultCPUAllocator: can't allocate memory." : "CUDA out of memory.");
}

}  // namespace

Tensor empty_strided(const Argument& on, Sizes sizes, Sizes strides, int32_t torch_dtype) {
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(static_cast<int64_t>(sizes.size()), sizes.data(), strides.data(),
                               torch_dtype, on.device_type, on.device_index, &handle)) {
    // The stable ABI cannot carry an exception's type. _runtime/allocation.py reads these words.
    fail("could not allocate a tensor of shape ", describe(sizes), " with ",
         aoti_torch_dtype_element_size(torch_dtype), "-byte elements on ", on.device_name(), ": ",
         cause_of_failure(on));
  }
  return Tensor(handle);
}

Tensor empty_contiguous(const Argument& like, Sizes sizes) {
  Axes order{};
  for (size_t i = 0; i < sizes.size(); ++i) order[i] = static_cast<int>(sizes.size() - 1 - i);
  return empty_in_order(like, sizes, order);
}

Tensor empty_channels_last(const Argument& like, Sizes sizes) {
  const int rank = static_cast<int>(sizes.size());
  Axes order{1};
  for (int i = 1; i < rank - 1; ++i) order[i] = rank - i;
  return empty_in_order(like, sizes, order);
}

Tensor empty_like(const Argument& like, Sizes sizes) {
  const Axes order = memory_order(sizes, like.strides);
  if (!is_dense(sizes, like.strides, order)) return empty_in_order(like, sizes, order);
  return empty_strided(like, sizes, like.strides, like.torch_dtype);
}

Tensor empty_placeholder(const Argument& like) {
  const int64_t none[] = {0};
  return empty_contiguous(like, none);
}

}  // namespace causal_conv::ops
