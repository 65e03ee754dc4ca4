// Everything that touches PTX or a CUDA intrinsic. The other headers and the kernels are plain C++ on
// top of this file, threadIdx.x, blockIdx.x, gridDim.x and the functions of <math.h>.
#pragma once

#define NG_FUNCTION __device__ __forceinline__
// NG_MORE_REGISTERS leaves a thread more registers, for a kernel that would spill and whose blocks need not be resident.
#ifdef NG_MORE_REGISTERS
#define NG_KERNEL(threads, blocks_per_sm) extern "C" __global__ void __launch_bounds__(threads, blocks_per_sm * 2 / 3)
#else
#define NG_KERNEL(threads, blocks_per_sm) extern "C" __global__ void __launch_bounds__(threads, blocks_per_sm)
#endif

namespace ng {

NG_FUNCTION char* shared_memory() {
  extern __shared__ __align__(16) char dynamic_shared[];
  return dynamic_shared;
}

NG_FUNCTION unsigned shared_address(const void* pointer) { return static_cast<unsigned>(__cvta_generic_to_shared(pointer)); }

// threadIdx.x, read anew, so that what follows from it is not hoisted out of a loop into scarce registers.
NG_FUNCTION unsigned fresh_thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < 1024);
  return index;
}

NG_FUNCTION void sync_block() { __syncthreads(); }
NG_FUNCTION void sync_warp() { __syncwarp(); }

// Every lane of the warp must call these.
NG_FUNCTION unsigned shuffle_xor(unsigned word, int mask) { return __shfl_xor_sync(~0u, word, mask); }
NG_FUNCTION unsigned shuffle_from(unsigned word, int lane) { return __shfl_sync(~0u, word, lane); }
NG_FUNCTION unsigned lanes_where(bool holds) { return __ballot_sync(~0u, holds); }

// Lets a kernel be launched while the one before it drains. Call it before any access to global memory.
NG_FUNCTION void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

NG_FUNCTION void pause(int nanoseconds) {
  const auto now = [] {
    unsigned time;
    asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(time)::"memory");
    return time;
  };
  for (const unsigned start = now(); now() - start < unsigned(nanoseconds);) __nanosleep(100);
}

// ---- Memory. Addresses are aligned to BYTES. ----

template <int BYTES> struct alignas(BYTES) Bytes { unsigned word[BYTES / 4]; };
template <> struct alignas(2) Bytes<2> { unsigned short word[1]; };
template <> struct Bytes<1> { unsigned char word[1]; };

template <int BYTES> NG_FUNCTION Bytes<BYTES> read(const void* from) {
  return *static_cast<const Bytes<BYTES>*>(from);
}
template <int BYTES> NG_FUNCTION void write(void* to, Bytes<BYTES> bytes) {
  *static_cast<Bytes<BYTES>*>(to) = bytes;
}

// For bytes that this kernel will not need again, so that they leave L2 first.
template <int BYTES> NG_FUNCTION Bytes<BYTES> read_last(const void* from) {
  if constexpr (BYTES == 16) {
    const uint4 v = __ldcs(static_cast<const uint4*>(from));
    return {{v.x, v.y, v.z, v.w}};
  } else {
    return read<BYTES>(from);
  }
}
template <int BYTES> NG_FUNCTION void write_last(void* to, Bytes<BYTES> b) {
  if constexpr (BYTES == 16) __stcs(static_cast<uint4*>(to), make_uint4(b.word[0], b.word[1], b.word[2], b.word[3]));
  else write<BYTES>(to, b);
}

// Starts so many bytes on their way into L2. Both the address and the count are multiples of 16.
NG_FUNCTION void prefetch_to_l2(const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// Starts a copy of 4, 8 or 16 bytes from global to shared memory. The bytes are there, for this thread,
// once `await_copies` leaves only later batches pending. With IN_L1, other threads will ask for them too.
template <int BYTES, bool IN_L1 = false> NG_FUNCTION void copy_async(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  const unsigned to = shared_address(shared);
  if constexpr (BYTES == 16 && !IN_L1) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(global) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(global), "n"(BYTES) : "memory");
#else
  write<BYTES>(shared, read<BYTES>(global));
#endif
}
// The same. If `last`, this kernel will not ask for the bytes again, so they leave L2 first.
template <int BYTES, bool IN_L1> NG_FUNCTION void copy_async(void* shared, const void* global, bool last) {
#if __CUDA_ARCH__ == 900
  if constexpr (BYTES == 16 && !IN_L1) {
    unsigned long long first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    // ptxas 13.0 writes an illegal instruction if it can move a part of the shared address to a uniform register.
    // The minimum changes no address, and keeps it whole.
    const unsigned to = min(shared_address(shared), 0x7ffffff0u);
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to), "l"(global), "l"(last ? first : normal) : "memory");
    return;
  }
#endif
  copy_async<BYTES, IN_L1>(shared, global);
}
NG_FUNCTION void end_copy_batch() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}
template <int PENDING> NG_FUNCTION void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// ---- Atomics, on global or shared memory. ----

NG_FUNCTION void atomic_add(float* to, float v) { atomicAdd(to, v); }
NG_FUNCTION void atomic_add(double* to, double v) { atomicAdd(to, v); }
NG_FUNCTION void atomic_add(long long* to, long long v) {
  atomicAdd(reinterpret_cast<unsigned long long*>(to), static_cast<unsigned long long>(v));
}
NG_FUNCTION int atomic_add(int* to, int v) { return atomicAdd(to, v); }
// As unsigned, so that zeroed memory is below all.
NG_FUNCTION void atomic_max(int* to, int v) { atomicMax(reinterpret_cast<unsigned*>(to), unsigned(v)); }
NG_FUNCTION void atomic_max(long long* to, long long v) {
  atomicMax(reinterpret_cast<unsigned long long*>(to), static_cast<unsigned long long>(v));
}

template <class Bits, class T> NG_FUNCTION void multiply_by_swaps(T* to, T v) {
  union Cell {
    T value;
    Bits bits;
  } seen = {T(1)}, wanted;
  for (;;) {
    wanted.value = seen.value * v;
    const Bits found = atomicCAS(reinterpret_cast<Bits*>(to), seen.bits, wanted.bits);
    if (found == seen.bits) return;
    seen.bits = found;
  }
}
NG_FUNCTION void atomic_multiply(float* to, float v) { multiply_by_swaps<unsigned>(to, v); }
template <class T> NG_FUNCTION void atomic_multiply(T* to, T v) { multiply_by_swaps<unsigned long long>(to, v); }

// The bits of a byte that `mask` has. The rest of its aligned word is written back as it is.
NG_FUNCTION void atomic_set_bits(unsigned char* to, unsigned mask, unsigned bits) {
  const int before = reinterpret_cast<unsigned long long>(to) % 4;
  unsigned* const word = reinterpret_cast<unsigned*>(to - before);
  for (unsigned seen = 0, found; (found = atomicCAS(word, seen, (seen & ~(mask << 8 * before)) | bits << 8 * before)) != seen;) seen = found;
}

// Four neighbours in global memory, 16-byte aligned.
NG_FUNCTION void atomic_add4(float* to, float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(a), "f"(b), "f"(c), "f"(d) : "memory");
#else
  atomicAdd(to, a), atomicAdd(to + 1, b), atomicAdd(to + 2, c), atomicAdd(to + 3, d);
#endif
}

// ---- Messages between blocks. A word travels in one 8-byte access with the number of its round, so
// neither side needs a fence, which would wait for all of the thread's other stores. ----

using Message = unsigned long long;

// One message, or an aligned pair.
template <int N> NG_FUNCTION void post(Message* to, Bytes<4 * N> words, unsigned round) {
  const Message first = Message(round) << 32 | words.word[0], last = Message(round) << 32 | words.word[N - 1];
  if constexpr (N == 1) asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(to), "l"(first) : "memory");
  else asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};" ::"l"(to), "l"(first), "l"(last) : "memory");
}

// Waits until they are of that round.
template <int N> NG_FUNCTION Bytes<4 * N> collect(const Message* from, unsigned round) {
  Message got[2];
  do {
    if constexpr (N == 1) asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(got[0]) : "l"(from) : "memory");
    else asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];" : "=l"(got[0]), "=l"(got[1]) : "l"(from) : "memory");
  } while (unsigned(got[0] >> 32) != round || unsigned(got[N - 1] >> 32) != round);
  Bytes<4 * N> words;
  words.word[0] = unsigned(got[0]), words.word[N - 1] = unsigned(got[N - 1]);
  return words;
}

// Counters that blocks share. Each access is atomic, and orders no other.
NG_FUNCTION Message peek(const Message* at) {
  Message found;
  asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(found) : "l"(at) : "memory");
  return found;
}
NG_FUNCTION Message fetch_add(Message* at, Message more) { return atomicAdd(at, more); }
NG_FUNCTION void compare_and_swap(Message* at, Message expected, Message wanted) { atomicCAS(at, expected, wanted); }

// ---- Clusters of blocks, which only plans for sm_90 and later have. ----

// Every thread calls both once. What any did before the first is done for all after the second.
NG_FUNCTION void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
NG_FUNCTION void await_cluster() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

// Lies in shared memory, and phases each time that the bytes which its block expects have come.
using Mbarrier = unsigned long long;

NG_FUNCTION void init_mbarrier(Mbarrier* mbarrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(shared_address(mbarrier)) : "memory");
}
NG_FUNCTION void expect_bytes(Mbarrier* mbarrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(mbarrier)), "r"(bytes) : "memory");
}

// To the same place and the same mbarrier in the block of that rank, which must still be running.
NG_FUNCTION void post_in_cluster(int rank, unsigned* to, Bytes<4> word, Mbarrier* mbarrier) {
  asm volatile(
      "{.reg .b32 to, mbarrier; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 mbarrier, %1, %2;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %3, [mbarrier];}"
      ::"r"(shared_address(to)), "r"(shared_address(mbarrier)), "r"(rank), "r"(word.word[0]) : "memory");
}

// For an mbarrier that has completed `before` phases, or one more. Other blocks posted, so this acquires at the cluster's
// scope. From CUDA 12.8 on that can be said of shared memory alone, which spares emptying L1.
NG_FUNCTION void await_mbarrier(Mbarrier* mbarrier, unsigned before) {
  unsigned done;
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  do asm volatile("{.reg .pred p; mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                  : "=r"(done) : "r"(shared_address(mbarrier)), "r"(before % 2) : "memory");
  while (!done);
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
#else
  do asm volatile("{.reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                  : "=r"(done) : "r"(shared_address(mbarrier)), "r"(before % 2) : "memory");
  while (!done);
#endif
}

// ---- Numbers. ----

NG_FUNCTION float float_from_bits(unsigned bits) { return __uint_as_float(bits); }
NG_FUNCTION unsigned bits_of(float v) { return __float_as_uint(v); }

NG_FUNCTION float within_0_and_1(float v) { return __saturatef(v); }

// Within 1 ulp; denormal inputs and results are flushed to zero.
NG_FUNCTION float quick_reciprocal(float v) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
}
// Within 2 ulp; a denormal result is flushed to zero.
NG_FUNCTION float quick_exp2(float v) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
}
// Within 2^-22 between 0.5 and 2.
NG_FUNCTION float quick_log2(float v) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
}
// Within 2 ulp, denormals included.
NG_FUNCTION float quick_div(float v, float by) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(v) : "f"(by));
  return v;
}
NG_FUNCTION float reciprocal_sqrt(float v) { return rsqrtf(v); }
NG_FUNCTION double reciprocal_sqrt(double v) { return ::rsqrt(v); }

// Rounded on their own: never fused into a multiply-add.
NG_FUNCTION float unfused_add(float a, float b) { return __fadd_rn(a, b); }
NG_FUNCTION double unfused_add(double a, double b) { return __dadd_rn(a, b); }
NG_FUNCTION float unfused_mul(float a, float b) { return __fmul_rn(a, b); }
NG_FUNCTION double unfused_mul(double a, double b) { return __dmul_rn(a, b); }

// NaN if either operand is.
NG_FUNCTION float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}
NG_FUNCTION float min_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}

// To i32, i16, i8 or u8: the nearest, or the even one. It saturates, and makes 0 of a NaN.
template <class T> NG_FUNCTION T float_to_integer(float v) {
  int rounded;
  if constexpr (sizeof(T) == 4) asm("cvt.rni.s32.f32 %0, %1;" : "=r"(rounded) : "f"(v));
  else if constexpr (sizeof(T) == 2) asm("cvt.rni.s16.f32 %0, %1;" : "=r"(rounded) : "f"(v));
  else if constexpr (T(-1) < 0) asm("cvt.rni.s8.f32 %0, %1;" : "=r"(rounded) : "f"(v));
  else asm("cvt.rni.u8.f32 %0, %1;" : "=r"(rounded) : "f"(v));
  return T(rounded);
}

NG_FUNCTION float f16_to_float(unsigned short bits) {
  float v;
  asm("cvt.f32.f16 %0, %1;" : "=f"(v) : "h"(bits));
  return v;
}

// Each rounds two floats to nearest even; `low` lands in the low bits.
NG_FUNCTION unsigned floats_to_f16(float low, float high) {
  unsigned bits;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
#else
  asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}" : "=r"(bits) : "f"(low), "f"(high));
#endif
  return bits;
}

// Newer conversions. Where a macro is missing, storage.cuh does the same with integers.
#if __CUDA_ARCH__ >= 800
#define NG_CONVERTS_BF16
NG_FUNCTION unsigned floats_to_bf16(float low, float high) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
  return bits;
}
#endif

#if __CUDA_ARCH__ >= 890
#define NG_CONVERTS_FP8
NG_FUNCTION unsigned floats_to_f8e4m3(float low, float high) {
  unsigned short bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(bits) : "f"(low), "f"(high));
  return bits;
}
NG_FUNCTION unsigned f8e4m3s_to_f16(unsigned short pair) {
  unsigned bits;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"(pair));
  return bits;
}
NG_FUNCTION unsigned floats_to_f8e5m2(float low, float high) {
  unsigned short bits;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(bits) : "f"(low), "f"(high));
  return bits;
}
#endif

// Only a target such as sm_100a has it. Like the portable form, it saturates and makes 6 of a NaN.
#if __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000
#define NG_CONVERTS_FP4
NG_FUNCTION unsigned floats_to_f4e2m1(float low, float high) {
  unsigned bits;
  asm("{.reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %2, %1; cvt.u32.u8 %0, pair;}" : "=r"(bits) : "f"(low), "f"(high));
  return bits;
}
#endif

}  // namespace ng
