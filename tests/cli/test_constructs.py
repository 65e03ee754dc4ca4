"""Each command, on specs with functions, indexed writes, segments, orders, windows and small floats."""

import json
import shutil

import numpy as np
import pytest
from ml_dtypes import float4_e2m1fn

import normgen
from normgen import frontend
from normgen.ir.dtypes import DType
from normgen.tools.verification import Verifier, verify
from tests.constructs import SPEC, arguments
from tests.frontend.support import meaning
from tests.runtime.recording import RecordingDevice

USER = """\
use "lib/common.norm"

# Stays a comment.
op f(x: [N, D]) -> y { y = twice(x) }
build f(x: f32[4, 8])
"""


@pytest.fixture(autouse=True)
def _specs(project):
    (project / "constructs.norm").write_text(SPEC)
    (project / "user.norm").write_text(USER)
    (project / "lib").mkdir()
    (project / "lib" / "common.norm").write_text("use std\nfn twice(v) { return 2 * v }")


def test_expand_gives_a_spec_that_needs_no_other_file(cli):
    assert meaning(frontend.check(cli("expand", "constructs").out)) == meaning(frontend.check(SPEC))
    text = cli("expand", "user").out
    assert text.startswith("# Stays a comment.") and text.endswith("build f(x: f32[4, 8])\n")
    assert normgen.loads(text).f(np.ones((1, 2))).tolist() == [[2, 2]]


def test_a_package_carries_what_it_uses(cli, project, device, empty_cache):
    assert cli("compile", "user", "--arch", str(device.arch)).status == 0
    shutil.rmtree(project / "lib")
    shutil.rmtree(empty_cache)
    x = np.arange(32, dtype=np.float32).reshape(4, 8)
    y = normgen.load(project / "generated" / "user", jit=False).f(device.put(x))
    np.testing.assert_array_equal(device.get(y), 2 * x)
    assert "no file lib/common.norm" in cli("check", "user").err


@pytest.mark.parametrize("name", ["exchange", "centred", "top", "unpack"])
def test_a_package_runs_any_size_without_compiling(cli, project, device, name):
    outcome = cli("compile", "constructs", "--op", name, "--arch", str(device.arch))
    assert outcome.status == 0, outcome.err
    op = normgen.load(project / "generated" / "constructs", jit=False)[name]
    for rows in (5, 37):
        verify(op, *arguments(name, rows), device.put, device.get)


def test_a_package_of_an_op_that_has_no_gradient(cli, project, device, empty_cache):
    assert cli("compile", "constructs", "--op", "pack", "--arch", str(device.arch)).status == 0
    op, gpu = normgen.load(project / "generated" / "constructs", jit=False).pack, RecordingDevice(device.arch)
    for rows in (5, 37):
        Verifier(op, *arguments("pack", rows), device.put, device.get).check_call(op)
    _, pullback = op.vjp(gpu.array(5, 16, dtype=DType.F32))
    with pytest.raises(normgen.CallError, match="outputs have no gradient"):
        pullback(None, None)


@pytest.mark.parametrize("name", ["store", "centred", "running", "pooled", "pack"])
def test_verify_makes_up_inputs(cli, workbench, name):
    outcome = cli("verify", "constructs", "--op", name)
    assert outcome.status == 0 and "2 of 2 calls agree" in outcome.out, outcome.out + outcome.err


def test_verify_tries_positions_along_two_axes_with_64_bit_offsets(cli, workbench):
    outcome = cli("verify", "constructs", "--op", "pixels", "--for", "image: f32[?, ?]")
    assert outcome.status == 0 and "2 of 2 calls agree" in outcome.out, outcome.out + outcome.err


def test_bench_and_explain_count_the_part_of_a_cache_that_is_written(cli, workbench):
    call = "constructs", "--op", "store", "--for", "k: f32[6, 8], slot: i32, cache: f32[1000, 8]", "--json"
    (timed,), (explained,) = (
        json.loads(cli(*each).out) for each in (("bench", *call), ("explain", *call, "--arch", "90"))
    )
    assert (
        timed["forward_bytes"] == explained["least_bytes"] == explained["moved_bytes"] == (2 * 6 * 8 + 6) * 4
    )
    assert (timed["backward_time"], explained["launches"]) == (None, 1)


def test_explain_counts_4_bit_floats_as_half_a_byte(cli):
    outcome = cli(
        "explain", "constructs", "--op", "pack", "--for", "x: f32[64, 16]", "--arch", "90", "--json"
    )
    (record,) = json.loads(outcome.out)
    assert record["least_bytes"] == record["moved_bytes"] == 64 * (16 * 4 + 16 // 2 + 4)


def test_small_floats_come_from_a_file(cli, workbench):
    (q, scale, weight), _ = arguments("unpack")
    command = "verify", "constructs", "--op", "unpack", "--inputs", "batch.npz"
    np.savez("batch.npz", q=q, scale=scale, weight=weight)
    assert "1 of 1 call" in cli(*command).out
    np.savez("batch.npz", q=np.ones((5, 16), float4_e2m1fn), scale=scale, weight=weight)
    assert "two to a byte" in cli(*command).err


def test_a_write_that_checks_its_positions_compiles_for_any_size(cli):
    outcome = cli("explain", "std", "--op", "rms_norm_mxfp8_tiled", "--for", "x: bf16[?, 64]", "--arch", "90")
    assert (outcome.status, outcome.err) == (0, "")
