"""Starts to compile both passes of a call before it runs, and those of `example_inputs` all at once."""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from normgen.adapters.torch.autograd import with_modes
from normgen.binding.jobs import Job
from normgen.errors import CallError
from normgen.runtime.backward import Backward
from normgen.runtime.definition import Definition, Views
from normgen.runtime.validate import validate_arguments
from normgen.torch.patching import speculative_compile


@dataclass
class Deferred:
    """What the calls of `example_inputs` have started, and left for later."""

    compilations: list[Future[Any]] = field(default_factory=list)
    comparisons: dict[Hashable, Callable[[], object]] = field(default_factory=dict)


class _Preparation(threading.local):
    deferred: Deferred | None = None  # set while this thread's calls only prepare


preparation = _Preparation()


class CallJobs:
    """The forward and backward pass of one call, before it runs."""

    def __init__(
        self, definition: Definition, tensors: Sequence[Tensor], keywords: Any, layouts: Views
    ) -> None:
        signature = definition.signature
        arrays, self._parameters, self._options = with_modes(signature, signature.bind(tensors, keywords))
        views, (_, self._device) = validate_arguments(signature, arrays)
        self._definition, self._views = definition, {**views, **layouts}
        self._forward = self._job(self._views)
        self._backward = None if self._options.wrt is None else Backward(definition, self._forward)

    def kept(self, names: Sequence[str], by_any_order: bool = False) -> tuple[str, ...]:
        """Those of the named tensors that the first derivative reads, or one of any order."""
        kept = [*self._backward.kept, *self._backward.held * by_any_order] if self._backward else []
        return tuple(name for name in names if name in kept)

    def start_compiling(self, module: nn.Module, outputs: Sequence[str]) -> None:
        """Starts to compile the forward pass, and the backward pass for gradients of `outputs`."""
        started = awaited = self._start(self._forward)
        if self._backward is not None:
            used = [name for name in self._backward.differentiable if name in outputs]
            started = awaited + self._start(self._backward.job(used))
        if preparation.deferred is not None:  # every call is about to be known
            preparation.deferred.compilations += started
        else:
            guessed = map(self._job, speculative_compile.likely_calls(module, self._definition, self._views))
            with suppress(CallError):
                speculative_compile.start_while_waiting(awaited, map(self._start, guessed))
        speculative_compile.note_call(self._definition, self._views)

    def _job(self, views: Views) -> Job:
        return self._definition.forward_job(views, self._parameters, self._options)

    def _start(self, job: Job) -> list[Future[Any]]:
        device = self._device
        return device.compile_ahead(self._definition.plan(job, device.target).kernels) if device else []
