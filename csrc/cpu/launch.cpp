#include "cpu/launch.h"

#include <cstring>

namespace causal_conv::cpu {
namespace {

constexpr int kMostReach = 1 << 17;

// The more tokens a tile holds and its filter revisits, the fewer channels fit the nearest cache.
int tile_channels(int length, int width) {
  if (width <= 8) return length <= 4 ? 512 : 128;
  return width <= 32 ? 64 : 32;
}

}  // namespace

bool prefers_time(const View& x, int dim, int64_t length) {
  if (length < 12) return false;  // gathering channels beats vectors that are mostly empty
  return dim < 8 || x.channel_stride == 0 || x.time_stride <= x.channel_stride;
}

Plan make_plan(const Extent& extent, bool along_time, int halos, int most_tile_tokens) {
  const auto [batch, dim, length, width, dilation] = extent;
  Plan plan;
  plan.along_time = along_time;
  plan.has_spare_lanes = along_time || dim % kLaneGroup != 0;
  plan.length = length;
  plan.tokens = int64_t{batch} * length;

  const int channels = along_time ? kLaneGroup : tile_channels(length, width);
  plan.block = lesser<int64_t>(channels, round_up<int64_t>(greater(dim, 1), kLaneGroup));
  plan.blocks = ceil_div<int64_t>(dim, plan.block);

  // Each tile stages its halo afresh, so it should be several halos long.
  const int64_t halo = lesser((width - 1) * dilation, 256);
  const int64_t tile_tokens = greater<int64_t>(along_time ? 1024 : 32, round_up(4 * halo, 32));
  plan.tile_tokens = clamp<int64_t>(lesser(length, most_tile_tokens), 1, tile_tokens);
  // With taps further apart than a tile is long, a shorter tile is what bounds the workspace.
  if (dilation > kMostReach / width)
    plan.tile_tokens = lesser(plan.tile_tokens, kMostReach / width);

  // A span loads its filters and writes its partial sums once, so it should be many filters long.
  const int64_t span = greater(along_time ? 4096 : 256, 16 * width);
  const int64_t even_spans = greater<int64_t>(ceil_div(plan.tokens, span), 1);
  plan.span = round_up(greater<int64_t>(ceil_div(plan.tokens, even_spans), 1), kLaneGroup);
  plan.spans = ceil_div(plan.tokens, plan.span);

  const int64_t reach = int64_t{width - 1} * lesser(dilation, plan.tile_tokens);
  const int64_t elements = (plan.tile_tokens + halos * reach) * (along_time ? 1 : plan.block);
  plan.tile_size = round_up(elements, kLaneGroup) + kLaneGroup;
  plan.filter_size = (width + 1) * plan.block;
  return plan;
}

bool announce(Context& context, const Kernels& kernels, const Plan& plan, const char* kernel) {
  char name[64];
  char* end = stpcpy(name, kernels.name);
  end = stpcpy(end, plan.along_time ? "_channel_first_" : "_channel_last_");
  stpcpy(end, kernel);
  return context.announce(name);
}

}  // namespace causal_conv::cpu
