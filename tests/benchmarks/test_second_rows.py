"""The double backward passes, as far as they can be checked with no GPU."""

import numpy as np
import pytest
import torch

from benchmarks.peers.formulas import formula_of
from benchmarks.rows.plans import plans_of
from benchmarks.rows.row import BACKWARD
from benchmarks.rows.second import SECOND_ROWS

each_row = pytest.mark.parametrize("row", SECOND_ROWS, ids=lambda row: row.name)


@each_row
def test_normgen_and_the_peer_compute_the_same(row):
    shapes = {1: (64,), 2: (5, 64), 4: (3, 64, 2, 3)}
    inputs = {
        name: torch.randn(shapes[len(of.shape)], dtype=torch.float64) for name, of in row.inputs.items()
    }
    seed = torch.randn_like(inputs["x"])
    gradients = row.operator.vjp(*map(torch.Tensor.numpy, inputs.values()), wrt=row.wrt)[1](seed.numpy())
    sources = [inputs[name].requires_grad_() for name in row.wrt]
    expected = torch.autograd.grad(formula_of(row)(*inputs.values()), sources, seed)
    for name, wanted in zip(row.wrt, expected, strict=True):
        np.testing.assert_allclose(gradients[name], wanted, 1e-7, 1e-9)


@each_row
def test_each_of_the_five_tensors_passes_memory_once(row):
    least = row.bytes_moved(BACKWARD)
    assert least == pytest.approx(5 * row.inputs["x"].bytes, rel=0.001)
    assert plans_of(row)[BACKWARD].figures.moved_bytes < 1.02 * least
