"""The registered ops, under torch.compile and PyTorch's own checks."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import normgen
import normgen.torch
from normgen import std
from normgen.adapters.torch import registered
from tests.torch.helpers import assert_agree, leaves, rms_norm, with_gradients


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def _compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def _channels_last(device):
    return torch.randn(2, 8, 3, 3, device=device).to(memory_format=torch.channels_last).requires_grad_()


def _statistics(device):
    return [torch.zeros(8, device=device), torch.ones(8, device=device)]


OPCHECKED = {
    "add_rms_norm": lambda on: (leaves(on, (3, 16), (3, 16), 16), {"eps": 1e-3}),
    "layer_norm": lambda on: ([torch.randn(16, 3, device=on).T, None, *leaves(on, 16)], {}),
    "group_norm_silu": lambda on: ([_channels_last(on), *leaves(on, 8)], {"groups": 2}),
    "batch_norm": lambda on: ([_channels_last(on), *leaves(on, 8, 8), *_statistics(on)], {}),
    "embedding": lambda on: ([*leaves(on, (5, 8)), torch.tensor([[0, 4, 4]], device=on)], {}),
}


@pytest.mark.parametrize("name", OPCHECKED)
def test_opcheck(best, name):
    inputs, keywords = OPCHECKED[name](best)
    arguments = registered.forward_arguments(getattr(std, name)._handle, inputs, keywords)
    assert set(torch.library.opcheck(torch.ops.normgen.forward.default, arguments).values()) == {"SUCCESS"}


def test_one_graph_serves_all_sizes_and_seeds(best):
    ops = normgen.loads("norm block { kind: rms; residual: true }")

    def model(x, residual, weight, seed):
        y, h = ops.block(x, residual, weight, eps=1e-3)
        return std.dropout_add_rms_norm(y, h, seed=seed)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = _compiled(model, counter, dynamic=True)
    for rows in (3, 5, 9):
        assert_agree(compiled, model, [*leaves(best, (rows, 16), (rows, 16), 16), rows + 100])
    assert counter.frame_count == 1


def test_a_changed_parameter_or_op_is_not_baked_in(best):
    compiled = _compiled(lambda op, x, eps: op(x, eps=eps), dynamic=True)
    x = torch.randn(3, 16, device=best)
    for op, eps in ((std.rms_norm, 0.5), (std.rms_norm, 2.0), (std.layer_norm, 2.0)):
        assert torch.equal(compiled(op, x, eps), op(x, eps=eps))


def test_out_is_written(where):
    x, residual = (each.detach() for each in leaves(where, (3, 16), (3, 16)))
    y = torch.empty_like(x, dtype=torch.float16)
    expected = std.add_rms_norm(x, residual, out_dtype="f16")
    _compiled(lambda: std.add_rms_norm(x, residual, out=(y, residual)))()
    assert torch.equal(y, expected[0]) and torch.equal(residual, expected[1])


def test_state_is_updated_unless_the_batch_is_empty(where):
    compiled = _compiled(lambda x, *state: std.batch_norm(x, None, None, *state, momentum=1.0))
    x, state = torch.randn(6, 8, device=where), torch.zeros(8, 2, device=where)
    for batch in (x, x[:0]):
        compiled(batch, state[:, 0], torch.ones(8, device=where))
        torch.testing.assert_close(state, torch.stack([x.mean(0), torch.zeros_like(x[0])], 1))


def test_a_graph_skips_the_dispatcher_unless_a_mode_is_watching(where):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **keywords or {})

    forward, seen = torch.ops.normgen.forward.default, []
    rows = torch.randn(4, 16, 16, device=where)
    with torch.no_grad():
        for x in (*rows, rows[0].T, rows[1].half(), torch._neg_view(rows[2])):
            arguments = registered.forward_arguments(std.rms_norm._handle, [x], {})
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                (y,) = forward(*arguments)
            assert any(event.name == "normgen::forward" for event in profile.events()) == x.is_neg()
            assert torch.equal(y, std.rms_norm(x))
        with Watching():
            forward(*registered.forward_arguments(std.rms_norm._handle, [rows[0]], {}))
    assert forward in seen


def test_checkpointing_inside_a_graph(best):
    compiled = _compiled(
        lambda *each: torch.utils.checkpoint.checkpoint(rms_norm, *each, use_reentrant=False)
    )
    assert_agree(compiled, rms_norm, leaves(best, (3, 16), 16))


def test_a_graph_traced_without_gradients_refuses_to_train():
    arguments = registered.forward_arguments(std.rms_norm._handle, [torch.ones(3, 4)], {})
    arguments[1][0].requires_grad_()
    with pytest.raises(normgen.CallError, match="traced without some gradient"):
        torch.ops.normgen.forward(*arguments)


def test_the_six_functions_compile_whole(best):
    def model(x, weight, index):
        functions = normgen.torch
        x = functions.layer_norm(x, x.shape[-2:]) + functions.rms_norm(x, [x.shape[-1]])
        x = functions.batch_norm(x, None, None, weight, training=True)
        x = functions.instance_norm(x, weight=weight) + functions.group_norm(x, 2, weight)
        return functions.gather(x, -1, index)

    compiled = _compiled(model, dynamic=True)
    for rows in (3, 5):
        index = torch.randint(7, (rows, 2, 6), device=best)
        assert_agree(compiled, model, [*leaves(best, (rows, 4, 7), 4), index])


def test_inductor_keeps_the_promised_strides_and_updates_state(best):
    def model(x, weight, mean, variance):
        return std.batch_norm_relu(x * 2, weight, None, mean, variance).sin()

    inputs = [_channels_last(best), *leaves(best, 8)]
    results = []
    for function in (_compiled(model, "inductor", dynamic=True), model):
        state = _statistics(best)
        results.append([*with_gradients(function, [*inputs, *state]), *state])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5, check_stride=True)
