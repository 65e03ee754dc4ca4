"""Build lines become whole calls, and calls get inputs that their formula accepts."""

from math import prod

import numpy as np
import pytest

import normgen
from normgen import frontend
from normgen.ir.dtypes import DType
from normgen.runtime.inspection import operator_of, programs_of
from normgen.tools.examples import ExampleCall, compiled_calls, example_calls, resolve
from normgen.tools.inputs import make_inputs

GROUP_NORM = """
op f(x: [N, (G K), ...], skip: [N, (G K), ...], weight: [(G K)] = 1, bias: [(G K)] = 0, G = 32) -> y {
    y = (x - mean(x, K, ...)) * weight + bias + skip
}
"""


def call_of(spec: str, line: str = "") -> ExampleCall:
    (op,) = frontend.check(spec).values()
    return resolve(op, frontend.parse_build(op, line))


def views(call: ExampleCall) -> dict[str, str]:
    return {tensor.name: str(call.view(tensor)) for tensor in call.inputs}


def test_inputs_that_a_line_leaves_out_follow_from_the_axes():
    call = call_of(GROUP_NORM, "x: f16[2, 48, 5, 7] channels_last, weight: f32, bias: none, G = 16")
    assert views(call) == {"x": "f16[2, 48, 5, 7]", "skip": "f16[2, 48, 5, 7]", "weight": "f32[48]"}
    assert call.extents["K"] == (3,)
    assert not call.unknown
    assert [call.view(tensor).strides for tensor in call.inputs[:2]] == [(1680, 1, 336, 48)] * 2
    assert make_inputs(call)["skip"].strides == (3360, 2, 672, 96)


def test_a_size_that_any_input_gives_is_known():
    assert call_of(GROUP_NORM, "x: f32[?, ?, 4, ?]").unknown == {"N", "K", "..."}
    assert call_of(GROUP_NORM, "x: f32[?, ?, 4, 4], bias: f32[64]").unknown == {"N"}


def test_the_default_dtype_is_that_of_the_first_input_that_is_no_index():
    spec = (
        "op f(ids: int[N], table: [V, D], w: [D], on: bool[N]) -> y: [N, D] { y = table[V = ids] * w * on }"
    )
    dtypes = call_of(spec, "table: bf16[9, 8]").dtypes
    assert dtypes == {"ids": DType.I64, "table": DType.BF16, "w": DType.BF16, "on": DType.BOOL}


def test_an_op_with_no_line_is_compiled_for_any_size_and_run_with_its_defaults():
    (op,) = frontend.check(GROUP_NORM).values()
    (compiled,), (run,) = compiled_calls(op), example_calls(op)
    assert compiled.unknown == set(op.axes)
    assert set(compiled.dtypes.values()) == {DType.F32}
    assert run.sized(2**16).keywords == {"G": 32}


@pytest.mark.parametrize("ragged", [False, True])
def test_made_up_sizes_keep_the_known_ones_and_come_near_the_count(ragged):
    call = call_of(GROUP_NORM, "x: f32[?, 64, ?, 3]").sized(2**18, ragged)
    n, channels, height, width = call.view(call.inputs[0]).shape
    assert (channels, width, n % 2, height % 2) == (64, 3, ragged, ragged)
    assert 2**17 < prod([n, channels, height, width]) <= 2**18


@pytest.mark.parametrize(
    "line", ["x: f16[2, 48, ?] channels_last, weight: f32, bias: none, G = 16", "x: bf16[?, 64]", ""]
)
def test_a_call_prints_as_a_line_that_gives_it_back(line):
    call = call_of(GROUP_NORM, line)
    again = call_of(GROUP_NORM, str(call).removeprefix("f(").removesuffix(")"))
    for field in ("dtypes", "sizes", "channels_last", "parameters"):
        assert getattr(again, field) == getattr(call, field)


def run_on_made_up_inputs(call: ExampleCall) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    inputs = make_inputs(call)
    outputs = operator_of(call.op)(**{name: array.copy() for name, array in inputs.items()}, **call.keywords)
    return inputs, list(outputs) if len(call.op.outputs) > 1 else [outputs]


@pytest.mark.parametrize(
    "formula",
    [
        "x * rsqrt(a + 1e-5)",
        "x * log(a) / sqrt(b)",
        "x * log(1 - a)",
        "x * sqrt(a - b)",
        "x * a ** 0.3",
        "x * rsqrt(sum(x * a * x, D))",
        "x * rsqrt(mean(x * x, D) + a)",
    ],
)
def test_only_what_must_be_positive_is(formula):
    spec = f"op f(x: [N, D], a: [D], b: [D]) -> y {{ y = {formula} + b }}"
    inputs, (y,) = run_on_made_up_inputs(call_of(spec, "x: f32[16, 64]"))
    assert np.isfinite(y).all()
    assert inputs["x"].min() < -1


@pytest.mark.parametrize(
    "index",
    ["i", "2 * i + 1", "i - 1", "i + index(N)", "where(i < 0, i + size(V), i)", "hop[M = i]", "i + j"],
)
def test_indices_are_in_range_and_not_all_the_same(index):
    spec = f"op f(t: [V], i: int[N], j: int[N], hop: int[M]) -> y: [N] {{ y = t[V = {index}] }}"
    _, (y,) = run_on_made_up_inputs(call_of(spec, "t: f32[90], i: i32[40], hop: i64[7]"))
    assert len(np.unique(y)) > 4


@pytest.mark.parametrize("position", ["index(T) * 3", "start + index(T)", "index(T) + size(T) * start"])
def test_a_cache_of_any_size_is_long_enough_for_what_is_written(position):
    spec = f"op f(k: [T, D], cache: [S, D], start: int) -> y {{ y = k; cache[S = {position}] <- k }}"
    call = call_of(spec).sized(2**10)
    inputs = make_inputs(call)
    operator_of(call.op)(**inputs, **call.keywords)
    np.testing.assert_array_equal(inputs["cache"][-1], inputs["k"][-1])


def test_an_index_fits_its_own_dtype():
    spec = "op f(t: [V], i: int[N]) -> y: [N] { y = t[V = i] }"
    inputs, _ = run_on_made_up_inputs(call_of(spec, "t: f32[1000], i: i8[4000]"))
    assert (inputs["i"].min(), inputs["i"].max()) == (0, 127)


def test_lengths_mask_some_elements_but_never_all():
    spec = "op f(x: [N, T], n: int[N]) -> y { y = where(index(T) < n, x, 0) }"
    inputs, _ = run_on_made_up_inputs(call_of(spec, "x: f32[200, 6]"))
    assert (inputs["n"].min(), inputs["n"].max()) == (1, 5)


@pytest.mark.parametrize("name", dir(normgen.std))
def test_every_built_in_op_gives_finite_results(name):
    for call in example_calls(programs_of(getattr(normgen.std, name)).op):
        _, outputs = run_on_made_up_inputs(call.sized(2**10, ragged=True))
        assert all(np.isfinite(output.astype(np.float64)).all() for output in outputs)
