"""Every way to call an op checks what its translation assumed, also after pickling."""

import copy
import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import normgen
from normgen.runtime.groups import Group
from normgen.runtime.inspection import definition_in
from normgen.torch import trace
from tests.offload.support import DEVICE

EXAMPLE = torch.ones(3, 2)


def squares(x):
    return x.float().pow(2).sum(-1)


def squeezed(x):
    return x.squeeze(0) * 2


class Holder(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x):
        return self.op(x)


def compiled(op, x):
    torch.compiler.reset()
    function = torch.compile(lambda x: op(x), backend="aot_eager", fullgraph=True, dynamic=True)
    function(EXAMPLE.to(x.device))
    try:
        return function(x)
    except torch._dynamo.exc.TorchRuntimeError as error:  # Dynamo wraps any op's error
        assert "CallError" in str(error)
        raise normgen.CallError(str(error)) from None


def exported(op, x):
    shapes = [{0: torch.export.Dim.AUTO}]
    program = torch.export.export(Holder(op), (EXAMPLE.to(x.device),), dynamic_shapes=shapes)
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file).graph_module(x)[0]


def with_jax(op, x):
    jax = pytest.importorskip("jax")
    from normgen.jax import wrap

    return torch.tensor(np.asarray(jax.jit(wrap(op))(jax.numpy.asarray(x.cpu().numpy()))))


def with_cupy(op, x):
    cupy = pytest.importorskip("cupy")
    return torch.tensor(op(cupy.asarray(x.cpu().numpy())).get())


INTERFACES = {
    "eager": lambda op, x: op(x),
    "by keyword": lambda op, x: op(x=x),
    "pickled": lambda op, x: pickle.loads(pickle.dumps(op))(x),
    "copied": lambda op, x: copy.deepcopy(Holder(op))(x),
    "compile": compiled,
    "export": exported,
    "vmap": lambda op, x: torch.vmap(op)(torch.stack([x, x]))[1],
    "func.vjp": lambda op, x: torch.func.vjp(op, x)[0],
    "jvp": lambda op, x: torch.func.jvp(op, (x,), (x,))[0],
    "numpy": lambda op, x: torch.tensor(op(x.cpu().numpy())),
    "vjp": lambda op, x: torch.tensor(op.vjp(x.cpu().numpy())[0]),
    "jax": with_jax,
    "cupy": with_cupy,
}
interfaces = pytest.mark.parametrize(
    "interface", [pytest.param(name, marks=[pytest.mark.gpu] * (name == "cupy")) for name in INTERFACES]
)


@interfaces
def test_another_dtype_gives_the_codes_result(interface):
    x = torch.full((2, 2), 200, dtype=torch.float16, device=DEVICE)
    result = INTERFACES[interface](trace(lambda x: squares(x), EXAMPLE), x)
    assert result.dtype is torch.float32 and result.tolist() == [80000, 80000]


@interfaces
def test_a_size_that_breaks_a_condition_raises(interface):
    op = trace(squeezed, EXAMPLE)
    assert INTERFACES[interface](op, torch.ones(4, 2, device=DEVICE)).shape == (4, 2)
    with pytest.raises(normgen.CallError, match=r"x.shape\[0\] != 1"):
        INTERFACES[interface](op, torch.ones(1, 2, device=DEVICE))


def test_derivatives_have_the_codes_dtypes():
    def code(x, weight):
        return x * weight, x * x

    op, x, weight = (
        trace(code, EXAMPLE, EXAMPLE[0]),
        EXAMPLE.to(DEVICE, torch.bfloat16),
        EXAMPLE[0].to(DEVICE),
    )
    for transform in (
        lambda f: torch.func.jvp(f, (x, weight), (x, weight)),
        lambda f: torch.func.jacrev(f, (0, 1))(x, weight),
        lambda f: torch.func.hessian(lambda *inputs: sum(y.sum() for y in f(*inputs)))(x, weight),
    ):
        torch.testing.assert_close(transform(op), transform(code))


def test_ops_with_one_formula_and_other_assumptions_are_apart():
    checked, free = trace(lambda x: x.squeeze(0) * 2, EXAMPLE), trace(lambda x: x * 2, EXAMPLE)
    assert checked.__doc__ == free.__doc__ and len({checked, free, normgen.loads(free.__doc__).traced}) == 3
    assert free == trace(lambda x: x * 2, EXAMPLE) == pickle.loads(pickle.dumps(free))
    row = torch.ones(1, 2)
    assert compiled(free, row).shape == (1, 2)
    with pytest.raises(normgen.CallError):
        compiled(checked, row)


def test_warm_calls_are_not_checked_again(full_checks):
    op, inputs = (
        trace(squares, EXAMPLE),
        [EXAMPLE.to(DEVICE, dtype) for dtype in (torch.float32, torch.float16)],
    )
    assert [op(x).dtype for x in inputs * 3] == [torch.float32] * 6 and len(full_checks) == 2


def test_a_pickle_is_checked_without_pytorch():
    script = """
import pickle, sys, numpy as np
print(pickle.load(sys.stdin.buffer)(np.full((1, 2), 200, np.float16)).item(), "torch" in sys.modules)"""
    ran = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(trace(squares, EXAMPLE)), capture_output=True
    )
    assert ran.stdout.split() == [b"80000.0", b"False"], ran.stderr


class TwoRanks(Group):
    rank, size = 0, 2
    refusal = table = window = add_up = None


def test_shards_are_checked_as_the_whole():
    op = trace(lambda x: x / x.sum(-1, keepdim=True) * len(x[0]), x := torch.ones(3, 4))
    with pytest.raises(normgen.CallError, match="fixes `D` at 4"):
        op(x.numpy(), sharded={"D": TwoRanks()})
    halves = definition_in(op._sharded({"D": TwoRanks()})).for_call([x[:, :2].numpy()], {"D": 2})
    assert halves.sharding.axis == "D"
