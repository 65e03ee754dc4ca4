"""Translates code again for calls that differ from the examples in something that it has looked at."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, product, starmap
from typing import Any

import torch

from normgen.adapters.torch.tensors import DTYPE_OF_TORCH
from normgen.binding.cases import Case
from normgen.binding.shapes import Extents, bind_axes, dimensions
from normgen.binding.view import View
from normgen.ir.op import Op
from normgen.torch.translation.assumptions import INTEGERS, REALS, family
from normgen.torch.translation.runs import TensorFacts, TracedCode

ANY_SIZE = 3
# A run takes a few milliseconds. Calls that are left over raise, and the likeliest come first.
_MOST_RUNS, _MOST_RUNS_AT_OTHER_RANKS, _MOST_CANDIDATES = 128, 16, 1024
_GROUP_RANKS = range(5)
_MOVED_ONLY = (
    *INTEGERS,
    torch.bool,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
)  # for a table that is only gathered

Examples = Sequence[TensorFacts]


def all_cases(code: TracedCode, examples: Examples, first: Case, op: Op) -> list[Case]:
    """`first` is the case of the examples, and `op` its translation."""
    cases = _at_these_shapes(code, examples, first, op, _MOST_RUNS)
    for number, other in enumerate(_other_ranks(examples, op)):
        case = code.run(other).case
        if number == 0 and case.text != first.text:  # the code counts dimensions from the front
            break
        cases += _at_these_shapes(code, other, case, op, _MOST_RUNS_AT_OTHER_RANKS)
    return cases


def views_of(op: Op, examples: Examples) -> dict[str, View]:
    return {each.name: example.view for each, example in zip(op.inputs, examples, strict=True)}


def extents_of(op: Op, examples: Examples) -> Extents:
    """Raises `CallError` if the examples do not fit the signature."""
    sizes = {each.name: int(each.default or 0) for each in op.parameters if each.name in op.axes}
    return bind_axes(op, views_of(op, examples), sizes)


def _other_ranks(examples: Examples, op: Op) -> Iterator[Examples]:
    """With more or fewer dimensions in the group `...`."""
    if "..." in op.axes:
        extents = extents_of(op, examples)
        for rank in (rank for rank in reversed(_GROUP_RANKS) if rank != len(extents["..."])):
            shapes = (dimensions(each.shape, extents | {"...": (ANY_SIZE,) * rank}) for each in op.inputs)
            yield [example.resized(shape) for example, shape in zip(examples, shapes, strict=True)]


def _at_these_shapes(code: TracedCode, examples: Examples, first: Case, op: Op, most: int) -> list[Case]:
    cases, flags = [first], None
    # A run may look at a new attribute, which gives more candidates.
    while flags != (flags := sorted({(place, name) for case in cases for place, name, _ in case.flags})):
        for other in islice(_candidates(examples, op, flags), _MOST_CANDIDATES):
            if len(cases) < most and not any(_covers(case, other) for case in cases):
                cases.append(code.run(other).case)
    return cases


def _covers(case: Case, examples: Examples) -> bool:
    has_flags = all(getattr(examples[place], name) == value for place, name, value in case.flags)
    return has_flags and case.takes_dtypes([DTYPE_OF_TORCH[each.dtype] for each in examples])


def _candidates(examples: Examples, op: Op, flags: Sequence[tuple[int, str]]) -> Iterator[Examples]:
    for dtypes in _dtypes([each.dtype for each in examples], [each.dtype == "any" for each in op.inputs]):
        for values in product((False, True), repeat=len(flags)):
            changes: list[dict[str, Any]] = [{"dtype": dtype} for dtype in dtypes]
            for (place, name), value in zip(flags, values, strict=True):
                changes[place][name] = value
            yield [each._replace(**change) for each, change in zip(examples, changes, strict=True)]


def _dtypes(own: Sequence[torch.dtype], takes_any: Sequence[bool]) -> Iterator[Sequence[torch.dtype]]:
    """First those with one dtype for the data, one for the weights and one for integers; then all others."""

    def usual(integer: torch.dtype | None, count: int, data: torch.dtype, weights: torch.dtype) -> Any:
        reals = [data if place < count else weights for place in range(len(own))]
        return tuple(
            real if dtype in REALS else (integer or dtype) if dtype in INTEGERS else dtype
            for dtype, real in zip(own, reals, strict=True)
        )

    likely = starmap(usual, product([None, *INTEGERS], range(len(own)), REALS, REALS))
    choices = [
        dict.fromkeys([dtype, *family(dtype), *(_MOVED_ONLY if is_open else ())])
        for dtype, is_open in zip(own, takes_any, strict=True)
    ]
    return chain([own], dict.fromkeys(likely), product(*choices))
