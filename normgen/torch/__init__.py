"""Stand-ins for PyTorch's norm functions, norm modules and `gather`."""

from normgen.torch.functional import batch_norm, gather, group_norm, instance_norm, layer_norm, rms_norm
from normgen.torch.modules import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    RMSNorm,
)

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
    "batch_norm",
    "gather",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "rms_norm",
]
