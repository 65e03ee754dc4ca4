// An emulated GPU: each thread is a fiber that runs until it must wait.
//
// A warp runs as far ahead of the others as the barriers allow, and a block as far ahead of the grid, so
// that a missing wait shows. Any fault ends the launch with a message.
#include "machine.h"

#include <signal.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "fiber.h"

ThreadCoordinate threadIdx, blockIdx, gridDim;

// These three are mirrored in launcher.py.
struct Region {
  const char *begin, *end, *name;
};
struct Launch {
  void (*thread)(long long*);
  long long* arguments;
  const Region* regions;
  int region_count, blocks, threads, shared_bytes, resident, early, backwards, cluster;
};
struct Fault {
  char message[512];
  void* callers[16];
};

namespace {

constexpr int LANES = 32, POISON = 0xff, SHARED_MARGIN = 4096, MOST_IDLE_TICKS = 100;

struct Copy {
  char* to;
  int bytes, batch;
  char data[16];
};

struct Thread {
  void* context;
  char* stack;
  // It can run once `*awaited` has reached `threshold`.
  const unsigned* awaited = nullptr;
  unsigned threshold = 0;
  const char* waits_in = nullptr;
  bool finished = false, awaited_previous_kernel = false, awaited_cluster = false;
  std::vector<Copy> copies;
  int batches = 0;
};

struct Warp {
  unsigned words[2][LANES];  // by parity of `shuffles`: a fast lane may be one shuffle ahead
  unsigned arrived = 0, shuffles = 0;
};

// The warps that touched one byte of shared memory since a barrier, as bit masks for each kind of access.
struct Touches {
  unsigned barriers = 0, warps[3] = {};
};

struct Block {
  unsigned index, running, at_barrier = 0, barriers = 0;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<char> memory;  // shared memory, between two margins
  std::vector<Touches> touches;
  char* shared() { return memory.data() + SHARED_MARGIN; }
};

const char* const ACCESS_NAMES[] = {"read", "write", "atomic"};

const Launch* launch;
Fault* fault;
std::vector<Block> resident;
unsigned arrived_in_cluster;
unsigned ticks;  // of a clock that moves only while every thread waits
Block* block;
Thread* thread;
void* scheduler;

bool failed() { return fault->message[0]; }

void record_callers(void** frame, void* innermost) {
  int depth = 0;
  if (innermost) fault->callers[depth++] = innermost;
  auto on_stack = [](void* at) { return at > thread->stack + GUARD_BYTES && at < thread->stack + STACK_BYTES - 16; };
  for (; depth < 16 && on_stack(frame); frame = static_cast<void**>(frame[0]))
    if (frame[1]) fault->callers[depth++] = static_cast<char*>(frame[1]) - 1;
}

__attribute__((format(printf, 1, 2))) void report(const char* format, ...) {
  const int used = sprintf(fault->message, "block %u, thread %u: ", blockIdx.x, threadIdx.x);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(fault->message + used, sizeof fault->message - used, format, arguments);
  va_end(arguments);
}

void yield() { switch_fiber(&thread->context, scheduler); }

// Ends the launch from inside a thread.
template <class... Values> void fail(const char* format, Values... values) {
  report(format, values...);
  record_callers(static_cast<void**>(__builtin_frame_address(0)), nullptr);
  yield();
}

void wait_until(const unsigned* awaited, unsigned threshold, const char* waits_in) {
  thread->awaited = awaited, thread->threshold = threshold, thread->waits_in = waits_in;
  yield();
}

// As on a GPU, a barrier does not wait for threads that have returned.
void open_barrier_if_full() {
  if (block->at_barrier == block->running) block->at_barrier = 0, ++block->barriers;
}

void thread_body() {
  launch->thread(launch->arguments);
  thread->finished = true;
  --block->running;
  open_barrier_if_full();
  yield();
}

void start_block(Block& fresh, unsigned index, size_t first_stack) {
  fresh = Block{index, unsigned(launch->threads)};
  fresh.threads.resize(launch->threads);
  fresh.warps.resize((launch->threads + LANES - 1) / LANES);
  fresh.memory.assign(launch->shared_bytes + 2 * SHARED_MARGIN, POISON);
  fresh.touches.resize(launch->shared_bytes);
  for (Thread& each : fresh.threads) {
    each.stack = stack_number(first_stack);
    each.context = new_fiber(first_stack++, thread_body);
  }
}

int in_order(int position, int count) { return launch->backwards ? count - 1 - position : position; }

// Gives each lane that can run one turn. Returns whether any could.
bool step_warp(int warp) {
  bool moved = false;
  for (int lane = 0; lane < LANES && !failed(); ++lane) {
    threadIdx.x = warp * LANES + in_order(lane, LANES);
    if (threadIdx.x >= block->threads.size()) continue;
    thread = &block->threads[threadIdx.x];
    if (thread->finished || (thread->awaited && *thread->awaited < thread->threshold)) continue;
    switch_fiber(&scheduler, thread->context);
    moved = true;
  }
  return moved;
}

bool step_block(Block& chosen) {
  block = &chosen, blockIdx.x = chosen.index;
  bool moved = false;
  for (size_t warp = 0; warp < chosen.warps.size(); ++warp)
    while (step_warp(in_order(warp, chosen.warps.size()))) moved = true;
  return moved;
}

void check_ending(Block& ended) {
  blockIdx.x = ended.index;
  // A thread at a barrier only waits for one that is stuck elsewhere, so it is named last.
  for (const bool blame_barrier : {false, true})
    for (threadIdx.x = 0; threadIdx.x < ended.threads.size(); ++threadIdx.x) {
      thread = &ended.threads[threadIdx.x];
      if (thread->finished || (thread->awaited == &ended.barriers) != blame_barrier) continue;
      record_callers(static_cast<void***>(thread->context)[5], nullptr);
      return report("deadlock in %s (at %u, needs %u)", thread->waits_in, *thread->awaited, thread->threshold);
    }
  for (int byte = 0; byte < SHARED_MARGIN; ++byte)
    if (ended.memory[byte] != char(POISON) || ended.shared()[launch->shared_bytes + byte] != char(POISON))
      return report("some thread wrote outside the %d bytes of shared memory", launch->shared_bytes);
}

// A block starts as soon as one of the `resident` places is free, and a cluster once all are.
void run_grid() {
  const int places = std::min(launch->blocks, std::max(launch->resident, launch->cluster));
  resident = std::vector<Block>(places);
  for (int started = 0, idle = 0, free = places; !failed();) {
    for (int place = 0; place < places && started < launch->blocks && (launch->cluster == 1 || free == places); ++place)
      if (!resident[place].running) start_block(resident[place], in_order(started++, launch->blocks), place * launch->threads);
    if (free == places) arrived_in_cluster = 0;
    bool moved = false;
    free = 0;
    for (Block& each : resident) {
      const bool was_running = each.running;
      while (!failed() && step_block(each)) moved = true;
      if (was_running && !each.running && !failed()) check_ending(each), idle = 0;
      free += !each.running;
    }
    if (free == places && started == launch->blocks) return;
    if (moved || (++ticks, ++idle < MOST_IDLE_TICKS)) continue;
    for (Block& each : resident)
      if (each.running && !failed()) check_ending(each);
  }
}

void on_signal(int number, siginfo_t* info, void* interrupted) {
  if (number == SIGFPE) report("integer division by zero");
  else if (number == SIGILL) report("index outside a local array");
  else report("invalid access to address %p", info->si_addr);
  greg_t* registers = static_cast<ucontext_t*>(interrupted)->uc_mcontext.gregs;
  record_callers(reinterpret_cast<void**>(registers[REG_RBP]), reinterpret_cast<void*>(registers[REG_RIP]));
  // Returning from the handler abandons the thread.
  registers[REG_RSP] = reinterpret_cast<greg_t>(thread->stack + STACK_BYTES - 8);
  registers[REG_RIP] = reinterpret_cast<greg_t>(yield);
}

bool is_shared(const void* address) {
  return address >= block->memory.data() && address < block->memory.data() + block->memory.size();
}

void check_shared(long offset, int bytes, machine::Access access) {
  if (offset < 0 || offset + bytes > launch->shared_bytes)
    fail("%d-byte %s at byte %ld of shared memory, which has %d", bytes, ACCESS_NAMES[access], offset, launch->shared_bytes);
  const unsigned warp = 1u << threadIdx.x / LANES;
  for (int byte = 0; byte < bytes; ++byte) {
    Touches& touches = block->touches[offset + byte];
    if (touches.barriers != block->barriers) touches = Touches{block->barriers};
    for (int earlier = 0; earlier < 3; ++earlier)
      if (const unsigned others = touches.warps[earlier] & ~warp; others && earlier != access)
        fail("race at byte %ld of shared memory: this %s follows warp %d's %s with no barrier between",
             offset + byte, ACCESS_NAMES[access], __builtin_ctz(others), ACCESS_NAMES[earlier]);
    touches.warps[access] |= warp;
  }
}

void check_regions(const char* address, int bytes, machine::Access access) {
  if (launch->early && !thread->awaited_previous_kernel)
    fail("%s of global memory before await_previous_kernel", ACCESS_NAMES[access]);
  const Region* nearest = nullptr;
  auto distance = [&](const Region* region) { return address < region->begin ? region->begin - address : address - region->end; };
  for (const Region* region = launch->regions; region < launch->regions + launch->region_count; ++region) {
    if (address >= region->begin && address + bytes <= region->end) return;
    if (!nearest || distance(region) < distance(nearest)) nearest = region;
  }
  if (!nearest) fail("%s at %p, though the launch was given no memory", ACCESS_NAMES[access], address);
  fail("%d-byte %s out of bounds; the nearest is byte %ld of %s, which has %ld", bytes, ACCESS_NAMES[access],
       address - nearest->begin, nearest->name, nearest->end - nearest->begin);
}

// The same place in another block's shared memory.
template <class T> T* in_block(Block& peer, T* here) {
  const long offset = reinterpret_cast<char*>(here) - block->shared();
  if (offset < 0 || offset + long(sizeof(T)) > launch->shared_bytes) fail("a cluster's mailbox at byte %ld of shared memory", offset);
  return reinterpret_cast<T*>(peer.shared() + offset);
}

void complete_if_due(machine::Mbarrier* mbarrier) {
  if (mbarrier->expecting && !mbarrier->bytes_due) mbarrier->expecting = false, ++mbarrier->phases;
}

}  // namespace

namespace machine {

void check_access(const void* address, int bytes, Access access) {
  const char* at = static_cast<const char*>(address);
  if (const int excess = reinterpret_cast<uintptr_t>(at) % bytes)
    fail("misaligned %d-byte %s, %d bytes past a boundary", bytes, ACCESS_NAMES[access], excess);
  if (is_shared(at)) check_shared(at - block->shared(), bytes, access);
  else if (at < thread->stack || at >= thread->stack + STACK_BYTES) check_regions(at, bytes, access);
}

void check_global(const void* address) {
  if (is_shared(address)) fail("an instruction for global memory was given %s", "shared memory");
}

char* shared_memory() { return block->shared(); }

void sync_block() {
  const unsigned next = block->barriers + 1;
  ++block->at_barrier;
  open_barrier_if_full();
  wait_until(&block->barriers, next, "sync_block");
}

unsigned shuffle(unsigned word, int lane) {
  Warp& warp = block->warps[threadIdx.x / LANES];
  const unsigned number = warp.shuffles;
  warp.words[number % 2][threadIdx.x % LANES] = word;
  if (++warp.arrived == LANES) warp.arrived = 0, ++warp.shuffles;
  wait_until(&warp.shuffles, number + 1, "a shuffle that some lane of the warp does not reach");
  return warp.words[number % 2][unsigned(lane) % LANES];
}

void await_previous_kernel() { thread->awaited_previous_kernel = true; }

// The bytes may land at any time until they are awaited, so till then the destination holds poison.
void copy_async(void* shared, const void* global, int bytes) {
  if (!is_shared(shared)) fail("copy_async to %p, which is outside shared memory", shared);
  check_global(global);
  check_access(global, bytes, READ);
  check_access(shared, bytes, WRITE);
  thread->copies.push_back({static_cast<char*>(shared), bytes, thread->batches});
  memcpy(thread->copies.back().data, global, bytes);
  memset(shared, POISON, bytes);
}

void end_copy_batch() { ++thread->batches; }

void await_copies(int pending) {
  auto copy = thread->copies.begin();
  for (; copy != thread->copies.end() && copy->batch < thread->batches - pending; ++copy) {
    check_access(copy->to, copy->bytes, WRITE);
    memcpy(copy->to, copy->data, copy->bytes);
  }
  thread->copies.erase(thread->copies.begin(), copy);
}

void post(unsigned long long* to, unsigned word, unsigned round) {
  check_global(to);
  check_access(to, sizeof *to, ATOMIC);
  if (*to >> 63) fail("post to a message that was not zeroed (%#llx)", *to);
  *to = (unsigned long long)round << 32 | word;
}

unsigned collect(const unsigned long long* from, unsigned round) {
  check_global(from);
  check_access(from, sizeof *from, ATOMIC);
  const unsigned* halves = reinterpret_cast<const unsigned*>(from);
  wait_until(halves + 1, round, "collect");
  if (halves[1] != round) fail("a message of round %u was overwritten, or never zeroed (%#x)", round, halves[1]);
  return halves[0];
}

void pause() { wait_until(&ticks, ticks + 1, "a pause"); }

void arrive_in_cluster() { ++arrived_in_cluster; }

void await_cluster() {
  wait_until(&arrived_in_cluster, launch->cluster * launch->threads, "await_cluster");
  thread->awaited_cluster = true;
}

void expect_bytes(Mbarrier* mbarrier, int bytes) {
  mbarrier->bytes_due += bytes, mbarrier->expecting = true;
  complete_if_due(mbarrier);
}

void post_in_cluster(int rank, unsigned* to, unsigned word, Mbarrier* mbarrier) {
  if (!thread->awaited_cluster) fail("post_in_cluster before %s", "await_cluster");
  for (Block& peer : resident)
    if (int(peer.index % launch->cluster) == rank && peer.running) {
      *in_block(peer, to) = word, in_block(peer, mbarrier)->bytes_due -= sizeof word;
      return complete_if_due(in_block(peer, mbarrier));
    }
  fail("post to rank %d of the cluster, which is not running", rank);
}

void await_mbarrier(Mbarrier* mbarrier, unsigned before) {
  wait_until(&mbarrier->phases, before + 1, "await_mbarrier");
  if (mbarrier->phases != before + 1) fail("a mbarrier has rung %u times, and its messages of ring %u may be gone", mbarrier->phases, before + 1);
}

float f16_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
unsigned short float_to_f16(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }

}  // namespace machine

extern "C" void emulate(const Launch* described, Fault* result) {
  launch = described, fault = result, gridDim.x = launch->blocks;

  static char signal_stack[1 << 16];
  constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
  stack_t our_stack = {signal_stack, 0, sizeof signal_stack}, their_stack;
  struct sigaction ours = {}, theirs[4];
  ours.sa_sigaction = on_signal, ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaltstack(&our_stack, &their_stack);
  for (int n = 0; n < 4; ++n) sigaction(SIGNALS[n], &ours, &theirs[n]);

  run_grid();

  for (int n = 0; n < 4; ++n) sigaction(SIGNALS[n], &theirs[n], nullptr);
  sigaltstack(&their_stack, nullptr);
}
