// The storage types, conversions between them, and vectors of them in registers and in memory.
#pragma once
#include "hardware.cuh"

namespace ng {

using i64 = long long;
struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };
struct f8e4m3 { unsigned char bits; };
struct f8e5m2 { unsigned char bits; };
struct f8e8m0 { unsigned char bits; };
struct f4e2m1 { unsigned char bits; };  // one of them; nibbles.cuh has their tensors

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_narrow = same<T, f16> || same<T, bf16> || same<T, f8e4m3> || same<T, f8e5m2>;
template <class T> constexpr bool is_real = same<T, float> || same<T, double>;

template <class To, class From> NG_FUNCTION To bit_cast(const From& from) {
  union Both { From from; To to; NG_FUNCTION Both(const From& v) : from(v) {} };
  return Both(from).to;
}

NG_FUNCTION float infinity() { return float_from_bits(0x7f800000u); }
NG_FUNCTION float nan() { return float_from_bits(0x7fc00000u); }

// Hands out a block's shared memory, piece by piece.
struct SharedMemory {
  char* next = shared_memory();
  NG_FUNCTION char* take(int bytes) {
    char* const piece = next;
    next += (bytes + 15) / 16 * 16;
    return piece;
  }
};

// ---- Widening: to float, double, i64 or bool. ----

template <class T> NG_FUNCTION auto widen(T v) {
  if constexpr (same<T, f16>) return f16_to_float(v.bits);
  else if constexpr (same<T, bf16>) return float_from_bits(unsigned(v.bits) << 16);
  else if constexpr (same<T, f8e5m2>) return f16_to_float(v.bits << 8);
  else if constexpr (same<T, f8e4m3>)
    return (v.bits & 0x7f) == 0x7f ? nan() : f16_to_float((v.bits & 0x80) << 8 | (v.bits & 0x7f) << 7) * 256.0f;
  else if constexpr (same<T, f8e8m0>) return float_from_bits(v.bits << 23 | (v.bits == 0 || v.bits == 255) << 22);
  else if constexpr (same<T, f4e2m1>) return float_from_bits((v.bits & 8u) << 28 | (v.bits & 7) << 22) * 0x1p126f;
  else if constexpr (is_real<T> || same<T, bool>) return v;
  else return i64(v);
}

// ---- Narrowing: to nearest even; fp8 and integers saturate; NaN is 0 in an integer. ----

// An inexact result is made odd, so that rounding it again is as good as rounding once.
template <class V> NG_FUNCTION float to_float_for_narrowing(V v) {
  if constexpr (same<V, double>) {
    const float nearest = float(v);
    if (double(nearest) == v || v != v) return nearest;
    return float_from_bits((bits_of(nearest) - (fabs(double(nearest)) > fabs(v))) | 1);
  } else if constexpr (same<V, i64>) {
    return to_float_for_narrowing(double(v));
  } else {
    return float(v);
  }
}

template <int MANTISSA, int BIAS> NG_FUNCTION unsigned float_to_fp8(float v, float largest) {
  if (v != v) return 0x7f;
  const float size = fminf(fabsf(v), largest);
  constexpr int DROPPED = 23 - MANTISSA;
  const unsigned bits = bits_of(size) - ((127 - BIAS) << 23);
  const unsigned normal = (bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
  const unsigned steps = unsigned(rintf(size * (1 << (BIAS - 1 + MANTISSA))) * (size < 1.0f));
  return (bits_of(v) >> 24 & 0x80) | (size * (1 << (BIAS - 1)) < 1.0f ? steps : normal);
}

NG_FUNCTION unsigned float_to_bf16(float v) {
  return v != v ? 0x7fff : (bits_of(v) + 0x7fff + (bits_of(v) >> 16 & 1)) >> 16;
}

// The magnitude, rounded up.
NG_FUNCTION unsigned float_to_f8e8m0(float v) {
  const unsigned bits = bits_of(fminf(fabsf(v), 0x1p127f));
  return v != v ? 255 : bits <= 0x400000 ? 0 : (bits + 0x7fffff) >> 23;
}

// Shifts a code in from the low end. The codes of sizes lie on three lines, and only one term has a fraction.
// They are added up in units of the least denormal, so the sum is rounded once and its bits are the code.
NG_FUNCTION unsigned append_f4e2m1(unsigned codes, float v) {
  v = v < 6 ? v : 6;
  const auto part = [size = fabsf(v)](float from) { return within_0_and_1(fmaf(size, 0.5f, -from)); };
  const float code = fmaf(part(2), 0x1p-149f, fmaf(part(1), 0x1p-148f, unfused_mul(part(0), 0x1p-147f)));
  return (codes << 1 | bits_of(v) >> 31) * 8 + bits_of(code);
}

// Shifts two codes in, `low` last.
NG_FUNCTION unsigned append_f4e2m1(unsigned codes, float low, float high) {
#ifdef NG_CONVERTS_FP4
  return codes << 8 | floats_to_f4e2m1(low, high);
#else
  return append_f4e2m1(append_f4e2m1(codes, high), low);
#endif
}

// The bits of two narrow floats, side by side.
template <class T> NG_FUNCTION unsigned narrow_pair(float low, float high) {
  if constexpr (same<T, f16>) return floats_to_f16(low, high);
#ifdef NG_CONVERTS_BF16
  else if constexpr (same<T, bf16>) return floats_to_bf16(low, high);
#else
  else if constexpr (same<T, bf16>) return float_to_bf16(low) | float_to_bf16(high) << 16;
#endif
#ifdef NG_CONVERTS_FP8
  else if constexpr (same<T, f8e4m3>) return floats_to_f8e4m3(low, high);
  else return floats_to_f8e5m2(low, high);
#else
  else if constexpr (same<T, f8e4m3>) return float_to_fp8<3, 7>(low, 448) | float_to_fp8<3, 7>(high, 448) << 8;
  else return float_to_fp8<2, 15>(low, 57344) | float_to_fp8<2, 15>(high, 57344) << 8;
#endif
}

template <class T, class V> NG_FUNCTION T narrow(V v) {
  if constexpr (is_narrow<T>) {
    return T{decltype(T::bits)(narrow_pair<T>(to_float_for_narrowing(v), 0.0f))};
  } else if constexpr (same<T, f8e8m0>) {
    return T{(unsigned char)float_to_f8e8m0(to_float_for_narrowing(v))};
  } else if constexpr (same<T, f4e2m1>) {
    return T{(unsigned char)append_f4e2m1(0, to_float_for_narrowing(v), 0.0f)};
  } else if constexpr (is_real<T> || same<T, bool> || same<V, bool> || same<T, V>) {
    return T(v);
  } else if constexpr (same<V, float> && sizeof(T) <= 4) {
    return float_to_integer<T>(v);
  } else {
    constexpr i64 HIGH = same<T, unsigned char> ? 255 : i64(~0ull >> (65 - 8 * sizeof(T)));
    constexpr i64 LOW = same<T, unsigned char> ? 0 : -HIGH - 1;
    if constexpr (same<V, float>) v = rintf(v);
    if constexpr (same<V, double>) v = rint(v);
    return v != v ? T(0) : v >= V(HIGH) ? T(HIGH) : v <= V(LOW) ? T(LOW) : T(v);
  }
}

template <class T, class V> NG_FUNCTION auto round_to(V v) { return widen(narrow<T>(v)); }

// ---- Packs: N neighbours in their storage type. Indexing widens one. ----

template <class T, int N> struct Pack {
  static constexpr int SIZE = sizeof(T), BYTES = N * SIZE, WORDS = (BYTES + 3) / 4;
  unsigned word[WORDS];

  NG_FUNCTION auto operator[](int j) const {
    if constexpr (SIZE == 8) {
      return widen(bit_cast<T>(Bytes<8>{{word[2 * j], word[2 * j + 1]}}));
    } else if constexpr (same<T, bf16>) {
      return float_from_bits(j % 2 ? word[j / 2] & 0xffff0000u : word[j / 2] << 16);
#ifdef NG_CONVERTS_FP8
    } else if constexpr (same<T, f8e4m3>) {
      return f16_to_float(f8e4m3s_to_f16(word[j / 4] >> j / 2 % 2 * 16) >> j % 2 * 16);
#endif
    } else if constexpr (same<T, bool>) {
      return (word[j / 4] >> j % 4 * 8 & 0xff) != 0;
    } else {
      return widen(bit_cast<T>(piece<SIZE>(j)));
    }
  }

  // The k-th run of WIDTH bytes.
  template <int WIDTH> NG_FUNCTION Bytes<WIDTH> piece(int k) const {
    Bytes<WIDTH> bytes;
    if constexpr (WIDTH < 4) {
      bytes.word[0] = word[k * WIDTH / 4] >> k * WIDTH % 4 * 8;
    } else {
#pragma unroll
      for (int w = 0; w < WIDTH / 4; w++) bytes.word[w] = word[k * (WIDTH / 4) + w];
    }
    return bytes;
  }

  // Fills a run of bytes that is still zero.
  template <int WIDTH> NG_FUNCTION void set_piece(int k, Bytes<WIDTH> bytes) {
    if constexpr (WIDTH < 4) {
      word[k * WIDTH / 4] |= unsigned(bytes.word[0]) << k * WIDTH % 4 * 8;
    } else {
#pragma unroll
      for (int w = 0; w < WIDTH / 4; w++) word[k * (WIDTH / 4) + w] = bytes.word[w];
    }
  }

  // Reads the whole pack, ALIGN bytes at a time. LAST says that nobody will read it again soon.
  template <int ALIGN, bool LAST = false> NG_FUNCTION void load(const T* from) {
#pragma unroll
    for (int k = 0; k < BYTES / ALIGN; k++) {
      const T* at = from + k * (ALIGN / SIZE);
      set_piece<ALIGN>(k, LAST ? read_last<ALIGN>(at) : read<ALIGN>(at));
    }
  }

  NG_FUNCTION void load_element(int j, const T* from) { set_piece<SIZE>(j, read<SIZE>(from)); }

  // For a vector that may reach past the end of its tensor, which has `left` elements from here on.
  template <int ALIGN> NG_FUNCTION void load_within(const T* from, i64 left) {
    if (left >= N) return load<ALIGN>(from);
#pragma unroll
    for (int j = 0; j < N; j++)
      if (j < left) load_element(j, from + j);
  }

  template <int ALIGN, bool LAST = false> NG_FUNCTION void store(T* to) const {
#pragma unroll
    for (int k = 0; k < BYTES / ALIGN; k++) {
      if constexpr (LAST) write_last<ALIGN>(to + k * (ALIGN / SIZE), piece<ALIGN>(k));
      else write<ALIGN>(to + k * (ALIGN / SIZE), piece<ALIGN>(k));
    }
  }
};

// The j-th element of packs that follow each other.
template <class T, int N, class... More> NG_FUNCTION auto across(int j, const Pack<T, N>& first, const More&... more) {
  if constexpr (sizeof...(More) == 0) return first[j];
  else return j < N ? first[j] : across(j - N, more...);
}

template <class T, class V, int N> NG_FUNCTION Pack<T, N> pack(const V (&values)[N]) {
  Pack<T, N> packed = {};
  if constexpr (is_narrow<T> && N % 2 == 0) {
#pragma unroll
    for (int j = 0; j < N; j += 2) {
      const unsigned pair = narrow_pair<T>(to_float_for_narrowing(values[j]), to_float_for_narrowing(values[j + 1]));
      packed.word[j * sizeof(T) / 4] |= pair << j * sizeof(T) % 4 * 8;
    }
  } else {
#pragma unroll
    for (int j = 0; j < N; j++) packed.template set_piece<sizeof(T)>(j, bit_cast<Bytes<sizeof(T)>>(narrow<T>(values[j])));
  }
  return packed;
}

template <class T, class V> NG_FUNCTION void store_one(T* to, V value) {
  write<sizeof(T)>(to, bit_cast<Bytes<sizeof(T)>>(narrow<T>(value)));
}

template <int ALIGN, bool LAST = false, class T, class V, int N> NG_FUNCTION void store(T* to, const V (&values)[N]) {
  pack<T>(values).template store<ALIGN, LAST>(to);
}

// Stores the elements of a vector at `column` that lie inside a row of `width` elements.
template <int ALIGN, class T, class V, int N>
NG_FUNCTION void store_within(T* to, const V (&values)[N], int column, int width) {
  const Pack<T, N> packed = pack<T>(values);
  if (column >= 0 && column + N <= width) return packed.template store<ALIGN>(to);
#pragma unroll
  for (int j = 0; j < N; j++)
    if (unsigned(column + j) < unsigned(width)) write<sizeof(T)>(to + j, packed.template piece<sizeof(T)>(j));
}

// Starts one block's share of a tensor on its way into L2, if there is such a block. Sizes are in 16 bytes.
template <class Index> NG_FUNCTION void prefetch_share(const void* tensor, Index block, i64 share, i64 size) {
  const i64 start = block * share, left = size - start;
  if (block >= 0 && left > 0) prefetch_to_l2(static_cast<const char*>(tensor) + 16 * start, 16 * int(left < share ? left : share));
}

// The value of another lane of the warp: that `lane`, or with XOR the one that differs in those bits.
template <bool XOR, class T> NG_FUNCTION T shuffle(T value, int lane) {
  auto words = bit_cast<Pack<unsigned, sizeof(T) / 4>>(value);
#pragma unroll
  for (unsigned& word : words.word) word = XOR ? shuffle_xor(word, lane) : shuffle_from(word, lane);
  return bit_cast<T>(words);
}

}  // namespace ng
