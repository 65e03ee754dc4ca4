"""One pass over the elements that a thread has in its registers."""

from collections.abc import Callable
from dataclasses import dataclass

from normgen.codegen.scope import Scope
from normgen.schedule.loop_ir.nest import ROLLED, Loop, Loops


def _nothing(scope: Scope) -> None:
    pass


@dataclass(frozen=True)
class Visitor:
    """What is done with each element, and before and after the loop `around`, if there is one."""

    loops: Loops
    element: Callable[[Scope], None]
    around: Loop | None = None
    before: Callable[[Scope], None] = _nothing
    after: Callable[[Scope], None] = _nothing


def sweep(scope: Scope, visitors: list[Visitor]) -> None:
    """Visitors share the loops that they have in common."""
    by_next: dict[Loop, list[Visitor]] = {}
    for visitor in visitors:
        if missing := visitor.loops - scope.loops - ROLLED:
            by_next.setdefault(min(missing), []).append(visitor)
        else:
            visitor.element(scope)
    for loop, group in sorted(by_next.items(), reverse=True):
        framed = [visitor for visitor in group if visitor.around == loop]
        for visitor in framed:
            visitor.before(scope)
        with scope.inside([loop]) as body:
            sweep(body, group)
        for visitor in framed:
            visitor.after(scope)
