"""The backward pass of one forward job, for every library. It holds no array: its caller keeps those."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from normgen.binding.jobs import BUNDLE, Job, with_own_gradients
from normgen.binding.signature import Number
from normgen.caching import cached_on_owner
from normgen.errors import CallError
from normgen.ir.program import Role
from normgen.runtime.call import CallWriter
from normgen.runtime.code import PythonCode, as_tuple
from normgen.runtime.definition import Definition
from normgen.runtime.fastpath import FastPaths, code_for_lists, write_call
from normgen.runtime.validate import validate


class Backward:
    """Runs the backward pass of one kind of forward call, and says which arrays that needs."""

    def __init__(self, definition: Definition, forward: Job, shares_arrays: bool = True) -> None:
        """With `shares_arrays`, equal gradients are one array, a given one too. So write to none."""
        self._shares_arrays, self._overwritten = shares_arrays, list[str]()
        self.definition, self.op, self.forward = definition, definition.op, forward
        self.wrt, self.outputs = forward.recipe.wrt or (), [output.name for output in self.op.outputs]
        self.differentiable = definition.programs.training(forward.recipe).differentiable
        self.kept = self.reads(self.differentiable)  # the tensors that the caller keeps, who may add to them
        self.kept += [each.name for each in self.op.outputs if each.is_copy and each.name not in self.kept]
        self.paths = FastPaths()  # whose `run` is a shortcut to `run`

    @cached_on_owner
    def overwriting(self, name: str) -> "Backward":
        """The same pass, which writes an input's gradient over that input if it is kept."""
        twin = Backward(self.definition, self.forward, shares_arrays=False)
        twin._overwritten = [name] if name in self.kept and name in self.wrt else []
        return twin

    def job(self, outputs: Iterable[str]) -> Job:
        """For gradients of these outputs that lie as they do."""
        cotangents = {name: self.forward.views[name] for name in outputs}
        return self.definition.backward_job(self.forward, cotangents)

    def reads(self, outputs: Iterable[str]) -> list[str]:
        """Of the forward pass's tensors. A term that cancels among all outputs may remain among a few."""
        tensors = self.job(outputs).program.tensors
        return self.forward.holders(name for name in tensors if name in self.forward.views)

    @cached_property
    def read_outputs(self) -> tuple[str, ...]:
        """Those that stand in for the inputs behind them."""
        return tuple(name for name in self.differentiable if name in self.kept)

    @cached_property
    def sources(self) -> dict[str, str]:
        """The forward pass's tensor for each input that the pass reads as an op, which has no statistics."""
        op = self.definition.derived("backward", self.differentiable, self.wrt, self.read_outputs).op
        names = (name for name in self.definition.signature.inputs if name in op.reads)
        holders = {name: Role.OLD_STATE.of(name) if name in self.op.updates else name for name in names}
        return {name: holder for name, holder in holders.items() if holder in self.forward.views}

    @cached_property
    def held(self) -> list[str]:
        """The tensors that only a higher derivative needs."""
        return [holder for holder in self.sources.values() if holder not in self.kept]

    def with_gradients(self, cotangents: Sequence[Any]) -> list[str]:
        pairs = zip(self.outputs, cotangents, strict=False)
        return [name for name, array in pairs if array is not None and name in self.differentiable]

    def reached(self, outputs: Iterable[str]) -> set[str]:
        """The inputs that get a gradient if only these outputs have one."""
        places = dict(zip(self.outputs, self.definition.reached, strict=False))
        every = range(len(self.op.inputs))
        return {self.op.inputs[place].name for name in outputs for place in places.get(name, every)}

    def run(self, arrays: Sequence[Any], parameters: Sequence[Number]) -> tuple[Any, ...]:
        """The gradients of `wrt`.

        `arrays` are those of `kept`, a gradient or None for each output, and perhaps an accumulator or None
        for each of `wrt`. Kept arrays may have come back in another layout, so each is looked at anew.
        """
        names = {Role.DECLARED: self.kept, Role.GRADIENT: self.outputs, Role.ACCUMULATOR: self.wrt}
        slots = [(name, role) for role in names for name in names[role]]
        places = {slots[place]: place for place, array in enumerate(arrays) if array is not None}
        described = ((arrays[at], name, of, of is Role.ACCUMULATOR) for (name, of), at in places.items())
        views, home = validate(self.op.name, described)

        def write() -> PythonCode:
            found = dict(zip(places, views, strict=True))
            kept, cotangents, sums = ({n: found[n, of] for n, of in found if of is role} for role in names)
            given = {role.of(name): place for (name, role), place in places.items()}
            given |= {Role.GRADIENT.of(name): places[name, Role.ACCUMULATOR] for name in sums}
            job = self.definition.backward_job(self.forward, cotangents, sums)
            if not self._shares_arrays:
                job = with_own_gradients(self.definition.programs, job)
            # Only now, so that gradients keep the order that the inputs had, as a compiled graph expects.
            for name, view in kept.items():
                if name in self.definition.puts:  # its old value is read from a copy
                    continue
                was = self.forward.views[name]
                changed = (view.dtype, view.shape) != (home.library.storage(was.dtype), was.shape)
                if changed or (name == BUNDLE and not view.is_like(was)):
                    raise CallError(
                        f"{self.op.name}: `{name}` was {was} in the forward pass, and is {view} now; "
                        "leave its data alone until backward has run"
                    )
                job.views[name] = replace(view, dtype=was.dtype)
            for name in self._overwritten:
                given[Role.GRADIENT.of(name)] = given[name]
                job.views[Role.GRADIENT.of(name)] = job.views[name]
            code = code_for_lists(arrays, parameters)
            call = write_call(code, self.definition, job, home, given, arrays)
            reached = self.reached(cotangents) if self.definition.reached else self.wrt
            gradients = (_gradient(call, name) if name in reached else "None" for name in self.wrt)
            code.body.append(f"return {as_tuple(gradients)}")
            return code

        return self.paths.run_checked((home, *places, *views), write, arrays, parameters)


def _gradient(call: CallWriter, name: str) -> str:
    """An input may share the gradient of one that has another shape, where both are row-major."""
    holder, shape = call.job.gradient_of(name), call.job.views[name].shape
    array = f"array{call.places[holder]}"
    return array if call.job.views[holder].shape == shape else f"{array}.reshape({call.code.name(shape)})"
