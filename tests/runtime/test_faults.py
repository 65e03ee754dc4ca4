"""What only a running kernel can find is an error, at the latest when the process ends."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import normgen
from tests.kernels.data import array, normal
from tests.kernels.harness import load, run

DROPOUT = "op drop(x: [N], p: [], seed: int) -> y { y = dropout(x, p, seed) }"


@pytest.mark.parametrize("p", [1.5, -0.1, np.nan])
def test_a_probability_in_a_tensor_is_checked(device, p):
    with pytest.raises(normgen.CallError, match="probability from 0 to 1"):
        load(DROPOUT)(normal(8), array(p), seed=1)
    with pytest.raises(normgen.CallError, match=r"in an earlier call .* probability from 0 to 1"):
        run(device, DROPOUT, normal(8), array(p), seed=1)
    assert not run(device, DROPOUT, normal(8), array(1), seed=1)[0].any()


LAST_CALL = """
import atexit, multiprocessing, sys
import numpy as np, normgen

def work():
    from tests.devices import Emulator, Gpu, has_gpu
    device = Gpu() if has_gpu() else Emulator()
    normgen.std.embedding(device.put(np.ones((3, 4), "f4")), device.put(np.array([{index}])))

atexit.register(print, "cleaned up")
if {forked}:
    (child := multiprocessing.get_context("fork").Process(target=work)).start()
    child.join()
    sys.exit(child.exitcode)
work()
"""


@pytest.mark.parametrize(("index", "forked"), [(7, False), (7, True), (2, False)])
def test_a_bad_index_in_the_last_call_fails_the_process(device, index, forked):
    script = LAST_CALL.format(index=index, forked=forked)
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.stdout.startswith("cleaned up")
    assert done.returncode == done.stderr.count("BadIndex: embedding: index 7 is outside") == (index == 7)
