"""A call on tensors. Plain ones go straight to the runtime; all others go through PyTorch's dispatcher."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from normgen import interop
from normgen.errors import CallError
from normgen.interop.backward import Backward, needed_gradients, refuse_second_derivative
from normgen.interop.repeats import repeat_of
from normgen.interop.tensors import identify_plain, is_plain, is_watched, parse_out_dtype
from normgen.runtime.arguments import Number
from normgen.runtime.memo import REPEATS_PER_SHAPE, remember
from normgen.runtime.unrolled import define, listed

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
    if is_watched():
        return interop.registered.call(operator._handle, inputs, keywords, out, out_dtype, deterministic)
    first = inputs[0] if inputs and out is None else None
    shape = first.shape if first is not None and not first.is_nested else None
    repeats = operator._repeats.get(shape, ())
    for repeat in repeats:
        if (results := repeat(inputs, keywords, out_dtype, deterministic)) is not None:
            return results

    tensors, parameters = operator._signature.arrange(inputs, keywords)
    if out is not None:
        tensors += operator._signature.outs(out)
    found = _find(operator, tensors, parameters, out_dtype, deterministic)
    if found is None:
        return interop.registered.call(operator._handle, inputs, keywords, out, out_dtype, deterministic)
    route, addresses = found
    results = route.run(tensors, addresses, parameters)
    if shape is not None and len(repeats) < REPEATS_PER_SHAPE:
        count = len(operator._op.inputs)
        new = repeat_of(route.run, count, parameters, inputs, keywords, out_dtype, deterministic)
        if new is not None:
            remember(operator._repeats, shape, (*repeats, new))
    return results


def _find(
    operator: "Operator",
    tensors: list[Any],
    parameters: Sequence[Number],
    out_dtype: Any,
    deterministic: bool,
) -> tuple["_Route", list[int]] | None:
    """The checked call and the addresses. None unless all tensors are plain."""
    out_dtype = parse_out_dtype(operator.__name__, out_dtype)
    check_switch(operator.__name__, deterministic)
    strict = deterministic or always_deterministic()
    parts: list[Hashable] = [out_dtype, strict, _is_grad_enabled(), operator._signature.size_key(parameters)]
    addresses = identify_plain(tensors, parts)
    if addresses is None:
        return None
    key = tuple(parts)
    route = operator._tensor_calls.get(key)
    if route is None:
        if not all(tensor is None or is_plain(tensor) for tensor in tensors):
            return None
        wrt = needed_gradients(operator._op, tensors)
        route = (_TrainingRoute if wrt else _Route)(
            operator, tensors, parameters, wrt or None, out_dtype, strict
        )
        remember(operator._tensor_calls, key, route)
    return route, addresses


def outside_graphs(function: Callable[..., Any], *arguments: Any) -> Any:
    """For collectives: a compiler that cannot see them could drop or reorder them on one rank alone."""
    return interop.traced.untraced(function, *arguments) if _is_compiling() else function(*arguments)


def check_switch(op: str, deterministic: Any) -> None:
    if not isinstance(deterministic, bool):
        raise CallError(f"{op}: `deterministic` must be True or False")


class _Route:
    """A checked call that needs no gradient. `run` adds what it allocates to its two lists."""

    def __init__(self, operator: "Operator", tensors: list[Any], *settings: Any) -> None:
        self.forward, self._results = operator._prepare(tensors, *settings)
        outs = range(len(operator._op.inputs), len(tensors))
        self._written = [*self.forward.updated, *(place for place in outs if tensors[place] is not None)]

    def launch(self, tensors: list[Any], addresses: list[int], parameters: Sequence[Number]) -> Any:
        self.forward.run(tensors, addresses, parameters)
        if self._written:
            # Autograd then refuses a backward pass that needs what they held.
            torch._C._increment_version([tensors[place] for place in self._written])
        return self._results(tensors)

    run = launch


def _picker(places: list[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    return define("items", [f"return {listed(f'items[{place}]' for place in places)}"], {})


class _TrainingRoute(_Route):
    """A checked call that needs gradients, and where the tensors that concern autograd are in its list."""

    def __init__(self, operator: "Operator", tensors: list[Any], *settings: Any) -> None:
        super().__init__(operator, tensors, *settings)
        self.handle, self.backward = operator._handle, Backward(operator._plans, self.forward.job)
        outputs, places = [output.name for output in operator._op.outputs], self.forward.places
        self.wrt = _picker([places[name] for name in self.backward.wrt])
        self.kept = _picker([places[name] for name in self.backward.kept])
        self.constant = [places[name] for name in outputs if name not in self.backward.differentiable]
        self.gradients = _picker([outputs.index(name) for name in self.backward.differentiable])

    def run(self, tensors: list[Any], addresses: list[int], parameters: Sequence[Number]) -> Any:
        return _apply((self, tensors, addresses, parameters), *self.wrt(tensors))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arguments: tuple[Any, ...], *_wrt: Any) -> Any:
        route, tensors, addresses, parameters = arguments
        results = route.launch(tensors, addresses, parameters)
        ctx.route, ctx.parameters = route, parameters
        ctx.save_for_backward(*route.kept(tensors))
        ctx.set_materialize_grads(False)
        if route.constant:
            ctx.mark_non_differentiable(*[tensors[place] for place in route.constant])
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        route, backward = ctx.route, ctx.route.backward
        cotangents = route.gradients(gradients)
        tensors = [*ctx.saved_tensors, *cotangents]
        if (results := backward.repeat(tensors, ctx.parameters)) is not None:
            return None, *results
        refuse_second_derivative(backward.op)
        if all(cotangent is None for cotangent in cotangents):
            return (None,) * (1 + len(backward.wrt))
        results = None if is_watched() else backward.run(list(tensors), ctx.parameters)
        if results is None:
            results = interop.registered.gradients(route.handle, backward, tensors, ctx.parameters)
        return None, *results


# `Function.apply` spends microseconds on torch.func, whose tensors never get here.
_apply = super(torch.autograd.Function, _Differentiable).apply
