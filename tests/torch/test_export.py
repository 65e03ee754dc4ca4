"""`torch.export`."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import normgen
import normgen.torch
from normgen import std
from tests import constructs
from tests.derivatives.support import declaration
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


def test_aot_inductor_runs_ops_that_lack_integer_or_real_parameters(tmp_path, best):
    class Plain(nn.Module):
        def forward(self, x):
            return std.softmax(x)

    model = nn.Sequential(normgen.torch.RMSNorm(8), Plain()).to(best).eval()
    x = torch.randn(3, 8, device=best)
    with torch.no_grad():
        program = torch.export.export(model, (x,))
        path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
        torch.testing.assert_close(torch._inductor.aoti_load_package(path)(x), model(x))
