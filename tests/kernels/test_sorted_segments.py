"""The branch of a plan that sorted ids take, and its fallback."""

from dataclasses import replace

import numpy as np
import pytest

import normgen
from normgen import frontend, pipeline
from normgen.codegen import kernel
from normgen.runtime.inspection import vjp_passes, with_knobs
from normgen.tools.verification import verify
from tests.kernels import data
from tests.kernels.harness import cases
from tests.schedule.planning import planned, tensor

NORM = """op norm(x: [N, C], ids: int[N], weight: [C], G: axis) -> y {
    y = (x - mean(x, N, G = ids)[G = ids]) * rsqrt(var(x, N, G = ids) + 1e-5)[G = ids] * weight
}"""
GROUP_NORM = """op norm(x: [N, (H K)], ids: int[N], weight: [(H K)], G: axis, H = 3) -> y {
    y = (x - mean(x, N, K, G = ids)[G = ids]) * rsqrt(var(x, N, K, G = ids) + 1e-5)[G = ids] * weight
}"""
SOFTMAX = """op soft(x: [N, C], ids: int[N], weight: [C], G: axis) -> (y, total: [G, C]) {
    w = exp(x * weight - detach(max(x * weight, N, G = ids))[G = ids])
    total = sum(w, N, G = ids)
    y = w / total[G = ids]
}"""
ATTENTION = """op attend(x: [N, (H D)], ids: int[N], weight: [(H D)], G: axis, H = 3) -> y: [G, (H D)] {
    s = sum(x * weight, D)
    w = exp(s - detach(max(s, N, G = ids))[G = ids])
    y = sum(w / sum(w, N, G = ids)[G = ids] * x, N, G = ids)
}"""
PLACES = """op places(x: [N, C], ids: int[N], weight: [C], G: axis) -> (y, count: i32[G], loss: [C]) {
    count = sum(1, N, G = ids)
    y = x * weight * (index(N) - min(index(N), N, G = ids)[G = ids]) + sum(x + ids, N, G = ids)[G = ids]
    loss = mean(y * y, N)
}"""
IGNORING = """op centre(x: [N, C], ids: int[N], weight: [C], G: axis) -> y {
    y = x * weight - mean(x, N, G = ids else skip)[G = ids else 0]
}"""
SPECS = {
    "norm": NORM,
    "group norm": GROUP_NORM,
    "softmax": SOFTMAX,
    "attention": ATTENTION,
    "places": PLACES,
}


def branched(spec, **knobs):
    (name,) = frontend.check(spec)
    knobs["branched"] = 1
    return with_knobs(getattr(normgen.loads(spec), name), knobs, knobs)


def of_lengths(lengths, dtype="i64"):
    return data.array(np.repeat(np.arange(len(lengths)), lengths), dtype)


def check(device, operator, ids, segments, width=24, dtype="f32", lay_out=data.unchanged):
    inputs = [lay_out(data.normal((len(ids), width), dtype)), lay_out(ids), data.normal(width, dtype)]
    verify(operator, inputs, {"G": segments}, device.put, device.get)


@pytest.fixture
def keep_only(monkeypatch):
    """Drops the launches of the other branch, so that a call is right only if it takes this one."""
    assemble = pipeline.assemble

    def keep(is_sorted):
        def without_other(*arguments):
            plan, other = assemble(*arguments), "if they are not" if is_sorted else "if they are"
            kept = [s for s in plan.steps if not s.schedule.endswith(other) or "clear<" in s.kernel.source]
            assert any("find_starts" in step.kernel.source for step in kept)
            if not is_sorted:  # a kernel that is kept to zero the workspace must do no more
                kept = [replace(s, kernel=_idle(s.kernel)) if s.schedule.endswith(other) else s for s in kept]
            return replace(plan, steps=tuple(kept))

        monkeypatch.setattr(pipeline, "assemble", without_other)

    return keep


def _idle(launched):
    return replace(launched, source=launched.source.replace("threadIdx) {", "threadIdx) { return;"))


UNEVEN = [0, 0, 31, 1, 0, 64, 17, 0, 0, 0, 2, 45, 33, 0]


@cases(
    "name, width, dtype",
    [
        *((name, 24, "f32") for name in SPECS),
        ("norm", 264, "bf16"),
        ("softmax", 1, "f32"),
        ("norm", 3, "f64"),
    ],
    [*SPECS],
    [3, 96, 600],
    ["bf16", "f32", "f64"],
)
def test_sorted_ids_take_their_branch(device, keep_only, name, width, dtype):
    keep_only(is_sorted=True)
    check(device, branched(SPECS[name]), of_lengths(np.minimum(UNEVEN, 40)), len(UNEVEN), width, dtype)


@cases(
    "name, down, held, lay_out",
    [("norm", 64, 1, data.flipped), ("attention", 1, 0, data.transposed), ("group norm", 2, 1, data.ragged)],
    [*SPECS],
    [1, 4, 64],
    [0, 1],
    [data.unchanged, data.transposed, data.flipped, data.every_second],
)
def test_other_owners_and_layouts(device, keep_only, name, down, held, lay_out):
    keep_only(is_sorted=True)
    operator, ids = (
        branched(SPECS[name], down=down, held=held),
        of_lengths([70, 150, 0, 3, 129], "i16"),
    )
    check(device, operator, ids, 5, lay_out=lay_out)


def _swapped(ids, place):
    ids[[place - 1, place]] = ids[[place, place - 1]]
    return ids


OTHER_IDS = {
    "shuffled": lambda: (data.indices(300, 9), 9),
    "out of order between two warps": lambda: (_swapped(of_lengths([32] * 3), 32), 3),
    "out of order between two blocks": lambda: (_swapped(of_lengths([64] * 17), 1024), 17),
    "out of order at the end": lambda: (_swapped(of_lengths([9, 9, 1]), 18), 3),
    "skewed": lambda: (of_lengths([5] * 200 + [5000] + [5] * 200), 401),
    "with a long gap": lambda: (of_lengths([40] + [0] * 1100 + [40]), 1102),
}


@pytest.mark.parametrize("kind", OTHER_IDS)
def test_other_ids_take_the_fallback(device, keep_only, kind):
    keep_only(is_sorted=False)
    check(device, branched(NORM), *OTHER_IDS[kind](), width=4)


def test_many_empty_segments_at_both_ends(device, keep_only):
    keep_only(is_sorted=True)
    check(device, branched(SOFTMAX), of_lengths([0] * 1500 + [3, 2] * 9), 3000, width=1)


@pytest.mark.parametrize("place, bad", [(0, -1), (-1, 6), (-1, 2**32 + 5), (20, 2**32 + 2), (20, -(2**63))])
def test_an_id_out_of_range_is_ignored_or_reported(device, place, bad):
    ids = of_lengths([8] * 6)
    ids[place] = bad
    check(device, branched(IGNORING), ids, 6)
    with pytest.raises(normgen.BadIndex, match=str(bad)):
        branched(NORM)(*map(device.put, (data.normal((48, 8)), ids, data.normal(8))), G=6)
        normgen.synchronize()


def test_what_only_an_empty_segment_would_gather_is_not_reported(device, keep_only):
    keep_only(is_sorted=True)
    spec = """op typed(x: [N, C], ids: int[N], kinds: int[G], scales: [K, C], short: [S, C]) -> y {
        y = (x - mean(x, N, G = ids)[G = ids]) * scales[K = kinds[G = ids]] * short[S = ids]
    }"""
    kinds, tables = data.array([1, -1, 0, 7], "i32"), [data.normal((2, 8)), data.normal((3, 8))]
    inputs = [data.normal((30, 8)), of_lengths([12, 0, 18, 0]), kinds, *tables]
    verify(branched(spec), inputs, {}, device.put, device.get)


@pytest.mark.parametrize("sizes", ["M: axis = size(N)", "M: axis = 11, N = 11"])
def test_edges_that_gather_their_nodes(device, keep_only, sizes):
    keep_only(is_sorted=True)
    spec = f"""op edges(a: [N, H], b: [N, H], src: int[E], dst: int[E], {sizes}) -> y: [E, H] {{
        w = exp(a[N = src] * b[N = dst])
        y = w / sum(w, E, M = dst)[M = dst]
    }}"""
    ids = [data.indices(90, 11), np.sort(data.indices(90, 11))]
    verify(branched(spec), [data.normal((11, 4)), data.normal((11, 4)), *ids], {}, device.put, device.get)


@pytest.mark.parametrize(
    "formula, keywords",
    [
        ("cumsum(x, N) - mean(x, N, G = ids)[G = ids]", {}),
        ("x[N = index(N) - 1 else 0] - mean(x, N, G = ids)[G = ids]", {}),
        ("x * var(x, N) - mean(x, N, G = ids)[G = ids]", {}),
        ("x - mean(x, N, G = ids)[G = ids]", {"deterministic": True}),
    ],
)
def test_an_op_that_needs_the_rows_in_one_piece_has_no_branch(device, formula, keywords):
    operator = branched(f"op f(x: [N, C], ids: int[N], G: axis) -> y {{ y = {formula} }}")
    inputs = map(device.put, (data.normal((40, 8)), of_lengths([10] * 4)))
    forward, _ = vjp_passes(operator, *inputs, G=4, **keywords)
    assert not any("find_starts" in each.source for each in forward.plan.kernels)


def test_a_grid_that_is_smaller_than_the_work(device, keep_only, monkeypatch):
    keep_only(is_sorted=True)
    monkeypatch.setattr(kernel, "MOST_BLOCKS", 3)
    check(device, branched(NORM, block=32), np.sort(data.indices(400, 61)), 61)


@pytest.mark.parametrize("order", [np.sort, data.unchanged])
def test_a_call_in_place(device, order):
    x, *others = map(device.put, (data.normal((300, 24)), order(data.indices(300, 9)), data.normal(24)))
    operator = branched(NORM)
    wanted = device.get(operator(x, *others, G=9))
    operator(x, *others, G=9, out=x)
    np.testing.assert_allclose(device.get(x), wanted, atol=1e-5)


@pytest.mark.parametrize("rows, wanted", [(1 << 18, True), (1 << 10, False)])
def test_only_a_large_call_has_a_branch(rows, wanted):
    operator = normgen.loads(NORM.replace("G: axis", f"G: axis = {rows // 64}")).norm
    inputs = {"x": tensor(rows, 256), "ids": tensor(rows, dtype="i64"), "weight": tensor(256)}
    for found in planned(operator, **inputs):
        assert ("owners" in found.families) == wanted


BATCHED = """op batched(x: [B, N, C], ids: int[B, N], shift: [G, C], weight: [C]) -> (y, top: [B, G, C]) {
    top = max(x + index(N), N, G = ids)
    rstd = rsqrt(var(x, N, G = ids) + 1e-5)
    y = (x - mean(x, N, G = ids)[G = ids]) * rstd[G = ids] * weight + shift[G = ids]
}"""


@pytest.mark.parametrize(
    "lengths, lay_out, is_sorted",
    [
        ([[9, 0, 21, 0], [0, 0, 0, 30], [30, 0, 0, 0], [7, 8, 9, 6]], data.unchanged, True),
        ([[9, 21, 0], [0, 14, 16]], data.transposed, True),
        ([[9, 0, 21]], data.unchanged, True),
        ([[9, 0, 21], [5, 5, 20]], lambda array: array[..., ::-1], False),
    ],
)
def test_a_batch_of_ids(device, keep_only, lengths, lay_out, is_sorted):
    keep_only(is_sorted)
    ids = lay_out(np.stack([*map(of_lengths, lengths)]))
    inputs = [lay_out(data.normal((*ids.shape, 8))), ids, data.normal((len(lengths[0]), 8)), data.normal(8)]
    verify(branched(BATCHED), inputs, {}, device.put, device.get)


def test_an_id_out_of_range_does_not_pass_for_one_of_the_next_in_the_batch(device):
    ids = data.array([[0, 0, 1, 2], [0, 0, 1, 1]], "i64")
    with pytest.raises(normgen.BadIndex):
        branched(BATCHED)(
            *map(device.put, (data.normal((2, 4, 8)), ids, data.normal((2, 8)), data.normal(8)))
        )
        normgen.synchronize()


def test_the_spelling_of_traced_code_takes_one_kernel(device, keep_only):
    keep_only(is_sorted=True)
    spec = """op soft(x: [N, C], ids: int[N], K: axis = 5, P: axis = 5) -> y {
        top = where(sum(1, N, K = ids) > 0, max(detach(x), N, K = ids), 0.0)
        w = exp(x - top[K = where(ids < 0, ids + size(K), ids)])
        y = w / (sum(w, N, P = ids) + 1e-16)[P = where(ids < 0, ids + size(P), ids)]
    }"""
    operator, inputs = branched(spec), [data.normal((40, 8)), of_lengths([9, 0, 21, 4, 6])]
    verify(operator, inputs, {}, device.put, device.get)
    for found in vjp_passes(operator, *map(device.put, inputs)):
        assert sum(step.schedule.endswith("if they are") for step in found.plan.steps) == 1


def test_rows_that_are_joined_with_their_segment_s_maximum(device, keep_only):
    keep_only(is_sorted=True)
    spec = """op pillars(x: [N, C], ids: int[N], G: axis) -> y: [N, W] {
        y = concat(x, max(x, N, G = ids)[G = ids], W = C + C)
    }"""
    verify(
        branched(spec), [data.normal((40, 8)), of_lengths([9, 0, 21, 10])], {"G": 4}, device.put, device.get
    )
