// What a kernel may ask of the emulated GPU. machine.cpp implements it, once for all kernels.
#pragma once

#pragma GCC visibility push(default)

struct ThreadCoordinate { unsigned x; };
extern ThreadCoordinate threadIdx, blockIdx, gridDim;

namespace machine {

enum Access { READ, WRITE, ATOMIC };

// Ends the launch with a fault unless the bytes are aligned, belong to it, and are free of races.
void check_access(const void* address, int bytes, Access access);
void check_global(const void* address);

char* shared_memory();
void sync_block();
unsigned shuffle(unsigned word, int lane);
void await_previous_kernel();
void pause();
void copy_async(void* shared, const void* global, int bytes);
void end_copy_batch();
void await_copies(int pending);
void post(unsigned long long* to, unsigned word, unsigned round);
unsigned collect(const unsigned long long* from, unsigned round);
void arrive_in_cluster();
void await_cluster();

struct Mbarrier {
  short bytes_due, expecting;
  unsigned phases;
};
void expect_bytes(Mbarrier* mbarrier, int bytes);
void post_in_cluster(int rank, unsigned* to, unsigned word, Mbarrier* mbarrier);
void await_mbarrier(Mbarrier* mbarrier, unsigned before);

float f16_to_float(unsigned short bits);
unsigned short float_to_f16(float value);

}  // namespace machine

#pragma GCC visibility pop
