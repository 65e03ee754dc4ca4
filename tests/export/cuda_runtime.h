// As much of the CUDA runtime as exported code and the example use, on top of the emulator.
#pragma once

#include <stddef.h>

#define __global__
#define __launch_bounds__(threads, blocks_per_sm)

// Filled in by libraries.py. The functions return 0 for success.
struct MockGpu {
  int arch, ptx_version, sms, driver_version;
  void* (*allocate)(size_t bytes);
  int (*launch)(void (*thread)(long long*), long long* slots, int count, int blocks, int threads,
                int shared_bytes, int early);
};
__attribute__((used)) inline MockGpu mock_gpu;

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaDeviceAttr { cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor, cudaDevAttrMultiProcessorCount };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization = 1 };
using cudaStream_t = struct CUstream_st*;

struct dim3 {
  unsigned x;
  dim3(unsigned count = 1) : x(count) {}
};
struct cudaFuncAttributes { int ptxVersion; };
struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct { int programmaticStreamSerializationAllowed; } val;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

inline cudaError_t cudaGetLastError() { return cudaErrorInvalidValue; }
inline const char* cudaGetErrorString(cudaError_t) { return "the emulated GPU failed"; }
inline cudaError_t cudaDriverGetVersion(int* version) { return *version = mock_gpu.driver_version, cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaMalloc(void** start, size_t bytes) { return *start = mock_gpu.allocate(bytes), cudaSuccess; }
inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  return __builtin_memcpy(to, from, bytes), cudaSuccess;
}
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const int values[] = {mock_gpu.arch / 10, mock_gpu.arch % 10, mock_gpu.sms};
  return *value = values[attribute], cudaSuccess;
}
template <class Kernel> cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  return attributes->ptxVersion = mock_gpu.ptx_version, cudaSuccess;
}

// By signature, which is near enough to by kernel.
template <class Kernel> size_t allowed_shared_bytes = 48 * 1024;
template <class Kernel> cudaError_t cudaFuncSetAttribute(Kernel*, cudaFuncAttribute, int bytes) {
  if (size_t(bytes) > allowed_shared_bytes<Kernel>) allowed_shared_bytes<Kernel> = bytes;
  return cudaSuccess;
}

template <class... Parameter>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameter...), Parameter... arguments) {
  if (config->dynamicSmemBytes > allowed_shared_bytes<void(Parameter...)>) return cudaErrorInvalidValue;
  const int early = config->numAttrs && config->attrs->val.programmaticStreamSerializationAllowed;
  // The first slot leads to the call. The others show the emulator which allocations the kernel may touch.
  auto call = [&] { kernel(arguments...); };
  long long slots[1 + sizeof...(Parameter)] = {reinterpret_cast<long long>(&call)}, *next = slots + 1;
  (__builtin_memcpy(next++, &arguments, sizeof arguments), ...);
  const auto thread = [](long long* given) { (*reinterpret_cast<decltype(call)*>(given[0]))(); };
  return cudaError_t(mock_gpu.launch(thread, slots, 1 + sizeof...(Parameter), config->gridDim.x, config->blockDim.x,
                                     config->dynamicSmemBytes, early));
}
