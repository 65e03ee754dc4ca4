"""A call on tensors. Plain ones go straight to the runtime; all others go through PyTorch's dispatcher."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from normgen import interop
from normgen.errors import CallError
from normgen.interop.backward import Backward, needed_gradients, refuse_second_derivative
from normgen.interop.tensors import identify_plain, is_plain, is_watched, parse_out_dtype
from normgen.runtime import state_writes
from normgen.runtime.arguments import Number
from normgen.runtime.memo import remember

if TYPE_CHECKING:
    from normgen.runtime.operator import Operator

_is_compiling, _is_grad_enabled = torch.compiler.is_dynamo_compiling, torch.is_grad_enabled
always_deterministic = torch._C._get_deterministic_algorithms


def call(
    operator: "Operator",
    inputs: Sequence[Any],
    keywords: dict[str, Any],
    out: Any,
    out_dtype: Any,
    deterministic: bool,
) -> Any:
    if _is_compiling():
        return interop.traced.call(operator._handle, inputs, keywords, out, out_dtype, deterministic)
    if not is_watched():
        signature = operator._signature
        tensors, parameters = signature.arrange(inputs, keywords)
        if out is not None:
            tensors += signature.outs(out)
        if out_dtype is not None:
            out_dtype = parse_out_dtype(operator.__name__, out_dtype)
        if deterministic is not False:
            check_switch(operator.__name__, deterministic)
        strict = deterministic or always_deterministic()
        parts: list[Hashable] = [out_dtype, strict, _is_grad_enabled(), signature.size_key(parameters)]
        addresses = identify_plain(tensors, parts)
        if addresses is not None:
            key = tuple(parts)
            run = operator._tensor_calls.get(key)
            if run is None and all(tensor is None or is_plain(tensor) for tensor in tensors):
                run = _prepare(operator, tensors, parameters, out_dtype, strict)
                remember(operator._tensor_calls, key, run)
            if run is not None:
                return run(tensors, addresses, parameters)
    return interop.registered.call(operator._handle, inputs, keywords, out, out_dtype, deterministic)


def outside_graphs(function: Callable[..., Any], *arguments: Any) -> Any:
    """For collectives: a compiler that cannot see them could drop or reorder them on one rank alone."""
    return interop.traced.untraced(function, *arguments) if _is_compiling() else function(*arguments)


def check_switch(op: str, deterministic: Any) -> None:
    if not isinstance(deterministic, bool):
        raise CallError(f"{op}: `deterministic` must be True or False")


def mark_written(tensors: list[torch.Tensor]) -> None:
    """Makes autograd refuse a backward pass that needs what they held."""
    torch._C._increment_version(tensors)


def _prepare(
    operator: "Operator", tensors: list[Any], parameters: Sequence[Number], out_dtype: Any, strict: bool
) -> Any:
    """A function of the tensors, their addresses and the parameters."""
    wrt = needed_gradients(operator._op, tensors)
    prepared = operator._prepare(tensors, parameters, wrt or None, out_dtype, strict)
    forward, results = prepared.call, prepared.results
    outs = range(len(operator._op.inputs), len(tensors))
    written = [*forward.updated, *(place for place in outs if tensors[place] is not None)]

    def run(tensors: list[Any], addresses: list[int], parameters: Sequence[Number]) -> Any:
        forward.run(tensors, addresses, parameters)
        if written:
            mark_written([tensors[place] for place in written])
            state_writes.note(addresses[place] for place in forward.updated)
        return results(tensors)

    if not wrt:
        return run
    step = _Step(operator, run, Backward(operator._plans, forward.job), forward.places)
    return lambda tensors, addresses, parameters: _Differentiable.apply(
        (step, tensors, addresses, parameters), *[tensors[place] for place in step.wrt]
    )


class _Step:
    """A forward call that needs gradients, and where the tensors that concern autograd are in its list."""

    def __init__(self, operator: "Operator", run: Any, backward: Backward, places: dict[str, int]) -> None:
        outputs = [output.name for output in operator._op.outputs]
        self.handle, self.run, self.backward = operator._handle, run, backward
        self.wrt = [places[name] for name in backward.wrt]
        self.kept = [places[name] for name in backward.kept]
        self.constant = [places[name] for name in outputs if name not in backward.differentiable]
        self.gradients = [outputs.index(name) for name in backward.differentiable]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arguments: tuple[_Step, list[Any], list[int], Sequence[Number]], *_wrt: Any) -> Any:
        step, tensors, addresses, parameters = arguments
        results = step.run(tensors, addresses, parameters)
        ctx.step, ctx.parameters = step, parameters
        ctx.save_for_backward(*[tensors[place] for place in step.kept])
        ctx.set_materialize_grads(False)
        if step.constant:
            ctx.mark_non_differentiable(*[tensors[place] for place in step.constant])
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        step, backward = ctx.step, ctx.step.backward
        refuse_second_derivative(backward.op)
        cotangents = [gradients[place] for place in step.gradients]
        if all(cotangent is None for cotangent in cotangents):
            return (None,) * (1 + len(step.wrt))
        kept = ctx.saved_tensors
        results = None if is_watched() else backward.run([*kept, *cotangents], ctx.parameters)
        if results is None:
            results = interop.registered.gradients(
                step.handle, backward, [*kept, *cotangents], ctx.parameters
            )
        return None, *results
