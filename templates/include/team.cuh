// Merging reducer states across the blocks that share a reduction group, through global memory.
#pragma once
#include "gate.cuh"

namespace ng {

struct Team : Gate {
  static constexpr int MOST_BLOCKS = 320;
  const int block_messages;

  NG_FUNCTION Team(Message* memory, int size, int tiles, int steps, int merges_per_tile, int block_messages)
      : Gate{memory, size, tiles, steps, merges_per_tile}, block_messages(block_messages) {}

  template <class State> static constexpr int WORDS = sizeof(State) / 4;
  template <class State> static constexpr int AT_ONCE = WORDS<State> % 2 ? 1 : 2;

  // Each merge has one: a header, every rank's states, and the results. A whole team uses just two in turn,
  // which stay in L2: whoever has the results of one merge knows that all have read the one before.
  NG_FUNCTION Message* mailbox(int round) const {
    const i64 place = i64(members == size ? round % 2 : round) * teams() + number();
    return memory + (1 + teams()) * HEADER + place * (HEADER + (size + 1) * block_messages);
  }

  template <class State> static NG_FUNCTION void send(Message* box, int round, int place, const State& state) {
    constexpr int N = AT_ONCE<State>;
    const auto words = bit_cast<Pack<unsigned, WORDS<State>>>(state);
#pragma unroll
    for (int k = 0; k < WORDS<State> / N; k++) post<N>(box + place * WORDS<State> + k * N, words.template piece<4 * N>(k), round + 1);
  }

  // Neighbouring threads take neighbouring messages, because every block asks L2 for the same few lines.
  template <int THREADS, class State, class Place>
  static NG_FUNCTION void receive(unsigned thread, const Message* box, int round, State* inbox, int count, Place place_of) {
    constexpr int N = AT_ONCE<State>;
    sync_block();
#pragma unroll 1
    for (unsigned k = thread * N; k < count * WORDS<State>; k += THREADS * N)
      write<4 * N>(reinterpret_cast<unsigned*>(inbox) + k, collect<N>(box + place_of(k / WORDS<State>) * WORDS<State> + k % WORDS<State>, round + 1));
    sync_block();
  }

  // Follows `merge_threads` with this STRIDE and COUNT, and `merge_segments` with this SEGMENT.
  // The arrays are of one type. A slot is a result that the block has a state for.
  // False if the block's job ends here, with no results.
  template <int THREADS, int STRIDE, int COUNT, int SEGMENT, bool OWN, class State, int N, class... More>
  NG_FUNCTION bool merge(Job<OWN>& job, char* scratch, State (&first)[N], More&... more) {
    if (size == 1) return true;
    const int round = job.round++;
    if (OWN && round == 0 && !pass_gate(scratch, job.rank)) return false;
    constexpr int ARRAYS = 1 + sizeof...(More), RESULTS = THREADS / (STRIDE * COUNT) * STRIDE;
    constexpr int SLOTS = RESULTS * N / SEGMENT * ARRAYS, LANES = lanes_per_list(THREADS, SLOTS, 32);
    State* const arrays[] = {first, more...};
    State* const inbox = reinterpret_cast<State*>(scratch);
    const unsigned thread = ARRAYS * N > 2 ? fresh_thread_index() : threadIdx.x;
    const int result = thread / (STRIDE * COUNT) * STRIDE + thread % STRIDE;
    const auto each_state = [&](auto visit) {
#pragma unroll
      for (int k = 0; k < ARRAYS * N; k++) {
        const int column = (result < RESULTS ? result : 0) * N + k % N;
        visit(arrays[k / N][k % N], column / SEGMENT * ARRAYS + k / N, column % SEGMENT == 0);
      }
    };

    Message* const box = mailbox(round) + HEADER;
    const bool ends = OWN ? job.rank >= members : round == job.posts_to;
    if ((OWN || ends) && result < RESULTS && thread / STRIDE % COUNT == 0)
      each_state([&](State& state, int slot, bool leads) { if (leads) send(box, round, slot * size + job.rank, state); });
    if (ends) return false;

    // If every block merged every slot, a large team would read more messages than data. So its members share
    // them out. If it has none, the shares go by ticket.
    const bool shared_out = SLOTS * size > SLOTS + MOST_BLOCKS;
    const auto in_order = [](int k) { return k; };
    if (shared_out) {
      const auto drawn_share = [&] { return members ? size : broadcast(scratch, [&] { return fetch_add(box - HEADER, 1); }); };
#pragma unroll 1
      for (int share = OWN ? job.rank : drawn_share(); share < size && share < SLOTS; share = OWN ? share + members : drawn_share()) {
        const int mine = (SLOTS - share + size - 1) / size;
        receive<THREADS>(thread, box, round, inbox, mine * size, [&](int k) { return (share + k / size * size) * size + k % size; });
#pragma unroll 1
        for (int k = thread / 32; k < mine; k += THREADS / 32) {
          const State merged = merge_list<32, 1>(inbox + k * size, size, 1);
          if (thread % 32 == 0) send(box + size * block_messages, round, share + k * size, merged);
        }
      }
      receive<THREADS>(thread, box + size * block_messages, round, inbox, SLOTS, in_order);
    } else {
      receive<THREADS>(thread, box, round, inbox, SLOTS * size, in_order);
#pragma unroll 1
      for (int base = thread / 32 * (32 / LANES); base < SLOTS; base += THREADS / LANES) {
        const int slot = base + thread % 32 / LANES;
        const State merged = merge_list<LANES, 1>(inbox + slot * size, slot < SLOTS ? size : 0, 1);
        if (slot < SLOTS && thread % LANES == 0) store_state(inbox + slot * size, merged);
      }
      sync_block();
    }
    each_state([&](State& state, int slot, bool) { state = load_state(inbox + (shared_out ? slot : slot * size)); });
    return true;
  }
};

}  // namespace ng
