"""What `--arch` stands for."""

from argparse import Namespace

from normgen.runtime.explain import local_target
from normgen.schedule.target import Target


def chosen_targets(options: Namespace) -> list[Target]:
    """The usual card of each architecture that is named, or else this machine's own GPU."""
    return [Target.of(arch) for arch in dict.fromkeys(options.archs)] or [local_target()]
