"""Windows that stride, and other positions from which a gradient can work out its sources."""

import re

import numpy as np
import pytest

from normgen.binding.view import View
from normgen.ir.dtypes import DType
from normgen.runtime.inspection import vjp_passes
from normgen.schedule.lowering.context import LoweringOption
from tests.kernels import data
from tests.kernels.harness import cases, check, insist, load
from tests.runtime.recording import RecordingDevice

SCATTERS = "atomic|Table|scatter"
POOL = """op pool(x: [N, C, H, W], P: axis = 3, Q: axis = 3,
        I: axis = (size(H) + 1) // 2, J: axis = (size(W) + 1) // 2) -> y: [N, C, I, J] like_order(x) {
    near = x[H = 2 * index(I) + index(P) - 1, W = 2 * index(J) + index(Q) - 1 else -inf]
    chosen = i8(argmax(near, (P Q)))
    y = sum(where(index((P Q)) == chosen, near, 0), P, Q)
}"""


@cases(
    "window, stride, padding, axis",
    [(3, 2, 1, "I"), (2, 2, 0, "T"), (2, 3, 0, "I"), (7, 3, 4, "I")],
    [1, 2, 3, 4, 7],
    [2, 3, 4],
    [-1, 0, 1, 4],
    "IT",
)
def test_a_strided_convolution(device, window, stride, padding, axis):
    spec = f"""op strided(x: [N, T, C], w: [K, C], I: axis = size(T) // {stride}) -> y: [N, {axis}, C] {{
        y = sum(x[T = {stride} * index({axis}) + index(K) - {padding} else 0] * w, K) + 0 * size(I)
    }}"""
    check(device, spec, data.normal((2, 41, 8), "bf16"), data.normal((window, 8)))


@cases("lay_out", [data.dense, data.channels_last], [data.dense, data.channels_last, data.transposed])
def test_max_pooling(device, lay_out):
    check(device, POOL, lay_out(data.normal((2, 16, 9, 12), "bf16")))


def test_the_chosen_positions_lie_as_the_image_does():
    image = RecordingDevice(90).allocate(View(DType.BF16, (2, 16, 8, 8), (1024, 1, 128, 16)))
    views = vjp_passes(load(POOL), image)[0].job.views
    assert (views["saved.chosen"].dtype, views["saved.chosen"].strides) == (DType.I8, views["y"].strides)
    assert np.argmin(views["y"].strides) == 1


POSITIONS = [
    "index(I) // 2",
    "(index(I) + 1) // 3 - 1",
    "index(I) % 5",
    "(index(I) - 3) % 11 + 2",
    "(2 * index(I) + index(K) - 7) % 24",
    "(3 * index(I) + index(K)) // 2",
    "(index(I) // 2) ^ 1",
    "(20 - index(I)) // 4 % 3",
    "index(T) ^ 5",
    "(index(T) + index(K)) // 2",
    "index(I) // 100",
]


@pytest.mark.parametrize("position", POSITIONS)
def test_the_gradient_of_a_position_that_can_be_undone_is_a_gather(device, position):
    spec = f"""op moved(x: [N, T], w: [K], v: [I]) -> y: [N, {"I" if "(I)" in position else "T"}] {{
        y = sum(x[T = {position} else 0] * w, K) * sum(v, I)
    }}"""
    inputs = data.normal((7, 24)), data.normal(2), data.normal(12)
    check(device, spec, *inputs)
    assert not re.search(SCATTERS, gradient_code(device, spec, *inputs))


WINDOWS = {
    "short convolution": "y = silu(sum(x[H = index(H) + index(P) - 2 else 0] * w, P))",
    "shift": "y = x + (x[H = index(H) - 1 else 0] - x) * sum(w, P)",
    "blur of a norm": """n = (x - mean(x, N, H, W)) * rsqrt(var(x, N, H, W) + 0.1) * sum(w, P)
        y = mean(n[H = index(H) + index(P) - 1, W = index(W) + index(Q) - 1 else 0], P, Q) - n""",
    "upsampling": "y = x[H = index(H) // 2, W = (index(W) + 1) // 3] * sum(w, P) + x",
    "pool of a norm": """n = relu((x - mean(x, N, H, W)) * rsqrt(var(x, N, H, W) + 0.1) * sum(w, P))
        y = max(n[H = 2 * index(H) + index(P) - 1, W = 2 * index(W) + index(Q) - 1 else -1], P, Q)""",
    "least of neighbours": "y = min(x[W = index(W) + index(Q) - 1 else inf], Q) * sum(w, P)",
}


@cases(
    "name, height, width",
    [("short convolution", 13, 5), ("blur of a norm", 6, 7), ("pool of a norm", 9, 8), ("upsampling", 5, 9)],
    WINDOWS,
    [5, 8, 13],
    [1, 6, 9],
)
def test_strips_of_neighbours_end_with_the_image(device, monkeypatch, name, height, width):
    insist(monkeypatch, LoweringOption.STRIPS)
    spec = f"op strips(x: [N, C, H, W], w: [C, P], Q: axis = 3) -> y {{ {WINDOWS[name]} + 0 * size(Q) }}"
    x = data.channels_last(data.normal((2, 8, height, width), "bf16"))
    check(device, spec, x, data.normal((8, 3)))


@cases("size", [3, 5], [1, 2, 4, 6])
def test_ties_in_overlapping_windows_share_the_gradient(device, size):
    spec = f"""op tied(x: [N, H, W, C], P: axis = {size}, Q: axis = {size}) -> y {{
        y = max(x[H = index(H) + index(P) - 1, W = index(W) + index(Q) - 1 else -inf], P, Q)
    }}"""
    x = np.round(data.normal((2, 7, 6, 8)))
    x[0, 3, 3, :2] = np.nan, np.inf
    check(device, spec, x)


def test_the_gradient_of_pooling_finds_each_maximum_once():
    spec = POOL[: POOL.index("    chosen")] + "    y = max(near, P, Q) }"
    image = RecordingDevice(90).allocate(View(DType.BF16, (64, 64, 56, 56), (200704, 1, 3584, 64)))
    first, second = (kernel.source for kernel in vjp_passes(load(spec), image)[1].plan.kernels)
    assert "Max<" in first and "Max<" not in second and "ties" in second and "strip" in second


RESIZES = {
    "nearest": ("i64(floor(index(I) * size(H) / size(I)))", "index(J) * size(W) // size(J)"),
    "replicated": ("clamp(index(I) - 2, 0, size(H) - 1)", "clamp(index(J) - 3, 0, size(W) - 1)"),
    "reflected": ("size(H) - 1 - abs(size(H) - 1 - abs(index(I) - 2))", "abs(index(J) - 4)"),
    "linear": (
        "minimum(i64(floor(index(I) * 0.4)) + index(P), size(H) - 1)",
        "clamp(i64(floor(index(J) * 0.55 - 0.5)) + index(Q), 0, size(W) - 1)",
    ),
    "cropped": ("i64(floor(index(I) * 2.3)) - 3", "i64(round(index(J) * 0.3)) + index(Q) + 4"),
}


@cases("name, lay_out", [(name, data.dense) for name in RESIZES], RESIZES, [data.dense, data.channels_last])
@pytest.mark.parametrize("sides", [(17, 19), (25, 32)])
def test_the_gradient_of_a_resize_reads_a_range_of_sources(device, monkeypatch, name, lay_out, sides):
    rows, columns = RESIZES[name]
    spec = f"""op resized(x: [N, C, H, W], gate: [N, I, J], P: axis = 2, Q: axis = 2) -> y: [N, C, I, J] {{
        near = silu(x)[H = {rows}, W = {columns} else 0]
        y = sum(near * ((index(P) + index(I) % 3) * (index(Q) - 0.1 * index(J))), P, Q) * gate
    }}"""
    x, gate = lay_out(data.normal((2, 8, 9, 12), "bf16")), data.normal((2, *sides))
    insist(monkeypatch, LoweringOption.RANGES)
    check(device, spec, x, gate)
    assert "first_ptr" in gradient_code(device, spec, x, gate)


def gradient_code(device, spec, *inputs):
    kernels = vjp_passes(load(spec), *map(device.put, inputs), wrt=["x"])[1].plan.kernels
    return "".join(kernel.source for kernel in kernels)


@pytest.mark.parametrize(
    "at",
    [
        "I = index(J), J = index(I) + 1",
        "I = minimum(index(I) + 2, size(I) - 1), J = maximum(index(J) - 1, 0)",
        "J = maximum(index(J) + 1, 0)",
        "J = minimum(index(J) - 2, 1)",
    ],
)
def test_the_gradient_of_a_transposed_or_a_bounded_position_is_a_gather(device, at):
    spec = f"op f(x: [N, I, J, K]) -> y {{ y = softmax(x + 2 * x[{at} else 0], K) }}"
    x = data.normal((2, 7, 9, 16))
    check(device, spec, x)
    assert not re.search(SCATTERS, gradient_code(device, spec, x))


WIDE_WINDOW = "H = index(H) + index(P) - 2, W = 2 * index(W) + index(Q) - 3"
SEPARABLE = {
    "maximum": f"max(silu(x)[{WIDE_WINDOW} else -0.1], P, Q) + sum(a, P) + sum(b, Q)",
    "mean": f"mean(x[{WIDE_WINDOW} else 0], P, Q) + sum(a, P) + sum(b, Q)",
    "blur": f"sum(x[{WIDE_WINDOW} else 0] * a * b * index(P), P, Q)",
    "replicated": "sum(a * x[H = clamp(index(H) - index(P), 0, 4), W = (index(W) + index(Q)) % 3] * b, P, Q)",
}


@cases(
    "name, lay_out", [(name, data.dense) for name in SEPARABLE], SEPARABLE, [data.dense, data.channels_last]
)
def test_a_window_along_one_axis_at_a_time(device, monkeypatch, name, lay_out):
    insist(monkeypatch, LoweringOption.SEPARATED)
    spec = f"op apart(x: [N, C, H, W], a: [C, P], b: [Q]) -> y {{ y = {SEPARABLE[name]} }}"
    inputs = lay_out(data.normal((2, 8, 9, 11), "bf16")), data.normal((8, 5)), data.normal(6)
    check(device, spec, *inputs)
    assert len(vjp_passes(load(spec), *map(device.put, inputs))[0].plan.kernels) > 1


@pytest.mark.parametrize(
    "value",
    [f"sum(x[{WIDE_WINDOW} else 1] * a * b, P, Q)", f"sum(x[{WIDE_WINDOW} else 0] * exp(a * b), P, Q)"],
)
def test_a_window_that_is_no_product_stays_whole(device, monkeypatch, value):
    insist(monkeypatch, LoweringOption.SEPARATED)
    spec = f"op whole(x: [N, C, H, W], a: [C, P], b: [Q]) -> y {{ y = {value} }}"
    check(device, spec, data.normal((2, 8, 9, 11)), data.normal((8, 5)), data.normal(6), backward=False)


def test_strips_store_a_value_that_an_attempt_at_a_gather_left_unread(device, monkeypatch):
    insist(monkeypatch, LoweringOption.STRIPS)
    spec = """op f(x: [N, C, H, W], g: [N, H, W], a: [P], b: [Q]) -> y {
        near = silu(x)[H = index(H) + index(P) - 2, W = abs(index(W) + index(Q) - 3) else 0]
        y = softmax(sum(near * a * b, P, Q) + g, C)
    }"""
    check(device, spec, *map(data.normal, [(2, 8, 33, 40), (2, 33, 40), 5, 3]))


BOUNDED = [
    "clamp(2 * index(J) + index(P) - 9, 0, size(W) - 1)",
    "clamp(index(J) * 3 - index(P), 2, 30)",
    "maximum(minimum(2 * index(J) + index(P), 37), 11)",
    "minimum(maximum(index(J) + index(P), 20), 10)",
    "clamp(index(J) - 6, 0, 9)",
    "clamp(index(P) - index(J) + 12, 0, 15)",
    "clamp(index(J) + 100, 0, size(W) - 1)",
]
BOUNDED_SPEC = "op f(x: [C, W], w: [P], J: axis = 24) -> y: [C, J] {{ y = sum(x[W = {}] * w, P) }}"


@pytest.mark.parametrize("position", BOUNDED)
def test_a_window_that_stops_at_the_edges(device, position):
    check(device, BOUNDED_SPEC.format(position), data.normal((9, 48)), data.normal(12))


def test_its_gradient_is_a_gather():
    gpu = RecordingDevice(90)
    backward = vjp_passes(load(BOUNDED_SPEC.format(BOUNDED[0])), gpu.array(90_000, 48), gpu.array(12))[1]
    assert not any(re.search(SCATTERS, kernel.source) for kernel in backward.plan.kernels)


@pytest.mark.parametrize("scale", [1, 3e38])
def test_a_long_moving_average_in_strips(device, monkeypatch, scale):
    insist(monkeypatch, LoweringOption.STRIPS)
    spec = f"""op f(x: [T, D], K: axis = 25) -> y {{
        y = mean(x[T = clamp(index(T) + index(K) - 12, 0, size(T) - 1)], K)  # times {scale}
    }}"""
    x = data.array(np.random.default_rng(0).uniform(0.5, 1, (50, 8)) * scale)
    check(device, spec, x)
    assert "strip" in vjp_passes(load(spec), device.put(x))[0].plan.kernels[0].source
