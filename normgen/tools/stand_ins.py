"""Adjusts the sizes that stand in for `?`, so that they meet an op's sums and leave no derived axis empty."""

from collections.abc import Collection

from normgen.ir.nodes import AxisSum
from normgen.ir.sizes import Extents, SizeRules, holds, sides, size_from

_ROUNDS = 64


def fitted(rules: SizeRules, extents: Extents, unknown: Collection[str]) -> Extents:
    """With the derived sizes. Only the axes `unknown` change, and if they cannot fit, the call says why."""
    extents, free = dict(extents), [axis for axis in unknown if axis not in rules.derived]
    for _ in range(_ROUNDS):
        extents = _derived(rules, extents)
        unmet = [each for each in rules.sums if not holds(each, extents)]
        short = [axis for axis in rules.derived if axis in unknown and extents[axis][0] < 2]
        changed = next((new for axis in short if (new := _lengthened(rules, extents, axis, free))), None)
        changed = changed or next((new for each in unmet if (new := _met(rules, extents, each, free))), None)
        if changed is None:
            break
        extents = changed
    return {axis: tuple(max(size, 0) for size in sizes) for axis, sizes in _derived(rules, extents).items()}


def _derived(rules: SizeRules, extents: Extents) -> Extents:
    extents = dict(extents)
    for axis, expression in rules.derived.items():
        extents[axis] = (size_from(expression, extents),)
    return extents


def _resized(rules: SizeRules, extents: Extents, axis: str, size: int) -> Extents:
    return _derived(rules, extents | {axis: (*extents[axis][:-1], size)})


def _lengthened(rules: SizeRules, extents: Extents, axis: str, free: list[str]) -> Extents | None:
    """Doubles a size that it follows from, or else halves one."""
    sources = [each for each in sorted(rules.sources(axis)) if each in free and extents[each]]
    for scale in (2, 0.5, 64):
        for source in sources:
            new = _resized(rules, extents, source, max(1, int(extents[source][-1] * scale)))
            if new[axis] > extents[axis]:
                return new
    return None


def _met(rules: SizeRules, extents: Extents, axis_sum: AxisSum, free: list[str]) -> Extents | None:
    """Solves for one size, or else halves the largest."""

    def excess(sizes: Extents) -> int:
        whole, terms = sides(axis_sum, sizes)
        return whole - terms

    named = (axis for each in (axis_sum.whole, *axis_sum.terms) for axis in each)
    sources = [
        each for axis in named for each in sorted(rules.sources(axis)) if each in free and extents[each]
    ]
    for source in sources:
        size = extents[source][-1]
        slope = excess(_resized(rules, extents, source, size + 1)) - excess(extents)
        for tried in (size - excess(extents) // (slope or 1), *range(size + 1, size + _ROUNDS)):
            if tried > 0 and not excess(new := _resized(rules, extents, source, tried)):
                return new
    largest = max(sources, key=lambda source: extents[source][-1], default="")
    return (
        _resized(rules, extents, largest, extents[largest][-1] // 2)
        if largest and extents[largest][-1] > 1
        else None
    )
