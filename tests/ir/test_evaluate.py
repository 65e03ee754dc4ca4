"""The evaluator against PyTorch, plain Python integers, and values that the language states."""

import numpy as np
import pytest

from normgen.errors import BadIndex
from normgen.ir import numerics
from normgen.ir.dtypes import DType
from normgen.ir.primitives import PRIMITIVES
from tests.passes.helpers import LAYER_NORM, Case, formula

NAN, INF = np.nan, np.inf


def row(body, x, dtype=DType.F32):
    case = Case(formula(body, "x: [D]"), dtype, {"D": len(x)})
    return case.run(case.forward, {"x": np.array(x, dtype.numpy)})["y"]


@pytest.mark.parametrize(
    "name",
    [name for name, p in PRIMITIVES.items() if p.callable_in_spec and p.arity == 1 and name != "detach"],
)
def test_functions_match_pytorch(name):
    torch = pytest.importorskip("torch")
    x = [-800, -9, -2.5, -0.5, 0, 1e-3, 0.5, 1.5, 7, 50, NAN]
    if name == "gelu_tanh":
        wanted = torch.nn.functional.gelu(torch.tensor(x, dtype=torch.float64), approximate="tanh")
    else:
        wanted = (getattr(torch, name, None) or getattr(torch.nn.functional, name))(
            torch.tensor(x, dtype=torch.float64)
        )
    np.testing.assert_allclose(row(f"y = {name}(x)", x, DType.F64), wanted.numpy(), rtol=1e-13, atol=1e-15)


@pytest.mark.parametrize(
    ("dtype", "values", "wanted"),
    [
        (DType.F8E4M3, [500, INF, -INF, NAN, 17, 19, 2.0**-10], [448, 448, -448, NAN, 16, 20, 0]),
        (DType.F8E5M2, [1e6, INF], [57344, 57344]),
        (DType.BF16, [1 + 2.0**-8, 1 + 2.0**-8 + 2.0**-40, 1e39], [1, 1 + 2.0**-7, INF]),
        (DType.F16, [65519, 65520], [65504, INF]),
        (DType.I8, [0.5, 1.5, -2.5, 300, -INF, NAN], [0, 2, -2, 127, -128, 0]),
        (DType.I64, [1e30, -1e30], [2**63 - 1, -(2**63)]),
        (DType.U8, [-3, 256], [0, 255]),
        (DType.BOOL, [0, -0.1], [False, True]),
    ],
)
def test_rounding(dtype, values, wanted):
    rounded = numerics.round_to(np.array(values), dtype)
    assert rounded.dtype == dtype.numpy
    np.testing.assert_array_equal(rounded.astype(numerics.WORKING[dtype.kind]), wanted)


def test_random_bits_match_their_definition():
    def key_of(seed, number):
        z = (seed + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    def uniform_of(key, position):
        h = (position * 0x9E3779B1 + key) % 2**32
        h = (h ^ h >> 16) * 0x21F0AAAD % 2**32
        h ^= ((key >> 32) + (position >> 32) * 0x85EBCA6B) % 2**32
        h = (h ^ h >> 15) * 0x735A2D97 % 2**32
        h = (h ^ h >> 15) * 0x846CA68B % 2**32
        return (h >> 8) / 2**24

    assert key_of(0, 0) == 0xE220A8397B1DCDAF  # the first output of SplitMix64
    positions = [0, 1, 2**31, 2**40 + 5]
    for seed, number in [(0, 0), (-1, 3), (2**62 + 1, 1)]:
        key = numerics.random_key(np.int64([seed]), np.int64([number]))
        assert key.dtype == np.int64 and key.item() % 2**64 == key_of(seed, number)
        wanted = [uniform_of(key_of(seed, number), position) for position in positions]
        assert numerics.uniform(key, np.int64(positions)).tolist() == wanted


def test_layer_norm_loses_nothing_to_a_large_mean():
    case = Case(LAYER_NORM, sizes={"...": 2, "D": 4}, weight=None, bias=None)
    y = case.run(case.forward, {"x": np.float32([[40000, 40001, 40002, 40003], [1e10] * 4])})["y"]
    np.testing.assert_allclose(y[0], [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)
    assert not y[1].any()


def test_constant_f64_data_has_an_exact_mean_and_no_variance():
    assert not row("y = abs(x - mean(x, D)) + var(x, D)", [0.1] * 77, DType.F64).any()


def test_an_infinite_mean_stays_infinite_beside_a_variance():
    assert row("y = where(var(x, D) > 0, x, mean(x, D))", [1, INF]).tolist() == [INF, INF]


@pytest.mark.parametrize(("function", "wanted"), [("sum", 0), ("mean", NAN), ("max", -INF), ("min", INF)])
def test_reductions_of_nothing(function, wanted):
    case = Case(formula(f"y = {function}(x, D)", "x: [N, D]", "y: [N]"), sizes={"D": 0})
    np.testing.assert_array_equal(case.run(case.forward, case.arrays())["y"], [wanted] * 4)


def test_tensors_keep_their_own_axis_order():
    case = Case(formula("y = x + z", "x: [N, C, D], z: [D, N]", "y: [C, D, N]"))
    arrays = case.arrays()
    y = case.run(case.forward, arrays)["y"]
    np.testing.assert_array_equal(y, arrays["x"].transpose(1, 2, 0) + arrays["z"])


def test_a_gather_pairs_the_axes_that_both_have():
    case = Case(formula("y = x[K = i]", "x: [N, K], i: int[N, J]", "y: [N, J]"))
    arrays = case.arrays()
    y = case.run(case.forward, arrays)["y"]
    np.testing.assert_array_equal(y, np.take_along_axis(arrays["x"], arrays["i"], 1))


@pytest.mark.parametrize(("size", "index"), [(5, -1), (5, 5), (0, 0)])
def test_a_bad_index_is_named(size, index):
    case = Case(formula("y = x[V = i]", "x: [V], i: int[J]", "y: [J]"), sizes={"V": size, "J": 1})
    with pytest.raises(BadIndex, match=f"f: index {index} is outside axis `V`, of size {size}"):
        case.run(case.forward, case.arrays() | {"i": np.int64([index])})


def test_an_op_without_axes_runs():
    case = Case(formula("y = bf16(x) * dropout(x, 0, seed)", "x: [], seed: int"))
    arrays = {"x": np.array(3, np.float32), "d.y": np.array(1, np.float32)}
    assert case.run(case.forward, arrays)["y"] == 9
    assert case.gradients(arrays)["d.x"] == 6
