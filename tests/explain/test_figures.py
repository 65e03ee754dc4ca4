"""The estimates and warnings of `op.explain`."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16

import normgen
from normgen.explain.wording import in_bytes, in_time
from normgen.schedule.profiles.profile import H100
from tests.kernels.harness import cases
from tests.kernels.random_constructs import random_case_with_parts, random_full_case

torch = pytest.importorskip("torch")

ops = normgen.loads("""\
op conv(x: [B, C, T], weight: [C, K]) -> y {
    recent = x[T = index(T) + index(K) + 1 - size(K) else 0]
    mixed = sum(recent * weight, K)
    y = silu(mixed)
}

fn running(v, A) { return cumsum(v, A) }

op best_prefix(query: [T, D], table: [V, D], ids: int[T, K]) -> y {
    rows = table[V = ids]
    # A comment, and a statement of two lines.
    totals =
        running(rows * query, K)
    y = max(totals * totals[K = size(K) - 1 - index(K)], K)
}

op rows(table: [V, D], ids: int[T]) -> y: [T, D] { y = table[V = ids] }
op heavy(x: [N]) -> y {
    cheap = x + 1
    dear = sin(cos(tan(erf(cheap ** cheap)))) ** atan(x)
    y = dear * 2
}
op pick(x: [N], ids: int[T]) -> y: [T] {
    picked = x[N = ids]
    y = 2 * picked
}
op delay(x: [T, D]) -> y { y = x[T = index(T) - 1 else 0] }
op first_part(x: [T, D], F: axis = 64) -> y: [T, F] { y, rest = split(x, D = F + U) }

norm long_rows { kind: layer }
""")


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def explained(op, *inputs, **keywords):
    return op.explain(*inputs, arch="sm_90", **keywords)


def floor_of(count):
    return pytest.approx(H100.launch_us + count / H100.dram_bytes_per_us, abs=0.01)


def test_a_norm_is_near_its_floor_and_has_no_warning():
    forward, backward = explained(normgen.std.rms_norm, meta(8192, 4096), meta(4096), wrt=("x", "weight"))
    assert forward["floor_us"] == floor_of(2 * 8192 * 4096 * 2 + 4096 * 2)
    for record in (forward, backward):
        assert record["floor_us"] <= record["estimated_us"] < 1.3 * record["floor_us"]
        assert (record["saved_bytes"], record["warnings"]) == (8192 * 4, [])


def test_the_estimate_follows_the_sizes_within_one_pattern():
    few, many = (explained(normgen.std.rms_norm, meta(rows, 4096)) for rows in (16385, 32768))
    for small, large in zip(few, many, strict=True):
        assert small["estimated_us"] / large["estimated_us"] == pytest.approx(0.5, abs=0.05)


def test_the_floor_counts_only_what_is_read():
    table, ids = meta(1_000_000, 512), meta(4096, dtype=torch.int64)
    gathered = explained(ops.rows, table, ids)[0]
    assert gathered["floor_us"] == floor_of(2 * 4096 * 512 * 2 + 4096 * 8)
    assert gathered["least_bytes"] > table.nbytes and not gathered["warnings"]
    repeated = explained(ops.rows, table[:100], ids)[0]
    assert repeated["floor_us"] == floor_of((100 + 4096) * 512 * 2 + 4096 * 8)
    assert explained(ops.first_part, meta(65536, 1024))[0]["floor_us"] == floor_of(2 * 65536 * 64 * 2)
    broadcast = explained(ops.heavy, meta(1).expand(1 << 24))[0]
    assert broadcast["floor_us"] == floor_of(2 << 24)


def test_a_convolution_that_saves_its_sums_does_not_look_perfect():
    x, weight = meta(8, 4096, 4096), meta(4096, 64)
    plain, backward = explained(ops.conv, x, weight)
    training, _ = explained(ops.conv, x, weight, wrt=("x", "weight"))
    assert [record["saved_bytes"] for record in (plain, training, backward)] == [0, *[2 * x.nbytes] * 2]
    assert training["floor_us"] == plain["floor_us"]
    for record in (training, backward):
        assert record["warnings"][0].startswith("line 3, `mixed = sum(recent * weight, K)`: 537 MB are saved")


def test_a_huge_workspace_is_traced_to_the_line_that_calls_a_function():
    forward, _ = explained(
        ops.best_prefix, meta(70000, 1024), meta(50000, 1024), meta(70000, 304, dtype=torch.int32)
    )
    assert forward["workspace_bytes"] > 87e9
    assert forward["warnings"][0].startswith("line 12, `totals = running(rows * query, K)`")
    assert "the workspace is 87.2 GB" in forward["warnings"][0]


@pytest.mark.parametrize(
    "op, inputs, place, start, cause",
    [
        (ops.heavy, [meta(1 << 26)], 0, "line 20, `dear = ", "arithmetic"),
        (ops.pick, [meta(1 << 20), meta(1 << 26, dtype=torch.int32)], 1, "line 24, `picked = ", "atomic"),
        (ops.long_rows, [meta(2, 1 << 20)], 0, "line 30, ", "blocks merge"),
    ],
)
def test_a_slow_pass_names_its_statement_and_cause(op, inputs, place, start, cause):
    record = explained(op, *inputs)[place]
    assert record["estimated_us"] > 2 * record["floor_us"]
    assert record["warnings"][0].startswith(start) and cause in record["warnings"][0]


def test_a_result_that_cannot_be_written_in_place_is_a_cause():
    x = np.empty((16384, 1024), bfloat16)
    apart, in_place = (explained(ops.delay, x, out=out)[0] for out in (np.empty_like(x), x))
    assert (apart["launches"], apart["warnings"]) == (1, [])
    assert (in_place["launches"], in_place["workspace_bytes"]) == (2, x.nbytes)
    assert "`y` cannot be written in place" in in_place["warnings"][0]


def test_an_empty_call_takes_no_time():
    forward, _ = explained(normgen.std.rms_norm, meta(0, 64))
    assert (forward["estimated_us"], forward["floor_us"], forward["warnings"]) == (0, 0, [])


def test_a_slower_card_takes_longer():
    h100, t4 = (normgen.std.rms_norm.explain(meta(8192, 4096), arch=arch)[0] for arch in (90, "sm_75"))
    assert t4["arch"] == "sm_75" and t4["floor_us"] > 9 * h100["floor_us"]


@pytest.mark.parametrize(
    "count, text",
    [(0, "0 B"), (999, "999 B"), (999_600, "1 MB"), (536_870_912, "537 MB"), (3e19, "30000 PB")],
)
def test_sizes_have_three_digits(count, text):
    assert in_bytes(count) == text


def test_times_have_three_digits():
    assert list(map(in_time, (0.5, 36.94, 5447.1, 2e6))) == ["0.5 us", "36.9 us", "5.45 ms", "2 s"]


@cases("seed", range(6), range(300))
def test_every_warning_about_a_random_op_quotes_a_line_of_it(monkeypatch, seed):
    monkeypatch.setattr("normgen.explain.figures.SLOW", 0)
    case = (random_full_case, random_case_with_parts)[seed % 2](seed)
    for record in explained(normgen.loads(case.spec).fuzzed, **case.inputs, **case.keywords):
        assert record["warnings"] or not record["launches"]
        for warning in record["warnings"]:
            number, start = re.match(r"line (\d+), `(\w+)", warning).groups()
            assert start in case.spec.splitlines()[int(number) - 1]
