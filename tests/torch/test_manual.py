"""The guide's code and the example run."""

import re
import runpy
from pathlib import Path

import pytest

from normgen.cli import main

ROOT = Path(__file__).parents[2]


def test_the_guide():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(), re.DOTALL):
        exec(block, names)
    assert names["weight"].grad.shape == (64,) and names["y"].shape == (1, 8, 64)


def test_the_page_on_derivatives(capsys):
    page, names = (ROOT / "docs/derivatives.md").read_text(), {}
    code, command, output = re.findall(r"```\w*\n(.*?)```", page, re.DOTALL)
    exec(code, names)
    assert names["weight"].grad.shape == (64,) and names["per_sample"].shape == (8, 64)
    assert main(command.split()[1:]) == 0 and capsys.readouterr().out == output


def test_the_example_learns():
    losses = runpy.run_path(str(ROOT / "examples/pytorch_training.py"))["train"](compiled=False)
    assert losses[-1] < losses[0] / 5


def test_the_example_with_a_gradient_penalty_matches_pytorch_step_for_step():
    example = runpy.run_path(str(ROOT / "examples/gradient_penalty.py"))
    ours, theirs = (
        example["train"](norm) for norm in (example["ops"].group_norm_tanh, example["in_pytorch"])
    )
    assert ours == pytest.approx(theirs, abs=1e-6) and ours[-1] < ours[0] / 2
