"""Patched models, ops and exported programs that earlier commits stored open whole.

Commit e039f7f wrote a patched `plain_model()` into `files_of_0_1.zip`, and commit 320254a wrote a patched
`convolutional_model()` as `patched_model_of_0_2.pt`, and `files_of_0_2.zip`. Commit e039f7f also wrote
`drop_in_modules(normgen.torch)` as `modules_of_0_1.pt`.
"""

import copy
import io
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import normgen.torch
from normgen.torch import unpatch
from tests.offload.support import DEVICE, offloading, step
from tests.released.model import convolutional_model, drop_in_modules, plain_model

HERE = Path(__file__).parent


def of_0_1():
    with zipfile.ZipFile(HERE / "files_of_0_1.zip") as archive:
        return torch.load(io.BytesIO(archive.read("patched_model.pt")), weights_only=False)


def of_0_2():
    return torch.load(HERE / "patched_model_of_0_2.pt", weights_only=False)


def saved_again(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def images():
    x = torch.randn(3, 4, 2, 8, generator=torch.Generator().manual_seed(0))
    return x.to(DEVICE).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("then", [lambda model: model, saved_again, copy.deepcopy])
@pytest.mark.parametrize(
    "load, make, as_ops", [(of_0_1, plain_model, 2), (of_0_2, convolutional_model, 6)], ids=["0.1", "0.2"]
)
def test_a_pickled_patched_model_trains_and_can_be_unpatched(load, make, as_ops, then):
    patched, plain = then(load()).to(DEVICE, torch.float64), make().to(DEVICE, torch.float64)
    x = (images() if make is convolutional_model else images()[:, :, 0]).double()
    with offloading() as ran:
        results = [(step(model, [x], model.parameters()), model.state_dict()) for model in (patched, plain)]
    torch.testing.assert_close(*results)
    assert len(ran) == as_ops
    kinds = list(map(type, plain))
    assert sum(type(module) is not kind for module, kind in zip(patched, kinds, strict=True)) >= 6
    unpatch(patched)
    assert all(type(module) is kind for module, kind in zip(patched, kinds, strict=True))


def test_a_pickled_norm_still_follows_its_convolution():
    model, x = of_0_2().to(DEVICE), images().requires_grad_()
    with offloading() as ran:
        assert model[1](x).stride() == model[2](x).stride() == x.stride()
        assert model.to(memory_format=torch.contiguous_format)[2](x).is_contiguous()
    assert len(ran) == 3


def test_a_pickled_op_and_an_exported_program_of_0_2():
    with zipfile.ZipFile(HERE / "files_of_0_2.zip") as archive:
        unit = pickle.loads(archive.read("op.pickle"))
        program = torch.export.load(io.BytesIO(archive.read("program.pt2"))).module()
    x, labels = torch.randn(3, 8), torch.tensor([2, 5, 0])
    torch.testing.assert_close(unit(x), x / (x.norm(dim=1, keepdim=True) + 1e-6))
    expected = F.cross_entropy(F.rms_norm(x, [8], eps=1e-6), labels, reduction="none")
    torch.testing.assert_close(program(x, labels), expected)


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_pickled_drop_in_modules(stored, release):
    loaded = torch.load(
        HERE / "modules_of_0_1.pt" if release == "0.1" else stored / "modules.pt", weights_only=False
    )
    for (ours, shape), (theirs, _) in zip(loaded, drop_in_modules(torch.nn), strict=True):
        assert type(ours) is getattr(normgen.torch, type(theirs).__name__)
        x = torch.randn(shape, device=DEVICE, dtype=torch.float64, requires_grad=True)
        modules = [module.to(x) for module in (ours, theirs)]
        torch.testing.assert_close(
            *((step(each, [x], each.parameters()), each.state_dict()) for each in modules)
        )


def test_pickled_ops_of_every_origin(stored):
    x, results = torch.load(stored / "ops.pt", weights_only=False)
    assert len(results) == 4
    for pickled, expected in results.values():
        op = pickle.loads(pickled)
        torch.testing.assert_close(op(x.to(DEVICE), x.flip(0).to(DEVICE)), expected, check_device=False)
        assert pickle.loads(pickle.dumps(op)) == op


@pytest.mark.parametrize("name", ["keyword", "state", "write", "traced", "modules", "patched"])
def test_an_exported_program_gives_the_results_state_and_gradients_that_it_gave(stored, name):
    program = torch.export.load(stored / f"{name}.pt2")
    assert ("normgen.call" in str(program.graph)) == (name != "patched")
    model, (x, *expected) = program.module(), torch.load(stored / f"{name}.results.pt")
    (y := model(x)).sin().sum().backward()
    gradients = {each: parameter.grad for each, parameter in model.named_parameters()}
    torch.testing.assert_close([y, gradients, dict(model.named_buffers())], expected)
