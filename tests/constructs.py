"""One small op for each construct that the norms do not use, for the tests of every way to call an op."""

import numpy as np
from ml_dtypes import float8_e8m0fnu

import normgen

SPEC = """
use std

op store(k: [T, D], slot: int[T], cache: [S, D]) { cache[S = slot else skip] <- rms(k, D) }
op exchange(k: [T, D], slot: int[T], cache: [S, D]) -> y {
    y = k * cache[S = slot else 1]
    cache[S = slot else skip] <- k
}
op centred(x: [N, C], batch: int[N], G: axis) -> (y, peak: [G, C]) {
    y = x - mean(x, N, G = batch)[G = batch]
    peak = maximum(max(x, N, G = batch), -9)
}
op running(x: [N, T]) -> y { y = sin(cumsum(x, T)) }
op top(x: [N, E], K: axis = 3) -> (values: [N, K], at: i32[N, K]) {
    at = argtop(x, E, K)
    values = x[E = at]
}
op pooled(x: [N, T], K: axis = 3) -> y { y = mean(x[T = index(T) + index(K) - size(K) // 2 else 0], K) }
op pixels(image: [H, W], at: int[P]) -> y: [P] { y = image[H = at >> 2, W = at & 3 else 0] }
op pack(x: [N, (B K)], K = 4) -> (q: f4e2m1[N, (B K)], scale: f8e8m0[N, B]) {
    scale = f8e8m0(max(abs(x), K) / 6)
    q = x / scale
}
op unpack(q: f4e2m1[N, (B K)], scale: f8e8m0[N, B], weight: [(B K)]) -> y: f32[N, (B K)] {
    y = q * scale * weight
}
op turned(x: [N, D], angle: [N, F]) -> y {
    a, b, rest = split(x, D = F + F + U)
    y = concat(a * cos(angle) - b * sin(angle), b * cos(angle) + a * sin(angle), rest, D = F + F + U)
}
op joined(text: [S, D], image: [T, D], weight: [D]) -> y: [L, D] order(D, L) {
    y = rms(concat(text, 1, image, L = S + 1 + T), D) * weight
}
op shrunk(x: [N, H], P: axis = 3, I: axis = (size(H) - P) // 2 + 1) -> y: [N, I] like_order(x) {
    y = max(x[H = 2 * index(I) + index(P)], P)
}
op grouped(x: [N, G, E], K: axis = 2) -> (y, best: [N, K]) {
    y = cumsum(x, (E G))
    best = x[(G E) = argtop(x, (G E), K)]
}
op products(x: [N, T], batch: int[N], G: axis) -> (y, z: [G, T]) {
    y = cumprod(x, T) + cummax(x + index(T) / 8, T) * cummin(x - index(T) / 8, T) + prod(x, N)
    z = prod(x, N, G = batch)
}
op recurrent(gate: [N, T], x: [N, T]) -> y { y = linear_scan(sigmoid(gate), x, T) }
op angles(x: [N, T], seed: int) -> y {
    y = atan2(x, x * x - 1) + tan(atan(x) / 2) * pi + (uniform(seed, N, T) < 2)
}

build store(k: f32[?, 8], slot: i32)
build exchange(k: f32[?, 8], slot: i32)
build centred(x: f32[?, 8], batch: i32)
build running(x: f32[?, 12])
build top(x: f32[?, 12])
build pooled(x: f32[?, 12])
build pixels(image: f32[?, 4], at: i32)
build pack(x: f32[?, 16])
build unpack(q: f4e2m1[?, 16], scale: f8e8m0[?, 4], weight: f32)
build turned(x: f32[?, 12], angle: f32[?, 4])
build joined(text: f32[?, 8])
build shrunk(x: f32[?, 12])
build grouped(x: f32[?, 3, 4])
build products(x: f32[?, 6], batch: i32)
build recurrent(gate: f32[?, 12])
build angles(x: f32[?, 12])
"""
OPS = normgen.loads(SPEC)


def arguments(name: str, rows: int = 5) -> tuple[list[np.ndarray], dict[str, int]]:
    """The inputs and keywords of a call that fits the op's `build` line."""
    random = np.random.default_rng(rows)

    def normal(*shape):
        return random.standard_normal(shape, np.float32)

    def integers(limit, *shape):
        return random.integers(limit, size=shape, dtype=np.int32)

    match name:
        case "store" | "exchange":
            slots = np.array([-1, *random.permutation(2 * rows)[1:rows]], np.int32)
            return [normal(rows, 8), slots, normal(2 * rows, 8)], {}
        case "centred":
            return [normal(3 * rows, 8), integers(rows - 1, 3 * rows)], {"G": rows}  # the last is empty
        case "pixels":
            return [normal(rows, 4), integers(5 * rows, 4 * rows)], {}
        case "pack":
            return [normal(rows, 16)], {}
        case "unpack":
            scale = np.exp2(integers(6, rows, 4) - 3).astype(float8_e8m0fnu)
            return [integers(256, rows, 8).astype(np.uint8), scale, normal(16)], {}
        case "turned":
            return [normal(rows, 12), normal(rows, 4)], {}
        case "joined":
            return [normal(rows, 8), normal(2 * rows, 8), normal(8)], {}
        case "grouped":
            return [normal(rows, 3, 4)], {}
        case "products":
            x = normal(rows, 6)
            x[0, 1] = x[1, 1] = x[1, 3] = 0  # one zero and two, along each axis
            return [x, integers(2, rows)], {"G": 3}
        case "recurrent":
            return [normal(rows, 12), normal(rows, 12)], {}
        case "angles":
            return [normal(rows, 12)], {"seed": 3}
    return [normal(rows, 12)], {}
