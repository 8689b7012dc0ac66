// Moves elements between tensors, of any dtype and strides, and the workspace's arrays of Real.
#pragma once

#include "core/view.h"
#include "cpu/scalar.h"
#include "cpu/simd/columns.h"

namespace causal_conv::cpu::CC_ISA {

// `count` lines of `length` elements. In a tensor, the elements lie `stride` apart and the lines
// `line_stride`. In the workspace the elements are adjacent, and the lines lie `pitch` apart.
struct Lines {
  int length;
  int64_t stride;
  int count = 1;
  int64_t line_stride = 0;
  int pitch = 0;

  bool has_whole_vectors() const { return stride == 1 && length >= kLanes; }
};

// The type of a vector's worth of T, and of each lane of it.
template <class T>
using Packed = decltype(narrow(Vector{}, Tag<T>{}));
template <class T>
using Lane = std::conditional_t<sizeof(T) == 2, uint16_t, T>;

// A last vector that is not whole overlaps the one before it, where there is one.
template <class F>
CC_INLINE void for_each_vector_within(int length, F body) {
  int i = 0;
  for (; i + 2 * kLanes <= length; i += 2 * kLanes) body(i), body(i + kLanes);
  for (; i < length; i += kLanes) body(lesser(i, length - kLanes));
}

// For lines that are adjacent columns of an array with kColumns of them. Does whole vectors, and
// returns how many elements of each line that made.
template <int kColumns, class T>
CC_INLINE int read_columns(Real* to, const Lane<T>* from, const Lines& lines) {
  // The array may end with the last column that is wanted.
  const int rows = lines.count == kColumns ? lines.length : lines.length - 1;
  int i = 0;
  for (; i + kLanes <= rows; i += kLanes, from += kColumns * kLanes) {
    Vector v[kColumns];
    CC_UNROLL
    for (int k = 0; k < kColumns; ++k) v[k] = widen(load<Packed<T>>(from + k * kLanes), Tag<T>{});
    split_columns(v);
    CC_UNROLL
    for (int k = 0; k < kColumns; ++k) {
      if (k < lines.count) store(to + k * lines.pitch + i, v[k]);
    }
  }
  return i;
}

template <class T>
void read_lines(Real* to, const T* elements, Lines lines) {
  const auto* from = reinterpret_cast<const Lane<T>*>(elements);
#ifndef CC_FP64
  if (lines.line_stride == 1 && lines.count <= lines.stride) {
    const int done = lines.stride == 2   ? read_columns<2, T>(to, from, lines)
                     : lines.stride == 3 ? read_columns<3, T>(to, from, lines)
                     : lines.stride == 4 ? read_columns<4, T>(to, from, lines)
                                         : 0;
    if (done == lines.length) return;
    to += done, from += done * lines.stride, lines.length -= done;
  }
#endif
  for (int line = 0; line < lines.count; ++line, from += lines.line_stride, to += lines.pitch) {
    if (lines.length < kLanes) {
      Packed<T> packed = {};
      for (int lane = 0; lane < lines.length; ++lane) packed[lane] = from[lane * lines.stride];
      store(to, widen(packed, Tag<T>{}));
    } else if (lines.stride == 1) {
      for_each_vector_within(
          lines.length, [&](int i) { store(to + i, widen(load<Packed<T>>(from + i), Tag<T>{})); });
    } else {
      for_each_vector_within(lines.length, [&](int i) {
        const auto* first = from + i * lines.stride;
        Packed<T> packed = {};
        CC_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) packed[lane] = first[lane * lines.stride];
        store(to + i, widen(packed, Tag<T>{}));
      });
    }
  }
}

template <class T>
void write_lines(T* elements, const Real* from, const Lines lines) {
  auto* to = reinterpret_cast<Lane<T>*>(elements);
  for (int line = 0; line < lines.count; ++line, to += lines.line_stride, from += lines.pitch) {
    if (lines.length < kLanes) {
      const Packed<T> packed = narrow(load(from), Tag<T>{});
      for (int lane = 0; lane < lines.length; ++lane) to[lane * lines.stride] = packed[lane];
    } else if (lines.stride == 1) {
      for_each_vector_within(lines.length,
                             [&](int i) { store(to + i, narrow(load(from + i), Tag<T>{})); });
    } else {
      for_each_vector_within(lines.length, [&](int i) {
        auto* first = to + i * lines.stride;
        const Packed<T> packed = narrow(load(from + i), Tag<T>{});
        CC_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) first[lane * lines.stride] = packed[lane];
      });
    }
  }
}

// Calls `f(Tag<T>{})` and returns true where this build converts `dtype` a vector at a time.
template <class F>
CC_INLINE bool dispatch_packed(DType dtype, F f) {
#ifndef CC_FP64
  if (dtype == DType::kHalf) return f(Tag<Half>{}), true;
  if (dtype == DType::kBFloat16) return f(Tag<BFloat16>{}), true;
#endif
  return dtype == kDTypeOf<Real> && (f(Tag<Real>{}), true);
}

// The lines start at (row, channel, t). A short one may spoil the rest of its vector in `to`.
inline void read(Real* to, const View& view, int64_t row, int64_t channel, int64_t t,
                 const Lines& lines) {
  const auto packed = [&]<class T>(Tag<T>) { read_lines(to, view.at<T>(row, channel, t), lines); };
  if (dispatch_packed(view.dtype, packed)) return;
  const View flat{view.data, 1, lines.line_stride, lines.stride, view.dtype};
  const int64_t first =
      row * view.batch_stride + channel * view.channel_stride + t * view.time_stride;
  for (int line = 0; line < lines.count; ++line, to += lines.pitch) {
    for (int i = 0; i < lines.length; ++i) to[i] = load_any<Scalar, Real>(flat, first, line, i);
  }
}

inline void write(const View& view, int64_t row, int64_t channel, int64_t t, const Real* from,
                  const Lines& lines) {
  const auto packed = [&]<class T>(Tag<T>) {
    write_lines(view.at<T>(row, channel, t), from, lines);
  };
  if (dispatch_packed(view.dtype, packed)) return;
  const View flat{view.data, 1, lines.line_stride, lines.stride, view.dtype};
  const int64_t first =
      row * view.batch_stride + channel * view.channel_stride + t * view.time_stride;
  for (int line = 0; line < lines.count; ++line, from += lines.pitch) {
    for (int i = 0; i < lines.length; ++i) store_any<Scalar>(flat, first, line, i, from[i]);
  }
}

}  // namespace causal_conv::cpu::CC_ISA
