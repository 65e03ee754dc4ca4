"""Sorts an op's plans into launchers: one for each pass, and each set of dtypes and memory orders."""

from collections.abc import Hashable, Sequence

from normgen.binding.programs import Programs
from normgen.codegen.text import Names
from normgen.ir.nodes import Param
from normgen.ir.op import Op
from normgen.runtime.launches import reports_bad_index
from normgen.schedule.target import Target
from normgen.tools.builds import Unit, Usage, example_passes, units
from normgen.tools.examples import ExampleCall, compiled_calls
from normgen.tools.export.interface import Interface
from normgen.tools.export.plans import plan_view
from normgen.tools.export.views import CParameter, InPlace, LauncherView, Pointer

_BAD_INDEX = CParameter("int64_t*", "bad_index", "[2]: set to an index outside its axis, and that size + 1")
_LAST_PARAMETERS = [
    CParameter("void*", "workspace", "aligned to 256 bytes; may be null if none is needed"),
    CParameter("size_t", "workspace_bytes"),
    CParameter("normgen_stream", "stream"),
]


def launchers(op: Op, targets: Sequence[Target], usage: Usage, names: Names) -> list[LauncherView]:
    """`names` keeps the functions of all ops apart."""
    programs, found = Programs(op), []
    kernel_sets = _kernel_sets(programs, usage)
    for calls in kernel_sets:
        stem = op.name if len(kernel_sets) == 1 else f"{op.name}_{_suffix(calls[0])}"
        passes: dict[str, dict[Unit, ExampleCall]] = {}
        # The first plan that fits is taken, so one for exact sizes must come before one for any size.
        for call in sorted(calls, key=lambda call: len(call.unknown)):
            for unit in (
                unit
                for target in targets
                for unit in units(programs, call, target, exported=True, usage=usage)
            ):
                # A plan for whole vectors can ask more of a fixed size than it has.
                if unit.entry.pattern.measure(unit.job.geometry) is not None:
                    passes.setdefault(unit.pass_name, {})[unit] = call
        found += [_launcher(op, names.fresh(f"{stem} {name}"), chosen) for name, chosen in passes.items()]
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


def _launcher(op: Op, name: str, chosen: dict[Unit, ExampleCall]) -> LauncherView:
    first = next(iter(chosen))
    interface = Interface(op, first.job)
    parameters, pointers = interface.parameters(), [interface.pointer(name) for name in interface.tensors]
    if any(reports_bad_index(unit.plan) for unit in chosen):
        parameters.append(_BAD_INDEX)
        pointers.append(Pointer(_BAD_INDEX.name, "16", written=True))

    def lie_alike(one: str, other: str) -> bool:
        same_size = first.job.views[one].dtype.size == first.job.views[other].dtype.size
        return same_size and interface.memory_order(one) == interface.memory_order(other)

    # What holds for every plan, so that a caller need not know which one runs.
    pairs = frozenset.intersection(*(unit.plan.in_place for unit in chosen))
    in_place = [
        InPlace(interface.pointer(written), interface.pointer(read))
        for written, read in sorted(pairs)
        if read in interface.tensors and lie_alike(written, read)
    ]
    return LauncherView(
        name,
        first.pass_name,
        list(dict.fromkeys(map(str, chosen.values()))),
        list(dict.fromkeys(unit.entry.arch for unit in chosen)),
        parameters + _LAST_PARAMETERS,
        interface.given_sizes,
        interface.derived,
        list(dict.fromkeys(interface.keywords[p.name] for p in op.probabilities if isinstance(p, Param))),
        pointers,
        in_place,
        [plan_view(interface, call, unit) for unit, call in chosen.items()],
    )
