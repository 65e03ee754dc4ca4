"""Rids a program of `split` and `concat`: by slices of its tensors, or else by gathers."""

from dataclasses import replace

from normgen.ir.graph import rewrite, walk
from normgen.ir.nodes import Concat, Node, Split
from normgen.ir.program import Program
from normgen.ir.sums_of_axes import as_gathers
from normgen.schedule.lowering.common_factor import with_common_factors
from normgen.schedule.lowering.context import LoweringOption, LoweringOptions
from normgen.schedule.lowering.slices import Slice, Slicer, sums_of
from normgen.schedule.pattern import Pattern


def without_parts(
    program: Program, pattern: Pattern, options: LoweringOptions
) -> tuple[Program, Pattern, dict[str, Slice]]:
    if not (sums := sums_of(walk(program.stores.values()))):
        return program, pattern, {}
    slices: dict[str, Slice] = {}
    if all(dim.size != 0 for dim in pattern.dims):
        slicer = Slicer(program, pattern)
        slicer.load_parts()
        wholes = {axis for each in sums for axis in each.whole}
        is_done = not sums_of(slicer.nodes) and all(wholes.isdisjoint(node.axes) for node in slicer.nodes)
        if is_done or options.take(LoweringOption.SLICED):
            for each in () if is_done else (each for each in reversed(sums) if len(each.terms) > 1):
                slicer.cut(each)
            program, pattern, slices = slicer.program, slicer.pattern, slicer.slices
        program, pattern = with_common_factors(program, pattern)

    def rule(node: Node) -> Node:
        return as_gathers(node) if isinstance(node, Split | Concat) else node

    labels = dict(program.labels)
    new = rewrite(program.stores.values(), rule, labels)
    stores = {name: new[value] for name, value in program.stores.items()}
    return replace(program, stores=stores, labels=labels), pattern, slices
