"""An exported launcher whose plans have a branch for sorted ids."""

import numpy as np
import pytest

import normgen
from normgen import pipeline
from normgen.schedule.search.branches import with_sorted_branch
from normgen.tools.verification import Verifier
from tests.export.calls import AsOperator, normal
from tests.export.conftest import export

SPEC = """
op centre(x: [N, C], ids: int[N], G: axis = 7) -> y { y = x - mean(x, N, G = ids)[G = ids] }
build centre(x: f32[100, 16], ids: i32)
"""


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(pipeline, "with_sorted_branch", lambda *each, forced: with_sorted_branch(*each, True))


def test_the_exported_kernels_have_the_branch(tmp_path):
    sources = export(tmp_path, SPEC, "--arch", "sm_90").glob("*.cu")
    assert any("find_starts" in path.read_text() for path in sources)


@pytest.mark.parametrize("order", [np.sort, np.asarray])
def test_both_branches_are_right(device, library, order):
    operator, ids = normgen.loads(SPEC).centre, order(np.arange(100, dtype=np.int32) % 7)
    verifier = Verifier(operator, [normal(100, 16), ids], {}, device.put, device.get)
    exported = AsOperator(
        device, library(SPEC), operator, verifier, {"size_N": 100, "size_C": 16, "size_G": 7}
    )
    verifier.check_call(exported)
    verifier.check_vjp(exported)
