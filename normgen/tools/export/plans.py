"""A plan in terms of a launcher's arguments: when it fits, and what it launches."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from normgen.codegen.plan import BAD_INDEX, WORKSPACE, Address, Argument, Keyword, Launch
from normgen.ir.op import is_group
from normgen.ir.ranking import MOST_PLACES
from normgen.schedule.geometry import Geometry
from normgen.schedule.int_expr import (
    SMS,
    IntExpr,
    Operation,
    evaluate,
    product,
    same_product,
    times,
    to_c,
)
from normgen.schedule.pattern import NARROW_LIMIT, Pattern
from normgen.tools.builds import Unit
from normgen.tools.examples import ExampleCall
from normgen.tools.export.interface import Extent, Interface
from normgen.tools.export.views import LaunchView, PlanView

_INCLUDE = re.compile(r"^#include .*\n", re.MULTILINE)
# More elements than any GPU holds, and few enough that no expression overflows.
_WIDE_LIMIT = 2**40


class Choice(NamedTuple):
    """A plan that a launcher may take."""

    call: ExampleCall
    unit: Unit
    example: Geometry  # that fits its pattern


def plan_view(interface: Interface, choice: Choice) -> PlanView:
    fit, plan = _Fit(interface, choice), choice.unit.plan
    writer = _Writer(interface, fit.symbols)
    return PlanView(
        choice.unit.entry.arch,
        fit.size_conditions(),
        fit.stride_conditions(),
        writer.expression(plan.cost.workspace_bytes),
        [_INCLUDE.sub("", kernel.source).strip() for kernel in plan.kernels],
        [writer.step(step) for step in plan.steps],
    )


class _Fit:
    """What `Pattern.measure` finds and checks, in terms of a launcher's sizes and strides."""

    def __init__(self, interface: Interface, choice: Choice) -> None:
        self._interface, self._job, self._pattern = interface, choice.unit.job, choice.unit.plan.pattern
        self._fixed = {(axis, at): choice.call.sizes[axis][at] for axis, at in interface.sizes}
        self._runs = extents_of_dims(self._pattern, choice.example)
        self._limit = _WIDE_LIMIT if self._pattern.wide else NARROW_LIMIT
        self.symbols: dict[str, IntExpr] = {SMS: "sms"}
        for dim in self._pattern.dims:
            if isinstance(dim.size, str):
                self.symbols[dim.size] = self._count(self._runs[dim.name])
        for symbol, tensor, name, _ in self._pattern.free_strides:
            self.symbols[symbol] = self._stride(tensor, self._runs[name][-1])

    def size_conditions(self) -> list[str]:
        interface, conditions = self._interface, []
        for extent, name in interface.sizes.items():
            conditions.append(
                f"{name} > 0" if self._fixed[extent] is None else f"{name} == {self._fixed[extent]}"
            )
        for top in self._job.program.rankings:
            places = interface.sizes[top.into, 0] if top.into else "1"
            conditions += [f"{places} <= {interface.sizes[top.axis, 0]}", f"{places} <= {MOST_PLACES}"]
        for tensor in (name for name in interface.tensors if self._job.views[name].dtype.is_packed):
            conditions.append(f"{interface.names_of(interface.extents(tensor))[-1]} % 2 == 0")
        groups = [interface.extents(tensor) for tensor in interface.tensors]
        groups += [[each for each in interface.sizes if each[0] == dim.axis] for dim in self._pattern.dims]
        for extents in groups:
            sizes = [self._fixed[extent] for extent in extents]
            if None in sizes and 0 not in sizes and not any(set(extents) < set(other) for other in groups):
                conditions.append(f"fewer_than({self._limit}, {', '.join(interface.names_of(extents))})")
        for dim in self._pattern.dims:
            if isinstance(dim.size, str):
                conditions += self._divisible(dim.size, dim.multiple_of)
        return list(dict.fromkeys(conditions + interface.rules))

    def stride_conditions(self) -> list[str]:
        interface, conditions = self._interface, []
        layouts = {
            layout.tensor: layout
            for layout in self._pattern.layouts
            if all(self._fixed[extent] != 0 for extent in interface.extents(layout.tensor))
        }
        for tensor in filter(interface.strides.get, layouts):
            conditions.append(f"layouts.{interface.tensors[tensor]}.reach() < {self._limit}")
        for tensor, layout in layouts.items():
            for name, stride in layout.strides:
                expected = self._in_arguments(stride)
                for extent in reversed(self._runs[name]):
                    if self._fixed[extent] != 1 and not same_product(
                        found := self._stride(tensor, extent), expected
                    ):
                        conditions.append(f"{to_c(found)} == {to_c(expected)}")
                    expected = times(expected, self._count([extent]))
        for symbol, tensor, _, multiple_of in self._pattern.free_strides:
            conditions += self._divisible(symbol, multiple_of) if tensor in layouts else []
        return list(dict.fromkeys(conditions))

    def _in_arguments(self, stride: IntExpr) -> IntExpr:
        if isinstance(stride, Operation):
            assert stride.function == "*", "a stride is a product"
            return times(self._in_arguments(stride.left), self._in_arguments(stride.right))
        return stride if isinstance(stride, int) else self.symbols[stride]

    def _divisible(self, symbol: str, by: int) -> list[str]:
        """What the `build` line fixes has passed already, in the example."""
        value = self.symbols[symbol]
        return [f"{to_c(value)} % {by} == 0"] if by > 1 and not isinstance(value, int) else []

    def _count(self, extents: Iterable[Extent]) -> IntExpr:
        return product(self._fixed[extent] or self._interface.sizes[extent] for extent in extents)

    def _stride(self, tensor: str, extent: Extent) -> IntExpr:
        order = self._interface.memory_order(tensor)
        if extent in self._interface.strides.get(tensor, ()):
            return f"layouts.{self._interface.tensors[tensor]}.strides[{order.index(extent)}]"
        return self._count(order[order.index(extent) + 1 :])


def extents_of_dims(pattern: Pattern, example: Geometry) -> dict[str, list[Extent]]:
    """The dims of a group are runs of its extents; the example's sizes show where each one ends."""
    symbols = pattern.measure(example)
    assert symbols is not None, "only plans that fit their example are exported"
    waiting = {axis: list(range(len(sizes))) for axis, sizes in example.extents.items()}
    runs: dict[str, list[Extent]] = {}
    for dim in pattern.dims:
        runs[dim.name], size = [], 1
        while size != evaluate(dim.size, symbols) or not (runs[dim.name] or is_group(dim.axis)):
            at = waiting[dim.axis].pop(0)
            runs[dim.name].append((dim.axis, at))
            size *= example.extents[dim.axis][at]
    return runs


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
