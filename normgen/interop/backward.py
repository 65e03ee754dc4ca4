"""The backward pass on tensors. Unlike a `Pullback` it holds none: autograd keeps those that it reads."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from normgen.errors import CallError
from normgen.interop.repeats import call_repeat
from normgen.interop.tensors import DTYPE_OF_TORCH, empty, identify_plain, is_plain
from normgen.ir.dtypes import FLOATS
from normgen.ir.op import Op
from normgen.runtime.arguments import Examiner, Number
from normgen.runtime.call import Call
from normgen.runtime.jobs import Job, backward_job
from normgen.runtime.make_call import make_call
from normgen.runtime.memo import remember
from normgen.runtime.plans import Plans


def needed_gradients(op: Op, tensors: Sequence[Any]) -> tuple[str, ...]:
    """The inputs that autograd will ask about. `tensors` are the inputs, then any of `out=`."""
    if not torch.is_grad_enabled():
        return ()
    needs = [tensor is not None and tensor.requires_grad for tensor in tensors]
    if any(needs) and any(tensor is not None for tensor in tensors[len(op.inputs) :]):
        raise CallError(
            f"{op.name}: `out=` cannot be differentiated, and a tensor of this call requires a gradient; "
            "drop `out=`, or call under `torch.no_grad()`"
        )
    return tuple(
        declared.name
        for declared, tensor, needed in zip(op.inputs, tensors, needs, strict=False)
        if needed and DTYPE_OF_TORCH.get(tensor.dtype) in FLOATS
    )


def refuse_second_derivative(op: Op) -> None:
    # Waiting until the gradient is differentiated would be too late: autograd skips a node that it
    # sees no path through, and the result would lack our term without a word.
    if torch.is_grad_enabled():
        raise CallError(
            f"{op.name}: normgen has no second derivatives, so `create_graph=True` cannot pass through "
            "this op; use PyTorch's own function where a gradient is differentiated again"
        )


class Backward:
    """For one forward job."""

    def __init__(self, plans: Plans, forward: Job) -> None:
        self.forward, self._plans = forward, plans
        self.op, self.wrt = plans.programs.op, forward.recipe.wrt or ()
        self.differentiable = plans.programs.training(forward.recipe).differentiable
        whole = self._job(self.differentiable)
        self.kept = [name for name in whole.program.tensors if name in forward.views]
        self._calls: dict[Hashable, tuple[Call, list[int]]] = {}
        # As `run`, for tensors like the latest new ones, unless a mode of PyTorch's has a say. Else None.
        self.repeat: Callable[[list[Any], Sequence[Number]], Any] = lambda tensors, parameters: None

    def run(self, tensors: list[Any], parameters: Sequence[Number]) -> list[torch.Tensor] | None:
        """The gradients of `wrt`, of which equal ones are one tensor, or None if a tensor is not plain.

        `tensors` are those of `kept`, then a gradient or None for each of `differentiable`, not all None.
        Hooks and checkpointing may hand them back in another layout, so each is looked at anew.
        """
        parts: list[Hashable] = []
        addresses = identify_plain(tensors, parts)
        if addresses is None:
            return None
        key = tuple(parts)
        found = self._calls.get(key)
        if found is None:
            if not all(tensor is None or is_plain(tensor) for tensor in tensors):
                return None
            if not self._kept_suffice(tensors[len(self.kept) :]):
                return self.run(self._with_zeros(tensors), parameters)
            found = self._prepare(tensors)
            remember(self._calls, key, found)
            self.repeat = call_repeat(*found, tensors) or self.repeat
        call, places = found
        call.run(tensors, addresses, parameters)
        return [tensors[place] for place in places]

    def twins(self, gradients: Sequence[Any]) -> dict[str, str]:
        """For each of `wrt`, the first input with the very same gradient. Sizes may be symbols."""
        job = self._job(self._given(gradients))
        traits = [
            (job.program.stores[f"d.{name}"], job.shapes[name], job.views[f"d.{name}"]) for name in self.wrt
        ]
        return {name: self.wrt[traits.index(mine)] for name, mine in zip(self.wrt, traits, strict=True)}

    def _given(self, gradients: Sequence[Any]) -> list[str]:
        return [name for name, of in zip(self.differentiable, gradients, strict=True) if of is not None]

    def _job(self, outputs: Iterable[str]) -> Job:
        cotangents = {name: self.forward.views[name] for name in outputs}
        with self._plans.lock:
            return backward_job(self._plans.programs, self.forward, cotangents)

    def _kept_suffice(self, gradients: Sequence[Any]) -> bool:
        """A term that cancels in the gradient of all outputs may remain in that of a few."""
        read = self._job(self._given(gradients)).program.tensors.keys() & self.forward.views.keys()
        return read <= set(self.kept)

    def _with_zeros(self, tensors: list[Any]) -> list[Any]:
        device = next(tensor.device for tensor in tensors if tensor is not None)
        return [
            empty(self.forward.views[name], device).zero_() if tensor is None else tensor
            for name, tensor in zip([*self.kept, *self.differentiable], tensors, strict=True)
        ]

    def _prepare(self, tensors: list[Any]) -> tuple[Call, list[int]]:
        examiner, views, cotangents, given = Examiner(self.op.name), dict(self.forward.views), {}, {}
        for place, name in enumerate(self.kept):
            view = examiner.view(tensors[place], f"the saved `{name}`")
            if (view.dtype, view.shape) != (views[name].dtype, views[name].shape):
                raise CallError(
                    f"{self.op.name}: `{name}` was {views[name]} in the forward pass, and is {view} now; "
                    "leave its data alone until backward has run"
                )
            views[name], given[name] = view, place
        for place, name in enumerate(self.differentiable, len(self.kept)):
            if tensors[place] is not None:
                cotangents[name] = examiner.view(tensors[place], f"the gradient of `{name}`")
                given[f"d.{name}"] = place
        with self._plans.lock:
            job = backward_job(self._plans.programs, self.forward, cotangents, share=True)
        # Only now, so that gradients keep the order that the inputs had, as a compiled graph expects.
        job = replace(job, views=job.views | views)
        call = make_call(self._plans, job, examiner.home, given, len(tensors))
        return call, [call.places[f"d.{name}"] for name in self.wrt]
