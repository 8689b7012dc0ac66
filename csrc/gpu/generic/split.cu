// The norm of core/split_formula.h as a pass of its own, for any head size, strides and dtype, and
// the copies that the slow route of a split call makes around it.
//
// Grid:    a warp for each head of each token.
// Thread:  takes a pack of 4 channels from every 128, once for the sums and once for the result.
// Why:     that is the order in which the tuned kernels add a head's squares.
#include "core/split_formula.h"
#include "gpu/device/grid_stride.cuh"
#include "gpu/generic/family.cuh"

namespace causal_conv::gpu::generic {
namespace {

constexpr int kPackChannels = 4;

// One head of one token, as a warp sees it.
template <class Real>
struct Head {
  int row, t, first, size;

  CC_DEVICE Real load(const View& view, int c) const {
    return view ? load_any<Math, Real>(view, row, c, t) : 0;
  }

  CC_DEVICE Real dot(const View& a, const View& b) const {
    Real total = 0;
    for (int64_t start = 0; start < size; start += kWarp * kPackChannels) {
      const int64_t pack = start + lane_index() * kPackChannels;
      Real sum = 0;
      for (int64_t i = pack; i < lesser<int64_t>(pack + kPackChannels, size); ++i) {
        const int c = first + static_cast<int>(i);
        sum = Math::fma(load(a, c), load(b, c), sum);
      }
      for (int lanes = 1; lanes < kWarp; lanes *= 2) sum += shuffle_xor(sum, lanes);
      total += sum;
    }
    return total;
  }

  template <class F>
  CC_DEVICE void store(const View& view, F value_of) const {
    for (int64_t i = lane_index(); i < size; i += kWarp) {
      const int c = first + static_cast<int>(i);
      store_any<Math>(view, row, c, t, value_of(c));
    }
  }
};

CC_INLINE int64_t count_lanes(const DepthwiseParams& p, const Part& part) {
  return int64_t{p.batch} * p.seqlen * (part.size / part.head_size) * kWarp;
}

template <class Real, class F>
CC_DEVICE void for_each_head(const DepthwiseParams& p, const Part& part, F body) {
  const int heads = part.size / part.head_size;
  for_each_item(count_lanes(p, part), [&](int64_t lane) {
    const int64_t head = lane / kWarp, token = head / heads;
    body(Head<Real>{static_cast<int>(token / p.seqlen), static_cast<int>(token % p.seqlen),
                    static_cast<int>(head % heads) * part.head_size, part.head_size});
  });
}

template <class Real>
__global__ void normalize_kernel(CC_PARAM DepthwiseParams p, CC_PARAM Part part, CC_PARAM View y,
                                 double eps) {
  for_each_head<Real>(p, part, [&](const Head<Real>& head) {
    const Real scale = norm_scale<Math>(head.dot(y, y), eps);
    head.store(part.y, [&](int c) { return head.load(y, c) * scale; });
  });
}

template <class Real>
__global__ void normalize_backward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM Part part,
                                          CC_PARAM View y, CC_PARAM View dy, double eps) {
  for_each_head<Real>(p, part, [&](const Head<Real>& head) {
    const Real scale = norm_scale<Math>(head.dot(y, y), eps);
    const Real projection = norm_projection(scale, head.dot(y, dy));
    head.store(y, [&](int c) {
      return norm_gradient<Math>(head.load(y, c), head.load(dy, c), scale, projection);
    });
  });
}

template <class Real>
__global__ void copy_kernel(CC_PARAM View from, CC_PARAM View to, CC_PARAM Box box) {
  box.for_each([&](int row, int c, int64_t t) {
    store_any<Math>(to, row, c, t, from ? load_any<Math, Real>(from, row, c, t) : 0);
  });
}

}  // namespace

void normalize(const SplitParams& p, int part, const View& y, Context& context) {
  dispatch_real(y.dtype, [&]<class Real>(Tag<Real>) {
    launch(context, "generic_norm", normalize_kernel<Real>,
           grid_for_items(count_lanes(p.conv, p.part[part])), p.conv, p.part[part], y, p.eps);
  });
}

void normalize_backward(const SplitParams& p, int part, const View& y, const View& dy,
                        Context& context) {
  dispatch_real(y.dtype, [&]<class Real>(Tag<Real>) {
    launch(context, "generic_norm_backward", normalize_backward_kernel<Real>,
           grid_for_items(count_lanes(p.conv, p.part[part])), p.conv, p.part[part], y, dy, p.eps);
  });
}

void copy_tokens(const DepthwiseParams& p, int channels, const View& from, const View& to,
                 Context& context) {
  const Box box{p.batch, channels, p.seqlen, to.channel_stride == 1};
  dispatch_real(to.dtype, [&]<class Real>(Tag<Real>) {
    launch(context, "generic_copy", copy_kernel<Real>, grid_for_items(box.count()), from, to, box);
  });
}

}  // namespace causal_conv::gpu::generic
