// An argument's memory under other sizes and strides. It stands for a view that Python would take
// a microsecond to make.
#pragma once

#include <array>

#include "ops/argument.h"

namespace causal_conv::ops {

// An Argument that is copied from one points into it, and must not outlive it.
class Rearranged : public Argument {
 public:
  explicit Rearranged(const Argument& unchanged) : Argument(unchanged) {}
  Rearranged(const Argument& base, Sizes new_sizes, Sizes new_strides);
  Rearranged(const Rearranged&) = delete;

 private:
  std::array<int64_t, kMaxRank> sizes_, strides_;
};

// The start of a buffer that may be larger than `sizes`, along any axis. It may be absent.
Rearranged leading(const Argument& buffer, std::initializer_list<int64_t> sizes,
                   const char* meaning);

}  // namespace causal_conv::ops
