"""Paths that only some sizes, some data or the tuner reach."""

import re
from dataclasses import replace

import numpy as np
import pytest

import normgen
from normgen.runtime import inspection
from normgen.schedule.int_expr import evaluate, gpu_symbols
from normgen.schedule.lowering.context import LoweringOption
from normgen.schedule.search import partial_plan
from normgen.tools.verification import Verifier
from tests.devices import Emulator
from tests.kernels import data
from tests.kernels.data import indices, normal
from tests.kernels.harness import cases, check, insist, load
from tests.kernels.specs import EMBED, GATHER_LAST, GROUP_NORM, LAYER_NORM, RMS_NORM


def plan_for(device, monkeypatch, sms=4, cluster=2):
    tiny = device.device.target
    other = replace(
        tiny, limits=tiny.limits._replace(cluster=cluster), profile=replace(tiny.profile, sms=sms)
    )
    monkeypatch.setattr(device.device, "target", other)


@cases("dtype", ["f32"], ["f32", "f64"])
def test_the_gradient_of_a_computed_maximum_finds_its_element(device, dtype):
    spec = """op peak(x: [A, B, C], w: [A, B]) -> y {
        v = x / (abs(w) + 1) * 0.3 + x
        y = v * max(v, A, C) - min(v, B)
    }"""
    check(device, spec, normal((40, 6, 72), dtype), normal((40, 6), dtype))


@pytest.mark.parametrize("ids", ["spread", "crowded", "equal"])
def test_rows_that_scatter_through_buckets(device, monkeypatch, ids):
    insist(monkeypatch, LoweringOption.BUCKETS)
    op = normgen.loads(EMBED.replace("ids]", "ids else 0]")).embed
    chosen = {"spread": indices(90, 53, start=-2), "crowded": indices(90, 12), "equal": np.full(90, 7)}[ids]
    inputs = normal((50, 128), "bf16"), chosen
    kernels = inspection.vjp_passes(op, *map(device.put, inputs))[1].plan.kernels
    assert len(kernels) == 5 and "bucket" in kernels[-1].source
    Verifier(op, inputs, {}, device.put, device.get).check_vjp(op)


@pytest.mark.parametrize("shape", [(90,), (6, 15)])
def test_full_buckets_of_a_large_table_spill_into_a_row_for_each_id(device, monkeypatch, shape):
    insist(monkeypatch, LoweringOption.BUCKETS)
    op = normgen.loads(
        """op embed(table: [V, D], ids: int[...], scale: [...]) -> y: [..., D] {
            y = table[V = ids else 0] * scale
        }""".replace("...", "B, S" if len(shape) > 1 else "S")
    ).embed
    scale = normal(shape[::-1], "bf16").T  # so that two axes stay two dims
    inputs = normal((2000, 128), "bf16"), indices(shape, 5, start=-1) * 400, scale
    backward = inspection.vjp_passes(op, *map(device.put, inputs))[1]
    assert any("bucket" in kernel.source for kernel in backward.plan.kernels)
    symbols = backward.plan.pattern.measure(backward.job.geometry) | gpu_symbols(backward.target.sms)
    assert evaluate(backward.plan.cost.workspace_bytes, symbols) < inputs[0].nbytes
    Verifier(op, inputs, {}, device.put, device.get).check_vjp(op)


def test_computed_rows_that_scatter_through_buckets(device, monkeypatch):
    insist(monkeypatch, LoweringOption.BUCKETS)
    op = normgen.loads(
        """op embed_norm(table: [V, D], ids: int[B, S], positions: [S, D]) -> y: [B, S, D] {
            h = table[V = ids] + positions
            y = h * rsqrt(mean(h * h, D))
        }"""
    ).embed_norm
    inputs = normal((50, 128), "bf16"), indices((6, 15), 20), normal((15, 128), "bf16")
    backward = inspection.vjp_passes(op, *map(device.put, inputs))[1]
    assert any("bucket" in kernel.source for kernel in backward.plan.kernels)
    Verifier(op, inputs, {}, device.put, device.get).check_vjp(op)


@pytest.mark.parametrize("order", ["Beside it", "From the end"])
def test_a_negative_stride_where_blocks_are_numbered_anew(device, monkeypatch, order):
    monkeypatch.setattr(partial_plan, "_goes_backwards", lambda *_: order == "From the end")
    op = normgen.loads("""op both(q: [T, D], k: [U, D]) -> (a: [T, D], b: [U, D]) {
        a = q * rsqrt(mean(q * q, D))
        b = k * rsqrt(mean(k * k, D))
    }""").both
    inputs = [data.upside_down(normal((rows, 4096), "bf16")) for rows in (3, 2)]
    kernels = inspection.vjp_passes(op, *map(device.put, inputs))[0].plan.kernels
    assert any(order in kernel.source and " = block;" in kernel.source for kernel in kernels)
    Verifier(op, inputs, {}, device.put, device.get).check_vjp(op)


def test_runs_of_equal_ids_are_summed_before_they_are_added(device):
    check(device, EMBED, normal((30, 16)), np.repeat(indices(40, 30), indices(40, 200)))


@pytest.mark.parametrize("nominal_sms, real_sms", [(24, 24), (24, 4)])
def test_long_odd_rows_on_a_gpu_with_many_or_few_sms(device, monkeypatch, nominal_sms, real_sms):
    if isinstance(device, Emulator):
        plan_for(device, monkeypatch, sms=nominal_sms)
        monkeypatch.setattr(device.device, "sms", real_sms)
    check(device, LAYER_NORM, normal((19, 20001), "bf16"), normal(20001, "bf16"), normal(20001, "bf16"))


@cases("size", [2, 8], [2, 4, 8])
def test_long_rows_in_clusters(device, monkeypatch, size):
    if isinstance(device, Emulator):
        plan_for(device, monkeypatch, sms=16, cluster=8)
        monkeypatch.setattr(device.device, "sms", 16)
    elif device.arch != 90:
        pytest.skip("needs a GPU with clusters")
    # Forward meets twice for each row, once with moments. The last block's share is short.
    op = normgen.loads(
        """op peaks(x: [R, D], w: [D]) -> (y, total: [D]) {
            unit = (x - mean(x, D)) * rsqrt(var(x, D)) * w
            y = unit / l2(unit, D)
            total = sum(y, R)
        }"""
    ).peaks
    inputs = normal((19, 4000), "bf16"), normal(4000, "bf16")
    clustered = inspection.with_knobs(op, *[{"plain": 1, "cluster": size}] * 2)
    for found in inspection.vjp_passes(clustered, *map(device.put, inputs)):
        assert found.plan.steps[0].cluster == size
    for _ in range(2):
        Verifier(op, inputs, {}, device.put, device.get).check_vjp(clustered)
        device.vary_timing()


@pytest.mark.parametrize("knobs", [{"cluster": 4}, {"team": 4}], ids=str)
def test_a_row_that_leaves_the_last_block_of_its_team_nothing(device, monkeypatch, knobs):
    """The team is made for four pieces, the class of sizes that three belongs to."""
    if isinstance(device, Emulator):
        plan_for(device, monkeypatch, cluster=4)
    op = normgen.loads(
        """op shares(x: [R, ..., D], w: [D]) -> (y, total: [..., D]) {
            y = x / l2(x, ..., D)
            total = sum(y, R)
        }"""
    ).shares
    inputs = normal((5, 3, 1024)), normal(1024)
    shared = inspection.with_knobs(op, {"plain": 1, **knobs})
    assert "rank" in inspection.call_pass(shared, *map(device.put, inputs)).plan.kernels[-2].source
    Verifier(op, inputs, {}, device.put, device.get).check_call(shared)


def test_a_row_s_team_with_more_blocks_to_an_sm_than_fit(device):
    op, inputs = load(LAYER_NORM), (normal((40, 1024), "f64"), normal(1024), normal(1024))
    crowded = inspection.with_knobs(op, {"team": 2, "per_sm": 4, "packs": 1})
    assert "in teams" in inspection.call_pass(crowded, *map(device.put, inputs)).plan.steps[-1].schedule
    Verifier(op, inputs, {}, device.put, device.get).check_call(crowded)


@pytest.mark.parametrize("width, saves", [(24, False), (256, True)])
def test_short_rows_save_no_statistics(device, width, saves):
    inputs = normal((70, width), "bf16"), normal(width, "bf16"), normal(width, "bf16")
    forward, _ = inspection.vjp_passes(load(LAYER_NORM), *map(device.put, inputs))
    assert any(name.startswith("saved.") for name in forward.job.program.stores) == saves
    check(device, LAYER_NORM, *inputs)


@cases("lay_out", [data.dense, data.channels_last])
def test_a_gradient_that_is_read_back_in_place_of_its_inputs(device, lay_out):
    op = normgen.loads(
        """op add_relu(x: [N, C, ...], r: [N, C, ...], w: [C]) -> y {
            y = relu((x - mean(x, N, ...)) * rsqrt(var(x, N, ...)) * w + r)
        }"""
    ).add_relu
    inputs = *(lay_out(normal((9, 16, 48, 48), "f16")) for _ in range(2)), normal(16)
    pinned = inspection.with_knobs(op, backward={"plain": 1, "pinned": 1, "fill": 300, "solo": 0})
    *_, kernel = inspection.vjp_passes(pinned, *map(device.put, inputs))[1].plan.kernels
    assert re.search(r"load<.*\(dr_ptr", kernel.source)
    Verifier(op, inputs, {}, device.put, device.get).check_vjp(pinned)


def test_nothing_is_read_back_where_a_group_is_one_element(device):
    spec = """op both(x: [B, C], w: [B, C]) -> (y, z) {
        z = x * w
        y = z / (sqrt(sum(z * z, C)) + 1)
    }"""
    check(device, spec, normal((300, 1)), normal((300, 1)))


def test_a_sum_over_part_of_a_group_whose_pieces_lie_side_by_side(device):
    spec = """op shares(x: [(G K), A], G = 3) -> (total: [(G K)], y: [(G K), A]) {
        y = x / (l2(x, A, G) + 0.5)
        total = sum(y, A)
    }"""
    check(device, spec, normal((300, 5), "bf16"))


def test_a_team_whose_states_need_most_of_an_sm_s_shared_memory(device):
    spec = """op twice(x: [A, B]) -> y {
        u = exp((x - mean(x, B)) * rsqrt(var(x, B)))
        y = (u - mean(u, B)) * rsqrt(var(u, B))
    }"""
    op = load(spec)
    verifier = Verifier(op, [normal((3, 5000), "f64")], {}, device.put, device.get)
    verifier.check_call(inspection.with_knobs(op, {"team_family": 1}))


@cases("pinned, fill", [(0, 300), (1, 300)], [0, 1], [100, 150, 300])
def test_three_sweeps_over_a_group_that_is_held_in_part(device, pinned, fill):
    op = normgen.loads(
        "op softmax(x: [..., D]) -> y { e = exp(x - detach(max(x, D))); y = e / sum(e, D) }"
    ).softmax
    knobs = {"team_family": 1, "pinned": pinned, "fill": fill, "solo": 0}
    verifier = Verifier(op, [normal((7, 200_000))], {}, device.put, device.get)
    verifier.check_vjp(inspection.with_knobs(op, knobs, knobs))


SWEPT = {
    "rows": lambda: (LAYER_NORM, [normal((70, 1536), "bf16"), normal(1536), normal(1536)], {}),
    "odd rows": lambda: (LAYER_NORM, [normal((70, 333), "f16"), normal(333), normal(333)], {}),
    "long rows": lambda: (RMS_NORM, [normal((5, 32768), "bf16"), normal(32768)], {}),
    "groups": lambda: (GROUP_NORM, [normal((2, 20, 64, 64), "bf16"), normal(20), normal(20)], {"groups": 2}),
    "columns": lambda: (
        GROUP_NORM,
        [data.channels_last(normal((2, 80, 40, 40), "bf16")), normal(80), normal(80)],
        {"groups": 8},
    ),
    "table": lambda: (GATHER_LAST, [normal((70, 512)), indices((70, 1024), 512)], {}),
}


@cases("name, every", [("rows", 18)], SWEPT, [2])
def test_the_tuner_s_candidates_are_right(device, name, every):
    spec, inputs, keywords = SWEPT[name]()
    op = load(spec)
    forward, backward = inspection.vjp_passes(op, *map(device.put, inputs), **keywords)
    verifier = Verifier(op, inputs, keywords, device.put, device.get)
    assert len(forward.candidates) > 1 and len(backward.candidates) > 1
    for knobs in forward.candidates[1::every]:
        verifier.check_vjp(inspection.with_knobs(op, forward=knobs))
    for knobs in backward.candidates[1::every]:
        verifier.check_vjp(inspection.with_knobs(op, backward=knobs))


def test_a_saved_statistic_is_not_read_before_it_is_written(device):
    """In a formula that is cut into bands, a later band reads it where backward will."""
    rounds = "\n".join(f"v{n + 1} = v{n} - mean(v{n}, D) * 0.5" for n in range(13))
    spec = f"""op deep(v0: [N, D], z: [E]) -> y {{
        s = sum(z * z, E)
        {rounds}
        y = v13 * (s * rsqrt(mean(v13 * v13, D)))
    }}"""
    check(device, spec, normal((6, 256)), normal(100))
