"""`torch.export` and `torch.onnx.export`."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import normgen
import normgen.torch
from normgen import std
from normgen.adapters.torch.aten_functions import FUNCTIONS
from normgen.ir.dtypes import DType
from normgen.ir.primitives import PRIMITIVES
from tests import constructs
from tests.derivatives.support import EXAMPLES, by_pytorch, declaration, example, tensors_for
from tests.kernels.harness import cases
from tests.std.cases import as_tuple

SWISH = normgen.loads("op swish(x: [..., D], beta = 1) -> y { y = x * sigmoid(beta * x / l2(x, D)) }").swish


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.last = (
            nn.Conv1d(3, 8, 3),
            normgen.torch.BatchNorm1d(8),
            normgen.torch.LayerNorm(8),
        )
        self.weight = nn.Parameter(torch.randn(8))

    def forward(self, x):
        h = self.norm(self.conv(x)).transpose(1, 2)
        y, h = std.add_rms_norm(SWISH(h, beta=2.0), h, self.weight)
        return self.last(y + h)


BATCH = {"x": {0: torch.export.Dim("batch")}}


def test_a_saved_program_runs_and_trains_in_another_process(tmp_path):
    model, x = Model(), torch.randn(5, 3, 7)
    with torch.no_grad():
        program = torch.export.export(model, (x[:2],), dynamic_shapes=BATCH)
    torch.export.save(program, tmp_path / "model.pt2")
    y = model(x)
    y.sin().sum().backward()
    torch.save((x, y, model.weight.grad, model.norm.running_mean), tmp_path / "expected.pt")
    script = """
import torch, normgen.torch
normgen.__version__ = "a later one"
x, *expected = torch.load("expected.pt")
model = torch.export.load("model.pt2").module()
y = model(x)
y.sin().sum().backward()
torch.testing.assert_close([y, model.weight.grad, model.norm.running_mean], expected)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class Calling(nn.Module):
    def __init__(self, op, keywords):
        super().__init__()
        self.op, self.keywords = op, keywords

    def forward(self, *tensors):
        written = [
            of
            for each, of in zip(declaration(self.op).inputs, tensors, strict=False)
            if each.name in declaration(self.op).updates
        ]
        return *as_tuple(self.op(*tensors, **self.keywords)), *(each.clone() for each in written)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("decomposed", [False, True])
def test_a_program_with_state_and_out_survives_saving(tmp_path, strict, decomposed):
    class Serving(nn.Module):
        def forward(self, keys, slots, cache):
            constructs.OPS.store(keys, slots, cache)
            std.rms_norm(keys, out=keys)
            return constructs.OPS.top(cache)

    def inputs():
        return tuple(map(torch.from_numpy, constructs.arguments("store")[0]))

    program = torch.export.export(Serving(), inputs(), strict=strict)
    torch.export.save(program.run_decompositions() if decomposed else program, tmp_path / "serving.pt2")
    found, expected = inputs(), inputs()
    loaded = torch.export.load(tmp_path / "serving.pt2").module()
    torch.testing.assert_close((loaded(*found), found), (Serving()(*expected), expected))


def _has_small_floats(name):
    op = declaration(example(name)[0])
    return any(each.dtype in (DType.F4E2M1, DType.F8E8M0) for each in (*op.inputs, *op.outputs))


EXPORTABLE = [name for name in EXAMPLES if not _has_small_floats(name)]


def test_every_function_has_its_operators():
    after_lowering = {"rank", "of_rank", "times_exp", "exact_mul", "exact_div", "shift"}
    assert FUNCTIONS.keys() == PRIMITIVES.keys() - after_lowering


def _widened(tensors):
    return [each.double() for each in tensors]


@pytest.mark.parametrize("name", EXPORTABLE)
def test_pytorchs_operators_give_what_the_op_does(name):
    op, arrays, keywords = example(name)
    ours, theirs = tensors_for(op, arrays), tensors_for(op, arrays)
    found = by_pytorch(op)(*theirs, **keywords)
    torch.testing.assert_close(
        _widened([*found, *theirs]), _widened([*as_tuple(op(*ours, **keywords)), *ours])
    )


def _in_onnxruntime(path, tensors):
    import onnx
    import onnxruntime

    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feeds = {each.name: of.numpy() for each, of in zip(session.get_inputs(), tensors, strict=True)}
    return [torch.from_numpy(each) for each in session.run(None, feeds)]


@cases("way", ["module", "tracer"], ["program"])
def test_onnxruntime_gives_the_models_result_for_any_batch(tmp_path, way):
    model, x, path = Model().eval(), torch.randn(5, 3, 7), str(tmp_path / "model.onnx")
    if way == "tracer":
        torch.onnx.export(model, (x[:2],), path, dynamo=False, input_names=["x"], dynamic_axes={"x": [0]})
    elif way == "program":
        torch.onnx.export(torch.export.export(model, (x[:2],), dynamic_shapes=BATCH), f=path, dynamo=True)
    else:
        torch.onnx.export(model, (x[:2],), path, dynamo=True, dynamic_shapes=BATCH)
    torch.testing.assert_close(_in_onnxruntime(path, [x]), [model(x)], rtol=1e-4, atol=1e-5)


def test_the_torchscript_exporter_is_refused_a_write(tmp_path):
    norm, x = normgen.torch.BatchNorm1d(3), torch.randn(5, 3)
    with pytest.raises(normgen.CallError, match="would lose what `<-` writes"):
        torch.onnx.export(
            norm, (x,), tmp_path / "file", dynamo=False, training=torch.onnx.TrainingMode.TRAINING
        )


IN_ONNX = [name for name in EXPORTABLE if "fp8" not in name]  # NumPy has no fp8 to take it back in


@cases("name", ["topk_router", "exchange"], IN_ONNX)
def test_onnxruntime_gives_an_ops_result(tmp_path, name):
    op, arrays, keywords = example(name)
    _check_onnx(
        tmp_path,
        op,
        [each.astype(np.float32) if each.dtype == np.float64 else each for each in arrays],
        keywords,
    )


def _check_onnx(folder, op, arrays, keywords):
    module, path = Calling(op, keywords).eval(), str(folder / "op.onnx")
    torch.onnx.export(module, tuple(tensors_for(op, arrays)), path, dynamo=True, opset_version=20)
    expected = module(*tensors_for(op, arrays))
    found = _in_onnxruntime(path, tensors_for(op, arrays))
    torch.testing.assert_close(found[: len(expected)], expected, rtol=1e-4, atol=1e-5, equal_nan=True)


def test_onnxruntime_has_every_function(tmp_path):
    unary = [name for name, of in PRIMITIVES.items() if of.callable_in_spec and of.arity == 1]
    reals = [f"{name}(x)" for name in (*unary, "f4e2m1", "f8e8m0", "f8e4m3", "bf16", "i8", "bool")]
    reals += [
        "leaky_relu(x, 0.1)",
        "clamp(x, -1, x / 2)",
        "abs(x) ** x",
        "dropout(x, 0.5, seed)",
        "cumsum(x, N)",
    ]
    integers = [f"i {operator} j" for operator in ("//", "%", "<<", ">>", "&", "|", "^")]
    integers += ["maximum(i, j)", "i > j or not j", "i64(x * 1e18)", "argmin(i, N)", "cumsum(i, N)"]
    outputs = [f"y{n}: {'f32' if n < len(reals) else 'i64'}[N]" for n in range(len(reals + integers))]
    body = "\n".join(f"y{number} = {text}" for number, text in enumerate(reals + integers))
    op = normgen.loads(
        f"op f(x: [N], i: int[N], j: int[N], seed: int[]) -> ({', '.join(outputs)}) {{\n{body}\n}}"
    ).f
    x = np.array([-30, -2.5, -0.75, -1e-3, 0, 1e-3, 0.25, 1.5, 4, 5, 30, 500], np.float32)
    i = np.array([-7, 7, -7, 7, 0, 2**40 + 1, -(2**40) - 1, 5, -5, 1, -1, 9])
    _check_onnx(
        tmp_path, op, [x, i, np.array([2, -2, -2, 2, 3, 3, 3, 0, 0, 70, 70, 1]), np.array(-12345)], {}
    )


def test_onnx_refuses_packed_floats(tmp_path):
    module = Calling(constructs.OPS.pack, {}).eval()
    with pytest.raises(Exception, match="`q` is f4e2m1, which cannot be exported to ONNX"):
        torch.onnx.export(module, (torch.ones(2, 16),), str(tmp_path / "op.onnx"), dynamo=True)
