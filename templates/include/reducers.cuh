// Reductions as small states. Each can `add` values, and `merge` a group of states of its own kind.
// A group offers `first(f)` and `fold(f, combine)` over `f(state)`, wherever its states lie.
#pragma once
#include "math.cuh"

namespace ng {

// The values that one thread has for one state. Padding is not present.
template <class T, int N> struct Samples {
  T value[N];
  bool present[N];
  NG_FUNCTION void put(int k, T v, bool is_present = true) { value[k] = v, present[k] = is_present; }
};

// Nearly every step of a loop has no padding, and then needs no test for each value.
template <class State, class T, int N> NG_FUNCTION void add_step(State& state, const Samples<T, N>& samples) {
  Samples<T, N> full;
  bool is_full = true;
#pragma unroll
  for (int k = 0; k < N; k++) full.put(k, samples.value[k]), is_full &= samples.present[k];
  if (is_full) state.add(full);
  else state.add(samples);
}

struct Plus {
  template <class T> NG_FUNCTION T operator()(T a, T b) const {
    if constexpr (same<T, i64>) return wrapping_add(a, b);
    else return a + b;
  }
  template <class T> static NG_FUNCTION T identity() { return 0; }
};
struct Times {
  template <class T> NG_FUNCTION T operator()(T a, T b) const {
    if constexpr (is_real<T>) return a * b;
    else return T(wrapping_mul(a, b));
  }
  template <class T> static NG_FUNCTION T identity() { return 1; }
};
struct Greatest {
  template <class T> NG_FUNCTION T operator()(T a, T b) const { return maximum(a, b); }
  template <class T> static NG_FUNCTION T identity() {
    if constexpr (is_real<T>) return -infinity();
    else return -9223372036854775807LL - 1;
  }
};
struct Least {
  template <class T> NG_FUNCTION T operator()(T a, T b) const { return minimum(a, b); }
  template <class T> static NG_FUNCTION T identity() {
    if constexpr (is_real<T>) return infinity();
    else return 9223372036854775807LL;
  }
};

template <class T, class Combine> struct Fold {
  T result = Combine::template identity<T>();

  NG_FUNCTION void add(T v, bool present = true) { result = present ? Combine()(result, v) : result; }

  // A chunk at a time, which keeps a long sum accurate.
  template <int N> NG_FUNCTION void add(const Samples<T, N>& samples) {
    Fold chunk = {samples.present[0] ? samples.value[0] : Combine::template identity<T>()};
#pragma unroll
    for (int k = 1; k < N; k++) chunk.add(samples.value[k], samples.present[k]);
    add(chunk.result);
  }

  template <class Group> static NG_FUNCTION Fold merge(const Group& group) {
    return {group.fold([](const Fold& state) { return state.result; }, Combine())};
  }
};
template <class State> constexpr bool is_fold = false;
template <class T, class Combine> constexpr bool is_fold<Fold<T, Combine>> = true;
template <class T> using Sum = Fold<T, Plus>;
template <class T> using Product = Fold<T, Times>;
template <class T> using Max = Fold<T, Greatest>;
template <class T> using Min = Fold<T, Least>;

template <class T> struct Pair {
  T a, b;
  NG_FUNCTION Pair operator+(Pair other) const { return {a + other.a, b + other.b}; }
};

template <class T> NG_FUNCTION T finite_or_zero(T v) { return abs(v) < infinity() ? v : 0; }

// Mean and variance. The mean is `pivot + offset`, and squares are only ever taken of distances from a
// pivot close to it, so nothing cancels and constant data gives exactly zero. A mean that is not finite is
// all in the pivot.
template <class T> struct alignas(16) Moments {
  T count = 0, pivot = 0, offset = 0, squares = 0;

  NG_FUNCTION T variance() const { return maximum(squares, T(0)) * reciprocal(count); }
  NG_FUNCTION T rest() const { return finite_or_zero(offset); }

  template <int N> static NG_FUNCTION Moments of(const Samples<T, N>& samples) {
    T count = 0, anchor = 0, distance = 0, rest = 0, squares = 0;
#pragma unroll
    for (int k = N - 1; k >= 0; k--)
      if (samples.present[k]) anchor = samples.value[k], count += 1;
    anchor = finite_or_zero(anchor);
#pragma unroll
    for (int k = 0; k < N; k++) distance += samples.present[k] ? samples.value[k] - anchor : 0;
    const T share = count > 0 ? reciprocal(count) : 0, pivot = anchor + distance * share;
#pragma unroll
    for (int k = 0; k < N; k++) {
      const T d = samples.present[k] ? samples.value[k] - pivot : 0;
      rest += d, squares += d * d;
    }
    return {count, pivot, rest * share, squares - rest * share * rest};
  }

  // The group's first state must not be empty, unless all are.
  template <class Group> static NG_FUNCTION Moments merge(const Group& group) {
    const T anchor = finite_or_zero(group.first([](const Moments& m) { return m.pivot; }));
    const Pair<T> rough = group.fold([&](const Moments& m) { return Pair<T>{m.count, m.count * (m.pivot - anchor)}; }, Plus());
    const T share = rough.a > 0 ? reciprocal(rough.a) : 0, pivot = anchor + rough.b * share;
    const Pair<T> fine = group.fold([&](const Moments& m) {
      const T d = (m.pivot - pivot) + m.offset;
      return Pair<T>{m.count * d, m.squares + m.count * d * d};
    }, Plus());
    return {rough.a, pivot, fine.a * share, fine.b - fine.a * share * fine.a};
  }
};

// Moments while a loop adds to them: plain sums of distances from a pivot, which moves only if it has to.
template <class T> struct RunningMoments {
  T count = 0, pivot = 0, distances = 0, squares = 0;

  template <int N> NG_FUNCTION void add(const Samples<T, N>& samples) {
    // Among a few values the first will do as a pivot: at most N times their share cancels.
    if (count == 0 && samples.present[0]) pivot = finite_or_zero(N > 4 ? Moments<T>::of(samples).pivot : samples.value[0]);
    int more = 0;
    T more_distances = 0, more_squares = 0;
#pragma unroll
    for (int k = 0; k < N; k++) {
      const T d = samples.present[k] ? samples.value[k] - pivot : 0;
      more += samples.present[k], more_distances += d, more_squares += d * d;
    }
    count += more, distances += more_distances, squares += more_squares;
    if (distances * distances > T(0.5) * count * squares) move_pivot();
  }

  NG_FUNCTION Moments<T> settled() const {
    const T offset = count > 0 ? distances * reciprocal(count) : 0;
    return {count, finite_or_zero(offset) == offset ? pivot : offset, offset, squares - offset * distances};
  }

  NG_FUNCTION void move_pivot() {
    const T moved = pivot + distances * reciprocal(count), by = moved - pivot, rest = distances - count * by;
    squares -= by * (distances + rest), distances = rest, pivot = moved;
  }
};

// The Euclidean length. Squares that would leave the range are taken again, of values scaled by UNIT^-level.
template <class T> struct alignas(2 * sizeof(T)) Length {
  static constexpr T UNIT = sizeof(T) == 4 ? 0x1p86 : 0x1p700, LARGE = sizeof(T) == 4 ? 0x1p40 : 0x1p300;
  T level = 0, squares = 0;  // the level is -1, 0 or 1

  NG_FUNCTION T result() const { return sqrt(squares) * power(level); }

  template <int N> NG_FUNCTION void add(const Samples<T, N>& samples) {
    const T total = squares + squares_of(samples, T(1));
    if (level == 0 && total > 1 / (LARGE * LARGE) && total < LARGE * LARGE) {
      squares = total;
      return;
    }
    T top = 0;
#pragma unroll
    for (int k = 0; k < N; k++) top = samples.present[k] ? maximum(top, abs(samples.value[k])) : top;
    const T own = top > LARGE ? 1 : top < 1 / LARGE ? -1 : 0, both = maximum(own, needed_level());
    *this = {both, squares_at(both) + squares_of(samples, power(-both))};
  }

  template <class Group> static NG_FUNCTION Length merge(const Group& group) {
    const T level = group.fold([](const Length& part) { return part.needed_level(); }, Greatest());
    return {level, group.fold([&](const Length& part) { return part.squares_at(level); }, Plus())};
  }

  static NG_FUNCTION T power(T level) { return level > 0 ? UNIT : level < 0 ? 1 / UNIT : 1; }
  NG_FUNCTION T needed_level() const { return squares == 0 ? -1 : level; }
  NG_FUNCTION T squares_at(T higher) const { return higher == level ? squares : higher == level + 1 ? squares * (1 / UNIT) * (1 / UNIT) : 0; }

  template <int N> static NG_FUNCTION T squares_of(const Samples<T, N>& samples, T scale) {
    T total = 0;
#pragma unroll
    for (int k = 0; k < N; k++) {
      const T v = samples.present[k] ? samples.value[k] * scale : 0;
      total += v * v;
    }
    return total;
  }
};

// A maximum, and a sum of exponentials that is kept relative to it as it grows.
template <class T> struct alignas(2 * sizeof(T)) Exponentials {
  T top = -infinity(), sum = 0;

  // The terms that count lie near the top, where rounding an exponent once more costs nothing.
  template <int N> NG_FUNCTION void add(const Samples<T, N>& exponents) {
    T padded[N], highest = top, more = 0;
#pragma unroll
    for (int k = 0; k < N; k++) highest = maximum(highest, padded[k] = exponents.present[k] ? exponents.value[k] : -infinity());
#pragma unroll
    for (int k = 0; k < N; k++) more += quick_exp(unfused_sub(padded[k], base_of(highest)));
    *this = {highest, sum * scale_to(highest) + more};
  }

  template <class Group> static NG_FUNCTION Exponentials merge(const Group& group) {
    const T top = group.fold([](const Exponentials& part) { return part.top; }, Greatest());
    return {top, group.fold([&](const Exponentials& part) { return part.sum * part.scale_to(top); }, Plus())};
  }

  // Terms of -inf are zeros, even before any other has come.
  static NG_FUNCTION T base_of(T top) { return top == -infinity() ? 0 : top; }
  NG_FUNCTION T scale_to(T higher) const { return exp(top - base_of(higher)); }
};

// The same, with a second sum in which each exponential has a weight.
template <class T> struct alignas(16) Weighted {
  Exponentials<T> mass;
  T total = 0;

  // Each is a weight and an exponent.
  template <int N> NG_FUNCTION void add(const Samples<Pair<T>, N>& terms) {
    T highest = mass.top;
    Pair<T> more = {0, 0};
#pragma unroll
    for (int k = 0; k < N; k++) highest = terms.present[k] ? maximum(highest, terms.value[k].b) : highest;
#pragma unroll
    for (int k = 0; k < N; k++) {
      const T share = exp_below_one(unfused_sub(terms.value[k].b, mass.base_of(highest)));
      if (terms.present[k]) more = more + Pair<T>{terms.value[k].a * share, share};
    }
    *this = of(highest, seen_from(highest) + more);
  }

  template <class Group> static NG_FUNCTION Weighted merge(const Group& group) {
    const T top = group.fold([](const Weighted& part) { return part.mass.top; }, Greatest());
    return of(top, group.fold([&](const Weighted& part) { return part.seen_from(top); }, Plus()));
  }

  static NG_FUNCTION Weighted of(T top, Pair<T> sums) { return {{top, sums.b}, sums.a}; }
  NG_FUNCTION Pair<T> seen_from(T higher) const { return {total * mass.scale_to(higher), mass.sum * mass.scale_to(higher)}; }
};

// Values weighed by exponentials, as under a softmax. Each counts from the largest, so no terms cancel.
template <class T> struct alignas(16) Weighed {
  Exponentials<T> mass;
  T peak = -infinity(), moment = 0;

  // Each is a value and an exponent.
  template <int N> NG_FUNCTION void add(const Samples<Pair<T>, N>& terms) {
    Pair<T> highest = {peak, mass.top}, more = {0, 0};
#pragma unroll
    for (int k = 0; k < N; k++)
      if (terms.present[k]) highest = {maximum(highest.a, terms.value[k].a), maximum(highest.b, terms.value[k].b)};
#pragma unroll
    for (int k = 0; k < N; k++) {
      const T weight = quick_exp(unfused_sub(terms.value[k].b, mass.base_of(highest.b)));
      if (terms.present[k]) more = more + Pair<T>{unfused_sub(terms.value[k].a, mass.base_of(highest.a)) * weight, weight};
    }
    *this = of(highest, seen_from(highest) + more);
  }

  template <class Group> static NG_FUNCTION Weighed merge(const Group& group) {
    const Pair<T> highest = {group.fold([](const Weighed& part) { return part.peak; }, Greatest()),
                             group.fold([](const Weighed& part) { return part.mass.top; }, Greatest())};
    return of(highest, group.fold([&](const Weighed& part) { return part.seen_from(highest); }, Plus()));
  }

  static NG_FUNCTION Weighed of(Pair<T> highest, Pair<T> sums) { return {{highest.b, sums.b}, highest.a, sums.a}; }

  // The moment and the sum, from a higher peak and top.
  NG_FUNCTION Pair<T> seen_from(Pair<T> highest) const {
    const T scale = mass.scale_to(highest.b), sum = mass.sum * scale;
    return {moment * scale + mul_or_zero(sum, peak - mass.base_of(highest.a)), sum};
  }
};

// The K greatest integers in falling order, by bitonic networks. K is a power of two.
template <class T, int K> struct alignas(16) Leaders {
  T key[K];

  NG_FUNCTION Leaders() {
#pragma unroll
    for (T& each : key) each = Greatest::identity<T>();
  }

  template <int N> NG_FUNCTION void add(const Samples<T, N>& samples) {
#pragma unroll
    for (int base = 0; base < N; base += K) {
      Leaders chunk;
#pragma unroll
      for (int k = 0; k < K; k++)
        if (base + k < N && samples.present[(base + k) % N]) chunk.key[k] = samples.value[(base + k) % N];
      chunk.template sort<K>();
      // The compiler knows when a state is new.
      *this = base == 0 && key[0] == Greatest::identity<T>() ? chunk : both(*this, chunk);
    }
  }

  template <class Group> static NG_FUNCTION Leaders merge(const Group& group) {
    return group.fold([](const Leaders& part) { return part; }, [](const Leaders& a, const Leaders& b) { return both(a, b); });
  }

  static NG_FUNCTION Leaders both(Leaders a, const Leaders& b) {
#pragma unroll
    for (int k = 0; k < K; k++) a.key[k] = maximum(a.key[k], b.key[K - 1 - k]);
    a.template finish<K / 2>();
    return a;
  }

  // Each run of LENGTH keys.
  template <int LENGTH> NG_FUNCTION void sort() {
    if constexpr (LENGTH > 1) sort<LENGTH / 2>(), order_pairs<LENGTH - 1>(), finish<LENGTH / 4>();
  }

  // Sorts each run of 2 * APART keys that only falls and then rises, or the other way round.
  template <int APART> NG_FUNCTION void finish() {
    if constexpr (APART > 0) order_pairs<APART>(), finish<APART / 2>();
  }

  // Those whose places differ in the bits of MASK.
  template <int MASK> NG_FUNCTION void order_pairs() {
#pragma unroll
    for (int k = 0; k < K; k++) {
      const T first = key[k], second = key[k ^ MASK];
      if (k < (k ^ MASK)) key[k] = maximum(first, second), key[k ^ MASK] = first ^ second ^ key[k];  // one comparison
    }
  }
};
template <class T> using Leaders4 = Leaders<T, 4>;
template <class T> using Leaders8 = Leaders<T, 8>;

}  // namespace ng
