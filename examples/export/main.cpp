// Calls an exported RMS norm forward, backward and on a slice, and checks it against the same sums on the CPU.
//
//   normgen export examples/export/norms.norm --arch sm_90
//   nvcc -arch=sm_90 -I generated/norms_cuda examples/export/main.cpp generated/norms_cuda/rms_norm.cu -o rms_norm
//   ./rms_norm
#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "rms_norm.h"

namespace {

constexpr int64_t ROWS = 77, WIDTH = 1024;
constexpr double EPS = 1e-6, TOLERANCE = 1e-5;

void fail(const char* message) {
  std::fprintf(stderr, "error: %s\n", message);
  std::exit(1);
}
void check(cudaError_t error) {
  if (error != cudaSuccess) fail(cudaGetErrorString(error));
}
void check(normgen_status status) {
  if (status == NORMGEN_CUDA_ERROR) check(cudaGetLastError());
  if (status != NORMGEN_OK) fail(normgen_status_text(status));
}

float* allocate(size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  return static_cast<float*>(memory);
}

float* upload(const std::vector<float>& values) {
  float* copy = allocate(values.size() * sizeof(float));
  check(cudaMemcpy(copy, values.data(), values.size() * sizeof(float), cudaMemcpyHostToDevice));
  return copy;
}

std::vector<float> random_values(size_t count) {
  static std::mt19937 generator;
  std::vector<float> values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(generator);
  return values;
}

bool agrees(const char* name, const float* on_gpu, const std::vector<double>& expected) {
  std::vector<float> found(expected.size());
  check(cudaMemcpy(found.data(), on_gpu, found.size() * sizeof(float), cudaMemcpyDeviceToHost));
  double largest = 0;
  for (double value : expected) largest = std::max(largest, std::abs(value));
  size_t right = 0;
  for (size_t at = 0; at < found.size(); at++) right += std::abs(found[at] - expected[at]) <= TOLERANCE * largest;
  std::printf("%s: %zu of %zu values are right\n", name, right, found.size());
  return right == found.size();
}

}  // namespace

int main() {
  const std::vector<float> x = random_values(ROWS * WIDTH), dy = random_values(ROWS * WIDTH);
  const std::vector<float> weight = random_values(WIDTH);
  const float *gpu_x = upload(x), *gpu_dy = upload(dy), *gpu_weight = upload(weight);
  float *gpu_y = allocate(ROWS * WIDTH * sizeof(float)), *gpu_dx = allocate(ROWS * WIDTH * sizeof(float));
  float *gpu_saved = allocate(ROWS * sizeof(float)), *gpu_dweight = allocate(WIDTH * sizeof(float));

  // Calls on one stream can share a workspace.
  size_t forward_bytes, backward_bytes, slice_bytes;
  check(rms_norm_training_forward_workspace_size(ROWS, WIDTH, &forward_bytes));
  check(rms_norm_backward_workspace_size(ROWS, WIDTH, &backward_bytes));
  check(rms_norm_forward_strided_workspace_size(ROWS, WIDTH, 3 * WIDTH, 3 * WIDTH, &slice_bytes));
  const size_t bytes = std::max({forward_bytes, backward_bytes, slice_bytes});
  void* workspace = allocate(bytes);

  const cudaStream_t stream = nullptr;
  check(rms_norm_training_forward(gpu_x, gpu_weight, gpu_y, gpu_saved, ROWS, WIDTH, EPS, workspace, bytes, stream));
  check(rms_norm_backward(gpu_dy, gpu_x, gpu_weight, gpu_saved, gpu_dx, gpu_dweight, ROWS, WIDTH, EPS,
                          workspace, bytes, stream));

  // Each row of this buffer holds Q, K and V, all copies of x. Only K is normalized, where it lies.
  std::vector<float> fused(3 * ROWS * WIDTH);
  for (size_t at = 0; at < fused.size(); at++) fused[at] = x[at / (3 * WIDTH) * WIDTH + at % WIDTH];
  float* qkv = upload(fused);
  float* k = qkv + WIDTH;
  check(rms_norm_forward_strided(k, gpu_weight, k, ROWS, WIDTH, 3 * WIDTH, 3 * WIDTH, EPS, workspace, bytes, stream));

  std::vector<double> y(ROWS * WIDTH), dx(ROWS * WIDTH), dweight(WIDTH), new_qkv(fused.begin(), fused.end());
  for (int64_t start = 0; start < ROWS * WIDTH; start += WIDTH) {
    double squares = 0, along_x = 0;
    for (int64_t d = 0; d < WIDTH; d++) {
      squares += double(x[start + d]) * x[start + d];
      along_x += double(dy[start + d]) * weight[d] * x[start + d];
    }
    const double rstd = 1 / std::sqrt(squares / WIDTH + EPS);
    for (int64_t d = 0, at = start; d < WIDTH; d++, at++) {
      y[at] = x[at] * rstd * weight[d];
      new_qkv[3 * start + WIDTH + d] = y[at];
      dx[at] = rstd * (dy[at] * weight[d] - x[at] * rstd * rstd * along_x / WIDTH);
      dweight[d] += dy[at] * x[at] * rstd;
    }
  }
  const bool trains = agrees("y", gpu_y, y) && agrees("dx", gpu_dx, dx) && agrees("dweight", gpu_dweight, dweight);
  return trains && agrees("qkv", qkv, new_qkv) ? 0 : 1;
}
