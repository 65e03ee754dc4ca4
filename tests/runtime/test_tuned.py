"""Tuning results, which every later release must open."""

import hashlib
import json

import pytest

import normgen
from normgen import pipeline
from normgen.runtime import inspection
from normgen.schedule.profiles.profile import H100
from normgen.store import cache, entries, tuned
from tests.runtime.recording import RecordingDevice

pytestmark = pytest.mark.usefixtures("cache_folder")

SHORT = "norm rms { kind: rms }"
SPEC = "op rms(x: [..., D], weight: [D], eps = 1e-6) -> y { y = x * rsqrt(mean(x * x, D) + eps) * weight }"
# What `normgen tune` 0.1.0 stored for the calls of `passes`. Never change these; add each new format's.
NAMES_OF_0_1 = {
    (SPEC, "forward"): "tuned/3fad39d6f7f7fecf028f6f601b62a700",
    (SPEC, "training"): "tuned/8456cb865a36ceabaf5ef0b26f804c5d",
    (SPEC, "backward"): "tuned/0567535ae52b3fa28bf32ca781ffdb40",
    (SHORT, "forward"): "tuned/a0558b5c399bf876b05d1828b249d048",
}
CONTENT_OF_0_1 = b'{"format": 1, "knobs": {"packs": 4, "threads": 64}}'


def passes(spec: str = SPEC, arch: int = 90) -> dict[str, inspection.Pass]:
    gpu, op = RecordingDevice(arch), normgen.loads(spec).rms
    inputs = gpu.array(1000, 256), gpu.array(256)
    training, backward = inspection.vjp_passes(op, *inputs)
    return {"forward": inspection.call_pass(op, *inputs), "training": training, "backward": backward}


def store(found: inspection.Pass, spec: str = SPEC, **knobs: int) -> None:
    entry = entries.Entry("rms", 90, H100, found.job.recipe, found.plan.pattern, tuple(knobs.items()))
    assert tuned.store_tuned(inspection.programs_of(normgen.loads(spec).rms).op, entry)


def built_with(found: inspection.Pass, **knobs: int) -> tuple:
    return pipeline.build(found.job.program, found.plan.pattern, found.target, knobs).steps


@pytest.mark.parametrize("spec, name", NAMES_OF_0_1, ids=lambda text: text.split()[0])
def test_results_of_the_first_release_are_used(cache_folder, monkeypatch, spec, name):
    monkeypatch.setattr(normgen, "__version__", "99.0")
    monkeypatch.setattr(entries, "FORMAT", 99)
    (cache_folder / "tuned").mkdir(parents=True)
    content = hashlib.sha256(CONTENT_OF_0_1).digest() + CONTENT_OF_0_1
    (cache_folder / NAMES_OF_0_1[spec, name]).write_bytes(content)
    found = passes(spec)[name]
    assert found.plan.steps == built_with(found, packs=4, threads=64) != built_with(found)


def test_results_are_for_one_pass_and_architecture():
    store(passes()["forward"], packs=4, threads=64)
    others = [passes()["training"], passes()["backward"], passes(arch=80)["forward"]]
    assert all(found.plan.steps == built_with(found) for found in others)


def test_a_knob_that_this_release_lacks_is_passed_over():
    store(passes()["forward"], packs=4, threads=64, retired=3)
    found = passes()["forward"]
    assert found.plan.steps == built_with(found, packs=4, threads=64) != built_with(found)


def test_knobs_that_no_longer_fit_the_gpu_give_the_default():
    store(passes()["forward"], threads=4096)
    found = passes()["forward"]
    assert found.plan.steps == built_with(found)


@pytest.mark.parametrize(
    "content",
    [{"format": 99, "knobs": {"packs": 4}}, {"format": 1, "knobs": {"packs": "4"}}, {"format": 1}, []],
)
def test_a_later_or_damaged_file_gives_the_default(content):
    store(passes()["forward"], packs=4)
    (name,) = cache.names("tuned")
    assert cache.write(name, json.dumps(content).encode())
    found = passes()["forward"]
    assert found.plan.steps == built_with(found)
