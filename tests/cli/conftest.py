from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

from normgen.cli import main
from normgen.runtime.arrays import library_of
from tests.devices import KernelHost

LLAMA = """\
op add_rms_norm(x: [..., D], residual: [..., D], weight: [D], eps = 1e-6) -> (y, h: like(residual)) {
    h = cast(x + residual, residual)
    y = h * rsqrt(mean(h * h, D) + eps) * weight
}

build add_rms_norm(x: bf16[?, 256])
"""
SMALL = """\
op scale(x: [..., D], weight: [D] = 1) -> y { y = x * weight }
op double(n: i32[N]) -> m: i32[N] { m = 2 * n }

build scale(x: f32[8, 32])
build double(n: i32[64])
"""


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str


def files_under(folder: Path) -> dict[str, bytes | None]:
    """Folders too, as None."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
        if "__pycache__" not in path.parts
    }


@pytest.fixture
def project(tmp_path, monkeypatch) -> Path:
    """The working directory, with two specs in it."""
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "llama.norm").write_text(LLAMA)
    (folder / "small.norm").write_text(SMALL)
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def empty_cache(tmp_path, monkeypatch) -> Path:
    monkeypatch.setenv("NORMGEN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def cli(project, capsys):
    """Runs a command in this process, where a traceback fails the test."""

    def run(*arguments: str) -> Outcome:
        try:
            status = main(arguments)
        except SystemExit as exit_:
            status = exit_.code
        return Outcome(status, *capsys.readouterr())

    return run


@dataclass
class ScriptedWorkbench:
    """Really runs a call of each batch, and reports the next of `times`, or else 10 microseconds."""

    host: KernelHost
    times: list[float] = field(default_factory=list)
    batches: list[int] = field(default_factory=list)
    copies: set[int] = field(default_factory=set)

    def __post_init__(self):
        self.to_device, self.to_host = self.host.put, self.host.get
        probe = self.host.put(np.zeros(1))
        self.device = library_of(type(probe)).describe(probe).device

    def time(self, calls):
        calls[-1]()
        self.batches.append(len(calls))
        return self.times.pop(0) if self.times else 10.0

    def copier(self, count):
        self.copies.add(count)
        return lambda: None


@pytest.fixture
def workbench(device, monkeypatch, empty_cache) -> ScriptedWorkbench:
    scripted = ScriptedWorkbench(device)
    monkeypatch.setattr("normgen.cli.on_gpu.GpuWorkbench", lambda: scripted)
    monkeypatch.setattr("normgen.cli.verify._ELEMENTS", 2**11)
    monkeypatch.setattr("normgen.cli.tune.TIMED_ELEMENTS", 2**11)
    return scripted
