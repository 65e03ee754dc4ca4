// Merging reducer states across the blocks that share a reduction group, however many of them are resident.
//
// Each block counts itself in at its team's gate. Usually all have by the first merge, and the team is whole.
// If other work holds some SMs, the blocks that are there close the gate and do without the rest. Most stay
// members. The others, and any that come late, draw jobs by ticket. A proxy job computes and posts one
// missing rank's states for one merge; after all of those, a replay job does all of one missing rank's work.
// A job waits only for members and for earlier tickets, which are running, so nothing can deadlock.
// Every rank posts what it would have, so the results keep their bits.
#pragma once
#include "merge.cuh"

namespace ng {

struct Team {
  static constexpr int MOST_BLOCKS = 320;
  static constexpr int PATIENCE = 8;  // polls that find the whole grid waiting, after which a gate closes
  static constexpr int LINE = 4;      // messages of a header
  // Roles. A proxy's is the number of the merge that it posts to.
  static constexpr int ARRIVING = -1, WHOLE = -2, MEMBER = -3, REPLAY = -4;

  Message* const memory;  // zero at launch: a header for the grid and for each team, then the mailboxes
  const int size, block_messages, merges_per_tile, tiles;
  int rank = blockIdx.x % size, role = ARRIVING;
  int round = 0;  // the merges before this one, in all of the team's tiles
  Message seen;   // at the gate, by thread 0

  NG_FUNCTION Team(Message* memory, int size, int block_messages, int merges_per_tile, int tiles)
      : memory(memory), size(size), block_messages(block_messages), merges_per_tile(merges_per_tile), tiles(tiles) {}

  NG_FUNCTION int number() const { return blockIdx.x / size; }
  NG_FUNCTION int teams() const { return gridDim.x / size; }
  NG_FUNCTION int first_tile() const { return number() + round / merges_per_tile * teams(); }

  // ---- The gate, and jobs. ----

  // Blocks that have started, and neither wait at a gate nor have left. Each will make room for another.
  NG_FUNCTION Message* busy_blocks() const { return memory; }
  // From the low end: 16 bits that count blocks, 16 that add up their ranks, and once it is closed, 1 + `present`.
  NG_FUNCTION Message* gate() const { return memory + (1 + number()) * LINE; }
  NG_FUNCTION Message* tickets() const { return gate() + 1; }

  // The ranks below this were there in time. 0 if that is not known of any.
  NG_FUNCTION int present(Message gate) const { return gate >> 32 ? int(gate >> 32) - 1 : size; }
  // As many draw tickets as are missing, so that each has about two ranks to serve.
  NG_FUNCTION int members(int present) const { return 2 * present > size ? 2 * present - size : 0; }

  NG_FUNCTION void arrive() const {
    if (size == 1 || threadIdx.x) return;
    fetch_add(gate(), 1 + (Message(rank) << 16));
    fetch_add(busy_blocks(), 1);
  }

  // Some time before the first merge, so that its latency is hidden.
  NG_FUNCTION void look_at_gate() { seen = size > 1 && role == ARRIVING && threadIdx.x == 0 ? peek(gate()) : 0; }

  // Until the team is whole or the gate is closed.
  NG_FUNCTION Message await_gate(Message last) const {
    const auto is_open = [&] { return last >> 32 == 0 && int(last & 0xffff) < size; };
    if (!is_open()) return last;
    fetch_add(busy_blocks(), ~0ull);
    for (int idle = 0; last = peek(gate()), is_open(); pause(100)) {
      idle = peek(busy_blocks()) ? 0 : idle + 1;
      const Message count = last & 0xffff, are_first_ranks = last >> 16 == count * (count - 1) / 2;
      if (idle > PATIENCE) compare_and_swap(gate(), last, last | (1 + count * are_first_ranks) << 32);
    }
    fetch_add(busy_blocks(), 1);
    return last;
  }

  // Thread 0's `find()`, for every thread.
  template <class Find> static NG_FUNCTION int broadcast(char* scratch, Find find) {
    sync_block();
    if (threadIdx.x == 0) store_state(reinterpret_cast<int*>(scratch), int(find()));
    sync_block();
    return shuffle_from(load_state(reinterpret_cast<int*>(scratch)), 0);  // tells the compiler that lanes agree
  }

  // Whether the block goes on with its own rank.
  NG_FUNCTION bool take_role(char* scratch) {
    const int there = broadcast(scratch, [&] { return present(await_gate(seen)); });
    role = there == size ? WHOLE : rank < members(there) ? MEMBER : 0;
    return rank < there;
  }

  // Draws another job, if the team has any left.
  NG_FUNCTION bool next_job(char* scratch) {
    if (size == 1) return false;
    if (role != WHOLE && role != ARRIVING) {
      await_copies<0>();
      const int there = broadcast(scratch, [&] { return present(peek(gate())); }), first = members(there);
      // The blocks that were there have posted to the first merge for their own ranks.
      const unsigned job = broadcast(scratch, [&] { return fetch_add(tickets(), 1); }) + there - first;
      const int merge = job / (size - first), merges = (tiles - number() + teams() - 1) / teams() * merges_per_tile;
      rank = first + job % (size - first);
      role = merge < merges ? merge : REPLAY;
      round = merge < merges ? merge - merge % merges_per_tile : 0;
      if (merge <= merges) return true;
    }
    if (threadIdx.x == 0) fetch_add(busy_blocks(), ~0ull);
    return false;
  }

  // ---- Messages. ----

  template <class State> static constexpr int WORDS = sizeof(State) / 4;
  template <class State> static constexpr int AT_ONCE = WORDS<State> % 2 ? 1 : 2;

  // Each merge has one: a header, every rank's states, and the results. A whole team uses just two in turn,
  // which stay in L2: whoever has the results of one merge knows that all have read the one before.
  NG_FUNCTION Message* mailbox() const {
    const i64 place = i64(role == WHOLE ? round % 2 : round) * teams() + number();
    return memory + (1 + teams()) * LINE + place * (LINE + (size + 1) * block_messages);
  }

  template <class State> NG_FUNCTION void send(Message* box, int place, const State& state) const {
    constexpr int N = AT_ONCE<State>;
    const auto words = bit_cast<Pack<unsigned, WORDS<State>>>(state);
#pragma unroll
    for (int k = 0; k < WORDS<State> / N; k++) post<N>(box + place * WORDS<State> + k * N, words.template piece<4 * N>(k), round + 1);
  }

  // Neighbouring threads take neighbouring messages, because every block asks L2 for the same few lines.
  template <int THREADS, class State, class Place>
  NG_FUNCTION void receive(const Message* box, State* inbox, int count, Place place_of) const {
    constexpr int N = AT_ONCE<State>;
    sync_block();
#pragma unroll 1
    for (unsigned k = threadIdx.x * N; k < count * WORDS<State>; k += THREADS * N)
      write<4 * N>(reinterpret_cast<unsigned*>(inbox) + k, collect<N>(box + place_of(k / WORDS<State>) * WORDS<State> + k % WORDS<State>, round + 1));
    sync_block();
  }

  // Follows `merge_threads` with this STRIDE and COUNT, and `merge_segments` with this SEGMENT.
  // The arrays are of one type. A slot is a result that the block has a state for.
  // False if the block's job ends here, with no results.
  template <int THREADS, int STRIDE, int COUNT, int SEGMENT, class State, int N, class... More>
  NG_FUNCTION bool merge(char* scratch, State (&first)[N], More&... more) {
    if (size == 1) return true;
    if (role == ARRIVING && !take_role(scratch)) return false;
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

    Message* const box = mailbox() + LINE;
    if ((role == WHOLE || role == MEMBER || role == round) && result < RESULTS && threadIdx.x / STRIDE % COUNT == 0)
      each_state([&](State& state, int slot, bool leads) { if (leads) send(box, slot * size + rank, state); });
    if (role == round) return false;

    // If every block merged every slot, a large team would read more messages than data. So it shares them out:
    // by rank if it is whole, and otherwise by ticket.
    const bool shared_out = SLOTS * size > SLOTS + MOST_BLOCKS;
    const auto in_order = [](int k) { return k; };
    if (shared_out) {
      for (int share = rank;; share = size) {
        if (role != WHOLE) share = broadcast(scratch, [&] { return fetch_add(box - LINE, 1); });
        if (share >= size || share >= SLOTS) break;
        const int mine = (SLOTS - share + size - 1) / size;
        receive<THREADS>(box, inbox, mine * size, [&](int k) { return (share + k / size * size) * size + k % size; });
        for (int k = threadIdx.x / 32; k < mine; k += THREADS / 32) {
          const State merged = merge_list<32>(inbox + k * size, size, 1);
          if (threadIdx.x % 32 == 0) send(box + size * block_messages, share + k * size, merged);
        }
      }
      receive<THREADS>(box + size * block_messages, inbox, SLOTS, in_order);
    } else {
      receive<THREADS>(box, inbox, SLOTS * size, in_order);
      for (int base = threadIdx.x / 32 * (32 / LANES); base < SLOTS; base += THREADS / LANES) {
        const int slot = base + threadIdx.x % 32 / LANES;
        const State merged = merge_list<LANES>(inbox + slot * size, slot < SLOTS ? size : 0, 1);
        if (slot < SLOTS && threadIdx.x % LANES == 0) store_state(inbox + slot * size, merged);
      }
      sync_block();
    }
    each_state([&](State& state, int slot, bool) { state = load_state(inbox + (shared_out ? slot : slot * size)); });
    round++;
    return true;
  }
};

}  // namespace ng
