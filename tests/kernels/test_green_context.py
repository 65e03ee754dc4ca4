"""A stream that has only some of the GPU's SMs. In a process of its own, since a wrong launch could hang."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
from ctypes import byref, c_uint, c_void_p, create_string_buffer
import cupy, normgen
from normgen.device import driver
from normgen.runtime import inspection

x = cupy.random.standard_normal((4, 1 << 20), "f")
expected = x - x.mean(1, keepdims=True)
centre = normgen.loads("op f(x: [N, D]) -> y { y = x - mean(x, D) }").f
assert any("in teams" in step.schedule for step in inspection.call_pass(centre, x).plan.steps)
cupy.cuda.runtime.deviceSynchronize()

SMS = DEFAULT_STREAM = NON_BLOCKING = 1
whole, part = create_string_buffer(1024), create_string_buffer(1024)
driver.call("cuDeviceGetDevResource", 0, whole, SMS)
driver.call("cuDevSmResourceSplitByCount", part, byref(c_uint(1)), whole, None, 0, 16)
description = driver.fetch(c_void_p, "cuDevResourceGenerateDesc", part, 1)
context = driver.fetch(c_void_p, "cuGreenCtxCreate", description, 0, DEFAULT_STREAM)
handle = driver.fetch(c_void_p, "cuGreenCtxStreamCreate", context, NON_BLOCKING, 0)
with cupy.cuda.ExternalStream(handle) as stream:
    y = centre(x)
    stream.synchronize()
cupy.testing.assert_allclose(y, expected, atol=1e-5)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("cap", ["", "16"])
def test_a_team_runs_on_16_sms_with_or_without_a_cap(cap):
    environment, root = {**os.environ, "NORMGEN_MAX_SMS": cap}, Path(__file__).parents[2]
    command = [sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
