"""The built-in ops of earlier releases mean what they did, and keep their tuning results.

Commits e039f7f and 320254a wrote the lists: a call of each op, and the name of the file that `normgen tune`
makes for each of its passes on sm_90.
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


def listed(release):
    lines = Path(__file__).with_name(f"tuned_library_of_{release}.txt").read_text().splitlines()
    for call, files in zip(lines[::2], lines[1::2], strict=True):
        name, _, arguments = call.partition("(")
        yield (release, name), (arguments[:-1], files.split())


TUNED = dict([*listed("0_1"), *listed("0_2")])


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NORMGEN_CACHE_DIR", str(tmp_path))


def knobs_found(op, release):
    """In each pass, where the release's result for the nth has n packs."""
    arguments, files = TUNED[release, op.name]
    for packs, file in enumerate(files, 1):
        assert cache.write(f"tuned/{file}", json.dumps({"format": 1, "knobs": {"packs": packs}}).encode())
    arguments += "".join(f", {each.name}: none" for each in op.inputs if each.name in ("k_scale", "v_scale"))
    call = resolve(op, frontend.parse_build(op, arguments))
    return [dict(unit.entry.knobs).get("packs") for unit in units(Programs(op), call, Target.of(90))]


def test_the_ops_that_were_spelt_anew_have_the_same_formulas():
    first = frontend.check(Path(cache.__file__).with_name("library_0_1.norm").read_text())
    del first["moe_combine"]  # which now ignores the gate of a dropped route
    del first["qk_norm_rotary"]  # which now says its halves with `split`, and is compared with PyTorch
    assert meaning(first) == meaning({name: programs_of(getattr(normgen.std, name)).op for name in first})


@pytest.mark.parametrize("release, name", TUNED)
def test_tuning_results_are_found(release, name):
    op = programs_of(getattr(normgen.std, name)).op
    assert knobs_found(op, release) == list(range(1, len(TUNED[release, name][1]) + 1))


def test_another_op_of_the_same_name_does_not_get_them():
    text = normgen.std.rms_norm.__doc__.replace("mean(", "sum(")
    assert knobs_found(frontend.check(text)["rms_norm"], "0_1") == [None] * 3
