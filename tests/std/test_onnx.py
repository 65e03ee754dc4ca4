"""ONNX's own node tests, with its own tolerances, from the installed `onnx` package."""

import importlib
import pkgutil

import numpy as np
import pytest
from onnx.backend.test.case import node as node_tests

import normgen
from tests.std.onnx_specs import WRITERS, spec


def collect():
    # Importing a module registers its cases. `collect_testcases` would import all of them, which is slow.
    for module in pkgutil.iter_modules(node_tests.__path__):
        if "norm" in module.name or "gather" in module.name:
            with np.errstate(invalid="ignore"):
                importlib.import_module(f"{node_tests.__name__}.{module.name}")
    cases = [case for case in node_tests._NodeTestCases if "expanded" not in case.name]
    return {kind: [case for case in cases if case.model.graph.node[0].op_type == kind] for kind in WRITERS}


BY_OPERATOR = collect()


def run(case, put=np.asarray, get=np.asarray):
    (node,) = case.model.graph.node
    for inputs, expected in case.data_sets:
        results = normgen.loads(spec(node, inputs)).node(*map(put, inputs))
        for result, wanted in zip(
            results if isinstance(results, tuple) else [results], expected, strict=True
        ):
            np.testing.assert_allclose(get(result), wanted, rtol=case.rtol, atol=case.atol, strict=True)


def test_every_operator_has_cases():
    assert [kind for kind, cases in BY_OPERATOR.items() if not cases] == []


@pytest.mark.parametrize(
    "case", [pytest.param(case, id=case.name) for cases in BY_OPERATOR.values() for case in cases]
)
def test_reference(case):
    run(case)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=() if case is cases[len(cases) // 2] else pytest.mark.thorough)
        for cases in BY_OPERATOR.values()
        for case in cases
    ],
)
def test_kernels(case, device):
    run(case, device.put, device.get)
