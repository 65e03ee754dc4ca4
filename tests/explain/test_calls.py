"""What `op.explain` takes and gives."""

import json
import pickle
import re

import numpy as np
import pytest

import normgen
from normgen.cli import main
from normgen.runtime import inspection
from tests.explain.test_figures import meta

torch = pytest.importorskip("torch")

SPEC = """\
op scaled(x: [N, C, H, W], weight: [C], bias: [C] = 0, eps = 1e-5) -> y {
    y = x * rsqrt(mean(x * x, N, H, W) + eps) * weight + bias
}
build scaled(x: bf16[8, 64, 9, 9] channels_last, weight: f32, bias: none, eps = 0.5)
"""
scaled = normgen.loads(SPEC).scaled
X, WEIGHT = meta(8, 64, 9, 9).contiguous(memory_format=torch.channels_last), meta(64, dtype=torch.float32)


@pytest.mark.parametrize("wrt", [None, ["x"]])
def test_it_gives_what_the_command_prints(tmp_path, capsys, wrt):
    (spec := tmp_path / "scaled.norm").write_text(SPEC)
    command = ["explain", str(spec), "--arch", "sm_80", *(["--wrt", *wrt] if wrt else [])]
    explanation = scaled.explain(X, weight=WEIGHT, eps=0.5, wrt=wrt, arch="sm_80")
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == explanation == json.loads(json.dumps(explanation))
    assert main(command) == 0
    assert capsys.readouterr().out.startswith(f"{explanation}\n\n")
    assert str(pickle.loads(pickle.dumps(explanation))) == str(explanation)


def test_any_library_gives_the_same_and_no_array_is_touched():
    x, mean, variance = np.ones((16, 8, 4, 4), "float32"), np.zeros(8, "float32"), np.ones(8, "float32")
    arrays = {"x": x, "running_mean": mean, "running_var": variance}
    on_cpu = {name: torch.from_numpy(array) for name, array in arrays.items()}
    on_meta = {name: tensor.to("meta") for name, tensor in on_cpu.items()}
    first, *others = (normgen.std.batch_norm.explain(**each, arch=90) for each in (arrays, on_cpu, on_meta))
    assert others == [first, first] and len(first) == 2
    assert not mean.any()


def test_it_takes_the_gpu_of_the_arrays(device):
    x = device.put(np.ones((64, 256), "float32"))
    assert (
        normgen.std.rms_norm.explain(x)[0]["arch"]
        == f"sm_{inspection.call_pass(normgen.std.rms_norm, x).target.arch}"
    )


def test_the_gradients_are_those_that_autograd_would_take():
    weight = WEIGHT.clone().requires_grad_()
    assert scaled.explain(X, weight) == scaled.explain(X, WEIGHT, wrt="weight") != scaled.explain(X, WEIGHT)
    with torch.no_grad():
        assert scaled.explain(X, weight) == scaled.explain(X, WEIGHT)
    assert [record["pass"] for record in scaled.explain(X, weight, wrt=())] == ["forward"]


def test_a_traced_op_is_explained_with_the_lines_of_its_text():
    def formula(x, pair):
        return (x**x).sin().cos().tan().erf() ** pair[0] * pair[1]

    x, pair = meta(8192, 4096), (meta(4096), meta(4096))
    op = pytest.importorskip("normgen.torch").trace(formula, x, pair)
    forward, _ = op.explain(x[:5000], pair, arch="sm_90")
    assert forward["least_bytes"] == (2 * 5000 + 2) * 4096 * 2
    line, statement = re.match(r"line (\d+), `(\w+ = )", forward["warnings"][0]).groups()
    assert op.__doc__.splitlines()[int(line) - 1].strip().startswith(statement)
    with pytest.raises(normgen.CallError, match="must hold what its example did"):
        op.explain(x, pair[:1])


def test_a_parameter_may_be_called_arch():
    op = normgen.loads("op f(x: [N], arch = 2.0) -> y { y = x * arch }").f
    assert op.explain(meta(8), arch=3.0)[0]["build"] == "f(x: bf16[8], arch = 3.0)"
    assert op.explain(meta(8), arch="sm_80")[0]["arch"] == "sm_80"


@pytest.mark.parametrize(
    "inputs, keywords, cause",
    [
        ((X, WEIGHT), {"arch": "hopper"}, "`arch` is 'hopper'"),
        ((X, WEIGHT), {"arch": 70}, "from sm_75 on"),
        ((X, WEIGHT), {"wrt": ["gain"]}, "`wrt` names `gain`"),
        ((X, WEIGHT), {"epsilon": 1}, "unknown keyword"),
        ((X, WEIGHT), {"sharded": {"N": None}}, "leave out `sharded=`"),
        ((X, WEIGHT[:3]), {}, "`C`"),
        ((X,), {}, "`weight` is required"),
        ((X, torch.ones(64)), {}, "is on cpu"),
        ((X, np.ones(64)), {}, "among PyTorch tensors"),
        (([1.0], [1.0]), {}, "is a list"),
        ((X[1:], WEIGHT), {"out": X[:-1]}, "overlaps `x`"),
    ],
)
def test_it_refuses_what_a_call_would(inputs, keywords, cause):
    with pytest.raises(normgen.CallError, match=cause):
        scaled.explain(*inputs, **keywords)
