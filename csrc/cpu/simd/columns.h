// Splits an array of short rows into its columns, in registers. Filters and states are stored with
// their taps adjacent, and a decode step would spend most of its time gathering them.
#pragma once

#include <utility>

#include "cpu/simd/vector.h"

namespace causal_conv::cpu::CC_ISA {

// Lane i is lane `index(i)` of `a` followed by `b`. Compilers turn this into their best shuffle.
template <class Index, int... kLane>
CC_INLINE Vector shuffle(Vector a, Vector b, Index, std::integer_sequence<int, kLane...>) {
  return Vector{(Index{}(kLane) < kLanes ? a : b)[Index{}(kLane) % kLanes]...};
}

template <class Index>
CC_INLINE Vector shuffle(Vector a, Vector b, Index index) {
  return shuffle(a, b, index, std::make_integer_sequence<int, kLanes>{});
}

// In each group of four lanes: the even or the odd ones of `a`, then those of `b`. Shuffles within
// a group are the cheap ones, so each column crosses groups only once, at the end.
template <int kOdd>
CC_INLINE Vector alternate(Vector a, Vector b) {
  return shuffle(a, b, [](int i) { return i % 4 / 2 * kLanes + i / 4 * 4 + i % 2 * 2 + kOdd; });
}

// Undoes the order that `alternate` leaves a column in.
template <int kColumns>
CC_INLINE Vector in_order(Vector column) {
  return shuffle(column, column, [](int i) {
    const int per_vector = kLanes / kColumns, per_group = 4 / kColumns;
    const int vector = i / per_vector, row = i % per_vector;
    return row / per_group * 4 + vector * per_group + row % per_group;
  });
}

// No two elements of this column lie in the same lane, so they blend into one vector first.
template <int kColumn>
CC_INLINE Vector column_of_three(Vector a, Vector b, Vector c) {
  a = shuffle(a, b, [](int i) { return (kLanes + i) % 3 == kColumn ? kLanes + i : i; });
  a = shuffle(a, c, [](int i) { return (2 * kLanes + i) % 3 == kColumn ? kLanes + i : i; });
  return shuffle(a, a, [](int i) { return (3 * i + kColumn) % kLanes; });
}

// `v` holds kLanes rows of kColumns elements, and then their columns.
template <int kColumns>
CC_INLINE void split_columns(Vector (&v)[kColumns]) {
  const Vector a = v[0], b = v[1];
  if constexpr (kColumns == 2) {
    v[0] = in_order<2>(alternate<0>(a, b));
    v[1] = in_order<2>(alternate<1>(a, b));
  } else if constexpr (kColumns == 3) {
    const Vector c = v[2];
    v[0] = column_of_three<0>(a, b, c);
    v[1] = column_of_three<1>(a, b, c);
    v[2] = column_of_three<2>(a, b, c);
  } else {
    const Vector even[] = {alternate<0>(a, b), alternate<0>(v[2], v[3])};
    const Vector odd[] = {alternate<1>(a, b), alternate<1>(v[2], v[3])};
    v[0] = in_order<4>(alternate<0>(even[0], even[1]));
    v[1] = in_order<4>(alternate<0>(odd[0], odd[1]));
    v[2] = in_order<4>(alternate<1>(even[0], even[1]));
    v[3] = in_order<4>(alternate<1>(odd[0], odd[1]));
  }
}

}  // namespace causal_conv::cpu::CC_ISA
