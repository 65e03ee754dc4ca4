"""The steps of docs/tutorial.md run in their order, and its commands print what it shows."""

import doctest
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.cli.test_running import ScriptedWorkbench

torch = pytest.importorskip("torch")

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
ON_A_GPU = ("# Needs a GPU.", "$ normgen verify", "$ normgen bench")


@pytest.fixture
def follow(cli, project, monkeypatch, capsys):
    """Does what a reader does with each block."""
    monkeypatch.syspath_prepend(project)
    torch.manual_seed(0)
    names = {}

    def run(language: str, block: str) -> None:
        if language == "norm":
            (project / "sphere.norm").write_text(block)
        elif language == "python":
            exec(block, names)
            capsys.readouterr()  # or the next command would seem to have printed it
        else:
            command, shown = block.removeprefix("$ normgen ").split("\n", 1)
            outcome = cli(*shlex.split(command))
            assert outcome.status == 0, outcome.out + outcome.err
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            assert doctest.OutputChecker().check_output(shown, outcome.out, flags), outcome.out

    yield run
    for module in [name for name in sys.modules if name.partition(".")[0] == "generated"]:
        del sys.modules[module]


def test_the_steps_that_need_no_gpu(follow):
    for language, block in BLOCKS:
        if not block.startswith(ON_A_GPU):
            follow(language, block)


def test_verify_also_passes_on_the_emulator(follow, device, monkeypatch):
    monkeypatch.setattr("normgen.cli.on_gpu.GpuWorkbench", lambda: ScriptedWorkbench(device))
    for language, block in BLOCKS:
        if language == "norm" or block.startswith("$ normgen verify"):
            follow(language, block)


@pytest.mark.gpu
def test_every_step(follow):
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    for language, block in BLOCKS:
        follow(language, block)
