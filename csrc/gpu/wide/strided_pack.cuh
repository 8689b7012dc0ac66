// Loads and stores eight elements along one axis of a tensor. They take one access if all of them
// are wanted, adjacent and aligned, two if that holds of each half, and otherwise one access each.
//
// `E` is the type that a kernel holds them in: the tensor's own 16-bit type, or float for any
// dtype.
#pragma once

#include "gpu/device/pack.cuh"

namespace causal_conv::gpu::wide {

// Loads an aligned pack, or zeros, without converting it. So nothing waits for the load until
// `from_raw` converts it.
template <class E>
CC_DEVICE Pack<E, 8> fetch_raw(bool wanted, const char* address, DType dtype) {
  Pack<E, 8> raw{};
  load_global_if<16>(wanted, address, raw.words);
  if constexpr (sizeof(E) == 4)
    load_global_if<16>(wanted && dtype == DType::kFloat, address + 16, raw.words + 4);
  return raw;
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

template <class E>
CC_DEVICE void put_rounded(bool wanted, char* address, DType dtype, const Floats<8>& values) {
  if (sizeof(E) == 4 && dtype == DType::kFloat)
    return Pack<float, 8>::narrow(values).store_if(wanted, address);
  narrow_bits<E>(dtype, values).store_if(wanted, address);
}

// `exact`, rounded to `dtype`.
template <class E>
CC_DEVICE Pack<E, 8> round_to(DType dtype, const Floats<8>& exact) {
  if (sizeof(E) == 2 || dtype == DType::kFloat) return Pack<E, 8>::narrow(exact);
  const Pack<Half, 8> bits = narrow_bits<E>(dtype, exact);
  return from_raw<E>({bits.words[0], bits.words[1], bits.words[2], bits.words[3]}, dtype);
}

struct StridedPack {
  int row, channel, token;
  bool along_time;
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
  CC_DEVICE int64_t stride(const View& view) const {
    return along_time ? view.time_stride * dilation : view.channel_stride;
  }

  CC_DEVICE bool is_pack(const View& view, const void* first) const {
    return wanted == 0xff && stride(view) == 1 && reinterpret_cast<uintptr_t>(first) % 16 == 0;
  }

  // As with a count of channels that only 4 divides.
  template <class T>
  CC_DEVICE bool is_in_halves(const View& view, const T* first) const {
    return !along_time && wanted == (wanted & 0x11) * 0xf && stride(view) == 1 &&
           is_aligned(first, 4 * sizeof(T));
  }

  template <class T>
  CC_DEVICE Pack<T, 8> load_bits(const View& view) const {
    const T* first = view.at<T>(row, channel, token);
    const bool whole = is_pack(view, first);
    const auto pack = Pack<T, 8>::load_branching(whole, first);
    if (whole || !wanted) return pack;
    if (is_in_halves(view, first)) {
      const Pack<T, 4> halves[] = {Pack<T, 4>::load_if(wanted & 1, first),
                                   Pack<T, 4>::load_if(wanted >> 4, first + 4)};
      return bit_cast<Pack<T, 8>>(halves);
    }
    return pack.gather([&](int i) { return wanted >> i & 1 ? first[i * stride(view)] : T{}; });
  }

  template <class T>
  CC_DEVICE void store_bits(const View& view, const Pack<T, 8>& pack) const {
    T* first = view.at<T>(row, channel, token);
    if (is_pack(view, first)) return pack.store(first);
    if (!wanted) return;
    if (is_in_halves(view, first)) {
      store_global_if<4 * sizeof(T)>(wanted & 1, first, pack.words);
      return store_global_if<4 * sizeof(T)>(wanted >> 4, first + 4, pack.words + pack.kWords / 2);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i, first += stride(view)) {
      if (wanted >> i & 1) *first = pack[i];
    }
  }
};

}  // namespace causal_conv::gpu::wide
