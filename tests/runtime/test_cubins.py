"""Compiling with NVRTC, and a disk cache that can only save time."""

import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest

import normgen
from normgen.codegen.plan import Kernel
from normgen.device import cubins, nvrtc
from normgen.device.cubins import Cubins, NotCompiled
from normgen.device.nvrtc import HARMLESS_SPILL
from normgen.store import cache

pytest.importorskip("cupy")
pytestmark = pytest.mark.usefixtures("cache_folder")


def kernel(value: int = 1) -> Kernel:
    return Kernel(
        "fill", f'#include "hardware.cuh"\nNG_KERNEL(32, 1) fill(int* out) {{ *out = {value}; }}  // é'
    )


@pytest.fixture
def compiled(monkeypatch):
    """The kernels that NVRTC has been given."""
    kernels, compile_kernel = [], nvrtc.compile_kernel

    def counting(kernel, *rest):
        kernels.append(kernel)
        return compile_kernel(kernel, *rest)

    monkeypatch.setattr(nvrtc, "compile_kernel", counting)
    return kernels


def test_a_kernel_is_compiled_once_and_keeps_its_report(compiled):
    first, second = cubins.binary(kernel(), 90), cubins.binary(kernel(), 90)
    assert first == second and len(compiled) == 1
    assert first.cubin.startswith(b"\x7fELF")
    assert first.registers > 0 and first.spilled_bytes == 0


def test_a_kernel_that_spills_gets_more_registers_unless_its_blocks_must_be_resident():
    source = """#include "hardware.cuh"
    NG_KERNEL(128, 12) hoard(volatile float* data) {
      float held[56];
      for (int i = 0; i < 56; ++i) held[i] = data[i];
      for (int i = 55; i >= 0; --i) data[threadIdx.x] = held[i] * held[(i + 7) % 56] + data[i];
    }"""
    resident, free = (
        cubins.binary(Kernel("hoard", source, register_capped), 90) for register_capped in (False, True)
    )
    assert resident.registers == 40 and resident.spilled_bytes > HARMLESS_SPILL
    assert 40 < free.registers <= 64 and free.spilled_bytes < resident.spilled_bytes


def test_all_that_shapes_a_cubin_is_in_its_key(compiled, monkeypatch):
    cubins.binaries([kernel(1), kernel(2)], 90)
    cubins.binary(kernel(), 80)
    headers = cubins.headers()
    for change in [
        (cubins, "headers", lambda: {**headers, "hardware.cuh": headers["hardware.cuh"] + "\n"}),
        (nvrtc, "OPTIONS", (*nvrtc.OPTIONS, "-lineinfo")),
        (nvrtc, "version", lambda: "99.0"),
    ]:
        monkeypatch.setattr(*change)
        cubins.binary(kernel(), 90)
    assert len(compiled) == 6


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-9], lambda old: old[:-1] + b"?"])
def test_a_damaged_file_is_compiled_again_and_repaired(compiled, cache_folder, damage):
    cubins.binary(kernel(), 90)
    (path,) = cache_folder.glob("kernels/*")
    path.write_bytes(damage(path.read_bytes()))
    assert cubins.binary(kernel(), 90) == cubins.binary(kernel(), 90)
    assert len(compiled) == 2


def test_a_cache_that_cannot_be_made(cache_folder):
    cache_folder.write_text("a file is in the way")
    assert cubins.binary(kernel(), 90).cubin.startswith(b"\x7fELF")


def test_a_full_disk_keeps_the_old_file_and_leaves_no_draft(cache_folder, monkeypatch):
    def full(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    assert cache.write("name", b"old")
    monkeypatch.setattr(Path, "write_bytes", full)
    assert not cache.write("name", b"new")
    assert cache.read("name") == b"old"
    assert [path.name for path in cache_folder.iterdir()] == ["name"]


def test_eight_processes_never_see_half_a_file(cache_folder):
    script = """
import sys
from normgen.store import cache
for _ in range(50):
    assert cache.write("shared", sys.argv[1].encode() * 100_000)
    assert len(cache.read("shared")) == 100_000
"""
    writers = [subprocess.Popen([sys.executable, "-c", script, str(number)]) for number in range(8)]
    assert [writer.wait() for writer in writers] == [0] * 8
    assert os.listdir(cache_folder) == ["shared"]


def test_without_jit_only_what_is_cached_is_found(compiled):
    with pytest.raises(NotCompiled):
        Cubins(jit=False).from_compiler([kernel()], 90)
    assert not compiled
    assert Cubins().from_compiler([kernel()], 90) == Cubins(jit=False).from_compiler([kernel()], 90)


def test_a_damaged_packaged_cubin_is_not_used(tmp_path):
    package = Cubins(packaged={cubins.kernel_key(kernel(), 90): (tmp_path / "a", cache.checksum(b"whole"))})
    assert package.from_package(kernel(), 90) is None
    for content, expected in [(b"whole", b"whole"), (b"who", None)]:
        (tmp_path / "a").write_bytes(content)
        assert package.from_package(kernel(), 90) == expected


@pytest.mark.parametrize(
    ("arch", "message"), [(999, r"NVRTC \d+\.\d+ cannot compile for sm_999"), (70, "too old")]
)
def test_an_arch_that_cannot_be_compiled_for(arch, message):
    with pytest.raises(normgen.DeviceError, match=message):
        cubins.binary(kernel(), arch)


def test_a_compile_error_carries_the_log():
    with pytest.raises(normgen.DeviceError, match=r"(?s)`broken`.*nonsense"):
        cubins.binary(Kernel("broken", "int a = nonsense;"), 90)


@pytest.mark.parametrize("error", [ImportError("no module"), TypeError("wrong signature")])
def test_a_cupy_that_is_missing_or_for_another_cuda(monkeypatch, error):
    broken = ModuleType("cupy.cuda")
    broken.__getattr__ = mock.Mock(side_effect=error)
    monkeypatch.setitem(sys.modules, "cupy.cuda", broken)
    nvrtc._load.cache_clear()
    with pytest.raises(normgen.DeviceError, match=rf"needs CuPy.*{error}.*normgen\[cu12\]"):
        nvrtc.version()
