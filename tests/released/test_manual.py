"""Every code block of the README and the docs of 0.2.0 runs unchanged, in the order of its page.

What a block takes for granted, such as `x`, is supplied here. A command may print other text.
"""

import json
import logging
import math
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import normgen
import normgen.torch
from normgen.cli import main
from tests.devices import has_gpu
from tests.export.libraries import run
from tests.offload.support import DEVICE
from tests.sharded.processes import Launch

ON_A_GPU = ("# Needs a GPU.", "normgen verify", "normgen bench")
# `.ci/install` installs, the C program is in test_examples.py, and the benchmarks are no part of the package.
ELSEWHERE = ("python3 -m venv", "pip install", "python -m benchmarks", "./rms_norm")


def blocks_of(folder, page):
    return json.loads((folder / "manual.json").read_text())[page]


def follow(page, names, spec="spec.norm"):
    """Does what a reader does, in the working directory. Gives the variables."""
    for language, block in blocks_of(Path(), page):
        if language == "python" and (has_gpu() or not block.startswith(ON_A_GPU)):
            exec(block, names)
        elif language in ("sh", "console"):
            run_commands(
                block.splitlines() if language == "sh" else re.findall(r"^\$ (.*)", block, re.MULTILINE)
            )
        elif language in ("norm", ""):
            Path(spec).write_text(block)
            assert main(["check", spec]) == 0
        else:
            assert language in ("python", "text", "c")
    return names


def run_commands(commands):
    for command in commands:
        if command.startswith("nvcc"):
            assert not shutil.which("nvcc") or run(*shlex.split(command)) == ""
        elif not command.startswith(ELSEWHERE + ON_A_GPU * (not has_gpu())):
            program, *arguments = shlex.split(command)
            assert (program, main(arguments)) == ("normgen", 0)


def halves(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(bfloat16)


def test_no_page_is_left_out(stored):
    pages = {page for page, blocks in json.loads((stored / "manual.json").read_text()).items() if blocks}
    tested = {name.removeprefix("test_") for name in globals()} | {"language"}  # that is in test_specs.py
    assert {page.removesuffix(".md").lower() for page in pages} - tested == {"performance"}


def test_readme(users_folder, device):
    assert main(["compile", "examples/llama", "--arch", str(device.arch)]) == 0
    arrays = {name: device.put(halves(3, 4096)) for name in ("x", "residual", "dy", "dh")}
    names = follow("README.md", arrays | {"weight": device.put(halves(4096))})
    assert np.array_equal(device.get(names["h"]), 2 * halves(3, 4096))
    assert device.get(names["grads"].weight).shape == (4096,)


def test_cli(users_folder):
    x = halves(3, 4096)
    names = follow("cli.md", {"numpy": np, "x": x, "residual": x, "weight": x[0]})
    assert np.array_equal(names["add_rms_norm"](x, x, x[0])[1], 2 * x)


def test_tutorial(users_folder):
    torch.manual_seed(0)
    assert len(follow("tutorial.md", {}, "sphere.norm")["losses"]) == 30


def test_python(users_folder):
    np.testing.assert_allclose(follow("python.md", {})["dw"], 4, rtol=1e-5)


def test_pytorch(users_folder):
    names = follow("pytorch.md", {})
    inputs = [names[name] for name in ("x", "residual", "weight")]
    torch.testing.assert_close(names["op"](*inputs), names["pre_norm"](*inputs))
    torch.testing.assert_close(names["program"].module()(inputs[0]), names["model"](inputs[0]))


def test_derivatives(users_folder):
    assert follow("derivatives.md", {})["per_sample"].shape == (8, 64)


def test_library(users_folder):
    ones = partial(torch.ones, device=DEVICE)
    names = {"x": ones(130, 80), "residual": ones(130, 80), "image": ones(2, 80, 3), "weight": ones(80)}
    names = follow("library.md", names | {"bias": ones(80), "math": math, "normgen": normgen, "torch": torch})
    assert names["scales"].float().count_nonzero() == 130 * 5


def test_jax(users_folder, monkeypatch):
    pytest.importorskip("jax")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other tests share the GPU
    names = follow("jax.md", {})
    np.testing.assert_allclose(names["gradient"], 16, rtol=1e-4)
    np.testing.assert_allclose(names["state"]["running_mean"], 0.1)


def test_export(users_folder):
    follow("export.md", {})
    (declaration,) = [block for language, block in blocks_of(users_folder, "export.md") if language == "c"]
    assert declaration in Path("generated/norms_cuda/rms_norm.h").read_text()


def test_offload(users_folder, monkeypatch, capsys, request):
    """A small model of the same class stands in for the download."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))
    ids = torch.arange(8, device=DEVICE)[None]
    expected = model.to(DEVICE)(ids).logits
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda _name: model)
    monkeypatch.setattr(model, "cuda", lambda: model)
    monkeypatch.setattr(logging.root, "handlers", [])
    logger = logging.getLogger("normgen.torch")
    request.addfinalizer(partial(logger.setLevel, logger.level))
    names = follow("offload.md", {"torch": torch, "logging": logging})
    assert capsys.readouterr().out.startswith("normgen swapped 3 and left 0")
    torch.testing.assert_close(model(ids).logits, expected)
    if has_gpu():  # on the CPU, Inductor would take long
        torch.testing.assert_close(names["compiled"](ids).logits, expected)


def sharded_rows(blocks, group, _device):
    """This rank's columns of an RMS norm of 0 to 7, and a replicated model's result."""
    x = torch.arange(8.0).view(2, 1, 4)[group.rank()].expand(3, 4)
    names = {"x": x, "weight": torch.ones(4), "bias": torch.zeros(4), "tensor_parallel_group": group}
    names |= {"running_mean": torch.zeros(4), "running_var": torch.ones(4), "normgen": normgen}
    names |= {
        "model": torch.nn.RMSNorm(4),
        "DistributedDataParallel": torch.nn.parallel.DistributedDataParallel,
    }
    for _, block in blocks:
        exec(block, names)
    return names["y"][0], names["running_mean"], names["model"](x).shape


def test_distributed(stored, tmp_path):
    results = Launch({"page": partial(sharded_rows, blocks_of(stored, "distributed.md"))}, tmp_path, "cpu")[
        "page"
    ]
    (first, mean, shape), (second, *_) = results
    torch.testing.assert_close(
        torch.cat([first, second]), torch.nn.functional.rms_norm(torch.arange(8.0), [8])
    )
    torch.testing.assert_close(mean, 0.1 * torch.arange(2.0, 6))
    assert shape == (3, 4)
