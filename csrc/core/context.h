// What a launcher may ask of the framework that called it.
#pragma once

#include <cstdint>

namespace causal_conv {

class Context {
 public:
  void* stream = nullptr;  // the GPU stream to launch on
  int device = 0;
  // A tuned family that is offered no call, so that a benchmark can time the next in line.
  const char* switched_off = nullptr;

  // Uninitialised memory on the call's device, aligned to 64 bytes, that lives as long as the call.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(allocate(count * static_cast<int64_t>(sizeof(T))));
  }

  // Runs `launches` so that no kernel starts before the last scratch is allocated, and a call that
  // runs out of memory has written nothing. They run twice, the first time without their kernels.
  template <class F>
  void allocate_first(const F& launches) {
    if (begin_rehearsal()) {
      launches();
      end_rehearsal();
    }
    launches();
  }

  // Runs `body`, and then frees the scratch memory that it took, for later kernels to use again.
  template <class F>
  void with_own_scratch(F body) {
    const int kept = allocations();
    body();
    free_allocations_after(kept);
  }

  // Every kernel is announced before it starts. False means that the call is only being explained,
  // and the kernel must not run.
  virtual bool announce(const char* kernel) = 0;

  // Notes, for `explain`, that a tuned family does not take `what` the call has.
  virtual void decline(const char* /*family*/, const char* /*what*/) {}

  // Splits [0, count) over the framework's CPU threads, in ranges of `grain` or more.
  template <class F>
  void parallel_for(int64_t count, int64_t grain, const F& body) {
    const RangeFunction call = [](int64_t begin, int64_t end, void* closure) {
      (*static_cast<const F*>(closure))(begin, end);
    };
    run_ranges(count, grain, call, const_cast<F*>(&body));
  }

 protected:
  using RangeFunction = void (*)(int64_t begin, int64_t end, void* closure);

  ~Context() = default;
  virtual void* allocate(int64_t bytes) = 0;
  // False means that the launches are to run only once, as those within a rehearsed call are.
  virtual bool begin_rehearsal() { return false; }
  virtual void end_rehearsal() {}
  virtual int allocations() const { return 0; }
  virtual void free_allocations_after(int /*kept*/) {}
  virtual void run_ranges(int64_t count, int64_t grain, RangeFunction call, void* closure) = 0;
};

}  // namespace causal_conv
