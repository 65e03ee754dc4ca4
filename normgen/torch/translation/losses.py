"""Rules for the losses of `torch.nn.functional`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from normgen.torch.translation.broadcasting import beside, onto
from normgen.torch.translation.calls import OperatorCall, decompose, rule
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.sizes import Dim, flat
from normgen.torch.translation.terms import (
    Term,
    Value,
    all_of,
    apply,
    gather,
    index,
    pick,
    reduce,
    size,
    spread,
    term,
    times,
    where,
)

_NONE, _MEAN, _SUM = range(3)  # the values of `reduction`
_LEAST_LOGARITHM, _LEAST_VARIANCE = -100, 1e-12  # in `binary_cross_entropy`, and in its gradient
# These have the dtype of one operand, whatever a fake tensor says.
_DTYPE_FROM = {
    **dict.fromkeys(("huber_loss", "soft_margin_loss", "binary_cross_entropy"), "self"),
    "binary_cross_entropy_with_logits": "target",
}

decompose("l1_loss", "kl_div", "poisson_nll_loss", "margin_ranking_loss", "hinge_embedding_loss")
decompose("cosine_embedding_loss", "triplet_margin_loss", "pairwise_distance")


def _reduced(call: OperatorCall, losses: Term, dims: Sequence[Dim], weights: Term | None = None) -> Value:
    """With `weights`, a mean divides by their sum."""
    reals = [each for each in call.operands if each.dtype.is_floating_point]
    if not call.dtype.is_floating_point:
        raise Untranslatable("the translator has no rule for it on integers")
    if len(reals) > 1 and call.name not in ("mse_loss", "smooth_l1_loss"):
        call.assume.dtypes_of(reals)  # which of them gives its dtype differs from loss to loss
    if call.name in _DTYPE_FROM and call.dtype is not call[_DTYPE_FROM[call.name]].dtype:
        raise Untranslatable("the translator has no rule for it on these dtypes")
    if call["reduction"] == _NONE:
        return call.result(losses, dims)
    if call["reduction"] == _MEAN and weights is None:
        return call.result(call.reduce("mean", losses, flat(dims)), ())
    total = call.reduce("sum", losses, flat(dims))
    if call["reduction"] == _MEAN and weights is not None:
        total = total / call.reduce("sum", weights, flat(dims))
    return call.result(total, ())


def _weighted(call: OperatorCall, losses: Term) -> Value:
    """For a loss of each element."""
    dims = call.sizes.broadcast([each.dims for each in call.operands])
    return _reduced(call, losses if call.get("weight") is None else losses * call["weight"].term, dims)


@rule("mse_loss", promotes=True, broadcasts=True)
def _squared_error(call: OperatorCall) -> Value:
    error = call.first.term - call["target"].term
    return _weighted(call, error * error)


@rule("smooth_l1_loss", "huber_loss", promotes=True, broadcasts=True)
def _huber(call: OperatorCall) -> Value:
    error, knee = call.first.term - call["target"].term, call.arguments.get("beta", call.get("delta"))
    distance = apply("abs", error)
    if knee == 0:
        return _weighted(call, distance)
    small = where(distance < knee, error, 0)
    losses = where(distance < knee, small * small * (0.5 / knee), distance - knee / 2)
    return _weighted(call, times(losses, knee) if call.name == "huber_loss" else losses)


@rule("soft_margin_loss", broadcasts=True)
def _soft_margin(call: OperatorCall) -> Value:
    return _weighted(call, apply("softplus", -call.first.term * call["target"].term))


@rule("binary_cross_entropy_with_logits", broadcasts=True)
def _binary_with_logits(call: OperatorCall) -> Value:
    logit, target = call.first.term, call["target"].term
    surprise = apply("softplus", -logit)
    if call["pos_weight"] is not None:
        surprise = surprise * ((call["pos_weight"].term - 1) * target + 1)
    return _weighted(call, (1 - target) * logit + surprise)


@rule("binary_cross_entropy", broadcasts=True)
def _binary(call: OperatorCall) -> Value:
    """Next to 0 and 1, PyTorch's slope is not that of its loss."""
    chance, target = call.first.term, call["target"].term
    fixed = apply("detach", chance)
    is_sure = fixed * (1 - fixed) < _LEAST_VARIANCE
    free = where(is_sure, fixed, chance)
    if_one, if_zero = (
        apply("maximum", logarithm, _LEAST_LOGARITHM)
        for logarithm in (apply("log", free), apply("log1p", -free))
    )
    slope = where(is_sure, apply("detach", chance - target) / _LEAST_VARIANCE, 0)
    return _weighted(call, (target - 1) * if_zero - target * if_one + slope * (chance - fixed))


def _classes(call: OperatorCall, place: int) -> tuple[Dim, tuple[Dim, ...], Term]:
    """The dimension of the classes, the others, and the weight of each class."""
    classes, rows = call.first.dims[place], call.first.with_dims(place).dims
    if not classes:
        raise Untranslatable("the translator has no rule for a single class")
    call.sizes.need_elements(classes)
    weight = call.get("weight")
    return classes, rows, term(1) if weight is None else onto(call.recording, weight, [classes]).term


def _labels(call: OperatorCall, rows: Sequence[Dim]) -> Term:
    target = call["target"]
    call.sizes.equate(call.sizes.of(flat(target.dims)), call.sizes.of(flat(rows)))
    return onto(call.recording, target, rows).term if rows else target.term


@rule("cross_entropy_loss", "nll_loss_nd")
def _cross_entropy(call: OperatorCall) -> Value:
    classes, rows, weight = _classes(call, min(1, len(call.first.dims) - 1))
    scores, smoothing = spread(call.first.term, classes), call.get("label_smoothing") or 0
    if call.name == "cross_entropy_loss":
        scores = Term("log_softmax", (scores,), scores.axes, classes)
    if call["target"].dtype.is_floating_point:
        target = onto(call.recording, call["target"], call.first.dims).term
        target = target * (1 - smoothing) + smoothing / size(classes) if smoothing > 0 else target
        return _reduced(call, -reduce("sum", times(scores * target, weight), classes), rows)
    labels = _labels(call, rows)
    is_used = apply("!=", labels, call.term(call["ignore_index"]))
    at_label = {classes: where(is_used, labels, 0)}
    losses = -times(gather(scores, at_label), own := gather(weight, at_label))
    if smoothing > 0:
        losses = losses * (1 - smoothing) - reduce("mean", times(scores, weight), classes) * smoothing
    return _reduced(call, where(is_used, losses, 0), rows, where(is_used, own, 0))


@rule("multi_margin_loss")
def _multi_margin(call: OperatorCall) -> Value:
    classes, rows, weight = _classes(call, call.place(-1))
    labels, scores = _labels(call, rows), spread(call.first.term, classes)
    excess = call["margin"] - gather(scores, {classes: labels}) + scores
    counts = all_of([excess > 0, apply("!=", index(classes), labels)])
    excess = where(counts, excess, 0)
    terms = excess if call["p"] == 1 else excess * excess
    if call.get("weight") is not None:  # an infinite one must not meet a zero
        terms = terms * where(counts, gather(weight, {classes: labels}), 0)
    return _reduced(call, reduce("mean", terms, classes), rows or call["target"].dims)


@rule("multilabel_margin_loss")
def _multilabel_margin(call: OperatorCall) -> Value:
    """The labels of a row end at the first that is negative."""
    classes, rows, _ = _classes(call, call.place(-1))
    target = onto(call.recording, call["target"], call.first.dims)
    (places,) = beside(call.recording, call.first.dims, [target._replace(dims=(classes,))])
    (slots,), scores = places.dims, spread(call.first.term, classes)
    call.keep_apart(*call.first.dims, slots)
    labels = spread(places.term, slots)
    is_used = apply("==", Term("cumsum", (labels < 0,), labels.axes, slots), 0)
    labels = where(is_used, labels, 0)
    is_labelled = pick("sum", is_used, {classes: labels}, slots) > 0
    excess = 1 - gather(scores, {classes: labels}) + scores
    excess = where(all_of([is_used, apply("not", is_labelled), excess > 0]), excess, 0)
    return _reduced(call, reduce("mean", reduce("sum", excess, slots), classes), rows)


def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """Traced for PyTorch's, which looks for a negative variance in Python. Here one gives NaN."""
    variance = var if isinstance(var, Tensor) else torch.full_like(input, var)
    if variance.dim() == input.dim() - 1:
        variance = variance.unsqueeze(-1)
    if variance.dim() != input.dim() or reduction not in ("none", "mean", "sum"):
        raise ValueError("`var` has the wrong rank, or `reduction` is unknown")
    raised = torch.where(variance < 0, math.nan, variance - variance.detach() + eps)
    variance = torch.where(variance < eps, raised, variance)
    losses = 0.5 * (variance.log() + (input - target) ** 2 / variance)
    losses = losses + 0.5 * math.log(2 * math.pi) if full else losses
    return losses if reduction == "none" else getattr(losses, reduction)()
