"""Sharded calls with threads for ranks: on the reference evaluator, and as kernels."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import normgen
from normgen import std
from normgen.ir.nodes import Load
from normgen.ir.sizes import SizeFault, SizeRules
from normgen.passes.shard.partition import partition
from normgen.runtime.inspection import programs_of
from tests.constructs import OPS
from tests.kernels.harness import cases
from tests.passes.helpers import SIZES
from tests.sharded.cases import CASES, LOCAL_GRADIENTS, Sharded
from tests.sharded.threads import Host, ThreadGroup, World, train

ALWAYS_AS_KERNELS = (
    "batch_norm_constant",
    "batch_norm_first_empty",
    "rms_norm_tensor_parallel",
    "size_and_index",
    "segments_across_ranks",
)


def check(name, host):
    case = CASES[name]
    results = train(case, World(2, host))
    case.check(results)
    if name in LOCAL_GRADIENTS:
        case.check_local_gradient("weight", results)
        case.check_local_gradient("bias", results)
    if name == "batch_norm_constant":
        for of in results:
            assert np.all(of["y"] == case.arrays["bias"][:, None])


@pytest.mark.parametrize("name", CASES)
def test_the_evaluator_matches_the_unsharded_op(name):
    check(name, Host)


@pytest.mark.parametrize(
    "name",
    [name if name in ALWAYS_AS_KERNELS else pytest.param(name, marks=pytest.mark.thorough) for name in CASES],
)
def test_kernels_match_the_unsharded_op(device, name):
    check(name, device)


@pytest.mark.parametrize("name", ["batch_norm_first_empty", "statistics_as_outputs"])
def test_what_ranks_have_in_common_is_only_copied_by_kernels_that_differ(name):
    """An empty shard's kernel may fuse another multiply-add than a full one's."""
    case = CASES[name]
    last = partition(case.case.forward, case.axis, SizeRules()).last
    values = [value for name, value in last.stores.items() if case.axis not in last.tensors[name].axes]
    assert values and all(isinstance(value, Load) for value in values)


@pytest.mark.parametrize("shards", [(9,), (1, 0, 5, 0, 3)])
@pytest.mark.parametrize(
    "name", ["batch_norm_far_from_zero", "softmax", "statistics_as_outputs", "dropout_by_rows"]
)
def test_any_number_of_ranks(name, shards):
    case = replace(CASES[name], shards=shards)
    case.check(train(case, World(len(shards), Host)))


# The axes that cannot be sharded, besides those that an op names in a position such as `[A = i]`.
REFUSED = {
    "local_response_norm": {"K"},
    "pooled": {"K"},
    "top": {"K"},
    "topk_router": {"K"},
    "running": {"T"},
    "products": {"T"},
    "recurrent": {"T"},
    "grouped": {"K"},
    "pcen": {"T"},
    "store": {"T"},
    "exchange": {"T"},
    "qk_norm_rotary_kv_write": {"T"},
    **{name: {"T", "B"} for name in dir(std) if name.endswith("_tiled")},
}
EVERY_OP = {name: getattr(std, name) for name in dir(std) if "gather" not in name and "select" not in name}
EVERY_OP |= {name: OPS[name] for name in OPS if name != "unpack"}


def sizes_within(rules):
    """The first sizes that meet the rules."""
    free = sorted(rules.axes - rules.derived.keys())
    for chosen in product([2, 4, 6], repeat=len(free)):
        extents = {axis: (size,) for axis, size in zip(free, chosen, strict=True)}
        with suppress(SizeFault):
            rules.apply(extents)
            return {axis: size for axis, (size,) in extents.items()}
    raise AssertionError(rules)


@cases("name", list(EVERY_OP)[1::3], EVERY_OP)
def test_every_axis_of_the_library_can_be_sharded_or_is_refused_by_name(name):
    spec = EVERY_OP[name].__doc__
    op = programs_of(EVERY_OP[name]).op
    axes, ruled = op.axes, op.sizes.axes
    sizes = {axis: 2 for axis in axes if axis not in SIZES} | {"E": 5} | sizes_within(op.sizes)
    sizes |= {"K": 4} if "f4e2m1" in spec else {}
    sizes |= {"S": 512} if name.endswith("_tiled") else {}
    placed = re.findall(r"(?:\[|, )(\w+) = ", spec.partition("{")[2])
    for axis in axes:
        shards = (1, 1) if axis == "P" else (3, 1)
        if axis in ruled:
            shards = (sizes[axis] - 1, 1)
        case = Sharded(spec, axis, shards, sizes)
        if axis in placed or axis in ruled or axis in REFUSED.get(name, ()):
            with pytest.raises(normgen.CallError, match=f"`{axis}` cannot be sharded, because"):
                train(case, World(2, Host))
        else:
            case.check(train(case, World(2, Host)))


@pytest.mark.parametrize(
    ("name", "exchanges"),
    [("batch_norm_unequal", 2), ("rms_norm_tensor_parallel", 2), ("dropout_by_columns", 3)],
)
def test_a_round_of_reductions_is_one_exchange(name, exchanges):
    world = World(2, Host)
    train(CASES[name], world)
    assert world.exchanges == exchanges


def test_an_axis_that_nothing_crosses_needs_no_exchange():
    case, world = replace(CASES["rms_norm_tensor_parallel"], axis="...", sizes={"D": 8}), World(2, Host)
    case.check(train(case, world))
    assert world.exchanges == 0


def test_in_place(device):
    case = CASES["rms_norm_tensor_parallel"]
    apart = train(case, World(2, device))

    def work(group):
        x, weight = map(device.put, case.inputs(group.rank).values())
        assert case.op(x, weight, out=x, sharded={"D": group}) is x
        return device.get(x)

    for in_place, of in zip(World(2, device).run(work), apart, strict=True):
        np.testing.assert_allclose(in_place, of["y"], rtol=1e-6)


def test_accumulators_stay_local():
    case = CASES["batch_norm_unequal"]
    plain = train(case, World(2, Host))

    def work(group):
        _, pullback = case.op.vjp(**case.inputs(group.rank), sharded={"N": group})
        total = np.full(5, 100 * group.rank + 1, np.float32)
        return pullback(*case.cotangents(group.rank), accumulate={"bias": total}).bias

    for rank, total in enumerate(World(2, Host).run(work)):
        np.testing.assert_allclose(total, plain[rank]["d.bias"] + 100 * rank + 1, rtol=1e-6)


def test_a_nan_on_one_rank_reaches_its_channel_on_all():
    case = CASES["batch_norm_unequal"]

    def work(group):
        inputs = case.inputs(group.rank)
        inputs["x"][0, 0, 0] = np.nan if group.rank else 0
        return case.op(**inputs, sharded={"N": group})

    for y in World(2, Host).run(work):
        assert np.isnan(y[:, 0]).all() and np.isfinite(y[:, 1:]).all()


def test_sizes_and_positions_are_exact_beyond_f32():
    op = normgen.loads("op f(x: [N]) -> y: i64[N] { y = index(N) * 2 + size(N) }").f
    before = 2**40 + 1

    class AfterAHugeShard(ThreadGroup):
        def add_up(self, table):
            table[:, 0] += table[1, 0] - 2 + before  # this rank's header, with another size

    y = op(np.zeros(2, np.float32), sharded={"N": AfterAHugeShard(World(2, Host), 1)})
    assert y.tolist() == [3 * before + 2, 3 * before + 4]


DIFFERENT_CALLS = {
    "op": lambda rank: ((std.rms_norm, std.gemma_rms_norm)[rank], np.ones((4, 8), np.float32), {}),
    "size": lambda rank: (std.rms_norm, np.ones((4 - rank, 8), np.float32), {}),
    "shape": lambda rank: (std.rms_norm, np.ones((2 + rank, 3 - rank, 8), np.float32), {}),
    "dtype": lambda rank: (std.rms_norm, np.ones((4, 8), (np.float32, np.float16)[rank]), {}),
    "keyword": lambda rank: (std.rms_norm, np.ones((4, 8), np.float32), {"eps": 0.1 + rank}),
}


@pytest.mark.parametrize("other", DIFFERENT_CALLS)
def test_ranks_that_make_different_calls_raise(device, other):
    for host in Host, device:

        def work(group, host=host):
            op, x, keywords = DIFFERENT_CALLS[other](group.rank)
            op(host.put(x), **keywords, sharded={"D": group})

        with pytest.raises(normgen.CallError, match="the ranks made different sharded calls"):
            World(2, host).run(work)
            normgen.synchronize()


def test_integer_reductions_are_exact_across_ranks():
    op = normgen.loads(
        "op f(i: int[N]) -> (total: i64[], top: i64[]) { total = sum(i, N); top = max(i, N) }"
    ).f
    found = World(2, Host).run(lambda group: op(np.array([2**53 + group.rank]), sharded={"N": group}))
    assert found == [(2**54 + 1, 2**53 + 1)] * 2


def test_a_mean_of_huge_shards():
    op, x = normgen.loads("op f(x: [N]) -> m: [] { m = mean(x, N) }").f, np.full(9, 3e38, np.float32)
    np.testing.assert_allclose(World(2, Host).run(lambda group: op(x, sharded={"N": group})), 3e38, rtol=1e-6)


X, WEIGHT = np.ones((4, 8), np.float32), np.ones(8, np.float32)
REFUSALS = {
    "must be a dict": lambda group: std.rms_norm(X, sharded=group),
    "names 'd', but the axes are ..., D": lambda group: std.rms_norm(X, sharded={"d": group}),
    "names 2 axes": lambda group: std.rms_norm(X, sharded={"D": group, "...": group}),
    "pass a process group": lambda group: std.rms_norm(X, sharded={"D": None}),
    "one name is one size": lambda group: std.rms_norm(X, WEIGHT[:3], sharded={"D": group}),
    "overlaps": lambda group: std.rms_norm(X[:3], out=X[1:], sharded={"D": group}),
    "did you mean `sharded`": lambda group: std.rms_norm(X, shard={"D": group}),
    "gathers along it": lambda group: std.embedding(X, np.zeros(2, int), sharded={"V": group}),
    "nothing gives the size of `K`": lambda group: std.group_norm(
        X[:, :0], groups=0, sharded={"groups": group}
    ),
    "must have": lambda group: std.rms_norm.vjp(X, sharded={"...": group})[1](X[:2]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_arguments_are_refused_before_any_exchange(message):
    world = World(1, Host)
    with pytest.raises(normgen.CallError, match=message):
        world.run(REFUSALS[message])
    assert world.exchanges == 0
    assert np.all(X == 1)
