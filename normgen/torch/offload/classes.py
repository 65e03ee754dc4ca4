"""Named by the pickles of commit 320254a."""

from torch import nn

from normgen.torch.patching.classes import rebuild


def blank(kind: type[nn.Module]) -> nn.Module:
    """A patched module of this class, which the pickle then fills."""
    return rebuild(object.__new__, kind)
