"""Turns a file, however its editor saved it, into text."""

import codecs
import os

from normgen.errors import SpecError
from normgen.frontend.limits import MAX_FILE_SIZE

# The mark of UTF-32 begins with that of UTF-16, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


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
    text = _decode(data)
    if "\0" in text:
        raise SpecError(
            f"error: {path} holds a NUL byte, so it is not a text file\nhelp: save the spec as plain UTF-8"
        )
    return normalize(text, path)


def normalize(text: str, filename: str | os.PathLike[str]) -> str:
    """The text with Unix line ends, and no byte-order marks or DOS end-of-file mark."""
    _refuse_if_large(len(text), filename)
    return text.replace("\ufeff", "").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    if data.count(0) > len(data) // 4:  # UTF-16 with no mark: each ASCII character has a zero high byte
        little_endian = data[1::2].count(0) > data[0::2].count(0)
        encoding = "utf-16-le" if little_endian else "utf-16-be"
    else:
        encoding = "utf-8"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def _refuse_if_large(size: int, filename: str | os.PathLike[str]) -> None:
    if size > MAX_FILE_SIZE:
        raise SpecError(
            f"error: {filename} is over the limit of {MAX_FILE_SIZE >> 20} MiB for a spec\n"
            "help: check that it is a .norm file, or split it"
        )
