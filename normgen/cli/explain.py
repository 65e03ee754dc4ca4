"""`normgen explain`."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from textwrap import indent

from normgen.cli import spec
from normgen.cli.archs import chosen_archs
from normgen.cli.output import counted
from normgen.codegen.plan import Launch
from normgen.errors import DeviceError
from normgen.ir.printer import show
from normgen.ir.program import Program
from normgen.runtime import nvrtc
from normgen.runtime.programs import Programs
from normgen.schedule.formula import Formula, to_c
from normgen.schedule.pattern import Dim
from normgen.tools.builds import Unit, bytes_moved, example_passes, units
from normgen.tools.compilation import Binaries, compile_units
from normgen.tools.examples import TIMED_ELEMENTS, ExampleCall, compiled_calls


def run(options: Namespace) -> int:
    checked, archs = spec.read(options), chosen_archs(options)
    can_compile = _has_compiler()
    for programs in map(Programs, checked.ops):
        for call in compiled_calls(programs.op):
            built = [unit for arch in archs for unit in units(programs, call, arch)]
            print("\n".join(_explain(programs, call, built, compile_units(built) if can_compile else {})))
    return 0


def _has_compiler() -> bool:
    try:
        nvrtc.version()
    except DeviceError:
        return False
    return True


def _explain(programs: Programs, call: ExampleCall, built: list[Unit], binaries: Binaries) -> Iterator[str]:
    sized = call.sized(TIMED_ELEMENTS)
    yield f"build {call}\n"
    for name, job in example_passes(programs, sized).items():
        yield f"  {name}"
        yield from (f"    {line}" for line in _signature(job.program))
        yield f"    moves:  {bytes_moved(job):,} bytes" + (f" for {sized}" if call.unknown else "")
        yield "    IR:"
        yield indent(show(job.program).rstrip(), " " * 6)
        for unit in built:
            if unit.pass_name == name:
                yield from (f"    {line}" for line in _schedule(unit, binaries))
        yield ""


def _signature(program: Program) -> Iterator[str]:
    saved = [name for name in program.stores if name.startswith(("saved.", "old."))]
    yield "reads:  " + _tensors(program, (name for name in program.tensors if name not in program.stores))
    yield "writes: " + _tensors(program, (name for name in program.stores if name not in saved))
    if saved:
        yield "saves:  " + _tensors(program, saved)


def _tensors(program: Program, names: Iterable[str]) -> str:
    tensors = (program.tensors[name] for name in names)
    return ", ".join(f"{t.name}: {t.dtype}[{', '.join(t.axes)}]" for t in tensors) or "nothing"


def _schedule(unit: Unit, binaries: Binaries) -> Iterator[str]:
    entry, plan = unit.entry, unit.plan
    facts = [*map(_dim, entry.pattern.dims), f"{64 if entry.pattern.wide else 32}-bit offsets"]
    yield f"schedule for sm_{entry.arch}, where {', '.join(facts)}:"
    if entry.knobs:
        yield "  tuned: " + ", ".join(f"{name}={value}" for name, value in entry.knobs)
    if plan.cost.workspace_bytes != 0:
        yield f"  workspace: {_amount(plan.cost.workspace_bytes, 'byte')}"
    for step in plan.steps:
        yield f"  launch {step.kernel.name}: {step.schedule}"
        yield f"    {_resources(step, binaries.get((step.kernel, entry.arch)))}"


def _dim(dim: Dim) -> str:
    bounds = [f"at most {dim.limit}"] if dim.limit is not None else []
    bounds += [f"a multiple of {dim.multiple_of}"] if dim.multiple_of > 1 else []
    if isinstance(dim.size, int):
        return f"{dim.name} = {dim.size}"
    return f"{dim.name} = {dim.size} ({', '.join(bounds) or 'any'})"


def _resources(launch: Launch, binary: nvrtc.Binary | None) -> str:
    facts = [f"{_amount(launch.blocks, 'block')} of {launch.threads} threads"]
    facts += ["cooperative"] if launch.cooperative else []
    facts += [f"{launch.shared_bytes:,} bytes of dynamic shared memory"] if launch.shared_bytes else []
    if binary is None or binary.registers is None:
        return ", ".join([*facts, "registers unknown without NVRTC"])
    facts.append(counted(binary.registers, "register"))
    facts += [f"{binary.spilled_bytes:,} bytes spilled"] if binary.spilled_bytes else []
    return ", ".join(facts)


def _amount(formula: Formula, noun: str) -> str:
    return counted(formula, noun) if isinstance(formula, int) else f"{to_c(formula)} {noun}s"
