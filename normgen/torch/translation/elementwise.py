"""Rules for arithmetic, comparisons and activations."""

import math
from functools import partial
from typing import Any

import torch

from normgen.torch.translation.calls import OperatorCall, decompose, rule
from normgen.torch.translation.casts import (
    as_integer,
    common_dtype,
    converted,
    filling,
    rounded_number,
    truth,
    wrapped,
)
from normgen.torch.translation.formulas import ON_INTEGERS, ON_REALS, Formula, between, real_clamp
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.sizes import Dim
from normgen.torch.translation.terms import Term, Value, apply, cast, term, times, where

_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}

decompose("subtract", "multiply", "divide", "true_divide", "negative", "positive", "absolute", "square")
decompose("clip", "relu6", "selu", "max.other", "min.other")
decompose("__and__", "__or__", "__xor__", "__iand__", "__ior__", "__ixor__")


# Those whose result may not fit the dtype of their operands.
_OVERFLOWING = {
    *("add", "sub", "rsub", "mul", "neg", "abs", "pow", "addcmul", "floor_divide", "div"),
    *("__lshift__", "__ilshift__", "bitwise_not"),
}
_LOGIC = {"and": "and", "or": "or", "xor": "!=", "not": "not"}


def _dims(call: OperatorCall) -> tuple[Dim, ...]:
    dims = call.sizes.broadcast([each.dims for each in call.operands])
    return call.sizes.fit(dims, call.first.dims) if call.in_place else dims


def _operands(call: OperatorCall, dtype: torch.dtype) -> list[Any]:
    """Each is taken in the operator's dtype first, even if that is narrower."""

    def operand(argument: Any) -> Any:
        if argument is None or isinstance(argument, str):
            return argument
        v = call.term(argument)
        if not dtype.is_floating_point:
            if isinstance(argument, Value):
                return as_integer(argument, dtype)
            return v if isinstance(argument, bool) else wrapped(v, dtype)
        if not isinstance(argument, Value) or v.head == "number" or argument.dtype is torch.bool:
            return v
        if argument.dtype.is_floating_point:
            narrows = argument.dtype is not dtype and argument.dtype.itemsize >= dtype.itemsize
        else:
            narrows = dtype.itemsize < 4 and call.recording.rounds
        return cast(v, dtype, call.common_promotion(dtype)) if narrows else v

    return list(map(operand, call.arguments.values()))


@rule(*ON_REALS | ON_INTEGERS, promotes=True, broadcasts=True)
def _formula(call: OperatorCall) -> Value:
    if call.dtype is torch.bool and call.name.startswith("bitwise"):
        return _logic(call)
    return _computed(call, ON_REALS.get(call.name), ON_INTEGERS.get(call.name))


@rule("clamp", "clamp_min", "clamp_max", promotes=True, broadcasts=True)
def _clamp(call: OperatorCall) -> Value:
    def with_bounds(formula: Formula) -> Formula:
        skipped = [None] * (call.name == "clamp_max")
        return lambda v, *bounds: formula(v, *[*skipped, *bounds, None][:2])

    on_reals = partial(real_clamp, has_tensors=len(call.operands) > 1)
    return _computed(call, with_bounds(on_reals), with_bounds(between))


def _computed(call: OperatorCall, on_reals: Formula | None, on_integers: Formula | None) -> Value:
    name = call.name
    common = common_dtype([of for key, of in call.arguments.items() if key != "alpha"])
    if not call.dtype.is_floating_point:
        if on_integers is None or common.is_floating_point:
            raise Untranslatable(f"the translator has no rule for it in {call.dtype}")
        result = on_integers(*_operands(call, common))
        fits = common is call.dtype and name not in _OVERFLOWING
        return call.result(result if fits else wrapped(result, call.dtype), _dims(call))
    if on_reals is None:
        raise Untranslatable("the translator has a rule for it only on integers")
    first, *others = _operands(call, common if common.is_floating_point else call.dtype)
    if not any(each.dtype.is_floating_point for each in call.operands) and name != "where":
        first = first * 1.0  # or the language might compute in integers
    return call.result(on_reals(first, *others), _dims(call))


@rule("softplus")
def _softplus(call: OperatorCall) -> Value:
    v, beta, threshold = map(call.term, call.arguments.values())
    smooth = apply("softplus", scaled := times(v, beta))
    call.assume.dtype(call.promotion, among=[torch.float64])
    if beta.equals(1) and threshold.equals(20) and call.dtype is not torch.float64:  # only f64 shows the step
        return call.result(smooth, call.first.dims)
    return call.result(where(scaled > threshold, v, smooth / beta), call.first.dims)


@rule("masked_fill", broadcasts=True)
def _masked_fill(call: OperatorCall) -> Value:
    value = call["value"]
    is_real = isinstance(value, int | float) and call.dtype.is_floating_point
    filler = term(float(value)) if is_real else filling(call, value)
    return call.result(where(call["mask"].term, filler, call.first.term), _dims(call))


@rule("isnan", "isinf", "isfinite")
def _classify(call: OperatorCall) -> Value:
    v, magnitude = call.first.term, apply("abs", call.first.term)
    tests = {
        "isnan": apply("!=", v, v),
        "isinf": apply("==", magnitude, math.inf),
        "isfinite": magnitude < math.inf,
    }
    return call.result(tests[call.name], call.first.dims)


@rule("nan_to_num")
def _nan_to_num(call: OperatorCall) -> Value:
    v = call.first.term
    if not call.dtype.is_floating_point:
        return call.first
    if None in (call["posinf"], call["neginf"]):
        call.assume.dtype(call.promotion)
    largest = torch.finfo(call.dtype).max
    nan, high, low = (
        filling(call, default if call[name] is None else call[name])
        for name, default in (("nan", 0.0), ("posinf", largest), ("neginf", -largest))
    )
    replaced = where(v > 0, high, where(v < 0, low, nan))
    return call.first._replace(term=where(apply("abs", v) < math.inf, v, replaced))


def _condition(call: OperatorCall, test: Term) -> Value:
    """In place, it is stored in the operand's dtype."""
    return Value(converted(call, Value(test, (), torch.bool)), _dims(call), call.dtype)


@rule(*_COMPARISONS, broadcasts=True)
def _compare(call: OperatorCall) -> Value:
    common = common_dtype(list(call.arguments.values()))
    operands = _operands(call, common)
    if common.is_floating_point:
        like = common, call.common_promotion(common)
        operands = [rounded_number(call, of.detail, *like) if of.head == "number" else of for of in operands]
    return _condition(call, apply(_COMPARISONS[call.name], *operands))


@rule(*(f"logical_{name}" for name in _LOGIC), broadcasts=True)
def _logic(call: OperatorCall) -> Value:
    if call.dtype.is_floating_point:
        raise Untranslatable("it overwrites reals, whose gradient PyTorch then passes on unchanged")
    operands = [truth(of) if isinstance(of, Value) else bool(of) for of in call.arguments.values()]
    return _condition(call, apply(_LOGIC[call.name.partition("_")[2]], *operands))


@rule("prelu")
def _prelu(call: OperatorCall) -> Value:
    v, weight = call.first, call["weight"]
    along_channels = (*weight.dims, *[()] * (len(v.dims) - 2)) if any(weight.dims) else ()
    dims = call.sizes.fit(along_channels, v.dims)
    return call.result(apply("leaky_relu", v.term, weight.term), dims)


@rule("clone", "contiguous", "alias", "lift_fresh", "resolve_conj")
def _same(call: OperatorCall) -> Value:
    return call.first


@rule("detach")
def _detach(call: OperatorCall) -> Value:
    return call.first.detached()
