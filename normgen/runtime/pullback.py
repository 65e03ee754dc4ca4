"""What `vjp` returns: a backward pass together with the arrays of one call."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from normgen.errors import CallError
from normgen.ir.program import Role
from normgen.runtime import writes
from normgen.runtime.backward import Backward
from normgen.runtime.call import CallWriter
from normgen.runtime.code import as_tuple


class Gradients(SimpleNamespace):
    """The gradient of each input, as `grads.x` or `grads["x"]`. It is None for those outside `wrt`."""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


class Pullback:
    """It reads the call's inputs and outputs again, so they must not change. It may be called many times."""

    __slots__ = ("_arrays", "_backward", "_log", "_made", "_parameters", "_watched")

    def __init__(self, backward: Backward, arrays: tuple[Any, ...], parameters: Any, watched: Any) -> None:
        """`watched` has a (name, extent, address) for each array that the caller can write."""
        self._backward, self._arrays, self._parameters = backward, arrays, parameters
        self._watched, self._log = watched, writes.log()
        self._made = self._log.now

    def __call__(self, *gradients: Any, accumulate: Mapping[str, Any] | None = None) -> Gradients:
        """Takes a gradient for each output, or None for zero. `accumulate` has arrays to add into."""
        backward = self._backward
        if len(gradients) != len(backward.outputs):
            gradients = self._completed(gradients)
        arrays = self._arrays + gradients
        if accumulate is not None:
            arrays += self._accumulators(accumulate)
        if self._log.now != self._made:
            self._check_unwritten(gradients)
        found = backward.paths.run(arrays, self._parameters) or backward.run(arrays, self._parameters)
        results = Gradients(**dict.fromkeys(backward.definition.signature.inputs))
        vars(results).update(zip(backward.wrt, found, strict=True))
        return results

    def _check_unwritten(self, gradients: tuple[Any, ...]) -> None:
        backward = self._backward
        for name, extent, address in self._watched:
            is_written = self._log.was_written((extent, address), since=self._made)
            if is_written and name in backward.reads(backward.with_gradients(gradients)):
                raise CallError(
                    f"{backward.op.name}: the pullback needs `{name}` as it was, but a later call has "
                    "updated it; call the pullback first, or give `vjp` a copy"
                )

    def _completed(self, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        """Only outputs whose gradient cannot matter may be left out: forgetting another would be silent."""
        backward, outputs = self._backward, self._backward.outputs
        varying = backward.definition.programs.training(backward.forward.recipe).varying
        if len(gradients) > len(outputs) or not varying.isdisjoint(outputs[len(gradients) :]):
            raise CallError(
                f"{backward.op.name}: the pullback got {len(gradients)} gradients, and takes one for each of "
                f"({', '.join(outputs)}); None is a zero"
            )
        return gradients + (None,) * (len(outputs) - len(gradients))

    def _accumulators(self, accumulate: Any) -> tuple[Any, ...]:
        op, wrt = self._backward.op.name, self._backward.wrt
        if not isinstance(accumulate, Mapping):
            raise CallError(f"{op}: `accumulate` must be a dict from names of inputs to arrays")
        for name in accumulate:
            if name not in wrt:
                known = ", ".join(wrt)
                raise CallError(f"{op}: `accumulate` names `{name}`, but the gradients are of ({known})")
        return tuple(accumulate.get(name) for name in wrt)


def return_pullback(call: CallWriter, outputs: str) -> None:
    """The ending of a path of `vjp`."""
    code, job, states = call.code, call.job, [state.name for state in call.job.program.stored(Role.STATE)]
    backward = Backward(call.definition, job, shares_arrays=False)
    # Gradients of only some outputs may need more, and a pullback of no gradient needs a place to run.
    if len(backward.differentiable) > 1 or not backward.kept:
        backward.kept = [name for name in call.places if name not in states]
    declared = [of for of in (*call.definition.signature.inputs, *backward.outputs) if of in backward.kept]
    extents = {of: code.name(writes.Extent(job.views[of])) for of in declared if job.views[of].bytes}
    watched = (f"({code.name(of)}, {extent}, address{call.places[of]})" for of, extent in extents.items())
    parts = code.name(backward), call.arrays(backward.kept), call.parameters, as_tuple(watched)
    code.body.append(
        f"return {outputs if backward.outputs else None}, {code.name(Pullback)}{as_tuple(parts)}"
    )
