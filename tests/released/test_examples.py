"""The examples of both releases run unchanged. The second changed only `llama.norm`, and added one."""

import re
import runpy
import subprocess
import sys

import pytest

from normgen.cli import main
from tests.devices import can_emulate
from tests.export.libraries import EmulatedLibrary
from tests.sharded.processes import environment


def output_of(programs, name: str, *arguments: str) -> str:
    command = [sys.executable, programs / "examples" / name, *arguments]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_readme_s_command(either_release, tmp_path, capsys):
    assert main(["compile", str(either_release / "examples/llama"), "-o", str(tmp_path)]) == 0
    assert "1 op" in capsys.readouterr().out and list(tmp_path.glob("llama/kernels/*/*backward*.cubin"))


@pytest.mark.gpu
def test_llama(either_release):
    errors = re.findall(r"relative error (\S+)", output_of(either_release, "llama.py"))
    assert len(errors) == 4 and max(map(float, errors)) < 2**-8  # a step of bf16


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_pytorch_training(programs, compiled):
    pytest.importorskip("torch")
    losses = runpy.run_path(str(programs / "examples/pytorch_training.py"))["train"](compiled)
    assert losses[-1] < losses[0] / 5


def test_gradient_penalty(stored):
    pytest.importorskip("torch")
    example = runpy.run_path(str(stored / "examples/gradient_penalty.py"))
    ours, theirs = map(example["train"], (example["ops"].group_norm_tanh, example["in_pytorch"]))
    assert ours == pytest.approx(theirs, abs=1e-6)


def test_jax_training(programs, capsys, monkeypatch):
    pytest.importorskip("jax")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other tests share the GPU
    runpy.run_path(str(programs / "examples/jax_training.py"))
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0] / 2


@pytest.mark.thorough
def test_offload(programs):
    assert output_of(programs, "offload.py").endswith("the gradients agree\n")


@pytest.mark.thorough
def test_sharded(programs):
    assert output_of(programs, "sharded.py").count("of the unsharded one") == 4


@pytest.mark.skipif(not can_emulate(), reason="needs g++ on x86-64 Linux")
def test_the_c_program(programs, tmp_path):
    example = programs / "examples/export"
    assert main(["export", str(example / "norms.norm"), "--arch", "sm_90", "-o", str(tmp_path)]) == 0
    library = EmulatedLibrary(tmp_path / "norms_cuda", example / "main.cpp")
    assert (library.code.main(), library.faults) == (0, [])
