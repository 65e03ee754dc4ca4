"""Rules for matrix products whose summed axes are short."""

from collections.abc import Hashable, Sequence
from functools import reduce

import torch

from normgen.torch.translation.broadcasting import aligned, onto
from normgen.torch.translation.calls import OperatorCall, rule
from normgen.torch.translation.casts import wrapped_result
from normgen.torch.translation.refusal import LARGE_PRODUCT, Untranslatable
from normgen.torch.translation.sizes import Axis, Dim
from normgen.torch.translation.terms import Term, Value, apply, gather, index, times

_LONGEST_SUM = 16
# One for each dimension. Those of a batch are their places, counted from its end.
Labels = Sequence[Hashable]


def _batch(rank: int) -> list[Hashable]:
    return list(range(-rank, 0))


def _by_labels(call: OperatorCall, value: Value, labels: Labels, order: Labels) -> Value:
    """With a dimension for each label of `order`. A label that comes twice takes the diagonal."""
    dims: dict[Hashable, Dim] = {}
    for label, dim in zip(labels, value.dims, strict=True):
        if (first := dims.setdefault(label, dim)) is not dim:
            call.sizes.equate(call.sizes.of(first), call.sizes.of(dim))
            value = value._replace(term=gather(value.term, {dim: index(first)}))
    return value._replace(dims=tuple(dims.get(label, ()) for label in order))


def _contracted(
    call: OperatorCall, factors: Sequence[tuple[Value, Labels]], kept: Labels
) -> tuple[Term, tuple[Dim, ...]]:
    order = list(dict.fromkeys([*kept, *(label for _, labels in factors for label in labels)]))
    values = aligned(call.recording, [_by_labels(call, *factor, order) for factor in factors])
    dims = call.sizes.broadcast([value.dims for value in values])
    call.keep_apart(*dims)
    terms, summed = [value.term for value in values], tuple[Axis, ...]()
    for place in range(len(kept), len(dims)):
        owners = [number for number, value in enumerate(values) if value.dims[place]]
        if len(owners) == 1:  # as in PyTorch, which shows where the other factor is infinite
            terms[owners[0]] = call.reduce("sum", terms[owners[0]], dims[place])
        else:
            summed += dims[place]
    if summed:
        length = call.sizes.of(summed)
        if not call.recording.takes_products or call.sizes.example(length) > _LONGEST_SUM:
            raise Untranslatable(f"{LARGE_PRODUCT}; `trace` takes sums of up to {_LONGEST_SUM} terms")
        call.sizes.bounds.append(length <= _LONGEST_SUM)
    return call.reduce("sum", reduce(times, terms), summed), dims[: len(kept)]


def _matrix_product(call: OperatorCall, left: Value, right: Value) -> tuple[Term, tuple[Dim, ...]]:
    rows, columns = ["row"] * (len(left.dims) > 1), ["column"] * (len(right.dims) > 1)
    batches = [_batch(len(value.dims) - 2) for value in (left, right)]
    factors = [(left, [*batches[0], *rows, "sum"]), (right, [*batches[1], "sum", *columns])]
    return _contracted(call, factors, [*max(batches, key=len), *rows, *columns])


@rule("matmul", "mm", "bmm", "mv", "dot", promotes=True)
def _matmul(call: OperatorCall) -> Value:
    return wrapped_result(call, *_matrix_product(call, *call.operands))


@rule("linear")
def _linear(call: OperatorCall) -> Value:
    weight = call["weight"]
    total, dims = _matrix_product(call, call.first, weight._replace(dims=weight.dims[::-1]))
    if call["bias"] is not None:
        total = total + onto(call.recording, call["bias"], dims).term
    return wrapped_result(call, total, dims)


@rule("addmm", "baddbmm", promotes=True)
def _added_product(call: OperatorCall) -> Value:
    if not call.dtype.is_floating_point:
        raise Untranslatable("the translator has no rule for it on integers")
    total, dims = _matrix_product(call, *call.operands[1:])
    total, addend = times(total, call.term(call["alpha"])), onto(call.recording, call.first, dims).term
    return wrapped_result(
        call, total if call["beta"] == 0 else total + times(addend, call.term(call["beta"])), dims
    )


@rule("linalg_cross", "cross", promotes=True, broadcasts=True)
def _cross(call: OperatorCall) -> Value:
    if call["dim"] is None:
        raise Untranslatable("the translator has no rule for it without `dim`")
    dims = call.sizes.broadcast([each.dims for each in call.operands])
    dim = dims[call.place(call["dim"])]
    call.sizes.pin(call.sizes.of(dim))
    (a, b), (c, d) = (
        [gather(each.term, {dim: apply("%", index(dim) + step, 3)}) for step in (1, 2)]
        for each in call.operands
    )
    return wrapped_result(call, a * d - b * c, dims)


@rule("outer", promotes=True)
def _outer(call: OperatorCall) -> Value:
    return wrapped_result(call, *_contracted(call, list(zip(call.operands, "ij", strict=True)), "ij"))


@rule("einsum", promotes=True)
def _einsum(call: OperatorCall) -> Value:
    if not (call.dtype.is_floating_point or all(each.dtype is torch.int64 for each in call.operands)):
        raise Untranslatable("on narrow integers, PyTorch's dtype for it depends on the sizes")
    inputs, arrow, output = "".join(call["equation"].split()).partition("->")

    def labels(text: str, rank: int) -> list[Hashable]:
        before, dots, after = text.partition("...")
        return [*before, *_batch(rank - len(before + after) if dots else 0), *after]

    pairs = zip(call.operands, inputs.split(","), strict=True)
    factors = [(value, labels(text, len(value.dims))) for value, text in pairs]
    if not arrow:
        output = "..." + "".join(sorted(of for of in inputs if of.isalpha() and inputs.count(of) == 1))
    batch = max(sum(isinstance(label, int) for label in own) for _, own in factors)
    return wrapped_result(
        call, *_contracted(call, factors, labels(output, batch + len(output.replace(".", ""))))
    )
