"""Rids a program of `split` and `concat`: by slices of its tensors, or else by gathers."""

from dataclasses import replace
from math import prod

from normgen.ir.graph import walk
from normgen.ir.nodes import AxisSum, Concat, Gather, Node, Split
from normgen.ir.program import Program
from normgen.ir.sums_of_axes import as_gathers
from normgen.ir.verify import mentioned_axes
from normgen.schedule.loop_ir.positions import is_regular, step_along
from normgen.schedule.lowering.common_factor import with_common_factors
from normgen.schedule.lowering.context import LoweringOption, LoweringOptions
from normgen.schedule.lowering.slices import Slice, Slicer, sums_of
from normgen.schedule.pattern import Pattern

MOST_TAPS = 16


def without_parts(
    program: Program, pattern: Pattern, options: LoweringOptions
) -> tuple[Program, Pattern, dict[str, Slice]]:
    slices: dict[str, Slice] = {}
    if (windows := _short_windows(program, pattern)) and options.take(LoweringOption.TAPS):
        slicer = Slicer(program, pattern, slices)
        for each in windows:
            slicer.cut(each)
        program, pattern = slicer.program, slicer.pattern
    if not sums_of(walk(program.stores.values())):
        return program, pattern, slices
    program, pattern = _without_empty_terms(program, pattern)
    sums = sums_of(walk(program.stores.values()))
    if all(dim.size != 0 for dim in pattern.dims):
        slicer = Slicer(program, pattern, slices)
        slicer.load_parts()
        wholes = {axis for each in sums for axis in each.whole}
        is_done = not sums_of(slicer.nodes) and all(wholes.isdisjoint(node.axes) for node in slicer.nodes)
        if is_done or options.take(LoweringOption.SLICED):
            for each in () if is_done else (each for each in reversed(sums) if len(each.terms) > 1):
                slicer.cut(each)
            program, pattern = slicer.program, slicer.pattern
        program, pattern = with_common_factors(program, pattern)
    gathered = program.rewritten(lambda node: as_gathers(node) if isinstance(node, Split | Concat) else node)
    return gathered, pattern, slices


def _short_windows(program: Program, pattern: Pattern) -> list[AxisSum]:
    """As sums of single positions: the short axes that slide a gather along another."""
    sizes = {dim.axis: dim.size for dim in pattern.dims}
    found: dict[str, int] = {}
    for node in walk(program.stores.values()):
        for axis, position in (
            zip(node.indexed, node.positions, strict=True) if isinstance(node, Gather) else ()
        ):
            if is_regular(position) and step_along(position, axis) == 1:
                others = ((other, sizes[other]) for other in sorted(position.axes - {axis}))
                found |= {other: size for other, size in others if isinstance(size, int) and size > 1}
    fits = prod(found.values()) <= MOST_TAPS and 0 not in sizes.values()
    return [AxisSum((axis,), ((),) * size) for axis, size in found.items() if fits]


def _without_empty_terms(program: Program, pattern: Pattern) -> tuple[Program, Pattern]:
    empty = {dim.axis for dim in pattern.dims if dim.size == 0}

    def rule(node: Node) -> Node:
        if not isinstance(node, Split | Concat) or not empty.isdisjoint(node.axes):
            return node
        kept = [place for place, term in enumerate(node.sum.terms) if empty.isdisjoint(term)]
        axis_sum = AxisSum(node.sum.whole, tuple(node.sum.terms[place] for place in kept))
        if isinstance(node, Split):
            return Split(node.value, axis_sum, kept.index(node.place))
        joined = Concat(tuple(node.parts[place] for place in kept), axis_sum)
        return joined if joined.kind is node.kind else node

    program = program.rewritten(rule)
    nodes, tensors = walk(program.stores.values()), program.tensors.values()
    unused = empty.difference(*map(mentioned_axes, nodes), *(tensor.axes for tensor in tensors))
    return program, replace(pattern, dims=tuple(dim for dim in pattern.dims if dim.axis not in unused))
