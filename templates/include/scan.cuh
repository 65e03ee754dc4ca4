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

  // With EXCLUSIVE, each position gets the result before its own.
  template <bool EXCLUSIVE = false, int N> NG_FUNCTION void run(char* scratch, T (&terms)[COLUMNS][N]) {
    T totals[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
#pragma unroll
      for (int k = 1; k < N; k++) prepend(terms[c][turn(k - 1, N)], terms[c][turn(k, N)]);
      totals[c] = terms[c][turn(N - 1, N)];
    }
    find_starts(scratch, totals);
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
#pragma unroll
      for (int k = N - 1; k >= 0; k--) {
        if (EXCLUSIVE) terms[c][turn(k, N)] = k ? terms[c][turn(k ? k - 1 : 0, N)] : identity();
        prepend(totals[c], terms[c][turn(k, N)]);
      }
    }
  }

  // Replaces the total of a thread's own terms with the result of all that come before them.
  NG_FUNCTION void find_starts(char* scratch, T (&totals)[COLUMNS]) {
    const int member = threadIdx.x / STRIDE % COUNT, mine = turn(member % IN_WARP, IN_WARP);
    const int first_lane = threadIdx.x % 32 - member % IN_WARP * STRIDE;
    const auto from = [&](T v, int other) { return shuffle<false>(v, first_lane + turn(other, IN_WARP) * STRIDE); };
    T before[COLUMNS], whole[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      T total = totals[c];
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
      const T next = Combine()(carry[c], whole[c]);
      totals[c] = Combine()(carry[c], before[c]);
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

// Some steps of a recurrence as one: h becomes factor * h + term.
template <class T> struct alignas(2 * sizeof(T)) Step {
  T factor, term;
};

// A product of factors may overflow where no result does, so here infinity times zero is zero.
struct Compose {
  template <class T> static NG_FUNCTION T times(T a, T b) {
    const T product = a * b;
    return product != product && a == a && b == b ? 0 : product;
  }
  template <class T> NG_FUNCTION Step<T> operator()(Step<T> first, Step<T> then) const {
    return {times(first.factor, then.factor), times(first.term, then.factor) + then.term};
  }
  template <class S> static NG_FUNCTION S identity() { return {1, 0}; }
  template <class T> static NG_FUNCTION T step(T h, T factor, T term) { return term + factor * h; }
};

// For factors of 0 or 1. A 0 drops all that came before it, even a NaN.
struct Restart {
  template <class T> NG_FUNCTION Step<T> operator()(Step<T> first, Step<T> then) const {
    return {first.factor * then.factor, step(first.term, then.factor, then.term)};
  }
  template <class S> static NG_FUNCTION S identity() { return {1, 0}; }
  template <class T> static NG_FUNCTION T step(T h, T factor, T term) { return factor == 0 ? term : term + h; }
};

// h[t] = factors[t] * h[t - 1] + terms[t]. A thread finds what comes before its steps, and then takes them in turn.
template <class T, class Combine, int COLUMNS, int THREADS, int STRIDE, int COUNT, bool FROM_THE_END> struct Recurrence {
  using Steps = Scanner<Step<T>, Combine, COLUMNS, THREADS, STRIDE, COUNT, FROM_THE_END>;
  Steps steps;

  static NG_FUNCTION T identity() { return 0; }

  template <bool EXCLUSIVE = false, int N> NG_FUNCTION void run(char* scratch, T (&terms)[COLUMNS][N], const T (&factors)[COLUMNS][N]) {
    Step<T> totals[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      const T first = factors[c][Steps::turn(0, N)];
      Step<T> own = {first, first != first ? first : terms[c][Steps::turn(0, N)]};
#pragma unroll
      for (int k = 1; k < N; k++) {
        const T factor = factors[c][Steps::turn(k, N)];
        own = {factor == 0 ? 0 : own.factor * factor, Combine::step(own.term, factor, terms[c][Steps::turn(k, N)])};
      }
      totals[c] = own;
    }
    steps.find_starts(scratch, totals);
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      T h = totals[c].term;
#pragma unroll
      for (int k = 0; k < N; k++) {
        const T next = Combine::step(h, factors[c][Steps::turn(k, N)], terms[c][Steps::turn(k, N)]);
        terms[c][Steps::turn(k, N)] = EXCLUSIVE ? h : next, h = next;
      }
    }
  }
};

}  // namespace ng
