"""An op whose backward pass reads copies, which its forward pass stores."""

import pytest
import torch

import normgen
from normgen.runtime.inspection import definition_in
from normgen.runtime.operator import Operator

SPEC = """op f(x: [N, D], r: [N, D], w: [D]) -> (y, h) {
    h = x + r
    y = h * rsqrt(mean(h * h, D) + 1e-6) * w
}"""


@pytest.mark.parametrize("copied", [("h", "w"), ("x", "r", "h", "w")])
def test_what_is_copied_may_be_overwritten_before_two_derivatives(copied):
    op, results = normgen.loads(SPEC).f, []
    copying = Operator(definition_in(op).derived("with_copies", copied))
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 8), (3, 8), (8,)]]
    for function in op, copying:
        inputs = [leaf.clone() for leaf in leaves]
        y, h, *_ = function(*inputs)
        for tensor in (*inputs, h) if function is copying else ():
            tensor.mul_(3)
        first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
        results.append([*first, *torch.autograd.grad(sum(each.square().sum() for each in first), leaves)])
    torch.testing.assert_close(*results)
