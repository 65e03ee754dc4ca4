"""`linear_loss` gives what the whole logits would, and the backend uses it."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import normgen
from normgen.torch import linear_loss, losses, trace
from normgen.torch.compiling import logits
from tests.devices import can_emulate
from tests.offload.compiling import check, compiled, logged
from tests.offload.support import DEVICE, assert_same, random, step
from tests.torch.places import emulated

WORDS = 11
OPS = normgen.loads("""
op distil(x: [..., V], teacher: [..., V], scale: [V], mask: bool[...], heat = 1)
        -> (loss: [...], best: i64[..., 1], top: [V]) {
    loss = where(mask, -sum(softmax(teacher, V) * log_softmax(x * scale / heat, V), V), 0)
    best = argmax(x, V)
    top = scale * 2
}
op by_step(x: [B, T, V], weights: [T, B]) -> loss: [B, T] { loss = logsumexp(x, V) * weights }
op centred(x: [N, V]) -> loss: [N] { loss = sum((x - mean(x, N)) ** 2, V) }
op placed(x: [N, V]) -> loss: [N] { loss = sum(x, V) * index(N) }
op averaged(x: [N, V]) -> loss: [N] { loss = sum(x, V) / size(N) }
op dropped(x: [N, V], seed: int) -> loss: [N] { loss = sum(dropout(x, 0.5, seed), V) }
op counting(x: [N, V], calls: []) -> loss: [N] { loss = sum(x, V); calls <- calls + 1 }
op total(x: [N, V]) -> loss: [N] { loss = sum(x, V) }
op rounded(x: [N, V]) -> loss: [N] { loss = sum(floor(x), V) }
op whole(x: [N, V]) -> y { y = x * 2 }
""")


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    torch.manual_seed(0)
    torch.compiler.reset()
    monkeypatch.setattr(losses, "_ROWS", 2)
    monkeypatch.setattr(logits, "LARGE_LOGITS", 0)


def layer(*rows, dtype=torch.float32):
    return [random(*shape, dtype=dtype) for shape in ((*rows, 4), (WORDS, 4), (WORDS,))]


def labels_for(*rows):
    labels = torch.randint(WORDS, rows, device=DEVICE)
    return labels.masked_fill(labels == 3, -100)


@pytest.mark.parametrize("rows", [(3, 7), (1,), (), (0, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_cross_entropy(rows, dtype):
    def ours(hidden, weight, bias):
        return (
            linear_loss(normgen.std.cross_entropy, hidden, weight, labels=labels, bias=bias, smoothing=0.1)
            / 7
        )

    def whole(*tensors):
        scores = F.linear(*tensors).float().view(-1, WORDS)
        return F.cross_entropy(scores, labels.flatten(), reduction="sum", label_smoothing=0.1) / 7

    inputs, labels = layer(*rows, dtype=dtype), labels_for(*rows)
    tolerance = 1e-4 if dtype is torch.float32 else 8 * torch.finfo(dtype).eps
    for actual, expected in zip(step(ours, inputs), step(whole, inputs), strict=True):
        scale = expected.abs().max().item() if expected.numel() else 0
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)


def test_no_product_has_all_the_rows(monkeypatch):
    rows, linear = [], F.linear
    monkeypatch.setattr(
        F, "linear", lambda hidden, *others: rows.append(len(hidden)) or linear(hidden, *others)
    )
    linear_loss(normgen.std.cross_entropy, *layer(5, 6)[:2], labels_for(5, 6)).backward()
    assert sum(rows) == 30 and max(rows) == 8


def test_other_inputs_get_gradients_and_other_outputs_none():
    inputs, mask = [*layer(3, 5)[:2], random(3, 5, WORDS), random(WORDS)], labels_for(3, 5) > 2
    total, *others = linear_loss(OPS["distil"], *inputs, mask, heat=2.0)
    rows, *expected = OPS["distil"](F.linear(*inputs[:2]), *inputs[2:], mask, heat=2.0)
    assert_same([total, *others], [rows.sum(), *expected])
    assert not any(other.requires_grad for other in others)
    for _ in range(2):
        actual = torch.autograd.grad(total * 3, inputs, retain_graph=True)
    assert_same(actual, torch.autograd.grad(rows.sum() * 3, inputs), 1e-4)


def test_the_kernels_under_a_checkpoint():
    if DEVICE == "cpu" and not can_emulate():
        pytest.skip("needs a GPU, or g++ on x86-64 Linux for the emulator")

    def ours(hidden, weight):
        return linear_loss(normgen.std.cross_entropy, hidden.sin(), weight, labels)

    inputs, labels = layer(3, 4, dtype=torch.bfloat16)[:2], labels_for(3, 4)
    expected = step(
        lambda x, w: F.cross_entropy(F.linear(x.sin(), w).float().mT, labels, reduction="sum"), inputs
    )
    with emulated() if DEVICE == "cpu" else nullcontext():
        assert_same(step(partial(checkpoint, ours, use_reentrant=False), inputs), expected, 2**-4)


def test_an_op_that_keeps_no_logits():
    hidden, weight, _ = layer(7)
    assert_same(
        step(partial(linear_loss, OPS["total"]), [hidden, weight]),
        step(lambda *both: F.linear(*both).sum(), [hidden, weight]),
        1e-4,
    )


def test_named_axes_and_a_second_derivative():
    def penalty(total):
        slopes = torch.autograd.grad(total**2, inputs, create_graph=True)
        return [total, *torch.autograd.grad(sum(slope.square().sum() for slope in slopes), inputs)]

    inputs = hidden, weight, weights = [*layer(5, 3)[:2], random(3, 5)]
    expected = penalty(OPS["by_step"](F.linear(hidden, weight), weights).sum())
    assert_same(penalty(linear_loss(OPS["by_step"], *inputs)), expected, 1e-3)


def test_a_traced_op_under_autocast_and_without_gradients():
    (hidden, weight, _), labels = layer(9), labels_for(9)
    op = trace(lambda x, y: F.cross_entropy(x.float(), y, reduction="none"), random(9, WORDS), labels)
    with torch.autocast(DEVICE, torch.bfloat16):
        actual = step(lambda *both: linear_loss(op, *both, labels), [hidden, weight])
        expected = step(
            lambda *both: F.cross_entropy(F.linear(*both).float(), labels, reduction="sum"), [hidden, weight]
        )
    assert_same(actual, expected, 2**-5)
    with torch.no_grad():
        assert not linear_loss(op, hidden, weight, labels).requires_grad


@pytest.mark.parametrize(
    "name, cause",
    [
        *((name, "each row by itself") for name in ("centred", "placed", "averaged", "dropped")),
        ("counting", "writes no state"),
        ("whole", "one number for each row"),
    ],
)
def test_an_op_that_chunks_would_change_is_refused(name, cause):
    with pytest.raises(normgen.CallError, match=cause):
        linear_loss(OPS[name], *layer(6)[:2])


def test_bad_arguments_are_refused():
    hidden, weight, bias = layer(3, 4)
    for arguments, keywords, cause in (
        ((F.cross_entropy, hidden, weight), {}, "takes an op"),
        ((normgen.std.cross_entropy, hidden, weight.T, labels_for(3, 4)), {}, "`weight`"),
        ((normgen.std.cross_entropy, hidden, weight, labels_for(3, 4)), {"bias": bias[1:]}, "`bias`"),
        ((normgen.std.cross_entropy, hidden, weight, labels_for(4, 3)), {}, "rows"),
    ):
        with pytest.raises(normgen.CallError, match=cause):
            linear_loss(*arguments, **keywords)


def shifted(hidden, weight, bias, labels):
    scores = (F.linear(hidden, weight, bias).float() / 3).tanh() * 3
    return F.cross_entropy(scores[..., :-1, :].contiguous().view(-1, WORDS), labels[:, 1:].flatten())


def summed(hidden, weight, bias, labels):
    scores = F.linear(hidden, weight, bias).flatten(0, 1)
    scores = scores * scores / 9
    return F.cross_entropy(
        scores, labels.flatten().abs() % WORDS, reduction="sum", ignore_index=2, label_smoothing=0.2
    )


def returned(hidden, weight, bias, labels):
    scores = F.linear(hidden, weight, bias)
    return F.cross_entropy(scores.view(-1, WORDS), labels.view(-1)), scores


def reordered(hidden, weight, bias, labels):
    return F.cross_entropy(F.linear(hidden, weight, bias).transpose(0, 1).reshape(-1, WORDS), labels.view(-1))


@pytest.mark.parametrize(
    "function, is_used", [(shifted, True), (summed, True), (returned, False), (reordered, False)]
)
def test_the_backend_uses_it_where_nothing_else_reads_the_logits(function, is_used):
    assert ("linear_loss" in check(function, [*layer(3, 6), labels_for(3, 6)], 1e-4).ops) == is_used


def test_the_backend_uses_it_at_any_size():
    with logged() as log:
        ours = compiled(summed)
        for rows in ((3, 6), (4, 5), (2, 9)):
            inputs = [*layer(*rows), labels_for(*rows)]
            assert_same(step(ours, inputs), step(summed, inputs), 1e-4)
    assert log.ops.count("linear_loss") == len(log.reports) == 2


def averaged(hidden, weight, bias, labels):
    return F.cross_entropy(F.linear(hidden, weight, bias).view(-1, WORDS), labels.view(-1))


def test_the_backend_gives_no_gradient_to_a_loss_that_has_none():
    def truncated(hidden, weight, labels):
        return F.cross_entropy(F.linear(hidden, weight).to(torch.int32).to(torch.float32), labels)

    assert not compiled(truncated)(*layer(6)[:2], labels_for(6)).requires_grad


def test_a_loss_without_a_slope_has_a_gradient_where_the_whole_logits_would():
    def floored(hidden, weight, labels):
        return F.cross_entropy(F.linear(hidden, weight).div(2, rounding_mode="floor"), labels)

    hidden, weight, _ = layer(6)
    compiled(floored)(hidden, weight, labels_for(6)).backward()
    assert not hidden.grad.any() and not weight.grad.any()
    assert not OPS["rounded"](F.linear(hidden, weight)).requires_grad
    assert not linear_loss(OPS["rounded"], hidden, weight).requires_grad


def test_a_batch_without_labels_has_no_loss_and_leaves_the_weights_alone():
    inputs = [*layer(3, 6), torch.full((3, 6), -100, device=DEVICE)]
    with logged() as log:
        actual = step(compiled(averaged), inputs)
    torch.testing.assert_close(actual, step(averaged, inputs), equal_nan=True)
    assert actual[0].isnan() and not any(map(torch.any, actual[1:])) and "linear_loss" in log.ops


@pytest.mark.parametrize("rows, bias", [((3, 6), (1, WORDS)), ((3, 6), (6, WORDS)), ((), (WORDS,))])
def test_the_backend_takes_any_shapes_that_a_linear_layer_does(rows, bias):
    check(averaged, [*layer(*rows)[:2], random(*bias), labels_for(*rows).abs() % WORDS], 1e-4)
