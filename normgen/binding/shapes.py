"""Between the dimensions of arrays and the named axes of a signature."""

from collections.abc import Mapping
from math import prod
from operator import length_hint

from normgen.binding.view import View
from normgen.errors import CallError
from normgen.ir.nodes import factors_text
from normgen.ir.op import Input, Op, Shape, Slot, is_group, shape_axes, shape_text
from normgen.ir.sizes import Extents, SizeFault


def _is_group(slot: Slot) -> bool:
    return len(slot) == 1 and is_group(slot[0])


def shape_as_given(op: Op, declared: Input, view: View) -> Shape:
    """A tensor with no axes may have dimensions of size one, and so may its batches and derivatives."""
    extra = view.shape[len(declared.shape) :]
    may_have = not declared.shape or (op.origin is not None and not any(map(_is_group, declared.shape)))
    return declared.shape + ((),) * len(extra) if may_have and all(n == 1 for n in extra) else declared.shape


def bind_axes(op: Op, inputs: Mapping[str, View], sizes: Mapping[str, int]) -> Extents:
    """The sizes of the axes, from the inputs that are given and the parameters that name an axis."""
    for axis in (axis for axis, size in sizes.items() if size < 0):  # a traced graph passes it unchecked
        raise CallError(
            f"{op.name}: the parameter `{axis}` is the size of an axis, and cannot be {sizes[axis]}"
        )
    extents: Extents = {axis: (size,) for axis, size in sizes.items()}
    origins = {axis: f"the parameter {axis} = {size}" for axis, size in sizes.items()}
    splits: list[tuple[Slot, int, str]] = []
    for declared in op.inputs:
        if declared.name not in inputs:
            continue
        view = inputs[declared.name]
        origin = f"`{declared.name}: {shape_text(declared.shape)}` of shape {list(view.shape)}"
        shape, origin = view.in_elements.shape, origin + " in pairs" * view.dtype.is_packed
        for slot, found in _deal(op, shape_as_given(op, declared, view), shape, origin):
            if len(slot) > 1:
                splits.append((slot, found[0], origin))
            elif not slot:
                if found != (1,):
                    raise CallError(f"{op.name}: {origin} has size {found[0]} where 1 is declared")
            elif extents.setdefault(slot[0], found) != found:
                here, there = (list(of) if _is_group(slot) else of[0] for of in (found, extents[slot[0]]))
                raise CallError(
                    f"{op.name}: `{slot[0]}` is {here} in {origin}, but {there} in {origins[slot[0]]}; "
                    "one name is one size"
                )
            else:
                origins.setdefault(slot[0], origin)
    _apply_rules(op, extents)
    while splits:
        # Those with the fewest unknown factors first; an empty axis says least about its factors.
        splits.sort(key=lambda split: (len(set(split[0]) - extents.keys()), split[1] == 0))
        _solve_split(op, *splits.pop(0), extents)
        _apply_rules(op, extents)
    return extents


def _apply_rules(op: Op, extents: Extents) -> None:
    try:
        op.sizes.apply(extents)
    except SizeFault as fault:
        raise CallError(f"{op.name}: {fault}") from None


def _deal(op: Op, declared: Shape, shape: tuple[int, ...], origin: str) -> list[tuple[Slot, tuple[int, ...]]]:
    """The dimensions that each slot stands for."""
    fixed = sum(not _is_group(slot) for slot in declared)
    has_group = fixed < len(declared)
    if len(shape) < fixed or (len(shape) > fixed and not has_group):
        needed = f"at least {fixed}" if has_group else fixed
        raise CallError(f"{op.name}: {origin} has {len(shape)} dimensions, and needs {needed}")
    sizes = iter(shape)
    counts = [len(shape) - fixed if _is_group(slot) else 1 for slot in declared]
    return [(slot, tuple(next(sizes) for _ in range(n))) for slot, n in zip(declared, counts, strict=True)]


def _solve_split(op: Op, slot: Slot, size: int, origin: str, extents: Extents) -> None:
    unknown = [axis for axis in slot if axis not in extents]
    known = prod(extents[axis][0] for axis in slot if axis in extents)
    if len(unknown) > 1:
        raise CallError(
            f"{op.name}: cannot split `{factors_text(slot)}` in {origin}; "
            f"pass an input that gives the size of {' or '.join(f'`{axis}`' for axis in unknown)}"
        )
    rest = size // known if unknown and known else 1
    if known * rest != size:
        factors = ", ".join(f"{axis} = {extents[axis][0]}" for axis in slot if axis in extents)
        fault = "is no multiple of" if unknown else "is not the product of"
        raise CallError(f"{op.name}: `{factors_text(slot)}` is {size} in {origin}, which {fault} {factors}")
    extents.update((axis, (rest,)) for axis in unknown)


def dimensions(shape: Shape, extents: Extents) -> tuple[int, ...]:
    """The shape of the array."""
    sizes: list[int] = []
    for slot in shape:
        sizes += extents[slot[0]] if _is_group(slot) else [prod(extents[axis][0] for axis in slot)]
    return tuple(sizes)


def axis_strides(shape: Shape, view: View, extents: Extents) -> dict[str, tuple[int, ...]]:
    """An array's strides by axis, in elements."""
    steps = iter(view.in_elements.strides)
    by_axis: dict[str, tuple[int, ...]] = {}
    for slot in shape:
        if _is_group(slot):
            by_axis[slot[0]] = tuple(next(steps) for _ in extents[slot[0]])
            continue
        step = next(steps)
        halved = view.dtype.is_packed and not length_hint(steps) and step != 1  # it leads over two elements
        for axis in reversed(slot):
            by_axis[axis] = (step,)
            step, halved = step * extents[axis][0] // (2 if halved else 1), False
    return {axis: by_axis[axis] for axis in shape_axes(shape)}


def dimension_strides(shape: Shape, by_axis: Mapping[str, tuple[int, ...]], extents: Extents) -> list[int]:
    """For each dimension of `shape`, the stride in `by_axis` of its innermost axis that has a say."""
    strides: list[int] = []
    for slot in shape:
        if _is_group(slot):
            strides += by_axis[slot[0]]
        else:
            strides.append(next((by_axis[axis][0] for axis in reversed(slot) if extents[axis][0] > 1), 0))
    return strides
