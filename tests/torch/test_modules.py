"""`normgen.torch` against `torch.nn` and `torch.nn.functional`."""

import copy
import inspect
import re

import pytest
import torch
import torch.nn.functional as F

import normgen.torch
from tests.torch.helpers import assert_agree, leaves, with_gradients

MODULES = [
    ("LayerNorm", (6,), {}, (3, 6)),
    ("LayerNorm", ((5, 6),), {"bias": False}, (3, 5, 6)),
    ("RMSNorm", (6,), {}, (3, 6)),
    ("RMSNorm", ((5, 6),), {"elementwise_affine": False, "eps": 0.1}, (3, 5, 6)),
    ("GroupNorm", (2, 6), {}, (3, 6, 5)),
    ("BatchNorm1d", (4,), {"momentum": None}, (6, 4)),
    ("BatchNorm2d", (4,), {}, (3, 4, 5, 2)),
    ("BatchNorm3d", (4,), {"track_running_stats": False, "affine": False}, (3, 4, 2, 2, 2)),
    ("InstanceNorm1d", (4,), {}, (4, 7)),
    ("InstanceNorm2d", (4,), {"affine": True, "track_running_stats": True}, (3, 4, 5, 2)),
    ("InstanceNorm3d", (4,), {"affine": True}, (3, 4, 2, 3, 2)),
]


@pytest.mark.parametrize(("name", "arguments", "options", "shape"), MODULES)
def test_modules_train_and_evaluate_like_pytorchs(best, name, arguments, options, shape):
    mine, theirs = (getattr(of, name)(*arguments, **options).to(best) for of in (normgen.torch, torch.nn))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    mine.load_state_dict(theirs.state_dict())
    mine = copy.deepcopy(mine)
    for training in (True, True, False):
        (x,) = leaves(best, shape)
        found, expected = (
            with_gradients(lambda x, *_, module=module: module(x), [x, *module.train(training).parameters()])
            for module in (mine, theirs)
        )
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(mine.state_dict(), theirs.state_dict())
    theirs.load_state_dict(mine.state_dict())


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "batch_norm", "group_norm", "instance_norm"])
def test_signatures(name):
    mine, theirs = (inspect.signature(getattr(of, name)).parameters.values() for of in (normgen.torch, F))
    assert [(each.name, each.default) for each in mine] == [(each.name, each.default) for each in theirs]


def test_results_can_be_viewed_as_pytorchs_can(best):
    x, index = torch.randn(4, 6, 5, device=best).transpose(1, 2), torch.zeros(6, 5, 4, device=best).long()
    assert normgen.torch.layer_norm(x, [6]).is_contiguous()
    assert normgen.torch.batch_norm(x, None, None, training=True).is_contiguous()
    assert normgen.torch.gather(x, 0, index.permute(2, 1, 0)).is_contiguous()


def test_gather_with_a_smaller_index(best):
    inputs = [*leaves(best, (4, 5, 6)), torch.randint(5, (2, 9, 3), device=best)]
    assert_agree(lambda x, at: normgen.torch.gather(x, -2, at), lambda x, at: x.gather(-2, at), inputs)


ONES = torch.ones(2, 3, 4)
MISTAKES = [
    ("layer_norm", ONES, [3]),
    ("layer_norm", ONES, []),
    ("layer_norm", ONES, [4], torch.ones(3)),
    ("layer_norm", ONES, [4], torch.ones(4).double()),
    ("layer_norm", ONES.long(), [4]),
    ("batch_norm", ONES, None, None),
    ("batch_norm", ONES, torch.ones(1), torch.ones(1)),
    ("batch_norm", ONES[:1, :, 0], None, None, None, None, True),
    ("group_norm", ONES, 2),
    ("instance_norm", ONES[..., :1]),
    ("instance_norm", ONES, None, None, None, None, False),
]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes_raise_pytorchs_errors(mistake):
    name, *arguments = mistake
    with pytest.raises((RuntimeError, ValueError)) as theirs:
        getattr(F, name)(*arguments)
    with pytest.raises(theirs.type, match=re.escape(str(theirs.value))):
        getattr(normgen.torch, name)(*arguments)


def test_a_weight_that_something_else_provides_is_used(best):
    class Doubled(normgen.torch.RMSNorm):
        def __getattr__(self, name):
            return 2 * super().__getattr__(name) if name == "weight" else super().__getattr__(name)

    x, plain, shadowed = (
        torch.randn(3, 8, device=best),
        *(normgen.torch.RMSNorm(8).to(best) for _ in range(2)),
    )
    doubled = Doubled(8).to(best)
    doubled.load_state_dict(plain.state_dict())
    vars(shadowed)["weight"] = 2 * plain.weight
    assert all(torch.equal(module(x), 2 * plain(x)) for module in (shadowed, doubled))
