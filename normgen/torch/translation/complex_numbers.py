"""Rules for complex tensors. The term of one has an axis that the tensor lacks, with its two parts."""

from collections.abc import Callable
from typing import Any

import torch

from normgen.torch.translation.broadcasting import onto
from normgen.torch.translation.calls import COMPLEX_RULES, RULES, OperatorCall, Translator, rule
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.sizes import Dim, flat, leaves
from normgen.torch.translation.terms import (
    Term,
    Value,
    apply,
    cast,
    element,
    gradient_sources,
    stacked,
    term,
    times,
    where,
)

# These do the same to both parts.
_MOVING = """view reshape view_as reshape_as flatten unflatten squeeze unsqueeze permute transpose movedim
    expand repeat repeat_interleave slice narrow select unbind chunk split split_with_sizes flip roll
    index index_select clone contiguous alias detach resolve_conj"""


def _complex_rule(*names: str) -> Callable[[Translator], Translator]:
    def register(function: Translator) -> Translator:
        COMPLEX_RULES.update(dict.fromkeys(names, function))
        return function

    return register


@_complex_rule(*_MOVING.split())
def _moved(call: OperatorCall) -> Any:
    return RULES[call.name].translate(call)


def _pair(call: OperatorCall) -> Dim:
    recording = call.recording
    recording.pair = recording.pair or call.sizes.new_dim(2, "ZP")
    tensors = call.operands if call.name != "view_as_complex" else [call.first.with_dims(call.place(-1))]
    if not set(leaves(recording.pair)).isdisjoint(flat(dim for each in tensors for dim in each.dims)):
        raise Untranslatable("the translator cannot take the axis of the complex parts for another one")
    return recording.pair


def _parts(call: OperatorCall, operand: Any) -> tuple[Term, Term | None]:
    if isinstance(operand, complex):
        return term(operand.real), term(operand.imag)
    if isinstance(operand, Value) and operand.dtype.is_complex:
        return element(operand.term, _pair(call), 0), element(operand.term, _pair(call), 1)
    return call.term(operand), None


def _result(call: OperatorCall, real: Term, imaginary: Term) -> Value:
    call.assume.dtypes_of(call.operands)
    dims, dtype = call.sizes.broadcast([each.dims for each in call.operands]), call.dtype.to_real()
    dims = call.sizes.fit(dims, call.first.dims) if call.in_place else dims
    if dtype is torch.float64 and not any(each.dtype.to_real() is dtype for each in call.operands):
        raise Untranslatable("it computes in float64 from narrower inputs")
    both = stacked([real, imaginary], _pair(call))
    call.keep_apart(*dims, _pair(call))
    return Value(cast(both, dtype, frozenset({dtype})) if call.recording.rounds else both, dims, call.dtype)


@_complex_rule("view_as_complex")
@rule("view_as_complex")
def _as_complex(call: OperatorCall) -> Value:
    call.assume.dtypes_of(call.operands)
    dims = call.first.dims[:-1]
    pairs = onto(call.recording, call.first, (*dims, _pair(call)))
    found = call.view(dims) if pairs.term is call.first.term else pairs._replace(dims=dims)
    return found._replace(dtype=call.dtype)


@_complex_rule("view_as_real")
@rule("view_as_real")
def _as_real(call: OperatorCall) -> Value:
    return call.view((*call.first.dims, _pair(call)))._replace(dtype=call.dtype)


@_complex_rule("real", "imag")
@rule("real", "imag")
def _part(call: OperatorCall) -> Value:
    if not call.first.dtype.is_complex:
        return call.first
    return Value(element(call.first.term, _pair(call), int(call.name == "imag")), call.first.dims, call.dtype)


@_complex_rule("complex", "polar")
@rule("complex", "polar", broadcasts=True)
def _made(call: OperatorCall) -> Value:
    first, second = (each.term for each in call.operands)
    if call.name == "complex":
        return _result(call, first, second)
    if gradient_sources(first):  # PyTorch's slope has the sign of the length
        fixed = apply("detach", first)
        first = where(first > 0, first, where(first < 0, 2 * fixed - first, fixed))
    return _result(call, times(apply("cos", second), first), times(apply("sin", second), first))


@_complex_rule("mul")
def _product(call: OperatorCall) -> Value:
    (a, b), (c, d) = (_parts(call, each) for each in call.arguments.values())
    if b is None or d is None:
        return _result(call, a * c, a * d if d is not None else c * b)
    return _result(call, a * c - b * d, a * d + b * c)


@_complex_rule("add", "sub")
def _sum(call: OperatorCall) -> Value:
    if call["alpha"] != 1:
        raise Untranslatable("the translator has no rule for `alpha` on complex numbers")
    symbol, pairs = "+" if call.name == "add" else "-", (_parts(call, call[of]) for of in ("self", "other"))
    return _result(call, *(apply(symbol, a or 0.0, b or 0.0) for a, b in zip(*pairs, strict=True)))


@_complex_rule("_conj")
@rule("_conj")
def _conjugate(call: OperatorCall) -> Value:
    real, imaginary = _parts(call, call.first)
    return _result(call, real, -(imaginary or term(0.0)))


@_complex_rule("to", "type_as")
def _same_dtype(call: OperatorCall) -> Value:
    if call.dtype is not call.first.dtype:
        raise Untranslatable("the translator has no rule for a cast of complex numbers")
    return call.first


@_complex_rule("cat", "stack")
def _joined(call: OperatorCall) -> Value:
    if any(each.dtype is not call.dtype for each in call.operands):
        raise Untranslatable("the translator joins complex tensors only of one dtype")
    return _moved(call)
