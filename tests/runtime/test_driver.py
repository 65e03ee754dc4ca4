"""What a GPU's driver is asked, seen by a mock of it."""

import ctypes
import os
import shutil
import subprocess
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import normgen
from normgen.codegen.plan import Address, Kernel, Keyword, Launch, Number
from normgen.device import cubins, driver
from normgen.device.cubins import Cubins, NotCompiled
from normgen.device.gpu import Gpu
from normgen.device.graph_memory import GraphMemory
from normgen.schedule.profiles.profile import MB, Profile
from normgen.store import cache

pytest.importorskip("cupy")

PROBE = Kernel("probe", 'extern "C" __global__ void probe(int, float*, float, double, long long) {}')
ARGUMENTS = (Number(0, "i"), Address("x"), Keyword("a", "f"), Keyword("b", "d"), Number(0, "q"))
LAUNCH = Launch(PROBE, 0, 256, 1024, ARGUMENTS, schedule="")
FAR = 2**46 + 16  # an address or a stream that a 32-bit conversion would cut


@pytest.fixture(scope="module")
def mock_path(tmp_path_factory):
    toolkits = [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")), *Path("/usr/local").glob("cuda-*")]
    include = next((path / "include" for path in toolkits if (path / "include/cuda.h").exists()), None)
    if include is None or not shutil.which("g++"):
        pytest.skip("needs g++ and a CUDA toolkit's cuda.h")
    path, source = tmp_path_factory.mktemp("driver") / "mock.so", Path(__file__).with_name("mock_driver.cpp")
    subprocess.run(
        ["g++", "-std=c++17", "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-I{include}", source, "-o", path],
        check=True,
    )
    return str(path)


class Mock:
    def __init__(self, path: str) -> None:
        self.library = ctypes.CDLL(path)
        self.library.mock_take_log.restype = ctypes.c_char_p
        self.set(status=0, version=13000, modules_to_refuse=0, capture=0)
        self.log()

    def set(self, **values: int) -> None:
        for name, value in values.items():
            ctypes.c_int.in_dll(self.library, f"mock_{name}").value = value

    def log(self) -> list[str]:
        return [line.strip() for line in self.library.mock_take_log().decode().splitlines()]


@pytest.fixture
def mock(mock_path, monkeypatch):
    monkeypatch.setattr(driver, "LIBRARY", mock_path)
    driver.library.cache_clear()
    yield Mock(mock_path)
    driver.library.cache_clear()


def launcher(gpu: Gpu, **changes):
    (function,) = gpu.load([PROBE], Cubins())
    return gpu.launcher(function, replace(LAUNCH, **changes), 70000)


def test_no_driver_and_no_gpu(mock, monkeypatch):
    mock.set(status=100)
    with pytest.raises(normgen.DeviceError, match=r"no GPU: as asked \(MOCK_ERROR\)"):
        Gpu(0)
    monkeypatch.setattr(driver, "LIBRARY", "no-such-driver.so")
    with pytest.raises(normgen.DeviceError, match="driver cannot be loaded"):
        Gpu(0)


def test_a_gpu_is_planned_with_the_figures_that_it_reports(mock):
    assert Gpu(0).target.profile == Profile(sms=114, clock_mhz=1755, dram_gb_per_s=2039, l2_bytes=25 * MB)


def test_the_usual_card_stands_in_for_a_missing_clock_and_for_integrated_memory(mock):
    assert Gpu(1).target.profile == Profile(sms=114, clock_mhz=1410, dram_gb_per_s=2039, l2_bytes=25 * MB)


@pytest.mark.parametrize(("setting", "sms"), [("16", 16), ("500", 114), ("", 114)])
def test_plans_can_be_kept_to_some_of_the_sms(mock, monkeypatch, setting, sms):
    monkeypatch.setenv("NORMGEN_MAX_SMS", setting)
    assert Gpu(0).sms == Gpu(0).target.sms == sms


@pytest.mark.parametrize("setting", ["0", "-8", "half"])
def test_a_bad_count_of_sms_is_refused(mock, monkeypatch, setting):
    monkeypatch.setenv("NORMGEN_MAX_SMS", setting)
    with pytest.raises(normgen.DeviceError, match=f"NORMGEN_MAX_SMS is `{setting}`"):
        Gpu(0)


def test_arguments_reach_the_kernel(mock):
    launcher(Gpu(0))(FAR, (-3, FAR + 4, 0.5, -0.25, -(2**40)))
    assert mock.log() == [f"launch {FAR} probe 70000 256 1024 early -3 {FAR + 4} 0.5 -0.25 {-(2**40)}"]


@pytest.mark.parametrize(
    ("ordinal", "version", "changes", "attributes"),
    [
        (0, 13000, {}, "early"),
        (1, 13000, {"cluster": 2}, "cluster 2"),
        (0, 12030, {"cluster": 4}, "cluster 4 early"),
        (0, 12020, {"cluster": 4}, "cluster 4"),
    ],
)
def test_launch_attributes(mock, ordinal, version, changes, attributes):
    mock.set(version=version)
    launcher(Gpu(ordinal), shared_bytes=99000, **changes)(0, (1, 2, 3, 4, 5))
    assert mock.log() == ["allow_shared 99000", f"launch 0 probe 70000 256 99000 {attributes} 1 2 3 4 5"]


@pytest.mark.parametrize(("size", "sms"), [(2, 114), (4, 100), (8, 96)])
def test_clusters_fill_only_whole_places_in_a_group_of_sms(mock, size, sms):
    gpu = Gpu(0)
    (function,) = gpu.load([PROBE], Cubins())
    assert gpu.clustered_sms(function, replace(LAUNCH, cluster=size)) == sms


def test_threads_with_no_context_share_a_launcher(mock):
    launch = launcher(Gpu(0))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: launch(n, (n,) * 5), range(2000)))
    assert sorted(mock.log()) == sorted(
        f"launch {n} probe 70000 256 1024 early {n} {n} {n} {n} {n}" for n in range(2000)
    )


def test_a_failed_launch_is_named_and_the_next_one_works(mock):
    launch = launcher(Gpu(0))
    mock.set(status=719)
    with pytest.raises(normgen.DeviceError, match=r"launch of `probe` on GPU 0 \(mock\) failed"):
        launch(0, (1,) * 5)
    mock.set(status=0)
    launch(0, (1,) * 5)
    assert len(mock.log()) == 1


def test_records_are_distinct_aligned_and_zero(mock):
    gpu = Gpu(0)
    records = {gpu.bad_index_record() for _ in range(600)}
    assert len(records) == 600
    assert all(record % 16 == 0 and ctypes.string_at(record, 16) == bytes(16) for record in records)


def test_a_stream_that_is_being_captured_is_not_waited_for(mock):
    gpu = Gpu(0)
    gpu.synchronize()
    gpu.synchronize(FAR)
    mock.set(capture=1)
    gpu.synchronize(FAR)
    assert mock.log() == ["wait", f"wait {FAR}"]


def test_a_packaged_cubin_is_used_unless_the_driver_refuses_it(mock, cache_folder, tmp_path):
    cubin, path = cubins.binary(PROBE, 90).cubin, tmp_path / "probe.cubin"
    path.write_bytes(cubin)
    shutil.rmtree(cache_folder)
    package = Cubins(False, {cubins.kernel_key(PROBE, 90): (path, cache.checksum(cubin))})
    assert len(Gpu(0).load([PROBE], package)) == 1
    mock.set(modules_to_refuse=1)
    with pytest.raises(NotCompiled):
        Gpu(0).load([PROBE], package)
    mock.set(modules_to_refuse=1)
    assert len(Gpu(0).load([PROBE], replace(package, jit=True))) == 1


def test_scratch_belongs_to_one_graph_until_that_is_destroyed(mock):
    memory = GraphMemory()

    def scratch(capture: int, stream: int, count: int) -> weakref.ref:
        mock.set(capture=capture)
        return weakref.ref(memory.get(stream, count, np.empty))

    first = scratch(1, FAR, 64)
    assert scratch(1, FAR, 32)() is first()
    others = [scratch(1, FAR, 128), scratch(1, FAR + 1, 32), scratch(2, FAR, 32)]
    assert all(other() is not None and other() is not first() for other in others)
    mock.library.mock_destroy_graphs()
    assert scratch(3, FAR, 32)() is not None
    assert all(block() is None for block in (first, *others))
    mock.library.mock_destroy_graphs()
