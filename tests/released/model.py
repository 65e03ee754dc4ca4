"""The models of the stored pickles, which name these classes. Never move or change them."""

import torch
from torch import nn


class HandNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), 1e-6

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps))


class NamedNorm(nn.LayerNorm):
    pass


def plain_model():
    norms = [nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.InstanceNorm1d(4, affine=True)]
    model = nn.Sequential(*norms, nn.LayerNorm(8), nn.RMSNorm(8), HandNorm(8), NamedNorm(8))
    for number, parameter in enumerate(model.parameters()):
        parameter.data = torch.linspace(0.5, 1 + number / 4, len(parameter))
    return model


def convolutional_model():
    """Its group and instance norm are linked to the convolution."""
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.BatchNorm2d(4))
    model.extend([nn.LayerNorm(8), HandNorm(8), NamedNorm(8)])
    for number, parameter in enumerate(model.parameters()):
        parameter.data = ((torch.arange(parameter.numel()) * 5 + number) % 7 / 4 - 0.625).view_as(parameter)
    return model.to(memory_format=torch.channels_last)


def drop_in_modules(source):
    """Each stand-in of `normgen.torch`, or with `torch.nn` what it stands for, with an input's shape."""
    shapes = {"1d": (3, 4, 8), "2d": (3, 4, 2, 8), "3d": (3, 4, 2, 2, 8)}
    modules = [
        (source.LayerNorm(8), (3, 8)),
        (source.RMSNorm(8), (3, 8)),
        (source.GroupNorm(2, 4), (3, 4, 8)),
    ]
    modules += [(getattr(source, f"BatchNorm{rank}")(4), shape) for rank, shape in shapes.items()]
    modules += [
        (getattr(source, f"InstanceNorm{rank}")(4, affine=True), shape) for rank, shape in shapes.items()
    ]
    for module, _ in modules:
        module.weight.data = torch.linspace(0.5, 2, len(module.weight))
    return modules
