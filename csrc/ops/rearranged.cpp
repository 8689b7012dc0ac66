#include "ops/rearranged.h"

#include <algorithm>

namespace causal_conv::ops {

Rearranged::Rearranged(const Argument& base, Sizes new_sizes, Sizes new_strides) : Argument(base) {
  std::ranges::copy(new_sizes, sizes_.begin());
  std::ranges::copy(new_strides, strides_.begin());
  sizes = {sizes_.data(), new_sizes.size()};
  strides = {strides_.data(), new_strides.size()};
  if (std::ranges::count(sizes, 0)) data = nullptr;
}

Rearranged leading(const Argument& buffer, std::initializer_list<int64_t> sizes,
                   const char* meaning) {
  if (!buffer) return Rearranged(buffer);
  if (!std::ranges::equal(buffer.sizes, sizes, std::ranges::greater_equal{})) {
    fail(buffer.name, " must have shape ", describe(sizes), " or larger, ", meaning, ", got ",
         buffer.shape());
  }
  return Rearranged(buffer, sizes, buffer.strides);
}

}  // namespace causal_conv::ops
