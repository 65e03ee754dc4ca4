"""Sums of integers into few bins, which chunks of the ids add up in copies of their own."""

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


@pytest.mark.parametrize("tokens, bins, copies", [(131072, 128, 256), (64, 128, 1), (131072, 65536, 1)])
def test_only_many_ids_for_few_bins_get_copies(tokens, bins, copies):
    op = normgen.loads(COUNTS.format("")).f
    workspace = forward_of(op, {"ids": tensor(tokens, 8, dtype="i64")}, E=bins).workspace_bytes
    assert workspace // (8 * bins) == copies
