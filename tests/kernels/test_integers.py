"""Integers stay exact through every function whose result is whole."""

import numpy as np
import pytest

from tests.kernels import data
from tests.kernels.harness import cases, check, load, run

LARGE = np.array([17_000_001, -(2**53) - 1, 2**62 + 1, 0, -3])
ELEMENTWISE = {
    "abs(i)": np.abs(LARGE),
    "sign(i) * i": np.abs(LARGE),
    "relu(i)": np.maximum(LARGE, 0),
    "clamp(i, -17000001, 17000003)": np.clip(LARGE, -17_000_001, 17_000_003),
    "floor(i) + ceil(i) - round(i) // 1": LARGE,
    "detach(i) + floor(i > 0)": LARGE + (LARGE > 0),
}


def test_elementwise_functions(device):
    outputs = ", ".join(f"y{number}: i64" for number in range(len(ELEMENTWISE)))
    body = "; ".join(f"y{number} = {text}" for number, text in enumerate(ELEMENTWISE))
    spec = f"op whole(i: int[N]) -> ({outputs}) {{ {body} }}"
    for results in run(device, spec, LARGE), load(spec)(LARGE):
        np.testing.assert_array_equal(results, list(ELEMENTWISE.values()))


def test_a_clamped_position_gathers_its_own_row(device):
    table = np.zeros(17_000_004, np.uint8)
    table[17_000_001] = 7
    spec = "op pick(t: u8[V], i: int[N]) -> y: u8[N] { y = t[V = i64(clamp(i, 0, size(V) - 1))] }"
    assert run(device, spec, table, np.array([17_000_001]))[0] == 7


REDUCTIONS = """op whole(i: int[N, D]) -> (total: i64[N], top: i64[N], least: i64[N], count: i64[N]) {
    total = sum(i, D); top = max(i, D); least = min(i, D); count = sum(i > 0, D)
}"""


@cases(
    "shape, lay_out",
    [((3, 2), data.dense), ((2, 70_001), data.dense), ((40, 900), data.transposed)],
    [(1, 1), (700, 33), (5, 4096), (1, 3_000_000)],
    [data.dense, data.transposed],
)
def test_reductions(device, shape, lay_out):
    i = data.indices(shape, 2**40, start=-(2**40))
    i[0, 0], i[0, 1:] = 2**24, 1
    for results in run(device, REDUCTIONS, lay_out(i)), load(REDUCTIONS)(i):
        np.testing.assert_array_equal(results, [i.sum(1), i.max(1), i.min(1), (i > 0).sum(1)])


def test_reductions_of_nothing(device):
    i = np.zeros((1, 0), np.int64)
    for results in run(device, REDUCTIONS, i), load(REDUCTIONS)(i):
        np.testing.assert_array_equal(results, [[0], [-(2**63)], [2**63 - 1], [0]])


@cases("segments, deterministic", [(5, False)], [1, 5, 400], [False, True])
def test_segments(device, segments, deterministic):
    spec = """op whole(i: int[T, K], ids: int[T, K], E: axis)
        -> (a: i64[E], b: i64[E], c: i64[E], d: i64[E]) {
        a = sum(i, T, K, E = ids); b = max(i, T, K, E = ids); c = min(i, T, K, E = ids)
        d = sum(1, T, K, E = ids)
    }"""
    i, ids = data.indices((300, 2), 2**53, start=-(2**53)), data.indices((300, 2), max(segments - 1, 1))
    members = [i[ids == segment] for segment in range(segments)]
    expected = [[m.sum(), m.max(initial=-(2**63)), m.min(initial=2**63 - 1), m.size] for m in members]
    keywords = {"E": segments, "deterministic": deterministic}
    for results in run(device, spec, i, ids, **keywords), load(spec)(i, ids, **keywords):
        np.testing.assert_array_equal(np.transpose(results), expected)


@pytest.mark.parametrize(
    "count",
    ["maximum(sum(x > 0, D), 1)", "maximum(sum(1, N, G = ids), 1)[G = ids]", "max(index(D) + ids, D)"],
)
def test_an_integer_statistic_in_a_gradient(device, count):
    spec = f"op share(x: [N, D], ids: int[N], G: axis = 4) -> y {{ y = x * x / {count} }}"
    check(device, spec, data.normal((50, 200)), data.indices(50, 4))


def test_short_integers_are_compared_in_32_bits_and_others_whole(device):
    spec = """op f(a: i16[N], b: int[N]) -> (short: bool, long: bool) {
        short = a * 65536 + index(N) > 0
        long = a * 131072 > b
    }"""
    a, b = np.array([-32768, -1, 0, 1, 16384, 32767], np.int16), np.array([0, -(2**32), 2**32, 0, 0, 2**40])
    wide = a.astype(np.int64)
    short, long = run(device, spec, a, b)
    assert short.tolist() == (wide * 65536 + np.arange(6) > 0).tolist()
    assert long.tolist() == (wide * 131072 > b).tolist()
