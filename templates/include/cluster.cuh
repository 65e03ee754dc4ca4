// Merging reducer states across the blocks of a cluster, which write into each other's shared memory.
#pragma once
#include "merge.cuh"

namespace ng {

// Each block has two mailboxes, of WORDS words from each of SIZE blocks, and uses them in turn as a `Team` does.
template <int SIZE, int WORDS> struct Cluster {
  Mbarrier* mbarriers;
  unsigned round = 0;

  NG_FUNCTION Cluster(char* memory) : mbarriers(reinterpret_cast<Mbarrier*>(memory)) {
    if (threadIdx.x < 2) init_mbarrier(mbarriers + threadIdx.x);
    arrive_in_cluster();
  }

  // Follows a `merge_threads` of the whole block.
  template <class... State> NG_FUNCTION void merge(State (&... states)[1]) {
    if (round == 0) await_cluster();
    Mbarrier* const mbarrier = mbarriers + round % 2;
    unsigned* const mailbox = reinterpret_cast<unsigned*>(mbarriers + 2) + round % 2 * SIZE * WORDS;
    unsigned* place = mailbox + blockIdx.x % SIZE;
    if (threadIdx.x == 0) expect_bytes(mbarrier, SIZE * (sizeof(State) + ...));
    if (threadIdx.x < SIZE) (send(place, states[0], mbarrier), ...);
    await_mbarrier(mbarrier, round++ / 2);
    place = mailbox + threadIdx.x % SIZE;
    (receive(place, states[0]), ...);
  }

  template <class State> static NG_FUNCTION void send(unsigned*& place, const State& state, Mbarrier* mbarrier) {
    const auto words = bit_cast<Pack<unsigned, sizeof(State) / 4>>(state);
#pragma unroll
    for (int k = 0; k < sizeof(State) / 4; k++, place += SIZE) post_in_cluster(threadIdx.x, place, words.template piece<4>(k), mbarrier);
  }

  template <class State> static NG_FUNCTION void receive(unsigned*& place, State& state) {
    Pack<unsigned, sizeof(State) / 4> words;
#pragma unroll
    for (int k = 0; k < sizeof(State) / 4; k++, place += SIZE) words.template set_piece<4>(k, read<4>(place));
    state = merge_lanes<1, SIZE>(bit_cast<State>(words));
  }
};

}  // namespace ng
