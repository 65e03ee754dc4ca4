"""The guide's code and the example run."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_guide():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(), re.DOTALL):
        exec(block, names)
    assert names["weight"].grad.shape == (64,) and names["y"].shape == (1, 8, 64)


def test_the_example_learns():
    losses = runpy.run_path(str(ROOT / "examples/pytorch_training.py"))["train"](compiled=False)
    assert losses[-1] < losses[0] / 5
