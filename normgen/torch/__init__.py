"""Stand-ins for PyTorch's norm functions, norm modules and `gather`, and two ways to offload a model."""

import normgen.adapters.torch.routes  # noqa: F401  (a loaded graph needs the registered ops)
from normgen.torch.compiling.backend import backend
from normgen.torch.functional import batch_norm, gather, group_norm, instance_norm, layer_norm, rms_norm
from normgen.torch.losses import linear_loss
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
from normgen.torch.patching.patch import patch, unpatch
from normgen.torch.translation.trace import trace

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
    "backend",
    "batch_norm",
    "gather",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "linear_loss",
    "patch",
    "rms_norm",
    "trace",
    "unpatch",
]
