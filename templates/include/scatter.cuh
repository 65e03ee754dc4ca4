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
// With GREATEST it keeps the maxima of integers, which it takes for unsigned. `Total` may be wider than T.
template <class T, int N, int ALIGN, bool GREATEST = false, class Total = T> struct Adder {
  Total* place = nullptr;
  T sums[N] = {};

  static NG_FUNCTION T both(T a, T b) {
    if constexpr (!GREATEST) return a + b;
    else if constexpr (sizeof(T) == 4) return unsigned(a) > unsigned(b) ? a : b;
    else return (unsigned long long)a > (unsigned long long)b ? a : b;
  }

  NG_FUNCTION void flush() {
    if constexpr (GREATEST) {
#pragma unroll
      for (int j = 0; j < N; j++) atomic_max(place + j, sums[j]);
    } else {
      add_to<ALIGN>(place, sums);
    }
  }

  template <class V> NG_FUNCTION void add(Total* to, const V (&values)[N]) {
    if (to != place) {
      if (place) flush();
      place = to;
#pragma unroll
      for (T& sum : sums) sum = 0;
    }
#pragma unroll
    for (int j = 0; j < N; j++) sums[j] = both(sums[j], T(values[j]));
  }

  NG_FUNCTION void add(Total* to, T value) {
    const T values[] = {value};
    add(to, values);
  }

  // For rows that lie APART lanes from each other: the first of those that go to one place takes them all.
  // Every lane of the warp must call it, with a null `to` if it has nothing.
  template <int APART, class V> NG_FUNCTION void add_rows(Total* to, const V (&values)[N]) {
    const int lane = threadIdx.x % 32;
    const bool is_first = shuffle<false>(to, (lane + 32 - APART) % 32) != to || lane < APART;
    const unsigned firsts = lanes_where(is_first) >> lane;
    T merged[N];
#pragma unroll
    for (int j = 0; j < N; j++) merged[j] = T(values[j]);
    unsigned between = 0;  // the rows after this one, up to the one whose sum it takes
#pragma unroll
    for (int distance = APART; distance < 32; distance *= 2) {
      between |= between << distance / 2 | 1u << distance;
      const bool together = !(firsts & between) && lane + distance < 32;
#pragma unroll
      for (int j = 0; j < N; j++) {
        const T theirs = shuffle<false>(merged[j], (lane + distance) % 32);
        if (together) merged[j] = both(merged[j], theirs);
      }
    }
    if (is_first && to) add(to, merged);
  }

  template <int APART> NG_FUNCTION void add_rows(Total* to, T value) {
    const T values[] = {value};
    add_rows<APART>(to, values);
  }

  // Every lane of the warp must call it.
  NG_FUNCTION void finish() {
#pragma unroll
    for (int lane = 16; lane > 0; lane /= 2) {
      const bool together = shuffle<true>(place, lane) == place;
#pragma unroll
      for (int j = 0; j < N; j++) {
        const T theirs = shuffle<true>(sums[j], lane);
        if (together) sums[j] = both(sums[j], theirs);
      }
      if (together && threadIdx.x & lane) place = nullptr;
    }
    if (place) flush();
  }
};

template <class A, int N> NG_FUNCTION void finish_all(A (&adders)[N]) {
#pragma unroll
  for (A& adder : adders) adder.finish();
}

}  // namespace ng
