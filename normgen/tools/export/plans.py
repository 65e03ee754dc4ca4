"""A plan in terms of a launcher's arguments: when it fits, and what it launches."""

import re
from collections.abc import Mapping

from normgen.codegen.plan import BAD_INDEX, WORKSPACE, Address, Argument, Keyword, Launch
from normgen.ir.ranking import MOST_PLACES
from normgen.schedule.int_expr import SMS, IntExpr, evaluate, product, to_c
from normgen.schedule.pattern import NARROW_LIMIT
from normgen.tools.builds import Unit
from normgen.tools.examples import ExampleCall
from normgen.tools.export.interface import Extent, Interface
from normgen.tools.export.views import LaunchView, PlanView

_INCLUDE = re.compile(r"^#include .*\n", re.MULTILINE)
# More elements than any GPU holds, and few enough that no expression overflows.
_WIDE_LIMIT = 2**40


def plan_view(interface: Interface, call: ExampleCall, unit: Unit) -> PlanView:
    symbols = _symbols(interface, call, unit)
    writer = _Writer(interface, symbols)
    return PlanView(
        unit.entry.arch,
        _conditions(interface, call, unit, symbols),
        writer.expression(unit.plan.cost.workspace_bytes),
        [_INCLUDE.sub("", kernel.source).strip() for kernel in unit.plan.kernels],
        [writer.step(step) for step in unit.plan.steps],
    )


def _symbols(interface: Interface, call: ExampleCall, unit: Unit) -> dict[str, IntExpr]:
    """The pattern's symbols, from the launcher's sizes. Arrays have no gaps, so those give the strides."""
    pattern = unit.plan.pattern
    sizes = {
        name: product(call.sizes[axis][at] or interface.sizes[axis, at] for axis, at in extents)
        for name, extents in _extents_of_dims(unit).items()
    }
    symbols = {dim.size: sizes[dim.name] for dim in pattern.dims if isinstance(dim.size, str)}
    orders = {layout.tensor: [name for name, _ in layout.strides] for layout in pattern.layouts}
    for symbol, tensor, name, _ in pattern.free_strides:
        inner = orders[tensor][: orders[tensor].index(name)]
        symbols[symbol] = product(sizes[dim] for dim in inner)
    return symbols | {SMS: "sms"}


def _extents_of_dims(unit: Unit) -> dict[str, list[Extent]]:
    """The dims of a group are runs of its extents; the example's sizes show where each one ends."""
    pattern, extents = unit.plan.pattern, unit.job.extents
    example = pattern.measure(unit.job.geometry)
    assert example is not None, "only plans that fit their example are exported"
    waiting = {axis: list(range(len(sizes))) for axis, sizes in extents.items()}
    runs: dict[str, list[Extent]] = {}
    for dim in pattern.dims:
        runs[dim.name], size = [], 1
        while size != evaluate(dim.size, example):
            at = waiting[dim.axis].pop(0)
            runs[dim.name].append((dim.axis, at))
            size *= extents[dim.axis][at]
    return runs


def _conditions(
    interface: Interface, call: ExampleCall, unit: Unit, symbols: Mapping[str, IntExpr]
) -> list[str]:
    pattern, conditions = unit.plan.pattern, []
    for (axis, at), name in interface.sizes.items():
        size = call.sizes[axis][at]
        conditions.append(f"{name} > 0" if size is None else f"{name} == {size}")
    for top in unit.job.program.rankings:
        places = interface.sizes[top.into, 0] if top.into else "1"
        conditions += [f"{places} <= {interface.sizes[top.axis, 0]}", f"{places} <= {MOST_PLACES}"]
    for tensor in (name for name in interface.tensors if unit.job.views[name].dtype.is_packed):
        conditions.append(f"{interface.names_of(interface.extents(tensor))[-1]} % 2 == 0")
    limit = _WIDE_LIMIT if pattern.wide else NARROW_LIMIT
    groups = [interface.extents(tensor) for tensor in interface.tensors]
    groups += [[extent for extent in interface.sizes if extent[0] == dim.axis] for dim in pattern.dims]
    for extents in groups:
        has_unknown = any(call.sizes[axis][at] is None for axis, at in extents)
        is_empty = any(call.sizes[axis][at] == 0 for axis, at in extents)
        if has_unknown and not is_empty and not any(set(extents) < set(other) for other in groups):
            conditions.append(f"fewer_than({limit}, {', '.join(interface.names_of(extents))})")
    multiples = [(dim.size, dim.multiple_of) for dim in pattern.dims if isinstance(dim.size, str)]
    multiples += [(symbol, multiple_of) for symbol, _, _, multiple_of in pattern.free_strides]
    for symbol, multiple_of in multiples:
        # What the `build` line fixes has passed already, in the example.
        if multiple_of > 1 and not isinstance(symbols[symbol], int):
            conditions.append(f"{to_c(symbols[symbol])} % {multiple_of} == 0")
    return list(dict.fromkeys(conditions + interface.rules))


class _Writer:
    def __init__(self, interface: Interface, symbols: Mapping[str, IntExpr]) -> None:
        self._interface, self._symbols = interface, symbols

    def expression(self, expression: IntExpr) -> str:
        return to_c(expression, self._spell)

    def _spell(self, symbol: str) -> str:
        value = self._symbols[symbol]
        return f"{value}LL" if isinstance(value, int) else to_c(value)  # a product of `int`s could overflow

    def step(self, step: Launch) -> LaunchView:
        blocks, arguments = self.expression(step.blocks), [self._argument(each) for each in step.arguments]
        return LaunchView(step.kernel.name, blocks, step.threads, step.shared_bytes, arguments)

    def _argument(self, argument: Argument) -> str:
        if isinstance(argument, Keyword):
            return self._interface.keywords[argument.name]
        if not isinstance(argument, Address):
            return self.expression(argument.value)
        base = {**self._interface.tensors, WORKSPACE: "workspace", BAD_INDEX: "bad_index"}[argument.base]
        offset = f", {self.expression(argument.offset)}" if argument.offset else ""
        return f"Address{{{base}{offset}}}"
