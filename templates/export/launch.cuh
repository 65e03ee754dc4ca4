// The host side of exported kernels: checks of the arguments, and launches.
#pragma once

#include <cuda_runtime.h>

#include "../normgen.h"
#include "layout.cuh"

// A kernel's name is unique only within its plan, which has a namespace of its own.
#undef NG_KERNEL
#define NG_KERNEL(threads, blocks_per_sm) __global__ void __launch_bounds__(threads, blocks_per_sm)

namespace ng::host {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t floor_div(int64_t a, int64_t b) { return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0; }
constexpr int64_t floor_mod(int64_t a, int64_t b) { return b ? a - floor_div(a, b) * b : 0; }
constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

// Whether the sizes are positive and their product is below the limit. It cannot overflow.
template <class... Size> bool fewer_than(int64_t limit, Size... sizes) {
  int64_t room = limit - 1;
  return ((sizes > 0 && (room /= sizes) > 0) && ...);
}

struct Gpu {
  int arch;  // 90 for sm_90
  int sms;
};

inline normgen_status current_gpu(Gpu& gpu) {
  int device, major, minor;
  if (cudaGetDevice(&device) || cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device) ||
      cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device) ||
      cudaDeviceGetAttribute(&gpu.sms, cudaDevAttrMultiProcessorCount, device)) {
    return NORMGEN_CUDA_ERROR;
  }
  gpu.arch = 10 * major + minor;
#ifdef NORMGEN_MAX_SMS  // leaves the others to other work
  static_assert(NORMGEN_MAX_SMS > 0, "NORMGEN_MAX_SMS is a number of SMs");
  gpu.sms = static_cast<int>(least(gpu.sms, NORMGEN_MAX_SMS));
#endif
  return NORMGEN_OK;
}

// Becomes whatever kind of pointer a kernel takes.
struct Address {
  const void* base;
  int64_t offset = 0;

  template <class T> operator T*() const { return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(base) + offset); }
};

struct Grid {
  int64_t blocks;
  int threads, shared_bytes;
};

// The steps of a plan are gone through twice, first as a dry run, so that a refusal precedes any write.
class Steps {
 public:
  template <class List> static normgen_status run(cudaStream_t stream, List list) {
    Steps steps(stream);
    list(steps);
    steps.dry_run_ = false;
    list(steps);
    return steps.status_;
  }

  template <class... Parameter, class... Argument>
  void launch(void (*kernel)(Parameter...), Grid grid, Argument... arguments) {
    if (status_ || !grid.blocks) return;
    if (dry_run_) {
      if (grid.blocks > INT32_MAX) status_ = NORMGEN_BAD_SIZE;
      else if (grid.shared_bytes > PLAIN_SHARED_BYTES) {
        note(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes));
      }
      return;
    }
    cudaLaunchAttribute attributes[1] = {};
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
    config.blockDim = dim3(grid.threads);
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = stream_;
    config.attrs = attributes;
    // Built with an older -arch, a kernel does not wait for the one before it, and so must not start early.
    // Before driver 12.3, a graph could not record an early start.
    cudaFuncAttributes built = {};
    int driver = 0;
    note(cudaDriverGetVersion(&driver));
    if (driver >= 12030) note(cudaFuncGetAttributes(&built, kernel));
    if (built.ptxVersion >= 90) {
      attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (!status_) note(cudaLaunchKernelEx(&config, kernel, static_cast<Parameter>(arguments)...));
  }

 private:
  static constexpr int PLAIN_SHARED_BYTES = 48 * 1024;  // a kernel must ask for more

  explicit Steps(cudaStream_t stream) : stream_(stream) {}
  void note(cudaError_t error) {
    if (error != cudaSuccess) status_ = NORMGEN_CUDA_ERROR;
  }

  cudaStream_t stream_;
  bool dry_run_ = true;
  normgen_status status_ = NORMGEN_OK;
};

}  // namespace ng::host
