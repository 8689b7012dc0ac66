// The host's side of TMA: the driver turns a tensor into a map. The emulator's copies are here too.
#include "gpu/device/tma.cuh"

#ifdef CC_CUDA
#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>
#endif

namespace causal_conv::gpu::tma {

#ifdef CC_CUDA

bool is_available(const Context& context) { return device_code(context).wgmma; }

// The system keeps 1 KB of every block's share.
int shared_bytes_per_block(const Context& context) {
  return shared_bytes_per_multiprocessor(context) - 1024;
}

Map describe(const Tensor& tensor, const Context& context) {
  // The module is not linked to the driver, so that it also loads where there is none.
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  static const auto encode_tiled =
      reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(dlsym(driver, "cuTensorMapEncodeTiled"));
  static const auto encode_im2col = reinterpret_cast<decltype(&cuTensorMapEncodeIm2col)>(
      dlsym(driver, "cuTensorMapEncodeIm2col"));

  // Strides need not nest: Hopper's drivers take any. Blackwell's has a fault with such maps
  // (triton-lang/triton#10442), so check that before TMA is used there.
  cuuint64_t sizes[kMaxRank], strides[kMaxRank];
  cuuint32_t steps[kMaxRank], box[kMaxRank] = {1, 1, 1};
  int beyond_end[kMaxRank];
  for (int i = 0; i < tensor.rank; ++i) {
    sizes[i] = tensor.sizes[i], steps[i] = tensor.step[i];
    strides[i] = sizes[i] == 1 ? 16 : tensor.strides[i] * tensor.element_bytes;
    beyond_end[i] = static_cast<int>(tensor.last[i] - (tensor.sizes[i] - 1));
  }
  box[tensor.row_axis] = tensor.rows, box[0] = kRowBytes / tensor.element_bytes;

  Map map;
  static_assert(sizeof(Map) == sizeof(CUtensorMap));
  const auto encode = [&](auto function, auto... shape) {
    const auto type = tensor.element_bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                                : CU_TENSOR_MAP_DATA_TYPE_UINT16;
    const auto call = [&] {
      return function(reinterpret_cast<CUtensorMap*>(&map), type, tensor.rank,
                      const_cast<void*>(tensor.data), sizes, strides + 1, shape..., steps,
                      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    };
    const CUresult status = call();
    // A thread that has not launched a kernel yet has no context.
    const bool is_new_thread = status == CUDA_ERROR_INVALID_CONTEXT;
    return is_new_thread && cudaSetDevice(context.device) == cudaSuccess ? call() : status;
  };
  const CUresult status = tensor.row_axis ? encode(encode_tiled, box)
                                          : encode(encode_im2col, tensor.first + 1, beyond_end + 1,
                                                   box[0], tensor.rows);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("causal_conv: the driver refused a tensor map, with error " +
                             std::to_string(status));
  }
  return map;
}

#else

bool is_available(const Context& context) { return kMayExist && has_tensor_cores(context); }
int shared_bytes_per_block(const Context&) { return 99 << 10; }  // all that the emulator has
Map describe(const Tensor& tensor, const Context&) { return tensor; }

#endif

#ifdef CC_EMULATOR

namespace {

struct Row {
  char* data;
  int64_t bytes;  // as far as the tensor goes
};

Row find_row(const Map& map, const int* at) {
  char* data = static_cast<char*>(const_cast<void*>(map.data));
  bool inside = true;
  for (int i = 0; i < map.rank; ++i) {
    data += at[i] * (i == 0 ? 1 : map.strides[i]) * map.element_bytes;
    inside &= i == 0 || (at[i] >= 0 && at[i] < map.sizes[i]);
  }
  emulator::expect_aligned(inside ? data : nullptr, 16);
  return {data, inside ? (map.sizes[0] - at[0]) * map.element_bytes : 0};
}

void load_row(void* box, int row, const Map& map, const int* at) {
  const auto [source, bytes] = find_row(map, at);
  for (int chunk = 0; chunk < kRowBytes / 16; ++chunk) {
    Matrices<4> words{};
    std::memcpy(&words, source + chunk * 16, clamp<int64_t>(bytes - chunk * 16, 0, 16));
    if (map.element_bytes == 4) words = round_to_tf32(words);
    store_vector(static_cast<char*>(box) + row * kRowBytes + (chunk ^ row % 8) * 16, words);
  }
}

}  // namespace

void load_tiled(void* to, const Map& map, int x, int y, int z, Barrier& landed) {
  int at[] = {x, y, z};
  for (int row = 0; row < map.rows; ++row, ++at[map.row_axis]) load_row(to, row, map, at);
  landed.receive(map.rows * kRowBytes);
}

void store_tiled(const void* from, const Map& map, int x, int y, int z) {
  int at[] = {x, y, z};
  for (int row = 0; row < map.rows; ++row, ++at[map.row_axis]) {
    const auto [target, bytes] = find_row(map, at);
    for (int chunk = 0; chunk < kRowBytes / 16; ++chunk) {
      std::memcpy(target + chunk * 16,
                  static_cast<const char*>(from) + row * kRowBytes + (chunk ^ row % 8) * 16,
                  clamp<int64_t>(bytes - chunk * 16, 0, 16));
    }
  }
}

void load_im2col(void* to, const Map& map, int rank, const Corner& corner, Barrier& landed) {
  Corner c = corner;
  c.at[rank - 1] = c.at[kMaxRank - 1], c.tap[0] = c.tap[rank - 1] = 0;
  for (int row = 0; row < map.rows; ++row) {
    int at[kMaxRank], axis = 1;
    for (int i = 0; i < rank; ++i) at[i] = c.at[i] + c.tap[i];
    load_row(to, row, map, at);
    for (; (c.at[axis] += map.step[axis]) > map.last[axis] && axis < rank - 1; ++axis) {
      c.at[axis] = map.first[axis];
    }
  }
  landed.receive(map.rows * kRowBytes);
}

#endif

}  // namespace causal_conv::gpu::tma
