"""The derivatives of ops, as a spec."""

from collections.abc import Iterable

from normgen import frontend
from normgen.errors import SpecError
from normgen.frontend.writing import FUNCTIONS, write_op
from normgen.ir.graph import walk
from normgen.ir.nodes import Node, is_map
from normgen.ir.op import Op
from normgen.passes.derive import derived, with_gradients


def backward_spec(ops: Iterable[Op]) -> str:
    declarations, called = [], set()
    for op in ops:
        wrt, outputs = with_gradients(op)
        if not outputs:
            declarations.append(f"# {op.name} has no gradient.")
            continue
        backward = derived(op, ("backward", outputs, wrt))
        text, functions = write_op(backward)
        _check(backward, "\n".join([*(FUNCTIONS[name] for name in sorted(functions)), text]))
        declarations.append(text)
        called |= functions
    return "\n\n".join([*(FUNCTIONS[name] for name in sorted(called)), *declarations])


def _check(backward: Op, text: str) -> None:
    """It may be past a limit. And a mask follows the order of its axes, which a spec cannot choose."""
    (written,) = frontend.check(text, f"<{backward.name}>").values()
    if _random_numbers(written) != _random_numbers(backward):
        raise SpecError(
            f"{backward.name} cannot be written, because its `dropout` would get another mask\n"
            "help: give the op an input that has all the axes of the value that is dropped"
        )


def _random_numbers(op: Op) -> set[Node]:
    return {node for node in walk(op.values) if is_map(node, "uniform")}
