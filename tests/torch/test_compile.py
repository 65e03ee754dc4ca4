"""The registered ops, under torch.compile and PyTorch's own checks."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import normgen
import normgen.torch
from normgen import std
from normgen.adapters.torch import torch_ops
from tests.kernels.harness import cases
from tests.torch.helpers import assert_agree, forward_arguments, leaves, rms_norm, with_gradients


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
    arguments = forward_arguments(getattr(std, name), inputs, keywords)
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
            arguments = forward_arguments(std.rms_norm, [x], {})
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                (y,) = forward(*arguments)
            assert any(event.name == "normgen::forward" for event in profile.events()) == x.is_neg()
            assert torch.equal(y, std.rms_norm(x))
        with Watching():
            forward(*forward_arguments(std.rms_norm, [rows[0]], {}))
    assert forward in seen


def test_so_does_a_graph_that_writes(where):
    x, y = torch.randn(4, 16, device=where), torch.empty(4, 16, device=where)
    handle, _, _, *settings = forward_arguments(std.rms_norm, [x], {})
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert torch.ops.normgen.update.default(handle, [x], [y], "x y", *settings) is None
    assert not any(event.name == "normgen::update" for event in profile.events())
    assert torch.equal(y, std.rms_norm(x)) and y._version == 1


def test_checkpointing_inside_a_graph(best):
    compiled = _compiled(
        lambda *each: torch.utils.checkpoint.checkpoint(rms_norm, *each, use_reentrant=False)
    )
    assert_agree(compiled, rms_norm, leaves(best, (3, 16), 16))


def test_a_graph_traced_without_gradients_refuses_to_train():
    arguments = forward_arguments(std.rms_norm, [torch.ones(3, 4)], {})
    arguments[1][0].requires_grad_()
    (y,) = torch.ops.normgen.forward(*arguments)
    torch.testing.assert_close(y, torch.ones(3, 4))
    with pytest.raises(normgen.CallError, match="traced without some gradient"):
        y.sum().backward()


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


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_new_real_parameters_do_not_compile_again(best, backend):
    def step(x, weight, mean, variance, momentum, eps):
        return std.batch_norm(x, weight, None, mean, variance, momentum=momentum, eps=eps)

    counter = CompileCounterWithBackend(backend)
    compiled, counts = _compiled(step, counter), []
    for momentum, eps in ((0.1, 0.3), (0.2, 0.7), (0.3, 1e-3), (0.9, 0.11)):
        inputs, results = leaves(best, (6, 8), 8), []
        for function in (compiled, step):
            state = _statistics(best)
            results.append([*with_gradients(function, [*inputs, *state, momentum, eps]), *state])
        torch.testing.assert_close(*results)
        counts.append(counter.frame_count)
    assert counts[1] == counts[-1]  # as for any number, the first change makes it a variable


@cases("backend", ["aot_eager"], ["inductor"])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_sizes_may_depend_on_data(best, backend):
    def model(x, weight, mask):
        y, h = std.add_rms_norm(x[mask], x[mask] * 2, weight)
        indexed = std.group_norm(y.T[None], groups=2)[0] + std.softmax(h.T)  # these reduce the unknown size
        return indexed.sin().sum(1)

    counter = CompileCounterWithBackend(backend)
    compiled = _compiled(model, counter)
    for rows in (50, 3, 1, 0):
        assert_agree(compiled, model, [*leaves(best, (64, 8), 8), torch.arange(64, device=best) < rows])
    assert counter.frame_count == 1


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_a_count_of_segments_may_depend_on_data(best):
    def model(x, batch):
        return std.graph_norm(x, batch, G=batch.max().item() + 1)

    assert_agree(
        _compiled(model), model, [*leaves(best, (6, 4)), torch.tensor([0, 0, 1, 1, 2, 2], device=best)]
    )


class Tagged(torch.Tensor):
    pass


def test_the_backend_takes_a_subclass(best):
    norm, x = (
        torch.nn.LayerNorm(16, device=best),
        torch.Tensor._make_subclass(Tagged, torch.randn(3, 16, device=best)),
    )
    for function in (norm, lambda x: std.layer_norm(x, norm.weight, norm.bias)):
        y = _compiled(function, "normgen")(x)
        gradients = [torch.autograd.grad(each.sin().sum(), norm.weight) for each in (y, norm(x))]
        torch.testing.assert_close((y, gradients[0]), (norm(x), gradients[1]))


AVERAGING = normgen.loads("op f(x: [N, D], w: [D], s: [N, D]) -> y { y = x * w; s <- 0.5 * (s + x) }").f
WRITES = {
    "out": lambda x, w, s: std.rms_norm(x.detach(), w.detach(), out=s) is None or x,
    "out is an input": lambda x, w, s: std.add_rms_norm(x.detach(), s, out=(None, s))[0] * x,
    "state": lambda x, w, s: AVERAGING(x, w, s),
}


@pytest.mark.parametrize("name", WRITES)
def test_inductor_writes_in_place(best, monkeypatch, name):
    def model(x, w, s):
        return WRITES[name](x, w, s) * w

    inputs, states = leaves(best, (33, 16), 16), torch.randn(33, 16, device=best).repeat(2, 1, 1)
    ours, theirs, addresses = states[0].clone(), states[1], []

    def noting(handle, tensors, names, *settings, **keywords):
        given = dict(zip(names.split(), tensors, strict=True))
        addresses.append(next(given[name] for name in ("s", "h", "y") if name in given).data_ptr())
        return run(handle, tensors, names, *settings, **keywords)

    run = torch_ops._forward
    monkeypatch.setattr(torch_ops, "_forward", noting)
    found = with_gradients(_compiled(model, "inductor"), [*inputs, ours])
    torch.testing.assert_close((found, ours), (with_gradients(model, [*inputs, theirs]), theirs))
    assert addresses == [ours.data_ptr()]


@pytest.mark.skipif(torch.__version__ < "2.9", reason="there PyTorch's own batch norm is updated twice too")
def test_state_is_updated_once_under_a_checkpoint_in_a_graph(best):
    def model(x, weight, mean, variance):
        return torch.utils.checkpoint.checkpoint(
            std.batch_norm, x, weight, None, mean, variance, use_reentrant=False
        )

    inputs, ours, theirs = leaves(best, (6, 8), 8), _statistics(best), _statistics(best)
    found = with_gradients(torch.compile(model, backend="aot_eager"), [*inputs, *ours])
    torch.testing.assert_close(
        (found, ours), (with_gradients(std.batch_norm, [*inputs, None, *theirs]), theirs)
    )
