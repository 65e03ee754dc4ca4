"""The backward pass of one call."""

from collections.abc import Hashable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from normgen.errors import CallError
from normgen.runtime import state_writes
from normgen.runtime.arguments import Examiner, Number, identify
from normgen.runtime.call import Call
from normgen.runtime.jobs import backward_job
from normgen.runtime.make_call import make_call
from normgen.runtime.memo import remember
from normgen.runtime.overlap import role
from normgen.runtime.plans import Plans


class Gradients(SimpleNamespace):
    """The gradient of each input, as `grads.x` or `grads["x"]`. It is None for those outside `wrt`."""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


class Pullback:
    """It reads the call's inputs and outputs again, so they must not change. It may be called many times."""

    __slots__ = ("_addresses", "_arrays", "_forward", "_parameters", "_plans", "_time")

    def __init__(
        self,
        plans: Plans,
        forward: Call,
        arrays: list[Any],
        addresses: list[int],
        parameters: Sequence[Number],
    ) -> None:
        self._plans, self._forward = plans, forward
        self._arrays, self._addresses, self._parameters = arrays, addresses, parameters
        self._time = state_writes.now()

    def __call__(self, *gradients: Any, accumulate: Mapping[str, Any] | None = None) -> Gradients:
        """Takes a gradient for each output, or None for zero. `accumulate` has arrays to add into."""
        op = self._plans.programs.op
        if accumulate is None:
            accumulate = {}
        elif not isinstance(accumulate, Mapping):
            raise CallError(f"{op.name}: `accumulate` must be a dict from names of inputs to arrays")
        added = [*gradients, *accumulate.values()]
        parts: list[Hashable] = [tuple(accumulate)]
        addresses = self._addresses + identify(added, parts)
        key = tuple(parts)
        call = self._forward.pullbacks.get(key)
        if call is None:
            call = self._prepare(gradients, accumulate)
            remember(self._forward.pullbacks, key, call)
        for name, place in call.inputs_read:
            if state_writes.written_since(addresses[place], self._time):
                raise CallError(
                    f"{op.name}: the pullback needs `{name}` as it was, but a later call has updated it; "
                    "call the pullback first, or give `vjp` a copy"
                )
        arrays = self._arrays + added
        call.run(arrays, addresses, self._parameters)
        results = Gradients()
        by_name = vars(results)
        for name, found in call.gradients:
            by_name[name] = None if found is None else arrays[found]
        return results

    def _prepare(self, gradients: Sequence[Any], accumulate: Mapping[str, Any]) -> Call:
        programs, forward = self._plans.programs, self._forward
        op, wrt = programs.op, forward.job.recipe.wrt or ()
        outputs = [output.name for output in op.outputs]
        # Only outputs that can have no gradient may go unmentioned: forgetting another would be silent.
        differentiable = programs.training(forward.job.recipe).differentiable
        if len(gradients) > len(outputs) or any(name in differentiable for name in outputs[len(gradients) :]):
            raise CallError(
                f"{op.name}: the pullback got {len(gradients)} gradients, and takes one for each of "
                f"({', '.join(outputs)}); None is a zero"
            )
        examiner = Examiner(op.name)
        examiner.view(self._arrays[forward.places[outputs[0]]], f"the output `{outputs[0]}`")
        given = {name: place for name, place in forward.places.items() if not name.startswith("new.")}
        cotangents, accumulators, place = {}, {}, forward.count
        for name, array in zip(outputs, gradients, strict=False):
            if array is not None:
                cotangents[name] = examiner.view(array, role(f"d.{name}", written=False))
                given[f"d.{name}"] = place
            place += 1
        for name, array in accumulate.items():
            if name not in wrt:
                raise CallError(
                    f"{op.name}: `accumulate` names `{name}`, but the gradients are of ({', '.join(wrt)})"
                )
            if array is not None:
                accumulators[name] = examiner.view(array, role(f"acc.{name}", written=True), written=True)
                given[f"acc.{name}"] = given[f"d.{name}"] = place
            place += 1
        with self._plans.lock:
            job = backward_job(programs, forward.job, cotangents, accumulators, share=True)
        return make_call(self._plans, job, forward.home, given, place)
