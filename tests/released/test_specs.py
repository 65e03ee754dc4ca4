"""Specs and calls that were written for a release give what they gave there."""

import importlib
import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import normgen
from normgen.cli import main

TITLES = {
    "programs": ["manual", "tour", "std", "short forms", "new words as names"],
    "stored": ["manual", "tutorial", "constructs", "users' ops", "std", "new words as names"],
}
_DIFFERENTIABLE = ("float16", "bfloat16", "float32", "float64")


def array_of(recorded) -> np.ndarray:
    dtype, shape, values = recorded
    return np.array(values).astype(dtype).reshape(shape)


def assert_same(found: np.ndarray, recorded, what: str) -> None:
    expected = array_of(recorded)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), what
    np.testing.assert_allclose(found.astype("d"), expected.astype("d"), 1e-6, 1e-9, err_msg=what)


def check_call(op, call) -> None:
    inputs = {name: array_of(recorded) for name, recorded in call["inputs"].items()}
    outputs, pullback = op.vjp(**inputs, **call["keywords"])
    outputs = outputs if isinstance(outputs, tuple) else () if outputs is None else (outputs,)
    for output, recorded in zip(outputs, call["outputs"], strict=True):
        assert_same(output, recorded, f"an output of {op}")
    for name, recorded in call["state"].items():
        assert_same(inputs[name], recorded, f"the new {name} of {op}")
    cotangents = (
        np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype)
        if y.dtype.name in _DIFFERENTIABLE
        else None
        for y in outputs
    )
    gradients = pullback(*cotangents)
    for name, recorded in call["gradients"].items():
        assert_same(getattr(gradients, name), recorded, f"the gradient of {name} in {op}")


@pytest.mark.parametrize(("release", "title"), [(each, title) for each in TITLES for title in TITLES[each]])
def test_outputs_state_and_gradients_are_those_of_the_release(request, release, title):
    spec = json.loads((request.getfixturevalue(release) / "calls.json").read_text())[title]
    ops = normgen.std if title == "std" else normgen.loads(spec["text"])
    assert spec["calls"]
    for name, call in spec["calls"].items():
        check_call(getattr(ops, name), call)


@pytest.mark.parametrize("name", ["normgen", "normgen.torch", "normgen.jax"])
def test_public_names_and_their_parameters_are_still_there(either_release, name):
    pytest.importorskip(name.split(".")[-1])
    module = importlib.import_module(name)
    for public, parameters in json.loads((either_release / "names.json").read_text())[name].items():
        assert public in module.__all__
        if parameters is not None:
            assert (
                list(inspect.signature(getattr(module, public)).parameters)[: len(parameters)] == parameters
            )


def test_a_package_of_the_release_is_replaced_by_compiling_again(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("files_of_0_1.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.warns(RuntimeWarning, match=r"written by normgen 0\.1\.0"):
        normgen.load("compiled/blocks", jit=False)
    assert main(["compile", "blocks.norm", "--arch", "sm_80", "-o", "compiled"]) == 0
    assert [path.name for path in Path("compiled/blocks/kernels").iterdir()] == ["sm_80"]
    assert json.loads(Path("compiled/blocks/manifest.json").read_text())["normgen"] == normgen.__version__
