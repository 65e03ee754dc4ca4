"""Rules for reductions, and for what runs along an axis."""

import math

from normgen.torch.translation.calls import OperatorCall, rule
from normgen.torch.translation.casts import converted, truth, wrapped_result
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.sizes import Dim
from normgen.torch.translation.terms import (
    Term,
    Value,
    apply,
    reduce,
    size,
    spread,
    where,
)

_REDUCTIONS = {
    "sum": "sum",
    "mean": "mean",
    "amax": "max",
    "amin": "min",
    "logsumexp": "logsumexp",
    "prod": "prod",
}


def _operand(call: OperatorCall) -> Term:
    return call.first.term if call.get("dtype") is None else converted(call, call.first)


@rule(*_REDUCTIONS)
def _reduction(call: OperatorCall) -> Value:
    axes, dims = call.reduced()
    if call.name in ("amax", "amin"):
        call.sizes.need_elements(axes)
    operand = spread(_operand(call), axes) if call.name == "prod" else _operand(call)
    reduced = reduce(_REDUCTIONS[call.name], operand, axes)
    return wrapped_result(call, reduced, dims) if call.name in ("sum", "prod") else call.result(reduced, dims)


@rule("any", "all")
def _quantifier(call: OperatorCall) -> Value:
    axes, dims = ((), call.first.dims) if call.get("dim") == [] else call.reduced()
    return Value(
        reduce("max" if call.name == "any" else "min", truth(call.first), axes) > 0, dims, call.dtype
    )


@rule("var", "std", "var_mean", "std_mean")
def _variance(call: OperatorCall) -> Value | list[Value]:
    (axes, dims), operand = call.reduced(), _operand(call)
    correction = call.arguments.get("correction", call.get("unbiased"))
    correction = call.term(1 if correction is None else correction + 0)
    result = reduce("var", operand, axes)
    if not correction.equals(0):
        result = result * (size(axes) / apply("maximum", size(axes) - correction, 0))
    if call.name.startswith("std"):
        # PyTorch's gradient is zero where all values are equal.
        result = where(apply("==", result, 0), 0, apply("sqrt", result))
    results = [call.result(each, dims) for each in (result, reduce("mean", operand, axes))]
    return results if call.name.endswith("mean") else results[0]


@rule("linalg_vector_norm", "norm", "linalg_norm", "frobenius_norm")
def _length(call: OperatorCall) -> Value:
    (axes, dims), operand = call.reduced(), _operand(call)
    order = call.arguments.get("ord", call.get("p"))
    if call.name == "linalg_norm" and order not in (None, "fro") and len(call["dim"] or call.first.dims) != 1:
        raise Untranslatable("the translator has no rule for this norm of matrices")
    if order in (None, 2, "fro"):
        return call.result(reduce("l2", operand, axes), dims)
    magnitude = apply("abs", operand)
    if function := {1: "sum", math.inf: "max", -math.inf: "min"}.get(order):
        call.sizes.need_elements(axes if order != 1 else ())
        return call.result(reduce(function, magnitude, axes), dims)
    if not (isinstance(order, int | float) and order > 1):
        raise Untranslatable(f"the translator has no rule for the order {order}")
    total = reduce("sum", magnitude**order, axes)
    return call.result(apply("where", apply("==", total, 0), 0, total ** (1 / order)), dims)


@rule("cosine_similarity", promotes=True, broadcasts=True)
def _cosine(call: OperatorCall) -> Value:
    dims = list(call.sizes.broadcast([call["x1"].dims, call["x2"].dims]))
    if not all(each.dims for each in call.operands):  # here one with no dimensions promotes the other too
        call.assume.dtypes_of(call.operands)
    call.keep_apart(*dims)
    axes = dims.pop(call.place(call["dim"], len(dims)))

    def unit(v: Term) -> Term:
        """PyTorch raises a short length to `eps` behind autograd's back."""
        length = reduce("l2", v, axes)
        return v / where(length < call["eps"], length - apply("detach", length) + call["eps"], length)

    return call.result(reduce("sum", unit(call["x1"].term) * unit(call["x2"].term), axes), dims)


def along(function: str, v: Term, axes: Dim) -> Term:
    if not axes:
        return {"softmax": apply("exp", v - v), "log_softmax": v - v}.get(function, v)
    v = spread(v, axes)
    return Term(function, (v,), v.axes, axes)


@rule("softmax", "_softmax", "log_softmax", "_log_softmax", "cumsum", "cumprod")
def _running(call: OperatorCall) -> Value:
    axes, _ = call.reduced()
    return wrapped_result(call, along(call.name.lstrip("_"), _operand(call), axes), call.first.dims)
