// A CUDA driver that runs nothing and logs what it is asked. It is built against NVIDIA's header, so the
// log shows how a real driver would read normgen's structures.
#include <cuda.h>

#include <cstdlib>
#include <cstring>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

namespace {
std::mutex mutex;
std::ostringstream logged;
thread_local std::vector<CUcontext> contexts{nullptr};
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
std::vector<std::pair<CUhostFn, void*>> destructors;

CUresult in_context() { return contexts.back() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }
// As if another thread were always capturing.
CUresult setting_up() {
  return capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED ? in_context() : CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}
template <class... Words> CUresult log(Words... words) {
  if (in_context()) return in_context();
  std::lock_guard<std::mutex> lock(mutex);
  ((logged << words << ' '), ...) << '\n';
  return CUDA_SUCCESS;
}
template <class T, class V> CUresult give(T* result, V value) { return *result = (T)value, CUDA_SUCCESS; }
}  // namespace

extern "C" {
int mock_status = 0;  // of cuInit and of every launch
int mock_version = 13000;
int mock_modules_to_refuse = 0;
int mock_capture = 0;  // the id of the capture that every stream is in, if not 0

const char* mock_take_log() {
  static std::string text;
  text = logged.str();
  logged.str("");
  return text.c_str();
}
void mock_destroy_graphs() {
  for (auto [destroy, pointer] : destructors) destroy(pointer);
  destructors.clear();
}

CUresult cuInit(unsigned) { return CUresult(mock_status); }
CUresult cuDriverGetVersion(int* version) { return give(version, mock_version); }
CUresult cuGetErrorName(CUresult, const char** text) { return give(text, "MOCK_ERROR"); }
CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "as asked"); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return give(device, ordinal); }
CUresult cuDeviceGetName(char* name, int, CUdevice) { return strcpy(name, "mock"), CUDA_SUCCESS; }
// Device 0 is an sm_90, and device 1 an sm_80.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return give(value, 114);
  if (attribute == CU_DEVICE_ATTRIBUTE_CLOCK_RATE) return give(value, device ? 0 : 1755000);
  if (attribute == CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) return give(value, 1593000);
  if (attribute == CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) return give(value, device ? 256 : 5120);
  if (attribute == CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE) return give(value, 50 << 20);
  if (attribute == CU_DEVICE_ATTRIBUTE_INTEGRATED) return give(value, device);
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return give(value, 9 - device);
  return attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? give(value, 0) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return give(context, &contexts); }
CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, contexts.back()); }
CUresult cuCtxSetCurrent(CUcontext context) { return give(&contexts.back(), context); }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts.push_back(context), CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) { return contexts.pop_back(), CUDA_SUCCESS; }
CUresult cuCtxSynchronize() { return log("wait"); }
CUresult cuStreamSynchronize(CUstream stream) { return setting_up() ? setting_up() : log("wait", size_t(stream)); }
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) { return give(status, mock_capture != 0); }
CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus*, cuuint64_t* id, CUgraph*, const CUgraphNode**, size_t*) {
  return give(id, mock_capture);
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) { return std::swap(*mode, capture_mode), CUDA_SUCCESS; }
CUresult cuUserObjectCreate(CUuserObject*, void* pointer, CUhostFn destroy, unsigned, unsigned flags) {
  destructors.emplace_back(destroy, pointer);
  return flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuGraphRetainUserObject(CUgraph, CUuserObject, unsigned, unsigned flags) {
  return flags == CU_GRAPH_USER_OBJECT_MOVE ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuModuleLoadData(CUmodule*, const void* image) {
  if (memcmp(image, "\177ELF", 4) || mock_modules_to_refuse-- > 0) return CUDA_ERROR_INVALID_IMAGE;
  return setting_up();
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) { return give(function, strdup(name)); }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute attribute, int value) {
  return log(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? "allow_shared" : "?", value);
}
CUresult cuMemHostAlloc(void** memory, size_t count, unsigned flags) {
  *memory = memset(aligned_alloc(4096, count), 0xff, count);
  return flags & CU_MEMHOSTALLOC_DEVICEMAP ? setting_up() : CUDA_ERROR_INVALID_VALUE;
}
// Groups of 18 SMs and one of 6, and room for two small blocks on each.
CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction, const CUlaunchConfig* c) {
  const int size = c->attrs[0].value.clusterDim.x, per_sm = c->sharedMemBytes > 114 * 1024 ? 1 : 2;
  *count = 6 * (18 * per_sm / size) + 6 * per_sm / size;
  return setting_up();
}

// The arguments are logged for a kernel named `probe`: (int, pointer, float, double, long long).
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments, void** extra) {
  if (extra || c->gridDimY * c->gridDimZ * c->blockDimY * c->blockDimZ != 1) return CUDA_ERROR_INVALID_VALUE;
  if (mock_status) return CUresult(mock_status);
  std::ostringstream rest;
  for (const CUlaunchAttribute* a = c->attrs; a < c->attrs + c->numAttrs; ++a) {
    if (const auto size = a->value.clusterDim; a->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      rest << "cluster " << size.x * size.y * size.z << ' ';
    if (a->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION && a->value.programmaticStreamSerializationAllowed)
      rest << "early ";
  }
  if (!strcmp((char*)function, "probe"))
    rest << *(int*)arguments[0] << ' ' << *(size_t*)arguments[1] << ' ' << *(float*)arguments[2] << ' '
         << *(double*)arguments[3] << ' ' << *(long long*)arguments[4];
  return log("launch", size_t(c->hStream), (char*)function, c->gridDimX, c->blockDimX, c->sharedMemBytes, rest.str());
}
}
