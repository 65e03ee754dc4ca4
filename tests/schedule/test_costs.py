"""What plans cost, for formulas that the compiler has no reason to expect."""

from statistics import geometric_mean

import pytest

import normgen
from benchmarks.rows.library import LIBRARY_ROWS, kv_write
from benchmarks.rows.plans import plans_of
from benchmarks.rows.random_formulas import random_rows
from benchmarks.rows.users import FURTHER_ROWS, USER_ROWS
from normgen.ir.program import Role
from normgen.tools.builds import TRAINING_FORWARD
from tests.kernels.families import BOTH_NORMS
from tests.schedule.planning import jobs_of, planned, tensor


def only_op(spec):
    return normgen.loads(spec).f


def figures_by_cell(rows):
    return {(row.name, one): found.figures for row in rows for one, found in plans_of(row).items()}


def test_random_formulas_meet_no_cliff():
    rows = random_rows(seed=7, count=40)
    cells = figures_by_cell(rows)
    excess = {cell: figures.moved_bytes / figures.least_bytes for cell, figures in cells.items()}
    assert geometric_mean(excess.values()) < 1.3
    assert max(figures.launches for figures in cells.values()) <= 9
    for row in rows:
        # A scatter-add may zero, add to and read sums in f32.
        sums = 2 * row.inputs["table"].bytes if "table" in row.inputs else 0
        for figures in (cells[row.name, one] for one in row.passes):
            assert figures.moved_bytes <= 4 * figures.least_bytes + 3 * sums, row.name
            assert figures.workspace_bytes <= figures.least_bytes + sums, row.name


def test_the_formulas_of_users_need_little_workspace():
    for cell, figures in figures_by_cell(USER_ROWS + FURTHER_ROWS).items():
        assert figures.workspace_bytes <= figures.least_bytes, cell


@pytest.mark.parametrize("name", ["moe_combine", "moe_add_rms", "layer_mix", "mean_of_rows", "cross_entropy"])
def test_a_reduction_inside_another_stage_passes_no_memory(name):
    for row in (row for row in USER_ROWS + FURTHER_ROWS if row.name.startswith(name)):
        figures = plans_of(row)["fwd"].figures
        assert (figures.launches, figures.workspace_bytes) == (1, 0)
        assert figures.moved_bytes < 1.4 * figures.least_bytes


@pytest.mark.parametrize(
    "pick",
    [
        "x[D = index(D) - 1 else 0]",
        "x[D = index(D) + 2]",
        "x[D = 1 - index(D)]",
        "x[D = 1023 - index(D)]",
        "x[D = minimum(index(D) + 3, 1023)]",
        "x[D = where(index(D) < 512, index(D) + 512, index(D) - 512)]",
        "x[D = 2 * index(D) else 0]",
        "x[D = 7]",
        "x[D = label]",
        "x[D = index(D) + 1 else 0][T = index(T) - 1 else 0]",
    ],
)
def test_a_gather_whose_sources_can_be_told_has_a_gradient_without_atomics(pick):
    op = only_op(f"op f(x: [T, D], label: int[T]) -> y: [T, D] {{ y = x + {pick} }}")
    _, backward = planned(op, x=tensor(8192, 1024), label=tensor(8192, dtype="i64"))
    assert not any("scatter.cuh" in kernel.source for kernel in backward.plan.kernels)
    assert backward.workspace_bytes < 8192 * 1024 // 4


def test_gathers_along_two_axes_scatter_as_one():
    op = only_op("op f(x: [H, W, C], i: int[N], j: int[N]) -> y: [N, C] { y = x[H = i][W = j] }")
    x, ids = tensor(256, 256, 64, dtype="f32"), tensor(50_000, dtype="i64")
    forward, backward = planned(op, x=x, i=ids, j=ids)
    assert (len(forward.launches), forward.workspace_bytes) == (1, 0)
    assert backward.workspace_bytes <= x.bytes


@pytest.mark.parametrize("tokens", [1, 64, 8192])
@pytest.mark.parametrize("width", [64, 80, 96, 128, 256])
@pytest.mark.parametrize(
    "x, partner",
    [
        ("[T, H, (P F)], P = 2", "P = 1 - index(P)"),
        ("[T, H, (F P)], P = 2", "P = 1 - index(P)"),
        ("[T, H, F]", "F = size(F) - 1 - index(F)"),
    ],
)
def test_a_gather_within_a_short_row_runs_in_place(x, partner, width, tokens):
    op = only_op(f"op f(cos: [T, F], x: {x}) -> y: like(x) {{ y = x * cos + x[{partner}] }}")
    forward, _ = planned(
        op, cos=tensor(tokens, width // 2 if "P" in x else width), x=tensor(tokens, 8, width)
    )
    assert ("y", "x") in forward.plan.in_place


def test_gathered_rows_are_read_along_memory_where_no_other_tensor_has_their_axes():
    op = only_op("op f(table: [V, D], ids: int[T, K]) -> y: [T, K] { y = l2(table[V = ids], D) }")
    forward, _ = planned(op, table=tensor(30_000, 768), ids=tensor(200, 50, dtype="i64"))
    assert forward.families == ["row"] and "for all of" not in forward.launches[0].schedule


def test_the_backward_of_a_gated_norm_over_groups_of_a_row_is_one_sweep():
    op = only_op(
        "use std\nop f(x: [T, (G K)], z: [T, (G K)], w: [(G K)], G = 8) -> y { y = rms(x * silu(z), K) * w }"
    )
    _, backward = planned(op, x=tensor(4096, 7168), z=tensor(4096, 7168), w=tensor(7168))
    assert backward.families == ["row", "team"]


def test_a_statistic_of_gathered_rows_is_saved_in_rows():
    spec = "op f(table: [R, D], ids: int[T, K]) -> y: [T] { y = sum(tanh(l2(table[R = ids], K)), D) }"
    inputs = {"table": tensor(65536, 128), "ids": tensor(1024, 50, dtype="i64")}
    job = jobs_of(only_op(spec), inputs)[TRAINING_FORWARD]
    assert {saved.axes for saved in job.program.stored(Role.SAVED)} == {("T", "D")}


def test_stages_that_do_not_wait_for_each_other_share_a_launch():
    op = normgen.loads(BOTH_NORMS).both
    for direction in planned(op, q=tensor(16, 32, 128), k=tensor(16, 8, 128)):
        assert len(direction.launches) == 1


SERVING = ("silu_and_mul", "qk_norm", "rms_norm", "add_rms_norm", "topk_router", "moe_combine")


@pytest.mark.parametrize("row", [r for r in LIBRARY_ROWS if r.op.startswith(SERVING)], ids=lambda r: r.name)
def test_a_serving_op_is_one_launch(row):
    figures = plans_of(row)["fwd"].figures
    assert (figures.launches, figures.workspace_bytes) == (1, 0)


@pytest.mark.parametrize("shape", [(1, 8), (1, 256), (512, 160), (64, 384), (512, 4096)])
def test_a_router_is_one_launch(shape):
    forward, _ = planned(normgen.std.topk_router, logits=tensor(*shape))
    assert len(forward.launches) == 1


def test_a_long_row_of_blocks_is_one_launch():
    x = tensor(4096, 16384)
    forward, _ = planned(normgen.std.add_rms_norm_mxfp8, x=x, residual=x, weight=tensor(16384))
    assert len(forward.launches) == 1


def test_a_write_into_a_cache_moves_the_same_bytes_whatever_its_size():
    small, large = (plans_of(kv_write(8192, pages))["fwd"].figures for pages in (1536, 307_200))
    assert small.moved_bytes == large.moved_bytes


@pytest.mark.parametrize("row", [r for r in LIBRARY_ROWS if " in " in r.name], ids=lambda r: r.name)
def test_the_statistics_of_a_segment_are_read_as_vectors(row):
    for found in plans_of(row).values():
        assert not any("load_lane" in kernel.source for kernel in found.plan.kernels)
