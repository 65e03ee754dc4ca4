"""One cache, and several real processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import normgen
from normgen.ir.dtypes import DType
from normgen.store import cache
from tests.runtime.recording import RecordingDevice

pytest.importorskip("cupy")
pytestmark = pytest.mark.usefixtures("cache_folder")

SPEC = "op double(n: i32[..., D]) -> m: i32[..., D] { m = 2 * n }"
# Compiles for the GPU that is there, or else for one that only records its launches.
CALLS = """
import numpy as np, normgen
from normgen.device import nvrtc
from tests.devices import has_gpu
from tests.runtime.recording import RecordingDevice

compiled, compile_kernel = [], nvrtc.compile_kernel
nvrtc.compile_kernel = lambda *given: compiled.append(given) or compile_kernel(*given)
RecordingDevice.load = lambda self, kernels, source: source.from_compiler(kernels, 90)
op = normgen.loads("op centre(x: [..., D]) -> y { y = x - max(x, D) }").centre
for width in (128, 256):
    if has_gpu():
        import cupy
        x = np.arange(5 * width, dtype=np.float32).reshape(5, width)
        assert (op(cupy.asarray(x)).get() == x - x[:, -1:]).all()
    else:
        op(RecordingDevice().array(5, width))
print(len(compiled))
"""


def output_of(script: str) -> int:
    return int(subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2]))


def kernels_compiled_by_a_process() -> int:
    return output_of(CALLS)


def test_a_second_process_compiles_nothing_even_from_a_read_only_cache(cache_folder):
    assert kernels_compiled_by_a_process() == 2
    paths = [cache_folder, *cache_folder.rglob("*")]
    before = [path.stat().st_mtime_ns for path in paths]
    try:
        for path in paths:
            path.chmod(0o555)
        assert kernels_compiled_by_a_process() == 0
    finally:
        for path in paths:
            path.chmod(0o755)
    assert [path.stat().st_mtime_ns for path in paths] == before


def test_eight_processes_that_compile_at_once_keep_each_others_work(tmp_path):
    (spec := tmp_path / "double.norm").write_text(SPEC)
    widths = [8, 16, 24, 32] * 2
    command = [sys.executable, "-m", "normgen", "compile", str(spec), "--arch", "sm_90"]
    processes = [
        subprocess.Popen([*command, "--for", f"n: i32[?, {width}]", "-o", str(tmp_path / str(width))])
        for width in widths
    ]
    assert [process.wait() for process in processes] == [0] * 8
    for width in widths:
        for source in (spec, tmp_path / str(width) / "double"):
            gpu = RecordingDevice()
            normgen.load(source, jit=False).double(gpu.array(77, width, dtype=DType.I32))
            assert gpu.log


def test_an_interrupt_while_the_cache_is_written_keeps_the_old_file(cache_folder, monkeypatch):
    def interrupted(path, content):
        path.write_text("half")
        raise KeyboardInterrupt

    assert cache.write("name", b"old")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "write_bytes", interrupted)
        cache.write("name", b"new")
    assert cache.read("name") == b"old"
    assert os.listdir(cache_folder) == ["name"]


def test_threads_may_be_the_first_to_compile():
    script = """
from concurrent.futures import ThreadPoolExecutor
from normgen.codegen.plan import Kernel
from normgen.device import nvrtc

kernel = Kernel("empty", 'extern "C" __global__ void empty() {}')
with ThreadPoolExecutor(4) as threads:
    binaries = list(threads.map(lambda _: nvrtc.compile_kernel(kernel, {}, 90), range(4)))
print(sum(bool(binary.cubin) for binary in binaries))
"""
    assert output_of(script) == 4


FORKS = """
import os, signal, threading, time
import numpy as np, normgen
from tests.runtime.recording import RecordingDevice

def wait(*_):
    inside.set()
    time.sleep(1)

inside = threading.Event()
def work():
    {work}

{before}
threading.Thread(target=work, daemon=True).start()
assert inside.wait(30)
if not (child := os.fork()):
    signal.alarm(20)
    {child}
    os._exit(int(op(np.ones((2, 3), "f4")).sum()))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
LOADS = 'op = normgen.loads("op twice(x: [N, D]) -> y { y = 2 * x }").twice'
BUSY_THREADS = {
    "plans": (
        f"{LOADS}; build = normgen.pipeline.build; "
        "normgen.pipeline.build = lambda *each: wait() or build(*each)",
        "op(RecordingDevice().array(5, 128))",
        "",
    ),
    "fills a cached property": (
        f"{LOADS}; from normgen.ir.program import Program; find = Program.rankings.func; "
        "Program.rankings.func = lambda self: (inside.is_set() or wait(), find(self))[1]",
        "op(RecordingDevice().array(5, 128))",
        "",
    ),
    "imports": (
        "import sys; sys.addaudithook("
        "lambda event, about: event == 'import' and about[0] == 'normgen.runtime.operator' and wait())",
        "normgen.loads",
        LOADS,
    ),
}


@pytest.mark.parametrize("busy", BUSY_THREADS)
def test_a_forked_child_does_not_wait_for_a_thread_of_its_parent(busy):
    before, work, child = BUSY_THREADS[busy]
    assert output_of(FORKS.format(before=before, work=work, child=child)) == 12
