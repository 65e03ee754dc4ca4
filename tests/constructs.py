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

build store(k: f32[?, 8], slot: i32)
build exchange(k: f32[?, 8], slot: i32)
build centred(x: f32[?, 8], batch: i32)
build running(x: f32[?, 12])
build top(x: f32[?, 12])
build pooled(x: f32[?, 12])
build pixels(image: f32[?, 4], at: i32)
build pack(x: f32[?, 16])
build unpack(q: f4e2m1[?, 16], scale: f8e8m0[?, 4], weight: f32)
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
    return [normal(rows, 12)], {}
