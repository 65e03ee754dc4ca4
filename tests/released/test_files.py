"""What users stored with the first release still opens.

normgen 0.1.0, at commit e039f7f, wrote the archive: a package, tuned knobs and a patched `plain_model()`.
"""

import importlib
import shutil
from pathlib import Path

import numpy as np
import pytest

import normgen
from normgen import pipeline
from normgen.runtime import inspection
from tests.runtime.recording import RecordingDevice


@pytest.fixture
def files(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("files_of_0_1.zip"), tmp_path)
    return tmp_path


def test_a_compiled_package_imports_and_runs(files, device, monkeypatch):
    monkeypatch.syspath_prepend(files / "compiled")
    x, weight = np.random.default_rng(0).normal(size=(4, 64)).astype("f"), np.linspace(1, 2, 64, dtype="f")
    y, pullback = importlib.import_module("blocks").scaled.vjp(device.put(x), device.put(weight))
    normed = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(device.get(y), normed * weight, rtol=1e-5)
    np.testing.assert_allclose(device.get(pullback(device.put(x)).weight), (x * normed).sum(0), rtol=1e-5)


def test_tuning_results_are_used(files, monkeypatch):
    monkeypatch.setenv("NORMGEN_CACHE_DIR", str(files / "cache"))
    gpu = RecordingDevice()
    op = normgen.load(files / "blocks.norm").scaled
    found = inspection.call_pass(op, gpu.array(1000, 256), gpu.array(256))
    tuned, untuned = (
        pipeline.build(found.job.program, found.plan.pattern, found.target, knobs).steps
        for knobs in ({"packs": 4, "threads": 64}, None)
    )
    assert found.plan.steps == tuned != untuned
