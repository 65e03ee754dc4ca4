"""Builds kernels and the emulated machine with g++ (12 or later), and keeps the results on disk."""

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / ".pytest_cache" / "emulator"

_COMMON = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-fno-strict-aliasing", "-ffp-contract=off"]
_MACHINE = ["-O1", "-fno-omit-frame-pointer", "-fno-optimize-sibling-calls", "-Wl,--no-as-needed", "-lm"]
# Compiling costs far more than running, so kernels get no optimiser and link against nothing.
_KERNEL = ["-O0", "-nostdlib", "-fvisibility=hidden", "-fno-exceptions", "-fno-asynchronous-unwind-tables"]
_KERNEL += ["-fsanitize=bounds", "-fsanitize-undefined-trap-on-error", "-ftrivial-auto-var-init=pattern"]
_KERNEL += ["-Wl,-Bsymbolic"]


class KernelFault(AssertionError):
    """A kernel does not compile, or did something that a GPU forbids."""


def build_machine() -> Path:
    return _build("machine.cpp", _own("machine.cpp", "machine.h", "fiber.h"), _MACHINE)


def build_kernel(name: str, source: str, headers: Mapping[str, str], line_numbers: bool = False) -> Path:
    """The library of one kernel. Its sources lie beside it."""
    files = {
        **headers,
        **_own("hardware.cuh", "machine.h", "entry.h"),
        # g++ 12 takes a constant that a generic lambda could capture for one that depends on its argument.
        "kernel.cu": source.replace(" constexpr int ", " static constexpr int "),
        "main.cpp": f'#include "kernel.cu"\n#define EMULATED_KERNEL ::{name}\n#include "entry.h"\n',
    }
    return _build("main.cpp", files, _KERNEL + ["-gdwarf-4"] * line_numbers)


@cache
def _own(*names: str) -> dict[str, str]:
    return {name: (HERE / name).read_text() for name in names}


def _build(main: str, files: Mapping[str, str], options: list[str]) -> Path:
    command = ["g++", main, "-I.", *_COMMON, *options]
    folder = CACHE / hashlib.sha256(repr((command, sorted(files.items()))).encode()).hexdigest()[:20]
    library = folder / "library.so"
    if library.exists():
        return library
    folder.mkdir(parents=True, exist_ok=True)
    # Built aside and moved in, since another process may be after the same kernel.
    with tempfile.TemporaryDirectory(dir=folder) as aside:
        for name, text in files.items():
            Path(aside, name).write_text(text, encoding="utf-8")
        result = subprocess.run([*command, "-o", library.name], cwd=aside, capture_output=True, text=True)
        for name in files:
            os.replace(Path(aside, name), folder / name)
        if result.returncode:
            raise KernelFault(f"g++ failed in {folder}:\n{result.stderr[:4000]}")
        os.replace(Path(aside, library.name), library)
    return library
