"""The backend does all that Dynamo's graph did: aliases, writes, randomness, hooks and higher derivatives."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normgen
from normgen.torch.compiling import boundaries, sites
from tests.offload.compiling import check, check_module, compiled, logged, strides
from tests.offload.support import DEVICE, assert_same, random, randomised, step

ROW, MATRIX = (3, 5, 8), (8, 8)


@pytest.fixture(autouse=True)
def _any_size_is_large(monkeypatch):
    monkeypatch.setattr(boundaries, "LARGE", 0)


@torch.library.custom_op("normgen_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


def input_written(x, y):
    before = x.sin() + y
    x.mul_(2)
    return before * x.cos()


def input_written_through_a_view(x, y):
    before = x.exp()
    x[0].zero_()
    return before + x + y


def view_taken_before_a_write(x, y):
    t = x + y
    view = t[1]
    t.relu_()
    return view * 2


def base_read_after_a_write(x, y):
    t = x * y
    t[:, 1:3] += 1
    return t.sin()


def slices_written(x, y):
    t = torch.empty_like(x)
    t[..., ::2] = x[..., :4] * y[..., 4:]
    t[..., 1::2] = x[..., 4:].sin()
    return t + 1


def aliased_results(x, y):
    t = (x * y).transpose(0, 1)
    return t, t[1], t.expand(2, -1, -1, -1), x, x.view(15, 8), x.clone(), (x + 1).contiguous()


def equal_results(x, y):
    t = x + y
    return t, t.clone(), t * 1


def written_through_idle_dropout(x, y):
    t = x + y
    F.dropout(t, 0.5, training=False).view(-1).mul_(2)
    return t.sin()


def written_by_a_library(x, y):
    t = x + y
    before = t.sin()
    double_(t)
    return before + t.cos()


def reshaped_in_place(x, y):
    t = x[:, :3, :3] * 2
    before = t + y[:, :3, :3].sin()
    t.transpose_(0, 1)
    return before * t.exp()


def written_with_out(x, y):
    t = x.exp()
    before = t + 1
    torch.mul(x, y, out=t)
    return before * t


def written_after_a_product(x, y):
    t = x.exp()
    product = t @ y.mT
    t += 1
    return product.sin(), t * 2


def cached(x, y):
    places = torch.arange(2, device=x.device) * 2
    keys = x.index_copy_(1, places, y[:, :2].sin() * 2)
    y.mul_(0.5).add_(keys.cos())
    return (keys * 2) @ y.mT, keys


def counted(x, y):
    before = y * 2
    x += before.sin()
    y.copy_(x * 3)
    return before, x + y


def written_under_two_names(x, y):
    before = x.sin() + 1
    torch.add(x.float(), y, out=x)
    t = x * y
    torch.mul(t, t.add_(1), out=y)
    return before + y, t


def data_replaced(x, y):
    before = (x * 2).mean(-1) + y.sin().sum(-1)
    x.data = x.to(x.dtype)  # as a router does that casts its own weight
    y.data = y[..., :4].cos()
    return before + x.exp().sum(-1) + (y * 2).mean(-1)


WRITERS = [
    *(cached, counted, written_under_two_names, data_replaced),
    *(input_written, input_written_through_a_view, view_taken_before_a_write, base_read_after_a_write),
    *(slices_written, aliased_results, equal_results, written_through_idle_dropout, written_by_a_library),
    *(reshaped_in_place, written_with_out, written_after_a_product),
]


def sharing(tensors):
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [(addresses.index(address), strides(of)) for address, of in zip(addresses, tensors, strict=True)]


@pytest.mark.parametrize("function", WRITERS)
def test_writes_and_aliases(function):
    def run(callee):
        torch.manual_seed(0)
        inputs = [random(*ROW).detach(), random(*ROW).detach()]
        results = callee(*inputs)
        return [*inputs, *(results if isinstance(results, tuple) else [results])]

    with logged() as log:
        actual, expected = run(compiled(function)), run(function)
    assert_same(actual, expected, 1e-4)
    assert sharing(actual) == sharing(expected) and log.ops


@pytest.mark.parametrize("function", [view_taken_before_a_write, base_read_after_a_write, slices_written])
def test_gradients_through_writes(function):
    check(function, [random(*ROW), random(*ROW)], 1e-4)


def test_pytorch_still_copies_a_slice_that_an_op_could_store_densely(monkeypatch):
    def function(x, y):
        part = (x.sin() + 1)[..., 1:]
        double_(y)
        double_(copy := part.contiguous())
        return part + copy

    monkeypatch.setattr(sites, "_fault", lambda site: "slow" * (site.call.definition.op.name == "copy"))
    inputs = random(*ROW).detach(), random(*ROW).detach()
    assert_same([compiled(function)(*inputs)], [function(*inputs)], 1e-4)


def strided_like_a_slice(x):
    part = x.sin()[..., 1:]
    return part.as_strided((2, 3, 3), part.stride()) * 2


def strided_beyond_a_slice(x):
    return (x.sin() + 1)[1].add_(1).as_strided((9,), (2,), 33).cos()


def scattered_by_strides(x):
    return torch.as_strided_scatter((x.sin() + 1)[..., :4], x[0, 0, :2], (2,), (8,)).cos()


@pytest.mark.parametrize("function", [strided_like_a_slice, strided_beyond_a_slice, scattered_by_strides])
def test_as_strided_finds_all_the_memory_of_a_view(function):
    x = random(*ROW).detach()
    with logged() as log:
        assert_same([compiled(function)(x)], [function(x)], 1e-4)
    assert log.ops


def test_an_op_writes_a_cache_and_autograd_hears_of_it():
    def function(cache, places, x):
        y = x.sin()
        return y, cache.index_copy_(0, places, y * 2).sum()

    cache, w = random(6, 8).detach(), random(8)
    product = cache * w
    with logged() as log:
        compiled(function)(cache, torch.tensor([4, 1], device=DEVICE), x := random(2, 8).detach())
    assert any("index_copy" in title for title in log.ops) and not log.left
    assert_same([cache[[4, 1]]], [x.sin() * 2])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def read_around_a_write(x, y, z):
    before = y.sin()
    x.add_(1)
    return before * (z @ z.mT).sum() + y


def cast_around_a_write(x, y, z):
    with torch.autocast(DEVICE, torch.float16):
        before = y @ z.mT
        x.add_(1)
        return before + y @ z.mT


@pytest.mark.parametrize("function, tolerance", [(read_around_a_write, 1e-4), (cast_around_a_write, None)])
def test_inputs_that_overlap_only_in_a_later_call(function, tolerance):
    ours, z = compiled(function), random(*ROW).detach()
    ours(random(*ROW).detach(), random(*ROW).detach(), z)
    x = random(*ROW).detach()
    twin = x.clone()
    assert_same([ours(x, x[:], z)], [function(twin, twin[:], z)], tolerance)


@pytest.mark.parametrize("writes", ["buffer", "argument", "buffer in a checkpoint"])
def test_an_argument_that_comes_to_overlap_a_buffer_is_refused(writes):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(random(*ROW).detach())

        def step(self, x):
            read, written = (self.total, x) if writes == "argument" else (x, self.total)
            before = read.sin()
            written.add_(1)
            return before * 2 + read

        def forward(self, x):
            return checkpoint(self.step, x, use_reentrant=False) if "checkpoint" in writes else self.step(x)

    model = Counting()
    ours = compiled(model)
    ours(random(*ROW).detach())
    before = model.total.clone()
    with pytest.raises(normgen.CallError, match="shares memory with a parameter or a buffer"):
        ours(model.total[:])
    assert torch.equal(model.total, before)


def test_what_an_op_keeps_for_backward_may_be_overwritten():
    def function(x, w):
        t = x @ w
        y = F.layer_norm(t * 1.5, (8,))  # PyTorch keeps the product with 1.5, and an op keeps `t`
        t[0].zero_()
        return y + t

    check(function, [random(*ROW), random(*MATRIX)], 1e-4)


def test_a_norm_that_runs_twice_updates_its_statistics_in_order():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(5, momentum=0.5)

        def forward(self, x):
            old = self.norm.running_mean.clone()
            return self.norm(x * 2) + self.norm(x + 3) + (old + self.norm.running_var)[:, None]

    check_module(Twice(), random(*ROW))


def test_dropout_follows_the_generator_and_backward_has_its_mask():
    x, ours = (
        random(64, 64),
        compiled(lambda x: F.dropout(x.exp(), 0.25) + F.dropout(x * 0 + 1000, 0.5).detach()),
    )
    with logged() as log:
        torch.manual_seed(1)
        first, second = ours(x), ours(x)
    torch.manual_seed(1)
    assert torch.equal(ours(x), first) and not torch.equal(first, second) and len(log.ops) == 1
    (gradient,) = torch.autograd.grad(first.sum(), x)
    assert 0.2 < (gradient == 0).float().mean() < 0.3
    other = first - gradient
    assert ((other.abs() < 0.5) | ((other - 2000).abs() < 0.5)).all() and 0.45 < (
        other > 1
    ).float().mean() < 0.55


def block(x, w):
    return x + F.dropout(F.gelu(F.layer_norm(x, (8,)) @ w), 0.5) @ w


def test_a_checkpoint_keeps_only_its_inputs_and_draws_the_same_masks():
    def run(function):
        kept, inputs = [], [random(*ROW), random(*MATRIX)]
        with torch.autograd.graph.saved_tensors_hooks(lambda of: kept.append(of) or of, lambda of: of):
            y = function(*inputs)
        return [y, *torch.autograd.grad(y.sum(), inputs)], sum(tensor.numel() for tensor in kept)

    found = []
    with logged() as log:
        for function in (
            compiled(block),
            compiled(lambda *inputs: checkpoint(block, *inputs, use_reentrant=False)),
            lambda *inputs: checkpoint(compiled(block), *inputs, use_reentrant=False),
        ):
            torch.manual_seed(0)
            found.append(run(function))
    for results, kept in found[1:]:
        assert_same(results, found[0][0])
        assert kept <= 3 * 5 * 8 + 8 * 8 < found[0][1]
    assert len(log.reports[1].swapped) == 3


def test_a_batch_norm_in_a_checkpoint():
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.norm = nn.Conv1d(5, 5, 5, padding=2), nn.BatchNorm1d(5, momentum=0.3)

        def forward(self, x):
            return checkpoint(
                lambda x: (self.norm(self.convolution(x).sin()) + x).relu(), x, use_reentrant=False
            )

    assert len(check_module(Checkpointed(), random(*ROW), fullgraph=False).ops) == 1


def mlp():
    layers = nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)
    return randomised(nn.Sequential(*layers))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.both, self.last = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        y = self.norm(x)
        q, k, v = self.both(y).chunk(3, -1)
        return ((q @ k.mT).softmax(-1) @ v + self.last(y)).tanh()


@pytest.mark.parametrize("make", [mlp, lambda: randomised(Branching())])
def test_a_gradient_penalty(make):
    def penalised(model, x):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])

    model, x = make(), random(*ROW)
    assert_same(penalised(compiled(model), x), penalised(model, x), 1e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: (x * (w[0] > 0) + b.detach()).sin(),
        lambda x, w, b: (F.linear(x, w, b).detach() * x).sin(),
        lambda x, w, b: (x.sin() * 2, (x @ w + b).argmax(-1) + x[..., 0]),
    ],
)
def test_a_weight_that_is_cut_off_gets_no_gradient_and_so_no_decay(function):
    inputs = [random(*ROW), random(*MATRIX), random(8)]
    check(function, inputs, 1e-4)
    sum(result.sum() for result in compiled(function)(*inputs)).backward()
    assert [tensor.grad is None for tensor in inputs] == [False, True, True]


def stream_and_norm(x, w, b):
    stream = x + x.sin()
    return stream, F.linear(F.layer_norm(stream, (8,), b), w)


def two_branches(x, w, b):
    shared = x.sin()
    return shared.type_as(b) * 2, shared * F.linear(x, w, b).tanh()


def unused_input(x, w, b):
    hidden = F.linear(x, w)
    return hidden * 2, (hidden * b).sin()


@pytest.mark.parametrize("function", [stream_and_norm, two_branches, unused_input])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_weight_behind_an_unused_result_gets_no_gradient(function, create_graph):
    inputs, ours = [random(*ROW), random(*MATRIX), random(8)], compiled(function)
    for used in (0, 1, 0, 0):  # the last takes the fast path
        actual, expected = (
            torch.autograd.grad(
                each(*inputs)[used].sum(), inputs, allow_unused=True, create_graph=create_graph
            )
            for each in (ours, function)
        )
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
        assert (actual[2] is None) == (used == 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x * w).floor() + 1,
        lambda x, w: (x * w).round() * 2,
        lambda x, w: torch.div(x * w, 2, rounding_mode="floor").sin(),
        lambda x, w: torch.cat([x, w])[:3] * 2 + 1,
        lambda x, w: torch.stack([x * 2, w * 3])[0] + 1,
        lambda x, w: x * 2 + F.pad(w, (0, 0, 3, 0))[:3],
    ],
)
def test_a_gradient_of_zeros_stays_one_and_so_decays_its_weight(function):
    inputs = [random(3, 8), random(3, 8)]
    actual, expected = (
        torch.autograd.grad(of(*inputs).sum(), inputs) for of in (compiled(function), function)
    )
    torch.testing.assert_close(actual, expected)
    assert not actual[1].any()


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("reads", [0, 1])
def test_a_bias_that_is_not_finite_gets_its_gradient(reads, create_graph):
    def function(x, w, b):
        y = F.linear(x, w, b) * 2
        return y + b if reads else y + 1

    inputs = [random(*ROW), random(*MATRIX), random(8)]
    inputs[2].data[:3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    actual, expected = (
        [y := of(*inputs), *torch.autograd.grad(y.sum(), inputs, create_graph=create_graph)]
        for of in (compiled(function), function)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_hooks_and_graph_breaks():
    def run(compile):
        torch.manual_seed(0)
        model, seen = mlp(), []
        model[1].register_forward_hook(lambda module, inputs, y: y * 2)
        model[3].register_full_backward_hook(lambda module, _, gradients: seen.append(gradients[0]))
        model[0].bias.register_hook(seen.append)

        def function(x):
            h = model(x).sin()
            torch._dynamo.graph_break()
            h.register_hook(lambda gradient: gradient * 3)
            return h.cos() + h

        return [*step(compile(function), [random(*ROW)], model.parameters()), *seen]

    assert_same(run(lambda of: compiled(of, fullgraph=False)), run(lambda of: of), 1e-4)


def test_a_function_with_its_own_gradient_and_an_op():
    class Straight(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.round()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    def function(x, w):
        return normgen.std.rms_norm(Straight.apply(x * 3) + x, w, eps=0.5).sin()

    assert len(check(function, [random(*ROW), random(8)], 1e-4).ops) == 3


def test_backward_under_a_mode_and_for_some_results():
    model, x = randomised(Branching()), random(*ROW)
    y = compiled(model)(x)
    with FlopCounterMode(display=False):
        actual = torch.autograd.grad(y.sum(), x, retain_graph=True)
    batch = torch.autograd.grad(y, x, torch.ones(2, *ROW, device=DEVICE), is_grads_batched=True)
    assert_same([*actual, batch[0][1]], torch.autograd.grad(model(x).sum(), x) * 2, 1e-4)


def test_forward_mode_never_loses_a_tangent():
    def function(x):
        return (x * 2).sin() + 1

    def slope(function, x, tangent):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent

    inputs = random(*ROW).detach(), random(*ROW).detach()
    with warnings.catch_warnings(action="ignore"):  # PyTorch scripts its own formulas, which it deprecates
        expected = slope(function, *inputs)
    assert_same([compiled(slope)(function, *inputs)], [expected])
    (ours := compiled(function))(inputs[0])
    with pytest.raises(normgen.CallError, match="forward-mode"):
        slope(ours, *inputs)


def test_inference_mode():
    model, x = mlp(), random(*ROW).detach()
    with torch.inference_mode(), logged() as log:
        assert_same([compiled(model)(x)], [model(x)], 1e-4)
    assert len(log.ops) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_cuda_graphs_draw_new_masks(mode):
    x, w = random(64, 8).detach(), random(*MATRIX).detach()
    ours = torch.compile(block, backend="normgen", mode=mode)
    if mode:
        results = [ours(x, w).clone() for _ in range(5)]
    else:
        ours(x, w)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = ours(x, w)
        results = [graph.replay() or y.clone() for _ in range(5)]
    assert not torch.equal(results[-1], results[-2]) and all(of.isfinite().all() for of in results)


@pytest.mark.gpu
def test_reduce_overhead():
    model = mlp()
    ours = torch.compile(twin := copy.deepcopy(model), backend="normgen", mode="reduce-overhead")
    for _ in range(4):
        x = random(*ROW)
        assert_same(step(ours, [x], twin.parameters()), step(model, [x], model.parameters()), 1e-4)
