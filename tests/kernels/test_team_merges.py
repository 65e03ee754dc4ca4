"""Each way in which a team's block merges its columns, and in which its steps pass through shared memory."""

import re
import subprocess
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from normgen import std
from normgen.codegen.render import headers
from normgen.device import nvrtc
from normgen.runtime import inspection
from normgen.schedule.families import team
from normgen.schedule.target import limits_of
from normgen.tools.verification import Verifier
from tests.devices import Emulator
from tests.kernels import specs
from tests.kernels.data import channels_last, normal, unchanged
from tests.kernels.harness import cases, load
from tests.schedule.planning import planned, tensor

BATCH, GROUP = specs.STATELESS_BATCH_NORM, specs.GROUP_NORM
# name: (spec, shape, layout, knobs, keywords, the numbers that `Slots` gets in the forward pass)
MERGES = {
    "two batches": (BATCH, (3, 64, 23, 29), channels_last, {"line": 128}, {}, "8, 32, 1, 4, 1"),
    "shuffles first": (BATCH, (3, 16, 53, 59), channels_last, {"line": 32}, {}, "2, 128, 16, 8, 1"),
    "segments": (GROUP, (2, 80, 31, 29), channels_last, {"line": 160}, {"groups": 8}, r"10, 25, \d+, 4, 5"),
    "segments of merged rows": (BATCH, (90, 16, 7, 7), unchanged, {"line": 128}, {}, "49, 5, 5, 8, 49"),
    "a team of one": (BATCH, (1, 64, 9, 11), channels_last, {"line": 128}, {}, r"8, \d+, \d+, \d, 1"),
}


@pytest.fixture
def large_sms(device, monkeypatch):
    """An H100's shared memory, which leaves merges their spare room."""
    if isinstance(device, Emulator):
        monkeypatch.setattr(device.device, "target", replace(device.device.target, limits=limits_of(90)))


def verified(device, spec, x, knobs, keywords):
    """The text of the forward kernels, once both passes have agreed with the reference."""
    op, inputs = load(spec), [x, normal(x.shape[1]), normal(x.shape[1])]
    knobs = {"plain": 1, "team_family": 1, "solo": 0, "threads": 256} | knobs
    tuned = inspection.with_knobs(op, knobs, knobs)
    Verifier(op, inputs, keywords, device.put, device.get).check_vjp(tuned)
    forward, _ = inspection.vjp_passes(tuned, *map(device.put, inputs), **keywords)
    return "".join(kernel.source for kernel in forward.plan.kernels)


@pytest.mark.parametrize("name", MERGES)
def test_a_way_to_merge_columns(device, large_sms, name):
    spec, shape, lay_out, knobs, keywords, merge = MERGES[name]
    text = verified(device, spec, lay_out(normal(shape, "bf16", mean=30)), knobs, keywords)
    assert re.search(rf"team.merge<THREADS, {merge}>", text), re.findall(r"team.merge<.*?>", text)


@cases("pinned, side", [(1, 13), (1, 90), (0, 90)], [0, 1], [13, 30, 50, 90])
def test_tile_after_tile_with_few_steps_or_many(device, pinned, side):
    x = channels_last(normal((1, 320, side, side), "bf16"))
    text = verified(device, BATCH, x, {"pinned": pinned, "line": 128, "packs": 1, "evicts": 1}, {})
    assert ("steps_ahead" in text) == bool(pinned) and "is_last_read" in text


# name: (op, shape, layout, keywords, knobs, the launch bounds of one kernel in the emulator)
BLOCKS = {
    "uneven columns": (std.group_norm, (2, 320, 24, 23), channels_last, {}, {"plain": 1}, "320, 2"),
    "five vectors across": (std.group_norm_silu, (2, 80, 16, 15), channels_last, {"groups": 2}, {}, "320, 1"),
    "two clusters on an SM": (std.layer_norm, (150, 12288), unchanged, {}, {"cluster": 2}, "256, 2"),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_of_an_unusual_size(device, large_sms, name):
    usual, shape, lay_out, keywords, knobs, bounds = BLOCKS[name]
    op = inspection.with_knobs(usual, knobs, knobs)
    inputs = [lay_out(normal(shape, "bf16")), normal(shape[1], "bf16"), normal(shape[1], "bf16")]
    if isinstance(device, Emulator):
        passes = inspection.vjp_passes(op, *map(device.put, inputs), **keywords)
        texts = [kernel.source for each in passes for kernel in each.plan.kernels]
        assert any(f"NG_KERNEL({bounds})" in text and " x_ptr" in text for text in texts)
    Verifier(usual, inputs, keywords, device.put, device.get).check_vjp(op)


@pytest.mark.parametrize("last", [False, True], ids=["nchw", "nhwc"])
def test_copies_with_an_l2_policy_are_legal_instructions(last, tmp_path, monkeypatch):
    """A descriptor takes a pair of registers, so it starts at an even one; see `copy_async`."""
    pytest.importorskip("cupy")
    found = find_spec("triton")
    if not (found and (tool := Path(found.origin).parent / "backends/nvidia/bin/nvdisasm").exists()):
        pytest.skip("needs the disassembler that comes with Triton")
    monkeypatch.setattr(team, "LARGE_INPUT", np.inf)
    x = tensor(16, 320, 128, 128, channels_last=last)
    kernel = planned(std.group_norm, x=x, weight=tensor(320), bias=tensor(320))[1].launches[0].kernel
    assert "is_last_read" in kernel.source
    (cubin := tmp_path / "kernel.cubin").write_bytes(nvrtc.compile_kernel(kernel, headers(), 90).cubin)
    registers = re.findall(r"LDGSTS.*desc\[UR(\d+)]", subprocess.check_output([tool, cubin], text=True))
    assert registers and all(int(number) % 2 == 0 for number in registers)
