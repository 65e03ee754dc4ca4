"""Values at which a plausible translation differs from PyTorch: integers that wrap, tails, NaN and writes."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import normgen
from normgen.torch import trace
from tests.offload.support import DEVICE, step
from tests.translation.test_assumptions import assert_agrees, normal, tensor

inf, nan = math.inf, math.nan
INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64


def assert_traces(code, *inputs, **tolerances):
    assert_agrees(trace(code, *inputs), code, *inputs, **tolerances)


@pytest.mark.parametrize(
    "code",
    [
        lambda x: ~x,
        lambda x: (~x).float(),
        lambda x: x * x,
        lambda x: (x * x).long() // 3,
        lambda x: x + 100 > x,
        lambda x: (-x).abs(),
        lambda x: (x << 5) >> 2,
        lambda x: x**3,
        lambda x: x.sum() + x.amax(),
        lambda x: x.cumsum(0, dtype=torch.int8),
        lambda x: x.to(torch.int8) + x.to(torch.uint8),
        lambda x: x.clone().logical_and_(x - 1),
    ],
)
def test_integers_wrap_at_their_own_width(code):
    op = trace(code, tensor([1, 2, 3]))
    for dtype in INTEGERS:
        limits = torch.iinfo(min(dtype, torch.int32, key=lambda of: of.itemsize))
        x = tensor([0, 1, 2, 100, limits.max // 3, limits.max, limits.min], dtype)
        assert_traces(code, x)
        assert_agrees(op, code, x)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_a_cast_to_an_integer_truncates(dtype):
    x = torch.tensor([-1.9, -0.5, 0.5, 1.5, 2.5, 126.9, 300.0])
    assert torch.equal(trace(lambda x: x.to(dtype), x)(x.to(DEVICE)).cpu(), x.long().to(dtype))


@pytest.mark.parametrize(
    "function",
    [torch.erfc, torch.expm1, torch.sigmoid, F.logsigmoid, F.softplus, F.elu, F.selu, F.celu, F.mish, F.silu],
)
def test_a_tail_keeps_its_digits(function):
    x = tensor([-30.0, -9.0, -1e-9, 1e-9, 4.0, 9.0])
    torch.testing.assert_close(trace(function, x)(x), function(x.double()).float(), rtol=2e-5, atol=0)


def test_lerp_reaches_its_end():
    start, end = tensor([1e30, -1e30]), tensor([1.0, 2.0])
    assert_traces(lambda start, end: torch.lerp(start, end, 1), start, end)
    assert_traces(torch.lerp, start, end, torch.ones_like(end))


@pytest.mark.parametrize("k", [1, 2, 4, 5, 6])
def test_nan_is_the_last_of_the_smallest(k):
    x = tensor([[nan, 3, inf, -inf, torch.finfo().max, 1], [nan, nan, nan, nan, nan, inf]])
    assert_traces(lambda x: x.topk(k, largest=False).values, x)
    assert_traces(lambda x: tuple(x.topk(k, largest=False)), x[:1])


def test_the_smallest_integers():
    assert_traces(lambda x: tuple(x.topk(2, largest=False)), tensor([5, -(2**63), 2**63 - 1, 0]))


@pytest.mark.parametrize(
    "code",
    [
        lambda x, y: x.clamp(min=0) + x.clamp(-1, 1) + x.clamp_max(1),
        lambda x, y: x.clamp(min=y) + x.clamp(y, y + 1),
        lambda x, y: F.hardswish(x / y),
        lambda x, y: F.cosine_similarity(x * 1e-9, y, 0),
    ],
)
def test_a_gradient_at_a_kink_is_pytorchs(code):
    inputs = [tensor(values).requires_grad_() for values in ([0.0, 1.0, -1.0, 3.0], [1.0, 1.0, -2.0, 1.0])]
    torch.testing.assert_close(step(trace(code, *inputs), inputs), step(code, inputs))


def test_a_cast_to_fp8_overflows_as_pytorchs_does():
    x = tensor([1.0, 448.0, 460.0, 1e6, -inf])
    assert_traces(lambda x: x.to(torch.float8_e4m3fn).float(), x)
    assert_traces(lambda x: x.clamp(-57344, 57344).to(torch.float8_e5m2).float(), x)
    with pytest.raises(normgen.Error, match="clamp"):
        trace(lambda x: x.to(torch.float8_e5m2), x)


def test_a_copy_and_then_a_write_at_positions():
    def code(c, d, i, v):
        c.copy_(d)
        c[i] = v

    assert_traces(code, normal(5, 3), normal(5, 3), tensor([3, -1]), normal(2, 3))
    assert_traces(code, normal(5, 3), normal(3), tensor([2]), normal(3))
    op = trace(code, normal(5, 3), normal(5, 3), tensor([3, -1]), normal(2, 3))
    with pytest.raises(normgen.CallError, match="only if"):
        op(normal(5, 3), normal(5, 3), tensor([], torch.int64), normal(0, 3))


def test_a_write_to_a_slice_that_spans_only_the_example():
    def code(x):
        x[:, :4].zero_()

    assert_traces(code, normal(3, 4))
    with pytest.raises(normgen.CallError):
        trace(code, normal(3, 4))(normal(3, 6))


def test_a_write_through_a_selection_by_a_tensor_is_refused():
    with pytest.raises(normgen.Error, match="selected a view"):
        trace(lambda x, i: x[i].mul_(2), normal(3, 4), tensor(1))


@pytest.mark.parametrize("index", [[[0], [2]], [[1, 0]], [[2]], [[0, 1, 2], [2, 2, 0]]])
@pytest.mark.parametrize("dim", [0, 1])
def test_an_index_that_is_narrower_than_its_target(dim, index):
    for code in (
        lambda x, index, source: x.scatter_add(dim, index, source),
        lambda x, index, source: x.scatter_add(dim, index, source[: index.shape[0], : index.shape[1]]),
        lambda x, index, source: (x * source).gather(dim, index),
    ):
        assert_traces(code, normal(3, 4), tensor(index), normal(3, 4))


def test_a_count_as_a_position():
    def code(x):
        return x.gather(1, (x > 0).sum(-1, keepdim=True).clamp(max=3))

    assert_agrees(trace(code, normal(3, 4)), code, normal(9, 6))


def test_a_product_of_sizes_as_a_position():
    def code(x):
        return x.roll(x.shape[0] * x.shape[0], 1)

    assert_agrees(trace(code, normal(2, 7)), code, normal(3, 5))


def test_a_window_is_not_taken_for_an_axis_of_its_size():
    assert_traces(lambda x: F.local_response_norm(x, 4, 0.5).unflatten(-1, (-1, 4)), normal(2, 6, 8))


def test_each_element_of_a_broadcast_value_has_its_own_dropout():
    x = torch.ones(64, device=DEVICE)
    kept = trace(lambda x: F.dropout(x.expand(64, -1)), x)(x, seed=1) > 0
    assert kept.any(0).all() and not kept.all(0).any()


@pytest.mark.parametrize("padding, dilation", [(0, 1), (1, 1), (1, 2)])
def test_max_pooling_picks_the_element_that_pytorch_does(padding, dilation):
    def code(x):
        return F.max_pool2d(x, 3, 2, padding, dilation, ceil_mode=True, return_indices=True)

    torch.manual_seed(0)
    ties = torch.randint(2, (3, 1, 8, 9), device=DEVICE).float()
    x = torch.cat([ties, ties.masked_fill(ties > 0, nan), torch.full_like(ties, -inf)]).requires_grad_()
    op = trace(code, normal(2, 1, 7, 7))
    torch.testing.assert_close(op(x), code(x), equal_nan=True)
    torch.testing.assert_close(*(step(lambda x, f=f: f(x)[0], [x]) for f in (op, code)), equal_nan=True)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("labels", [[0, -100, 2], [-100, -100, -100]])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_ignored_labels_count_nowhere(reduction, labels, smoothing):
    def code(x, labels, weight):
        return F.cross_entropy(x, labels, weight, reduction=reduction, label_smoothing=smoothing)

    inputs = normal(3, 4).requires_grad_(), tensor(labels), tensor([0.5, 1.0, 0.0, 2.0])
    op = trace(code, normal(5, 7), tensor([1] * 5), normal(7))
    torch.testing.assert_close(step(op, inputs), step(code, inputs), equal_nan=True)


@pytest.mark.parametrize(
    "code",
    [
        lambda x, ids: F.cross_entropy(x, ids),
        lambda x, ids: F.one_hot(ids, 4) * x,
        lambda x, ids: x.scatter(1, ids[:, None], 1.0),
        lambda x, ids: ids.bincount(minlength=4) * x,
    ],
)
def test_a_class_that_does_not_exist_raises(code):
    op = trace(code, normal(2, 4), tensor([0, 1]))
    with pytest.raises(normgen.BadIndex):
        op(normal(2, 4), tensor([0, 4]))
        normgen.synchronize()


def test_a_weight_that_would_widen_a_binary_cross_entropy_is_refused():
    """PyTorch keeps the prediction's dtype, though its fake tensors promote."""
    chances = tensor([0.25, 0.5]).half()
    with pytest.raises(normgen.Error, match="these dtypes"):
        trace(F.binary_cross_entropy, chances, chances.clone(), chances.float())


def test_a_sure_prediction_has_pytorchs_slope():
    inputs = tensor([0.0, 1.0, 0.0, 1.0, 1e-20, 0.3]).requires_grad_(), tensor([0.0, 1.0, 1.0, 0.0, 0.5, 0.5])
    code = partial(F.binary_cross_entropy, reduction="none")
    torch.testing.assert_close(step(trace(code, *inputs), inputs), step(code, inputs))


@pytest.mark.parametrize("include_self", [False, True])
def test_the_old_value_shares_a_tied_maximum(include_self):
    def code(old, ids, new):
        return old.scatter_reduce(0, ids, new, "amax", include_self=include_self)

    old, new = tensor([0.0, 5.0, -inf, 1.0]).requires_grad_(), tensor([0.0, 0.0, 2.0, -inf]).requires_grad_()
    inputs = old, tensor([0, 0, 1, 2]), new
    torch.testing.assert_close(step(trace(code, *inputs), inputs), step(code, inputs))


@pytest.mark.parametrize("how", [{"scale_factor": 41}, {"scale_factor": 3}, {"size": 74}, {"size": 10}])
def test_nearest_interpolation_has_the_roundings_of_pytorchs_positions(how):
    def code(x):
        return F.interpolate(x, **how)

    assert_agrees(trace(code, normal(2, 2, 5)), code, normal(2, 2, 14), rtol=0, atol=0)


@pytest.mark.parametrize("factors", [(2,), (4,), (2, 2), (3, 2), (2, 2, 2)])
@pytest.mark.parametrize("special", [nan, inf])
def test_linear_upsampling_spreads_a_neighbours_nan_to_the_border(factors, special):
    def code(x):
        return F.interpolate(x, None, factors, ("linear", "bilinear", "trilinear")[len(factors) - 1])

    x = normal(2, 3, *[4] * len(factors)).detach()
    x[(0, 0, *[1] * len(factors))] = x[(1, 0, *[2] * len(factors))] = special
    actual, expected = trace(code, x)(x), code(x)
    assert expected[(0, 0, *[0] * len(factors))].isnan()
    if factors == (3, 2):  # where a point falls on an element, rounding decides which neighbour it reads
        actual, expected = actual[:, :, 0], expected[:, :, 0]
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_a_class_weight_counts_only_where_a_margin_is_missed():
    def code(x, labels, weight):
        return F.multi_margin_loss(x, labels, weight=weight, reduction="none")

    x = tensor([[0.0, 9.0, 1.0], [0.0, 1.0, 9.0], [0.0, 1.0, 2.0], [0.0, 1.0, 2.0]])
    inputs = x, tensor([1, 2, 1, 0]), tensor([2.0, inf, nan])
    torch.testing.assert_close(trace(code, *inputs)(*inputs), tensor([0.0, 0.0, inf, 10 / 3]))


def test_a_floor_division_of_reals_is_exact():
    x = tensor([5.9999995, 6.0, -1e-30, -6.0000005, inf, 0.0])
    assert_traces(lambda x: (x // 3, x.div(7, rounding_mode="floor"), x % 2), x, rtol=0, atol=0)


@pytest.mark.parametrize(
    "draw, mean, deviation",
    [
        (torch.rand_like, 0.5, 12**-0.5),
        (lambda x: torch.empty_like(x).uniform_(2, 4), 3, 3**-0.5),
        (lambda x: torch.randn_like(x) - torch.randn(x.shape, device=x.device), 0, 2**0.5),
        (lambda x: torch.empty_like(x).normal_(1, 3), 1, 3),
        (lambda x: torch.empty_like(x).exponential_(2), 0.5, 0.5),
        (lambda x: torch.bernoulli(x * 0.2), 0.2, 0.4),
        (lambda x: F.dropout1d(x[..., None], 0.5), 1, 1),
    ],
)
def test_random_numbers_have_pytorchs_distributions(draw, mean, deviation):
    x = torch.ones(200, 200, device=DEVICE)
    op = trace(draw, x[:2, :3])
    draws = op(x, seed=1)
    assert draws.mean().item() == pytest.approx(mean, abs=0.03 * deviation)
    assert draws.std().item() == pytest.approx(deviation, rel=0.03)
    assert torch.equal(draws, op(x, seed=1)) and not torch.equal(draws, op(x, seed=2))


def test_a_uniform_draw_in_half_precision_stays_below_one():
    x = torch.ones(20000, dtype=torch.bfloat16, device=DEVICE)
    assert 0.99 < trace(torch.rand_like, x)(x, seed=1).max() < 1
