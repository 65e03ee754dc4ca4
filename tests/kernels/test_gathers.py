"""Gathers, and the scatter-adds that are their gradients."""

import numpy as np
import pytest

import normgen
from normgen.ir.dtypes import DType
from normgen.runtime.inspection import vjp_passes
from tests.kernels import data
from tests.kernels.data import indices, normal
from tests.kernels.harness import cases, check, load, run, same_bits
from tests.kernels.specs import EMBED, GATHER_LAST

INTEGERS = ["i64", "i32", "i16", "i8", "u8"]
FP8 = ["f8e4m3", "f8e5m2", "f8e8m0"]
OTHER_DTYPES = [str(dtype) for dtype in DType if str(dtype) not in FP8 and not dtype.is_packed]


@cases("dtype, width", [(dtype, 24) for dtype in OTHER_DTYPES], OTHER_DTYPES, [1, 7, 512])
def test_rows_of_every_dtype_keep_their_bits(device, dtype, width):
    table, ids = data.any_bits((11, width), dtype), indices((3, 5), 11)
    assert same_bits(run(device, EMBED, table, ids)[0], table[ids])


@pytest.mark.parametrize("dtype", FP8)
def test_rows_declared_as_fp8(device, dtype):
    spec = EMBED.replace("[V, D]", f"{dtype}[V, D]").replace("[..., D]", f"{dtype}[..., D]")
    table, ids = data.any_bits((11, 24), dtype), indices((3, 5), 11)
    np.testing.assert_array_equal(data.array(run(device, spec, table, ids)[0]), data.array(table[ids]))


@cases("dtype", ["u8", "bf16", "i64"], ["bool", "i16", "f16", "f32", "f64"])
def test_elements_keep_their_bits(device, dtype):
    x, picks = data.any_bits((5, 100), dtype), indices((5, 64), 100)
    assert same_bits(run(device, GATHER_LAST, x, picks)[0], np.take_along_axis(x, picks, 1))


@cases(
    "width, dtype, index_dtype",
    [(64, "bf16", "i64"), (7, "f32", "i32")],
    [1, 7, 768],
    ["f16", "f64"],
    INTEGERS,
)
def test_embedding(device, width, dtype, index_dtype):
    check(device, EMBED, normal((50, width), dtype), indices((4, 33), 50, index_dtype))


@cases(
    "dim, length, dtype",
    [(0, 9, "f32"), (1, 5, "bf16"), (2, 100, "f16")],
    [0, 1, 2],
    [1, 5, 32, 100],
    ["f32", "bf16"],
)
def test_gather_along_each_axis(device, dim, length, dtype):
    shape = [6, 20, 32]
    picks = indices([*shape[:dim], length, *shape[dim + 1 :]], shape[dim])
    check(device, f"gather pick {{ dim: {dim} }}", normal(shape, dtype), picks)


@cases("length", [20_000], [100_000])
def test_an_axis_longer_than_shared_memory(device, length):
    check(device, GATHER_LAST, normal((2, length)), indices((2, 300), length, "i32"))


@cases("lay_out", [data.transposed], [data.shifted, data.ragged, data.every_second, data.broadcast])
def test_layouts(device, lay_out):
    check(device, GATHER_LAST, lay_out(normal((12, 40))), lay_out(indices((12, 16), 40)), lay_dy=lay_out)


def test_index_select_along_the_last_axis(device):
    check(
        device,
        "op select(x: [A, K], i: int[J]) -> y: [A, J] { y = x[K = i] }",
        normal((9, 30)),
        indices(41, 30),
    )


def test_embedding_position_and_layer_norm(device):
    spec = """op embed_norm(table: [V, D], ids: int[B, T], position: [T, D], weight: [D]) -> y: [B, T, D] {
        h = table[V = ids] + position
        y = (h - mean(h, D)) * rsqrt(var(h, D) + 1e-5) * weight
    }"""
    check(device, spec, normal((30, 96), "f16"), indices((3, 10), 30), normal((10, 96), "f16"), normal(96))


def test_rotary_pairs_of_a_computed_value(device):
    spec = """op rotary(x: [T, H, (P F)], cos: [T, F], sin: [T, F], P = 2) -> y {
        h = x * rsqrt(mean(x * x, P, F) + 1e-6)
        y = h * cos + h[P = 1 - index(P)] * sin * (2 * index(P) - 1)
    }"""
    check(device, spec, normal((7, 3, 64), "bf16"), normal((7, 32)), normal((7, 32)))


def test_a_weighted_sum_of_gathered_rows(device):
    spec = """op combine(x: [R, D], rows: int[T, K], gates: [T, K]) -> y: [T, D] {
        y = sum(x[R = rows else 0] * gates, K)
    }"""
    check(device, spec, normal((40, 64)), indices((13, 4), 40, "i32", start=-1), normal((13, 4)))


def test_an_index_that_is_itself_gathered(device):
    spec = "op twice(x: [V, D], map: int[U], i: int[T]) -> y: [T, D] { y = x[V = map[U = i]] }"
    check(device, spec, normal((9, 16)), indices(20, 9), indices(31, 20))


def test_cross_entropy_with_ignored_labels(device):
    spec = """op loss(x: [T, V], label: int[T]) -> y: [T] {
        shifted = x - detach(max(x, V))
        y = -(shifted - log(sum(exp(shifted), V)))[V = label else 0]
    }"""
    check(device, spec, normal((6, 333)), data.array([0, 332, -100, 7, 333, 7], "i64"))


def test_an_index_is_not_cut_to_32_bits(device):
    spec = "op padded(table: [V, D], ids: int[T]) -> y: [T, D] { y = table[V = ids else 2.5] }"
    ids = data.array([1, 2**32 + 1, -(2**32) + 1, -(2**63), 2**63 - 1], "i64")
    assert (check(device, spec, normal((4, 8)), ids).outputs[0][1:] == 2.5).all()


@cases("bad", [-1, 5], [2**32])
@pytest.mark.parametrize("spec", [EMBED, GATHER_LAST], ids=["rows", "elements"])
def test_a_bad_index_is_reported_once(device, spec, bad):
    op, table = load(spec), normal((5, 5))
    good = indices((5, 3), 5)
    ids = good.copy()
    ids[2, 1] = bad
    y = op(device.put(table), device.put(ids))
    with pytest.raises(normgen.BadIndex, match=rf"(?s)(?=.*{bad}\b)(?=.*\b5\b)"):
        normgen.synchronize()
    normgen.synchronize()
    missing = np.isnan(device.get(y))
    assert missing[2, 1].all()
    assert missing.sum() == missing[2, 1].size
    check(device, spec, table, good, backward=False)


def test_a_bad_index_gets_no_gradient(device):
    _, pullback = load(EMBED).vjp(device.put(normal((3, 4))), device.put(data.array([1, 3, -1], "i64")))
    with pytest.raises(normgen.BadIndex):
        normgen.synchronize()
    gradient = device.get(pullback(device.put(np.ones((3, 4), np.float32))).table)
    np.testing.assert_array_equal(gradient, [[0] * 4, [1] * 4, [0] * 4])
    normgen.synchronize()


def test_gathering_in_place(device):
    values, picks = normal((3, 700)), indices((3, 700), 700)
    x = device.put(values)
    load(GATHER_LAST)(x, device.put(picks), out=x)
    assert same_bits(device.get(x), np.take_along_axis(values, picks, 1))


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_scatter_adds_in_f32(device, deterministic):
    table, ids = device.put(normal((2, 4), "bf16")), device.put(np.zeros(1000, np.int64))
    _, pullback = load(EMBED).vjp(table, ids, deterministic=deterministic)
    gradient = device.get(pullback(device.put(data.array(np.ones((1000, 4)), "bf16"))).table)
    np.testing.assert_array_equal(gradient.astype(np.float32), [[1000] * 4, [0] * 4])


@cases("ids, width", [((40_001,), 1), ((3, 130, 101), 1), ((150, 300), 8)], [(70_000,), (9, 5003)], [1, 3])
def test_many_ids_add_into_copies_of_a_small_table(device, ids, width):
    spec = (
        "op f(w: [K, D], ids: int[..., T], x: [..., T]) -> y: [..., T, D] { y = w[K = ids - 1 else 0] * x }"
    )
    inputs = normal((5, width)), indices(ids, 7), normal(ids)
    check(device, spec, *inputs)
    kernels = vjp_passes(load(spec), *map(device.put, inputs))[1].plan.kernels
    assert any("copy" in kernel.source and "total" in kernel.source for kernel in kernels)
