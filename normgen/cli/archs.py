"""What `--arch` stands for."""

from argparse import Namespace

from normgen.device.gpu import open_gpu
from normgen.errors import DeviceError

_WITHOUT_A_GPU = 90


def chosen_archs(options: Namespace) -> list[int]:
    if options.archs:
        return list(dict.fromkeys(options.archs))
    try:
        return [open_gpu().target.arch]
    except DeviceError:
        return [_WITHOUT_A_GPU]
