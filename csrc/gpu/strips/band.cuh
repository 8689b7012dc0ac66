// A block's rows of a contiguous image, in shared memory. They are one stretch of global memory, so
// whatever the image's width, they move in aligned words of 16 bytes.
#pragma once

#include "gpu/device/async_copy.cuh"
#include "gpu/device/volume.cuh"
#include "gpu/strips/walk.cuh"

namespace causal_conv::gpu::strips {

inline constexpr int kWordBytes = 16;

// The shared memory of a block's planes. A gap after each keeps them from all starting in one bank.
struct Room {
  Divisor plane_bytes;
  int bytes = 0;

  static CC_INLINE int gap(int plane_bytes) {
    return plane_bytes % (2 * kWordBytes) == 0 ? kWordBytes : 0;
  }
  static int needed(int planes, int plane_bytes) {
    return round_up(planes * (plane_bytes + gap(plane_bytes)), kWordBytes) + kWordBytes;
  }
};

// The rows `begin` to `end` of a block's planes. In shared memory they lie as in global memory, at
// the same address modulo 16, but for the gaps.
template <class T>
class Band {
 public:
  CC_DEVICE Band(const Volume& v, int sample, int channel, int planes, int begin, int end, int size,
                 const Room& room, char* shared)
      : pitch_(static_cast<int>(v.strides[1])), room_(room) {
    begin = clamp(begin, 0, size);
    end = clamp(end, begin, size);
    global_ = v.at<T>(sample, channel, 0, begin, 0);
    const int offset = reinterpret_cast<uintptr_t>(global_) % kWordBytes;
    shared_ = reinterpret_cast<T*>(shared + offset);
    skipped_ = begin * pitch_;
    count_ = ((planes - 1) * size + end - begin) * pitch_;
    // A gap must not cut a word.
    gap_ = offset == 0 && planes > 1 ? Room::gap(room.plane_bytes.value()) / sizeof(T) : 0;
    plane_ = size * pitch_ + gap_;
  }

  CC_DEVICE Image<T> image(int plane) const {
    return {shared_ + (plane * plane_ - skipped_), pitch_, 1};
  }

  // The copies have yet to be awaited.
  CC_DEVICE void load() const {
    move([](T* shared, T* global) { copy_async(shared, global); },
         [](T* shared, T* global) { *shared = *global; });
  }

  CC_DEVICE void store() const {
    move([](T* shared, T* global) { Pack<T, kWord>::load(shared).store(global); },
         [](T* shared, T* global) { *global = *shared; });
  }

 private:
  static constexpr int kWord = kWordBytes / sizeof(T);

  template <class Word, class Element>
  CC_DEVICE void move(Word word, Element element) const {
    const auto with = [&](auto shift) {
      const auto at = [&](auto f, int i) { f(shared_ + (i + shift(i)), global_ + i); };
      const int to_word = -reinterpret_cast<uintptr_t>(global_) % kWordBytes / sizeof(T);
      const int head = lesser(to_word, count_), words = (count_ - head) / kWord * kWord;
      const int thread = threadIdx.x;
#pragma unroll 2
      for (int i = thread * kWord; i < words; i += kThreads * kWord) at(word, head + i);
      if (thread < count_ - words) at(element, thread < head ? thread : words + thread);
    };
    if (gap_ == 0) return with([](int) { return 0; });
    with([&](int i) { return room_.plane_bytes.divide(i * sizeof(T)).quotient * gap_; });
  }

  int pitch_, plane_, gap_, skipped_, count_;
  const Room& room_;
  T *global_, *shared_;
};

}  // namespace causal_conv::gpu::strips
