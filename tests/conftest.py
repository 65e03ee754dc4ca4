"""Kernels run on the GPU where there is one, and on the emulator otherwise."""

import os
from contextlib import suppress

import pytest

import normgen
from normgen.runtime.fastpath import FastPaths
from tests import heap
from tests.devices import Emulator, Gpu, can_emulate, has_gpu


def pytest_addoption(parser):
    parser.addoption("--emulate", action="store_true", help="use the emulator even if there is a GPU")
    parser.addoption(
        "--thorough", action="store_true", help="run on the emulator all the cases that a GPU gets"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "thorough: runs on a GPU, or with --thorough")
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # its probes of the CPU take ten seconds
    if "PYTEST_XDIST_WORKER" in os.environ:  # each has one core
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    heap.freeze()


def _uses_gpu(config) -> bool:
    return not config.getoption("emulate") and has_gpu()


def pytest_collection_modifyitems(config, items):
    if _uses_gpu(config):
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
    if not config.getoption("thorough"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NORMGEN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def _kernel_host(request):
    if _uses_gpu(request.config):
        return Gpu()
    if not can_emulate():
        pytest.skip("needs a GPU, or g++ on x86-64 Linux for the emulator")
    return Emulator()


@pytest.fixture
def device(_kernel_host):
    """A `KernelHost`: `device.put(array)` makes an argument for an op, `device.get` reads a result."""
    with _kernel_host.in_use():
        yield _kernel_host
    # A fault that a failed test left behind must not fail the next one.
    with suppress(normgen.BadIndex, normgen.CallError):
        normgen.synchronize()


@pytest.fixture
def full_checks(monkeypatch):
    """A list that grows whenever a call misses the fast path, and meets the checks in full."""
    keys, run = [], FastPaths.run_checked
    monkeypatch.setattr(FastPaths, "run_checked", lambda *each: keys.append(each[1]) or run(*each))
    return keys
