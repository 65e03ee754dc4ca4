"""Makes one scatter of those from the corners of an interpolation, so that they can share their buckets."""

from collections import Counter
from dataclasses import replace
from functools import reduce
from operator import and_

from normgen.ir import graph
from normgen.ir.dtypes import Kind
from normgen.ir.nodes import Index, Map, Node, Scatter
from normgen.ir.primitives import apply
from normgen.ir.program import Program
from normgen.schedule.loop_ir.positions import is_computed_from_indices
from normgen.schedule.lowering.context import LoweringOption, LoweringOptions
from normgen.schedule.lowering.factors import factors_of, product_of
from normgen.schedule.pattern import Dim, Pattern

_MOST_CORNERS = 8


def with_stacked_corners(
    program: Program, pattern: Pattern, options: LoweringOptions
) -> tuple[Program, Pattern]:
    """Each sum of scatters that are alike gets a new axis, which counts them."""
    sums = {} if pattern.deterministic else _sums_of_scatters(graph.walk(program.stores.values()))
    if not sums or not options.take(LoweringOption.BUCKETS):
        return program, pattern
    stacked: dict[Node, Node] = {}
    for number, (total, scatters) in enumerate(sums.items()):
        axis, size, first = f"$corner{number or ''}", len(scatters), scatters[0]
        pattern = replace(pattern, dims=(*pattern.dims, Dim(axis, axis, size, size, size, size)))
        value, *positions = (
            _chosen(axis, each) for each in zip(*(s.operands for s in scatters), strict=True)
        )
        stacked[total] = Scatter(value, first.indexed, tuple(positions), first.over | {axis})
    labels = dict(program.labels)
    new = graph.replace(program.stores.values(), stacked, labels)
    stores = {name: new[value] for name, value in program.stores.items()}
    return replace(program, stores=stores, labels=labels), pattern


def _sums_of_scatters(nodes: list[Node]) -> dict[Node, list[Scatter]]:
    terms: dict[Node, list[Scatter]] = {}
    for node in nodes:
        match node:
            case Scatter(function="sum", reported=False, in_runs=False, kind=Kind.REAL):
                if any(at.axes and not is_computed_from_indices(at) for at in node.positions):
                    terms[node] = [node]
            case Map("add", (a, b)) if a in terms and b in terms and a is not b:
                if len({(s.indexed, s.over, s.axes) for s in (*terms[a], *terms[b])}) == 1:
                    terms[node] = terms.pop(a) + terms.pop(b)
    return {total: scatters for total, scatters in terms.items() if 1 < len(scatters) <= _MOST_CORNERS}


def _chosen(axis: str, values: tuple[Node, ...]) -> Node:
    """The one at each place of the axis. Common factors stay outside, so that only weights are chosen."""
    if len(set(values)) == 1:
        return values[0]
    if values[0].kind is Kind.REAL:
        factors = [Counter(factors_of(value)) for value in values]
        if common := reduce(and_, factors):
            weights = tuple(product_of(list((each - common).elements())) for each in factors)
            return product_of([*common.elements(), _chosen(axis, weights)])
    chosen = values[-1]
    for place, value in enumerate(values[:-1]):
        chosen = apply("where", apply("eq", Index(axis), place), value, chosen)
    return chosen
