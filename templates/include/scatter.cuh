// Adding vectors into computed places in global memory.
#pragma once
#include "storage.cuh"

namespace ng {

template <int ALIGN, class T, class V, int N> NG_FUNCTION void add_to(T* to, const V (&values)[N]) {
  if constexpr (same<T, float> && ALIGN == 16 && N % 4 == 0) {
#pragma unroll
    for (int j = 0; j < N; j += 4) atomic_add4(to + j, values[j], values[j + 1], values[j + 2], values[j + 3]);
  } else {
#pragma unroll
    for (int j = 0; j < N; j++) atomic_add(to + j, T(values[j]));
  }
}

// Sums a thread's vectors for as long as they go to one place, and at the end those of its warp. A popular
// index, such as a padding token's, would otherwise queue all their atomics on one cache line.
template <class T, int N, int ALIGN> struct Adder {
  T* place = nullptr;
  T sums[N] = {};

  template <class V> NG_FUNCTION void add(T* to, const V (&values)[N]) {
    if (to != place && place) add_to<ALIGN>(place, sums);
#pragma unroll
    for (int j = 0; j < N; j++) sums[j] = (to == place ? sums[j] : 0) + T(values[j]);
    place = to;
  }

  // Every lane of the warp must call it.
  NG_FUNCTION void finish() {
#pragma unroll
    for (int lane = 16; lane > 0; lane /= 2) {
      const bool together = shuffle<true>(place, lane) == place;
#pragma unroll
      for (int j = 0; j < N; j++) {
        const T theirs = shuffle<true>(sums[j], lane);
        if (together) sums[j] += theirs;
      }
      if (together && threadIdx.x & lane) place = nullptr;
    }
    if (place) add_to<ALIGN>(place, sums);
  }
};

}  // namespace ng
