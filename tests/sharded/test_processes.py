"""Sharded calls on tensors, between two processes."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normgen
from normgen import std
from normgen.adapters.torch.tensors import TORCH_DTYPE, Tensors
from normgen.ir.dtypes import DTYPE_OF_NUMPY
from tests.sharded.cases import CASES, LOCAL_GRADIENTS
from tests.sharded.processes import Launch, devices

NAMES = [
    "batch_norm_unequal",
    "batch_norm_first_empty",
    "batch_norm_last_empty",
    "batch_norm_all_empty",
    "batch_norm_constant",
    "rms_norm_tensor_parallel",
    "add_rms_norm_bf16",
    "dropout_by_rows",
]


def to_tensor(array, device):
    dtype = TORCH_DTYPE[DTYPE_OF_NUMPY[array.dtype]]
    return torch.from_numpy(array.astype(np.float64)).to(device, dtype)


def to_array(tensor):
    return Tensors().as_numpy(tensor.cpu()).copy()


def watched(function):
    def call(*inputs, **keywords):
        with FlopCounterMode(display=False):
            return function(*inputs, **keywords)

    return call


def compiled(function, backend="aot_eager"):
    def call(*inputs, **keywords):
        return function(*inputs, **keywords) * 1

    return torch.compile(call, backend=backend, fullgraph=True)


def checkpointed(function):
    return partial(checkpoint, function, use_reentrant=False)


def train(name, group, device, wrap=lambda op: op):
    case, rank = CASES[name], group.rank()
    op = case.case.op
    inputs = {
        name: to_tensor(array, device).requires_grad_(name in case.wrt)
        for name, array in case.inputs(rank).items()
    }
    outputs = wrap(case.op)(*inputs.values(), **case.keywords(rank), sharded={case.axis: group})
    outputs = outputs if len(op.outputs) > 1 else [outputs]
    torch.autograd.backward(outputs, [to_tensor(dy, device) for dy in case.cotangents(rank)])
    results = {declared.name: output for declared, output in zip(op.outputs, outputs, strict=True)}
    results |= {f"new.{name}": inputs[name] for name in op.updates}
    results |= {f"d.{name}": inputs[name].grad for name in case.wrt}
    return {name: to_array(tensor) for name, tensor in results.items()}


def against_pytorch(group, device):
    """Two steps on images that are channels-last on one rank only."""
    torch.manual_seed(0)
    own = slice(0, 5) if group.rank() else slice(5, 8)
    layout = torch.channels_last if group.rank() else torch.contiguous_format
    whole = torch.nn.BatchNorm2d(16, device=device, dtype=torch.float64)
    weight, bias = (of.detach().float().requires_grad_() for of in (whole.weight, whole.bias))
    mean, variance = whole.running_mean.float(), whole.running_var.float()
    for _ in range(2):
        images, dy = torch.randn(2, 8, 16, 7, 7, device=device)
        x, all_x = images[own].clone(memory_format=layout).requires_grad_(), images.double().requires_grad_()
        y = std.batch_norm_relu(x, weight, bias, mean, variance, sharded={"N": group})
        all_y = functional.relu(whole(all_x))
        y.backward(dy[own])
        all_y.backward(dy.double())
        assert y.is_contiguous(memory_format=layout)
        torch.testing.assert_close((y, x.grad), (all_y[own].float(), all_x.grad[own].float()))
    dist.all_reduce(weight.grad, group=group)
    right = whole.weight.grad, whole.running_mean, whole.running_var
    torch.testing.assert_close(
        (weight.grad, mean, variance), tuple(of.float() for of in right), rtol=1e-5, atol=1e-4
    )
    return to_array(variance)


def refusals(group, device):
    x, ids = torch.ones(4, 8, device=device), torch.zeros(2, dtype=torch.int64, device=device)
    calls = {
        "PyTorch tensors only": lambda: std.rms_norm(np.ones((4, 8)), sharded={"D": group}),
        "pass a process group": lambda: std.rms_norm(x, sharded={"D": dist.GroupMember.NON_GROUP_MEMBER}),
        "gathers along it": lambda: std.embedding(x, ids, sharded={"V": group}),
        "one name is one size": lambda: std.rms_norm(x, x[0, :3], sharded={"D": group}),
        "overlaps": lambda: std.rms_norm(x[:3], out=x[1:], sharded={"D": group}),
    }
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        for message, call in calls.items():
            with pytest.raises(normgen.CallError, match=message):
                call()
        refused = all_reduce.call_count
        std.rms_norm(x, sharded={"D": group})
    return refused, all_reduce.call_count


# PyTorch's other ways to reach an op, and a case for each.
ROUTES = {
    watched: "batch_norm_first_empty",
    compiled: "batch_norm_unequal",
    checkpointed: "rms_norm_tensor_parallel",
}
WORK = {
    **{name: partial(train, name) for name in NAMES},
    **{wrap.__name__: partial(train, name, wrap=wrap) for wrap, name in ROUTES.items()},
    "against_pytorch": against_pytorch,
    "refusals": refusals,
}


@pytest.fixture(scope="module", params=devices(__name__))
def launch(request, tmp_path_factory):
    return Launch(WORK, tmp_path_factory.mktemp("ranks"), request.param)


@pytest.mark.parametrize("name", NAMES)
def test_shards_match_the_unsharded_op(launch, name):
    CASES[name].check(launch[name])
    if name in LOCAL_GRADIENTS:
        CASES[name].check_local_gradient("weight", launch[name])


@pytest.mark.parametrize("wrap", ROUTES)
def test_other_routes_to_the_op(launch, wrap):
    CASES[ROUTES[wrap]].check(launch[wrap.__name__])


@pytest.mark.thorough
@pytest.mark.parametrize("place", devices("inductor"))
def test_the_route_through_inductor(tmp_path, place):
    name = "batch_norm_last_empty"
    work = partial(train, name, wrap=partial(compiled, backend="inductor"))
    CASES[name].check(Launch({name: work}, tmp_path, place)[name])


def test_ranks_with_other_layouts_match_pytorch_and_each_other(launch):
    np.testing.assert_array_equal(*launch["against_pytorch"])


def test_bad_arguments_are_refused_before_any_collective(launch):
    assert launch["refusals"] == [(0, 1), (0, 1)]


def test_ranks_exit_cleanly(launch):
    assert launch.statuses == [0, 0], launch.log
