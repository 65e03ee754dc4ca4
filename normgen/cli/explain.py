"""`normgen explain`."""

import json
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import replace
from textwrap import indent

from normgen import std
from normgen.binding.programs import Programs
from normgen.cli import spec
from normgen.cli.output import counted
from normgen.cli.targets import chosen_targets
from normgen.codegen.plan import Launch
from normgen.device import nvrtc
from normgen.errors import CallError, DeviceError
from normgen.explain.figures import Figures
from normgen.explain.report import Record, records, summary
from normgen.ir.op import Op
from normgen.ir.printer import show
from normgen.ir.program import Program
from normgen.runtime.definition import Definition
from normgen.runtime.explain import costed
from normgen.runtime.inspection import programs_of
from normgen.schedule.int_expr import IntExpr, to_c
from normgen.schedule.pattern import Dim
from normgen.schedule.target import Target
from normgen.tools.builds import FORWARD, Unit, Usage, example_passes, units
from normgen.tools.compilation import Binaries, compile_units
from normgen.tools.examples import TIMED_ELEMENTS, ExampleCall, compiled_calls


def run(options: Namespace) -> int:
    checked, targets = spec.read(options), chosen_targets(options)
    ops = list(map(_with_own_lines, checked.ops)) if options.spec == "std" else checked.ops
    builds = [
        (programs, call, _usage(call, options))
        for programs in map(Programs, ops)
        for call in compiled_calls(programs.op)
    ]
    if options.json:
        found = [record for build in builds for target in targets for record in _records(*build, target)]
        print(json.dumps(found, indent=2))
        return 0
    for programs, call, usage in builds:
        sized = call.sized(TIMED_ELEMENTS)
        figures = {target.arch: _figures(programs, sized, usage, target) for target in targets}
        print(summary(str(call), figures, str(sized) if call.unknown else ""), end="\n\n", flush=True)
    can_compile = _has_compiler()
    for programs, call, usage in builds:
        built = [unit for target in targets for unit in units(programs, call, target, usage=usage)]
        binaries = compile_units(built) if can_compile else {}
        print(f"details of {call}", *_passes(programs, call, usage, built, binaries), sep="\n")
    return 0


def _with_own_lines(op: Op) -> Op:
    """For an op of `std`: the lines of the file that declares it, and not of all the files joined."""
    return replace(op, lines=programs_of(getattr(std, op.name)).op.lines)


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
        name: costed(definition, job, target, usage.in_place if name == FORWARD else frozenset())[1]
        for name, job in example_passes(programs, call, usage=usage).items()
    }


def _records(programs: Programs, call: ExampleCall, usage: Usage, target: Target) -> list[Record]:
    unknown: dict[str, Figures | None] = dict.fromkeys(example_passes(programs, call, usage=usage))
    figures = unknown if call.unknown else _figures(programs, call, usage, target)
    return records(programs.op.name, str(call), target.arch, figures, bool(usage.wrt and not usage.in_place))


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
