"""Runs a spec's only op on the `device` fixture, and lays out tables of cases."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
import pytest

import normgen
from normgen import frontend, pipeline
from normgen.ir.dtypes import DType, numpy_storage
from normgen.ir.op import Op
from normgen.schedule.lowering.context import LoweringOption
from normgen.schedule.search import branches
from normgen.schedule.search.best_first import Search
from normgen.tools.verification import Verifier
from tests.devices import KernelHost
from tests.kernels import data

thorough = pytest.mark.thorough


def cases(names: str, always: Iterable, *choices: Sequence) -> pytest.MarkDecorator:
    """Parametrises over `always` and, in a thorough run, over every combination of `choices`."""
    usual = [case if "," in names else (case,) for case in always]
    more = [case for case in product(*choices) if case not in usual] if choices else []
    return pytest.mark.parametrize(
        names,
        [pytest.param(*case, id=_label(case)) for case in usual]
        + [pytest.param(*case, id=_label(case), marks=thorough) for case in more],
    )


def _label(case: tuple) -> str:
    words = ("x".join(map(str, v)) if isinstance(v, tuple) else getattr(v, "__name__", str(v)) for v in case)
    return "-".join(words).replace(" ", "_")


@cache
def _declaration(spec: str) -> Op:
    (op,) = frontend.check(spec).values()
    return op


@cache
def load(spec: str) -> normgen.Operator:
    return getattr(normgen.loads(spec), _declaration(spec).name)


def run(device: KernelHost, spec: str, *inputs: np.ndarray, **keywords) -> list[np.ndarray]:
    """The outputs of a plain call, unchecked."""
    declared = _declaration(spec).outputs
    outputs = load(spec)(*map(device.put, inputs), **keywords)
    normgen.synchronize()
    return [
        device.get(output).view(numpy_storage(tensor.dtype).numpy)
        if isinstance(tensor.dtype, DType)
        else device.get(output)
        for tensor, output in zip(declared, [outputs] if len(declared) == 1 else outputs or (), strict=True)
    ]


@dataclass(frozen=True)
class Checked:
    outputs: list[np.ndarray]
    state: dict[str, np.ndarray]  # by input, after the call
    gradients: dict[str, np.ndarray]  # by input


def check(
    device: KernelHost,
    spec: str,
    *inputs: np.ndarray | None,
    backward: bool = True,
    wrt: Sequence[str] | None = None,
    lay_dy: Callable[[np.ndarray], np.ndarray] = data.unchanged,
    **keywords,
) -> Checked:
    """Compares a plain call, `vjp` and its pullback with the float64 reference and its error bounds.

    `lay_dy` is given random gradients that lie in memory as the outputs do.
    """
    op = load(spec)
    verifier = Verifier(op, inputs, keywords, device.put, device.get, wrt=wrt)
    results = verifier.check_call(op)
    if backward:
        verifier.cotangents = {name: lay_dy(dy) for name, dy in verifier.cotangents.items()}
        results = verifier.check_vjp(op) | results

    def named(prefix: str) -> dict[str, np.ndarray]:
        return {name.removeprefix(prefix): results[name] for name in results if name.startswith(prefix)}

    return Checked([results[output.name] for output in verifier.op.outputs], named("new."), named("d."))


def insist(monkeypatch: pytest.MonkeyPatch, option: LoweringOption) -> None:
    """Plans take that way wherever it is open to them, as they would at some sizes."""

    class Insisting(Search):
        def plans(self, lowerings):
            every = list(lowerings)
            chosen = [lowering for lowering in every if option in lowering.options.chosen]
            return super().plans(chosen) or super().plans(every)

    monkeypatch.setattr(pipeline, "Search", Insisting)
    monkeypatch.setattr(branches, "Search", Insisting)


def same_bits(one: np.ndarray, other: np.ndarray) -> bool:
    return (one.shape, one.dtype, one.tobytes()) == (other.shape, other.dtype, other.tobytes())
