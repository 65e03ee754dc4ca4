"""What SPEC, `--op` and `--for` stand for."""

import difflib
import os
from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path

from normgen import frontend, std
from normgen.errors import SpecError
from normgen.ir.op import Op
from normgen.resources import STD_FUNCTIONS


@dataclass(frozen=True)
class CheckedSpec:
    filename: str
    text: str
    path: Path | None
    ops: list[Op]  # those that were picked, with the build lines that hold for them

    @property
    def expanded(self) -> str:
        return frontend.expand(self.text, self.filename, self.path)

    @property
    def self_contained(self) -> str:
        """As it was typed, unless it uses another file."""
        return self.expanded if frontend.uses_others(self.text) else self.text


def read(options: Namespace, functions_will_do: bool = False) -> CheckedSpec:
    filename, text = _source(options.spec)
    path = None if options.spec == "std" else Path(filename)
    ops = frontend.check(text, filename, path)
    if not ops and not (functions_will_do and frontend.declares_functions(text)):
        raise SpecError(f"{filename} declares no op\nhelp: add one, such as `norm my_norm {{ kind: rms }}`")
    for name in options.ops:
        if name not in ops:
            close = difflib.get_close_matches(name, ops, n=1)
            fix = f"did you mean `{close[0]}`?" if close else f"it has {', '.join(ops)}"
            raise SpecError(f"{filename} has no op `{name}`\nhelp: {fix}")
    picked = [ops[name] for name in dict.fromkeys(options.ops or ops)]
    if options.lines:
        picked = [_with_lines(op, options.lines, len(picked) > 1) for op in picked]
    return CheckedSpec(filename, text, path, picked)


def _source(spec: str) -> tuple[str, str]:
    if spec == "std":
        paths = sorted(Path(std.__file__).parent.glob("*.norm"))
        paths.remove(STD_FUNCTIONS)
        return spec, "\n".join(frontend.read_spec(path) for path in paths)
    if not os.path.isfile(spec) and os.path.isfile(f"{spec}.norm"):
        spec += ".norm"
    return spec, frontend.read_spec(spec)


def _with_lines(op: Op, lines: list[str], among_several: bool) -> Op:
    try:
        return replace(op, builds=tuple(frontend.parse_build(op, line) for line in lines))
    except SpecError as error:
        if among_several:
            raise SpecError(f"{error}\nhelp: --for applies to every op, unless --op picks some") from None
        raise
