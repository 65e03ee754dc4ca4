"""A call on tensors. Plain ones go straight to the runtime; `routes.py` takes all others."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from normgen.adapters.torch import higher_order, private
from normgen.adapters.torch.autograd import run_backward, with_modes
from normgen.adapters.torch.private import is_watched
from normgen.adapters.torch.tensors import are_plain
from normgen.ir.program import Role
from normgen.runtime import plugins
from normgen.runtime.backward import Backward
from normgen.runtime.call import CallWriter
from normgen.runtime.code import as_tuple
from normgen.runtime.definition import Definition, Views
from normgen.runtime.fastpath import FastPaths
from normgen.runtime.forward import return_outputs, run_forward

_is_grad_enabled = torch.is_grad_enabled


def call(
    definition: Definition,
    paths: FastPaths,
    inputs: Sequence[Any],
    keywords: dict[str, Any],
    layouts: Views | None = None,
) -> Any:
    """One that no fast path has taken. `layouts` is for the outputs of a call on plain tensors."""
    tensors = [*inputs, *filter(torch.is_tensor, keywords.values())]
    if not (is_watched() or private.transforms_are_active()) and are_plain(tensors):
        plain = definition.for_call(inputs, keywords)
        arguments = plain.signature.bind(inputs, keywords)
        if are_plain(arguments.arrays):
            arguments = with_modes(plain.signature, arguments)
            # A checkpoint must get the same tensors again, even if it recomputes through the dispatcher.
            bundle = private.saved_tensor_hooks(True) is None
            ending = partial(end_with_autograd, arguments.arrays)
            return run_forward(plain, paths, inputs, keywords, arguments, ending, bundle, layouts)
    return plugins.torch.routes.call(definition, inputs, keywords)


def end_with_autograd(tensors: Sequence[Any], call: CallWriter, outputs: str) -> None:
    """Guards all that `with_modes` has read, and tells autograd of the outputs."""
    code, op = call.code, call.definition.op
    code.give_up_if(*private.watched_conditions(code))
    code.give_up_if(f"{code.name(private.always_deterministic)}() is not {private.always_deterministic()}")
    needy = [place for place, tensor in enumerate(tensors) if tensor is not None and tensor.requires_grad]
    if needy:
        code.give_up_if(f"{code.name(_is_grad_enabled)}() is not {_is_grad_enabled()}")
    if _is_grad_enabled():
        states = [call.places[name] for name in op.updates if name in call.places]
        code.give_up_if(*(f"not array{place}.is_leaf" for place in states if place in needy))
    if call.job.recipe.wrt is None or not (backward := Backward(call.definition, call.job)).differentiable:
        return_outputs(call, outputs)
        return
    if len(call.job.program.stored(Role.SAVED)) > 1:
        hooks = f"{code.name(private.saved_tensor_hooks)}(True)"
        code.give_up_if(hooks if private.saved_tensor_hooks(True) is None else f"not {hooks}")
    constant = call.arrays(name for name in backward.outputs if name not in backward.differentiable)
    kept = call.arrays(backward.kept)
    if names := higher_order.holder_names(backward):
        kept += f" + {code.name(higher_order.holder)}({code.name(backward)}, {call.arrays(names)})"
    record = code.name(backward), call.parameters, kept, constant, outputs
    sources = [f"array{call.places[name]}" for name in backward.wrt]
    code.body.append(f"return {code.name(_apply)}{as_tuple([as_tuple(record), *sources])}")


def gradients_over(name: str, output: torch.Tensor, cotangent: torch.Tensor) -> dict[str, torch.Tensor]:
    """By input, for the first output of a call on plain tensors. That of `name` may take that input's place.

    It does without autograd's engine, which takes longer than the launches.
    """
    node: Any = output.grad_fn
    backward = node.driver.overwriting(name)
    tensors = [*node.saved_tensors[: len(backward.kept)], cotangent, *[None] * (len(backward.outputs) - 1)]
    return dict(zip(backward.wrt, run_backward(backward, tensors, node.parameters), strict=True))


class _Differentiable(torch.autograd.Function):
    """The node of a call that has already run."""

    @staticmethod
    def forward(ctx: Any, record: tuple[Any, ...], *_sources: Any) -> Any:
        # As `save_for_backward`, `set_materialize_grads` and `mark_non_differentiable` do, less three calls.
        ctx.driver, ctx.parameters, ctx.to_save, constant, outputs = record
        ctx.materialize_grads = False
        if constant:
            ctx.non_differentiable = constant
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        backward, tensors, watched = ctx.driver, ctx.saved_tensors + cotangents, is_watched()
        if not (watched or _is_grad_enabled()) and (found := backward.paths.latest(tensors, ctx.parameters)):
            return None, *found
        if not (outputs := backward.with_gradients(cotangents)):
            return (None,) * (1 + len(backward.wrt))
        saved = tensors[: -len(cotangents)]
        if higher_order.is_needed(cotangents):
            found = higher_order.gradients(backward, saved, cotangents, ctx.parameters)
        else:
            tensors = saved[: len(backward.kept)] + cotangents
            found = None if watched else run_backward(backward, tensors, ctx.parameters)
            found = found or plugins.torch.registered.gradients(backward, tensors, ctx.parameters)
        if not backward.definition.reached:
            return None, *found
        reached = backward.reached(outputs)
        return None, *(of if name in reached else None for name, of in zip(backward.wrt, found, strict=True))


_apply = private.direct_apply(_Differentiable)
