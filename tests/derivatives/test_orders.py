"""Derivatives of any order in both modes, against finite differences and against PyTorch's own."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import normgen
from normgen import std
from normgen.adapters.torch import aten
from normgen.ir.dtypes import Kind
from tests.derivatives.support import (
    SEEDS,
    WITH_GRADIENTS,
    as_function,
    by_pytorch,
    derivatives,
    example,
    like,
    random_example,
    widened,
)
from tests.kernels.harness import cases
from tests.torch.helpers import leaves, their_add_rms_norm

# Finite differences need every output in f64.
IN_F64 = [name for name in WITH_GRADIENTS if name != "unpack"]
QUICK = """batch_norm_relu group_norm l2_norm embedding softmax cross_entropy topk_router
silu_and_mul local_response_norm bilinear_warp segment_softmax exchange centred""".split()  # noqa: SIM905


@cases("name", QUICK, IN_F64)
def test_gradcheck_and_gradgradcheck(best, name):
    function, inputs = as_function(*example(name), best)
    options = {"fast_mode": True, "check_batched_grad": True, "nondet_tol": 1e-10}
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_forward_grad=True, **options)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("name", ["layer_norm", "add_rms_norm", "batch_norm_relu", "softmax", "topk_router"])
@pytest.mark.parametrize(("place", "order"), [("best", 4), ("kernels", 2)])
def test_higher_derivatives_are_pytorchs(request, place, order, name):
    where = request.getfixturevalue(place)
    op, arrays, keywords = example(name)
    ours = derivatives(*as_function(op, arrays, keywords, where), order)
    # Not `F.layer_norm` and `F.batch_norm`, which are right only up to the second.
    theirs = derivatives(*as_function(op, arrays, keywords, where, by_pytorch(op)), order)
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_op_has_pytorchs_derivatives(monkeypatch, seed):
    def passing_gradients(value, dtype):
        exact = rounded(value, dtype)
        return (
            exact.detach() + (value - value.detach()) if dtype.is_code and dtype.kind is Kind.REAL else exact
        )

    rounded = aten.rounded
    monkeypatch.setattr(aten, "rounded", passing_gradients)
    op, arrays, keywords = random_example(seed)
    torch.manual_seed(seed)
    # With ties, PyTorch's `topk` would pick others.
    arrays = [
        each + 1e-3 * torch.rand(each.shape).numpy() if each.dtype.kind == "f" else each
        for each in map(widened, arrays)
    ]
    results = []
    for call in (op, by_pytorch(op)):
        function, inputs = as_function(op, arrays, keywords, call=call)
        with forward_ad.dual_level():
            duals = function(*map(forward_ad.make_dual, inputs, like(inputs, 9)))
            tangents = [forward_ad.unpack_dual(each).tangent for each in duals]
        tangents = [torch.zeros_like(y) if dy is None else dy for y, dy in zip(duals, tangents, strict=True)]
        results.append([each for order in (*derivatives(function, inputs, 2), tangents) for each in order])
    for ours, theirs in zip(*results, strict=True):
        known = theirs.isfinite()  # PyTorch does not keep a zero gradient zero at a singular point
        scale = float(theirs[known].abs().max().detach()) if known.any() else 0
        torch.testing.assert_close(
            ours[known],
            theirs[known],
            rtol=1e-6,
            atol=1e-7 * (1 + scale),
            msg=lambda text: f"{text}\n{op.__doc__}",
        )


class _Watching(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        return function(*arguments, **keywords or {})


def _watched(function):
    def watched(*inputs):
        with _Watching():
            return function(*inputs)

    return watched


def _checkpointed(function):
    return lambda *inputs: checkpoint(function, *inputs, use_reentrant=False)


POOLED = normgen.loads("op pooled(x: [N, D], w: [N]) -> y { y = tanh(mean(x, D)) * w }").pooled
PAIRS = {
    "an output stands in for the inputs": (std.add_rms_norm, their_add_rms_norm, [(3, 64), (3, 64), 64]),
    "a statistic does": (lambda x, w: (POOLED(x, w),), lambda x, w: (x.mean(1).tanh() * w,), [(3, 400), 3]),
}


@pytest.mark.parametrize("around", [lambda function: function, _watched, _checkpointed])
@pytest.mark.parametrize("pair", PAIRS)
def test_a_second_derivative_reaches_inputs_that_the_first_does_not_read(where, pair, around):
    ours, theirs, shapes = PAIRS[pair]
    inputs = leaves(where, *shapes, dtype=torch.float64)

    def on_results(function):
        return lambda *each: function(*(leaf * 2 for leaf in each))

    found = derivatives(on_results(around(ours)), inputs, 2)
    torch.testing.assert_close(found, derivatives(on_results(theirs), inputs, 2))


def test_what_only_a_second_derivative_reads_may_be_overwritten_and_is_freed(best):
    x, w = leaves(best, (3, 400), 3)
    y = POOLED(h := x * 2, w)
    h.zero_()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), w, retain_graph=True)[0], (x * 2).mean(1).tanh())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y.sum(), w, create_graph=True)
    memory = weakref.ref(h.untyped_storage())
    del h
    y.sum().backward()
    gc.collect()
    assert memory() is None


@pytest.mark.parametrize("around", [lambda function: function, _watched])
@pytest.mark.parametrize("reading", ["x * s", "x * sum(s * s, D)"])
def test_state_is_differentiated_at_its_old_value(where, reading, around):
    op = normgen.loads(f"op f(x: [D], s: [D]) -> y {{ y = sin({reading}); s <- s + x }}").f
    x, s = (each.detach().div(8).requires_grad_() for each in leaves(where, 200, 200, dtype=torch.float64))
    expected = derivatives(
        lambda x, s: ((x * s if reading == "x * s" else x * (s * s).sum()).sin(),), [x, s], 2
    )
    new = (s + x).detach()
    torch.testing.assert_close(derivatives(around(lambda x, s: (op(x, s),)), [x, s], 2), expected)
    torch.testing.assert_close(s, new)


def test_a_zero_gradient_of_an_output_still_has_its_derivative():
    """This is how `torch.autograd.functional.jvp` finds a tangent."""
    x, v = leaves("cpu", (3, 8), (3, 8), dtype=torch.float64)
    ours = torch.autograd.functional.jvp(lambda x: std.l2_norm(x), x, v)
    torch.testing.assert_close(ours, torch.func.jvp(torch.nn.functional.normalize, (x,), (v,)))


def test_a_guarded_singular_point_has_finite_derivatives():
    x = torch.tensor([[0.0, 0.0], [3.0, 4.0]], dtype=torch.float64, requires_grad=True)
    found = derivatives(lambda x: (std.l2_norm(x, eps=0.5),), [x], 3)
    assert all(each.isfinite().all() for order in found for each in order)
