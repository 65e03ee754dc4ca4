// Lets a team of blocks that wait for each other finish on however many SMs are free.
//
// Each block counts itself in at its team's gate, and starts its own job. Usually all have come by the first
// merge, and the team is whole. If other work holds some SMs, the blocks that are there close the gate. Most
// stay members, and go on. The others, and any that come late or finish, draw the missing ranks' jobs by ticket.
// A proxy job posts one rank's states for one merge. After all of those, a replay job does a part of one rank's
// work with the posted results. A job waits only for members and earlier tickets, which are running, so nothing
// can deadlock. Each rank posts what it would have in a whole team, so the results keep their bits.
#pragma once
#include "merge.cuh"

namespace ng {

// A range of a team's tiles, and of one rank's steps in each. The ranks take a tile's steps in turn, which suits memory.
template <bool OWN> struct Job {
  static constexpr int REPLAY = -1;
  int rank, first_tile, end_tile, first_step, steps;
  int round;     // the merges before the next, in all of the team's tiles
  int posts_to;  // the round at which a drawn job posts and ends, or REPLAY
};

// How finely a rank's replay may be divided. Partial results for a later kernel must be added up in one piece.
enum Divisible { NOT_AT_ALL, BY_TILES, BY_STEPS };

struct Gate {
  static constexpr int HEADER = 4;  // messages

  Message* const memory;  // zero at launch. It starts with a header for the grid, and one for each team.
  const int size, tiles, steps, merges_per_tile;
  const int number = blockIdx.x / size, teams = gridDim.x / size;
  int members = size;  // the ranks below this do their own jobs
  Message seen = 0;    // by thread 0

  // Blocks that have started, and neither wait at a gate nor have left. Each will make room for another.
  NG_FUNCTION Message* busy_blocks() const { return memory; }
  // From the low end: 16 bits that count blocks, 16 that add up their ranks, and once it is closed, 1 + `present`.
  NG_FUNCTION Message* gate() const { return memory + (1 + number) * HEADER; }
  NG_FUNCTION Message* tickets() const { return gate() + 1; }

  // The ranks below this were there in time. 0 if that is not known of any.
  NG_FUNCTION int present(Message gate) const { return gate >> 32 ? int(gate >> 32) - 1 : size; }

  // As many give up their jobs as are missing, so that each serves two ranks; or all, if few would be left.
  NG_FUNCTION int members_among(int present) const { return 4 * (2 * present - size) >= size ? 2 * present - size : 0; }

  NG_FUNCTION Job<true> arrive() const {
    const int rank = blockIdx.x - number * size;
    if (size > 1 && threadIdx.x == 0) fetch_add(gate(), 1 + (Message(rank) << 16)), fetch_add(busy_blocks(), 1);
    return {rank, number, tiles, rank, steps, 0, 0};
  }

  // Some time before the first merge, so that its latency is hidden.
  template <bool OWN> NG_FUNCTION void look_at_gate(const Job<OWN>& job) {
    seen = OWN && size > 1 && job.round == 0 && threadIdx.x == 0 ? peek(gate()) : 0;
  }

  // Until the team is whole or the gate is closed.
  NG_FUNCTION Message await_gate(Message last) const {
    const auto is_open = [&] { return last >> 32 == 0 && int(last & 0xffff) < size; };
    if (!is_open()) return last;
    const int patience = teams > 1 ? 8 : 2;  // polls; a block takes some to start where another has just left
    fetch_add(busy_blocks(), ~0ull);
    for (int idle = 0; last = peek(gate()), is_open(); pause(100)) {
      idle = peek(busy_blocks()) ? 0 : idle + 1;
      const Message count = last & 0xffff, are_first_ranks = last >> 16 == count * (count - 1) / 2;
      if (idle > patience) compare_and_swap(gate(), last, last | (1 + count * are_first_ranks) << 32);
    }
    fetch_add(busy_blocks(), 1);
    return last;
  }

  // The shuffle tells the compiler that lanes agree.
  static NG_FUNCTION int load_for_all(const int* from) { return shuffle_from(load_state(from), 0); }

  // Thread 0's `find()`, for every thread.
  template <class Find> static NG_FUNCTION int broadcast(char* scratch, Find find) {
    sync_block();
    if (threadIdx.x == 0) store_state(reinterpret_cast<int*>(scratch), int(find()));
    sync_block();
    return load_for_all(reinterpret_cast<int*>(scratch));
  }

  // Whether the block was there in time, given where thread 0 has left `present`.
  NG_FUNCTION bool pass_gate(const int* note, int rank) {
    const int there = load_for_all(note);
    members = members_among(there);
    return rank < there;
  }

  // False if no job is left, and the block leaves.
  NG_FUNCTION bool draw(Job<false>& job, char* scratch, Divisible divisible) const {
    if (members < size && draw_ticket(job, scratch, divisible)) return true;
    if (size > 1 && threadIdx.x == 0) fetch_add(busy_blocks(), ~0ull);
    return false;
  }

  NG_FUNCTION bool draw_ticket(Job<false>& job, char* scratch, Divisible divisible) const {
    await_copies<0>();
    // The blocks that were there in time have posted to the first merge for their own ranks.
    const int ticket = broadcast(scratch, [&] { return fetch_add(tickets(), 1) + present(peek(gate())) - members; });
    const int missing = size - members, own_tiles = (tiles - number + teams - 1) / teams;
    const int rank = members + ticket % missing, round = ticket / missing, rounds = own_tiles * merges_per_tile;
    const auto start = [&](int turn, int turns, int first_step, int count, int posts_to) {
      const int tile = number + turn * teams;
      job = {rank, tile, tile + (turns - 1) * teams + 1, first_step * size + rank, count, turn * merges_per_tile, posts_to};
      return turn < own_tiles;
    };
    if (round < rounds) return start(round / merges_per_tile, 1, 0, steps, round);
    if (divisible == NOT_AT_ALL) return start(0, own_tiles, 0, steps, job.REPLAY) && round == rounds;
    // About one replay for each block of the team.
    const int wanted = divisible == BY_STEPS && missing * own_tiles < size ? size / (missing * own_tiles) : 1;
    const int length = (steps + wanted - 1) / wanted, parts = (steps + length - 1) / length, first = (round - rounds) % parts * length;
    return start((round - rounds) / parts, 1, first, first + length < steps ? length : steps - first, job.REPLAY);
  }
};

}  // namespace ng
