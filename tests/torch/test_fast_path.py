"""On tensors too the fast path fires, and does just what the checks in full would."""

import copy
import pickle
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normgen
import normgen.torch
from normgen import std
from tests.kernels.harness import cases
from tests.runtime import warm_and_cold
from tests.runtime.warm_and_cold import CHOICES, arguments, fresh_memory, views_of
from tests.torch.helpers import leaves


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


KINDS = {
    "plain": lambda tensor: tensor,
    "leaf": lambda tensor: tensor.requires_grad_(),
    "parameter": torch.nn.Parameter,
    "tracked": lambda tensor: tensor.requires_grad_() + 0,
    "negated": torch._neg_view,
    "meta": lambda tensor: tensor.to("meta"),
    "numpy": lambda tensor: tensor.cpu().numpy(),
}
MORE = {
    "s": [*CHOICES["s"], torch.tensor(0.0)],
    "out_dtype": [*CHOICES["out_dtype"], torch.float32, torch.float16],
    "mode": [nullcontext, torch.no_grad, deterministic, lambda: FlopCounterMode(display=False)],
    "kind of x": ["leaf", "plain", "parameter", "tracked", "negated"],
    "kind of w": list(KINDS),
    "kind of level": ["plain", "leaf", "tracked"],
}


@cases("seed", [0], range(2))
def test_any_sequence_of_calls_gives_warm_what_it_gives_cold(best, seed):
    def outcome(op, step):
        host, made = fresh_memory(), []
        memory, views = torch.tensor(host, device=best), views_of(host)

        def view(name):
            like = torch.from_numpy(views[name])
            offset = (like.data_ptr() - host.ctypes.data) // like.itemsize
            tensor = memory.view(like.dtype).as_strided(like.shape, like.stride(), offset).data
            made.append(KINDS[step.get(f"kind of {name}", "plain")](tensor))
            return made[-1]

        inputs, keywords = arguments(step, view)
        with step["mode"]():
            try:
                results = op(*inputs, **keywords)
            except RuntimeError as error:  # PyTorch's own, for a copy into place
                return str(error)
        tensors = [tensor for tensor in made if torch.is_tensor(tensor)]
        if results[0].grad_fn:
            results += torch.autograd.grad(results[0].sum(), [each for each in tensors if each.requires_grad])
        seen = [
            (each.dtype, each.stride(), each.requires_grad, str(each.tolist())) for each in (*results, memory)
        ]
        return seen, [tensor._version for tensor in tensors]

    warm_and_cold.assert_warm_is_cold(seed, 500, CHOICES | MORE, outcome)


@pytest.mark.parametrize("training", [True, False])
def test_the_modules_take_the_fast_path_forward_and_backward(where, full_checks, training):
    ours = normgen.torch
    norms = ours.BatchNorm1d(4), ours.GroupNorm(2, 4), ours.LayerNorm(16), ours.RMSNorm(16)
    model = torch.nn.Sequential(*norms).to(where).train(training)
    for _ in range(2):
        full_checks.clear()
        model(*leaves(where, (3, 4, 16))).sum().backward()
    assert not full_checks


def test_a_new_seed_and_the_same_tensor_twice_take_the_fast_path(where, full_checks):
    x, results = torch.ones(4, 16, device=where), []
    for seed in range(3):
        full_checks.clear()
        results.append(std.dropout_add_rms_norm(x, x, seed=seed, p=0.5)[1])
    assert not full_checks and not torch.equal(results[1], results[2])


def test_a_compiled_graph_takes_the_fast_path(best, full_checks):
    compiled = torch.compile(lambda x: std.layer_norm(x), backend="aot_eager", fullgraph=True)
    for _ in range(3):  # PyTorch watches the first run with a mode
        full_checks.clear()
        compiled(*leaves(best, (3, 16))).sum().backward()
    assert not full_checks


def test_eager_calls_of_new_shapes_do_not_recompile_a_graph(best):
    compiled, x = torch.compile(lambda x: std.rms_norm(x), backend="eager"), torch.ones(3, 16, device=best)
    compiled(x)
    std.rms_norm(torch.ones(7, 24, device=best))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(x), std.rms_norm(x))


def test_the_stand_ins_do_warm_what_they_do_cold(best, monkeypatch):
    x, weight = torch.randn(4, 4, 4, device=best), torch.randn(4, device=best)
    ours, statistics = normgen.torch, lambda: (torch.zeros_like(weight), torch.ones_like(weight))
    calls = [partial(ours.layer_norm, x, shape, weight) for shape in ([4], (4,), (4, 4), (5,), 4)]
    calls += [partial(ours.rms_norm, x, shape, eps=eps) for shape in ([4], [4, 4]) for eps in (None, 0.5)]
    calls += [partial(ours.group_norm, x, groups, weight) for groups in (2, 2.0, 3, 4)]
    for training, eps in (True, 0.5), (False, 0.5), (True, 0.0), (True, -1.0):
        options = {"training": training, "eps": eps}
        calls.append(partial(ours.batch_norm, x, None, None, **options))
        calls.append(lambda options=options: ours.batch_norm(x, *statistics(), **options))
        calls.append(lambda options=options: ours.batch_norm(x, None, statistics()[1], **options))

    def outcome(call):
        try:
            return repr(call().tolist())  # as text, NaN equals NaN
        except (normgen.CallError, RuntimeError, TypeError, ValueError) as error:
            return str(error)

    warm = [outcome(call) for call in calls * 2]
    monkeypatch.setattr("normgen.torch.functional.warm", lambda *_: None)
    assert warm == [outcome(call) for call in calls * 2]


@pytest.mark.parametrize("watched", ["forward", "backward", "neither"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_statistics_share_one_array_wherever_that_goes_unseen(kernels, watched, checkpointed):
    x, weight = leaves(kernels, (6, 256), 256)
    assert len(std.layer_norm(x, weight).grad_fn.saved_tensors) == 3
    cotangent = torch.randn_like(x)
    with FlopCounterMode(display=False) if watched == "forward" else nullcontext():
        y = (
            checkpoint(std.layer_norm, x, weight, use_reentrant=False)
            if checkpointed
            else std.layer_norm(x, weight)
        )
    with FlopCounterMode(display=False) if watched == "backward" else nullcontext():
        found = torch.autograd.grad(y, (x, weight), cotangent)
    expected = torch.autograd.grad(torch.nn.functional.layer_norm(x, [256], weight), (x, weight), cotangent)
    torch.testing.assert_close(found, expected)
    assert len(std.layer_norm(x, weight).grad_fn.saved_tensors) == 3


class Holder(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x):
        return self.op(x, eps=0.5)


def test_a_module_that_holds_an_op_is_copied_and_pickled(best):
    module, x = Holder(std.rms_norm), torch.randn(3, 16, device=best)
    expected = module(x)
    assert all(
        torch.equal(each(x), expected) for each in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)))
    )


def test_a_graph_names_an_op_by_its_text_and_is_called_first_by_a_compiler():
    op = normgen.loads('op f(x: [N]) -> y { y = 3 * x # it\'s """ %41 \\\n}').f
    script = f"""
from normgen.std import rms_norm
import torch
compiled = torch.compile(lambda x: rms_norm(x), backend="eager", fullgraph=True)
assert compiled(torch.ones(4)).min() > 0.9
assert torch.ops.normgen.forward({op._handle!r}, [torch.ones(1)], "x", [], [], "", "", False, False)[0] == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    op(torch.ones(1, device="meta"))  # which registers the ops here
    with pytest.raises(normgen.CallError, match="trace it again"):
        torch.ops.normgen.forward(
            op._handle.replace(":", ":0", 1), [torch.ones(1)], "x", [], [], "", "", False, False
        )
