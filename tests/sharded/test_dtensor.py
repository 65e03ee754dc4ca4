"""DTensors, and higher derivatives of sharded calls, against the same call on one rank."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

import normgen
import normgen.torch
from normgen import std
from tests.derivatives.support import declaration, derivatives, example, like, tensors_for
from tests.sharded.processes import Launch, devices, exchange_on_the_host
from tests.std.cases import as_tuple

WHOLE = Replicate()
# The op, how its inputs are placed (others are replicated), where its first output is, and its exchanges.
PLACED = {
    "kept": ("add_rms_norm", {"x": Shard(1), "residual": Shard(1)}, Shard(1), 0),
    "reduced": ("layer_norm", {"x": Shard(2), "weight": Shard(0), "bias": Shard(0)}, Shard(2), 1),
    "placed unlike": ("add_layer_norm", {"x": Shard(0), "residual": Shard(2)}, Shard(0), 0),
    "state": ("batch_norm_relu", {"x": Shard(0)}, Shard(0), 1),
    "state that has to move": ("batch_norm", {"x": Shard(1)}, Shard(1), 0),
    "inside a group": ("instance_norm", {"x": Shard(3)}, Shard(3), 1),
    "a factor": ("group_norm", {"x": Shard(1)}, Shard(1), 0),
    "a mask": ("dropout_add_rms_norm", {"x": Shard(0)}, Shard(0), 1),
    "a mask inside a group": ("dropout_add_rms_norm", {"x": Shard(1)}, WHOLE, 0),
    "a replicated output": ("centred", {"x": Shard(0)}, Shard(0), 1),
    "a gathered axis": ("cross_entropy", {"logits": Shard(2)}, WHOLE, 0),
    "positions": ("embedding", {"ids": Shard(0)}, Shard(0), 0),
    "an indexed write": ("qk_norm_rotary_kv_write", {"k_cache": Shard(2), "v_cache": Shard(2)}, WHOLE, 0),
    "a partial sum": ("rms_norm", {"x": Partial()}, WHOLE, 0),
}


def _pair(device):
    """Of the default group, since PyTorch's caches outlive any other."""
    if device.type == "cuda":
        exchange_on_the_host()
    return DeviceMesh.from_group(dist.group.WORLD, device.type)


def _spread(tensor, mesh, placements):
    if placements == [Partial()]:
        return DTensor.from_local(tensor.detach() / mesh.size(), mesh, placements)
    return distribute_tensor(tensor.detach().clone(), mesh, placements, src_data_rank=None)


def _compare(name, placements, mesh, device, wrap=lambda op: op, order=2):
    """Returns the first output's placements, and the count of the forward pass's exchanges."""
    op, arrays, keywords = example(name)
    declared, plain, seen = declaration(op), tensors_for(op, arrays, device), []
    spread = [
        _spread(of, mesh, placements.get(each.name, [WHOLE] * mesh.ndim))
        for each, of in zip(declared.inputs, plain, strict=False)
    ]
    wrt = [
        at
        for at, of in enumerate(plain)
        if of.is_floating_point() and declared.inputs[at].name not in declared.updates
    ]

    def on_ranks(*_):
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            results = as_tuple(wrap(op)(*spread, **keywords))
        seen.extend([results[0].placements, all_reduce.call_count])
        return results

    def whole(tensors):
        return [each.full_tensor() if isinstance(each, DTensor) else each for each in tensors]

    expected = derivatives(
        lambda *_: as_tuple(op(*plain, **keywords)), [plain[at].requires_grad_() for at in wrt], order
    )
    leaves = [spread[at].requires_grad_() for at in wrt]
    found = [on_ranks()]
    for seed in range(order):
        weights = [_spread(each, mesh, [WHOLE] * mesh.ndim) for each in like(expected[seed], seed)]
        loss = sum((each.asinh() * weight).sum() for each, weight in zip(found[-1], weights, strict=True))
        gradients = torch.autograd.grad(loss, leaves, create_graph=seed + 1 < order, allow_unused=True)
        found.append(
            [leaf.detach() * 0 if of is None else of for leaf, of in zip(leaves, gradients, strict=True)]
        )
    found = list(map(whole, found))
    torch.testing.assert_close((found, whole(spread)), (expected, plain))
    return tuple(seen)


def placed(case, group, device, **options):
    name, placements, *_ = PLACED[case]
    mesh = _pair(device)
    return _compare(name, {tensor: [of] for tensor, of in placements.items()}, mesh, device, **options)


def compiled(group, device):
    def wrap(op):
        return torch.compile(
            lambda *inputs, **keywords: op(*inputs, **keywords), backend="aot_eager", fullgraph=True
        )

    return placed("reduced", group, device, wrap=wrap, order=1)[0]


def on_a_grid(_group, device):
    mesh = DeviceMesh(device.type, [[0, 1], [2, 3]])
    both = {
        "layer_norm": [Shard(1), Shard(2)],
        "batch_norm": [Shard(0), Shard(2)],
        "rms_norm": [Shard(1), Shard(1)],
    }
    return [_compare(name, {"x": placements}, mesh, device, order=1)[0] for name, placements in both.items()]


def sequence_parallel(group, device):
    torch.manual_seed(0)
    mesh, x = _pair(device), torch.randn(2, 6, 8, device=device)
    gradients = []
    normgen.torch.patch(patched := torch.nn.LayerNorm(8, device=device))
    for norm in (normgen.torch.LayerNorm(8, device=device), patched, torch.nn.LayerNorm(8, device=device)):
        y = parallelize_module(norm, mesh, SequenceParallel())(x.chunk(2, 1)[group.rank()])
        y.full_tensor().sin().sum().backward()
        gradients.append([y.full_tensor(), norm.weight.grad.full_tensor()])
    torch.testing.assert_close(gradients[:2], gradients[2:] * 2)
    return True


def overwritten(group, device):
    """Backward reads the stream and the weight, but neither `x` nor `y`."""
    mesh = _pair(device)
    for name in ("x", "y", "h", "weight"):
        x, weight = (
            _spread(torch.ones(4, 8, device=device)[at], mesh, [WHOLE]).requires_grad_() * 2
            for at in (..., 0)
        )
        y, h = std.add_rms_norm(x, x, weight)
        loss = y.sum()
        {"x": x, "y": y, "h": h, "weight": weight}[name].mul_(2)
        with pytest.raises(RuntimeError, match="inplace") if name in ("h", "weight") else nullcontext():
            loss.backward()
    return True


def refusals(group, device):
    mesh, ones = _pair(device), torch.ones(4, device=device)
    x = DTensor.from_local(ones, mesh)
    calls = {
        "plain tensor among DTensors": lambda: std.rms_norm(x, ones),
        "drop `sharded=`": lambda: std.rms_norm(x, sharded={"D": group}),
        "`out=` does not work with a DTensor": lambda: std.rms_norm(x, out=x),
    }
    for message, call in calls.items():
        with pytest.raises(normgen.CallError, match=message):
            call()
    return True


POOLED = "op pooled(x: [N, C], w: [C]) -> (y, m: [C]) { m = tanh(mean(x * w, N)); y = (x - m) * w }"


def with_a_penalty(group, device):
    """The loss is the sum of the ranks' losses. Each rank uses the common output in a way of its own."""
    torch.manual_seed(0)
    op, rows = normgen.loads(POOLED).pooled, [slice(0, 2), slice(2, 7)]
    x, w = (
        torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True) for shape in ((7, 4), 4)
    )

    def step(x, ranks, **sharded):
        y, m = op(x, w, **sharded)
        loss = y.sin().sum() + sum((m * (rank + 1)).cos().sum() for rank in ranks)
        (dx,) = torch.autograd.grad(loss, x, create_graph=True)
        tangent = torch.func.jvp(lambda x: op(x, w, **sharded)[0], (x,), (x.cos(),))[1]
        return *torch.autograd.grad(dx.square().sum(), (x, w)), tangent

    own = rows[group.rank()]
    (dx, dw, tangent), whole = step(x[own], [group.rank()], sharded={"N": group}), step(x, [0, 1])
    dist.all_reduce(dw, group=group)
    torch.testing.assert_close((dx, dw, tangent), (whole[0][own], whole[1], whole[2][own]))
    return True


CHECKS = [sequence_parallel, overwritten, refusals, with_a_penalty]
WORK = {case: partial(placed, case) for case in PLACED} | {
    each.__name__: each for each in (compiled, *CHECKS)
}


@pytest.fixture(scope="module", params=devices(__name__))
def launch(request, tmp_path_factory):
    return Launch(WORK, tmp_path_factory.mktemp("ranks"), request.param)


@pytest.mark.parametrize("case", PLACED)
def test_two_ranks_match_one_to_the_second_derivative(launch, case):
    *_, placement, exchanges = PLACED[case]
    assert launch[case] == [((placement,), exchanges)] * 2


def test_dtensors_compile_whole(launch):
    assert launch["compiled"] == [(Shard(2),)] * 2


@pytest.mark.parametrize("check", CHECKS)
def test_on_both_ranks(launch, check):
    assert launch[check.__name__] == [True, True]


@pytest.mark.thorough
def test_of_two_reduced_axes_one_is_collected(tmp_path):
    found = Launch({"grid": on_a_grid}, tmp_path, "cpu", ranks=4)["grid"]
    assert found == [[(Shard(1), Shard(2)), (Shard(0), WHOLE), (Shard(1), Shard(1))]] * 4
