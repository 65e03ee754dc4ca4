"""Makes a released normgen write the archive that these tests open. It uses the inside of commit 320254a.

    git archive 320254a | tar x -C release
    PYTHONPATH=release python tests/released/record.py release tests/released/stored_by_0_2.zip

Use the oldest PyTorch that the tests run on, because none loads the programs that a newer one exported.
"""

import importlib.util
import inspect
import json
import os
import pickle
import re
import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np
import torch

import normgen
import normgen.torch
from normgen import frontend
from normgen.binding.programs import Programs
from normgen.cli import main
from normgen.ir.op import Build
from normgen.runtime.inspection import programs_of
from normgen.store import tuned
from normgen.tools.builds import units
from normgen.tools.examples import resolve
from normgen.tools.inputs import make_inputs

HELPERS = "fn unit(v, A) { return v / maximum(l2(v, A), 1e-6) }\n"
MODEL = """use std
use "helpers.norm"

op gated(x: [..., D], gate: [..., D], weight: [D] = 1, eps = 1e-6) -> y {
    y = rms(x, D, eps = eps) * weight * silu(gate)
}
op append(keys: [T, D], slot: int[T], cache: [S, D]) { cache[S = slot else skip] <- unit(keys, D) }
op noisy(x: [N, C], average: [C], seed: int, p = 0.25) -> y {
    y = dropout(x, p, seed)
    average <- 0.5 * (average + mean(x, N))
}

build gated(x: f32[4, 64])
build append(keys: f32[4, 64], slot: i32, cache: f32[8, 64])
build noisy(x: f32[4, 64])
"""
NEW_WORDS_AS_NAMES = """
fn split(v) { return v, 2 * v }
fn concat(a, b) { return a - b }
fn prod(a, b) { return a * b }
fn tan(v) { return sin(v) }
fn uniform(v, A) { return mean(v, A) }

op order(contiguous: [N, like_order], channels_last: [like_order], pi = 3) -> (atan, erfc: [N]) {
    cumprod, cummax = split(contiguous)
    linear_scan = prod(concat(cumprod, cummax), channels_last)
    atan = tan(linear_scan) * pi
    erfc = uniform(linear_scan, like_order)
}
op atan2(pi: [N, D]) -> order {
    cummin = pi * 2
    order = cummin
}
"""


def specs(release):
    def blocks(page):
        return "\n".join(re.findall(r"```norm\n(.*?)```", (release / "docs" / page).read_text(), re.DOTALL))

    return {
        "manual": blocks("language.md"),
        "tutorial": blocks("tutorial.md"),
        "constructs": import_module("tests.constructs").SPEC,
        "users' ops": (release / "benchmarks/user_ops.norm").read_text(),
        "new words as names": NEW_WORDS_AS_NAMES,
        "std": None,
    }


def listed(array):
    return [array.dtype.name, array.shape, array.astype(np.float64).ravel().tolist()]


def recorded_call(op):
    call = resolve(programs_of(op).op, Build({}, {})).sized(48)
    inputs = make_inputs(call)
    before = {name: listed(array) for name, array in inputs.items()}
    outputs, pullback = op.vjp(**inputs, **call.keywords)
    outputs = outputs if isinstance(outputs, tuple) else () if outputs is None else (outputs,)
    cotangents = [
        np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype) if y.dtype.name == "float32" else None
        for y in outputs
    ]
    gradients = vars(pullback(*cotangents))
    return {
        "inputs": before,
        "keywords": call.keywords,
        "outputs": [listed(y) for y in outputs],
        "state": {name: listed(inputs[name]) for name in call.op.updates},
        "gradients": {name: listed(array) for name, array in gradients.items() if array is not None},
    }


def write_calls(release):
    recorded = {}
    for title, text in specs(release).items():
        ops = normgen.std if text is None else normgen.loads(text)
        names = dir(ops) if text is None else ops
        recorded[title] = {"text": text, "calls": {name: recorded_call(getattr(ops, name)) for name in names}}
    Path("calls.json").write_text(json.dumps(recorded))


def write_names():
    def parameters(value):
        return list(inspect.signature(value).parameters) if inspect.isfunction(value) else None

    modules = map(import_module, ["normgen", "normgen.torch", "normgen.jax"])
    names = {
        each.__name__: {name: parameters(getattr(each, name)) for name in each.__all__} for each in modules
    }
    Path("names.json").write_text(json.dumps(names))


def write_tuning_results(release):
    """For each op outside the library: the nth plan of a call gets n packs."""
    os.environ["NORMGEN_CACHE_DIR"], calls = "cache", []
    for title, text in specs(release).items():
        for op in frontend.check(text).values() if text else ():
            for line in op.builds or [Build({}, {})]:
                call = resolve(op, line)
                for each in [call, call.sized(2**24)] if call.unknown else [call]:
                    found = list(units(Programs(op), each, 90))
                    for packs, unit in enumerate(found, 1):
                        entry = type(unit.entry)(**vars(unit.entry) | {"knobs": (("packs", packs),)})
                        assert tuned.store_tuned(op, entry)
                    calls.append([title, str(each)])
    for call in calls:  # a later call may have replaced the results of an earlier one
        name, _, arguments = call[1].partition("(")
        op = frontend.check(specs(release)[call[0]])[name]
        found = units(Programs(op), resolve(op, frontend.parse_build(op, arguments[:-1])), 90)
        call.append([[unit.pass_name, dict(unit.entry.knobs).get("packs")] for unit in found])
    Path("tuned.json").write_text(json.dumps(calls))


def write_package_and_launchers():
    Path("helpers.norm").write_text(HELPERS)
    Path("model.norm").write_text(MODEL)
    for command in ("compile", "export"):
        assert main([command, "model.norm", "--arch", "sm_90"]) == 0


def pre_norm(x, residual):
    stream = x + residual
    return stream * torch.rsqrt(stream.pow(2).mean(-1, keepdim=True) + 1e-6), stream


class Calling(torch.nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function, self.weight = function, torch.nn.Parameter(torch.linspace(0.5, 2, 64))
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, x):
        return self.function(self, x * self.weight)


def _models():
    """From this folder, and not the release's."""
    found = importlib.util.spec_from_file_location(
        "tests.released.model", Path(__file__).with_name("model.py")
    )
    found.loader.exec_module(module := importlib.util.module_from_spec(found))
    return module


def write_pickles_and_programs():
    x = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    ops, traced = normgen.load("model.norm"), normgen.torch.trace(pre_norm, x, x)
    pickled = {
        "of a spec that uses files": ops.gated,
        "of a package": normgen.load("generated/model").gated,
        "of the library": normgen.std.add_rms_norm,
        "traced": traced,
    }
    results = {name: (pickle.dumps(op), op(x, x.flip(0))) for name, op in pickled.items()}
    torch.save((x, results), "ops.pt")

    slots, models = torch.tensor([5, -1, 0, 2]), _models()
    torch.save(models.drop_in_modules(normgen.torch), "modules.pt")
    patched = torch.nn.Sequential(models.HandNorm(64), torch.nn.LayerNorm(64))
    normgen.torch.patch(patched)
    exported = {
        "keyword": Calling(lambda self, x: ops.gated(x, x.flip(1), eps=0.5)),
        "state": Calling(lambda self, x: ops.noisy(x, self.average, seed=7), average=torch.ones(64)),
        "write": Calling(
            lambda self, x: ops.append(x.detach(), slots, self.cache) or x, cache=torch.ones(8, 64)
        ),
        "traced": Calling(lambda self, x: traced(x, x.flip(0))[0]),
        "modules": torch.nn.Sequential(normgen.torch.BatchNorm1d(64), normgen.torch.GroupNorm(4, 64)),
        "patched": patched,
    }
    for name, model in exported.items():
        rows = None if name == "write" else ({0: torch.export.Dim("rows", min=2)},)
        program = torch.export.export(model, (x,), dynamic_shapes=rows)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it names this machine's files
        torch.export.save(program, f"{name}.pt2")
        inputs = x if name == "write" else torch.cat([x, 2 * x[:3]])
        y = model(inputs)
        y.sin().sum().backward()
        gradients = {each: parameter.grad for each, parameter in model.named_parameters()}
        torch.save((inputs, y.detach(), gradients, dict(model.named_buffers())), f"{name}.results.pt")


def record(release, archive):
    assert Path(normgen.__file__).is_relative_to(release), "put the release on PYTHONPATH"
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        os.chdir(folder)
        os.environ["NORMGEN_CACHE_DIR"] = cache
        shutil.copytree(release / "examples", "examples", ignore=shutil.ignore_patterns("__pycache__"))
        pages = [release / "README.md", *sorted((release / "docs").glob("*.md"))]
        pattern = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
        Path("manual.json").write_text(
            json.dumps({page.name: pattern.findall(page.read_text()) for page in pages})
        )
        write_names()
        write_calls(release)
        write_package_and_launchers()
        write_pickles_and_programs()
        write_tuning_results(release)
        shutil.make_archive(str(archive.with_suffix("")), "zip")


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
