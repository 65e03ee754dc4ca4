"""Turns a file, however its editor saved it, into text."""

import json
import os

from normgen.errors import SpecError
from normgen.frontend.limits import MAX_FILE_SIZE

# What each byte that is not Unicode stands for, by the surrogate that the decoder leaves in its place.
_WINDOWS_1252 = dict(enumerate(bytes(range(128, 256)).decode("cp1252", "replace"), 0xDC80))


def read_spec(path: str | os.PathLike[str]) -> str:
    """The text of a spec saved as UTF-8, UTF-16, UTF-32 or Windows-1252."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        raise SpecError(
            f"error: cannot read {path}: {error.strerror}\nhelp: give the path of a readable .norm file"
        ) from None
    _refuse_if_large(len(data), path)
    try:  # like JSON, a spec begins in ASCII, which tells the UTFs apart
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError as error:
        raise _no_text(path, f"breaks off as {error.encoding}") from None
    if "\0" in text:
        raise _no_text(path, "holds a NUL byte")
    return normalize(text.translate(_WINDOWS_1252), path)


def normalize(text: str, filename: str | os.PathLike[str]) -> str:
    """The text with Unix line ends, and no byte-order marks or DOS end-of-file mark."""
    _refuse_if_large(len(text), filename)
    return text.replace("\ufeff", "").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _no_text(path: str | os.PathLike[str], cause: str) -> SpecError:
    return SpecError(f"error: {path} {cause}, so it is not a text file\nhelp: save the spec as plain UTF-8")


def _refuse_if_large(size: int, filename: str | os.PathLike[str]) -> None:
    if size > MAX_FILE_SIZE:
        raise SpecError(
            f"error: {filename} is over the limit of {MAX_FILE_SIZE >> 20} MiB for a spec\n"
            "help: check that it is a .norm file, or split it"
        )
