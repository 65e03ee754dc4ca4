"""Conditions on the values of tensors, which only a running kernel can test."""

from enum import IntEnum

from normgen.ir.nodes import Node
from normgen.ir.primitives import apply


class Check(IntEnum):
    """A kernel reports a failed one as it does a bad index, with this number in place of the size plus 1."""

    PROBABILITY = -1
    SAME_CALL = -2

    @property
    def fault(self) -> str:
        return _FAULTS[self]

    def of(self, condition: Node) -> Node:
        """The condition itself. The call fails wherever it is false."""
        return apply("require", condition, self.value)


_FAULTS = {
    Check.PROBABILITY: "`dropout` needs a probability from 0 to 1, and a tensor gave it another value",
    Check.SAME_CALL: (
        "the ranks made different sharded calls; each must call the same op with the same dtypes, keywords "
        "and sizes of the other axes, and need the same gradients"
    ),
}
