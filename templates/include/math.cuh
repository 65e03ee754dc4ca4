// The elementwise functions of the language. NaN, ties and bounds behave as in PyTorch.
#pragma once
#include "storage.cuh"

namespace ng {

#define NG_FROM_LIBRARY(name, library)                             \
  NG_FUNCTION float name(float v) { return ::library##f(v); }      \
  NG_FUNCTION double name(double v) { return ::library(v); }
NG_FROM_LIBRARY(sqrt, sqrt)
NG_FROM_LIBRARY(exp, exp)
NG_FROM_LIBRARY(exp2, exp2)
NG_FROM_LIBRARY(log, log)
NG_FROM_LIBRARY(log2, log2)
NG_FROM_LIBRARY(log1p, log1p)
NG_FROM_LIBRARY(expm1, expm1)
NG_FROM_LIBRARY(sin, sin)
NG_FROM_LIBRARY(cos, cos)
NG_FROM_LIBRARY(tan, tan)
NG_FROM_LIBRARY(atan, atan)
NG_FROM_LIBRARY(tanh, tanh)
NG_FROM_LIBRARY(erf, erf)
NG_FROM_LIBRARY(erfc, erfc)
NG_FROM_LIBRARY(abs, fabs)
NG_FROM_LIBRARY(round, rint)
NG_FROM_LIBRARY(floor, floor)
NG_FROM_LIBRARY(ceil, ceil)
#undef NG_FROM_LIBRARY

NG_FUNCTION float atan2(float y, float x) { return ::atan2f(y, x); }
NG_FUNCTION double atan2(double y, double x) { return ::atan2(y, x); }
NG_FUNCTION float pow(float base, float exponent) { return ::powf(base, exponent); }
NG_FUNCTION double pow(double base, double exponent) { return ::pow(base, exponent); }
template <class T> NG_FUNCTION T unfused_sub(T a, T b) { return unfused_add(a, -b); }
template <class T> NG_FUNCTION T rsqrt(T v) { return reciprocal_sqrt(v); }

template <class T> NG_FUNCTION T where(bool condition, T a, T b) { return condition ? a : b; }
template <class T> NG_FUNCTION T maximum(T a, T b) {
  if constexpr (same<T, float>) return max_or_nan(a, b);
  else return a > b || a != a ? a : b;
}
template <class T> NG_FUNCTION T minimum(T a, T b) {
  if constexpr (same<T, float>) return min_or_nan(a, b);
  else return a < b || a != a ? a : b;
}
template <class T> NG_FUNCTION T clamp(T v, T low, T high) { return minimum(maximum(v, low), high); }
template <class T> NG_FUNCTION T relu(T v) { return maximum(v, T(0)); }
template <class T> NG_FUNCTION T leaky_relu(T v, T slope) { return v > 0 ? v : v * slope; }
template <class T> NG_FUNCTION T sign(T v) { return v > 0 ? T(1) : v < 0 ? T(-1) : T(0); }

// For a value in the normal range, such as a count.
NG_FUNCTION float reciprocal(float v) { return quick_reciprocal(v); }
NG_FUNCTION double reciprocal(double v) { return 1 / v; }

template <class T> NG_FUNCTION T sigmoid(T v) { return reciprocal(1 + exp(-v)); }
template <class T> NG_FUNCTION T silu(T v) { return v * sigmoid(v); }
// These round v once more, which is lost in the error of a v that was computed from a statistic.
NG_FUNCTION float quick_exp(float v) { return quick_exp2(v * 1.44269504f); }
NG_FUNCTION double quick_exp(double v) { return exp(v); }
// For v <= 0. What the product loses is put back, but a denormal result is flushed to zero.
NG_FUNCTION float exp_below_one(float v) {
  const float bounded = maximum(v, -128.0f), power = unfused_mul(bounded, 1.44269504f), rough = quick_exp2(power);
  return fmaf(rough, fmaf(power, -0.693147182f, bounded), rough);
}
NG_FUNCTION double exp_below_one(double v) { return exp(v); }
NG_FUNCTION float quick_sigmoid(float v) { return reciprocal(1 + quick_exp(-v)); }
NG_FUNCTION float quick_silu(float v) { return v * quick_sigmoid(v); }
// The base's exponent is multiplied apart from its fraction, so the error does not grow with either.
NG_FUNCTION float quick_pow(float base, float exponent) {
  if (!(base > 0x1p-60f && base < 0x1p60f && abs(exponent) <= 2)) return pow(base, exponent);
  const int octave = int(bits_of(base) - bits_of(0.70710678f)) >> 23;
  const float near_one = float_from_bits(bits_of(base) - (unsigned(octave) << 23)), steps = fmaf(exponent, octave, 0x1.8p23f);
  const float rest = fmaf(exponent, quick_log2(near_one), fmaf(exponent, octave, 0x1.8p23f - steps));
  return float_from_bits(bits_of(quick_exp2(rest)) + (bits_of(steps) << 23));
}
NG_FUNCTION double normal_cdf(double v) { return 0.5 * ::erfc(v * -0.70710678118654752); }
// The polynomial is a minimax fit to log2 of the normal distribution's tail, which it gives within 2^-24.
NG_FUNCTION float normal_cdf(float v) {
  const float a = abs(v), high = ((-1.57465718e-6f * a + 2.5883046e-5f) * a - 1.29799315e-4f) * a - 2.54309824e-4f;
  const float tail = quick_exp2(((((high * a + 7.192221e-3f) * a - 5.25684804e-2f) * a - 0.459189862f) * a - 1.15110672f) * a - 1);
  return v > 0 ? 1 - tail : tail;
}
template <class T> NG_FUNCTION T gelu(T v) { return v * normal_cdf(v); }
template <class T> NG_FUNCTION T gelu_tanh(T v) {
  return v * sigmoid(v * (v * v * T(0.071354816272600252) + T(1.5957691216057308)));
}
NG_FUNCTION double softplus(double v) { return maximum(v, 0.0) + log1p(exp(-abs(v))); }
// The polynomial is a minimax fit to log1p(u) / u between 0 and 1, which it gives within 2^-24.
NG_FUNCTION float softplus(float v) {
  const float u = exp(-abs(v)), high = ((5.36481664e-3f * u - 3.00657637e-2f) * u + 7.92044923e-2f) * u - 0.137537986f;
  const float ratio = ((((high * u + 0.191536531f) * u - 0.248571634f) * u + 0.33321324f) * u - 0.499996483f) * u + 1;
  return maximum(v, 0.0f) + u * ratio;
}
template <class T> NG_FUNCTION T mul_or_zero(T a, T b) { return a == 0 ? T(0) : a * b; }

// Division of many values by one. A denormal is scaled first, because its reciprocal would overflow.
template <class T> struct Divisor {
  T scale, inverse;
  NG_FUNCTION Divisor(T v) : scale(abs(v) < T(sizeof(T) == 4 ? 1e-30 : 1e-290) ? T(0x1p60) : T(1)), inverse(1 / (v * scale)) {}
};
template <class T> NG_FUNCTION T operator/(T v, Divisor<T> by) { return v * by.inverse * by.scale; }

// The same, with the bits of a true division: one step corrects the product by what it leaves over.
// Both sides are scaled so that the divisor lies near 1, where nothing overflows before the quotient does.
template <class T> struct ExactDivisor {
  T v;
  NG_FUNCTION ExactDivisor(T v) : v(v) {}
  NG_FUNCTION T divide(T dividend) const { return dividend / v; }
};
template <> struct ExactDivisor<float> {
  float scale, scaled, inverse;
  NG_FUNCTION ExactDivisor(float v) {
    const unsigned exponent = bits_of(v) >> 23 & 0xff;
    scale = float_from_bits((bits_of(v) & 0x80000000u) | (exponent < 253 ? 253 - exponent : 1) << 23);
    scaled = v * scale, inverse = 1 / scaled;
  }
  NG_FUNCTION float divide(float dividend) const {
    const float v = dividend * scale, rough = v * inverse, right = fmaf(-fmaf(rough, scaled, -v), inverse, rough);
    return right == right ? right : rough;
  }
};
template <class T> NG_FUNCTION T operator/(T v, ExactDivisor<T> by) { return by.divide(v); }

// ---- Integers, with NumPy's results. ----

// With the plain operators, the compiler would take `a + 1 > a` for true.
NG_FUNCTION i64 wrapping_add(i64 a, i64 b) { return i64((unsigned long long)a + b); }
NG_FUNCTION i64 wrapping_sub(i64 a, i64 b) { return i64((unsigned long long)a - b); }
NG_FUNCTION i64 wrapping_mul(i64 a, i64 b) { return i64((unsigned long long)a * b); }
NG_FUNCTION i64 wrapping_neg(i64 v) { return wrapping_sub(0, v); }
NG_FUNCTION i64 abs(i64 v) { return v < 0 ? wrapping_neg(v) : v; }
template <class T> NG_FUNCTION T floor_div(T a, T b) {
  if (b == 0 || b == -1) return T((unsigned long long)a * b);
  if (b > 0 && (b & (b - 1)) == 0) return (a & -b) / b;  // which a constant makes one shift
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
template <class T> NG_FUNCTION T remainder(T a, T b) {
  if (b == 0 || b == -1) return 0;
  return b > 0 && (b & (b - 1)) == 0 ? a & (b - 1) : a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);
}
// As `remainder`, for an `a` that is seldom more than one turn outside.
NG_FUNCTION int wrap(int a, int size) {
  const int turned = a < 0 ? a + size : a >= size ? a - size : a;
  return unsigned(turned) < unsigned(size) ? turned : remainder(a, size);
}
NG_FUNCTION i64 shift_left(i64 a, i64 by) { return by >= 0 && by < 64 ? i64((unsigned long long)a << by) : 0; }
NG_FUNCTION i64 shift_right(i64 a, i64 by) { return a >> (by >= 0 && by < 64 ? by : 63); }

// An integer of the real's width, in the order of the reals. Both zeros are equal, and NaN is above all.
template <class Integer, class T> NG_FUNCTION Integer rank_as(T v) {
  constexpr Integer HIGHEST = ~0ull >> (65 - 8 * sizeof(T));
  const Integer bits = bit_cast<Integer>(unfused_add(v, T(0)));
  return v != v ? HIGHEST : bits < 0 ? bits ^ HIGHEST : bits;
}
NG_FUNCTION i64 rank(float v) { return rank_as<int>(v); }
NG_FUNCTION i64 rank(double v) { return rank_as<i64>(v); }

// The least integer stands for no value, and gives -inf.
template <class T> NG_FUNCTION T of_rank(i64 rank) {
  constexpr i64 HIGHEST = ~0ull >> (65 - 8 * sizeof(T));
  const i64 bits = rank < 0 ? rank ^ HIGHEST : rank;
  if (rank == ~HIGHEST) return -infinity();
  if constexpr (same<T, float>) return float_from_bits(unsigned(bits));
  else return bit_cast<double>(bits);
}

// ---- Random bits: a function of the seed and the position alone. ----

NG_FUNCTION i64 random_key(i64 seed, i64 which) {
  unsigned long long z = seed + (which + 1) * 0x9E3779B97F4A7C15ull;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ z >> 27) * 0x94D049BB133111EBull;
  return z ^ z >> 31;
}

NG_FUNCTION float uniform(i64 key, i64 position) {
  unsigned h = unsigned(position) * 0x9E3779B1u + unsigned(key);
  h = (h ^ h >> 16) * 0x21F0AAADu;
  h ^= unsigned(key >> 32) + unsigned(position >> 32) * 0x85EBCA6Bu;
  h = (h ^ h >> 15) * 0x735A2D97u;
  h = (h ^ h >> 15) * 0x846CA68Bu;
  return float(h >> 8) * 0x1p-24f;
}

// ---- Indices. ----

// position / size, given 2^62 / size rounded up. Exact while both are below 2^31.
NG_FUNCTION int quotient(unsigned position, i64 inverse) {
  using u64 = unsigned long long;
  return (u64(position) * unsigned(inverse >> 32) + (u64(position) * unsigned(inverse) >> 32)) >> 30;
}

template <class Index, class Size> NG_FUNCTION bool in_range(Index index, Size size) {
  if constexpr (same<Index, int> && same<Size, int>) return unsigned(index) < unsigned(size);
  else return (unsigned long long)i64(index) < (unsigned long long)size;
}

// A bit for each element of a vector at `column` that lies in a row of `width` elements.
template <int N, class Column, class Width> NG_FUNCTION int elements_inside(Column column, Width width) {
  const int before = column < 0 ? int(-column) : 0, up_to = width - column < N ? int(width - column) : N;
  return up_to > 0 ? ((1 << up_to) - 1) >> before << before : 0;
}

// For a gather among registers, whose value nobody uses if it is out of range.
NG_FUNCTION int index_within(i64 index, int size) { return in_range(index, size) ? int(index) : 0; }

// One 16-byte store, so that the host never sees one thread's index beside another's size.
NG_FUNCTION bool check_range(i64 index, i64 size, bool reported, i64* record) {
  if (reported && !in_range(index, size)) {
    const i64 report[2] = {index, size + 1};
    store<16>(record, report);
  }
  return in_range(index, size);
}

}  // namespace ng
