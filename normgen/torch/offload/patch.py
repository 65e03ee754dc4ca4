"""Named by the pickles of commit e039f7f."""

from normgen.torch.offload.classes import blank as _blank

__all__ = ["_blank"]
