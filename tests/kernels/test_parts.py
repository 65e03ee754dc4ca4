"""`split`, `concat`, derived axes, memory orders and short windows, on each way that they are lowered."""

import numpy as np
import pytest

import normgen
from normgen import pipeline
from normgen.schedule.lowering.context import LoweringOption
from normgen.schedule.lowering.lower import lower
from tests.kernels import data
from tests.kernels.harness import cases, check, insist, load, run

ROTARY = """use std
op rotary(x: [T, H, D], cos: [T, F], weight: [D]) -> y {
    a, b, rest = split(rms(x, D) * weight, D = F + F + U)
    y = concat(a * cos - b, b * cos + a, rest, D = F + F + U)
}"""
JOINED = """use std
op joined(text: [B, S, D], image: [B, T, D], weight: [D]) -> y: [B, L, D] {
    y = standardize(concat(text, image, L = S + T), D) * weight
}"""
SKIP = """use std
op skip(x: [N, A, ...], other: [N, B, ...], weight: [(G K)], G = 4) -> y: [N, (G K), ...] like_order(x) {
    y = silu(standardize(concat(x, other, (G K) = A + B), K, ...) * weight)
}"""
GATED = "op gated(x: [..., D]) -> y: [..., F] { a, b = split(x, D = F + F); y = silu(a) * b }"
PADDED = """op padded(x: [N, H, W], P: axis = 2) -> y: [N, I, J] {
    y = concat(-1, concat(0, x, 0, J = P + W + 1), I = 1 + H)
}"""
WAYS = [LoweringOption.PLAIN, LoweringOption.SLICED]


@pytest.fixture
def lowered(monkeypatch):
    return lambda way: monkeypatch.setattr(pipeline, "lowerings", lambda *job: iter([lower(*job, way)]))


def anew(spec, way):
    """An op with no plans yet."""
    return f"{spec}\n# {way}"


@cases(
    "way, width, half, lay_out",
    [(way, *sizes) for way in WAYS for sizes in [(64, 16, data.dense), (21, 3, data.shifted)]],
    WAYS,
    [64, 80, 21],
    [0, 1, 8, 10],
    [data.dense, data.transposed, data.flipped, data.every_second],
)
def test_parts_of_a_row(device, lowered, way, width, half, lay_out):
    lowered(way)
    inputs = data.normal((9, 3, width), "bf16"), data.normal((9, half)), data.normal(width)
    check(device, anew(ROTARY, way), *map(lay_out, inputs))


@cases(
    "way, text, image", [(WAYS[0], 3, 20), (WAYS[1], 5, 70), (WAYS[1], 0, 4)], WAYS, [0, 1, 77], [0, 1, 130]
)
def test_joined_sequences(device, lowered, way, text, image):
    lowered(way)
    check(device, anew(JOINED, way), data.normal((2, text, 48)), data.normal((2, image, 48)), data.normal(48))


@cases("way, lay_out", [(WAYS[1], data.channels_last)], WAYS, [data.dense, data.channels_last])
def test_joined_channels_in_groups(device, lowered, way, lay_out):
    lowered(way)
    images = (lay_out(data.normal((2, channels, 5, 6), "f16")) for channels in (16, 24))
    check(device, anew(SKIP, way), *images, data.normal(40))


@pytest.mark.parametrize("way", WAYS)
def test_padding(device, lowered, way):
    lowered(way)
    x = data.normal((2, 3, 5))
    (y,) = check(device, anew(PADDED, way), x).outputs
    np.testing.assert_array_equal(y[:, 1:], np.pad(x, [(0, 0), (0, 0), (2, 1)]))
    assert (y[:, 0] == -1).all()


@cases("width", [48, 7], [1, 2, 4, 130])
def test_halves(device, width):
    check(device, GATED, data.normal((3, 5, 2 * width), "bf16"))


@pytest.mark.parametrize("way", WAYS)
def test_in_place(device, lowered, way):
    lowered(way)
    spec = anew("op swap(x: [N, D]) -> y { a, b = split(x, D = F + F); y = concat(b, a, D = F + F) }", way)
    x = data.normal((70, 4096))
    array = device.put(x)
    load(spec)(array, out=array)
    np.testing.assert_array_equal(device.get(array), np.roll(x, 2048, 1))


def test_integers_and_conditions_keep_their_kind(device):
    spec = """op kinds(x: int[T]) -> (y: i64[L], z: bool[L]) {
        y = concat(x, -1, L = T + 1); z = not concat(x > 0, x[T = 0] < 0, L = T + 1)
    }"""
    y, z = run(device, spec, np.array([2**62 + 1, -5]))
    assert (y.tolist(), z.tolist()) == ([2**62 + 1, -5, -1], [False, True, True])


@cases("length, taps, lay_out", [(64, 4, data.dense)], [1, 37, 256], [2, 4, 9], [data.dense, data.transposed])
def test_a_short_window_tap_by_tap(device, monkeypatch, length, taps, lay_out):
    insist(monkeypatch, LoweringOption.TAPS)
    spec = anew(normgen.std.causal_conv_silu.__doc__, "taps")
    check(device, spec, lay_out(data.normal((3, 8, length), "bf16")), data.normal((8, taps)), data.normal(8))


@pytest.mark.parametrize(
    ("declared", "lay_out", "outermost_first"),
    [
        ("", data.channels_last, [0, 2, 3, 1]),
        ("contiguous", data.channels_last, [0, 1, 2, 3]),
        ("channels_last", data.dense, [0, 2, 3, 1]),
        ("order(W, N, (G K), H)", data.dense, [3, 0, 1, 2]),
        ("like_order(other)", data.dense, [3, 2, 1, 0]),
    ],
)
def test_the_memory_order_of_an_output(device, declared, lay_out, outermost_first):
    spec = f"op lay(x: [N, (G K), H, W], other: [A, B, C, D], G = 2) -> y: like(x) {declared} {{ y = x + 1 }}"
    x, other = data.normal((2, 6, 4, 5)), data.permuted(data.normal((2, 2, 2, 2)), [3, 2, 1, 0])
    y = load(spec)(device.put(lay_out(x)), device.put(other))
    assert np.argsort(device.get(y).strides)[::-1].tolist() == outermost_first
    np.testing.assert_array_equal(device.get(y), x + 1)
