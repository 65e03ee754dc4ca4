"""What the stack tells of the code that is being traced: the current line, and its variables."""

import linecache
import sys
import traceback
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[2])


def _frames(outermost: CodeType) -> list[FrameType]:
    """Those within a call of `outermost` that are neither PyTorch's nor normgen's, the innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    within = takewhile(lambda frame: frame.f_code is not outermost, frames)
    return [frame for frame in within if not frame.f_code.co_filename.startswith(_LIBRARIES)]


def place(outermost: CodeType) -> str:
    """The end of a message, which quotes the current line."""
    for frame in _frames(outermost)[:1]:
        path = frame.f_code.co_filename
        line = linecache.getline(path, frame.f_lineno).strip()
        return f"\n  {path}, line {frame.f_lineno}" + (f": {line}" if line else "")
    return ""


def variables(outermost: CodeType) -> Iterator[tuple[str, Any]]:
    """A caller's come first."""
    for frame in reversed(_frames(outermost)):
        yield from frame.f_locals.items()
