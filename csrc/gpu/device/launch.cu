// The host's calls to the GPU's runtime. Apart from the kernels, because nvcc takes seconds over
// these standard headers in each file that includes them.
#include <array>
#include <atomic>
#include <stdexcept>
#include <string>

#include "gpu/device/platform.cuh"

namespace causal_conv::gpu {

#ifdef CC_EMULATOR

// It stands for a GPU with tensor cores at wavefronts of 32, and for one without them at 64.
bool has_tensor_cores(const Context&) { return emulator::wave_size() == kWarp; }
DeviceCode device_code(const Context&) { return {}; }
int multiprocessors(const Context&) { return 2; }  // so that small tests fill it
int shared_bytes_per_multiprocessor(const Context& context) {
  return (has_tensor_cores(context) ? 228 : 64) << 10;  // Hopper's, or CDNA's
}

#else

namespace {

// Written in CUDA's names: hipify translates them.
void check_launch(cudaError_t status, const char* kernel) {
  if (status == cudaSuccess) return;
  (void)cudaGetLastError();  // reported once, here
  std::string message = std::string("causal_conv: ") + kernel + ": " + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    message +=
        ". This build has no code for this GPU: `python -m causal_conv` shows both. Reinstall with "
        "the GPU's architecture in TORCH_CUDA_ARCH_LIST (PYTORCH_ROCM_ARCH on ROCm), or with that "
        "variable unset on this machine.";
  }
#ifdef CC_CUDA
  if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion) {
    message += ". This build's nvcc, " + std::to_string(CUDART_VERSION / 1000) + "." +
               std::to_string(CUDART_VERSION % 1000 / 10) +
               ", is newer than the driver: `nvidia-smi` shows the driver's CUDA version. Upgrade "
               "the driver, or reinstall on this machine with CUDA_HOME at an nvcc no newer.";
  }
#endif
  throw std::runtime_error(message);
}

template <class Attribute>
int attribute_of(const Context& context, Attribute attribute) {
  int value = 0;
  check_launch(cudaDeviceGetAttribute(&value, attribute, context.device), "querying the device");
  return value;
}

#ifdef CC_CUDA
// The runtime does not tell sm_90a from sm_90, so this kernel's bound does.
__global__ void __launch_bounds__(CC_WGMMA ? 2 * kWarp : kWarp) probe() {}
#endif

}  // namespace

DeviceCode device_code([[maybe_unused]] const Context& context) {
#ifdef CC_CUDA
  static std::array<std::atomic<DeviceCode>, 128> known{};
  std::atomic<DeviceCode>& code = known.at(context.device);
  if (code.load().sm == 0) {
    cudaFuncAttributes attributes;
    check_launch(cudaFuncGetAttributes(&attributes, probe), "loading kernels");
    code = {attributes.ptxVersion, attributes.maxThreadsPerBlock == 2 * kWarp};
  }
  return code;
#else
  return {};
#endif
}

bool has_tensor_cores(const Context& context) { return device_code(context).sm >= 80; }

int multiprocessors(const Context& context) {
  return attribute_of(context, cudaDevAttrMultiProcessorCount);
}

int shared_bytes_per_multiprocessor(const Context& context) {
#ifdef CC_HIP
  return attribute_of(context, hipDeviceAttributeMaxSharedMemoryPerMultiprocessor);
#else
  return attribute_of(context, cudaDevAttrMaxSharedMemoryPerMultiprocessor);
#endif
}

void start_kernel(const Context& context, const char* name, const void* kernel, Grid grid,
                  void** arguments) {
  const auto stream = static_cast<cudaStream_t>(context.stream);
  const dim3 blocks(static_cast<unsigned>(grid.blocks)), threads(grid.threads);
#ifdef CC_HIP
  check_launch(hipLaunchKernel(kernel, blocks, threads, arguments, grid.shared_bytes, stream),
               name);
#else
  if (grid.shared_bytes > kDefaultSharedBytes) {
    // The limit belongs to the kernel, which all threads and graphs share. If it followed this
    // launch's size, it could drop below that of another launch.
    const int most = attribute_of(context, cudaDevAttrMaxSharedMemoryPerBlockOptin);
    check_launch(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
                 name);
  }
  cudaLaunchAttribute early_start;
  early_start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early_start.val.programmaticStreamSerializationAllowed = 1;
  const unsigned attributes = device_code(context).sm >= 90;  // only then do kernels wait
  const cudaLaunchConfig_t config{blocks, threads,      static_cast<size_t>(grid.shared_bytes),
                                  stream, &early_start, attributes};
  check_launch(cudaLaunchKernelExC(&config, kernel, arguments), name);
#endif
}

#endif

}  // namespace causal_conv::gpu
