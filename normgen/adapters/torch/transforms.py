"""A call under `torch.func`, forward-mode autograd or autograd's own batching. Each rule is a derived op."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from normgen.adapters.torch import private
from normgen.adapters.torch.autograd import check_state
from normgen.adapters.torch.derived import Bound, Likeness, pull_back
from normgen.adapters.torch.tensors import DTYPE_OF_TORCH
from normgen.errors import CallError
from normgen.ir.dtypes import FLOATS
from normgen.passes.derive import with_gradients

_MOST_LEVELS = 64


def call(bound: Bound, tensors: Sequence[Any]) -> tuple[Tensor, ...]:
    op = bound.definition.op
    if any(tensor is not None and private.is_batched_by_autograd(tensor) for tensor in tensors):
        return _on_autograd_batch(bound, tensors)
    given = bound.definition.signature.by_name(tensors)
    check_state(op, given)
    if op.seeds and op.origin is None and _needs_other_masks(op.seeds, given):
        # `vmap` makes this draw a batch, and a new one for each of its chunks.
        stream = torch.randint(2**62, (), device=next(iter(given.values())).device)
        return call(bound.derived("reseeded"), [*tensors, stream])
    if states := tuple(name for name in op.updates if name in op.reads and name in given):
        olds = [given[name].clone() for name in states]
        return _Transformed.apply(bound.derived("old_state_apart", states), *tensors, *olds)
    return _Transformed.apply(bound, *tensors)


def _needs_other_masks(seeds: Iterable[str], given: Mapping[str, Tensor]) -> bool:
    """Whether a `vmap` asks for different random numbers, and does not map over every seed."""
    levels = private.levels_with_different_randomness()
    return any(levels - (private.levels_of(given[seed]) if seed in given else set()) for seed in seeds)


def _on_batch(
    bound: Bound, tensors: Sequence[Any], has_batch: Sequence[bool]
) -> tuple[tuple[Tensor, ...], list[bool]]:
    """The outputs, and whether each has the batch too. It is the first dimension."""
    op = bound.definition.op
    batched = bound.derived("batched", tuple(compress(bound.definition.signature.inputs, has_batch)))
    pairs = zip(op.outputs, batched.definition.op.outputs, strict=True)
    return batched(tensors), [new.shape != old.shape for old, new in pairs]


def _on_autograd_batch(bound: Bound, tensors: Sequence[Any]) -> tuple[Tensor, ...]:
    for level in range(1, _MOST_LEVELS):
        wholes = [None if each is None else private.with_batch_outside(each, level) for each in tensors]
        if any(has_batch := [whole is not None for whole in wholes]):
            unwrapped = [
                each if whole is None else whole for each, whole in zip(tensors, wholes, strict=True)
            ]
            results = zip(*_on_batch(bound, unwrapped, has_batch), strict=True)
            return tuple(private.with_batch_inside(each, level) if has else each for each, has in results)
    raise CallError(f"{bound.definition.op.name}: autograd's batch of gradients is empty")


def _is_float(tensor: Tensor | None) -> bool:
    return tensor is not None and DTYPE_OF_TORCH[tensor.dtype] in FLOATS


class _Transformed(torch.autograd.Function):
    @staticmethod
    def forward(bound: Bound, *tensors: Any) -> tuple[Tensor, ...]:
        return bound(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
        bound, *tensors = inputs
        signature, possible = bound.definition.signature, with_gradients(bound.definition.op)[1]
        given = signature.by_name([*tensors, *outputs])
        ctx.bound, ctx.likenesses = bound, {name: Likeness(of.shape, of.dtype) for name, of in given.items()}
        ctx.differentiable = tuple(name for name in possible if _is_float(given[name]))
        ctx.outputs = [each.name for each in signature.op.outputs]
        needs = zip(signature.inputs, ctx.needs_input_grad[1:], strict=True)
        ctx.wrt = tuple(name for name, needed in needs if needed and _is_float(given[name]))
        ctx.kept = []
        if ctx.wrt and ctx.differentiable:
            reads = bound.definition.derived("backward", ctx.differentiable, ctx.wrt, ()).op.reads
            ctx.kept = [name for name in signature.inputs if name in reads and name in given]
        ctx.save_for_backward(*(given[name] for name in ctx.kept))
        ctx.save_for_forward(*tensors)
        ctx.mark_non_differentiable(*(given[name] for name in ctx.outputs if name not in ctx.differentiable))
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        given = {
            name: of for name, of in zip(ctx.outputs, cotangents, strict=True) if name in ctx.differentiable
        }
        found = {}
        if ctx.wrt and any(of is not None for of in given.values()):
            known = dict(zip(ctx.kept, ctx.saved_tensors, strict=True))
            gradients = pull_back(ctx.bound, ctx.wrt, ctx.likenesses, known, given)
            found = dict(zip(ctx.wrt, gradients, strict=True))
        return None, *map(found.get, ctx.bound.definition.signature.inputs)

    @staticmethod
    def jvp(ctx: Any, _bound: None, *tangents: Any) -> tuple[Any, ...]:
        pairs = zip(ctx.bound.definition.signature.inputs, tangents, strict=True)
        given, found = {name: tangent for name, tangent in pairs if _is_float(tangent)}, {}
        if ctx.differentiable:
            tangent = ctx.bound.derived("tangent", ctx.differentiable, tuple(given))
            found = dict(zip(ctx.differentiable, tangent([*ctx.saved_tensors, *given.values()]), strict=True))
        return tuple(map(found.get, ctx.outputs))

    @staticmethod
    def vmap(_info: Any, in_dims: Sequence[int | None], bound: Bound, *tensors: Any) -> tuple[Any, ...]:
        moved = [
            of if dim is None else of.movedim(dim, 0) for of, dim in zip(tensors, in_dims[1:], strict=True)
        ]
        outputs, has_batch = _on_batch(bound, moved, [dim is not None for dim in in_dims[1:]])
        return outputs, tuple(0 if has else None for has in has_batch)
