"""`torch.func`, and autograd's own batching."""

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn

import normgen
import normgen.torch
from normgen import std
from normgen.runtime import fastpath
from tests import constructs
from tests.derivatives.support import EXAMPLES, declaration, example, tensors_for
from tests.std.cases import as_tuple
from tests.torch.helpers import leaves, rms_norm, their_rms_norm


def _loss(norm):
    return lambda x, weight: norm(x, weight).sin().sum()


TRANSFORMS = {
    "grad": lambda f, x, w: func.grad(_loss(f), (0, 1))(x, w),
    "vjp": lambda f, x, w: func.vjp(f, x, w)[1](x.cos()),
    "jvp": lambda f, x, w: func.jvp(f, (x, w), (x.cos(), w.sin())),
    "vmap": lambda f, x, w: func.vmap(f, (1, None), 2)(torch.stack([x, x.cos()], 1), w),
    "vmap of the weight": lambda f, x, w: func.vmap(f, (None, 0))(x, x),
    "vmap of vmap": lambda f, x, w: func.vmap(func.vmap(f, (None, 0)), (0, None))(x, x.cos()),
    "per-sample gradients": lambda f, x, w: func.vmap(func.grad(_loss(f), 1), (0, None))(x, w),
    "grad of vmap": lambda f, x, w: func.grad(_loss(func.vmap(f, (0, None))), (0, 1))(x, w),
    "jacrev": lambda f, x, w: func.jacrev(f, (0, 1))(x, w),
    "jacfwd": lambda f, x, w: func.jacfwd(f, (0, 1))(x, w),
    "hessian": lambda f, x, w: func.hessian(_loss(f), (0, 1))(x, w),
    "jacfwd of jacfwd": lambda f, x, w: func.jacfwd(func.jacfwd(_loss(f)), (0, 1))(x, w),
    "jacrev of jacfwd": lambda f, x, w: func.jacrev(func.jacfwd(_loss(f)), (0, 1))(x, w),
    "third": lambda f, x, w: func.jacfwd(func.jacfwd(func.grad(_loss(f), 1), 1), 1)(x, w),
    "on captured tensors": lambda f, x, w: func.grad(lambda s: (f(x, w) * s).sin().sum())(w.cos()),
    "then autograd": lambda f, x, w: torch.autograd.grad(func.grad(_loss(f))(x, w).square().sum(), w),
    "vmap of autograd": lambda f, x, w: _batched_autograd(f(x, w), w),
    "vectorized": lambda f, x, w: torch.autograd.functional.hessian(_loss(f), (x, w), vectorize=True),
    "linearize": lambda f, x, w: func.linearize(lambda x: f(x, w), x.detach())[1](x.detach().cos()),
}


def _batched_autograd(y, leaf):
    return func.vmap(lambda dy: torch.autograd.grad(y, leaf, dy, retain_graph=True))(
        torch.stack([y, y.cos()])
    )


def _by_hand(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_gives_what_it_gives_for_pytorch(best, name):
    x, w = leaves(best, (3, 4), 4, dtype=torch.float64)
    rms_norm(x, w).sum().backward()  # so that a fast path is there to be taken by mistake
    torch.testing.assert_close(TRANSFORMS[name](rms_norm, x, w), TRANSFORMS[name](_by_hand, x, w))


@pytest.mark.parametrize("name", ["hessian", "per-sample gradients"])
def test_transforms_run_kernels(kernels, name):
    x, w = leaves(kernels, (3, 16), 16)
    expected = TRANSFORMS[name](_by_hand, x, w)
    torch.testing.assert_close(TRANSFORMS[name](rms_norm, x, w), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["per-sample gradients", "third"])
def test_transforms_compile_whole(best, name):
    if name == "third" and torch.__version__ >= "2.15":
        pytest.skip("PyTorch 2.16 fails to compile this of its own operators too")
    x, w = (each.detach() for each in leaves(best, (3, 4), 4, dtype=torch.float64))
    compiled = torch.compile(TRANSFORMS[name], backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(rms_norm, x, w), TRANSFORMS[name](_by_hand, x, w))


def _bits(tensor):
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


@pytest.mark.parametrize("name", EXAMPLES)
def test_vmap_is_the_op_on_each_element(name):
    op, arrays, keywords = example(name)
    first = tensors_for(op, arrays)
    second = [_bits(each).flip(-1).view(each.dtype) if each.dim() else each * 2 for each in first]
    stacked = [
        torch.stack([_bits(one), _bits(other)]).view(one.dtype)
        for one, other in zip(first, second, strict=True)
    ]
    outputs = func.vmap(lambda *each: (each[0], *as_tuple(op(*each, **keywords))))(*stacked)[1:]
    for number, inputs in enumerate([first, second]):
        expected = [*as_tuple(op(*inputs, **keywords)), *inputs]
        found = [_bits(each)[number] for each in (*outputs, *stacked)]
        torch.testing.assert_close(found, [*map(_bits, expected)], equal_nan=True)
    assert len(outputs) == len(declaration(op).outputs)


def test_a_batch_is_one_launch(kernels, monkeypatch):
    launches, write = [], fastpath.write_launches
    op = normgen.loads(std.rms_norm.__doc__).rms_norm

    def counting(call):
        plan = call.definition.plan(call.job, call.home.device.target)
        call.code.body.append(f"{call.code.name(launches.extend)}({call.code.name(plan.steps)})")
        write(call)

    monkeypatch.setattr(fastpath, "write_launches", counting)
    x, w = torch.randn(5, 7, 64, device=kernels), torch.randn(5, 64, device=kernels)
    torch.testing.assert_close(func.vmap(op)(x, w), their_rms_norm(x, None) * w[:, None])
    assert len(launches) == 1


def test_state_is_updated_once_and_differentiated_at_its_old_value():
    (keys, slots, cache), _ = constructs.arguments("exchange")
    keys, slots, cache = map(torch.from_numpy, (keys, slots, cache))
    expected = cache.clone()
    gradient = torch.autograd.grad(
        constructs.OPS.exchange(keys.requires_grad_(), slots, expected).sum(), keys
    )
    found = func.grad(lambda keys, cache: constructs.OPS.exchange(keys, slots, cache).sum())(keys, cache)
    torch.testing.assert_close((found, cache), (*gradient, expected))


def test_one_state_for_a_batch_is_refused_and_left_alone():
    mean, variance = torch.zeros(3), torch.ones(3)
    with pytest.raises(normgen.CallError, match=r"under `vmap`.* state `running_mean`"):
        func.vmap(lambda x: std.batch_norm(x, None, None, mean, variance))(torch.randn(2, 4, 3))
    assert not mean.any()


@pytest.mark.parametrize("transform", [func.grad, func.jacfwd])
def test_state_whose_history_would_be_wrong_is_refused(transform):
    def function(x):
        std.batch_norm(x, None, None, mean := x[0] * 2, torch.ones(3))
        return mean.sum()

    with pytest.raises(normgen.CallError, match="state `running_mean` is a result that autograd tracks"):
        transform(function)(torch.randn(4, 3))


def test_batch_norm_has_a_tangent_for_each_of_a_batch():
    def tangent(norm):
        def of_one(x, mean, variance):
            return func.jvp(lambda x: norm(x, mean, variance), (x,), (x.cos(),))

        state = torch.zeros(2, 3), torch.ones(2, 3)
        return func.vmap(of_one)(torch.arange(24.0).view(2, 4, 3).sin(), *state), state

    def theirs(x, mean, variance):
        return (x - x.mean(0)) * (x.var(0, correction=0) + 1e-5).rsqrt()

    ours, state = tangent(lambda x, *state: std.batch_norm(x, None, None, *state))
    torch.testing.assert_close(ours, tangent(theirs)[0])
    torch.testing.assert_close(state[0], 0.1 * torch.arange(24.0).view(2, 4, 3).sin().mean(1))


def test_out_is_refused():
    with pytest.raises(normgen.CallError, match="`out=` does not work under a transform"):
        func.vmap(lambda x: std.rms_norm(x, out=x))(torch.randn(2, 4))


def test_a_batch_of_seeds_gives_a_mask_for_each(where):
    op = normgen.loads("op drop(x: [N, D], seed: int[]) -> y { y = dropout(x, 0.5, seed) }").drop
    x, seeds = torch.ones(4, 16, device=where), torch.arange(3, device=where)
    assert torch.equal(func.vmap(op, (None, 0))(x, seeds), torch.stack([op(x, seed) for seed in seeds]))


def test_per_sample_gradients_of_a_model_with_stand_ins(best):
    def gradients(norms):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Conv1d(2, 4, 3), norms.GroupNorm(2, 4), nn.Flatten(), norms.LayerNorm(12)
        ).to(best)

        def loss(parameters, x):
            return F.softplus(func.functional_call(model, parameters, x[None])).sum()

        return func.vmap(func.grad(loss), (None, 0))(
            dict(model.named_parameters()), torch.randn(6, 2, 5).to(best)
        )

    torch.testing.assert_close(gradients(normgen.torch), gradients(nn), rtol=1e-4, atol=1e-5)


def test_a_stand_in_takes_a_batch_that_lies_inside(best):
    x = torch.randn(2, 4, 3, 5, 5, device=best)
    torch.testing.assert_close(*(func.vmap(of.group_norm, (2, None))(x, 2) for of in (normgen.torch, F)))


DROP = normgen.loads("op drop(x: [N], seed: int) -> y { y = dropout(x, 0.5, seed) }").drop
DROP_BY_TENSOR = normgen.loads("op drop(x: [N], seed: int[]) -> y { y = dropout(x, 0.5, seed) }").drop


@pytest.mark.parametrize("chunk_size", [None, 1])
@pytest.mark.parametrize("is_mapped", [True, False])
def test_vmap_gives_different_masks_if_asked(best, is_mapped, chunk_size):
    x = torch.ones(4, 128, device=best)

    def masks(randomness):
        def dropped(row):
            return func.grad_and_value(lambda row: DROP(row, seed=1).sum())(row)

        options = {"randomness": randomness, "chunk_size": chunk_size}
        gradients, totals = func.vmap(lambda row: dropped(row if is_mapped else x[0]), **options)(x)
        torch.testing.assert_close(gradients.sum(1), totals)
        return len(gradients.unique(dim=0))

    assert [masks("different"), masks("same"), masks("error")] == [4, 1, 1]


def test_a_batch_of_seeds_keeps_its_own_masks(best):
    x, seeds = torch.ones(128, device=best), torch.arange(3, device=best)
    found = func.vmap(lambda seed: DROP_BY_TENSOR(x, seed), randomness="different")(seeds)
    torch.testing.assert_close(found, torch.stack([DROP_BY_TENSOR(x, seed) for seed in seeds]))
