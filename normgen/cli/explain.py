"""`normgen explain`."""

import json
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields
from textwrap import indent

from normgen.binding.programs import Programs
from normgen.cli import spec
from normgen.cli.output import counted
from normgen.cli.targets import chosen_targets
from normgen.codegen.plan import Launch
from normgen.device import nvrtc
from normgen.errors import CallError, DeviceError
from normgen.ir.printer import show
from normgen.ir.program import Program
from normgen.runtime.definition import Definition
from normgen.schedule.int_expr import IntExpr, to_c
from normgen.schedule.pattern import Dim
from normgen.schedule.target import Target
from normgen.tools.builds import BACKWARD, FORWARD, TRAINING_FORWARD, Unit, Usage, example_passes, units
from normgen.tools.compilation import Binaries, compile_units
from normgen.tools.costs import Figures, figures_of
from normgen.tools.examples import TIMED_ELEMENTS, ExampleCall, compiled_calls


def run(options: Namespace) -> int:
    checked, targets = spec.read(options), chosen_targets(options)
    builds = [
        (programs, call, _usage(call, options))
        for programs in map(Programs, checked.ops)
        for call in compiled_calls(programs.op)
    ]
    if options.json:
        records = [record for build in builds for target in targets for record in _records(*build, target)]
        print(json.dumps(records, indent=2))
        return 0
    can_compile = _has_compiler()
    for programs, call, usage in builds:
        built = [unit for target in targets for unit in units(programs, call, target, usage=usage)]
        binaries = compile_units(built) if can_compile else {}
        lines = [
            f"build {call}",
            *(line for target in targets for line in _costs(programs, call, usage, target)),
            "",
        ]
        print("\n".join([*lines, *_passes(programs, call, usage, built, binaries)]))
    return 0


def _usage(call: ExampleCall, options: Namespace) -> Usage:
    op, pairs = call.op, dict.fromkeys(options.in_place)
    sides = {
        "output": [tensor.name for tensor in op.outputs],
        "input": [tensor.name for tensor in call.inputs],
    }
    for (side, known), named in zip(sides.items(), zip(*pairs, strict=True), strict=False):
        for name in named:
            if name not in known:
                raise CallError(
                    f"{op.name}: --in-place names `{name}`, which is no {side}; "
                    f"the {side}s are {', '.join(known)}"
                )
            if named.count(name) > 1 or name in op.updates:
                raise CallError(f"{op.name}: --in-place would have `{name}` written twice")
    return Usage(options.wrt and tuple(options.wrt), frozenset(pairs))


def _figures(programs: Programs, call: ExampleCall, usage: Usage, target: Target) -> dict[str, Figures]:
    """By pass, for a call whose sizes are all known."""
    definition = Definition(programs)
    return {
        name: figures_of(
            job,
            lambda job: definition.plan(job, target),
            target,
            usage.in_place if name == FORWARD else frozenset(),
        )
        for name, job in example_passes(programs, call, usage=usage).items()
    }


def _records(
    programs: Programs, call: ExampleCall, usage: Usage, target: Target
) -> Iterator[dict[str, object]]:
    names = list(example_passes(programs, call, usage=usage))
    figures = {} if call.unknown else _figures(programs, call, usage, target)
    trains = usage.wrt and not usage.in_place and BACKWARD in names
    for direction, name in (FORWARD, TRAINING_FORWARD if trains else FORWARD), (BACKWARD, BACKWARD):
        if name in names:
            numbers = (
                asdict(figures[name]) if figures else dict.fromkeys(field.name for field in fields(Figures))
            )
            yield {
                "op": programs.op.name,
                "pass": direction,
                **numbers,
                "build": str(call),
                "arch": f"sm_{target.arch}",
            }


def _costs(programs: Programs, call: ExampleCall, usage: Usage, target: Target) -> Iterator[str]:
    sized = call.sized(TIMED_ELEMENTS)
    table = [[f"on sm_{target.arch}", *(field.name.replace("_", " ") for field in fields(Figures))]]
    for name, figures in _figures(programs, sized, usage, target).items():
        table.append([name, *(f"{number:,}" for number in asdict(figures).values())])
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    for label, *cells in table:
        yield "  " + "  ".join([label.ljust(first), *map(str.rjust, cells, widths)])
    if call.unknown:
        yield f"  (for {sized})"


def _has_compiler() -> bool:
    try:
        nvrtc.version()
    except DeviceError:
        return False
    return True


def _passes(
    programs: Programs, call: ExampleCall, usage: Usage, built: list[Unit], binaries: Binaries
) -> Iterator[str]:
    for name, job in example_passes(programs, call, usage=usage).items():
        yield f"  {name}"
        yield from (f"    {line}" for line in _signature(job.program))
        yield "    IR:"
        yield indent(show(job.program).rstrip(), " " * 6)
        for unit in built:
            if unit.pass_name == name:
                yield from (f"    {line}" for line in _schedule(unit, binaries))
        yield ""


def _signature(program: Program) -> Iterator[str]:
    saved = [name for name in program.stores if program.tensors[name].role.is_for_backward]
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
    facts += [f"{launch.shared_bytes:,} bytes of dynamic shared memory"] if launch.shared_bytes else []
    if binary is None or binary.registers is None:
        return ", ".join([*facts, "registers unknown without NVRTC"])
    facts.append(counted(binary.registers, "register"))
    facts += [f"{binary.spilled_bytes:,} bytes spilled"] if binary.spilled_bytes else []
    return ", ".join(facts)


def _amount(expression: IntExpr, noun: str) -> str:
    return counted(expression, noun) if isinstance(expression, int) else f"{to_c(expression)} {noun}s"
