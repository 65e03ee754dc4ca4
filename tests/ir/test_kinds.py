"""A kind of node that a pass does not know is refused, and never taken for one that needs no work."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from normgen.ir.bounds import expected
from normgen.ir.dtypes import DType, Kind
from normgen.ir.evaluate import evaluate
from normgen.ir.nodes import Node
from normgen.ir.printer import show
from normgen.ir.program import Program, Tensor
from normgen.ir.sizes import SizeRules
from normgen.ir.verify import verify
from normgen.passes import differentiate
from normgen.passes.shard.partition import partition
from normgen.passes.tangents import tangents
from normgen.passes.terms import Product
from normgen.schedule.lowering import lower


@dataclass(frozen=True, eq=False, repr=False)
class Hypotenuse(Node):
    a: Node
    b: Node
    kind = Kind.REAL

    @property
    def operands(self):
        return self.a, self.b

    def with_operands(self, *operands):
        return Hypotenuse(*operands)


TENSORS = {name: Tensor(name, ("N",), DType.F32) for name in "aby"}
A, B, Y = (tensor.load() for tensor in TENSORS.values())
NODE = Hypotenuse(A, B)
PROGRAM = Program("new", ("N",), TENSORS, {"y": NODE})
CALL = PROGRAM, {"a": np.ones(2), "b": np.ones(2)}, {"N": 2}, {}
PASSES = {
    "gradients": lambda: differentiate.gradients([(NODE, Y)], [B], {}),
    "pull back": lambda: list(differentiate._pull_back(NODE, Product.of(Y), {A, B}, set())),
    "tangents": lambda: tangents([NODE], {B: Y}, {}),
    "evaluate": lambda: evaluate(*CALL),
    "bounds": lambda: expected(*CALL),
    "print": lambda: show(PROGRAM),
    "verify": lambda: verify(PROGRAM),
    "shard": lambda: partition(PROGRAM, "N", SizeRules()),
    "lower": lambda: lower._lower_node(SimpleNamespace(space=None), NODE, frozenset()),
}


@pytest.mark.parametrize("name", PASSES)
def test_a_new_kind_raises(name):
    with pytest.raises(TypeError, match="does not know nodes such as <Hypotenuse"):
        PASSES[name]()
