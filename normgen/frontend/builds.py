"""Checks a `build` line as the call that it stands for."""

import math

from normgen.diagnostics import Code, Diagnostics, Mistake, Span, listing, suggestion
from normgen.frontend import syntax
from normgen.frontend.spellings import dtype_of, integer_of, number_of
from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import factors_text
from normgen.ir.op import Build, Example, Input, Op, Slot, is_group, shape_text
from normgen.ir.sizes import SizeFault

Sizes = tuple[int | None, ...]


def check_build(line: syntax.Build, op: Op, diagnostics: Diagnostics) -> Build:
    build = Build({}, {})
    places: dict[str, Span] = {}
    earlier = len(diagnostics.mistakes)
    for argument in line.arguments:
        name = argument.name.text
        with diagnostics.collecting():
            if name in build.inputs or name in build.parameters:
                raise Mistake(Code.DUPLICATE, f"`{name}` is given twice", argument.name.span, "remove one")
            if isinstance(argument, syntax.Setting):
                build.parameters[name] = _setting(argument, op)
            else:
                build.inputs[name] = _example(argument, op)
                places[name] = argument.span
    if len(diagnostics.mistakes) == earlier:
        with diagnostics.collecting():
            _check_sizes(build, op, places)
    return build


def size_steps(op: Op) -> int:
    """The work that each of the op's `build` lines takes, however short the line is."""
    formulas = sum(len(walk([formula])) for formula in op.sizes.derived.values())
    return formulas + sum(len(term) + 1 for each in op.sizes.sums for term in each.terms)


def _unknown(name: syntax.Name, op: Op) -> Mistake:
    inputs, parameters = [tensor.name for tensor in op.inputs], [entry.name for entry in op.parameters]
    if name.text in inputs:
        message, fix = f"`{name.text}` is an input", f"write it like `{name.text}: f32[8, 64]`"
    elif name.text in parameters:
        message, fix = f"`{name.text}` is a parameter", f"write it like `{name.text} = 1`"
    else:
        message = f"`{op.name}` has no input or parameter `{name.text}`"
        fix = suggestion(name.text, inputs + parameters, f"it takes {listing(inputs + parameters)}")
    return Mistake(Code.BAD_BUILD, message, name.span, fix)


def _setting(setting: syntax.Setting, op: Op) -> int | float:
    parameter = next((entry for entry in op.parameters if entry.name == setting.name.text), None)
    if parameter is None:
        raise _unknown(setting.name, op)
    if parameter.kind is Kind.INT:
        return integer_of(setting.value, parameter.name, is_size=parameter.name in op.axes)
    return float(number_of(setting.value))


def _example(example: syntax.Example, op: Op) -> Example:
    tensor = next((tensor for tensor in op.inputs if tensor.name == example.name.text), None)
    if tensor is None:
        raise _unknown(example.name, op)
    if example.dtype is not None and example.dtype.text.lower() == "none" and example.sizes is None:
        if tensor.default is None:
            fix = "only an input with a default may be `none`; give a dtype, or leave it out of this line"
            raise Mistake(Code.BAD_BUILD, f"`{tensor.name}` is required", example.span, fix)
        return Example(absent=True)
    dtype = None if example.dtype is None else _dtype(example.dtype, op, tensor)
    if example.layout is not None:
        if example.layout.text.lower() != "channels_last":
            message = f"unknown layout `{example.layout.text}`"
            raise Mistake(Code.BAD_BUILD, message, example.layout.span, "write `channels_last`, or nothing")
        if len(example.sizes or ()) < 3:
            message = "`channels_last` needs three or more axes"
            raise Mistake(Code.BAD_BUILD, message, example.layout.span, "remove it")
    return Example(dtype, example.sizes, channels_last=example.layout is not None)


def _dtype(name: syntax.Name, op: Op, tensor: Input) -> DType:
    dtype, allowed = dtype_of(name), op.dtypes_of(tensor)
    if dtype not in allowed:
        fix = f"it takes {listing(map(str, allowed), 'or')}"
        raise Mistake(Code.BAD_BUILD, f"`{tensor.name}` cannot be {dtype}", name.span, fix)
    return dtype


def _sizes_by_slot(tensor: Input, sizes: Sizes, place: Span) -> list[tuple[Slot, Sizes]]:
    """Each slot of the shape with the sizes that it covers: one, or any number for a group."""
    has_group = any(is_group(axis) for slot in tensor.shape for axis in slot)
    spare = len(sizes) - (len(tensor.shape) - has_group)
    if spare < 0 or (spare and not has_group):
        wanted = f"{len(tensor.shape) - has_group}{' or more' * has_group}"
        message = f"the number of sizes does not fit `{tensor.name}: {shape_text(tensor.shape)}`"
        raise Mistake(Code.BAD_BUILD, message, place, f"give {wanted}, not {len(sizes)}")
    pairs = []
    for slot in tensor.shape:
        count = spare if any(map(is_group, slot)) else 1
        pairs.append((slot, sizes[:count]))
        sizes = sizes[count:]
    return pairs


def _check_sizes(build: Build, op: Op, places: dict[str, Span]) -> None:
    """One name is one size, and a split axis is the product of its factors."""
    known: dict[Slot, Sizes] = {(): (1,)}
    for parameter in op.parameters:
        value = build.parameters.get(parameter.name, parameter.default)
        if parameter.name in op.axes and value is not None:
            known[parameter.name,] = (int(value),)
    splits: dict[Slot, tuple[int, Span]] = {}
    for tensor in op.inputs:
        given = build.inputs.get(tensor.name, Example()).sizes
        if given is None:
            continue
        for slot, sizes in _sizes_by_slot(tensor, given, places[tensor.name]):
            known[slot] = _agreed(slot, known.get(slot, sizes), sizes, places[tensor.name])
            if len(slot) > 1 and sizes[0] is not None:
                splits[slot] = sizes[0], places[tensor.name]
    followed: dict[Slot, Sizes] = {}
    for _ in splits:  # a factor that one split gives may settle another
        before = dict(known)
        for slot, (size, place) in splits.items():
            _divide(slot, size, known, place)
            if known != followed:
                _follow(op, known, place)
                followed = dict(known)
        if known == before:
            break
    for place in list(places.values())[:1]:
        _follow(op, known, place)


def _follow(op: Op, known: dict[Slot, Sizes], place: Span) -> None:
    """Adds the derived sizes."""
    whole = {slot[0]: sizes for slot, sizes in known.items() if len(slot) == 1 and None not in sizes}
    extents = {axis: tuple(size or 0 for size in sizes) for axis, sizes in whole.items()}
    try:
        op.sizes.apply(extents)
    except SizeFault as fault:
        raise Mistake(Code.BAD_BUILD, str(fault), place, "change the sizes, or write `?`") from None
    known.update(((axis,), sizes) for axis, sizes in extents.items())


def _agreed(slot: Slot, earlier: Sizes, sizes: Sizes, place: Span) -> Sizes:
    pairs = list(zip(earlier, sizes, strict=False))
    if len(earlier) != len(sizes) or any(None not in pair and pair[0] != pair[1] for pair in pairs):
        here, there = (_sizes_text(found) for found in (sizes, earlier))
        message = f"`{factors_text(slot)}` is {here} here, but must be {there}"
        raise Mistake(Code.BAD_BUILD, message, place, "give each axis one size throughout the call, or `?`")
    return tuple(new if old is None else old for old, new in pairs)


def _sizes_text(sizes: Sizes) -> str:
    text = ", ".join("?" if size is None else str(size) for size in sizes)
    return text if len(sizes) == 1 else f"[{text}]"


def _divide(slot: Slot, size: int, known: dict[Slot, Sizes], place: Span) -> None:
    factors = {axis: found for axis in slot if (found := known.get((axis,), (None,))[0]) is not None}
    unknown = [axis for axis in slot if axis not in factors]
    product = math.prod(factors.values())
    if (size % product if unknown and product else size - product) != 0:
        given = " and ".join(f"`{axis}` = {found}" for axis, found in factors.items())
        fix = f"make it {'a multiple of ' * bool(unknown)}{product}, or change the factors"
        raise Mistake(
            Code.BAD_BUILD, f"{size} does not split as `{factors_text(slot)}` with {given}", place, fix
        )
    if len(unknown) == 1 and product:
        known[unknown[0],] = (size // product,)
