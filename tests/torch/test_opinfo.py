"""PyTorch's own samples and error cases for the six functions."""

from functools import cache

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import normgen.torch
from tests.kernels.harness import cases
from tests.opinfo import all_infos
from tests.torch.places import forget_calls

NAMES = ["layer_norm", "rms_norm", "batch_norm", "group_norm", "instance_norm", "gather"]
SHARES = 3  # of each function's samples, so that several processes can compile them side by side


@cache
def _info(name):
    pytest.importorskip("expecttest")
    return next(info for info in all_infos() if info.name in (name, f"nn.functional.{name}"))


def _results(function, sample, convert):
    """The output, the arguments as the call leaves them, and their gradients."""

    def copy(tensor):
        return convert(tensor.detach()).clone().requires_grad_(tensor.requires_grad)

    arguments, keywords = tree_map_only(torch.Tensor, copy, ((sample.input, *sample.args), sample.kwargs))
    y = function(*arguments, **keywords)
    tensors = [each for each in tree_leaves((arguments, keywords)) if isinstance(each, torch.Tensor)]
    # Values that every float dtype holds exactly.
    cotangent = torch.randint(-8, 9, y.shape, generator=torch.Generator().manual_seed(1)).to(y) / 8
    needed = [tensor for tensor in tensors if tensor.requires_grad]
    return [y, *tensors, *torch.autograd.grad(y, needed, cotangent, materialize_grads=True)]


def _in_double(tensor):
    return tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu()


@cases("share", [1], range(SHARES))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_samples(best, name, dtype, share, full_checks):
    info, faults = _info(name), []
    forget_calls()
    samples = list(info.sample_inputs(best, dtype, requires_grad=True))[share::SHARES]
    for sample in samples:
        expected = _results(info.op, sample, _in_double)
        if name == "rms_norm" and sample.kwargs.get("eps") is None:  # the default depends on the dtype
            sample_with_eps = sample.transform(lambda value: value)
            sample_with_eps.kwargs = {"eps": torch.finfo(torch.float32).eps}
            expected = _results(info.op, sample_with_eps, _in_double)
        try:
            found = _results(getattr(normgen.torch, name), sample, lambda tensor: tensor)
            assert found[0].dtype is dtype
            for mine, exact in zip(found, expected, strict=True):
                # The reference is f64, so this is all our own error: in bf16, two units in the last place.
                rtol = 1e-4 if dtype is torch.float32 else 1.6e-2
                torch.testing.assert_close(_in_double(mine), exact, rtol=rtol, atol=1e-4)
        except (AssertionError, normgen.Error) as fault:
            faults.append(f"{sample.summary()}\n{fault}")
    assert not faults, "\n\n".join(faults)
    assert full_checks, "every sample was handed to PyTorch"


@pytest.mark.parametrize("name", ["rms_norm", "group_norm", "gather"])
def test_error_cases(name):
    cases = list(_info(name).error_inputs("cpu"))
    assert cases
    for case in cases:
        sample = case.sample_input
        with pytest.raises(case.error_type, match=case.error_regex or None):
            getattr(normgen.torch, name)(sample.input, *sample.args, **sample.kwargs)
