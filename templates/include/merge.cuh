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

// At least one state, of which `get(k)` loads the k-th.
template <int UNROLLED, class Get> struct List {
  const Get get;
  const int count;
  template <class F> NG_FUNCTION auto first(F f) const { return f(get(0)); }
  template <class F, class Combine> NG_FUNCTION auto fold(F f, Combine combine) const {
    auto total = first(f);
#pragma unroll UNROLLED
    for (int k = 1; k < count; k++) total = combine(total, f(get(k)));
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
  const auto get = [first = states + lane * stride, apart = stride * LANES](int k) { return load_state(first + k * apart); };
  State mine;
  if (lane < count) mine = State::merge(List<UNROLLED, decltype(get)>{get, (count - lane + LANES - 1) / LANES});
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

// Merges each of LISTS interleaved lists of COUNT states into its first.
template <int THREADS, int LISTS, int COUNT, class State> NG_FUNCTION void merge_in_place(State* states) {
  constexpr int LANES = lanes_per_list(THREADS, LISTS, COUNT / 4);
  for (int base = 0; base < LISTS; base += THREADS / LANES) {
    const int list = base + threadIdx.x / LANES;
    const State merged = merge_list<LANES>(states + list, list < LISTS ? COUNT : 0, LISTS);
    if (list < LISTS && threadIdx.x % LANES == 0) store_state(states + list, merged);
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
        each_array(scratch, LISTS * PARTS, [](auto&, auto* parts) { merge_in_place<THREADS, LISTS, PARTS>(parts); }, arrays...);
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

// A block's results for ARRAYS arrays of N states, each found by a few lanes. A result, or slot, takes in the COUNT
// threads that lie STRIDE apart, of which each MERGED already agree, and SEGMENT neighbouring columns.
// The states pass through shared memory BATCH at a time, which must be all if there are segments.
template <int THREADS, int STRIDE, int COUNT, int MERGED, int BATCH, int SEGMENT, class State, int N, int ARRAYS> struct Slots {
  static constexpr int PARTS = COUNT / MERGED, RESULTS = THREADS / (STRIDE * COUNT) * STRIDE;
  // Neighbouring threads take neighbouring cells, and the padding keeps the lanes of one slot in different banks.
  static constexpr int ROW = ARRAYS * RESULTS | (SEGMENT > 1), PITCH = BATCH * ROW + (32 + sizeof(State) - 1) / sizeof(State);
  static constexpr int IN_BATCH = ARRAYS * RESULTS * BATCH / SEGMENT, TOTAL = N / BATCH * IN_BATCH, LENGTH = PARTS * SEGMENT;
  static constexpr int LANES = lanes_per_list(THREADS, IN_BATCH, LENGTH / 4), TURNS = (IN_BATCH * LANES + THREADS - 1) / THREADS;

  State* const cells;
  State* const arrays[ARRAYS];
  const unsigned thread = ARRAYS * N > 2 ? fresh_thread_index() : threadIdx.x;
  State found[N / BATCH][TURNS];

  NG_FUNCTION int result() const { return thread / (STRIDE * COUNT) * STRIDE + thread % STRIDE; }

  // In the last padding. What thread 0 stores here before the last barrier of `merge`, all can load after it.
  NG_FUNCTION int* note() const { return reinterpret_cast<int*>(cells + (PARTS - 1) * PITCH + BATCH * ROW); }

  template <class Meanwhile> NG_FUNCTION void merge(Meanwhile before_last_barrier) {
    const int member = thread / STRIDE % COUNT;
#pragma unroll
    for (int batch = 0; batch < N / BATCH; batch++) {
      sync_block();
#pragma unroll
      for (int k = 0; k < ARRAYS * BATCH; k++)
        if (result() < RESULTS && member % MERGED == 0)
          store_state(cells + member / MERGED * PITCH + k % BATCH * ROW + k / BATCH * RESULTS + result(), arrays[k / BATCH][batch * BATCH + k % BATCH]);
      if (batch == N / BATCH - 1) before_last_barrier();
      sync_block();
#pragma unroll
      for (int turn = 0; turn < TURNS; turn++)
        if (turn * THREADS + thread / 32 * 32 < IN_BATCH * LANES) found[batch][turn] = merge_slot((turn * THREADS + thread) / LANES);
    }
  }

  NG_FUNCTION State merge_slot(unsigned slot) const {
    constexpr int EACH = (LENGTH + LANES - 1) / LANES;
    const auto get = [&](int turn) {
      const unsigned k = turn * LANES + thread % LANES, column = (slot < IN_BATCH ? slot : 0) * SEGMENT + k % SEGMENT;
      const State* const part = cells + k / SEGMENT * PITCH;
      return k < LENGTH ? load_state(part + (SEGMENT > 1 ? column % N * ROW + column / N : column)) : State();
    };
    return merge_lanes<1, LANES>(LENGTH == 1 ? get(0) : State::merge(List<8, decltype(get)>{get, EACH}));
  }

  // Calls `visit(slot, state)` in one thread for each.
  template <class Visit> NG_FUNCTION void each_found(Visit visit) const {
#pragma unroll
    for (int k = 0; k < N / BATCH * TURNS; k++) {
      const int slot = (k % TURNS * THREADS + thread) / LANES;
      if (slot < IN_BATCH && thread % LANES == 0) visit(k / TURNS * IN_BATCH + slot, found[k / TURNS][k % TURNS]);
    }
  }

  // Gives every thread its results, which lie in the cells in the order of their slots.
  NG_FUNCTION void hand_out(int apart) const {
#pragma unroll
    for (int k = 0; k < ARRAYS * N; k++) {
      const unsigned place = k / N * RESULTS + (result() < RESULTS ? result() : 0);
      arrays[k / N][k % N] = load_state(cells + (SEGMENT > 1 ? (place * N + k % N) / SEGMENT : k % N * ROW + place) * apart);
    }
  }

  // After `merge`, if no other block has a part in the results.
  NG_FUNCTION void share() const {
    sync_block();
    each_found([&](int slot, const State& state) { store_state(cells + slot, state); });
    sync_block();
    hand_out(1);
  }
};

// For arrays of one type, as `Slots` says.
template <int THREADS, int STRIDE, int COUNT, int MERGED, int BATCH, int SEGMENT, class State, int N, class... More>
NG_FUNCTION void merge_segments(char* scratch, State (&first)[N], More&... more) {
  Slots<THREADS, STRIDE, COUNT, MERGED, BATCH, SEGMENT, State, N, 1 + sizeof...(More)> slots{reinterpret_cast<State*>(scratch), {first, more...}};
  slots.merge([] {});
  slots.share();
}

}  // namespace ng
