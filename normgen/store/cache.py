"""The disk cache. It only ever saves time: a file that is missing, damaged or unwritable is a miss."""

import hashlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def digest(*parts: str) -> str:
    """A name for the parts."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def folder() -> Path:
    if chosen := os.environ.get("NORMGEN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "normgen"


def read(name: str) -> bytes | None:
    try:
        stored = (folder() / name).read_bytes()
    except OSError:
        return None
    expected, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if expected == hashlib.sha256(content).digest() else None


def names(subfolder: str) -> list[str]:
    """What may be read there, the newest first."""
    try:
        paths = sorted((folder() / subfolder).glob("[!.]*"), key=os.path.getmtime, reverse=True)
    except OSError:
        return []
    return [f"{subfolder}/{path.name}" for path in paths]


def write(name: str, content: bytes) -> bool:
    """Whether it was stored. Other processes see the whole file or none of it."""
    path = folder() / name
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(content).digest() + content)
        draft.replace(path)
    except OSError:
        return False
    finally:
        with suppress(OSError):
            draft.unlink()
    return True
