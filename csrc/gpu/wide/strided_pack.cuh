// Loads and stores eight elements of a tensor. They take one access if all of them
// are wanted, adjacent and aligned, and otherwise one access each.
//
// `E` is the type that a kernel holds them in: the tensor's own 16-bit type, or float for any
// dtype.
#pragma once

#include "gpu/device/pack.cuh"

namespace causal_conv::gpu::wide {

// Loads an aligned pack over `raw` without converting it, so that nothing waits for the load until
// `from_raw` does. Without `has_upper`, the tensor ends after the pack's first half.
template <bool kInHalves, class E>
CC_DEVICE void fetch_raw(Pack<E, 8>& raw, bool wanted, bool has_upper, const char* address,
                         DType dtype) {
  if constexpr (kInHalves) {
    load_global_if<8>(wanted, address, raw.words);
    load_global_if<8>(wanted && has_upper, address + 8, raw.words + 2);
  } else {
    load_global_if<16>(wanted, address, raw.words);
    if constexpr (sizeof(E) == 4)
      load_global_if<16>(wanted && has_upper && dtype == DType::kFloat, address + 16,
                         raw.words + 4);
  }
}

template <class E>
CC_DEVICE Pack<E, 8> from_raw(const Pack<E, 8>& raw, DType dtype) {
  if (sizeof(E) == 2 || dtype == DType::kFloat) return raw;
  const Pack<Half, 8> bits{raw.words[0], raw.words[1], raw.words[2], raw.words[3]};
  return Pack<E, 8>::narrow(dtype == DType::kHalf ? bits.widen()
                                                  : bit_cast<Pack<BFloat16, 8>>(bits).widen());
}

// The bits of `values` in a 16-bit `dtype`.
template <class E>
CC_DEVICE Pack<Half, 8> narrow_bits(DType dtype, const Floats<8>& values) {
  const bool half = sizeof(E) == 2 ? std::is_same_v<E, Half> : dtype == DType::kHalf;
  return half ? Pack<Half, 8>::narrow(values)
              : bit_cast<Pack<Half, 8>>(Pack<BFloat16, 8>::narrow(values));
}

// The reverse of `from_raw`.
template <class E>
CC_DEVICE Pack<E, 8> to_raw(DType dtype, const Floats<8>& values) {
  if (sizeof(E) == 2 || dtype == DType::kFloat) return Pack<E, 8>::narrow(values);
  const Pack<Half, 8> bits = narrow_bits<E>(dtype, values);
  return {bits.words[0], bits.words[1], bits.words[2], bits.words[3]};
}

// The reverse of `fetch_raw`.
template <bool kInHalves, class E>
CC_DEVICE void put_raw(const Pack<E, 8>& raw, bool wanted, bool has_upper, char* address,
                       DType dtype) {
  if constexpr (kInHalves) {
    store_global_if<8>(wanted, address, raw.words);
    store_global_if<8>(wanted && has_upper, address + 8, raw.words + 2);
  } else {
    store_global_if<16>(wanted, address, raw.words);
    if constexpr (sizeof(E) == 4)
      store_global_if<16>(wanted && has_upper && dtype == DType::kFloat, address + 16,
                          raw.words + 4);
  }
}

// Stores the `wanted` elements of a raw pack, which have a bit each.
template <class E>
CC_DEVICE void put_some_raw(const Pack<E, 8>& raw, uint32_t wanted, char* address, DType dtype) {
  const bool is_float = sizeof(E) == 4 && dtype == DType::kFloat;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t half = raw.words[i / 2] >> i % 2 * 16;
    store_global_if<2>(!is_float && wanted >> i & 1, address + 2 * i, &half);
    if constexpr (sizeof(E) == 4)
      store_global_if<4>(is_float && wanted >> i & 1, address + 4 * i, raw.words + i);
  }
}

// `exact`, rounded to `dtype`.
template <class E>
CC_DEVICE Pack<E, 8> round_to(DType dtype, const Floats<8>& exact) {
  return from_raw(to_raw<E>(dtype, exact), dtype);
}

// Eight tokens of one channel, a dilation apart.
struct StridedPack {
  int row, channel, token;
  int dilation;
  uint32_t wanted;  // a bit for each element

  // Elements that are not wanted come as +0.
  template <class E>
  CC_DEVICE Pack<E, 8> load(const View& view) const {
    if (sizeof(E) == 2 || view.dtype == DType::kFloat) return load_bits<E>(view);
    const Pack<Half, 8> bits = load_bits<Half>(view);
    return from_raw<E>({bits.words[0], bits.words[1], bits.words[2], bits.words[3]}, view.dtype);
  }

  template <class E>
  CC_DEVICE void store(const View& view, const Floats<8>& values) const {
    if (sizeof(E) == 4 && view.dtype == DType::kFloat)
      return store_bits(view, Pack<float, 8>::narrow(values));
    store_bits(view, narrow_bits<E>(view.dtype, values));
  }

 private:
  CC_DEVICE int64_t stride(const View& view) const { return view.time_stride * dilation; }

  CC_DEVICE bool is_pack(const View& view, const void* first) const {
    return wanted == 0xff && stride(view) == 1 && reinterpret_cast<uintptr_t>(first) % 16 == 0;
  }

  template <class T>
  CC_DEVICE Pack<T, 8> load_bits(const View& view) const {
    const T* first = view.at<T>(row, channel, token);
    const bool whole = is_pack(view, first);
    const auto pack = Pack<T, 8>::load_branching(whole, first);
    if (whole || !wanted) return pack;
    Pack<T, 1> elements[8];
#pragma unroll
    for (int i = 0; i < 8; ++i, first += stride(view))
      elements[i] = Pack<T, 1>::load_if(wanted >> i & 1, first);
    return pack.gather([&](int i) { return elements[i][0]; });
  }

  template <class T>
  CC_DEVICE void store_bits(const View& view, const Pack<T, 8>& pack) const {
    T* first = view.at<T>(row, channel, token);
    if (is_pack(view, first)) return pack.store(first);
    if (!wanted) return;
#pragma unroll
    for (int i = 0; i < 8; ++i, first += stride(view)) {
      const uint32_t word =
          sizeof(T) == 4 ? pack.words[i % pack.kWords] : pack.words[i / 2] >> i % 2 * 16;
      store_global_if<sizeof(T)>(wanted >> i & 1, first, &word);
    }
  }
};

}  // namespace causal_conv::gpu::wide
