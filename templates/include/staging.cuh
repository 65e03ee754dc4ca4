// Keeping data in shared memory: packs prefetched or on their way out, and tables for gathers.
#pragma once
#include "storage.cuh"

namespace ng {

// Slots of PACKS packs for each thread. No thread touches another's, so no barrier is needed.
template <class T, int N, int PACKS, int THREADS, int ALIGN, bool IN_L1 = false> struct Prefetched {
  static constexpr int PIECES = N * sizeof(T) / ALIGN;
  char* memory;

  NG_FUNCTION Prefetched(SharedMemory& shared, int slots) : memory(shared.take(slots * PACKS * THREADS * N * sizeof(T))) {}

  NG_FUNCTION char* place(int slot, int i, int piece) const {
    return memory + (((slot * PACKS + i) * PIECES + piece) * THREADS + threadIdx.x) * ALIGN;
  }

  // `last` is one bool, as for `copy_async`, or nothing.
  template <class... Last> NG_FUNCTION void fetch(int slot, int i, const T* from, Last... last) const {
#pragma unroll
    for (int k = 0; k < PIECES; k++) copy_async<ALIGN, IN_L1>(place(slot, i, k), from + k * (ALIGN / sizeof(T)), last...);
  }

  template <class... Last> NG_FUNCTION void fetch_within(int slot, int i, const T* from, i64 left, Last... last) const {
    if (left >= N) return fetch(slot, i, from, last...);
    Pack<T, N> rest = {};
    rest.template load_within<ALIGN>(from, left);
#pragma unroll
    for (int k = 0; k < PIECES; k++) write<ALIGN>(place(slot, i, k), rest.template piece<ALIGN>(k));
  }

  NG_FUNCTION Pack<T, N> get(int slot, int i) const {
    Pack<T, N> packed;
#pragma unroll
    for (int k = 0; k < PIECES; k++) packed.template set_piece<ALIGN>(k, read<ALIGN>(place(slot, i, k)));
    return packed;
  }
};

// For vectors of several pieces. Each lane's would go to another cache line, so the lanes of a warp transpose
// pieces until neighbours store neighbours.
template <class T, int N, int THREADS, int ALIGN> struct TransposedStore {
  static constexpr int PIECES = N * sizeof(T) / ALIGN, PITCH = PIECES | 1;  // odd, so that no banks collide
  char* memory;

  NG_FUNCTION TransposedStore(SharedMemory& shared) : memory(shared.take(THREADS * PITCH * ALIGN) + threadIdx.x / 32 * 32 * PITCH * ALIGN) {}

  // Every lane of the warp calls it.
  template <class V> NG_FUNCTION void store(bool wanted, T* to, const V (&values)[N]) const {
    const Pack<T, N> packed = pack<T>(values);
    const int lane = threadIdx.x % 32;
    sync_warp();
#pragma unroll
    for (int k = 0; k < PIECES; k++) write<ALIGN>(memory + (lane * PITCH + k) * ALIGN, packed.template piece<ALIGN>(k));
    sync_warp();
#pragma unroll
    for (int k = 0; k < PIECES; k++) {
      const int owner = (k * 32 + lane) / PIECES, piece = (k * 32 + lane) % PIECES;
      if (T* const start = shuffle<false>(wanted ? to : nullptr, owner))
        write<ALIGN>(start + piece * (ALIGN / sizeof(T)), read<ALIGN>(memory + (owner * PITCH + piece) * ALIGN));
    }
  }
};

// Waits until at most `pending` batches of copies are on their way. The instruction takes only a constant.
template <int MOST> NG_FUNCTION void await_all_but(int pending) {
  if constexpr (MOST == 0) await_copies<0>();
  else if (pending >= MOST) await_copies<MOST>();
  else await_all_but<(MOST > 6 ? 6 : MOST - 1)>(pending);
}

// The turn of the last sweep whose step comes at this turn of the next. The steps that are still on chip come
// first, and then the others, latest first.
template <class Index> NG_FUNCTION int revisit(int turn, int prefetched_steps, Index steps) {
  return turn < prefetched_steps ? steps - prefetched_steps + turn : steps - 1 - turn;
}

// Rows of WIDTH elements that the whole block shares. They move N elements at a time, and only the
// first `columns` of each exist in global memory, where rows are `stride` apart.
template <class T, int WIDTH, int N, int THREADS> struct Table {
  static constexpr int VECTORS = WIDTH / N, BYTES = N * sizeof(T) < 16 ? N * sizeof(T) : 16;
  T* cells;
  int rows, columns;

  template <class Visit> NG_FUNCTION void each_vector(Visit visit) const {
#pragma unroll 4
    for (int k = threadIdx.x; k < rows * VECTORS; k += THREADS)
      if (k % VECTORS * N < columns) visit(cells + k * N, k / VECTORS, k % VECTORS * N);
  }

  NG_FUNCTION void fill(const T* from, i64 stride) const {
    each_vector([&](T* cell, int row, int column) {
      if constexpr (BYTES >= 4) copy_async<BYTES>(cell, from + row * stride + column);
      else write<BYTES>(cell, read<BYTES>(from + row * stride + column));
    });
    end_copy_batch();
  }

  NG_FUNCTION void clear() const {
    each_vector([](T* cell, int, int) { Pack<T, N>{}.template store<BYTES>(cell); });
  }

  NG_FUNCTION void await() const {
    await_copies<0>();
    sync_block();
  }

  template <class Out> NG_FUNCTION void flush(Out* to, i64 stride) const {
    sync_block();
    each_vector([&](T* cell, int row, int column) {
      Pack<T, N> sums = {};
      sums.template load<BYTES>(cell);
      decltype(sums[0]) values[N];
#pragma unroll
      for (int j = 0; j < N; j++) values[j] = sums[j];
      store<N * sizeof(Out)>(to + row * stride + column, values);
    });
  }
};

}  // namespace ng
