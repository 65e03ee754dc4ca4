"""Each rule on PyTorch's own samples, and then at other sizes, dtypes and special values."""

import operator
import random
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import islice, product
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from normgen.torch.translation import variants
from normgen.torch.translation.assumptions import family
from normgen.torch.translation.private import fake_of
from normgen.torch.translation.recorder import Recorder
from tests.opinfo import all_infos
from tests.translation.support import (
    AGREED,
    ALL_RULES,
    DTYPES,
    noting_rules,
    traced,
    verdict,
    with_special_values,
)

aten = torch.ops.aten
MOST_SAMPLES = 150  # of one dtype; pooling has thousands


def top_values(x, *arguments, **keywords):
    """PyTorch leaves open which of equal values it takes, and without `sorted` their order."""
    values, positions = torch.topk(x, *arguments[:3], **keywords)
    return values, x.gather(arguments[1] if len(arguments) > 1 else -1, positions)


def stable(dim=-1, descending=False, stable=True):
    """Otherwise PyTorch leaves the order of equal values open."""
    return {"dim": dim, "descending": descending, "stable": True}


def in_place(name):
    return lambda x, *arguments, **keywords: getattr(x.clone(), name)(*arguments, **keywords)


def on_input(function):
    """The write goes to the input itself, and nothing is returned."""

    def write(*arguments, **keywords):
        function(*arguments, **keywords)

    return write


def first_index(x, dim, index):
    return x[(slice(None),) * (dim % max(x.dim(), 1)) + (index,)]


def put_at(x, dim, index, source):
    aten.index_put_(x, [None] * (dim % max(x.dim(), 1)) + [index], source)


def on_pairs(function):
    """Real samples become complex ones."""
    return lambda x, y, **_: function(
        torch.complex(x, x * 2 + 1), torch.view_as_complex(torch.stack([y, -y], -1))
    )


def bounded(draw, low, high):
    """Only the range of random numbers can be compared. `test_values.py` has their distributions."""
    return lambda x, *_, **__: x * (((values := draw(x)) >= low) & (values < high))


def depthwise(convolution, rank):
    """Few of PyTorch's samples are."""

    def convolve(x, weight, bias=None, **keywords):
        bias = (
            bias
            if bias is None or "transpose" not in convolution.__name__
            else bias[:1].expand(x.shape[-rank - 1])
        )
        return convolution(x, weight[:, :1], bias, **keywords | {"groups": x.shape[-rank - 1]})

    return convolve


def on_finite_grid(x, grid, **keywords):
    """On any other, PyTorch's backward pass may crash."""
    return F.grid_sample(x, grid.nan_to_num(0, 9, -9), **keywords)


def overwritten(make):
    return lambda x, *_, **__: make(x).copy_(x)


INTERPOLATIONS = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    **{"upsample_linear1d": "linear", "upsample_bilinear2d": "bilinear"},
    **{"upsample_trilinear3d": "trilinear", "upsample_bicubic2d": "bicubic"},
}
# The rules that have no `OpInfo` of their own name: whose samples they take, and what they do with one.
BORROWED = {
    **{f"__{name}__": (f"bitwise_{name}", getattr(operator, f"__{name}__")) for name in ("and", "or", "xor")},
    **{f"__i{name}__": (f"bitwise_{name}", in_place(f"__i{name}__")) for name in ("and", "or", "xor")},
    "__lshift__": ("bitwise_left_shift", operator.lshift),
    "__rshift__": ("bitwise_right_shift", operator.rshift),
    "__ilshift__": ("bitwise_left_shift", in_place("__ilshift__")),
    "__irshift__": ("bitwise_right_shift", in_place("__irshift__")),
    "_softmax": ("softmax", lambda x, dim: aten._softmax(x, dim, False)),
    "_log_softmax": ("log_softmax", lambda x, dim: aten._log_softmax(x, dim, False)),
    "_to_copy": ("clone", lambda x, **_: aten._to_copy(x, dtype=torch.float16)),
    "_unsafe_view": ("view", aten._unsafe_view),
    "alias": ("clone", lambda x, **_: aten.alias(x)),
    "contiguous": ("transpose", lambda *arguments: torch.transpose(*arguments).contiguous()),
    "copy": ("add", lambda x, y, **_: x.clone().copy_(y)),
    "detach": ("mul", lambda x, y: x.detach() * y),
    "dropout": ("nn.functional.dropout", lambda x, p=0.5, training=True: F.dropout(x, p, training and not p)),
    "fill": ("fill", in_place("fill_")),
    "frobenius_norm": ("linalg.vector_norm", lambda x, *_, **__: aten.frobenius_norm(x, [-1])),
    "index": ("index_select", first_index),
    "index_copy": ("index_copy", on_input(torch.Tensor.index_copy_)),
    "index_put": ("index_copy", put_at),
    "lift_fresh": ("clone", lambda x, **_: aten.lift_fresh(x * 2)),
    "log_sigmoid": ("nn.functional.logsigmoid", F.logsigmoid),
    "max.other": ("maximum", torch.max),
    "min.other": ("minimum", torch.min),
    "norm": ("linalg.vector_norm", lambda x, ord=2, dim=None, **_: aten.norm(x, ord, [-1], True)),
    "numpy_T": ("T", lambda x: x.T),
    "slice": ("narrow", lambda x, dim, start, length: aten.slice(x, dim, start, start + length)),
    "sort": ("sort", lambda x, *arguments, **keywords: torch.sort(x, **stable(*arguments, **keywords))),
    "argsort": ("sort", lambda x, *arguments, **keywords: torch.argsort(x, **stable(*arguments, **keywords))),
    "topk": ("topk", top_values),
    "type_as": ("mul", lambda x, y: x.type_as(y) + y.type_as(x > 0)),
    **{rule: (f"nn.functional.interpolate.{mode}", F.interpolate) for rule, mode in INTERPOLATIONS.items()},
    **{
        f"max_pool{n}d_with_indices": (f"nn.functional.max_pool{n}d", getattr(F, f"max_pool{n}d"))
        for n in "123"
    },
    "cross_entropy_loss": ("nn.functional.cross_entropy", F.cross_entropy),
    "nll_loss_nd": ("nn.functional.nll_loss", F.nll_loss),
    "bincount": ("bincount", lambda x, **_: torch.bincount(x % 5, minlength=6)),
    "grid_sampler": ("nn.functional.grid_sample", on_finite_grid),
    "unfold": ("unfold", torch.Tensor.unfold),
    "im2col": ("nn.functional.unfold", F.unfold),
    **{f"conv{n}d": (f"nn.functional.conv{n}d", depthwise(getattr(F, f"conv{n}d"), int(n))) for n in "123"},
    **{
        f"conv_transpose{n}d": (
            f"nn.functional.conv_transpose{n}d",
            depthwise(getattr(F, f"conv_transpose{n}d"), int(n)),
        )
        for n in "123"
    },
    "empty": ("clone", overwritten(lambda x: torch.empty(x.shape, dtype=x.dtype))),
    "empty_like": ("clone", overwritten(torch.empty_like)),
    "new_empty": ("clone", overwritten(lambda x: x.new_empty(x.shape))),
    "view_as_complex": ("mul", on_pairs(torch.mul)),
    "view_as_real": ("mul", on_pairs(lambda x, y: torch.view_as_real(x * y * 0.5j - y))),
    "_conj": ("mul", on_pairs(lambda x, y: x * y.conj() + y.conj().imag)),
    "real": ("mul", on_pairs(lambda x, y: (x + y).real)),
    "imag": ("mul", on_pairs(lambda x, y: (x * 2 - y).imag)),
    "rand": ("clone", bounded(lambda x: torch.rand(x.shape, dtype=x.dtype), 0, 1)),
    "rand_like": ("clone", bounded(torch.rand_like, 0, 1)),
    "uniform": ("clone", bounded(lambda x: torch.empty_like(x).uniform_(-3, -2), -3, -1.9)),
    "randn": ("clone", bounded(lambda x: torch.randn(x.shape, dtype=x.dtype), -9, 9)),
    "randn_like": ("clone", bounded(torch.randn_like, -9, 9)),
    "normal": ("clone", bounded(lambda x: torch.empty_like(x).normal_(20, 2), 2, 38)),
    "exponential": ("clone", bounded(lambda x: torch.empty_like(x).exponential_(2), 0, 20)),
    "bernoulli": (
        "clone",
        lambda x, **_: torch.bernoulli((x > 0).float()) * torch.ones_like(x).bernoulli_(1),
    ),
    "feature_dropout": (
        "nn.functional.dropout2d",
        lambda x, p=0.5, training=True: F.dropout2d(x, 1, training),
    ),
    "zero": ("zero_", in_place("zero_")),
}


def subjects(rule):
    """Pairs of an `OpInfo`, and the function to call on its samples."""
    if rule in BORROWED:
        name, function = BORROWED[rule]
        return [(next(info for info in all_infos() if name in (info.name, info.full_name)), function)]
    names = (rule, f"nn.functional.{rule}", rule.replace("linalg_", "linalg."))
    own = [(info, info.op) for info in all_infos() if info.name in names]
    return own + [(info, of.op) for info in all_infos() for of in info.aliases if of.name in names]


def as_code(function, sample, differentiates):
    """A function of the sample's tensors alone, and those."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [
        leaf.detach().requires_grad_(leaf.requires_grad and differentiates)
        for leaf in leaves
        if torch.is_tensor(leaf)
    ]
    unused = [] if tensors else [torch.ones(2)]  # an op has an input, and `arange` has none

    def code(*given):
        given = iter(given)
        first, arguments, keywords = tree_unflatten(
            [next(given) if torch.is_tensor(of) else of for of in leaves], structure
        )
        return function(first, *arguments, **keywords)

    return code, tensors + unused


def resized(tensors, sizes):
    """Each size is replaced as `sizes` says, wherever it comes. The values repeat."""

    def one(tensor):
        shape = torch.Size(sizes.get(size, size) for size in tensor.shape)
        return tensor.detach().flatten()[torch.arange(shape.numel()) % tensor.numel()].view(shape)

    return list(map(one, tensors))


def other_calls(tensors, chance):
    generator = torch.Generator().manual_seed(chance.getrandbits(32))
    sizes = sorted({size for tensor in tensors for size in tensor.shape} - {1})
    calls = [resized(tensors, {size: 2 * size for size in sizes})]
    calls += [resized(tensors, {chance.choice(sizes): chance.choice((0, 1, 1, 2, 7))})] if sizes else []
    shared = {kind: chance.choice(kind) for kind in dict.fromkeys(family(of.dtype) for of in tensors)}
    calls.append([of.detach().to(shared[family(of.dtype)]) for of in tensors])
    calls.append([of.detach().to(chance.choice(family(of.dtype))) for of in tensors])
    for call in (tensors, calls[-2]):
        calls.append(
            [
                with_special_values(of.detach(), generator) if of.dtype is call[0].dtype else of.detach()
                for of in call
            ]
        )
    return [
        [new.requires_grad_(old.requires_grad) for new, old in zip(call, tensors, strict=True)]
        for call in calls
    ]


def check(rule, dtypes, most=None):
    """Counts the verdicts on the calls that used the rule. `most` limits the traced samples of each dtype."""
    chance, verdicts = random.Random(rule), Counter()
    for (info, function), dtype in ((pair, dtype) for pair in subjects(rule) for dtype in dtypes):
        if dtype not in info.supported_dtypes("cpu"):
            continue
        torch.manual_seed(0)
        differentiates = info.supports_autograd and dtype.is_floating_point
        samples, count = list(info.sample_inputs("cpu", dtype, requires_grad=differentiates)), 0
        for sample in chance.sample(samples, min(len(samples), MOST_SAMPLES)):
            code, tensors = as_code(function, sample, rule not in ("index_copy", "index_put"))
            with noting_rules() as used:
                op = traced(code, tensors)
            if op is None:
                verdicts["not traced"] += 1
                continue
            found = [verdict(op, code, call) for call in (tensors, *other_calls(tensors, chance))]
            if rule in used:
                verdicts.update([f"sample {found[0]}", *(f"other {each}" for each in found[1:])])
                if (count := count + (found[0] == AGREED)) == most:
                    break
    return verdicts


def assert_checked(verdicts):
    assert verdicts[f"sample {AGREED}"] and verdicts[f"other {AGREED}"], f"the rule has no check: {verdicts}"
    assert not verdicts["sample refused"], "an op refuses its own example"


@pytest.mark.parametrize("rule", ALL_RULES)
@mock.patch.multiple(variants, _MOST_RUNS=24, _MOST_RUNS_AT_OTHER_RANKS=1)  # which take most of the time
def test_a_rule_on_a_few_samples(rule):
    narrow = random.Random(rule).choice
    dtypes = [torch.float32, narrow(DTYPES[:2]), narrow([torch.int32, torch.int8, torch.uint8])]
    assert_checked(check(rule, dtypes, 1) or check(rule, [torch.int64], 1))


@pytest.mark.thorough
@pytest.mark.parametrize("rule", ALL_RULES)
def test_a_rule_on_all_samples(rule, record_property):
    record_property("verdicts", dict(verdicts := check(rule, DTYPES)))
    assert_checked(verdicts)


@contextmanager
def autocasting(device):
    """`torch.autocast` turns itself off on a machine with no GPU."""
    torch.set_autocast_enabled(device, True)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, False)


def dtypes_under_autocast(code, tensors, device):
    """Of the results in PyTorch, and in the translation."""
    fakes, recorder = FakeTensorMode(allow_non_fake_inputs=True), Recorder(products=True)
    theirs = [fake_of(fakes, tensor.to("meta"), device, False) for tensor in tensors]
    ours = [recorder.input("x", tensor, device) for tensor in tensors]
    with autocasting(device.type):
        with fakes:
            expected = code(*theirs)
        actual = recorder.run(lambda: code(*ours))
    return [[each.dtype for each in tree_leaves(results)] for results in (expected, actual)]


# Autocast sees only the parts of these.
COMPOSITE = ("cross_entropy_loss", "square", "local_response_norm", "upsample_bilinear2d", "conv1d")


@pytest.mark.parametrize(
    "rule", [pytest.param(of, marks=() if of in COMPOSITE else pytest.mark.thorough) for of in ALL_RULES]
)
def test_a_rule_gives_the_dtypes_of_autocast(rule):
    found = []
    for (info, function), dtype, device in product(subjects(rule), DTYPES[1:3], ("cpu", "cuda:0")):
        samples = info.sample_inputs("cpu", dtype) if dtype in info.supported_dtypes("cpu") else ()
        for sample in islice(samples, 0, 12, 2):
            with suppress(Exception):  # a refusal, or what fake tensors cannot run
                found.append(dtypes_under_autocast(*as_code(function, sample, False), torch.device(device)))
    if not found and rule not in COMPOSITE:
        pytest.skip("none of its first samples has reals, and translates")
    assert found and all(expected == actual for expected, actual in found)
