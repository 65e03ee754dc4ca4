"""Blocks that wait for each other give the same bits, however many of them other work keeps out."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import normgen
from normgen import std
from normgen.codegen.plan import Kernel, Launch, Number
from normgen.device.cubins import Cubins
from normgen.device.gpu import open_gpu
from normgen.runtime import inspection
from normgen.tools.verification import verify
from tests.devices import Emulator
from tests.kernels.data import channels_last, indices, normal, positive
from tests.kernels.families import FORMS
from tests.kernels.harness import same_bits
from tests.std.cases import as_tuple

HOLD = Kernel(
    "hold",
    """extern "C" __global__ void hold(long long cycles) {
      for (const long long start = clock64(); clock64() - start < cycles;) __nanosleep(200);
    }""",
)
OPS = normgen.loads("""
op twice(x: [N, D]) -> (y, top: [N]) {
    top = max(x, D)
    shifted = abs(x - top)
    y = shifted / mean(shifted, D)
}
op summed(x: [N, D], r: [N, D]) -> (h, total: [N]) {
    h = x + r
    total = sum(h * h, D)
}
op looked_up(x: [N, D], ids: int[N, D], table: [K]) -> y: [N, D] {
    y = x / l2(x, D) + table[K = ids]
}""")


def _image(*shape, lay_out=np.ascontiguousarray):
    return [lay_out(normal(shape, "bf16")), *(make(shape[1]) for make in (normal, normal, normal, positive))]


SHARED = {"plain": 1, "team_family": 1, "solo": 0}
# name: (op, inputs, knobs, merges in the forward kernel, inputs that the first outputs overwrite)
CASES = {
    "state": (std.batch_norm, lambda: _image(12, 3, 64, 64), SHARED, 1, [0]),
    "columns": (std.batch_norm, lambda: _image(8, 192, 24, 24, lay_out=channels_last), SHARED, 1, [0]),
    "two merges": (OPS.twice, lambda: [normal((3, 80_000))], SHARED, 2, [0]),
    "no second sweep": (OPS.summed, lambda: [normal((2, 90_000)), normal((2, 90_000))], SHARED, 1, [0]),
    "in registers": (
        std.add_rms_norm,
        lambda: [normal((7, 4096), "bf16"), normal((7, 4096), "bf16"), normal(4096, "bf16")],
        {"plain": 1, "team": 4},
        1,
        [0, 1],
    ),
}


@pytest.fixture
def eight_sms(device, monkeypatch):
    if not isinstance(device, Emulator):
        pytest.skip("only the emulator can hold back an exact number of blocks")
    tiny = device.device.target
    monkeypatch.setattr(device.device, "target", replace(tiny, profile=replace(tiny.profile, sms=8)))
    monkeypatch.setattr(device.device, "sms", 8)
    return device.device


def all_results(device, op, inputs, overwritten, keywords, start_other_work=lambda: None):
    """Of a forward and a backward pass, and of a call in place, with the inputs after each."""
    given, again = ([*map(device.put, inputs)] for _ in range(2))
    start_other_work()
    outputs, pullback = op.vjp(*given, **keywords)
    outputs = as_tuple(outputs)
    results = [*given, *outputs, *vars(pullback(*outputs)).values()]
    if overwritten:
        out = [again[at] for at in overwritten] + [None] * (len(outputs) - len(overwritten))
        results += [*again, *as_tuple(op(*again, out=out, **keywords))]
    return [device.get(result) for result in results if result is not None]


@pytest.mark.parametrize("name", CASES)
def test_a_team_with_blocks_missing(device, eight_sms, name):
    usual, make, knobs, merges, overwritten = CASES[name]
    op, inputs = inspection.with_knobs(usual, knobs, knobs), make()
    plan = inspection.call_pass(op, *map(device.put, inputs)).plan
    assert any(kernel.source.count("team.merge") == merges for kernel in plan.kernels)
    expected = all_results(device, op, inputs, overwritten, {})
    for eight_sms.most_resident, eight_sms.backwards in (
        (1, False),
        (3, False),
        (3, True),
        (7, False),
        (13, False),
    ):
        found = all_results(device, op, inputs, overwritten, {})
        assert all(same_bits(one, right) for one, right in zip(found, expected, strict=True))


def test_a_team_with_blocks_missing_adds_to_a_gradient_once(device, eight_sms):
    op = inspection.with_knobs(OPS.looked_up, SHARED, SHARED)
    inputs = [normal((2, 60_000)), indices((2, 60_000), 3000), normal(3000)]
    kernels = inspection.vjp_passes(op, *map(device.put, inputs))[1].plan.kernels
    assert any("ng::Team" in kernel.source and "atomic_add" in kernel.source for kernel in kernels)
    eight_sms.most_resident = 3
    verify(op, inputs, {}, device.put, device.get)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in FORMS if re.search("in a (team|cluster)|of many", name)])
def test_a_form_beside_a_stream_that_holds_sms(device, name):
    form = FORMS[name]
    check_beside_other_work(device, form.operator(), form.inputs(), [], form.keywords)


@pytest.mark.gpu
@pytest.mark.parametrize("lay_out", [np.ascontiguousarray, channels_last])
@pytest.mark.parametrize("shape", [(32, 256, 28, 28), (64, 8, 112, 112)], ids=str)
def test_a_norm_that_fills_the_gpu_beside_a_stream_that_holds_sms(device, shape, lay_out):
    check_beside_other_work(device, std.batch_norm, _image(*shape, lay_out=lay_out), [0], {})


def check_beside_other_work(device, op, inputs, overwritten, keywords):
    gpu, cuda = open_gpu(), device.cupy.cuda
    (function,) = gpu.load([HOLD], Cubins())
    whole_sm = Launch(HOLD, 1, 32, gpu.target.shared_per_block(1), (Number(0, "q"),), "")
    theirs = cuda.Stream(non_blocking=True)
    with cuda.Stream(non_blocking=True):
        expected = all_results(device, op, inputs, overwritten, keywords)
        for held in 1, 16, gpu.sms // 2, gpu.sms - 2:
            hold = partial(gpu.launcher(function, whole_sm, held), theirs.ptr, [200_000_000])
            found = all_results(device, op, inputs, overwritten, keywords, hold)
            assert all(same_bits(one, right) for one, right in zip(found, expected, strict=True))
