"""The gradient of a maximum over windows: each window notes once, in bits, which of its elements tie."""

from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import Label, replace, walk
from normgen.ir.nodes import Cast, Const, Map, Node, Reduce, Scatter
from normgen.ir.primitives import apply, flat_position, reciprocal
from normgen.schedule.loop_ir.positions import is_regular
from normgen.schedule.lowering.context import Lowering

_HOLDERS = ((11, DType.I16), (26, DType.I32))  # the most elements of a window whose bits and count fit each
_MOST_IN_REALS = 19  # for which an f32 holds them exactly, and adds them faster than an integer


def with_packed_ties(lowering: Lowering, scatter: Scatter) -> Scatter:
    """So that no element has to work out again the maximum of each window that it lies in."""
    space, decoded = lowering.space, dict[Node, Node]()
    if not all(map(is_regular, scatter.positions)):
        return scatter
    for count in walk([scatter.value], stop=lambda node: isinstance(node, Reduce)):
        if not (_counts_ties(count) and isinstance(count, Reduce) and count.over < scatter.over):
            continue
        size, is_fixed = space.typical(count.over), isinstance(space.size(count.over), int)
        holders = [dtype for most, dtype in _HOLDERS if is_fixed and 1 < size <= most]
        if not holders or space.size(count.axes) == 0:
            continue
        place, one = flat_position(space.ordered(count.over)), 1 << size
        # Each tie sets its own bit, and adds one to a count above those.
        unit = 1.0 if size <= _MOST_IN_REALS else 1
        mark = apply("mul", apply("add", apply("shift_left", 1, place), one), unit)
        marks = Reduce("sum", apply("where", count.value.operands[0], mark, 0 * unit), count.over)
        packed = Cast(marks, holders[0], Kind.INT)
        space.labels.setdefault(packed, Label("ties"))
        ties = lowering.through_memory(packed, holders[0])
        is_tied = apply("ne", apply("bit_and", ties, apply("shift_left", 1, place)), 0)
        decoded[count.value] = apply("where", is_tied, 1.0, 0.0)
        decoded[count] = apply("mul", apply("shift_right", ties, size), 1.0)
        decoded[reciprocal(count)] = apply("per_count", decoded[count])
    value = replace([scatter.value], decoded, space.labels)[scatter.value]
    return scatter.with_operands(value, *scatter.positions)


def _counts_ties(node: Node) -> bool:
    match node:
        case Reduce("sum", Map("where", (Map("eq"), Const(1.0), Const(0.0)), Kind.REAL)):
            return True
    return False
