"""Random ops through their exported launchers, with random sizes left open and random gaps."""

import random

import numpy as np
import pytest

import normgen
from normgen.ir.op import is_group
from normgen.tools.builds import BACKWARD, FORWARD
from normgen.tools.verification import Verifier, view_of
from tests.export.calls import AsOperator
from tests.kernels.harness import cases
from tests.kernels.random_constructs import random_case_with_parts, random_full_case
from tests.kernels.random_ops import random_case


def build_line(verifier, choose):
    """Leaves about half of the sizes open."""
    parts = []
    for name, array in verifier.inputs.items():
        view = view_of(array)
        is_open = [choose.random() < 0.5 for _ in view.shape]
        sizes = ", ".join("?" if each else str(size) for each, size in zip(is_open, view.shape, strict=True))
        parts.append(f"{name}: {view.dtype}[{sizes}]")
    parts += [f"{name} = {value}" for name, value in verifier.keywords.items() if name in verifier.op.axes]
    return f"build fuzzed({', '.join(parts)})"


@cases("seed", [0], range(5))
@pytest.mark.parametrize("make", [random_case, random_full_case, random_case_with_parts])
def test_a_random_op(device, library, make, seed):
    case, choose = make(seed), random.Random(seed)
    op = normgen.loads(case.spec).fuzzed
    inputs = [np.array(array, order="C") for array in case.inputs.values()]
    keywords = {name: value for name, value in case.keywords.items() if name != "deterministic"}
    verifier = Verifier(op, inputs, keywords, device.put, device.get)
    built = library(f"{case.spec}\n{build_line(verifier, choose)}")
    for gaps in (None, lambda _: choose.choice([0, 16, 32]), lambda _: choose.randrange(20)):
        exported = AsOperator(device, built, op, verifier, {}, gaps)
        for axis, sizes in exported.jobs[FORWARD].extents.items():
            stem = "size" if axis == "..." else f"size_{axis.lstrip('*')}"
            exported.numbers |= {
                f"{stem}_{at}" if is_group(axis) else stem: size for at, size in enumerate(sizes)
            }
        verifier.check_call(exported)
        if BACKWARD in exported.jobs:
            verifier.check_vjp(exported)
