import shutil
from pathlib import Path

import pytest

from normgen.cli import main
from tests.devices import Emulator
from tests.export.libraries import EmulatedLibrary, build_with_nvcc

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def export(folder: Path, spec: str, *options: str) -> Path:
    (folder / "spec.norm").write_text(spec)
    assert main(["export", str(folder / "spec.norm"), "-o", str(folder), *options]) == 0
    return folder / "spec_cuda"


@pytest.fixture(scope="session")
def _libraries():
    return {}


@pytest.fixture
def library(device, tmp_path, _libraries):
    """Exports and builds a spec for the `device` fixture."""

    def build(spec: str):
        if isinstance(device, Emulator):
            return EmulatedLibrary(export(tmp_path, spec, "--arch", "sm_90"))
        if not shutil.which("nvcc"):
            pytest.skip("needs nvcc")
        return build_with_nvcc(export(tmp_path, spec), int(device.cupy.cuda.Device().compute_capability))

    return lambda spec: _libraries.get(spec) or _libraries.setdefault(spec, build(spec))
