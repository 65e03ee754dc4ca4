"""The commands and their options. Each command is the `run` of the module with its name."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

import normgen
from normgen.device.architectures import arch_number

_COMMANDS = {
    "compile": "write an importable package with each kernel's source and cubin",
    "check": "report every error in a spec",
    "expand": "print a spec with its short forms written out as ops",
    "explain": "estimate each pass's time, warn of what is slow, and print IR and schedules",
    "verify": "compare the kernels with the float64 reference (needs a GPU)",
    "bench": "time forward and backward against a copy of as many bytes (needs a GPU)",
    "tune": "time the candidate schedules and store the winners (needs a GPU)",
    "export": "write stand-alone .cu and .h files with C launchers",
    "lsp": "serve errors and hovers to an editor, on standard input and output",
}


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Exits with status 2 on bad usage."""
    parser = argparse.ArgumentParser(prog="normgen", description=normgen.__doc__)
    parser.add_argument("--version", action="version", version=f"normgen {normgen.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        _add_options(name, commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser.parse_args(arguments)


def _add_options(name: str, command: argparse.ArgumentParser) -> None:
    if name == "lsp":
        command.add_argument("--stdio", action="store_true", help="changes nothing; some editors pass it")
        return
    command.set_defaults(lines=[])
    command.add_argument("spec", metavar="SPEC", help="a path, with or without .norm, or `std`")
    command.add_argument(
        "--op", dest="ops", action="append", default=[], metavar="NAME", help="only this op; may repeat"
    )
    if name == "expand":
        command.add_argument("--backward", action="store_true", help="print each op's derivative, as an op")
        return
    calls = command.add_mutually_exclusive_group()
    calls.add_argument(
        "--for",
        dest="lines",
        action="append",
        metavar="ARGUMENTS",
        help='in place of the build lines, as in "x: bf16[8192, 4096]"; may repeat',
    )
    if name in ("verify", "bench", "tune"):
        calls.add_argument("--inputs", type=Path, metavar="FILE.npz", help="in place of made-up inputs")
    if name in ("compile", "explain", "export"):
        command.add_argument(
            "--arch",
            dest="archs",
            type=_arch,
            action="append",
            default=[],
            metavar="sm_NN",
            help="may repeat (default: the local GPU, or sm_90 without one)",
        )
    if name in ("compile", "export"):
        command.add_argument(
            "-o",
            "--output",
            type=Path,
            default=Path("generated"),
            metavar="FOLDER",
            help="where the new folder goes (default: generated)",
        )
        command.add_argument(
            "--forward-only", action="store_true", help="leave out the training forward and the backward pass"
        )
    if name == "bench":
        command.add_argument("--json", action="store_true", help="print JSON in place of a table")
    if name == "explain":
        command.add_argument("--json", action="store_true", help="print only the costs, as JSON")
        command.add_argument(
            "--wrt", type=_listed, action="extend", metavar="INPUT,...", help="only these inputs' gradients"
        )
        command.add_argument(
            "--in-place",
            type=_pairs,
            action="extend",
            default=[],
            metavar="OUTPUT=INPUT,...",
            help="a plain call whose `out=` arrays are these inputs",
        )


def _listed(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    if not names:
        raise argparse.ArgumentTypeError("it names nothing; write it like x,weight")
    return names


def _pairs(text: str) -> list[tuple[str, str]]:
    found = [re.fullmatch(r"(\w+)\s*=\s*(\w+)", pair.strip()) for pair in text.split(",")]
    if None in found:
        raise argparse.ArgumentTypeError(f"`{text}` is no list of pairs; write it like y=x")
    return [(pair[1], pair[2]) for pair in found if pair]


def _arch(text: str) -> int:
    if (number := arch_number(text)) is None:
        raise argparse.ArgumentTypeError(f"`{text}` is no architecture; write it like sm_90")
    return number
