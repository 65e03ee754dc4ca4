"""Formulas whose natural spelling must keep whole vectors, and a block's prefetch for a later one."""

import re

import numpy as np
import pytest

import normgen
from normgen.codegen import lookahead as emitter
from normgen.ir.dtypes import DType
from normgen.runtime.inspection import call_pass, vjp_passes
from normgen.schedule.search import lookahead
from tests.kernels import data
from tests.kernels.harness import cases, check, load
from tests.runtime.recording import RecordingDevice

# Each has the shapes of a small call, and of a large one.
FORMULAS = {
    "a join of two ranks": (
        "op f(a: [H, S, D], b: [S, M]) -> y: [S, E] { y = concat(a, tanh(b), E = (H D) + M) }",
        [(3, 5, 16), (5, 40)],
        [(24, 4608, 128), (4608, 12288)],
    ),
    "a square's other side": (
        "op f(x: [N, I, J], c: [N, I]) -> y { y = softmax(x + c - c[I = index(J)], J) }",
        [(2, 24, 24), (2, 24)],
        [(32, 1024, 1024), (32, 1024)],
    ),
    "a square and its transpose": (
        "op f(x: [N, I, J]) -> y { y = x * x[I = index(J), J = index(I)] }",
        [(2, 40, 40)],
        [(600, 256, 256)],
    ),
    "a crop": (
        "op f(x: [T, W], J: axis = size(W) - 8) -> y: [T, J] { y = x[W = index(J) + 3] }",
        [(9, 48)],
        [(8192, 4096)],
    ),
    "repeated channels": (
        """op f(x: [C, T], z: [O, R, T]) -> y: like(z) {
            y = z * x[C = (index(O) * size(R) + index(R)) // (size(O, R) // size(C))]
        }""",
        [(3, 16), (6, 2, 16)],
        [(128, 65536), (256, 2, 65536)],
    ),
}


def sources(spec, shapes):
    gpu = RecordingDevice(90)
    passes = vjp_passes(load(spec), *(gpu.array(*shape, dtype=DType.BF16) for shape in shapes))
    return ["\n".join(kernel.source for kernel in each.plan.kernels) for each in passes]


@cases("name, dtype", [(name, "bf16") for name in FORMULAS], FORMULAS, ["f32", "f64"])
def test_against_the_reference(device, name, dtype):
    spec, shapes, _ = FORMULAS[name]
    check(device, spec, *(data.normal(shape, dtype) for shape in shapes))


@pytest.mark.parametrize("name", FORMULAS)
def test_no_stream_is_read_or_written_by_the_element(name):
    spec, _, shapes = FORMULAS[name]
    forward, backward = sources(spec, shapes)
    assert not re.search(r"load_element|store_one\(y", forward)
    assert not re.search(r"atomic|Adder|first_ptr", backward)


def test_a_vector_that_would_pass_the_end_of_a_shorter_side_is_reported(device):
    spec = FORMULAS["a square's other side"][0]
    with pytest.raises(IndexError):
        load(spec)(device.put(data.normal((2, 16, 24))), device.put(data.normal((2, 16))))
        normgen.synchronize()


@pytest.mark.parametrize("shape", [(2, 75, 2, 32), (3, 16, 2, 21), (1, 6, 2, 64)])
def test_a_transpose_of_an_odd_side(device, shape):
    spec = "op f(x: [B, T, P, C]) -> y: [B, C, T] contiguous { y = x[P = 0] * sigmoid(x[P = 1]) }"
    check(device, spec, data.normal(shape, "bf16"))


@pytest.mark.parametrize("shift", ["+ size(H) - 1", "+ 2 - 5", "- 3 * size(H) - 2", "+ 40"])
def test_a_roll_of_any_spelling_is_rolled_back(device, shift):
    spec = f"op f(x: [H, D]) -> y {{ y = x * x[H = (index(H) {shift}) % size(H)] }}"
    check(device, spec, data.normal((11, 8)))
    assert not re.search(r"atomic|Adder|first_ptr", sources(spec, [(3000, 64)])[1])


NORM = "op f(x: [T, D]) -> y { y = x * rsqrt(mean(x ** 6, D)) + x * rsqrt(mean(x ** 4, D)) }"
UP = "op f(x: [N, H, C], I: axis = 2 * size(H)) -> y: [N, I, C] { y = x[H = i64(index(I) * 0.49)] }"


@pytest.mark.parametrize("spec, shape", [(NORM, (301, 520)), (UP, (3, 333, 24))])
def test_a_prefetch_stays_inside_its_tensor(device, monkeypatch, spec, shape):
    for module in lookahead, emitter:
        monkeypatch.setattr(module, "LOOKAHEAD_BYTES", 22_000)
    monkeypatch.setattr(lookahead, "_SHARES", range(2**20))
    monkeypatch.setattr(lookahead, "_PLENTY", np.inf)
    spec, x = f"{spec}  # planned anew", data.normal(shape, "bf16")
    check(device, spec, x)
    called = call_pass(load(spec), device.put(x))
    assert ("prefetch_share" in called.plan.kernels[-1].source) == called.target.trusts_l2


@pytest.mark.parametrize(
    "read, prefetches",
    [("x", True), ("x[T = size(T) - 1 - index(T)]", False), ("x[T = index(T) // 2]", True)],
)
def test_only_a_tensor_that_the_grid_goes_through_in_order_is_prefetched(read, prefetches):
    spec = f"op f(x: [T, D], w: [D], b: [D]) -> y {{ v = {read}; y = (v - mean(v, D)) * w + b }}"
    assert ("prefetch_share" in sources(spec, [(4096, 8192), (8192,), (8192,)])[0]) == prefetches


# Along the contiguous dim, of 48 elements, for 24 results. `P` has 3 places, and `U` has a size of any batch.
PATTERNS = [
    "2 * index(J) + index(P) - 1",
    "index(J) // 2",
    "(index(J) + 1) // 2 - index(P)",
    "index(J) // 16 + 8 * index(P)",
    "47 - index(J) - index(P)",
    "(2 * index(J)) ^ 5",
    "(index(J) + 40) % 48",
    "(index(J) + 41) % 48",
    "index(J) % 4 + 4 * index(U)",
    "index(J) + 16 * index(P)",
    "3 * index(J) - 11",
    "(index(J) + 8 * index(P)) % size(U)",
    "index(J) + index(U)",
    "-index(J) * 2 + 8 * size(U) // 2",
]


@cases("position, dtype", [(at, "bf16") for at in PATTERNS], PATTERNS, ["f32", "f64"])
def test_a_pattern_of_positions(device, position, dtype):
    spec = f"""op f(x: [U, W], w: [P], J: axis = 24) -> (y: [U, J], top: [U, J]) {{
        y = sum(x[W = {position} else 0] * w, P)
        top = max(x[W = {position} else -inf] + w, P)
    }}"""
    check(device, spec, data.normal((16, 48), dtype), data.normal(3, dtype))


def test_a_pattern_over_two_dims_as_one(device):
    spec = "op f(x: [N, H, W], T: axis = 56) -> y: [N, T] { y = x[(H W) = index(T) + 8] }"
    check(device, spec, data.padded(data.normal((5, 4, 16), "bf16")))


@pytest.mark.parametrize("position", PATTERNS[:5])
def test_a_pattern_is_read_in_whole_pieces(position):
    spec = (
        f"op f(x: [U, W], w: [P], J: axis = 24) -> y: [U, J] {{ y = sum(x[W = {position} else 0] * w, P) }}"
    )
    assert not re.search(r"x\w*(\[\w+\])*\.load_element", sources(spec, [(1 << 20, 48), (3,)])[0])


@pytest.mark.parametrize(
    "scan", ["cumsum(x[T = back], T)", "cummax(x[T = back], T)", "linear_scan(0.9, x[T = back], T)"]
)
def test_a_scan_between_two_flips_runs_from_the_end(device, scan):
    spec = f"op f(x: [B, T]) -> y {{ back = size(T) - 1 - index(T); y = {scan}[T = back] }}"
    x = data.normal((5, 300))
    check(device, spec, x)
    assert len(call_pass(load(spec), device.put(x)).plan.kernels) == 1
