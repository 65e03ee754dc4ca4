"""Rules for random numbers. They have PyTorch's distributions, and come from the op's `seed`."""

import math
from collections.abc import Sequence

import torch

from normgen.torch.translation.calls import OperatorCall, rule
from normgen.torch.translation.casts import converted
from normgen.torch.translation.constants import dims_of_new
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.sizes import Dim, flat
from normgen.torch.translation.terms import Term, Value, apply, gather, plus, spread, term, times


def _seed(call: OperatorCall) -> Term:
    if call.get("generator") is not None:
        raise Untranslatable("it has a generator of its own, and an op has only its `seed`")
    call.recording.is_random = True
    return call.parameter("seed", None)


def _uniform(call: OperatorCall, dims: Sequence[Dim]) -> Term:
    """A new draw for each element."""
    axes = flat(dims) or call.sizes.new_dim(2)
    draws = Term("uniform", (_seed(call),), axes, axes)
    return draws if flat(dims) else gather(draws, {axes: term(0)})


@rule("dropout", "feature_dropout")
def _dropout(call: OperatorCall) -> Value:
    v, dims = call.first.term, call.first.dims
    if not call["train"] or call["p"] == 0:
        return call.first
    if not call.dtype.is_floating_point:
        raise Untranslatable("the translator has no rule for it on integers")
    if call.name == "dropout":
        return call.result(apply("dropout", spread(v, flat(dims)), call["p"], _seed(call)), dims)
    return call.result(v * apply("dropout", spread(term(1.0), flat(dims[:2])), call["p"], _seed(call)), dims)


@rule("rand", "rand_like", "uniform")
def _rand(call: OperatorCall) -> Value:
    draws = _uniform(call, dims := dims_of_new(call))
    call.assume.dtype(call.promotion)
    if not call.dtype.is_floating_point:
        raise Untranslatable("it draws reals, and its dtype has none")
    if call.dtype.itemsize < 4:  # or it might round to 1
        steps = 2 / torch.finfo(call.dtype).eps
        draws = apply("floor", draws * steps) / steps
    low, high = call.arguments.get("from", 0), call.arguments.get("to", 1)
    return call.result(plus(times(draws, high - low), low), dims)


@rule("randn", "randn_like", "normal")
def _randn(call: OperatorCall) -> Value:
    """By the method of Box and Muller."""
    if call.name == "normal" and not call.in_place:
        raise Untranslatable("the translator has a rule for it only in place")
    dims = dims_of_new(call)
    radius = apply("sqrt", apply("log1p", -_uniform(call, dims)) * -2)
    draws = radius * apply("cos", _uniform(call, dims) * (2 * math.pi))
    return call.result(plus(times(draws, call.arguments.get("std", 1)), call.arguments.get("mean", 0)), dims)


@rule("exponential")
def _exponential(call: OperatorCall) -> Value:
    """Never 0, since Gumbel sampling takes its logarithm."""
    draws = apply("maximum", _uniform(call, call.first.dims), 2.0**-24)
    return call.result(apply("log1p", -draws) / -call["lambd"], call.first.dims)


@rule("bernoulli", broadcasts=True)
def _bernoulli(call: OperatorCall) -> Value:
    dims = call.sizes.fit(call.operands[-1].dims, call.first.dims)
    is_one = _uniform(call, dims) < call.term(call.arguments.get("p", call.first))
    return Value(converted(call, Value(is_one, dims, torch.bool)), dims, call.dtype)
