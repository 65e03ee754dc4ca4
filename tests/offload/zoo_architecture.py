"""An entry of the model zoo, and how each library builds one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module

import torch
from torch.utils._pytree import tree_map_only

from tests.offload.support import DEVICE
from tests.offload.zoo_norms import norms_of


@dataclass(frozen=True)
class Architecture:
    library: str
    model: Callable  # of the library's module
    inputs: Callable  # gives `forward`'s arguments by name, or its only one
    channels_last: bool = False
    dtype: torch.dtype = torch.float32  # f64 where the model amplifies rounding
    left: dict[str, str] = field(default_factory=dict)  # why `patch` leaves a class of norms

    def build(self):
        """The model and a function that calls it, or a copy of it, on fixed inputs."""
        torch.manual_seed(0)
        model, inputs = self.model(import_module(self.library)), self.inputs()
        _randomise(model)
        torch.nn.Module.to(model, DEVICE, self.dtype)  # diffusers' own `to` warns
        if self.channels_last:
            model.to(memory_format=torch.channels_last)
        inputs = tree_map_only(torch.Tensor, self._placed, inputs)
        return model, lambda model: model(**inputs) if isinstance(inputs, dict) else model(inputs)

    def _placed(self, tensor):
        tensor = tensor.to(DEVICE, self.dtype if tensor.is_floating_point() else None)
        if self.channels_last and tensor.dim() == 4:
            return tensor.contiguous(memory_format=torch.channels_last)
        return tensor


@torch.no_grad()
def _randomise(model):
    """Ones and zeros would hide a dropped weight, and a layer scale of 1e-6 a whole branch."""
    tensors = {parameter for parameter in model.parameters() if parameter.min() == parameter.max()}
    for norm in norms_of(model).values():
        tensors.update(norm.parameters(), norm.buffers())
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor in tensors and tensor.is_floating_point():
            tensor.add_(torch.rand(tensor.shape) - 0.5)


def images(side, batch=2, channels=3):
    return torch.randn(batch, channels, side, side)


def tokens():
    return torch.randint(3, 50, (2, 7))
