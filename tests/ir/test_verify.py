import pytest

from normgen.ir.dtypes import DType, Kind
from normgen.ir.nodes import Cast, Const, Gather, Index, Load, Map, Scatter, Size
from normgen.ir.primitives import apply
from normgen.ir.program import Program, Tensor
from normgen.ir.verify import MalformedProgram, verify

X, Y = Tensor("x", ("D",), DType.F32), Tensor("y", ("D",), DType.F32)
x = X.load()


@pytest.mark.parametrize(
    ("value", "fault"),
    [
        (apply("add", x, Y.load()), "`y` is both loaded and stored"),
        (Const(1.0), "`x` is never used"),
        (apply("add", x, Tensor("z", (), DType.F32).load()), "`z` is not declared"),
        (apply("add", x, Index("N")), "has an axis that the tensor lacks"),
        (apply("add", x, Size(frozenset({"M"}))), "axis `M` is not declared"),
        (Load("x", x.axes, Kind.INT), "another kind than the tensor"),
        (apply("detach", x), "`detach` is no function"),
        (Map("add", (x,), Kind.REAL), "`add` has 1 operands"),
        (Map("add", (x, x), Kind.INT), "wrong kind"),
        (Cast(x, "x", Kind.REAL), "not resolved"),
        (Gather(x, ("D",), (x,), None), "is real"),
        (Gather(x, ("D",), (Index("D"),), Const(0)), "fill"),
        (Scatter(x, ("D",), (Index("D"),), frozenset()), "keeps the axis"),
    ],
)
def test_each_fault_is_named(value, fault):
    with pytest.raises(MalformedProgram, match=fault):
        verify(Program("f", ("N", "D"), {"x": X, "y": Y}, {"y": value}))
