"""Writes what a translation assumed of sizes and strides as the conditions that a call checks."""

import ast
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import sympy
from torch import Tensor

from normgen.torch.translation.assumptions import Strides
from normgen.torch.translation.layout import is_implied
from normgen.torch.translation.recorder import Recorder
from normgen.torch.translation.sizes import flat

_OPERATORS = {
    **{"Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%"},
    **{"Equality": "==", "Unequality": "!=", "LessThan": "<=", "GreaterThan": ">="},
    **{"StrictLessThan": "<", "StrictGreaterThan": ">"},
}


def conditions(recorder: Recorder, names: Sequence[str]) -> list[str]:
    """In Python, without those that the op's signature checks. `names` are the inputs' in the text."""
    sizes, assume = recorder.recording.sizes, recorder.recording.assume
    spelt = {
        axis.size: f"{name}.shape[{place}]"
        for name, given in zip(names, recorder.inputs, strict=True)
        for place, dim in enumerate(given.value.dims)
        for axis in dim
    }
    needed, texts = [*sizes.conditions, *sizes.bounds, *recorder.branches], list[str]()
    if assume.strides is not Strides.ANY:
        fakes = [given.fake for given in recorder.inputs]
        if assume.has_slices or not all(map(_order, filter(Tensor.dim, fakes))):
            needed += _pinned(list(spelt), recorder)
        if assume.strides is Strides.SAME_ORDER_AND_NO_ONES:
            axes = dict.fromkeys(flat(dim for value in recorder.shapes for dim in value.dims))
            known = (sizes.of([axis]) for axis in axes if sizes.of([axis]).free_symbols)
            needed += [size > 1 if sizes.example(size) > 1 else sympy.Eq(size, 1) for size in known]
        texts += [text for name, fake in zip(names, fakes, strict=True) for text in _strides(name, fake)]
    for condition in (each for each in needed if not is_implied(each, sizes)):
        try:
            texts.append(_python(condition, spelt))
        except KeyError:
            texts += [
                _python(each, spelt) for each in _pinned(sorted(condition.free_symbols, key=str), recorder)
            ]
    return list(dict.fromkeys(ast.unparse(ast.parse(text)) for text in texts))


def _pinned(symbols: Sequence[sympy.Symbol], recorder: Recorder) -> list[Any]:
    return [sympy.Eq(symbol, recorder.recording.sizes.example(symbol)) for symbol in symbols]


def _python(expression: Any, spelt: dict[sympy.Symbol, str]) -> str:
    """Raises KeyError for a function that the check lacks."""
    if expression.is_Symbol:
        return spelt[expression]
    if getattr(expression, "is_Integer", False):
        return f"({expression})"
    if isinstance(expression, sympy.Mul | sympy.Add) and (fraction := expression.as_numer_denom())[1] != 1:
        # Another condition makes it whole.
        return f"({_python(fraction[0], spelt)} // {_python(fraction[1], spelt)})"
    symbol = _OPERATORS[type(expression).__name__]
    return f"({f' {symbol} '.join(_python(operand, spelt) for operand in expression.args)})"


def _order(tensor: Tensor) -> list[int] | None:
    """Its dimensions, innermost first, if it has no gaps."""
    order = sorted(reversed(range(tensor.dim())), key=tensor.stride)
    dense = (
        tensor.shape[dim] == 1 or tensor.stride(dim) == prod(tensor.shape[inner] for inner in order[:at])
        for at, dim in enumerate(order)
    )
    return order if all(dense) else None


def _strides(name: str, tensor: Tensor) -> Iterator[str]:
    order = _order(tensor)
    for dim in (dim for dim in range(tensor.dim()) if tensor.shape[dim] > 1):
        inner = (
            [f"{name}.shape[{at}]" for at in order[: order.index(dim)]]
            if order
            else [str(tensor.stride(dim))]
        )
        yield f"{name}.strides[{dim}] == {' * '.join(inner) or 1} or {name}.shape[{dim}] < 2"
