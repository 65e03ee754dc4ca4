"""Brings the operands of an operator onto common axes, also where those cannot simply become one."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import mul

from normgen.torch.translation.calls import Recording
from normgen.torch.translation.sizes import Dim, flat, leaves
from normgen.torch.translation.terms import Value, gather, index, term


def aligned(recording: Recording, values: Sequence[Value]) -> list[Value]:
    """The same values, with one dimension at each place from the end. The first keeps its own.

    Where two dimensions of one tensor meet, as in `x + x.T` or `x[:, None] - x`, a gather renames one.
    """
    sizes, found = recording.sizes, list[Value]()
    common: list[Dim] = [()] * max((len(value.dims) for value in values), default=0)
    for value in values:
        dims, first = list(value.dims), len(common) - len(value.dims)
        for place, own in enumerate(value.dims):
            if own and (wanted := common[first + place]):
                if _can_unify(recording, own, wanted, common):
                    sizes.unify(wanted, own)
                else:
                    sizes.equate(sizes.of(wanted), sizes.of(own))
                    dims[place] = wanted
            elif own:
                if found and not set(leaves(own)).isdisjoint(flat(common)):
                    dims[place] = sizes.new_dim(sizes.of(own))
                common[first + place] = dims[place]
        renamed = {old: index(new) for old, new in zip(value.dims, dims, strict=True) if old != new}
        found.append(value._replace(term=gather(value.term, renamed), dims=tuple(dims)))
    return found


def onto(recording: Recording, value: Value, dims: Sequence[Dim]) -> Value:
    """A value that broadcasts to these dimensions."""
    _, moved = aligned(recording, [Value(term(0), tuple(dims), value.dtype), value])
    recording.sizes.fit(moved.dims, dims)
    return moved


def beside(recording: Recording, dims: Sequence[Dim], values: Sequence[Value]) -> list[Value]:
    """The values, aligned with each other, and with none of the axes of `dims`."""
    rank = max(len(value.dims) for value in values)
    return aligned(recording, [Value(term(0), (*dims, *[()] * rank), values[0].dtype), *values])[1:]


def _can_unify(recording: Recording, first: Dim, second: Dim, common: Sequence[Dim]) -> bool:
    ours, theirs = list(leaves(first)), list(leaves(second))
    for end in (0, -1):
        while ours and theirs and ours[end] is theirs[end]:
            del ours[end], theirs[end]
    if not (ours and theirs):
        return ours == theirs
    example = recording.sizes.example
    cuts = [list(accumulate((example(axis.size) for axis in axes), mul)) for axes in (ours, theirs)]
    if any(larger % smaller for smaller, larger in pairwise(sorted({*cuts[0], *cuts[1]}))):
        return False
    shapes = {tuple(common), *(value.dims for value in recording.history)}
    return not any(
        axes.intersection(ours) and axes.intersection(theirs) for axes in map(set, map(flat, shapes))
    )
