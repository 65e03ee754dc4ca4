"""One small call for each form of each schedule family, on the schedules of real GPUs."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

import normgen
from normgen import frontend
from normgen.runtime.inspection import with_knobs
from tests.kernels import specs
from tests.kernels.data import channels_last, dense, indices, normal, positive

CHANNEL_NORM = "norm channel_norm { kind: layer; axes: [1] }"
GATHER_ROWS = "op pick_rows(x: [A, K, B], i: int[A, J, B]) -> y: [A, J, B] { y = x[K = i] }"
BAG = (
    "op bag(table: [V, D], ids: int[T, K], gates: [T, K]) -> y: [T, D] { y = sum(table[V = ids] * gates, K) }"
)
MIX = "op mix(x: [L, T, D]) -> y: [T, D] { y = sum(x * rsqrt(mean(x * x, D) + 1e-5), L) }"
CENTRE = "op centre(x: [A, B], w: [B]) -> y { y = (x - mean(x, A) - mean(x, B)) * w }"
CROSS_ENTROPY = """op cross_entropy(x: [T, V], labels: int[T]) -> y: [T] {
    y = max(x, V) + log(sum(exp(x - max(x, V)), V)) - x[V = labels]
}"""
BOTH_NORMS = """op both(q: [T, H, D], k: [T, G, D]) -> (a: [T, H, D], b: [T, G, D]) {
    a = q * rsqrt(mean(q * q, D))
    b = k * rsqrt(mean(k * k, D))
}"""
MIRROR = "op mirror(x: [T, D]) -> y { y = x * x[D = size(D) - 1 - index(D)] }"
POOLED_NORM = """op pooled(x: [N, C], ids: int[N], G: axis) -> y {
    y = (x - max(x, N, G = ids)[G = ids]) * rsqrt(var(x, N, G = ids) + 0.1)[G = ids]
}"""
POOLED_SCORES = """op scored(x: [N, C], ids: int[N], G: axis) -> y {
    w = exp(mean(x, C))
    y = x * w / sum(w, N, G = ids)[G = ids]
}"""
MODULATED = """op modulated(x: [N, C], ids: int[N], w: [E, C]) -> y {
    y = x * rsqrt(mean(x * x, C)) * w[E = ids]
}"""
RUNNING = "op running(x: [A, T, C]) -> y { y = cumsum(x, T) }"
RECURRENCE = "op recurrence(a: [A, T, C], x: [A, T, C]) -> y { y = linear_scan(sigmoid(a), x, T) }"
TRANSPOSING = "op transposing(x: [C, T]) -> y: [(T C)] { y = x * rsqrt(mean(x * x, C)) }"
ENTROPY = "op entropy(x: [T, V]) -> y: [T] { y = -sum(softmax(x, V) * log_softmax(x, V), V) }"
CAUSAL = "op causal(x: [C, T], w: [K]) -> y { y = sum(x[T = index(T) + index(K) - 3 else 0] * w, K) }"
POOL = """op pool(x: [N, H, W, C], P: axis = 3, Q: axis = 3) -> y {
    y = max(x[H = index(H) + index(P) - 1, W = index(W) + index(Q) - 1 else -inf], P, Q)
}"""
RESIZE = """op resize(x: [N, H, C], I: axis = 150, P: axis = 2) -> y: [N, I, C] {
    y = sum(x[H = minimum(i64(index(I) * 0.21) + index(P), size(H) - 1)] * (index(P) + 0.3), P)
}"""
HALVE = """op halve(x: [C, W], P: axis = 3, J: axis = size(W) // 2) -> y: [C, J] {
    y = mean(x[W = 2 * index(J) + index(P) - 1 else 0], P)
}"""
WEIGHTS = "op weights(x: [T, S]) -> y { y = x * exp(-cumsum(x * x, S)[S = index(S) - 1 else 0]) }"
BEST = "op best(x: [T, E], K: axis = 4) -> y: [T, K] { y = softmax(x[E = argtop(x, E, K)], K) }"
STORE_CODES = """op store(x: [T, D], cache: f4e2m1[S, D]) -> y {
    y = x * rsqrt(mean(x * x, D))
    cache[S = 2 * index(T)] <- y
}"""

Inputs = Callable[[], list[np.ndarray]]


@dataclass(frozen=True)
class Form:
    spec: str
    inputs: Inputs
    # Regular expressions that the source of a kernel of that pass must hold, or the form is not reached.
    forward: str
    backward: str
    keywords: dict = field(default_factory=dict)
    plain: bool = True  # or the cheapest plan, which at these sizes is seldom a family's usual one
    branched: bool = False  # for sorted ids, as it is at larger sizes

    def operator(self) -> normgen.Operator:
        """A new one, which has planned and loaded nothing."""
        (name,) = frontend.check(self.spec)
        knobs = {"plain": int(self.plain), "branched": int(self.branched)}
        return with_knobs(getattr(normgen.loads(self.spec), name), knobs, knobs)


def _rows(rows: int, width: int) -> Inputs:
    return lambda: [normal((rows, width), "bf16"), normal(width, "bf16"), normal(width, "bf16")]


def _images(*shape: int, lay_out=dense, state: bool = False) -> Inputs:
    vectors = [normal, normal, normal, positive] if state else [normal, normal]
    return lambda: [lay_out(normal(shape, "f16")), *(make(shape[1]) for make in vectors)]


def _tensors(*shapes: tuple[int, ...]) -> Inputs:
    return lambda: [normal(shape, "bf16") for shape in shapes]


def _gather(source: tuple[int, ...], index: tuple[int, ...], stop: int, dtype: str = "f32") -> Inputs:
    return lambda: [normal(source, dtype), indices(index, stop)]


def _segmented(rows: int, width: int, segments: int, order=np.sort) -> Inputs:
    return lambda: [normal((rows, width), "bf16"), order(indices(rows, segments))]


def _branched(spec: str, rows: int, width: int, segments: int, found: str, order=np.sort) -> Form:
    inputs = _segmented(rows, width, segments, order)
    return Form(spec, inputs, found, found, {"G": segments}, plain=False, branched=True)


_ROW, _GATHER, _GENERAL = "Row family", "Gather family", "General family"
_IN_A_WARP = r"(?s)Row family.*merge_threads<THREADS, 1, \d+>"
_IN_A_BLOCK = r"(?s)Row family.*merge_threads<THREADS, 1, \d+, 32, "
_NEIGHBOURS = r"(?s)Row family.*int\(threadIdx.x / \d+\) % VECTOR_WIDTH"
_LONG = "Row family|Team family"
_SOLO = r"Team family(?!.*in teams)"
_MANY_BLOCKS = r"Team family.*in teams"

FORMS = {
    "row in a warp": Form(specs.LAYER_NORM, _rows(1500, 64), _IN_A_WARP, _IN_A_WARP),
    "row in a block": Form(specs.LAYER_NORM, _rows(41, 4096), _IN_A_BLOCK, _IN_A_BLOCK),
    "row in a cluster": Form(specs.LAYER_NORM, _rows(35, 32768), _LONG, "Row family.*in (clusters|teams)"),
    "row in a team": Form(specs.LAYER_NORM, _rows(3, 131072), _LONG, "Row family.*in teams"),
    "row of odd width": Form(specs.LAYER_NORM, _rows(101, 1001), "Row family.* x 8 ", "Row family.* x 8 "),
    "neighbouring rows of odd width": Form(
        "op f(x: [N, T]) -> y { y = softmax(x, T) }", _tensors((301, 197)), _NEIGHBOURS, _NEIGHBOURS
    ),
    "row across channels": Form(CHANNEL_NORM, _images(3, 96, 20, 20), _ROW, _ROW),
    "row to fp8": Form(specs.RMS_NORM_FP8, lambda: _rows(37, 1024)()[:2], _ROW, _GENERAL),
    "team solo": Form(specs.BATCH_NORM, _images(10, 16, 7, 7, state=True), _SOLO, _SOLO),
    "team solo, channels last": Form(
        specs.GROUP_NORM, _images(2, 40, 16, 16, lay_out=channels_last), _SOLO, _SOLO, {"groups": 4}
    ),
    "team of many blocks": Form(
        specs.BATCH_NORM, _images(6, 3, 128, 128, state=True), _MANY_BLOCKS, _MANY_BLOCKS
    ),
    "team of many blocks, channels last": Form(
        specs.BATCH_NORM,
        _images(3, 64, 48, 48, lay_out=channels_last, state=True),
        _MANY_BLOCKS,
        _MANY_BLOCKS,
    ),
    "gather along rows": Form(specs.GATHER_LAST, _gather((130, 256), (130, 200), 256), _GATHER, _GATHER),
    "gather across rows": Form(GATHER_ROWS, _gather((20, 64, 64), (20, 70, 64), 64), _GATHER, _GATHER),
    "general with atomics": Form(specs.EMBED, _gather((50, 64), (300,), 50), _GENERAL, r"scatter\.cuh"),
    # Few ids, so that some buckets overflow.
    "general with buckets": Form(
        specs.EMBED, _gather((16384, 256), (600,), 150, "bf16"), _GENERAL, "bucket", plain=False
    ),
    "copies of a small table": Form(
        specs.EMBED, _gather((5, 1), (50_001,), 5), "family", r"(?s)Gather family.*copy", plain=False
    ),
    "general in integers": Form(
        specs.EMBED, _gather((50, 64), (300,), 50), _GENERAL, "atomic_max", {"deterministic": True}
    ),
    "loop over gathered rows": Form(
        BAG,
        lambda: [normal((900, 256), "bf16"), indices((4100, 8), 900), normal((4100, 8), "bf16")],
        "General family.*for all of K",
        r"scatter\.cuh",
        plain=False,
    ),
    "loop with merges": Form(MIX, _tensors((6, 2100, 512)), "Row family.*for all of L", _ROW, plain=False),
    "sums": Form(CENTRE, _tensors((1500, 1024), (1024,)), "(Sums|Team) family", "Sums family", plain=False),
    "exponentials of odd width": Form(
        CROSS_ENTROPY,
        lambda: [normal((600, 5001), "bf16"), indices(600, 5001)],
        "(?s)Exponentials.*load_within",
        "(?s)General family.*store_within",
        plain=False,
    ),
    "transposed stores": Form(
        specs.RMS_NORM,
        lambda: [normal((20_008, 3)), normal(3)],
        "TransposedStore",
        "Team family",
        plain=False,
    ),
    "shared launch": Form(
        BOTH_NORMS, _tensors((9, 8, 128), (9, 2, 128)), "Beside it", "Beside it", plain=False
    ),
    "gathers within a row": Form(MIRROR, _tensors((300, 96)), "All of a row", "All of a row", plain=False),
    "runs of wide rows": Form(POOLED_NORM, _segmented(3001, 128, 9), "Runs family", "Runs family", {"G": 9}),
    "runs of short rows": Form(POOLED_NORM, _segmented(9001, 3, 90), "add_rows", "add_rows", {"G": 90}),
    "rows that add up a table's gradient": Form(
        MODULATED, lambda: [*_segmented(3001, 1024, 40)(), normal((40, 1024))], _ROW, "finish_all"
    ),
    "owners in a block": _branched(POOLED_NORM, 3001, 128, 9, "Owners family.*deep"),
    "owners in a warp": _branched(POOLED_NORM, 90_001, 8, 9000, r"steps_in_warp<\d>"),
    "owners that merge in each step": _branched(POOLED_SCORES, 1001, 96, 200, "Owners family"),
    "runs in place of owners": _branched(POOLED_NORM, 40_001, 256, 900, "(?s)Runs family.*in_turns", dense),
    "running sums along rows": Form(RUNNING, _tensors((5, 20_001, 1)), "Scan family", "Scan family"),
    "running sums down columns": Form(RUNNING, _tensors((3, 701, 40)), "Scan family", "Scan family"),
    "recurrence down columns": Form(
        RECURRENCE, _tensors((4, 701, 264), (4, 701, 264)), "Scan family", "Scan family"
    ),
    "row that transposes": Form(
        TRANSPOSING, _tensors((64, 2056)), "Row family.* 8 x 4", "family", plain=False
    ),
    "sums under a softmax": Form(ENTROPY, _tensors((40, 70_000)), "Weighed", "family", plain=False),
    "taps of a window": Form(CAUSAL, _tensors((70, 4096), (4,)), "ng::across", "family", plain=False),
    "strips and ties": Form(POOL, _tensors((9, 45, 37, 64)), "family", "(?s)ties.*strip", plain=False),
    "ranges of sources": Form(RESIZE, _tensors((60, 33, 256)), "family", "first_ptr", plain=False),
    "strided windows": Form(HALVE, _tensors((9000, 112)), "ng::across", "family", plain=False),
    "scans in one kernel": Form(WEIGHTS, _tensors((3001, 96)), "Scan family", "Scan family", plain=False),
    "the best of a row": Form(BEST, lambda: [normal((301, 160))], "Leaders4", "family", plain=False),
    "4-bit rows into a cache": Form(
        STORE_CODES, lambda: [normal((41, 96), "bf16"), np.zeros((90, 48), np.uint8)], "f4e2m1", _ROW
    ),
}
