"""The built-in ops of the first release mean what they did, and keep their tuning results.

normgen 0.1.0, at commit e039f7f, wrote the list: a call of each op, and the name of the file that
`normgen tune` makes for each of its passes on sm_90.
"""

import json
from pathlib import Path

import pytest

import normgen
from normgen import frontend
from normgen.binding.programs import Programs
from normgen.runtime.inspection import programs_of
from normgen.schedule.target import Target
from normgen.store import cache
from normgen.tools.builds import units
from normgen.tools.examples import resolve
from tests.frontend.support import meaning

LINES = Path(__file__).with_name("tuned_library_of_0_1.txt").read_text().splitlines()
TUNED = {
    call.partition("(")[0]: (call.partition("(")[2][:-1], files.split())
    for call, files in zip(LINES[::2], LINES[1::2], strict=True)
}


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NORMGEN_CACHE_DIR", str(tmp_path))


def knobs_found(op):
    """In each pass, where the first release's result for the nth has n packs."""
    arguments, files = TUNED[op.name]
    for packs, file in enumerate(files, 1):
        assert cache.write(f"tuned/{file}", json.dumps({"format": 1, "knobs": {"packs": packs}}).encode())
    call = resolve(op, frontend.parse_build(op, arguments))
    return [dict(unit.entry.knobs).get("packs") for unit in units(Programs(op), call, Target.of(90))]


def test_the_ops_that_were_spelt_anew_have_the_same_formulas():
    first = frontend.check(Path(cache.__file__).with_name("library_0_1.norm").read_text())
    del first["moe_combine"]  # which now ignores the gate of a dropped route
    assert meaning(first) == meaning({name: programs_of(getattr(normgen.std, name)).op for name in first})


@pytest.mark.parametrize("name", TUNED)
def test_tuning_results_are_found(name):
    op = programs_of(getattr(normgen.std, name)).op
    assert knobs_found(op) == list(range(1, len(TUNED[name][1]) + 1))


def test_another_op_of_the_same_name_does_not_get_them():
    text = normgen.std.rms_norm.__doc__.replace("mean(", "sum(")
    assert knobs_found(frontend.check(text)["rms_norm"]) == [None] * 3
