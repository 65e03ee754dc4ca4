"""What `--arch` stands for."""

from argparse import Namespace

from normgen.device.gpu import open_gpu
from normgen.errors import DeviceError
from normgen.schedule.target import Target

_WITHOUT_A_GPU = 90


def chosen_targets(options: Namespace) -> list[Target]:
    """The usual card of each architecture that is named, or else this machine's own GPU."""
    if options.archs:
        return [Target.of(arch) for arch in dict.fromkeys(options.archs)]
    try:
        return [open_gpu().target]
    except DeviceError:
        return [Target.of(_WITHOUT_A_GPU)]
