"""Settles the axes of a finished recording: where each gets its size, and which become the group `...`."""

from collections.abc import Iterable, Sequence
from itertools import combinations, groupby, islice
from typing import Any

import sympy

from normgen.torch.translation.private import Mod, PythonMod
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.size_terms import is_derivable
from normgen.torch.translation.sizes import Axis, Dim, Sizes, flat, leaves
from normgen.torch.translation.terms import Term, Value

Shape = Sequence[Dim]
ALONG_ONE_AXIS = ("cumsum", "cumprod", "cummax", "cummin", "argmax", "argmin", "argtop")


def settle(
    sizes: Sizes,
    inputs: Sequence[Shape],
    used: Dim,
    values: Iterable[Value],
    terms: Iterable[Term],
    branches: Iterable[Any],
) -> Dim:
    """Gives each axis that is `used` a size. Returns those that do not take it from an input's shape."""
    for condition in branches:
        if condition.is_Equality and len(condition.free_symbols) == 1 and not condition.has(Mod, PythonMod):
            sizes.pin(condition.lhs - condition.rhs)
    together = [value.dims for value in values]
    spans = [*map(flat, together), *map(_span, terms)]  # a window is in a term, but in no tensor
    for axis in dict.fromkeys(leaves(used)):
        declared = flat(dim for shape in inputs for dim in shape)
        for twin in () if axis in declared else declared:
            if sizes.of([twin]) == sizes.of([axis]) and not any(
                {axis, twin} <= set(leaves(span)) for span in spans
            ):
                sizes.unify((twin,), (axis,))
                break
    if any(len(set(flat(dims))) < len(flat(dims)) for dims in together):
        raise Untranslatable("the translator cannot pair these two dimensions of one tensor with each other")
    dims = [leaves(dim) for shape in inputs for dim in shape]
    while (found := _sizing(sizes, dims, used))[1]:
        sizes.pin(sizes.of(found[1][:1]))
    return found[0]


def _span(term: Term) -> Dim:
    """Axes that must stay distinct."""
    own = [each.axes for each in term.operands] if term.parts else []
    return flat([term.axes, term.whole, *term.parts, *own])


def _sizing(sizes: Sizes, dims: Sequence[Dim], used: Dim) -> tuple[Dim, Dim]:
    """The axes whose sizes are formulas of others', and those that nothing gives a size."""
    declared, derived = flat(dims), list[Axis]()
    known = {axis for axis in declared if sizes.of([axis]).is_number}

    def follows(axis: Axis) -> bool:
        size, axes = in_axes(sizes.of([axis]), sizes)
        return is_derivable(size) and all(axes[symbol] in known for symbol in size.free_symbols)

    while pending := [axis for axis in dict.fromkeys(declared) if axis not in known]:
        found = [rest[0] for dim in dims if len(rest := [axis for axis in dim if axis not in known]) == 1]
        if not found and (found := list(islice(filter(follows, pending), 1))):
            derived += found
        if not found:
            return (), tuple(pending)
        known.update(found)
    others = [axis for axis in dict.fromkeys(leaves(used)) if axis not in known]
    return (*derived, *others), tuple(axis for axis in others if not follows(axis))


def in_axes(expression: Any, sizes: Sizes, if_empty: bool = True) -> tuple[Any, dict[sympy.Symbol, Axis]]:
    """With a symbol for each factor of the inputs' dimensions, and the axes that those stand for."""
    sign, axes, dims = {"nonnegative" if if_empty else "positive": True}, {}, {}
    numbers = {axis: number for number, axis in enumerate(leaves(sizes.axes.values()))}
    for symbol in expression.free_symbols:
        dims[symbol] = sympy.S.One
        for axis in leaves([sizes.axes[symbol]]):
            axes[own := sympy.Symbol(f"axis{numbers[axis]}", integer=True, **sign)] = axis
            dims[symbol] *= size if (size := sizes.of([axis])).is_number else own
    return expression.xreplace(dims), axes


def is_implied(condition: Any, sizes: Sizes, if_empty: bool = True) -> bool:
    """Whether every call that fits the op's signature meets it, or every such call with no empty axis."""
    return in_axes(sympy.sympify(condition), sizes, if_empty)[0] == sympy.true


def group(
    sizes: Sizes, inputs: Sequence[Shape], outputs: Sequence[Shape], terms: Sequence[Term], named: Dim
) -> Dim:
    """The run of dimensions that is best left open. The compiler takes a group for no width of the model.

    The axes that are `named` cannot be in it.
    """
    shapes = [[leaves(dim) for dim in shape] for shape in (*inputs, *outputs)]
    widest = max(shapes[: len(inputs)], key=lambda shape: len(flat(shape)))
    smaller = [flat(shape) for shape in shapes[: len(inputs)] if 0 < len(flat(shape)) < len(flat(widest))]
    reductions = [leaves(term.over) for term in terms if term.operands]
    fixed = {axis for shape in shapes for dim in shape if len(dim) > 1 for axis in dim}
    fixed |= set(named)
    fixed |= {axis for axes in smaller if len(axes) == 1 or axes in reductions for axis in axes}
    for term in terms:
        fixed.update(flat([*term.indexed, term.whole, *term.parts]))
        fixed.update(leaves(term.over) if term.head in ("index", *ALONG_ONE_AXIS) else ())
    lists = [flat(shape) for shape in shapes] + [leaves(term.over) for term in terms]

    def company(dim: Dim) -> Any:
        is_open = len(dim) == 1 and dim[0] not in fixed and not sizes.of(dim).is_number
        return is_open and [dim[0] in axes for axes in lists]

    def is_group(run: Dim) -> bool:
        if run == widest[-1] and not (run[0].is_spatial or smaller):
            return False
        dims: list[Dim] = [(axis,) for axis in run]
        return all(_holds(shape, dims) for shape in shapes if run[0] in flat(shape))

    runs = [flat(dims) for key, dims in groupby(widest, company) if key]
    return max(reversed(list(filter(is_group, runs))), key=len, default=())


def _holds(shape: list[Dim], run: list[Dim]) -> bool:
    return any(shape[start:end] == run for start, end in combinations(range(len(shape) + 1), 2))


def is_resized(output: Shape, first: Shape, inputs: Sequence[Shape]) -> bool:
    """Whether it is the first input with other sizes in some places, as after pooling, and like no input."""
    if len(output) != len(first) or any(set(flat(output)) == set(flat(shape)) for shape in inputs):
        return False
    places = {axis: place for place, dim in enumerate(first) for axis in leaves(dim)}
    own = [(place, axis) for place, dim in enumerate(output) for axis in leaves(dim)]
    has_new = not set(flat(output)) <= set(flat(map(flat, inputs)))
    return has_new and len(first) > 2 and all(places.get(axis, place) == place for place, axis in own)


def suggested_name(axis: Axis, shapes: Sequence[Shape]) -> str:
    """Letters, the best first."""
    for shape in shapes:
        for place, dim in enumerate(map(leaves, shape)):
            if axis in dim:
                if len(dim) > 1:
                    return "GKPQ"
                if place == 0 and len(shape) > 1:
                    return "NMV"
                return "DEF" if place == len(shape) - 1 else "CHWAB"
    return axis.letters
