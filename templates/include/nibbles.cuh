// Tensors of 4-bit floats, two to a byte. Their offsets and alignments count elements.
#pragma once
#include "storage.cuh"

namespace ng {

struct Nibbles {
  unsigned char* start;
  i64 offset = 0;
  NG_FUNCTION explicit Nibbles(const f4e2m1* tensor) : start((unsigned char*)tensor) {}
  NG_FUNCTION Nibbles operator+(i64 count) const {
    Nibbles moved = *this;
    moved.offset += count;
    return moved;
  }
  NG_FUNCTION unsigned char* byte() const { return start + (offset >> 1); }
  NG_FUNCTION int shift() const { return int(offset & 1) * 4; }
};

template <int N> struct Pack<f4e2m1, N> {
  Pack<unsigned char, (N + 1) / 2> bytes;

  NG_FUNCTION float operator[](int j) const { return widen(f4e2m1{(unsigned char)(bytes.word[j / 8] >> j % 8 * 4 & 15)}); }

  template <int ALIGN, bool LAST = false> NG_FUNCTION void load(Nibbles from) {
    if constexpr (ALIGN == 1) load_element(0, from);
    else bytes.template load<ALIGN / 2, LAST>(from.byte());
  }

  NG_FUNCTION void load_element(int j, Nibbles from) { bytes.word[j / 8] |= (read<1>(from.byte()).word[0] >> from.shift() & 15u) << j % 8 * 4; }
};

template <int ALIGN, bool LAST = false, class V, int N> NG_FUNCTION void store(Nibbles to, const V (&values)[N]) {
  Pack<unsigned char, N / 2> bytes = {};
#pragma unroll
  for (int j = N - 2; j >= 0; j -= 2)
    bytes.word[j / 8] = append_f4e2m1(bytes.word[j / 8], to_float_for_narrowing(values[j]), to_float_for_narrowing(values[j + 1]));
  bytes.template store<ALIGN / 2, LAST>(to.byte());
}

// Another thread may have the other half of the byte.
template <class V> NG_FUNCTION void store_one(Nibbles to, V value) {
  atomic_set_bits(to.byte(), 15u << to.shift(), unsigned(narrow<f4e2m1>(value).bits) << to.shift());
}

}  // namespace ng
