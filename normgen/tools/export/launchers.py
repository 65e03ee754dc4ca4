"""Sorts an op's plans into launchers: one for each pass, and each set of dtypes and memory orders."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from normgen.binding.programs import Programs
from normgen.codegen.text import Names
from normgen.ir.nodes import Param
from normgen.ir.op import Op
from normgen.runtime.launches import reports_bad_index
from normgen.schedule.target import Target
from normgen.tools.builds import Usage, example_passes, tuned_entry, units
from normgen.tools.examples import ExampleCall, compiled_calls
from normgen.tools.export.interface import Interface
from normgen.tools.export.plans import Choice, plan_view
from normgen.tools.export.strided import strided_patterns
from normgen.tools.export.views import CParameter, FunctionView, InPlace, LauncherView

_BAD_INDEX = CParameter("int64_t*", "bad_index", "[2]: set to an index outside its axis, and that size + 1")
_LAST_PARAMETERS = [
    CParameter("void*", "workspace", "aligned to 256 bytes; may be null if none is needed"),
    CParameter("size_t", "workspace_bytes"),
    CParameter("normgen_stream", "stream"),
]


class Launcher(NamedTuple):
    """With the plans that it may take. Only its strided function takes the fast and the slow ones."""

    name: str
    dense: list[Choice]
    fast: list[Choice]
    slow: list[Choice]

    @property
    def choices(self) -> list[Choice]:
        return self.dense + self.fast + self.slow


def launchers(op: Op, targets: Sequence[Target], usage: Usage, names: Names) -> list[Launcher]:
    """Nothing is planned yet. `names` keeps the functions of all ops apart."""
    programs, found = Programs(op), []
    kernel_sets = _kernel_sets(programs, usage)
    for calls in kernel_sets:
        stem = op.name if len(kernel_sets) == 1 else f"{op.name}_{_suffix(calls[0])}"
        passes: dict[str, list[Choice]] = {}
        # The first plan that fits is taken, so one for exact sizes must come before one for any size.
        for call in sorted(calls, key=lambda call: len(call.unknown)):
            for unit in (unit for target in targets for unit in units(programs, call, target, True, usage)):
                # A plan for whole vectors can ask more of a fixed size than it has.
                if unit.entry.pattern.measure(unit.job.geometry) is not None:
                    passes.setdefault(unit.pass_name, []).append(Choice(call, unit, unit.job.geometry))
        for name, dense in passes.items():
            found.append(Launcher(names.fresh(f"{stem} {name}"), dense, *_strided_choices(op, dense)))
    return found


def _kernel_sets(programs: Programs, usage: Usage) -> list[list[ExampleCall]]:
    """The `build` lines, together where only their sizes differ."""
    sets: dict[Hashable, list[ExampleCall]] = {}
    for call in compiled_calls(programs.op):
        jobs = example_passes(programs, call, exported=True, usage=usage).values()
        key = tuple((job.recipe, *Interface(programs.op, job).parameters()) for job in jobs)
        sets.setdefault(key, []).append(call)
    return list(sets.values())


def _suffix(call: ExampleCall) -> str:
    return f"{call.dtypes[call.inputs[0].name]}{'_channels_last' if call.channels_last else ''}"


def launcher_view(op: Op, launcher: Launcher) -> LauncherView:
    name, dense, fast, slow = launcher
    first, choices = dense[0].unit, launcher.choices
    interface = Interface(op, first.job)
    reports = any(reports_bad_index(choice.unit.plan) for choice in choices)
    last = [_BAD_INDEX] * reports + _LAST_PARAMETERS
    functions = [FunctionView(name, interface.parameters() + last, [], _in_place(interface, dense, []))]
    if interface.given_strides:
        parameters, in_place = (
            interface.parameters(strided=True) + last,
            _in_place(interface, dense + fast, slow),
        )
        functions.append(FunctionView(f"{name}_strided", parameters, interface.given_strides, in_place))
    return LauncherView(
        name,
        first.pass_name,
        list(dict.fromkeys(str(choice.call) for choice in dense)),
        list(dict.fromkeys(choice.unit.entry.arch for choice in dense)),
        functions[0].parameters,
        interface.given_sizes,
        interface.derived,
        list(dict.fromkeys(interface.keywords[p.name] for p in op.probabilities if isinstance(p, Param))),
        [interface.pointer(name) for name in interface.tensors],
        reports,
        functions,
        [plan_view(interface, choice) for choice in choices],
    )


def _strided_choices(op: Op, dense: list[Choice]) -> tuple[list[Choice], list[Choice]]:
    """Those that add to the dense ones: the fast ones for aligned strides, and the slow ones for any."""
    if not Interface(op, dense[0].unit.job).given_strides:
        return [], []
    seen = {(choice.call, choice.unit.entry) for choice in dense}
    fast, slow = list[Choice](), list[Choice]()
    for call, unit, _ in {(choice.call, choice.unit.entry.arch): choice for choice in dense}.values():
        target = Target.of(unit.entry.arch, unit.entry.profile)
        patterns = strided_patterns(Interface(op, unit.job), call, unit)
        for added, (pattern, example) in zip((fast, fast, slow), patterns, strict=True):
            if (call, entry := tuned_entry(op, target, unit.job.recipe, pattern)) not in seen:
                seen.add((call, entry))
                added.append(Choice(call, replace(unit, entry=entry), example))
    return fast, slow


def _in_place(interface: Interface, choices: list[Choice], slow: list[Choice]) -> list[InPlace]:
    """What holds for all of `choices`, so that a caller need not know which runs. `slow` come after them."""
    views = choices[0].unit.job.views

    def lie_alike(one: str, other: str) -> bool:
        same_size = views[one].dtype.size == views[other].dtype.size
        return same_size and interface.memory_order(one) == interface.memory_order(other)

    def refusing(pair: tuple[str, str]) -> list[int]:
        numbered = enumerate(slow, len(choices) + 1)
        return [number for number, choice in numbered if pair not in choice.unit.plan.in_place]

    pairs = frozenset.intersection(*(choice.unit.plan.in_place for choice in choices))
    return [
        InPlace(interface.pointer(written), interface.pointer(read), refusing((written, read)))
        for written, read in sorted(pairs)
        if read in interface.tensors and lie_alike(written, read)
    ]
