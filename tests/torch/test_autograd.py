"""Ops on tensors, eagerly."""

import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import normgen
from normgen import std
from normgen.runtime.inspection import programs_of
from tests.heap import without_collections
from tests.torch.helpers import assert_agree, leaves, rms_norm, their_add_rms_norm, their_rms_norm

ROWS, WIDTH = (6, 32), 32


def test_importing_normgen_and_calling_on_numpy_leaves_torch_alone():
    script = (
        "import normgen, numpy, sys; normgen.std.rms_norm(numpy.ones(4)); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_repeated_calls_match_pytorch(where):
    for _ in range(3):
        inputs = leaves(where, ROWS, ROWS, WIDTH)
        assert_agree(std.add_rms_norm, their_add_rms_norm, inputs)
        with torch.no_grad():
            outputs = std.add_rms_norm(*inputs)
            torch.testing.assert_close(outputs, their_add_rms_norm(*inputs))
        assert not any(output.requires_grad for output in outputs)


def test_calls_of_one_shape_are_told_apart(where):
    x, weight, bias = (each.detach() for each in leaves(where, (WIDTH, WIDTH), WIDTH, WIDTH))
    shifted = torch.randn(WIDTH * WIDTH + 1, device=where)[1:].view_as(x)
    calls = [(x, weight, None), (x, None, bias), (x, weight, bias), (x, weight, weight), (x.T, weight, None)]
    calls += [(shifted, weight, None), (torch._neg_view(x), weight, None)]
    for inputs in calls * 2:
        for eps in (1e-5, 1.0):
            expected = F.layer_norm(inputs[0], [WIDTH], *inputs[1:], eps)
            torch.testing.assert_close(std.layer_norm(*inputs, eps=eps), expected)
    assert std.layer_norm(x, weight, None, eps=1.0, out_dtype=torch.float16).dtype is torch.float16
    assert std.layer_norm(x.requires_grad_(), weight, None, eps=1e-5).requires_grad


def test_inputs_by_name(best):
    inputs = leaves(best, ROWS, WIDTH)
    assert_agree(lambda x, weight: std.rms_norm(weight=weight, x=x), their_rms_norm, inputs)


def test_only_needed_gradients_are_computed(best):
    x, weight = leaves(best, ROWS, WIDTH)
    assert std.rms_norm(x, weight.detach()).grad_fn.driver.wrt == ("x",)
    assert_agree(rms_norm, their_rms_norm, [x.detach(), weight])


def test_inputs_that_backward_does_not_read_are_freed(best):
    x, residual, weight = leaves(best, ROWS, ROWS, WIDTH)
    branch = x + 1
    alive = weakref.ref(branch)
    y, _ = std.add_rms_norm(branch, residual, weight)
    del branch
    assert alive() is None
    y.sum().backward()
    assert x.grad is not None


def test_outputs_are_freed_without_the_garbage_collector(best):
    with without_collections():
        alive = weakref.ref(std.add_rms_norm(*leaves(best, ROWS, ROWS, WIDTH))[1])
        assert alive() is None


def test_a_gradient_that_two_nodes_share_is_not_overwritten(where):
    inputs = leaves(where, ROWS, ROWS, WIDTH)
    assert_agree(lambda x, r, w: r + rms_norm(x, w), lambda x, r, w: r + their_rms_norm(x, w), inputs)


def test_the_streams_gradient_alone(where):
    x, residual, weight = leaves(where, ROWS, ROWS, WIDTH)
    y, h = std.add_rms_norm(x, residual, weight)
    for loss in (h.sum(), h.sum() + (y * 0).sum()):
        for gradient in torch.autograd.grad(loss, (x, residual), retain_graph=True):
            assert torch.equal(gradient, torch.ones_like(x))


def test_leaves_with_one_gradient_accumulate_apart(where):
    inputs = x, residual, _ = leaves(where, ROWS, ROWS, WIDTH)
    (expected,) = torch.autograd.grad(their_add_rms_norm(*inputs)[0].sum(), x)
    for _ in range(2):
        std.add_rms_norm(*inputs)[0].sum().backward()
    x.sum().backward()
    torch.testing.assert_close((x.grad, residual.grad), (2 * expected + 1, 2 * expected))


def test_a_term_that_cancels_only_among_all_outputs(best):
    ops = normgen.loads("op pair(x: [N], w: [N]) -> (a, b) { a = x * w; b = x - x * w }")
    for pick in (0, 1):
        mine, theirs = lambda x, w: ops.pair(x, w)[pick], lambda x, w: (x * w, x - x * w)[pick]  # noqa: B023
        assert_agree(mine, theirs, leaves(best, 5, 5))


@pytest.mark.parametrize("loss", [torch.sum, lambda y: y[:, ::2], torch.sgn, torch.t])
def test_gradients_of_any_layout(where, loss):
    inputs = leaves(where, ROWS, WIDTH)
    assert_agree(lambda *each: loss(rms_norm(*each)), lambda *each: loss(their_rms_norm(*each)), inputs)


def test_a_lazily_negated_gradient(best):
    x, cotangent = leaves(best, ROWS, ROWS)
    found = torch.autograd.grad(rms_norm(x, None), x, torch._neg_view(cotangent))
    torch.testing.assert_close(found, torch.autograd.grad(their_rms_norm(x, None), x, -cotangent))


def test_channels_last_stays(where):
    x = torch.randn(2, 8, 4, 4, device=where).to(memory_format=torch.channels_last).requires_grad_()
    y = std.group_norm(x, groups=2)
    (dx,) = torch.autograd.grad(y, x, torch.randn(x.shape, device=where))
    assert y.stride() == dx.stride() == x.stride()


def test_an_empty_batch(where):
    x, weight = leaves(where, (3, 0, WIDTH), WIDTH)
    for _ in range(2):
        dx, dweight = torch.autograd.grad(rms_norm(x, weight).sum(), (x, weight))
        assert dx.shape == x.shape and torch.equal(dweight, torch.zeros_like(weight))


def test_integer_and_fp8_tensors_carry_no_gradient(where):
    ops = normgen.loads("op f(x: [N]) -> (a, b: f8e4m3[N], c: i32[N]) { a = 2 * x; b = x; c = x }")
    x = torch.tensor([1.0, 500.0], device=where, requires_grad=True)
    a, b, c = ops.f(x)
    assert (b.dtype, b.requires_grad, b.float().tolist()) == (torch.float8_e4m3fn, False, [1, 448])
    assert c.tolist() == [1, 500]
    assert torch.autograd.grad(a.sum(), x)[0].tolist() == [2, 2]


def test_autocast_changes_nothing(where):
    (x,), (weight,) = leaves(where, ROWS, dtype=torch.bfloat16), leaves(where, WIDTH)
    with torch.autocast(where, torch.bfloat16):
        y = rms_norm(x, weight)
    assert y.dtype is torch.bfloat16 and torch.equal(y, rms_norm(x, weight))
    assert all(
        node.variable is leaf for (node, _), leaf in zip(y.grad_fn.next_functions, (x, weight), strict=True)
    )
    y.sum().backward()
    expected = their_rms_norm(x.detach().float(), None).sum(0)
    torch.testing.assert_close(weight.grad, expected)


def test_inference_mode(where):
    with torch.inference_mode():
        x, mean, variance = torch.randn(8, 4, device=where), *torch.ones(2, 4, device=where)
        y = std.batch_norm(x, None, None, mean, variance, momentum=1.0)
        torch.testing.assert_close((y, mean), (F.batch_norm(x, None, None, training=True), x.mean(0)))


def _selective():
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE)


@pytest.mark.parametrize("options", [{}, {"context_fn": _selective}, {"use_reentrant": True}])
def test_checkpointing(where, options):
    inputs = leaves(where, ROWS, WIDTH)
    expected = torch.autograd.grad(rms_norm(*inputs).square().sum(), inputs)
    checkpoint(rms_norm, *inputs, **{"use_reentrant": False, **options}).square().sum().backward()
    assert all(torch.equal(leaf.grad, each) for leaf, each in zip(inputs, expected, strict=True))


def test_saved_tensors_that_come_back_in_another_layout(where):
    def transposed(*inputs):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.t().contiguous().t(), lambda t: t):
            return rms_norm(*inputs)

    assert_agree(transposed, their_rms_norm, leaves(where, ROWS, WIDTH))


def test_threads_that_have_done_no_gpu_work(kernels):
    x, weight = leaves(kernels, ROWS, WIDTH)
    expected = rms_norm(x, weight)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(y, expected) for y in pool.map(lambda _: rms_norm(x, weight), range(8)))


def test_state_is_updated_and_its_version_bumped(where):
    (x,) = leaves(where, (8, 4))
    mine, theirs = ([torch.zeros(4, device=where), torch.ones(4, device=where)] for _ in range(2))
    earlier = std.batch_norm_eval(x, None, None, *mine)
    for _ in range(2):
        assert_agree(
            lambda x: std.batch_norm(x, None, None, *mine),
            lambda x: F.batch_norm(x, *theirs, training=True),
            [x],
        )
    torch.testing.assert_close(mine, theirs)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.sum().backward()


def test_out_writes_in_place_and_bumps_the_version(where):
    x, residual, weight = (each.detach() for each in leaves(where, ROWS, ROWS, WIDTH))
    expected, versions = their_add_rms_norm(x, residual, weight), (x._version, residual._version)
    y, h = std.add_rms_norm(x, residual, weight, out=(x, residual))
    assert y is x and h is residual
    torch.testing.assert_close((x, residual), expected)
    assert x._version > versions[0] and residual._version > versions[1]


def test_an_input_changed_before_backward_is_noticed(best):
    x, weight = leaves(best, ROWS, WIDTH)
    branch = x * 2
    y = rms_norm(branch, weight)
    branch.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_the_global_determinism_switch(kernels):
    (table,), ids = leaves(kernels, (5, WIDTH)), torch.randint(5, (300,), device=kernels)
    assert not std.embedding(table, ids).grad_fn.driver.forward.deterministic
    torch.use_deterministic_algorithms(True)
    try:
        y = std.embedding(table, ids)
    finally:
        torch.use_deterministic_algorithms(False)
    assert y.grad_fn.driver.forward.deterministic
    cotangent = torch.randn_like(y)
    first, second = (torch.autograd.grad(y, table, cotangent, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    torch.testing.assert_close(first, torch.zeros_like(table).index_add(0, ids, cotangent), rtol=0, atol=1e-4)


def test_a_bad_index_is_raised_once(where):
    table, good = torch.randn(5, WIDTH, device=where), torch.tensor([1, 4], device=where)
    std.embedding(table, good)
    with pytest.raises(normgen.BadIndex, match="size 5"):
        std.embedding(table, good + 1)
        normgen.synchronize()
    assert torch.equal(std.embedding(table, good), table[good])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: std.rms_norm(x.requires_grad_(), out=torch.empty(ROWS)),
            "`out=` cannot be differentiated",
        ),
        (lambda x: std.rms_norm(x, out=torch.empty(ROWS, requires_grad=True)), "`out=` cannot be different"),
        (lambda x: std.rms_norm(x, np.ones(WIDTH, "f")), "ndarray, among PyTorch tensors"),
        (lambda x: std.rms_norm(x, torch.ones(WIDTH, device="meta")), "move one of them"),
        (lambda x: std.rms_norm(x, torch.ones(3)), "one name is one size"),
        (lambda x: std.rms_norm(x.to_sparse()), "sparse or nested"),
        (lambda x: std.rms_norm(x.cfloat()), "complex64"),
        (lambda x: std.rms_norm(x, out_dtype=torch.complex64), "out_dtype"),
        (lambda x: std.rms_norm(x, deterministic="yes"), "True or False"),
        (lambda x: std.rms_norm.vjp(x), "need no `vjp`"),
        (lambda x: x.untyped_storage().resize_(0) is None or std.rms_norm(x), "no values"),
    ],
)
def test_refusals(call, message):
    std.rms_norm(torch.ones(ROWS))
    with pytest.raises(normgen.CallError, match=message):
        call(torch.ones(ROWS))


def test_meta_tensors_give_shapes():
    y, h = std.add_rms_norm(*leaves("meta", ROWS, ROWS, WIDTH))
    assert y.is_meta and h.shape == ROWS and y.requires_grad


@pytest.mark.parametrize(
    "wrap", [lambda op: op, lambda op: torch.compile(op, backend="aot_eager", fullgraph=True)]
)
def test_state_with_a_history_is_refused(best, wrap):
    op = wrap(normgen.loads("op f(x: [N], s: [N]) -> y { y = x * s; s <- 2 * s }").f)
    x, state = leaves(best, 4, 4)
    before = state.detach().clone()
    op(x, state).sum().backward()
    assert torch.equal(x.grad, before) and torch.equal(state.grad, x) and torch.equal(state, 2 * before)
    tracked = state + 1
    with pytest.raises((normgen.CallError, RuntimeError), match="a result that autograd tracks"):
        op(x, tracked)
    assert torch.equal(tracked, state + 1)


@pytest.mark.parametrize("name", [name for name in dir(std) if name.endswith(("fp8", "int8"))])
def test_quantized_outputs_require_no_gradient(best, name):
    inputs = [each for each in programs_of(getattr(std, name)).op.inputs if each.default is None]
    y, scale, *_ = getattr(std, name)(*leaves(best, *[(2, 256)] * len(inputs), 256))
    assert not y.requires_grad and not scale.requires_grad


@pytest.mark.parametrize("formula", ["x ** 0", "(2 * x) ** (1 - 1)", "x ** w", "where(1 < 2, 3, x)"])
def test_a_formula_that_simplifies_to_a_constant_has_a_gradient_of_zero(where, formula):
    (x,) = leaves(where, 4)
    normgen.loads(f"op f(x: [N], w: [N] = 0) -> y: [N] {{ y = {formula} }}").f(x).sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))
