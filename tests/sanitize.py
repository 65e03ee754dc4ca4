"""Runs compute-sanitizer's four tools over every schedule family: `python -m tests.sanitize`.

The exit status is 1 if any tool finds anything, or does not get to the end.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import normgen
from normgen.device import cubins
from normgen.device.gpu import open_gpu
from normgen.runtime.inspection import vjp_passes
from tests.devices import Gpu
from tests.kernels.families import FORMS

TOOLS = {
    # normgen raises on its own failed calls, and CuPy makes some on purpose, to learn what the driver has.
    "memcheck": ["--padding", "64", "--report-api-errors", "no"],
    "racecheck": [],
    "initcheck": [],
    "synccheck": ["--num-cuda-barriers", "512"],  # it cannot count those of inline PTX by itself
}
# On so few SMs each block takes many tiles, and reuses its shared memory, even for small arrays.
FEW_SMS = 4
FINISHED = "ran every form"
CLEAN = re.compile(r"ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards displayed \(0 errors, 0 warnings\)")


def precompile() -> None:
    """Fills the cache, so that no tool has to."""
    host, kernels = Gpu(), []
    for form in FORMS.values():
        for found in vjp_passes(form.operator(), *map(host.put, form.inputs()), **form.keywords):
            kernels += found.plan.kernels
    cubins.binaries(list(dict.fromkeys(kernels)), open_gpu().target.arch)


def run_form(host, form) -> None:
    outputs, pullback = form.operator().vjp(*map(host.put, form.inputs()), **form.keywords)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    # Each output is its own gradient, but for fp8, which is held as uint8 and takes none.
    gradients = pullback(*(None if host.get(output).itemsize == 1 else output for output in outputs))
    normgen.synchronize()
    # initcheck reports a copy of bytes that nothing has written.
    for result in (*outputs, *vars(gradients).values()):
        if result is not None:
            host.get(result)


def run_forms() -> None:
    host, gpu = Gpu(), open_gpu()
    host.cupy.cuda.set_allocator(None)  # a pool would hide each array's bounds, and that it is fresh
    for sms in (FEW_SMS, gpu.sms):
        gpu.sms = sms
        for name, form in FORMS.items():
            print(f"{name}, on {gpu.sms} SMs", flush=True)
            run_form(host, form)
    print(FINISHED)


def check(sanitizer: str, tool: str, seconds: float) -> bool:
    """Whether the tool is content. Prints all that it said if not."""
    command = [sanitizer, "--tool", tool, "--error-exitcode", "1", "--print-limit", "10", *TOOLS[tool]]
    command += [sys.executable, "-m", "tests.sanitize", "--inside"]
    start = time.monotonic()
    with subprocess.Popen(
        command,
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = process.communicate()[0] + "stopped: out of time\n"
    clean = process.returncode == 0 and FINISHED in output and bool(CLEAN.search(output))
    verdict = f"{tool}: {'clean' if clean else 'FAILED'} in {time.monotonic() - start:.0f} s"
    print(verdict if clean else f"{output}{verdict}", flush=True)
    return clean


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="how long a tool may take")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        run_forms()
        return 0
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if sanitizer is None:
        sys.exit("error: compute-sanitizer is not on the PATH; it comes with the CUDA toolkit")
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(len(TOOLS)) as pool:
        os.environ["NORMGEN_CACHE_DIR"] = cache  # with no tuning results
        precompile()
        verdicts = list(pool.map(lambda tool: check(sanitizer, tool, options.seconds), TOOLS))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
