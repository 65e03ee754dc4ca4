"""`verify`, `bench` and `tune`: on the `device` fixture with a scripted clock, and on a real GPU."""

import json
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import normgen
from normgen import pipeline
from normgen.runtime import inspection
from normgen.store import package
from normgen.tools.workbench import GpuWorkbench
from tests.cli.conftest import LLAMA, ScriptedWorkbench

LINE = "x: bf16[24, 256]"


def break_kernels(monkeypatch, when=lambda knobs: True) -> None:
    """Makes plans launch nothing, so that results stay as the allocator left them."""
    build = pipeline.build

    def broken(program, pattern, target, knobs=None):
        plan = build(program, pattern, target, knobs)
        return replace(plan, steps=()) if when(knobs) else plan

    monkeypatch.setattr(pipeline, "build", broken)


def test_verify_tries_a_round_and_a_ragged_size(cli, workbench):
    outcome = cli("verify", "llama")
    assert outcome.status == 0, outcome.out
    assert outcome.out.splitlines() == [
        "ok     add_rms_norm(x: bf16[8, 256]): forward and backward",
        "ok     add_rms_norm(x: bf16[7, 256]): forward and backward",
        f"2 of 2 calls agree with the reference on {workbench.device.name}",
    ]


def test_verify_goes_on_after_a_wrong_kernel_and_fails(cli, workbench, monkeypatch):
    break_kernels(monkeypatch)
    outcome = cli("verify", "small")
    assert outcome.status == 1
    assert "FAILED scale(" in outcome.out and "FAILED double(" in outcome.out and "0 of 2" in outcome.out


def test_inputs_come_from_a_file(cli, workbench):
    x = np.random.default_rng(0).standard_normal((24, 256)).astype(ml_dtypes.bfloat16)
    np.savez("batch.npz", x=x, residual=x, weight=np.ones(256, ">f4"), eps=0.5)
    outcome = cli("verify", "llama", "--inputs", "batch.npz")
    assert outcome.status == 0, outcome.out + outcome.err
    assert "ok     add_rms_norm(batch.npz)" in outcome.out


ROW = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"x": ROW, "residual": ROW}, "lacks `weight`"),
        ({"x": ROW, "residual": ROW, "weight": ROW[:3]}, "`D` is 3"),
        ({"x": ROW, "residual": ROW, "wieght": ROW}, "holds `wieght`"),
        ({"x": ROW, "residual": ROW, "weight": ROW.astype(complex)}, "is complex128"),
        ({"x": ROW, "residual": ROW, "weight": ROW, "eps": ROW}, "`eps` of `add_rms_norm` as one number"),
        ({"x": np.array([None])}, "no .npz file of plain arrays"),
    ],
)
def test_a_wrong_input_file_is_reported_before_a_gpu_is_sought(cli, arrays, words):
    np.savez("batch.npz", **arrays)
    outcome = cli("verify", "llama", "--inputs", "batch.npz")
    assert outcome.status == 1
    assert words in outcome.err


@pytest.mark.parametrize(("name", "words"), [("absent.npz", "No such file"), ("llama.norm", "no .npz file")])
def test_an_input_file_that_cannot_be_read(cli, name, words):
    outcome = cli("bench", "llama", "--inputs", name)
    assert outcome.status == 1
    assert name in outcome.err and words in outcome.err


def test_bench_sets_each_pass_against_a_copy_of_its_bytes(cli, workbench):
    workbench.times = [2.0, 1.0, 4.0, 3.0]
    outcome = cli("bench", "small", "--json")
    assert outcome.status == 0, outcome.err
    scale, double = json.loads(outcome.out)
    forward, backward = (2 * 8 * 32 + 32) * 4, (3 * 8 * 32 + 2 * 32) * 4
    assert [scale[f"forward_{key}"] for key in ("time", "bytes", "share_of_copy")] == [2.0, forward, 0.5]
    assert [scale[f"backward_{key}"] for key in ("time", "bytes", "share_of_copy")] == [4.0, backward, 0.75]
    assert scale["forward_gb_per_s"] == round(forward / 2000, 1)
    assert (double["op"], double["forward_time"], double["backward_time"]) == ("double", 10.0, None)
    assert workbench.copies == {forward // 2, backward // 2, 64 * 4}
    assert set(workbench.batches) == {64}
    table = cli("bench", "small", "--op", "scale").out
    assert "forward_time" in table and "backward_time" in table and "100% of a copy's speed" in table


def test_bench_times_nothing_that_is_wrong(cli, workbench, monkeypatch):
    break_kernels(monkeypatch)
    outcome = cli("bench", "small", "--json")
    assert (outcome.status, json.loads(outcome.out), workbench.batches) == (1, [], [])


@pytest.fixture
def two_candidates(monkeypatch):
    every = pipeline.candidates
    monkeypatch.setattr(pipeline, "candidates", lambda *arguments: every(*arguments)[:2])


def forward_schedules(workbench: ScriptedWorkbench) -> tuple[tuple, tuple]:
    """The steps of a fresh op's call, and those of the default schedule."""
    op = normgen.loads(LLAMA).add_rms_norm
    inputs = [
        workbench.to_device(np.zeros(shape, ml_dtypes.bfloat16)) for shape in [(24, 256), (24, 256), 256]
    ]
    default = inspection.with_knobs(op, {}, {})
    return inspection.call_pass(op, *inputs).plan.steps, inspection.call_pass(default, *inputs).plan.steps


def compiled_knobs(cli, project, workbench: ScriptedWorkbench, *arguments: str) -> list[tuple]:
    assert cli("compile", "llama", "--arch", str(workbench.device.target.arch), *arguments).status == 0
    return [entry.knobs for entry in package.read(project / "generated" / "llama", LLAMA).entries]


@pytest.mark.usefixtures("two_candidates")
def test_later_calls_and_compile_use_the_winner_until_it_loses(cli, project, workbench):
    workbench.times = [10.0, 5.0]
    outcome = cli("tune", "llama", "--for", LINE)
    assert outcome.status == 0, outcome.err
    assert "forward, 2 candidates: 5.0 us with " in outcome.out and "(default: 10.0 us)" in outcome.out
    tuned, default = forward_schedules(workbench)
    assert tuned != default
    compiled = compiled_knobs(cli, project, workbench, "--for", LINE)
    assert [bool(knobs) for knobs in compiled] == [True, False, False, False]

    workbench.times = [10.0, 9.99]
    assert cli("tune", "llama", "--for", LINE).status == 0
    assert forward_schedules(workbench) == (default, default)


@pytest.mark.thorough
@pytest.mark.usefixtures("two_candidates")
def test_a_line_with_an_unknown_size_is_tuned_for_compile_too(cli, project, workbench):
    workbench.times = [10.0, 5.0] * 6
    assert cli("tune", "llama").status == 0
    assert sum(map(bool, compiled_knobs(cli, project, workbench))) == 4  # backward has two forms


@pytest.mark.usefixtures("two_candidates")
def test_a_wrong_candidate_never_wins(cli, workbench, monkeypatch):
    break_kernels(monkeypatch, when=bool)
    workbench.times = [10.0, 5.0]
    outcome = cli("tune", "llama", "--for", LINE)
    assert outcome.status == 1
    assert outcome.err.count("disagrees with the float64 reference") == 3
    tuned, default = forward_schedules(workbench)
    assert tuned == default


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_arrays_reach_the_gpu_and_come_back_as_they_lay(dtype):
    workbench, whole = GpuWorkbench(), np.arange(60).astype(dtype).reshape(6, 10)
    for array in (whole, whole.T, whole[::-1, 1::2], np.broadcast_to(whole[0], (3, 10)), whole[0, 3, ...]):
        back = workbench.to_host(workbench.to_device(array))
        assert (back.shape, back.strides, back.tobytes()) == (array.shape, array.strides, array.tobytes())


@pytest.mark.gpu
@pytest.mark.usefixtures("empty_cache", "two_candidates")
def test_the_commands_on_a_gpu(cli):
    for command in ("verify", "tune"):
        outcome = cli(command, "llama", "--for", LINE)
        assert outcome.status == 0, outcome.out + outcome.err
    (record,) = json.loads(cli("bench", "llama", "--for", LINE, "--json").out)
    assert all(
        record[f"{name}_time"] > 0 for name in ("forward", "backward", "forward_copy", "backward_copy")
    )
