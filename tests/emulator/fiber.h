// Stacks, and the switch between them, for x86-64. `swapcontext` would cost a system call per switch.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <vector>

// Saves the running context in `*save` and continues the context `resume`.
extern "C" void switch_fiber(void** save, void* resume);
asm(R"(
  .pushsection .text
  switch_fiber:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
  .popsection
)");

constexpr size_t STACK_BYTES = 256 << 10, GUARD_BYTES = 16 << 10;

// The lowest address of a stack. Stacks are kept from launch to launch.
inline char* stack_number(size_t number) {
  static std::vector<char*> stacks;
  while (stacks.size() <= number) {
    void* stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stack == MAP_FAILED) abort();
    mprotect(stack, GUARD_BYTES, PROT_NONE);
    stacks.push_back(static_cast<char*>(stack));
  }
  return stacks[number];
}

// A context that starts in `body`, which must not return.
inline void* new_fiber(size_t number, void (*body)()) {
  // Staggered, or the tops of all stacks would share a few cache sets.
  void** top = reinterpret_cast<void**>(stack_number(number) + STACK_BYTES - number % 61 * 64);
  *--top = nullptr;
  *--top = reinterpret_cast<void*>(body);
  for (int saved_register = 0; saved_register < 6; ++saved_register) *--top = nullptr;
  return top;
}
