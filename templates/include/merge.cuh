// Merging reducer states across the threads of a block, always in one order.
// Every thread of the block calls each merge, with arrays of N states, and ends up with the results.
#pragma once
#include "reducers.cuh"

namespace ng {

template <class T> NG_FUNCTION T load_state(const T* from) {
  return bit_cast<T>([&] {
    Pack<unsigned, sizeof(T) / 4> words;
    words.template load<alignof(T)>(reinterpret_cast<const unsigned*>(from));
    return words;
  }());
}

template <class T> NG_FUNCTION void store_state(T* to, const T& state) {
  bit_cast<Pack<unsigned, sizeof(T) / 4>>(state).template store<alignof(T)>(reinterpret_cast<unsigned*>(to));
}

// One state in each of COUNT lanes of a warp, STRIDE apart.
template <int STRIDE, int COUNT, class State> struct Lanes {
  const State mine;
  template <class F> NG_FUNCTION auto first(F f) const {
    return shuffle<false>(f(mine), threadIdx.x % 32 & ~(STRIDE * (COUNT - 1)));
  }
  template <class F, class Combine> NG_FUNCTION auto fold(F f, Combine combine) const {
    auto total = f(mine);
#pragma unroll
    for (int lane = STRIDE; lane < STRIDE * COUNT; lane *= 2) total = combine(total, shuffle<true>(total, lane));
    return total;
  }
};

// At least one state, in memory.
template <class State, int UNROLLED = 4> struct List {
  const State* states;
  int count, stride;
  template <class F> NG_FUNCTION auto first(F f) const { return f(load_state(states)); }
  template <class F, class Combine> NG_FUNCTION auto fold(F f, Combine combine) const {
    auto total = first(f);
#pragma unroll UNROLLED
    for (int k = 1; k < count; k++) total = combine(total, f(load_state(states + k * stride)));
    return total;
  }
};

template <int STRIDE, int COUNT, class State> NG_FUNCTION State merge_lanes(const State& mine) {
  if constexpr (COUNT == 1) return mine;
  else return State::merge(Lanes<STRIDE, COUNT, State>{mine});
}

// Lanes that differ in one bit each keep half of the states and send the other half, which spares most shuffles.
// The results are left spread over the lanes, and have the bits that `merge_lanes` gives.
template <int STRIDE, int COUNT, int N, class State> struct Halving {
  static constexpr int HALF = (N + 1) / 2;
  using Next = Halving<STRIDE * 2, COUNT / 2, HALF, State>;

  static NG_FUNCTION void merge(State* states) {
    if constexpr (N == 1) {
      states[0] = merge_lanes<STRIDE, COUNT>(states[0]);
    } else if constexpr (COUNT > 1) {
      const bool is_upper = threadIdx.x & STRIDE;
#pragma unroll
      for (int n = 0; n < HALF; n++) {
        const auto low = states[n].result, high = states[n + HALF < N ? n + HALF : n].result;
        states[n] = {is_upper ? high : low};
        states[n].add(shuffle<true>(is_upper ? low : high, STRIDE));
      }
      Next::merge(states);
    }
  }

  // The lane that has the n-th result, counted from the first of those that merge, and its place there.
  static NG_FUNCTION constexpr int lane_of(int n) {
    if constexpr (N == 1 || COUNT == 1) return 0;
    else return n / HALF * STRIDE + Next::lane_of(n % HALF);
  }
  static NG_FUNCTION constexpr int place_of(int n) {
    if constexpr (N == 1 || COUNT == 1) return n;
    else return Next::place_of(n % HALF);
  }
};

template <int STRIDE, int COUNT, class State, int N> NG_FUNCTION void merge_each(State (&states)[N]) {
  if constexpr (!is_fold<State> || COUNT < 8 || N < 3) {
#pragma unroll
    for (int n = 0; n < N; n++) states[n] = merge_lanes<STRIDE, COUNT>(states[n]);
  } else {
    using Halves = Halving<STRIDE, COUNT, N, State>;
    Halves::merge(states);
    const int first_lane = threadIdx.x % 32 & ~(STRIDE * (COUNT - 1));
#pragma unroll
    for (int n = N - 1; n >= 0; n--) states[n] = shuffle<false>(states[Halves::place_of(n)], first_lane + Halves::lane_of(n));
  }
}

// LANES neighbouring lanes merge a list together, and each gets the result.
template <int LANES, int UNROLLED = 4, class State> NG_FUNCTION State merge_list(const State* states, int count, int stride) {
  const int lane = threadIdx.x % LANES;
  State mine;
  if (lane < count) mine = State::merge(List<State, UNROLLED>{states + lane * stride, (count - lane + LANES - 1) / LANES, stride * LANES});
  return merge_lanes<1, LANES>(mine);
}

// The most lanes, up to `useful`, that each of `lists` lists can have.
NG_FUNCTION constexpr int lanes_per_list(int threads, int lists, int useful) {
  int lanes = 1;
  while (lanes < 32 && lanes * 2 <= useful && lanes * 2 * lists <= threads) lanes *= 2;
  return lanes;
}

// Calls `visit(states, place)` on each array, giving each its own room for `count` states of memory.
template <class Visit, class... Arrays> NG_FUNCTION void each_array(char* memory, int count, Visit visit, Arrays&... arrays) {
  ((visit(arrays, reinterpret_cast<decltype(+arrays)>(memory)), memory += (count * sizeof(arrays[0]) + 15) / 16 * 16), ...);
}

template <class State, int N, class... Rest> NG_FUNCTION constexpr int length_of(State (*)[N], Rest...) { return N; }

// Merges LISTS lists of COUNT states, which start `apart` apart, into the first state of each.
template <int THREADS, int LISTS, int COUNT, class State> NG_FUNCTION void merge_in_place(State* states, int apart, int stride) {
  constexpr int LANES = lanes_per_list(THREADS, LISTS, COUNT / 4);
  for (int base = 0; base < LISTS; base += THREADS / LANES) {
    const int list = base + threadIdx.x / LANES;
    const State merged = merge_list<LANES>(states + list * apart, list < LISTS ? COUNT : 0, stride);
    if (list < LISTS && threadIdx.x % LANES == 0) store_state(states + list * apart, merged);
  }
}

// Across the COUNT threads that lie STRIDE apart: first IN_WARP of them by shuffles, then the rest
// through shared memory, BATCH states of each array at a time.
template <int THREADS, int STRIDE, int COUNT, int IN_WARP = COUNT, int BATCH = 1, class... Arrays>
NG_FUNCTION void merge_threads(char* scratch, Arrays&... arrays) {
  constexpr int N = length_of(static_cast<Arrays*>(nullptr)...), PARTS = COUNT / IN_WARP;
  (merge_each<STRIDE, IN_WARP>(arrays), ...);
  if constexpr (PARTS > 1) {
    constexpr int RESULTS = THREADS / (STRIDE * COUNT) * STRIDE, LISTS = RESULTS * BATCH;
    constexpr bool EVERYONE_MERGES = N * PARTS <= 8;
    const int result = threadIdx.x / (STRIDE * COUNT) * STRIDE + threadIdx.x % STRIDE, member = threadIdx.x / STRIDE % COUNT;
#pragma unroll
    for (int base = 0; base < N; base += BATCH) {
      sync_block();
      each_array(scratch, LISTS * PARTS, [&](auto& states, auto* parts) {
#pragma unroll
        for (int n = 0; n < BATCH; n++)
          if (result < RESULTS && member % IN_WARP == 0) store_state(parts + member / IN_WARP * LISTS + n * RESULTS + result, states[base + n]);
      }, arrays...);
      sync_block();
      if constexpr (!EVERYONE_MERGES) {
        each_array(scratch, LISTS * PARTS, [](auto&, auto* parts) { merge_in_place<THREADS, LISTS, PARTS>(parts, 1, LISTS); }, arrays...);
        sync_block();
      }
      each_array(scratch, LISTS * PARTS, [&](auto& states, auto* parts) {
#pragma unroll
        for (int n = 0; n < BATCH; n++) {
          const auto* list = parts + n * RESULTS + (result < RESULTS ? result : 0);
          states[base + n] = EVERYONE_MERGES ? merge_list<1>(list, PARTS, LISTS) : load_state(list);
        }
      }, arrays...);
    }
  }
}

// The first ACROSS threads hold a state for each column of a tile, and the others repeat them.
// Merges each SEGMENT neighbouring columns.
template <int THREADS, int ACROSS, int SEGMENT, class... Arrays> NG_FUNCTION void merge_segments(char* scratch, Arrays&... arrays) {
  constexpr int N = length_of(static_cast<Arrays*>(nullptr)...), COLUMNS = ACROSS * N;
  const int column = fresh_thread_index() % ACROSS * N;
  sync_block();
  each_array(scratch, COLUMNS, [&](auto& states, auto* columns) {
#pragma unroll
    for (int n = 0; n < N; n++)
      if (threadIdx.x < ACROSS) store_state(columns + column + n, states[n]);
  }, arrays...);
  sync_block();
  each_array(scratch, COLUMNS, [](auto&, auto* columns) { merge_in_place<THREADS, COLUMNS / SEGMENT, SEGMENT>(columns, SEGMENT, 1); }, arrays...);
  sync_block();
  each_array(scratch, COLUMNS, [&](auto& states, auto* columns) {
#pragma unroll
    for (int n = 0; n < N; n++) states[n] = load_state(columns + (column + n) / SEGMENT * SEGMENT);
  }, arrays...);
}

}  // namespace ng
