"""The gradient of a residual is the output's own, so no kernel copies it."""

import pytest
import torch

import normgen
from normgen.adapters.torch.tensors import view_of
from normgen.runtime.inspection import programs_of
from normgen.tools import builds
from tests.torch.helpers import assert_agree, leaves

OPS = normgen.loads("""
op scaled(x: [T, D], h: [T, D], w: [D]) -> y { y = x + h * w }
op added(x: [T, D], h: [T, D]) -> y { y = x + h }
op widened(x: [T, D], h: [T, D]) -> y: f64 { y = x + h }
op turned(x: [D, T], h: [T, D]) -> y: [T, D] { y = x + h }
""")
FORMULAS = {
    "scaled": (lambda x, h, w: x + h * w, [(6, 6), (6, 6), 6]),
    "added": (lambda x, h: x + h, [(6, 6), (6, 6)]),
    "widened": (lambda x, h: (x + h).double(), [(6, 6), (6, 6)]),
    "turned": (lambda x, h: x.T + h, [(6, 6), (6, 6)]),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", FORMULAS)
def test_gradients_match_pytorch(where, name, compiled):
    (formula, shapes), op = FORMULAS[name], getattr(OPS, name)
    ours = torch.compile(lambda *inputs: op(*inputs), backend="aot_eager") if compiled else op
    torch.compiler.reset()
    for _ in range(2):
        assert_agree(ours, formula, leaves(where, *shapes))


def test_it_is_the_given_array_only_where_that_lies_like_the_input(where):
    inputs = leaves(where, (6, 8), (6, 8), 8)
    for dy in torch.randn(6, 8, device=where), torch.randn(8, 6, device=where).T:
        dx, *_ = torch.autograd.grad(OPS.scaled(*inputs), inputs, dy)
        assert torch.equal(dx, dy) and dx.is_contiguous()
        assert (dx.data_ptr() == dy.data_ptr()) == dy.is_contiguous()


def test_adding_to_a_leaf_s_gradient_leaves_the_given_one_alone(where):
    (x, h), dy = leaves(where, (6, 8), (6, 8)), torch.ones(6, 8, device=where)
    for _ in range(3):
        OPS.added(x, h).backward(dy)
    assert (dy == 1).all() and (x.grad == 3).all() and (h.grad == 3).all()


def test_a_pullback_and_an_exported_launcher_store_it():
    x, h, w = (each.detach() for each in leaves("cpu", (6, 8), (6, 8), 8))
    _, pullback = OPS.scaled.vjp(x.numpy(), h.numpy(), w.numpy())
    assert ((dx := pullback(h.numpy()).x) == h.numpy()).all() and dx.ctypes.data != h.data_ptr()
    views = {"x": view_of(x), "h": view_of(h), "w": view_of(w)}
    for exported in False, True:
        job = builds.passes(programs_of(OPS.scaled), views, {}, exported)[builds.BACKWARD]
        assert ("d.x" in job.program.stores) == exported
