// Sorted segments: finding out that they are, where each starts, and which branch of a plan then runs.
#pragma once
#include "math.cuh"

namespace ng {

// Each block that checks the ids leaves one, which is zero unless it objects. So nothing is zeroed beforehand.
constexpr int VERDICTS = 128;

// Every lane of the warp must call it.
NG_FUNCTION bool are_sorted(const int* verdicts) {
  const Bytes<16> four = read<16>(verdicts + threadIdx.x % 32 * 4);
  return !lanes_where(four.word[0] | four.word[1] | four.word[2] | four.word[3]);
}

// By all blocks of the grid.
template <int THREADS> NG_FUNCTION void clear(char* memory, i64 vectors) {
  for (i64 k = i64(blockIdx.x) * THREADS + threadIdx.x; k < vectors; k += i64(gridDim.x) * THREADS) write<16>(memory + 16 * k, {});
}

// Stands in for `blockIdx` or `threadIdx`.
struct Place { unsigned x; };

// Does the work of `blocks` blocks on a grid that has fewer, and so leaves sooner where it is not needed.
template <bool SHARES_MEMORY, class Work> NG_FUNCTION void in_turns(unsigned blocks, Work work) {
#pragma unroll 1
  for (unsigned block = blockIdx.x; block < blocks; block += gridDim.x) {
    work(Place{block}, Place{fresh_thread_index()});
    if constexpr (SHARES_MEMORY) sync_block();
  }
}

// A warp takes the steps of its longest segment. Every lane must call it.
template <int OWNER_THREADS> NG_FUNCTION int steps_in_warp(int steps) {
#pragma unroll
  for (int lane = OWNER_THREADS; lane < 32; lane *= 2) steps = maximum(steps, shuffle<true>(steps, lane));
  return steps;
}

NG_FUNCTION void find_members(const int* start, int& first_row, int& count) { first_row = start[0], count = start[1] - start[0]; }

template <class Read> struct Ids {
  Read of_row;  // takes the row, and an offset in memory
  int rows, segments;
};

template <class Id> NG_FUNCTION auto vector_of_ids(const Id* ids, int stride, int rows, int segments) {
  const auto of_row = [=](int row, int offset) { return i64(ids[offset + row * stride]); };
  return Ids<decltype(of_row)>{of_row, rows, segments};
}

// As one vector, in which the rows and the segments of each follow those of the one before.
template <class Read> NG_FUNCTION auto batch_of_ids(Ids<Read> one, int stride, int size) {
  const auto of_row = [=](int row, int) {
    const int place = unsigned(row) / unsigned(one.rows);
    const i64 id = one.of_row(row - place * one.rows, place * stride);
    return in_range(id, one.segments) ? id + place * one.segments : -1;
  };
  return Ids<decltype(of_row)>{of_row, one.rows * size, one.segments * size};
}

// Writes the first row of each segment, and after them `rows`. It objects to ids that fall or are out of range, to
// a segment of over about `longest` rows, and to more empty segments in a row than one thread should write.
template <int THREADS, int EACH, class Read> NG_FUNCTION void find_starts(Ids<Read> ids, int longest, int* starts, int* verdicts) {
  constexpr unsigned MOST_EMPTY = 1024;  // a power of two
  const int rows = ids.rows, segments = ids.segments;
  const auto id_of = [&](int row) { return ids.of_row(minimum(row, rows - 1), 0); };
  const int lane = threadIdx.x % 32, thread = blockIdx.x * THREADS + threadIdx.x, threads = gridDim.x * THREADS;
  if (threadIdx.x < VERDICTS && threadIdx.x % gridDim.x == blockIdx.x) write<4>(verdicts + threadIdx.x, {});
  sync_block();

  // Every warp first looks at the same few places, so that none reads on in shuffled or very skewed ids.
  const int place = rows / 32 * lane;
  const i64 sample = id_of(place), ahead = id_of(place + longest), greatest = id_of(rows - 1), least = shuffle<false>(sample, 0);
  bool objects = (least < 0) | (greatest >= segments) | (sample > greatest) | (ahead < sample) | (ahead == sample && place + longest < rows);
  for (int first = (thread - lane) * EACH; !lanes_where(objects) && first < rows; first += threads * EACH) {
    i64 own[EACH];
#pragma unroll
    for (int k = 0; k < EACH; k++) own[k] = id_of(first + 32 * k + lane);
    const i64 previous = id_of(maximum(first - 1, 0));
    objects = !in_range(previous, segments) | (id_of(first + longest) == previous && first + longest < rows);
    unsigned rise[EACH], rises = 0, last = unsigned(previous);
#pragma unroll
    for (int k = 0; k < EACH; k++) {
      const unsigned turned = shuffle_from(unsigned(own[k]), (lane + 31) % 32);
      rise[k] = unsigned(own[k]) - (lane ? turned : last), last = turned;
      rises |= rise[k], objects |= !in_range(own[k], segments);
    }
    objects |= rises >= MOST_EMPTY;
    if (lanes_where(objects)) break;
#pragma unroll
    for (int k = 0; k < EACH; k++)
      if (rise[k]) starts[int(own[k])] = first + 32 * k + lane;
    if (rises > 1) {
#pragma unroll
      for (int k = 0; k < EACH; k++)
#pragma unroll 1
        for (int empty = 1; empty < int(rise[k]); empty++) starts[int(own[k]) - empty] = first + 32 * k + lane;
    }
  }
  if (lanes_where(objects)) {
    if (lane == 0) atomic_max(verdicts + blockIdx.x, 1);
    return;
  }
  for (int segment = thread; segment <= least; segment += threads) starts[segment] = 0;
  for (int segment = int(greatest) + 1 + thread; segment <= segments; segment += threads) starts[segment] = rows;
}

}  // namespace ng
