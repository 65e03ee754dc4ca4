"""An op that is dropped is freed, and a graph that outlives its op still runs."""

import gc
import weakref

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import normgen
from normgen.runtime.inspection import definition_in


def new_op(number):
    return normgen.loads(f"op f(x: [N, D]) -> y {{ y = sin(x * {number}.5) / l2(x, D) }}").f


def twice(op, x):
    (gradient,) = torch.autograd.grad(op(x).sum(), x, create_graph=True)
    gradient.square().sum().backward()


def watched(op, x):
    with FlopCounterMode(display=False):
        op(x).sum().backward()


def transformed(op, x):
    torch.func.hessian(lambda x: op(x).sum())(x)


@pytest.mark.parametrize("use", [twice, watched, transformed])
def test_nothing_stays_of_a_dropped_op(use):
    def count():
        gc.collect()
        return sum(type(each) is normgen.ir.op.Op for each in gc.get_objects())

    x = torch.randn(2, 3, requires_grad=True)
    use(new_op(0), x)
    before = count()
    for number in range(1, 4):
        use(new_op(number), x)
    assert count() == before


def test_a_graph_outlives_its_op():
    op, x = new_op(7), torch.randn(2, 3)
    ops, expected, definition = [op], op(x), weakref.ref(definition_in(op))
    graph = make_fx(lambda x: ops.pop()(x))(x)
    del op
    gc.collect()
    assert definition() is None
    assert torch.equal(graph(x), expected)
