// The emulator's body for templates/include/hardware.cuh, which says what each function means.
// The macros NG_CONVERTS_... stay undefined, so the portable conversions are what runs.
#pragma once

#include "machine.h"

#define NG_FUNCTION inline
#define NG_KERNEL(threads, blocks_per_sm) \
  extern "C" __attribute__((visibility("default"))) const int emulated_max_threads = threads; \
  extern "C" void

// <math.h> as NVRTC has it built in. The real header would triple the time to compile a kernel.
#pragma GCC visibility push(default)
#define NG_UNARY(name) \
  extern "C" double name(double); \
  extern "C" float name##f(float); \
  inline float name(float a) { return name##f(a); }
#define NG_BINARY(name) \
  extern "C" double name(double, double); \
  extern "C" float name##f(float, float); \
  inline float name(float a, float b) { return name##f(a, b); }
NG_UNARY(sqrt) NG_UNARY(exp) NG_UNARY(exp2) NG_UNARY(expm1) NG_UNARY(log) NG_UNARY(log2) NG_UNARY(log1p)
NG_UNARY(tanh) NG_UNARY(erf) NG_UNARY(erfc) NG_UNARY(fabs) NG_UNARY(floor) NG_UNARY(ceil) NG_UNARY(trunc)
NG_UNARY(rint) NG_UNARY(nearbyint) NG_UNARY(round) NG_UNARY(sin) NG_UNARY(cos)
NG_BINARY(pow) NG_BINARY(fmax) NG_BINARY(fmin) NG_BINARY(copysign) NG_BINARY(fmod) NG_BINARY(nextafter)
NG_UNARY(tan) NG_UNARY(atan) NG_BINARY(atan2)
#undef NG_UNARY
#undef NG_BINARY
extern "C" {
double fma(double, double, double), ldexp(double, int), scalbn(double, int), frexp(double, int*);
float fmaf(float, float, float), ldexpf(float, int), scalbnf(float, int), frexpf(float, int*);
long long llrint(double), llrintf(float);
int ilogb(double), ilogbf(float);
void* memcpy(void*, const void*, unsigned long);
}
#pragma GCC visibility pop
inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
template <class Real> bool isnan(Real v) { return __builtin_isnan(v); }
template <class Real> bool isinf(Real v) { return __builtin_isinf(v); }
template <class Real> bool isfinite(Real v) { return __builtin_isfinite(v); }
template <class Real> bool signbit(Real v) { return __builtin_signbit(v); }

namespace ng {

using machine::arrive_in_cluster;
using machine::await_mbarrier;
using machine::await_cluster;
using machine::await_previous_kernel;
using machine::Mbarrier;
using machine::end_copy_batch;
using machine::expect_bytes;
using machine::f16_to_float;
using machine::shared_memory;
using machine::sync_block;

inline unsigned fresh_thread_index() { return threadIdx.x; }
inline void pause(int) { machine::pause(); }
inline unsigned shuffle_xor(unsigned word, int mask) { return machine::shuffle(word, threadIdx.x ^ mask); }
inline void sync_warp() { machine::shuffle(0, threadIdx.x); }
inline unsigned shuffle_from(unsigned word, int lane) { return machine::shuffle(word, lane); }
inline unsigned lanes_where(bool holds) {
  unsigned lanes = unsigned(holds) << threadIdx.x % 32;
  for (int mask = 1; mask < 32; mask *= 2) lanes |= shuffle_xor(lanes, mask);
  return lanes;
}

template <int BYTES> struct alignas(BYTES) Bytes { unsigned word[BYTES / 4]; };
template <> struct alignas(2) Bytes<2> { unsigned short word[1]; };
template <> struct Bytes<1> { unsigned char word[1]; };

template <int BYTES> Bytes<BYTES> read(const void* from) {
  machine::check_access(from, BYTES, machine::READ);
  return *static_cast<const Bytes<BYTES>*>(from);
}
template <int BYTES> void write(void* to, Bytes<BYTES> bytes) {
  machine::check_access(to, BYTES, machine::WRITE);
  *static_cast<Bytes<BYTES>*>(to) = bytes;
}
template <int BYTES> Bytes<BYTES> read_last(const void* from) {
  if (BYTES == 16) machine::check_global(from);
  return read<BYTES>(from);
}
template <int BYTES> void write_last(void* to, Bytes<BYTES> bytes) {
  if (BYTES == 16) machine::check_global(to);
  write<BYTES>(to, bytes);
}

inline void prefetch_to_l2(const void* from, int bytes) {
  machine::check_global(from);
  for (int at = 0; at < bytes; at += 16) machine::check_access(static_cast<const char*>(from) + at, 16, machine::READ);
  if (bytes % 16) machine::check_access(static_cast<const char*>(from) + bytes, 16, machine::READ);  // fails
}

template <int BYTES, bool IN_L1 = false> void copy_async(void* shared, const void* global, bool = false) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
  machine::copy_async(shared, global, BYTES);
}
template <int PENDING> void await_copies() { machine::await_copies(PENDING); }

// Threads change only where they wait, so a plain update is atomic.
template <class T> T& atomic(T* at) {
  machine::check_access(at, sizeof(T), machine::ATOMIC);
  return *at;
}
inline void atomic_add(float* to, float v) { atomic(to) += v; }
inline void atomic_add(double* to, double v) { atomic(to) += v; }
inline void atomic_add(long long* to, long long v) { atomic(to) += v; }
inline int atomic_add(int* to, int v) { return (atomic(to) += v) - v; }
inline void atomic_max(int* to, int v) {
  if (unsigned(atomic(to)) < unsigned(v)) *to = v;
}
inline void atomic_max(long long* to, long long v) {
  if ((unsigned long long)atomic(to) < (unsigned long long)v) *to = v;
}
template <class T> void atomic_multiply(T* to, T v) { atomic(to) *= v; }
inline void atomic_set_bits(unsigned char* to, unsigned mask, unsigned bits) { *to = (atomic(to) & ~mask) | bits; }
inline void atomic_add4(float* to, float a, float b, float c, float d) {
  machine::check_global(to);
  machine::check_access(to, 16, machine::ATOMIC);
  to[0] += a, to[1] += b, to[2] += c, to[3] += d;
}

using Message = unsigned long long;
template <int N> void post(Message* to, Bytes<4 * N> words, unsigned round) {
  machine::check_access(to, 8 * N, machine::ATOMIC);
  for (int k = 0; k < N; k++) machine::post(to + k, words.word[k], round);
}
template <int N> Bytes<4 * N> collect(const Message* from, unsigned round) {
  machine::check_access(from, 8 * N, machine::ATOMIC);
  Bytes<4 * N> words;
  for (int k = 0; k < N; k++) words.word[k] = machine::collect(from + k, round);
  return words;
}

inline Message peek(const Message* at) { return atomic(at); }
inline Message fetch_add(Message* at, Message more) { return (atomic(at) += more) - more; }
inline void compare_and_swap(Message* at, Message expected, Message wanted) {
  if (atomic(at) == expected) *at = wanted;
}

inline void init_mbarrier(Mbarrier* mbarrier) { *mbarrier = {}; }
inline void post_in_cluster(int rank, unsigned* to, Bytes<4> word, Mbarrier* mbarrier) { machine::post_in_cluster(rank, to, word.word[0], mbarrier); }

inline float float_from_bits(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned bits_of(float v) { return __builtin_bit_cast(unsigned, v); }

inline float within_0_and_1(float v) { return v > 0 ? (v < 1 ? v : 1) : 0; }
inline float flush_denormal(float v) { return ::fabsf(v) < __FLT_MIN__ ? ::copysignf(0, v) : v; }
inline float quick_reciprocal(float v) { return flush_denormal(1 / flush_denormal(v)); }
inline float quick_exp2(float v) { return flush_denormal(::exp2f(v)); }
inline float quick_log2(float v) { return ::log2f(v); }
// Rounded twice, as the GPU's is.
inline float quick_div(float v, float by) {
  const float scale = ::fabsf(by) > 0x1p126f ? 0.25f : ::fabsf(by) < __FLT_MIN__ ? 0x1p24f : 1;
  return v * scale * (1 / (by * scale));
}
inline double reciprocal_sqrt(double v) { return 1 / ::sqrt(v); }
inline float reciprocal_sqrt(float v) { return reciprocal_sqrt(double(v)); }

template <class T> T unfused_add(T a, T b) { return a + b; }
template <class T> T unfused_mul(T a, T b) { return a * b; }
inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }
template <class T> T float_to_integer(float v) {
  const double count = 1LL << 8 * sizeof(T), least = T(-1) < 0 ? -count / 2 : 0;
  return v != v ? 0 : T(fmin(fmax(rint(double(v)), least), least + count - 1));
}

inline unsigned floats_to_f16(float low, float high) {
  return machine::float_to_f16(low) | unsigned(machine::float_to_f16(high)) << 16;
}

}  // namespace ng
