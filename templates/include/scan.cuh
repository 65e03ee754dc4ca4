// Running sums along a dim that a block goes through step by step.
#pragma once
#include "merge.cuh"

namespace ng {

// COUNT threads that lie STRIDE apart follow each other along the dim; both are powers of two.
// Each has COLUMNS sums of its own. Every thread of the block calls `run`.
template <class T, int COLUMNS, int THREADS, int STRIDE, int COUNT, bool FROM_THE_END> struct Scanner {
  static constexpr int IN_WARP = STRIDE >= 32 ? 1 : COUNT * STRIDE < 32 ? COUNT : 32 / STRIDE, PARTS = COUNT / IN_WARP;
  T carry[COLUMNS] = {}, lost[COLUMNS] = {};  // the second is what rounding took from the first

  // The place in the order of summing, of the k-th of n in memory; and the other way round.
  static NG_FUNCTION int turn(int k, int n) { return FROM_THE_END ? n - 1 - k : k; }

  template <int N> NG_FUNCTION void run(char* scratch, T (&terms)[COLUMNS][N]) {
    const int member = threadIdx.x / STRIDE % COUNT, mine = turn(member % IN_WARP, IN_WARP);
    const int first_lane = threadIdx.x % 32 - member % IN_WARP * STRIDE;
    const auto from = [&](T v, int other) { return shuffle<false>(v, first_lane + turn(other, IN_WARP) * STRIDE); };
    T before[COLUMNS] = {}, whole[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
#pragma unroll
      for (int k = 1; k < N; k++) terms[c][turn(k, N)] += terms[c][turn(k - 1, N)];
      T sum = terms[c][turn(N - 1, N)];
      if constexpr (IN_WARP > 1) {
#pragma unroll
        for (int gap = 1; gap < IN_WARP; gap *= 2) {
          const T earlier = from(sum, mine >= gap ? mine - gap : mine);
          if (mine >= gap) sum += earlier;
        }
        const T earlier = from(sum, mine ? mine - 1 : 0);
        before[c] = mine ? earlier : 0, sum = from(sum, IN_WARP - 1);
      }
      whole[c] = sum;
    }
    if constexpr (PARTS > 1) across_warps(reinterpret_cast<T*>(scratch), member, before, whole);
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      const T start = carry[c] + (before[c] + lost[c]), more = whole[c] + lost[c], next = carry[c] + more;
#pragma unroll
      for (int k = 0; k < N; k++) terms[c][k] += start;
      if constexpr (is_real<T>) lost[c] = finite_or_zero(more - (next - carry[c]));
      carry[c] = next;
    }
  }

  NG_FUNCTION void across_warps(T* parts, int member, T (&before)[COLUMNS], T (&whole)[COLUMNS]) {
    const int mine = turn(member / IN_WARP, PARTS);
    parts += threadIdx.x / (STRIDE * COUNT) * STRIDE * PARTS + threadIdx.x % STRIDE;
    sync_block();
#pragma unroll
    for (int c = 0; c < COLUMNS; c++)
      if (member % IN_WARP == 0) store_state(parts + c * THREADS + mine * STRIDE, whole[c]);
    sync_block();
    if (threadIdx.x >= THREADS / (STRIDE * COUNT) * (STRIDE * COUNT)) return;
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      T sum = 0;
#pragma unroll
      for (int k = 0; k < PARTS; k++) {
        if (k == mine) before[c] += sum;
        sum += load_state(parts + c * THREADS + k * STRIDE);
      }
      whole[c] = sum;
    }
  }
};

}  // namespace ng
