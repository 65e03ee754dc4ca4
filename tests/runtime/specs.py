"""The ops that the runtime's tests call."""

import numpy as np

import normgen

TEXT = """
op scale(x: [..., D], weight: [D] = 1, factor = 2) -> y { y = x * weight * factor }

op add_norm(x: [..., D], residual: [..., D], weight: [D], eps = 1e-6) -> (y, h: like(residual)) {
    h = cast(x + residual, residual)
    y = h * rsqrt(mean(h * h, D) + eps) * weight
}

op centre(x: [N, (G K), ...], G = 2) -> y { y = x - mean(x, K, ...) }

op track(x: [N, C], level: [C], rate = 0.5) -> y {
    y = x * level
    level <- level + rate * sum(x, N)
}

op embed(table: [V, D], ids: int[...]) -> y: [..., D] { y = table[V = ids] }

op reverse(x: [N, D]) -> y { y = x[N = size(N) - 1 - index(N)] }

op swap(a: [N], b: [N]) -> (p, q) { p = b; q = a }

op quantize(x: [N, D]) -> (y: f8e4m3[N, D], top: f32[N, 1]) { y = x; top = max(x, D) }

op widen(x: f8e4m3[N]) -> y: f32[N] { y = x * 2 }

op drop(x: [N], seed: int, p = 0.5) -> y { y = dropout(x, p, seed) }
"""

ops = normgen.loads(TEXT)


def numbers(*shape: int, dtype=np.float32, seed: int = 0) -> np.ndarray:
    """Small integers, so that sums and products are exact."""
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(dtype)
