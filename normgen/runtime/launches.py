"""Writes the launches of a call on a device, with every size worked out, so that only addresses are left."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from normgen.binding.jobs import BUNDLE, Job
from normgen.binding.overlap import Aliases
from normgen.binding.view import View
from normgen.codegen.assemble import clearing_kernel
from normgen.codegen.plan import (
    BAD_INDEX,
    WORKSPACE,
    WORKSPACE_ALIGNMENT,
    Address,
    Argument,
    Kernel,
    Keyword,
    Launch,
    Number,
    Plan,
)
from normgen.codegen.strided_copy import DESTINATION, SOURCE, strided_copies
from normgen.device import faults
from normgen.device.base import Device
from normgen.device.cubins import NotCompiled
from normgen.errors import CallError, DeviceError
from normgen.runtime.build_line import lacks_training, missing_build, usual_outputs
from normgen.runtime.call import CallWriter
from normgen.runtime.code import PythonCode, as_tuple
from normgen.runtime.definition import Definition
from normgen.runtime.staged_outputs import with_staged_outputs
from normgen.schedule.int_expr import evaluate, gpu_symbols
from normgen.schedule.loop_ir.tiling import round_up

MOST_ZEROED_BYTES = 4 << 20  # of a call's scratch, for `Definition.take_zeros`


def write_launches(call: CallWriter) -> None:
    job, device = call.job, call.home.device
    assert device is not None
    script = Script(call.definition, job, device, call.aliases, call.discarded)
    may_skip = call.definition.take_zeros is not None and 0 < script.scratch_bytes <= MOST_ZEROED_BYTES
    call.write_allocations(script.scratch_bytes, zeroed=may_skip and script.skip_clearing())
    script.write(call.code, call.places)


class Script:
    """The launches of a job. Making it compiles them."""

    def __init__(
        self, definition: Definition, job: Job, device: Device, aliases: Aliases, discarded: list[str]
    ) -> None:
        self._definition, self._job, self._device = definition, job, device
        faults.watch(device)
        dropped = {name: job.views[name].compact() for name in discarded}
        with definition.lock:
            with suppress(NotCompiled):
                self._prepare(aliases, dropped, discarded)
                return
            # With jit=False, the kernels of a `build` line reach any `out=` through a temporary.
            if usual := usual_outputs(definition.op, job):
                with suppress(NotCompiled):
                    self._prepare(aliases, dropped | usual, discarded)
                    return
        raise CallError(missing_build(definition, job, device.target.arch))

    def _prepare(self, aliases: Aliases, temporaries: dict[str, View], discarded: list[str]) -> None:
        definition, device, self.scratch_bytes = self._definition, self._device, 0
        job, plan, staged = with_staged_outputs(
            self._job, aliases, lambda of: definition.plan(of, device.target), temporaries
        )
        views = [(name, job.views[name], self._job.views[name]) for name in staged if name not in discarded]
        self._copies = [(name, launch) for name, *sides in views for launch in strided_copies(*sides)]
        self._steps, measured = plan.steps, plan.pattern.measure(job.geometry)
        assert measured is not None, "a geometry fits the pattern that was chosen for it"
        kernels = list(dict.fromkeys([*plan.kernels, *(launch.kernel for _, launch in self._copies)]))
        self._functions = dict(zip(kernels, self._load(kernels), strict=True))
        filled = [device.clustered_sms(self._functions[s.kernel], s) for s in plan.steps if s.cluster > 1]
        self._symbols = measured | gpu_symbols(device.sms, min(filled, default=None))
        self._in_scratch = {name: self._reserve(job.views[name].bytes) for name in staged}
        self._in_scratch[WORKSPACE] = self._reserve(evaluate(plan.cost.workspace_bytes, self._symbols))

    def _load(self, kernels: list[Kernel]) -> list[Any]:
        try:
            return self._device.load(kernels, self._definition.cubins)
        except DeviceError as error:  # such as a server with no NVRTC
            if not lacks_training(self._definition, self._job):
                raise
            raise DeviceError(
                f"{self._definition.op.name}: this call needs a gradient, but the op was compiled with "
                f"--forward-only, and its other passes cannot be compiled now: {error}"
            ) from error

    def skip_clearing(self) -> bool:
        """Whether there was a launch to zero the workspace, which the caller then has to do."""
        steps, self._steps = self._steps, tuple(s for s in self._steps if s.kernel != clearing_kernel())
        return steps != self._steps

    def _reserve(self, count: int) -> str:
        start = round_up(self.scratch_bytes, WORKSPACE_ALIGNMENT)
        if count:
            self.scratch_bytes = start + count
        return _plus("scratch", start)

    def write(self, code: PythonCode, places: Mapping[str, int]) -> None:
        """The lines need `stream` and `scratch`, besides the call's variables."""
        homes = {name: f"address{place}" for name, place in places.items()}
        homes |= {name: _plus(homes[BUNDLE], at) for name, at in self._job.bundle.items() if BUNDLE in homes}
        code.body.append(f"for record in {code.name(self._definition.records)}:")
        code.body.append(f"    if record.words[1]: record.raise_pending({code.name(self._device)}, stream)")
        for step in self._steps:
            self._write_launch(code, step, homes | self._in_scratch)
        for name, launch in self._copies:
            self._write_launch(code, launch, {SOURCE: self._in_scratch[name], DESTINATION: homes[name]})

    def _write_launch(self, code: PythonCode, launch: Launch, bases: Mapping[str, str]) -> None:
        def spell(argument: Argument) -> str:
            if isinstance(argument, Keyword):
                return f"parameter{self._definition.signature.parameters[argument.name]}"
            if isinstance(argument, Number):
                return str(evaluate(argument.value, self._symbols))
            is_record = argument.base == BAD_INDEX
            base = str(self._definition.record(self._device).address) if is_record else bases[argument.base]
            return _plus(base, evaluate(argument.offset, self._symbols))

        if blocks := evaluate(launch.blocks, self._symbols):
            launcher = self._device.launcher(self._functions[launch.kernel], launch, blocks)
            code.body.append(f"{code.name(launcher)}(stream, {as_tuple(map(spell, launch.arguments))})")


def reports_bad_index(plan: Plan) -> bool:
    arguments = (argument for step in plan.steps for argument in step.arguments)
    return any(isinstance(argument, Address) and argument.base == BAD_INDEX for argument in arguments)


def _plus(address: str, offset: int) -> str:
    return f"{address} + {offset}" if offset else address
