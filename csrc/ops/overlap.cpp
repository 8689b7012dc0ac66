#include "ops/overlap.h"

#include <algorithm>

namespace causal_conv::ops {
namespace {

// The address of a corner: bit `axis` of `corner` picks that axis's last index.
uintptr_t corner_address(const Argument& tensor, unsigned corner) {
  int64_t offset = 0;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (corner >> axis & 1) offset += (tensor.sizes[axis] - 1) * tensor.strides[axis];
  }
  return reinterpret_cast<uintptr_t>(tensor.data) + offset * size_of(tensor.dtype);
}

// Spends the distance to `address` on the axes, the longest stride first.
bool has_element_at(const Argument& tensor, uintptr_t address) {
  const auto start = reinterpret_cast<uintptr_t>(tensor.data);
  if (address < start) return false;
  auto rest = static_cast<int64_t>((address - start) / size_of(tensor.dtype));
  for (unsigned spent = 0;;) {
    int longest = -1;
    for (int axis = 0; axis < tensor.rank(); ++axis) {
      if (spent >> axis & 1 || tensor.strides[axis] == 0) continue;
      if (longest < 0 || tensor.strides[axis] > tensor.strides[longest]) longest = axis;
    }
    if (longest < 0) return rest == 0;
    const int64_t stride = tensor.strides[longest];
    rest -= std::min(rest / stride, tensor.sizes[longest] - 1) * stride;
    spent |= 1u << longest;
  }
}

bool holds_a_corner(const Argument& tensor, const Argument& other) {
  for (unsigned corner = 0; corner < 1u << other.rank(); ++corner) {
    if (has_element_at(tensor, corner_address(other, corner))) return true;
  }
  return false;
}

bool lies_before(const Argument& a, const Argument& b) {
  return corner_address(a, ~0u) + size_of(a.dtype) <= corner_address(b, 0);
}

}  // namespace

bool same_elements(const Argument& a, const Argument& b) {
  if (a.data != b.data || a.dtype != b.dtype || !std::ranges::equal(a.sizes, b.sizes)) return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.sizes[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

void expect_no_self_overlap(const Argument& output) {
  if (!output.data) return;
  for (int axis = 0; axis < output.rank(); ++axis) {
    if (output.sizes[axis] == 1) continue;
    const int64_t stride = output.strides[axis];
    bool repeats = stride == 0;
    for (int other = 0; other < output.rank() && !repeats; ++other) {
      // One step along the other axis lands on an element of this one.
      repeats = other != axis && output.sizes[other] > 1 &&
                output.strides[other] < stride * output.sizes[axis] &&
                output.strides[other] >= stride && output.strides[other] % stride == 0;
    }
    if (repeats) {
      fail(output.name, " is written, so its elements must not overlap, got shape ", output.shape(),
           " with strides ", describe(output.strides));
    }
  }
}

void expect_no_overlap(const Argument& output, const Argument& other) {
  if (!output.data || !other.data || lies_before(output, other) || lies_before(other, output))
    return;
  if (holds_a_corner(output, other) || holds_a_corner(other, output)) {
    fail(output.name, " is written, so it must not share memory with ", other.name,
         ", but they overlap");
  }
}

}  // namespace causal_conv::ops
