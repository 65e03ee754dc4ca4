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
    const i64 place = i64(members == size ? round % 2 : round) * teams + number;
    return memory + (1 + teams) * HEADER + place * (HEADER + (size + 1) * block_messages);
  }

  template <class State> static NG_FUNCTION void send(Message* box, int round, int place, const State& state) {
    constexpr int N = AT_ONCE<State>;
    const auto words = bit_cast<Pack<unsigned, WORDS<State>>>(state);
#pragma unroll
    for (int k = 0; k < WORDS<State> / N; k++) post<N>(box + place * WORDS<State> + k * N, words.template piece<4 * N>(k), round + 1);
  }

  // Neighbouring threads take neighbouring messages, because every block asks L2 for the same few lines.
  template <int THREADS, class State> static NG_FUNCTION void receive(unsigned thread, const Message* box, int round, State* inbox, int count) {
    constexpr int N = AT_ONCE<State>;
    sync_block();
#pragma unroll 1
    for (unsigned k = thread * N; k < count * WORDS<State>; k += THREADS * N) write<4 * N>(reinterpret_cast<unsigned*>(inbox) + k, collect<N>(box + k, round + 1));
    sync_block();
  }

  // Across the block, as `Slots` says, and then across the team. The arrays are of one type.
  // False if the block's job ends here, with no results.
  template <int THREADS, int STRIDE, int COUNT, int MERGED, int BATCH, int SEGMENT, bool OWN, class State, int N, class... More>
  NG_FUNCTION bool merge(Job<OWN>& job, char* scratch, State (&first)[N], More&... more) {
    State* const inbox = reinterpret_cast<State*>(scratch);
    Slots<THREADS, STRIDE, COUNT, MERGED, BATCH, SEGMENT, State, N, 1 + sizeof...(More)> slots{inbox, {first, more...}};
    constexpr int SLOTS = slots.TOTAL, LANES = lanes_per_list(THREADS, SLOTS, 32);
    const unsigned thread = slots.thread;
    const bool at_gate = OWN && job.round == 0 && size > 1;
    slots.merge([&] { if (at_gate && thread == 0) store_state(slots.note(), present(await_gate(seen))); });
    if (size == 1) return slots.share(), true;
    if (at_gate && !pass_gate(slots.note(), job.rank)) return false;

    const int round = job.round++;
    Message* const box = mailbox(round) + HEADER;
    const bool ends = OWN ? job.rank >= members : round == job.posts_to;
    if (OWN || ends) slots.each_found([&](int slot, const State& state) { send(box, round, slot * size + job.rank, state); });
    if (ends) return false;

    // If every block merged every slot, a large team would read more messages than data. So its members share
    // them out. If it has none, the shares go by ticket.
    const bool shared_out = SLOTS * size > SLOTS + MOST_BLOCKS;
    if (shared_out) {
      const int each = unsigned(SLOTS + size - 1) / size;
      const auto drawn_share = [&] { return members ? size : broadcast(scratch, [&] { return fetch_add(box - HEADER, 1); }); };
#pragma unroll 1
      for (int share = OWN ? job.rank : drawn_share(); share * each < SLOTS; share = OWN ? share + members : drawn_share()) {
        const int start = share * each, mine = start + each < SLOTS ? each : SLOTS - start;
        receive<THREADS>(thread, box + start * size * WORDS<State>, round, inbox, mine * size);
#pragma unroll 1
        for (int k = thread / 32; k < mine; k += THREADS / 32) {
          const State merged = merge_list<32, 1>(inbox + k * size, size, 1);
          if (thread % 32 == 0) send(box + size * block_messages, round, start + k, merged);
        }
      }
      receive<THREADS>(thread, box + size * block_messages, round, inbox, SLOTS);
    } else {
      receive<THREADS>(thread, box, round, inbox, SLOTS * size);
#pragma unroll 1
      for (int base = thread / 32 * (32 / LANES); base < SLOTS; base += THREADS / LANES) {
        const int slot = base + thread % 32 / LANES;
        const State merged = merge_list<LANES, 1>(inbox + slot * size, slot < SLOTS ? size : 0, 1);
        if (slot < SLOTS && thread % LANES == 0) store_state(inbox + slot * size, merged);
      }
      sync_block();
    }
    slots.hand_out(shared_out ? 1 : size);
    return true;
  }
};

}  // namespace ng
