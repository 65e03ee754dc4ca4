// Merging reducer states across the blocks that share a reduction group, which must all be resident.
#pragma once
#include "merge.cuh"

namespace ng {

// Blocks post states to each other in rounds, using two mailboxes in turn: whoever has heard from all in
// one round knows that they have read the round before.
struct Team {
  static constexpr int MOST_BLOCKS = 320;
  Message* mailboxes;  // zero at launch
  int size, rank, mailbox_messages;
  unsigned round = 0;

  NG_FUNCTION Team(Message* all_mailboxes, int size, int messages_per_block)
      : mailboxes(all_mailboxes + i64(blockIdx.x / size) * 2 * size * messages_per_block),
        size(size), rank(blockIdx.x % size), mailbox_messages(size * messages_per_block) {}

  template <class State> static constexpr int WORDS = sizeof(State) / 4;
  template <class State> static constexpr int AT_ONCE = WORDS<State> % 2 ? 1 : 2;

  template <class State> NG_FUNCTION Message* messages(int place) const {
    return mailboxes + round % 2 * mailbox_messages + place * WORDS<State>;
  }

  template <class State> NG_FUNCTION void send(int place, const State& state) const {
    constexpr int N = AT_ONCE<State>;
    const auto words = bit_cast<Pack<unsigned, WORDS<State>>>(state);
#pragma unroll
    for (int k = 0; k < WORDS<State> / N; k++) post<N>(messages<State>(place) + k * N, words.template piece<4 * N>(k), round);
  }

  // Neighbouring threads take neighbouring messages, because every block asks L2 for the same few lines.
  template <int THREADS, class State, class Place> NG_FUNCTION void receive(State* inbox, int count, Place place_of) const {
    constexpr int N = AT_ONCE<State>;
#pragma unroll 1
    for (unsigned k = threadIdx.x * N; k < count * WORDS<State>; k += THREADS * N)
      write<4 * N>(reinterpret_cast<unsigned*>(inbox) + k, collect<N>(messages<State>(place_of(k / WORDS<State>)) + k % WORDS<State>, round));
    sync_block();
  }

  // Follows `merge_threads` with this STRIDE and COUNT, and `merge_segments` with this SEGMENT.
  // The arrays are of one type. A slot is a result that the block has a state for.
  template <int THREADS, int STRIDE, int COUNT, int SEGMENT, class State, int N, class... More>
  NG_FUNCTION void merge(char* scratch, State (&first)[N], More&... more) {
    if (size == 1) return;
    constexpr int ARRAYS = 1 + sizeof...(More), RESULTS = THREADS / (STRIDE * COUNT) * STRIDE;
    constexpr int SLOTS = RESULTS * N / SEGMENT * ARRAYS, LANES = lanes_per_list(THREADS, SLOTS, 32);
    State* const arrays[] = {first, more...};
    State* const inbox = reinterpret_cast<State*>(scratch);
    const int result = threadIdx.x / (STRIDE * COUNT) * STRIDE + threadIdx.x % STRIDE;
    const auto each_state = [&](auto visit) {
#pragma unroll
      for (int k = 0; k < ARRAYS * N; k++) {
        const int column = (result < RESULTS ? result : 0) * N + k % N;
        visit(arrays[k / N][k % N], column / SEGMENT * ARRAYS + k / N, column % SEGMENT == 0);
      }
    };

    round++;
    if (result < RESULTS && threadIdx.x / STRIDE % COUNT == 0)
      each_state([&](State& state, int slot, bool leads) { if (leads) send(slot * size + rank, state); });

    // If every block merged every slot, a large team would read more messages than data. So it shares them out.
    const bool shared_out = SLOTS * size > SLOTS + MOST_BLOCKS;
    const auto in_order = [](int k) { return k; };
    sync_block();
    if (shared_out) {
      const int mine = (SLOTS - rank + size - 1) / size;
      receive<THREADS>(inbox, mine * size, [&](int k) { return (rank + k / size * size) * size + k % size; });
      round++;
      for (int k = threadIdx.x / 32; k < mine; k += THREADS / 32) {
        const State merged = merge_list<32>(inbox + k * size, size, 1);
        if (threadIdx.x % 32 == 0) send(rank + k * size, merged);
      }
      sync_block();
      receive<THREADS>(inbox, SLOTS, in_order);
    } else {
      receive<THREADS>(inbox, SLOTS * size, in_order);
      for (int base = threadIdx.x / 32 * (32 / LANES); base < SLOTS; base += THREADS / LANES) {
        const int slot = base + threadIdx.x % 32 / LANES;
        const State merged = merge_list<LANES>(inbox + slot * size, slot < SLOTS ? size : 0, 1);
        if (slot < SLOTS && threadIdx.x % LANES == 0) store_state(inbox + slot * size, merged);
      }
      sync_block();
    }
    each_state([&](State& state, int slot, bool) { state = load_state(inbox + (shared_out ? slot : slot * size)); });
  }
};

}  // namespace ng
