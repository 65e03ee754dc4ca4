"""A traced op against the code that it came from, at the example's sizes and at others."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normgen
from normgen.torch import trace
from tests.offload.support import DEVICE, step

# The example's sizes, then others.
SIZES = (
    {"B": 2, "T": 3, "D": 8, "C": 12, "H": 4, "W": 5, "V": 7, "1": 1, "2": 2, "4": 4},
    {"B": 3, "T": 6, "D": 16, "C": 24, "H": 2, "W": 3, "V": 9, "1": 1, "2": 2, "4": 4},
)


def rms(x, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 1e-6)


def groups_by_hand(x, weight):
    n, c, h, w = x.shape
    grouped = x.reshape(n, 4, c // 4, h, w)
    variance, mean = torch.var_mean(grouped, (2, 3, 4), correction=0, keepdim=True)
    return ((grouped - mean) / (variance + 1e-5).sqrt()).view(n, c, h, w) * weight.view(1, -1, 1, 1)


def response(x, weight, bias):
    length = x.norm(p=2, dim=(1, 2), keepdim=True)
    return x + torch.addcmul(bias, weight, x * (length / (length.mean(-1, keepdim=True) + 1e-6)))


def rotary(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def interleaved(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def in_place(x, gate):
    y = x - x.mean(-1, keepdim=True)
    y *= 2
    y.add_(gate, alpha=0.5).relu_()
    return F.silu(y + 1, inplace=True)


def without_gradient(x):
    with torch.no_grad():
        scale = x.abs().amax(-1, keepdim=True)
    return x / scale + x.data + (x * x).detach()


def pre_norm(x, residual, weight):
    stream = x + residual
    return rms(stream) * weight, stream


def masked(x, mask):
    mean = (x * mask[..., None]).sum(1, keepdim=True) / mask.sum(1).clamp(min=1)[:, None, None]
    return (x - mean).masked_fill(~mask.unsqueeze(-1) & (x > 0), 0.5)


def checked(x, weight):
    assert x.shape[-1] == weight.shape[0] and x.size(-1) % 2 == 0
    first, second = (x * weight).chunk(2, -1)
    return F.silu(first) * second


def segments(x, ids, like):
    return x - torch.zeros_like(like).index_add(0, ids, x)[ids]


def partial_rotary(x, cos, sin):
    turned, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return torch.cat([rotary(turned, cos, sin), rest], -1)


def causal_convolution(x, weight):
    return F.silu(F.conv1d(x, weight, padding=1, groups=4)[..., : x.shape[-1]])


def written_in_parts(x):
    out = torch.empty_like(x)
    first = out[:, 0]
    out[..., 0::2], out[..., 1::2] = x[..., 1::2], -x[..., 0::2]
    out[:, 1:] *= x[:, :-1]
    out.mT[:, -1] += 1
    return out, first * 2


ACTIVATIONS = [
    *(F.relu, F.relu6, F.silu, F.gelu, F.mish, F.elu, F.selu, F.celu, F.hardswish, F.hardsigmoid, F.hardtanh),
    *(F.leaky_relu, F.softplus, F.logsigmoid, torch.tanh, torch.sigmoid, torch.erf, torch.sin, torch.trunc),
]
CASES = {
    "rms": (lambda x, w: rms(x) * (1 + w), "BTD D"),
    "layer": (lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b), "BTD D D"),
    "layer over two": (lambda x, w: F.layer_norm(x, w.shape, w), "BTD TD"),
    "built-in rms": (lambda x: F.rms_norm(x, [x.size(-1)]), "BD"),
    "channels first": (lambda x, w: F.layer_norm(x.permute(0, 2, 3, 1), w.shape, w).movedim(-1, 1), "BCHW C"),
    "group": (lambda x, w, b: F.group_norm(x, 4, w, b), "BCHW C C"),
    "one group": (lambda x: F.group_norm(x, 1), "BCH"),
    "instance": (lambda x, w, b: F.instance_norm(x, weight=w, bias=b), "BCHW C C"),
    "batch": (lambda x, w: F.batch_norm(x, None, None, w, None, True), "BCHW C"),
    "groups by hand": (groups_by_hand, "BCHW C"),
    "flat groups": (lambda x: rms(x.reshape(x.shape[0], 4, -1)).view_as(x), "BCHW"),
    "per head": (lambda x, w: (rms(x.unflatten(-1, (-1, 4))) * w).flatten(-2), "BTD 4"),
    "rows of four": (lambda x: rms(x.reshape(-1, 4)).reshape(x.shape), "BTD"),
    "response": (response, "BHWC C 111C"),
    "normalize": (lambda x, w: F.normalize(x, dim=1) * x.shape[1] ** 0.5 * w, "BCHW C11"),
    "other orders": (lambda x: F.normalize(x, 1, -1) + F.normalize(x, 3, 0) + F.normalize(x, math.inf), "BD"),
    "root of a size": (lambda x: x / math.sqrt(x.shape[-1]) / x.numel(), "BD"),
    "unbiased": (lambda x: (x - x.mean(0)) / x.std(0) + x.var(), "TD"),
    "modulated": (
        lambda x, s, t: F.layer_norm(x, x.shape[-1:]) * (1 + s[:, None]) + t.unsqueeze(1),
        "BTD BD BD",
    ),
    "a table of shifts": (lambda x, table: rms(x) * math.prod(table[None].chunk(2, 1)), "BTD 2D"),
    "local response": (lambda x: F.local_response_norm(x, 4, 0.5), "BCHW"),
    "cosine": (lambda x, y: F.cosine_similarity(x, y, -1), "BTD BTD"),
    "softmax": (lambda x: x.softmax(1) + F.log_softmax(x, -1) + x.logsumexp((0, 2), True), "BTD"),
    "running sum": (lambda x: x.cumsum(1) / torch.arange(1, x.shape[1] + 1, device=x.device)[:, None], "BTD"),
    "extremes": (lambda x: (x.max(-1).values + x.amin(-1), torch.max(x, x * x), x.argmin(1)), "BTD"),
    "top": (lambda x: tuple(x.softmax(-1).topk(3)), "BD"),
    "rotary": (rotary, "BTD TD TD"),
    "interleaved": (interleaved, "BTD"),
    "ends": (lambda x: x[:, 0] + x[:, -1] + x[:, :2].sum(1) + x[:, -2:].sum(1), "BTD"),
    "the example's whole width": (lambda x: x[:, :8] * 2, "BD"),
    "reordered": (lambda x: x.flip(1) + x.roll(3, -1) + x.transpose(0, 2).mT.permute(1, 2, 0), "BTD"),
    "repeated": (lambda x, w: x * w.repeat(4, 1).sum(0) + w.expand_as(x).mean(0), "BD D"),
    "glu": (lambda x: F.glu(x) + sum(x.split(x.shape[-1] // 2, -1)), "BD"),
    "prelu": (F.prelu, "BCH C"),
    "activations": (lambda x: sum(activation(x * 2) for activation in ACTIVATIONS), "BD"),
    "kinks": (lambda x: sum(f((x * 3).round().detach() + x - x.detach()) for f in ACTIVATIONS), "BTD"),
    "arithmetic": (
        lambda x, y: 1 - torch.lerp(x, y, 0.3) / (2 + y**2) - (-x) ** 3 + 2**x + 1 / x.exp(),
        "BD BD",
    ),
    "constants": (lambda x: x * torch.tensor(2.5) + torch.ones_like(x) + x.new_full((1,), 3), "BD"),
    "in place": (in_place, "BTD BTD"),
    "without gradient": (without_gradient, "BD"),
    "pre-norm": (pre_norm, "BTD BTD D"),
    "masked": (masked, "BTD BT?"),
    "checked": (checked, "BD D"),
    "embedding": (lambda table, ids: rms(F.embedding(ids, table, padding_idx=1)), "VD BT#"),
    "indexing": (lambda table, ids: table[ids - 3] + table.index_select(0, ids), "VD T#"),
    "gather": (lambda x, ids: -x.log_softmax(-1).gather(-1, ids[..., None]).squeeze(-1), "BTV BT#"),
    "segments": (segments, "TD T# VD"),
    "joined": (lambda x, y, w: rms(torch.cat([x, y], 1)) * w, "BTD BHD D"),
    "joined, of equal lengths in the example": (lambda x, y: torch.cat([x, y], 1), "BH B4"),
    "partial rotary": (partial_rotary, "BTC TH TH"),
    "shifted": (lambda x: F.pad(x, (0, 0, 1, 0))[:, :-1] + x.diff(dim=1).sum(1, keepdim=True), "BTD"),
    "padded to a multiple": (lambda x: F.pad(x, (0, -x.shape[-1] % 4)).unflatten(-1, (-1, 4)).amax(-1), "BV"),
    "reflected": (lambda x: F.pad(x, (2, 1, 1, 0), "reflect") + F.pad(x, (1, 2, 0, 1), "replicate"), "BHW"),
    "pooled": (lambda x: F.max_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 2, ceil_mode=True), "BTVD"),
    "pooled to a size": (lambda x: F.adaptive_avg_pool2d(x, 3) + F.adaptive_max_pool2d(x, (3, 1)), "BTVD"),
    "doubled": (lambda x: sum(F.interpolate(x, None, 2, mode) for mode in ("nearest", "bilinear")), "BCHW"),
    "resized": (lambda x, like: F.interpolate(x, like.shape[-2:], mode="bicubic") + like, "BTHW BTVD"),
    "causal convolution": (causal_convolution, "B4D 412"),
    "short products": (lambda x, y: x @ y.mT + torch.einsum("btd,bhd->bth", x, y), "BTD BHD"),
    "distances": (lambda x: (x[:, None] - x).square().sum(-1).tril(), "TD"),
    "written in parts": (written_in_parts, "BTD"),
    "labels": (lambda x, ids: F.cross_entropy(x.mT, ids, ignore_index=1, label_smoothing=0.1), "BTV BT#"),
    "sizes of another tensor": (lambda x, y: x.view(*y.shape[:2], -1).sum(-1) + y.sum(), "C 2B"),
    "a branch on a size": (lambda x: x[:, : min(x.shape[1], 20)] * (2 if x.shape[0] > 1 else 3), "BD"),
}


def tensors(shapes, sizes, dtype=torch.float64):
    made = []
    for shape in shapes.split():
        dims = [sizes[letter] for letter in shape.rstrip("#?")]
        if shape.endswith("#"):
            made.append(torch.randint(7, dims, device=DEVICE))
        else:
            normal = torch.randn(dims, dtype=dtype, device=DEVICE)
            made.append(normal > 0 if shape.endswith("?") else normal.requires_grad_())
    return made


def results(function, inputs):
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return outputs, step(lambda *_: [y for y in outputs if y.is_floating_point()], inputs)


@pytest.mark.parametrize("case", CASES)
def test_the_op_is_the_code_at_any_size(case):
    torch.manual_seed(0)
    function, shapes = CASES[case]
    op = trace(function, *tensors(shapes, SIZES[0]))
    assert normgen.loads(op.__doc__)[op.__name__].__doc__ == op.__doc__
    for sizes in SIZES:
        inputs = tensors(shapes, sizes)
        torch.testing.assert_close(results(op, inputs), results(function, inputs))


def test_the_spec_reads_like_the_code():
    assert trace(pre_norm, *tensors("BTD BTD D", SIZES[0])).__doc__.splitlines() == [
        "op pre_norm(x: [..., D], residual: [..., D], weight: [D]) -> (y, stream) {",
        "    stream = x + residual",
        "    y = stream * rsqrt(mean(stream * stream, D) + 1e-06) * weight",
        "}",
    ]


def test_slices_and_joins_are_split_and_concat():
    function, shapes = CASES["joined"]
    assert "concat(x, y, L = C + H)" in trace(function, *tensors(shapes, SIZES[0])).__doc__
    function, shapes = CASES["partial rotary"]
    text = trace(function, *tensors(shapes, SIZES[0])).__doc__
    assert text.count("split(") == text.count("concat(") == 1


def test_a_part_may_be_empty():
    function, _ = CASES["partial rotary"]
    for example, call in (("BTH", "BTH"), ("BTC", "BTH")):
        inputs = tensors(f"{call} TH TH", SIZES[0])
        op = trace(function, *tensors(f"{example} TH TH", SIZES[0]))
        torch.testing.assert_close(results(op, inputs), results(function, inputs))


def test_a_resized_image_keeps_its_memory_order():
    op = trace(lambda x: F.max_pool2d(x, 2), *tensors("BCDD", SIZES[0]))
    (x,) = tensors("BCDD", SIZES[1])
    assert op(x).is_contiguous()
    assert op(x.contiguous(memory_format=torch.channels_last)).is_contiguous(
        memory_format=torch.channels_last
    )


def test_a_batch_of_one_is_a_batch():
    function, shapes = CASES["pre-norm"]
    op = trace(function, *tensors(shapes, SIZES[0] | {"B": 1, "T": 1}))
    inputs = tensors(shapes, SIZES[1])
    torch.testing.assert_close(op(*inputs), function(*inputs))


def test_a_branch_on_a_size_of_one_is_never_generalised():
    def code(x):
        return x * (2 if x.shape[0] == 1 else 3)

    row, rows = torch.ones(1, 4, device=DEVICE), torch.ones(2, 4, device=DEVICE)
    assert trace(code, row)(row).sum() == 8
    with pytest.raises(normgen.CallError):
        trace(code, row)(rows)
    assert trace(code, rows)(rows.repeat(2, 1)).sum() == 48
    with pytest.raises(normgen.CallError, match="only if"):
        trace(code, rows)(row)


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(12))
        self.register_buffer("mean", torch.randn(12))
        self.register_buffer("peak", torch.zeros(12))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean((0, 2, 3)).detach()
        with torch.no_grad():
            self.peak.copy_(torch.maximum(self.peak, x.amax((0, 2, 3))))
        return (x - self.mean[:, None, None]) * self.gain[:, None, None]


@pytest.mark.parametrize(
    "make",
    [
        Tracker,
        lambda: nn.Sequential(nn.BatchNorm2d(12), nn.PReLU(12)),
        lambda: nn.BatchNorm2d(12).eval(),
        lambda: nn.InstanceNorm2d(12, affine=True, track_running_stats=True),
    ],
)
def test_a_modules_parameters_and_buffers_follow_the_arguments(make):
    module = make().to(DEVICE, torch.float64)
    twin, (x,) = copy.deepcopy(module), tensors("BCHW", SIZES[0])
    op = trace(twin, x)
    torch.testing.assert_close(twin.state_dict(), module.state_dict())
    torch.testing.assert_close(op(x, *twin.parameters(), *twin.buffers()), module(x))
    torch.testing.assert_close(twin.state_dict(), module.state_dict())


def test_a_write_at_positions():
    def append(keys, slot, cache):
        cache[slot] = rms(keys)

    keys, slot = torch.randn(2, 8, device=DEVICE), torch.tensor([4, -1], device=DEVICE)
    ours, theirs = torch.zeros(2, 6, 8, device=DEVICE)
    trace(append, keys, slot, ours)(keys, slot, ours)
    append(keys, slot, theirs)
    torch.testing.assert_close(ours, theirs)


def test_dropout_takes_a_seed():
    x = torch.ones(64, 64, device=DEVICE)
    y = trace(lambda x: F.dropout(x, 0.25), x)(x, seed=1)
    assert y.unique().tolist() == pytest.approx([0, 4 / 3]) and 0.2 < (y == 0).float().mean() < 0.3


def test_a_size_that_the_code_fixes_is_refused_at_other_sizes():
    def fixed(x):
        return torch.cat([x[:, :2] * math.log(x.shape[-1]), x[:, 2:]], -1)

    (x,), (wider,) = (tensors("BD", sizes) for sizes in SIZES)
    op = trace(fixed, x)
    torch.testing.assert_close(op(x), fixed(x))
    with pytest.raises(normgen.CallError, match="D"):
        op(wider)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


def caught(x):
    try:
        return x.mode().values
    except Exception:
        return x * 2


def through_a_view(x):
    y = x * 2
    y.flatten().mul_(2)
    return y


def through_a_repeating_view(x):
    rows = (x[0] * 2).expand_as(x)
    rows[0].mul_(2)
    return rows


OUTSIDE = torch.ones(20, device=DEVICE)


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x @ x.T, r"(?s)`matmul`: it is a large.*test_trace.py, line \d+: \(lambda x: x @ x.T"),
        (lambda x: F.conv2d(x[None], x[None, None]), "`conv2d`: it is a large"),
        (lambda x: x.median(-1).values, "`median`: the language has no sorting"),
        (lambda x: x.lgamma(), "`lgamma`: the language has no such special function"),
        (lambda x: x.nonzero(), "`nonzero`: the size of its result depends on the data"),
        (lambda x: F.one_hot(x.long()), "without `num_classes`, the size of its result depends on the data"),
        (lambda x: x.nansum(), "`nansum`: the translator has no rule for it, though the language may"),
        (lambda x: x if x.sum() > 0 else -x, "value in Python"),
        (lambda x: x[x > 0], "by a mask"),
        (lambda x: x * OUTSIDE, "neither passed"),
        (lambda x: x * x.stride(0), "`stride`"),
        (lambda x: x.double().sin(), "float64"),
        (lambda x: (x * 2, x.dtype), "returns a dtype"),
        (Doubling.apply, "gradient of its own"),
        (lambda x: x.sort(0).values.flatten().sort().values, "no sorting beyond 64"),
        (caught, "`mode`"),
        (through_a_view, "through a view"),
        (through_a_repeating_view, "through a view"),
    ],
)
def test_what_the_language_cannot_say_is_named(function, message):
    with pytest.raises(normgen.Error, match=message):
        trace(function, torch.randn(20, 20, device=DEVICE))


def test_names_stay_names():
    def inf(out, D, größe):
        return out * D + größe

    x = torch.randn(3, 4, device=DEVICE)
    torch.testing.assert_close(trace(inf, x, x, x)(x, x, x), x * x + x)


def test_mistakes_in_the_call():
    with pytest.raises(normgen.CallError, match="a function or a module, not int"):
        trace(3, torch.ones(2))
    with pytest.raises(normgen.CallError, match="needs example tensors"):
        trace(rms)
