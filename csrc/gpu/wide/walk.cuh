// The loop that the forward and backward kernels share. A block *walks* along consecutive tiles of
// the timeline, and each of its warps convolves whole channels, or a share of one. The input
// gradient is the same convolution, of the outputs' gradients with the filter reversed.
#pragma once

#include "gpu/wide/tile.cuh"

namespace causal_conv::gpu::wide {

CC_DEVICE bool is_finite(float value) { return __builtin_fabsf(value) < __builtin_inff(); }

// A bit for each stripe of a window that is not vacant.
struct Stripes {
  uint32_t bits = ~0u;

  CC_DEVICE bool any(int first, int count) const {
    const uint32_t from = first, to = first + count - 1;
    return (bits & ((2u << to / kStripe) - 1)) >> from / kStripe;
  }
};

template <class Config>
struct Walk {
  using E = typename Config::E;
  static constexpr int kWarpTokens = Config::kWarpTokens, kLaneOutputs = kWarpTokens / kWarp;
  static constexpr bool kScales = Config::kScales;
  using Core = CoreOf<Config>;

  const DepthwiseParams& p;
  const Plan& plan;
  // Blocks that start together should be neighbours in memory, so the inner axis counts fastest.
  Divisor::Result block = (Config::kAlongTime ? plan.parts : plan.groups).divide(blockIdx.x);
  int part = Config::kAlongTime ? block.remainder : block.quotient;
  int first_channel = (Config::kAlongTime ? block.quotient : block.remainder) * Config::kChannels;
  Tile<Config> tile{p, plan.timeline, first_channel, plan.pitch};

  // The block's channel that is this warp's `i`-th.
  static CC_DEVICE int own(int i) {
    return Config::kAlongTime ? 0 : threadIdx.x / kWarp * Config::kWarpChannels + i;
  }

  // The existing tap `place` places along the dense filter, with a remainder if there is none.
  CC_DEVICE Divisor::Result existing_tap(int place) const {
    return Config::kAlongTime ? plan.spacing.divide(place) : Divisor::Result{place, 0};
  }
  CC_DEVICE int spacing() const { return Config::kAlongTime ? plan.spacing.value() : 1; }

  // Calls each step with a tile's first position. The next tile is prefetched into registers while
  // this one is processed, and the first tile while the filters are loaded.
  template <class Prefetch, class Stage, class Process>
  CC_DEVICE void run(Direction direction, Prefetch prefetch, Stage stage, Process process) const {
    const Timeline& timeline = plan.timeline;
    // The shuffle tells the compiler that the warp agrees on the loop below.
    const uint32_t positions =
        (timeline.documents ? shuffle(timeline.documents->positions, 0) : timeline.positions) +
        plan.beyond;
    const auto [tiles, longer_parts] = plan.parts.divide(ceil_div(positions, Config::kTokens));
    const int begin = (part * tiles + lesser(part, longer_parts)) * Config::kTokens;
    const int end = begin + (tiles + (part < longer_parts)) * Config::kTokens;
    prefetch(begin);
    using Unsplit = std::conditional_t<(Config::kMaxPieces > 1), float, E>;
    pieces(plan) > 1 ? load_filters<Unsplit>(direction) : load_filters<E>(direction);
    if (Config::kLong && threadIdx.x < kMaxStripes) marks()[threadIdx.x] = true;
    // A shorter filter's gaps cannot hold a warp's share. And Inf times zero is not zero.
    const bool may_skip = Config::kLong && plan.taps > kWarpTokens && has_finite_taps();
#pragma unroll 1
    for (int first = begin; first < end; first += Config::kTokens) {
      stage(first);
      if (first + Config::kTokens < end) prefetch(first + Config::kTokens);
      if (may_skip) mark_stripes(first);
      Config::sync();
      process(first);
      Config::sync();
    }
  }

  // Those of the staged window.
  CC_DEVICE Stripes stripes() const {
    if (!Config::kLong) return {};
    return {warp_or(uint32_t{marks()[lane_index()]} << lane_index())};
  }

  // Whether seq_idx hides anything from a position of the tile at `first`.
  CC_DEVICE bool is_masked(int first) const {
    if (!plan.timeline.has_masks()) return false;
    uint32_t masked = 0;
#pragma unroll
    for (int octet = 0; octet < Config::kTokens / kOctet; octet += kWarp)
      masked |= plan.timeline.look_up(first + (octet + lane_index()) * kOctet).masked;
    return in_any_lane(masked != 0);
  }

  // Replaces the window of the block's channel `c` with the results of the tile at `first`.
  CC_DEVICE void convolve(int c, int first, bool masked) const {
    E* window = tile.template buffer<E>(c, 0);
    const uint32_t* table = tile.template buffer<uint32_t>(c, plan.table_offset);
    const float bias = tile.template buffer<float>(c, plan.table_offset)[-1];
    const auto z = run_core(plan, window, table, bias, stripes());
    const bool nonfinite = Config::in_any_thread(!is_finite(Core::checksum(z)));
    if (nonfinite || masked)
      return convolve_slowly(plan, Config::buffer_offset(c, plan.pitch), first, bias, nonfinite);
    Core::store(z, tile.template buffer<float>(c, 0) + padded<Config, float>(own_start()));
  }

 private:
  static CC_DEVICE int pieces(const Plan& plan) { return Config::kMaxPieces > 1 ? plan.pieces : 1; }

  // Where this warp's share of a tile starts.
  static CC_DEVICE int own_start() { return Config::channel_warp() * kWarpTokens; }

  // What undoes a filter's scale. It lies before the bias.
  static CC_DEVICE float unscale(const uint32_t* table) { return bit_cast<float>(table[-2]); }

  static CC_DEVICE auto run_core(const Plan& plan, const E* window, const uint32_t* table,
                                 float bias, Stripes stripes) {
    auto z = Core::start(bias);
    const int start = own_start();
    if (Config::kLong && !stripes.any(plan.back + start, kWarpTokens)) return z;
#pragma unroll 1
    for (int first = 0;; first += kSection) {
      const bool is_last = !Config::kLong || plan.taps - first <= kMaxTaps;
      const int taps = is_last ? plan.taps - first : kSection;
      if (!Config::kLong || stripes.any(start + first, kWarpTokens + taps - 1)) {
        int piece = 0;
#pragma unroll 1
        do {
          Core::add(z, window + padded<Config, E>(start + first),
                    table + piece * Core::table_words(plan.taps) + first,
                    is_last ? taps : Core::kWholeSection);
        } while (++piece < pieces(plan));
      }
      if (is_last) break;
    }
    if constexpr (kScales) {
      if (pieces(plan) > 1) Core::scale(z, unscale(table));
    }
    return z;
  }

  CC_DEVICE bool* marks() const { return tile.template buffer<bool>(0, plan.marks_offset); }

  CC_DEVICE void mark_stripes(int first) const {
    static_assert(Config::kTokens + kMaxLongTaps + kSection <= kMaxStripes * kStripe);
    const int length = greater(p.seqlen, p.out_len);
#pragma unroll 2
    for (int i = Config::channel_warp(); i * kStripe < plan.window; i += Config::kChannelWarps) {
      const int position = first - plan.back + i * kStripe + lane_index() * kOctet;
      const bool used = in_any_lane(!plan.timeline.is_vacant(position, first_channel, length));
      if (lane_index() == 0) marks()[i] = used;
    }
  }

  CC_DEVICE bool has_finite_taps() const {
    const uint32_t* table = tile.template buffer<uint32_t>(0, plan.table_offset);
    bool finite = true;
    Config::sync();
    for (int k = threadIdx.x; k < plan.taps; k += Config::kThreads)
      finite &= is_finite(Core::tap(table, k));
    return !Config::in_any_thread(!finite);
  }

  // The power of 2, up to 2^40, that takes the largest finite tap of `channel` to between 2^14 and
  // 2^15. The lanes that are a multiple of `kWarpChannels` apart share a channel.
  CC_DEVICE float find_scale(int channel) const {
    constexpr int kChannels = Config::kWarpChannels;
    const int filter = plan.per_filter.divide(lesser(channel, p.dim - 1)).quotient;
    const int last = existing_tap(p.width - 1).quotient;
    float largest = 0x1p-26f;
#pragma unroll 8
    for (int k = lane_index() / kChannels; k <= last; k += kWarp / kChannels) {
      const float size = __builtin_fabsf(*element<float>(p.weight, 0, filter, k));
      largest = is_finite(size) ? greater(largest, size) : largest;
    }
#pragma unroll
    for (int lanes = kChannels; lanes < kWarp; lanes *= 2)
      largest = greater(largest, shuffle_xor(largest, lanes));
    return bit_cast<float>((2 * 127 + 14 - (bit_cast<uint32_t>(largest) >> 23)) << 23);
  }

  // Fills the tables and biases of this warp's channels from taps of type `W`. Many loads are in
  // flight at once, because their latency would show on a short walk.
  template <class W>
  CC_DEVICE void load_filters(Direction direction) const {
    constexpr int kChannels = Config::kWarpChannels, kThreads = Config::kChannelThreads;
    constexpr int kBatch = sizeof(E) == 4 ? 1 : 4 / kChannels;
    constexpr bool kScaled = kScales && sizeof(W) == 4;
    const int words = Core::table_words(plan.taps);
    const int own_index = own(lane_index() % kChannels), channel = first_channel + own_index;
    const bool biased = direction == Direction::kForward && p.bias && channel < p.dim;
    const bool like_taps = p.bias.dtype == kDTypeOf<W>;
    const auto bias = Pack<W, 1>::load_if(biased && like_taps, element<W>(p.bias, 0, channel));
    const float scale = kScaled ? find_scale(channel) : 1;
    float scales[kChannels];
    int filters[kChannels];
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      filters[i] = plan.per_filter.divide(lesser(first_channel + own(i), p.dim - 1)).quotient;
      scales[i] = kScaled ? shuffle(scale, i) : 1;
    }
#pragma unroll 1
    for (int first = Config::channel_thread(); first < words; first += kBatch * kThreads) {
      W taps[kBatch][kChannels]{};
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int k = first + b * kThreads - Core::kTableLead - plan.shift;
        const bool inside = static_cast<unsigned>(k) < static_cast<unsigned>(p.width);
        const int place = direction == Direction::kForward ? k : p.width - 1 - k;
        const auto [tap, beyond] = existing_tap(inside ? place : 0);
        const bool wanted = inside && beyond == 0;
#pragma unroll
        for (int i = 0; i < kChannels; ++i) {
          if constexpr (sizeof(E) == 4) {
            if (wanted) taps[b][i] = load_any<Math, float>(p.weight, 0, filters[i], tap);
          } else {
            const int tap_bytes = static_cast<int>(p.weight.time_stride * sizeof(W));
            const W* start = element<W>(p.weight, 0, filters[i]);
            taps[b][i] = Pack<W, 1>::load_if(wanted, offset_by(start, tap, tap_bytes))[0];
          }
        }
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int index = first + b * kThreads;
#pragma unroll
        for (int i = 0; i < kChannels && index < words; ++i)
          set_tap(tile.template buffer<uint32_t>(own(i), plan.table_offset), words, index,
                  taps[b][i], scales[i]);
      }
    }
    // The bias lies just before the table.
    if (Config::channel_thread() >= kChannels) return;
    float* table = tile.template buffer<float>(own_index, plan.table_offset);
    table[-1] =
        biased && !like_taps ? load_any<Math, float>(p.bias, 0, channel, 0) : bias.widen()[0];
    if (kScales)
      table[-1] *= scale, table[-2] = bit_cast<float>((2 * 127 << 23) - bit_cast<int>(scale));
  }

  // Splits an fp32 tap into pieces, each with a table of `words`. A piece is what the pieces before
  // it have left: its leading 8 bits in bf16, and the nearest value in fp16.
  template <class W>
  static CC_DEVICE void set_tap(uint32_t* table, int words, int index, W tap, float scale) {
    if constexpr (std::is_same_v<W, E>) {
      Core::set(table, index, tap);
    } else {
      tap *= scale;
#pragma unroll
      for (int piece = 0; piece < Config::kMaxPieces; ++piece) {
        const E top{kScales ? Math::to_half(tap).bits
                            : static_cast<uint16_t>(bit_cast<uint32_t>(tap) >> 16)};
        Core::set(table + piece * words, index, top);
        tap = tap == Math::widen(top) ? 0 : tap - Math::widen(top);  // Inf - Inf would be NaN
      }
    }
  }

  // A core multiplies inputs by zero taps too, which spreads a NaN or an Inf to outputs that do not
  // read it, and it knows nothing of seq_idx. So the outputs that either one touches are summed tap
  // by tap. The core then runs without the bad inputs, so that all other outputs keep their bits.
  CC_RARE void convolve_slowly(const Plan& plan, int offset, int first, float bias,
                               bool nonfinite) {
    E* window = reinterpret_cast<E*>(shared_memory<char>() + offset);
    const uint32_t* table = reinterpret_cast<uint32_t*>(window) + plan.table_offset / 4u;

    // ---- Sum the touched outputs tap by tap ----
    static_assert(kLaneOutputs < 32, "`redone` has a bit for each");
    float exact[kLaneOutputs];
    uint32_t redone = 0;
#pragma unroll 1
    for (int i = 0; i < kLaneOutputs; ++i) {
      const int at = own_start() + i * kWarp + lane_index();
      const bool masked = plan.timeline.is_masked(first + at);
      if (!masked && !nonfinite) continue;
      const int position = masked ? first + at : -1;
      exact[i] = pieces(plan) > 1
                     ? exact_sum<Config::kMaxPieces>(plan, window, table, bias, at, position)
                     : exact_sum<1>(plan, window, table, bias, at, position);
      if (masked || !is_finite(exact[i])) redone |= 1u << i;
    }
    Config::sync_channel();

    // ---- Run the core on the finite inputs, then put those sums over its results ----
#pragma unroll 1
    for (int at = Config::channel_thread(); nonfinite && at < plan.window;
         at += Config::kChannelThreads) {
      E& value = window[padded<Config, E>(at)];
      if (!is_finite(Math::widen(value))) value = {};
    }
    Config::sync_channel();
    const auto z = run_core(plan, window, table, bias, {});
    float* results = reinterpret_cast<float*>(window) + padded<Config, float>(own_start());
    Config::sync_channel();
    Core::store(z, results);
    sync_warp();
#pragma unroll 1
    for (int i = 0; redone >> i; ++i) {
      if (redone >> i & 1) results[padded<Config, float>(i * kWarp + lane_index())] = exact[i];
    }
  }

  // The output `at` positions into the tile, less the taps hidden from `masked_position` if any.
  template <int kPieces>
  static CC_DEVICE float exact_sum(const Plan& plan, const E* window, const uint32_t* table,
                                   float sum, int at, int masked_position) {
#pragma unroll 1
    for (int first = plan.shift, word = 0; first < plan.taps; first += 32, ++word) {
      uint32_t hidden = masked_position < 0 ? 0 : plan.timeline.hidden(masked_position, word);
      if (Config::kAlongTime && word < kSection / 32) hidden |= plan.absent_taps[word];
      const int count = hidden == ~0u ? 0 : lesser(plan.taps - first, 32);
#pragma unroll 2
      for (int k = 0; k < count; ++k) {
        const float input = Math::widen(window[padded<Config, E>(at + first + k)]);
        float tap = Core::tap(table, first + k);
#pragma unroll
        for (int piece = 1; piece < kPieces; ++piece)
          tap += Core::tap(table + piece * Core::table_words(plan.taps), first + k);
        sum = fma_if(!(hidden >> k & 1), tap, input, sum);
      }
    }
    return kScales ? sum * unscale(table) : sum;
  }
};

}  // namespace causal_conv::gpu::wide
