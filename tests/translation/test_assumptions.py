"""A traced op in calls that differ from its examples: it gives what the code gives, or raises."""

import itertools
import math
from contextlib import suppress

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import normgen
from normgen.torch import trace
from tests.offload.support import DEVICE, rms, step, torchscript

REALS = f32, bf16, f16, f64 = torch.float32, torch.bfloat16, torch.float16, torch.float64


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def normal(*shape, dtype=f32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def assert_agrees(op, code, *inputs, **tolerances):
    """In the results, and in the inputs afterwards."""
    ours, theirs = ([each.clone() for each in inputs] for _ in "ab")
    torch.testing.assert_close((op(*ours), ours), (code(*theirs), theirs), equal_nan=True, **tolerances)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def doubled_copy(x):
    y = x.float()
    y *= 2
    return y


def llama(x, weight):
    return weight * rms(x.float()).to(x.dtype)


def t5(x, weight):
    unit = x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)
    return weight * (unit.to(weight.dtype) if weight.dtype in (f16, bf16) else unit)


@pytest.mark.parametrize(
    "example, dtype", [(f32, f16), (f32, bf16), (f32, f64), (bf16, f32), (f64, f16), (f16, bf16)]
)
@pytest.mark.parametrize(
    "code",
    [
        lambda x: x.float().pow(2).sum(-1),
        doubled_copy,
        lambda x: x.half(),
        lambda x: x.to(bf16).float() - x.float(),
        lambda x: x.sum(-1, dtype=f32),
        lambda x: x.masked_fill(x < 1, torch.finfo(x.dtype).min),
        lambda x: x * (2 if x.dtype == f16 else x.element_size()),
        lambda x: x == 0.1,
        lambda x: x - torch.full_like(x, 0.1),
        lambda x: (x.float() / 3).type_as(x),
        lambda x: (x.float() / 3).to(x),
        lambda x: x.new_ones(2),
        lambda x: x * torch.ones(2, device=x.device),
        lambda x: F.rms_norm(x[1:] / 64, [2]),
    ],
)
def test_code_that_depends_on_the_dtype(code, example, dtype):
    op = trace(code, normal(2, 2, dtype=example))
    assert_agrees(
        op, code, tensor([[200, 200], [0.1, 0.3]], dtype), atol=0, rtol=2 * torch.finfo(dtype).eps + 1e-6
    )


@pytest.mark.parametrize("code", [lambda x, w: (rms(x + w) * w, x * 2), llama, t5])
def test_any_mix_of_dtypes_gives_the_codes(code):
    op = trace(code, normal(3, 8), normal(8))
    for data, weights in itertools.product(REALS, REALS):
        assert_agrees(op, code, normal(5, 8, dtype=data), normal(8, dtype=weights), atol=0.03, rtol=0.03)


def test_a_module_with_many_inputs_takes_half_precision_data():
    module, x = nn.BatchNorm1d(4).to(DEVICE), normal(6, 4, dtype=bf16)
    state = [each.detach().clone() for each in (*module.parameters(), *module.buffers())]
    torch.testing.assert_close(trace(module, normal(3, 4))(x, *state), module(x))
    torch.testing.assert_close(state[2:], list(module.buffers()))


def test_a_formula_traced_in_f32_rounds_only_its_result():
    def code(x):
        return (x + 1024) - 1024 + torch.finfo(x.dtype).tiny

    x = tensor([0.25, 0.5], bf16)
    assert torch.equal(trace(code, normal(2))(x), x)


def test_the_caller_may_still_choose_an_outputs_dtype():
    op, x, weight = trace(llama, normal(3, 8), normal(8)), normal(3, 8, dtype=bf16), normal(8)
    assert op(x, weight).dtype is f32 and op(x, weight, out_dtype=f16).dtype is f16
    assert op(x, weight, out=(out := torch.empty_like(x))) is out


def test_a_table_that_is_only_gathered_takes_any_dtype():
    op = trace(lambda table, ids: table.index_select(0, ids), normal(5, 3), tensor([1, 2]))
    for table in (normal(4, 2) > 0, (normal(4, 2) * 9).to(torch.int16)):
        assert torch.equal(op(table, tensor([3, 0], torch.int32)), table[[3, 0]])


def test_f64_inside_needs_an_input_in_f64():
    op = trace(lambda x: (x.double() + 1e9 - 1e9).to(x.dtype), normal(3, dtype=f64))
    with pytest.raises(normgen.CallError, match="float64"):
        op(normal(3))


def test_bytes_as_an_index_are_a_mask():
    op = trace(lambda x, ids: x[ids], normal(3), tensor([0, 1, 1]))
    with pytest.raises(normgen.CallError, match="mask"):
        op(normal(3), tensor([0, 1, 1], torch.uint8))


def scaled_by_width(x, cos):
    return x[..., :8] * cos * math.log(x.shape[-1])


def test_a_keyword_does_not_lift_a_size_that_the_code_has_fixed():
    op = trace(scaled_by_width, normal(3, 16), normal(8))
    sizes = [name for name, each in op.__signature__.parameters.items() if each.default == 16]
    assert sizes
    for count in range(len(sizes) + 1):
        for names in itertools.combinations(sizes, count):
            with pytest.raises(normgen.CallError):
                op(normal(3, 24), normal(8), **dict.fromkeys(names, 24))


@pytest.mark.parametrize(
    "code, good, bad",
    [
        (lambda x: x.squeeze(0) * 2, (3, 4), (1, 4)),
        (lambda x: x.squeeze() * 2, (3, 4), (3, 1)),
        (lambda x: x[:, :5] * 2, (3, 5), (3, 4)),
        (lambda x: x[:, -5:] * 2, (3, 9), (3, 4)),
        (lambda x: x[:, 5] * 2, (1, 6), (3, 5)),
        (lambda x: x[:, x.shape[0] - 3] * 2, (4, 8), (2, 8)),
        (lambda x: x.chunk(2, 1)[1] * 2, (3, 6), (3, 7)),
        (lambda x: x.topk(5).values, (3, 5), (3, 4)),
        (lambda x: x.amax(0), (1, 2), (0, 2)),
        (lambda x: x.sum(0) / max(x.shape[0], 1), (1, 2), (0, 2)),
        (lambda x: x.sum(1), (1, 2), (2, 3, 4)),
        (lambda x: F.batch_norm(x, None, None, training=True), (2, 3), (1, 3)),
    ],
)
def test_a_condition_on_sizes_is_checked_at_the_call(code, good, bad):
    op = trace(code, normal(4, 8))
    assert_agrees(op, code, normal(*good))
    with pytest.raises(normgen.CallError):
        op(normal(*bad))


@pytest.mark.parametrize("shape", [(8,), (0, 8), (1, 1), (2, 3, 4, 5, 6)])
def test_code_that_counts_dimensions_from_the_end_takes_other_ranks(shape):
    op = trace(llama, normal(4, 8), normal(8))
    assert_agrees(op, llama, normal(*shape), normal(shape[-1]))
    assert_agrees(op, llama, normal(*shape, dtype=bf16), normal(shape[-1], dtype=bf16))


def test_numpys_root_of_a_size():
    def code(x):
        return x / np.sqrt(x.size(0))

    assert_agrees(trace(code, normal(4, 3)), code, normal(7, 2))


@pytest.mark.parametrize(
    "code",
    [
        lambda x: x * np.log(x.size(0)),
        lambda x: x * {4: 2.0, 5: 3.0}[x.size(0)],
        lambda x: x * (x.size(0) if isinstance(x.size(0), int) else 1),
        lambda x: F.embedding(x[0, 0].gt(0).long() + 2, x, padding_idx=-1),
    ],
)
def test_a_size_that_is_needed_as_an_int_is_fixed(code):
    op, x = trace(code, normal(4, 3)), normal(4, 3).requires_grad_()
    torch.testing.assert_close(step(op, [x]), step(code, [x]))
    with pytest.raises(normgen.CallError):
        op(normal(5, 3))


def through_contiguous(x):
    return x.contiguous().mul_(2) + 1


def through_reshape(x):
    y = x + 1
    y.t().reshape(-1).mul_(2)
    return y


@pytest.mark.parametrize("code", [through_contiguous, through_reshape, lambda x: x + x.is_contiguous()])
def test_strides_that_decide_what_the_code_does_are_checked(code):
    op = trace(code, normal(3, 4))
    assert_agrees(op, code, normal(5, 6))
    with pytest.raises(normgen.CallError, match="strides"):
        op(normal(4, 3).t())


def test_a_size_of_one_can_turn_a_copy_into_a_view():
    with pytest.raises(normgen.CallError, match="only if"):
        trace(through_reshape, normal(3, 4))(normal(1, 4))
    with pytest.raises(normgen.CallError, match="only if"):
        trace(lambda x: through_reshape(F.avg_pool1d(x, 2)), normal(3, 4))(normal(3, 2))


def test_strides_that_decide_nothing_are_free():
    def code(x):
        return (x + 1).t().reshape(-1).mul_(2) + x.contiguous().sum()

    assert_agrees(trace(code, normal(3, 4)), code, normal(5, 2).t())


def test_an_input_that_is_read_after_a_write_must_be_apart():
    def code(x, y):
        return x.add_(y) + y

    op, x = trace(code, normal(3), normal(3)), normal(3)
    assert_agrees(op, code, x, normal(3))
    with pytest.raises(normgen.CallError, match="share memory"):
        op(x, x.view(3))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_call_refuses_such_inputs_where_they_overlap_in_part(dynamic):
    op = trace(lambda x, y: x.mul_(2) + y, normal(3, 4), normal(3, 4))
    torch.compiler.reset()
    compiled = torch.compile(
        lambda both, at: op(both[:3], both[at : at + 3]), backend="aot_eager", dynamic=dynamic
    )
    both = normal(6, 4)
    expected = 2 * both[:3] + both[3:]
    torch.testing.assert_close(compiled(both, 3), expected)
    with pytest.raises(Exception, match="share memory"):
        compiled(both, 1)


def test_a_total_over_nothing_is_not_silently_left_unwritten():
    with pytest.raises(normgen.CallError, match="only if"):
        trace(lambda x, total: total.copy_(x.sum(0)), normal(2, 3), normal(3))(normal(0, 3), normal(3))


def test_a_write_behind_autograds_back_keeps_needing_no_gradient():
    def code(x):
        with torch.no_grad():
            x.mul_(2)
        return x * 3

    with pytest.raises(normgen.CallError, match="needs a gradient"):
        trace(code, normal(3))(normal(3).requires_grad_())


def test_a_branch_on_requires_grad():
    def code(x):
        return x * (2 if x.requires_grad else 3)

    op = trace(code, normal(3))
    for x in (normal(3), normal(3).requires_grad_()):
        torch.testing.assert_close(op(x), code(x))


@pytest.mark.gpu
@pytest.mark.parametrize("is_gpu", [lambda x: x.is_cuda, lambda x: x.device.type == "cuda"])
def test_a_branch_on_the_device(is_gpu):
    def code(x):
        return x * torch.full([], 2 if is_gpu(x) else 3, device=x.device)

    for example, device in itertools.product(["cpu", "cuda"], repeat=2):
        assert_agrees(trace(code, torch.ones(2, device=example)), code, torch.ones(2, device=device))


def test_an_op_traced_for_a_gpu_takes_the_cpus_branch_there():
    with FakeTensorMode():
        example = torch.empty(2, device="cuda")
    assert trace(lambda x: x * (2 if x.device.type == "cuda" else 3), example)(torch.ones(2)).tolist() == [
        3,
        3,
    ]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def test_a_module_that_counts_in_python_is_refused_and_left_as_it_was():
    with pytest.raises(normgen.Error, match="`calls`"):
        trace(module := Counting(), normal(3))
    assert module.calls == 0


def test_an_error_of_the_code_is_the_cause_of_ours():
    with pytest.raises(normgen.Error, match="raises ValueError") as caught:
        trace(lambda x: x * math.log(-1), normal(3))
    assert isinstance(caught.value.__cause__, ValueError)


def test_a_branch_on_whether_a_result_requires_grad():
    def code(x, y):
        return x * (2 if (y * 2).requires_grad else 3) * (5 if (y.detach() + 1).requires_grad else 7)

    op = trace(code, normal(3), normal(3))
    for y in (normal(3), normal(3).requires_grad_()):
        torch.testing.assert_close(op(x := normal(3), y), code(x, y))


@pytest.mark.parametrize(
    "code",
    [
        lambda x: F.adaptive_max_pool2d(x, (2, None)),
        lambda x: F.adaptive_avg_pool2d(x, (None, 2)),
        lambda x: F.kl_div(x, x.abs(), reduction="batchmean"),
        lambda x: F.interpolate(x, scale_factor=0.7, recompute_scale_factor=True),
    ],
)
def test_a_size_that_pytorchs_own_python_reads_is_followed_or_checked(code):
    op = trace(code, normal(2, 4, 6))
    with suppress(normgen.CallError):
        assert_agrees(op, code, normal(3, 5, 9))
    assert_agrees(op, code, normal(2, 4, 6))


@torchscript
@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_refused():
    @torch.jit.script
    def scaled(x):
        return x / x.size(0)

    with pytest.raises(normgen.Error, match="TorchScript"):
        trace(scaled, normal(3))
