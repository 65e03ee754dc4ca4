"""Every elementwise function and cast, on ordinary values and at the edges."""

import numpy as np
import pytest

from normgen.ir.dtypes import DType
from normgen.ir.primitives import PRIMITIVES
from tests.kernels import data
from tests.kernels.harness import cases, check, run

EDGES = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2, 2.5, -2.5, 3, 1e-4, -1e-4, 9, -9, 21, -21, 80, -80, 1e4, -1e4]
EDGES += [np.inf, -np.inf, np.nan]
UNARY = [name for name, entry in PRIMITIVES.items() if entry.callable_in_spec and entry.arity == 1]
BINARY = ["a + b", "a - b", "a * b", "a / b", "a ** b", "maximum(a, b)", "minimum(a, b)", "clamp(a, b, 2)"]
BINARY += ["a ** 2", "a ** 0.5", "a ** -1", "2 ** a", "where(a, b, -a)"]
LOGIC = [f"a {operator} b" for operator in ["<", "<=", ">", ">=", "==", "!="]]
LOGIC += ["a > 0 and b > 0", "a > 0 or not b > 0"]


def side_by_side(inputs: str, expressions: list[str], dtype: str = "") -> str:
    """One op with an output for each expression, since every op costs a compile."""
    outputs = ", ".join(f"y{number}: {dtype}[N]" for number in range(len(expressions)))
    body = "; ".join(f"y{number} = {expression}" for number, expression in enumerate(expressions))
    return f"op each({inputs}) -> ({outputs}) {{ {body} }}"


def pairs(values, dtype: str) -> list[np.ndarray]:
    return [data.array(side.ravel(), dtype) for side in np.meshgrid(values, values)]


@cases("dtype", ["f32", "f64"], ["f16", "bf16"])
def test_functions_of_one_value(device, dtype):
    x = np.concatenate([data.array(EDGES, dtype), data.array(np.linspace(-12, 12, 999), dtype)])
    check(device, side_by_side("x: [N]", [f"{name}(x)" for name in UNARY]), x, backward=False)


@cases("dtype", ["f32"], ["f64", "bf16"])
def test_gradients_of_functions_of_one_value(device, dtype):
    # Each has an input of its own, or one NaN would hide all the other gradients.
    names = [name for name in UNARY if name != "detach"]
    spec = side_by_side(
        ", ".join(f"{name}_in: [N]" for name in names), [f"{name}({name}_in)" for name in names]
    )
    check(device, spec, *[data.array([*EDGES, *np.linspace(-6, 6, 200)], dtype)] * len(names))


@cases("dtype", ["f32"], ["f64", "bf16"])
def test_functions_of_two_values(device, dtype):
    check(device, side_by_side("a: [N], b: [N]", BINARY + LOGIC), *pairs(EDGES, dtype), backward=False)


@cases("expression", ["a ** b", "clamp(a, b, 2)"], BINARY[2:8])
def test_gradients_of_functions_of_two_values(device, expression):
    check(device, side_by_side("a: [N], b: [N]", [expression]), *pairs([0, 0.5, 1, -1, 2, 3, -2.5], "f32"))


def test_a_guard_keeps_a_singularity_out_of_the_gradient(device):
    spec = "op guarded(x: [N]) -> y { y = where(x > 0, log(x) + rsqrt(x) + 1 / x, 0) }"
    assert np.isfinite(check(device, spec, data.array([0, -1, 2])).gradients["x"]).all()


def test_integers_are_exact(device):
    a, b = data.array([2**53 + 1, -(2**40) - 1, 7], "i64"), data.array([3, -5, 7], "i32")
    expressions = ["a + b", "a * b - 1", "maximum(a, b)", "where(a > 9007199254740992, -a, b)", "a == b"]
    found = run(device, side_by_side("a: int[N], b: int[N]", expressions, "i64"), a, b)
    np.testing.assert_array_equal(
        found, [a + b, a * b - 1, np.maximum(a, b), np.where(a > 2**53, -a, b), a == b]
    )


def around_ties(dtype: str) -> np.ndarray:
    """Values of a narrow float dtype, the points halfway between them, and the neighbours of those."""
    size = DType(dtype).size
    with np.errstate(all="ignore"):
        exact = np.arange(256**size).astype(f"u{size}").view(DType(dtype).numpy).astype(np.float64)
    exact = np.unique(exact[np.isfinite(exact)])
    ties = data.array((exact[1:] + exact[:-1]) / 2)[:: 1 if size == 1 else 37]
    return np.concatenate(
        [ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), data.array(exact[::7])]
    )


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f8e4m3", "f8e5m2"])
def test_floats_round_to_nearest_even(device, dtype):
    x = around_ties(dtype)
    spec = f"op narrow(x: [N]) -> (stored: {dtype}[N], reread) {{ stored = x; reread = {dtype}(x) }}"
    for found in run(device, spec, x):
        np.testing.assert_array_equal(data.array(found), data.array(data.array(x, dtype)))


@cases("source", ["f32", "f64"], ["bf16"])
def test_casts_at_the_limits(device, source):
    limits = [
        127.5,
        -128.5,
        255.5,
        448,
        464,
        500,
        32767.5,
        57344,
        61440,
        65519,
        65520,
        2.0**31,
        2.0**63,
        3e38,
    ]
    x = data.array(
        [*EDGES, *limits, *np.negative(limits), 1 + 2.0**-8 + 2.0**-40, 1 + 2.0**-11 + 2.0**-40], source
    )
    outputs = ", ".join(f"as_{dtype}: {dtype}[N]" for dtype in DType)
    body = "; ".join(f"as_{dtype} = x" for dtype in DType)
    check(device, f"op narrow(x: [N]) -> ({outputs}) {{ {body} }}", x, backward=False)


def test_fp8_and_integers_saturate(device):
    spec = "op narrow(x: [N]) -> (a: f8e4m3[N], b: i8[N]) { a = x; b = x }"
    fp8, int8 = run(device, spec, data.array([500, np.inf, np.nan, -np.inf, 2.5]))
    np.testing.assert_array_equal(data.array(fp8), [448, 448, np.nan, -448, 2.5])
    np.testing.assert_array_equal(int8, [127, 127, 0, -128, 2])


def test_narrow_integers_saturate_from_wide_ones(device):
    spec = "op narrow(i: int[N]) -> (a: u8[N], b: i16[N], c: i32[N]) { a = i; b = i; c = i32(i) }"
    i = data.array([-(2**40), -1, 300, 2**24 + 1, 2**40], "i64")
    for found in run(device, spec, i):
        np.testing.assert_array_equal(found, np.clip(i, np.iinfo(found.dtype).min, np.iinfo(found.dtype).max))


def test_every_dtype_is_read_exactly(device):
    dtypes = [str(dtype) for dtype in DType if dtype is not DType.F64 and not dtype.is_packed]
    inputs = [data.any_bits([2048], dtype) for dtype in dtypes]
    spec = side_by_side(
        ", ".join(f"{d}_in: {d}[N]" for d in dtypes), [f"{d}_in * 1.0" for d in dtypes], "f32"
    )
    for found, given in zip(run(device, spec, *inputs), inputs, strict=True):
        np.testing.assert_array_equal(found, data.array(given))
