"""`torch.onnx.export`, and what ONNX Runtime makes of its files."""

import numpy as np
import pytest
import torch

import normgen
import normgen.torch
from normgen.adapters.torch.aten_functions import FUNCTIONS
from normgen.ir.dtypes import DType
from normgen.ir.primitives import PRIMITIVES
from tests import constructs
from tests.derivatives.support import EXAMPLES, by_pytorch, declaration, example, tensors_for
from tests.kernels.harness import cases
from tests.std.cases import as_tuple
from tests.torch.test_export import BATCH, Calling, Model


def _has_small_floats(name):
    op = declaration(example(name)[0])
    return any(each.dtype in (DType.F4E2M1, DType.F8E8M0) for each in (*op.inputs, *op.outputs))


EXPORTABLE = [name for name in EXAMPLES if not _has_small_floats(name)]


def test_every_function_has_its_operators():
    after_lowering = {
        "rank",
        "of_rank",
        "times_exp",
        "per_count",
        "normal_cdf",
        "exact_mul",
        "exact_div",
        "shift",
    }
    after_lowering.add("require")  # which `aten.py` turns into a pick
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


def _exported(folder, spec, *arrays):
    op, path = normgen.loads(spec).f, str(folder / "op.onnx")
    torch.onnx.export(Calling(op, {}).eval(), tuple(map(torch.tensor, arrays)), path, dynamo=True)
    return op, lambda *given: _in_onnxruntime(path, list(map(torch.tensor, given)))


@cases(
    "body",
    ["y = x[N = i]", "y = sum(x, N, M = i[M = index(N)])"],
    [
        "y = x[N = i]; x[N = i] <- 1",
        "y = i * 1.0; x[N = i] <- 1",
        "y = dropout(i * 1.0, x[N = 0] * i / 2, s)",
    ],
)
def test_onnxruntime_refuses_a_bad_index(tmp_path, body):
    x, seed = np.ones(3, np.float32), np.array(1)
    _, run = _exported(
        tmp_path, f"op f(x: [N], i: int[M], s: int[]) -> y: [M] {{ {body} }}", x, [0, 1, 2], seed
    )
    run(x, [2, 0, 1], seed)
    for bad in (7, 3, -1):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run(x, [0, bad, 1], seed)


def test_onnxruntime_keeps_small_results_and_nan(tmp_path):
    unary = [name for name, of in PRIMITIVES.items() if of.callable_in_spec and of.arity == 1]
    formulas = [f"{name}(x)" for name in unary if not name.startswith("gelu")]
    formulas += ["maximum(x, 1)", "minimum(1, x)", "clamp(x, 0, 1)", "clamp(0.5, x, 1)", "clamp(0.5, 0, x)"]
    formulas += [f"{name}(near, K)" for name in ("max", "min", "argmax", "argmin", "logsumexp", "l2")]
    formulas += ["argtop(near, K, P)[P = 1]", "max(x, N, G = index(N) // 2)[G = index(N) // 2]"]
    formulas += ["mean(x * (1 + 0 * index(K)), K)", "var(x * (index(K) - 1), K)"]
    outputs = ", ".join(f"y{number}" for number in range(len(formulas)))
    body = "\n".join(f"y{number} = {text}" for number, text in enumerate(formulas))
    spec = f"""op f(x: [N], K: axis = 3, P: axis = 2, G: axis = 12) -> ({outputs}) {{
        near = x[N = (index(N) + index(K)) % size(N)]
        {body}
    }}"""
    x = [1e-8, -1e-8, np.nan, 1e-30, 0, -0.9, 0.9, 1.6, 4, 9, -4, -30, -80, np.inf, np.nan, -np.inf, -1, 50]
    x = np.array([*x, 1.6e19, 3e38, -3e38], np.float32)
    op, run = _exported(tmp_path, spec, x)
    for formula, found, expected in zip(formulas, run(x), op(x), strict=True):
        np.testing.assert_allclose(found, expected, rtol=2e-5, atol=1e-37, err_msg=formula)
