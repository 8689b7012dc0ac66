#include "emulator/runtime.h"

#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

emulator::Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

using boost::context::fiber;

// The tighter of CUDA's and HIP's limits.
constexpr int kMaxThreads = 1024;
constexpr int64_t kMaxBlocks = INT32_MAX, kMaxGridThreads = UINT32_MAX;
// The least that any GPU with tensor cores has, and any without: see has_tensor_cores.
constexpr int most_shared_bytes(int wave_size) { return (wave_size == 32 ? 99 : 64) << 10; }

std::string setting(const char* name, std::initializer_list<const char*> choices) {
  const char* given = getenv(name);
  const std::string value = given ? given : *choices.begin();
  if (std::ranges::count(choices, value) == 0)
    throw std::runtime_error(name + (" cannot be " + value));
  return value;
}

// A fiber that plays the same thread of one block after another.
struct Thread {
  enum State { kReady, kAtWaveSync, kAtBarrier, kPolling, kDone };
  struct Offer {
    uint64_t value = 0, round = 0;
  };

  State state = kDone;
  fiber self, scheduler;
  Offer offers[2];  // a lane makes its next offer while slower ones still read its last
};

class Machine {
 public:
  void run(const char* name, int64_t blocks, int threads, int shared_bytes,
           const std::function<void()>& kernel) {
    wave_size_ = wave_size();
    order_ = setting("CAUSAL_CONV_EMULATOR_ORDER", {"forward", "backward", "shuffled"});
    random_.seed(blocks);
    kernel_ = &kernel;
    error_.clear();
    has_awaited_ = false;
    if (threads < 1 || threads > kMaxThreads)
      fault("a block of " + std::to_string(threads) + " threads");
    if (blocks < 1 || blocks > kMaxBlocks || blocks * threads > kMaxGridThreads) {
      fault("a grid of " + std::to_string(blocks) + " blocks");
    }
    if (shared_bytes < 0 || shared_bytes > most_shared_bytes(wave_size_)) {
      fault(std::to_string(shared_bytes) + " bytes of shared memory");
    }
    if (error_.empty()) {
      gridDim.x = static_cast<unsigned>(blocks), blockDim.x = threads;
      // Exactly as large as was asked, so that AddressSanitizer sees an access beyond it.
      std::vector<std::byte> shared(shared_bytes);
      shared_ = shared.data();
      for (const int block : in_order(static_cast<int>(blocks))) {
        std::ranges::fill(shared, std::byte{0xff});  // NaN in every float type
        blockIdx.x = block;
        run_block();
        if (!error_.empty()) break;
      }
      if (!has_awaited_) fault("no thread called await_prior_kernels");
    }
    if (!error_.empty()) throw std::runtime_error("emulator: " + (name + (": " + error_)));
  }

  // The kernel runs on, so that no fiber is left suspended; the launch then throws.
  void fault(const std::string& what) {
    if (error_.empty()) error_ = what;
  }

  void wait(Thread::State state) {
    Thread& thread = threads_[threadIdx.x];
    thread.state = state;
    thread.scheduler = std::move(thread.scheduler).resume();
  }

  void poll(const std::function<bool()>& is_done) {
    while (error_.empty() && !is_done()) wait(Thread::kPolling);
    idle_sweeps_ = 0;
  }

  void sync_named(int number, int count) {
    uint64_t& arrivals = arrivals_.at(number);
    const uint64_t complete = (arrivals++ / count + 1) * count;
    idle_sweeps_ = 0;
    wait(Thread::kPolling);  // The last to arrive must not run ahead of its wavefront.
    poll([&] { return arrivals >= complete; });
  }

  uint64_t exchange(uint64_t value, int source) {
    const uint64_t round = round_;
    threads_[threadIdx.x].offers[round % 2] = {value, round};
    wait(Thread::kAtWaveSync);
    const Thread::Offer offer = threads_[threadIdx.x - lane() + source].offers[round % 2];
    if (offer.round != round) fault("a shuffle reads a lane that takes no part in it");
    return offer.value;
  }

  void await_prior_kernels() { has_awaited_ = true; }
  int lane() const { return static_cast<int>(threadIdx.x) % wave_size_; }
  void* shared() const { return shared_; }

 private:
  std::vector<int> in_order(int count) {
    std::vector<int> indices(count);
    std::iota(indices.begin(), indices.end(), 0);
    if (order_ == "backward") std::ranges::reverse(indices);
    if (order_ == "shuffled") std::ranges::shuffle(indices, random_);
    return indices;
  }

  void run_block() {
    const std::span block(threads_, blockDim.x);
    for (Thread& thread : block) thread.state = Thread::kReady;
    arrivals_ = {}, idle_sweeps_ = 0;
    do {
      if (++idle_sweeps_ > 2) fault("threads wait for each other for ever");
      for (const int wave : in_order((blockDim.x + wave_size_ - 1) / wave_size_)) {
        const size_t first = wave * wave_size_;
        run_wave(block.subspan(first, std::min<size_t>(wave_size_, block.size() - first)));
      }
      const auto in_state = [&](Thread::State state) {
        return std::ranges::count(block, state, &Thread::state);
      };
      // HIP leaves this undefined.
      if (in_state(Thread::kAtBarrier) && in_state(Thread::kDone))
        fault("a thread left before a barrier");
      if (!in_state(Thread::kPolling)) idle_sweeps_ = 0;
    } while (release(block, Thread::kPolling) || release(block, Thread::kAtBarrier));
  }

  // A wavefront runs as far as it can before another starts: the schedule that a missing barrier
  // is least likely to survive.
  void run_wave(std::span<Thread> wave) {
    do {
      ++round_;
      for (const int lane : in_order(static_cast<int>(wave.size()))) {
        if (wave[lane].state == Thread::kReady) resume(wave[lane]);
      }
    } while (release(wave, Thread::kAtWaveSync));
  }

  static bool release(std::span<Thread> threads, Thread::State waiting) {
    bool any = false;
    for (Thread& thread : threads) {
      if (thread.state == waiting) thread.state = Thread::kReady, any = true;
    }
    return any;
  }

  void resume(Thread& thread) {
    threadIdx.x = static_cast<unsigned>(&thread - threads_);
    if (!thread.self) {
      thread.self = fiber([this, &thread](fiber&& scheduler) -> fiber {
        thread.scheduler = std::move(scheduler);
        while (true) {
          (*kernel_)();
          wait(Thread::kDone);
        }
      });
    }
    thread.self = std::move(thread.self).resume();
  }

  Thread threads_[kMaxThreads];
  const std::function<void()>* kernel_ = nullptr;
  void* shared_ = nullptr;
  int wave_size_ = 32;
  bool has_awaited_ = false;
  std::string order_, error_;
  std::mt19937 random_;
  uint64_t round_ = 0;
  std::array<uint64_t, 16> arrivals_{};
  int idle_sweeps_ = 0;  // over all threads, since a poll last succeeded
};

Machine& machine = *new Machine;  // never destroyed: its fibers never end

}  // namespace

void launch(const char* name, int64_t blocks, int threads, int shared_bytes,
            const std::function<void()>& kernel) {
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  machine.run(name, blocks, threads, shared_bytes, kernel);
}

void await_prior_kernels() { machine.await_prior_kernels(); }
void* shared_memory() { return machine.shared(); }
void sync_block() { machine.wait(Thread::kAtBarrier); }
void sync_wave() { machine.wait(Thread::kAtWaveSync); }
void sync_named(int number, int count) { machine.sync_named(number, count); }
void poll(const std::function<bool()>& is_done) { machine.poll(is_done); }
int lane() { return machine.lane(); }
int wave_size() { return std::stoi(setting("CAUSAL_CONV_EMULATOR_WAVE", {"32", "64"})); }
uint64_t exchange(uint64_t value, int source) { return machine.exchange(value, source); }

void expect_aligned(const void* address, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes != 0) {
    machine.fault("a misaligned access of " + std::to_string(bytes) + " bytes");
  }
}

}  // namespace emulator
