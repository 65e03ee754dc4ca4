"""Zeroed scratch memory, cut from a block that one launch has cleared for many calls.

A launch of its own and an allocation are a tenth of what a small batch norm costs the host.
"""

import threading

import torch

from normgen.adapters.torch import private
from normgen.codegen.plan import WORKSPACE_ALIGNMENT
from normgen.runtime.launches import MOST_ZEROED_BYTES

_BLOCK_BYTES = 4 * MOST_ZEROED_BYTES


class _Blocks(threading.local):
    def __init__(self) -> None:
        # By device and stream: the block, its first free address and its end.
        self.open: dict[tuple[int, int], tuple[torch.Tensor | None, int, int]] = {}


_blocks = _Blocks()


def _zeros(count: int) -> tuple[torch.Tensor, int]:
    block = private.empty_on_gpu((count,), (1,), torch.uint8).zero_()
    return block, block.data_ptr()


def release() -> None:
    """Frees the blocks of all threads."""
    global _blocks
    _blocks = _Blocks()


def take(place: tuple[int, int], count: int) -> tuple[torch.Tensor | None, int]:
    """The owner and address of bytes that no other call gets. `place` is the current device and stream."""
    if private.is_capturing():  # each replay has to clear them again
        return _zeros(count)
    block, start, end = _blocks.open.get(place, (None, 0, 0))
    if start + count > end:
        block, start = _zeros(_BLOCK_BYTES)
        end = start + _BLOCK_BYTES
    _blocks.open[place] = block, start + -(-count // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT, end
    return block, start
