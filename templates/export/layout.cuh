// Where the elements of a launcher's arrays lie, and whether two arrays share any.
#pragma once

#include "../normgen.h"

namespace ng::host {

// Stands for every count that is negative or too large, so that no arithmetic on a caller's numbers overflows.
constexpr int64_t TOO_FAR = INT64_MAX / 4;

constexpr int64_t capped_product(int64_t a, int64_t b) { return a < 0 || b < 0 || (b && a > TOO_FAR / b) ? TOO_FAR : a * b; }

// The sizes and strides of an array, in elements and outermost first. One more place holds a single element.
template <int RANK> struct Layout {
  int64_t sizes[RANK + 1], strides[RANK + 1];

  // The stride that an axis has if no gap lies just inside it.
  int64_t dense_stride(int at) const { return capped_product(strides[at + 1], sizes[at + 1] ? sizes[at + 1] : 1); }

  // Takes those of all axes but the innermost. That of an axis of size one leads nowhere, and is ignored.
  template <class... Stride> void set_strides(Stride... outer) {
    const int64_t given[RANK - 1] = {outer...};
    for (int at = RANK - 2; at >= 0; at--) strides[at] = sizes[at] > 1 ? given[at] : dense_stride(at);
  }

  // The offset of the last element. The array must not be empty.
  int64_t reach() const {
    int64_t total = 0;
    for (int at = 0; at < RANK && total < TOO_FAR; at++) total += capped_product(strides[at], sizes[at] - 1);
    return total;
  }
};

template <class... Size> Layout<sizeof...(Size)> dense(Size... sizes) {
  constexpr int RANK = sizeof...(Size);
  Layout<RANK> layout = {{sizes..., 1}, {}};
  layout.strides[RANK] = 1;
  for (int at = RANK - 1; at >= 0; at--) layout.strides[at] = layout.dense_stride(at);
  return layout;
}

// The sums of `stride * index`, where each term's index runs from 0 to `last`.
class Offsets {
 public:
  void add(int64_t stride, int64_t last) {
    if (!stride || !last) return;
    int at = count_++;
    for (; at > 0 && terms_[at - 1].stride > stride; at--) terms_[at] = terms_[at - 1];
    terms_[at] = {stride, last, 0};
  }

  // Whether each stride steps over all that the smaller ones reach, so that no two sums are equal.
  bool are_nested() const {
    int64_t below = 0;
    for (int at = 0; at < count_; at++) {
      if (terms_[at].stride <= below) return false;
      below += terms_[at].stride * terms_[at].last;
    }
    return true;
  }

  // The question is NP-hard. Slices of one buffer take a few steps; past MOST_STEPS the answer is "yes".
  bool may_include(int64_t offset) {
    merge_runs();
    int64_t steps = MOST_STEPS;
    return offset >= 0 && search(count_ - 1, offset, steps);
  }

 private:
  static constexpr int MOST_TERMS = 128;  // for two arrays: each term at least doubles a count of 64 bits
  static constexpr int64_t MOST_STEPS = 1 << 20;

  struct Term {
    int64_t stride, last, below;  // `below` is the most that the smaller strides add
  };

  // A term whose steps the one before it fills without a gap only makes that one longer.
  void merge_runs() {
    int kept = 0;
    for (int at = 0; at < count_; at++) {
      const Term next = terms_[at];
      Term* const run = kept ? &terms_[kept - 1] : nullptr;
      if (run && next.stride % run->stride == 0 && next.stride / run->stride <= run->last + 1) {
        run->last += next.stride / run->stride * next.last;
      } else {
        terms_[kept++] = {next.stride, next.last, run ? run->below + run->stride * run->last : 0};
      }
    }
    count_ = kept;
  }

  bool search(int at, int64_t offset, int64_t& steps) const {
    if (at < 0) return offset == 0;
    const Term& term = terms_[at];
    int64_t index = offset / term.stride < term.last ? offset / term.stride : term.last;
    for (; index >= 0 && offset - index * term.stride <= term.below; index--) {
      if (--steps < 0 || search(at - 1, offset - index * term.stride, steps)) return true;
    }
    return false;
  }

  Term terms_[MOST_TERMS];
  int count_ = 0;
};

// The bytes of one argument: rows with no gaps, at the strides of the outer axes.
class Memory {
 public:
  Memory(const void* start, int64_t bytes, bool written, int alignment)
      : start_(reinterpret_cast<uintptr_t>(start)), row_bytes_(bytes), span_(bytes), alignment_(alignment), written_(written) {}

  // It refers to `layout`, whose strides a plan has accepted.
  template <int RANK> Memory(const void* start, const Layout<RANK>& layout, int bits, bool written) : Memory(start, 0, written, 16) {
    for (int at = 0; at < RANK; at++) {
      if (!layout.sizes[at]) return;
    }
    sizes_ = layout.sizes;
    strides_ = layout.strides;
    outer_axes_ = RANK ? RANK - 1 : 0;
    bits_ = bits;
    row_bytes_ = bytes_of(layout.sizes[outer_axes_]);
    span_ = bytes_of(layout.reach() + 1);
  }

  bool is_written() const { return written_ && span_; }
  bool has_bad_pointer() const { return span_ && (!start_ || start_ % alignment_); }

  // For two arrays of one shape.
  bool is_same_as(const Memory& other) const {
    for (int at = 0; at < outer_axes_ && at < other.outer_axes_; at++) {
      if (strides_[at] != other.strides_[at]) return false;
    }
    return start_ == other.start_;
  }

  bool overlaps_itself() const {
    for (int at = 0; at < outer_axes_; at++) {
      if (!strides_[at]) return true;
    }
    Offsets offsets;
    add_to(offsets);
    return !offsets.are_nested();
  }

  // A shared byte lies some way after this one's first byte, and the rest of the way before the other's last.
  bool overlaps(const Memory& other) const {
    if (!span_ || !other.span_ || start_ >= other.start_ + other.span_ || other.start_ >= start_ + span_) return false;
    Offsets offsets;
    add_to(offsets);
    other.add_to(offsets);
    return offsets.may_include(static_cast<int64_t>(other.start_ + other.span_ - 1 - start_));
  }

 private:
  int64_t bytes_of(int64_t elements) const { return bits_ < 8 ? elements / (8 / bits_) : capped_product(elements, bits_ / 8); }

  void add_to(Offsets& offsets) const {
    offsets.add(1, row_bytes_ - 1);
    for (int at = 0; at < outer_axes_; at++) offsets.add(bytes_of(strides_[at]), sizes_[at] - 1);
  }

  uintptr_t start_;
  const int64_t *sizes_ = nullptr, *strides_ = nullptr;
  int64_t row_bytes_, span_;  // the span runs from the first byte to the last, and is 0 if there is none
  int outer_axes_ = 0, bits_ = 8, alignment_;
  bool written_;
};

// Two places in a list of Memory that may be the very same array.
struct InPlace {
  int written, read;
  bool suits_plan = true;
};

template <int COUNT, class... Pair> normgen_status check_memory(const Memory (&memory)[COUNT], Pair... in_place) {
  for (const Memory& each : memory) {
    if (each.has_bad_pointer()) return NORMGEN_BAD_POINTER;
  }
  for (int one = 0; one < COUNT; one++) {
    if (!memory[one].is_written()) continue;
    if (memory[one].overlaps_itself()) return NORMGEN_OVERLAP;
    for (int other = 0; other < COUNT; other++) {
      const bool may_be_same = ((in_place.suits_plan && in_place.written == one && in_place.read == other) || ...);
      if (one == other || (may_be_same && memory[one].is_same_as(memory[other]))) continue;
      if (memory[one].overlaps(memory[other])) return NORMGEN_OVERLAP;
    }
  }
  return NORMGEN_OK;
}

}  // namespace ng::host
