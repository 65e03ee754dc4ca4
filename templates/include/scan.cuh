// Scans along a dim that a block goes through step by step.
#pragma once
#include "merge.cuh"

namespace ng {

// COUNT threads that lie STRIDE apart follow each other along the dim; both are powers of two.
// Each has COLUMNS results of its own. Every thread of the block calls `run`.
template <class T, class Combine, int COLUMNS, int THREADS, int STRIDE, int COUNT, bool FROM_THE_END> struct Scanner {
  static constexpr int IN_WARP = STRIDE >= 32 ? 1 : COUNT * STRIDE < 32 ? COUNT : 32 / STRIDE, PARTS = COUNT / IN_WARP;
  static constexpr bool COMPENSATES = is_real<T> && same<Combine, Plus>;
  T carry[COLUMNS], lost[COLUMNS] = {};  // the second is what rounding took from a sum

  static NG_FUNCTION T identity() { return Combine::template identity<T>(); }
  static NG_FUNCTION void prepend(T earlier, T& to) { to = Combine()(earlier, to); }

  NG_FUNCTION Scanner() {
#pragma unroll
    for (T& each : carry) each = identity();
  }

  // The place in the order of the scan, of the k-th of n in memory; and the other way round.
  static NG_FUNCTION int turn(int k, int n) { return FROM_THE_END ? n - 1 - k : k; }

  template <int N> NG_FUNCTION void run(char* scratch, T (&terms)[COLUMNS][N]) {
    const int member = threadIdx.x / STRIDE % COUNT, mine = turn(member % IN_WARP, IN_WARP);
    const int first_lane = threadIdx.x % 32 - member % IN_WARP * STRIDE;
    const auto from = [&](T v, int other) { return shuffle<false>(v, first_lane + turn(other, IN_WARP) * STRIDE); };
    T before[COLUMNS], whole[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
#pragma unroll
      for (int k = 1; k < N; k++) prepend(terms[c][turn(k - 1, N)], terms[c][turn(k, N)]);
      T total = terms[c][turn(N - 1, N)];
      before[c] = identity();
      if constexpr (IN_WARP > 1) {
#pragma unroll
        for (int gap = 1; gap < IN_WARP; gap *= 2) {
          const T earlier = from(total, mine >= gap ? mine - gap : mine);
          if (mine >= gap) prepend(earlier, total);
        }
        const T earlier = from(total, mine ? mine - 1 : 0);
        before[c] = mine ? earlier : identity(), total = from(total, IN_WARP - 1);
      }
      whole[c] = total;
    }
    if constexpr (PARTS > 1) across_warps(reinterpret_cast<T*>(scratch), member, before, whole);
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      if constexpr (COMPENSATES) before[c] += lost[c], whole[c] += lost[c];
      const T start = Combine()(carry[c], before[c]), next = Combine()(carry[c], whole[c]);
#pragma unroll
      for (int k = 0; k < N; k++) prepend(start, terms[c][k]);
      if constexpr (COMPENSATES) lost[c] = finite_or_zero(whole[c] - (next - carry[c]));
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
      T total = identity();
#pragma unroll
      for (int k = 0; k < PARTS; k++) {
        if (k == mine) prepend(total, before[c]);
        total = Combine()(total, load_state(parts + c * THREADS + k * STRIDE));
      }
      whole[c] = total;
    }
  }
};

}  // namespace ng
