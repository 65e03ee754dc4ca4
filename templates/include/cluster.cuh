// Merging reducer states across the blocks of a cluster, which write into each other's shared memory.
#pragma once
#include "merge.cuh"

namespace ng {

// Each block has two mailboxes, of WORDS words from each of SIZE blocks, and uses them in turn as a `Team` does.
template <int SIZE, int WORDS> struct Cluster {
  Bell* bells;
  unsigned round = 0;

  NG_FUNCTION Cluster(char* memory) : bells(reinterpret_cast<Bell*>(memory)) {
    if (threadIdx.x < 2) set_up(bells + threadIdx.x);
    arrive_in_cluster();
  }

  // Follows a `merge_threads` of the whole block.
  template <class... State> NG_FUNCTION void merge(State (&... states)[1]) {
    if (round == 0) await_cluster();
    Bell* const bell = bells + round % 2;
    unsigned* const mailbox = reinterpret_cast<unsigned*>(bells + 2) + round % 2 * SIZE * WORDS;
    unsigned* place = mailbox + blockIdx.x % SIZE;
    if (threadIdx.x == 0) expect(bell, SIZE * (sizeof(State) + ...));
    if (threadIdx.x < SIZE) (send(place, states[0], bell), ...);
    await_bell(bell, round++ / 2);
    place = mailbox + threadIdx.x % SIZE;
    (receive(place, states[0]), ...);
  }

  template <class State> static NG_FUNCTION void send(unsigned*& place, const State& state, Bell* bell) {
    const auto words = bit_cast<Pack<unsigned, sizeof(State) / 4>>(state);
#pragma unroll
    for (int k = 0; k < sizeof(State) / 4; k++, place += SIZE) post_in_cluster(threadIdx.x, place, words.template piece<4>(k), bell);
  }

  template <class State> static NG_FUNCTION void receive(unsigned*& place, State& state) {
    Pack<unsigned, sizeof(State) / 4> words;
#pragma unroll
    for (int k = 0; k < sizeof(State) / 4; k++, place += SIZE) words.template set_piece<4>(k, read<4>(place));
    state = merge_lanes<1, SIZE>(bit_cast<State>(words));
  }
};

}  // namespace ng
