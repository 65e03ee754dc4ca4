"""Scatters into few places, which chunks of the sources fill in copies of their own."""

import numpy as np
import pytest

import normgen
from normgen.schedule.lowering import scatter
from tests.kernels import data
from tests.kernels.harness import cases, check, run
from tests.schedule.planning import forward_of, tensor

COUNTS = "op f(ids: int[T, K], E: axis) -> y: i64[E] {{ y = sum(1, T, K, E = ids{}) }}"


@pytest.fixture
def always_in_copies(monkeypatch):
    monkeypatch.setattr(scatter, "LONGEST_QUEUE", 0)


@cases(
    "shape, bins, order",
    [((2501, 2), 7, data.dense), ((9000, 1), 16, np.sort)],
    [(2501, 2), (9000, 1), (3, 70_001)],
    [2, 7, 16],
    [data.dense, np.sort],
)
def test_against_numpy(device, shape, bins, order):
    ids = order(data.indices(shape, bins).ravel()).reshape(shape)
    (counts,) = run(device, COUNTS.format(""), ids, E=bins)
    np.testing.assert_array_equal(counts, np.bincount(ids.ravel(), minlength=bins))


@pytest.mark.parametrize("tokens", [0, 1, 301])
def test_an_id_outside_is_left_out_and_reported(device, always_in_copies, tokens):
    ids = data.indices((tokens, 3), 5)
    ids[-1:, -1] = 5
    (counts,) = run(device, COUNTS.format(" else skip"), ids, E=5)
    np.testing.assert_array_equal(counts, np.bincount(ids.ravel(), minlength=6)[:5])
    if tokens:
        with pytest.raises(normgen.BadIndex, match="index 5"):
            run(device, COUNTS.format(""), ids, E=5)


def test_rows_of_large_integers_in_a_batch_stay_exact(device, always_in_copies):
    spec = "op f(x: int[B, T, C], ids: int[B, T], E: axis) -> y: i64[B, E, C] { y = sum(x, T, E = ids) }"
    check(device, spec, data.indices((2, 777, 3), 2**52), data.indices((2, 777), 6), backward=False, E=6)


@cases(
    "function, width, order",
    [("sum", 1, data.dense), ("var", 3, data.dense), ("max", 8, np.sort), ("mean", 8, np.sort)],
    ["sum", "mean", "var", "max", "min"],
    [1, 3, 8, 40],
    [data.dense, np.sort],
)
def test_segments_of_reals(device, always_in_copies, function, width, order):
    spec = f"op f(x: [T, C], ids: int[T], E: axis) -> y: [E, C] {{ y = {function}(x, T, E = ids) }}"
    check(device, spec, data.normal((5001, width), "f32"), order(data.indices((5001,), 3)), E=4)


@pytest.mark.parametrize("magnitude", [3e38, 1e-30])
def test_a_sum_that_fits_survives_copies_that_do_not(device, magnitude):
    spec = "op f(x: [T], ids: int[T], E: axis) -> y: [E] { y = sum(x, T, E = ids) }"
    x = np.repeat(np.float32([magnitude, -magnitude]), [5001, 5000])
    (y,) = run(device, spec, x, np.ones(len(x), np.int64), E=2)
    np.testing.assert_allclose(y, [0, magnitude], rtol=1e-3)


def test_the_sums_and_the_counts_of_a_mean_share_a_kernel():
    op = normgen.loads("op f(x: [T, C], ids: int[T], E: axis) -> y: [E, C] { y = mean(x, T, E = ids) }").f
    planned = forward_of(op, {"x": tensor(2**22, 3, dtype="f32"), "ids": tensor(2**22, dtype="i64")}, E=32)
    assert planned.families.count("runs") == 1
    assert planned.workspace_bytes >= 256 * 32 * 4 * 8


@pytest.mark.parametrize("tokens, bins, copies", [(131072, 128, 256), (64, 128, 1), (131072, 65536, 1)])
def test_only_many_ids_for_few_bins_get_copies(tokens, bins, copies):
    op = normgen.loads(COUNTS.format("")).f
    workspace = forward_of(op, {"ids": tensor(tokens, 8, dtype="i64")}, E=bins).workspace_bytes
    assert workspace // (8 * bins) == copies
