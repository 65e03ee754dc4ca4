"""Random ops, shapes, dtypes and strides, each on one of its plans.

NORMGEN_FUZZ_CASES=n runs n seeds, from NORMGEN_FUZZ_START on; without a GPU, add --thorough.
"""

import os
import random

import pytest

import normgen
from benchmarks.rows.random_formulas import random_rows
from normgen.runtime.inspection import with_knobs
from normgen.schedule.costs import kernel
from normgen.schedule.loop_ir import stage
from normgen.schedule.lowering import chains, patches, scatter
from normgen.schedule.lowering.context import LoweringOption
from normgen.tools.verification import Verifier
from tests.kernels import data
from tests.kernels.harness import cases, insist
from tests.kernels.random_constructs import random_case_with_parts, random_full_case
from tests.kernels.random_ops import random_case
from tests.kernels.random_segments import random_case_of_segments
from tests.kernels.random_windows import random_window_case

FIRST = int(os.environ.get("NORMGEN_FUZZ_START", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("NORMGEN_FUZZ_CASES", 24)))


def check_some_plan(
    device, monkeypatch, seed, op, inputs, keywords, lay_dy=data.unchanged, options=LoweringOption
):
    """At these sizes the cheapest is mostly the plainest, so the others have to be asked for."""
    choose = random.Random(seed)
    insist(monkeypatch, choose.choice([*options]))
    knobs = choose.choice([{}, {}, {"plain": 1}, *({"rank": rank} for rank in (1, 2, 3, 5, 8))])
    check_plan(device, op, inputs, keywords, lay_dy, knobs | {"branched": int(choose.random() < 0.9)})


def check_plan(device, op, inputs, keywords, lay_dy, knobs):
    verifier, op = Verifier(op, inputs, keywords, device.put, device.get), with_knobs(op, knobs, knobs)
    verifier.cotangents = {name: lay_dy(dy) for name, dy in verifier.cotangents.items()}
    verifier.check_call(op)
    verifier.check_vjp(op)


@cases("seed", SEEDS[:4], SEEDS)
@pytest.mark.parametrize(
    "make", [random_case, random_full_case, random_case_with_parts, random_case_of_segments]
)
def test_a_random_op(device, monkeypatch, make, seed):
    case = make(seed)
    try:
        op = normgen.loads(case.spec).fuzzed
        check_some_plan(device, monkeypatch, seed, op, case.inputs, case.keywords, case.lay_dy)
    except Exception as error:
        error.add_note(str(case))
        raise


@cases("seed", [*SEEDS[:4], 148, 176, 189], SEEDS)
def test_a_random_window(device, monkeypatch, seed):
    case = random_window_case(seed)
    print(case)
    options = LoweringOption.RANGES | LoweringOption.SEPARATED | LoweringOption.STRIPS | LoweringOption.TAPS
    op = normgen.loads(case.spec).fuzzed
    check_some_plan(device, monkeypatch, seed, op, case.inputs, case.keywords, options=options)


def check_with(device, monkeypatch, case, option):
    print(case)
    insist(monkeypatch, option)
    op = normgen.loads(case.spec).fuzzed
    check_plan(device, op, case.inputs, case.keywords, case.lay_dy, {"branched": 1})


@cases("seed", SEEDS[:2], SEEDS[: len(SEEDS) // 4])
@pytest.mark.parametrize("make", [random_case, random_full_case])
def test_a_random_op_whose_scatters_all_count_as_sparse(device, monkeypatch, make, seed):
    for module in chains, patches:
        monkeypatch.setattr(module, "_SPARSE", 0)
    check_with(device, monkeypatch, make(seed), LoweringOption.PATCHED)


@cases("seed", SEEDS[:2], SEEDS[: len(SEEDS) // 4])
@pytest.mark.parametrize("make", [random_case, random_full_case])
def test_a_random_op_whose_scatters_all_count_as_crowded(device, monkeypatch, make, seed):
    monkeypatch.setattr(scatter, "LONGEST_QUEUE", 0)
    monkeypatch.setattr(stage, "FEWEST_IN_RUNS", 0)
    monkeypatch.setattr(stage, "SHORTEST_RUN_ROW", 2)
    monkeypatch.setattr(kernel, "UNKNOWN_RUNS", 100)
    check_with(device, monkeypatch, make(seed), LoweringOption.SPARSE)


def test_a_loop_over_buckets_is_left_to_stages_that_have_their_destinations(device, monkeypatch):
    """Here the sum over a window is one that lacks them."""
    check_with(device, monkeypatch, random_full_case(1188), LoweringOption.BUCKETS)


def test_sorted_segments_in_slices_whose_nodes_read_no_bounds(device, monkeypatch):
    check_with(device, monkeypatch, random_case_with_parts(884), LoweringOption.HOISTED)


def test_a_maximum_shares_no_state_with_a_sum_that_waits_for_it(device, monkeypatch):
    """Here the sum's weights come from segments, whose terms need the maximum."""
    case = random_case_of_segments(194)
    op, only = normgen.loads(case.spec).fuzzed, LoweringOption.RESCALED
    check_some_plan(device, monkeypatch, 0, op, case.inputs, case.keywords, options=only)


@cases("seed", SEEDS[:4], SEEDS[: len(SEEDS) // 2])
def test_a_random_formula_on_the_tensors_of_a_model(device, monkeypatch, seed):
    (row,) = random_rows(seed, 1, elements=(2**13, 2**16))
    inputs = [
        data.indices(array.shape, array.limit)
        if array.fill == "ids"
        else data.permuted(data.normal(array.shape, array.dtype), array.order or range(len(array.shape)))
        for array in row.inputs.values()
    ]
    try:
        check_some_plan(device, monkeypatch, seed, normgen.loads(row.spec).formula, inputs, {})
    except Exception as error:
        error.add_note(f"{row.spec}\n{row.inputs}")
        raise
