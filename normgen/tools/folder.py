"""Replaces the files of a folder all together or not at all, and only those that normgen wrote."""

import os
import signal
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from normgen.errors import Error

RECORD = "written-by-normgen.txt"
_RECORD_TITLE = "# normgen replaces these files, and leaves all others alone."


def replace_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes `files`, and removes those of an earlier run that are not among them."""
    ours = _recorded(folder)
    # The record goes first: even a process that is killed then leaves no file unclaimed.
    files = {RECORD: "\n".join([_RECORD_TITLE, *sorted(files), ""]).encode(), **files}
    for name, content in files.items():
        _refuse_foreign(folder, name, content, ours)
    # On the same file system, so that once all is written only renames are left, and they need no space.
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.is_dir())
    with tempfile.TemporaryDirectory(prefix=".normgen-", dir=nearest) as staging:
        for number, content in enumerate(files.values()):
            Path(staging, str(number)).write_bytes(content)
        with _interrupts_deferred():
            for parent in {(folder / name).parent for name in files}:
                parent.mkdir(parents=True, exist_ok=True)
            for number, name in enumerate(files):
                os.replace(Path(staging, str(number)), folder / name)
            _remove(folder, [name for name in ours if name not in files])


def _recorded(folder: Path) -> set[str]:
    lines = (
        (folder / RECORD).read_text("utf-8", "replace").splitlines() if (folder / RECORD).is_file() else []
    )
    return {RECORD, *lines[1:]} if lines[:1] == [_RECORD_TITLE] else set()


def _refuse_foreign(folder: Path, name: str, content: bytes, ours: Collection[str]) -> None:
    path = folder / name
    in_the_way = [parent for parent in path.parents if os.path.lexists(parent) and not parent.is_dir()]
    if os.path.lexists(path) and not (path.is_file() and (name in ours or path.read_bytes() == content)):
        in_the_way.append(path)
    if in_the_way:
        raise Error(
            f"`{in_the_way[0]}` is in the way, and normgen did not write it\n"
            "help: move it, or choose another folder with -o"
        )


def _remove(folder: Path, names: list[str]) -> None:
    for path in (folder / name for name in names):
        # The list comes from a file that anyone may have edited.
        if path.is_file() and folder.resolve() in (path.parent.resolve() / path.name).parents:
            path.unlink()
            with suppress(OSError):  # not empty
                path.parent.rmdir()


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda caught, _: received.append(caught))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in received:
            signal.raise_signal(caught)
