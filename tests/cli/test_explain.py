"""The numbers that `normgen explain` prints."""

import json
import re
from pathlib import Path

import pytest

from normgen import std

ROW, WEIGHT = 64 * 256 * 2, 256 * 4
CALL = "--for", "x: bf16[64, 256], weight: f32", "--arch", "sm_90"
SHIFTS = """\
op rotate(x: [T, H, (P F)], cos: [T, F], sin: [T, F], P = 2) -> y {
    y = x * cos + x[P = 1 - index(P)] * sin * (2 * index(P) - 1)
}
op delay(x: [T, D]) -> y { y = x[T = index(T) - 1 else 0] }

build rotate(x: bf16[4096, 32, 128])
build delay(x: f32[4096, 100])
"""


def records(cli, *arguments):
    outcome = cli("explain", *arguments, "--json")
    assert (outcome.status, outcome.err) == (0, "")
    return {(record["op"], record["pass"]): record for record in json.loads(outcome.out)}


def test_each_pass_has_its_numbers(cli):
    forward, backward = records(cli, "llama", *CALL).values()
    least = 4 * ROW + WEIGHT
    wanted = {
        "pass": "forward",
        "launches": 1,
        "least_bytes": least,
        "moved_bytes": least,
        "workspace_bytes": 0,
    }
    assert wanted.items() <= forward.items()
    assert backward["pass"] == "backward" and backward["moved_bytes"] >= backward["least_bytes"] > 4 * ROW


def test_an_unknown_size_gives_nulls(cli):
    for record in records(cli, "llama", "--arch", "sm_90").values():
        assert [record[key] for key in ("least_bytes", "moved_bytes", "workspace_bytes")] == [None] * 3


def test_fewer_gradients_cost_less(cli):
    call = "llama", "--for", "x: bf16[8192, 256]", "--arch", "sm_90"
    every, one = (records(cli, *call, *more)["add_rms_norm", "backward"] for more in ((), ("--wrt", "x")))
    assert every["workspace_bytes"] > 0
    assert (one["launches"], one["workspace_bytes"]) == (1, 0)
    assert one["least_bytes"] < every["least_bytes"]


def test_in_place_takes_a_temporary_only_where_blocks_read_each_other_s_elements(cli, project):
    (project / "shifts.norm").write_text(SHIFTS)
    found = records(cli, "shifts", "--arch", "sm_90", "--in-place", "y=x")
    rotate, delay = found["rotate", "forward"], found["delay", "forward"]
    assert (rotate["launches"], rotate["workspace_bytes"]) == (1, 0)
    assert (delay["launches"], delay["workspace_bytes"]) == (2, 4096 * 100 * 4)
    assert delay["moved_bytes"] == 2 * delay["least_bytes"]


@pytest.mark.parametrize(
    "options, status, cause",
    [
        (["--wrt", "gain"], 1, "gain"),
        (["--in-place", "z=x"], 1, "`z`, which is no output"),
        (["--in-place", "y=z"], 1, "`z`, which is no input"),
        (["--in-place", "y=x", "--in-place", "h=x"], 1, "`x` written twice"),
        (["--in-place", "y=weight"], 1, "is f32[256], and must be"),
        (["--in-place", "y"], 2, "OUTPUT=INPUT"),
    ],
)
def test_a_mistake_is_named(cli, options, status, cause):
    outcome = cli("explain", "llama", *CALL, "--json", *options)
    assert (outcome.status, outcome.out) == (status, "")
    assert cause in outcome.err


SQUARES = "".join(f", A{n + 1}: axis = A{n} * A{n}" for n in range(29))


@pytest.mark.parametrize("command", ["explain", "compile"])
@pytest.mark.parametrize(
    "text",
    [
        f"op f(x: [N], A0: axis = size(N){SQUARES}) -> y {{ y = x * A29 }}",
        f"op f(x: [N], A: axis = {' * '.join([str(2**62)] * 400)}) -> y {{ y = x * A }}\nbuild f(x: f32[8])",
        f"op f(x: [..., D]) -> y {{ y = x }}\nbuild f(x: f32[{'2, ' * 4000}4])",
        f"op f(a: [N], b: [M]) -> y {{ y = sum(exp(a * b), M) }}\nbuild f(a: [{2**40}], b: [{2**40}])",
    ],
    ids=["squares", "product", "rank", "outer"],
)
def test_sizes_beyond_any_array_are_refused(cli, project, command, text):
    (project / "huge.norm").write_text(text)
    outcome = cli(command, "huge", "--arch", "sm_90")
    assert (outcome.status, outcome.out) == (1, "")
    assert "the limit of 2^63 - 1" in outcome.err


def test_the_tables_of_all_builds_come_before_any_details(cli, project):
    (project / "shifts.norm").write_text(SHIFTS)
    titles = [line.split("(")[0] for line in cli("explain", "shifts").out.splitlines() if line[:1].strip()]
    assert titles == ["build rotate", "build delay", "details of rotate", "details of delay"]


def test_a_line_of_the_library_counts_in_its_own_file(cli):
    call = "--op", "bilinear_warp", "--for", "image: f32[8, 64, 256, 256]", "--arch", "sm_90"
    outcome = cli("explain", "std", *call)
    number, name = re.search(r"warning .*: line (\d+), `(\w+) = ", outcome.out).groups()
    (path,) = (
        path for path in Path(std.__file__).parent.glob("*.norm") if "op bilinear_warp" in path.read_text()
    )
    assert path.read_text().splitlines()[int(number) - 1].strip().startswith(f"{name} = ")
