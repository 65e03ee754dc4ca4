"""`normgen compile`."""

import os
from argparse import Namespace
from pathlib import Path

from normgen.binding.programs import Programs
from normgen.cli import spec
from normgen.cli.output import counted, progress
from normgen.cli.targets import chosen_targets
from normgen.tools.builds import Unit, Usage, packaged_units
from normgen.tools.compilation import compile_units
from normgen.tools.examples import compiled_calls
from normgen.tools.folder import refuse_other_spec
from normgen.tools.package import write_package
from normgen.tools.python_modules import exported_names, python_name


def run(options: Namespace) -> int:
    checked, targets = spec.read(options), chosen_targets(options)
    folder = options.output / python_name(Path(checked.filename).name.removesuffix(".norm"))
    refuse_other_spec(folder, checked.path)  # before the wait
    usage = Usage(forward_only=options.forward_only)
    calls = {
        unit: call
        for programs in map(Programs, checked.ops)
        for call in compiled_calls(programs.op)
        for target in targets
        for unit in packaged_units(programs, call, target, usage)
    }

    def report(done: int, unit: Unit) -> None:
        offsets = ", 64-bit offsets" if unit.entry.pattern.wide else ""
        progress(done, len(calls), f"sm_{unit.entry.arch} {calls[unit]}: {unit.pass_name}{offsets}")

    binaries = compile_units(list(calls), report)
    write_package(folder, checked.self_contained, checked.path, checked.ops, list(calls), binaries)
    archs = ", ".join(f"sm_{target.arch}" for target in targets)
    print(
        f"wrote {folder}: {counted(len(checked.ops), 'op')}, {counted(len(binaries), 'kernel')} for {archs}"
    )
    print(f"    {_how_to_use(folder, exported_names(checked.ops)[checked.ops[0].name])}")
    return 0


def _how_to_use(folder: Path, name: str) -> str:
    parts = Path(os.path.relpath(folder)).parts
    if all(python_name(part) == part for part in parts):
        return f"from {'.'.join(parts)} import {name}"
    return f"ops = normgen.load({str(folder)!r})"
