"""The packages, tuning results and exported launchers of both releases still serve.

normgen 0.1.0, at commit e039f7f, wrote `files_of_0_1.zip`: a package, tuned knobs and a patched
`plain_model()`.
"""

import importlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import normgen
from normgen import frontend, pipeline
from normgen.binding.programs import Programs
from normgen.cli import main
from normgen.ir.dtypes import DType
from normgen.runtime import inspection
from normgen.schedule.target import Target
from normgen.tools.builds import units
from normgen.tools.examples import resolve
from normgen.tools.verification import verify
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


def test_a_package_of_0_2_imports_and_runs_without_the_files_that_its_spec_used(users_folder, device):
    (users_folder / "helpers.norm").unlink()
    package, x = (
        importlib.import_module("generated.model"),
        np.random.default_rng(0).normal(size=(4, 64)).astype("f"),
    )
    assert package.__all__ == ["append", "gated", "noisy"]
    for op, inputs, keywords in [
        (package.gated, [x, -x, x[0]], {}),
        (package.append, [x, np.array([5, -1, 0, 2], np.int32), np.vstack([x, x])], {}),
        (package.noisy, [x, x[0]], {"seed": 7}),
    ]:
        assert verify(op, inputs, keywords, device.put, device.get)


def test_compiling_again_replaces_a_package_of_0_2(users_folder):
    with pytest.warns(RuntimeWarning, match=r"written by normgen 0\.2\.0"):
        normgen.load("generated/model", jit=False)
    assert main(["compile", "model.norm", "--op", "append", "--arch", "sm_90"]) == 0
    assert not list(users_folder.glob("generated/model/kernels/*/gated*"))
    gpu = RecordingDevice()
    normgen.load("generated/model", jit=False).append(
        gpu.array(4, 64), gpu.array(4, dtype=DType.I32), gpu.array(8, 64)
    )
    assert gpu.log


def test_exporting_again_keeps_the_declarations_of_0_2(users_folder):
    def declarations():
        text = "".join(path.read_text() for path in users_folder.glob("generated/model_cuda/*.h"))
        return set(
            re.findall(r"^normgen_status \w+\(.*?\);|NORMGEN_\w+ = \d+", text, re.MULTILINE | re.DOTALL)
        )

    released = declarations()
    assert main(["export", "model.norm", "--arch", "sm_90"]) == 0
    assert len(released) == 2 * 7 + 7 and released < declarations()


def test_the_tuning_results_of_0_2_are_found_for_ops_outside_the_library(users_folder, monkeypatch):
    monkeypatch.setenv("NORMGEN_CACHE_DIR", str(users_folder / "cache"))
    specs = json.loads(Path("calls.json").read_text())
    ops = {title: frontend.check(spec["text"]) for title, spec in specs.items() if spec["text"]}
    found, expected = {}, {}
    for title, line, expected[title, line] in json.loads(Path("tuned.json").read_text()):
        name, _, arguments = line.partition("(")
        op = ops[title][name]
        built = units(Programs(op), resolve(op, frontend.parse_build(op, arguments[:-1])), Target.of(90))
        found[title, line] = [[unit.pass_name, dict(unit.entry.knobs).get("packs")] for unit in built]
    assert len(found) > 50 and found == expected
