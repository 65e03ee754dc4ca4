"""The one case in which a patched norm's result lies otherwise than PyTorch's: a channels-last model's."""

import weakref
from typing import Any

from torch import nn

from normgen.torch.patching.private import PARAMETERS

_ATTRIBUTE = "_normgen_is_channels_last"  # of a norm; pickles have it too
NORMS = {"group_norm", "instance_norm"}
CONVOLUTIONS = nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d


def is_channels_last(convolution: nn.Module | None) -> bool:
    own = {PARAMETERS: {}} if convolution is None else vars(convolution)
    weight = own[PARAMETERS].get("weight")
    weight = own.get("weight") if weight is None else weight
    return weight is not None and weight.dim() > 2 and weight.stride(1) < weight.stride(2)


class NearestConvolution:
    """A norm's weak link to a convolution, which a copy of the model has too. Pickles name this class."""

    def __init__(self, convolution: nn.Module | None) -> None:
        self._convolution = (lambda: None) if convolution is None else weakref.ref(convolution)

    def __call__(self) -> bool:
        return is_channels_last(self._convolution())

    def __reduce__(self) -> tuple[Any, ...]:
        return NearestConvolution, (self._convolution(),)


def follow(norm: nn.Module, convolution: nn.Module) -> None:
    """Links a norm to a convolution. Each call asks, since a model may be converted after it is patched."""
    vars(norm)[_ATTRIBUTE] = NearestConvolution(convolution)


def stop_following(norm: nn.Module) -> None:
    vars(norm).pop(_ATTRIBUTE, None)


def keeps_channels_last(norm: nn.Module) -> bool:
    return vars(norm).get(_ATTRIBUTE, bool)()
