// The yardstick of `normgen bench`: nothing that moves as many bytes can be much faster.
#include "hardware.cuh"

extern "C" __global__ void plain_copy(const uint4* __restrict__ from, uint4* __restrict__ to, long long count) {
    ng::await_previous_kernel();
    const long long at = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (at < count) to[at] = from[at];
}
