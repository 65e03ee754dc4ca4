// Merging reducer states across the blocks of a cluster, which write into each other's shared memory.
#pragma once
#include "merge.cuh"

namespace ng {

// Each block has two mailboxes and uses them in turn, as a `Team` does. SIZE is a power of two.
template <int THREADS, int SIZE, int LETTERS> struct Cluster {
  Letter* mail;
  unsigned round = 0;

  NG_FUNCTION Cluster(char* memory) : mail(reinterpret_cast<Letter*>(memory)) {
    for (int k = threadIdx.x; k < 2 * SIZE * LETTERS; k += THREADS) write<8>(mail + k, {});
    arrive_in_cluster();
  }

  // Follows a `merge_threads` of the whole block.
  template <class... State> NG_FUNCTION void merge(State (&... states)[1]) {
    if (round++ == 0) await_cluster();  // every mailbox is empty
    Letter* const mailbox = mail + round % 2 * SIZE * LETTERS;
    Letter* place = mailbox + blockIdx.x % SIZE;
    if (threadIdx.x < SIZE) (send(place, states[0]), ...);
    place = mailbox + threadIdx.x % SIZE;
    (receive(place, states[0]), ...);
  }

  template <class State> NG_FUNCTION void send(Letter*& place, const State& state) const {
    const auto words = bit_cast<Pack<unsigned, sizeof(State) / 4>>(state);
#pragma unroll
    for (int k = 0; k < sizeof(State) / 4; k++, place += SIZE) post_in_cluster(threadIdx.x, place, words.template piece<4>(k), round);
  }

  template <class State> NG_FUNCTION void receive(Letter*& place, State& state) const {
    Pack<unsigned, sizeof(State) / 4> words;
#pragma unroll
    for (int k = 0; k < sizeof(State) / 4; k++, place += SIZE) words.template set_piece<4>(k, collect_in_cluster(place, round));
    state = merge_lanes<1, SIZE>(bit_cast<State>(words));
  }
};

}  // namespace ng
