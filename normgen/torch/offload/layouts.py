"""Named by the pickles of commit 320254a."""

from normgen.torch.patching.layouts import is_channels_last

__all__ = ["is_channels_last"]
