"""The backend finds regions, and gives what the plain code gives."""

import runpy
import tomllib
from contextlib import nullcontext
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normgen
import normgen.torch
from normgen.store import results
from normgen.torch.compiling import boundaries, padding, replay
from tests.devices import can_emulate
from tests.offload.compiling import EVERYWHERE, check, check_module, compiled, logged
from tests.offload.support import DEVICE, assert_same, random, step
from tests.torch.places import emulated

ROOT = Path(__file__).parents[2]
ROW, IMAGE, VECTOR, MATRIX = (3, 5, 8), (3, 8, 4, 5), (8,), (8, 8)


def llama(x, w):
    h = x.to(torch.float32)
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
    return w * h.to(x.dtype)


def pre_norm(x, r, w):
    h = x + r
    return llama(h, w), h


def channels_first_by_hand(x, w, b):
    u = x.mean(1, keepdim=True)
    s = (x - u).pow(2).mean(1, keepdim=True)
    return w[:, None, None] * ((x - u) / torch.sqrt(s + 1e-6)) + b[:, None, None]


def permuted(x, w, b):
    return F.gelu(F.layer_norm(x.permute(0, 2, 3, 1), (8,), w, b).permute(0, 3, 1, 2), approximate="tanh")


def resnet_end(x, r, w, b):
    y = F.batch_norm(x, None, None, w, b, True)
    y += F.batch_norm(r, None, None, b, w, True)
    return F.relu(y, inplace=True)


def sum_read_early(x, r, w):
    h = x + r
    return h.cumsum(0), llama(h, w)


def norm_read_twice(x):
    y = F.layer_norm(x, (8,))
    return y, y.relu()


def relu_as_a_statement(x):
    y = F.group_norm(x, 2)
    y.relu_()
    return y


def sum_into_a_view(x, r):
    both = torch.cat([x, x])
    half = both[:3]
    half += r
    return F.layer_norm(half, (8,)), both


def operand_overwritten(x, r):
    t = x.cumsum(0)
    h = t + r
    t.mul_(2)
    return F.group_norm(h, 2), t


def relu_without_gradient(x, r):
    y = F.group_norm(x, 2)
    with torch.no_grad():
        z = y.relu()
    return z + r


def viewed(x, w, b):
    return F.layer_norm(x.transpose(0, 1), (8,), w, b).view(15, 8)


def modulated(x, conditioning):
    scale, shift = conditioning[:, None].chunk(2, -1)
    return F.layer_norm(x, (8,)) * (1 + scale) + shift


def film(x, w, scale):
    return F.silu(F.group_norm(x, 2, w) * (scale + 1) + scale.flip(0))


def per_head(x, w):
    return llama(x.view(*x.shape[:-1], -1, 4), w).flatten(-2)


def response(x, w):
    length = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
    return x + w * (x * (length / (length.mean(-1, keepdim=True) + 1e-6)))


def both_moments(x):
    variance, mean = torch.var_mean(x.reshape(x.shape[0], 2, -1), -1, keepdim=True)
    return ((x.reshape(x.shape[0], 2, -1) - mean) * variance.rsqrt()).view_as(x)


def instance_norm_relu(x, b):
    # On a GPU, PyTorch 2.11 cannot differentiate a bias that has no weight beside it.
    return F.instance_norm(x, weight=b if x.is_cuda else None, bias=b).relu()


def gated(x, up, down):
    return x + F.linear(F.silu(F.linear(x, up)) * F.linear(x, down), down)


def attention(x, w, b):
    q, k, v = F.linear(x, w, b).view(*x.shape[:2], 3, 2, 4).permute(2, 0, 3, 1, 4).unbind()
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2) + x


def scaled_query(x, w, b):
    q, k, v = F.linear(x, w, b).chunk(3, -1)
    return ((q * 0.3) @ k.mT).softmax(-1) @ v


def packed_heads(x, a, b):
    q, k, v = (F.linear(x, w).view(*x.shape[:2], 1, 8).expand(-1, -1, 2, -1) * 0.3 for w in (a, b, a.T))
    heads = (each.contiguous().transpose(1, 2).contiguous() for each in (q, k, v))
    return F.linear(F.scaled_dot_product_attention(*heads).transpose(1, 2).contiguous().view(-1, 8), a)


def attention_by_hand(x, w, b):
    q, k, v = F.linear(x, w, b).view(*x.shape[:2], 3, 2, 4).permute(2, 0, 3, 1, 4).unbind()
    return (((q * 0.1) @ k.mT).softmax(-1) @ v).transpose(1, 2).reshape(x.shape)


def three_readers(x, w, a, b):
    y = llama(x, w)
    return F.linear(y, a) * F.linear(y, b) + F.linear(y, a.T)


def late_gate(x, a, b):
    gate = F.silu(F.linear(x, a))
    return gate * F.linear(F.linear(x, b), a).sin()


def cut_across(x):
    return (x.exp().view(3, 40).view(3, 8, 5) + 1).cos().transpose(0, 1).reshape(6, 20) * 2


def ranked(x):
    values, places = (x * 2).topk(3)
    return values.softmax(-1) + places


# With the count of ops.
CASES = {
    "layer": (lambda x, w, b: F.layer_norm(x, (8,), w, b, 0.1), [ROW, VECTOR, VECTOR], 1),
    "two axes": (lambda x, w: torch.layer_norm(x, (5, 8), w), [ROW, (5, 8)], 1),
    "pre-norm": (pre_norm, [ROW, ROW, VECTOR], 1),
    "one token": (pre_norm, [(1, 1, 8), (1, 1, 8), VECTOR], 1),
    "by hand": (channels_first_by_hand, [IMAGE, VECTOR, VECTOR], 1),
    "permuted": (permuted, [IMAGE, VECTOR, VECTOR], 1),
    "instance": (instance_norm_relu, [IMAGE, VECTOR], 1),
    "resnet": (resnet_end, [IMAGE, IMAGE, VECTOR, VECTOR], 1),
    "viewed": (viewed, [ROW, VECTOR, VECTOR], 1),
    "modulated": (modulated, [ROW, (3, 16)], 1),
    "film": (film, [IMAGE, VECTOR, (3, 8, 1, 1)], 1),
    "per head": (per_head, [ROW, (4,)], 1),
    "response": (response, [IMAGE, (5,)], 1),
    "both moments": (both_moments, [IMAGE], 1),
    "sum read early": (sum_read_early, [ROW, ROW, VECTOR], 1),
    "norm read twice": (norm_read_twice, [ROW], 1),
    "relu as a statement": (relu_as_a_statement, [IMAGE], 1),
    "operand overwritten": (operand_overwritten, [IMAGE, IMAGE], 1),
    "cut across": (cut_across, [ROW], 1),
    "ranked": (ranked, [ROW], 1),
    "gated": (gated, [ROW, MATRIX, MATRIX], 2),
    "three readers": (three_readers, [ROW, VECTOR, MATRIX, MATRIX], 2),
    "late gate": (late_gate, [ROW, MATRIX, MATRIX], 1),
    "attention": (attention, [ROW, (24, 8), (24,)], 2),
    "scaled query": (scaled_query, [ROW, (24, 8), (24,)], 2),
    "packed heads": (packed_heads, [ROW, MATRIX, MATRIX], 1),
    "attention by hand": (attention_by_hand, [ROW, (24, 8), (24,)], 2),
    "sum into a view": (sum_into_a_view, [ROW, ROW], 2),
    "gradient mode changes": (relu_without_gradient, [IMAGE, IMAGE], 3),
}


@pytest.fixture(autouse=True)
def _any_size_is_large(monkeypatch):
    monkeypatch.setattr(boundaries, "LARGE", 0)


@pytest.mark.parametrize("case", CASES)
def test_all_between_products_is_ops(case):
    function, shapes, count = CASES[case]
    assert len(check(function, [random(*shape) for shape in shapes], 1e-4).ops) == count


@pytest.mark.parametrize("case", ["pre-norm", "resnet", "attention", "scaled query", "three readers"])
def test_the_kernels(case):
    if DEVICE == "cpu" and not can_emulate():
        pytest.skip("needs a GPU, or g++ on x86-64 Linux for the emulator")
    function, shapes, count = CASES[case]
    with emulated() if DEVICE == "cpu" else nullcontext():
        assert len(check(function, [random(*shape) for shape in shapes], 1e-4).ops) == count


class _Nodes(set):
    """It holds the result too, without which a function's node is invalid."""


def nodes_behind(tensor):
    found, pending = _Nodes(), [tensor.grad_fn]
    found.tensor = tensor
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [following for following, _ in node.next_functions]
    return found


def test_each_reader_hands_its_gradient_to_the_op():
    function, shapes, _ = CASES["three readers"]
    nodes = nodes_behind(compiled(function)(*(random(*of) for of in shapes)))
    edges = [edge for node in nodes for edge in node.next_functions]
    into_ops = [edge for edge in edges if "Differentiable" in type(edge[0]).__name__]
    assert len(into_ops) == len(set(into_ops)) == 3


def test_an_op_adds_the_gradient_of_an_input_that_is_read_again():
    def tied(table, ids):
        x = F.embedding(ids, table).sin()
        with torch.no_grad():
            scale = x.mean()
        return F.linear(x * scale, table)

    inputs = [table := random(9, 8), torch.randint(9, (3, 5), device=DEVICE)]
    check(tied, inputs, 1e-4)
    nodes = nodes_behind(compiled(tied)(*inputs))
    assert (
        sum(getattr(edge, "variable", 0) is table for node in nodes for edge, _ in node.next_functions) == 1
    )


def test_equal_gradients_share_memory_whatever_their_shapes():
    x, w, norm = random(*ROW), random(*MATRIX), random(*VECTOR)
    function = compiled(lambda x, w, norm: llama(x + F.linear(x.detach().sin(), w), norm))
    y = function(x, w, norm)
    with torch.no_grad():
        first, second = (of for of in y.grad_fn.apply(torch.ones_like(y)) if of is not None and of.dim() > 1)
    assert first.data_ptr() == second.data_ptr() and {first.shape, second.shape} == {(15, 8), ROW}
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        assert torch.autograd.grad(y.sum(), x)[0].shape == ROW


def test_one_op_gathers_the_gradients_of_views_and_sums_the_bias():
    function, shapes, _ = CASES["attention"]
    inputs = [random(*shape) for shape in shapes]
    nodes = nodes_behind(compiled(function)(*inputs))
    assert not any("Unbind" in node.name() for node in nodes)
    (giver,) = (
        of for of in nodes for edge, _ in of.next_functions if getattr(edge, "variable", 0) is inputs[2]
    )
    assert "Differentiable" in giver.name()


@pytest.mark.parametrize("dynamic", [False, None])
def test_a_linear_layer_of_odd_width_is_padded(dynamic, monkeypatch):
    def function(x, w, b):
        logits = F.linear(x, w, b)
        return logits, logits.logsumexp(-1), F.linear(x.sin(), w) @ w

    monkeypatch.setattr(padding, "LEAST_ROWS", 0)
    monkeypatch.setattr(padding, "LEAST_WIDTH", 0)
    for rows in (3, 4):
        inputs = [random(*shape, dtype=torch.bfloat16) / 4 for shape in ((rows, 5, 9), (13, 9), (13,))]
        assert "pad" in check(function, inputs, dynamic=dynamic).ops


def test_small_work_waits_until_it_is_needed():
    def noting(graph, inputs):
        run = normgen.torch.backend(graph, inputs, options=EVERYWHERE)
        names.extend(getattr(node.target, "__name__", "") for node in graph.graph.nodes)
        return run

    def moved(x, w, angles):
        table = angles.cos() @ w
        early = table.sin() * 2
        return F.linear(F.linear(x, w), w), torch.cdist(x, early)

    names = []
    torch.compile(moved, backend=noting)(random(5, 8), random(*MATRIX), random(*MATRIX))
    assert names.index("normgen_sin_mul") > max(at for at, name in enumerate(names) if name == "linear")


def test_an_infinite_bias_stays_so():
    x, w, b = random(*ROW), random(*MATRIX), random(*VECTOR)
    b.data[2] = -torch.inf
    check(lambda x, w, b: F.linear(x, w, b).softmax(-1), [x, w * 0.1, b], 1e-4)


def test_a_refused_operator_splits_its_region_and_the_log_says_why():
    log = check(lambda x: torch.special.bessel_j0((x * 2).sin().detach()).exp() + x, [random(*ROW)])
    assert len(log.ops) == 2 and len(log.left) == 1 and "bessel_j0" in log.left[0]


def test_nodes_that_do_not_translate_together_are_divided():
    log = check(lambda x: ((x * 2).sin().double().cos() + 1).float().exp(), [random(*ROW)], 1e-4)
    assert log.ops == ["mul_sin", "cos_add_exp"] and "float64" in log.left[0]


def test_a_long_chain_is_divided():
    def function(x, *others):
        for other in others:
            x = x * 0.5 + other
        return x

    assert 1 < len(check(function, [random(2, 3) for _ in range(70)]).ops) < 5


def test_a_result_needs_a_gradient_only_if_it_did():
    function = compiled(lambda x, c: ((scale := c.exp() + 1) * x, scale))
    assert [y.requires_grad for y in function(random(*ROW), random(*ROW).detach())] == [True, False]


@pytest.mark.parametrize("case", ["pre-norm", "permuted", "per head", "modulated", "attention", "gated"])
def test_one_graph_serves_all_sizes(case):
    function, shapes, count = CASES[case]
    with logged() as log:
        ours = compiled(function, dynamic=True)
        for batch in (3, 7, 2):
            inputs = [random(*((batch, *of[1:]) if of[0] == 3 else of)) for of in shapes]
            assert_same(step(ours, inputs), step(function, inputs), 1e-4)
    assert len(log.reports) == 1 and log.ops and len(log.ops) <= count


def test_a_size_or_number_that_varies_is_not_fixed():
    def function(x, y, start, scale):
        joined = torch.cat([x.exp(), y * scale], 1)
        return (joined + torch.arange(start, start + joined.shape[1], device=x.device)[:, None]).sin()

    with logged() as log:
        ours = compiled(function)
        for length in range(2, 8):
            inputs = [random(3, length, 8), random(3, 9, 8), length * 3, length / 7]
            assert_same(step(ours, inputs), step(function, inputs), 2e-3)
    assert len(log.reports) <= 3


def test_an_empty_batch():
    ours, w = compiled(pre_norm), random(*VECTOR)
    assert ours(random(0, 5, 8), random(0, 5, 8), w)[0].shape == (0, 5, 8)


def convolutional(layout):
    layers = nn.Conv2d(8, 16, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.Conv2d(16, 4, 3)
    return nn.Sequential(*layers, nn.GELU(), nn.BatchNorm2d(4)).to(memory_format=layout)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_running_statistics_are_updated(layout, dynamic):
    x = random(*IMAGE).contiguous(memory_format=layout)
    log = check_module(convolutional(layout), x, dynamic=dynamic)
    assert log.ops[-2:] == ["batch_norm_relu", "add_gelu_batch_norm"]


class Viewer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(3))

    def forward(self, x):
        hidden = self.second(self.first(x).relu())
        last = self.third(hidden.tanh())
        diagonal = last.as_strided((3, 4), (160, 6))
        return last, hidden.view(3, -1).sort().values, diagonal * 2, self.first(x).view(3, -1)


def test_convolutions_run_channels_last_where_nothing_shows_it(monkeypatch):
    layouts, module = [], Viewer()

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.conv2d:
                layouts.append(args[0].is_contiguous())
            return func(*args, **(kwargs or {}))

    def watched(graph, inputs):
        run = normgen.torch.backend(graph, inputs, options=EVERYWHERE)
        return lambda *tensors: run_under(Watcher(), run, tensors)

    monkeypatch.setattr("normgen.torch.compiling.layouts._uses_tensor_cores", lambda dtype: True)
    check_module(module, random(*IMAGE), compile=lambda of: torch.compile(of, backend=watched))
    assert layouts.count(False) >= 2


def run_under(mode, function, tensors):
    with mode:
        return function(*tensors)


def test_autocast():
    def block(x, r, w, matrix):
        with torch.autocast(DEVICE, torch.bfloat16):
            h = r + F.linear(x, matrix)
            with torch.autocast(DEVICE, enabled=False):
                exact = F.linear(h, matrix).sin()
            return F.linear(F.layer_norm(h, (8,), w), matrix), F.layer_norm(F.linear(h, matrix), (8,)), exact

    assert check(block, [random(*shape) for shape in (ROW, ROW, VECTOR, MATRIX)], 2**-3).ops


def test_autocast_casts_the_weights_together():
    module = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))
    with torch.autocast(DEVICE, torch.bfloat16):
        check_module(module, random(*ROW), tolerance=2**-4)
        nodes = nodes_behind(compiled(module)(random(*ROW).detach()))
    names = [node.name() for node in nodes]
    assert names.count("_CastEachBackward") == 1 and "ToCopyBackward0" not in names


def test_a_second_process_needs_no_translation(monkeypatch):
    function, shapes, count = CASES["gated"]
    check(function, [random(*shape) for shape in shapes], 1e-4)
    torch.compiler.reset()
    monkeypatch.setattr(results, "_in_memory", {})
    monkeypatch.setattr(replay.Replay, "run", lambda self: pytest.fail("it translates again"))
    assert len(check(function, [random(*shape) for shape in shapes], 1e-4).ops) == count


def test_specs_are_written(tmp_path):
    options = EVERYWHERE | {"normgen.specs": tmp_path / "regions"}
    model = torch.compile(
        convolutional(torch.channels_last).to(DEVICE), backend="normgen", options=options, dynamic=False
    )
    for dtype in (torch.float64, torch.float32):
        model.to(dtype)(random(4, 8, 4, 5, dtype=dtype).contiguous(memory_format=torch.channels_last))
    first, second = sorted((tmp_path / "regions").glob("*.norm"))
    assert list(normgen.load(first)) == ["add_gelu_batch_norm"] and list(normgen.load(second)) == [
        "batch_norm_relu"
    ]
    assert second.read_text().count("build ") == 2 and "f32[4, 16, 4, 5] channels_last" in second.read_text()


@pytest.mark.parametrize("options", [{"normgen.everywere": True}, {"normgen.specs": True}])
def test_a_bad_option_is_refused(options):
    with pytest.raises(Exception, match=next(iter(options))):
        torch.compile(torch.sin, backend="normgen", options=options)(random(*ROW))


def test_an_option_of_inductor_puts_it_around_the_ops():
    def compile(module):
        return torch.compile(module, backend="normgen", options=EVERYWHERE | {"epilogue_fusion": False})

    x = random(*IMAGE).contiguous(memory_format=torch.channels_last)
    log = check_module(convolutional(torch.channels_last), x, compile=compile)
    assert log.ops == ["batch_norm_relu", "add_gelu_batch_norm"] and "Inductor compiles" in log.text


@pytest.fixture
def _without_inductor(monkeypatch):
    aot_eager = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", lambda graph, inputs, **_: aot_eager(graph, inputs)
    )


@pytest.mark.usefixtures("_without_inductor")
def test_a_graph_that_needs_inductor_gets_it():
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.exp() * 2,)) + 1

    log = check(function, [random(*ROW)], 1e-3)
    assert "because it has `cond`" in log.text and log.ops
    with logged() as log:
        torch.compile(llama, backend="normgen")(random(*ROW).cpu(), random(*VECTOR).cpu())
    assert "because it is not on a GPU" in log.text and not log.ops


@pytest.mark.usefixtures("_without_inductor")
def test_ops_write_state_under_a_compiler():
    def function(average, x):
        average.lerp_(x.sin(), 0.1)

    average, x = random(*ROW).detach(), random(*ROW).detach()
    torch._dynamo.mark_static_address(average)
    expected = average * 0.9 + x.sin() * 0.1
    with logged() as log:
        torch.compile(function, backend="normgen", options=EVERYWHERE | {"epilogue_fusion": False})(
            average, x
        )
    assert_same([average], [expected])
    assert log.ops == ["sin_lerp"]


@pytest.mark.usefixtures("_without_inductor")
def test_the_example(capsys):
    with logged() as log:
        runpy.run_path(str(ROOT / "examples" / "offload.py"))
    assert "swapped 1 x GroupNorm" in capsys.readouterr().out
    assert (
        any("group_norm_silu" in title for title in log.ops) if DEVICE == "cuda" else "Inductor" in log.text
    )


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["torch_dynamo_backends"]["normgen"]
    assert EntryPoint("normgen", value, "torch_dynamo_backends").load() is normgen.torch.backend
